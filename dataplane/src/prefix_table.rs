//! Longest-prefix match over a table of any size, in which a change costs the same however large that is.
//!
//! Up to `NODE_PREFIXES` prefixes lie in one flat `PrefixMap`. A fuller node keeps only its shortest, and leaves the others to
//! a child for each value of the address's next four bits. A clone shares every node, and a change copies those on its path.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::address::Addr;
use crate::prefix::PrefixMap;

const NODE_PREFIXES: usize = 256;
const STRIDE: u8 = 4;

/// A number for each prefix.
#[derive(Clone, Debug, Default)]
pub struct PrefixTable {
    /// IPv4 first.
    roots: [Slot; 2],
}

type Slot = Option<Arc<Node>>;

#[derive(Clone, Debug, Default)]
struct Node {
    /// Sorted.
    entries: Vec<(IpNet, u32)>,
    /// Each entry's prefix length and number; `None` from a change until `seal`.
    map: Option<Arc<PrefixMap<(u8, u32)>>>,
    children: Option<Box<[Slot; 1 << STRIDE]>>,
    /// Neither it nor any node below it has changed since `seal`.
    is_sealed: bool,
}

/// The child of a node at `depth` bits in which the address lies.
#[inline(always)]
fn branch(address: Addr, depth: u8) -> usize {
    let bits = if address.is_v6() { address.0 } else { address.0 << (u128::BITS - u32::BITS) };
    (bits << depth >> (u128::BITS - u32::from(STRIDE))) as usize
}

fn branch_of(prefix: IpNet, depth: u8) -> Option<usize> {
    let bits = match prefix.addr() {
        IpAddr::V4(address) => u128::from(address.to_bits()) << (u128::BITS - u32::BITS),
        IpAddr::V6(address) => address.to_bits(),
    };
    (prefix.prefix_len() >= depth + STRIDE).then(|| (bits << depth >> (u128::BITS - u32::from(STRIDE))) as usize)
}

fn set_in(slot: &mut Slot, depth: u8, prefix: IpNet, value: Option<u32>) -> Option<u32> {
    let node = Arc::make_mut(slot.get_or_insert_default());
    node.is_sealed = false;
    let old = if let Some((children, at)) = node.children.as_mut().zip(branch_of(prefix, depth)) {
        set_in(&mut children[at], depth + STRIDE, prefix, value)
    } else {
        node.map = None;
        let place = node.entries.binary_search_by_key(&prefix, |entry| entry.0);
        let old = place.ok().map(|at| node.entries.remove(at).1);
        let (Ok(at) | Err(at)) = place;
        value.into_iter().for_each(|value| node.entries.insert(at, (prefix, value)));
        old
    };
    if node.entries.len() > NODE_PREFIXES {
        node.children = Some(Box::default());
        for (prefix, value) in std::mem::take(&mut node.entries) {
            set_in(slot, depth, prefix, Some(value));
        }
    } else if node.entries.is_empty() && node.children.iter().flat_map(|it| it.iter()).all(Option::is_none) {
        *slot = None;
    }
    old
}

fn seal(slot: &mut Slot) {
    let Some(node) = slot.as_mut().filter(|node| !node.is_sealed).map(Arc::make_mut) else { return };
    if node.map.is_none() && !node.entries.is_empty() {
        node.entries.shrink_to_fit();
        let entries = node.entries.iter().map(|&(prefix, value)| (prefix, (prefix.prefix_len(), value)));
        node.map = Some(Arc::new(PrefixMap::new(entries.collect())));
    }
    node.children.iter_mut().flat_map(|children| children.iter_mut()).for_each(seal);
    node.is_sealed = true;
}

fn visit(slot: &Slot, each: &mut impl FnMut(IpNet, u32)) {
    let Some(node) = slot else { return };
    node.entries.iter().for_each(|&(prefix, value)| each(prefix, value));
    node.children.iter().flat_map(|children| children.iter()).for_each(|child| visit(child, each));
}

impl PrefixTable {
    /// Gives a prefix a number or none, and returns the one that it had. Its host bits must be zero.
    pub fn set(&mut self, prefix: IpNet, value: Option<u32>) -> Option<u32> {
        set_in(&mut self.roots[usize::from(prefix.addr().is_ipv6())], 0, prefix, value)
    }

    /// Lets the longest match see the changes so far.
    pub fn seal(&mut self) {
        self.roots.iter_mut().for_each(seal);
    }

    /// The number of just this prefix.
    pub fn get(&self, prefix: IpNet) -> Option<u32> {
        let (mut node, mut depth) = (self.roots[usize::from(prefix.addr().is_ipv6())].as_deref()?, 0);
        while let Some((children, at)) = node.children.as_ref().zip(branch_of(prefix, depth)) {
            (node, depth) = (children[at].as_deref()?, depth + STRIDE);
        }
        node.entries.binary_search_by_key(&prefix, |entry| entry.0).ok().map(|at| node.entries[at].1)
    }

    pub fn for_each(&self, mut each: impl FnMut(IpNet, u32)) {
        self.roots.iter().for_each(|root| visit(root, &mut each));
    }

    /// Every prefix of one family with its number, unless they take more than one node.
    pub(crate) fn entries_if_few(&self, v6: bool) -> Option<&[(IpNet, u32)]> {
        let root = self.roots[usize::from(v6)].as_deref()?;
        root.children.is_none().then_some(&root.entries)
    }

    /// The length and the number of the longest prefix that holds all of `prefix`.
    pub(crate) fn covering(&self, prefix: IpNet) -> Option<(u8, u32)> {
        let address = prefix.addr().into();
        let longest = Some(self.longest(address)?).filter(|&(length, _)| length <= prefix.prefix_len());
        longest.or_else(|| self.longest_below(address, prefix.prefix_len() + 1))
    }

    pub fn has_family(&self, v6: bool) -> bool {
        self.roots[usize::from(v6)].is_some()
    }

    /// The length and the number of the longest prefix that holds `address`.
    #[inline(always)]
    pub(crate) fn longest(&self, address: Addr) -> Option<(u8, u32)> {
        let (mut slot, mut depth, mut best) = (&self.roots[usize::from(address.is_v6())], 0, None);
        while let Some(node) = slot {
            best = node.map.as_ref().and_then(|map| map.get(address)).copied().or(best);
            let Some(children) = &node.children else { break };
            (slot, depth) = (&children[branch(address, depth)], depth + STRIDE);
        }
        best
    }

    /// The same, among the prefixes that are shorter than `length`.
    #[cold]
    pub(crate) fn longest_below(&self, address: Addr, length: u8) -> Option<(u8, u32)> {
        (0..length).rev().find_map(|length| Some((length, self.get(IpNet::new(address.ip(), length).ok()?.trunc())?)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::net::{Ipv4Addr, Ipv6Addr};

    use super::*;
    use crate::address::mix;

    /// From a few dense clusters, so that nodes split at many depths.
    fn address(seed: u64) -> IpAddr {
        let (cluster, spread) = (mix(seed % 3), mix(seed) >> (64 - [9, 14, 30][(seed % 3) as usize]));
        match seed % 2 {
            0 => Ipv4Addr::from_bits((cluster ^ spread) as u32).into(),
            _ => Ipv6Addr::from_bits(u128::from(cluster) << 64 | u128::from(spread)).into(),
        }
    }

    fn prefix(seed: u64) -> IpNet {
        let (single, host_bits) = (IpNet::from(address(seed)), (mix(seed ^ 1) % 33) >> (mix(seed ^ 2) % 6));
        IpNet::new(single.addr(), single.prefix_len() - host_bits as u8).unwrap().trunc()
    }

    #[test]
    fn lookups_agree_with_a_plain_map_as_it_grows_and_shrinks_and_clones_do_not_change() {
        let (mut table, mut model, mut snapshots) = (PrefixTable::default(), BTreeMap::new(), Vec::new());
        for (seeds, adds) in [(0..100, true), (0..9000, true), (0..6000, false), (5000..7000, true), (0..9000, false)] {
            for seed in seeds {
                let old = if adds { model.insert(prefix(seed), seed as u32) } else { model.remove(&prefix(seed)) };
                assert_eq!(table.set(prefix(seed), adds.then_some(seed as u32)), old);
            }
            table.seal();
            snapshots.push((table.clone(), model.clone()));
        }
        assert!(!table.has_family(false) && !table.has_family(true));
        for (table, model) in snapshots {
            let mut listed = BTreeMap::new();
            table.for_each(|prefix, value| _ = listed.insert(prefix, value));
            assert_eq!(listed, model);
            for ip in (8000..10_000).map(address) {
                let holding = std::iter::successors(Some(IpNet::from(ip)), IpNet::supernet);
                let mut expected = holding.filter_map(|prefix| Some((prefix.prefix_len(), *model.get(&prefix)?)));
                let longest = table.longest(ip.into());
                assert_eq!(longest, expected.next(), "{ip}");
                assert_eq!(longest.and_then(|(length, _)| table.longest_below(ip.into(), length)), expected.next());
            }
        }
    }

    #[test]
    fn a_prefix_is_covered_by_itself_or_a_shorter_one_and_never_by_a_longer() {
        let mut table = PrefixTable::default();
        for (prefix, value) in [("10.0.0.0/8", 1), ("10.0.0.0/16", 2), ("10.0.0.0/24", 3)] {
            table.set(prefix.parse().unwrap(), Some(value));
        }
        table.seal();
        for (length, expected) in [(7, None), (15, Some((8, 1))), (16, Some((16, 2))), (32, Some((24, 3)))] {
            assert_eq!(table.covering(IpNet::new_assert([10, 0, 0, 0].into(), length)), expected, "/{length}");
        }
    }

    #[test]
    fn prefixes_count_as_few_until_they_overflow_one_node() {
        let mut table = PrefixTable::default();
        for count in 1..=NODE_PREFIXES + 1 {
            table.set(IpAddr::from(Ipv4Addr::from_bits(count as u32)).into(), Some(0));
            assert_eq!(table.entries_if_few(false).map(<[_]>::len), (count <= NODE_PREFIXES).then_some(count));
        }
    }
}
