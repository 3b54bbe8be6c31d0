//! Counts each client's open flows, and how fast it opens them, for `limits`.
//!
//! An entry is two words: a tag of the client's secret hash with its count, and a token bucket. There are two entries for
//! each record, and one with no flows is free, so forged sources cannot use them up. A client that finds its line full
//! goes uncounted for that flow; it is never counted as another.

use std::sync::atomic::{AtomicU32, Ordering};

use super::meta::Flags;
use super::storage::{FlowTable, Memory, TableSize};
use super::table::Flows;
use super::word::{Line, load, store, update};
use crate::address::{Addr, spread};
use crate::clock::Tick;
use crate::hint::prefetch;
use crate::layout::{LINE_WORDS, TICK_MILLIS};
use crate::spec::{ClientLimit, Limits};

const COUNT: u64 = (1 << 28) - 1;
const ENTRIES_PER_LINE: usize = LINE_WORDS / 2;
/// The bucket counts in thousandths of a flow, so that a millisecond regains a whole number of them.
const FLOW: u64 = 1000;

pub(super) struct ClientCounts {
    pub entries: Box<dyn Memory>,
    /// By record: one more than the number of the entry that counts its flow, or zero.
    pub charged: Box<[AtomicU32]>,
}

/// A view of the counts. It is empty while there are no limits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Clients<'t> {
    pub(super) lines: &'t [Line],
    pub(super) charged: &'t [AtomicU32],
}

/// The entry that is to count a new flow, and what its bucket then holds.
#[derive(Clone, Copy)]
pub(crate) struct Charge {
    entry: u32,
    tag: u64,
    bucket: Option<u64>,
}

pub(crate) struct OverLimit;

impl Clients<'_> {
    #[inline(always)]
    pub fn prefetch(self, client: u64) {
        prefetch(self.lines.as_ptr().wrapping_add(spread(client, self.lines.len())));
    }

    /// Says whether the client with this hash may open a flow. It changes nothing.
    #[inline(always)]
    pub fn admit(self, client: u64, limit: ClientLimit, now: Tick) -> Result<Option<Charge>, OverLimit> {
        let at = spread(client, self.lines.len());
        let Some(line) = self.lines.get(at) else { return Ok(None) };
        let (tag, heads) = (client << COUNT.count_ones(), [0, 1, 2, 3].map(|n| load(&line[2 * n])));
        let (place, flows, spent) = match heads.iter().position(|head| head & !COUNT == tag) {
            Some(own) => {
                let bucket = load(&line[2 * own + 1]);
                let millis = u64::from(now.since(Tick((bucket >> 32) as u32))) * TICK_MILLIS;
                let regained = millis * u64::from(limit.new_flows_per_second.unwrap_or(0));
                (own, heads[own] & COUNT, u64::from(bucket as u32).saturating_sub(regained))
            }
            None => {
                let free = (0..ENTRIES_PER_LINE).filter(|&n| heads[n] & COUNT == 0);
                let Some(oldest) = free.min_by_key(|&n| load(&line[2 * n + 1])) else { return Ok(None) };
                (oldest, 0, 0)
            }
        };
        let is_too_fast = limit.new_flows_per_second.is_some_and(|rate| spent + FLOW > u64::from(rate) * FLOW);
        if is_too_fast || limit.flows.is_some_and(|most| flows >= most.into()) {
            return Err(OverLimit);
        }
        let bucket = limit.new_flows_per_second.map(|_| u64::from(now.0) << 32 | (spent + FLOW));
        Ok(Some(Charge { entry: (at * ENTRIES_PER_LINE + place) as u32, tag, bucket }))
    }

    /// Counts the flow that is about to go live in record `id`.
    #[inline(always)]
    pub fn charge(self, id: u32, Charge { entry, tag, bucket }: Charge) {
        let entries = self.lines.as_flattened().as_chunks().0;
        let (Some([head, tokens]), Some(charged)) = (entries.get(entry as usize), self.charged.get(id as usize)) else {
            return;
        };
        let one_more = |head: u64| match () {
            () if head & !COUNT == tag => Some(head + 1),
            () => (head & COUNT == 0).then_some(tag + 1),
        };
        if update(head, one_more).is_some() {
            bucket.into_iter().for_each(|bucket| store(tokens, bucket));
            self.discharge(id);
            // Pairs with the swap in `discharge`, which so finds the count raised.
            charged.store(entry + 1, Ordering::Release);
        }
    }

    /// Stops counting the flow in record `id`, if it is counted.
    #[inline(always)]
    pub(super) fn discharge(self, id: u32) {
        if let Some(charged) = self.charged.get(id as usize).filter(|it| it.load(Ordering::SeqCst) != 0)
            && let Some(entry) = charged.swap(0, Ordering::SeqCst).checked_sub(1)
            && let Some(head) = self.lines.as_flattened().get(2 * entry as usize)
        {
            update(head, |head| (head & COUNT != 0).then(|| head - 1));
        }
    }
}

impl Flows<'_> {
    /// The hash by which a client is counted. The same address in the two schemes is two clients.
    #[inline(always)]
    pub fn client_hash(&self, address: Addr, flags: Flags) -> u64 {
        self.key.hash_address(address.client(), flags.has(Flags::CLIENT_INTERNAL).into())
    }

    /// Counts the open flow in record `id`, which no limit has judged, unless it is counted.
    pub(super) fn count_unjudged(&self, id: u32) {
        let is_uncounted = self.clients.charged.get(id as usize).is_some_and(|it| it.load(Ordering::SeqCst) == 0);
        let open = || self.get(id).filter(|flow| !flow.meta.phase().is_over());
        let Some(flow) = is_uncounted.then(open).flatten() else { return };
        let client = self.client_hash(flow.forward().src, flow.meta.flags());
        if let Ok(Some(charge)) = self.clients.admit(client, ClientLimit::default(), Tick::default()) {
            self.clients.charge(id, charge);
            if !open().is_some_and(|later| flow.meta.continues_as(later.meta)) {
                self.clients.discharge(id);
            }
        }
    }
}

impl FlowTable {
    /// Readies the table for these limits, and counts the flows that are open. `allocate` is as for `Storage`.
    pub fn count_clients<M: Memory + 'static, E>(
        &self,
        limits: &Limits,
        allocate: impl FnOnce(usize) -> Result<M, E>,
    ) -> Result<(), E> {
        if *limits == Limits::default() {
            return Ok(());
        }
        if self.clients.get().is_none() {
            let records = self.size().records;
            let entries = allocate((2 * records).div_ceil(ENTRIES_PER_LINE) * TableSize::LINE_BYTES)?;
            // All of it is taken now, so that no flood makes the process grow. `get_or_init` publishes these stores.
            entries.words().iter().for_each(|word| word.store(0, Ordering::Relaxed));
            let charged: Box<[AtomicU32]> = bytemuck::zeroed_slice_box(records);
            charged.iter().for_each(|word| word.store(0, Ordering::Relaxed));
            self.clients.get_or_init(|| ClientCounts { entries: Box::new(entries), charged });
        }
        let flows = self.flows();
        flows.used(0..usize::MAX).for_each(|id| flows.count_unjudged(id));
        Ok(())
    }
}
