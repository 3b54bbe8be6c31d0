//! Damaged configs, manifests, stored Services and requests: each is refused in one line, or goes all the way to tables.

use causeway_dataplane::{FlowTable, TablesBuilder, Tick, Wiring};
use causeway_lab::damage::try_damaged;

use super::*;
use crate::api::{self, Audience, Request};

const OBJECTS: &str = r#"kind: Service
metadata:
  name: web
  creationTimestamp: "2025-01-01T00:00:00Z"
  labels: {tier: web}
  annotations:
    causeway/scheme: internal
    causeway/zones: vpn, office
    causeway/forwarding: dsr
    causeway/health-check: http /ready
    causeway/deny-source-ranges: 192.0.2.0/25
spec:
  type: LoadBalancer
  clusterIPs: [10.43.0.9, "fd00:43::9"]
  externalIPs: [203.0.113.1]
  externalTrafficPolicy: Local
  healthCheckNodePort: 30999
  sessionAffinity: ClientIP
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}}
  loadBalancerSourceRanges: [198.51.100.0/24]
  ports: [{name: a, port: 80, nodePort: 30080}, {name: b, port: 69, protocol: UDP}]
status: {loadBalancer: {ingress: [{ip: 192.0.2.1, ipMode: VIP}]}}
---
kind: EndpointSlice
metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: a, port: 8080}]
endpoints:
  - {addresses: [10.42.0.5], nodeName: gw, conditions: {ready: true}, hints: {forZones: [{name: z}]}}
---
kind: Endpoints
metadata: {name: web}
subsets: [{addresses: [{ip: 10.42.0.6, targetRef: {name: pod}}], ports: [{name: b, port: 69, protocol: UDP}]}]
---
{"kind": "List", "items": [{"kind": "Node", "metadata": {"name": "gw"}, "spec": {"podCIDRs": ["10.42.0.0/24"]},
  "status": {"addresses": [{"type": "InternalIP", "address": "192.168.50.1"}]}},
  {"kind": "ServiceCIDR", "metadata": {"name": "k"}, "spec": {"cidrs": ["10.43.0.0/16"]}}]}
"#;

/// The keys that the manual's examples leave out.
const RARE_KEYS: &str = r#"interfaces:
  - {name: wan, scheme: internet-facing, attach: dpdk, device: "net_memif0,role=server", reversePath: loose}
  - {name: lan, scheme: internal, snatAddresses: [192.168.50.9]}
clients: {ada: [10.9.1.2, "fd00:9::2"]}
limits: {internet-facing: {flows: 2000, newFlowsPerSecond: 200}}
connectionLog: {file: log, ipfix: "192.168.50.9:4739"}
conntrack: {maxFlows: 4096, timeouts: {udp: 5m, tcpEstablished: 24h}}
snat: {ports: 49152-65535}
fleet:
  track: [lan]
  replication: {address: "192.168.50.1:10257", keyFile: key}
  pools: [{name: p, scheme: internal, addresses: [192.168.50.200-192.168.50.209]}]
"#;

fn objects() -> Vec<Object> {
    manifests::parse(OBJECTS, Path::new("m")).unwrap()
}

fn compiled(config: &Config, objects: &[Object]) -> Option<TablesBuilder> {
    let (plan, mut builder) = (offline(config, file(objects)).ok()?, TablesBuilder::new(Vec::new()));
    builder.set_host(&plan.network, &plan.policy, &Wiring::default());
    builder.set_routing(causeway_dataplane::Routing::plain(&plan.network), &[]);
    builder.set_services(plan.services.into_iter().map(|it| (it.name.clone(), Some(it))));
    builder.change_names(&Vec::from_iter(config.names().into_iter().map(|(at, name)| (at, Some(name)))));
    plan.warnings.iter().for_each(assert_one_line);
    Some(builder)
}

fn assert_one_line(message: &impl ToString) {
    assert!(
        !message.to_string().contains(|sign: char| sign.is_control() || sign == '\u{202e}'),
        "{}",
        message.to_string()
    );
}

#[test]
fn property_a_damaged_config_is_refused_or_served() {
    let read = |page| std::fs::read_to_string(format!("{}/../docs/{page}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let manual = ["configuration", "recipes", "access", "fleet"].map(read).concat();
    let examples = manual.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let (samples, objects) = (Vec::from_iter(examples.chain([RARE_KEYS, CONFIG].repeat(4))), objects());
    Config::parse(RARE_KEYS, Path::new("c")).unwrap();
    try_damaged(&samples, |text| {
        let config = Config::parse(&String::from_utf8_lossy(text), Path::new("c")).inspect_err(assert_one_line);
        config.is_ok_and(|config| compiled(&config, &objects).is_some())
    });
}

#[test]
fn property_a_damaged_manifest_is_refused_or_served_and_stored() {
    let config = config("");
    try_damaged(&[OBJECTS], |text| {
        let parsed = manifests::parse(&String::from_utf8_lossy(text), Path::new("m")).inspect_err(assert_one_line);
        let Ok(objects) = parsed else { return false };
        let stored = planned("", &objects).checkpoint().encode();
        assert_eq!(Checkpoint::decode(&stored).unwrap().encode(), stored);
        compiled(&config, &objects).is_some()
    });
}

#[test]
fn property_damaged_stored_services_with_a_right_checksum_are_refused_or_served() {
    let (config, stored) = (config(""), planned("", &objects()).checkpoint().encode());
    let (header, body) = stored.split_at(16);
    try_damaged(&[body], |body| {
        let bytes = [&header[..12], &crc32c::crc32c(body).to_le_bytes(), body].concat();
        assert!(Checkpoint::decode(&bytes).is_err() || Checkpoint::decode_restricted(&bytes).is_ok());
        let Ok(checkpoint) = Checkpoint::decode(&bytes) else { return false };
        let changes = Planner::restore(&config, checkpoint, Amendments::decode(body).ok()).take_changes();
        TablesBuilder::new(Vec::new()).set_services(changes);
        true
    });
}

#[test]
fn property_a_damaged_question_is_refused_or_answered() {
    let (builder, table) =
        (compiled(&config("clients: {ada: [192.168.50.7]}"), &objects()).unwrap(), FlowTable::on_heap(64));
    try_damaged(
        &["192.168.50.7 default/web:a lan", "ada 192.0.2.1:80 wan", "198.51.100.7:53 [fd00:43::9]:69 lo"],
        |text| {
            let text = String::from_utf8_lossy(text);
            let [from, to, interface] = text.split(' ').collect::<Vec<_>>()[..] else { return false };
            let answer =
                |request: serde_json::Value| match Request::decode(format!("{} {request}", api::BUILD).as_bytes()) {
                    Ok(Request::Explain(it)) => it.answer(&builder, &table, Tick::default(), &|_| None).is_ok(),
                    Ok(Request::Reach(it)) => it.answer(&builder).is_ok(),
                    _ => false,
                };
            let name = api::parse_service_name(to).ok();
            let (Ok(from), Ok(to)) = (from.parse::<api::Who>(), to.parse::<api::Target>()) else { return false };
            let fields = serde_json::json!({"from": from, "to": to, "interface": interface});
            name.inspect(|name| drop(Audience::of(&builder, name)));
            answer(serde_json::json!({"explain": fields})) & answer(serde_json::json!({"reach": fields}))
        },
    );
}
