//! Which addresses and ports a Service answers on.

use causeway_lab::{Client, DEADLINE, Family, RawSocket, plan, sctp};
use serde_json::json;

use super::gateway::{Case, assert_served};
use crate::cluster::{address, port, service};

against_both!(
    every_kind_of_frontend_answers_the_lan_a_pod_and_the_host,
    an_external_ip_may_be_the_gateways_own,
    services_share_an_ingress_ip_by_port_and_protocol,
    only_ingress_ips_in_the_status_and_in_vip_mode_count,
    another_proxys_service_and_those_without_a_cluster_ip_are_ignored,
    a_family_without_a_cluster_ip_is_ignored,
    node_ports_answer_only_on_the_chosen_addresses,
    sctp_is_translated_both_ways,
);

fn every_kind_of_frontend_answers_the_lan_a_pod_and_the_host(case: &Case) {
    let ([first, second, external], node_port) = ([address(), address(), address()], port());
    let web = service().load_balancer([first, second]).external_ips([external]).node_port(node_port);
    case.apply(&[&web]);
    let public = [first.ports(80), second.ports(80), external.ports(80)].concat();
    let all = [&public[..], &web.cluster_ip().ports(80), &plan::GATEWAY_LAN.ports(node_port)].concat();
    let net = &case.net;
    for (host, frontends) in [(&net.lan, &all), (&net.pod, &all), (&net.gateway, &all), (&net.internet, &public)] {
        for client in Client::both(host) {
            for &frontend in frontends {
                assert_eq!(client.ask(frontend).server, "a");
            }
        }
    }
}

fn an_external_ip_may_be_the_gateways_own(case: &Case) {
    let (taken, free) = (port(), port());
    case.apply(&[&service().port(taken, plan::BACKEND_PORT).external_ips([plan::GATEWAY_WAN])]);
    for client in [Client::both(&case.net.internet), Client::both(&case.net.gateway)].concat() {
        for family in Family::BOTH {
            assert_eq!(client.ask(plan::GATEWAY_WAN.port(family, taken)).server, "a");
            client.assert_refused(plan::GATEWAY_WAN.port(family, free));
        }
    }
}

fn services_share_an_ingress_ip_by_port_and_protocol(case: &Case) {
    let shared = address();
    let on = |protocol, port, backend| {
        service().ports(&[("only", protocol, port, plan::BACKEND_PORT)]).load_balancer([shared]).backends([backend])
    };
    case.apply(&[&on("TCP", 80, plan::A), &on("UDP", 80, plan::B), &on("TCP", 443, plan::C)]);
    let [tcp, udp] = Client::both(&case.net.internet);
    for family in Family::BOTH {
        assert_eq!(tcp.ask(shared.port(family, 80)).server, "a");
        assert_eq!(udp.ask(shared.port(family, 80)).server, "b");
        assert_eq!(tcp.ask(shared.port(family, 443)).server, "c");
    }
}

fn only_ingress_ips_in_the_status_and_in_vip_mode_count(case: &Case) {
    let [vip, proxied, requested] = [address(), address(), address()];
    let _servers = [proxied, requested].map(|address| case.serve_beyond(address, 80));
    let web = service().load_balancer([]).spec("loadBalancerIP", json!(requested.v4)).edit(|object| {
        object["status"]["loadBalancer"]["ingress"] = json!([
            {"hostname": "web.example.com"},
            {"ip": vip.v4, "ipMode": "VIP"}, {"ip": vip.v6, "ipMode": "VIP"},
            {"ip": proxied.v4, "ipMode": "Proxy"}, {"ip": proxied.v6, "ipMode": "Proxy"},
        ]);
    });
    case.apply(&[&web]);
    assert_served(&case.net.lan, vip, "a");
    assert_served(&case.net.lan, proxied, "beyond");
    assert_served(&case.net.lan, requested, "beyond");
}

fn another_proxys_service_and_those_without_a_cluster_ip_are_ignored(case: &Case) {
    let external = address();
    let _server = case.serve_beyond(external, 80);
    let label = json!({"service.kubernetes.io/service-proxy-name": "other"});
    let foreign = service().external_ips([external]).edit(|object| object["metadata"]["labels"] = label);
    let mut objects = foreign.objects();
    for mut spec in [json!({"clusterIP": "None"}), json!({"type": "ExternalName", "externalName": "example.com"})] {
        let service = service();
        let mut object = service.object();
        spec["ports"] = object["spec"]["ports"].take();
        spec["externalIPs"] = json!(external.both());
        object["spec"] = spec;
        objects.extend(service.slices("main").into_iter().chain([object]));
    }
    case.apply_objects(&objects);
    assert_served(&case.net.lan, external, "beyond");
    Client::assert_all_silent(&Client::both(&case.net.lan), foreign.cluster_ip().ports(80));
}

fn a_family_without_a_cluster_ip_is_ignored(case: &Case) {
    for (served, ignored) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        let ingress = address();
        let _server = case.serve_beyond(ingress, 80);
        let web = service().load_balancer([ingress]);
        case.apply_objects(&[web.slices("main"), vec![web.clone().only(served).object()]].concat());
        let client = Client::tcp(&case.net.lan);
        assert_eq!(client.ask(web.cluster_ip().port(served, 80)).server, "a");
        assert_eq!(client.ask(ingress.port(served, 80)).server, "a");
        assert_eq!(client.ask(ingress.port(ignored, 80)).server, "beyond");
    }
}

fn node_ports_answer_only_on_the_chosen_addresses(case: &Case) {
    let (case, node_port) = (case.tuned(), port());
    case.apply(&[&service().node_port(node_port)]);
    for client in Client::both(&case.net.lan) {
        for family in Family::BOTH {
            assert_eq!(client.ask(plan::GATEWAY_WAN.port(family, node_port)).server, "a");
            client.assert_refused(plan::GATEWAY_LAN.port(family, node_port));
        }
    }
}

fn sctp_is_translated_both_ways(case: &Case) {
    let signalling = service().ports(&[("diameter", "SCTP", 3868, 3869)]);
    case.apply(&[&signalling]);
    for family in Family::BOTH {
        let client = RawSocket::open(&case.net.lan, plan::LAN.of(family), sctp::PROTOCOL);
        let backend = RawSocket::open(&case.net.pods, plan::A.of(family), sctp::PROTOCOL);
        let frontend = signalling.cluster_ip().of(family);

        client
            .send(frontend, &sctp::Packet { source_port: 4000, destination_port: 3868, chunk: sctp::INIT }.to_bytes());
        let (source, bytes) = backend.receive(DEADLINE).expect("the INIT arrives");
        let init = sctp::Packet::parse(&bytes).expect("the INIT is intact");
        assert_eq!((source, init.destination_port), (plan::GATEWAY_PODS.of(family), 3869));

        let ack = sctp::Packet { source_port: 3869, destination_port: init.source_port, chunk: sctp::INIT_ACK };
        backend.send(source, &ack.to_bytes());
        let expected = sctp::Packet { source_port: 3868, destination_port: 4000, ..ack };
        assert_eq!(client.receive(DEADLINE), Some((frontend, expected.to_bytes())));
    }
}
