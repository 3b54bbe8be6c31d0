//! `ClientIP` affinity: which backend a client last had, in a fixed table that outlives the process.
//!
//! An entry, or tie, is two words, and is stored format. The second holds the backend's fingerprint and the tick of the
//! last connection. The first is the key mixed with the second, so an entry torn by a race or a kill matches no client.
//!
//! In an unproven tie the tick's top bit is set, and the key's lowest 12 bits stand for the Service port and the
//! scheme.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::word::{Line, load, store};
use crate::address::{mix, spread};
use crate::clock::Tick;

/// In the second word, in place of the tick's top bit: the client has never answered its backend.
const UNPROVEN: u64 = 1 << 31;
/// In the key of such a tie, these bits stand for its Service and scheme.
const GROUP: u64 = 0xfff;
/// The longest timeout that Kubernetes allows.
const LONGEST: u32 = Tick::span(86_400);

#[derive(Clone, Copy)]
pub(crate) struct Affinity<'t> {
    lines: &'t [Line],
}

/// A proven tie, apart from any clock. Its key means the same to every gateway of a fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortableTie {
    pub key: u64,
    pub fingerprint: u32,
    pub age: Duration,
}

#[derive(Clone, Copy)]
struct Tie {
    key: u64,
    value: u64,
}

impl Tie {
    fn read([check, value]: &[AtomicU64; 2]) -> Self {
        let value = load(value);
        Self { key: load(check) ^ mix(value), value }
    }

    fn is_for(self, key: u64) -> bool {
        (self.key ^ key) & !GROUP == 0
    }

    fn fingerprint(self) -> u32 {
        (self.value >> 32) as u32
    }

    fn group(self) -> Option<u64> {
        (self.value & UNPROVEN != 0).then_some(self.key & GROUP)
    }

    fn age(self, now: Tick) -> u32 {
        Tick(now.0 << 1).since(Tick((self.value as u32) << 1)) >> 1
    }
}

impl<'t> Affinity<'t> {
    pub fn new(lines: &'t [Line]) -> Self {
        Self { lines }
    }

    fn entries(self, key: u64) -> &'t [[AtomicU64; 2]] {
        self.lines.get(spread(key, self.lines.len())).map_or(&[], |line| line.as_chunks().0)
    }

    fn find(self, key: u64) -> Option<Tie> {
        self.entries(key).iter().map(Tie::read).find(|tie| tie.is_for(key))
    }

    /// The fingerprint of the client's backend, if it connected in the last `timeout` ticks.
    pub fn recall(self, key: u64, now: Tick, timeout: u32) -> Option<u32> {
        self.find(key).filter(|tie| tie.age(now) <= timeout).map(Tie::fingerprint)
    }

    /// Ties a client that has only asked to connect. `group` is a hash of its Service and scheme.
    ///
    /// Says whether an unproven tie of the same group gave way.
    pub fn propose(self, key: u64, group: u64, fingerprint: u32, now: Tick) -> bool {
        if self.find(key).is_some_and(|tie| tie.group().is_none() && tie.fingerprint() == fingerprint) {
            self.confirm(key, fingerprint, now);
            return false;
        }
        let tie = Tie { key: key & !GROUP | group & GROUP, value: value(fingerprint, now) | UNPROVEN };
        self.place(tie, now).is_some_and(|old| !old.is_for(key) && old.group() == tie.group())
    }

    /// Ties a client that has answered its backend.
    pub fn confirm(self, key: u64, fingerprint: u32, now: Tick) {
        self.place(Tie { key, value: value(fingerprint, now) }, now);
    }

    /// Replaces the client's tie, else a dead one, else the oldest unproven one of the group that is busiest in the line.
    /// Only a proven tie replaces another's that is proven. Returns the tie that was there.
    fn place(self, new: Tie, now: Tick) -> Option<Tie> {
        let entries = self.entries(new.key).first_chunk::<4>()?;
        let ties = entries.each_ref().map(Tie::read);
        let of_group = |tie: Tie| ties.iter().filter(move |other| other.group() == tie.group()).map(|it| it.age(now));
        // The age of the newest tie in the newcomer's group. Another group counts as busier only if at least two of its
        // ties are newer than that.
        let last = of_group(new).min().filter(|_| new.group().is_some()).unwrap_or(u32::MAX);
        let rank = |&tie: &Tie| {
            let is_own = tie.group() == new.group();
            let busyness =
                tie.group().map(|_| if is_own { 3 } else { 2 * of_group(tie).filter(|&age| age < last).count() });
            (tie.is_for(new.key), tie.value == 0 || tie.age(now) > LONGEST, busyness, tie.age(now))
        };
        let ([check, stored], old) = entries.iter().zip(ties).max_by_key(|(_, tie)| rank(tie))?;
        if new.group().is_some() && matches!(rank(&old), (false, false, None, _)) {
            return None;
        }
        store(stored, new.value);
        store(check, new.key ^ mix(new.value));
        Some(old)
    }

    /// The proven ties in these lines, which may reach past the end.
    pub fn proven(self, lines: Range<usize>, now: Tick) -> impl Iterator<Item = PortableTie> {
        let lines = self.lines.iter().skip(lines.start).take(lines.len());
        let ties = lines.flat_map(|line| line.as_chunks().0).map(Tie::read);
        let portable = move |tie: Tie| PortableTie {
            key: tie.key,
            fingerprint: tie.fingerprint(),
            age: Tick::duration(tie.age(now)),
        };
        ties.filter(move |tie| tie.value != 0 && tie.group().is_none() && tie.age(now) <= LONGEST).map(portable)
    }

    /// Takes another gateway's tie, unless the client has a later one here. Clocks tick apart, so an echo may seem a little later.
    pub fn merge(self, tie: PortableTie, now: Tick) {
        let then = now.minus(tie.age);
        let margin = |own: Tie| if own.fingerprint() == tie.fingerprint { 4 } else { 0 };
        if self.find(tie.key).is_none_or(|own| own.group().is_some() || own.age(now) > now.since(then) + margin(own)) {
            self.place(Tie { key: tie.key, value: value(tie.fingerprint, then) }, now);
        }
    }

    pub fn import(self, old: Affinity<'_>, now: Tick) {
        for tie in old.lines.as_flattened().as_chunks().0.iter().map(Tie::read).filter(|tie| tie.value != 0) {
            self.place(tie, now);
        }
    }
}

fn value(fingerprint: u32, now: Tick) -> u64 {
    u64::from(fingerprint) << 32 | u64::from(now.0) & !UNPROVEN
}
