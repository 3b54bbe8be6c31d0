//! Outbound masquerade.

use super::*;

const OUTBOUND: Way = Way::Routed(PODS, WAN);
const FIXED: At = at([203, 0, 113, 2], 0);

fn masquerading(dialogue: impl Fn(&mut Gateway)) {
    in_both_families(|g| {
        g.configure(|host| _ = host.masquerade());
        dialogue(g);
    });
}

#[test]
fn the_kernel_sees_both_halves_of_a_masqueraded_flow_and_takes_the_hop() {
    masquerading(|g| {
        for first in openers(POD, REMOTE).into_iter().chain([ping(POD, REMOTE)]) {
            assert_eq!(g.send_by(Way::In(PODS), &first).passed(), first);
            let talk = g.open_by(OUTBOUND, &first);
            assert_eq!((talk.source.ip(), talk.backend), (OWN_WAN.ip(), first.to));
            g.shake_hands(&talk);
            for _ in 0..2 {
                assert_eq!(g.send_by(Way::In(PODS), &talk.up()).passed(), talk.up());
                let (up, down) = (g.relay(&talk, &talk.up()), g.relay(&talk, &talk.down()));
                assert_eq!((up.exit(), up.forwarded().ttl), (Exit::Wire(WAN, mac(WAN_ROUTER)), 64));
                assert_eq!((down.exit(), down.forwarded().ttl), (Exit::Inject(WAN), 64));
            }
        }
    });
}

#[test]
fn a_rule_leaves_alone_its_exceptions_the_cluster_and_other_sources_and_links() {
    masquerading(|g| {
        g.configure(|host| {
            host.policy.egress[0].except = nets(&["198.18.0.0/24"]);
            host.masquerade();
        });
        let cases = [
            (OUTBOUND, udp(POD, REMOTE), WAN),
            (OUTBOUND, udp(POD, FAR), WAN),
            (Way::Routed(LAN, WAN), udp(OFFICE, CLIENT), WAN),
            (Way::Routed(PODS, LAN), udp(POD, OFFICE), LAN),
        ];
        for (way, message, link) in cases {
            let outcome = g.send_by(way, &message);
            assert_eq!((outcome.passed(), outcome.exit()), (message, Exit::Out(link)));
        }
        assert_eq!(g.open_by(OUTBOUND, &udp(POD, CLIENT)).source.ip(), OWN_WAN.ip());
    });
}

#[test]
fn the_first_rule_that_matches_gives_the_address() {
    in_both_families(|g| {
        g.configure(|host| {
            let rule = host.masquerade();
            (rule.from, rule.addresses) = (nets(&["10.8.0.0/24"]), ips(&[FIXED]));
            host.masquerade();
        });
        for (way, client, source) in [(Way::Routed(TUN, WAN), VPN, FIXED), (OUTBOUND, POD, OWN_WAN)] {
            let talk = g.open_by(way, &udp(client, REMOTE));
            assert_eq!(talk.source.ip(), source.ip());
            g.carries(&talk);
        }
    });
}

#[test]
fn only_the_peer_that_was_addressed_can_reach_a_mapping() {
    masquerading(|g| {
        let talk = g.open_by(OUTBOUND, &udp(POD, REMOTE));
        for other in [CLIENT, port(REMOTE, 444)] {
            assert_eq!(g.send(&udp(other, talk.source)).passed().to, talk.source);
        }
    });
}

#[test]
fn two_pings_with_one_identifier_get_their_own_replies() {
    masquerading(|g| {
        let talks = [POD, port(A, POD.port())].map(|client| g.open_by(OUTBOUND, &ping(client, REMOTE)));
        assert_ne!(talks[0].source, talks[1].source);
        talks.iter().for_each(|talk| g.carries(talk));
    });
}

#[test]
fn errors_about_a_masqueraded_flow_keep_the_router_outside_and_hide_the_one_inside() {
    masquerading(|g| {
        for first in [udp(POD, REMOTE), syn(POD, REMOTE), ping(POD, REMOTE)] {
            let talk = g.open_by(OUTBOUND, &first);
            let inward = g.send(&talk.translated(&first).error(g.family, CLIENT, Problem::TimeExceeded, 999));
            assert_eq!(inward.forwarded(), first.error(g.family, CLIENT, Problem::TimeExceeded, 999));
            assert_eq!(inward.exit(), Exit::Inject(WAN));

            let outward = talk.translated(&talk.down()).error(g.family, A, Problem::PortUnreachable, 999);
            let expected = talk.down().error(g.family, OWN_WAN, Problem::PortUnreachable, 999);
            assert_eq!(g.send_by(OUTBOUND, &outward).forwarded(), expected);
        }
    });
}

#[test]
fn what_a_rule_matches_and_cannot_be_translated_never_leaves() {
    masquerading(|g| {
        for message in [pong(POD, REMOTE), tcp(POD, REMOTE, ACK), tcp(POD, REMOTE, RST)] {
            g.send_by(OUTBOUND, &message).dropped(DropReason::NoFlow);
        }
    });
}

#[test]
fn rules_apply_at_once_to_a_captured_packet_that_has_been_routed() {
    masquerading(|g| {
        let talk = g.open_by(Way::Capture, &udp(POD, REMOTE));
        assert_eq!(talk.source.ip(), OWN_WAN.ip());
        assert_eq!(g.send_by(Way::Capture, &talk.down()).forwarded(), udp(REMOTE, POD));
    });
}

#[test]
fn a_service_that_takes_the_destination_of_a_masqueraded_flow_gets_its_packets() {
    in_both_families(|g| {
        g.configure(|host| _ = host.masquerade());
        for way in [Way::In(PODS), Way::Routed(PODS, WAN)] {
            let (client, spec) = (port(POD, if way == Way::In(PODS) { 1 } else { 2 }), service(0, &[A]));
            g.delete_service();
            g.open_by(Way::Routed(PODS, WAN), &udp(client, INGRESS_IP));
            g.serve(spec);
            assert_eq!(g.open_by(way, &udp(client, INGRESS_IP)).backend, A);
        }
    });
}

#[test]
fn an_error_about_a_protocol_without_ports_is_relayed_though_its_quote_is_cut_short() {
    masquerading(|g| {
        let sent = gre(POD, REMOTE).data(1400);
        let left = g.send_by(OUTBOUND, &sent).forwarded();
        let told = g.send(&left.error(g.family, WAN_ROUTER, Problem::TooBig(1300), 8)).forwarded();
        assert_eq!(told, sent.error(g.family, WAN_ROUTER, Problem::TooBig(1300), 8));
    });
}
