//! What a record remembers of one direction's last full decision, so that the next packet need not repeat it.
//!
//! A change to a Service's access rules or backends changes only the stamps that it concerns, and only those flows look
//! again; the TCP connections of a backend that has left go on without. A change of links, policy, rules or a default
//! route changes all stamps, and a neighbour's new MAC none. For another route or an IPsec policy, the control thread
//! revises the shortcuts of the flows in its prefix.

use super::meta::Direction;
use crate::layout::*;

/// Stands for the way that a packet came in. Packets of a flow that have the same pass the same checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ArrivalId(pub u16);

impl ArrivalId {
    /// Too wide for a shortcut to hold, so it matches none.
    pub const NONE: Self = Self(u16::MAX);
}

/// Numbers what traffic is counted against: a backend, or a Service port for flows whose backend has no counter any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CounterId(pub(crate) u32);

impl CounterId {
    /// Traffic of no Service, or of one that is gone.
    pub const NONE: Self = Self(0);
    /// Traffic to no Service that no egress rule counts: to a pod's own address, or under a rule that is gone.
    pub const BEYOND: Self = Self(1);
    const BITS: u32 = SHORTCUT_COUNTER.count_ones();
    pub(crate) const COUNT: usize = 1 << Self::BITS;

    /// Numbers the counts of one direction.
    #[inline(always)]
    pub(crate) fn directed(self, direction: Direction) -> u32 {
        self.0 | (direction as u32) << Self::BITS
    }
}

/// A hop's position among the network's hops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HopId(pub u16);

/// Where one direction's packets go and are counted. It holds while they arrive the same way, and its counter's stamp in
/// the tables is still the one that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shortcut(pub(super) u64);

impl Shortcut {
    /// No shortcut. Its arrival reads as the host's own link before routing, and the host's packets are always caught
    /// after routing, so it matches none.
    pub const NONE: Self = Self(0);

    #[inline]
    pub fn new(arrival: ArrivalId, counter: CounterId, stamp: u16, hop: HopId) -> Self {
        let way = placed(arrival.0.into(), SHORTCUT_ARRIVAL) | placed(hop.0.into(), SHORTCUT_HOP);
        Self(way | placed(counter.0.into(), SHORTCUT_COUNTER) | placed(stamp.into(), SHORTCUT_STAMP))
    }

    #[inline(always)]
    pub fn hop(self) -> HopId {
        HopId(field(self.0, SHORTCUT_HOP) as u16)
    }

    #[inline(always)]
    pub fn arrival(self) -> ArrivalId {
        ArrivalId(field(self.0, SHORTCUT_ARRIVAL) as u16)
    }

    #[inline(always)]
    pub fn counter(self) -> CounterId {
        CounterId(field(self.0, SHORTCUT_COUNTER) as u32)
    }

    /// The bank that the programs check it against, or zero if they cannot.
    #[inline(always)]
    pub fn epoch(self) -> usize {
        field(field(self.0, SHORTCUT_STAMP), STAMP_EPOCH) as usize
    }

    /// Whether nothing that it rests on has changed. `stamps` are by counter.
    #[inline(always)]
    pub fn is_current(self, stamps: &[u16]) -> bool {
        stamps.get(self.counter().0 as usize) == Some(&(field(self.0, SHORTCUT_STAMP) as u16))
    }
}
