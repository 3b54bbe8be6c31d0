//! A real Prometheus scrapes a gateway, and is asked what the dashboard and the alerts ask.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::process::Command;

use causeway_lab::{
    ApiServer, Client, Dpd, Endpoint, Family, Netns, Process, Role, Service, Topology, eventually, http, node,
    output_of, plan,
};
use serde_json::{Value, json};

const ALERTS: &str = include_str!("../../deploy/alerts.yaml");
const DASHBOARD: &str = include_str!("../../deploy/dashboard.json");
const PROMETHEUS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9090);

struct Prometheus {
    host: Netns,
    _process: Process,
}

impl Prometheus {
    /// It has the shipped alerts, but that none waits before it fires.
    fn start(host: &Netns) -> Self {
        let rules = String::from_iter(ALERTS.split_inclusive('\n').filter(|line| !line.trim().starts_with("for:")));
        let config = json!({
            "global": {"scrape_interval": "500ms", "scrape_timeout": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "causeway", "static_configs": [{"targets": [Dpd::METRICS]}]}],
        });
        std::fs::write(host.run_dir().join("rules.yaml"), rules).unwrap();
        std::fs::write(host.run_dir().join("prometheus.yaml"), config.to_string()).unwrap();
        let mut process = host.spawn(&format!(
            "prometheus --config.file=/run/prometheus.yaml --storage.tsdb.path=/run/samples --web.listen-address={PROMETHEUS}"
        ));
        process.wait_until("is ready", |_| http::is_ok(host, PROMETHEUS, "/-/ready"));
        Self { host: host.clone(), _process: process }
    }

    /// The series that have a number.
    fn ask(&self, query: &str) -> Vec<Value> {
        let escaped = String::from_iter(query.bytes().map(|byte| format!("%{byte:02x}")));
        let answer = http::get(&self.host, PROMETHEUS, &format!("/api/v1/query?query={escaped}")).unwrap().json();
        let series = answer["data"]["result"].as_array().unwrap_or_else(|| panic!("{query}: {answer}"));
        series.iter().filter(|it| it["value"][1] != "NaN").cloned().collect()
    }

    #[track_caller]
    fn await_alert(&self, name: &str, labels: &str) {
        let query = format!(r#"ALERTS{{alertstate="firing", alertname="{name}", {labels}}}"#);
        eventually(&format!("{name} fires"), || !self.ask(&query).is_empty());
    }
}

#[test]
fn every_panel_has_data_and_planted_faults_fire_their_alerts() {
    let (net, api) = (Topology::new(), ApiServer::start());
    let service = |name, n| Service::new(name, plan::cluster_ip(n));
    let web = service("web", 10).load_balancer([plan::ingress_ip(1)]).backends([plan::A]);
    api.apply(
        &[
            vec![node(plan::NODE, plan::GATEWAY_LAN)],
            web.objects(),
            service("kubernetes", 1).backends([plan::B]).slices("own"),
        ]
        .concat(),
    );
    let mut config = Topology::config();
    config["egress"] = json!([{"from": plan::CLUSTER_CIDRS, "interface": "wan"}]);
    config["snat"] = json!({"ports": "61000-61015"});
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    let mut dpd = Dpd::with_kubeconfig(&net.gateway, config.clone(), access.kubeconfig(Role::NodeProxier));
    let prometheus = Prometheus::start(&net.gateway);
    eventually("the gateway is scraped", || !prometheus.ask("causeway_ready == 1").is_empty());
    let faults = prometheus
        .ask(r#"causeway_service_unavailable{service_name="default/web"} or causeway_snat_ports_used_ratio > 0"#);
    assert_eq!(faults, [] as [Value; 0]);

    api.apply(
        &[
            service("empty", 11).objects(),
            service("typo", 12).backends([plan::A]).annotate("causeway/zone", "vpn").objects(),
        ]
        .concat(),
    );
    let frontend = plan::ingress_ip(1).port(Family::V4, 80);
    let _open = Vec::from_iter((0..14).map(|_| Client::tcp(&net.internet).open(frontend)));
    let [outsider, pod] = [&net.internet, &net.pods].map(|host| host.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap());
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let query =
        |target: &Value| target["expr"].as_str().unwrap().replace("$gateway", ".*").replace("$__rate_interval", "1m");
    let mut empty = BTreeSet::from_iter(targets.map(query));
    assert!(empty.len() > 15);
    eventually("every panel has data", || {
        outsider.send_to(b"?", plan::cluster_ip(10).port(Family::V4, 80)).unwrap();
        pod.send_to(b"?", plan::INTERNET.port(Family::V4, 9)).ok();
        let now = output_of(Command::new("date").args(["--utc", "+%FT%T.%NZ"]));
        let annotations = json!({"endpoints.kubernetes.io/last-change-trigger-time": now.trim()});
        let endpoints = json!([{"addresses": [plan::A.v6], "targetRef": {"name": now.trim()}}]);
        api.patch(
            &ApiServer::path(&web.objects()[1]),
            &json!({"metadata": {"annotations": annotations}, "endpoints": endpoints}),
        );
        empty.retain(|query| prometheus.ask(query).is_empty());
        empty.is_empty()
    });
    let changes = |dpd: &Dpd| dpd.ctl("stats")["changeDelays"].clone();
    api.apply(&service("marker", 13).backends([plan::B]).objects());
    Client::tcp(&net.lan).await_server(plan::cluster_ip(13).port(Family::V4, 80), "b");
    let before = changes(&dpd);
    api.patch(&ApiServer::path(&web.objects()[1]), &json!({"metadata": {"labels": {"seen": "yes"}}}));
    api.apply(&service("marker", 13).backends([plan::C]).objects());
    Client::tcp(&net.lan).await_server(plan::cluster_ip(13).port(Family::V4, 80), "c");
    assert_eq!(changes(&dpd), before, "a label is no change");
    eventually("the egress rule has counted", || {
        !prometheus.ask(r#"causeway_egress_packets_total{rule="1"} > 0"#).is_empty()
    });
    let (ports, explained) =
        (dpd.ctl("stats")["snatPorts"].clone(), dpd.tell("explain --from 10.42.0.11 --to 203.0.113.9:9"));
    assert_eq!(json!([ports["backend"], ports["used"], ports["total"]]), json!(["10.42.0.11:8080", 14, 16]));
    assert!(explained.contains("egress rule 1 masquerades"), "{explained}");

    prometheus.await_alert("CausewayServiceHasNoBackend", r#"service_name="default/empty""#);
    prometheus.await_alert("CausewayServiceRefused", r#"service_name="default/typo""#);
    prometheus.await_alert("CausewaySnatPortsFilling", "");
    assert_eq!(
        prometheus.ask(r#"ALERTS{service_name="default/web"} or ALERTS{alertname="CausewayUnhealthy"}"#),
        [] as [Value; 0]
    );
    dpd.write("causeway.yaml", "interfaces: []");
    prometheus.await_alert("CausewayConfigNotInForce", "");
    drop(api);
    prometheus.await_alert("CausewaySourceDown", r#"source="api""#);
    dpd.kill();
    prometheus.await_alert("CausewayDown", "");
}

#[test]
fn a_service_is_found_by_its_addresses_and_shows_its_pods() {
    let net = Topology::new();
    let named = Endpoint::remote(plan::A)
        .with("targetRef", json!({"kind": "Pod", "name": "web-7f9"}))
        .with("nodeName", "worker-2");
    let web = Service::new("web", plan::cluster_ip(10)).node_port(30080).backends([named]);
    let other = Service::new("other", plan::cluster_ip(11)).backends([plan::A, plan::B]);
    let dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &[web.objects(), other.objects()].concat());
    let found = |address: &str| {
        let services = dpd.ctl(&format!("services {address}"));
        Vec::from_iter(services.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned())).join(" ")
    };
    let addresses = ["10.43.0.10", "[fd00:43::b]:80", "192.168.50.1:30080", "10.42.0.12:8080", "10.42.0.11"];
    assert_eq!(addresses.map(found), ["web", "other", "web", "other", "other web"]);
    assert!(dpd.tell("services 10.43.0.10").contains("10.42.0.11:8080 pod web-7f9 on worker-2 (in use"));
    let missing = dpd.ctl_command().args(["services", "10.43.0.10:81"]).output().unwrap();
    assert!(
        !missing.status.success() && String::from_utf8_lossy(&missing.stderr).contains("no Service has 10.43.0.10:81")
    );
}
