//! VPN clients reach ClusterIPs.

use causeway_lab::{Answer, Client, Dual, Family, Netns, OpenVpn, Service, Topology, Veth, WireGuard, plan};
use serde_json::Value;

use super::PRIVATE_RANGES;
use crate::kernel_state::{attach_foreign_xdp, xdp_program};
use crate::manual::{self, with_and_without_firewall};
use crate::reports::{attachment, await_interface};

const RECIPE: &str = "VPN clients reach ClusterIPs";
const PROMETHEUS: Dual = plan::cluster_ip(26 << 8 | 206);

fn prometheus() -> Vec<Value> {
    Service::new("prometheus", PROMETHEUS).port(9090, plan::BACKEND_PORT).backends([plan::A]).objects()
}

/// The ClusterIP works with `curl`, over UDP and in bulk, and the backend sees `source`.
#[track_caller]
fn assert_reaches_the_cluster_ip(client: &Netns, source: Dual) {
    for family in Family::BOTH {
        let frontend = PROMETHEUS.port(family, 9090);
        let page = client.run(&format!("curl --noproxy * -gsS --max-time 30 http://{frontend}"));
        for answer in [Answer::parse(&page).unwrap(), Client::udp(client).ask(frontend)] {
            assert_eq!((answer.server.as_str(), answer.source.ip()), ("a", source.of(family)));
        }
        Client::tcp(client).open(frontend).echo(500_000);
    }
}

#[track_caller]
fn assert_reaches_a_pod_directly(client: &Netns) {
    // Masquerading keeps the client's port, which may well lie among the gateway's SNAT ports.
    let among_snat_ports = Client::udp(client).source_port(50_000);
    for client in [Client::tcp(client), among_snat_ports] {
        for pod in plan::B.ports(plan::BACKEND_PORT) {
            assert_eq!(client.ask(pod).server, "b");
        }
    }
}

fn concentrator(net: &Topology, heading: &str) -> causeway_lab::Dpd {
    let _servers = net.serve_backends();
    net.pods.ip("route del 0.0.0.0/0\nroute del ::/0");
    let dpd = manual::start(&net.gateway, heading, &prometheus());

    let (laptop, phone) = (net.remote_host(1), net.remote_host(2));
    let _openvpn = OpenVpn::start(&net.gateway, plan::GATEWAY_WAN.v4.into(), &laptop, &PRIVATE_RANGES);
    let _wireguard = WireGuard::start(&net.gateway, plan::GATEWAY_WAN.v6.into(), &phone, &PRIVATE_RANGES);
    for (tunnel, client) in [("tun0", &laptop), ("wg0", &phone)] {
        await_interface(&dpd, tunnel);
        PROMETHEUS.ports(9090).into_iter().for_each(|frontend| Client::tcp(client).await_server(frontend, "a"));
    }

    net.gateway.nft(manual::block(RECIPE, "nft", 0));
    with_and_without_firewall(&net.gateway, || {
        for client in [&laptop, &phone, &net.lan] {
            assert_reaches_the_cluster_ip(client, plan::GATEWAY_PODS);
        }
        [&laptop, &phone].into_iter().for_each(assert_reaches_a_pod_directly);
    });
    Client::assert_all_silent(&Client::both(&net.internet), PROMETHEUS.ports(9090));
    dpd
}

#[test]
fn openvpn_wireguard_and_the_lan_reach_a_cluster_ip_with_no_route_back() {
    concentrator(&Topology::new(), RECIPE);
}

#[test]
fn it_works_through_tc_beside_another_xdp_program() {
    let net = Topology::new();
    let interfaces = ["wan", "lan", "pods"];
    let programs = interfaces.map(|interface| Some(attach_foreign_xdp(&net.gateway, interface)));
    let mut dpd = concentrator(&net, "Beside a CNI that owns XDP");
    assert_eq!(attachment(&dpd, "lan").as_deref(), Some("tc"));
    dpd.stop();
    dpd.cleanup();
    assert_eq!(interfaces.map(|interface| xdp_program(&net.gateway, interface)), programs);
}

#[test]
fn it_works_in_a_pod_with_one_narrow_veth_and_a_masquerade_rule() {
    // Here the standard gateway is only the pod's node, with no route to the VPN's addresses.
    let net = Topology::with_links(Veth { mtu: 1450, ..Veth::default() });
    let _servers = net.serve_backends();
    net.pod.forward();
    net.pod.nft(manual::block(RECIPE, "nft", 0));
    let laptop = &net.lan;
    // The VPN server's own address is in the pod range, which the tunnel is about to take.
    laptop.route(plan::POD.hosts(), plan::GATEWAY_LAN);
    let _vpn = OpenVpn::start(&net.pod, plan::POD.v4.into(), laptop, &PRIVATE_RANGES);
    let mut dpd = manual::start(&net.pod, "In the VPN server's pod", &prometheus());

    with_and_without_firewall(&net.pod, || {
        assert_reaches_the_cluster_ip(laptop, plan::POD);
        assert_reaches_a_pod_directly(laptop);
    });
    dpd.kill();
    assert_reaches_a_pod_directly(laptop);
}
