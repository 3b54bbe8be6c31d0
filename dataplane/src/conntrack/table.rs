//! Finding, adding, changing and removing flows, from any number of threads, none of which waits for another.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::index::{Index, Slot};
use super::key::HashKey;
use super::meta::{Direction, Flags, Life, Meta};
use super::phase::Progress;
use super::record::{Flow, Record, Shortcut};
use super::room::Room;
use super::word::{Line, load, update};
use crate::address::{Addr, Tuple, spread};
use crate::lb::Affinity;
use crate::nat::Cursors;
use crate::prefetch::prefetch;
use crate::spec::Protocol;

/// Why a flow could not be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Conflict {
    /// Another flow has one of its tuples, or another thread is adding one that does. Look again.
    Taken,
    NoRoom,
}

/// A view of a `FlowTable`, made once per batch.
#[derive(Clone, Copy)]
pub(crate) struct Flows<'t> {
    pub key: &'t HashKey,
    pub index: Index<'t>,
    pub affinity: Affinity<'t>,
    pub cursors: &'t Cursors,
    pub(super) records: &'t [Line],
    pub(super) wide: &'t [Line],
    pub(super) direct_repliers: &'t [AtomicU64],
    pub(super) room: &'t Room,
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
            prefetch(self.wide.as_ptr().wrapping_add(id as usize));
        }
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
    pub(super) fn slot(flow: &Flow, direction: Direction, hash: u64) -> Slot {
        Slot::new(hash, flow.id, direction, direction == Direction::Forward && flow.meta.has(Flags::VIA_KERNEL))
    }

    /// Adds `flow` in the record `flow.id`, which the caller got from `claim`. On failure the record is given back.
    ///
    /// The flow is indexed as pending, and goes live only if a second look finds no other holder of either tuple. Of two
    /// threads that add the same tuple, at least one sees the other; it yields to a live rival and calls off a pending one.
    #[inline]
    pub fn insert(&self, flow: &Flow, shortcut: Shortcut) -> Result<(), Conflict> {
        let record = self.record(flow.id).ok_or(Conflict::NoRoom)?;
        let wires = flow.tuples.map(Tuple::to_wire);
        let hashes = wires.map(|wire| self.key.hash_wire(&wire, flow.meta.is_v6(), flow.meta.protocol()));
        let pending = flow.meta.succeeding(record.meta()).with_life(Life::Pending);
        record.write(flow, &wires, shortcut);
        record.set_meta(pending);
        self.note_replier(flow);

        let keys = || Direction::BOTH.into_iter().filter(|&direction| flow.meta.is_indexed(direction));
        let hash = |direction: Direction| hashes[direction as usize];
        let indexed = keys().all(|key| self.index.insert(hash(key), Self::slot(flow, key, hash(key))));
        // Orders the slots just stored before the second look, in every thread that inserts.
        fence(Ordering::SeqCst);
        if indexed
            && keys().all(|key| self.is_sole_holder(flow, key, hash(key)))
            && record.replace_meta(pending, pending.with_life(Life::Live))
        {
            self.room.count(flow, 1);
            return Ok(());
        }
        record.set_meta(pending.with_life(Life::Idle));
        keys().for_each(|key| self.index.remove(hash(key), Self::slot(flow, key, hash(key))));
        self.room.release(flow.id);
        Err(if indexed { Conflict::Taken } else { Conflict::NoRoom })
    }

    #[inline]
    fn is_sole_holder(&self, flow: &Flow, direction: Direction, hash: u64) -> bool {
        let stands = |slot: Slot| {
            if slot.id() == flow.id {
                return None;
            }
            let rival = self.holder(slot, &flow.tuples[direction as usize])?;
            let called_off = rival.meta.is(Life::Pending)
                && self.record(rival.id)?.replace_meta(rival.meta, rival.meta.with_life(Life::Idle));
            (!called_off).then_some(())
        };
        self.index.search(hash, stands).is_none()
    }

    /// Stores what a packet taught; `false` if the flow changed since it was read.
    #[inline]
    pub fn advance(&self, flow: &Flow, progress: Progress) -> bool {
        let Some(record) = self.record(flow.id) else { return false };
        if progress.meta != flow.meta && !record.replace_meta(flow.meta, progress.meta) {
            return false;
        }
        if progress.marks != flow.marks {
            record.replace_marks(flow.marks, progress.marks);
        }
        true
    }

    /// Removes the flow; `false` if it changed since it was read, as a packet's arrival does.
    #[inline]
    pub fn remove(&self, flow: &Flow) -> bool {
        let removed = self.unlink(flow);
        if removed {
            self.room.release(flow.id);
        }
        removed
    }

    /// As `remove`, but the caller keeps the record.
    #[inline]
    pub(super) fn unlink(&self, flow: &Flow) -> bool {
        if !self.change(flow, flow.meta.with_life(Life::Idle)) {
            return false;
        }
        for direction in Direction::BOTH {
            self.unindex(flow, direction);
        }
        self.room.count(flow, -1);
        true
    }

    /// Frees the forward tuple for a new connection, and leaves the reply tuple to live out its time.
    pub fn supersede(&self, flow: &Flow) {
        if flow.meta.has(Flags::DIRECT) || !flow.meta.phase().is_over() {
            self.remove(flow);
        } else if self.change(flow, flow.meta.with(Flags::SUPERSEDED)) {
            self.unindex(flow, Direction::Forward);
        }
    }

    #[inline]
    fn change(&self, flow: &Flow, to: Meta) -> bool {
        self.record(flow.id).is_some_and(|record| record.replace_meta(flow.meta, to))
    }

    #[inline]
    fn unindex(&self, flow: &Flow, direction: Direction) {
        if flow.meta.is_indexed(direction) {
            let hash = self.key.hash(&flow.tuples[direction as usize]);
            self.index.remove(hash, Self::slot(flow, direction, hash));
        }
    }

    /// The word and bit for `backend` in the bitmap that the steering program also reads.
    fn replier_bit(&self, backend: Addr) -> Option<(&'t AtomicU64, u64)> {
        let tuple = Tuple { src: backend, dst: backend, src_port: 0, dst_port: 0, protocol: Protocol::Udp };
        let bit = spread(self.key.hash(&tuple), self.direct_repliers.len() * 64);
        Some((self.direct_repliers.get(bit / 64)?, 1 << (bit % 64)))
    }

    /// Remembers, until the next start, a backend that answers a client by its own address.
    #[inline]
    pub(super) fn note_replier(&self, flow: &Flow) {
        if flow.reply().dst == flow.forward().src
            && flow.meta.is_indexed(Direction::Reply)
            && let Some((word, bit)) = self.replier_bit(flow.reply().src)
        {
            update(word, |bits| (bits & bit == 0).then_some(bits | bit));
        }
    }

    /// Whether a fragment from `source`, which has no ports to go by, may be the reply of a flow.
    pub fn may_be_replier(&self, source: Addr) -> bool {
        self.replier_bit(source).is_some_and(|(word, bit)| load(word) & bit != 0)
    }
}
