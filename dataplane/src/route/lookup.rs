//! Follows the routing rules and their tables, as the kernel's `fib_rules_lookup` does.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrayvec::ArrayVec;
use ipnet::IpNet;

use super::flat::Found;
use super::selector::{Key, Matcher};
use super::{Link, LinkId, Network};
use crate::address::{Addr, spread};
use crate::conntrack::HopId;
use crate::prefix::PrefixMap;
use crate::prefix_table::PrefixTable;
use crate::spec::{LOCAL_TABLE, MAIN_TABLE, NetworkSpec, Rest, RuleAction, RuleSpec, Scheme, WayKind, WaySpec};

/// A flow remembers which of this many routes its marks lead to.
const CHOICES: usize = 4;

/// The host's rules and routes. A clone shares the tables, however large they are.
#[derive(Clone, Debug, Default)]
pub struct Routing {
    /// In the kernel's order.
    pub rules: Arc<[RuleSpec]>,
    /// By their ids. Each gives its prefixes a place in `ways`, and is sealed.
    pub tables: BTreeMap<u32, PrefixTable>,
    pub ways: Vec<Arc<WaySpec>>,
}

impl Routing {
    /// That of a host which has no rules of its own, and just these addresses and routes. Of equal prefixes the first counts.
    pub fn plain(network: &NetworkSpec) -> Self {
        let (mut local, mut main) = (PrefixTable::default(), PrefixTable::default());
        let mut ways = vec![Arc::new(WaySpec { kind: WayKind::Local, ..WaySpec::default() })];
        network.links.iter().flat_map(|link| &link.addresses).for_each(|own| _ = local.set(own.addr().into(), Some(0)));
        for route in network.routes.iter().rev() {
            main.set(route.destination.trunc(), Some(ways.len() as u32));
            let next_hops = route.next_hops.iter().map(|&next| (next, 1)).collect();
            ways.push(Arc::new(WaySpec { kind: WayKind::Forward, next_hops, mtu: route.mtu, doubt: None }));
        }
        let mut tables = BTreeMap::from([(LOCAL_TABLE, local), (MAIN_TABLE, main)]);
        tables.values_mut().for_each(PrefixTable::seal);
        let rule = |ipv6, priority, table| RuleSpec {
            ipv6,
            priority,
            action: RuleAction::Lookup(table),
            ..RuleSpec::default()
        };
        let rules = [false, true].map(|ipv6| [rule(ipv6, 0, LOCAL_TABLE), rule(ipv6, 32766, MAIN_TABLE)]);
        Self { rules: rules.as_flattened().into(), tables, ways }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct NextHop {
    pub link: LinkId,
    pub gateway: Option<Addr>,
    /// To the gateway; with none, the hop on which the kernel finds the neighbour.
    pub(super) hop: HopId,
    /// The destination's own neighbour entry, once it has one, makes a better hop.
    pub(super) by_neighbour: bool,
    pub(super) weight: u16,
}

/// A `WaySpec`, compiled.
#[derive(Clone, Debug)]
pub(super) struct Way {
    pub kind: WayKind,
    pub hops: Arc<[NextHop]>,
    pub doubt: Option<Arc<[NextHop]>>,
}

#[derive(Clone)]
pub(super) struct Rule {
    pub spec: RuleSpec,
    pub matcher: Matcher,
    pub link: Option<LinkId>,
    /// It has no selector, and suppresses nothing.
    pub is_simple: bool,
    pub table: Option<PrefixTable>,
}

/// A `Routing`, compiled.
#[derive(Clone, Default)]
pub(super) struct Routes {
    pub source: Routing,
    /// By family, IPv4 first, and without those that can do nothing.
    pub rules: [Vec<Rule>; 2],
    pub ways: Vec<Way>,
    /// By family: all that the rules say, where one table can hold it.
    pub flat: [Option<Arc<PrefixMap<Found>>>; 2],
    /// A mark for each rule that asks for one.
    pub marks: Vec<u32>,
    /// What lies inside, and so must not take a default route out; `true` where that is a route which has been lost.
    pub inside: Option<Arc<PrefixMap<bool>>>,
    /// A route may depend on more than the destination, or on the link that a packet comes in on.
    pub is_selective: bool,
    pub heeds_links: bool,
}

/// What a lookup found.
#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    /// Empty unless the packet is forwarded.
    pub hops: &'a [NextHop],
    pub is_local: bool,
    /// Set if only the kernel can route the packet: where else that may send it.
    pub doubt: Option<&'a [NextHop]>,
    /// The rule that decided, and the length of the prefix that it found.
    origin: Option<(&'a Rule, Option<u8>)>,
}

impl<'a> Route<'a> {
    const NONE: Self = Self { hops: &[], is_local: false, doubt: None, origin: None };

    #[inline(always)]
    fn by(rule: &'a Rule, length: u8, way: &'a Way) -> Self {
        Self { hops: &way.hops, is_local: way.kind == WayKind::Local, doubt: None, origin: Some((rule, Some(length))) }
    }

    /// The next hop on `preferred` if there is one, else the one that the two addresses hash to.
    #[inline(always)]
    pub fn next_hop(&self, ends: [Addr; 2], preferred: LinkId) -> Option<&'a NextHop> {
        match self.hops {
            [only] => Some(only),
            [] => self.doubt?.first(),
            several => one_of(several, ends, preferred),
        }
    }

    /// Every next hop that a packet may take.
    #[inline(always)]
    pub fn ways(&self) -> impl Iterator<Item = &'a NextHop> + Clone + use<'a> {
        self.hops.iter().chain(self.doubt.unwrap_or_default())
    }

    /// Whether it leaves by the link `id` (RFC 3704), or by any if that is loose.
    #[inline(always)]
    pub fn leads_back(&self, id: LinkId, link: &Link) -> bool {
        match self.hops {
            [only] if only.link == id => true,
            _ => self.ways().any(|hop| hop.link == id || link.loose),
        }
    }

    fn goes_as(&self, other: &Self) -> bool {
        let has_same_hops = std::ptr::eq(self.hops, other.hops) || self.hops.is_empty() && other.hops.is_empty();
        has_same_hops && (self.is_local, self.doubt.is_some()) == (other.is_local, other.doubt.is_some())
    }

    /// The rule that decided, and the prefix that it found for `destination`.
    pub fn origin(&self, destination: Addr) -> Option<(&'a RuleSpec, Option<IpNet>)> {
        let prefix = |length| Some(IpNet::new(destination.ip(), length).ok()?.trunc());
        self.origin.map(|(rule, length)| (&rule.spec, length.and_then(prefix)))
    }
}

#[inline(never)]
fn one_of(hops: &[NextHop], [source, destination]: [Addr; 2], preferred: LinkId) -> Option<&NextHop> {
    let total = hops.iter().map(|hop| usize::from(hop.weight)).sum();
    let mut left = spread(destination.stable_hash(source.stable_hash(0)), total);
    let hashed = || hops.iter().find(|hop| left.checked_sub(hop.weight.into()).map(|rest| left = rest).is_none());
    hops.iter().find(|hop| hop.link == preferred).or_else(hashed)
}

impl Network {
    #[inline(always)]
    pub fn lookup(&self, key: &Key) -> Route<'_> {
        let family = usize::from(key.dst.is_v6());
        let route = match &self.routes.flat[family] {
            Some(flat) => flat
                .get(key.dst)
                .and_then(|&Found { rule, length, way }| {
                    Some(Route::by(
                        self.routes.rules[family].get(usize::from(rule))?,
                        length,
                        self.routes.ways.get(way as usize)?,
                    ))
                })
                .unwrap_or(Route::NONE),
            None => self.follow_rules(key),
        };
        match (route.hops, route.origin) {
            ([only], _)
                if self.routes.heeds_links && self.link(only.link).is_some_and(|link| link.is_vrf(only.link)) =>
            {
                self.lookup_again(&Key { from: only.link, ..*key })
            }
            (_, Some((_, Some(0)))) if self.is_stranded(key.dst, route.hops) => {
                Route { origin: route.origin, ..Route::NONE }
            }
            _ => route,
        }
    }

    /// A route into a VRF's own device leads into that VRF's table.
    #[cold]
    fn lookup_again(&self, key: &Key) -> Route<'_> {
        self.follow_rules(key)
    }

    /// Whether `destination` is a pod or is in a lost route's prefix, and its default route must therefore not be used.
    ///
    /// An internal link is always allowed. An unlisted one is allowed unless the route was lost, and an internet-facing
    /// one must also have the pod in its `internalSources`.
    #[inline(always)]
    fn is_stranded(&self, destination: Addr, hops: &[NextHop]) -> bool {
        let Some(&is_lost) = self.routes.inside.as_ref().and_then(|inside| inside.get(destination)) else {
            return false;
        };
        hops.iter().filter_map(|next| self.link(next.link)).all(|link| match link.scheme {
            None => is_lost,
            Some(Scheme::Internal) => false,
            Some(Scheme::InternetFacing) => is_lost || !link.internal_sources.contains(destination),
        })
    }

    #[inline(always)]
    fn follow_rules(&self, key: &Key) -> Route<'_> {
        let (mut doubt, mut resumes_at) = (None, 0);
        for rule in &self.routes.rules[usize::from(key.dst.is_v6())] {
            let is_certain = match () {
                () if rule.spec.priority < resumes_at => continue,
                () if rule.is_simple => true,
                () => match self.meets(rule, key) {
                    Rest::Never => continue,
                    met => met == Rest::Always,
                },
            };
            let found = match rule.spec.action {
                RuleAction::Goto(priority) if is_certain => {
                    resumes_at = priority;
                    continue;
                }
                RuleAction::Goto(_) | RuleAction::Refuse => Some(Route { origin: Some((rule, None)), ..Route::NONE }),
                _ => self.search(rule, key, &mut doubt),
            };
            match found {
                Some(route) if is_certain => return Route { doubt, ..route },
                Some(route) => doubt = doubt.filter(|hops| !hops.is_empty()).or(Some(route.hops)),
                None => {}
            }
        }
        Route { doubt, ..Route::NONE }
    }

    #[inline(never)]
    fn meets(&self, rule: &Rule, key: &Key) -> Rest {
        // The kernel routes a packet as if it had come in on its link's VRF.
        let vrf = self.link(key.from).and_then(|link| link.vrf);
        let is_selected = (key.mark ^ rule.spec.mark) & rule.spec.mark_mask == 0
            && rule.link.is_none_or(|link| link == vrf.map_or(key.from, |(device, _)| device))
            && (rule.spec.action != RuleAction::LookupVrf || vrf.is_some())
            && rule.matcher.matches(key);
        match (if is_selected { rule.spec.rest } else { Rest::Never }, rule.spec.is_inverted) {
            (Rest::Always, true) => Rest::Never,
            (Rest::Never, true) => Rest::Always,
            (met, _) => met,
        }
    }

    /// The route in the rule's table; `None` if the next rule is to be tried.
    #[inline(always)]
    fn search<'a>(&'a self, rule: &'a Rule, key: &Key, doubt: &mut Option<&'a [NextHop]>) -> Option<Route<'a>> {
        let table = rule.table.as_ref().or_else(|| self.routes.source.tables.get(&self.link(key.from)?.vrf?.1))?;
        let mut found = table.longest(key.dst)?;
        let (length, way) = loop {
            let way = self.routes.ways.get(found.1 as usize)?;
            *doubt = doubt.filter(|hops| !hops.is_empty()).or(way.doubt.as_deref()).or(*doubt);
            match way.kind {
                WayKind::Dead => found = table.longest_below(key.dst, found.0)?,
                WayKind::Throw => return None,
                _ => break (found.0, way),
            }
        };
        let route = Route::by(rule, length, way);
        // A route that refuses ends the search before the rule is asked. In IPv6 that depends on the kernel's version.
        let refuses = way.kind == WayKind::Unreachable;
        if rule.is_simple || refuses && !rule.spec.ipv6 || !self.is_suppressed(&rule.spec, way, length) {
            return Some(route);
        }
        *doubt = doubt.or(refuses.then_some(&[]));
        None
    }

    #[inline(never)]
    fn is_suppressed(&self, rule: &RuleSpec, way: &Way, length: u8) -> bool {
        let link = way.hops.first().and_then(|next| self.link(next.link));
        Some(length) <= rule.suppressed_length || link.is_some_and(|it| rule.suppressed_links.contains(&it.index))
    }

    /// Whether netfilter's marks may change a route.
    #[inline(always)]
    pub fn heeds_marks(&self) -> bool {
        !self.routes.marks.is_empty()
    }

    /// The route of a packet with no mark, and then the others that some mark would give it. A refusal needs no place.
    pub fn choices(&self, key: &Key) -> ArrayVec<Route<'_>, CHOICES> {
        let (mut choices, mut local) = (ArrayVec::from_iter([self.lookup(&key.marked(0))]), None);
        for &mark in &self.routes.marks {
            match self.lookup(&key.marked(mark)) {
                route if choices.iter().any(|known| known.goes_as(&route)) => {}
                // A transparent proxy's mark is seldom a Service flow's, so it comes last.
                route if route.is_local => local = Some(route),
                route if route.ways().next().is_some() => _ = choices.try_push(route),
                _ => {}
            }
        }
        local.map(|route| choices.try_push(route));
        choices
    }

    /// The place among the `choices` of the route that the key's mark gives, if it has one.
    #[cold]
    pub fn choice_of(&self, key: &Key) -> Option<u8> {
        let marked = self.lookup(key);
        self.choices(key).iter().position(|route| route.goes_as(&marked)).map(|place| place as u8)
    }
}
