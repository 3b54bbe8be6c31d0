//! Where a packet came from, whether its source belongs there, and how it reaches its next hop.

mod answer;
mod arrival;
mod compile;
mod ends;
mod exit;
mod flat;
mod ipsec;
mod lookup;
mod selector;
mod sources;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ahash::HashMap;
pub use answer::{RouteAnswer, RouteQuestion};
pub use arrival::Arrival;
pub(crate) use compile::LinkIds;
pub use compile::Wiring;
pub(crate) use ends::Ends;
use ipnet::IpNet;
pub(crate) use ipsec::Ipsec;
use lookup::Routes;
pub use lookup::Routing;
pub(crate) use lookup::{NextHop, Route};
pub(crate) use selector::Key;
pub(crate) use sources::SnatAddress;
use sources::Sources;

use crate::address::Addr;
use crate::conntrack::{ArrivalId, HopId};
use crate::layout::{ARRIVAL_LINK, field};
use crate::prefix::{PrefixMap, PrefixSet};
use crate::spec::{LinkKind, Mac, Scheme};

/// The longest packet that is sent whole: an AF_XDP socket takes only so many buffers for one.
const MAX_MTU: u16 = 16384;

/// A link's number in the tables and counters. It stays with the link's name, also when the link is recreated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub(crate) u16);

impl LinkId {
    /// The host's own stack.
    pub const HOST: Self = Self(0);
    /// A link that the tables do not have yet.
    pub const UNKNOWN: Self = Self(1);
    pub(crate) const COUNT: usize = 1 << ARRIVAL_LINK.count_ones();

    /// The link that the programs mean by this number.
    pub fn from_bits(bits: u16) -> Self {
        Self(bits)
    }

    pub(crate) fn of(arrival: ArrivalId) -> Self {
        Self(field(arrival.0.into(), ARRIVAL_LINK) as u16)
    }
}

/// Where a frame is to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutPort(u16);

impl OutPort {
    const HOST_PORT: u16 = 1 << 15;
    pub(crate) const NOWHERE: Self = Self(LinkId::UNKNOWN.0);

    #[inline(always)]
    pub(crate) fn bits(self) -> u16 {
        self.0
    }

    #[inline(always)]
    pub(crate) fn from_bits(bits: u16) -> Self {
        Self(bits)
    }

    /// The link that the frame is for.
    #[inline(always)]
    pub fn link(self) -> LinkId {
        LinkId(self.0 & !Self::HOST_PORT)
    }

    /// Whether the frame gets there through the host port, and so carries a label in place of its source MAC.
    #[inline(always)]
    pub fn is_host_port(self) -> bool {
        self.0 & Self::HOST_PORT != 0
    }
}

/// All that a frame needs to leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Hop {
    pub macs: [u8; 12],
    pub out_port: OutPort,
    pub mtu: u16,
}

/// The way out that a lookup found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Exit {
    pub hop: Hop,
    /// Set if flows may remember it: it holds until the routes change, and follows its neighbour by itself.
    pub id: Option<HopId>,
    /// The kernel receives the packet, and delivers or forwards it.
    pub into_kernel: bool,
}

impl Exit {
    #[inline(always)]
    pub fn link(&self) -> LinkId {
        self.hop.out_port.link()
    }
}

/// How the workers reach a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Attachment {
    /// No hook of ours sees its traffic.
    #[default]
    Unhooked,
    HostPort,
    Direct,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    /// Zero for an id that no link has now.
    pub index: u32,
    pub name: String,
    pub kind: Option<LinkKind>,
    pub mac: Mac,
    pub mtu: u16,
    pub is_up: bool,
    pub is_virtual: bool,
    pub attachment: Attachment,
    pub is_uncarried: bool,
    /// The hops on which the kernel receives a packet here: to deliver it, and to forward it.
    injections: [Option<HopId>; 2],
    pub addresses: Vec<IpNet>,
    /// By family, IPv4 first.
    sources: [Sources; 2],
    /// The VRF that it is or is in, and that VRF's table.
    vrf: Option<(LinkId, u32)>,
    /// `None` if the link is not listed.
    pub scheme: Option<Scheme>,
    pub internal_sources: PrefixSet,
    pub loose: bool,
}

impl Link {
    /// Whether this link, whose id is given, is a VRF's own device.
    fn is_vrf(&self, id: LinkId) -> bool {
        self.vrf.is_some_and(|(device, _)| device == id)
    }

    /// Every address that a source may be translated to here.
    pub fn snat_addresses(&self) -> impl Iterator<Item = &SnatAddress> {
        self.sources.iter().flat_map(|sources| &sources.addresses)
    }
}

/// What changes only with links, addresses or policy.
struct Topology {
    links: Vec<Link>,
    by_index: HashMap<u32, LinkId>,
    /// The links' addresses.
    own: PrefixMap<[SnatAddress; 1]>,
    cluster_cidrs: Vec<IpNet>,
    local_ranges: PrefixSet,
    host_port: Option<LinkId>,
    has_loose_link: bool,
    /// There is no kernel: every neighbour counts as known.
    offline: bool,
    /// The hop on which the kernel routes a packet.
    routed: Option<HopId>,
}

/// What a hop leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum HopKey {
    /// Out of a link, with this MTU. With no neighbour, to the packet's own destination.
    Out(LinkId, Option<Addr>, u16),
    /// Into the kernel on a link.
    Inject { link: LinkId, is_forwarded: bool },
    /// Into the kernel on this link, which is the host port, for it to route and perhaps to encrypt.
    Route(LinkId),
}

/// The host's network, compiled.
#[derive(Clone)]
pub(crate) struct Network {
    topology: Arc<Topology>,
    routes: Routes,
    pub ipsec: Arc<Ipsec>,
    /// By `HopId`, for `fast` and `opening`. A hop into the kernel has an MTU of zero here, so that those paths leave its
    /// packets to the general one.
    pub hops: Vec<Hop>,
    pub hop_ids: HashMap<HopKey, HopId>,
    neighbours: HashMap<(LinkId, Addr), Mac>,
}

impl Network {
    #[inline(always)]
    pub fn link(&self, id: LinkId) -> Option<&Link> {
        self.topology.links.get(usize::from(id.0)).filter(|link| link.index != 0)
    }

    pub fn links(&self) -> impl Iterator<Item = (LinkId, &Link)> {
        (0..).map(LinkId).zip(&self.topology.links).filter(|(_, link)| link.index != 0)
    }

    #[inline]
    pub fn link_id(&self, index: u32) -> LinkId {
        self.topology.by_index.get(&index).copied().unwrap_or(LinkId::UNKNOWN)
    }

    pub fn is_host_port(&self, link: LinkId) -> bool {
        self.topology.host_port == Some(link)
    }

    /// The route by which the host itself reaches `destination`.
    #[inline]
    pub fn route(&self, destination: Addr) -> Route<'_> {
        self.lookup(&Key::towards(destination))
    }

    /// The address, if one of the links has it.
    #[inline]
    pub fn own(&self, address: Addr) -> Option<&[SnatAddress; 1]> {
        self.topology.own.get(address)
    }

    #[inline]
    pub fn is_local(&self, address: Addr) -> bool {
        self.own(address).is_some()
    }

    /// Whether the kernel takes the address for the host's, be it on a link or not.
    pub fn is_delivered_here(&self, address: Addr) -> bool {
        self.is_local(address) || self.topology.local_ranges.contains(address)
    }

    /// Whether some source may arrive by a link other than the one that its route leaves by.
    pub fn has_loose_link(&self) -> bool {
        self.topology.has_loose_link
    }

    /// What a source is translated to on its way out of `link` to `destination`.
    #[inline(always)]
    pub fn snat_addresses(&self, link: LinkId, gateway: Option<Addr>, destination: Addr) -> &[SnatAddress] {
        let sources = self.link(link).map(|link| &link.sources[usize::from(destination.is_v6())]);
        sources.map_or(&[], |sources| sources.towards(destination, gateway))
    }

    pub fn is_tunnel(&self, id: LinkId) -> bool {
        self.link(id).is_some_and(|link| link.kind == Some(LinkKind::Tunnel))
    }
}
