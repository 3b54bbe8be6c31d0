//! Everything that the pipeline reads, as one immutable snapshot. A new snapshot shares all that did not change.

mod admission;
mod builder;
mod fleet;
mod ledger;
mod policy;
mod service;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub use admission::Endpoint;
use arrayvec::ArrayVec;
pub use builder::TablesBuilder;
pub use fleet::FleetSpec;
pub use ledger::{BackendTotals, ServiceTotals};
pub(crate) use policy::{EgressRule, Policy};
pub(crate) use service::{Frontend, FrontendAddress, FrontendKey, ServicePort, Stickiness};

use crate::address::{Addr, Tuple};
use crate::conntrack::{CounterId, Lifetimes};
use crate::hint::prefetch;
use crate::layout::TFTP_PORTS;
use crate::nat::PortPool;
use crate::packet::label::Hook;
use crate::route::{Arrival, Key, LinkId, Network, RouteAnswer, RouteQuestion, Routing, Wiring};
use crate::sharded::Sharded;
use crate::spec::{NetworkSpec, PolicySpec, Protocol, Scheme, ServiceName, ServiceSpec};

/// How far the Services in the tables can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// As `Starting`, but the last run's programs are steering, and all that they take is ours.
    Resuming,
    /// They are not all there yet. Known flows go on; new ones are dropped.
    Starting,
    /// They are the last good ones, and may be behind. They serve new flows, but end no old one.
    Restored,
    Synced,
}

impl Readiness {
    #[inline(always)]
    pub fn admits_new_flows(self) -> bool {
        matches!(self, Self::Restored | Self::Synced)
    }
}

/// What the host's netfilter has to say about a new flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Firewall {
    /// Nothing: it could refuse none, or is bypassed.
    Open,
    Asked,
    /// It might refuse, and cannot be asked.
    Closed,
}

/// One snapshot.
#[derive(Clone)]
pub struct Tables {
    pub(crate) network: Arc<Network>,
    pub(crate) policy: Arc<Policy>,
    pub(crate) ports: Arc<PortPool>,
    pub(crate) fleet: Option<Arc<FleetSpec>>,
    frontends: Sharded<FrontendKey, Frontend>,
    addresses: Sharded<Addr, FrontendAddress>,
    /// While anybody is restricted: the endpoints outside the pods' ranges, each with the number of ports that have it.
    endpoints: Sharded<FrontendKey, u32>,
    /// By counter. A flow's shortcut holds while the stamp is what it was, so changing one makes those flows look again.
    pub(crate) stamps: Arc<Vec<u16>>,
    /// The bank from which the programs read these tables, which every stamp names; zero if they do not.
    pub(crate) epoch: usize,
    pub(crate) readiness: Readiness,
    pub(crate) firewall: Firewall,
    tftp_ports: ArrayVec<u16, TFTP_PORTS>,
    /// The last run's Services are lost, so a flow or a steered packet with no frontend may be one that they refused.
    pub(crate) has_lost_services: bool,
}

impl Tables {
    /// Tables for replay and for explaining offline.
    ///
    /// There is no kernel. Frames leave with the destination MAC `02:00:00:00:00:00`, for the caller to complete from
    /// their destination address; only direct server return, whose next hop is not that address, sets it in full.
    /// A frame whose way out is the host port is for the host, and its MACs mean nothing.
    pub fn offline(network: &NetworkSpec, policy: &PolicySpec, services: &[Arc<ServiceSpec>]) -> Self {
        let mut builder = TablesBuilder::new(Vec::new());
        builder.set_host(network, policy, &Wiring::default());
        builder.set_routing(Routing::plain(network), &[]);
        builder.set_services(services.iter().map(|service| (service.name.clone(), Some(service.clone()))));
        builder.set_readiness(Readiness::Synced);
        builder.tables().clone()
    }

    /// The arrival of frames from the AF_XDP socket of the interface `index`.
    pub fn wire_arrival(&self, index: u32) -> Arrival {
        self.network.arrival(Hook::Ingress, self.network.link_id(index), LinkId::UNKNOWN)
    }

    /// The arrival of a frame from the DPDK device for which the interface `index` stands.
    pub fn device_arrival(&self, index: u32) -> Arrival {
        self.network.arrival(Hook::Device, self.network.link_id(index), LinkId::UNKNOWN)
    }

    /// The arrival of a frame from the host port, by its label.
    pub fn host_port_arrival(&self, frame: &[u8]) -> Arrival {
        self.network.labelled_arrival(frame)
    }

    /// The arrival of a captured packet: the host's if `source` is, else by the route back, else the first listed link.
    pub fn captured_arrival(&self, source: Option<IpAddr>) -> Arrival {
        let first = self.policy.first_listed;
        let presume = |source| self.network.presumed_link(&self.network.route(source), source, first);
        let link = source.map(Addr::from).map_or(first, presume);
        self.network.arrival(Hook::Capture, link, LinkId::UNKNOWN)
    }

    /// A captured packet's arrival once it has been routed, so that egress rules apply to it.
    pub fn routed(&self, arrival: Arrival, source: IpAddr, destination: IpAddr) -> Arrival {
        let key = Key { src: source.into(), from: arrival.link, ..Key::towards(destination.into()) };
        let next = self.network.lookup(&key).next_hop([key.src, key.dst], LinkId::UNKNOWN);
        let out_link = next.map(|next| next.link).filter(|&link| !self.network.is_host_port(link));
        Arrival { out_link: out_link.unwrap_or(LinkId::UNKNOWN), ..arrival }
    }

    /// Each link's id, name and interface index. The host's own stack is among them, as "lo".
    pub fn links(&self) -> impl Iterator<Item = (LinkId, &str, u32)> {
        self.network.links().map(|(id, link)| (id, link.name.as_str(), link.index))
    }

    pub fn link_id(&self, index: u32) -> LinkId {
        self.network.link_id(index)
    }

    /// The link that a source is taken to come by, for want of a packet.
    pub fn link_from(&self, source: IpAddr) -> LinkId {
        self.captured_arrival(Some(source)).link
    }

    pub fn link_name(&self, link: LinkId) -> Option<&str> {
        self.network.link(link).map(|link| link.name.as_str())
    }

    #[inline]
    pub fn link_index(&self, link: LinkId) -> Option<u32> {
        self.network.link(link).map(|link| link.index)
    }

    pub fn link_mtu(&self, link: LinkId) -> Option<u16> {
        self.network.link(link).map(|link| link.mtu)
    }

    /// The interface indexes by which the host reaches `address`.
    pub fn links_towards(&self, address: IpAddr) -> impl Iterator<Item = u32> {
        self.network.route(address.into()).ways().filter_map(|next| self.link_index(next.link))
    }

    /// Where the host's rules and routes send a packet.
    pub fn route(&self, question: &RouteQuestion) -> RouteAnswer {
        self.network.answer(question)
    }

    /// The scheme with which `source` arrives on a link.
    #[inline(always)]
    pub(crate) fn scheme_on(&self, id: LinkId, source: Addr) -> Scheme {
        let Some(link) = self.network.link(id) else { return Scheme::InternetFacing };
        let internal = match link.scheme {
            Some(Scheme::Internal) => true,
            Some(Scheme::InternetFacing) => link.internal_sources.contains(source),
            None => id == LinkId::HOST || link.internal_sources.contains(source),
        };
        if internal { Scheme::Internal } else { Scheme::InternetFacing }
    }

    /// Whether one of the host's links has the address.
    pub fn is_local(&self, address: IpAddr) -> bool {
        self.network.is_local(address.into())
    }

    /// Whether `address` is the host's own, or is internal on every link that leads to it.
    pub fn is_inside(&self, address: IpAddr) -> bool {
        let address = address.into();
        let route = self.network.route(address);
        self.network.is_local(address)
            || !route.hops.is_empty() && route.ways().all(|next| self.scheme_on(next.link, address) == Scheme::Internal)
    }

    /// The interface index and address of the neighbour that direct server return uses for a backend.
    pub fn direct_neighbour(&self, backend: IpAddr, node: Option<IpAddr>) -> Option<(u32, IpAddr)> {
        let neighbour = self.network.direct_neighbour(backend.into(), node.map(Addr::from))?;
        Some((self.link_index(self.network.on_link(neighbour)?.link)?, neighbour.ip()))
    }

    /// How many ports a translated source's address has for each backend, if its port is one of this gateway's.
    pub fn snat_ports_of(&self, source: SocketAddr) -> Option<usize> {
        let address = source.ip().into();
        self.ports
            .capacity(crate::route::SnatAddress { address, is_local: self.network.is_local(address) }, source.port())
    }

    /// The Service that has this frontend.
    pub fn service_at(&self, protocol: Protocol, frontend: SocketAddr) -> Option<&ServiceName> {
        self.frontend(&Tuple::new(protocol, frontend, frontend)).map(|frontend| &frontend.port.service.name)
    }

    /// The ports on which backends, and whatever lies beyond an egress rule, take TFTP requests.
    #[inline]
    pub fn tftp_ports(&self) -> &[u16] {
        &self.tftp_ports
    }

    pub fn readiness(&self) -> Readiness {
        self.readiness
    }

    /// The frontend that `tuple` goes to.
    #[inline(always)]
    pub(crate) fn frontend(&self, tuple: &Tuple) -> Option<&Frontend> {
        self.fetched_frontend(tuple, self.prefetch_frontend(tuple))
    }

    /// Gives the hint that `fetched_frontend` takes.
    #[inline(always)]
    pub(crate) fn prefetch_frontend(&self, tuple: &Tuple) -> u64 {
        self.frontends.prefetch(&FrontendKey::new(tuple.dst, tuple.dst_port, tuple.protocol))
    }

    /// A node port comes before a Service that claims the host's own address.
    #[inline(always)]
    pub(crate) fn fetched_frontend(&self, tuple: &Tuple, hint: u64) -> Option<&Frontend> {
        let key = |address| FrontendKey::new(address, tuple.dst_port, tuple.protocol);
        if self.policy.node_port_addresses.contains(tuple.dst)
            && let Some(node_port) = self.frontends.get(&key(tuple.dst.unspecified()))
        {
            return Some(node_port);
        }
        self.frontends.get_hashed(&key(tuple.dst), hint).filter(|_| tuple.dst != tuple.dst.unspecified())
    }

    fn node_port_numbered(&self, tuple: &Tuple) -> Option<&Frontend> {
        self.frontends.get(&FrontendKey::new(tuple.dst.unspecified(), tuple.dst_port, tuple.protocol))
    }

    /// The node port that `tuple` would go to if its address, which is the host's, served node ports.
    pub(crate) fn node_port_elsewhere(&self, tuple: &Tuple) -> Option<&Frontend> {
        self.node_port_numbered(tuple).filter(|it| it.exclusive && self.network.is_delivered_here(tuple.dst))
    }

    /// The node port that `tuple` goes to on another Node, where that Node's own proxy serves it.
    pub(crate) fn port_of_other_node(&self, tuple: &Tuple) -> Option<&Frontend> {
        let is_other_node = self.policy.nodes.contains(tuple.dst) && !self.network.is_delivered_here(tuple.dst);
        is_other_node.then(|| self.node_port_numbered(tuple))?
    }

    #[inline]
    pub(crate) fn frontend_address(&self, address: Addr) -> Option<&FrontendAddress> {
        self.addresses.get(&address)
    }

    #[inline]
    pub fn lifetimes(&self) -> &Lifetimes {
        &self.policy.lifetimes
    }

    #[inline]
    pub fn stamps(&self) -> &[u16] {
        &self.stamps
    }

    #[inline(always)]
    pub(crate) fn prefetch_stamp(&self, counter: CounterId) {
        prefetch(self.stamps.as_ptr().wrapping_add(counter.0 as usize));
    }

    #[inline]
    pub(crate) fn stamp(&self, counter: CounterId) -> Option<u16> {
        self.stamps.get(counter.0 as usize).copied()
    }
}
