//! The next hop that a packet takes, and the MACs or the order that it leaves with.

use super::*;

/// On the pods' link, and not resolved.
const SILENT: At = at([10, 42, 0, 99], 8080);

fn to(to: At) -> Probe {
    Probe { to, ..OUTBOUND }
}

/// The link, whether by the host port, the first twelve bytes of the frame, and the MTU.
fn sent(r: &Router, hop: Hop) -> (u32, bool, [u8; 12], u16) {
    (r.network.link(hop.out_port.link()).unwrap().index, hop.out_port.is_host_port(), hop.macs, hop.mtu)
}

fn wire(link: u32, neighbour: At, mtu: u16) -> (u32, bool, [u8; 12], u16) {
    (link, false, label::macs(mac(neighbour), link_mac(link)), mtu)
}

fn ordered(order: Order, link: u32, destination: Mac, mtu: u16) -> (u32, bool, [u8; 12], u16) {
    (link, true, label::order(order, link, destination), mtu)
}

/// An order that names no next hop, so that the kernel looks for the route.
fn unhinted(link: u32, mtu: u16) -> (u32, bool, [u8; 12], u16) {
    ordered(Order::Out, link, exit::OFFLINE_MAC, mtu)
}

#[test]
fn a_worker_sends_to_a_known_neighbour_on_its_own_link_and_leaves_the_rest_to_the_kernel() {
    let mut host = Host::default();
    host.network.neighbours.extend(neighbours(BRIDGE, at([10, 42, 2, 9], 0)));
    for r in routers_on(&host, &[]) {
        let hinted = |link, gateway: Option<[u8; 4]>| {
            let gateway = gateway.map(|octets| r.family.ip(octets.into()));
            ordered(Order::Out, link, label::next_hop_field(gateway), 1300)
        };
        let cases = [
            ("dev lan via 192.168.50.254", wire(LAN, LAN_ROUTER, 1300)),
            ("dev lan via 192.168.50.99", hinted(LAN, Some([192, 168, 50, 99]))),
            ("dev lan", hinted(LAN, None)),
            ("dev cni0 via 10.42.2.9", hinted(BRIDGE, Some([10, 42, 2, 9]))),
            ("dev tun0", hinted(TUN, None)),
            // A tunnel with many peers needs the route to find one.
            ("dev tun0 via 10.8.0.2", unhinted(TUN, 1300)),
        ];
        for (way, expected) in cases {
            let r = Router::new(r.family, &host, &[&format!("route main 198.18.0.0/16 {way} mtu 1300")]);
            assert_eq!(sent(&r, r.exit(OUTBOUND).unwrap().hop), expected, "{way}");
        }
    }
}

#[test]
fn the_kernel_routes_what_is_local_or_in_doubt() {
    for r in routers(&["route main 198.18.0.0/16 dev lan encap"]) {
        for probe in [OUTBOUND, to(OWN_LAN)] {
            let exit = r.exit(probe).unwrap();
            assert_eq!(sent(&r, exit.hop), ordered(Order::Route, HOST_PORT, link_mac(HOST_PORT), 1500));
            assert!(exit.into_kernel);
        }
    }
}

#[test]
fn a_refusal_that_is_in_doubt_hides_no_way_that_the_kernel_may_take() {
    for r in routers(&["rule 1 tos prohibit", "rule 2 lookup 7", "route 7 0.0.0.0/0 dev wan tos lan"]) {
        let route = r.route(OUTBOUND);
        assert_eq!(r.names(route.doubt.unwrap().iter().map(|next| next.link)), "lan");
    }
}

#[test]
fn flows_spread_over_next_hops_by_weight_unless_a_link_is_preferred_or_has_no_carrier() {
    let by_wan = |r: &Router, preferred| {
        let route = r.route(OUTBOUND);
        let next = |n| r.network.next_hop(&route, [r.addr(nth(CLIENT, n)), r.addr(REMOTE)], preferred).unwrap();
        (0..1000).filter(|&n| next(n).link == r.id(WAN)).count()
    };
    let (mut host, lines) = (Host::default(), ["route main 198.18.0.0/16 dev wan weight 3 dev lan"]);
    for r in routers_on(&host, &lines) {
        assert!((700..800).contains(&by_wan(&r, LinkId::UNKNOWN)));
        assert_eq!([by_wan(&r, r.id(WAN)), by_wan(&r, r.id(LAN))], [1000, 0]);
    }
    host.link(WAN).up = false;
    for r in routers_on(&host, &lines) {
        assert_eq!(by_wan(&r, r.id(WAN)), 0);
    }
}

#[test]
fn a_first_packet_for_an_unresolved_destination_is_routed_so_that_its_silence_is_reported() {
    let mut host = Host::default();
    let (bridged, behind_silent) = (at([10, 42, 2, 9], 80), REMOTE);
    host.network.neighbours.extend(neighbours(BRIDGE, bridged));
    let lines = ["route main 10.42.0.96/28 dev pods mtu 1300", "route main 198.18.0.0/16 dev pods via 10.42.0.99"];
    for r in routers_on(&host, &lines) {
        let usual = r.exit(to(SILENT)).unwrap();
        let first = r.network.for_first_packet(usual, r.addr(SILENT));
        assert_eq!((sent(&r, first.hop), first.id), (unhinted(PODS, 1300), usual.id));
        for other in [A, bridged, VPN, behind_silent] {
            let usual = r.exit(to(other)).unwrap();
            assert_eq!(r.network.for_first_packet(usual, r.addr(other)), usual, "{other}");
        }
    }
    // The kernel's lookup would not know the link that the packet came in on.
    for r in routers(&["rule 1 iif lan prohibit"]) {
        let usual = r.exit(to(SILENT)).unwrap();
        assert_eq!(r.network.for_first_packet(usual, r.addr(SILENT)), usual);
    }
}

#[test]
fn the_hosts_own_way_to_a_machine_follows_the_rules_for_lo() {
    for r in routers(&["rule 1 iif lo lookup 7", "route 7 198.18.0.0/16 dev lan via 192.168.50.254 mtu 1300"]) {
        let way = |at| r.network.exit_to(r.addr(at)).map(|exit| sent(&r, exit.hop));
        assert_eq!([way(REMOTE), way(UNROUTABLE)], [Some(wire(LAN, LAN_ROUTER, 1300)), None]);
    }
}

#[test]
fn direct_return_goes_to_the_backend_else_its_node_else_a_router_of_its_family() {
    let mut host = Host::default();
    for r in routers_on(&host, &[]) {
        for (backend, node, expected) in
            [(A, Some(NODE), A), (DATA_CENTRE, Some(NODE), NODE), (REMOTE, None, WAN_ROUTER)]
        {
            let found = r.network.direct_neighbour(r.addr(backend), node.map(|node| r.addr(node)));
            assert_eq!(found, Some(r.addr(expected)));
        }
    }
    let [mut by_ipv6, _] = routes("198.18.0.0/16", &[(WAN, None)]);
    by_ipv6.next_hops[0].gateway = Some(Family::V6.ip(*WAN_ROUTER.ip()));
    host.network.routes.push(by_ipv6);
    let r = Router::new(Family::V4, &host, &[]);
    assert_eq!(r.network.direct_neighbour(r.addr(REMOTE), None), None);
}

#[test]
fn a_packet_for_a_chosen_neighbour_has_its_mac_and_only_a_tunnel_leaves_no_hop_to_remember() {
    let (mut host, bridged) = (Host::default(), at([10, 42, 2, 9], 0));
    host.network.neighbours.extend([neighbours(BRIDGE, bridged), neighbours(TUN, VPN)].concat());
    for r in routers_on(&host, &[]) {
        let cases = [
            (NODE, Some((wire(LAN, NODE, 1500), true))),
            (bridged, Some((ordered(Order::Send, BRIDGE, mac(bridged), 1500), true))),
            (VPN, Some((ordered(Order::Send, TUN, mac(VPN), TUN_MTU), false))),
            (SILENT, None),
        ];
        for (neighbour, expected) in cases {
            let exit = r.network.exit_at(r.addr(neighbour));
            assert_eq!(exit.map(|exit| (sent(&r, exit.hop), exit.id.is_some())), expected, "{neighbour}");
        }
    }
}

#[test]
fn offline_every_neighbour_is_known_and_has_a_mac_made_of_its_address() {
    let host = Host { wiring: Wiring::default(), ..Host::default() };
    for r in routers_on(&host, &[]) {
        assert_eq!(sent(&r, r.network.exit_at(r.addr(SILENT)).unwrap().hop), wire(PODS, SILENT, 1500));
    }
}

#[test]
fn the_kernel_receives_a_packet_on_its_sources_link_by_a_hop_that_says_if_it_is_forwarded() {
    for r in routers(&[]) {
        for (destination, is_forwarded) in [(OWN_WAN, false), (POD, true)] {
            let exit = r.network.inject_from(r.addr(OFFICE), r.addr(destination)).unwrap();
            assert_eq!(sent(&r, exit.hop), ordered(Order::Inject, LAN, link_mac(LAN), 1500));
            assert_eq!(exit.id, Some(r.network.hop_ids[&HopKey::Inject { link: r.id(LAN), is_forwarded }]));
        }
    }
}

#[test]
fn the_firewall_is_asked_on_the_packets_link_unless_a_policy_decrypted_it() {
    let [r, _] = routers(&[]);
    for (link, is_decrypted, asked_on) in [(WAN, false, WAN), (WAN, true, HOST_PORT), (TUN, true, TUN)] {
        let hop = r.network.ask_on(r.id(link), is_decrypted).unwrap();
        assert_eq!(sent(&r, hop), ordered(Order::Ask, asked_on, link_mac(asked_on), hop.mtu));
    }
}

#[test]
fn a_link_is_reached_directly_or_by_its_hooks_or_has_none() {
    let [r, _] = routers(&[]);
    let attachments = [WAN, TUN, UNHOOKED].map(|link| r.network.link(r.id(link)).unwrap().attachment);
    assert_eq!(attachments, [Attachment::Direct, Attachment::HostPort, Attachment::Unhooked]);
}
