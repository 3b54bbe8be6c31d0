//! Bulk TCP across a hop that is narrower than both ends believe, and through real VPNs.

use std::time::Duration;

use causeway_lab::{Client, Dpd, Dual, Family, Netns, OpenVpn, Server, Topology, Veth, WireGuard, eventually, plan};
use serde_json::json;

use super::{KEPT, WEB, WEB_CLUSTER_IP, config, count, services};

const BULK: usize = 20_000_000;

/// `near ── 1,300 bytes ── router ── 1,500 bytes ── leaf`
struct NarrowHop {
    _router: Netns,
    leaf: Netns,
}

impl NarrowHop {
    const LEAF: Dual = Self::address(1, 2);

    const fn address(link: u8, host: u8) -> Dual {
        Dual::new([100, 65, link, host], [0x2001, 0xdb8, 0x65, link as u16], host as u16)
    }

    /// The near end is called `thin`.
    fn beyond(near: &Netns) -> Self {
        let (router, leaf, at) = (Netns::new("router"), Netns::new("leaf"), Self::address);
        Veth { mtu: 1300, ..Veth::default() }.connect((near, "thin", at(0, 1)), (&router, "thin", at(0, 2)));
        Veth::default().connect((&router, "wide", at(1, 1)), (&leaf, "eth0", Self::LEAF));
        near.forward();
        near.route(Self::LEAF.subnets(), at(0, 2));
        router.forward();
        router.default_route(at(0, 1));
        leaf.default_route(at(1, 1));
        Self { _router: router, leaf }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Client,
    Backend,
}

/// Sends the bulk both ways, and returns the ICMP errors that the gateway itself sent, and whether the end that is away
/// from the hop was told its MTU in each family.
fn cross(side: Side, is_own_link: bool, mss_clamp: bool) -> (u64, [bool; 2]) {
    let net = Topology::new();
    let (neighbour, via) = if side == Side::Client { (&net.internet, plan::INTERNET) } else { (&net.pods, plan::A) };
    let hop = NarrowHop::beyond(if is_own_link { &net.gateway } else { neighbour });
    let mut config = config();
    config["mssClamp"] = json!(mss_clamp);
    if is_own_link {
        config["interfaces"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "thin", "scheme": "internal", "attach": "xdp"}));
    } else {
        net.gateway.route(NarrowHop::LEAF.subnets(), via);
    }
    let (client, backend, address, away, its_peer) = match side {
        Side::Client => (&hop.leaf, &net.pods, plan::A, &net.pods, plan::GATEWAY_PODS),
        Side::Backend => (&net.internet, &hop.leaf, NarrowHop::LEAF, &net.internet, WEB),
    };
    let _server = Server::start(backend, "a", &address.ports(plan::BACKEND_PORT));
    let dpd = Dpd::with_manifests(&net.gateway, config, &services(address));
    WEB.ports(80).into_iter().for_each(|frontend| Client::tcp(client).open(frontend).echo(BULK));
    let was_told = |peer| away.ip(&format!("route get {peer}")).contains("mtu 1300");
    (count(&dpd, "/answered"), its_peer.both().map(was_told))
}

#[test]
fn a_routers_error_from_the_clients_side_reaches_the_backend() {
    assert_eq!(cross(Side::Client, false, true), (0, [true; 2]));
}

#[test]
fn a_routers_error_from_the_backends_side_reaches_the_client() {
    assert_eq!(cross(Side::Backend, false, false), (0, [true; 2]));
}

#[test]
fn a_clamped_mss_needs_no_error_on_a_narrow_link_of_the_gateway() {
    for side in [Side::Client, Side::Backend] {
        assert_eq!(cross(side, true, true), (0, [false; 2]));
    }
}

#[test]
fn without_the_clamp_the_gateway_tells_the_sender_its_links_mtu() {
    for side in [Side::Client, Side::Backend] {
        let (errors, told) = cross(side, true, false);
        assert_eq!((errors >= 2, told), (true, [true; 2]));
    }
}

fn through_vpn<T>(interface: &str, connect: impl FnOnce(&Netns, &Netns, &[&str]) -> T) {
    let net = Topology::new();
    let (_servers, laptop) = (net.serve_backends(), net.remote_host(1));
    let _vpn = connect(&net.gateway, &laptop, &[plan::SERVICE_CIDRS, plan::INGRESS_CIDRS].concat());
    let mut config = config();
    config["interfaces"].as_array_mut().unwrap().push(json!({"name": interface, "scheme": "internal"}));
    let _dpd = Dpd::with_manifests(&net.gateway, config, &services(plan::A));
    for family in Family::BOTH {
        for (frontend, size) in [(WEB_CLUSTER_IP, 4000), (WEB_CLUSTER_IP, 60_000), (KEPT, 4000), (KEPT, 60_000)] {
            // A backend learns of a narrow tunnel by losing its first reply.
            eventually(&format!("{size} bytes cross {interface} in {family:?}"), || {
                let flow = Client::udp(&laptop).try_open(frontend.port(family, 80), Duration::from_millis(500));
                flow.unwrap().try_echo(size).is_ok()
            });
        }
        Client::tcp(&laptop).open(WEB_CLUSTER_IP.port(family, 80)).echo(BULK);
    }
}

#[test]
fn bulk_and_large_datagrams_cross_openvpn() {
    through_vpn("tun0", |gateway, laptop, routes| OpenVpn::start(gateway, plan::GATEWAY_WAN.v4.into(), laptop, routes));
}

#[test]
fn bulk_and_large_datagrams_cross_wireguard() {
    through_vpn("wg0", |gateway, laptop, routes| {
        WireGuard::start(gateway, plan::GATEWAY_WAN.v4.into(), laptop, routes)
    });
}
