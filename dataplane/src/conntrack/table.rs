//! Finding, adding, changing and removing flows, from any number of threads, none of which waits for another.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::affinity::Affinity;
use super::clients::Clients;
use super::cursors::Cursors;
use super::events::{Change, Ending, Events};
use super::index::{Index, Receipt, Slot, Vacancy};
use super::key::HashKey;
use super::meta::{Direction, Flags, Life, Meta};
use super::phase::Progress;
use super::record::{Flow, Record};
use super::room::Room;
use super::shortcut::Shortcut;
use super::tallies::Tallies;
use super::word::{Line, load, update};
use crate::address::{Addr, Tuple, spread};
use crate::clock::Tick;
use crate::hint::prefetch;
use crate::layout::{SLOT_AFTER_ROUTING, SLOT_BEFORE_ROUTING};
use crate::packet::plain::WireTuple;
use crate::spec::Protocol;

/// Why a flow could not be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Conflict {
    /// Another flow has one of its tuples, or another thread is adding one that does. Look again.
    Taken,
    NoRoom,
}

/// The tuples of a flow that is about to be added, and what a look at the index found for them. All are by direction.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'t> {
    pub wires: [WireTuple; 2],
    pub hashes: [u64; 2],
    pub vacancies: [Option<Vacancy<'t>>; 2],
}

/// What the index needs to know of a flow.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub id: u32,
    pub meta: Meta,
    /// By direction.
    pub wires: [WireTuple; 2],
    pub hashes: [u64; 2],
}

impl Entry {
    /// The hash and the slot of a direction, if that is indexed.
    #[inline(always)]
    pub(super) fn key(&self, direction: Direction) -> Option<(u64, Slot)> {
        let hash = self.hashes[direction as usize];
        let routing = match direction {
            Direction::Forward if self.meta.has(Flags::VIA_KERNEL) => SLOT_AFTER_ROUTING,
            Direction::Forward if self.is_to_pod() => SLOT_BEFORE_ROUTING,
            _ => 0,
        };
        self.meta.is_indexed(direction).then(|| (hash, Slot::new(hash, self.id, direction, routing)))
    }

    #[inline(always)]
    fn is_to_pod(&self) -> bool {
        self.meta.has(Flags::DIRECT) && self.wires[1].same_as(&self.wires[0].reversed(self.meta.is_v6()))
    }

    pub(super) fn tuple(&self, direction: Direction) -> Tuple {
        Tuple::from_wire(&self.wires[direction as usize], self.meta.is_v6(), self.meta.protocol())
    }
}

/// A view of a `FlowTable`, made once per batch.
#[derive(Clone, Copy)]
pub(crate) struct Flows<'t> {
    pub key: &'t HashKey,
    pub index: Index<'t>,
    pub affinity: Affinity<'t>,
    pub cursors: &'t Cursors,
    pub clients: Clients<'t>,
    pub tallies: Tallies<'t>,
    pub(super) records: &'t [Line],
    pub(super) wide: &'t [Line],
    pub(super) direct_repliers: &'t [AtomicU64],
    pub(super) bystanders: &'t [Line],
    pub(super) room: &'t Room,
    pub events: Option<&'t Events>,
    /// A bit for each record whose flow a worker has made or changed. It is empty while nothing is replicated.
    pub(super) changed: &'t [AtomicU64],
    pub(super) takes_ipv6: bool,
}

impl<'t> Flows<'t> {
    #[inline(always)]
    pub fn record(&self, id: u32) -> Option<Record<'t>> {
        Some(Record { line: self.records.get(id as usize)?, wide: self.wide.get(id as usize)? })
    }

    #[inline(always)]
    pub fn prefetch_record(&self, id: u32, v6: bool) {
        prefetch(self.records.as_ptr().wrapping_add(id as usize));
        if v6 {
            self.prefetch_addresses(id);
        }
    }

    /// Fetches the second line of an IPv6 flow.
    #[inline(always)]
    pub fn prefetch_addresses(&self, id: u32) {
        prefetch(self.wide.as_ptr().wrapping_add(id as usize));
    }

    /// The live or pending flow that `slot` points to, if it really has `tuple`.
    #[inline]
    fn holder(&self, slot: Slot, tuple: &Tuple) -> Option<Flow> {
        let flow = self.record(slot.id())?.read(slot.id())?;
        (flow.tuples[slot.direction() as usize] == *tuple && flow.meta.is_indexed(slot.direction())).then_some(flow)
    }

    /// The flow that packets with `tuple` belong to, expired or not.
    #[inline]
    pub fn find(&self, tuple: &Tuple) -> Option<(Flow, Direction)> {
        self.index.search(self.key.hash(tuple), |slot| {
            self.holder(slot, tuple).filter(|flow| flow.meta.is(Life::Live)).map(|flow| (flow, slot.direction()))
        })
    }

    /// The live flow in record `id`.
    #[inline]
    pub(super) fn get(&self, id: u32) -> Option<Flow> {
        self.record(id)?.read(id).filter(|flow| flow.meta.is(Life::Live))
    }

    #[inline(always)]
    pub(super) fn entry(&self, id: u32, meta: Meta, wires: [WireTuple; 2], v6: bool) -> Entry {
        let (key, protocol) = (self.key, meta.protocol());
        Entry {
            id,
            meta,
            hashes: [key.hash_wire(&wires[0], v6, protocol), key.hash_wire(&wires[1], v6, protocol)],
            wires,
        }
    }

    #[inline(always)]
    pub(super) fn entry_of(&self, flow: &Flow) -> Entry {
        self.entry(flow.id, flow.meta, [flow.forward().to_wire(), flow.reply().to_wire()], flow.meta.is_v6())
    }

    #[inline]
    pub fn keys(&self, tuples: &[Tuple; 2]) -> Keys<'t> {
        let hashes = tuples.each_ref().map(|tuple| self.key.hash(tuple));
        Keys { wires: tuples.map(Tuple::to_wire), hashes, vacancies: hashes.map(|hash| self.index.vacancy(hash)) }
    }

    /// Adds a flow in the record `id`, which the caller got from `claim`. On failure the record is given back.
    ///
    /// The flow is indexed as pending, and goes live only if a second look finds no other holder of either tuple. Of two
    /// threads that add the same tuple, at least one sees the other; it yields to a live rival and calls off a pending one.
    #[inline(always)]
    pub fn insert(
        &self,
        id: u32,
        meta: Meta,
        &Keys { wires, hashes, vacancies }: &Keys<'t>,
        sequences: [u32; 2],
        created: Tick,
        shortcuts: [Shortcut; 2],
    ) -> Result<(), Conflict> {
        let (entry, v6) = (&Entry { id, meta, wires, hashes }, meta.is_v6());
        let record = self.record(entry.id).ok_or(Conflict::NoRoom)?;
        let pending = entry.meta.succeeding(record.meta()).with_life(Life::Pending);
        record.write(v6, &entry.wires, sequences, created, shortcuts);
        record.set_meta(pending);
        self.note_replier(entry, v6);

        // The outer `None` is for a direction that is not indexed.
        let insert = |direction: Direction| {
            let (hash, slot) = entry.key(direction)?;
            Some(self.index.insert(hash, slot, vacancies[direction as usize]))
        };
        let (forward, reply) = (insert(Direction::Forward), insert(Direction::Reply));
        if matches!(forward, Some(None)) || matches!(reply, Some(None)) {
            return Err(self.give_up(*entry, pending, Conflict::NoRoom));
        }
        // Orders the slots just stored before the second look, in every thread that inserts.
        fence(Ordering::SeqCst);
        let is_alone = forward.flatten().is_none_or(Receipt::is_alone) && reply.flatten().is_none_or(Receipt::is_alone);
        if (is_alone || self.prevails(*entry)) && record.replace_meta(pending, pending.with_life(Life::Live)) {
            self.room.count(id, 1);
            return Ok(());
        }
        Err(self.give_up(*entry, pending, Conflict::Taken))
    }

    /// Whether no other flow holds either tuple, once every pending one is called off.
    #[cold]
    #[inline(never)]
    fn prevails(&self, entry: Entry) -> bool {
        Direction::BOTH.into_iter().all(|direction| {
            let stands = |slot: Slot| {
                let rival = self.holder(Some(slot).filter(|slot| slot.id() != entry.id)?, &entry.tuple(direction))?;
                let called_off = rival.meta.is(Life::Pending)
                    && self.record(rival.id)?.replace_meta(rival.meta, rival.meta.with_life(Life::Free));
                (!called_off).then_some(())
            };
            entry.key(direction).is_none_or(|(hash, _)| self.index.search(hash, stands).is_none())
        })
    }

    #[cold]
    #[inline(never)]
    fn give_up(&self, entry: Entry, pending: Meta, conflict: Conflict) -> Conflict {
        self.record(entry.id).inspect(|record| record.set_meta(pending.with_life(Life::Free)));
        Direction::BOTH.into_iter().for_each(|direction| self.unindex(&entry, direction));
        self.clients.discharge(entry.id);
        self.release(entry.id);
        conflict
    }

    /// Stores what a packet taught; `false` if the flow changed since it was read.
    #[inline]
    pub fn advance(&self, flow: &Flow, progress: Progress) -> bool {
        self.advance_for(flow, progress, Ending::Closed)
    }

    /// The same, with why the flow is over if it now is.
    #[inline]
    pub(super) fn advance_for(&self, flow: &Flow, progress: Progress, ending: Ending) -> bool {
        let Some(record) = self.record(flow.id) else { return false };
        if progress.meta != flow.meta && !record.replace_meta(flow.meta, progress.meta) {
            return false;
        }
        if progress.sequences != flow.sequences {
            record.replace_sequences(flow.sequences, progress.sequences);
        }
        let change = match (flow.meta.phase().is_over(), progress.meta.phase().is_over()) {
            (false, true) => {
                self.clients.discharge(flow.id);
                Change::Over(ending)
            }
            (true, false) => {
                self.count_unjudged(flow.id);
                self.tallies.clear(flow.id);
                Change::Reopened
            }
            _ => Change::Changed,
        };
        if (progress.meta.phase(), progress.meta.flags()) != (flow.meta.phase(), flow.meta.flags()) {
            self.note_change(flow.id);
            self.report(change, || Some(Flow { meta: progress.meta, sequences: progress.sequences, ..*flow }));
        }
        true
    }

    /// Removes the flow; `false` if it changed since it was read, as a packet's arrival does.
    #[inline]
    pub fn remove(&self, flow: &Flow, ending: Ending) -> bool {
        let removed = self.unlink(&self.entry_of(flow), ending);
        if removed {
            self.release(flow.id);
        }
        removed
    }

    /// As `remove`, but the caller keeps the record.
    #[inline(always)]
    pub(super) fn unlink(&self, entry: &Entry, ending: Ending) -> bool {
        if !self.change(entry, entry.meta.with_life(Life::Free)) {
            return false;
        }
        // The record is this thread's now, so what it holds is still this flow.
        self.report(Change::Ended(ending), || {
            let (record, tuples) = (self.record(entry.id)?, Direction::BOTH.map(|direction| entry.tuple(direction)));
            Some(Flow {
                id: entry.id,
                meta: entry.meta,
                tuples,
                sequences: record.sequences(),
                created: record.created(),
            })
        });
        self.unindex(entry, Direction::Forward);
        self.unindex(entry, Direction::Reply);
        self.room.count(entry.id, -1);
        self.clients.discharge(entry.id);
        true
    }

    /// Frees the forward tuple for a new connection, and leaves the reply tuple to live out its time.
    pub fn supersede(&self, flow: &Flow) {
        let entry = self.entry_of(flow);
        if flow.meta.has(Flags::DIRECT) || !flow.meta.phase().is_over() {
            self.remove(flow, Ending::Replaced);
        } else if self.change(&entry, flow.meta.with(Flags::SUPERSEDED)) {
            self.unindex(&entry, Direction::Forward);
            self.report(Change::Changed, || Some(Flow { meta: flow.meta.with(Flags::SUPERSEDED), ..*flow }));
        }
    }

    /// Has the replicator look at a record.
    #[inline(always)]
    pub fn note_change(&self, id: u32) {
        if let Some(word) = self.changed.get(id as usize / 64) {
            word.fetch_or(1 << (id % 64), Ordering::SeqCst);
        }
    }

    /// Tells of a change, if anybody listens.
    #[inline(always)]
    pub fn report(&self, change: Change, flow: impl FnOnce() -> Option<Flow>) {
        if let Some(events) = self.events {
            std::hint::cold_path();
            let is_told = |flow: &Flow| !flow.meta.has(Flags::REPLICA) || change == Change::Changed;
            flow().into_iter().filter(is_told).for_each(|flow| events.push(change, flow, self.tallies.read(flow.id)));
        }
    }

    #[inline(always)]
    fn change(&self, entry: &Entry, to: Meta) -> bool {
        self.record(entry.id).is_some_and(|record| record.replace_meta(entry.meta, to))
    }

    #[inline(always)]
    pub(super) fn unindex(&self, entry: &Entry, direction: Direction) {
        if let Some((hash, slot)) = entry.key(direction) {
            self.index.remove(hash, slot);
        }
    }

    /// The word and bit for `backend` in the bitmap that the steering program also reads.
    fn replier_bit(&self, backend: Addr) -> Option<(&'t AtomicU64, u64)> {
        let tuple = Tuple { src: backend, dst: backend, src_port: 0, dst_port: 0, protocol: Protocol::Udp };
        let bit = spread(self.key.hash(&tuple), self.direct_repliers.len() * 64);
        Some((self.direct_repliers.get(bit / 64)?, 1 << (bit % 64)))
    }

    /// Remembers, until the next start, a backend that answers a client by its own address.
    #[inline(always)]
    pub(super) fn note_replier(&self, entry: &Entry, v6: bool) {
        let forward = Tuple::from_wire(&entry.wires[0], v6, Protocol::Udp);
        let reply = Tuple::from_wire(&entry.wires[1], v6, Protocol::Udp);
        if reply.dst == forward.src
            && entry.meta.is_indexed(Direction::Reply)
            && let Some((word, bit)) = self.replier_bit(reply.src)
        {
            update(word, |bits| (bits & bit == 0).then_some(bits | bit));
        }
    }

    /// Whether a fragment from `source`, which has no ports to go by, may be the reply of a flow.
    pub fn may_be_replier(&self, source: Addr) -> bool {
        self.replier_bit(source).is_some_and(|(word, bit)| load(word) & bit != 0)
    }
}
