//! What is done to the table from outside the packet path: recovery, expiry, listing and deleting.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use super::meta::{Direction, Flags, Life};
use super::phase::Phase;
use super::record::{Flow, Shortcut};
use super::storage::FlowTable;
use super::table::{Entry, Flows};
use crate::address::Tuple;
use crate::clock::Tick;
use crate::spec::Protocol;
use crate::tables::Tables;

/// What a start found in stored records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recovery {
    pub adopted: usize,
    /// Left half-written by a writer that was killed. No packet was ever sent for these.
    pub unfinished: usize,
    /// Contradicting themselves or another record.
    pub corrupt: usize,
    /// Intact, but the new table is too small for them.
    pub left_out: usize,
}

/// One flow, for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowInfo {
    pub protocol: Protocol,
    pub client: SocketAddr,
    /// What the client addressed: a frontend, or for an egress flow the remote peer.
    pub frontend: SocketAddr,
    /// The source that the backend sees.
    pub translated_client: SocketAddr,
    pub backend: SocketAddr,
    pub phase: Phase,
    pub is_egress: bool,
    pub is_direct: bool,
    pub age: Duration,
    /// Coarse: it may be too long by a 64th of the flow's timeout, and at most 16 seconds.
    pub idle: Duration,
}

impl FlowInfo {
    pub(crate) fn new(flow: &Flow, now: Tick) -> Self {
        Self {
            protocol: flow.meta.protocol(),
            client: flow.forward().source(),
            frontend: flow.forward().destination(),
            translated_client: if flow.meta.has(Flags::DIRECT) {
                flow.forward().source()
            } else {
                flow.reply().destination()
            },
            backend: flow.reply().source(),
            phase: flow.meta.phase(),
            is_egress: flow.meta.has(Flags::EGRESS),
            is_direct: flow.meta.has(Flags::DIRECT),
            age: now.duration_since(flow.created),
            idle: now.duration_since(flow.meta.last_seen()),
        }
    }
}

impl FlowTable {
    /// The number of flows, counting expired ones that no sweep has reached.
    pub fn len(&self) -> usize {
        self.flows().room.live()
    }

    /// How many flows have been ended to make room for new ones.
    pub fn evicted(&self) -> u64 {
        super::load(&self.flows().room.evicted)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Indexes the records that an earlier run left, and frees all others. Nothing else may use the table meanwhile.
    pub fn recover(&self) -> Recovery {
        /// Flows whose buckets are fetched together.
        const GROUP: usize = 64;
        let flows = self.flows();
        let mut report = Recovery::default();
        let mut group = Vec::with_capacity(GROUP);
        for start in (0..flows.records.len()).step_by(GROUP) {
            for id in start as u32..(start + GROUP) as u32 {
                if let Some(entry) = flows.salvage(id, &mut report) {
                    entry.hashes.iter().for_each(|&hash| flows.index.prefetch(hash));
                    group.push(entry);
                }
            }
            for entry in group.drain(..) {
                *if flows.reindex(&entry) { &mut report.adopted } else { &mut report.corrupt } += 1;
            }
        }
        report
    }

    /// Copies in the stored flows and affinity of a table of another size with the same key, the proven flows first.
    pub fn import(&self, old: &FlowTable) -> Recovery {
        let (flows, old) = (self.flows(), old.flows());
        let mut report = Recovery::default();
        for proven in [true, false] {
            for id in 0..old.records.len() as u32 {
                let Some(flow) = old.salvage(id, &mut report).and_then(|_| old.get(id)) else { continue };
                let phase = flow.meta.phase();
                if proven == (phase.is_unproven() || phase.is_over()) {
                    continue;
                }
                let id = (flows.takes_ipv6 || !flow.meta.is_v6()).then(|| flows.room.take_any()).flatten();
                let copied = id.is_some_and(|id| flows.insert(&Flow { id, ..flow }, Shortcut::NONE).is_ok());
                *if copied { &mut report.adopted } else { &mut report.left_out } += 1;
            }
        }
        flows.affinity.import(old.affinity);
        report
    }

    /// Removes the expired flows among `records`, which may reach past the table's end.
    pub fn sweep(&self, records: Range<usize>, now: Tick, tables: &Tables) {
        let flows = self.flows();
        for id in flows.used(records) {
            let Some(record) = flows.record(id).filter(|record| record.meta().is(Life::Live)) else { continue };
            if tables.lifetimes().is_expired(record.meta(), now) {
                flows
                    .get(id)
                    .filter(|flow| tables.lifetimes().is_expired(flow.meta, now))
                    .map(|flow| flows.remove(&flow));
                continue;
            }
            // Stamps are short, so a stale one must not wait until its value comes round again.
            for direction in Direction::BOTH {
                let shortcut = record.shortcut(direction);
                if shortcut != Shortcut::NONE && tables.stamp(shortcut.meter()) != Some(shortcut.stamp()) {
                    record.clear_shortcut(direction);
                }
            }
        }
    }

    /// Shows each unexpired flow among `records` to `visit`, and deletes those for which it returns `true`.
    pub fn visit(&self, records: Range<usize>, now: Tick, tables: &Tables, mut visit: impl FnMut(&FlowInfo) -> bool) {
        let flows = self.flows();
        for flow in flows.used(records).filter_map(|id| flows.get(id)) {
            if !tables.lifetimes().is_expired(flow.meta, now) && visit(&FlowInfo::new(&flow, now)) {
                let mut current = Some(flow);
                while current.is_some_and(|current| !flows.remove(&current)) {
                    current = flows.get(flow.id).filter(|later| flow.meta.continues_as(later.meta));
                }
            }
        }
    }

    /// The flow, expired or not, that packets from `source` to `destination` belong to in either direction.
    pub fn find(&self, protocol: Protocol, source: SocketAddr, destination: SocketAddr, now: Tick) -> Option<FlowInfo> {
        self.flows().find(&Tuple::new(protocol, source, destination)).map(|(flow, _)| FlowInfo::new(&flow, now))
    }
}

impl Flows<'_> {
    fn used(&self, records: Range<usize>) -> impl Iterator<Item = u32> + use<> {
        let clip = |bound: usize| u32::try_from(bound).unwrap_or(u32::MAX);
        let (from, to) = (clip(records.start), clip(records.end));
        self.room.used().into_iter().flat_map(move |used| used.start.max(from)..used.end.min(to))
    }

    /// The flow in a stored record, if it can be trusted. Any other record is made idle.
    #[inline(always)]
    fn salvage(&self, id: u32, report: &mut Recovery) -> Option<Entry> {
        let record = self.record(id)?;
        let meta = record.meta();
        if meta.is(Life::Idle) {
            return None;
        }
        if meta.is(Life::Live) && (self.takes_ipv6 || !meta.is_v6()) && record.is_intact(meta) {
            Direction::BOTH.into_iter().for_each(|direction| record.clear_shortcut(direction));
            return self.peek(id);
        }
        *if meta.is(Life::Pending) { &mut report.unfinished } else { &mut report.corrupt } += 1;
        record.set_meta(meta.with_life(Life::Idle));
        None
    }

    #[inline(always)]
    fn reindex(&self, entry: &Entry) -> bool {
        let is_new =
            |direction: Direction, hash| !self.index.has_tag(hash) || self.find(&entry.tuple(direction)).is_none();
        let mut is_indexed = true;
        for direction in Direction::BOTH {
            if let Some((hash, slot)) = entry.key(direction).filter(|_| is_indexed) {
                is_indexed =
                    self.index.insert_alone(hash, slot) || is_new(direction, hash) && self.index.insert(hash, slot);
            }
        }
        if is_indexed {
            self.room.adopt(entry.id);
            self.room.count(entry, entry.meta.is_v6(), 1);
            self.note_replier(entry, entry.meta.is_v6());
            return true;
        }
        Direction::BOTH.into_iter().for_each(|direction| self.unindex(entry, direction));
        if let Some(record) = self.record(entry.id) {
            record.set_meta(entry.meta.with_life(Life::Idle));
        }
        false
    }
}
