//! Longest-prefix match, flattened into sorted boundaries so that a lookup reads two or three cache lines.

use std::sync::Arc;

use ipnet::IpNet;

use crate::address::Addr;
use crate::hint::prefetch;

const BLOCK: usize = 16;

/// Keys that are compared all at once: for IPv4, one cache line and four vector instructions.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
struct Block<K>([K; BLOCK]);

impl<K: Key> Block<K> {
    /// How many keys lie at or below `key`.
    #[inline(always)]
    fn rank(&self, key: K) -> usize {
        if size_of::<K>() > size_of::<u32>() {
            return self.0.partition_point(|&other| other <= key);
        }
        BLOCK - self.0.iter().map(|&other| u32::from(other > key)).sum::<u32>() as usize
    }
}

trait Key: Copy + Ord {
    const HIGHEST: Self;

    fn of(address: u128) -> Self;
}

/// Signed, since that is what every processor's vector instructions can compare.
impl Key for i32 {
    const HIGHEST: Self = Self::MAX;

    #[inline(always)]
    fn of(address: u128) -> Self {
        address as Self ^ Self::MIN
    }
}

impl Key for u128 {
    const HIGHEST: Self = Self::MAX;

    #[inline(always)]
    fn of(address: u128) -> Self {
        address
    }
}

/// Sorted keys, cut into blocks. In front of several blocks stands a summary: the first key of each but the first.
#[derive(Clone, Debug)]
struct Sorted<K> {
    blocks: Arc<[Block<K>]>,
    summary_blocks: u32,
    len: u32,
}

impl<K> Default for Sorted<K> {
    fn default() -> Self {
        Self { blocks: Arc::default(), summary_blocks: 0, len: 0 }
    }
}

impl<K: Key> Sorted<K> {
    fn new(steps: &[(u128, Option<u32>)]) -> Self {
        let keys: Vec<K> = steps.iter().map(|step| K::of(step.0)).collect();
        let summary: Vec<K> = keys.iter().copied().step_by(BLOCK).skip(1).collect();
        let padded = |keys: &[K]| Block(std::array::from_fn(|at| keys.get(at).copied().unwrap_or(K::HIGHEST)));
        Self {
            blocks: summary.chunks(BLOCK).chain(keys.chunks(BLOCK)).map(padded).collect(),
            summary_blocks: summary.len().div_ceil(BLOCK) as u32,
            len: keys.len() as u32,
        }
    }

    /// Of several blocks, the one in which `key` would lie, and how many keys come before that.
    #[inline(always)]
    fn block(&self, key: K) -> Option<(&Block<K>, usize)> {
        let (summary, blocks) = self.blocks.split_at_checked(self.summary_blocks as usize)?;
        let at = match summary {
            [only] => only.rank(key),
            _ => {
                let passed = summary.partition_point(|block| block.0[0] <= key).saturating_sub(1);
                passed * BLOCK + summary.get(passed)?.rank(key)
            }
        };
        // The highest key also passes the padding.
        let at = at.min(blocks.len().saturating_sub(1));
        Some((blocks.get(at)?, at * BLOCK))
    }

    /// How many keys lie at or below `address`.
    #[inline(always)]
    fn rank(&self, address: Addr) -> usize {
        let key = K::of(address.0);
        match (self.len, &*self.blocks) {
            // No prefix, or one: most sets are no more.
            (0, _) => 0,
            (2, [Block([first, second, ..])]) => usize::from(*first <= key) + usize::from(*second <= key),
            (len, [only]) => only.rank(key).min(len as usize),
            (len, _) => self.block(key).map_or(0, |(block, before)| (before + block.rank(key)).min(len as usize)),
        }
    }

    #[inline(always)]
    fn prefetch_summary(&self) {
        prefetch(self.blocks.as_ptr());
    }

    #[inline(always)]
    fn prefetch_block(&self, address: Addr) {
        if self.summary_blocks != 0
            && let Some((block, _)) = self.block(K::of(address.0))
        {
            block.0.iter().step_by(64 / size_of::<K>()).for_each(|key| prefetch(key));
        }
    }
}

/// The addresses of each family at which the answer changes.
#[derive(Clone, Debug, Default)]
struct Boundaries {
    v4: Sorted<i32>,
    v6: Sorted<u128>,
}

impl Boundaries {
    fn new([v4, v6]: [&[(u128, Option<u32>)]; 2]) -> Self {
        Self { v4: Sorted::new(v4), v6: Sorted::new(v6) }
    }

    /// How many boundaries of its family lie at or below `address`.
    #[inline(always)]
    fn rank(&self, address: Addr) -> usize {
        if address.is_v6() { self.v6.rank(address) } else { self.v4.rank(address) }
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

/// A set of addresses. Its boundaries lead alternately in and out, and its clones share them.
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
        if address.is_v6() { self.0.v6.prefetch_block(address) } else { self.0.v4.prefetch_block(address) }
    }
}

/// A value for each prefix. Of equal prefixes the first wins.
#[derive(Clone, Debug)]
pub(crate) struct PrefixMap<T> {
    boundaries: Boundaries,
    /// Per family and rank, a position in `values` or beyond them.
    positions: [Box<[u32]>; 2],
    values: Box<[T]>,
}

impl<T> PrefixMap<T> {
    pub fn new(entries: Vec<(IpNet, T)>) -> Self {
        let [v4, v6] = [false, true].map(|v6| flatten(entries.iter().map(|entry| entry.0), v6));
        Self {
            boundaries: Boundaries::new([&v4, &v6]),
            positions: [v4, v6].map(|steps| {
                [None]
                    .into_iter()
                    .chain(steps.into_iter().map(|step| step.1))
                    .map(|at| at.unwrap_or(u32::MAX))
                    .collect()
            }),
            values: entries.into_iter().map(|entry| entry.1).collect(),
        }
    }

    #[inline(always)]
    pub fn get(&self, address: Addr) -> Option<&T> {
        self.values.get(*self.positions[usize::from(address.is_v6())].get(self.boundaries.rank(address))? as usize)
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

    /// The sizes lie around one full block, one full block of summary, and two.
    #[test]
    fn every_boundary_of_a_large_set_is_found() {
        for count in [7, 8, 9, 135, 136, 137, 263, 264, 265, 5000] {
            for (v6, highest) in [(false, u32::MAX.into()), (true, u128::MAX)] {
                let ip = |bits: u128| -> IpAddr {
                    if v6 { Ipv6Addr::from_bits(bits).into() } else { Ipv4Addr::from_bits(bits as u32).into() }
                };
                let hosts: Vec<u128> = (1..=count).map(|n| highest / (count + 1) * n).collect();
                let map = PrefixMap::new(hosts.iter().map(|&host| (ip(host).into(), host)).collect());
                let probes = hosts.iter().flat_map(|&host| [host - 1, host, host + 1]).chain([0, highest]);
                for probe in probes {
                    let expected = hosts.binary_search(&probe).is_ok().then_some(&probe);
                    assert_eq!(map.get(ip(probe).into()), expected, "{} among {count}", ip(probe));
                }
            }
        }
    }

    #[test]
    fn two_prefixes_that_reach_the_highest_address_are_told_apart() {
        let map =
            PrefixMap::new(vec![("0.0.0.0/0".parse().unwrap(), "all"), ("128.0.0.0/1".parse().unwrap(), "upper")]);
        let found = [0, 0x7fff_ffff, 0x8000_0000, u32::MAX].map(|bits| *map.get(Addr::v4(bits)).unwrap());
        assert_eq!(found, ["all", "all", "upper", "upper"]);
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
