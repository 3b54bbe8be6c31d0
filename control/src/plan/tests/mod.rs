//! Objects in, specs out. This file builds the objects and abbreviates the specs.

mod access;
mod amendments;
mod backends;
mod changes;
mod damage;
mod frontends;
mod limits;
mod policy;

use std::path::Path;
use std::sync::Arc;

use causeway_dataplane::spec::{ServiceName, ServiceSpec};

use super::*;
use crate::cluster::{Kind, Manifest, Object, Update, manifests};
use crate::config::Config;

const CONFIG: &str = "
nodeName: gw
manifests: [m]
clusterCIDRs: [10.42.0.0/16]
externalIPs: {allow: [0.0.0.0/0, '::/0']}
interfaces: [{name: wan, scheme: internet-facing}, {name: lan, scheme: internal}, {name: 'tun*', scheme: internal}]
zones: {vpn: {interfaces: [tun0]}, office: {interfaces: [wan], sources: [198.51.100.0/24]}}
offline:
  wan: {addresses: [203.0.113.1/24], routes: [0.0.0.0/0]}
  lan: {addresses: [192.168.50.1/24]}
";

/// `CONFIG`, with the top-level keys of `changes` in place of its own.
fn config(changes: &str) -> Config {
    Config::parse(&format!("{changes}\n<<:{}", CONFIG.replace('\n', "\n  ")), Path::new("/c.yaml")).unwrap()
}

fn object(text: &str) -> Object {
    manifests::parse(text, Path::new("m")).unwrap().remove(0)
}

/// A Service with ClusterIP 10.43.0.`n` and port 80. Each part is the inside of a mapping, and overrides that.
fn service_with(name: &str, n: u8, metadata: &str, spec: &str, ingress: &str) -> Object {
    object(&format!(
        "{{kind: Service, metadata: {{name: {name}, {metadata}}}, status: {{loadBalancer: {{ingress: [{ingress}]}}}},
          spec: {{<<: {{clusterIP: 10.43.0.{n}, ports: [{{port: 80}}]}}, {spec}}}}}"
    ))
}

fn service(name: &str, n: u8, spec: &str) -> Object {
    service_with(name, n, "", spec, "")
}

/// Each endpoint is a host number in 10.42.0.0/24 or an address, and then words for what sets it apart.
fn slice_with(name: &str, owner: &str, ports: &str, endpoints: &[&str]) -> Object {
    let endpoint = |text: &&str| {
        let mut words = text.split(' ');
        let address = words.next().unwrap();
        let address = if address.contains(['.', ':']) { address.to_owned() } else { format!("10.42.0.{address}") };
        let (mut fields, mut hints) = (String::new(), String::new());
        for word in words {
            match word.split_once('=').unwrap_or((word, "")) {
                ("local", _) => fields += "nodeName: gw, ",
                ("on", node) => fields += &format!("nodeName: {node}, "),
                ("unready", _) => fields += "conditions: {ready: false, serving: false}, ",
                ("draining", _) => fields += "conditions: {ready: false, terminating: true}, ",
                ("serving", _) => fields += "conditions: {ready: false}, ",
                ("zone", zone) => hints += &format!("forZones: [{{name: {zone}}}], "),
                ("node", node) => hints += &format!("forNodes: [{{name: {node}}}], "),
                other => panic!("{other:?}"),
            }
        }
        format!("{{addresses: ['{address}', 10.9.9.9], {fields} hints: {{{hints}}}}}")
    };
    let endpoints = endpoints.iter().map(endpoint).collect::<Vec<_>>().join(", ");
    object(&format!(
        "{{kind: EndpointSlice, metadata: {{name: {name}, labels: {{kubernetes.io/service-name: {owner}}}}},
          ports: [{ports}], endpoints: [{endpoints}]}}"
    ))
}

fn slice(owner: &str, endpoints: &[&str]) -> Object {
    slice_with(&format!("{owner}-1"), owner, "{port: 8080}", endpoints)
}

fn node(name: &str, zone: &str, address: &str) -> Object {
    object(&format!(
        "{{kind: Node, metadata: {{name: {name}, labels: {{topology.kubernetes.io/zone: {zone}}}}},
          status: {{addresses: [{{type: Hostname, address: h}}, {{type: InternalIP, address: '{address}'}}]}}}}"
    ))
}

fn service_cidr(range: &str) -> Object {
    object(&format!("{{kind: ServiceCIDR, metadata: {{name: kubernetes}}, spec: {{cidrs: [{range}]}}}}"))
}

fn file(objects: &[Object]) -> Update {
    Update::Manifests(vec![Manifest { path: "/m/a.yaml".into(), objects: Some(objects.into()) }])
}

fn list(planner: &mut Planner, kinds: &[Kind], objects: &[Object]) {
    for &kind in kinds {
        planner.apply(Update::Listed(kind, objects.iter().filter(|object| object.kind() == kind).cloned().collect()));
    }
}

fn planned(changes: &str, objects: &[Object]) -> Planner {
    offline(&config(changes), file(objects)).unwrap().planner
}

fn info(planner: &Planner, name: &str) -> ServiceInfo {
    planner.service(&ServiceName { namespace: "default".into(), name: name.into() }).expect(name)
}

fn spec(planner: &Planner, name: &str) -> Arc<ServiceSpec> {
    info(planner, name).spec.expect(name)
}

/// The frontends, with `!` after an exclusive one.
fn frontends(planner: &Planner, name: &str) -> String {
    let spec = spec(planner, name);
    let frontends = spec.ports.iter().flat_map(|port| &port.frontends);
    frontends.map(|f| format!("{}{}", f.address, if f.exclusive { "!" } else { "" })).collect::<Vec<_>>().join(" ")
}

/// The first port's backends by host number, with `c` for the cluster set and `l` for the local one.
fn backends(planner: &Planner, name: &str) -> String {
    let brief = |backend: &causeway_dataplane::spec::BackendSpec| {
        let host = backend.address.ip().to_string().replace("10.42.0.", "");
        format!(
            "{host}{}{}",
            if backend.in_cluster_set { "c" } else { "" },
            if backend.in_local_set { "l" } else { "" }
        )
    };
    spec(planner, name).ports[0].backends.iter().map(brief).collect::<Vec<_>>().join(" ")
}

/// An empty `part` asks for no warning, and any other for exactly one that holds it.
#[track_caller]
fn assert_warning(warnings: &[String], part: &str) {
    let as_expected =
        if part.is_empty() { warnings.is_empty() } else { matches!(warnings, [one] if one.contains(part)) };
    assert!(as_expected, "expected {part:?} in {warnings:?}");
}

/// The changed Services, with `-` before one that is gone.
fn changed(planner: &mut Planner) -> String {
    let mut changes = planner.take_changes();
    changes.sort_by(|a, b| a.0.cmp(&b.0));
    let brief = changes.iter().map(|(name, spec)| format!("{}{}", if spec.is_none() { "-" } else { "" }, name.name));
    brief.collect::<Vec<_>>().join(" ")
}
