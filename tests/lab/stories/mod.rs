//! The recipes of docs/recipes.md, each run as written, with and without the host's firewall.

mod node_ports;
mod node_proxy;
mod private_api;
mod single_addresses;
mod source_ranges;
mod vpn_clients;

use causeway_lab::{Dual, Netns, Topology, Veth, plan};

const CLOUD_NODE: &str = "A cloud node with one NIC";

/// What VPN clients route into their tunnel.
const PRIVATE_RANGES: [&str; 6] = {
    let ([pods4, pods6], [services4, services6]) = (plan::CLUSTER_CIDRS, plan::SERVICE_CIDRS);
    [pods4, pods6, services4, services6, plan::INGRESS_CIDRS[0], plan::INGRESS_CIDRS[1]]
};

/// Gives the machine on the LAN an address from a network further away, and the gateway the route to it.
fn add_site_behind_lan(net: &Topology, address: Dual) {
    net.lan.add_address("lo", address);
    net.gateway.route(address.subnets(), plan::LAN);
}

/// A node with one NIC. The standard network becomes its cloud: `net.gateway` is then a plain router.
struct CloudNode(Netns);

impl CloudNode {
    const ADDRESS: Dual = Dual::new([192, 168, 51, 2], [0xfd00, 0x51, 0, 0], 2);
    const ROUTER: Dual = Dual::new([192, 168, 51, 1], [0xfd00, 0x51, 0, 0], 1);

    fn new(net: &Topology) -> Self {
        let node = Netns::new("node");
        node.forward();
        Veth::default().connect((&net.gateway, "node", Self::ROUTER), (&node, "eth0", Self::ADDRESS));
        node.default_route(Self::ROUTER);
        net.gateway.route(plan::INGRESS_CIDRS, Self::ADDRESS);
        Self(node)
    }
}
