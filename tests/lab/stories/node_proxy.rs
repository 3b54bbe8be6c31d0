//! A node's service proxy, with outbound NAT.

use causeway_lab::{
    ApiServer, Client, DEADLINE, Dpd, Dual, Family, Netns, OpenVpn, Role, Server, Service, Topology, Veth, bridge,
    node, output_of, plan, vxlan,
};

use super::PRIVATE_RANGES;
use crate::manual::{self, with_and_without_firewall};

const RECIPE: &str = "A node's service proxy";

/// An address in the `n`th subnet of the pod range.
const fn pod_address(n: u8, host: u8) -> Dual {
    Dual::new([10, 42, n, host], [0xfd00, 0x42, 0, n as u16], host as u16)
}

/// Two pods on the bridge `cni0`, at hosts 2 and 3 of subnet 2.
fn bridged_pods(gateway: &Netns) -> [Netns; 2] {
    let pods = [2, 3].map(|host| {
        let pod = Netns::new("bridged");
        Veth::default().join((gateway, &format!("veth{host}")), (&pod, "eth0"));
        pod.add_address("eth0", pod_address(2, host));
        pod.default_route(pod_address(2, 1));
        pod
    });
    bridge(gateway, "cni0", &["veth2", "veth3"]);
    gateway.add_address("cni0", pod_address(2, 1));
    pods
}

/// Makes the machine on the LAN another node, with a pod at host 2 of subnet 3 across a vxlan.
fn overlay(net: &Topology) {
    vxlan("overlay", (&net.gateway, plan::GATEWAY_LAN.v4.into()), (&net.lan, plan::LAN.v4.into()));
    net.gateway.add_address("overlay", pod_address(3, 1));
    net.lan.add_address("overlay", pod_address(3, 2));
    net.lan.route(plan::CLUSTER_CIDRS, pod_address(3, 1));
}

/// A ready gateway whose API server runs on the gateway itself.
fn start(net: &Topology, services: &[Service]) -> (ApiServer, Dpd) {
    let api = ApiServer::start_in(&net.gateway, plan::GATEWAY_LAN.v4.into());
    api.apply(&[node(plan::NODE, plan::GATEWAY_LAN)]);
    services.iter().for_each(|service| api.apply(&service.objects()));
    let kubeconfig = api.kubeconfig(plan::GATEWAY_LAN.port(Family::V4, ApiServer::PORT), Role::NodeProxier);
    let more = format!("kubeconfig: {}\nexternalIPs: {{allow: {:?}}}", kubeconfig.display(), plan::INGRESS_CIDRS);
    let mut dpd = manual::gateway(&net.gateway, RECIPE, &more);
    dpd.start();
    (api, dpd)
}

#[test]
fn the_host_and_its_pods_reach_every_frontend_wherever_the_backend_is() {
    let net = Topology::new();
    let [bridged_backend, bridged_client] = bridged_pods(&net.gateway);
    overlay(&net);
    let branch = net.remote_host(1);
    let _vpn = OpenVpn::start(&net.gateway, plan::GATEWAY_WAN.v4.into(), &branch, &PRIVATE_RANGES);
    let places = [
        ("routed", &net.pods, plan::A),
        ("host", &net.gateway, plan::GATEWAY_LAN),
        ("bridged", &bridged_backend, pod_address(2, 2)),
        ("vxlan", &net.lan, pod_address(3, 2)),
        ("tunnel", &branch, OpenVpn::CLIENT),
    ];
    let _servers = places.map(|(name, host, address)| Server::start(host, name, &address.ports(plan::BACKEND_PORT)));

    let (mut services, mut frontends) = (Vec::new(), Vec::new());
    for ((name, _, backend), n) in places.into_iter().zip(10u8..) {
        let (cluster_ip, node_port) = (plan::cluster_ip(n.into()), 30_000 + u16::from(n));
        let (ingress, external) = (plan::ingress_ip(n), plan::ingress_ip(100 + n));
        let service = Service::new(name, cluster_ip).load_balancer([ingress]).external_ips([external]);
        services.push(service.node_port(node_port).backends([backend]));
        let all = [cluster_ip.ports(80), ingress.ports(80), external.ports(80), plan::GATEWAY_LAN.ports(node_port)];
        frontends.push((name, all.concat()));
    }
    // The `kubernetes` Service has only the cluster's first family, so this one stands in for the second.
    let second_family = Service::new("kubernetes-v6", plan::cluster_ip(2)).only(Family::V6);
    services.push(second_family.ports(&[("https", "TCP", 443, ApiServer::PORT)]).backends([plan::GATEWAY_LAN]));
    let (api, _dpd) = start(&net, &services);

    with_and_without_firewall(&net.gateway, || {
        for host in [&net.gateway, &net.pod, &bridged_client] {
            for (name, frontends) in &frontends {
                for client in Client::both(host) {
                    frontends.iter().for_each(|&frontend| assert_eq!(client.ask(frontend).server, *name));
                }
                frontends[..2].iter().for_each(|&cluster_ip| Client::tcp(host).open(cluster_ip).echo(200_000));
            }
            for server in [plan::cluster_ip(1).port(Family::V4, 443), plan::cluster_ip(2).port(Family::V6, 443)] {
                let mut kubectl = host.command("kubectl");
                kubectl.arg("--kubeconfig").arg(api.kubeconfig(server, Role::Admin));
                assert_eq!(output_of(kubectl.args(["--request-timeout=30s", "get", "--raw", "/livez"])), "ok");
            }
        }
    });
}

#[test]
fn pods_and_vpn_clients_reach_the_internet_through_egress_rules() {
    const FIXED: Dual = Dual::new([203, 0, 113, 2], [0x2001, 0xdb8, 0x113, 0], 2);
    const FAR_POD: Dual = pod_address(9, 9);
    let net = Topology::new();
    let laptop = net.remote_host(1);
    let public = plan::STRANGER.subnets();
    let _vpn = OpenVpn::start(&net.gateway, plan::GATEWAY_WAN.v4.into(), &laptop, &[&public[0], &public[1]]);
    net.internet.add_address("lo", FAR_POD);
    net.gateway.route(FAR_POD.subnets(), plan::INTERNET);
    let listening = [plan::STRANGER, plan::OFFICE, FAR_POD].map(|address| address.ports(80)).concat();
    let _site = Server::start(&net.internet, "site", &listening);
    let _pod = Server::start(&net.pod, "pod", &plan::POD.ports(80));
    // The internet has no route to private addresses, so a reply shows that the source was translated.
    net.internet.ip("route del 0.0.0.0/0\nroute del ::/0");
    net.internet.route(FIXED.hosts(), plan::GATEWAY_WAN);
    net.internet.route(plan::POD.subnets(), plan::GATEWAY_WAN);
    let _dpd = manual::start(&net.gateway, RECIPE, &[]);

    let assert_seen_as = |host: &Netns, to: Dual, source: Dual| {
        for family in Family::BOTH {
            for client in Client::both(host) {
                assert_eq!(client.ask(to.port(family, 80)).source.ip(), source.of(family), "{client} to {to:?}");
            }
            assert!(Client::ping(host, to.of(family), DEADLINE), "ping from {} to {}", host.name(), to.of(family));
            Client::tcp(host).open(to.port(family, 80)).echo(200_000);
        }
    };
    // A connection that comes in to a pod is not outbound traffic, though its replies match the rule.
    for client in Client::both(&net.internet).map(|client| client.source(plan::STRANGER)) {
        plan::POD.ports(80).into_iter().for_each(|pod| assert_eq!(client.ask(pod).server, "pod"));
    }
    with_and_without_firewall(&net.gateway, || {
        assert_seen_as(&net.pods, plan::STRANGER, plan::GATEWAY_WAN);
        assert_seen_as(&net.pod, plan::STRANGER, plan::GATEWAY_WAN);
        assert_seen_as(&laptop, plan::STRANGER, FIXED);
        assert_seen_as(&net.pod, plan::OFFICE, plan::POD);
        assert_seen_as(&net.pod, FAR_POD, plan::POD);
    });
}
