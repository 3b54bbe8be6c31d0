//! What `access` and blocks let a client reach.

use super::*;
use crate::{Names, refusal_of};

pub fn to_services(patterns: &[&str]) -> GrantSpec {
    GrantSpec { services: Some(patterns.iter().map(|&it| it.into()).collect()), ..GrantSpec::default() }
}

pub fn to_addresses(prefixes: &[&str]) -> GrantSpec {
    GrantSpec { addresses: Some(nets(prefixes)), ..GrantSpec::default() }
}

pub fn grant_vpn(g: &mut Gateway, grants: &[GrantSpec]) {
    g.configure(|host| host.policy.zones[0].grants = Some(grants.into()));
}

pub fn refusals(g: &Gateway) -> Vec<DropReason> {
    g.flows().iter().filter_map(|flow| refusal_of(g.tables(), &g.worker.table, flow, g.now())).collect()
}

#[test]
fn a_lost_grant_stops_the_replies_whatever_other_links_the_client_might_use() {
    let cases: [fn(&mut Host); 4] = [
        |_| {},
        |host| host.interface(WAN).loose_reverse_path = true,
        |host| host.interface(LAN).loose_reverse_path = true,
        |host| {
            host.network.routes.extend(routes("10.8.0.0/30", &[(TUN, None), (PODS, None)]));
            host.policy.zones[0].links = Some(vec![TUN, PODS]);
        },
    ];
    for case in cases {
        in_both_families(|g| {
            g.configure(case);
            grant_vpn(g, &[to_services(&["default/web"])]);
            let talk = g.establish(&udp(VPN, INGRESS_IP));
            g.carries(&talk);
            assert_eq!(refusals(g), []);
            grant_vpn(g, &[]);
            g.send(&talk.down()).dropped(DropReason::Access);
            assert_eq!(refusals(g), [DropReason::Access]);
        });
    }
}

#[test]
fn a_client_that_comes_by_a_loose_link_is_in_that_links_zones_for_its_replies() {
    in_both_families(|g| {
        g.configure(|host| host.interface(TUN).loose_reverse_path = true);
        g.edit(|web| web.access.zones = Some(vec!["vpn".into()]));
        let talk = g.open_by(Way::In(TUN), &udp(CLIENT, CLUSTER_IP));
        g.carries(&talk);
        g.edit(|web| web.access.zones = Some(vec!["dc".into()]));
        g.send(&talk.down()).dropped(DropReason::InternalOnly);
    });
}

#[test]
fn a_forged_source_earns_no_grant_of_pods_under_a_selective_rule() {
    in_both_families(|g| {
        grant_vpn(g, &[]);
        g.configure(|host| {
            let (sources, grants) = (Some(nets(&["192.168.50.0/24"])), Some(vec![to_addresses(&["10.42.0.0/16"])]));
            host.policy.zones.push(ZoneSpec { name: "office".into(), sources, grants, ..ZoneSpec::default() });
            for ipv6 in [false, true] {
                let (link, action) = (Some("docker0".into()), RuleAction::Lookup(7));
                let table = routes("198.18.0.0/24", &[(LAN, Some(LAN_ROUTER))]).into();
                host.rules.push((RuleSpec { ipv6, priority: 100, link, action, ..RuleSpec::default() }, table));
            }
        });
        g.send_by(Way::In(TUN), &udp(OFFICE, A)).dropped(DropReason::Spoofed);
        assert_eq!(g.send(&udp(OFFICE, A)).forwarded(), udp(OFFICE, A));
    });
}

#[test]
fn another_nodes_node_port_needs_the_grant_of_its_service() {
    in_both_families(|g| {
        g.configure(|host| host.policy.node_addresses = ips(&[NODE]));
        g.serve(service(1, &[B]));
        grant_vpn(g, &[to_services(&["default/web"])]);
        let [granted, other, no_service] = [0, 1, 2].map(|n| syn(VPN, port(NODE, NODE_PORT + n)));
        assert_eq!(g.send(&granted).forwarded(), granted);
        g.send(&other).dropped(DropReason::Access);
        g.send(&no_service).passed();
        g.send(&syn(VPN, port(OFFICE, NODE_PORT + 1))).passed();
        g.send(&syn(POD, other.to)).passed();

        g.builder.set_blocks(&nets(&["10.42.0.50/32"]));
        g.send(&syn(POD, other.to)).dropped(DropReason::Blocked);
        grant_vpn(g, &[]);
        assert_eq!(refusals(g), [DropReason::Access]);
    });
}

#[test]
fn a_policy_can_be_tried_with_an_egress_rule_that_is_new() {
    in_both_families(|g| {
        let mut host = Host::default();
        host.masquerade();
        host.policy.zones[0].grants = Some(Vec::new());
        g.connect(VPN, CLUSTER_IP);
        let tried = g.builder.trial(&host.policy, &Names::new());
        assert_eq!(refusal_of(&tried, &g.worker.table, &g.flows()[0], g.now()), Some(DropReason::Access));
    });
}
