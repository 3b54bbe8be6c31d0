//! From a boot until the Services are known. `tests/vm/package.rs` has a real boot.

use std::fs;

use causeway_lab::{Client, Dpd, Netns, Server, Service, Topology, Veth, output_of, plan};
use serde_json::{Value, json};

use crate::kernel_state::Snapshot;

/// Runs a gateway with the objects, and then leaves only what a reboot would.
fn after_a_reboot(net: &Topology, objects: &[Value]) -> Dpd {
    let mut dpd = Dpd::with_manifests(&net.gateway, Topology::config(), objects);
    dpd.stop();
    reboot(net, &dpd);
    dpd
}

pub fn reboot(net: &Topology, dpd: &Dpd) {
    let files = ["services", "amendments", "frontends"].map(|name| net.gateway.data_dir().join(name));
    let kept = files.clone().map(|path| fs::read(path).unwrap());
    dpd.cleanup();
    files.iter().zip(kept).for_each(|(path, content)| fs::write(path, content).unwrap());
}

pub fn close(dpd: &Dpd) {
    output_of(dpd.command().arg("--close"));
}

#[test]
fn the_last_frontends_are_closed_on_every_link_until_dpd_starts_and_nothing_else_is() {
    let (net, own, late) = (Topology::new(), plan::GATEWAY_WAN, Netns::new("late"));
    let on_host = Service::new("on-host", plan::cluster_ip(10)).port(8443, 8443).load_balancer([own]).backends([own]);
    let far = Service::new("far", plan::cluster_ip(11)).load_balancer([plan::ingress_ip(1)]).node_port(30080);
    let services = [on_host, far.backends([plan::A])].map(|it| it.source_ranges(plan::OFFICE.subnets()).objects());
    let mut dpd = after_a_reboot(&net, &services.concat());
    let _servers =
        (net.serve_backends(), Server::start(&net.gateway, "host", &[own.ports(8443), own.ports(22)].concat()));
    crate::rules::dnat(&net.gateway, &["th dport {80, 30080}"]);
    let closed = [own.ports(8443), own.ports(30080), plan::ingress_ip(1).ports(80), plan::cluster_ip(99).ports(80)];
    closed.concat().into_iter().for_each(|to| drop(Client::udp(&net.internet).ask(to)));

    let in_range = plan::cluster_ip(53);
    net.gateway.add_address("lo", in_range);
    let _cache = Server::start(&net.gateway, "cache", &in_range.ports(53));
    close(&dpd);
    net.gateway.ip("link add causeway1 type bridge");
    assert!(!dpd.command().output().unwrap().status.success(), "a start that fails opens nothing");
    net.gateway.ip("link del causeway1");
    let address = |last: u8| causeway_lab::Dual::new([172, 30, 0, last], [0xfd00, 0x30, 0, 0], last.into());
    Veth::default().connect((&net.gateway, "late", address(1)), (&late, "eth0", address(2)));
    late.default_route(address(1));
    for host in [&net.internet, &late] {
        Client::assert_all_silent(&Client::both(host), closed.concat());
        [own.ports(22), in_range.ports(53)].concat().into_iter().for_each(|to| Client::udp(host).open(to).echo(4000));
        plan::A.ports(plan::BACKEND_PORT).into_iter().for_each(|to| drop(Client::tcp(host).ask(to)));
    }

    dpd.start();
    close(&dpd);
    own.ports(8443).into_iter().for_each(|to| drop(Client::tcp(&net.internet).source(plan::OFFICE).ask(to)));
    Client::tcp(&net.internet).assert_silent(own.ports(8443));
    assert!(!net.gateway.run("nft list tables").contains("closed"));
}

#[test]
fn a_broken_config_closes_them_all_the_same_and_cleaning_up_opens_them() {
    let net = Topology::new();
    // More than one transaction holds.
    let ports = Vec::from_iter((1..=8000).map(|n| json!({"name": format!("p{n}"), "port": n})));
    let many = Service::new("many", plan::cluster_ip(10)).load_balancer([plan::GATEWAY_WAN]).spec("ports", ports);
    let mut dpd = after_a_reboot(&net, &[many.object()]);
    let (untouched, config) = (Snapshot::of(&net.gateway), dpd.config());
    dpd.write("causeway.yaml", "misspelt: true");
    close(&dpd);
    let table = net.gateway.run("nft list table inet causeway-closed");
    assert_eq!(table.matches(" . tcp . ").count(), 2 * 8000);
    dpd.set_config(&config);
    dpd.cleanup();
    untouched.assert_unchanged(&net.gateway);
}
