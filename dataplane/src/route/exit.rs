//! Chooses the way by which a packet leaves.
//!
//! A packet for a neighbour that is not resolved yet leaves through the host port, so the kernel resolves it and
//! no first packet is lost. So does a packet for an interface that has fewer queues than there are workers, when its
//! worker has none of them. A packet that was taken and is not ours is handed back at the hook that caught it.

use super::{Arrival, Attachment, Exit, Hop, HopKey, Key, Link, LinkId, Network, NextHop, OutPort, Route};
use crate::address::{Addr, Tuple};
use crate::packet::label::{self, Order};
use crate::spec::{LinkKind, Mac};
use crate::verdict::DropReason;

impl Network {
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
pub(super) fn kernel_hop(order: Order, id: LinkId, link: &Link) -> Hop {
    // The kernel refuses a multicast destination even where it is about to replace it, and tunnels have no MAC to give.
    let destination = if matches!(order, Order::Inject | Order::Route | Order::Ask) { link.mac } else { OFFLINE_MAC };
    Hop {
        macs: label::order(order, link.index, destination),
        out_port: OutPort(id.0 | OutPort::HOST_PORT),
        mtu: link.mtu,
    }
}

/// A unicast placeholder for a destination MAC. Offline, whoever writes the frame out replaces it. On the host port it
/// fills the field for orders that need no MAC.
pub(super) const OFFLINE_MAC: Mac = [0x02, 0, 0, 0, 0, 0];

pub(super) fn offline_mac(neighbour: Addr) -> Mac {
    let [a, b, c, d] = (neighbour.0 as u32).to_be_bytes();
    [0x02, 0, a, b, c, d]
}
