//! Which way frames leave: by the wire or the host port, and how that follows routes and neighbours.

use super::*;

/// Requires that both directions leave as given, and with these TTLs, on the general and on the fast path.
#[track_caller]
fn leaves(g: &mut Gateway, talk: &Talk, expected: [(Exit, u8); 2]) {
    for _ in 0..2 {
        let outcomes = [talk.up(), talk.down()].map(|message| g.relay(talk, &message));
        assert_eq!(outcomes.map(|outcome| (outcome.exit(), outcome.forwarded().ttl)), expected);
    }
}

#[test]
fn a_tunnel_client_is_answered_through_the_host_port() {
    in_both_families(|g| {
        let talk = g.connect(VPN, CLUSTER_IP);
        leaves(g, &talk, [(Exit::Wire(PODS, mac(A)), 63), (Exit::Out(TUN), 63)]);
        assert_eq!(g.send(&syn(VPN, port(CLUSTER_IP, 22))).exit(), Exit::Out(TUN));
    });
}

#[test]
fn the_hosts_replies_come_in_where_its_route_to_the_frontend_leads() {
    in_both_families(|g| {
        let ways_back = [
            (CLUSTER_IP, Exit::Inject(HOST_PORT)),
            (INGRESS_IP, Exit::Inject(WAN)),
            (port(OWN_LAN, NODE_PORT), Exit::Out(LO)),
        ];
        for (frontend, back) in ways_back {
            let talk = g.connect(OWN_LAN, frontend);
            leaves(g, &talk, [(Exit::Wire(PODS, mac(A)), 63), (back, 63)]);
        }
        g.backends(&[]);
        for (frontend, back) in ways_back {
            assert_eq!(g.send(&syn(port(OWN_LAN, 5000), frontend)).exit(), back);
        }
    });
}

#[test]
fn a_backend_on_the_host_sees_another_machines_own_address() {
    in_both_families(|g| {
        g.backends(&[port(OWN_LAN, 6443)]);
        g.edit(|web| web.forwarding = Some(Forwarding::Snat));
        for (client, link, back) in [(CLIENT, WAN, Exit::Wire(WAN, mac(WAN_ROUTER))), (VPN, TUN, Exit::Out(TUN))] {
            let talk = g.connect(client, INGRESS_IP);
            assert_eq!(talk.source, client);
            leaves(g, &talk, [(Exit::Inject(link), 63), (back, 63)]);
        }
    });
}

#[test]
fn the_host_reaches_a_backend_on_itself_over_loopback() {
    in_both_families(|g| {
        g.backends(&[port(OWN_LAN, 6443)]);
        let talk = g.connect(OWN_WAN, CLUSTER_IP);
        assert_eq!(talk.source.ip(), OWN_LAN.ip());
        leaves(g, &talk, [(Exit::Out(LO), 63), (Exit::Inject(HOST_PORT), 63)]);
    });
}

#[test]
fn a_packet_that_the_kernel_routed_to_us_costs_one_hop_in_all() {
    in_both_families(|g| {
        let talk = g.open_by(Way::Routed(LAN, HOST_PORT), &udp(OFFICE, CLUSTER_IP));
        leaves(g, &talk, [(Exit::Wire(PODS, mac(A)), 64), (Exit::Inject(HOST_PORT), 64)]);
    });
}

#[test]
fn the_source_is_translated_where_replies_would_pass_no_hook() {
    in_both_families(|g| {
        g.edit(|web| web.forwarding = Some(Forwarding::Nat));
        let bridged = at([10, 42, 2, 9], 8080);
        g.backends(&[bridged]);
        assert_eq!(g.connect(POD, CLUSTER_IP).source, POD);
        let talk = g.connect(nth(bridged, 1), CLUSTER_IP);
        assert_eq!(talk.source.ip(), at([10, 42, 2, 1], 0).ip());
        leaves(g, &talk, [(Exit::Out(BRIDGE), 63); 2]);
    });
}

#[test]
fn what_is_not_ours_goes_on_from_its_hook_untouched() {
    in_both_families(|g| {
        let ways = [
            (Way::In(WAN), Exit::Inject(WAN)),
            (Way::In(TUN), Exit::Inject(TUN)),
            (Way::Routed(LAN, PODS), Exit::Out(PODS)),
            (Way::Host(LAN), Exit::Out(LAN)),
            (Way::Loopback, Exit::Out(LO)),
        ];
        for (way, exit) in ways {
            let message = syn(OFFICE, port(OWN_LAN, 22)).mss(9000).ttl(1);
            let outcome = g.send_by(way, &message);
            assert_eq!((outcome.passed(), outcome.exit()), (message, exit));
        }
        g.send_by(Way::Host(HOST_PORT), &syn(OWN_LAN, REMOTE)).dropped(DropReason::NoRoute);
    });
}

#[test]
fn the_hosts_own_errors_and_fragments_pass_before_the_services_are_loaded() {
    in_both_families(|g| {
        g.builder.set_readiness(Readiness::Starting);
        let error = tcp(OWN_WAN, REMOTE, ACK).error(g.family, WAN_ROUTER, Problem::TooBig(1300), 8);
        assert_eq!(g.send(&error).passed(), error);
        for piece in split(&udp(CLIENT, port(OWN_WAN, 1194)).data(2000).frame(g.family), 1, 1200) {
            assert_eq!(g.send_frame(Way::In(WAN), &piece).verdict, Verdict::Passed);
        }
        g.send(&syn(OFFICE, port(OWN_LAN, NODE_PORT + 1))).dropped(DropReason::Starting);
    });
}

#[test]
fn nothing_that_the_last_runs_programs_took_is_handed_back() {
    in_both_families(|g| {
        g.builder.set_readiness(Readiness::Resuming);
        for piece in split(&udp(CLIENT, port(OWN_WAN, 1194)).data(2000).frame(g.family), 1, 1200) {
            assert_ne!(g.send_frame(Way::In(WAN), &piece).verdict, Verdict::Passed);
        }
        assert_eq!(g.total().drops[DropReason::Starting as usize], 2);
    });
}

#[test]
fn an_open_flow_follows_its_neighbour_from_cold_to_known_to_changed_to_gone() {
    in_both_families(|g| {
        let cold = nth(B, 1);
        g.backends(&[cold]);
        let talk = g.connect(CLIENT, INGRESS_IP);
        let back = (Exit::Wire(WAN, mac(WAN_ROUTER)), 63);
        leaves(g, &talk, [(Exit::Out(PODS), 63), back]);
        g.configure(|host| host.network.neighbours.extend(neighbours(PODS, cold)));
        leaves(g, &talk, [(Exit::Wire(PODS, mac(cold)), 63), back]);
        g.configure(|host| host.network.neighbours.iter_mut().for_each(|neighbour| neighbour.mac = [8; 6]));
        leaves(g, &talk, [(Exit::Wire(PODS, [8; 6]), 63), (Exit::Wire(WAN, [8; 6]), 63)]);
        g.configure(|host| host.network.neighbours.clear());
        leaves(g, &talk, [(Exit::Out(PODS), 63), (Exit::Out(WAN), 63)]);
    });
}

#[test]
fn an_open_flow_follows_its_route_and_outlives_its_absence() {
    in_both_families(|g| {
        let talk = g.connect(CLIENT, INGRESS_IP);
        g.carries(&talk);
        g.configure(|host| host.network.routes.extend(routes("10.42.0.11/32", &[])));
        g.send(&talk.up()).unreachable();
        g.send(&syn(OFFICE, INGRESS_IP)).unreachable();
        g.configure(|host| {
            host.network.routes.splice(..0, routes("10.42.0.11/32", &[(LAN, Some(NODE))])).for_each(drop)
        });
        leaves(g, &talk, [(Exit::Wire(LAN, mac(NODE)), 63), (Exit::Wire(WAN, mac(WAN_ROUTER)), 63)]);
        g.send_by(Way::In(PODS), &talk.down()).dropped(DropReason::Spoofed);
    });
}

#[test]
fn pods_are_sought_by_the_default_route_only_where_that_is_their_way() {
    in_both_families(|g| {
        g.backends(&[A]);
        g.configure(|host| host.network.routes.retain(|route| route.next_hops.iter().all(|next| next.link != PODS)));
        g.send(&syn(OFFICE, CLUSTER_IP)).unreachable();
        g.configure(|host| host.interface(WAN).internal_sources = nets(&["10.0.0.0/8"]));
        assert_eq!(g.send(&syn(OFFICE, CLUSTER_IP)).exit(), Exit::Wire(WAN, mac(WAN_ROUTER)));
        g.configure(|host| host.network.lost_routes = nets(&["10.42.0.0/24"]));
        g.send(&syn(OFFICE, CLUSTER_IP)).unreachable();
        g.configure(|host| host.network.routes.extend(routes("10.0.0.0/8", &[(LAN, Some(NODE))])));
        assert_eq!(g.send(&syn(OFFICE, CLUSTER_IP)).exit(), Exit::Wire(LAN, mac(NODE)), "a spare route is taken");
    });
}

#[test]
fn a_source_may_come_by_any_link_of_its_multipath_route() {
    in_both_families(|g| {
        g.configure(|host| host.network.routes.extend(routes("172.17.0.0/24", &[(LAN, Some(NODE)), (TUN, None)])));
        let talk = g.connect(DATA_CENTRE, CLUSTER_IP);
        for link in [TUN, TUN, LAN, LAN] {
            g.carries(&Talk { way: Way::In(link), ..talk });
        }
        g.send_by(Way::In(PODS), &talk.up()).dropped(DropReason::Spoofed);
    });
}

#[test]
fn a_flow_survives_the_recreation_of_its_tunnel() {
    in_both_families(|g| {
        let talk = g.connect(VPN, CLUSTER_IP);
        g.carries(&talk);
        g.configure(|host| {
            (host.link(TUN).index, host.interface(TUN).link) = (50, 50);
            let hops = host.network.routes.iter_mut().flat_map(|route| &mut route.next_hops);
            hops.filter(|hop| hop.link == TUN).for_each(|hop| hop.link = 50);
            host.wiring.hooked.push(50);
        });
        leaves(g, &Talk { way: Way::In(50), ..talk }, [(Exit::Wire(PODS, mac(A)), 63), (Exit::Out(50), 63)]);
    });
}

#[test]
fn a_backend_inside_the_service_range_is_never_sent_back_into_the_host_port() {
    in_both_families(|g| {
        g.backends(&[nth(CLUSTER_IP, 1)]);
        g.send(&syn(POD, CLUSTER_IP)).unreachable();
    });
}

#[test]
fn settled_flows_take_the_fast_path_whatever_happens_to_other_services() {
    in_both_families(|g| {
        let firsts = [syn(CLIENT, INGRESS_IP), udp(POD, CLUSTER_IP), udp(VPN, CLUSTER_IP)];
        let talks = firsts.map(|first| g.establish(&first));
        talks.iter().for_each(|talk| g.carries(talk));
        g.serve(service(1, &[B]));
        g.backends(&[A, B]);
        g.configure(|host| host.network.neighbours.extend(neighbours(LAN, nth(OFFICE, 1))));
        g.wait(100);
        g.sweep();

        // Set behind the builder's back, this changes no stamp, so only the general path notices it.
        let (mut tables, now) = (g.tables().clone(), g.now());
        std::sync::Arc::make_mut(&mut tables.network).set_routing(crate::Routing::default());
        let messages = talks.iter().flat_map(|talk| [talk.up(), talk.down()]);
        let batch: Vec<_> = messages.map(|message| (g.way_of(&message), message.frame(g.family))).collect();
        assert!(g.worker.run(&tables, now, &batch).iter().all(|outcome| outcome.verdict == Verdict::Forwarded));
    });
}

#[test]
fn a_decrypted_packet_needs_its_tunnels_policy_and_its_reply_one_that_encrypts() {
    use crate::spec::{IpsecAction, IpsecPolicy, Selector, TunnelId};
    in_both_families(|g| {
        let (request, ipv6, peer) =
            (udp(CLIENT, INGRESS_IP), g.family == Family::V6, Some(g.family.ip(*CLIENT.ip()).into()));
        let policy =
            |selector| IpsecPolicy { ipv6, selector, link: None, action: IpsecAction::Protect(Some(TunnelId(7))) };
        g.send_by(Way::Decrypted(WAN, 7), &request).dropped(DropReason::HostPolicy);
        g.configure(|host| host.ipsec.forwarded.push(policy(Selector { source: peer, ..Selector::default() })));
        g.send_by(Way::Decrypted(WAN, 8), &request).dropped(DropReason::Spoofed);
        g.send(&request).dropped(DropReason::Spoofed);
        let talk = g.open_by(Way::Decrypted(WAN, 7), &request);
        g.send(&talk.down()).dropped(DropReason::HostPolicy);
        g.configure(|host| host.ipsec.outbound.push(policy(Selector { destination: peer, ..Selector::default() })));
        assert_eq!(g.send(&talk.down()).forwarded().to, CLIENT);
    });
}

#[test]
fn of_a_devices_frames_only_plain_ones_with_a_flow_or_a_frontend_are_taken() {
    in_both_families(|g| {
        let talk = g.open_by(Way::Device(WAN), &udp(CLIENT, INGRESS_IP));
        for _ in 0..2 {
            assert_eq!(g.send_by(Way::Device(PODS), &talk.down()).forwarded(), talk.translated(&talk.down()).ttl(63));
        }
        g.send_by(Way::Device(WAN), &syn(CLIENT, CLUSTER_IP)).dropped(DropReason::InternalOnly);
        let before = g.total();
        for others in [syn(CLIENT, port(OWN_WAN, 22)), udp(CLIENT, A), ping(CLIENT, INGRESS_IP), gre(CLIENT, OWN_WAN)] {
            let effect = g.send_by(Way::Device(WAN), &others);
            assert_eq!((effect.verdict, effect.frames.len()), (Verdict::Held, 0));
        }
        assert_eq!(g.total(), before);
    });
}
