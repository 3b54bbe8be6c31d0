//! The rules and tables of an ordinary host as one table, so that a lookup is one search and not one for each rule.

use ipnet::IpNet;

use super::lookup::{Rule, Way};
use crate::prefix::PrefixMap;
use crate::spec::WayKind;

/// What the rules give for an address.
#[derive(Clone, Copy, Debug)]
pub(super) struct Found {
    /// Its place among the rules of its family.
    pub rule: u16,
    pub length: u8,
    pub way: u32,
}

/// Every change of a route merges the tables anew, so there must be few.
const MOST_RULES: usize = 8;

/// `None` unless every rule is simple, every table small, and every route decides the matter.
pub(super) fn flatten(rules: &[Rule], ways: &[Way], v6: bool) -> Option<PrefixMap<Found>> {
    let tables = rules.iter().map(|rule| rule.table.as_ref().filter(|_| rule.is_simple && rules.len() <= MOST_RULES));
    let tables = tables.collect::<Option<Vec<_>>>()?;
    let mut entries = Vec::<(IpNet, Found)>::new();
    for (at, table) in tables.iter().enumerate() {
        for &(prefix, way) in table.entries_if_few(v6)? {
            ways.get(way as usize)
                .filter(|it| it.doubt.is_none() && !matches!(it.kind, WayKind::Dead | WayKind::Throw))?;
            // An earlier rule's route wins, however short.
            let earlier = (0..).zip(&tables[..at]).find_map(|(rule, table)| Some((rule, table.covering(prefix)?)));
            let (rule, (length, way)) = earlier.unwrap_or((at as u16, (prefix.prefix_len(), way)));
            entries.push((prefix, Found { rule, length, way }));
        }
    }
    Some(PrefixMap::new(entries))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::address::{Addr, mix};
    use crate::prefix_table::PrefixTable;
    use crate::route::selector::Matcher;
    use crate::spec::RuleSpec;

    #[test]
    fn the_flat_table_gives_the_longest_prefix_of_the_first_table_that_has_one() {
        let address = |seed: u64| Ipv4Addr::from_bits(0x0a00_0000 | mix(seed) as u32 & 0xff);
        let ways = vec![Way { kind: WayKind::Forward, hops: [].into(), doubt: None }; 24];
        for seed in (0..200).map(|round| round << 16) {
            let rules = [0, 8, 16].map(|first: u32| {
                let (mut table, spec) = (PrefixTable::default(), RuleSpec::default());
                for (way, seed) in (first..first + 8).map(|way| (way, seed + u64::from(way))) {
                    table.set(IpNet::new_assert(address(seed).into(), 25 + (mix(!seed) % 8) as u8).trunc(), Some(way));
                }
                table.seal();
                Rule { matcher: Matcher::new(&spec.selector), spec, link: None, is_simple: true, table: Some(table) }
            });
            let flat = flatten(&rules, &ways, false).unwrap();
            for address in (0..256).map(|last| Addr::v4(0x0a00_0000 | last)) {
                let first = (0..).zip(&rules).find_map(|(at, rule)| Some((at, rule.table.as_ref()?.longest(address)?)));
                assert_eq!(flat.get(address).map(|found| (found.rule, (found.length, found.way))), first);
            }
        }
    }
}
