//! Traffic follows changes to the host's network, with no restart.

use causeway_lab::{
    Client, DEADLINE, Dpd, Dual, Family, Netns, OpenVpn, Outcome, SILENCE, Server, Service, Topology, Veth, eventually,
    plan,
};
use serde_json::json;

use crate::reports::{attachment, await_drop};

const WEB: Dual = plan::cluster_ip(10);

fn start(net: &Topology, backend: Dual) -> Dpd {
    let mut config = Topology::config();
    let coming = ["tun*", "extra*"].map(|name| json!({"name": name, "scheme": "internal", "attach": "xdp"}));
    config["interfaces"].as_array_mut().unwrap().extend(coming);
    Dpd::with_manifests(&net.gateway, config, &Service::new("web", WEB).node_port(30080).backends([backend]).objects())
}

#[track_caller]
fn await_served(host: &Netns, server: &str) {
    for client in Client::both(host) {
        WEB.ports(80).into_iter().for_each(|frontend| client.await_server(frontend, server));
    }
}

#[test]
fn a_tunnel_is_served_when_it_appears_and_when_it_is_recreated() {
    let net = Topology::new();
    let (_servers, _dpd, laptop) = (net.serve_backends(), start(&net, plan::A), net.remote_host(1));
    let mut vpn = OpenVpn::start(&net.gateway, plan::GATEWAY_WAN.v4.into(), &laptop, &plan::SERVICE_CIDRS);
    await_served(&laptop, "a");
    let mut open = WEB.ports(80).map(|frontend| Client::tcp(&laptop).open(frontend));
    vpn.restart();
    await_served(&laptop, "a");
    open.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "a"));
}

#[test]
fn an_ethernet_interface_appears_vanishes_and_is_recreated() {
    let net = Topology::new();
    let (_servers, dpd, branch) = (net.serve_backends(), start(&net, plan::A), Netns::new("branch"));
    let [near, far] = [1, 2].map(|host| Dual::new([172, 21, 0, host], [0xfd00, 0x21, 0, 0], host.into()));
    let mut bystanders = WEB.ports(80).map(|frontend| Client::tcp(&net.lan).open(frontend));
    for queues in [1, 2, 1] {
        Veth { queues, ..Veth::default() }.connect((&net.gateway, "extra0", near), (&branch, "eth0", far));
        branch.default_route(near);
        await_served(&branch, "a");
        eventually("it has native XDP", || attachment(&dpd, "extra0").as_deref() == Some("xdp-copy"));
        // Enough flows to reach every queue.
        assert_eq!(Client::tcp(&branch).survey(WEB.port(Family::V4, 80), 20), "a");
        net.gateway.ip("link del extra0");
    }
    bystanders.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "a"));
}

#[test]
fn a_new_pod_is_served() {
    let net = Topology::new();
    let (_servers, _dpd, pod) = (net.serve_backends(), start(&net, plan::A), Netns::new("new-pod"));
    let [near, far] = [1, 2].map(|host| Dual::new([10, 42, 7, host], [0xfd00, 0x42, 0, 7], host.into()));
    Veth::default().connect((&net.gateway, "pod7", near), (&pod, "eth0", far));
    pod.default_route(near);
    await_served(&pod, "a");
}

#[test]
fn a_link_that_flaps_is_served_again() {
    let net = Topology::new();
    let (_servers, _dpd) = (net.serve_backends(), start(&net, plan::A));
    let mut open = WEB.ports(80).map(|frontend| Client::tcp(&net.lan).open(frontend));
    net.gateway.sysctl("net/ipv6/conf/all/keep_addr_on_down", "1");
    net.gateway.ip("link set pods down\nlink set lan down");
    net.gateway.ip("link set pods up\nlink set lan up");
    await_served(&net.lan, "a");
    open.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "a"));
}

#[test]
fn a_new_address_is_used_for_snat_and_node_ports() {
    let net = Topology::new();
    let (_servers, _dpd) = (net.serve_backends(), start(&net, plan::A));
    await_served(&net.lan, "a");
    let new = Dual::new([10, 42, 0, 254], [0xfd00, 0x42, 0, 0], 0x254);
    net.gateway.ip(&format!(
        "addr del {}/24 dev pods\naddr del {}/64 dev pods",
        plan::GATEWAY_PODS.v4,
        plan::GATEWAY_PODS.v6
    ));
    net.gateway.add_address("pods", new);
    for family in Family::BOTH {
        Client::tcp(&net.lan).await_server(new.port(family, 30080), "a");
        assert_eq!(Client::tcp(&net.lan).ask(WEB.port(family, 80)).source.ip(), new.of(family));
    }
}

#[test]
fn a_backends_route_is_removed_added_and_moved() {
    const ROAMER: Dual = Dual::new([10, 42, 8, 8], [0xfd00, 0x42, 0, 8], 8);
    let net = Topology::new();
    net.gateway.ip("route del 0.0.0.0/0\nroute del ::/0");
    let homes = [("in-pods", &net.pods, plan::A), ("in-pod", &net.pod, plan::POD)];
    let dpd = start(&net, ROAMER);
    for to in WEB.ports(80) {
        assert_eq!(Client::tcp(&net.lan).probe(to, DEADLINE), Outcome::Failed(std::io::ErrorKind::HostUnreachable));
    }
    await_drop(&dpd, "no-route");
    let _servers = homes.map(|(name, host, router)| {
        host.add_address("lo", ROAMER);
        let server = Server::start(host, name, &ROAMER.ports(plan::BACKEND_PORT));
        net.gateway.route(ROAMER.subnets(), router);
        await_served(&net.lan, name);
        server
    });
}

#[test]
fn an_open_connection_follows_its_clients_route_to_another_link() {
    const ROAMER: Dual = Dual::new([172, 22, 0, 8], [0xfd00, 0x22, 0, 0], 8);
    let net = Topology::new();
    let [near, far] = [1, 2].map(|host| Dual::new([172, 21, 0, host], [0xfd00, 0x21, 0, 0], host.into()));
    Veth::default().connect((&net.gateway, "extra0", near), (&net.lan, "eth1", far));
    net.lan.add_address("lo", ROAMER);
    net.gateway.route(ROAMER.subnets(), plan::LAN);
    let (_servers, _dpd) = (net.serve_backends(), start(&net, plan::A));
    let mut open = WEB.ports(80).map(|frontend| Client::tcp(&net.lan).source(ROAMER).open(frontend));
    net.gateway.route(ROAMER.subnets(), far);
    net.lan.default_route(near);
    net.lan.ip("link set eth0 down");
    open.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "a"));
}

#[test]
fn a_lowered_and_a_raised_mtu_are_followed() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), start(&net, plan::A));
    let open = WEB.ports(80).map(|frontend| Client::tcp(&net.lan).open(frontend));
    let set_mtu = |links: &[(&str, &Netns)], mtu: u32| {
        for (interface, far) in links {
            net.gateway.ip(&format!("link set {interface} mtu {mtu}"));
            far.ip(&format!("link set eth0 mtu {mtu}"));
            eventually("the status has the MTU", || {
                let status = dpd.ctl("status");
                status["interfaces"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|link| link["name"] == *interface && link["mtu"] == mtu)
            });
        }
        await_served(&net.lan, "a");
    };
    set_mtu(&[("pods", &net.pods)], 1300);
    open.into_iter().for_each(|mut flow| flow.echo(500_000));
    set_mtu(&[("pods", &net.pods), ("lan", &net.lan)], 3000);
    net.lan.sh("ip route flush cache; ip -6 route flush cache");
    for frontend in WEB.ports(80) {
        Client::udp(&net.lan).open(frontend).echo(2900);
        Client::tcp(&net.lan).open(frontend).echo(500_000);
    }
}

#[test]
fn open_flows_follow_a_neighbours_new_mac_and_the_gateways_own() {
    let net = Topology::new();
    let (_servers, _dpd) = (net.serve_backends(), start(&net, plan::A));
    let mut open = WEB.ports(80).map(|frontend| Client::udp(&net.lan).open(frontend));
    let mut await_answers = || {
        for flow in &mut open {
            flow.set_patience(SILENCE);
            eventually("the flow works", || flow.try_ask().is_ok() && flow.try_ask().is_ok());
        }
    };
    await_answers();
    for (n, (host, interface)) in
        [(&net.pods, "eth0"), (&net.lan, "eth0"), (&net.gateway, "pods")].into_iter().enumerate()
    {
        host.sysctl(&format!("net/ipv4/conf/{interface}/arp_notify"), "1");
        host.sysctl(&format!("net/ipv6/conf/{interface}/ndisc_notify"), "1");
        host.ip(&format!("link set {interface} address 02:00:00:00:77:0{n}"));
        await_answers();
    }
}

#[test]
fn a_neighbour_that_changes_its_mac_in_silence_is_found_again() {
    let net = Topology::new();
    for family in ["ipv4", "ipv6"] {
        net.gateway.sysctl(&format!("net/{family}/neigh/pods/base_reachable_time_ms"), "500");
        net.gateway.sysctl(&format!("net/{family}/neigh/pods/delay_first_probe_time"), "1");
        net.gateway.sysctl(&format!("net/{family}/neigh/pods/retrans_time_ms"), "300");
    }
    let (_servers, _dpd) = (net.serve_backends(), start(&net, plan::A));
    await_served(&net.lan, "a");
    net.pods.ip("link set eth0 address 02:00:00:00:77:01");
    await_served(&net.lan, "a");
}

#[test]
fn a_link_keeps_its_hooks_while_open_flows_get_their_replies_by_it() {
    let net = Topology::new();
    let _server = Server::start(&net.lan, "lan", &plan::LAN.ports(plan::BACKEND_PORT));
    // A link that is not listed counts as internet-facing, and a flow must keep its scheme.
    let mut config = Topology::config();
    config["interfaces"][1] = json!({"name": "lan", "scheme": "internet-facing"});
    let mut dpd = Dpd::with_manifests(&net.gateway, config, &Service::new("web", WEB).backends([plan::LAN]).objects());
    let mut open = WEB.ports(80).map(|frontend| Client::tcp(&net.gateway).open(frontend));
    let mut all_answer = || open.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "lan"));
    all_answer();

    let mut config = dpd.config();
    config["interfaces"].as_array_mut().unwrap().retain(|interface| interface["name"] != "lan");
    dpd.reload(&config);
    eventually("lan is no longer listed", || attachment(&dpd, "lan").as_deref() == Some("tc"));
    all_answer();

    dpd.set_manifests(&[]);
    eventually("the Service is gone", || dpd.ctl("status")["services"] == 0);
    dpd.restart();
    assert_eq!(attachment(&dpd, "lan").as_deref(), Some("tc"));
    all_answer();
}
