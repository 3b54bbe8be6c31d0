//! Finds the prefix that holds an address, or a narrower prefix.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::net::IpAddr;

use ipnet::IpNet;

/// What `table` has for the longest of its prefixes that holds all of `prefix`.
pub fn longest_match<T>(table: &HashMap<IpNet, T, impl BuildHasher>, prefix: IpNet) -> Option<&T> {
    std::iter::successors(Some(prefix), IpNet::supernet).find_map(|wider| table.get(&wider))
}

/// The one of `ranges` that holds `address`. They must be sorted, and none may overlap another.
pub(super) fn holding(ranges: &[IpNet], address: IpAddr) -> Option<IpNet> {
    let after = ranges.partition_point(|range| range.network() <= address);
    ranges[..after].last().copied().filter(|range| range.contains(&address))
}

/// Whether the prefix is one address.
pub(crate) fn is_single(prefix: &IpNet) -> bool {
    prefix.prefix_len() == prefix.max_prefix_len()
}
