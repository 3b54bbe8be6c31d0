//! What crosses a DPDK port: Services, the host's own traffic, other links' clients, and flows over a restart.

use causeway_lab::{Client, Family, Netns, SILENCE, Veth, WireGuard, eventually, plan};
use serde_json::json;

use crate::site::*;

const BULK: usize = 2 << 20;

#[test]
fn services_and_the_host_share_the_ports() {
    let site = Site::new();
    assert_eq!([&site.interface("wan")["attachment"], &site.interface("pods")["attachment"]], ["dpdk"; 2]);
    for family in Family::BOTH {
        for frontend in [WEB.port(family, 80), plan::GATEWAY_WAN.port(family, NODE_PORT)] {
            let from_outside = frontend.port() == 80;
            let client = if from_outside { &site.internet } else { &site.lan };
            Client::tcp(client).open(frontend).echo(BULK);
            let mut flow = Client::udp(client).open(frontend);
            assert_eq!(flow.ask().source.ip(), plan::GATEWAY_PODS.of(family));
            [1, 1400, 9000].into_iter().for_each(|size| flow.echo(size));
        }
        Client::tcp(&site.gateway).open(CLUSTER_IP.port(family, 80)).echo(BULK);
        Client::tcp(&site.pods).open(LOCAL.port(family, 80)).echo(BULK);

        let before = site.dpd.ctl("stats")["forwarded"].as_u64().unwrap();
        Client::tcp(&site.internet).open(plan::GATEWAY_WAN.port(family, HOST_PORT)).echo(BULK);
        Client::tcp(&site.lan).open(plan::A.port(family, plan::BACKEND_PORT)).echo(BULK);
        assert!(Client::ping(&site.internet, plan::GATEWAY_WAN.of(family), causeway_lab::DEADLINE));
        // The ends of the connections above may still be counted, but not thousands of segments.
        assert!(site.dpd.ctl("stats")["forwarded"].as_u64().unwrap() < before + 200);
    }
    assert!(site.gateway.run("ip neigh show dev wan").contains(&plan::INTERNET.v4.to_string()));
}

#[test]
fn the_rules_and_the_hosts_firewall_hold_on_a_port() {
    let site = Site::new();
    let outsiders = Client::both(&site.internet);
    Client::assert_all_silent(&outsiders, [CLUSTER_IP.ports(80), plan::GATEWAY_WAN.ports(NODE_PORT)].concat());
    Client::assert_all_silent(&outsiders.map(|it| it.source(plan::STRANGER)), WEB.ports(80));
    let drops = site.dpd.ctl("stats")["drops"].clone();
    assert!(drops["source-range"].as_u64() >= Some(4) && drops["internal-only"].as_u64() >= Some(4), "{drops}");

    site.gateway.nft(
        "table inet own {
            chain input { type filter hook input priority 0; iifname wan tcp dport 2222 drop; }
            chain forward { type filter hook forward priority 0; iifname wan meta l4proto udp drop; }
        }",
    );
    Client::tcp(&site.internet).assert_silent(plan::GATEWAY_WAN.ports(HOST_PORT));
    let is_refused = || Client::udp(&site.internet).probe(WEB.port(Family::V4, 80), SILENCE).server().is_none();
    eventually("the firewall refuses new flows", is_refused);
    WEB.ports(80).into_iter().for_each(|to| Client::tcp(&site.internet).open(to).echo(BULK));
}

#[test]
fn a_wireguard_client_reaches_a_backend_behind_a_port() {
    let (site, laptop) = (Site::new(), Netns::new("laptop"));
    let [router, own] = [1, 2].map(|n| causeway_lab::Dual::new([100, 64, 0, n], [0x2001, 0xdb8, 0x64, 0], n.into()));
    Veth::default().connect((&site.internet, "remote", router), (&laptop, "eth0", own));
    site.internet.forward();
    laptop.default_route(router);
    let _vpn = WireGuard::start(&site.gateway, plan::GATEWAY_WAN.v4.into(), &laptop, &plan::SERVICE_CIDRS);
    for to in CLUSTER_IP.ports(80) {
        Client::tcp(&laptop).await_server(to, "a");
        Client::tcp(&laptop).open(to).echo(BULK);
    }
}

#[test]
fn flows_and_addresses_outlast_a_kill_and_a_stop_and_a_cleanup_removes_the_taps() {
    let mut site = Site::new();
    let ends = [WEB.ports(80), plan::GATEWAY_WAN.ports(HOST_PORT)].concat();
    let mut open = Vec::from_iter(ends.into_iter().map(|to| Client::tcp(&site.internet).open(to)));
    let before = Vec::from_iter(open.iter_mut().map(|it| it.ask().source));
    for end in [causeway_lab::Dpd::kill, causeway_lab::Dpd::stop] {
        end(&mut site.dpd);
        site.dpd.start();
        site.await_service();
        assert_eq!(Vec::from_iter(open.iter_mut().map(|it| it.ask().source)), before);
    }
    site.dpd.stop();
    site.dpd.cleanup();
    let links = site.gateway.run("ip -brief link");
    assert!(!links.contains("wan") && !links.contains("pods"), "{links}");
}

#[test]
fn two_workers_share_ports_that_have_one_queue() {
    let site =
        Site::with(|config| config["workers"] = json!({"cores": causeway_runtime::worker::allowed_cores()[..2]}));
    assert_eq!((&site.dpd.ctl("status")["workers"], &site.interface("wan")["queues"]), (&json!(2), &json!(1)));
    for to in CLUSTER_IP.ports(80) {
        assert_eq!(Client::tcp(&site.lan).survey(to, 16), "a");
    }
}
