//! Samples of the packets that the programs carry. `bpf/carry/samples.h` has the same layouts.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use causeway_dataplane::layout::{MAX_SNAP, SAMPLING_LOST, SAMPLING_SNAP, SAMPLING_UNTIL};
use causeway_dataplane::{LinkId, Memory};
use libbpf_rs::{RingBuffer, RingBufferBuilder};

use super::object::Loaded;
use crate::Mapping;
use crate::lines::Lines;

pub(super) const RING_BYTES: u32 = 4 << 20;
/// Enough for every header that a carried packet can have.
const LEAST_SNAP: usize = 128;

/// `struct sample`, up to the frame that came.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Head {
    time: u64,
    length: u32,
    segments: u32,
    links: [u16; 2],
    after_length: u16,
    after: [[u8; 2]; 41],
}

/// One carried packet.
pub(crate) struct Carried {
    /// By the monotonic clock.
    pub time: Duration,
    pub length: usize,
    pub segments: u32,
    /// Where it came in, and where it left.
    pub links: [LinkId; 2],
    /// The start of the frame as it came, and as it left.
    pub frames: [Vec<u8>; 2],
}

impl Carried {
    fn read(bytes: &[u8]) -> Option<Self> {
        let (head, before) = bytes.split_at_checked(size_of::<Head>())?;
        let Head { time, length, segments, links, after_length, after } = bytemuck::pod_read_unaligned(head);
        let changed = after.as_flattened().get(..after_length.into())?;
        let frames = [before.to_vec(), [changed, before.get(changed.len()..)?].concat()];
        let (time, length, links) = (Duration::from_nanos(time), length as usize, links.map(LinkId::from_bits));
        Some(Self { time, length, segments, links, frames })
    }
}

pub struct Samples {
    sampling: Mapping,
    ring: RingBuffer<'static>,
    taken: Rc<RefCell<Vec<Carried>>>,
}

impl Samples {
    pub(super) fn new(loaded: &Loaded) -> libbpf_rs::Result<Self> {
        let (map, taken, mut ring) =
            (loaded.map("samples")?, Rc::<RefCell<Vec<_>>>::default(), RingBufferBuilder::new());
        let sink = taken.clone();
        ring.add(&map, move |bytes| {
            sink.borrow_mut().extend(Carried::read(bytes));
            0
        })?;
        Ok(Self { sampling: Lines::of(loaded.map("sampling")?)?.memory()?, ring: ring.build()?, taken })
    }

    /// Has the programs copy `snap` bytes of each packet, until this time by the monotonic clock.
    pub(crate) fn want(&self, snap: usize, until: Duration) {
        self.sampling.words()[SAMPLING_SNAP].store(snap.clamp(LEAST_SNAP, MAX_SNAP) as u64, Ordering::SeqCst);
        self.sampling.words()[SAMPLING_UNTIL].store(until.as_nanos() as u64, Ordering::SeqCst);
    }

    /// The oldest samples, and how many the ring has had no room for since the last call.
    pub(crate) fn take(&self, most: usize) -> (Vec<Carried>, u64) {
        self.ring.consume_raw_n(most);
        (self.taken.take(), self.sampling.words()[SAMPLING_LOST].swap(0, Ordering::SeqCst))
    }
}
