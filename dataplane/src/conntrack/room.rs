//! Hands out records, and takes them from unproven flows when there are none left.

use std::ops::Range;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};

use super::events::Ending;
use super::fairness::{Found, Hand, Offer, Party, Places};
use super::lifetimes::Lifetimes;
use super::meta::{Direction, Life, Meta};
use super::storage::TableSize;
use super::table::{Entry, Flows};
use super::word::{Line, load, store, update};
use crate::address::Tuple;
use crate::clock::Tick;
use crate::layout::RECORD_PORTS;

/// How many victims one new flow may lose to other workers.
const EVICTION_ATTEMPTS: usize = 8;
/// How far ahead of the hand a record's buckets are fetched.
const EVICTION_LEAD: u32 = 4;
const END: u32 = u32::MAX;

/// A range of records: those never used, and a stack of those given back, each of which names the one below it.
#[repr(align(64))]
struct Pool {
    range: Range<u32>,
    unused_from: AtomicU64,
    /// The top record, and above it a count of changes, so that a stale number is never installed.
    top: AtomicU64,
    /// A statistic: nothing is published through it.
    live: AtomicI64,
    hand: Hand,
}

impl Pool {
    fn new(range: Range<usize>) -> Self {
        let range = range.start as u32..range.end as u32;
        let (unused_from, top) = (AtomicU64::new(range.start.into()), AtomicU64::new(END.into()));
        Self { unused_from, top, range, live: AtomicI64::new(0), hand: Hand::default() }
    }

    fn has_free(&self) -> bool {
        load(&self.top) as u32 != END || load(&self.unused_from) < self.range.end.into()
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
    /// The ordinary records, and two reserves.
    pools: [Pool; 3],
    pub evicted: AtomicU64,
}

impl Room {
    pub fn new(TableSize { max_flows, records, .. }: TableSize) -> Self {
        let middle = max_flows.midpoint(records);
        Self { pools: [0..max_flows, max_flows..middle, middle..records].map(Pool::new), evicted: AtomicU64::new(0) }
    }

    #[inline(always)]
    fn pool_of(&self, id: u32) -> &Pool {
        let [ordinary, first, last] = &self.pools;
        if id < ordinary.range.end {
            ordinary
        } else if id < first.range.end {
            first
        } else {
            last
        }
    }

    #[inline(always)]
    pub fn count(&self, id: u32, change: i64) {
        self.pool_of(id).live.fetch_add(change, Ordering::Relaxed);
    }

    pub fn live(&self) -> usize {
        self.pools.iter().map(|pool| pool.live.load(Ordering::SeqCst)).sum::<i64>().max(0) as usize
    }

    /// The records that have ever been used.
    pub fn used(&self) -> [Range<u32>; 3] {
        self.pools.each_ref().map(|pool| pool.range.start..load(&pool.unused_from) as u32)
    }
}

/// A flow whose record another may have.
#[derive(Clone, Copy)]
struct Victim {
    id: u32,
    meta: Meta,
    is_spent: bool,
}

/// A pool's records, as a new flow sees them.
struct Records<'a> {
    flows: &'a Flows<'a>,
    pool: &'a Pool,
    lifetimes: &'a Lifetimes,
    now: Tick,
}

impl Places for Records<'_> {
    type Place = Victim;
    const CHOICE: u32 = 2;

    #[inline]
    fn len(&self) -> u32 {
        self.pool.range.len() as u32
    }

    #[inline]
    fn offer(&self, position: u32) -> Offer<Victim> {
        let id = self.pool.range.start + position;
        let Some(meta) = self.flows.record(id).map(|it| it.meta()).filter(|meta| meta.is(Life::Live)) else {
            return Offer::Nothing;
        };
        if self.lifetimes.is_spent(meta, self.now) {
            return Offer::Spent(Victim { id, meta, is_spent: true });
        }
        let holder = meta.phase().is_unproven().then(|| self.holder(position)).flatten();
        holder.map_or(Offer::Nothing, |party| Offer::Unproven(Victim { id, meta, is_spent: false }, party, meta))
    }

    #[inline]
    fn holder(&self, position: u32) -> Option<Party> {
        let record = self.flows.record(self.pool.range.start + position)?;
        let meta = Some(record.meta()).filter(|meta| meta.is(Life::Live))?;
        let (forward, _) = record.wire_tuples(meta.is_v6(), Direction::Forward);
        Some(Party::new(self.flows.key, &Tuple::from_wire(&forward, meta.is_v6(), meta.protocol()), meta.flags()))
    }
}

enum Source<'a> {
    Free(&'a Pool),
    Taken(Victim),
}

/// A record for a new flow.
struct Claim {
    id: u32,
    /// The forward tuple of the unproven flow that gave it up.
    taken_from: Option<Tuple>,
}

impl<'t> Flows<'t> {
    #[inline]
    pub(super) fn release(&self, id: u32) {
        self.room.pool_of(id).give(id, self.records);
    }

    /// Marks a recovered record as in use, and frees those skipped since the last. Calls must come in rising order.
    #[inline(always)]
    pub(super) fn keep(&self, id: u32) {
        let pool = self.room.pool_of(id);
        // No worker runs yet, so a load and a store will do. A swap would wait for every store before it.
        pool.live.store(pool.live.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        (load(&pool.unused_from) as u32..id).for_each(|skipped| pool.give(skipped, self.records));
        store(&pool.unused_from, u64::from(id) + 1);
    }

    /// A record that no flow has, without evicting one.
    pub(super) fn take_any(&self) -> Option<u32> {
        self.room.pools.iter().find_map(|pool| pool.take(self.records))
    }

    /// A record for a new flow: a free one, else that of a flow that matters less, else one from a reserve.
    /// `gave_way` is shown the forward tuple of an unproven flow that loses its record.
    #[inline(always)]
    pub fn claim(
        &self,
        forward: &Tuple,
        meta: Meta,
        now: Tick,
        lifetimes: &Lifetimes,
        gave_way: impl FnOnce(&Tuple),
    ) -> Option<u32> {
        if meta.is_v6() && !self.takes_ipv6 {
            return None;
        }
        let ordinary = &self.room.pools[0];
        if let Some(id) = ordinary.take(self.records) {
            // The coming flows get the record on top of the stack or, with none there, the unused ones in order.
            let top = load(&ordinary.top) as u32;
            self.prefetch_record(if top == END { id + 4 } else { top }, meta.is_v6());
            return Some(id);
        }
        let Claim { id, taken_from } =
            self.claim_when_full(Party::new(self.key, forward, meta.flags()), now, lifetimes)?;
        taken_from.inspect(gave_way);
        Some(id)
    }

    /// Whether `claim` would find a record, as far as can be told without taking one. A flow that still has
    /// `forward` is about to end, and leaves its own.
    pub fn has_room(&self, forward: &Tuple, meta: Meta, now: Tick, lifetimes: &Lifetimes) -> bool {
        let newcomer = Party::new(self.key, forward, meta.flags());
        (self.takes_ipv6 || !meta.is_v6())
            && (self.find(forward).is_some() || self.source(newcomer, now, lifetimes, true).is_some())
    }

    #[inline(never)]
    fn claim_when_full(&self, newcomer: Party, now: Tick, lifetimes: &Lifetimes) -> Option<Claim> {
        for _ in 0..EVICTION_ATTEMPTS {
            let claim = match self.source(newcomer, now, lifetimes, false)? {
                Source::Free(pool) => pool.take(self.records).map(|id| Claim { id, taken_from: None }),
                Source::Taken(victim) => self.evict(victim),
            };
            if claim.is_some() {
                return claim;
            }
        }
        None
    }

    #[inline(always)]
    fn source(&self, newcomer: Party, now: Tick, lifetimes: &Lifetimes, dry_run: bool) -> Option<Source<'t>> {
        let (pools, mut last_resort) = (&self.room.pools, None);
        let records = |pool| Records { flows: self, pool, lifetimes, now };
        for (n, pool) in pools.iter().enumerate() {
            if n > 0 && !newcomer.may_have(&records(pool), n + 1 == pools.len(), &records(&pools[0])) {
                continue;
            }
            if pool.has_free() {
                return Some(Source::Free(pool));
            }
            let copy = dry_run.then(|| pool.hand.copy());
            match copy.as_ref().unwrap_or(&pool.hand).search(&records(pool), newcomer, now) {
                Some(Found::Due(victim)) => return Some(Source::Taken(victim)),
                Some(Found::LastResort(victim)) => last_resort = last_resort.or(Some(victim)),
                None => {}
            }
        }
        last_resort.map(Source::Taken)
    }

    #[inline(always)]
    fn evict(&self, Victim { id, meta, is_spent }: Victim) -> Option<Claim> {
        self.prefetch_record(id + 2 * EVICTION_LEAD, false);
        if let Some(coming) = self.peek(id + EVICTION_LEAD) {
            coming.hashes.iter().for_each(|&hash| self.index.prefetch_home_of(hash));
        }
        let entry = self.peek(id).filter(|entry| entry.meta == meta && self.unlink(entry, Ending::Evicted))?;
        // A statistic: nothing is published through it.
        self.room.evicted.fetch_add(1, Ordering::Relaxed);
        Some(Claim { id, taken_from: (!is_spent).then(|| entry.tuple(Direction::Forward)) })
    }

    /// A record's entry. It may be torn, unless its first word is found unchanged afterwards, as `unlink` requires.
    #[inline(always)]
    pub(super) fn peek(&self, id: u32) -> Option<Entry> {
        let record = self.record(id)?;
        let meta = record.meta();
        let (forward, reply) = record.wire_tuples(meta.is_v6() && meta.is(Life::Live), Direction::Forward);
        Some(self.entry(id, meta, [forward, reply], meta.is_v6()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conntrack::word::replace;

    #[test]
    fn a_taker_that_was_paused_does_not_install_a_record_that_has_been_taken_meanwhile() {
        let (pool, records) = (Pool::new(0..2), <[Line; 2]>::default());
        let take_both = || [(); 2].map(|()| pool.take(&records).unwrap());
        take_both().into_iter().for_each(|id| pool.give(id, &records));
        let stale = load(&pool.top);

        // The same record comes to be on top, but the one that was below it is in use.
        let [top, below] = take_both();
        pool.give(top, &records);
        assert!(!replace(&pool.top, stale, Pool::with_top(stale, below)));
        assert_eq!([(); 2].map(|()| pool.take(&records)), [Some(top), None]);
    }
}
