//! What the programs tell of the packets that they carry, and of those that they hand to a worker instead.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::conntrack::{CounterId, Memory};
use crate::counters::{Tally, Traffic};
use crate::layout::*;
use crate::route::LinkId;

/// The programs' counts. They only add, so a reader needs no order among them.
pub struct CarriedCounts {
    stripes: Box<dyn Memory>,
    chunks: [OnceLock<Box<dyn Memory>>; CHUNKS],
}

fn entry(words: &[AtomicU64], at: usize) -> [u64; 4] {
    std::array::from_fn(|n| words.get(at + n).map_or(0, |count| count.load(Ordering::Relaxed)))
}

impl CarriedCounts {
    pub fn new(stripes: Box<dyn Memory>) -> Self {
        Self { stripes, chunks: Default::default() }
    }

    /// The first chunk that this many counters need and that has no memory yet.
    pub fn missing_chunk(&self, counters: usize) -> Option<usize> {
        let needed = counters.saturating_sub(STRIPED_COUNTERS).div_ceil(CHUNK_COUNTERS);
        self.chunks.iter().take(needed).position(|chunk| chunk.get().is_none())
    }

    pub fn set_chunk(&self, chunk: usize, memory: Box<dyn Memory>) {
        self.chunks[chunk].get_or_init(|| memory);
    }

    fn striped(&self, at: usize) -> [u64; 4] {
        let stripes = self.stripes.words().chunks_exact(STRIPE_WORDS).map(|stripe| entry(stripe, at));
        stripes.fold([0; 4], |sum, more| std::array::from_fn(|n| sum[n].wrapping_add(more[n])))
    }

    pub fn link(&self, link: LinkId) -> Tally {
        let [forwarded, bytes, sent_packets, sent_bytes] = self.striped(4 * usize::from(link.0));
        Tally { forwarded, bytes, sent_packets, sent_bytes, ..Tally::default() }
    }

    /// The sum over all links, past and present.
    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        (0..LinkId::COUNT as u16).for_each(|link| total += self.link(LinkId(link)));
        total
    }

    pub(crate) fn traffic(&self, counter: CounterId) -> Traffic {
        let counts = match (counter.0 as usize).checked_sub(STRIPED_COUNTERS) {
            None => self.striped(STRIPE_COUNTERS + 4 * counter.0 as usize),
            Some(at) => {
                let chunk = self.chunks[at / CHUNK_COUNTERS].get();
                entry(chunk.map_or(&[], |chunk| chunk.words()), 4 * (at % CHUNK_COUNTERS))
            }
        };
        Traffic { packets: [counts[0], counts[2]], bytes: [counts[1], counts[3]], flows_created: 0 }
    }
}

/// What the programs know of the packets that are with the workers.
///
/// It keeps a UDP flow in order: while one of its datagrams is with a worker, the programs send the next there too. And
/// it keeps a flood from filling the rings: in one round, one link and destination gets only so many packets with no flow.
pub struct Holds(pub Box<dyn Memory>);

impl Holds {
    /// Tells the programs that a worker has emptied its rings, or has taken as much as they can hold.
    #[inline]
    pub fn finish_round(&self) {
        if let Some(round) = self.0.words().get(HOLDS_ROUND) {
            // Only the change matters, so workers may race, and nothing is published through it.
            round.store(round.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
        }
    }

    /// Tells the programs that a worker is running. The word is written seldom, since all workers share its line.
    #[inline]
    pub fn note_alive(&self, now: std::time::Duration) {
        let now = now.as_nanos() as u64;
        // Any worker's time will do, and nothing is published through it.
        let is_old = |word: &&AtomicU64| now.saturating_sub(word.load(Ordering::Relaxed)) > STALLED_NANOS / 8;
        self.0.words().get(HOLDS_ALIVE_AT).filter(is_old).inspect(|word| word.store(now, Ordering::Relaxed));
    }

    /// Tells the programs that a datagram with this hash has left its worker.
    #[inline]
    pub(crate) fn release(&self, hash: u64) {
        let is_pending = |hold: u64| (hold ^ hash) & HOLD_TAG == 0 && hold & HOLD_PENDING != 0;
        if let Some(word) = self.0.words().get((hash >> 32) as usize % HOLDS) {
            let released = |hold| is_pending(hold).then(|| hold - placed(1, HOLD_PENDING));
            word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, released).ok();
        }
    }
}
