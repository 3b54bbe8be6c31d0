//! Rules that keep restricted and blocked clients from the pods, where none of our programs would see their packets.
//!
//! Netfilter knows no names or grants, so such a client reaches no pod until `dpd` serves its link:
//!
//! ```text
//! forward:   [the caller's condition]  daddr in PODS  goto confined
//! confined:  [iifname LINK]  [saddr in SOURCE]  drop;  saddr & MASK @blocked  drop
//! ```

use std::collections::BTreeMap;

use causeway_dataplane::spec::PolicySpec;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::netlink::{Request, octets};
use super::nftables::{End, Field, Rule, Table};

const FORWARD: &str = "forward";
const CONFINED: &str = "confined";

/// It is stored with the frontends.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    pods: Vec<IpNet>,
    zones: Vec<Zone>,
    /// These have a file of their own.
    #[serde(skip)]
    pub blocked: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Zone {
    /// Names or patterns.
    links: Option<Vec<String>>,
    sources: Option<Vec<IpNet>>,
}

/// Netfilter can match only the start of a name, so any other pattern takes in more links than it names.
fn from_link(pattern: &str) -> Rule {
    let start = pattern.find(['*', '?']).map_or_else(|| format!("{pattern}\0"), |at| pattern[..at].into());
    if start.is_empty() { Rule::default() } else { Rule::default().meta(libc::NFT_META_IIFNAME).is(start.as_bytes()) }
}

impl Confinement {
    pub fn new(policy: &PolicySpec, blocked: &[IpNet]) -> Self {
        let zones = policy.zones.iter().filter(|zone| zone.grants.is_some());
        let zones = zones.map(|zone| Zone { links: zone.link_names.clone(), sources: zone.sources.clone() });
        Self { pods: IpNet::aggregate(&policy.cluster_cidrs), zones: zones.collect(), blocked: blocked.into() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pods.is_empty() || self.zones.is_empty() && self.blocked.is_empty()
    }

    /// The blocks' addresses, under the name of the set for their family and length, with one prefix of that kind.
    fn block_sets(&self) -> BTreeMap<String, (IpNet, Vec<Vec<u8>>)> {
        let mut sets = BTreeMap::new();
        for &prefix in self.blocked.iter().filter(|_| !self.is_empty()) {
            let name = format!("blocked{}-{}", if prefix.addr().is_ipv6() { 6 } else { 4 }, prefix.prefix_len());
            sets.entry(name).or_insert((prefix, Vec::new())).1.push(octets(prefix.network()));
        }
        sets
    }

    /// The chains, sets and rules for the packets that meet `condition`. The sets are left empty.
    pub(super) fn rules(&self, table: Table<'_>, condition: &Rule) -> Vec<Request> {
        if self.is_empty() {
            return Vec::new();
        }
        let mut requests = vec![table.chain(FORWARD, libc::NF_INET_FORWARD), table.plain_chain(CONFINED)];
        let to_pods = self.pods.iter().map(|&pods| condition.clone().within(End::Destination, pods).go_to(CONFINED));
        requests.extend(to_pods.map(|rule| table.rule(FORWARD, rule)));
        for Zone { links, sources } in &self.zones {
            let by_link =
                links.as_ref().map_or(vec![Rule::default()], |it| it.iter().map(|it| from_link(it)).collect());
            let by_source = |rule: Rule| match sources {
                Some(sources) => sources.iter().map(|&source| rule.clone().within(End::Source, source)).collect(),
                None => vec![rule],
            };
            requests.extend(by_link.into_iter().flat_map(by_source).map(|rule| table.rule(CONFINED, rule.discard())));
        }
        for (set, (prefix, _)) in self.block_sets() {
            let ipv6 = prefix.addr().is_ipv6();
            let source = Rule::default().of_family(ipv6).address(End::Source, ipv6).mask(&octets(prefix.netmask()));
            requests.extend([table.set(&set, &[Field::address(ipv6)]), table.empty_set(&set)]);
            requests.push(table.rule(CONFINED, source.look_up(&set, 0).discard()));
        }
        requests
    }

    /// Fills the sets. Each request may be a transaction of its own.
    pub(super) fn keys(&self, table: Table<'_>) -> Vec<Request> {
        self.block_sets().iter().flat_map(|(set, (_, keys))| table.keys(set, keys)).collect()
    }
}
