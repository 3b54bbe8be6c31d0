//! Which source a backend sees.

use std::net::SocketAddr;

use causeway_lab::{Client, Dual, Endpoint, Family, plan};

use super::gateway::{Case, local_load_balancer};
use crate::cluster::{address, port, service};

against_both!(
    a_cluster_ip_keeps_only_a_pods_address,
    other_frontends_translate_under_policy_cluster,
    other_frontends_keep_the_source_under_policy_local,
    a_backend_that_reaches_itself_is_translated,
    translating_always_covers_pods,
);

#[track_caller]
fn assert_seen_as(clients: [Client; 2], frontends: [SocketAddr; 2], source: Dual) {
    for client in clients {
        for frontend in frontends {
            assert_eq!(
                client.ask(frontend).source.ip(),
                source.of(Family::of(frontend.ip())),
                "{client} to {frontend}"
            );
        }
    }
}

fn a_cluster_ip_keeps_only_a_pods_address(case: &Case) {
    let web = service();
    case.apply(&[&web]);
    assert_seen_as(Client::both(&case.net.pod), web.cluster_ip().ports(80), plan::POD);
    assert_seen_as(Client::both(&case.net.lan), web.cluster_ip().ports(80), plan::GATEWAY_PODS);
    assert_seen_as(Client::both(&case.net.gateway), web.cluster_ip().ports(80), plan::GATEWAY_PODS);
}

fn other_frontends_translate_under_policy_cluster(case: &Case) {
    let (ingress, external, node_port) = (address(), address(), port());
    case.apply(&[&service().load_balancer([ingress]).external_ips([external]).node_port(node_port)]);
    for frontends in [ingress.ports(80), external.ports(80), plan::GATEWAY_LAN.ports(node_port)] {
        assert_seen_as(Client::both(&case.net.lan), frontends, plan::GATEWAY_PODS);
        assert_seen_as(Client::both(&case.net.pod), frontends, plan::GATEWAY_PODS);
    }
}

fn other_frontends_keep_the_source_under_policy_local(case: &Case) {
    let (ingress, external, node_port) = (address(), address(), port());
    let web = local_load_balancer(ingress, port()).external_ips([external]).node_port(node_port);
    case.apply(&[&web.backends([Endpoint::local(plan::A)])]);
    for frontends in [ingress.ports(80), external.ports(80), plan::GATEWAY_LAN.ports(node_port)] {
        assert_seen_as(Client::both(&case.net.lan), frontends, plan::LAN);
        assert_seen_as(Client::both(&case.net.pod), frontends, plan::POD);
    }
    assert_seen_as(Client::both(&case.net.internet), ingress.ports(80), plan::INTERNET);
}

fn a_backend_that_reaches_itself_is_translated(case: &Case) {
    let ingress = address();
    let web = local_load_balancer(ingress, port()).backends([Endpoint::local(plan::A)]);
    case.apply(&[&web]);
    for frontends in [web.cluster_ip().ports(80), ingress.ports(80)] {
        assert_seen_as(
            Client::both(&case.net.pods).map(|client| client.source(plan::A)),
            frontends,
            plan::GATEWAY_PODS,
        );
    }
}

fn translating_always_covers_pods(case: &Case) {
    let (case, web) = (case.tuned(), service());
    case.apply(&[&web]);
    assert_seen_as(Client::both(&case.net.pod), web.cluster_ip().ports(80), plan::GATEWAY_PODS);
}
