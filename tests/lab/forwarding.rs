//! Ordinary connections through AF_XDP, with one queue and worker and with two.

use std::thread;

use causeway_lab::{Client, Conversation, Dpd, Dual, Family, Role, Server, Service, Topology, Veth, plan, wait_for};

use serde_json::json;

use crate::cluster;
use crate::reports::{attachment, await_drop};

const WEB: Dual = plan::ingress_ip(1);

struct Lab {
    dpd: Dpd,
    net: Topology,
    servers: [Server; 3],
}

fn web() -> Service {
    Service::new("web", plan::cluster_ip(10)).load_balancer([WEB]).backends([plan::A, plan::B, plan::C])
}

fn network(queues: u32) -> Topology {
    let net = Topology::with_links(Veth { queues, ..Veth::default() });
    // No backend here has a route back to any client.
    net.pods.ip("route del 0.0.0.0/0\nroute del ::/0");
    net
}

fn lab(queues: u32, service: &Service) -> Lab {
    let net = network(queues);
    let dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &service.objects());
    assert_eq!(dpd.ctl("status")["workers"], queues, "two workers need two CPUs");
    assert_eq!(attachment(&dpd, "wan").as_deref(), Some("xdp-copy"));
    Lab { dpd, servers: net.serve_backends(), net }
}

macro_rules! with_one_queue_and_two {
    ($($case:ident),*) => {
        mod one_queue { $(#[test] fn $case() { super::$case(1) })* }
        mod two_queues { $(#[test] fn $case() { super::$case(2) })* }
    };
}

with_one_queue_and_two!(
    twenty_megabytes_cross_each_way,
    two_thousand_short_connections_succeed,
    the_first_datagram_reaches_a_cold_backend_with_no_route_back,
    a_denied_source_gets_silence,
    an_endpoint_change_is_followed_while_an_open_connection_stays_put
);

fn twenty_megabytes_cross_each_way(queues: u32) {
    let lab = lab(queues, &web());
    for frontend in WEB.ports(80) {
        Client::tcp(&lab.net.internet).open(frontend).echo(20_000_000);
    }
    wait_for("the bytes are counted", || lab.dpd.ctl("stats")["bytes"].as_u64().filter(|&bytes| bytes > 80_000_000));
}

fn two_thousand_short_connections_succeed(queues: u32) {
    let lab = lab(queues, &web());
    thread::scope(|scope| {
        for frontend in [WEB.ports(80); 2].concat() {
            let client = Client::tcp(&lab.net.internet);
            scope.spawn(move || assert_eq!(client.survey(frontend, 500), "a,b,c"));
        }
    });
    let shares = lab.servers.each_ref().map(Server::connections);
    assert_eq!(shares.iter().sum::<usize>(), 2000);
    // A third is 667, with a standard deviation of 21.
    assert!(shares.iter().all(|share| (500..840).contains(share)), "{shares:?}");
}

fn the_first_datagram_reaches_a_cold_backend_with_no_route_back(queues: u32) {
    let lab = lab(queues, &web());
    for family in Family::BOTH {
        let answer = Client::udp(&lab.net.internet).source(plan::OFFICE).ask(WEB.port(family, 80));
        assert_eq!(answer.source.ip(), plan::GATEWAY_PODS.of(family));
        assert!(answer.source.port() >= 49152, "{answer:?}");
    }
}

fn a_denied_source_gets_silence(queues: u32) {
    let lab = lab(queues, &web().source_ranges(plan::OFFICE.subnets()));
    let from = |source| Client::both(&lab.net.internet).map(|client| client.source(source));
    Client::assert_all_silent(&from(plan::STRANGER), WEB.ports(80));
    await_drop(&lab.dpd, "source-range");
    assert_eq!(lab.dpd.ctl("stats")["flowsCreated"], 0);
    for client in from(plan::OFFICE) {
        WEB.ports(80).into_iter().for_each(|frontend| drop(client.ask(frontend)));
    }
}

fn an_endpoint_change_is_followed_while_an_open_connection_stays_put(queues: u32) {
    let (net, api, ingress) = (network(queues), cluster::api(), cluster::address());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    let web = cluster::service().load_balancer([ingress]);
    api.apply(&web.objects());
    let _dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), access.kubeconfig(Role::NodeProxier));

    let client = Client::tcp(&net.internet);
    let mut open = ingress.ports(80).map(|frontend| client.open(frontend));
    let before = open.each_mut().map(Conversation::ask);
    api.apply(&web.backends([plan::B]).slices("main"));
    for frontend in ingress.ports(80) {
        client.await_server(frontend, "b");
        assert_eq!(client.survey(frontend, 20), "b");
    }
    assert_eq!(open.each_mut().map(Conversation::ask), before);
}

#[test]
fn a_reply_may_land_on_the_other_worker() {
    let mut lab = lab(2, &web());
    lab.dpd.restart_without_kernel_path();
    let forwarded = || {
        let stats = lab.dpd.ctl("stats");
        [0, 1].map(|worker| stats["workers"][worker]["forwarded"].as_u64().unwrap())
    };
    let mut before = [0, 0];
    for frontend in WEB.ports(80) {
        let crossed = (0..40).any(|_| {
            Client::udp(&lab.net.internet).ask(frontend);
            let both_counted = |now: &[u64; 2]| now[0] + now[1] == before[0] + before[1] + 2;
            let now = wait_for("both datagrams are counted", || Some(forwarded()).filter(both_counted));
            std::mem::replace(&mut before, now)[0] + 1 == now[0]
        });
        assert!(crossed, "40 exchanges with {frontend} each stayed on one worker");
    }
}

#[test]
fn one_worker_has_frames_for_every_queue_of_wide_interfaces() {
    let net = Topology::with_links(Veth { queues: 16, ..Veth::default() });
    let (_servers, mut config, web) = (net.serve_backends(), Topology::config(), plan::cluster_ip(10));
    config["workers"] = json!({"cores": causeway_runtime::worker::allowed_cores()[..1]});
    let dpd = Dpd::with_manifests(&net.gateway, config, &Service::new("web", web).backends([plan::A]).objects());
    // Each datagram has a port of its own, so between them they meet every queue, and none is sent twice.
    (0..200).for_each(|_| Client::udp(&net.lan).open(web.port(Family::V4, 80)).echo(8));
    let stats = dpd.ctl("stats");
    stats["interfaces"]
        .as_array()
        .unwrap()
        .iter()
        .for_each(|link| assert_eq!(link["kernelDrops"]["noFrame"], 0, "{link}"));
}
