//! Flows on a host whose routes depend on more than the destination, or offer more than one way.

use super::*;

#[test]
fn under_a_rule_for_the_backends_link_a_client_must_come_the_way_that_its_replies_go() {
    in_both_families(|g| {
        g.configure(Host::route_by_link);
        g.send_by(Way::In(WAN), &udp(CLIENT, INGRESS_IP)).dropped(DropReason::Spoofed);
        let talk = g.open_by(Way::In(LAN), &udp(CLIENT, INGRESS_IP));
        assert_eq!(g.relay(&talk, &talk.down()).exit(), Exit::Wire(LAN, mac(LAN_ROUTER)));
        // An answer of the gateway's own would not go that way.
        g.send_by(Way::In(LAN), &syn(CLIENT, port(INGRESS_IP, 22))).dropped(DropReason::Spoofed);
        let error = tcp(INGRESS_IP, CLIENT, ACK).error(g.family, CLIENT, Problem::TooBig(1300), 8);
        g.edit(|web| web.forwarding = Some(Forwarding::Dsr));
        g.send_by(Way::In(LAN), &error).dropped(DropReason::Spoofed);
    });
}

#[test]
fn an_error_with_no_flow_may_come_by_the_way_of_a_rule_for_its_frontend() {
    in_both_families(|g| {
        let from_frontend = |family: Family| RuleSpec {
            selector: Selector { source: Some(family.net("192.0.2.0/24")), ..Selector::default() },
            ..RuleSpec::default()
        };
        g.configure(|host| host.route_by(from_frontend, "198.51.100.0/24", (LAN, Some(LAN_ROUTER))));
        g.edit(|web| web.forwarding = Some(Forwarding::Dsr));
        let error = tcp(INGRESS_IP, CLIENT, ACK).error(g.family, CLIENT, Problem::TooBig(1300), 8);
        g.send_by(Way::In(LAN), &error).forwarded();
    });
}

#[test]
fn replies_that_came_from_inside_cannot_go_on_from_the_internet() {
    in_both_families(|g| {
        g.configure(|host| {
            host.network.routes.extend(routes("172.17.0.0/24", &[(LAN, Some(NODE)), (WAN, Some(WAN_ROUTER))]));
        });
        g.backends(&[DATA_CENTRE]);
        let talk = g.open(&udp(POD, CLUSTER_IP));
        g.send_by(Way::In(LAN), &talk.down()).forwarded();
        g.send_by(Way::In(WAN), &talk.down()).dropped(DropReason::Spoofed);
    });
}

#[test]
fn a_pod_may_answer_but_not_ask_by_an_unlisted_link_that_has_no_pods_of_its_own() {
    in_both_families(|g| {
        let pod = at([10, 42, 2, 9], 8080);
        g.configure(|host| host.policy.pod_sources.clear());
        g.backends(&[pod]);
        g.connect(CLIENT, INGRESS_IP);
        g.send(&syn(nth(pod, 1), INGRESS_IP)).dropped(DropReason::Spoofed);
    });
}

#[test]
fn a_masqueraded_flow_leaves_by_the_link_that_the_kernel_chose() {
    in_both_families(|g| {
        g.configure(|host| host.masquerade().link = LAN);
        let exits = [(); 2].map(|()| g.send_by(Way::Routed(PODS, LAN), &udp(POD, REMOTE)).exit());
        assert_eq!(exits, [Exit::Out(LAN); 2]);
    });
}

#[test]
fn an_error_that_keeps_its_routers_address_enters_the_kernel_by_that_routers_link() {
    in_both_families(|g| {
        g.configure(|host| {
            host.masquerade();
            host.interface(LAN).loose_reverse_path = true;
        });
        let talk = g.open_by(Way::Routed(PODS, WAN), &udp(POD, REMOTE));
        let error = talk.translated(&talk.up()).error(g.family, WAN_ROUTER, Problem::TimeExceeded, 8);
        assert_eq!(g.send_by(Way::In(LAN), &error).exit(), Exit::Inject(WAN));
    });
}

#[test]
fn a_udp_flow_starts_afresh_once_its_source_is_no_longer_given_out_and_a_connection_keeps_it() {
    in_both_families(|g| {
        let new = at([10, 42, 0, 2], 0);
        let [datagrams, connection, kept] =
            [udp(CLIENT, INGRESS_IP), syn(CLIENT, INGRESS_IP), udp(POD, CLUSTER_IP)].map(|first| g.establish(&first));
        g.configure(|host| host.interface(PODS).snat_addresses = ips(&[new]));
        g.relay(&datagrams, &datagrams.down());
        g.builder.set_readiness(Readiness::Starting);
        g.carries(&datagrams);
        g.builder.set_readiness(Readiness::Synced);
        assert_eq!(g.open(&datagrams.up()).source.ip(), new.ip());
        [connection, kept].iter().for_each(|talk| g.carries(talk));
        assert_eq!(g.total().flows_created, 4);
    });
}

#[test]
fn a_masqueraded_udp_flow_starts_afresh_once_its_rule_has_an_address_of_its_own() {
    in_both_families(|g| {
        let new = at([203, 0, 113, 2], 0);
        g.configure(|host| _ = host.masquerade());
        let talk = g.open_by(Way::Routed(PODS, WAN), &udp(POD, REMOTE));
        g.configure(|host| host.policy.egress[0].addresses = ips(&[new]));
        assert_eq!(g.open_by(talk.way, &talk.up()).source.ip(), new.ip());
    });
}
