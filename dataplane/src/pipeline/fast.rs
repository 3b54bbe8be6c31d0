//! Plain packets of settled flows, which is nearly all traffic: two cache lines read, and nothing decided.
//!
//! Each stage runs ahead of the next and fetches what the next will read, so the cache misses of a batch overlap.
//! Only the last stage has effects, and it takes the frames in order. Within a stage, each run of frames of one shape
//! has a loop of its own, in which every offset is a constant.

use arrayvec::ArrayVec;

use super::fresh::Fresh;
use super::{Context, Fate, Frame, MAX_BATCH};
use crate::clock::Tick;
use crate::conntrack::{Direction, Flows, Lifetimes, Slot, advance_seq};
use crate::counters::Counters;
use crate::packet::ETHERNET_LEN;
use crate::packet::plain::{Plain, Shape};
use crate::route::Hop;
use crate::verdict::Verdict;

/// The frames that a stage takes in one turn.
const GROUP: usize = 16;

/// Calls `$function::<V6, TCP>` for a shape, or gives `$other`.
macro_rules! by_shape {
    ($shape:expr, $self:ident.$function:ident($($argument:expr),*), $other:expr) => {
        match $shape {
            Shape::Udp4 => $self.$function::<false, false>($($argument),*),
            Shape::Tcp4 => $self.$function::<false, true>($($argument),*),
            Shape::Udp6 => $self.$function::<true, false>($($argument),*),
            Shape::Tcp6 => $self.$function::<true, true>($($argument),*),
            Shape::Other => $other,
        }
    };
}
pub(super) use by_shape;

/// Marks `None` as rare. The compiler takes each early return for an even chance, and so a long chain of checks for
/// dead code at its end, unless they all lead to a cold call.
#[inline(always)]
pub(super) fn usually<T>(outcome: Option<T>) -> Option<T> {
    #[cold]
    #[inline(never)]
    fn rare() {
        std::hint::black_box(());
    }
    if outcome.is_none() {
        rare();
    }
    outcome
}

/// What the early stages learn about a frame.
#[derive(Clone, Copy)]
struct Staged {
    /// The hash of its tuple, and then the slot that this leads to.
    word: u64,
    /// `Other` also for a frame whose tuple is not in the index.
    shape: Shape,
}

/// A plain frame that has no flow.
pub(super) struct Miss {
    pub position: u32,
    pub shape: Shape,
    pub hash: u64,
}

pub(super) struct Lookahead([Staged; MAX_BATCH]);

impl Default for Lookahead {
    fn default() -> Self {
        Self([Staged { word: 0, shape: Shape::Other }; MAX_BATCH])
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
    /// Forwards what it can of at most `MAX_BATCH` frames, and calls `general` for each other frame in its turn.
    #[inline(always)]
    pub fn run(
        &mut self,
        context: &Context<'_>,
        counters: &Counters,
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
        let staged = self.0.get_mut(..frames.len()).unwrap_or_default();

        let (mut ahead, mut misses) = (Ahead::default(), ArrayVec::new());

        // While every frame has a flow the stages take turns, so that one group's lines arrive during another's work.
        let mut at = 0;
        while at < frames.len() {
            lane.look_ahead(frames, staged, &mut ahead, at + 2 * GROUP, &mut misses);
            let end = frames.len().min(at + GROUP);
            let (Some(frames), Some(staged @ [first, ..])) = (frames.get_mut(at..end), staged.get(at..)) else { break };
            match by_shape!(first.shape, lane.forward_run(frames, staged), 0) {
                0 => break,
                forwarded => at += forwarded,
            }
        }
        lane.look_ahead(frames, staged, &mut ahead, frames.len(), &mut misses);

        let mut fresh = Fresh::new(context, counters);
        if !misses.is_empty() {
            fresh.prepare(frames, &misses);
        }
        let mut misses = misses.iter().peekable();
        while let (Some(frames @ [_, ..]), Some(staged @ [first, ..])) = (frames.get_mut(at..), staged.get(at..)) {
            let forwarded = by_shape!(first.shape, lane.forward_run(frames, staged), 0);
            let miss = misses.next_if(|miss| miss.position as usize == at);
            if forwarded == 0 && !miss.is_some_and(|miss| fresh.open(miss, &mut frames[0])) {
                general(at, &mut frames[0]);
            }
            at += forwarded.max(1);
        }
    }
}

/// How many frames of a batch have had their bucket fetched, and their record.
#[derive(Default)]
struct Ahead {
    buckets: usize,
    records: usize,
}

impl Lane<'_> {
    /// Fetches the records of the frames before `end`, and the buckets of one group more.
    #[inline(always)]
    fn look_ahead(
        &self,
        frames: &[Frame<'_>],
        staged: &mut [Staged],
        ahead: &mut Ahead,
        end: usize,
        misses: &mut ArrayVec<Miss, MAX_BATCH>,
    ) {
        let further = frames.len().min(end + GROUP);
        while let (Some(frames @ [first, ..]), Some(staged @ [_, ..])) =
            (frames.get(ahead.buckets..further), staged.get_mut(ahead.buckets..))
        {
            staged[0].shape = Shape::Other;
            ahead.buckets += by_shape!(Shape::of(first.bytes), self.fetch_buckets(frames, staged), 0).max(1);
        }
        if let Some(staged) = staged.get_mut(ahead.records..end.min(frames.len())) {
            self.fetch_records(ahead.records as u32, staged, misses);
            ahead.records += staged.len();
        }
    }

    /// Takes frames for as long as they have this shape, and returns how many that was.
    #[inline(never)]
    fn fetch_buckets<const V6: bool, const TCP: bool>(&self, frames: &[Frame<'_>], staged: &mut [Staged]) -> usize {
        let (key, index) = (*self.flows.key, self.flows.index);
        let mut count = 0;
        for (frame, staged) in frames.iter().zip(staged) {
            let Some(()) = usually(Plain::<V6, TCP>::fits(frame.bytes).then_some(())) else { break };
            let Some(tuple) = Plain::<V6, TCP>::tuple(frame.bytes) else { break };
            let hash = key.hash_wire(&tuple, V6, Plain::<V6, TCP>::PROTOCOL);
            index.prefetch(hash);
            *staged = Staged { word: hash, shape: Plain::<V6, TCP>::SHAPE };
            count += 1;
        }
        count
    }

    #[inline(never)]
    fn fetch_records(&self, first: u32, staged: &mut [Staged], misses: &mut ArrayVec<Miss, MAX_BATCH>) {
        let flows = self.flows;
        for (position, staged) in (first..).zip(staged) {
            let hash = staged.word;
            let mut slot = flows.index.guess(hash);
            if !slot.has_tag_of(hash) {
                let Some(found) = self.search(position, staged, misses) else { continue };
                slot = found;
            }
            flows.prefetch_record(slot.id(), staged.shape.is_v6());
            staged.word = slot.bits();
        }
    }

    #[cold]
    #[inline(never)]
    fn search(&self, position: u32, staged: &mut Staged, misses: &mut ArrayVec<Miss, MAX_BATCH>) -> Option<Slot> {
        let (hash, shape) = (staged.word, staged.shape);
        let found = if self.flows.index.has_tag(hash) { self.flows.index.search(hash, Some) } else { None };
        if found.is_none() && shape != Shape::Other {
            staged.shape = Shape::Other;
            misses.try_push(Miss { position, shape, hash }).ok();
        }
        found
    }

    /// Forwards frames for as long as they have this shape and it can, and returns how many that was.
    #[inline(never)]
    fn forward_run<const V6: bool, const TCP: bool>(&self, frames: &mut [Frame<'_>], staged: &[Staged]) -> usize {
        let mut count = 0;
        for (frame, staged) in frames.iter_mut().zip(staged) {
            if staged.shape != Plain::<V6, TCP>::SHAPE {
                break;
            }
            // The frames of one ring mostly go the same way, so this branch is cheaper than reckoning with either.
            let slot = Slot::from_bits(staged.word);
            let outcome = match slot.direction() {
                Direction::Forward => self.forward::<V6, TCP>(frame, slot.id(), Direction::Forward),
                Direction::Reply => self.forward::<V6, TCP>(frame, slot.id(), Direction::Reply),
            };
            if usually(outcome).is_none() {
                break;
            }
            count += 1;
        }
        count
    }

    /// `None` leaves the frame as it was, for the general path.
    #[inline(always)]
    fn forward<const V6: bool, const TCP: bool>(
        &self,
        frame: &mut Frame<'_>,
        id: u32,
        direction: Direction,
    ) -> Option<()> {
        let bytes = &mut *frame.bytes;
        let ip_len = Plain::<V6, TCP>::ip_len(bytes).filter(|_| Plain::<V6, TCP>::is_steady(bytes))?;
        let record = self.flows.record(id)?;

        let meta = record.meta();
        if !meta.is_steady(V6, Plain::<V6, TCP>::PROTOCOL, direction) {
            return None;
        }
        let shortcut = record.shortcut(direction);
        if shortcut.ticket() != frame.arrival.ticket
            || *self.stamps.get(shortcut.meter().0 as usize)? != shortcut.stamp()
        {
            return None;
        }
        let hop = self.hops.get(usize::from(shortcut.hop().0)).filter(|hop| ip_len <= hop.mtu.into())?;
        let (own, other) = record.wire_tuples(V6, direction);
        if !own.same_as(&Plain::<V6, TCP>::tuple(bytes)?) {
            return None;
        }
        let is_unfinished = Plain::<V6, TCP>::is_unfinished(bytes, &own, ip_len);
        let deltas = record.deltas(direction);
        // Either the second look at the first word, or the swap, shows that all of the above was one flow's.
        if self.lifetimes.is_fresh(meta, self.now) {
            (record.meta() == meta).then_some(())?;
        } else if self.lifetimes.is_expired(meta, self.now) || !record.replace_meta(meta, meta.seen_at(self.now)) {
            return None;
        }

        if TCP && let Some(seq) = advance_seq(record.mark(direction), Plain::<V6, TCP>::seq(bytes)) {
            record.set_mark(direction, seq);
        }
        let account = Counters::account(shortcut.meter(), direction);
        frame.fate = Fate::in_place(Verdict::Forwarded, hop.outlet, ETHERNET_LEN + ip_len, account);
        let to = other.reversed(V6);
        Plain::<V6, TCP>::translate(bytes, hop.macs, &to, deltas);
        if is_unfinished && frame.arrival.is_virtual {
            Plain::<V6, TCP>::finish_translated(bytes, ip_len);
        }
        Some(())
    }
}
