//! Node ports answer the private network of an interface that has only a /32 and a /128, as some clouds give.

use causeway_lab::{Dpd, Dual, Family, Netns, Topology, Veth, eventually, output_of, plan};
use serde_json::json;

use super::node_ports::{NODE_PORT, assert_access, web};
use crate::reports::await_drop;

const OWN: Dual = Dual::new([10, 0, 0, 2], [0xfd00, 0x10, 0, 0], 2);
const ROUTER: Dual = Dual::new([10, 0, 0, 1], [0xfd00, 0x10, 0, 0], 1);
const PRIVATE_NETWORK: [&str; 2] = ["10.0.0.0/16", "fd00:10::/56"];
const NEIGHBOUR: Dual = Dual::new([10, 0, 1, 5], [0xfd00, 0x10, 0, 1], 5);
/// Within the private network's range, but behind `lan`.
const BRANCH: Dual = Dual::new([10, 0, 9, 5], [0xfd00, 0x10, 0, 9], 5);
/// Private, and behind the cloud's router, but in another network.
const PEERED: Dual = Dual::new([172, 20, 0, 5], [0xfd00, 0x20, 0, 0], 5);
const PUBLIC: Dual = Dual::new([198, 19, 0, 5], [0x2001, 0xdb8, 0x19, 0], 5);

/// Gives the gateway the interface `cloud`, and returns the router there, which has every address beyond it.
fn join_cloud(net: &Topology) -> Netns {
    let cloud = Netns::new("cloud");
    Veth::default().join((&net.gateway, "cloud"), (&cloud, "eth0"));
    cloud.add_address("eth0", ROUTER);
    cloud.default_route(OWN);
    [NEIGHBOUR, PEERED, PUBLIC].into_iter().for_each(|address| cloud.add_address("lo", address));
    for (own, router) in OWN.hosts().into_iter().zip(ROUTER.hosts()) {
        let flag = if own.contains(':') { "nodad" } else { "" };
        net.gateway.ip(&format!("addr add {own} dev cloud {flag}\nroute add {router} dev cloud"));
    }
    net.lan.add_address("lo", BRANCH);
    net.gateway.route(BRANCH.subnets(), plan::LAN);
    cloud
}

/// Whether `dpctl explain` says, for each family, that the client gets through.
fn explained(dpd: &Dpd, client: Dual) -> [bool; 2] {
    explained_with(dpd, client, "")
}

fn explained_with(dpd: &Dpd, client: Dual, options: &str) -> [bool; 2] {
    Family::BOTH.map(|family| {
        let (from, to) = (client.of(family), OWN.port(family, NODE_PORT));
        dpd.ctl(&format!("explain --from {from} --to {to} {options}"))["verdict"] == "forwarded"
    })
}

#[track_caller]
fn assert_only_the_neighbour_is_admitted(net: &Topology, cloud: &Netns, dpd: &Dpd) {
    let refused = [(cloud, PEERED), (cloud, PUBLIC), (&net.lan, BRANCH)];
    assert_access(&[OWN], &[(cloud, NEIGHBOUR)], &refused);
    await_drop(dpd, "node-port-range");
    assert!(dpd.ctl("stats")["drops"]["spoofed"].as_u64().is_none_or(|count| count == 0));
    assert_eq!(explained(dpd, NEIGHBOUR), [true; 2]);
    refused.iter().for_each(|&(_, client)| assert_eq!(explained(dpd, client), [false; 2], "{client:?}"));
}

#[test]
fn a_private_nic_admits_the_network_that_is_routed_through_it() {
    let net = Topology::new();
    let (_servers, cloud) = (net.serve_backends(), join_cloud(&net));
    net.gateway.route([PEERED.subnets(), PUBLIC.subnets()].concat(), ROUTER);
    let mut config = Topology::config();
    config["interfaces"].as_array_mut().unwrap().push(json!({"name": "cloud", "scheme": "internal"}));
    let routes = [PRIVATE_NETWORK.map(String::from), PEERED.subnets(), PUBLIC.subnets()].concat();
    config["offline"] = json!({
        "cloud": {"addresses": OWN.hosts(), "routes": routes},
        "lan": {"routes": BRANCH.subnets()},
        "pods": {"addresses": ["10.42.0.1/24", "fd00:42::1/64"]},
    });
    let dpd = Dpd::with_manifests(&net.gateway, config, &web());
    assert_eq!(explained(&dpd, NEIGHBOUR), [false; 2]);

    // DHCP may bring the route after dpd has started.
    net.gateway.route(PRIVATE_NETWORK, ROUTER);
    eventually("the route is followed", || explained(&dpd, NEIGHBOUR) == [true; 2]);
    assert_only_the_neighbour_is_admitted(&net, &cloud, &dpd);

    // This asks the gateway that `dpctl replay` builds.
    let offline = format!("--config {}", dpd.config_path().display());
    for client in [NEIGHBOUR, PEERED, PUBLIC, BRANCH] {
        assert_eq!(explained_with(&dpd, client, &offline), [client == NEIGHBOUR; 2], "{client:?}");
    }
}

#[test]
fn a_nic_with_only_a_default_route_admits_its_own_range_of_internal_sources() {
    let net = Topology::new();
    let (_servers, cloud) = (net.serve_backends(), join_cloud(&net));
    net.gateway.default_route(ROUTER);
    let mut config = Topology::config();
    let internal = ["10.0.0.0/8", "172.16.0.0/12", "fd00::/8"];
    let interface = json!({"name": "cloud", "scheme": "internet-facing", "internalSources": internal});
    config["interfaces"].as_array_mut().unwrap().push(interface);
    let dpd = Dpd::with_manifests(&net.gateway, config, &web());
    assert_only_the_neighbour_is_admitted(&net, &cloud, &dpd);

    let suggested = output_of(dpd.ctl_command().arg("init"));
    assert!(suggested.contains(r#"# internalSources: ["10.0.0.0/8", "fd00:10::/48"]"#), "{suggested}");
}
