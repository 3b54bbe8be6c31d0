//! Beside what network plugins do to a host's hooks. These also run in guests, where Linux 6.1 has no tcx.

use causeway_lab::{Client, Conversation, Dpd, Dual, Netns, Server, Service, Topology, Veth, eventually, plan};
use serde_json::json;

use crate::plugins::{Cilium, calico_resync, hold_queue, shape_as_bandwidth_plugin};
use crate::reports::{attachment, await_interface, await_warning};

const WEB: Dual = plan::cluster_ip(10);
const BULK: usize = 1 << 20;

fn start(net: &Topology) -> Dpd {
    let web = Service::new("web", WEB).load_balancer([plan::ingress_ip(1)]).backends([plan::A]);
    Dpd::with_manifests(&net.gateway, Topology::config(), &web.objects())
}

fn connections(net: &Topology) -> Vec<Conversation> {
    let open = |host| WEB.ports(80).map(|to| Client::tcp(host).open(to));
    [&net.lan, &net.pod, &net.gateway].into_iter().flat_map(open).collect()
}

#[track_caller]
fn assert_served(net: &Topology, open: &mut [Conversation]) {
    open.iter_mut().for_each(|connection| assert_eq!(connection.ask().server, "a"));
    connections(net).iter_mut().for_each(|connection| connection.echo(BULK));
    WEB.ports(80).into_iter().for_each(|to| Client::udp(&net.gateway).open(to).echo(40_000));
}

#[test]
fn cilium_may_come_first_or_second_and_its_programs_see_what_is_not_ours() {
    let net = Topology::new();
    let (_servers, _host) = (net.serve_backends(), Server::start(&net.gateway, "host", &plan::GATEWAY_LAN.ports(22)));
    let _before = Cilium::attach(&net.gateway, "pods", Cilium::ACCEPT);
    let mut dpd = start(&net);
    let mut open = connections(&net);
    let policy = Cilium::attach(&net.gateway, "lan", Cilium::DROP);
    let _after = ["pod0", "wan"].map(|link| Cilium::attach(&net.gateway, link, Cilium::ACCEPT));
    Client::tcp(&net.lan).assert_silent(plan::GATEWAY_LAN.ports(22));
    drop(policy);
    plan::GATEWAY_LAN.ports(22).into_iter().for_each(|to| Client::tcp(&net.lan).await_server(to, "host"));
    plan::GATEWAY_LAN.ports(22).into_iter().for_each(|to| Client::tcp(&net.lan).open(to).echo(BULK));
    assert_served(&net, &mut open);
    net.gateway.sh("for link in pod0 pods causeway0; do tc qdisc del dev $link clsact || true; done");
    WEB.ports(80).into_iter().for_each(|to| Client::udp(&net.pod).await_server(to, "a"));
    assert_served(&net, &mut open);
    dpd.kill();
    Client::assert_all_silent(&Client::both(&net.pod), WEB.ports(80));
    dpd.start();
    assert_served(&net, &mut open);
    Client::assert_all_silent(&Client::both(&net.internet), WEB.ports(80));
}

#[test]
fn a_link_whose_xdp_is_taken_from_us_is_served_by_tc_and_the_taker_keeps_it() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), start(&net));
    let mut open = connections(&net);
    let taker = Cilium::take_xdp(&net.gateway, "lan");
    await_warning(&dpd, &["lan", "not Causeway's"]);
    assert_eq!(attachment(&dpd, "lan").unwrap(), "tc");
    assert_served(&net, &mut open);
    assert_eq!(crate::kernel_state::xdp_program(&net.gateway, "lan"), Some(taker.into()));
}

#[test]
fn a_link_whose_queue_has_anothers_socket_is_served_by_tc_and_says_so() {
    let net = Topology::new();
    let _held = hold_queue(&net.gateway, "lan");
    let (_servers, dpd) = (net.serve_backends(), start(&net));
    let mut open = connections(&net);
    await_warning(&dpd, &["lan", "another AF_XDP socket"]);
    assert_eq!(attachment(&dpd, "lan").unwrap(), "tc");
    assert_served(&net, &mut open);
}

#[test]
fn once_calico_has_removed_the_host_ports_xdp_its_later_rounds_find_nothing_to_remove() {
    let (net, mut config) = (Topology::new(), Topology::config());
    config["interfaces"].as_array_mut().unwrap().iter_mut().for_each(|interface| interface["attach"] = json!("auto"));
    let web = Service::new("web", WEB).backends([plan::A]);
    let (_servers, mut dpd) = (net.serve_backends(), Dpd::with_manifests(&net.gateway, config, &web.objects()));
    let mut open = connections(&net);
    let removed = calico_resync(&net.gateway);
    eventually("each removal is reported", || dpd.ctl("status")["repairsTotal"] == removed);
    for _ in 0..2 {
        assert_served(&net, &mut open);
        assert_eq!(calico_resync(&net.gateway), 0);
        assert_eq!(dpd.ctl("status")["warnings"], json!([]));
        dpd.kill();
        Client::assert_all_silent(&Client::both(&net.lan), WEB.ports(80));
        dpd.start();
    }
}

#[test]
fn links_that_ask_for_xdp_get_it_back_from_calico_and_lose_no_connection() {
    let net = Topology::new();
    let (_servers, _dpd) = (net.serve_backends(), start(&net));
    let mut open = connections(&net);
    for _ in 0..2 {
        assert!(calico_resync(&net.gateway) >= 3);
        let has_xdp = |link| crate::kernel_state::xdp_program(&net.gateway, link).is_some();
        eventually("the programs are back", || ["wan", "lan", "pods"].into_iter().all(has_xdp));
        assert_served(&net, &mut open);
    }
}

#[test]
fn the_bandwidth_plugin_can_shape_a_new_pod_which_is_then_a_client_and_a_backend() {
    let address = |last: u8| Dual::new([10, 42, 7, last], [0xfd00, 0x42, 0, 7], last.into());
    let (net, pod, ingress) = (Topology::new(), Netns::new("shaped"), plan::ingress_ip(2));
    let own = Service::new("shaped", plan::cluster_ip(11)).load_balancer([ingress]).backends([address(2)]);
    let web = Service::new("web", WEB).node_port(30080).backends([plan::A]);
    let objects = [own.annotate("causeway/forwarding", "snat").objects(), web.objects()].concat();
    let (_servers, dpd) = (net.serve_backends(), Dpd::with_manifests(&net.gateway, Topology::config(), &objects));
    Veth::default().connect((&net.gateway, "veth7", address(1)), (&pod, "eth0", address(2)));
    pod.default_route(address(1));
    // dpd has heard of the link by the time that it answers.
    dpd.ctl("status");
    shape_as_bandwidth_plugin(&net.gateway, "veth7");

    let _server = Server::start(&pod, "shaped", &address(2).ports(plan::BACKEND_PORT));
    await_interface(&dpd, "veth7");
    let trips = [(&net.internet, ingress.ports(80)), (&pod, WEB.ports(80)), (&pod, plan::GATEWAY_LAN.ports(30080))];
    for (client, frontends) in trips {
        frontends.into_iter().for_each(|to| Client::tcp(client).open(to).echo(BULK));
    }
    assert_eq!(dpd.ctl("status")["warnings"], json!([]));
}
