//! The routes that netfilter's marks lead to, of which a flow remembers one for each direction.

use super::*;
use crate::conntrack::Direction;

const TABLES: [&str; 3] = ["route 7 0.0.0.0/0 dev lan", "route 8 0.0.0.0/0 dev tun0", "route 9 0.0.0.0/0 dev cni0"];

/// The links by which `OUTBOUND`'s flow goes on, if its first packet had this mark.
fn remembered(r: &Router, mark: u32) -> String {
    let Some(choice) = r.network.choice_of(&r.key(Probe { mark, ..OUTBOUND })) else { return "refused".into() };
    let ends = Ends { tuple: r.tuple(OUTBOUND), choices: [choice, 0] };
    let route = r.network.route_of(&ends, Direction::Forward, r.id(PODS));
    if route.is_local { "local".into() } else { r.names(route.ways().map(|next| next.link)) }
}

#[test]
fn a_flow_keeps_the_route_of_its_first_packets_mark() {
    let cases: [(&[_], &[_]); 4] = [
        (
            &["rule 1 fwmark 0x200/0xf00 lookup 7", "rule 2 fwmark 0x4000/0x4000 lookup 8"],
            &[(0, "wan"), (0x300, "wan"), (0x201, "lan"), (0x4200, "lan"), (0x4001, "tun0")],
        ),
        // As wg-quick has it.
        (&["rule 1 not fwmark 0xca6c lookup 8"], &[(0, "tun0"), (1, "tun0"), (0xca6c, "wan")]),
        (&["rule 1 fwmark 0/0xff lookup 7"], &[(0, "lan"), (0x100, "lan"), (2, "wan")]),
        // A flow has room for four routes, however many marks lead to each.
        (
            &[
                "rule 1 fwmark 1 lookup main",
                "rule 2 fwmark 2 lookup 7",
                "rule 3 fwmark 3 lookup 7",
                "rule 4 fwmark 4 lookup 8",
                "rule 5 fwmark 5 lookup 9",
            ],
            &[(1, "wan"), (2, "lan"), (3, "lan"), (4, "tun0"), (5, "cni0")],
        ),
    ];
    for (rules, marks) in cases {
        for r in routers(&[rules, &TABLES].concat()) {
            for &(mark, link) in marks {
                assert_eq!(remembered(&r, mark), link, "mark {mark:#x} under {rules:?}");
            }
        }
    }
}

#[test]
fn a_marked_flow_never_takes_the_unmarked_route_in_place_of_its_own() {
    let rules = ["rule 1 fwmark 1 prohibit", "rule 2 fwmark 2 lookup 6", "rule 3 fwmark 3 lookup 7"];
    for r in routers(&[&rules[..], &["route 6 0.0.0.0/0 local"], &TABLES].concat()) {
        assert_eq!([0, 1, 2, 3].map(|mark| remembered(&r, mark)), ["wan", "refused", "local", "lan"]);
    }
    let rules = [6, 7, 8, 9].map(|table| format!("rule {table} fwmark {table} lookup {table}"));
    let lines = rules.iter().map(String::as_str).chain(["route 6 0.0.0.0/0 local"]).chain(TABLES);
    for r in routers(&Vec::from_iter(lines)) {
        assert_eq!([6, 7, 8, 9].map(|mark| remembered(&r, mark)), ["refused", "lan", "tun0", "cni0"]);
    }
}

#[test]
fn many_rules_for_one_mark_crowd_out_no_other() {
    let for_one = Vec::from_iter((1..100).map(|n| format!("rule {n} fwmark 1 to 172.17.{n}.0/24 lookup 7")));
    let lines = for_one.iter().map(String::as_str).chain(["rule 100 fwmark 2 lookup 8"]).chain(TABLES);
    for r in routers(&Vec::from_iter(lines)) {
        assert_eq!(remembered(&r, 2), "tun0");
    }
}

#[test]
fn every_packet_of_a_flow_with_a_translated_source_is_routed_by_kube_proxys_mark() {
    in_both_families(|g| {
        let (ipv6, action) = (g.family == Family::V6, RuleAction::Lookup(7));
        let rule = RuleSpec { ipv6, priority: 9, mark: 0x4000, mark_mask: 0x4000, action, ..RuleSpec::default() };
        g.configure(|host| host.rules.push((rule, routes("10.42.1.0/24", &[(LAN, Some(LAN_ROUTER))]).into())));
        g.backends(&[FAR]);
        for (client, frontend, gateway) in [(CLIENT, INGRESS_IP, LAN_ROUTER), (POD, CLUSTER_IP, NODE)] {
            let talk = g.connect(client, frontend);
            assert_eq!(g.relay(&talk, &talk.up()).exit(), crate::testing::Exit::Wire(LAN, mac(gateway)));
        }
    });
}
