//! The host's own sockets are never taken.

use causeway_lab::{Client, Dpd, Dual, Server, Service, Topology, http, plan};
use serde_json::json;

use super::{assert_reaches, in_both_families};
use crate::traffic::{self, NODE_PORT, WEB};

#[test]
fn an_egress_rule_from_everywhere_leaves_the_hosts_connections_alone() {
    let net = Topology::new();
    let _servers = [(&net.internet, plan::OFFICE), (&net.gateway, plan::GATEWAY_WAN)]
        .map(|(host, address)| Server::start(host, host.name(), &address.ports(22)));
    let open = || {
        let paths = [(&net.gateway, plan::OFFICE), (&net.internet, plan::GATEWAY_WAN)].into_iter();
        let paths = paths.flat_map(|(host, to)| Client::both(host).map(|client| (client, to)));
        Vec::from_iter(paths.flat_map(|(client, to)| to.ports(22).map(|to| client.open(to))))
    };
    let (mut flows, mut config) = (open(), Topology::config());
    config["egress"] = json!([{"from": ["0.0.0.0/0", "::/0"], "interface": "wan"}]);
    let dpd = Dpd::with_manifests(&net.gateway, config, &[]);
    for mut flow in flows.drain(..).chain(open()) {
        assert_eq!(flow.ask().source, flow.local_address());
    }
    assert_eq!(dpd.ctl("flows"), json!([]));
}

#[test]
fn a_connection_from_a_port_that_is_a_node_port_gets_its_replies() {
    let net = Topology::new();
    let _servers = (net.serve_backends(), Server::start(&net.lan, "lan", &plan::LAN.ports(22)));
    let _dpd = traffic::gateway(&net);
    for (client, to) in Client::both(&net.gateway).iter().flat_map(|it| plan::LAN.ports(22).map(|to| (it, to))) {
        let mut flow = client.clone().source_port(NODE_PORT).open(to);
        assert_eq!(flow.ask().server, "lan");
        flow.echo(5000);
    }
    plan::GATEWAY_LAN.ports(NODE_PORT).into_iter().for_each(|to| assert_eq!(Client::tcp(&net.lan).ask(to).server, "a"));
}

/// As on Google Cloud.
#[test]
fn a_probe_to_a_load_balancers_address_that_is_a_local_route_is_answered() {
    let net = Topology::new();
    in_both_families(&net.gateway, "route add local {0} dev wan", &[WEB]);
    let (_servers, _dpd) = (net.serve_backends(), traffic::gateway(&net));
    assert_reaches(Client::both(&net.internet), WEB, "a");
    WEB.ports(Dpd::HEALTH.port())
        .into_iter()
        .for_each(|to| assert!(http::is_ok(&net.internet, to, "/healthz"), "{to}"));
}

/// As NodeLocal DNSCache does.
#[test]
fn a_cache_that_holds_the_dns_cluster_ip_answers_for_it() {
    const DNS: Dual = plan::cluster_ip(53);
    let net = Topology::new();
    let service = Service::new("kube-dns", DNS).port(53, plan::BACKEND_PORT).backends([plan::A]);
    let (_servers, _dpd) =
        (net.serve_backends(), Dpd::with_manifests(&net.gateway, Topology::config(), &service.objects()));
    let await_all = |server, addresses: &[_]| {
        let clients = [&net.pod, &net.gateway].into_iter().flat_map(Client::both);
        clients.for_each(|client| addresses.iter().for_each(|&to| client.await_server(to, server)));
    };
    await_all("a", &DNS.ports(53));
    // The device stays down, and only IPv4 uses the address of such a device.
    net.gateway.ip(&format!("link add nodelocaldns type bridge\naddress add {} dev nodelocaldns", DNS.v4));
    let cache = Server::start(&net.gateway, "cache", &DNS.ports(53)[..1]);
    await_all("cache", &DNS.ports(53)[..1]);
    drop(cache);
    net.gateway.ip("link del nodelocaldns");
    await_all("a", &DNS.ports(53));
}
