//! Networks that are built otherwise than the standard one, as real routers, clouds and CNIs build them.

use causeway_lab::{Client, Dpd, Dual, Endpoint, Family, Netns, Server, Service, Topology, Veth, bridge, node, plan};
use serde_json::json;

const CLUSTER_IP: Dual = plan::cluster_ip(10);
const INGRESS: Dual = plan::ingress_ip(1);

fn web(backend: Dual) -> Service {
    Service::new("web", CLUSTER_IP).load_balancer([INGRESS]).node_port(30080).backends([Endpoint::local(backend)])
}

#[track_caller]
fn assert_seen_as(clients: [Client; 2], to: Dual, source: Dual) {
    for client in clients {
        for family in Family::BOTH {
            let mut flow = client.open(to.port(family, 80));
            assert_eq!(flow.ask().source.ip(), source.of(family), "{client}");
            flow.echo(10_000);
        }
    }
}

#[test]
fn routers_known_only_by_a_link_local_address_carry_both_families() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    net.internet.ip("addr add fe80::9/64 dev eth0 nodad");
    net.gateway.ip("route replace ::/0 via fe80::9 dev wan\nroute replace 0.0.0.0/0 via inet6 fe80::9 dev wan");
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &web(plan::A).objects());
    assert_seen_as(Client::both(&net.internet).map(|client| client.source(plan::OFFICE)), INGRESS, plan::GATEWAY_PODS);
}

#[test]
fn a_client_behind_two_uplinks_is_admitted_on_either() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let [near, far] = [1, 9].map(|host| Dual::new([203, 0, 114, host], [0x2001, 0xdb8, 0x114, 0], host.into()));
    Veth::default().connect((&net.gateway, "wan2", near), (&net.internet, "eth1", far));
    for (everything, family) in [("0.0.0.0/0", Family::V4), ("::/0", Family::V6)] {
        let routers = [plan::INTERNET, far].map(|router| format!("nexthop via {}", router.of(family)));
        net.gateway.ip(&format!("route replace {everything} {}", routers.join(" ")));
    }
    let mut config = Topology::config();
    config["interfaces"][0]["name"] = json!("wan*");
    let _dpd = Dpd::with_manifests(&net.gateway, config, &web(plan::A).objects());
    for uplink in [plan::GATEWAY_WAN, near] {
        net.internet.default_route(uplink);
        let clients = Client::both(&net.internet).map(|client| client.source(plan::OFFICE));
        assert_seen_as(clients, INGRESS, plan::GATEWAY_PODS);
    }
}

#[test]
fn a_pod_on_a_veth_with_no_address_sees_the_nodes() {
    // As Calico wires it: host routes one way, and a made-up router the other.
    const POD: Dual = Dual::new([10, 42, 5, 5], [0xfd00, 0x42, 0, 5], 5);
    let (net, pod) = (Topology::new(), Netns::new("routed-pod"));
    Veth::default().join((&net.gateway, "cali0"), (&pod, "eth0"));
    let [v4, v6] = POD.hosts();
    net.gateway.sysctl("net/ipv4/conf/cali0/proxy_arp", "1");
    net.gateway.sysctl("net/ipv4/neigh/cali0/proxy_delay", "0");
    net.gateway.ip(&format!("route add {v4} dev cali0\nroute add {v6} dev cali0\naddr add fe80::1/64 dev cali0 nodad"));
    pod.ip(&format!(
        "addr add {v4} dev eth0\naddr add {v6} dev eth0 nodad\nroute add 169.254.1.1 dev eth0
         route add 0.0.0.0/0 via 169.254.1.1\nroute add ::/0 via fe80::1 dev eth0"
    ));
    let _server = Server::start(&pod, "pod", &POD.ports(plan::BACKEND_PORT));
    let objects = [web(POD).objects(), vec![node(plan::NODE, plan::GATEWAY_LAN)]].concat();
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &objects);
    assert_seen_as(Client::both(&net.internet), INGRESS, plan::GATEWAY_LAN);
    assert_seen_as(Client::both(&net.gateway), CLUSTER_IP, plan::GATEWAY_LAN);
    assert_seen_as(Client::both(&pod), CLUSTER_IP, plan::GATEWAY_LAN);
    assert_seen_as(Client::both(&net.pod), CLUSTER_IP, plan::POD);
}

#[test]
fn a_listed_bridge_is_served_and_its_backends_may_see_the_client() {
    let net = Topology::new();
    net.gateway.ip("addr flush dev pods scope global");
    bridge(&net.gateway, "br0", &["pods"]);
    net.gateway.add_address("br0", plan::GATEWAY_PODS);
    let _servers = net.serve_backends();
    let mut config = Topology::config();
    config["interfaces"][2]["name"] = json!("br0");
    let _dpd =
        Dpd::with_manifests(&net.gateway, config, &web(plan::A).spec("externalTrafficPolicy", "Local").objects());
    assert_seen_as(Client::both(&net.internet), INGRESS, plan::INTERNET);
    assert_seen_as(Client::both(&net.lan), CLUSTER_IP, plan::GATEWAY_PODS);
    assert_seen_as(Client::both(&net.pods).map(|client| client.source(plan::B)), CLUSTER_IP, plan::GATEWAY_PODS);
}

#[test]
fn a_backend_on_the_host_sees_every_other_machines_own_address() {
    let net = Topology::new();
    let _server = Server::start(&net.gateway, "host", &plan::GATEWAY_LAN.ports(plan::BACKEND_PORT));
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &web(plan::GATEWAY_LAN).objects());
    assert_seen_as(Client::both(&net.internet), INGRESS, plan::INTERNET);
    assert_seen_as(Client::both(&net.lan), CLUSTER_IP, plan::LAN);
    assert_seen_as(Client::both(&net.pod), CLUSTER_IP, plan::POD);
}

#[test]
fn a_backend_on_the_clients_own_link_is_reached_through_one_interface() {
    const NEIGHBOUR: Dual = Dual::new([192, 168, 50, 11], [0xfd00, 0x50, 0, 0], 0x11);
    let net = Topology::new();
    let _server = {
        net.lan.add_address("eth0", NEIGHBOUR);
        Server::start(&net.lan, "neighbour", &NEIGHBOUR.ports(plan::BACKEND_PORT))
    };
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &web(NEIGHBOUR).objects());
    assert_seen_as(Client::both(&net.lan).map(|client| client.source(plan::LAN)), CLUSTER_IP, plan::GATEWAY_LAN);
}

#[test]
fn a_host_with_no_default_route_reaches_cluster_ips() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    net.gateway.ip("route del 0.0.0.0/0\nroute del ::/0");
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &web(plan::A).objects());
    assert_seen_as(Client::both(&net.gateway), CLUSTER_IP, plan::GATEWAY_PODS);
}

#[test]
fn the_host_reaches_cluster_ips_when_no_service_range_is_known() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let mut config = Topology::config();
    config.as_object_mut().unwrap().remove("serviceCIDRs");
    let _dpd = Dpd::with_manifests(&net.gateway, config, &web(plan::A).objects());
    assert_seen_as(Client::both(&net.gateway), CLUSTER_IP, plan::GATEWAY_PODS);
}

#[test]
fn a_host_with_ipv6_turned_off_serves_ipv4() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    net.gateway.sysctl("net/ipv6/conf/all/disable_ipv6", "1");
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &web(plan::A).objects());
    for client in [&net.lan, &net.pod, &net.gateway].map(Client::both).concat() {
        assert_eq!(client.ask(CLUSTER_IP.port(Family::V4, 80)).server, "a");
    }
}

#[test]
fn another_node_may_use_node_ports_through_an_internal_interface_only() {
    const NEAR: Dual = Dual::new([172, 23, 0, 2], [0xfd00, 0x23, 0, 0], 2);
    let net = Topology::new();
    let _servers = net.serve_backends();
    net.lan.add_address("lo", NEAR);
    net.gateway.route(NEAR.subnets(), plan::LAN);
    let objects = [web(plan::A).objects(), vec![node("near", NEAR), node("far", plan::OFFICE)]].concat();
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &objects);
    for frontend in plan::GATEWAY_LAN.ports(30080) {
        assert_eq!(Client::tcp(&net.lan).source(NEAR).ask(frontend).server, "a");
    }
    Client::tcp(&net.internet).source(plan::OFFICE).assert_silent(plan::GATEWAY_LAN.ports(30080));
}

#[test]
fn egress_may_use_a_second_address_of_the_interface_and_follow_a_service() {
    const SECOND: Dual = Dual::new([203, 0, 113, 2], [0x2001, 0xdb8, 0x113, 0], 2);
    let net = Topology::new();
    net.gateway.add_address("wan", SECOND);
    let listening = [plan::OFFICE.ports(80), plan::OFFICE.ports(plan::BACKEND_PORT)].concat();
    let _site = Server::start(&net.internet, "site", &listening);
    net.internet.ip("route del 0.0.0.0/0\nroute del ::/0");
    let mut config = Topology::config();
    config["egress"] = json!([{"from": plan::CLUSTER_CIDRS, "interface": "wan", "addresses": SECOND.both()}]);
    let _dpd = Dpd::with_manifests(&net.gateway, config, &web(plan::OFFICE).objects());
    assert_seen_as(Client::both(&net.pod), plan::OFFICE, SECOND);
    // A ClusterIP keeps a pod's address, but this backend is on the internet, where that address must not appear.
    assert_seen_as(Client::both(&net.pod), CLUSTER_IP, SECOND);
}
