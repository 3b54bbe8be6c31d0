//! Reading links, routes and neighbours, and hearing of their changes.

use std::net::{IpAddr, Ipv4Addr};

use causeway_control::kernel::{Changes, Kernel, Monitor};
use causeway_dataplane::spec::{LinkKind, NeighbourSpec};
use causeway_lab::{DEADLINE, Netns, eventually};
use ipnet::IpNet;

use crate::{assert_mentions, in_host, parse, runtime};

/// The route to `prefix`, as `link>gateway` for each hop and then its MTU.
fn route(kernel: &Kernel, prefix: &str) -> Option<String> {
    let network = kernel.network().unwrap();
    let mut routes = network.spec.routes.iter().filter(|route| route.destination == parse::<IpNet>(prefix));
    let route = routes.next()?;
    assert_eq!(routes.next(), None);
    let hops = route.next_hops.iter().map(|hop| {
        let gateway = hop.gateway.map(|gateway| format!(">{gateway}")).unwrap_or_default();
        format!("{}{gateway}", network.link(hop.link).unwrap().name)
    });
    Some(hops.chain(route.mtu.map(|mtu| mtu.to_string())).collect::<Vec<_>>().join(" "))
}

fn give_addresses(host: &Netns) {
    host.ip("addr add 10.1.0.1/24 dev lan\naddr add fd00:1::1/64 dev lan nodad
             addr add 10.2.0.1/24 dev wan\naddr add fd00:2::1/64 dev wan nodad");
}

#[test]
fn links_have_their_kinds_and_usable_addresses() {
    in_host(|host, kernel| {
        host.sysctl("net/ipv6/conf/default/accept_dad", "1");
        host.ip("link add br0 type bridge\nlink set wan master br0\nlink add vx0 type vxlan id 1 dstport 4789
                 tuntap add tun0 mode tun\ntuntap add tap0 mode tap\nlink set lan mtu 1450
                 addr add 10.8.0.1 peer 10.8.1.0/24 dev tun0
                 addr add fd00:1::9/64 dev lan nodad preferred_lft 0\naddr add fd00:1::1/64 dev lan nodad
                 addr add 169.254.0.1/16 dev lan scope link\naddr add 10.1.0.1/24 dev lan\naddr add 10.1.0.2/24 dev lan
                 addr add fd00:3::1/64 dev vx0");
        let network = kernel.network().unwrap();
        let link = |name| network.link_named(name).unwrap();
        use LinkKind::{Bridge, Ethernet, Loopback, Stacked, Tunnel};
        let kinds = ["lo", "lan", "br0", "vx0", "tap0", "tun0"].map(|name| link(name).kind);
        assert_eq!(kinds, [Loopback, Ethernet, Bridge, Stacked, Stacked, Tunnel]);
        let lan = link("lan");
        assert_eq!((lan.mac, lan.mtu, lan.up, lan.is_virtual), (host.mac("lan"), 1450, true, true));
        let expected = ["10.1.0.1/24", "10.1.0.2/24", "169.254.0.1/16", "fd00:1::1/64", "fd00:1::9/64"];
        assert_eq!(lan.addresses, expected.map(parse::<IpNet>));
        assert_eq!(link("tun0").addresses, [parse::<IpNet>("10.8.0.1/32")]);
        assert!(!link("vx0").up && link("vx0").addresses.is_empty(), "its address is tentative while it is down");
        let wan = &network.details[&link("wan").index];
        assert_eq!((wan.kind.as_deref(), wan.master), (Some("veth"), Some(link("br0").index)));
    });
}

#[test]
fn each_prefix_has_its_best_route() {
    in_host(|host, kernel| {
        give_addresses(host);
        host.ip("route add default via 10.2.0.9 metric 20\nroute add default via 10.1.0.9 metric 10 mtu 1400
                 route add 10.10.0.0/16 nexthop via 10.1.0.9 nexthop via 10.2.0.9
                 route add fd00:10::/64 nexthop via fd00:1::9 nexthop via fd00:2::9
                 route add 10.11.0.0/16 via inet6 fe80::9 dev lan
                 route add blackhole 10.12.0.0/16\nroute add unreachable fd00:12::/64
                 route add 10.13.0.0/16 encap ip id 1 dst 10.1.0.9 dev lan
                 route add 10.14.0.0/16 dev lan table 7
                 nexthop add id 1 via 10.2.0.8 dev wan\nroute add 10.16.0.0/16 nhid 1
                 route add 10.17.0.0/16 dev lan");
        let holds = |expected: &[(&str, Option<&str>)]| {
            // The kernel marks routes a moment after a carrier changes.
            for (prefix, hops) in expected {
                eventually(&format!("{prefix} has {hops:?}"), || route(kernel, prefix).as_deref() == *hops);
            }
        };
        holds(&[
            ("0.0.0.0/0", Some("lan>10.1.0.9 1400")),
            ("10.1.0.0/24", Some("lan")),
            ("10.10.0.0/16", Some("lan>10.1.0.9 wan>10.2.0.9")),
            ("fd00:10::/64", Some("lan>fd00:1::9 wan>fd00:2::9")),
            ("10.11.0.0/16", Some("lan>fe80::9")),
            ("10.12.0.0/16", Some("")),
            ("fd00:12::/64", Some("")),
            ("10.13.0.0/16", Some("lan")),
            ("10.14.0.0/16", None),
            ("10.16.0.0/16", Some("wan>10.2.0.8")),
        ]);
        host.ip("link set lan-peer down");
        holds(&[("0.0.0.0/0", Some("lan>10.1.0.9 1400")), ("10.17.0.0/16", Some("lan"))]);
        for family in ["ipv4", "ipv6"] {
            host.sysctl(&format!("net/{family}/conf/all/ignore_routes_with_linkdown"), "1");
        }
        holds(&[
            ("0.0.0.0/0", Some("wan>10.2.0.9")),
            ("10.10.0.0/16", Some("wan>10.2.0.9")),
            ("fd00:10::/64", Some("wan>fd00:2::9")),
            ("10.17.0.0/16", None),
        ]);
    });
}

#[test]
fn a_refresh_says_whether_any_neighbour_differs() {
    in_host(|host, kernel| {
        eventually("the links settle", || !host.ip("link").contains("NO-CARRIER"));
        let mut network = kernel.network().unwrap();
        assert!(!kernel.refresh_neighbours(&mut network).unwrap());
        host.ip("neigh add 10.0.0.9 lladdr 02:00:00:00:00:09 dev lan");
        assert!(kernel.refresh_neighbours(&mut network).unwrap());
    });
}

#[test]
fn neighbours_are_resolved_and_verified_but_permanent_ones_are_left_alone() {
    in_host(|host, kernel| {
        give_addresses(host);
        let (peer, lan) = (Netns::new("peer"), host.index("lan"));
        host.ip(&format!("link set lan-peer netns {}", peer.path()));
        peer.ip("addr add 10.1.0.2/24 dev lan-peer\naddr add fd00:1::2/64 dev lan-peer nodad\nlink set lan-peer up");
        host.ip("neigh add 10.1.0.3 lladdr 02:00:00:00:00:03 dev lan nud permanent
                 neigh add 10.1.0.4 lladdr 02:00:00:00:00:04 dev lan nud stale
                 neigh add 10.1.0.5 lladdr 02:00:00:00:00:05 dev lan nud stale extern_learn
                 neigh add 10.2.0.6 lladdr 02:00:00:00:00:06 dev wan nud stale
                 neigh add 10.1.0.7 dev lan nud failed");
        let known = || kernel.network().unwrap().spec.neighbours;
        let expected = ["10.1.0.3", "10.1.0.4", "10.1.0.5", "10.2.0.6"].map(parse::<IpAddr>);
        let mut found = Vec::from_iter(known().iter().map(|neighbour| neighbour.address).filter(IpAddr::is_ipv4));
        found.sort();
        assert_eq!(found, expected);

        kernel.refresh_stale(|link, _| link == lan).unwrap();
        assert!(!host.ip("neigh show 10.1.0.4").contains("STALE"));
        for address in ["10.1.0.3", "10.1.0.5"] {
            kernel.resolve(lan, parse(address)).unwrap();
        }
        assert_mentions(host.ip("neigh"), &["00:03 PERMANENT", "00:05 extern_learn STALE", "00:06 STALE"]);

        for address in ["10.1.0.2", "fd00:1::2"].map(parse) {
            let neighbour = NeighbourSpec { link: lan, address, mac: peer.mac("lan-peer") };
            eventually("the peer is resolved", || {
                kernel.resolve(lan, address).unwrap();
                known().contains(&neighbour)
            });
        }
    });
}

#[test]
fn the_monitor_names_what_changed() {
    let host = Netns::new("gateway");
    host.sysctl("net/ipv6/conf/default/disable_ipv6", "1");
    host.ip("link add lan type veth peer lan-peer");
    let none = Changes::default();
    host.enter(|| {
        runtime().block_on(async {
            let mut monitor = Monitor::open().unwrap();
            monitor.mirror().take_news();
            for (command, expected) in [
                ("ip link set lan mtu 1400", Changes { links: true, ..none }),
                ("ip addr add 10.1.0.1/24 dev lan", Changes { addresses: true, routes: true, ..none }),
                ("ip route add blackhole 10.9.0.0/16", Changes { routes: true, ..none }),
                ("ip neigh add 10.1.0.3 lladdr 02:00:00:00:00:03 dev lan", Changes { neighbours: true, ..none }),
                ("ip -6 rule add pref 10 lookup 7", Changes { routes: true, ..none }),
                ("ip xfrm policy add dst 10.2.0.0/16 dir out", Changes { ipsec: true, ..none }),
                ("nft add table inet filter", Changes { firewall: true, ..none }),
                ("tc qdisc add dev lan clsact", Changes { tc: true, ..none }),
            ] {
                host.run(command);
                assert_eq!(tokio::time::timeout(DEADLINE, monitor.changed()).await.unwrap(), expected, "{command}");
                monitor.mirror().take_news();
            }
            let flood = (0..150_000).map(|n| format!("route add blackhole {}\n", Ipv4Addr::from_bits(11 << 24 | n)));
            host.ip(&flood.collect::<String>());
            assert_eq!(tokio::time::timeout(DEADLINE, monitor.changed()).await.unwrap(), Changes::ALL);
            while monitor.mirror().listing().len() < 150_000 {
                tokio::time::timeout(DEADLINE, monitor.changed()).await.expect("what was lost is read afresh");
            }
        });
    });
}
