//! The least that a stateful NAT can cost here: hash, read two dependent cache lines, rewrite and patch. It parses and
//! checks nothing.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use causeway_dataplane::{MAX_BATCH, Memory, prefetch};
use causeway_runtime::Mapping;

use crate::rig::{SLICE, memory};
use crate::workload::mix;

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Header {
    addresses: u64,
    ports: u32,
    checksums: [u16; 2],
}

/// The words of an entry.
const KEY: usize = 0;
const ADDRESSES: usize = 1;
const PORTS: usize = 2;
const DELTAS: usize = 3;
const NEXT: usize = 4;

pub struct Floor {
    memory: Mapping,
    entries: usize,
    random: u64,
}

impl Floor {
    pub fn new(entries: u32) -> Self {
        let memory = memory(entries as usize * 64).expect("memory for the floor's table");
        (0..).zip(memory.words()).for_each(|(n, word)| word.store(mix(n) % u64::from(entries), Relaxed));
        Self { memory, entries: entries as usize, random: 0 }
    }

    /// The nanoseconds per packet of one slice.
    pub fn slice(&mut self) -> f64 {
        let table = &self.memory.words().as_chunks().0[..self.entries];
        let (mut batch, mut timed) = ([Header::default(); MAX_BATCH], Duration::ZERO);
        for _ in 0..SLICE as usize / MAX_BATCH {
            for header in &mut batch {
                self.random += 1;
                (header.addresses, header.ports) = (mix(self.random), self.random as u32);
            }
            let started = Instant::now();
            black_box(translate(table, black_box(&mut batch)));
            timed += started.elapsed();
        }
        timed.as_nanos() as f64 / f64::from(SLICE)
    }
}

#[inline(never)]
fn translate(table: &[[AtomicU64; 8]], batch: &mut [Header; MAX_BATCH]) -> u64 {
    let mut entries = [&table[0]; MAX_BATCH];
    for (header, entry) in batch.iter().zip(&mut entries) {
        let product = u128::from(header.addresses ^ 0x9e37_79b9_7f4a_7c15)
            * u128::from(u64::from(header.ports) ^ 0xd6e8_feb8_6659_fd93);
        let hash = (product ^ product >> 64) as u32;
        *entry = &table[((u64::from(hash) * table.len() as u64) >> 32) as usize];
        prefetch(*entry);
    }
    for entry in &mut entries {
        *entry = &table[entry[NEXT].load(Relaxed) as usize];
        prefetch(*entry);
    }
    let mut differences = 0;
    for (header, entry) in batch.iter_mut().zip(entries) {
        let (ports, deltas) = (entry[PORTS].load(Relaxed), entry[DELTAS].load(Relaxed));
        differences |= entry[KEY].load(Relaxed) ^ header.addresses | ports >> 32 ^ u64::from(header.ports);
        (header.addresses, header.ports) = (entry[ADDRESSES].load(Relaxed), ports as u32);
        for (checksum, delta) in header.checksums.iter_mut().zip([deltas as u16, (deltas >> 16) as u16]) {
            let (sum, carry) = checksum.overflowing_add(delta);
            *checksum = sum + u16::from(carry);
        }
    }
    differences
}
