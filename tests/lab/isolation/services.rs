//! One Service, however large or ill placed.

use causeway_lab::{
    ApiServer, Client, Dpd, Dual, Family, Outcome, Role, SILENCE, Server, Service, Topology, eventually, node, plan,
};

use super::{assert_unharmed, spread};
use crate::reports::await_warning;
use crate::traffic;

#[test]
fn a_service_past_a_limit_is_refused_by_name_and_keeps_no_start_from_working() {
    let (net, api) = (Topology::new(), ApiServer::start());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    api.apply(&[vec![node(plan::NODE, plan::GATEWAY_LAN)], traffic::services(plan::A)].concat());
    let mut dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), access.kubeconfig(Role::NodeProxier));
    for (n, size, count) in [(1, 520, "270920 frontends"), (2, 5000, "25005000 frontends")] {
        let large = spread(n, size.into(), size);
        api.create(&large.object());
        await_warning(&dpd, &[large.name(), count, "limit is 100000"]);
        assert!(dpd.ctl(&format!("services default/{}", large.name())).to_string().contains(count));
        eventually("an Event tells", || api.get("/api/v1/namespaces/default/events").to_string().contains(count));
        assert_unharmed(&net.gateway, &net.lan);
    }
    access.cut();
    dpd.kill();
    dpd.start();
    assert_unharmed(&net.gateway, &net.lan);
}

#[test]
fn ten_thousand_ports_that_keep_their_clients_addresses_are_served() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let large = spread(1, 1, 10_000).annotate("causeway/forwarding", "nat").backends([plan::A, plan::B, plan::C]);
    let objects = [large.objects(), traffic::services(plan::A)].concat();
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &objects);
    assert_eq!(Client::tcp(&net.lan).survey(large.cluster_ip().port(Family::V4, plan::BACKEND_PORT), 60), "a,b,c");
    assert_unharmed(&net.gateway, &net.lan);
}

#[test]
fn an_ingress_ip_that_is_the_api_servers_or_a_neighbours_keeps_its_other_ports() {
    const VACANT: Dual = Dual::new([192, 168, 50, 77], [0xfd00, 0x50, 0, 0], 0x77);
    let net = Topology::new();
    let api = ApiServer::start_in(&net.internet, plan::INTERNET.v4.into());
    let vip = plan::OFFICE.port(Family::V4, ApiServer::PORT);
    let _servers = (net.serve_backends(), Server::start(&net.lan, "printer", &plan::LAN.ports(631)));
    let web = Service::new("web", plan::cluster_ip(10)).load_balancer([plan::OFFICE, plan::LAN, VACANT]);
    api.apply(&web.clone().backends([plan::A]).objects());
    let mut dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), &api.kubeconfig(vip, Role::NodeProxier));
    for (backend, name) in [(plan::B, "b"), (plan::C, "c")] {
        // Until nobody has answered for it, a neighbour might have this address too.
        for to in VACANT.ports(631) {
            eventually("the address is all ours", || Client::tcp(&net.pod).probe(to, SILENCE) == Outcome::Refused);
        }
        Client::tcp(&net.pod).open(vip);
        plan::LAN.ports(631).into_iter().for_each(|to| assert_eq!(Client::tcp(&net.pod).ask(to).server, "printer"));
        api.apply(&web.clone().backends([backend]).slices("main"));
        Client::tcp(&net.pod).await_server(plan::OFFICE.port(Family::V4, 80), name);
        dpd.restart();
    }
}

#[test]
fn control_characters_in_a_name_are_escaped_in_metrics() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let odd = Service::new("a\u{1b}[2J\r\u{7}\u{202e}\"\\\nb", plan::cluster_ip(10)).backends([plan::A]);
    let dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &odd.objects());
    Client::tcp(&net.lan).ask(plan::cluster_ip(10).port(Family::V4, 80));
    let metrics = dpd.metrics();
    assert!(metrics.lines().any(|line| line.starts_with("causeway_service_packets_total{") && line.contains("[2J")));
    assert_eq!(metrics.chars().find(|&letter| letter != '\n' && !(' '..='~').contains(&letter)), None);
}
