//! Longest-prefix match, flattened into sorted boundaries so that a lookup reads two or three cache lines.

use ipnet::IpNet;

use crate::address::Addr;
use crate::prefetch::prefetch;

/// Sorted keys, cut into blocks. With more than one block, the first key of each stands in a summary at the front.
#[derive(Clone, Debug, Default)]
struct Sorted<K> {
    keys: Box<[K]>,
    summary_len: u32,
}

impl<K: Copy + Ord> Sorted<K> {
    const BLOCK: usize = 16;

    fn new(keys: Vec<K>) -> Self {
        let summary: Vec<K> = keys.iter().copied().step_by(Self::BLOCK).filter(|_| keys.len() > Self::BLOCK).collect();
        Self { summary_len: summary.len() as u32, keys: summary.into_iter().chain(keys).collect() }
    }

    /// The block in which `key` would lie, and how many keys come before that.
    #[inline(always)]
    fn block(&self, key: K) -> (&[K], usize) {
        if self.summary_len == 0 {
            return (&self.keys, 0);
        }
        let (summary, keys) = self.keys.split_at_checked(self.summary_len as usize).unwrap_or_default();
        let start = summary.partition_point(|&first| first <= key).saturating_sub(1) * Self::BLOCK;
        (keys.get(start..keys.len().min(start + Self::BLOCK)).unwrap_or_default(), start)
    }

    /// How many keys lie at or below `key`.
    #[inline(always)]
    fn rank(&self, key: K) -> usize {
        match *self.keys {
            // No prefix, or one: most sets are no more.
            [] => 0,
            [first, second] => usize::from(first <= key) + usize::from(second <= key),
            _ => {
                let (block, before) = self.block(key);
                before + block.partition_point(|&other| other <= key)
            }
        }
    }

    #[inline(always)]
    fn prefetch_summary(&self) {
        prefetch(self.keys.as_ptr());
        prefetch(self.keys.as_ptr().wrapping_add(self.summary_len as usize));
    }

    #[inline(always)]
    fn prefetch_block(&self, key: K) {
        if self.summary_len != 0 {
            let block = self.block(key).0.as_ptr();
            (0..=Self::BLOCK).step_by(64 / size_of::<K>()).for_each(|at| prefetch(block.wrapping_add(at)));
        }
    }
}

/// The addresses of each family at which the answer changes.
#[derive(Clone, Debug, Default)]
struct Boundaries {
    v4: Sorted<u32>,
    v6: Sorted<u128>,
}

impl Boundaries {
    fn new([v4, v6]: [&[(u128, Option<u32>)]; 2]) -> Self {
        let (v4, v6) = (v4.iter().map(|step| step.0 as u32).collect(), v6.iter().map(|step| step.0).collect());
        Self { v4: Sorted::new(v4), v6: Sorted::new(v6) }
    }

    /// How many boundaries of its family lie at or below `address`.
    #[inline(always)]
    fn rank(&self, address: Addr) -> usize {
        if address.is_v6() { self.v6.rank(address.0) } else { self.v4.rank(address.0 as u32) }
    }
}

/// For one family: each address from which on another prefix is the longest, with that prefix's position, if any.
fn flatten(prefixes: impl Iterator<Item = IpNet>, v6: bool) -> Vec<(u128, Option<u32>)> {
    let span = |prefix: IpNet| match prefix {
        IpNet::V4(net) => (!v6).then(|| (net.network().to_bits().into(), net.broadcast().to_bits().into())),
        IpNet::V6(net) => v6.then(|| (net.network().to_bits(), net.broadcast().to_bits())),
    };
    let mut spans: Vec<(u128, u128, u32)> =
        prefixes.zip(0..).filter_map(|(prefix, at)| span(prefix).map(|(first, last)| (first, last, at))).collect();
    spans.sort_unstable_by_key(|&(first, last, at)| (first, std::cmp::Reverse(last), at));
    spans.dedup_by_key(|&mut (first, last, _)| (first, last));

    let top = if v6 { u128::MAX } else { u32::MAX.into() };
    let mut steps: Vec<(u128, Option<u32>)> = Vec::new();
    let mut step = |start, value| {
        steps.pop_if(|last| last.0 == start);
        steps.push((start, value));
    };
    // The prefixes that hold the current address, outermost first, each with its last address.
    let mut open: Vec<(u128, u32)> = Vec::new();
    for next in spans.into_iter().map(Some).chain([None]) {
        while let Some((last, _)) = open.pop_if(|&mut (last, _)| last < next.map_or(top, |(first, ..)| first)) {
            step(last + 1, open.last().map(|&(_, at)| at));
        }
        if let Some((first, last, at)) = next {
            step(first, Some(at));
            open.push((last, at));
        }
    }
    steps
}

/// A set of addresses. Its boundaries lead alternately in and out.
#[derive(Clone, Debug, Default)]
pub(crate) struct PrefixSet(Boundaries);

impl PrefixSet {
    pub fn new(prefixes: &[IpNet]) -> Self {
        let [v4, v6] = [false, true].map(|v6| {
            let mut steps = flatten(prefixes.iter().copied(), v6);
            steps.dedup_by_key(|step| step.1.is_some());
            steps
        });
        Self(Boundaries::new([&v4, &v6]))
    }

    #[inline(always)]
    pub fn contains(&self, address: Addr) -> bool {
        self.0.rank(address) % 2 == 1
    }

    #[inline(always)]
    pub fn prefetch_summary(&self, address: Addr) {
        if address.is_v6() { self.0.v6.prefetch_summary() } else { self.0.v4.prefetch_summary() }
    }

    #[inline(always)]
    pub fn prefetch_block(&self, address: Addr) {
        if address.is_v6() { self.0.v6.prefetch_block(address.0) } else { self.0.v4.prefetch_block(address.0 as u32) }
    }
}

/// A value for each prefix. Of equal prefixes the first wins.
#[derive(Clone, Debug)]
pub(crate) struct PrefixMap<T> {
    boundaries: Boundaries,
    /// Per family and boundary, a position in `values`.
    positions: [Box<[Option<u32>]>; 2],
    values: Box<[T]>,
}

impl<T> PrefixMap<T> {
    pub fn new(entries: Vec<(IpNet, T)>) -> Self {
        let [v4, v6] = [false, true].map(|v6| flatten(entries.iter().map(|entry| entry.0), v6));
        Self {
            boundaries: Boundaries::new([&v4, &v6]),
            positions: [v4, v6].map(|steps| steps.into_iter().map(|step| step.1).collect()),
            values: entries.into_iter().map(|entry| entry.1).collect(),
        }
    }

    #[inline(always)]
    pub fn get(&self, address: Addr) -> Option<&T> {
        let at = self.boundaries.rank(address).checked_sub(1)?;
        self.values.get((*self.positions[usize::from(address.is_v6())].get(at)?)? as usize)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use proptest::prelude::*;

    use super::*;

    /// Addresses from a few clusters, the very first and last among them, so that prefixes nest and touch.
    fn address() -> impl Strategy<Value = IpAddr> {
        (any::<bool>(), prop::sample::select(vec![0, 0x0a00_0000, 0xffff_ffc0]), 0..64u32).prop_map(|(v6, base, n)| {
            let bits = base + n;
            let wide = u128::from(bits) | if base >> 31 == 1 { !0 << 32 } else { u128::from(base) << 96 };
            if v6 { Ipv6Addr::from_bits(wide).into() } else { Ipv4Addr::from_bits(bits).into() }
        })
    }

    fn prefix() -> impl Strategy<Value = IpNet> {
        (address(), prop_oneof![0..7u8, 24..=32u8]).prop_map(|(ip, host_bits)| {
            let longest = if ip.is_ipv6() { 128 } else { 32 };
            IpNet::new(ip, if host_bits == 32 { 0 } else { longest - host_bits }).unwrap()
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn property_lookups_agree_with_a_linear_search(prefixes in prop::collection::vec(prefix(), 0..48), ip in address()) {
            let expected = crate::acl::longest_match(&prefixes, ip.into()).map(|prefix| prefix.trunc());
            let map = PrefixMap::new(prefixes.iter().map(|prefix| (*prefix, prefix.trunc())).collect());
            prop_assert_eq!(map.get(ip.into()).copied(), expected);
            prop_assert_eq!(PrefixSet::new(&prefixes).contains(ip.into()), expected.is_some());
        }
    }
}
