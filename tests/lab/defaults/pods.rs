//! Pods, and the gateway's own Node, are found without being named.

use causeway_lab::{Client, Dpd, Dual, Endpoint, Netns, Process, Service, Topology, Veth, http, node, plan};
use serde_json::{Value, json};

use super::config_without;
use crate::reports::{await_drop, await_warning};

const WEB: Dual = plan::cluster_ip(10);

fn web() -> Vec<Value> {
    Service::new("web", WEB).backends([plan::A]).objects()
}

#[test]
fn with_no_cluster_cidrs_pods_keep_their_cluster_ips_whether_or_not_the_cni_uses_the_nodes_ranges() {
    const BRIDGE: Dual = Dual::new([172, 29, 0, 1], [0xfd00, 0x29, 0, 0], 1);
    const STRAY: Dual = Dual::new([172, 29, 0, 2], [0xfd00, 0x29, 0, 0], 2);
    const PODMAN: Dual = Dual::new([10, 88, 0, 1], [0xfd00, 0x88, 0, 0], 1);
    const CONTAINER: Dual = Dual::new([10, 88, 0, 2], [0xfd00, 0x88, 0, 0], 2);
    let (net, stray) = (Topology::new(), Netns::new("stray"));
    Veth::default().connect((&net.gateway, "cni0", BRIDGE), (&stray, "eth0", STRAY));
    stray.default_route(BRIDGE);
    let container = Netns::new("container");
    Veth::default().connect((&net.gateway, "cni-podman0", PODMAN), (&container, "eth0", CONTAINER));
    container.default_route(PODMAN);
    let mut own = node(plan::NODE, plan::GATEWAY_LAN);
    own["spec"] = json!({"podCIDRs": plan::POD.subnets()});
    let _servers = net.serve_backends();
    let mut dpd = Dpd::with_manifests(&net.gateway, config_without(&["clusterCIDRs"]), &[web(), vec![own]].concat());
    for _ in 0..2 {
        for (host, address) in [(&net.pod, plan::POD), (&stray, STRAY)] {
            let seen = WEB.ports(80).map(|to| Client::tcp(host).ask(to).source.ip());
            assert_eq!(seen, address.both());
        }
        Client::tcp(&container).assert_silent(WEB.ports(80));
        dpd.restart();
    }
}

#[test]
fn a_neighbour_on_an_unlisted_uplink_gains_nothing_by_a_pods_address() {
    const UNUSED: Dual = Dual::new([10, 42, 9, 9], [0xfd00, 0x42, 0, 9], 9);
    let (net, mut config) = (Topology::new(), Topology::config());
    config["interfaces"].as_array_mut().unwrap().remove(0);
    net.internet.add_address("lo", UNUSED);
    let (servers, dpd) = (net.serve_backends(), Dpd::with_manifests(&net.gateway, config, &web()));
    Client::udp(&net.internet).source(UNUSED).assert_silent(WEB.ports(80));
    assert_eq!(servers[0].datagrams(), 0);
    await_drop(&dpd, "spoofed");
}

#[test]
fn the_node_with_our_address_is_taken_for_want_of_a_name_and_named_beside_a_wrong_one() {
    let net = Topology::new();
    let endpoint = Endpoint::local(plan::A).with("nodeName", "gw.corp.example");
    let local = Service::new("web", WEB).spec("internalTrafficPolicy", "Local").backends([endpoint]);
    let objects = [local.objects(), vec![node("gw.corp.example", plan::GATEWAY_LAN)]].concat();
    let (_servers, mut dpd) = (net.serve_backends(), Dpd::with_manifests(&net.gateway, Topology::config(), &objects));
    await_warning(&dpd, &["nodeName", "gw.corp.example"]);
    let doctor = dpd.ctl_command().arg("doctor").arg("--config").arg(dpd.config_path()).output().unwrap();
    assert!(String::from_utf8_lossy(&doctor.stdout).contains("gw.corp.example"), "{doctor:?}");
    dpd.stop();

    let mut command = dpd.command();
    command.env_remove("NODE_NAME");
    let mut process = Process::spawn(command);
    process.wait_until("is ready", |_| http::is_ok(&net.gateway, Dpd::HEALTH, "/readyz"));
    WEB.ports(80).into_iter().for_each(|to| assert_eq!(Client::tcp(&net.lan).ask(to).server, "a"));
    assert_eq!(dpd.ctl("status")["nodeName"], "gw.corp.example");
}
