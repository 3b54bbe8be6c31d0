//! Backends that the gateway probes itself.

use causeway_lab::{Client, Dpd, Family, Service, Topology, eventually, plan};
use serde_json::{Value, json};

/// The probe's result at one backend, by the name of each port that lists it.
fn results(dpd: &Dpd, address: &str) -> Value {
    let services = dpd.ctl("services");
    let ports = services[0]["ports"].as_array().expect("a list of ports").iter();
    let found = ports.filter_map(|port| {
        let backend = port["backends"].as_array()?.iter().find(|backend| backend["address"] == address)?;
        Some((port["name"].as_str()?.to_owned(), backend["probe"].clone()))
    });
    Value::Object(found.collect())
}

fn gauge(dpd: &Dpd, address: &str) -> Option<bool> {
    let metrics = dpd.metrics();
    let line = metrics.lines().find(|line| line.contains("backend_probe_healthy{") && line.contains(address))?;
    Some(line.rsplit(' ').next()?.parse::<f64>().ok()? == 1.0)
}

#[test]
fn a_silent_backend_leaves_with_its_cause_shown_and_returns_and_if_all_fail_all_are_used() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let service = Service::new("probed", plan::cluster_ip(10)).annotate("causeway/health-check", "http:/readyz");
    let ports = [("web", "TCP", 80, plan::BACKEND_PORT), ("other", "TCP", 81, plan::BACKEND_PORT)];
    // Both ports lead to the same number, but only "web" has the backends "a" and "b".
    let objects = [
        service.clone().ports(&ports[..1]).backends([plan::A, plan::B]).slices("web"),
        service.clone().ports(&ports[1..]).backends([plan::C]).slices("other"),
        vec![service.ports(&ports).object()],
    ];
    let mut config = Topology::config();
    config["probes"] = json!({"interval": "300ms", "rise": 1, "fall": 3});
    let dpd = Dpd::with_manifests(&net.gateway, config, &objects.concat());
    let (client, frontends) = (Client::tcp(&net.lan), plan::cluster_ip(10).ports(80));
    let await_result = |backend: causeway_lab::Dual, error: Option<&str>| {
        for family in Family::BOTH {
            let address = backend.port(family, plan::BACKEND_PORT).to_string();
            let expected = json!({"web": {"healthy": error.is_none(), "error": error}});
            eventually(&format!("{address} shows {expected}"), || results(&dpd, &address) == expected);
            eventually("the metrics agree", || gauge(&dpd, &address) == Some(error.is_none()));
        }
    };
    let await_servers = |servers| frontends.map(|to| eventually(servers, || client.survey(to, 24) == servers));
    let filter = |rule: &str| {
        net.pods.nft(&format!(
            "flush ruleset\ntable inet probes {{\nchain input {{\ntype filter hook input priority 0\n{rule}\n}}\n}}"
        ));
    };
    let to_b = |action: &str| {
        format!("ip daddr {} tcp dport 8080 {action}\nip6 daddr {} tcp dport 8080 {action}", plan::B.v4, plan::B.v6)
    };

    await_result(plan::B, None);
    filter(&to_b("drop"));
    await_result(plan::B, Some("no answer within 300ms"));
    await_servers("a");
    filter(&to_b("reject with tcp reset"));
    await_result(plan::B, Some("Connection refused (os error 111)"));
    filter("");
    await_result(plan::B, None);
    await_servers("a,b");

    // Probes come from the host's own ports, and translated connections from the SNAT range.
    filter("tcp dport 8080 tcp sport < 49152 reject with tcp reset");
    for backend in [plan::A, plan::B] {
        await_result(backend, Some("Connection refused (os error 111)"));
    }
    await_servers("a,b");
}
