//! A flow and a connection that is not ours never leave with the same tuple.

use super::*;

/// Requires that only the source's port has changed.
#[track_caller]
fn has_moved(talk: &Talk) {
    assert!(talk.source.ip() == talk.client.ip() && talk.source.port() != talk.client.port(), "{talk:?}");
}

#[test]
fn a_new_flow_leaves_a_bystander_its_port() {
    for (protocol, first) in [(Protocol::Tcp, syn(POD, CLUSTER_IP)), (Protocol::Udp, udp(POD, CLUSTER_IP))] {
        in_both_families(|g| {
            g.bystander(protocol, POD, A);
            has_moved(&g.establish(&first));
        });
    }
}

#[test]
fn a_connection_that_is_picked_up_or_has_nat_forwarding_keeps_its_port_all_the_same() {
    in_both_families(|g| {
        [Protocol::Tcp, Protocol::Udp].into_iter().for_each(|protocol| g.bystander(protocol, POD, A));
        assert_eq!(g.open(&tcp(POD, CLUSTER_IP, ACK)).source, POD);
        g.edit(|web| web.forwarding = Some(Forwarding::Nat));
        assert_eq!(g.open(&udp(POD, CLUSTER_IP)).source, POD);
    });
}

#[test]
fn a_new_bystander_gets_another_port_while_a_live_flow_has_its_tuple() {
    in_both_families(|g| {
        let routed = Way::Routed(LAN, PODS);
        g.edit(|web| web.external_local = true);
        let [open, closed] = [OFFICE, port(OFFICE, 5000)].map(|client| g.connect(client, INGRESS_IP));
        g.close(&closed);
        g.send_by(routed, &syn(closed.client, A)).passed();
        g.send_by(routed, &tcp(OFFICE, A, ACK)).passed();
        g.send_by(Way::Routed(WAN, LAN), &syn(INGRESS_IP, OFFICE)).passed();
        has_moved(&g.open_by(routed, &syn(OFFICE, A)));
        g.carries(&open);
    });
}

#[test]
fn what_the_hosts_own_nat_gives_a_flows_tuple_gets_another_port() {
    in_both_families(|g| {
        g.configure(|host| _ = host.masquerade());
        let ours = g.open_by(Way::Routed(PODS, WAN), &udp(POD, REMOTE));
        let theirs = g.open_by(Way::Routed(UNHOOKED, WAN), &udp(ours.source, REMOTE));
        has_moved(&theirs);
        g.carries(&theirs);
        g.carries(&ours);
        // No other source is excused from its reverse path.
        g.send_by(Way::Routed(LAN, WAN), &ours.up()).dropped(DropReason::Spoofed);
    });
}

#[test]
fn a_protocol_without_ports_has_one_flow_to_a_peer_and_the_hosts_own_still_leaves() {
    in_both_families(|g| {
        g.configure(|host| _ = host.masquerade());
        g.send_by(Way::Routed(PODS, WAN), &gre(POD, REMOTE)).forwarded();
        g.send_by(Way::Routed(PODS, WAN), &gre(A, REMOTE)).dropped(DropReason::FlowClash);
        g.send(&gre(OWN_WAN, REMOTE)).passed();
    });
}

#[test]
fn a_device_leaves_the_answers_to_the_hosts_connection_from_a_frontends_port() {
    in_both_families(|g| {
        let (frontend, peer) = (port(OWN_WAN, 5353), port(REMOTE, 5353));
        let verdict = |g: &mut Gateway, from, exclusive| {
            let spec = FrontendSpec { kind: FrontendKind::ExternalIp, address: g.family.socket(frontend), exclusive };
            let ipv6 = g.family == Family::V6;
            g.edit(|web| web.ports.iter_mut().filter(|it| it.ipv6 == ipv6).for_each(|it| it.frontends = vec![spec]));
            g.send_by(Way::Device(WAN), &udp(from, frontend)).verdict
        };
        g.bystander(Protocol::Udp, frontend, peer);
        assert_eq!(verdict(g, peer, false), Verdict::Held);
        assert_eq!(verdict(g, CLIENT, false), Verdict::Forwarded);
        assert_eq!(verdict(g, peer, true), Verdict::Forwarded);
    });
}

#[test]
fn a_later_fragment_between_other_machines_is_not_held() {
    in_both_families(|g| {
        let pieces = split(&udp(OFFICE, POD).data(2000).frame(g.family), 1, 1200);
        assert_eq!(g.send_frame(Way::In(LAN), &pieces[1]).verdict, Verdict::Passed);
    });
}

#[test]
fn while_the_services_are_lost_only_what_was_taken_on_suspicion_is_handed_back() {
    in_both_families(|g| {
        g.builder.set_services_lost(true);
        g.send(&syn(CLIENT, nth(INGRESS_IP, 1))).dropped(DropReason::Starting);
        g.send(&tcp(OWN_WAN, REMOTE, ACK).error(g.family, WAN_ROUTER, Problem::TooBig(1300), 8)).passed();
    });
}
