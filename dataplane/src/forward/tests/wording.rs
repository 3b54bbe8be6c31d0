//! What `explain` says at each step.

use super::explaining::{ask, step};
use super::grants::{grant_vpn, to_addresses, to_services};
use super::*;
use crate::{Explanation, Firewall, Question, explain};

fn gateway() -> Gateway {
    Gateway::new(Family::V4, 16)
}

/// All that is said on a topic about a TCP connection.
fn said(g: &Gateway, from: At, to: At, topic: &str) -> String {
    on(&ask(g, Protocol::Tcp, from, to, None), topic)
}

fn on(told: &Explanation, topic: &str) -> String {
    Vec::from_iter(told.steps.iter().filter(|step| step.topic == topic).map(|step| &*step.text)).join(" | ")
}

#[test]
fn the_interface_is_told_with_the_route_back() {
    let cases = [
        (OWN_LAN, None, "it comes from the host itself"),
        (VPN, None, "it arrives on tun0, which has the route back to 10.8.0.2"),
        (VPN, Some(LAN), "it arrives on lan; the route back to 10.8.0.2 leaves by tun0"),
        (UNROUTABLE, Some(LAN), "it arrives on lan, and there is no route back to 10.99.0.1"),
    ];
    let g = &gateway();
    for (from, link, text) in cases {
        assert_eq!(step(&ask(g, Protocol::Tcp, from, CLUSTER_IP, link), "interface"), text);
    }
}

#[test]
fn a_client_is_told_its_name_and_its_tunnel() {
    let g = &mut gateway();
    g.configure(|host| host.protect(CLIENT));
    super::zones::name(g, g.family.ip(*CLIENT.ip()), Some("ada"));
    assert_eq!(
        said(g, CLIENT, INGRESS_IP, "zone"),
        "it must come out of an IPsec tunnel; it is \"ada\"; it counts as internet-facing, and is in no zone"
    );
}

#[test]
fn the_rule_of_a_service_that_decides_is_named() {
    let g = &mut gateway();
    assert_eq!(said(g, OFFICE, INGRESS_IP, "access"), "admitted: no rule keeps this source out");
    assert_eq!(said(g, OFFICE, port(OWN_LAN, NODE_PORT), "access"), "admitted: 192.168.50.7 may use node ports");
    assert_eq!(said(g, CLIENT, CLUSTER_IP, "access"), "refused: a ClusterIP answers only through internal interfaces");
    g.edit(|web| web.access.internal_only = true);
    assert_eq!(said(g, CLIENT, INGRESS_IP, "access"), "refused: the Service is internal");
    for (count, list) in [(0, "none"), (2, "0, 1"), (10, "0, 1, 2, 3, 4, 5, 6, 7 and 2 more")] {
        g.edit(|web| web.access.zones = Some((0..count).map(|n: u8| n.to_string()).collect()));
        assert_eq!(
            said(g, OFFICE, INGRESS_IP, "access"),
            format!("refused: the Service answers only these zones: {list}")
        );
    }
}

#[test]
fn the_grant_is_named_and_without_one_the_services_rules_are_not_reached() {
    let g = &mut gateway();
    g.configure(|host| _ = host.masquerade());
    g.serve(service(1, &[B]));
    grant_vpn(g, &[to_services(&["default/web"]), to_addresses(&["10.42.0.12/32"])]);
    let refused = "refused: the client is under `access`, and no grant of its zones matches";
    assert_eq!(said(g, VPN, CLUSTER_IP, "grant"), "zone vpn grants {services: [default/web]}");
    assert!(said(g, VPN, B, "grant").starts_with("zone vpn grants {addresses: [10.42.0.12/32"));
    assert_eq!(["grant", "access"].map(|topic| said(g, VPN, nth(CLUSTER_IP, 1), topic)), [refused, ""]);
    assert_eq!([A, REMOTE].map(|to| said(g, VPN, to, "grant")), [refused, ""]);
    g.builder.set_blocks(&nets(&["10.8.0.2/32"]));
    assert_eq!(said(g, VPN, REMOTE, "grant"), "refused: 10.8.0.2 is blocked");
}

#[test]
fn the_backend_and_the_source_are_told_with_their_reasons() {
    let g = &mut gateway();
    g.configure(|host| {
        host.masquerade();
        host.policy.snat_ports = 50_000..=50_000;
    });
    assert_eq!(said(g, POD, CLUSTER_IP, "backend"), "10.42.0.11:8080, chosen by Maglev among the cluster's backends");
    assert_eq!(said(g, POD, CLUSTER_IP, "source"), "kept, because the source is in `clusterCIDRs`");
    assert_eq!(said(g, POD, REMOTE, "source"), "translated to 203.0.113.1:50000, because an egress rule matches");
    g.edit(|web| web.internal_local = true);
    assert!(said(g, POD, CLUSTER_IP, "backend").ends_with("among this node's backends"));
}

#[test]
fn a_tunnel_is_the_reason_only_for_a_source_that_would_else_be_translated() {
    let g = &mut gateway();
    g.backends(&[FAR]);
    let inside = |family: Family| Selector { source: Some(family.net("10.0.0.0/8")), ..Selector::default() };
    g.configure(|host| host.ipsec.outbound.extend(protection(inside)));
    assert!(said(g, VPN, CLUSTER_IP, "source").starts_with("kept, because an IPsec policy"));
    assert_eq!(said(g, POD, CLUSTER_IP, "source"), "kept, because the source is in `clusterCIDRs`");
}

#[test]
fn each_directions_route_is_told_with_its_rule_and_table() {
    let g = &mut gateway();
    g.configure(Host::route_by_link);
    assert_eq!(
        on(&ask(g, Protocol::Tcp, CLIENT, INGRESS_IP, Some(LAN)), "route"),
        "to 10.42.0.11: rule 32766 finds 10.42.0.0/24 in table main, by pods | \
         to 198.51.100.7: rule 100 finds 198.51.100.0/24 in table 100, by lan"
    );
    assert!(said(g, OWN_LAN, CLUSTER_IP, "route").ends_with("rule 0 finds 192.168.50.1/32 in table local"));
}

#[test]
fn the_next_hop_is_told_as_the_packet_would_take_it() {
    let g = &mut gateway();
    g.configure(|host| {
        host.masquerade();
        host.protect(B);
    });
    let cases = [
        (A, "out of pods, MTU 1500"),
        (FAR, "out of lan by way of 192.168.50.2, MTU 1500"),
        (port(OWN_LAN, 6443), "delivered to the host"),
        (B, "handed to the kernel, which encrypts it as an IPsec policy asks"),
    ];
    for (backend, text) in cases {
        g.backends(&[backend]);
        assert_eq!(said(g, CLIENT, INGRESS_IP, "next hop"), text);
    }
    assert_eq!(said(g, POD, REMOTE, "next hop"), "out of wan by way of 203.0.113.254, MTU 1500");

    // Direct server return goes to the backend's node, whatever the route's gateway.
    g.backends(&[FAR]);
    g.edit(|web| web.forwarding = Some(Forwarding::Dsr));
    assert_eq!(said(g, CLIENT, INGRESS_IP, "next hop"), "out of lan, MTU 1500");
    grant_vpn(g, &[to_addresses(&["10.42.0.0/16"])]);
    assert_eq!(said(g, VPN, A, "next hop"), "handed to the kernel, which routes it");
}

#[test]
fn an_unlisted_port_is_told_its_answer_and_a_ping_has_no_port() {
    let g = &mut gateway();
    let cases = [
        (Protocol::Tcp, "rejected with a reset", true),
        (Protocol::Udp, "rejected with port unreachable", true),
        (Protocol::Icmp, "answered with an echo reply", false),
    ];
    for (protocol, text, has_remedy) in cases {
        let told = ask(g, protocol, CLIENT, port(INGRESS_IP, 22), None);
        assert_eq!(
            (told.verdict, step(&told, "verdict"), told.remedy.is_some()),
            (Verdict::Answered, text, has_remedy)
        );
    }
    g.configure(|host| _ = host.masquerade());
    g.open_by(Way::Routed(PODS, WAN), &ping(POD, REMOTE));
    assert!(step(&ask(g, Protocol::Icmp, POD, REMOTE, None), "flow").starts_with("an open flow"));
}

#[test]
fn the_firewall_is_really_asked() {
    let g = &mut gateway();
    g.builder.set_firewall(Firewall::Asked);
    let question = Question { protocol: Protocol::Tcp, from: VPN.into(), to: CLUSTER_IP.into(), link: None };
    for (lets, verdict, verb) in
        [(true, Verdict::Forwarded, "lets"), (false, Verdict::Dropped(DropReason::Firewall), "does not let")]
    {
        let told =
            explain(g.tables(), &g.worker.table, g.now(), &question, &|frame| lets.then(|| frame[ETHERNET..].into()));
        assert_eq!(told.verdict, verdict);
        assert_eq!(step(&told, "firewall"), format!("the host's netfilter {verb} 10.8.0.2 reach 10.42.0.11:8080"));
    }
}
