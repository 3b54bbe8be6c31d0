//! What is rejected, and what is dropped.

use causeway_lab::{Client, Endpoint, Family, plan};

use super::gateway::{Case, local_load_balancer};
use crate::cluster::{address, port, service};

against_both!(
    no_backend_is_a_rejection_on_every_frontend,
    a_cluster_ip_rejects_an_unlisted_port,
    an_unallocated_cluster_ip_is_silent,
    policy_local_is_silent_while_backends_are_elsewhere,
    source_ranges_admit_by_family_despite_padding_and_host_bits,
    the_source_is_checked_before_the_backends,
);

fn no_backend_is_a_rejection_on_every_frontend(case: &Case) {
    let (ingress, external, node_port) = (address(), address(), port());
    let web = service().load_balancer([ingress]).external_ips([external]).node_port(node_port);
    case.apply(&[&web.clone().backends([Endpoint::from(plan::A).unready()])]);
    let frontends =
        [web.cluster_ip().ports(80), ingress.ports(80), external.ports(80), plan::GATEWAY_LAN.ports(node_port)];
    for client in [Client::both(&case.net.lan), Client::both(&case.net.pod)].concat() {
        frontends.concat().into_iter().for_each(|frontend| client.assert_refused(frontend));
    }
    for frontend in web.cluster_ip().ports(80) {
        Client::tcp(&case.net.gateway).assert_refused(frontend);
    }
}

fn a_cluster_ip_rejects_an_unlisted_port(case: &Case) {
    let web = service().ports(&[("tcp", "TCP", 80, plan::BACKEND_PORT)]);
    case.apply(&[&web]);
    for family in Family::BOTH {
        Client::tcp(&case.net.lan).assert_refused(web.cluster_ip().port(family, 22));
        Client::udp(&case.net.lan).assert_refused(web.cluster_ip().port(family, 80));
    }
}

fn an_unallocated_cluster_ip_is_silent(case: &Case) {
    let unallocated = service().cluster_ip();
    let _server = case.serve_beyond(unallocated, 80);
    case.catch_up();
    Client::assert_all_silent(
        &[Client::both(&case.net.lan), Client::both(&case.net.pod)].concat(),
        unallocated.ports(80),
    );
}

fn policy_local_is_silent_while_backends_are_elsewhere(case: &Case) {
    let (ingress, node_port) = (address(), port());
    let web = local_load_balancer(ingress, port()).node_port(node_port).spec("internalTrafficPolicy", "Local");
    case.apply(&[&web.clone().backends([Endpoint::remote(plan::A)])]);
    let frontends = [web.cluster_ip().ports(80), ingress.ports(80), plan::GATEWAY_LAN.ports(node_port)].concat();
    Client::assert_all_silent(&Client::both(&case.net.lan), frontends.clone());

    case.apply(&[&web.backends([Endpoint::remote(plan::A).unready()])]);
    frontends.into_iter().for_each(|frontend| Client::tcp(&case.net.lan).assert_refused(frontend));
}

fn source_ranges_admit_by_family_despite_padding_and_host_bits(case: &Case) {
    let ingress = [address(), address()];
    let ranges = [format!(" {}/24 ", plan::OFFICE.v4), format!("{}/64", plan::OFFICE.v6)];
    let web = service().load_balancer(ingress).source_ranges(ranges);
    case.apply(&[&web]);
    let frontends = ingress.map(|address| address.ports(80)).concat();
    for client in Client::both(&case.net.internet) {
        for &frontend in &frontends {
            assert_eq!(client.clone().source(plan::OFFICE).ask(frontend).server, "a");
        }
    }
    let strangers = Client::both(&case.net.internet).map(|client| client.source(plan::STRANGER));
    Client::assert_all_silent(&[strangers, Client::both(&case.net.lan)].concat(), frontends);
    for frontend in web.cluster_ip().ports(80) {
        assert_eq!(Client::tcp(&case.net.lan).ask(frontend).server, "a");
    }
}

fn the_source_is_checked_before_the_backends(case: &Case) {
    let ingress = address();
    let web = service().load_balancer([ingress]).source_ranges(plan::OFFICE.subnets());
    case.apply(&[&web.backends([Endpoint::from(plan::A).unready()])]);
    let client = Client::tcp(&case.net.internet);
    ingress.ports(80).into_iter().for_each(|frontend| client.clone().source(plan::OFFICE).assert_refused(frontend));
    client.source(plan::STRANGER).assert_silent(ingress.ports(80));
}
