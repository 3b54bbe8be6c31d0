//! Brings in flows that no packet has opened here.
//!
//! `adopt` takes one portable flow, from wherever it comes. The records that an earlier run left in this table's own
//! memory are adopted where they lie and in stages, since that is most of the time that open flows wait for a start.

use super::events::{Change, Ending};
use super::index::Slot;
use super::meta::{Direction, Life, Meta};
use super::portable::PortableFlow;
use super::record::Flow;
use super::shortcut::Shortcut;
use super::storage::FlowTable;
use super::table::{Conflict, Flows};
use crate::clock::Tick;
use crate::cpu::Cpu;
use crate::hint::{expect, usually};
use crate::layout::BANKS;

/// Flows whose buckets are fetched together. Many more fetches at once, and the processor drops some.
const GROUP: usize = 8;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotAdopted {
    /// Its addresses are of two families, or it contradicts itself in another way.
    Unsound,
    /// Another flow has one of its tuples.
    Taken,
    /// No record is free. Adoption evicts nobody.
    NoRoom,
}

impl FlowTable {
    /// Adds a flow, which any thread may do at any time. Its first packet each way meets this gateway's own rules.
    pub fn adopt(&self, flow: &PortableFlow, now: Tick) -> Result<(), NotAdopted> {
        let (flows, flow) = (self.flows(), flow.to_flow(now).ok_or(NotAdopted::Unsound)?);
        let id =
            (flows.takes_ipv6 || !flow.meta.is_v6()).then(|| flows.take_any()).flatten().ok_or(NotAdopted::NoRoom)?;
        let keys = flows.keys(&flow.tuples);
        flows.tallies.clear(id);
        match flows.insert(id, flow.meta, &keys, flow.sequences, flow.created, [Shortcut::NONE; 2]) {
            Ok(()) => flows.report(Change::Adopted, || Some(Flow { id, ..flow })),
            Err(Conflict::Taken) => return Err(NotAdopted::Taken),
            Err(Conflict::NoRoom) => return Err(NotAdopted::NoRoom),
        }
        flows.count_unjudged(id);
        Ok(())
    }

    /// Keeps the intact records that an earlier run left, in today's format, and frees all others. It does not touch the index.
    ///
    /// Their shortcuts stay only where the epoch `is_open`, since that run's programs are still carrying those flows.
    /// Nothing but they may use the table from now until `adopt_stored` has returned.
    pub fn check_stored(&self, is_open: [bool; BANKS + 1]) -> Recovery {
        let (flows, mut report) = (self.flows(), Recovery::default());
        for id in 0..flows.records.len() as u32 {
            flows.prefetch_record(id + 2 * GROUP as u32, false);
            if let Some(record) = flows.check(id, &mut report).and(flows.record(id)) {
                for direction in Direction::BOTH {
                    if !is_open[record.shortcut(direction).epoch()] {
                        record.clear_shortcut(direction);
                    }
                }
                flows.keep(id);
                report.adopted += 1;
            }
        }
        report
    }

    /// Indexes the flows that `check_stored` found, and ends each that has a tuple of an earlier one.
    pub fn adopt_stored(&self, checked: Recovery) -> Recovery {
        let repeated = Cpu::detect().run(
            &self.flows(),
            #[inline(always)]
            |_, flows| {
                let (mut groups, mut repeated) = ([[[(0, Slot::default()); 2]; GROUP]; 2], 0);
                for turn in 0..flows.records.len() / GROUP + 2 {
                    for (id, keys) in ((turn * GROUP) as u32..).zip(&mut groups[turn % 2]) {
                        flows.prefetch_record(id + 2 * GROUP as u32, false);
                        *keys = flows.stored_keys(id).unwrap_or_default();
                    }
                    for &(hash, _) in groups[turn % 2].as_flattened() {
                        flows.index.prefetch_home_of(hash);
                    }
                    for &[forward, reply] in &groups[(turn + 1) % 2] {
                        repeated += usize::from(!(flows.reindex(forward) && flows.reindex(reply)));
                    }
                }
                repeated
            },
        );
        Recovery { adopted: checked.adopted - repeated, corrupt: checked.corrupt + repeated, ..checked }
    }

    #[cfg(test)]
    pub(crate) fn recover(&self) -> Recovery {
        self.adopt_stored(self.check_stored([false; _]))
    }

    /// Adopts the stored flows and affinity of a table of another size with the same key, the proven flows first.
    pub fn adopt_from(&self, old: &FlowTable, now: Tick) -> Recovery {
        let (flows, old) = (self.flows(), old.flows());
        let mut report = Recovery::default();
        for proven in [true, false] {
            for id in 0..old.records.len() as u32 {
                let Some(flow) = old.check(id, &mut report).and_then(|()| old.get(id)) else { continue };
                let phase = flow.meta.phase();
                if proven == (phase.is_unproven() || phase.is_over()) {
                    continue;
                }
                let copied = self.adopt(&PortableFlow::new(&flow, now), now).is_ok();
                *if copied { &mut report.adopted } else { &mut report.left_out } += 1;
            }
        }
        flows.affinity.import(old.affinity, now);
        report
    }
}

impl Flows<'_> {
    /// `Some` if a stored record holds a flow that can be trusted. Any other record is freed.
    #[inline(always)]
    fn check(&self, id: u32, report: &mut Recovery) -> Option<()> {
        let record = self.record(id)?;
        let stored = record.meta();
        let meta = stored.migrated();
        if meta.is(Life::Free) {
            return None;
        }
        // The first word tells its own format, so a start that is killed half way leaves nothing in doubt.
        if meta != stored {
            record.set_meta(meta);
        }
        let intact = match expect(meta.is(Life::Live)) {
            Some(()) if !meta.is_v6() => record.intact_tuple(meta, false).map(drop),
            Some(()) if self.takes_ipv6 => record.intact_tuple(meta, true).map(drop),
            _ => None,
        };
        if usually(intact).is_none() {
            *if meta.is(Life::Pending) { &mut report.unfinished } else { &mut report.corrupt } += 1;
            record.set_meta(meta.with_life(Life::Free));
        }
        intact
    }

    /// The hash and the slot of both directions of a live record. One that is not indexed has zeros.
    #[inline(always)]
    fn stored_keys(&self, id: u32) -> Option<[(u64, Slot); 2]> {
        let meta = Some(self.record(id)?.meta()).filter(|meta| meta.is(Life::Live))?;
        if meta.is_v6() { self.keys_as(true, id, meta) } else { self.keys_as(false, id, meta) }
    }

    #[inline(always)]
    fn keys_as(&self, v6: bool, id: u32, meta: Meta) -> Option<[(u64, Slot); 2]> {
        let entry = self.entry(id, meta, self.record(id)?.wire_tuples(v6, Direction::Forward).into(), v6);
        self.note_replier(&entry, v6);
        Some([entry.key(Direction::Forward).unwrap_or_default(), entry.key(Direction::Reply).unwrap_or_default()])
    }

    /// `false` if an earlier record has the tuple. The flow is then removed.
    #[inline(always)]
    fn reindex(&self, (hash, slot): (u64, Slot)) -> bool {
        hash == 0 || self.index.insert_alone(hash, slot) || self.insert_or_remove(hash, slot)
    }

    #[cold]
    #[inline(never)]
    fn insert_or_remove(&self, hash: u64, slot: Slot) -> bool {
        let flow = || self.get(slot.id());
        let is_taken = flow().is_some_and(|flow| self.find(&flow.tuples[slot.direction() as usize]).is_some());
        let is_indexed = !is_taken && self.index.insert(hash, slot, None).is_some();
        if !is_indexed {
            flow().inspect(|flow| _ = self.remove(flow, Ending::Replaced));
        }
        is_indexed
    }
}
