//! Longest-prefix match, flattened into sorted boundaries so that a lookup is one binary search in one small array.

use ipnet::IpNet;

use crate::address::Addr;
use crate::prefetch::prefetch;

/// The addresses of each family at which the answer changes.
#[derive(Clone, Debug, Default)]
struct Boundaries {
    v4: Box<[u32]>,
    v6: Box<[u128]>,
}

impl Boundaries {
    fn new([v4, v6]: [&[(u128, Option<u32>)]; 2]) -> Self {
        Self { v4: v4.iter().map(|step| step.0 as u32).collect(), v6: v6.iter().map(|step| step.0).collect() }
    }

    /// How many boundaries of its family lie at or below `address`.
    #[inline]
    fn rank(&self, address: Addr) -> usize {
        if address.is_v6() {
            self.v6.partition_point(|&start| start <= address.0)
        } else {
            self.v4.partition_point(|&start| start <= address.0 as u32)
        }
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

    #[inline]
    pub fn contains(&self, address: Addr) -> bool {
        self.0.rank(address) % 2 == 1
    }

    /// Fetches the lines that the first steps of a search will read.
    #[inline]
    pub fn prefetch(&self, address: Addr) {
        fn spread_over<T>(boundaries: &[T]) {
            let per_line = 64 / size_of::<T>();
            boundaries.iter().step_by(per_line.max(boundaries.len() / 16)).for_each(|at| prefetch(at));
        }
        if address.is_v6() { spread_over(&self.0.v6) } else { spread_over(&self.0.v4) }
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

    #[inline]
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
        fn property_lookups_agree_with_a_linear_search(prefixes in prop::collection::vec(prefix(), 0..12), ip in address()) {
            let expected = crate::acl::longest_match(&prefixes, ip.into()).map(|prefix| prefix.trunc());
            let map = PrefixMap::new(prefixes.iter().map(|prefix| (*prefix, prefix.trunc())).collect());
            prop_assert_eq!(map.get(ip.into()).copied(), expected);
            prop_assert_eq!(PrefixSet::new(&prefixes).contains(ip.into()), expected.is_some());
        }
    }
}
