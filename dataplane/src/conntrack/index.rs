//! The hash index from a tuple to its record. The steering program reads it too, and shares this layout.
//!
//! A bucket is one cache line: seven slots, then a control word. Control byte `n` is zero if slot `n` is free, else the
//! top byte of its tag. The last byte counts the keys that found this bucket full and went on to the next.
//!
//! The index lives in a BPF array that the programs read, so a flow is steered exactly as long as it exists, even when its
//! Service is gone or `dpd` is down. Rebuilding it at each start also repairs what a killed writer left.

use std::sync::atomic::AtomicU64;

use super::meta::Direction;
use super::word::{Line, load, replace, store, update};
use crate::address::spread;
use crate::cpu::Quad;
use crate::hint::{expect, prefetch, usually};
use crate::layout::*;

const CONTROL: usize = BUCKET_SLOTS;
const OVERFLOW_ONE: u64 = placed(1, BUCKET_OVERFLOW);
const LOW_BITS: u64 = 0x0001_0101_0101_0101;
const HIGH_BITS: u64 = LOW_BITS << 7;

/// One direction of a flow in the index: the `SLOT_` fields of the layout. The default has a tag that no hash has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slot(u64);

impl Slot {
    /// `routing` is one of the two `SLOT_` flags about it, or zero.
    #[inline(always)]
    pub(super) fn new(hash: u64, id: u32, direction: Direction, routing: u64) -> Self {
        Self(placed(hash, SLOT_TAG) | routing | placed(id.into(), SLOT_RECORD) | direction as u64)
    }

    /// Zero if it has the tag of `hash`. Several can be joined and then tested with one branch.
    #[inline(always)]
    pub fn tag_difference(self, hash: u64) -> u32 {
        field(self.0, SLOT_TAG) as u32 ^ tag(hash)
    }

    #[inline(always)]
    pub fn has_tag_of(self, hash: u64) -> bool {
        self.tag_difference(hash) == 0
    }

    #[inline(always)]
    pub fn id(self) -> u32 {
        field(self.0, SLOT_RECORD) as u32
    }

    #[inline(always)]
    pub fn direction(self) -> Direction {
        if self.0 & SLOT_DIRECTION == 0 { Direction::Forward } else { Direction::Reply }
    }
}

/// The half of the hash that does not choose the bucket. Its top bit is always set.
#[inline(always)]
fn tag(hash: u64) -> u32 {
    hash as u32
}

/// The high bit of each control byte that may equal the tag's. The lowest is exact; those above may be false.
#[inline(always)]
fn matches(control: u64, hash: u64) -> u64 {
    let differences = control ^ (u64::from(tag(hash) >> 24) * LOW_BITS);
    differences.wrapping_sub(LOW_BITS) & !differences & HIGH_BITS
}

#[inline(always)]
fn free_position(control: u64) -> usize {
    (!control & HIGH_BITS).trailing_zeros() as usize / 8
}

/// The first free position of a bucket that has one, and its control word once `slot` is there.
#[inline(always)]
fn seat(control: u64, slot: Slot) -> (usize, u64) {
    let position = free_position(control) % 8;
    (position, control | (slot.0 >> 56) << (8 * position))
}

/// A bucket as it was seen, with a free position.
#[derive(Clone, Copy)]
pub(crate) struct Vacancy<'t> {
    bucket: &'t Line,
    control: u64,
}

/// The control word that an insertion left, if the slot was then the only one with its tag.
#[derive(Clone, Copy)]
pub(super) struct Receipt<'t>(Option<(&'t AtomicU64, u64)>);

impl Receipt<'_> {
    /// `true` only if no other slot has the tag even now.
    #[inline(always)]
    pub fn is_alone(self) -> bool {
        self.0.is_some_and(|(control, after)| load(control) == after)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Index<'t> {
    pub(super) buckets: &'t [Line],
}

impl<'t> Index<'t> {
    /// The first bucket in which `hash` may be.
    #[inline(always)]
    pub fn home(self, hash: u64) -> u32 {
        spread(hash, self.buckets.len()) as u32
    }

    #[inline(always)]
    pub fn four_homes(self, hashes: Quad) -> Quad {
        (hashes >> 32).times_low(self.buckets.len() as u64) >> 32
    }

    #[inline(always)]
    pub fn prefetch(self, home: u32) {
        prefetch(self.buckets.as_ptr().wrapping_add(home as usize));
    }

    #[inline(always)]
    pub fn prefetch_home_of(self, hash: u64) {
        self.prefetch(self.home(hash));
    }

    /// The likeliest slot for `hash` in its home, with no branch. The caller checks its tag.
    #[inline(always)]
    pub fn guess(self, home: u32, hash: u64) -> Slot {
        let Some(bucket) = usually(self.buckets.get(home as usize)) else { return Slot::default() };
        let position = matches(load(&bucket[CONTROL]), hash).trailing_zeros() / 8;
        Slot(load(&bucket[position as usize % 8]))
    }

    /// The buckets in which `hash` may be, in order.
    #[inline(always)]
    fn path(self, hash: u64) -> impl Iterator<Item = &'t Line> {
        let (home, len) = (spread(hash, self.buckets.len()), self.buckets.len());
        (home..home + MAX_PROBES).map_while(move |at| self.buckets.get(if at < len { at } else { at - len }))
    }

    /// Offers each slot that has the tag of `hash` to `accept`, until that returns something.
    #[inline(always)]
    pub fn search<T>(self, hash: u64, mut accept: impl FnMut(Slot) -> Option<T>) -> Option<T> {
        for bucket in self.path(hash) {
            let control = load(&bucket[CONTROL]);
            let mut candidates = matches(control, hash);
            while candidates != 0 {
                let slot = Slot(load(&bucket[candidates.trailing_zeros() as usize / 8 % 8]));
                if slot.has_tag_of(hash)
                    && let Some(found) = accept(slot)
                {
                    return Some(found);
                }
                candidates &= candidates - 1;
            }
            if control < OVERFLOW_ONE {
                break;
            }
        }
        None
    }

    /// The home bucket of `hash`, and its control word, if no key has had to go past it.
    #[inline(always)]
    fn settled_home(self, hash: u64) -> Option<(&'t Line, u64)> {
        let bucket = usually(self.buckets.get(self.home(hash) as usize))?;
        let control = load(&bucket[CONTROL]);
        expect(control < OVERFLOW_ONE).map(|()| (bucket, control))
    }

    /// Whether some slot has the tag of `hash`. If none has, no flow has the tuple.
    #[inline(always)]
    pub fn has_tag(self, hash: u64) -> bool {
        self.find_tag(hash).is_some()
    }

    /// The first slot that has the tag of `hash`, where it is likely that none has.
    #[inline(always)]
    pub fn find_tag(self, hash: u64) -> Option<Slot> {
        if self.may_have_tag(hash) { self.search_for_tag(hash) } else { None }
    }

    /// As `has_tag`, at a glance: `true` may be wrong.
    #[inline(always)]
    pub fn may_have_tag(self, hash: u64) -> bool {
        self.settled_home(hash).is_none_or(|(_, control)| matches(control, hash) != 0)
    }

    #[cold]
    #[inline(never)]
    fn search_for_tag(self, hash: u64) -> Option<Slot> {
        self.search(hash, Some)
    }

    /// Room in the home bucket, if that shows at a glance that no slot has the tag of `hash`.
    #[inline(always)]
    pub fn vacancy(self, hash: u64) -> Option<Vacancy<'t>> {
        let (bucket, control) = self.settled_home(hash)?;
        expect(matches(control, hash) == 0)?;
        expect(!control & HIGH_BITS != 0)?;
        Some(Vacancy { bucket, control })
    }

    /// Adds `slot`, at `vacancy` if that is still as it was; `None` if every bucket on its path is full.
    #[inline(always)]
    pub(super) fn insert(self, hash: u64, slot: Slot, vacancy: Option<Vacancy<'t>>) -> Option<Receipt<'t>> {
        if let Some(Vacancy { bucket, control }) = vacancy
            && let (position, after) = seat(control, slot)
            && replace(&bucket[CONTROL], control, after)
        {
            store(&bucket[position], slot.0);
            return Some(Receipt(Some((&bucket[CONTROL], after))));
        }
        self.insert_along_path(hash, slot).then_some(Receipt(None))
    }

    #[cold]
    #[inline(never)]
    fn insert_along_path(self, hash: u64, slot: Slot) -> bool {
        for bucket in self.path(hash) {
            let claim = |control: u64| match free_position(control) {
                position @ ..BUCKET_SLOTS => Some(control | (slot.0 >> 56) << (8 * position)),
                _ => Some(control.checked_add(OVERFLOW_ONE).unwrap_or(control)),
            };
            if let Some(position @ ..BUCKET_SLOTS) = update(&bucket[CONTROL], claim).map(free_position) {
                store(&bucket[position], slot.0);
                return true;
            }
        }
        self.forget_overflow(hash, MAX_PROBES);
        false
    }

    /// Adds `slot` if its first bucket has room and shows at a glance that the key is new. Only for a sole writer, which
    /// is spared the atomic swap that would hold up the memory accesses behind it.
    #[inline(always)]
    pub(super) fn insert_alone(self, hash: u64, slot: Slot) -> bool {
        let Some(Vacancy { bucket, control }) = self.vacancy(hash) else { return false };
        let (position, after) = seat(control, slot);
        store(&bucket[CONTROL], after);
        store(&bucket[position], slot.0);
        true
    }

    /// Removes `slot` if it is there.
    #[inline]
    pub(super) fn remove(self, hash: u64, slot: Slot) {
        for (passed, bucket) in self.path(hash).enumerate() {
            let control = load(&bucket[CONTROL]);
            let mut candidates = matches(control, hash);
            while candidates != 0 {
                let position = candidates.trailing_zeros() as usize / 8 % 8;
                if replace(&bucket[position], slot.0, 0) {
                    update(&bucket[CONTROL], |control| Some(control & !(0xff << (8 * position))));
                    return self.forget_overflow(hash, passed);
                }
                candidates &= candidates - 1;
            }
            if control < OVERFLOW_ONE {
                return;
            }
        }
    }

    /// Takes a key out of the overflow counts of its first `passed` buckets. A count that reached its limit stays there.
    #[inline]
    fn forget_overflow(self, hash: u64, passed: usize) {
        for bucket in self.path(hash).take(passed) {
            update(&bucket[CONTROL], |control| {
                control.checked_sub(OVERFLOW_ONE).filter(|_| !control & BUCKET_OVERFLOW != 0)
            });
        }
    }

    #[cfg(test)]
    pub(super) fn occupied(self) -> usize {
        self.buckets.iter().map(|bucket| (load(&bucket[CONTROL]) & HIGH_BITS).count_ones() as usize).sum()
    }
}
