//! Hands out records, and decides who gives way when there are none left.

use std::ops::Range;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering};

use super::events::Ending;
use super::meta::{Direction, Flags, Life, Meta};
use super::phase::Lifetimes;
use super::storage::TableSize;
use super::table::{Entry, Flows};
use super::word::{Line, load, store, update};
use crate::address::{Addr, Tuple, mix, spread};
use crate::clock::Tick;
use crate::layout::RECORD_PORTS;

/// Flows are counted per frontend, or per client for egress, in this many hashed shares.
const SHARES: usize = 1 << 14;
/// How many records one new flow looks at for a victim.
const EVICTION_SCAN: usize = 32;
/// How many victims one new flow may lose to other workers.
const EVICTION_ATTEMPTS: usize = 8;
/// How far ahead of the hand a record's buckets are fetched.
const EVICTION_LEAD: usize = 4;
const END: u32 = u32::MAX;

/// A range of records: those never used, and a stack of those given back, each of which names the one below it.
#[repr(align(64))]
struct Pool {
    range: Range<u32>,
    unused_from: AtomicU64,
    /// The top record, and above it a count of changes, so that a stale number is never installed.
    top: AtomicU64,
}

impl Pool {
    fn new(range: Range<usize>) -> Self {
        let range = range.start as u32..range.end as u32;
        Self { unused_from: AtomicU64::new(range.start.into()), top: AtomicU64::new(END.into()), range }
    }

    #[inline]
    fn with_top(old: u64, id: u32) -> u64 {
        (old >> 32).wrapping_add(1) << 32 | u64::from(id)
    }

    #[inline(always)]
    fn take(&self, records: &[Line]) -> Option<u32> {
        let below = |top: u64| Some(Self::with_top(top, load(&records.get(top as u32 as usize)?[RECORD_PORTS]) as u32));
        let unused = |from: u64| (from < self.range.end.into()).then_some(from + 1);
        update(&self.top, below).or_else(|| update(&self.unused_from, unused)).map(|word| word as u32)
    }

    #[inline]
    fn give(&self, id: u32, records: &[Line]) {
        update(&self.top, |top| {
            store(&records.get(id as usize)?[RECORD_PORTS], top);
            Some(Self::with_top(top, id))
        });
    }
}

/// The bookkeeping of a table. None of it is stored.
pub(super) struct Room {
    ordinary: Pool,
    reserve: Pool,
    shares: Box<[AtomicI32]>,
    /// Where the search for a victim goes on. Workers that race for it only look at some records twice.
    hand: AtomicU64,
    pub evicted: AtomicU64,
}

#[inline(always)]
pub(super) fn share_of(forward: &Tuple, meta: Meta) -> usize {
    let (Addr(address), port) =
        if meta.has(Flags::EGRESS) { (forward.src, 0) } else { (forward.dst, forward.dst_port) };
    let word = mix((address >> 64) as u64) ^ address as u64 ^ u64::from(port) << 48;
    spread((word ^ word >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15), SHARES) % SHARES
}

#[inline(always)]
fn share_of_entry(entry: &Entry, v6: bool) -> usize {
    share_of(&Tuple::from_wire(&entry.wires[0], v6, entry.meta.protocol()), entry.meta)
}

impl Room {
    pub fn new(size: TableSize) -> Self {
        Self {
            ordinary: Pool::new(0..size.max_flows),
            reserve: Pool::new(size.max_flows..size.records),
            shares: bytemuck::zeroed_slice_box(SHARES),
            hand: AtomicU64::new(0),
            evicted: AtomicU64::new(0),
        }
    }

    #[inline(always)]
    fn pool_of(&self, id: u32) -> &Pool {
        if self.ordinary.range.contains(&id) { &self.ordinary } else { &self.reserve }
    }

    #[inline(always)]
    pub fn count(&self, entry: &Entry, v6: bool, change: i32) {
        if let Some(share) = self.shares.get(share_of_entry(entry, v6)) {
            // A statistic: nothing is published through it.
            share.fetch_add(change, Ordering::Relaxed);
        }
    }

    pub fn live(&self) -> usize {
        self.shares.iter().map(|share| i64::from(share.load(Ordering::SeqCst))).sum::<i64>().max(0) as usize
    }

    /// The records that have ever been used.
    pub fn used(&self) -> [Range<u32>; 2] {
        [&self.ordinary, &self.reserve].map(|pool| pool.range.start..load(&pool.unused_from) as u32)
    }

    /// Whether a share holds so few flows that it cannot be what filled the table.
    #[inline]
    fn is_small(&self, share: usize) -> bool {
        let held = self.shares.get(share).map_or(0, |share| share.load(Ordering::SeqCst));
        i64::from(held) < self.reserve.range.len() as i64 / 4
    }
}

impl Flows<'_> {
    #[inline]
    pub(super) fn release(&self, id: u32) {
        self.room.pool_of(id).give(id, self.records);
    }

    /// Marks a recovered record as in use, and frees those skipped since the last. Calls must come in rising order.
    #[inline(always)]
    pub(super) fn keep(&self, id: u32, share: usize) {
        if let Some(share) = self.room.shares.get(share) {
            // With one writer a load and a store will do, and a swap would wait for every store before it.
            share.store(share.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        }
        let pool = self.room.pool_of(id);
        (load(&pool.unused_from) as u32..id).for_each(|skipped| pool.give(skipped, self.records));
        store(&pool.unused_from, u64::from(id) + 1);
    }

    /// A record that no flow has, without evicting one.
    pub(super) fn take_any(&self) -> Option<u32> {
        self.room.ordinary.take(self.records).or_else(|| self.room.reserve.take(self.records))
    }

    /// A record for a new flow: a free one, else that of a flow that matters less, else one from the reserve.
    #[inline(always)]
    pub fn claim(&self, forward: &Tuple, meta: Meta, now: Tick, lifetimes: &Lifetimes) -> Option<u32> {
        if meta.is_v6() && !self.takes_ipv6 {
            return None;
        }
        let room = self.room;
        if let Some(id) = room.ordinary.take(self.records) {
            // The coming flows get the record on top of the stack or, with none there, the unused ones in order.
            let top = load(&room.ordinary.top) as u32;
            self.prefetch_record(if top == END { id + 4 } else { top }, meta.is_v6());
            return Some(id);
        }
        let share = share_of(forward, meta);
        self.evict(share, now, lifetimes).or_else(|| room.is_small(share).then(|| room.reserve.take(self.records))?)
    }

    /// Whether `claim` would find a record, as far as can be told without taking one. A flow that still has
    /// `forward` is about to end, and leaves its own.
    pub fn has_room(&self, forward: &Tuple, meta: Meta, now: Tick, lifetimes: &Lifetimes) -> bool {
        let has_free = |pool: &Pool| load(&pool.top) as u32 != END || load(&pool.unused_from) < pool.range.end.into();
        let share = share_of(forward, meta);
        (self.takes_ipv6 || !meta.is_v6())
            && (has_free(&self.room.ordinary)
                || self.find(forward).is_some()
                || self.room.is_small(share) && has_free(&self.room.reserve)
                || self.victim(share, now, lifetimes).0.is_some())
    }

    /// A record's entry. It may be torn, unless its first word is found unchanged afterwards, as `unlink` requires.
    #[inline(always)]
    pub(super) fn peek(&self, id: u32) -> Option<Entry> {
        let record = self.record(id)?;
        let meta = record.meta();
        let (forward, reply) = record.wire_tuples(meta.is_v6() && meta.is(Life::Live), Direction::Forward);
        Some(self.entry(id, meta, [forward, reply], meta.is_v6()))
    }

    #[inline(never)]
    fn evict(&self, share: usize, now: Tick, lifetimes: &Lifetimes) -> Option<u32> {
        for _ in 0..EVICTION_ATTEMPTS {
            let victim = self.next_victim(share, now, lifetimes)?;
            if self.unlink(&victim, Ending::Evicted) {
                // A statistic: nothing is published through it.
                self.room.evicted.fetch_add(1, Ordering::Relaxed);
                return Some(victim.id);
            }
        }
        None
    }

    /// Finds a victim and moves the hand past it.
    #[inline]
    fn next_victim(&self, share: usize, now: Tick, lifetimes: &Lifetimes) -> Option<Entry> {
        let (victim, hand) = self.victim(share, now, lifetimes);
        store(&self.room.hand, hand as u64);
        self.prefetch_record((hand + 2 * EVICTION_LEAD) as u32, false);
        if let Some(coming) = self.peek((hand + EVICTION_LEAD) as u32) {
            coming.hashes.iter().for_each(|&hash| self.index.prefetch_home_of(hash));
        }
        victim
    }

    /// The next flow that is expired, over, or unproven, and where the search ended.
    ///
    /// The unproven flows of a small share go last, so that a flood at one Service does not cut off others' handshakes.
    #[inline(always)]
    fn victim(&self, share: usize, now: Tick, lifetimes: &Lifetimes) -> (Option<Entry>, usize) {
        let len = self.room.ordinary.range.len();
        let mut hand = load(&self.room.hand) as usize;
        let mut last_resort = None;
        for _ in 0..EVICTION_SCAN.min(len) {
            let id = hand as u32;
            hand = if hand + 1 < len { hand + 1 } else { 0 };
            let Some(meta) = self.record(id).map(|record| record.meta()) else { continue };
            let spent = meta.phase().is_over() || lifetimes.is_expired(meta, now);
            if !meta.is(Life::Live) || !spent && !meta.phase().is_unproven() {
                continue;
            }
            let Some(flow) = self.peek(id).filter(|flow| flow.meta == meta) else { continue };
            let theirs = share_of_entry(&flow, meta.is_v6());
            if spent || !self.room.is_small(theirs) {
                return (Some(flow), hand);
            }
            if self.room.is_small(share) {
                last_resort = last_resort.or(Some(flow));
            }
        }
        (last_resort, hand)
    }
}
