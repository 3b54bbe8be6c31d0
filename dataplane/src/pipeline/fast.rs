//! Plain packets of settled flows, which is nearly all traffic: two cache lines read, and nothing decided.
//!
//! Each stage runs over the whole batch and fetches what the next will read, so the cache misses of a batch overlap.
//! Only the last stage has effects, and it takes the frames in order.

use super::{Context, Fate, Frame, MAX_BATCH};
use crate::clock::Tick;
use crate::conntrack::{Flows, Lifetimes, Slot, advance_seq};
use crate::counters::Counters;
use crate::packet::ETHERNET_LEN;
use crate::packet::plain::{Plain, Shape};
use crate::route::Hop;
use crate::verdict::Verdict;

/// Calls `$function::<V6, TCP>` for the frame's shape, or gives `$other`.
macro_rules! by_shape {
    ($shape:expr, $self:ident.$function:ident($($argument:expr),*), $other:expr) => {
        if $shape == Shape::Udp4 {
            $self.$function::<false, false>($($argument),*)
        } else if $shape == Shape::Tcp4 {
            $self.$function::<false, true>($($argument),*)
        } else if $shape == Shape::Udp6 {
            $self.$function::<true, false>($($argument),*)
        } else if $shape == Shape::Tcp6 {
            $self.$function::<true, true>($($argument),*)
        } else {
            $other
        }
    };
}

/// What the early stages learn about each frame.
pub(super) struct Lookahead {
    shapes: [Shape; MAX_BATCH],
    hashes: [u64; MAX_BATCH],
    slots: [Slot; MAX_BATCH],
}

impl Default for Lookahead {
    fn default() -> Self {
        Self { shapes: [Shape::Other; MAX_BATCH], hashes: [0; MAX_BATCH], slots: [Slot::default(); MAX_BATCH] }
    }
}

/// The little that the fast path reads, with every pointer already followed.
struct Lane<'a> {
    flows: Flows<'a>,
    stamps: &'a [u16],
    hops: &'a [Hop],
    lifetimes: &'a Lifetimes,
    now: Tick,
}

impl Lookahead {
    /// Forwards what it can, and calls `general` for each other frame in its turn.
    #[inline(always)]
    pub fn run(
        &mut self,
        context: &Context<'_>,
        frames: &mut [Frame<'_>],
        mut general: impl FnMut(usize, &mut Frame<'_>),
    ) {
        let tables = context.tables;
        let lane = Lane {
            flows: context.flows,
            stamps: &tables.stamps,
            hops: &tables.network.hops,
            lifetimes: tables.lifetimes(),
            now: context.now,
        };
        self.fetch_buckets(&lane, frames);
        self.fetch_records(&lane, frames.len());
        let mut next = 0;
        while let Some(at) = self.forward_from(&lane, frames, next) {
            if let Some(frame) = frames.get_mut(at) {
                general(at, frame);
            }
            next = at + 1;
        }
    }

    #[inline(never)]
    fn fetch_buckets(&mut self, lane: &Lane<'_>, frames: &[Frame<'_>]) {
        for ((frame, shape), hash) in frames.iter().zip(&mut self.shapes).zip(&mut self.hashes) {
            *shape = Shape::of(frame.bytes);
            *hash = by_shape!(*shape, lane.hash(frame.bytes), 0);
            lane.flows.index.prefetch(*hash);
        }
    }

    #[inline(never)]
    fn fetch_records(&mut self, lane: &Lane<'_>, count: usize) {
        for ((shape, &hash), slot) in self.shapes.iter_mut().zip(&self.hashes).zip(&mut self.slots).take(count) {
            *slot = lane.flows.index.guess(hash);
            if !slot.has_tag_of(hash) {
                let Some(found) = lane.flows.index.search(hash, Some) else {
                    *shape = Shape::Other;
                    continue;
                };
                *slot = found;
            }
            lane.flows.prefetch_record(slot.id(), matches!(shape, Shape::Udp6 | Shape::Tcp6));
        }
    }

    /// Forwards frames from position `from` on, and returns the position of the first that it cannot.
    #[inline(never)]
    fn forward_from(&self, lane: &Lane<'_>, frames: &mut [Frame<'_>], from: usize) -> Option<usize> {
        let staged = self.shapes.get(from..)?.iter().zip(self.slots.get(from..)?);
        let mut rest = frames.get_mut(from..)?.iter_mut().zip(staged);
        let stopped =
            rest.position(|(frame, (&shape, &slot))| by_shape!(shape, lane.forward(frame, slot), None).is_none());
        stopped.map(|at| from + at)
    }
}

impl Lane<'_> {
    #[inline(always)]
    fn hash<const V6: bool, const TCP: bool>(&self, frame: &[u8]) -> u64 {
        Plain::<V6, TCP>::tuple(frame)
            .map_or(0, |tuple| self.flows.key.hash_wire(&tuple, V6, Plain::<V6, TCP>::PROTOCOL))
    }

    /// `None` leaves the frame as it was, for the general path.
    #[inline(always)]
    fn forward<const V6: bool, const TCP: bool>(&self, frame: &mut Frame<'_>, slot: Slot) -> Option<()> {
        let tuple = Plain::<V6, TCP>::tuple(frame.bytes)?;
        let ip_len = Plain::<V6, TCP>::ip_len(frame.bytes)?;
        let (record, direction) = (self.flows.record(slot.id())?, slot.direction());

        let meta = record.meta();
        if !meta.is_steady(V6, Plain::<V6, TCP>::PROTOCOL, direction) {
            return None;
        }
        let (own, other) = record.wire_tuples(V6, direction);
        let shortcut = record.shortcut(direction);
        if !own.same_as(&tuple)
            || shortcut.ticket() != frame.arrival.ticket
            || *self.stamps.get(shortcut.meter().0 as usize)? != shortcut.stamp()
        {
            return None;
        }
        let hop = self.hops.get(usize::from(shortcut.hop().0)).filter(|hop| ip_len <= hop.mtu.into())?;
        let deltas = record.deltas(direction);
        // Either the second look at the first word, or the swap, shows that all of the above was one flow's.
        if self.lifetimes.is_fresh(meta, self.now) {
            (record.meta() == meta).then_some(())?;
        } else if self.lifetimes.is_expired(meta, self.now) || !record.replace_meta(meta, meta.seen_at(self.now)) {
            return None;
        }

        if TCP {
            let marks = record.marks();
            if let Some(seq) = advance_seq(marks[direction as usize], Plain::<V6, TCP>::seq(frame.bytes)) {
                let mut advanced = marks;
                advanced[direction as usize] = seq;
                record.replace_marks(marks, advanced);
            }
        }
        if Plain::<V6, TCP>::is_unfinished(frame.bytes, &tuple, ip_len) && frame.arrival.is_virtual {
            Plain::<V6, TCP>::finish(frame.bytes, ip_len);
        }
        Plain::<V6, TCP>::translate(frame.bytes, hop.macs, &other.reversed(V6), deltas);
        let account = Counters::account(shortcut.meter(), direction);
        frame.fate = Fate::in_place(Verdict::Forwarded, hop.outlet, ETHERNET_LEN + ip_len, account);
        Some(())
    }
}
