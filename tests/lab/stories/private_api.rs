//! A load balancer in front of API servers, for the VPN and the data centre only.

use std::net::SocketAddr;

use causeway_lab::{ApiServer, Client, Dpd, Dual, Netns, OpenVpn, Role, Service, Topology, output_of, plan, wait_for};
use serde_json::{Value, json};

use super::{CLOUD_NODE, CloudNode, PRIVATE_RANGES, add_site_behind_lan};
use crate::manual::{self, with_and_without_firewall};
use crate::reports::{await_drop, await_warning};

const RECIPE: &str = "A private API";
const FRONTEND: Dual = plan::ingress_ip(64);
const DATA_CENTRE: Dual = Dual::new([172, 17, 0, 5], [0xfd00, 0x17, 0, 0], 5);
const SECOND_PORT: u16 = 6444;

fn slices(group: &str, backend: Dual, port: u16) -> Vec<Value> {
    Service::new("api", plan::cluster_ip(64)).ports(&[("https", "TCP", 443, port)]).backends([backend]).slices(group)
}

fn kubectl(api: &ApiServer, host: &Netns, server: SocketAddr) -> String {
    let mut kubectl = host.command("kubectl");
    kubectl.arg("--kubeconfig").arg(api.kubeconfig(server, Role::Admin)).arg("--cache-dir").arg(host.run_dir());
    output_of(kubectl.args(["--request-timeout=30s", "get", "namespace", "default", "-o", "name"]))
}

/// The standard gateway is the VPN server; `host`, which runs `dpd`, is that gateway or a node behind it.
fn assert_private(net: &Topology, api: &ApiServer, host: &Netns, heading: &str, backends: &[Value]) -> Dpd {
    let laptop = net.remote_host(1);
    let _vpn = OpenVpn::start(&net.gateway, plan::GATEWAY_WAN.v4.into(), &laptop, &PRIVATE_RANGES);
    // The machine on the LAN is in the data centre by default, and on the campus under its address on the link.
    add_site_behind_lan(net, DATA_CENTRE);
    for ((range, router), source) in plan::INGRESS_CIDRS.iter().zip(plan::GATEWAY_LAN.both()).zip(DATA_CENTRE.both()) {
        net.lan.ip(&format!("route add {range} via {router} src {source}"));
    }
    let dpd = manual::start_with_example(host, heading, manual::block(RECIPE, "yaml", 1), backends);

    let outsiders = [Client::tcp(&net.lan).source(plan::LAN), Client::tcp(&net.internet), Client::tcp(&net.pod)];
    with_and_without_firewall(host, || {
        for frontend in FRONTEND.ports(443) {
            for insider in [&laptop, &net.lan] {
                assert_eq!(kubectl(api, insider, frontend), "namespace/default\n");
            }
        }
        Client::assert_all_silent(&outsiders, FRONTEND.ports(443));
    });
    await_drop(&dpd, "zone");
    await_drop(&dpd, "internal-only");
    dpd
}

#[test]
fn kubectl_works_from_the_vpn_and_the_data_centre_and_nowhere_else() {
    let net = Topology::new();
    let api = ApiServer::start_in(&net.pods, plan::A.v4.into());
    let _second = api.replica(SECOND_PORT);
    let backends = [slices("first", plan::A, ApiServer::PORT), slices("second", plan::B, SECOND_PORT)].concat();
    let dpd = assert_private(&net, &api, &net.gateway, RECIPE, &backends);

    wait_for("both API servers have had connections in both families", || {
        FRONTEND.ports(443).into_iter().for_each(|frontend| drop(Client::tcp(&net.lan).open(frontend)));
        let stats = dpd.ctl("stats");
        let backends = stats["services"][0]["backends"].as_array()?;
        (backends.iter().filter(|backend| backend["flowsCreated"].as_u64() > Some(0)).count() == 4).then_some(())
    });
}

#[test]
fn the_same_holds_on_a_cloud_node_with_one_nic() {
    let net = Topology::new();
    let api = ApiServer::start_in(&net.pods, plan::A.v4.into());
    let CloudNode(node) = CloudNode::new(&net);
    assert_private(&net, &api, &node, CLOUD_NODE, &slices("first", plan::A, ApiServer::PORT));
}

#[test]
fn an_internal_service_that_nobody_can_reach_draws_a_warning() {
    let net = Topology::new();
    let mut config = Topology::config();
    config["zones"] = json!({"partners": {"interfaces": ["wan"]}});
    let internal = |name, n| Service::new(name, plan::cluster_ip(n)).annotate("causeway/scheme", "internal");
    let walled_in = internal("walled-in", 10).annotate("causeway/zones", "partners");
    let dpd =
        Dpd::with_manifests(&net.gateway, config, &[walled_in.objects(), internal("reachable", 11).objects()].concat());
    await_warning(&dpd, &["walled-in", "internal"]);
    assert!(!dpd.ctl("status")["warnings"].to_string().contains("default/reachable"));
}
