//! Direct server return.

use super::*;

fn direct(dialogue: impl Fn(&mut Gateway)) {
    in_both_families(|g| {
        g.edit(|web| web.forwarding = Some(Forwarding::Dsr));
        dialogue(g);
    });
}

/// Requires that the packet goes on unchanged but for its TTL, and says where to.
#[track_caller]
fn handed_on(g: &mut Gateway, message: &Message) -> Exit {
    let outcome = g.send(message);
    assert_eq!(outcome.forwarded(), message.clone().ttl(63));
    outcome.exit()
}

#[test]
fn a_packet_goes_unchanged_to_the_mac_of_the_backend_or_of_its_node() {
    direct(|g| {
        for (n, backend, exit) in [(0, A, Exit::Wire(PODS, mac(A))), (1, FAR, Exit::Wire(LAN, mac(NODE)))] {
            g.backends(&[backend]);
            for first in openers(stranger(n), INGRESS_IP) {
                assert_eq!([(); 3].map(|()| handed_on(g, &first)), [exit; 3]);
            }
        }
    });
}

#[test]
fn a_neighbour_behind_the_host_port_is_addressed_by_its_mac_and_an_unknown_one_is_a_drop() {
    direct(|g| {
        let bridged = at([10, 42, 2, 9], 80);
        g.backends(&[bridged]);
        g.send(&syn(CLIENT, INGRESS_IP)).dropped(DropReason::NoNeighbour);
        g.configure(|host| host.network.neighbours.extend(neighbours(BRIDGE, bridged)));
        assert_eq!(handed_on(g, &syn(CLIENT, INGRESS_IP)), Exit::Send(BRIDGE, mac(bridged)));
    });
}

#[test]
fn another_gateway_sends_a_flow_in_mid_stream_and_errors_about_it_to_the_same_backend() {
    direct(|g| {
        let mut other = Gateway::new(g.family, 1024);
        other.edit(|web| web.forwarding = Some(Forwarding::Dsr));
        [&mut *g, &mut other].into_iter().for_each(|g| g.backends(&[A, B, FAR]));
        for client in (0..64).map(stranger) {
            let exit = handed_on(g, &syn(client, INGRESS_IP));
            let error = tcp(INGRESS_IP, client, ACK).error(g.family, WAN_ROUTER, Problem::TooBig(1300), 8);
            assert_eq!([handed_on(g, &error), handed_on(&mut other, &error)], [exit; 2]);
            assert_eq!(handed_on(&mut other, &tcp(client, INGRESS_IP, ACK)), exit);
        }
    });
}

#[test]
fn a_connection_seen_from_one_side_opens_stays_put_and_closes() {
    direct(|g| {
        let segment = |flags| tcp(CLIENT, INGRESS_IP, flags);
        let exit = handed_on(g, &segment(SYN));
        g.backends(&[B]);
        for (flags, phase) in [(ACK, Phase::Established), (ACK, Phase::Established), (FIN | ACK, Phase::Closed)] {
            assert_eq!((handed_on(g, &segment(flags)), g.flows()[0].phase), (exit, phase));
        }
        assert_eq!(handed_on(g, &segment(SYN)), Exit::Wire(PODS, mac(B)));
    });
}

#[test]
fn a_connection_that_was_picked_up_lives_as_long_as_any_other() {
    direct(|g| {
        let segment = tcp(CLIENT, INGRESS_IP, ACK);
        let [exit, _] = [(); 2].map(|()| handed_on(g, &segment));
        g.backends(&[B]);
        g.wait(3600);
        assert_eq!(handed_on(g, &segment), exit);
    });
}

#[test]
fn where_no_other_machine_can_answer_the_flow_is_translated() {
    direct(|g| {
        for (client, frontend) in [(OFFICE, port(OWN_LAN, NODE_PORT)), (OWN_LAN, INGRESS_IP), (A, INGRESS_IP)] {
            let talk = g.connect(client, frontend);
            assert_eq!(talk.backend, A);
            g.carries(&talk);
        }
    });
}

#[test]
fn source_ranges_hold_for_packets_and_for_errors() {
    direct(|g| {
        g.edit(|web| web.access.allow = Some(nets(&["10.8.0.0/24"])));
        g.send(&tcp(CLIENT, INGRESS_IP, ACK)).dropped(DropReason::SourceRange);
        let error = tcp(INGRESS_IP, CLIENT, ACK).error(g.family, WAN_ROUTER, Problem::TooBig(1300), 8);
        g.send(&error).dropped(DropReason::SourceRange);
    });
}

#[test]
fn every_packet_goes_to_the_backends_node_though_its_route_has_another_gateway() {
    direct(|g| {
        g.configure(|host| host.network.routes.extend(routes("10.42.1.11/32", &[(LAN, Some(LAN_ROUTER))])));
        g.backends(&[FAR]);
        assert_eq!([(); 2].map(|()| handed_on(g, &udp(CLIENT, INGRESS_IP))), [Exit::Wire(LAN, mac(NODE)); 2]);
    });
}

#[test]
fn an_error_with_no_flow_is_judged_by_its_client_and_not_by_its_router() {
    direct(|g| {
        g.edit(|web| web.access.allow = Some(nets(&["198.51.100.0/24"])));
        let error = tcp(INGRESS_IP, CLIENT, ACK).error(g.family, WAN_ROUTER, Problem::TooBig(1300), 8);
        assert_eq!(handed_on(g, &error), Exit::Wire(PODS, mac(A)));
    });
}
