//! The standard dual-stack network.

use serde_json::{Value, json};

use crate::{Dual, Netns, Server, Veth, plan};

/// A gateway with four neighbours, each of which routes everything to it. [`plan`] has the addresses.
///
/// ```text
/// internet ── wan ┐         ┌ pods ── pods (backends a, b and c)
///                 ├ gateway ┤
///      lan ── lan ┘         └ pod0 ── pod
/// ```
///
/// Each neighbour's end is `eth0`. The gateway forwards, has strict `rp_filter`, and routes to `internet` by default.
pub struct Topology {
    pub gateway: Netns,
    pub internet: Netns,
    pub lan: Netns,
    pub pods: Netns,
    /// A local pod, on an interface that [`Topology::config`] does not list.
    pub pod: Netns,
}

impl Default for Topology {
    fn default() -> Self {
        Self::new()
    }
}

impl Topology {
    pub fn new() -> Self {
        Self::with_links(Veth::default())
    }

    /// The same network with other queue counts or MTUs.
    pub fn with_links(veth: Veth) -> Self {
        let gateway = Netns::new("gateway");
        gateway.forward();
        gateway.sysctl("net/ipv4/conf/all/rp_filter", "1");
        let neighbour = |name, interface, near, far| {
            let host = Netns::new(name);
            veth.connect((&gateway, interface, near), (&host, "eth0", far));
            host.default_route(near);
            host
        };
        let internet = neighbour("internet", "wan", plan::GATEWAY_WAN, plan::INTERNET);
        let lan = neighbour("lan", "lan", plan::GATEWAY_LAN, plan::LAN);
        let pods = neighbour("pods", "pods", plan::GATEWAY_PODS, plan::A);
        let pod = neighbour("pod", "pod0", plan::GATEWAY_POD, plan::POD);
        pods.add_address("eth0", plan::B);
        pods.add_address("eth0", plan::C);
        internet.add_address("lo", plan::OFFICE);
        internet.add_address("lo", plan::STRANGER);
        gateway.default_route(plan::INTERNET);
        Self { gateway, internet, lan, pods, pod }
    }

    /// A dpd config for this network, with XDP, any external IP, a small flow table and no source of Services yet.
    pub fn config() -> Value {
        json!({
            "clusterCIDRs": plan::CLUSTER_CIDRS,
            "serviceCIDRs": plan::SERVICE_CIDRS,
            "interfaces": [
                {"name": "wan", "scheme": "internet-facing", "attach": "xdp"},
                {"name": "lan", "scheme": "internal", "attach": "xdp"},
                {"name": "pods", "scheme": "internal", "attach": "xdp"},
            ],
            "externalIPs": {"allow": ["0.0.0.0/0", "::/0"]},
            "conntrack": {"maxFlows": 16384},
        })
    }

    /// Starts the servers "a", "b" and "c" in `pods`.
    pub fn serve_backends(&self) -> [Server; 3] {
        [("a", plan::A), ("b", plan::B), ("c", plan::C)]
            .map(|(name, address)| Server::start(&self.pods, name, &address.ports(plan::BACKEND_PORT)))
    }

    /// A further host beyond `internet`, at 100.64.`n`.2, such as a VPN's client.
    pub fn remote_host(&self, n: u8) -> Netns {
        let host = Netns::new("remote");
        let [router, address] =
            [1, 2].map(|last| Dual::new([100, 64, n, last], [0x2001, 0xdb8, 0x64, n.into()], last.into()));
        Veth::default().connect((&self.internet, &format!("remote{n}"), router), (&host, "eth0", address));
        self.internet.forward();
        host.default_route(router);
        host
    }
}
