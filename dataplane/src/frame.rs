//! What goes into the pipeline and what comes out of it.

use crate::conntrack::Meter;
use crate::route::{Arrival, Outlet};
use crate::verdict::{DropReason, Verdict};

/// The most frames that are staged together. Longer batches are taken in parts.
pub const MAX_BATCH: usize = 256;

/// Numbers a Service for its drop counts. Zero is no Service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ServiceId(pub u16);

/// One Ethernet frame, which the pipeline may rewrite in place.
pub struct Frame<'a> {
    pub bytes: &'a mut [u8],
    pub arrival: Arrival,
    pub fate: Fate,
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a mut [u8], arrival: Arrival) -> Self {
        Self { bytes, arrival, fate: Fate::unsent(Verdict::Held) }
    }

    /// If this very frame is to be sent: where to, and its length without link padding.
    #[inline(always)]
    pub fn outgoing(&self) -> Option<(Outlet, usize)> {
        self.fate.course.is_in_place().then(|| (self.fate.course.outlet(), self.fate.len as usize))
    }
}

/// The part of a fate that many frames of a batch share, as one word: outlet, packets, verdict, and "in place".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Course(u32);

impl Course {
    const IN_PLACE: u32 = 1 << 31;

    #[inline(always)]
    fn new(verdict: Verdict, outlet: Outlet, packets: u8, in_place: bool) -> Self {
        let code = match verdict {
            Verdict::Forwarded => 0,
            Verdict::Passed => 1,
            Verdict::Answered => 2,
            Verdict::Held => 3,
            Verdict::Dropped(reason) => 4 + reason as u32,
        };
        Self(
            u32::from(outlet.bits())
                | u32::from(packets) << 16
                | code << 24
                | if in_place { Self::IN_PLACE } else { 0 },
        )
    }

    #[inline(always)]
    pub fn verdict(self) -> Verdict {
        match self.0 >> 24 & 0x7f {
            0 => Verdict::Forwarded,
            1 => Verdict::Passed,
            2 => Verdict::Answered,
            code => {
                DropReason::ALL.get((code as usize).wrapping_sub(4)).map_or(Verdict::Held, |&r| Verdict::Dropped(r))
            }
        }
    }

    #[inline(always)]
    pub fn outlet(self) -> Outlet {
        Outlet::from_bits(self.0 as u16)
    }

    /// How many packets the verdict is for: the last fragment of a datagram stands for all that were held.
    #[inline(always)]
    pub fn packets(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline(always)]
    fn is_in_place(self) -> bool {
        self.0 & Self::IN_PLACE != 0
    }
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fate {
    pub(crate) course: Course,
    pub(crate) len: u32,
    /// If forwarded, the meter and direction; if dropped, the Service.
    pub(crate) account: u32,
}

impl Fate {
    #[inline(always)]
    pub(crate) fn unsent(verdict: Verdict) -> Self {
        Self { course: Course::new(verdict, Outlet::NOWHERE, 1, false), len: 0, account: 0 }
    }

    #[inline]
    pub(crate) fn dropped(reason: DropReason, service: ServiceId) -> Self {
        Self { account: service.0.into(), ..Self::unsent(Verdict::Dropped(reason)) }
    }

    #[inline(always)]
    pub(crate) fn in_place(verdict: Verdict, outlet: Outlet, len: usize, account: u32) -> Self {
        Self { course: Course::new(verdict, outlet, 1, true), len: len as u32, account }
    }

    /// For a packet that leaves as frames of the outbox.
    pub(crate) fn emitted(verdict: Verdict, outlet: Outlet, len: usize, account: u32) -> Self {
        Self { course: Course::new(verdict, outlet, 1, false), len: len as u32, account }
    }

    pub(crate) fn standing_for(self, packets: u8) -> Self {
        let course = self.course;
        Self { course: Course::new(course.verdict(), course.outlet(), packets, course.is_in_place()), ..self }
    }

    #[inline(always)]
    pub fn verdict(&self) -> Verdict {
        self.course.verdict()
    }

    /// Where the packet, or its answer, was sent.
    pub fn outlet(&self) -> Option<Outlet> {
        Some(self.course.outlet()).filter(|&outlet| outlet != Outlet::NOWHERE)
    }

    /// The meter of a forwarded packet.
    pub fn meter(&self) -> Option<Meter> {
        (self.verdict() == Verdict::Forwarded).then_some(Meter(self.account % Meter::COUNT as u32))
    }

    #[inline(always)]
    pub(crate) fn service(&self) -> ServiceId {
        ServiceId(self.account as u16)
    }

    /// Records that the frame, or one that it gave rise to, could not be sent.
    pub fn fail_to_send(&mut self) {
        let dropped = Self::dropped(DropReason::RingFull, ServiceId::default());
        *self = Self { len: self.len, ..dropped.standing_for(self.course.packets()) };
    }
}
