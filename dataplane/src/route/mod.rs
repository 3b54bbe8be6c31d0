//! Where a packet came from, whether its source belongs there, and how it reaches its next hop.

mod arrival;
mod compile;

use std::sync::Arc;

use ahash::HashMap;
pub use arrival::Arrival;
pub(crate) use compile::LinkIds;
pub use compile::Wiring;
use ipnet::IpNet;

use crate::address::{Addr, spread};
use crate::conntrack::HopId;
use crate::layout::ARRIVAL_LINK;
use crate::packet::label::{self, Order};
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
#[repr(C, align(16))]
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
    pub is_virtual: bool,
    pub attachment: Attachment,
    pub is_zero_copy: bool,
    /// The hops on which the kernel receives a packet here: to deliver it, and to forward it.
    injections: [Option<HopId>; 2],
    pub addresses: Vec<IpNet>,
    /// `None` if the link is not listed.
    pub scheme: Option<Scheme>,
    pub internal_sources: PrefixSet,
    pub loose: bool,
}

/// An address that sources may be translated to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SnatAddress {
    pub address: Addr,
    /// The host's sockets share its ports.
    pub is_local: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct NextHop {
    pub link: LinkId,
    pub gateway: Option<Addr>,
    /// To the gateway; with none, the hop on which the kernel finds the neighbour.
    hop: HopId,
    /// The destination's own neighbour entry, once it has one, makes a better hop.
    by_neighbour: bool,
    pub snat: Box<[SnatAddress]>,
}

#[derive(Clone, Debug)]
pub(crate) enum Route {
    /// One of the host's addresses.
    Local([SnatAddress; 1]),
    /// With no next hop, the destination is unreachable.
    Via(Box<[NextHop]>),
}

impl Route {
    /// The next hop on `preferred` if there is one, else the one that `destination` hashes to.
    #[inline(always)]
    pub fn next_hop(&self, destination: Addr, preferred: LinkId) -> Option<&NextHop> {
        match self {
            Self::Local(_) => None,
            Self::Via(hops) if hops.len() == 1 => hops.first(),
            Self::Via(hops) => Self::one_of(hops, destination, preferred),
        }
    }

    #[inline(never)]
    fn one_of(hops: &[NextHop], destination: Addr, preferred: LinkId) -> Option<&NextHop> {
        let hashed = || hops.get(spread(destination.stable_hash(0), hops.len()));
        hops.iter().find(|hop| hop.link == preferred).or_else(hashed)
    }
}

/// What changes only with links, addresses, routes or policy.
struct Topology {
    links: Vec<Link>,
    by_index: HashMap<u32, LinkId>,
    routes: PrefixMap<Route>,
    local_ranges: PrefixSet,
    host_port: Option<LinkId>,
    /// Some source may arrive by a link other than the one its route leaves by.
    asymmetric: bool,
    /// There is no kernel: every neighbour counts as known.
    offline: bool,
    /// How many hops the links and the routes have. The others are the neighbours'.
    fixed_hops: usize,
}

/// What a hop leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum HopKey {
    /// Out of a link, with this MTU. With no neighbour, to the packet's own destination.
    Out(LinkId, Option<Addr>, u16),
    /// Into the kernel on a link.
    Inject { link: LinkId, is_forwarded: bool },
}

/// The host's network, compiled.
#[derive(Clone)]
pub(crate) struct Network {
    topology: Arc<Topology>,
    /// By id, for the workers' fast ways. Those do not inject, so such a hop has no MTU here.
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

    #[inline(always)]
    pub fn route(&self, destination: Addr) -> Option<&Route> {
        self.topology.routes.get(destination)
    }

    #[inline]
    pub fn is_local(&self, address: Addr) -> bool {
        matches!(self.route(address), Some(Route::Local(_)))
    }

    /// Whether the kernel takes the address for the host's, be it on a link or not.
    pub fn is_delivered_here(&self, address: Addr) -> bool {
        self.is_local(address) || self.topology.local_ranges.contains(address)
    }

    /// Whether the route back to `source` leaves by the link it came in on (RFC 3704), or by any if that is loose.
    #[inline(always)]
    pub fn has_reverse_path(&self, source: Addr, id: LinkId, link: &Link) -> bool {
        match self.next_hops(source) {
            [only] => only.link == id || link.loose,
            several => several.iter().any(|hop| hop.link == id || link.loose),
        }
    }

    /// Empty for the host's own addresses and for unreachable ones.
    #[inline(always)]
    pub fn next_hops(&self, destination: Addr) -> &[NextHop] {
        if let Some(Route::Via(hops)) = self.route(destination) { hops } else { &[] }
    }

    /// The link that `source` must be arriving on, if there is only one.
    pub fn only_link_from(&self, source: Addr) -> Option<LinkId> {
        match self.next_hops(source) {
            [only] if !self.topology.asymmetric => Some(only.link),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn exit(&self, next: &NextHop, destination: Addr) -> Option<Exit> {
        if self.is_host_port(next.link) {
            return None;
        }
        let fallback = *self.hops.get(usize::from(next.hop.0))?;
        let id = if next.by_neighbour {
            self.hop_ids.get(&HopKey::Out(next.link, Some(destination), fallback.mtu)).copied()
        } else {
            Some(next.hop)
        };
        let hop = id.and_then(|id| self.hops.get(usize::from(id.0))).map_or(fallback, |hop| *hop);
        Some(Exit { hop, id, into_kernel: false })
    }

    /// The way to another machine.
    #[inline]
    pub fn exit_to(&self, destination: Addr, preferred: LinkId) -> Option<Exit> {
        self.exit(self.route(destination)?.next_hop(destination, preferred)?, destination)
    }

    /// The next hop towards `address`, if that is on one of the host's links.
    pub fn on_link(&self, address: Addr) -> Option<&NextHop> {
        self.route(address)?.next_hop(address, LinkId::UNKNOWN).filter(|next| next.gateway.is_none())
    }

    /// Whose MAC direct server return sends to: the backend's if it is on-link, else its node's, else its router's.
    pub fn direct_neighbour(&self, backend: Addr, node: Option<Addr>) -> Option<Addr> {
        let on_link = [Some(backend), node].into_iter().flatten().find(|&address| self.on_link(address).is_some());
        on_link.or_else(|| self.next_hops(backend).first()?.gateway.filter(|at| at.is_v6() == backend.is_v6()))
    }

    /// The way to the MAC of `neighbour`, whatever the packet's own destination.
    pub fn exit_at(&self, neighbour: Addr) -> Option<Exit> {
        let id = self.on_link(neighbour)?.link;
        let link = self.link(id)?;
        let mac =
            if self.topology.offline { offline_mac(neighbour) } else { *self.neighbours.get(&(id, neighbour))? };
        let hop = if link.attachment == Attachment::Direct {
            Hop { macs: label::macs(mac, link.mac), out_port: OutPort(id.0), mtu: link.mtu }
        } else {
            Hop { macs: label::order(Order::Send, link.index, mac), ..kernel_hop(Order::Send, id, link) }
        };
        // A tunnel would choose its neighbour by the packet's destination.
        let key = (link.kind != Some(LinkKind::Tunnel)).then_some(HopKey::Out(id, Some(neighbour), link.mtu));
        Some(Exit { hop, id: key.and_then(|key| self.hop_ids.get(&key)).copied(), into_kernel: false })
    }

    /// Has the kernel receive the packet on `id`. On the host's own "link" it is delivered with no check of its source.
    pub fn inject(&self, id: LinkId) -> Option<Exit> {
        self.inject_to(id, false)
    }

    fn inject_to(&self, id: LinkId, is_forwarded: bool) -> Option<Exit> {
        let (order, link) = (if id == LinkId::HOST { Order::Out } else { Order::Inject }, self.link(id)?);
        Some(Exit {
            hop: kernel_hop(order, id, link),
            id: link.injections[usize::from(is_forwarded)],
            into_kernel: true,
        })
    }

    /// Has the kernel receive a packet from `source` where its reverse-path filter and its firewall expect one.
    pub fn inject_from(&self, source: Addr, destination: Addr) -> Option<Exit> {
        let next = self.route(source).and_then(|route| route.next_hop(source, LinkId::UNKNOWN));
        self.inject_to(next.map_or(LinkId::HOST, |next| next.link), !self.is_local(destination))
    }

    /// Lets a packet go on from the hook that caught it.
    pub fn resume(&self, arrival: Arrival) -> Option<Exit> {
        if !arrival.is_after_routing() {
            return self.inject(arrival.link);
        }
        let link = self.link(arrival.out_link).filter(|_| !self.is_host_port(arrival.out_link))?;
        Some(Exit { hop: kernel_hop(Order::Out, arrival.out_link, link), id: None, into_kernel: false })
    }
}

fn kernel_hop(order: Order, id: LinkId, link: &Link) -> Hop {
    // The kernel refuses a multicast destination even where it is about to replace it, and tunnels have no MAC to give.
    let destination = if order == Order::Inject { link.mac } else { OFFLINE_MAC };
    Hop {
        macs: label::order(order, link.index, destination),
        out_port: OutPort(id.0 | OutPort::HOST_PORT),
        mtu: link.mtu,
    }
}

/// Offline hops have this destination: whoever writes the frame out completes it from the packet's own.
const OFFLINE_MAC: Mac = [0x02, 0, 0, 0, 0, 0];

fn offline_mac(neighbour: Addr) -> Mac {
    let [a, b, c, d] = (neighbour.0 as u32).to_be_bytes();
    [0x02, 0, a, b, c, d]
}
