//! A new policy of the host's holds at once, though its links never stop changing, as where pods come and go.

use std::thread;

use causeway_lab::{Client, Netns, SILENCE, Topology, plan};

use super::assert_reaches;
use crate::traffic::{self, WEB};

/// So many that another change comes while `dpd` reads them.
const SPARE_LINKS: usize = 40;

fn amid_changes_of_a_link(host: &Netns, check: impl FnOnce() + Send) {
    host.ip(&String::from_iter((0..SPARE_LINKS).map(|n| format!("link add spare{n} type veth peer name other{n}\n"))));
    let changes = "link set spare0 mtu 1400\nlink set spare0 mtu 1500\n".repeat(10);
    thread::scope(|scope| {
        let checking = scope.spawn(check);
        while !checking.is_finished() {
            host.ip(&changes);
        }
    });
}

#[test]
fn an_ipsec_policy_stops_an_open_flow() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), traffic::gateway(&net));
    let (client, to) = (Client::udp(&net.internet).source(plan::OFFICE), WEB.ports(80)[0]);
    amid_changes_of_a_link(&net.gateway, || {
        for _ in 0..3 {
            client.await_server(to, "a");
            let mut flow = client.open(to);
            flow.ask();
            net.gateway.ip(&format!("xfrm policy add dst {} dir out tmpl proto esp", plan::OFFICE.v4));
            dpd.ctl("status");
            flow.set_patience(SILENCE);
            assert!(flow.try_ask().is_err());
            net.gateway.ip("xfrm policy flush");
        }
    });
}

#[test]
fn the_first_firewall_rule_stops_a_new_flow() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), traffic::gateway(&net));
    assert_reaches(Client::both(&net.internet).map(|it| it.source(plan::OFFICE)), WEB, "a");
    amid_changes_of_a_link(&net.gateway, || {
        net.gateway
            .nft("table inet host { chain through { type filter hook forward priority 0; meta l4proto udp drop; }; }");
        dpd.ctl("status");
        Client::udp(&net.internet).assert_silent(WEB.ports(80));
    });
}
