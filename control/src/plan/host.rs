//! What the planner must know of the machine that it runs on.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ahash::AHashMap;
use causeway_dataplane::spec::{LinkKind, LinkSpec, NetworkSpec, Protocol};
use ipnet::IpNet;

use super::policy::node_port_addresses;
use super::prefixes::holding;
use crate::config::{Config, name_matches};
use crate::kernel::{HostSocket, is_own_link};

/// The host's own addresses and ports, which no Service may capture.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostFacts {
    pub addresses: BTreeSet<IpAddr>,
    /// Those of them that serve node ports.
    pub node_port_addresses: Vec<IpAddr>,
    /// Listening TCP and SCTP sockets, and unconnected UDP ones. An unspecified address stands for its family's `addresses`.
    pub listening: BTreeSet<HostSocket>,
    /// Those that have listened lately, and may be about to again.
    pub listened: BTreeSet<HostSocket>,
    /// Where the gateway reaches the API server. The backends of `default/kubernetes` count without being listed.
    pub api_servers: Vec<SocketAddr>,
    /// Where routes lead to the host or to other machines, and nobody can be asked whether an address is in use.
    pub inhabited: Ranges,
    /// Where neighbours live, and the addresses there for which none has answered.
    pub subnets: Ranges,
    pub vacant: BTreeSet<IpAddr>,
}

/// Sorted, and none overlaps another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(Arc<[IpNet]>);

impl Ranges {
    fn new(ranges: Vec<IpNet>) -> Self {
        let mut ranges = IpNet::aggregate(&ranges);
        ranges.sort_unstable();
        Self(ranges.into())
    }

    fn contain(&self, address: IpAddr) -> bool {
        holding(&self.0, address).is_some()
    }
}

impl HostFacts {
    /// The addresses in `network`, with nothing listening and no API server.
    pub fn new(config: &Config, network: &NetworkSpec) -> Self {
        let (inhabited, subnets) = inhabited_and_subnets(config, network);
        Self {
            addresses: network.links.iter().flat_map(|link| &link.addresses).map(|net| net.addr()).collect(),
            node_port_addresses: node_port_addresses(config, network),
            inhabited,
            subnets,
            ..Self::default()
        }
    }

    pub fn is_in_subnet(&self, address: IpAddr) -> bool {
        self.subnets.contain(address) && !self.inhabited.contain(address)
    }

    pub(super) fn may_be_in_use(&self, address: IpAddr) -> bool {
        self.inhabited.contain(address) || self.subnets.contain(address) && !self.vacant.contains(&address)
    }

    /// Whether a socket has, or lately had, just this address.
    pub(super) fn is_bound(&self, protocol: Protocol, address: SocketAddr) -> bool {
        [&self.listening, &self.listened].iter().any(|sockets| sockets.contains(&HostSocket { protocol, address }))
    }

    pub(super) fn listens_on(&self, protocol: Protocol, address: SocketAddr) -> bool {
        let bound = |ip: IpAddr| self.is_bound(protocol, SocketAddr::new(ip, address.port()));
        // A socket that takes both families is listed under each, so only this family's wildcard counts.
        let wildcard = bound(if address.is_ipv6() { [0u16; 8].into() } else { [0u8; 4].into() });
        bound(address.ip()) || (wildcard && self.addresses.contains(&address.ip()))
    }
}

/// Sorts the routes other than the default. On-link routes of a link that is no tunnel are `subnets`, where ARP can tell
/// whether an address is in use. Gateways, the ranges behind them, and tunnels' routes are `inhabited`. On-link routes of
/// our own links and of announcing links are neither.
fn inhabited_and_subnets(config: &Config, network: &NetworkSpec) -> (Ranges, Ranges) {
    let announced = config.fleet.announce.iter().flat_map(|announce| &announce.interfaces);
    let is_ours = |link: &LinkSpec| is_own_link(&link.name) || announced.clone().any(|it| name_matches(it, &link.name));
    let links: AHashMap<u32, &LinkSpec> = network.links.iter().map(|link| (link.index, link)).collect();
    let (mut inhabited, mut subnets) = ([&network.local_ranges[..], &network.lost_routes].concat(), Vec::new());
    for route in &network.routes {
        for (next, link) in route.next_hops.iter().filter_map(|next| Some((next, *links.get(&next.link)?))) {
            inhabited.extend(next.gateway.map(IpNet::from));
            match next.gateway {
                _ if route.destination.prefix_len() == 0 => {}
                None if is_ours(link) => {}
                None if link.kind != LinkKind::Tunnel => subnets.push(route.destination),
                _ => inhabited.push(route.destination),
            }
        }
    }
    (Ranges::new(inhabited), Ranges::new(subnets))
}
