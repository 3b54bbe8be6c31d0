//! Links, addresses and tricks by which a client might reach another proxy's rules before ours.

use causeway_lab::{Client, Dpd, Family, KubeProxy, Netns, Role, Service, Tap, Topology, WireGuard, plan};
use serde_json::json;

use super::{LOOPBACK, dnat};
use crate::cluster;
use crate::reports::{await_drop, await_interface};

#[test]
fn beside_kube_proxy_the_rules_hold_on_an_unlisted_tunnel_and_on_an_address_of_lo() {
    let (net, api, node_port, ingress) = (Topology::new(), cluster::api(), cluster::port(), cluster::address());
    let (_servers, access, remote) = (net.serve_backends(), api.access(&net.gateway), net.remote_host(1));
    let web = cluster::service().load_balancer([ingress]).node_port(node_port).annotate("causeway/scheme", "internal");
    api.apply(&web.objects());
    net.gateway.add_address("lo", LOOPBACK);
    let kubeconfig = access.kubeconfig(Role::NodeProxier);
    let flags = [
        "--healthz-bind-address=127.0.0.1:20256",
        "--metrics-bind-address=127.0.0.1:20249",
        "--nodeport-addresses=0.0.0.0/0,::/0",
    ];
    let _proxy = KubeProxy::spawn(&net.gateway, kubeconfig, plan::NODE, &flags);
    let dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), kubeconfig);
    LOOPBACK.ports(node_port).into_iter().for_each(|to| Client::tcp(&net.lan).await_server(to, "a"));
    Client::assert_all_silent(&Client::both(&net.internet), LOOPBACK.ports(node_port));

    let routes = [plan::SERVICE_CIDRS, plan::INGRESS_CIDRS].concat();
    let _tunnel = WireGuard::start(&net.gateway, plan::GATEWAY_WAN.v4.into(), &remote, &routes);
    await_interface(&dpd, "wg0");
    let frontends = [web.cluster_ip().ports(80), ingress.ports(80)].concat();
    Client::assert_all_silent(&Client::both(&remote), frontends.clone());
    for to in frontends {
        let from = WireGuard::CLIENT.of(Family::of(to.ip()));
        assert_eq!(dpd.ctl(&format!("explain --from {from} --to {to}"))["reason"], "internal-only");
    }
    await_drop(&dpd, "internal-only");
}

fn guarded(net: &Topology, config: serde_json::Value, denied: &[String]) -> Dpd {
    dnat(&net.gateway, &["th dport {80, 30080}"]);
    let web = Service::new("web", plan::cluster_ip(10)).node_port(30080).backends([plan::A]);
    Dpd::with_manifests(&net.gateway, config, &web.annotate("causeway/deny-source-ranges", &denied.join(",")).objects())
}

#[test]
fn an_outsider_gets_no_node_port_on_an_address_that_is_kept_from_them() {
    let (net, mut config) = (Topology::new(), Topology::config());
    config["nodePorts"] = json!({"addresses": plan::GATEWAY_LAN.subnets(), "sourceRanges": ["0.0.0.0/0", "::/0"]});
    let (_servers, dpd) = (net.serve_backends(), guarded(&net, config, &plan::POD.hosts()));
    plan::GATEWAY_LAN.ports(30080).into_iter().for_each(|to| drop(Client::tcp(&net.internet).ask(to)));
    Client::assert_all_silent(&Client::both(&net.internet), plan::GATEWAY_WAN.ports(30080));
    await_drop(&dpd, "node-port-address");
}

#[test]
fn a_pod_cannot_pass_its_packets_off_as_ones_that_we_have_judged() {
    let net = Topology::new();
    let (_servers, _dpd) = (net.serve_backends(), guarded(&net, Topology::config(), &plan::POD.hosts()));
    net.pod.sh("tc qdisc add dev eth0 clsact; tc filter add dev eth0 egress u32 match u32 0 0 classid 1:ca51");
    net.pod.nft("table inet own { chain out { type filter hook output priority 0; meta mark set 5; }\n}");
    Client::assert_all_silent(&Client::both(&net.pod), plan::cluster_ip(10).ports(80));
}

#[test]
fn a_link_that_is_moved_into_a_pod_takes_no_program_along() {
    let (net, pod) = (Topology::new(), Netns::new("moved"));
    let dpd = guarded(&net, Topology::config(), &plan::POD.hosts());
    net.gateway.ip("link add outer type veth peer name inner\nlink set outer up");
    await_interface(&dpd, "outer");
    net.gateway.ip(&format!("link set inner netns {}", pod.path()));
    assert_eq!(crate::kernel_state::tcx_lines(&pod, "inner").map(|line| line.programs.len()), [0, 0]);
}

#[test]
fn a_container_on_a_macvlan_is_not_taken_for_the_host() {
    let (net, container) = (Topology::new(), Netns::new("container"));
    let (servers, dpd) = (net.serve_backends(), guarded(&net, Topology::config(), &plan::POD.hosts()));
    net.gateway.ip(&format!("link add eth0 link wan netns {} type macvlan", container.path()));
    container.ip("link set eth0 up\naddress add 192.0.2.9/24 dev eth0");
    container.ip("neighbour add 192.0.2.1 lladdr 02:00:00:00:00:09 dev eth0\nroute add default via 192.0.2.1");
    let to = plan::cluster_ip(10).port(Family::V4, 80);
    Client::udp(&container).assert_silent([to]);

    let link = [[2, 0, 0, 0, 0, 9], net.gateway.mac("wan")].concat();
    let datagram = etherparse::PacketBuilder::ipv4([192, 0, 2, 9], plan::cluster_ip(10).v4.octets(), 64).udp(9, 80);
    let mut frame = [&link[..], &[8, 0]].concat();
    datagram.write(&mut frame, b"with the host's MAC").unwrap();
    Tap::open(&container, "eth0").send(&frame);
    await_drop(&dpd, "spoofed");
    assert_eq!(servers[0].datagrams(), 0);
}
