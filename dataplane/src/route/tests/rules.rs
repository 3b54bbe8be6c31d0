//! Which rule and which route decide, as ip-rule(8) and ip-route(8) describe it.

use super::*;

const ALL_BY_LAN: &str = "route 7 0.0.0.0/0 dev lan";
const ALL_BY_TUNNEL: &str = "route 8 0.0.0.0/0 dev tun0";

/// Requires each answer for `OUTBOUND`, on a host that has the case's lines and the common ones.
#[track_caller]
fn check(common: &[&str], cases: &[(&[&str], &str)]) {
    for (lines, expected) in cases {
        for r in routers(&[common, lines].concat()) {
            assert_eq!(r.answer(OUTBOUND), *expected, "{lines:?} in {:?}", r.family);
        }
    }
}

#[test]
fn a_plain_host_looks_in_the_local_table_and_then_in_main() {
    for r in routers(&[]) {
        let cases = [
            (OWN_LAN, "local", 0, "192.168.50.1/32"),
            (OFFICE, "lan", 32766, "192.168.50.0/24"),
            (REMOTE, "wan", 32766, "0.0.0.0/0"),
            (UNROUTABLE, "unreachable", 32766, "10.99.0.0/16"),
        ];
        for (to, answer, priority, prefix) in cases {
            let probe = Probe { to, ..OUTBOUND };
            let (rule, found) = r.route(probe).origin(r.addr(to)).unwrap();
            let prefix = if to == OWN_LAN { r.addr(to).ip().into() } else { r.family.net(prefix).trunc() };
            assert_eq!((&*r.answer(probe), rule.priority, found), (answer, priority, Some(prefix)));
        }
    }
}

#[test]
fn an_ordinary_host_needs_one_search_for_a_lookup() {
    for r in routers(&["rule 5270 lookup 7", ALL_BY_LAN, "rule 32767 lookup 253", "rule 1 iif absent prohibit"]) {
        assert!(r.network.routes.flat.iter().all(Option::is_some));
    }
}

#[test]
fn a_rule_applies_if_all_its_selectors_match_and_an_inverted_one_otherwise() {
    let cases = [
        ("from 10.42.0.0/24", OUTBOUND, true),
        ("from 10.42.1.0/24", OUTBOUND, false),
        ("to 198.18.0.0/15", OUTBOUND, true),
        ("to 10.42.0.0/24", OUTBOUND, false),
        ("from 10.42.0.0/24 to 198.19.0.0/16", OUTBOUND, false),
        ("ipproto 6", OUTBOUND, true),
        ("ipproto 17", OUTBOUND, false),
        ("sport 4000-4001 dport 80-443", OUTBOUND, true),
        ("sport 4001-5000 dport 80-443", OUTBOUND, false),
        ("sport 4000-4001 dport 80-442", OUTBOUND, false),
        ("dport 0x100/0xff00", OUTBOUND, true),
        ("dport 0x200/0xff00", OUTBOUND, false),
        ("sport 1-65535", Probe { protocol: Protocol::Icmp, ..OUTBOUND }, false),
        ("iif pods", OUTBOUND, true),
        ("iif lan", OUTBOUND, false),
        ("iif lo", OUTBOUND, false),
        ("iif lo", Probe { link: None, ..OUTBOUND }, true),
        ("iif absent", OUTBOUND, false),
        ("iif absent", Probe { link: None, ..OUTBOUND }, false),
        ("fwmark 0x200/0xf00", Probe { mark: 0x1234, ..OUTBOUND }, true),
        ("fwmark 0x200/0xf00", Probe { mark: 0x300, ..OUTBOUND }, false),
        ("fwmark 0x200/0xf00", OUTBOUND, false),
        ("fwmark 0/0xff", Probe { mark: 0x100, ..OUTBOUND }, true),
        ("uidrange", OUTBOUND, false),
    ];
    for (selectors, probe, matches) in cases {
        for (not, applies) in [("", matches), ("not ", !matches)] {
            let rule = format!("rule 9 {not}{selectors} lookup 7");
            for r in routers(&[&rule, ALL_BY_LAN]) {
                assert_eq!(r.answer(probe), if applies { "lan" } else { "wan" }, "`{rule}` for {probe:?}");
            }
        }
    }
}

#[test]
fn a_rule_of_one_family_leaves_the_other_alone() {
    for r in routers(&["rule 9 prohibit"]) {
        let other = Router { family: r.family.pick(Family::V6, Family::V4), network: r.network.clone() };
        assert_eq!([r.answer(OUTBOUND), other.answer(OUTBOUND)], ["unreachable", "wan"]);
    }
}

#[test]
fn the_first_rule_that_refuses_or_finds_a_route_decides() {
    check(
        &[ALL_BY_LAN, ALL_BY_TUNNEL],
        &[
            (&["rule 1 lookup 7", "rule 2 lookup 8", "route 8 198.18.0.0/24 dev tun0"], "lan"),
            (&["rule 1 lookup 99", "rule 2 nop", "rule 3 lookup 8"], "tun0"),
            (&["rule 1 lookup 9", "route 9 198.19.0.0/16 dev lan", "rule 2 prohibit"], "unreachable"),
            (&["rule 1 lookup 7", "rule 2 prohibit"], "lan"),
            (&["rule 40000 prohibit"], "wan"),
        ],
    );
    for r in routers(&["rule 9 prohibit"]) {
        let (rule, prefix) = r.route(OUTBOUND).origin(r.addr(REMOTE)).unwrap();
        assert_eq!((rule.priority, prefix), (9, None));
    }
}

#[test]
fn goto_skips_to_its_target_and_does_nothing_if_there_is_none() {
    check(
        &["rule 10 lookup 7", ALL_BY_LAN, "rule 20 lookup 8", ALL_BY_TUNNEL],
        &[
            (&["rule 1 goto 20"], "tun0"),
            (&["rule 1 goto 25", "rule 25 nop"], "wan"),
            (&["rule 1 goto 15"], "lan"),
            (&["rule 1 ipproto 17 goto 20"], "lan"),
        ],
    );
}

#[test]
fn throw_leaves_the_table_and_a_dead_route_yields_to_a_shorter_one() {
    check(
        &["rule 1 lookup 7", "route 7 198.0.0.0/8 dev lan"],
        &[
            (&["route 7 198.18.0.0/16 throw"], "wan"),
            (&["route 7 198.18.0.0/16 dead", "route 7 198.18.0.0/24 dead"], "lan"),
            (&["route 7 198.0.0.0/8 dead"], "wan"),
            (&["route 7 198.18.0.0/16 unreachable"], "unreachable"),
            (&["route 7 198.18.0.0/16 local"], "local"),
        ],
    );
}

#[test]
fn a_suppressed_route_counts_as_not_found() {
    check(
        &["route 7 198.18.0.0/16 dev lan", "rule 2 lookup 8", ALL_BY_TUNNEL],
        &[
            (&["rule 1 lookup main suppress_prefixlength 0"], "tun0"),
            (&["rule 1 lookup 7 suppress_prefixlength 15"], "lan"),
            (&["rule 1 lookup 7 suppress_prefixlength 16"], "tun0"),
            (&["rule 1 lookup 7 suppress_dev lan"], "tun0"),
            (&["rule 1 lookup 7 suppress_dev wan"], "lan"),
        ],
    );
}

#[test]
fn a_route_that_refuses_is_not_suppressed_in_ipv4_and_is_left_to_the_kernel_in_ipv6() {
    for r in routers(&["rule 1 lookup 7 suppress_prefixlength 0", "route 7 0.0.0.0/0 unreachable"]) {
        assert_eq!(r.answer(OUTBOUND), r.family.pick("unreachable", "kernel"));
    }
}

#[test]
fn what_differs_among_a_flows_packets_is_left_to_the_kernel_with_the_links_that_it_may_choose() {
    let cases: [(&[&str], _, _); 10] = [
        (&["rule 1 tos lookup 7"], "kernel", "wan lan"),
        (&["rule 1 not tos lookup 7"], "kernel", "wan lan"),
        (&["rule 1 tos prohibit"], "kernel", "wan"),
        (&["rule 1 tos prohibit", "rule 2 tos lookup 7"], "kernel", "wan lan"),
        (&["rule 1 tos goto 32766", "rule 2 prohibit"], "kernel", ""),
        (&["rule 1 tos lookup 7", "route main 0.0.0.0/0 throw"], "kernel", "lan"),
        (&["route main 198.18.0.0/16 tos lan"], "kernel", "wan lan"),
        (&["route main 198.18.0.0/16 dev lan encap"], "kernel", "lan"),
        (&["rule 1 tos ipproto 17 lookup 7"], "wan", "wan"),
        (&["rule 1 tos lookup 9", "route 9 198.19.0.0/16 dev lan"], "wan", "wan"),
    ];
    for (lines, answer, links) in cases {
        for r in routers(&[lines, &[ALL_BY_LAN]].concat()) {
            let ways = r.names(r.route(OUTBOUND).ways().map(|next| next.link));
            assert_eq!((&*r.answer(OUTBOUND), &*ways), (answer, links), "{lines:?}");
        }
    }
}

#[test]
fn a_vrf_has_its_own_table_for_what_comes_in_by_it_or_is_routed_into_it() {
    const RED: u32 = 20;
    let mut host = Host::default();
    let device = LinkSpec { index: RED, name: "red".into(), ..host.link(HOST_PORT).clone() };
    host.network.links.push(device);
    host.network.vrfs = [RED, LAN, TUN].map(|link| (link, (RED, 8))).into();
    let lines =
        ["rule 1 iif red ipproto 17 prohibit", "rule 1000 l3mdev", ALL_BY_TUNNEL, "route main 198.51.100.0/24 dev red"];
    let within = Probe { from: OFFICE, link: Some(LAN), ..OUTBOUND };
    let cases = [
        (OUTBOUND, "wan"),
        (within, "tun0"),
        (Probe { protocol: Protocol::Udp, ..within }, "unreachable"),
        (Probe { to: CLIENT, ..OUTBOUND }, "tun0"),
        // A route onto one of the VRF's links does not lead into its table.
        (Probe { to: OFFICE, ..OUTBOUND }, "lan"),
    ];
    for r in routers_on(&host, &lines) {
        for (probe, expected) in cases {
            assert_eq!(r.answer(probe), expected, "{probe:?}");
        }
    }
}

#[test]
fn a_pod_never_takes_the_default_route_unless_every_address_counts_as_a_pods() {
    let (mut host, probe) = (Host::default(), Probe { to: at([10, 42, 9, 9], 80), ..OUTBOUND });
    for r in routers_on(&host, &[]) {
        let (_, prefix) = r.route(probe).origin(r.addr(probe.to)).unwrap();
        assert_eq!((&*r.answer(probe), prefix), ("unreachable", Some(r.family.net("0.0.0.0/0"))));
    }
    host.policy.cluster_cidrs = nets(&["0.0.0.0/0"]);
    for r in routers_on(&host, &[]) {
        assert_eq!(r.answer(probe), "wan");
    }
}

#[test]
fn the_network_tells_what_its_routes_depend_on_besides_the_destination() {
    // Whether that is anything at all, the link, and the mark.
    let cases = [
        ("rule 1 lookup 7", [false, false, false]),
        ("rule 1 to 198.18.0.0/16 lookup 7", [false, false, false]),
        ("rule 1 iif absent fwmark 1 lookup 7", [false, false, false]),
        ("rule 1 from 10.42.0.0/16 lookup 7", [true, false, false]),
        ("rule 1 dport 53-53 lookup 7", [true, false, false]),
        ("rule 1 iif lan lookup 7", [true, true, false]),
        ("rule 1 l3mdev", [true, true, false]),
        ("rule 1 fwmark 1 lookup 7", [true, false, true]),
    ];
    for (rule, expected) in cases {
        for Router { network, .. } in routers(&[rule, ALL_BY_LAN]) {
            assert_eq!([network.is_selective(), network.heeds_links(), network.heeds_marks()], expected, "{rule}");
        }
    }
}
