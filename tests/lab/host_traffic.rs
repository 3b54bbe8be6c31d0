//! Traffic that is not ours is not our business, whether `dpd` is up or down.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use causeway_lab::{Client, Conversation, DEADLINE, Dpd, Family, SILENCE, Server, Service, Topology, eventually, plan};
use serde_json::json;

use crate::manual;
use crate::startup::unstarted;

/// WireGuard's, which lies among the default SNAT ports.
const HIGH_PORT: u16 = 51820;

#[test]
fn the_hosts_ports_its_connections_and_plain_forwarding_outlive_dpd() {
    let net = Topology::new();
    let _backends = net.serve_backends();
    let own_ports = [plan::GATEWAY_WAN.ports(22), plan::GATEWAY_WAN.ports(HIGH_PORT)].concat();
    let _host = Server::start(&net.gateway, "host", &own_ports);
    let _site = Server::start(&net.internet, "site", &plan::OFFICE.ports(80));
    let backend = plan::A.ports(plan::BACKEND_PORT).to_vec();
    let paths = [
        (&net.internet, own_ports, "host"),
        (&net.gateway, plan::OFFICE.ports(80).to_vec(), "site"),
        (&net.gateway, backend.clone(), "a"),
        (&net.lan, plan::OFFICE.ports(80).to_vec(), "site"),
        // Straight to a backend that also has flows of ours, from a client whose address those flows keep.
        (&net.pod, backend.clone(), "a"),
        (&net.lan, backend, "a"),
    ];
    let mut open: Vec<Conversation> = Vec::new();
    let mut check = |state: &str| {
        eprintln!("dpd is {state}");
        open.iter_mut().for_each(|flow| drop(flow.ask()));
        for (host, servers, name) in &paths {
            for &server in servers {
                for client in Client::both(host) {
                    let mut flow = client.open(server);
                    assert_eq!(flow.ask().server, *name);
                    open.push(flow);
                }
                Client::udp(host).open(server).echo(4000);
                Client::tcp(host).open(server).echo(100_000);
                assert!(Client::ping(host, server.ip(), DEADLINE), "ping from {} to {server}", host.name());
            }
        }
        plan::GATEWAY_WAN.ports(23).into_iter().for_each(|closed| Client::tcp(&net.internet).assert_refused(closed));
    };

    let mut dpd = unstarted(&net);
    check("not yet started");
    dpd.start();
    let _ours = plan::cluster_ip(10).ports(80).map(|frontend| Client::tcp(&net.pod).open(frontend));
    check("running");
    dpd.stop();
    check("stopped");
    dpd.start();
    dpd.process().signal(libc::SIGSTOP);
    check("frozen");
    dpd.kill();
    check("killed");
}

#[test]
fn our_traffic_meets_silence_while_dpd_is_down() {
    let net = Topology::new();
    let _backends = net.serve_backends();
    let site = Server::start(&net.internet, "site", &plan::OFFICE.ports(80));
    let mut dpd = unstarted(&net);
    dpd.start();
    dpd.kill();
    let frontends = [plan::cluster_ip(10).ports(80), plan::ingress_ip(1).ports(80), plan::GATEWAY_LAN.ports(30080)];
    Client::assert_all_silent(&[&net.lan, &net.pod, &net.gateway].map(Client::both).concat(), frontends.concat());
    Client::assert_all_silent(&Client::both(&net.pod), plan::OFFICE.ports(80));
    assert_eq!(site.datagrams(), 0);
}

#[test]
fn snat_ports_avoid_the_hosts_sockets_and_node_ports() {
    let net = Topology::new();
    let _backends = net.serve_backends();
    let _early = Server::start(&net.gateway, "early", &plan::GATEWAY_PODS.ports(32001));
    let mut config = Topology::config();
    config["snat"] = json!({"ports": "32000-32007"});
    let web = Service::new("web", plan::cluster_ip(10)).node_port(32002).backends([plan::A]);
    let dpd = Dpd::with_manifests(&net.gateway, config, &web.objects());
    let _late = Server::start(&net.gateway, "late", &plan::GATEWAY_PODS.ports(32003));

    for frontend in web.cluster_ip().ports(80) {
        // The late socket is noticed soon, not at once.
        eventually("exactly the free ports are used", || {
            dpd.ctl("flows --delete --all");
            let open = |_| Client::udp(&net.lan).try_open(frontend, SILENCE).unwrap();
            let mut flows: Vec<_> = (0..6).map(open).collect();
            let ports: BTreeSet<_> =
                flows.iter_mut().filter_map(|flow| Some(flow.try_ask().ok()?.source.port())).collect();
            ports == BTreeSet::from([32000, 32004, 32005, 32006, 32007])
        });
    }
    for (port, name) in [(32001, "early"), (32003, "late")] {
        for server in plan::GATEWAY_PODS.ports(port) {
            Client::both(&net.pods).iter().for_each(|client| assert_eq!(client.ask(server).server, name));
        }
    }
}

#[test]
fn the_kernel_never_picks_a_snat_port_for_the_host() {
    let net = Topology::new();
    net.gateway.sysctl("net/ipv4/ip_local_port_range", "49100 49200");
    let mut dpd = unstarted(&net);
    dpd.start();
    for family in Family::BOTH {
        let bind = |_| net.gateway.enter(|| UdpSocket::bind(plan::GATEWAY_PODS.port(family, 0))).unwrap();
        let sockets: Vec<_> = (0..40).map(bind).collect();
        assert!(sockets.iter().all(|socket| socket.local_addr().unwrap().port() < 49152));
    }
}

#[test]
fn the_hosts_firewall_sees_what_the_manual_says() {
    let net = Topology::new();
    let _backends = net.serve_backends();
    let _own = Server::start(&net.gateway, "host", &plan::GATEWAY_LAN.ports(plan::BACKEND_PORT));
    let _site = Server::start(&net.internet, "site", &plan::OFFICE.ports(80));
    net.gateway.nft(manual::block("The host's firewall", "nft", 0));
    let (remote, local) = (plan::cluster_ip(10), plan::cluster_ip(11));
    let services = [
        Service::new("remote", remote).backends([plan::A]),
        Service::new("local", local).backends([plan::GATEWAY_LAN]),
    ];
    let mut dpd = unstarted(&net);
    dpd.set_manifests(&services.map(|service| service.objects()).concat());
    dpd.start();

    // Who sends where, and the destination of the one flow that netfilter tracks, if any.
    let cases = [
        (&net.lan, remote, None),
        (&net.pod, remote, None),
        (&net.gateway, remote, Some(remote)),
        (&net.lan, local, Some(plan::GATEWAY_LAN)),
        (&net.pod, plan::OFFICE, Some(plan::OFFICE)),
    ];
    for (host, to, tracked) in cases {
        for family in Family::BOTH {
            net.gateway.run("conntrack --flush");
            Client::udp(host).ask(to.port(family, 80));
            let flows =
                net.gateway.run(&format!("conntrack --dump --proto udp --family {}", family.name().to_lowercase()));
            let destinations =
                flows.lines().filter_map(|flow| flow.split(' ').find_map(|word| word.strip_prefix("dst=")));
            let expected = Vec::from_iter(tracked.map(|address| address.of(family).to_string()));
            assert_eq!(destinations.collect::<Vec<_>>(), expected, "from {}", host.name());
            assert!(!flows.contains("UNREPLIED"), "{flows}");
        }
    }
}
