//! The lab's own parts do what tests rely on, with no gateway involved.

use std::path::Path;
use std::process::{Command, Stdio};

use causeway_lab::*;

#[test]
fn probes_tell_an_answer_a_refusal_and_silence_apart() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    net.pods.nft("table inet t { chain input { type filter hook input priority 0; th dport 81 drop; }; }");
    for client in Client::both(&net.internet).map(|client| client.source(plan::OFFICE)) {
        for family in Family::BOTH {
            let answer = client.ask(plan::B.port(family, plan::BACKEND_PORT));
            assert_eq!((answer.server.as_str(), answer.source.ip()), ("b", plan::OFFICE.of(family)));
            client.open(plan::A.port(family, plan::BACKEND_PORT)).echo(60_000);
            client.assert_refused(plan::A.port(family, 80));
        }
        client.assert_silent(plan::A.ports(81));
    }
}

#[test]
fn raw_packets_cross_and_are_sniffed() {
    let net = Topology::new();
    let tap = Tap::open(&net.pods, "eth0");
    let init = sctp::Packet { source_port: 4000, destination_port: 80, chunk: sctp::INIT }.to_bytes();
    for family in Family::BOTH {
        let server = RawSocket::open(&net.pods, plan::A.of(family), sctp::PROTOCOL);
        RawSocket::open(&net.lan, plan::LAN.of(family), sctp::PROTOCOL).send(plan::A.of(family), &init);
        assert_eq!(server.receive(DEADLINE), Some((plan::LAN.of(family), init.clone())));
        tap.expect("the INIT", |frame| frame.ends_with(&init).then_some(()));
    }
}

#[test]
fn both_vpns_carry_both_families() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let (first, second) = (net.remote_host(1), net.remote_host(2));
    let endpoint = plan::GATEWAY_WAN.v4.into();
    let _openvpn = OpenVpn::start(&net.gateway, endpoint, &first, &plan::CLUSTER_CIDRS);
    let _wireguard = WireGuard::start(&net.gateway, endpoint, &second, &plan::CLUSTER_CIDRS);
    for (host, address) in [(&first, OpenVpn::CLIENT), (&second, WireGuard::CLIENT)] {
        for family in Family::BOTH {
            assert_eq!(Client::tcp(host).ask(plan::A.port(family, plan::BACKEND_PORT)).source.ip(), address.of(family));
        }
    }
}

#[test]
fn kube_proxy_serves_what_the_api_server_is_given() {
    let (api, net) = (ApiServer::start(), Topology::new());
    let _servers = net.serve_backends();
    let web = Service::new("web", plan::cluster_ip(10)).load_balancer([plan::ingress_ip(1)]).backends([plan::C]);
    api.apply(&[node(plan::NODE, plan::GATEWAY_LAN)]);
    api.apply(&web.objects());
    let access = api.access(&net.gateway);
    let _proxy = KubeProxy::start(&net.gateway, access.kubeconfig(Role::NodeProxier), plan::NODE, &[]);
    for frontend in plan::ingress_ip(1).ports(80) {
        Client::tcp(&net.internet).await_server(frontend, "c");
    }
}

#[test]
fn a_killed_test_leaves_no_process_and_no_file() {
    const VICTIM: &str = "CAUSEWAY_LAB_VICTIM";
    if let Some(report) = std::env::var_os(VICTIM) {
        let host = Netns::new("victim");
        let mut sleeper = host.spawn("sleep 600");
        std::fs::write(report, format!("/proc/{}/ns/net {}\n", sleeper.id(), host.run_dir().display())).unwrap();
        sleeper.wait();
        return;
    }
    let dir = scratch_dir("report");
    let report = dir.path().join("paths");
    let mut victim = Command::new(std::env::current_exe().unwrap());
    victim.arg("a_killed_test_leaves_no_process_and_no_file").env(VICTIM, &report).stdout(Stdio::null());
    let mut victim = victim.spawn().unwrap();
    let paths =
        wait_for("the victim reports", || std::fs::read_to_string(&report).ok().filter(|text| text.ends_with('\n')));
    let left = || paths.split_whitespace().filter(|path| Path::new(path).exists()).count();
    assert_eq!(left(), 2);
    victim.kill().unwrap();
    victim.wait().unwrap();
    eventually("its process and its folder are gone", || left() == 0);
}
