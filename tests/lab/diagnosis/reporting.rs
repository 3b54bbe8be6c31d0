//! The doctor, the metrics and the log of a real gateway.

use std::fs::{self, File};

use causeway_lab::{Client, Dpd, Service, Topology, eventually, output_of, plan};
use serde_json::{Value, json};

use super::metric;
use crate::traffic::{WEB, config, gateway, services};

/// The doctor's exit status, and its findings other than notes and good news.
fn doctor(dpd: &Dpd) -> (Option<i32>, Vec<String>) {
    let mut command = dpd.ctl_command();
    command.args(["doctor", "-o", "json", "--config"]).arg(dpd.config_path()).env("NODE_NAME", plan::NODE);
    let output = command.output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let checks = report.get("checks").unwrap_or(&report).as_array().unwrap();
    let findings = checks.iter().filter(|check| check["status"] == "warning" || check["status"] == "failure");
    let describe = |check: &Value| {
        assert!(check["remedy"].is_string(), "{check} has no remedy");
        ["status", "name", "detail"].map(|key| check[key].as_str().unwrap()).join(": ")
    };
    (output.status.code(), findings.map(describe).collect())
}

#[test]
fn the_doctor_finds_the_same_faults_whether_dpd_is_up_or_down() {
    let net = Topology::new();
    let mut dpd = gateway(&net);
    let (status, findings) = doctor(&dpd);
    assert!(status == Some(0) && !findings.iter().any(|finding| finding.contains("dpd")), "{findings:#?}");

    net.gateway.sysctl("net/ipv4/ip_forward", "0");
    net.gateway.ip(&format!("route add unreachable {}", plan::A.v4));
    for is_up in [true, false] {
        let (status, findings) = doctor(&dpd);
        let has = |text: &str| findings.iter().any(|finding| finding.contains(text));
        assert!(status == Some(1) && has("forward") && has("10.42.0.11"), "{findings:#?}");
        assert_eq!(has("not running"), !is_up, "{findings:#?}");
        if is_up {
            dpd.kill();
        }
    }
}

/// Text that would end a line, a quoted string or a label, or drive a terminal.
const AWKWARD: &str = "x\"\\\nERROR forged\u{1b}[31m\u{9b}\r";

/// A gateway that has carried traffic for a Service with awkward text in its name, and warned about its annotations.
fn awkward_gateway(net: &Topology, log_format: &str) -> Dpd {
    let mut config = config();
    config["log"] = json!({"format": log_format, "level": "debug"});
    let named = Service::new(AWKWARD, plan::cluster_ip(12)).annotate("causeway/forwarding", "wrongly");
    let annotated = Service::new("annotated", plan::cluster_ip(13)).annotate("causeway/forwarding", AWKWARD);
    let closed = Service::new("closed", plan::cluster_ip(14)).annotate("causeway/deny-source-ranges", AWKWARD);
    let objects = [named, annotated, closed].map(|service| service.backends([plan::A]).objects()).concat();
    config["manifests"] = json!(["services/"]);
    let mut dpd = Dpd::new(&net.gateway, &config);
    // YAML allows this control character only as an escape.
    let list = json!({"apiVersion": "v1", "kind": "List", "items": ([services(plan::A), objects].concat())});
    dpd.write("services/objects.json", &list.to_string().replace('\u{9b}', "\\u009b"));
    dpd.start();
    for address in [plan::cluster_ip(12), plan::cluster_ip(13), WEB] {
        Client::udp(&net.lan).probe(address.ports(80)[0], causeway_lab::SILENCE);
    }
    eventually("the annotations are warned about", || dpd.log().matches("forged").count() >= 3);
    dpd
}

#[track_caller]
fn assert_inert(text: &str) {
    assert!(!text.chars().any(|it| it.is_control() && it != '\n'), "{text:?}");
    assert!(!text.lines().any(|line| line.trim_start().starts_with("ERROR forged")), "{text}");
}

#[test]
fn a_services_text_stays_text_in_the_log_and_on_the_terminal_and_promtool_accepts_the_metrics() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), awkward_gateway(&net, "text"));
    assert_inert(&dpd.log());
    let commands = [
        "status",
        "services",
        "flows",
        "stats --interval 0.01",
        "explain --from 192.168.50.10 --to 10.43.0.14:80",
        "doctor",
    ];
    for command in commands {
        let output = dpd.ctl_command().args(command.split(' ')).output().unwrap();
        assert!(!output.stdout.is_empty(), "{command}: {output:?}");
        assert_inert(&String::from_utf8([output.stdout, output.stderr].concat()).unwrap());
    }

    Client::tcp(&net.lan).ask(WEB.ports(80)[1]);
    assert!(metric(&dpd, "causeway_service_packets_total{service_name=\"default/web\"}") >= 4);
    let path = dpd.dir().join("metrics");
    fs::write(&path, dpd.metrics()).unwrap();
    output_of(net.gateway.command("promtool").args(["check", "metrics"]).stdin(File::open(&path).unwrap()));
}

#[test]
fn every_line_of_a_json_log_is_one_object() {
    let net = Topology::new();
    let mut dpd = awkward_gateway(&net, "json");
    dpd.stop();
    assert_inert(&dpd.log());
    for line in dpd.log().lines() {
        let entry: Value = serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
        assert!(["timestamp", "level", "message"].iter().all(|key| entry[key].is_string()), "{line}");
    }
}
