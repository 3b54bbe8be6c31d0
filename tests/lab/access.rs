//! The interface keys and the annotations that decide who gets in, and as whom.

use causeway_lab::{
    Client, Conversation, Dpd, Dual, Endpoint, Family, RawSocket, SILENCE, Server, Service, Topology, eventually, plan,
};
use etherparse::PacketBuilder;
use serde_json::{Value, json};

use crate::reports::{await_drop, await_warning};

const WEB: Dual = plan::ingress_ip(1);

fn service(n: u8) -> Service {
    let service = Service::new(&format!("web-{n}"), plan::cluster_ip(10 + u16::from(n)));
    service.load_balancer([plan::ingress_ip(n)]).backends([Endpoint::local(plan::A)])
}

fn objects(services: &[Service]) -> Vec<Value> {
    services.iter().flat_map(Service::objects).collect()
}

#[track_caller]
fn assert_seen_as(clients: [Client; 2], to: Dual, source: Dual) {
    for client in clients {
        for family in Family::BOTH {
            assert_eq!(client.ask(to.port(family, 80)).source.ip(), source.of(family), "{client}");
        }
    }
}

#[test]
fn the_forwarding_annotation_overrides_source_translation() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let mut config = Topology::config();
    config["snat"] = json!({"always": true});
    let nat = service(1).annotate("causeway/forwarding", "nat");
    let snat = service(2).annotate("causeway/forwarding", "snat").spec("externalTrafficPolicy", "Local");
    let _dpd = Dpd::with_manifests(&net.gateway, config, &objects(&[nat.clone(), snat]));

    assert_seen_as(Client::both(&net.internet), WEB, plan::INTERNET);
    assert_seen_as(Client::both(&net.lan), nat.cluster_ip(), plan::LAN);
    assert_seen_as(Client::both(&net.gateway), WEB, plan::GATEWAY_PODS);
    assert_seen_as(Client::both(&net.pods).map(|client| client.source(plan::A)), WEB, plan::GATEWAY_PODS);
    assert_seen_as(Client::both(&net.internet), plan::ingress_ip(2), plan::GATEWAY_PODS);
}

#[test]
fn snat_addresses_replace_the_interfaces_own() {
    const BORROWED: Dual = Dual::new([10, 42, 200, 1], [0xfd00, 0x42, 0, 200], 1);
    let net = Topology::new();
    let _servers = net.serve_backends();
    let mut config = Topology::config();
    config["interfaces"][2]["snatAddresses"] = json!(BORROWED.both());
    let _dpd = Dpd::with_manifests(&net.gateway, config, &service(1).objects());
    assert_seen_as(Client::both(&net.internet), WEB, BORROWED);
}

#[test]
fn a_loose_reverse_path_admits_asymmetric_routes() {
    // The client sends through `lan`, and is answered through `wan`.
    for (mode, datagrams) in [("strict", 0), ("loose", 2)] {
        let net = Topology::new();
        let [backend, ..] = net.serve_backends();
        net.lan.add_address("lo", plan::OFFICE);
        // The gateway's `rp_filter` would ignore an ARP request from that address.
        net.lan.sysctl("net/ipv4/conf/all/arp_announce", "2");
        let mut config = Topology::config();
        config["interfaces"][1]["reversePath"] = json!(mode);
        let dpd = Dpd::with_manifests(&net.gateway, config, &service(1).objects());
        Client::udp(&net.lan).source(plan::OFFICE).assert_silent(WEB.ports(80));
        if mode == "strict" {
            await_drop(&dpd, "spoofed");
        }
        eventually("the backend has what was admitted", || backend.datagrams() == datagrams);
    }
}

#[test]
fn a_pods_address_from_the_internet_is_spoofed_even_where_the_route_agrees() {
    const UNROUTED_POD: Dual = Dual::new([10, 42, 99, 9], [0xfd00, 0x42, 0, 99], 9);
    let net = Topology::new();
    let _servers = net.serve_backends();
    net.internet.add_address("lo", UNROUTED_POD);
    let dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &service(1).objects());
    Client::assert_all_silent(&Client::both(&net.internet).map(|client| client.source(UNROUTED_POD)), WEB.ports(80));
    await_drop(&dpd, "spoofed");
}

#[test]
fn the_internet_cannot_forge_a_backends_side_of_an_open_flow() {
    const UDP: u8 = 17;
    let net = Topology::new();
    let _servers = net.serve_backends();
    net.internet.add_address("lo", plan::A);
    let dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &service(1).objects());
    for family in Family::BOTH {
        let mut flow = Client::udp(&net.lan).open(WEB.port(family, 80));
        let translated = flow.ask().source;
        let (builder, header) = match family {
            Family::V4 => (PacketBuilder::ipv4(plan::A.v4.octets(), plan::GATEWAY_PODS.v4.octets(), 64), 20),
            Family::V6 => (PacketBuilder::ipv6(plan::A.v6.octets(), plan::GATEWAY_PODS.v6.octets(), 64), 40),
        };
        let mut packet = Vec::new();
        builder.udp(plan::BACKEND_PORT, translated.port()).write(&mut packet, b"forger 192.0.2.1:1\n").unwrap();
        RawSocket::open(&net.internet, plan::A.of(family), UDP).send(translated.ip(), &packet[header..]);
        let Conversation::Udp(socket) = &flow else { unreachable!() };
        socket.set_read_timeout(Some(SILENCE)).unwrap();
        assert!(socket.recv(&mut [0; 64]).is_err(), "the forgery reached the client");
    }
    await_drop(&dpd, "spoofed");
}

#[test]
fn a_service_whose_access_rules_make_no_sense_is_closed_and_harms_no_other() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let closed = [
        service(2).source_ranges(["garbage"]),
        service(3).annotate("causeway/scheme", "privat"),
        service(4).annotate("causeway/zones", "nowhere"),
        service(5).annotate("causeway/deny-source-ranges", "10.0.0.0/33"),
    ];
    let careless = service(1).annotate("causeway/forwarding", "fast");
    let dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &[objects(&closed), careless.objects()].concat());
    Client::assert_all_silent(&Client::both(&net.lan), (2..=5).flat_map(|n| plan::ingress_ip(n).ports(80)));
    assert_seen_as(Client::both(&net.lan), WEB, plan::GATEWAY_PODS);
    closed.iter().chain([&careless]).for_each(|service| await_warning(&dpd, &[service.name()]));
}

#[test]
fn external_ips_stay_within_what_the_config_allows() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let _owner = Server::start(&net.internet, "owner", &plan::OFFICE.ports(80));
    let mut config = Topology::config();
    config["externalIPs"] = json!({"allow": plan::INGRESS_CIDRS});
    let web = service(2).external_ips([WEB, plan::OFFICE]);
    let dpd = Dpd::with_manifests(&net.gateway, config, &web.objects());
    for family in Family::BOTH {
        assert_eq!(Client::tcp(&net.lan).ask(WEB.port(family, 80)).server, "a");
        assert_eq!(Client::tcp(&net.lan).ask(plan::OFFICE.port(family, 80)).server, "owner");
    }
    await_warning(&dpd, &[web.name(), "externalIPs.allow"]);
}
