//! Keeps the flows of several gateways alike: says what the others must be told, and takes in what they tell.
//!
//! Whoever has seen a flow's packets tells of it, so it needs no owner and each direction may pass another gateway. The
//! programs change flows and tell nobody, so besides the records that workers mark, all are surveyed in turn. A flow's end
//! is told as its last phase, and every gateway lets it expire by itself.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::adoption::NotAdopted;
use super::affinity::PortableTie;
use super::events::Ending;
use super::lifetimes::Lifetimes;
use super::meta::{Direction, Flags, Life, Meta};
use super::phase::{Phase, Progress};
use super::portable::PortableFlow;
use super::record::Flow;
use super::shortcut::Shortcut;
use super::storage::FlowTable;
use super::table::{Conflict, Flows};
use crate::clock::Tick;
use crate::spec::Protocol;

/// A new flow is looked at in every pass for this long, until it is proven.
const WATCHED: u32 = Tick::span(1);
/// Two gateways' copies of one flow differ by less in their ages.
const SKEW: u32 = Tick::span(1);
/// If another gateway reports taking a flow within this time of our taking it, each is carrying one direction, and ours
/// does not become a replica.
const SHARED: u32 = Tick::span(10);

/// What one gateway tells another of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tidings {
    pub flow: PortableFlow,
    /// Its packets have begun to come to the sender.
    pub is_taken: bool,
}

/// What the other gateways know of a record's flow.
#[derive(Clone, Copy, Default)]
struct Note {
    /// With the flow's generation. `None` if they know nothing.
    told: Option<(u16, Phase)>,
    is_own: bool,
    seen: Tick,
    taken: Tick,
    /// The caller's number for whoever has told of it; zero for nobody.
    origin: u32,
}

pub struct Replicator {
    notes: Vec<Note>,
    watched: Vec<u32>,
}

fn last_seen(meta: Meta, now: Tick) -> Tick {
    Tick(now.0.wrapping_sub(meta.idle(now).cast_unsigned()))
}

/// The phase of a flow of which two gateways have each seen a part.
fn joined(own: Phase, other: Phase) -> Phase {
    match (own, other) {
        _ if own.is_over() => own,
        (Phase::ClientClosed, Phase::BackendClosed) | (Phase::BackendClosed, Phase::ClientClosed) => Phase::Closed,
        (Phase::ClientClosed | Phase::BackendClosed, Phase::Established) => own,
        _ => other,
    }
}

/// An open connection's numbers would be stale by the time it moved, so a replica learns them from its first segment.
fn replica_sequences(flow: &Flow, phase: Phase) -> [u32; 2] {
    if (flow.meta.protocol(), phase) == (Protocol::Tcp, Phase::Established) { [0; 2] } else { flow.sequences }
}

impl Replicator {
    pub fn new(table: &FlowTable) -> Self {
        let records = table.size().records;
        table.changed.get_or_init(|| (0..records.div_ceil(64)).map(|_| AtomicU64::new(0)).collect());
        Self { notes: vec![Note::default(); records], watched: Vec::new() }
    }

    /// Shows `tell` what is new of the records that have been marked, and of those in `survey`.
    pub fn gather(
        &mut self,
        table: &FlowTable,
        survey: Range<usize>,
        now: Tick,
        lifetimes: &Lifetimes,
        mut tell: impl FnMut(Tidings),
    ) {
        let (flows, mut due) = (table.flows(), std::mem::take(&mut self.watched));
        // The load only skips empty words. The swap pairs with `note_change`, and a missed mark is seen in the next pass.
        for (first, word) in (0..).step_by(64).zip(flows.changed).filter(|(_, word)| word.load(Ordering::Relaxed) != 0)
        {
            let bits = word.swap(0, Ordering::SeqCst);
            due.extend((0..64).filter(|bit| bits >> bit & 1 != 0).map(|bit| first + bit));
        }
        due.sort_unstable();
        due.dedup();
        due.retain(|&id| {
            let record = flows.record(id).filter(|it| it.meta().is(Life::Live) && it.meta().phase().is_unproven());
            let is_new = record.is_some_and(|it| now.since(it.created()) <= WATCHED);
            self.review(&flows, id, now, lifetimes).into_iter().for_each(&mut tell);
            is_new
        });
        self.watched = due;
        flows.used(survey).filter_map(|id| self.review(&flows, id, now, lifetimes)).for_each(tell);
    }

    fn review(&mut self, flows: &Flows<'_>, id: u32, now: Tick, lifetimes: &Lifetimes) -> Option<Tidings> {
        let meta = flows.record(id)?.meta();
        if !meta.is(Life::Live) || meta.phase().is_unproven() || meta.has(Flags::REPLICA) {
            return None;
        }
        let note = self.notes.get_mut(id as usize)?;
        let told = note.told.filter(|&(generation, _)| generation == meta.generation()).map(|(_, phase)| phase);
        let is_stale =
            || last_seen(meta, now).since(note.seen) > 0 && now.since(note.seen) >= lifetimes.limit(meta) / 4;
        if !told.map_or(!meta.phase().is_over(), |phase| phase != meta.phase() || !note.is_own || is_stale()) {
            return None;
        }
        let (flow, is_taken) = (flows.get(id).filter(|it| meta.continues_as(it.meta))?, told.is_some() && !note.is_own);
        let taken = match told {
            _ if is_taken => now,
            Some(_) => note.taken,
            None => flow.created,
        };
        let told = Some((meta.generation(), flow.meta.phase()));
        *note = Note { told, is_own: true, seen: last_seen(flow.meta, now), taken, origin: 0 };
        Some(Tidings { flow: PortableFlow::new(&flow, now), is_taken })
    }

    /// Every proven flow among `records`, with its origin if it is a replica.
    pub fn all(&self, table: &FlowTable, records: Range<usize>, now: Tick) -> Vec<(Tidings, u32)> {
        let flows = table.flows();
        let proven = flows.used(records).filter_map(|id| flows.get(id)).filter(|it| !it.meta.phase().is_unproven());
        proven.map(|it| (Tidings { flow: PortableFlow::new(&it, now), is_taken: false }, self.origin_of(&it))).collect()
    }

    fn origin_of(&self, flow: &Flow) -> u32 {
        let is_noted = |note: &&Note| note.told.is_some_and(|(generation, _)| generation == flow.meta.generation());
        self.notes
            .get(flow.id as usize)
            .filter(|note| flow.meta.has(Flags::REPLICA) && is_noted(note))
            .map_or(0, |it| it.origin)
    }

    /// Removes the replicas among `records` whose origin `has_forgotten` them.
    pub fn purge(&self, table: &FlowTable, records: Range<usize>, has_forgotten: impl Fn(u32) -> bool) {
        let flows = table.flows();
        let forgotten =
            flows.used(records).filter_map(|id| flows.get(id)).filter(|it| has_forgotten(self.origin_of(it)));
        forgotten.for_each(|flow| _ = flows.remove(&flow, Ending::Expired));
    }

    pub fn merge(
        &mut self,
        table: &FlowTable,
        tidings: &Tidings,
        origin: u32,
        now: Tick,
        lifetimes: &Lifetimes,
    ) -> Result<(), NotAdopted> {
        let (flows, told) = (table.flows(), tidings.flow.to_flow(now).ok_or(NotAdopted::Unsound)?);
        let is_older = |other: &Flow| told.created.since(other.created) > SKEW;
        let is_same = |own: &Flow| own.tuples == told.tuples && !is_older(own);
        // A closed flow whose client has used its port again is found by its replies.
        let find = || told.tuples.iter().find_map(|tuple| flows.find(tuple).map(|(own, _)| own).filter(is_same));
        while let Some(own) = find() {
            if self.update(&flows, &own, (&told, tidings.is_taken), origin, now) {
                return Ok(());
            }
        }
        if lifetimes.is_spent(told.meta, now) || told.meta.phase().is_unproven() {
            return Ok(());
        }
        for tuple in &told.tuples[..if told.meta.has(Flags::DIRECT) { 1 } else { 2 }] {
            let yields = |rival: &Flow| {
                rival.meta.phase().is_over() || rival.meta.phase() == Phase::MidStream || is_older(rival)
            };
            flows
                .find(tuple)
                .filter(|(rival, _)| yields(rival))
                .map(|(rival, _)| flows.remove(&rival, Ending::Replaced));
        }
        let id = flows.claim(told.forward(), told.meta, now, lifetimes, |_| {}).ok_or(NotAdopted::NoRoom)?;
        let (meta, sequences) = (told.meta.with(Flags::REPLICA), replica_sequences(&told, told.meta.phase()));
        flows.tallies.clear(id);
        match flows.insert(id, meta, &flows.keys(&told.tuples), sequences, told.created, [Shortcut::NONE; 2]) {
            Ok(()) => flows.count_unjudged(id),
            Err(Conflict::Taken) => return Err(NotAdopted::Taken),
            Err(Conflict::NoRoom) => return Err(NotAdopted::NoRoom),
        }
        let known = flows.record(id).map(|record| (record.meta().generation(), meta.phase()));
        self.notes[id as usize] = Note { told: known, is_own: false, seen: last_seen(meta, now), taken: now, origin };
        Ok(())
    }

    /// `false` if the flow changed since it was read.
    fn update(
        &mut self,
        flows: &Flows<'_>,
        own: &Flow,
        (told, is_taken): (&Flow, bool),
        origin: u32,
        now: Tick,
    ) -> bool {
        let old = self.notes[own.id as usize];
        // Only the gateway that reported a reset can have seen it disproved. Another's word may just be older.
        let is_withdrawn = matches!(own.meta.phase(), Phase::ClientReset | Phase::BackendReset)
            && (old.told, old.origin) == (Some((own.meta.generation(), own.meta.phase())), origin);
        let phase = if is_withdrawn { told.meta.phase() } else { joined(own.meta.phase(), told.meta.phase()) };
        let is_noted = old.told.is_some_and(|(generation, _)| generation == own.meta.generation());
        let was_replica = own.meta.has(Flags::REPLICA);
        if was_replica && phase.is_over() && phase != Phase::Deleted {
            return flows.remove(own, Ending::Closed);
        }
        let taken = if is_noted { old.taken } else { own.created };
        let is_replica = was_replica || is_taken && !phase.is_over() && now.since(taken) > SHARED;
        let latest = if told.meta.idle(now) < own.meta.idle(now) { told.meta } else { own.meta };
        let meta = own.meta.with_phase(phase).with(Flags::REPLICA.when(is_replica)).seen_at(last_seen(latest, now));
        let sequences = if is_replica { replica_sequences(told, phase) } else { own.sequences };
        let ending = if phase == Phase::Deleted { Ending::Deleted(None) } else { Ending::Closed };
        if !flows.advance_for(own, Progress { meta, sequences }, ending) {
            return false;
        }
        if let Some(record) = flows.record(own.id).filter(|_| is_replica && !was_replica) {
            Direction::BOTH.into_iter().for_each(|direction| record.clear_shortcut(direction));
            flows.tallies.clear(own.id);
        }
        // A replica is purged when its origin forgets it. If the sender has only a replica too, no origin is recorded, or
        // each could purge its copy on the other's word.
        let origin = if told.meta.has(Flags::REPLICA) { 0 } else { origin };
        // A flow that has just been taken here is yet to be told of.
        let is_own = !is_replica && (!is_noted || old.is_own);
        let known = Some((own.meta.generation(), told.meta.phase()));
        self.notes[own.id as usize] = Note { told: known, is_own, seen: last_seen(told.meta, now), taken, origin };
        true
    }
}

impl FlowTable {
    /// The proven ties in some of the `size().affinity` lines.
    pub fn ties(&self, lines: Range<usize>, now: Tick) -> impl Iterator<Item = PortableTie> {
        self.flows().affinity.proven(lines, now)
    }

    pub fn merge_tie(&self, tie: PortableTie, now: Tick) {
        self.flows().affinity.merge(tie, now);
    }
}
