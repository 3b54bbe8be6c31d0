//! Finds the IPsec policy that covers a packet.

use ahash::HashMap;
use ipnet::IpNet;

use super::selector::{Key, Matcher};
use crate::address::Addr;
use crate::prefix::PrefixMap;
use crate::spec::{IpsecAction, IpsecPolicy, IpsecSpec, TunnelId};
use crate::verdict::DropReason;

/// One direction's policies. A concentrator has some for each client, so they are found by the peer's address.
#[derive(Default)]
struct Policies {
    all: Vec<(Matcher, Option<u32>, IpsecAction)>,
    /// For each prefix of peers: its place in `groups`.
    by_peer: Option<PrefixMap<usize>>,
    groups: Vec<Group>,
}

/// The policies with one prefix of peers.
#[derive(Default)]
struct Group {
    /// Their places in `all`, in order.
    members: Vec<usize>,
    /// The group of the next shorter prefix that holds this one.
    wider: Option<usize>,
}

impl Policies {
    fn new(policies: &[IpsecPolicy], is_outbound: bool) -> Self {
        let (mut places, mut groups) = (HashMap::<IpNet, usize>::default(), Vec::<Group>::new());
        for (at, policy) in policies.iter().enumerate() {
            let place = *places.entry(policy.peers(is_outbound).trunc()).or_insert(groups.len());
            groups.resize_with(groups.len().max(place + 1), Group::default);
            groups[place].members.push(at);
        }
        let mut sorted = Vec::from_iter(places);
        sorted.sort_unstable_by_key(|(prefix, _)| (prefix.network(), prefix.prefix_len()));
        let mut holding: Vec<(IpNet, usize)> = Vec::new();
        for &(prefix, place) in &sorted {
            while holding.pop_if(|(wider, _)| !wider.contains(&prefix)).is_some() {}
            groups[place].wider = holding.last().map(|&(_, wider)| wider);
            holding.push((prefix, place));
        }
        let all = policies.iter().map(|policy| (Matcher::new(&policy.selector), policy.link, policy.action)).collect();
        Self { all, by_peer: (!sorted.is_empty()).then(|| PrefixMap::new(sorted)), groups }
    }

    /// What the first policy that covers the packet does. `link` is an interface index.
    #[inline]
    fn find(&self, peer: Addr, key: &Key, link: u32) -> Option<IpsecAction> {
        let covers = |&at: &usize| {
            self.all.get(at).is_some_and(|(matcher, only, _)| only.is_none_or(|it| it == link) && matcher.matches(key))
        };
        let narrowest = self.groups.get(*self.by_peer.as_ref()?.get(peer)?);
        let groups = std::iter::successors(narrowest, |group| self.groups.get(group.wider?));
        let first = groups.filter_map(|group| group.members.iter().copied().find(covers)).min()?;
        self.all.get(first).map(|policy| policy.2)
    }
}

#[derive(Default)]
pub(crate) struct Ipsec {
    outbound: Policies,
    forwarded: Policies,
    inbound: Policies,
    pub is_in_use: bool,
    pub has_marked: bool,
}

impl Ipsec {
    pub fn new(spec: &IpsecSpec) -> Self {
        Self {
            outbound: Policies::new(&spec.outbound, true),
            forwarded: Policies::new(&spec.forwarded, false),
            inbound: Policies::new(&spec.inbound, false),
            is_in_use: spec.by_peer().next().is_some(),
            has_marked: spec.has_marked,
        }
    }

    /// Whether a packet that is about to leave by `link` must be encrypted.
    #[inline]
    pub fn encrypts(&self, key: &Key, link: u32) -> Result<bool, DropReason> {
        match self.outbound.find(key.dst, key, link) {
            Some(IpsecAction::Block) => Err(DropReason::HostPolicy),
            found => Ok(matches!(found, Some(IpsecAction::Protect(_)))),
        }
    }

    /// `Some` if a packet that comes in by `link` must have been decrypted, with its tunnel if that matters.
    ///
    /// The kernel would forward it, but a policy for what it delivers also tells that the source lies behind a tunnel.
    #[inline]
    pub fn expects(&self, key: &Key, link: u32) -> Result<Option<Option<TunnelId>>, DropReason> {
        match self.forwarded.find(key.src, key, link).ok_or_else(|| self.inbound.find(key.src, key, link)) {
            Ok(IpsecAction::Block) => Err(DropReason::HostPolicy),
            Ok(IpsecAction::Protect(tunnel)) | Err(Some(IpsecAction::Protect(tunnel))) => Ok(Some(tunnel)),
            _ => Ok(None),
        }
    }
}
