//! Finds the nftables chains that could refuse a forwarded packet, or mark it. What is not understood counts as such.

use std::collections::BTreeSet;
use std::fmt;

use super::{KUBE_FORWARD, questions};
use crate::kernel::error::{Context, Refusal, Result};
use crate::kernel::netlink::{NETFILTER_HEADER_LEN, Netlink, Request, attribute, attributes, big_endian, text};
use crate::kernel::nftables::Table;
use crate::kernel::{Kernel, closed, lasting_rules};

/// A ruleset that takes more listings than this to clear is taken to refuse something.
const MOST_CHAINS: usize = 256;
/// Expressions, and iptables' targets, that neither end a packet nor change its route.
const HARMLESS: [&str; 22] = [
    "bitwise",
    "byteorder",
    "cmp",
    "counter",
    "exthdr",
    "fib",
    "flow_offload",
    "hash",
    "last",
    "limit",
    "log",
    "masq",
    "match",
    "nat",
    "notrack",
    "numgen",
    "payload",
    "range",
    "redir",
    "rt",
    "socket",
    "xfrm",
];
const HARMLESS_TARGETS: [&str; 11] =
    ["CHECKSUM", "CT", "DNAT", "LOG", "MASQUERADE", "NETMAP", "NFLOG", "NOTRACK", "REDIRECT", "SNAT", "TCPMSS"];
const NF_INET_INGRESS: i32 = 5;
// The attributes of `linux/netfilter/nf_tables.h` that are read here.
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_USE: u16 = 6;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const IMMEDIATE_DATA: u16 = 2;
const DATA_VERDICT: u16 = 2;
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;
const META_OR_CT_KEY: u16 = 2;
const META_SOURCE: u16 = 3;
const CT_SOURCE: u16 = 4;
const LOOKUP_RESULT: u16 = 3;
const TARGET_NAME: u16 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    #[default]
    None,
    Marks,
    Refuses,
}

/// A chain on a hook that forwarded packets cross.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub(super) family: i32,
    pub(super) table: String,
    pub(super) name: String,
    pub(super) drops_by_policy: bool,
    is_nat: bool,
    has_rules: bool,
}

impl Chain {
    /// Whether it filters, and is not iptables', whose `FORWARD` is the only chain that we add an accept to.
    pub fn is_native_filter(&self) -> bool {
        self.family == libc::NFPROTO_INET && !self.is_nat
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let families = [(libc::NFPROTO_IPV4, "ip"), (libc::NFPROTO_IPV6, "ip6"), (libc::NFPROTO_INET, "inet")];
        let family = families.iter().find(|family| family.0 == self.family).map_or("netdev", |family| family.1);
        write!(f, "{family} {} {}", self.table, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    pub refusing: Vec<Chain>,
    pub may_mark: bool,
    /// kube-proxy's iptables rules are there.
    pub accepts_masqueraded: bool,
    pub(super) hooked: Vec<Chain>,
}

impl Survey {
    pub fn has_nat(&self) -> bool {
        self.hooked.iter().any(|chain| chain.is_nat && chain.has_rules)
    }

    /// Whether kube-proxy's rules are there, in any of its modes.
    pub fn has_kube_proxy(&self) -> bool {
        self.accepts_masqueraded || self.hooked.iter().any(|chain| chain.table == "kube-proxy")
    }
}

impl Kernel {
    /// Unless it is to be `whole`, the survey ends with the first chain that could refuse.
    pub fn survey_firewall(&self, whole: bool) -> Result<Survey> {
        let mut nftables = self.nftables.lock();
        match nftables.socket().map_err(Refusal::from).and_then(|netlink| survey(netlink, whole)) {
            Err(refusal)
                if [libc::EPROTONOSUPPORT, libc::EOPNOTSUPP, libc::EINVAL].iter().any(|&it| refusal.is(it)) =>
            {
                Ok(Survey::default())
            }
            other => other.context(|| "read the nftables ruleset"),
        }
    }
}

fn survey(netlink: &Netlink, whole: bool) -> Result<Survey, Refusal> {
    let request =
        Request::netfilter(libc::NFNL_SUBSYS_NFTABLES, libc::NFT_MSG_GETCHAIN, 0, libc::NFPROTO_UNSPEC, 0, &[]);
    let is_wanted = |(chain, is_hooked): &(Chain, bool)| *is_hooked || chain.name == KUBE_FORWARD;
    let chains = netlink.dump(request, |payload| parse_chain(payload).filter(is_wanted))?;
    let accepts_masqueraded = chains.iter().any(|(chain, _)| chain.name == KUBE_FORWARD);
    let mut hooked = Vec::from_iter(chains.into_iter().filter(|it| it.1).map(|it| it.0));
    // The likeliest first. A service proxy's NAT chains are very long.
    hooked.sort_by_key(|chain| (!chain.drops_by_policy, chain.is_nat));
    let mut found = Survey { accepts_masqueraded, ..Survey::default() };
    for chain in &hooked {
        match if chain.drops_by_policy { Effect::Refuses } else { effect_of(netlink, chain)? } {
            Effect::Refuses => found.refusing.push(chain.clone()),
            effect => found.may_mark |= effect == Effect::Marks,
        }
        if !whole && !found.refusing.is_empty() {
            break;
        }
    }
    Ok(Survey { hooked, ..found })
}

/// Somebody else's chain, and whether forwarded packets start in it.
fn parse_chain(payload: &[u8]) -> Option<(Chain, bool)> {
    let (family, get) = (i32::from(*payload.first()?), |kind| attribute(payload.get(NETFILTER_HEADER_LEN..)?, kind));
    let hook = get(CHAIN_HOOK).and_then(|hook| big_endian(attribute(hook, HOOK_NUMBER)?)).map(u32::cast_signed);
    let hooks: &[i32] = match family {
        libc::NFPROTO_NETDEV => &[libc::NF_NETDEV_INGRESS],
        libc::NFPROTO_IPV4 | libc::NFPROTO_IPV6 | libc::NFPROTO_INET => {
            &[NF_INET_INGRESS, libc::NF_INET_PRE_ROUTING, libc::NF_INET_FORWARD, libc::NF_INET_POST_ROUTING]
        }
        _ => return None,
    };
    let chain = Chain {
        family,
        table: get(CHAIN_TABLE).map(text).filter(|table| family != libc::NFPROTO_INET || !is_ours(table))?,
        name: text(get(CHAIN_NAME)?),
        drops_by_policy: get(CHAIN_POLICY).and_then(big_endian) == Some(libc::NF_DROP as u32),
        is_nat: get(CHAIN_TYPE).map(text).as_deref() == Some("nat"),
        has_rules: get(CHAIN_USE).and_then(big_endian) != Some(0),
    };
    Some((chain, hook.is_some_and(|hook| hooks.contains(&hook))))
}

fn is_ours(table: &str) -> bool {
    [closed::TABLE, lasting_rules::TABLE, questions::TABLE].iter().any(|ours| ours.name == table)
}

/// The gravest thing that a chain, or one that it leads to, may do.
fn effect_of(netlink: &Netlink, start: &Chain) -> Result<Effect, Refusal> {
    let table = Table { family: start.family, name: &start.table };
    let (mut seen, mut waiting, mut gravest) = (BTreeSet::new(), vec![start.name.clone()], Effect::None);
    while let Some(chain) = waiting.pop().filter(|_| gravest != Effect::Refuses) {
        if seen.len() > MOST_CHAINS {
            return Ok(Effect::Refuses);
        }
        let steps = |payload: &[u8]| {
            let steps = attributes(attribute(payload.get(NETFILTER_HEADER_LEN..)?, RULE_EXPRESSIONS)?);
            Some(Vec::from_iter(steps.map(|step| judge(step.value()).unwrap_or((Effect::Refuses, None)))))
        };
        for (effect, target) in netlink.dump(table.list_rules(Some(&chain)), steps)?.into_iter().flatten() {
            gravest = gravest.max(effect);
            waiting.extend(target.filter(|target| seen.insert(target.clone())));
        }
    }
    Ok(gravest)
}

/// What one expression may do, and the chain that it leads to. `None` if it may refuse.
fn judge(step: &[u8]) -> Option<(Effect, Option<String>)> {
    let (name, get) =
        (text(attribute(step, EXPRESSION_NAME)?), |kind| attribute(attribute(step, EXPRESSION_DATA)?, kind));
    let sets =
        |register, key: i32| get(register).is_some() && get(META_OR_CT_KEY).and_then(big_endian) == Some(key as u32);
    let effect = match &*name {
        "immediate" => {
            let Some(verdict) = attribute(get(IMMEDIATE_DATA)?, DATA_VERDICT) else {
                return Some((Effect::None, None));
            };
            let is_refusal =
                [libc::NF_DROP, libc::NF_QUEUE].contains(&big_endian(attribute(verdict, VERDICT_CODE)?)?.cast_signed());
            return (!is_refusal).then(|| (Effect::None, attribute(verdict, VERDICT_CHAIN).map(text)));
        }
        "meta" if sets(META_SOURCE, libc::NFT_META_MARK) => Effect::Marks,
        "ct" if sets(CT_SOURCE, libc::NFT_CT_MARK) => Effect::Marks,
        "meta" | "ct" => Effect::None,
        // With the verdict as its result, it is a verdict map.
        "lookup" if get(LOOKUP_RESULT).and_then(big_endian) != Some(libc::NFT_REG_VERDICT as u32) => Effect::None,
        "target" if ["MARK", "CONNMARK"].contains(&&*text(get(TARGET_NAME)?)) => Effect::Marks,
        "target" if HARMLESS_TARGETS.contains(&&*text(get(TARGET_NAME)?)) => Effect::None,
        name => HARMLESS.contains(&name).then_some(Effect::None)?,
    };
    Some((effect, None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn property_an_expression_that_is_not_known_may_refuse() {
        causeway_lab::damage::try_inputs(
            |rng| crate::kernel::tests::attributes(3, rng),
            |step| {
                parse_chain(&[&[libc::NFPROTO_INET as u8, 0, 0, 0], step].concat());
                let is_known = |name: String| ["immediate", "target", "meta"].contains(&&*name);
                assert!(judge(step).is_none() || attribute(step, EXPRESSION_NAME).map(text).is_some_and(is_known));
            },
        );
    }
}
