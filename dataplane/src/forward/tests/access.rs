//! Who gets in: the reverse path, schemes, zones, node-port ranges and source ranges.

use super::*;

const WAN_NODE_PORT: At = port(OWN_WAN, NODE_PORT);
const LAN_NODE_PORT: At = port(OWN_LAN, NODE_PORT);

#[track_caller]
fn admits(g: &mut Gateway, client: At, frontend: At) {
    for first in openers(client, frontend) {
        let talk = g.establish(&first);
        g.carries(&talk);
    }
}

#[track_caller]
fn refuses(g: &mut Gateway, client: At, frontend: At, reason: DropReason) {
    let before = g.flows();
    for first in openers(client, frontend).into_iter().chain([tcp(client, frontend, ACK)]) {
        g.send(&first).dropped(reason);
    }
    assert_eq!(g.flows(), before);
}

fn open_node_ports(g: &mut Gateway) {
    g.configure(|host| host.policy.node_ports.sources = nets(&["0.0.0.0/0"]));
}

#[test]
fn a_cluster_ip_answers_only_through_internal_interfaces() {
    in_both_families(|g| {
        refuses(g, CLIENT, CLUSTER_IP, DropReason::InternalOnly);
        refuses(g, CLIENT, port(CLUSTER_IP, 22), DropReason::InternalOnly);
        [OFFICE, VPN, POD, OWN_WAN].into_iter().for_each(|client| admits(g, client, CLUSTER_IP));
    });
}

#[test]
fn an_unlisted_interface_is_internal_only_for_pods() {
    in_both_families(|g| {
        admits(g, at([10, 42, 2, 9], 4000), CLUSTER_IP);
        refuses(g, at([172, 18, 0, 9], 4000), CLUSTER_IP, DropReason::InternalOnly);
    });
}

#[test]
fn an_internal_service_answers_no_frontend_from_the_internet() {
    in_both_families(|g| {
        open_node_ports(g);
        g.edit(|web| web.access.internal_only = true);
        for frontend in [INGRESS_IP, EXTERNAL_IP, WAN_NODE_PORT] {
            refuses(g, CLIENT, frontend, DropReason::InternalOnly);
            admits(g, OFFICE, frontend);
        }
    });
}

#[test]
fn internal_sources_count_as_internal_on_an_internet_facing_interface() {
    in_both_families(|g| {
        g.configure(|host| host.interface(WAN).internal_sources = nets(&["198.51.100.0/24"]));
        admits(g, CLIENT, CLUSTER_IP);
        refuses(g, REMOTE, CLUSTER_IP, DropReason::InternalOnly);
    });
}

#[test]
fn zones_admit_what_matches_each_of_their_lists_and_the_host() {
    in_both_families(|g| {
        g.edit(|web| web.access.zones = Some(vec!["vpn".into(), "dc".into()]));
        for frontend in [CLUSTER_IP, INGRESS_IP] {
            [VPN, DATA_CENTRE, OWN_LAN].into_iter().for_each(|client| admits(g, client, frontend));
            [OFFICE, POD].into_iter().for_each(|client| refuses(g, client, frontend, DropReason::Zone));
        }
        g.edit(|web| web.access.zones = Some(vec!["nowhere".into()]));
        refuses(g, port(VPN, 5000), INGRESS_IP, DropReason::Zone);
    });
}

#[test]
fn node_ports_are_closed_to_the_world_until_opened() {
    in_both_families(|g| {
        refuses(g, CLIENT, WAN_NODE_PORT, DropReason::NodePortRange);
        refuses(g, DATA_CENTRE, LAN_NODE_PORT, DropReason::NodePortRange);
        [OFFICE, POD, OWN_LAN].into_iter().for_each(|client| admits(g, client, LAN_NODE_PORT));
        g.send(&syn(POD, port(OWN_PODS, NODE_PORT))).passed();
        open_node_ports(g);
        admits(g, CLIENT, WAN_NODE_PORT);
    });
}

#[test]
fn a_links_private_network_may_use_node_ports_only_by_that_link_and_as_internal() {
    for loose in [false, true] {
        in_both_families(|g| {
            g.configure(|host| {
                host.interface(TUN).loose_reverse_path = loose;
                host.policy.node_ports.internal_sources.clear();
                host.policy.node_ports.link_sources =
                    [(LAN, nets(&["172.16.0.0/12", "10.0.0.0/8"])), (WAN, nets(&["198.51.100.0/24"]))].into();
            });
            admits(g, DATA_CENTRE, LAN_NODE_PORT);
            for client in [VPN, OFFICE, CLIENT] {
                refuses(g, client, LAN_NODE_PORT, DropReason::NodePortRange);
            }
            let reason = if loose { DropReason::NodePortRange } else { DropReason::Spoofed };
            g.send_by(Way::In(TUN), &syn(port(DATA_CENTRE, 5000), LAN_NODE_PORT)).dropped(reason);

            let talk = g.connect(port(DATA_CENTRE, 5001), LAN_NODE_PORT);
            g.configure(|host| host.policy.node_ports.link_sources.clear());
            g.send(&talk.down()).dropped(DropReason::NodePortRange);
            g.send(&talk.up()).dropped(DropReason::NodePortRange);
        });
    }
}

#[test]
fn source_ranges_cannot_be_dodged_through_a_node_port_or_an_external_ip() {
    in_both_families(|g| {
        open_node_ports(g);
        g.edit(|web| web.access.allow = Some(nets(&["198.51.100.0/24"])));
        for frontend in [INGRESS_IP, EXTERNAL_IP, WAN_NODE_PORT] {
            refuses(g, REMOTE, frontend, DropReason::SourceRange);
            admits(g, CLIENT, frontend);
        }
        refuses(g, OFFICE, INGRESS_IP, DropReason::SourceRange);
        admits(g, OFFICE, LAN_NODE_PORT);
        admits(g, OFFICE, CLUSTER_IP);
    });
}

#[test]
fn each_range_counts_for_its_family_and_one_closed_service_blocks_no_other() {
    in_both_families(|g| {
        let ranges = vec![Family::V4.net("198.51.100.0/24"), Family::V6.net("198.18.0.0/24")];
        g.edit(|web| web.access.allow = Some(ranges));
        g.serve(ServiceSpec { access: AccessSpec { closed: true, ..AccessSpec::default() }, ..service(1, &[B]) });
        admits(g, g.family.pick(CLIENT, REMOTE), INGRESS_IP);
        refuses(g, g.family.pick(REMOTE, CLIENT), INGRESS_IP, DropReason::SourceRange);
        refuses(g, OFFICE, nth(CLUSTER_IP, 1), DropReason::ServiceClosed);

        let other_family = g.family.pick(Family::V6, Family::V4).net("0.0.0.0/0");
        g.edit(|web| web.access.allow = Some(vec![other_family]));
        refuses(g, stranger(0), INGRESS_IP, DropReason::SourceRange);
    });
}

#[test]
fn the_deny_list_comes_before_any_allow_list_on_every_frontend() {
    in_both_families(|g| {
        g.edit(|web| web.access.allow = Some(nets(&["192.168.50.7/32", "192.168.50.2/32"])));
        g.edit(|web| web.access.deny = nets(&["192.168.50.4/30"]));
        for frontend in [CLUSTER_IP, LAN_NODE_PORT, INGRESS_IP, EXTERNAL_IP] {
            refuses(g, OFFICE, frontend, DropReason::DenyRange);
            admits(g, NODE, frontend);
        }
    });
}

#[test]
fn a_refused_source_gets_silence_where_others_get_an_answer() {
    in_both_families(|g| {
        g.edit(|web| web.access.allow = Some(nets(&["10.8.0.0/24"])));
        g.send(&ping(CLIENT, INGRESS_IP)).dropped(DropReason::SourceRange);
        g.send(&syn(CLIENT, INGRESS_IP).ttl(1)).dropped(DropReason::SourceRange);
        g.backends(&[]);
        refuses(g, CLIENT, INGRESS_IP, DropReason::SourceRange);
        refuses(g, CLIENT, port(INGRESS_IP, 22), DropReason::SourceRange);
    });
}

#[test]
fn narrowed_access_cuts_open_flows_in_both_directions_and_spares_the_rest() {
    type Narrow = fn(&mut AccessSpec);
    let cases: [(Narrow, _); 4] = [
        (|access| access.allow = Some(nets(&["172.17.0.0/16"])), DropReason::SourceRange),
        (|access| access.deny = nets(&["198.51.100.7/32"]), DropReason::DenyRange),
        (|access| access.internal_only = true, DropReason::InternalOnly),
        (|access| access.zones = Some(vec!["dc".into()]), DropReason::Zone),
    ];
    for ((narrow, reason), backend) in cases.into_iter().flat_map(|case| [(case, A), (case, B)]) {
        in_both_families(|g| {
            let [cut, spared] = [CLIENT, DATA_CENTRE].map(|client| g.connect(client, INGRESS_IP));
            g.backends(&[backend]);
            g.carries(&cut);
            g.edit(|web| narrow(&mut web.access));
            g.send(&cut.down()).dropped(reason);
            g.send(&cut.up()).dropped(reason);
            g.carries(&spared);
        });
    }
}

#[test]
fn a_narrowed_zone_or_node_port_range_cuts_open_flows() {
    in_both_families(|g| {
        open_node_ports(g);
        g.serve(service(1, &[B]));
        g.edit(|web| web.access.zones = Some(vec!["dc".into()]));
        let (zoned, public) = (g.connect(DATA_CENTRE, INGRESS_IP), g.connect(CLIENT, port(OWN_WAN, NODE_PORT + 1)));
        g.configure(|host| {
            host.policy.zones[1].sources = Some(nets(&["172.17.9.0/24"]));
            host.policy.node_ports.sources.clear();
        });
        g.send(&zoned.up()).dropped(DropReason::Zone);
        g.send(&public.up()).dropped(DropReason::NodePortRange);
    });
}

#[test]
fn an_admitted_source_on_the_wrong_interface_is_spoofed() {
    in_both_families(|g| {
        g.edit(|web| web.access.allow = Some(nets(&["10.8.0.0/24"])));
        g.send_by(Way::In(WAN), &syn(VPN, INGRESS_IP)).dropped(DropReason::Spoofed);
        let talk = g.connect(VPN, INGRESS_IP);
        g.carries(&talk);
        for link in [WAN, LAN] {
            g.send_by(Way::In(link), &talk.up()).dropped(DropReason::Spoofed);
        }
    });
}

#[test]
fn sources_that_no_machine_can_have_are_spoofed() {
    in_both_families(|g| {
        g.configure(|host| host.interface(WAN).loose_reverse_path = true);
        for source in [OWN_WAN, OWN_LAN, UNROUTABLE, at([0; 4], 1), at([224, 0, 0, 9], 1), at([255; 4], 1)] {
            g.send_by(Way::In(WAN), &udp(source, INGRESS_IP)).dropped(DropReason::Spoofed);
        }
        g.send_by(Way::In(99), &udp(CLIENT, INGRESS_IP)).dropped(DropReason::Spoofed);
    });
}

#[test]
fn a_loose_interface_takes_any_routed_source_but_no_pod_from_the_internet() {
    in_both_families(|g| {
        g.configure(|host| host.interface(WAN).loose_reverse_path = true);
        let talk = g.open_by(Way::In(WAN), &udp(OFFICE, INGRESS_IP));
        g.carries(&talk);
        g.send_by(Way::In(WAN), &udp(OFFICE, CLUSTER_IP)).dropped(DropReason::InternalOnly);
        g.send_by(Way::In(WAN), &udp(POD, INGRESS_IP)).dropped(DropReason::Spoofed);
    });
}

#[test]
fn the_internet_cannot_forge_either_side_of_an_open_flow() {
    for loose in [false, true] {
        in_both_families(|g| {
            g.configure(|host| host.interface(WAN).loose_reverse_path = loose);
            g.backends(&[port(NODE, 8080)]);
            let talk = g.open(&syn(VPN, INGRESS_IP));
            g.send_by(Way::In(WAN), &talk.down().flags(SYN | ACK)).dropped(DropReason::Spoofed);
            g.shake_hands(&talk);
            g.carries(&talk);
            for forged in [talk.down(), talk.down().flags(RST), talk.up(), talk.up().flags(RST)] {
                g.send_by(Way::In(WAN), &forged).dropped(DropReason::Spoofed);
            }
            assert_eq!(g.phase(&talk), Some(Phase::Established));
        });
    }
}

#[test]
fn the_host_is_known_by_its_hook_and_not_by_its_address() {
    in_both_families(|g| {
        let talk = g.connect(OWN_LAN, CLUSTER_IP);
        g.send_by(Way::In(LAN), &talk.up()).dropped(DropReason::Spoofed);
        g.send_by(Way::Routed(LAN, HOST_PORT), &talk.up()).dropped(DropReason::Spoofed);
        assert_eq!(g.send_by(Way::Host(HOST_PORT), &syn(CLIENT, CLUSTER_IP)).verdict, Verdict::Forwarded);
        g.send_by(Way::Host(WAN), &syn(REMOTE, CLUSTER_IP)).dropped(DropReason::Spoofed);
    });
}

#[test]
fn a_node_port_is_guarded_on_the_addresses_that_do_not_serve_it() {
    in_both_families(|g| {
        g.configure(|host| host.network.local_ranges = nets(&["100.100.0.0/16"]));
        for own in [OWN_PODS, at([100, 100, 3, 4], 0)] {
            g.configure(|host| host.policy.node_ports.sources.clear());
            g.send(&syn(CLIENT, port(own, NODE_PORT))).dropped(DropReason::NodePortRange);
            g.send(&syn(CLIENT, port(own, NODE_PORT + 1))).passed();
            g.send(&syn(OFFICE, port(own, NODE_PORT))).passed();
            g.configure(|host| host.policy.node_ports.sources = nets(&["0.0.0.0/0"]));
            g.send(&syn(CLIENT, port(own, NODE_PORT))).dropped(DropReason::NodePortAddress);
        }
    });
}
