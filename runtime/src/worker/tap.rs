//! Samples of live packets, for `dpctl trace` and `dpctl capture`. A slow reader loses samples, never packets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use causeway_dataplane::spec::ServiceName;
use causeway_dataplane::{Abandoned, Frame, LinkId, Outbox, Summary, Tables, Verdict, inspect};
use crossbeam::queue::ArrayQueue;

use super::monotonic;
use crate::port::BATCH;
use crate::steering::Samples;
use causeway_dataplane::layout::MAX_SNAP;

/// A tap's buffers together stay within this.
const TAP_BYTES: usize = 16 << 20;
const MAX_SAMPLES: usize = 8192;
/// The programs' samples that are relayed in one step.
const RELAYED: usize = 128;
/// How long the programs go on sampling after the last such step.
const SAMPLING_LEASE: Duration = Duration::from_secs(2);

/// What a worker or the programs saw of one packet.
#[derive(Clone, Copy, Debug)]
pub struct Seen {
    pub time: SystemTime,
    /// `None` if the programs carried it.
    pub worker: Option<usize>,
    /// More than one for a GSO packet.
    pub segments: u32,
    pub link: LinkId,
    pub out_link: Option<LinkId>,
    pub verdict: Verdict,
    /// The frame that came, and its length.
    pub before: (Option<Summary>, usize),
    /// The first frame that left for it, and its length; zero if none did.
    pub after: (Option<Summary>, usize),
}

impl Seen {
    /// The Service whose frontend the packet came to, or left from.
    pub fn service<'t>(&self, tables: &'t Tables) -> Option<&'t ServiceName> {
        let to = |summary: Summary| match summary.quotes {
            Some((protocol, source, _)) => tables.service_at(protocol, source),
            None => tables.service_at(summary.protocol?, summary.destination),
        };
        let from = |summary: Summary| match summary.quotes {
            Some((protocol, _, destination)) => tables.service_at(protocol, destination),
            None => tables.service_at(summary.protocol?, summary.source),
        };
        self.before.0.and_then(to).or_else(|| self.after.0.and_then(from))
    }
}

/// One packet, with the start of its frames.
pub struct Sample<'a> {
    pub seen: Seen,
    pub before: &'a [u8],
    pub after: &'a [u8],
}

type Filter = dyn Fn(&Seen, &Tables) -> bool + Send + Sync;
type Buffers = [Vec<u8>; 2];

/// One reader's queue of samples. All its memory is allocated up front.
pub struct Tap {
    filter: Box<Filter>,
    snap: usize,
    empty: ArrayQueue<Buffers>,
    full: ArrayQueue<(Seen, Buffers)>,
    lost: AtomicU64,
}

impl Tap {
    /// Keeps the first `snap` bytes of the packets that `filter` selects. That runs on the workers, for every packet.
    pub fn new(snap: usize, filter: impl Fn(&Seen, &Tables) -> bool + Send + Sync + 'static) -> Self {
        let snap = snap.min(MAX_SNAP);
        let samples = (TAP_BYTES / 2 / snap.max(1)).min(MAX_SAMPLES);
        let empty = ArrayQueue::new(samples);
        (0..samples).for_each(|_| drop(empty.push([Vec::with_capacity(snap), Vec::with_capacity(snap)])));
        Self { filter: Box::new(filter), snap, empty, full: ArrayQueue::new(samples), lost: AtomicU64::new(0) }
    }

    /// Shows the oldest sample to `read`, and frees its place.
    pub fn take<T>(&self, read: impl FnOnce(Sample<'_>) -> T) -> Option<T> {
        let (seen, buffers) = self.full.pop()?;
        let value = read(Sample { seen, before: &buffers[0], after: &buffers[1] });
        self.empty.force_push(buffers);
        Some(value)
    }

    /// The samples for which there was no place.
    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::SeqCst)
    }

    fn offer(&self, seen: &Seen, tables: &Tables, frames: [&[u8]; 2]) {
        if !(self.filter)(seen, tables) {
            return;
        }
        let Some(mut buffers) = self.empty.pop() else {
            self.lost.fetch_add(1, Ordering::SeqCst);
            return;
        };
        for (buffer, frame) in buffers.iter_mut().zip(frames) {
            buffer.clear();
            buffer.extend_from_slice(frame.get(..self.snap).unwrap_or(frame));
        }
        self.full.force_push((*seen, buffers));
    }
}

/// Offers the taps a few of the packets that the programs have carried, and says whether more are waiting.
///
/// The programs sample for as long as this is called with any tap.
pub fn relay_carried(samples: &Samples, taps: &[Arc<Tap>], tables: &Tables) -> bool {
    let (now, wall_clock, snap) = (monotonic(), SystemTime::now(), taps.iter().map(|tap| tap.snap).max());
    samples.want(snap.unwrap_or(0), snap.map_or(Duration::ZERO, |_| now + SAMPLING_LEASE));
    let (taken, lost) = samples.take(RELAYED);
    taps.iter().for_each(|tap| _ = tap.lost.fetch_add(lost, Ordering::SeqCst));
    for packet in &taken {
        let [before, after] = &packet.frames;
        let seen = Seen {
            time: wall_clock - now.saturating_sub(packet.time),
            worker: None,
            segments: packet.segments,
            link: packet.links[0],
            out_link: Some(packet.links[1]),
            verdict: Verdict::Forwarded,
            before: (inspect(before), packet.length),
            after: (inspect(after), packet.length),
        };
        taps.iter().for_each(|tap| tap.offer(&seen, tables, [before, after]));
    }
    taken.len() == RELAYED
}

/// A worker's copy of a batch as it arrived.
pub(super) struct Sampler {
    worker: usize,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Sampler {
    pub fn new(worker: usize, batch_bytes: usize) -> Self {
        Self { worker, bytes: Vec::with_capacity(batch_bytes), ends: Vec::with_capacity(BATCH) }
    }

    pub fn remember(&mut self, frames: &[Frame<'_>]) {
        self.bytes.clear();
        self.ends.clear();
        for frame in frames {
            self.bytes.extend_from_slice(frame.bytes);
            self.ends.push(self.bytes.len());
        }
    }

    /// These have no bytes to show: each was sampled when it was held.
    pub fn offer_abandoned<'a>(
        &self,
        taps: &[Arc<Tap>],
        tables: &Tables,
        datagrams: impl Iterator<Item = &'a Abandoned>,
    ) {
        for datagram in datagrams {
            let seen = Seen {
                time: SystemTime::now(),
                worker: Some(self.worker),
                segments: 1,
                link: datagram.link,
                out_link: None,
                verdict: Verdict::Dropped(datagram.reason),
                before: (datagram.summary, datagram.bytes),
                after: (None, 0),
            };
            taps.iter().for_each(|tap| tap.offer(&seen, tables, [&[], &[]]));
        }
    }

    pub fn offer(&self, taps: &[Arc<Tap>], tables: &Tables, frames: &[Frame<'_>], outbox: &Outbox) {
        let (time, mut start) = (SystemTime::now(), 0);
        for (position, (frame, &end)) in frames.iter().zip(&self.ends).enumerate() {
            let before = self.bytes.get(std::mem::replace(&mut start, end)..end).unwrap_or_default();
            if frame.outcome.is_unclaimed() {
                continue;
            }
            let out_port = frame.outcome.out_port();
            let own = frame.outgoing().and_then(|(_, len)| frame.bytes.get(..len));
            let emitted =
                || outbox.iter().find(|&(cause, ..)| cause == position && out_port.is_some()).map(|(.., bytes)| bytes);
            let after = own.or_else(emitted).unwrap_or_default();
            let seen = Seen {
                time,
                worker: Some(self.worker),
                segments: 1,
                link: frame.arrival.link(),
                out_link: out_port.map(|out_port| out_port.link()),
                verdict: frame.outcome.verdict(),
                before: (inspect(before), before.len()),
                after: (inspect(after), after.len()),
            };
            taps.iter().for_each(|tap| tap.offer(&seen, tables, [before, after]));
        }
    }
}
