//! Routes of every kind, and routes that change under a flow.

use std::io::ErrorKind;

use causeway_lab::{
    Client, DEADLINE, Dpd, Dual, Family, Outcome, SILENCE, Server, Service, Tap, Topology, eventually, plan,
};
use serde_json::json;

use super::{Side, assert_reaches, assert_unseen, explained, in_both_families};
use crate::traffic::{self, KEPT, WEB};

/// Both sides have it.
const ANYCAST: Dual = Dual::new([10, 42, 30, 7], [0xfd00, 0x42, 0, 0x30], 7);

struct Fork {
    dpd: Dpd,
    _servers: [Server; 2],
    sides: [Side; 2],
    net: Topology,
}

impl Fork {
    fn new() -> Self {
        let net = Topology::new();
        let sides = [Side::new(&net, "left", 0), Side::new(&net, "right", 1)];
        let servers = [sides[0].serve("left", ANYCAST), sides[1].serve("right", ANYCAST)];
        let dpd = Dpd::with_manifests(&net.gateway, traffic::config(), &traffic::services(ANYCAST));
        Self { dpd, _servers: servers, sides, net }
    }

    /// {0} is the backend, {1} and {2} are the two routers, and {3} is the client.
    #[track_caller]
    fn ip(&self, commands: &str) {
        in_both_families(&self.net.gateway, commands, &[ANYCAST, self.sides[0].far, self.sides[1].far, plan::LAN]);
    }
}

#[test]
fn next_hop_objects_are_followed_without_the_compatible_listing() {
    let fork = Fork::new();
    fork.net.gateway.sysctl("net/ipv4/nexthop_compat_mode", "0");
    for (id, family) in [(4, Family::V4), (6, Family::V6)] {
        let ([left, right], backend) = (fork.sides.each_ref().map(|side| side.far.of(family)), ANYCAST.of(family));
        fork.net.gateway.ip(&format!("nexthop add id {id} via {left} dev left\nroute add {backend} nhid {id}"));
        Client::tcp(&fork.net.lan).await_server(WEB.port(family, 80), "left");
        fork.net.gateway.ip(&format!("nexthop replace id {id} via {right} dev right"));
        Client::tcp(&fork.net.lan).await_server(WEB.port(family, 80), "right");
    }
}

#[test]
fn multipath_weights_share_the_clients() {
    let fork = Fork::new();
    fork.ip("route add {0} nexthop via {1} weight 7 nexthop via {2} weight 1");
    let clients = Vec::from_iter((100..228).map(|n| Dual::new([192, 168, 50, n], [0xfd00, 0x50, 0, 0], n.into())));
    clients.iter().for_each(|&client| fork.net.lan.add_address("eth0", client));
    assert_eq!(fork.dpd.ctl("status")["faults"], json!([]));
    for to in KEPT.ports(80) {
        let goes_left = |&&client: &&Dual| Client::udp(&fork.net.lan).source(client).ask(to).server == "left";
        assert!((100..124).contains(&clients.iter().filter(goes_left).count()), "112 of 128 are expected");
    }
}

#[test]
fn rules_choose_by_source_link_and_port_and_an_open_flow_follows_a_new_one() {
    let fork = Fork::new();
    fork.ip("route add {0} via {1}\nroute add {0} via {2} table 7");
    assert_reaches(Client::both(&fork.net.lan), KEPT, "left");
    let mut open = KEPT.ports(80).map(|to| Client::udp(&fork.net.lan).open(to));
    for selector in ["from {3}", "iif lan", "ipproto udp dport 8080"] {
        fork.ip(&format!("rule add pref 9 {selector} lookup 7"));
        for server in ["right", "left"] {
            for flow in &mut open {
                flow.set_patience(SILENCE);
                eventually(&format!("{selector} leads {server}"), || {
                    flow.try_ask().is_ok_and(|it| it.server == server)
                });
            }
            KEPT.ports(80).into_iter().for_each(|to| assert_eq!(Client::tcp(&fork.net.pod).ask(to).server, "left"));
            fork.ip(if server == "right" { "rule del pref 9" } else { "rule show" });
        }
    }
}

#[test]
fn a_mark_that_the_firewall_sets_chooses_the_route() {
    let fork = Fork::new();
    fork.ip("route add {0} via {1}\nroute add {0} via {2} table 7\nrule add pref 9 fwmark 7/0xff lookup 7");
    let marking = "type filter hook prerouting priority mangle; iifname lan meta mark set 7";
    fork.net.gateway.nft(&format!("table inet marks {{ chain it {{ {marking}; }}; }}"));
    assert_reaches(Client::both(&fork.net.lan), WEB, "right");
    assert_reaches(Client::both(&fork.net.pod), WEB, "left");
}

#[test]
fn the_kernel_routes_the_flows_that_a_rule_on_the_type_of_service_may_concern() {
    let fork = Fork::new();
    fork.ip("route add {0} via {1}\nroute add {0} via {2} table 7\nrule add pref 9 to {0} tos 0x10 lookup 7");
    let question = format!("--from {} --to {}:80", plan::LAN.v4, KEPT.v4);
    eventually("dpd knows the rule", || explained(&fork.dpd, &question, "route").contains("kernel"));
    assert_reaches(Client::both(&fork.net.lan), KEPT, "left");
    fork.net
        .lan
        .nft("table inet marks { chain it { type filter hook output priority 0; ip dscp set 4; ip6 dscp set 4; }; }");
    assert_reaches(Client::both(&fork.net.lan), KEPT, "right");
}

#[test]
fn a_backend_that_is_unreachable_or_answers_no_neighbour_request_draws_an_error() {
    let (net, absent) = (Topology::new(), Dual::new([10, 42, 0, 99], [0xfd00, 0x42, 0, 0], 0x99));
    in_both_families(&net.gateway, "route add unreachable {0}", &[ANYCAST]);
    ["ipv4", "ipv6"]
        .into_iter()
        .for_each(|it| net.gateway.sysctl(&format!("net/{it}/neigh/pods/retrans_time_ms"), "50"));
    let services =
        [(10, ANYCAST), (11, absent)].map(|(n, it)| Service::new(&format!("s{n}"), plan::cluster_ip(n)).backends([it]));
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &services.map(|it| it.objects()).concat());
    for to in [10, 11].into_iter().flat_map(|n| plan::cluster_ip(n).ports(80)) {
        let outcome = Client::tcp(&net.lan).probe(to, DEADLINE);
        assert!(
            matches!(outcome, Outcome::Failed(ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable)),
            "{to}: {outcome:?}"
        );
    }
}

#[test]
fn a_masqueraded_flow_starts_afresh_when_its_route_turns_into_a_tunnel() {
    let net = Topology::new();
    let tunnel = Side::new(&net, "tunnel", 0);
    let outside = Server::start(&net.internet, "outside", &plan::OFFICE.ports(plan::BACKEND_PORT));
    let _servers = (outside, tunnel.serve("inside", plan::OFFICE));
    let _dpd = traffic::gateway(&net);
    let mut flows = plan::OFFICE.ports(plan::BACKEND_PORT).map(|to| Client::udp(&net.pod).open(to));
    flows.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "outside"));
    let inside = Tap::open(&tunnel.host, "eth0");
    net.gateway.route(plan::OFFICE.hosts(), tunnel.far);
    for flow in &mut flows {
        let answer = flow.ask();
        assert_eq!((&*answer.server, answer.source), ("inside", flow.local_address()));
    }
    assert_unseen(&inside, plan::GATEWAY_WAN);
}

#[test]
fn a_new_ipsec_policy_stops_the_cleartext_of_open_flows_both_ways() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), traffic::gateway(&net));
    let client = Client::udp(&net.internet).source(plan::OFFICE);
    let template = "tmpl proto esp mode transport";
    for policy in ["dst {0} dir out", "src {0} dir fwd"] {
        let mut flows = WEB.ports(80).map(|to| client.open(to));
        flows.iter_mut().for_each(|flow| drop(flow.ask()));
        in_both_families(&net.gateway, &format!("xfrm policy add {policy} {template}"), &[plan::OFFICE]);
        dpd.ctl("status");
        for flow in &mut flows {
            flow.set_patience(SILENCE);
            assert!(flow.try_ask().is_err(), "{policy}");
        }
        client.assert_silent(WEB.ports(80));
        assert_reaches(Client::both(&net.internet), WEB, "a");
        assert_eq!(traffic::count(&dpd, "/drops/spoofed") >= 4, policy.ends_with("fwd"));
        net.gateway.ip("xfrm policy flush");
        WEB.ports(80).into_iter().for_each(|to| client.await_server(to, "a"));
    }
}
