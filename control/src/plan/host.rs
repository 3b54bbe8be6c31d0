//! What the planner must know of the machine that it runs on.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use causeway_dataplane::spec::{NetworkSpec, Protocol};

use super::policy::node_port_addresses;
use crate::config::Config;

/// The host's own addresses and ports, which no Service may capture.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostFacts {
    pub addresses: BTreeSet<IpAddr>,
    /// Those of them that serve node ports.
    pub node_port_addresses: Vec<IpAddr>,
    /// Listening TCP and SCTP sockets, and unconnected UDP ones. An unspecified address stands for all of `addresses`.
    pub listening: BTreeSet<(Protocol, SocketAddr)>,
    /// Where the gateway reaches the API server. The backends of `default/kubernetes` count without being listed.
    pub api_servers: Vec<SocketAddr>,
}

impl HostFacts {
    /// The addresses in `network`, with nothing listening and no API server.
    pub fn new(config: &Config, network: &NetworkSpec) -> Self {
        Self {
            addresses: network.links.iter().flat_map(|link| &link.addresses).map(|net| net.addr()).collect(),
            node_port_addresses: node_port_addresses(config, network),
            ..Self::default()
        }
    }

    pub(super) fn listens_on(&self, protocol: Protocol, address: SocketAddr) -> bool {
        let bound = |ip: IpAddr| self.listening.contains(&(protocol, SocketAddr::new(ip, address.port())));
        // An IPv6 wildcard takes IPv4 too, unless it opted out in a way that cannot be seen from outside.
        let wildcard = bound([0u16; 8].into()) || (address.is_ipv4() && bound([0u8; 4].into()));
        bound(address.ip()) || (wildcard && self.addresses.contains(&address.ip()))
    }
}
