//! The programs forward open flows, with or without a running `dpd`.

mod absence;
mod offloads;
mod switching;
mod visibility;

use std::net::SocketAddr;

use causeway_lab::{Client, Conversation, Dpd, Dual, Endpoint, Netns, Server, Service, Topology, eventually, plan};
use serde_json::{Value, json};

const WEB: Dual = plan::cluster_ip(10);
/// Its backend sees each client by its own address.
const NAT: Dual = plan::cluster_ip(11);
/// Its backend is on the gateway's host.
const LOCAL: Dual = plan::cluster_ip(12);

fn config(attach: &str) -> Value {
    let mut config = Topology::config();
    config["interfaces"].as_array_mut().unwrap().iter_mut().for_each(|interface| interface["attach"] = json!(attach));
    config["egress"] = json!([{"from": plan::CLUSTER_CIDRS, "interface": "wan"}]);
    config["kernelPath"] = json!(true);
    config
}

fn services() -> Vec<Value> {
    let web = Service::new("web", WEB).backends([plan::A]);
    let nat = Service::new("nat", NAT).annotate("causeway/forwarding", "nat").backends([plan::B]);
    let local = Service::new("local", LOCAL).backends([Endpoint::local(plan::GATEWAY_LAN)]);
    [web, nat, local].iter().flat_map(Service::objects).collect()
}

struct Site {
    dpd: Dpd,
    _servers: Vec<Server>,
    net: Topology,
}

impl Site {
    fn new(config: Value) -> Self {
        let net = Topology::new();
        // A veth takes XDP frames only while it has GRO.
        [&net.lan, &net.pods, &net.internet].into_iter().for_each(|host| drop(host.run("ethtool -K eth0 gro on")));
        let mut servers = Vec::from(net.serve_backends());
        servers.push(Server::start(&net.internet, "site", &plan::OFFICE.ports(80)));
        servers.push(Server::start(&net.gateway, "host", &plan::GATEWAY_LAN.ports(plan::BACKEND_PORT)));
        Self { dpd: Dpd::with_manifests(&net.gateway, config, &services()), _servers: servers, net }
    }

    /// Every kind of client, with every kind of destination.
    fn paths(&self) -> Vec<(&Netns, SocketAddr)> {
        let Topology { lan, pod, gateway, .. } = &self.net;
        let ours = [lan, pod, gateway].into_iter().flat_map(|host| [WEB, NAT, LOCAL].map(|to| (host, to)));
        ours.chain([(pod, plan::OFFICE)]).flat_map(|(host, to)| to.ports(80).map(|to| (host, to))).collect()
    }

    /// A TCP and a UDP flow on each path, which have been answered.
    fn open_all(&self) -> Vec<Conversation> {
        let open = |(host, to)| Client::both(host).map(|client| client.open(to));
        let mut flows: Vec<_> = self.paths().into_iter().flat_map(open).collect();
        ask_all(&mut flows);
        flows
    }

    #[track_caller]
    fn await_carrier(&self, path: &str) {
        eventually(&format!("every flow goes by the {path}"), || {
            self.dpd.ctl("flows").as_array().unwrap().iter().all(|flow| flow["path"] == path)
        });
    }
}

/// Who answers each, and whom that server sees.
#[track_caller]
fn ask_all(flows: &mut [Conversation]) -> Vec<causeway_lab::Answer> {
    flows.iter_mut().map(|flow| flow.ask()).collect()
}

/// As much as one call takes.
#[track_caller]
fn echo_all(flows: &mut [Conversation]) {
    flows.iter_mut().for_each(|flow| flow.echo(if matches!(flow, Conversation::Tcp(_)) { 1 << 20 } else { 1200 }));
}
