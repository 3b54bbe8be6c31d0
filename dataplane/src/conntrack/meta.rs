//! A record's first word: everything about a flow that changes, so that one compare-and-swap decides each change.
//!
//! Bits 0-1 life, 2 IPv6, 3-4 steady (per direction), 5-6 protocol, 7-10 phase, 11-20 flags, 21-31 generation,
//! 32-63 the tick when the flow was last seen. This is stored format.

use super::phase::Phase;
use crate::clock::Tick;
use crate::spec::Protocol;

/// The two directions of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// From the client.
    Forward = 0,
    Reply = 1,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Forward, Self::Reply];

    #[inline(always)]
    pub fn opposite(self) -> Self {
        if self == Self::Forward { Self::Reply } else { Self::Forward }
    }
}

/// Who may touch a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    /// Not a flow. It belongs to the free list, or to the one thread that is filling or emptying it.
    Idle = 0,
    /// Written and perhaps indexed, but a rival for the same key may still call it off.
    Pending = 1,
    Live = 2,
}

/// Facts about a flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags(u64);

impl Flags {
    pub const NONE: Self = Self(0);
    /// It goes to port 53.
    pub const DNS: Self = Self(1 << 11);
    /// The client's packets cross the kernel before they are caught, so the replies must cross it too.
    pub const VIA_KERNEL: Self = Self(1 << 12);
    pub const FROM_HOST: Self = Self(1 << 13);
    /// Made by an egress rule, not a Service.
    pub const EGRESS: Self = Self(1 << 14);
    pub const CLIENT_INTERNAL: Self = Self(1 << 15);
    pub const REPLIED: Self = Self(1 << 16);
    pub const REPLY_INTERNAL: Self = Self(1 << 17);
    /// Direct server return: only the forward tuple is indexed, and the reply tuple runs from the backend to the
    /// neighbour that packets are sent to.
    pub const DIRECT: Self = Self(1 << 18);
    /// The client has reused its port. Only the reply tuple is indexed, to hold the SNAT port and catch stragglers.
    pub const SUPERSEDED: Self = Self(1 << 19);
    /// A SYN or an INIT came on an open connection, and the backend has not yet said what it thinks of it.
    pub const SYN_AGAIN: Self = Self(1 << 20);

    #[inline(always)]
    pub fn only(self, these: Self) -> Self {
        Self(self.0 & these.0)
    }

    #[inline(always)]
    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }
}

impl std::ops::BitOr for Flags {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Meta(pub(super) u64);

impl Meta {
    const LIFE: u64 = 3;
    const V6: u64 = 1 << 2;
    const STEADY_SHIFT: u32 = 3;
    const PROTOCOL_SHIFT: u32 = 5;
    const PHASE_SHIFT: u32 = 7;
    const GENERATION_ONE: u64 = 1 << 21;
    const GENERATION: u64 = 0x7ff * Self::GENERATION_ONE;
    /// The number of values of `class`.
    pub const CLASSES: usize = 128;

    #[inline(always)]
    pub fn new(v6: bool, protocol: Protocol, phase: Phase, flags: Flags, now: Tick) -> Self {
        let bits = if v6 { Self::V6 } else { 0 } | (protocol as u64) << Self::PROTOCOL_SHIFT | flags.0;
        Self(bits).with_phase(phase).seen_at(now)
    }

    #[inline(always)]
    pub(super) fn is(self, life: Life) -> bool {
        self.0 & Self::LIFE == life as u64
    }

    #[inline(always)]
    pub(super) fn with_life(self, life: Life) -> Self {
        Self(self.0 & !Self::LIFE | life as u64)
    }

    /// This flow as the next tenant of a record whose last tenant was `previous`.
    #[inline(always)]
    pub(super) fn succeeding(self, previous: Self) -> Self {
        Self(self.0 & !Self::GENERATION | previous.0.wrapping_add(Self::GENERATION_ONE) & Self::GENERATION)
    }

    /// Whether `later` is still this flow.
    #[inline(always)]
    pub(super) fn continues_as(self, later: Self) -> bool {
        (self.0 ^ later.0) & (Self::GENERATION | Self::LIFE) == 0
    }

    /// Whether this is a live flow of this kind, in which a plain packet in `direction` changes nothing.
    #[inline(always)]
    pub fn is_steady(self, v6: bool, protocol: Protocol, direction: Direction) -> bool {
        let steady = 1 << (Self::STEADY_SHIFT + direction as u32);
        let wanted = Life::Live as u64 | if v6 { Self::V6 } else { 0 } | (protocol as u64) << Self::PROTOCOL_SHIFT;
        self.0 & (Self::LIFE | Self::V6 | 3 << Self::PROTOCOL_SHIFT | steady) == wanted | steady
    }

    #[inline(always)]
    pub fn is_v6(self) -> bool {
        self.0 & Self::V6 != 0
    }

    #[inline(always)]
    pub fn protocol(self) -> Protocol {
        [Protocol::Tcp, Protocol::Udp, Protocol::Sctp, Protocol::Icmp][(self.0 >> Self::PROTOCOL_SHIFT & 3) as usize]
    }

    #[inline(always)]
    pub fn phase(self) -> Phase {
        Phase::from_bits(self.0 >> Self::PHASE_SHIFT & 0xf)
    }

    /// Sets the phase, and the steady bits that follow from it and from the flags.
    #[inline(always)]
    pub fn with_phase(self, phase: Phase) -> Self {
        let [forward, reply] = phase.steady();
        let forward = forward && !self.has(Flags::SYN_AGAIN | Flags::SUPERSEDED);
        let steady = u64::from(forward) | u64::from(reply && !self.has(Flags::SYN_AGAIN)) << 1;
        let kept = self.0 & !(0xf << Self::PHASE_SHIFT | 3 << Self::STEADY_SHIFT);
        Self(kept | (phase as u64) << Self::PHASE_SHIFT | steady << Self::STEADY_SHIFT)
    }

    /// The protocol, the phase and `DNS` as one number: all that the timeout depends on.
    #[inline(always)]
    pub fn class(self) -> usize {
        (self.0 >> Self::PROTOCOL_SHIFT) as usize % Self::CLASSES
    }

    pub(super) fn of_class(class: usize) -> Self {
        Self((class as u64) << Self::PROTOCOL_SHIFT)
    }

    #[inline(always)]
    pub fn has(self, flags: Flags) -> bool {
        self.0 & flags.0 != 0
    }

    #[inline]
    pub fn with(self, flags: Flags) -> Self {
        Self(self.0 | flags.0).with_phase(self.phase())
    }

    #[inline]
    pub fn without(self, flags: Flags) -> Self {
        Self(self.0 & !flags.0).with_phase(self.phase())
    }

    /// Whether packets in `direction` find this flow.
    #[inline(always)]
    pub(super) fn is_indexed(self, direction: Direction) -> bool {
        !self.has(if direction == Direction::Forward { Flags::SUPERSEDED } else { Flags::DIRECT })
    }

    #[inline(always)]
    pub fn last_seen(self) -> Tick {
        Tick((self.0 >> 32) as u32)
    }

    #[inline(always)]
    pub fn seen_at(self, now: Tick) -> Self {
        Self(self.0 & 0xffff_ffff | u64::from(now.0) << 32)
    }
}
