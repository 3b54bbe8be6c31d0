//! Maglev hashing (Eisenbud et al., NSDI 2016): each backend claims slots in its own fixed order, in turn.
//!
//! Gateways agree without talking only while the hashes and sizes here stay as they are, across releases too.
//!
//! A table has 2,048 slots for up to 16 backends, 8,192 for up to 128, and 65,521 beyond. Crossing a step gives most
//! new flows another backend, so `nat` and `dsr` Services, whose gateways must agree without talking, always have the
//! largest. Each backend draws its slots by a hash and not by the paper's fixed stride, with which two backends can
//! fall into step and move a quarter of the flows at once. A start with very many Services builds their tables
//! afterwards, 1,600 a second. Until then a worker works out the one slot that a new flow needs, with the same result.
//!
//! A Service's ports share a table where they have the same backends. In a Service with more than 128 ports, counting
//! each family, only the backends' addresses count for that, so a range of ports needs one table. Past 256 different
//! tables in one Service, the size follows the number of backends whatever the forwarding.

use std::ops::RangeInclusive;
use std::sync::Arc;

use ahash::HashMap;

use crate::address::{Tuple, mix, spread};

const SEED: u64 = 0x6d61_676c_6576_0001;
/// The most backends for each table size. With these, under 4% of the others' flows move when one backend leaves.
const STEPS: [(usize, usize); 2] = [(16, 2048), (128, 8192)];
const LARGEST: usize = 65521;
/// The counts of backends whose table may be left for later, and its size.
const DEFERRABLE: RangeInclusive<usize> = 2..=STEPS[0].0;
const SMALLEST: usize = STEPS[0].1;

/// The next slot that a backend asks for. Its draws start from its identity.
#[inline(always)]
fn next_slot(draw: &mut u64, size: usize) -> usize {
    *draw = draw.wrapping_add(1);
    spread(mix(*draw ^ SEED), size)
}

/// A table from hash to backend. One that is left for later has only the backends' positions, in the order of their turns.
#[derive(Clone, Debug, Default)]
pub(crate) struct Maglev(Arc<[u16]>);

impl Maglev {
    /// Builds the table for `members`: each a position to return, and an identity.
    ///
    /// With `fixed_size` the size does not follow the count, so that no change of the count reshuffles all flows.
    pub fn new(members: impl Iterator<Item = (u16, u64)>, fixed_size: bool) -> Self {
        let mut members: Vec<(u16, u64)> = members.take(LARGEST).collect();
        members.sort_unstable_by_key(|member| member.1);
        if members.len() < 2 {
            return Self(members.iter().map(|&(position, _)| position).collect());
        }
        let size = Self::size(members.len(), fixed_size);

        const FREE: u16 = u16::MAX;
        let mut table = vec![FREE; size];
        // The paper's fixed strides let two backends fall into step, and then a quarter of the flows can move at once.
        for turn in (0..members.len()).cycle().take(size) {
            let (position, draw) = &mut members[turn];
            let slot = loop {
                let slot = next_slot(draw, size);
                if table[slot] == FREE {
                    break slot;
                }
            };
            table[slot] = *position;
        }
        Self(table.into())
    }

    fn deferred(members: &[(u16, u64)]) -> Self {
        let mut members = members.to_vec();
        members.sort_unstable_by_key(|member| member.1);
        Self(members.iter().map(|&(position, _)| position).collect())
    }

    #[inline(always)]
    pub fn is_deferred(&self) -> bool {
        DEFERRABLE.contains(&self.0.len())
    }

    /// What the table will have in the hash's slot. It fills one in thought up to that slot, which takes microseconds.
    #[cold]
    fn foretell(&self, hash: u64, identity: impl Fn(u16) -> u64) -> Option<&u16> {
        let (wanted, mut taken, mut draws) = (spread(hash, SMALLEST), [0u64; SMALLEST / 64], [0; *DEFERRABLE.end()]);
        draws.iter_mut().zip(&*self.0).for_each(|(draw, &position)| *draw = identity(position));
        for turn in (0..self.0.len()).cycle().take(SMALLEST) {
            let slot = loop {
                let slot = next_slot(draws.get_mut(turn)?, SMALLEST);
                let (word, bit) = (taken.get_mut(slot / 64)?, 1 << (slot % 64));
                if std::mem::replace(word, *word | bit) & bit == 0 {
                    break slot;
                }
            };
            if slot == wanted {
                return self.0.get(turn);
            }
        }
        None
    }

    fn size(members: usize, fixed_size: bool) -> usize {
        let step = STEPS.iter().find(|&&(most, _)| !fixed_size && members <= most);
        if members < 2 { members } else { step.map_or(LARGEST, |&(_, size)| size) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `identity` gives that of the backend at a position.
    #[inline(always)]
    pub fn slot(&self, hash: u64, identity: impl Fn(u16) -> u64) -> Option<&u16> {
        if self.is_deferred() { self.foretell(hash, identity) } else { self.0.get(spread(hash, self.0.len())) }
    }
}

/// The tables of one Service, which its ports share where they have the same members.
pub(crate) struct Maglevs {
    by_members: HashMap<Vec<(u16, u64)>, Maglev>,
    may_defer: bool,
}

impl Maglevs {
    /// Past this many different tables, 32 MiB of them, the size follows the count after all.
    const MOST_FIXED: usize = 256;

    pub fn new(may_defer: bool) -> Self {
        Self { by_members: HashMap::default(), may_defer }
    }

    /// `earlier` is a table that was made for the same members.
    pub fn get(&mut self, members: Vec<(u16, u64)>, fixed_size: bool, earlier: Option<&Maglev>) -> Maglev {
        let fixed_size = fixed_size && self.by_members.len() < Self::MOST_FIXED;
        let is_deferred = self.may_defer && !fixed_size && DEFERRABLE.contains(&members.len());
        let make = |members: &Vec<_>| {
            let fitting = earlier.filter(|table| table.0.len() == Maglev::size(members.len(), fixed_size));
            let new = || {
                if is_deferred { Maglev::deferred(members) } else { Maglev::new(members.iter().copied(), fixed_size) }
            };
            fitting.cloned().unwrap_or_else(new)
        };
        self.by_members.entry(members).or_insert_with_key(make).clone()
    }
}

#[inline(always)]
pub(crate) fn flow_hash(tuple: &Tuple) -> u64 {
    let ports = u64::from(tuple.src_port) << 16 | u64::from(tuple.dst_port) | (tuple.protocol as u64) << 32;
    tuple.src.stable_hash(tuple.dst.stable_hash(SEED) ^ ports)
}

/// With affinity only the client's address counts, so every frontend and every gateway starts it on the same backend.
#[inline]
pub(crate) fn client_hash(tuple: &Tuple) -> u64 {
    tuple.src.stable_hash(SEED)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::Protocol;

    fn members(count: u16, salt: u64) -> Vec<(u16, u64)> {
        (0..count).map(|n| (n, mix(u64::from(n) + (salt << 32)))).collect()
    }

    #[test]
    fn shares_differ_by_at_most_one_slot() {
        for count in [2, 3, 16, 17, 128, 129, 5000] {
            let table = Maglev::new(members(count, 1).into_iter(), false);
            let mut shares = vec![0; count.into()];
            table.0.iter().for_each(|&position| shares[usize::from(position)] += 1);
            assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1, "{count} backends");
        }
    }

    #[test]
    fn a_deferred_table_chooses_as_the_finished_one_does() {
        for members in [2, 3, 16].map(|count| members(count, 3)) {
            let tables = [Maglev::deferred(&members), Maglev::new(members.iter().copied(), false)];
            for hash in (0..1000).map(mix) {
                let [early, late] = tables.each_ref().map(|it| it.slot(hash, |at| members[usize::from(at)].1).unwrap());
                assert_eq!(early, late);
            }
        }
    }

    #[test]
    fn the_order_of_backends_does_not_matter() {
        let forward = Maglev::new(members(40, 2).into_iter(), false);
        assert_eq!(forward.0, Maglev::new(members(40, 2).into_iter().rev(), false).0);
    }

    #[test]
    fn under_four_percent_of_other_backends_flows_move_when_one_leaves() {
        for (count, fixed) in [(3, false), (8, false), (16, false), (18, false), (128, false), (500, false), (17, true)]
        {
            for salt in 0..if count <= 16 { 300 } else { 10 } {
                let before = Maglev::new(members(count, salt).into_iter(), fixed);
                let after = Maglev::new(members(count, salt).into_iter().skip(1), fixed);
                assert_eq!(before.0.len(), after.0.len());
                let others: Vec<_> = before.0.iter().zip(&*after.0).filter(|(was, _)| **was != 0).collect();
                let moved = others.iter().filter(|(was, is)| was != is).count();
                assert!(moved * 25 < others.len(), "{moved} of {} moved among {count} backends", others.len());
            }
        }
    }

    #[test]
    fn the_choice_is_the_same_in_every_release() {
        let table = Maglev::new(members(10, 0).into_iter(), true);
        let choice = |port: u16| {
            let client = ([198, 51, 100, 7], port).into();
            *table.slot(flow_hash(&Tuple::new(Protocol::Tcp, client, ([203, 0, 113, 1], 443).into())), |_| 0).unwrap()
        };
        assert_eq!([4000, 4001, 4002, 4003, 4004, 4005].map(choice), [3, 7, 3, 9, 0, 3]);
    }
}
