//! What `dpctl` shows of a DPDK port.

use causeway_lab::{Client, Family, Process, plan};
use serde_json::{Value, json};

use crate::site::*;

fn watch(site: &Site, arguments: &str, started: &str) -> Process {
    let mut command = site.dpd.ctl_command();
    command.current_dir(site.dpd.dir()).args(arguments.split_whitespace());
    let mut process = Process::spawn(command);
    process.wait_for_log(started);
    process
}

#[test]
fn counters_trace_capture_explain_and_doctor_cover_the_ports() {
    let mut site = Site::new();
    let mut trace = watch(&site, "trace -o json --count 2 --protocol udp", "tracing");
    let mut capture = watch(&site, "capture --count 2 --protocol udp --write seen.pcapng", "capturing");
    let mut flow = Client::udp(&site.internet).source_port(4000).open(WEB.port(Family::V4, 80));
    let source = flow.ask().source;
    assert!(trace.wait().success() && capture.wait().success());
    let samples = Vec::from_iter(trace.log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()));
    assert_eq!(
        Vec::from_iter(samples.iter().map(|it| json!([it["interface"], it["outInterface"], it["outDestination"]]))),
        [json!(["wan", "pods", "10.42.0.11:8080"]), json!(["pods", "wan", "203.0.113.9:4000"])]
    );
    let seen = site.gateway.sh(&format!("tcpdump -tnqr - <{}/seen.pcapng", site.dpd.dir().display()));
    let translated = format!("{}.{} > 10.42.0.11.8080", source.ip(), source.port());
    assert!(seen.contains("203.0.113.9.4000 > 192.0.2.1.80") && seen.contains(&translated), "{seen}");

    let counts = |site: &Site| {
        let stats = site.dpd.ctl("stats");
        let count = |name, key: &str| named(&stats["interfaces"], name)[key].as_u64().unwrap();
        [count("wan", "rxPackets"), count("pods", "txPackets"), count("pods", "rxPackets"), count("wan", "txPackets")]
    };
    let before = counts(&site);
    (0..100).for_each(|_| flow.echo(100));
    causeway_lab::eventually("each way has counted the datagrams", || {
        counts(&site).iter().zip(before).all(|(now, before)| (100..120).contains(&(now - before)))
    });

    let explained = site.dpd.tell(&format!("explain --from {} --to {}:80", plan::INTERNET.v4, WEB.v4));
    assert!(["wan", "pods", "10.42.0.11:8080"].iter().all(|word| explained.contains(word)), "{explained}");

    let doctor = |site: &Site| {
        let output = site.dpd.ctl_command().args(["doctor", "--config"]).arg(site.dpd.config_path()).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let report = doctor(&site);
    assert!(report.contains("needs no huge pages") && report.contains("stands for the device net_memif0"), "{report}");
    site.dpd.stop();
    assert!(doctor(&site).contains("while dpd is down"), "{}", doctor(&site));
}
