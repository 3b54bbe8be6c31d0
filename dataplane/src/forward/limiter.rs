//! Bounds the resets and ICMP errors that one worker sends, per source and in all (RFC 4443 section 2.4 (f)).

use crate::address::spread;
use crate::clock::Tick;

/// A burst, and what is regained each tick: about 125 a second per source, and 8,000 a second in all.
const PER_SOURCE: (u32, u32) = (128, 32);
const IN_ALL: (u32, u32) = (8192, 2048);
const SOURCES: usize = 4096;

/// Refusals must not use up the errors that path MTU discovery waits for, so each kind has its own allowance.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Refusal = 0,
    TooBig = 1,
}

#[derive(Clone, Copy, Default)]
struct Bucket {
    spent: u32,
    at: Tick,
}

impl Bucket {
    fn has_room(&mut self, now: Tick, (burst, regained): (u32, u32)) -> bool {
        self.spent = self.spent.saturating_sub(now.0.wrapping_sub(self.at.0).saturating_mul(regained));
        self.at = now;
        self.spent < burst
    }
}

pub(super) struct Limiter {
    /// By the source's hash, with that hash. A source that displaces another starts afresh.
    sources: Box<[(u64, [Bucket; 2]); SOURCES]>,
    all: [Bucket; 2],
}

impl Limiter {
    pub fn new() -> Self {
        Self { sources: Box::new([Default::default(); SOURCES]), all: Default::default() }
    }

    /// Whether to answer the source whose secret hash is `source`.
    pub fn allows(&mut self, source: u64, kind: Kind, now: Tick) -> bool {
        let entry = &mut self.sources[spread(source, SOURCES) % SOURCES];
        if entry.0 != source {
            *entry = (source, Default::default());
        }
        let (own, all) = (&mut entry.1[kind as usize], &mut self.all[kind as usize]);
        let allowed = own.has_room(now, PER_SOURCE) && all.has_room(now, IN_ALL);
        own.spent += u32::from(allowed);
        all.spent += u32::from(allowed);
        allowed
    }
}
