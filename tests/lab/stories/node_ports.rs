//! Node ports are closed to the world.

use causeway_lab::{Client, Dpd, Dual, Netns, Service, Topology, plan};
use serde_json::{Value, json};

use super::{CLOUD_NODE, CloudNode, add_site_behind_lan};
use crate::manual::{self, with_and_without_firewall};
use crate::reports::{await_drop, await_warning};

pub const NODE_PORT: u16 = 30080;
const LOAD_BALANCER: Dual = Dual::new([172, 20, 0, 5], [0xfd00, 0x20, 0, 0], 5);
const CAMPUS: Dual = Dual::new([172, 30, 0, 5], [0xfd00, 0x30, 0, 0], 5);

pub fn web() -> Vec<Value> {
    Service::new("web", plan::cluster_ip(10)).node_port(NODE_PORT).backends([plan::A]).objects()
}

fn clients(places: &[(&Netns, Dual)]) -> Vec<Client> {
    places.iter().flat_map(|&(host, source)| Client::both(host).map(|client| client.source(source))).collect()
}

#[track_caller]
pub fn assert_access(node: &[Dual], admitted: &[(&Netns, Dual)], refused: &[(&Netns, Dual)]) {
    let frontends: Vec<_> = node.iter().flat_map(|address| address.ports(NODE_PORT)).collect();
    for client in clients(admitted) {
        frontends.iter().for_each(|&frontend| assert_eq!(client.ask(frontend).server, "a"));
    }
    if !refused.is_empty() {
        Client::assert_all_silent(&clients(refused), frontends);
    }
}

fn network() -> Topology {
    let net = Topology::new();
    add_site_behind_lan(&net, LOAD_BALANCER);
    add_site_behind_lan(&net, CAMPUS);
    net
}

#[test]
fn by_default_only_the_clusters_network_is_admitted() {
    let net = network();
    let _servers = net.serve_backends();
    let dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &web());
    assert_access(
        &[plan::GATEWAY_WAN, plan::GATEWAY_LAN],
        &[(&net.lan, plan::LAN), (&net.pod, plan::POD), (&net.gateway, plan::GATEWAY_LAN)],
        &[(&net.internet, plan::INTERNET), (&net.internet, plan::STRANGER), (&net.lan, LOAD_BALANCER)],
    );
    await_drop(&dpd, "node-port-range");
}

#[test]
fn the_recipe_admits_the_load_balancers_subnet_too() {
    let net = network();
    let _servers = net.serve_backends();
    let _dpd = manual::start(&net.gateway, "Node ports for the cluster and its load balancer", &web());
    with_and_without_firewall(&net.gateway, || {
        assert_access(
            &[plan::GATEWAY_WAN, plan::GATEWAY_LAN],
            &[(&net.lan, plan::LAN), (&net.pod, plan::POD), (&net.lan, LOAD_BALANCER)],
            &[(&net.internet, plan::STRANGER), (&net.lan, CAMPUS)],
        );
    });
}

#[test]
fn the_same_holds_on_a_cloud_node_with_one_nic() {
    let net = network();
    let _servers = net.serve_backends();
    let CloudNode(node) = CloudNode::new(&net);
    let _dpd = manual::start(&node, CLOUD_NODE, &web());
    with_and_without_firewall(&node, || {
        assert_access(
            &[CloudNode::ADDRESS],
            &[(&net.lan, plan::LAN), (&net.pod, plan::POD), (&net.lan, LOAD_BALANCER)],
            &[(&net.internet, plan::STRANGER), (&net.lan, CAMPUS)],
        );
    });
}

#[test]
fn they_stay_closed_with_a_reason_when_the_clusters_network_is_unknown() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let CloudNode(node) = CloudNode::new(&net);
    let config =
        json!({"interfaces": [{"name": "eth0", "scheme": "internet-facing"}], "conntrack": {"maxFlows": 1024}});
    let dpd = Dpd::with_manifests(&node, config, &web());
    assert_access(
        &[CloudNode::ADDRESS],
        &[(&node, CloudNode::ADDRESS)],
        &[(&net.internet, plan::STRANGER), (&net.gateway, CloudNode::ROUTER), (&net.pod, plan::POD)],
    );
    await_warning(&dpd, &["nodePorts.sourceRanges"]);
}

#[test]
fn opening_them_to_everybody_works_and_is_warned_about() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let mut config = Topology::config();
    config["nodePorts"] = json!({"sourceRanges": ["0.0.0.0/0", "::/0"]});
    let dpd = Dpd::with_manifests(&net.gateway, config, &web());
    assert_access(&[plan::GATEWAY_WAN], &[(&net.internet, plan::STRANGER)], &[]);
    await_warning(&dpd, &["nodePorts.sourceRanges", "0.0.0.0/0"]);
}
