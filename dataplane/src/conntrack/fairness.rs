//! Who gives way when records or SNAT ports run out, and who may have those that are kept back.
//!
//! The programs move flows from phase to phase and tell nobody, so there is no count of what is unproven. A census of a
//! few places stands in for one. It blames a scheme, and in that a frontend and a client if one stands out. A hand then
//! goes round the places, and since each gets its new flow as the hand passes, the oldest come first.

use std::sync::atomic::{AtomicU64, Ordering};

use arrayvec::ArrayVec;

use super::key::HashKey;
use super::meta::{Flags, Meta};
use super::phase::Phase;
use crate::address::{Addr, Tuple};
use crate::clock::Tick;
use crate::layout::{field, placed};

const SCHEME: u64 = 1;
const FRONTEND: u64 = 0xffff << 1;
const CLIENT: u64 = 0xff_ffff << 17;
/// From the widest to the narrowest.
const LEVELS: [u64; 3] = [SCHEME, FRONTEND, CLIENT];
/// In a census: for each level, whether it blames anybody.
const BLAMED_LEVELS: u64 = 7 << 41;
/// How many more searches may rely on it, and the tick in which it was taken.
const USES: u64 = 0x3ff << 44;
const TAKEN_AT: u64 = 0x3ff << 54;

/// The places that a census asks.
const SAMPLES: u32 = 128;
/// The places that show whether somebody holds much.
const FEW_SAMPLES: u32 = 32;
/// The places that one search looks at.
const WINDOW: u32 = 64;

/// Whose a flow is: its scheme, and secret hashes of its frontend and its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Party(u64);

impl Party {
    #[inline]
    pub fn new(key: &HashKey, forward: &Tuple, flags: Flags) -> Self {
        let (address, port) = if flags.has(Flags::EGRESS) { (Addr(0), 0) } else { (forward.dst, forward.dst_port) };
        let is_internal = flags.has(Flags::CLIENT_INTERNAL);
        // An outsider has a whole /64 to send from, where a VPN's clients share one.
        let client = key.hash_address(if is_internal { forward.src } else { forward.src.client() }, 0);
        let frontend = key.hash_address(address, port.into());
        Self(u64::from(is_internal) | frontend & FRONTEND | client & CLIENT)
    }

    /// Whether it may take one of the places that are kept back in `reserve`, given who has those and the `ordinary` ones.
    ///
    /// That is for a client that holds little of either. The last reserve is only for other frontends and schemes than
    /// the one that has most of the ordinary places.
    pub fn may_have(self, reserve: &impl Places, is_last: bool, ordinary: &impl Places) -> bool {
        let is_small = |level, places: &dyn Fn(u64) -> u32, part| places(level) * part < FEW_SAMPLES;
        let (in_ordinary, in_reserve) = (|level| self.held(level, ordinary), |level| self.held(level, reserve));
        is_small(CLIENT, &in_ordinary, 8)
            && is_small(CLIENT, &in_reserve, 3)
            && (!is_last || is_small(SCHEME | FRONTEND, &in_ordinary, 2))
    }

    /// How many of `FEW_SAMPLES` places are held by those who agree with it on `level`.
    fn held(self, level: u64, places: &impl Places) -> u32 {
        let holders = (0..FEW_SAMPLES).filter_map(|n| places.holder(evenly(n, FEW_SAMPLES, places.len())));
        holders.filter(|holder| (holder.0 ^ self.0) & level == 0).count() as u32
    }
}

fn evenly(n: u32, samples: u32, len: u32) -> u32 {
    (u64::from(n) * u64::from(len) / u64::from(samples)) as u32
}

/// An exchange that is finished comes before any that is not, whose answer may be on its way to that port.
fn staleness(meta: Meta, now: Tick) -> i32 {
    meta.idle(now) + if meta.phase() == Phase::Exchange { 1 << 24 } else { 0 }
}

/// What a place is to a new flow.
pub(crate) enum Offer<T> {
    /// Its flow is proven, or it is not to be had for another reason.
    Nothing,
    /// It is free, or its flow is over.
    Spent(T),
    Unproven(T, Party, Meta),
}

/// A ring of records, or of ports.
pub(crate) trait Places {
    /// What the caller needs to take a place.
    type Place;
    /// Of this many flows that are due to give way, the one that has been idle longest does.
    const CHOICE: u32;

    fn len(&self) -> u32;

    fn offer(&self, position: u32) -> Offer<Self::Place>;

    /// Who has a place, proven or not.
    fn holder(&self, position: u32) -> Option<Party>;
}

/// The place that a search has found.
pub(crate) enum Found<T> {
    /// It is spent, or held by whoever is to blame.
    Due(T),
    /// Its holder is no less to blame than the newcomer.
    LastResort(T),
}

/// Whom the last census blamed.
#[derive(Clone, Copy)]
struct Census(u64);

impl Census {
    #[cold]
    #[inline(never)]
    fn take(places: &impl Places, from: u32, now: Tick) -> Self {
        let (len, samples) = (places.len(), SAMPLES.min(places.len()));
        let mut parties = ArrayVec::<u64, { SAMPLES as usize }>::new();
        for n in 0..samples {
            if let Offer::Unproven(_, party, _) = places.offer((from + evenly(n, samples, len)) % len) {
                parties.push(party.0);
            }
        }
        let mut word = placed((len / 16).min(field(USES, USES) as u32).into(), USES) | placed(now.0.into(), TAKEN_AT);
        for (n, level) in LEVELS.into_iter().enumerate() {
            parties.sort_unstable_by_key(|party| party & level);
            let largest = parties.chunk_by(|a, b| (a ^ b) & level == 0).max_by_key(|group| group.len());
            if let Some(group @ [first, ..]) = largest
                && group.len() * 4 >= parties.len()
                && (group.len() > 1 || level != CLIENT)
            {
                word |= first & level | placed(1 << n, BLAMED_LEVELS);
                parties.retain(|party| (*party ^ word) & level == 0);
            }
        }
        Self(word)
    }

    /// On how many levels, from the widest on, the party is among those who are blamed.
    #[inline]
    fn blame(self, party: Party) -> usize {
        let is_blamed =
            |&(n, level): &(usize, u64)| field(self.0, BLAMED_LEVELS) >> n & 1 == 0 || (party.0 ^ self.0) & level == 0;
        LEVELS.into_iter().enumerate().take_while(is_blamed).count()
    }
}

/// Where the search of one ring goes on. It is a hint: workers that race for it only look at some places twice, and
/// nothing is published through it.
#[derive(Default)]
pub(crate) struct Hand {
    position: AtomicU64,
    census: AtomicU64,
}

impl Hand {
    #[inline]
    pub fn position(&self) -> u32 {
        self.position.load(Ordering::Relaxed) as u32
    }

    #[inline]
    pub fn move_to(&self, position: u32) {
        self.position.store(position.into(), Ordering::Relaxed);
    }

    /// A hand that stands where this one does, for a search that is to change nothing.
    pub fn copy(&self) -> Self {
        let [position, census] = [&self.position, &self.census].map(|word| word.load(Ordering::Relaxed).into());
        Self { position, census }
    }

    /// Finds the place that `newcomer` is to have, and moves on past it.
    #[inline]
    pub fn search<P: Places>(&self, places: &P, newcomer: Party, now: Tick) -> Option<Found<P::Place>> {
        let len = Some(places.len()).filter(|&len| len > 0)?;
        let (mut at, stored) = (self.position() % len, self.census.load(Ordering::Relaxed));
        let is_current = stored & USES != 0 && stored & TAKEN_AT == placed(now.0.into(), TAKEN_AT);
        let census = if is_current { Census(stored - placed(1, USES)) } else { Census::take(places, at, now) };
        // The best so far, with its blame and idle time, and the position after it.
        let mut best: Option<(P::Place, (usize, i32), u32)> = None;
        let (least_blame, mut due, mut has_seen_any) = (census.blame(newcomer), 0, false);
        for _ in 0..WINDOW.min(len) {
            let offer = places.offer(at);
            at = if at + 1 < len { at + 1 } else { 0 };
            let (place, rank) = match offer {
                Offer::Nothing => continue,
                Offer::Spent(place) => (place, (LEVELS.len(), i32::MAX)),
                Offer::Unproven(place, party, meta) => (place, (census.blame(party), staleness(meta, now))),
            };
            has_seen_any = true;
            if rank.0 >= least_blame && best.as_ref().is_none_or(|best| rank > best.1) {
                best = Some((place, rank, at));
            }
            due += u32::from(rank.0 == LEVELS.len());
            if due == P::CHOICE || rank.1 == i32::MAX {
                break;
            }
        }
        // If the search saw candidates but none of a blamed party, the census is out of date. Zero makes the next search
        // take a new one.
        self.census.store(if due == 0 && has_seen_any { 0 } else { census.0 }, Ordering::Relaxed);
        self.move_to(best.as_ref().filter(|_| due > 0).map_or(at, |best| best.2));
        best.map(|(place, ..)| if due > 0 { Found::Due(place) } else { Found::LastResort(place) })
    }
}
