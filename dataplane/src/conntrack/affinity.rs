//! `ClientIP` affinity: which backend a client last had, in a fixed table that outlives the process.
//!
//! An entry is two words, and is stored format. The second holds the backend's fingerprint and the tick of the last
//! connection. The first is the key mixed with the second, so an entry torn by a race or a kill matches no client.

use std::sync::atomic::AtomicU64;

use super::word::{Line, load, store};
use crate::address::{mix, spread};
use crate::clock::Tick;

#[derive(Clone, Copy)]
pub(crate) struct Affinity<'t> {
    lines: &'t [Line],
}

/// The key and the value of an entry.
fn read([check, value]: &[AtomicU64; 2]) -> (u64, u64) {
    let value = load(value);
    (load(check) ^ mix(value), value)
}

impl<'t> Affinity<'t> {
    pub fn new(lines: &'t [Line]) -> Self {
        Self { lines }
    }

    fn entries(self, key: u64) -> &'t [[AtomicU64; 2]] {
        self.lines.get(spread(key, self.lines.len())).map_or(&[], |line| line.as_chunks().0)
    }

    /// The fingerprint of the client's backend, if it connected in the last `timeout` ticks.
    pub fn recall(self, key: u64, now: Tick, timeout: u32) -> Option<u32> {
        let (_, value) = self.entries(key).iter().map(read).find(|&(theirs, _)| theirs == key)?;
        (now.since(Tick(value as u32)) <= timeout).then_some((value >> 32) as u32)
    }

    /// Replaces the client's entry, else an empty one, else the oldest in its line.
    pub fn remember(self, key: u64, fingerprint: u32, now: Tick) {
        let rank = |entry: &&[AtomicU64; 2]| {
            let (theirs, value) = read(entry);
            (theirs == key, value == 0, now.since(Tick(value as u32)))
        };
        if let Some([check, stored]) = self.entries(key).iter().max_by_key(rank) {
            let value = u64::from(fingerprint) << 32 | u64::from(now.0);
            store(stored, value);
            store(check, key ^ mix(value));
        }
    }

    pub fn import(self, old: Affinity<'_>) {
        for (key, value) in old.lines.as_flattened().as_chunks().0.iter().map(read).filter(|&(_, value)| value != 0) {
            self.remember(key, (value >> 32) as u32, Tick(value as u32));
        }
    }
}
