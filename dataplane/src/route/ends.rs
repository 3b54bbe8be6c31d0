//! The routes between the two machines of a flow.

use super::selector::Key;
use super::{Arrival, LinkId, Network, NextHop, Route};
use crate::address::{Addr, Tuple};
use crate::conntrack::{Direction, Flow};

/// A flow as the kernel's NAT would route it: its destination is translated by then, and its source is not yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ends {
    /// From the client to the backend.
    pub tuple: Tuple,
    /// For each direction: which of the routes that marks lead to is its own.
    pub choices: [u8; 2],
}

impl Ends {
    #[inline(always)]
    pub fn new(forward: &Tuple, backend: (Addr, u16)) -> Self {
        Self { tuple: forward.answered_by(backend).reversed(), choices: [0; 2] }
    }

    #[inline(always)]
    pub fn of(flow: &Flow) -> Self {
        let backend = (flow.reply().src, flow.reply().src_port);
        Self { choices: flow.meta.flags().choices(), ..Self::new(flow.forward(), backend) }
    }

    /// A packet in `direction` that comes in on `from`.
    #[inline(always)]
    pub fn key(&self, direction: Direction, from: LinkId) -> Key {
        Key::new(&if direction == Direction::Forward { self.tuple } else { self.tuple.reversed() }, from)
    }

    /// The source and the destination of a packet in `direction`.
    #[inline(always)]
    pub fn addresses(&self, direction: Direction) -> [Addr; 2] {
        let Tuple { src, dst, .. } = self.tuple;
        if direction == Direction::Forward { [src, dst] } else { [dst, src] }
    }
}

impl Network {
    /// The route of the packets in `direction` that come in on `from`.
    #[inline(always)]
    pub fn route_of(&self, ends: &Ends, direction: Direction, from: LinkId) -> Route<'_> {
        let key = ends.key(direction, from);
        match usize::from(ends.choices[direction as usize]) {
            0 => self.lookup(&key),
            choice => self.choices(&key).get(choice).copied().unwrap_or_else(|| self.lookup(&key)),
        }
    }

    /// The route back to the sender of those packets.
    #[inline(always)]
    pub fn route_back(&self, ends: &Ends, direction: Direction, from: LinkId) -> Route<'_> {
        let onward = if self.routes.heeds_links { self.link_of(ends, direction, from) } else { LinkId::HOST };
        self.route_of(ends, direction.opposite(), onward)
    }

    /// The link by which those packets leave, and so by which their answers come.
    #[inline(never)]
    pub fn link_of(&self, ends: &Ends, direction: Direction, from: LinkId) -> LinkId {
        let next = self.route_of(ends, direction, from).next_hop(ends.addresses(direction), LinkId::UNKNOWN);
        next.map_or(LinkId::HOST, |next| next.link)
    }

    /// For a packet that the kernel has routed already: the next hop that it must have found, and the choice that leads there.
    pub fn hop_taken(&self, ends: &Ends, arrival: Arrival) -> Option<(&NextHop, u8)> {
        let (addresses, out) = (ends.addresses(Direction::Forward), arrival.out_link);
        (0..).zip(self.choices(&ends.key(Direction::Forward, arrival.link))).find_map(|(choice, route)| {
            let mut ways = route.next_hop(addresses, out).into_iter().chain(route.ways());
            Some((ways.find(|next| next.link == out)?, choice))
        })
    }

    /// Whether a route may depend on more than its destination.
    #[inline(always)]
    pub fn is_selective(&self) -> bool {
        self.routes.is_selective
    }

    /// Whether a route may depend on the link that a packet comes in on.
    #[inline(always)]
    pub fn heeds_links(&self) -> bool {
        self.routes.heeds_links
    }
}
