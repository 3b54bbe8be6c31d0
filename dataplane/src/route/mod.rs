//! Where a packet came from, whether its source belongs there, and how it reaches its next hop.
//!
//! A packet for a neighbour that is not resolved yet leaves through the host port, so the kernel resolves it and
//! no first packet is lost. So does a packet for an interface that has fewer queues than there are workers, when its
//! worker has none of them. A packet that was taken and is not ours is handed back at the hook that caught it.

mod answer;
mod arrival;
mod compile;
mod ends;
mod flat;
mod ipsec;
mod lookup;
mod selector;
mod sources;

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

use crate::address::{Addr, Tuple};
use crate::conntrack::{ArrivalId, HopId};
use crate::layout::{ARRIVAL_LINK, field};
use crate::packet::label::{self, Order};
use crate::prefix::{PrefixMap, PrefixSet};
use crate::spec::{LinkKind, Mac, Scheme};
use crate::verdict::DropReason;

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
    /// Some source may arrive by a link other than the one its route leaves by.
    asymmetric: bool,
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

    /// The link that a source with this route back must be arriving on, if there is only one.
    pub fn only_link_of(&self, back: &Route<'_>) -> Option<LinkId> {
        match back.hops {
            [only] if !self.topology.asymmetric && back.doubt.is_none() => Some(only.link),
            _ => None,
        }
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

    /// The next hop between two addresses. A link that has no carrier is passed over if the route has another.
    #[inline(always)]
    pub fn next_hop<'a>(&self, route: &Route<'a>, ends: [Addr; 2], preferred: LinkId) -> Option<&'a NextHop> {
        let is_up = |next: &&NextHop| self.link(next.link).is_some_and(|link| link.is_up);
        route.next_hop(ends, preferred).filter(is_up).or_else(|| route.ways().find(is_up))
    }

    /// The way out by a route, between two addresses.
    #[inline(always)]
    pub fn exit_by(&self, route: &Route<'_>, ends: [Addr; 2], preferred: LinkId) -> Option<Exit> {
        if route.is_local || route.doubt.is_some() {
            return self.by_kernel();
        }
        self.exit(self.next_hop(route, ends, preferred)?, ends[1])
    }

    /// Whether the exit leaves it to the kernel to find `destination` on a link, where it has not answered yet.
    #[inline(always)]
    pub fn is_unresolved(&self, exit: Exit, destination: Addr) -> bool {
        exit.hop.out_port.is_host_port()
            && exit.hop.macs.first_chunk() == Some(&label::next_hop_field(None))
            && !self.is_tunnel(exit.link())
            && !self.routes.heeds_links
            && !self.neighbours.contains_key(&(exit.link(), destination))
    }

    /// The exit for a flow's first packet. Only if that has a route does the kernel report a neighbour that stays silent.
    #[inline]
    pub fn for_first_packet(&self, exit: Exit, destination: Addr) -> Exit {
        let routed = self.is_unresolved(exit, destination).then(|| self.out_of(exit.link())).flatten();
        routed.map_or(exit, |routed| Exit { hop: Hop { mtu: exit.hop.mtu, ..routed.hop }, ..exit })
    }

    /// Has the kernel route the packet.
    #[inline(always)]
    pub fn by_kernel(&self) -> Option<Exit> {
        std::hint::cold_path();
        let id = self.topology.host_port?;
        Some(Exit { hop: kernel_hop(Order::Route, id, self.link(id)?), id: self.topology.routed, into_kernel: true })
    }

    /// `exit`, unless an IPsec policy covers the packet as it is to leave.
    #[inline(always)]
    pub fn protect(&self, exit: Exit, leaving: &Tuple) -> Result<Exit, DropReason> {
        if self.ipsec.is_in_use && !exit.into_kernel && self.encrypts(leaving, exit.link())? {
            return self.by_kernel().ok_or(DropReason::HostPolicy);
        }
        Ok(exit)
    }

    /// Refuses a packet for a client that came through a tunnel, if it would not go back into one.
    #[cold]
    pub fn check_encrypted(&self, leaving: &Tuple, by: LinkId) -> Result<(), DropReason> {
        (self.is_tunnel(by) || self.encrypts(leaving, by)?).then_some(()).ok_or(DropReason::HostPolicy)
    }

    #[inline(never)]
    pub fn encrypts(&self, leaving: &Tuple, by: LinkId) -> Result<bool, DropReason> {
        self.ipsec.encrypts(&Key::new(leaving, by), self.link(by).map_or(0, |link| link.index))
    }

    #[inline(always)]
    pub fn exit(&self, next: &NextHop, destination: Addr) -> Option<Exit> {
        if self.is_host_port(next.link) {
            return None;
        }
        let fallback = self.hops.get(usize::from(next.hop.0))?;
        let id = if next.by_neighbour {
            self.hop_ids.get(&HopKey::Out(next.link, Some(destination), fallback.mtu)).copied()
        } else {
            Some(next.hop)
        };
        let hop = id.and_then(|id| self.hops.get(usize::from(id.0))).unwrap_or(fallback);
        Some(Exit { hop: *hop, id, into_kernel: false })
    }

    /// The host's own way to another machine.
    #[inline]
    pub fn exit_to(&self, destination: Addr) -> Option<Exit> {
        self.exit(self.next_hop(&self.route(destination), [destination; 2], LinkId::UNKNOWN)?, destination)
    }

    /// The next hop towards `address`, if that is on one of the host's links.
    pub fn on_link(&self, address: Addr) -> Option<&NextHop> {
        self.route(address).next_hop([address; 2], LinkId::UNKNOWN).filter(|next| next.gateway.is_none())
    }

    /// Whose MAC direct server return sends to: the backend's if it is on-link, else its node's, else its router's.
    pub fn direct_neighbour(&self, backend: Addr, node: Option<Addr>) -> Option<Addr> {
        let on_link = [Some(backend), node].into_iter().flatten().find(|&address| self.on_link(address).is_some());
        on_link.or_else(|| self.route(backend).hops.first()?.gateway.filter(|at| at.is_v6() == backend.is_v6()))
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
    #[inline(always)]
    pub fn inject(&self, id: LinkId) -> Option<Exit> {
        self.inject_to(id, false)
    }

    #[inline(always)]
    pub fn inject_to(&self, id: LinkId, is_forwarded: bool) -> Option<Exit> {
        let (order, link) = (if id == LinkId::HOST { Order::Out } else { Order::Inject }, self.link(id)?);
        Some(Exit {
            hop: kernel_hop(order, id, link),
            id: link.injections[usize::from(is_forwarded)],
            into_kernel: true,
        })
    }

    /// Has the kernel receive a packet from `source` where its reverse-path filter and its firewall expect one.
    pub fn inject_from(&self, source: Addr, destination: Addr) -> Option<Exit> {
        let next = self.route(source).next_hop([source; 2], LinkId::UNKNOWN);
        self.inject_to(next.map_or(LinkId::HOST, |next| next.link), !self.is_local(destination))
    }

    /// The way for a question about a packet that came in on `id`. The kernel would take one that ought to have been
    /// decrypted for a forgery, anywhere but on the host port.
    pub fn ask_on(&self, id: LinkId, is_decrypted: bool) -> Option<Hop> {
        let id = if is_decrypted && !self.is_tunnel(id) { self.topology.host_port? } else { id };
        Some(kernel_hop(Order::Ask, id, self.link(id)?))
    }

    /// Lets a packet go on from the hook that caught it.
    pub fn resume(&self, arrival: Arrival) -> Option<Exit> {
        if arrival.is_after_routing() { self.out_of(arrival.out_link) } else { self.inject(arrival.link) }
    }

    /// Out of a link, to the next hop that the kernel finds there.
    pub fn out_of(&self, id: LinkId) -> Option<Exit> {
        let link = self.link(id).filter(|_| !self.is_host_port(id))?;
        Some(Exit { hop: kernel_hop(Order::Out, id, link), id: None, into_kernel: false })
    }
}

#[inline(always)]
fn kernel_hop(order: Order, id: LinkId, link: &Link) -> Hop {
    // The kernel refuses a multicast destination even where it is about to replace it, and tunnels have no MAC to give.
    let destination = if matches!(order, Order::Inject | Order::Route | Order::Ask) { link.mac } else { OFFLINE_MAC };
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
