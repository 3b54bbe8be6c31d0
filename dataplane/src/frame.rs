//! What goes into the pipeline and what comes out of it.

use crate::conntrack::CounterId;
use crate::route::{Arrival, OutPort};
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
    pub outcome: Outcome,
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a mut [u8], arrival: Arrival) -> Self {
        Self { bytes, arrival, outcome: Outcome::unsent(Verdict::Held) }
    }

    /// A frame of the outbox, as it is to be sent.
    #[inline]
    pub fn emitted(bytes: &'a mut [u8], arrival: Arrival, out_port: OutPort) -> Self {
        Self { outcome: Outcome::in_place(Verdict::Forwarded, out_port, bytes.len(), 0), bytes, arrival }
    }

    /// The bytes to send of a frame that is `outgoing`.
    #[inline(always)]
    pub fn sent(&self) -> &[u8] {
        self.bytes.get(..self.outcome.len as usize).unwrap_or_default()
    }

    /// How many of the frames fare as the first does: with the same verdict, by the same way out.
    #[inline(always)]
    pub fn run_len(frames: &[Self]) -> usize {
        frames.iter().take_while(|frame| frame.outcome.run_key == frames[0].outcome.run_key).count()
    }

    /// If this very frame is to be sent: where to, and its length without link padding.
    #[inline(always)]
    pub fn outgoing(&self) -> Option<(OutPort, usize)> {
        self.outcome.run_key.is_in_place().then(|| (self.outcome.run_key.out_port(), self.outcome.len as usize))
    }
}

/// The part of an outcome that neighbours in a batch often share, so that they are counted as one run: the way out, the
/// packets, the verdict and "in place", in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RunKey(u32);

impl RunKey {
    const IN_PLACE: u32 = 1 << 31;

    #[inline(always)]
    fn new(verdict: Verdict, out_port: OutPort, packets: u8, in_place: bool) -> Self {
        let code = match verdict {
            Verdict::Forwarded => 0,
            Verdict::Passed => 1,
            Verdict::Answered => 2,
            Verdict::Held => 3,
            Verdict::Dropped(reason) => 4 + reason as u32,
        };
        Self(
            u32::from(out_port.bits())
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
    pub fn out_port(self) -> OutPort {
        OutPort::from_bits(self.0 as u16)
    }

    /// How many packets the verdict is for: the last fragment of a datagram stands for all that were held.
    #[inline(always)]
    pub fn packets(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline(always)]
    pub fn is_in_place(self) -> bool {
        self.0 & Self::IN_PLACE != 0
    }
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub(crate) run_key: RunKey,
    pub(crate) len: u32,
    /// If forwarded, the counter and direction; if dropped, the Service.
    pub(crate) counted_as: u32,
}

impl Outcome {
    #[inline(always)]
    pub(crate) fn unsent(verdict: Verdict) -> Self {
        Self { run_key: RunKey::new(verdict, OutPort::NOWHERE, 1, false), len: 0, counted_as: 0 }
    }

    /// For a frame of a DPDK device that is left to the kernel. Like all that the programs leave to it, it is not counted.
    pub(crate) fn unclaimed() -> Self {
        Self { run_key: RunKey::new(Verdict::Held, OutPort::NOWHERE, 0, false), len: 0, counted_as: 0 }
    }

    #[inline(always)]
    pub fn is_unclaimed(&self) -> bool {
        self.run_key == Self::unclaimed().run_key
    }

    #[inline]
    pub(crate) fn dropped(reason: DropReason, service: ServiceId) -> Self {
        Self { counted_as: service.0.into(), ..Self::unsent(Verdict::Dropped(reason)) }
    }

    #[inline(always)]
    pub(crate) fn in_place(verdict: Verdict, out_port: OutPort, len: usize, counted_as: u32) -> Self {
        Self { run_key: RunKey::new(verdict, out_port, 1, true), len: len as u32, counted_as }
    }

    /// For a packet that leaves as frames of the outbox.
    pub(crate) fn emitted(verdict: Verdict, out_port: OutPort, len: usize, counted_as: u32) -> Self {
        Self { run_key: RunKey::new(verdict, out_port, 1, false), len: len as u32, counted_as }
    }

    pub(crate) fn standing_for(self, packets: u8) -> Self {
        let run_key = self.run_key;
        Self { run_key: RunKey::new(run_key.verdict(), run_key.out_port(), packets, run_key.is_in_place()), ..self }
    }

    #[inline(always)]
    pub fn verdict(&self) -> Verdict {
        self.run_key.verdict()
    }

    /// Where the packet, or its answer, was sent.
    pub fn out_port(&self) -> Option<OutPort> {
        Some(self.run_key.out_port()).filter(|&out_port| out_port != OutPort::NOWHERE)
    }

    /// The counter of a forwarded packet.
    pub fn counter(&self) -> Option<CounterId> {
        (self.verdict() == Verdict::Forwarded).then_some(CounterId(self.counted_as % CounterId::COUNT as u32))
    }

    #[inline(always)]
    pub(crate) fn service(&self) -> ServiceId {
        ServiceId(self.counted_as as u16)
    }

    /// Records that the frame, or one that it gave rise to, could not be sent.
    pub fn fail_to_send(&mut self) {
        let dropped = Self::dropped(DropReason::RingFull, ServiceId::default());
        *self = Self { len: self.len, ..dropped.standing_for(self.run_key.packets()) };
    }
}
