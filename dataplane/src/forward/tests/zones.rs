//! Which zones a client is in by its name, its link and its tunnel, and what their grants match.

use ipnet::IpNet;

use super::grants::{grant_vpn, to_addresses, to_services};
use super::*;

fn patterns(patterns: &[&str]) -> Option<Vec<String>> {
    Some(patterns.iter().map(|&it| it.into()).collect())
}

/// A zone of the VPN's clients with these names, which grants the Service `n`.
fn named_zone(clients: &str, n: u32) -> ZoneSpec {
    let grants = Some(vec![to_services(&[&service_name(n).to_string()])]);
    ZoneSpec {
        name: clients.into(),
        links: Some(vec![TUN]),
        clients: patterns(&[clients]),
        grants,
        ..ZoneSpec::default()
    }
}

pub fn name(g: &mut Gateway, prefix: impl Into<IpNet>, name: Option<&str>) {
    g.builder.change_names(&[(prefix.into(), name.map(Into::into))]);
}

/// Whether a new flow is forwarded. If not, it must be for want of a grant.
#[track_caller]
fn reaches(g: &mut Gateway, way: Way, from: At, to: At) -> bool {
    let verdict = g.send_by(way, &udp(from, to)).verdict;
    assert!([Verdict::Forwarded, Verdict::Dropped(DropReason::Access)].contains(&verdict), "{verdict:?}");
    g.delete_flows();
    verdict == Verdict::Forwarded
}

#[test]
fn a_client_has_the_grants_of_the_name_of_its_longest_prefix() {
    in_both_families(|g| {
        g.serve(service(1, &[B]));
        g.configure(|host| host.policy.zones = vec![named_zone("dev-*", 0), named_zone("oncall-*", 1)]);
        let (own, range) = (IpNet::from(g.family.ip(*VPN.ip())), g.family.net("10.8.0.0/24"));
        let steps = [
            (g.family.net("10.9.0.0/24"), Some("dev-ada"), [false, false]),
            (range, Some("dev-ada"), [true, false]),
            (range, Some("oncall-bo"), [false, true]),
            (own, Some("dev-cy"), [true, false]),
            (own, Some("guest"), [false, false]),
            (own, None, [false, true]),
            (range, None, [false, false]),
        ];
        for (prefix, new, expected) in steps {
            name(g, prefix, new);
            assert_eq!([0, 1].map(|n| reaches(g, Way::In(TUN), VPN, nth(CLUSTER_IP, n))), expected, "{prefix} {new:?}");
        }
    });
}

#[test]
fn each_of_the_most_zones_grants_only_its_own() {
    let g = &mut Gateway::new(Family::V4, 16);
    g.serve(service(1, &[B]));
    for granting in [0, 63, 64, 255] {
        let zone = |at| named_zone(&format!("user-{at}"), (at == granting).into());
        g.configure(|host| host.policy.zones = (0..ZoneSpec::MOST_RULED).map(zone).collect());
        for user in [0, 1, 63, 64, 128, 255] {
            name(g, g.family.ip(*VPN.ip()), Some(&format!("user-{user}")));
            assert_eq!(reaches(g, Way::In(TUN), VPN, nth(CLUSTER_IP, 1)), user == granting, "{user} {granting}");
        }
    }
}

#[test]
fn a_zone_restricts_what_matches_both_its_links_and_its_sources_and_never_the_host() {
    in_both_families(|g| {
        g.configure(|host| {
            host.policy.zones[1].sources = Some(nets(&["172.17.0.0/16", "172.17.0.0/24", "10.8.0.0/24"]));
            host.policy.zones[1].grants = Some(Vec::new());
        });
        let clients = [(LAN, DATA_CENTRE), (LAN, OFFICE), (TUN, VPN)];
        assert_eq!(clients.map(|(link, client)| reaches(g, Way::In(link), client, CLUSTER_IP)), [false, true, true]);
        g.configure(|host| (host.policy.zones[1].links, host.policy.zones[1].sources) = (None, None));
        assert!(!reaches(g, Way::In(LAN), OFFICE, CLUSTER_IP) && reaches(g, Way::Host(HOST_PORT), OWN_LAN, CLUSTER_IP));
    });
}

#[test]
fn an_ipsec_zone_grants_nothing_to_cleartext() {
    in_both_families(|g| {
        g.configure(|host| host.policy.zones[0].ipsec = true);
        grant_vpn(g, &[to_services(&["*"])]);
        assert_eq!(
            [Way::Decrypted(TUN, TUNNEL), Way::In(TUN)].map(|way| reaches(g, way, VPN, CLUSTER_IP)),
            [true, false]
        );
    });
}

#[test]
fn a_grant_matches_what_agrees_with_every_key_that_it_has() {
    let labels = |value: &str| Some(vec![("tier".to_owned(), value.to_owned())]);
    let (web, pods, any) = (|| to_services(&["*/web"]), || to_addresses(&["10.42.0.0/16"]), GrantSpec::default);
    let ends = [CLUSTER_IP, port(OWN_LAN, NODE_PORT), port(OWN_PODS, NODE_PORT), A];
    let cases = [
        (GrantSpec { namespaces: patterns(&["def*"]), labels: labels("web"), ..web() }, [true, true, true, false]),
        (GrantSpec { namespaces: patterns(&["def*"]), labels: labels("db"), ..web() }, [false; 4]),
        (GrantSpec { namespaces: patterns(&["prod"]), labels: labels("web"), ..web() }, [false; 4]),
        (GrantSpec { ports: Some(vec![80..=8080]), ..any() }, [true, true, true, false]),
        (GrantSpec { ports: Some(vec![81..=u16::MAX]), ..web() }, [false; 4]),
        (to_addresses(&["10.43.0.0/16"]), [true, false, false, false]),
        (to_addresses(&["192.168.50.0/24"]), [false, true, false, false]),
        (pods(), [false, false, false, true]),
        (GrantSpec { ports: Some(vec![80..=80]), ..pods() }, [false; 4]),
        (GrantSpec { namespaces: patterns(&["*"]), ..pods() }, [false; 4]),
    ];
    in_both_families(|g| {
        g.configure(|host| host.policy.node_ports.addresses.extend(ips(&[OWN_PODS])));
        g.edit(|web| web.labels = labels("web").unwrap());
        for (n, (grant, expected)) in (5000..).zip(&cases) {
            grant_vpn(g, std::slice::from_ref(grant));
            assert_eq!(ends.map(|to| reaches(g, Way::In(TUN), port(VPN, n), to)), *expected, "{grant}");
        }
    });
}

#[test]
fn every_endpoint_is_a_pod_but_of_a_nodes_address_only_its_port() {
    in_both_families(|g| {
        g.configure(|host| {
            host.policy.node_addresses = ips(&[NODE]);
            host.masquerade();
        });
        g.backends(&[DATA_CENTRE, NODE]);
        grant_vpn(g, &[]);
        for pod in [port(DATA_CENTRE, 22), NODE, port(POD, 22)] {
            g.send(&udp(VPN, pod)).dropped(DropReason::Access);
        }
        g.send(&udp(VPN, port(NODE, 22))).passed();
        g.open_by(Way::Routed(TUN, WAN), &udp(VPN, REMOTE));
    });
}

#[test]
fn a_granted_packet_for_a_pod_that_can_open_nothing_is_handed_back() {
    in_both_families(|g| {
        grant_vpn(g, &[to_addresses(&["10.42.0.0/16"])]);
        g.send(&pong(VPN, A)).passed();
        g.send(&tcp(VPN, A, SYN | ACK)).passed();
    });
}

/// The verdicts of a datagram's two fragments, of which the one without ports comes first.
fn in_pieces(g: &mut Gateway, to: At) -> [Verdict; 2] {
    let pieces = split(&udp(VPN, to).data(2000).frame(g.family), 1, 1200);
    [1, 0].map(|n| g.send_frame(Way::In(TUN), &pieces[n]).verdict)
}

/// Service `n`, on this port of web's ingress IP.
fn beside_web(n: u32, number: u16, exclusive: bool) -> ServiceSpec {
    let mut spec = service(n, &[B]);
    for it in &mut spec.ports {
        let address = if it.ipv6 { Family::V6 } else { Family::V4 }.socket(port(INGRESS_IP, number));
        (it.port, it.frontends) = (number, vec![FrontendSpec { kind: FrontendKind::IngressIp, address, exclusive }]);
    }
    spec
}

#[test]
fn a_fragment_is_held_only_if_some_port_of_its_address_may_admit_it() {
    in_both_families(|g| {
        let (other_port, admitted) = (port(INGRESS_IP, 81), [Verdict::Held, Verdict::Forwarded]);
        let on_port = |number| GrantSpec { ports: Some(vec![number..=number]), ..GrantSpec::default() };
        g.edit(|web| web.ports.extend(beside_web(0, 81, true).ports));
        for number in [80, 81] {
            grant_vpn(g, &[on_port(number)]);
            assert_eq!(in_pieces(g, port(INGRESS_IP, number)), admitted);
        }
        grant_vpn(g, &[on_port(82)]);
        assert_eq!(in_pieces(g, other_port), [Verdict::Dropped(DropReason::Access); 2]);

        grant_vpn(g, &[to_services(&["*"])]);
        g.edit(|web| web.access.deny = nets(&["10.8.0.0/24"]));
        assert_eq!(in_pieces(g, other_port), [Verdict::Dropped(DropReason::DenyRange); 2]);
        g.serve(beside_web(1, 82, false));
        assert_eq!(in_pieces(g, port(INGRESS_IP, 82)), admitted);
    });
}
