//! A copy of the kernel's rules and routing tables, which its events keep true at a cost that follows each change.
//!
//! `store` holds the routes, `surroundings` says which of a prefix's counts, and `events` changes both.

mod events;
mod store;
mod surroundings;

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::sync::Arc;

use ahash::AHashMap;
use causeway_dataplane::spec::{LOCAL_TABLE, MAIN_TABLE, Rest, RouteSpec, RuleAction, RuleSpec, WayKind, WaySpec};
use causeway_dataplane::{PrefixTable, Routing};
use ipnet::{IpNet, Ipv6Net};
use netlink_packet_core::NLM_F_APPEND;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::AddressMessage;

use self::events::{RTM_NEWNETCONF, RTM_NEWNEXTHOP};
use self::store::Store;
use self::surroundings::{ALL_LINKS, SETTINGS_HEADER_LEN, Surroundings};
use super::error::{Context, Refusal, Result, tolerate};
use super::netlink::{Netlink, Request};
use super::routes::{self, Entry, OBJECT_HEADER_LEN};
use super::{links, rules};

const RTM_GETNETCONF: u16 = 82;
const RTM_GETNEXTHOP: u16 = 106;
/// A link with more routes than this leads to the world, and plans go only by its subnets and its default routes.
const MOST_PLANNED: usize = 1 << 14;
/// A change of more prefixes than this counts as one of all.
const MOST_CONCERNED: usize = 1 << 16;

#[derive(Default)]
pub struct Mirror {
    store: Store,
    surroundings: Surroundings,
    rules: Arc<[RuleSpec]>,
    /// The tables that rules name; `None` if a VRF may use any.
    named: Option<BTreeSet<u32>>,
    has_stale_rules: bool,
    has_stale_ways: bool,
    /// The links that had more than `MOST_PLANNED` routes at the last summary. Zero stands for routes by no link.
    crowded: BTreeSet<u32>,
    news: News,
}

/// What has changed in a mirror.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct News {
    /// The destinations that may be routed differently.
    pub concerned: Vec<IpNet>,
    /// Its summary may differ.
    pub is_for_plans: bool,
}

impl News {
    fn of_everything() -> Self {
        Self { concerned: vec![IpNet::default(), Ipv6Net::default().into()], is_for_plans: true }
    }
}

/// The routes that plans go by.
#[derive(Default)]
pub struct Summary {
    /// The main table's come last.
    pub routes: Vec<RouteSpec>,
    /// Those that the kernel passes over while their link has no carrier.
    pub dormant: Vec<RouteSpec>,
    /// All that it delivers to the host: its addresses, the loopback range, and whatever has a `local` route.
    pub local_ranges: Vec<IpNet>,
}

fn links_of(way: &WaySpec) -> impl Iterator<Item = u32> {
    way.next_hops.iter().map(|(next, _)| next.link).chain(way.next_hops.is_empty().then_some(0))
}

impl Mirror {
    pub(super) fn read(netlink: &Netlink) -> Result<Self> {
        let mut mirror = Self { named: Some(BTreeSet::new()), has_stale_rules: true, ..Self::default() };
        let listings = [
            (libc::RTM_NEWLINK, links::query(0, None)),
            (libc::RTM_NEWADDR, Request::new(libc::RTM_GETADDR, 0, &AddressMessage::default())),
            (RTM_NEWNETCONF, Request::raw(RTM_GETNETCONF, 0, vec![0; SETTINGS_HEADER_LEN])),
            (RTM_NEWNEXTHOP, Request::raw(RTM_GETNEXTHOP, 0, vec![0; OBJECT_HEADER_LEN])),
            (libc::RTM_NEWROUTE, routes::query(AddressFamily::Inet, None)),
            (libc::RTM_NEWROUTE, routes::query(AddressFamily::Inet6, None)),
        ];
        let read = |(kind, request)| -> Result<(), Refusal> {
            tolerate(
                netlink.stream(request, |payload| _ = mirror.apply(kind, NLM_F_APPEND, payload)),
                &[libc::EOPNOTSUPP],
            )
        };
        listings.into_iter().try_for_each(read).context(|| "list the routes")?;
        mirror.settle(netlink)?;
        Ok(mirror)
    }

    /// Takes the place of an `old` one, which may have missed something.
    pub(super) fn succeed(&mut self, old: &mut Self) {
        let is_alike = self.rules == old.rules && self.is_small() && old.is_small() && self.listing() == old.listing();
        self.news = if is_alike { std::mem::take(&mut old.news) } else { News::of_everything() };
    }

    /// Whether reading it afresh takes only a few milliseconds.
    pub(super) fn is_small(&self) -> bool {
        self.store.prefixes() <= 4096
    }

    /// Each prefix of each table, with what becomes of its packets.
    pub fn listing(&self) -> Vec<(u32, IpNet, &WaySpec)> {
        let mut all = Vec::new();
        for (&id, table) in &self.store.tables {
            table.for_each(|prefix, place| all.push((id, prefix, &*self.store.ways[place as usize])));
        }
        all.sort_unstable_by_key(|&(table, prefix, _)| (table, prefix));
        all
    }

    fn entries(&self, table: u32, prefix: IpNet) -> Vec<Entry> {
        self.store.place(table, prefix).map_or_else(Vec::new, |place| self.store.lists[place].entries.to_vec())
    }

    fn set(&mut self, table: u32, prefix: IpNet, entries: &[Entry]) {
        let [old, new] = self.store.set(table, prefix, entries, |entries| self.surroundings.resolve(entries));
        if old != new {
            let is_for_plans = prefix.prefix_len() <= 1 || old.iter().chain(&new).any(|way| !self.is_crowded(way));
            self.note(table, prefix, is_for_plans);
        }
    }

    fn note(&mut self, table: u32, prefix: IpNet, is_for_plans: bool) {
        if self.is_named(table) {
            self.news.is_for_plans |= is_for_plans;
            self.news.concerned.push(prefix);
        }
        if self.news.concerned.len() > MOST_CONCERNED {
            self.news = News::of_everything();
        }
    }

    fn is_named(&self, table: u32) -> bool {
        self.named.as_ref().is_none_or(|named| named.contains(&table))
    }

    fn is_crowded(&self, way: &WaySpec) -> bool {
        way.kind != WayKind::Local && links_of(way).all(|link| self.crowded.contains(&link))
    }

    /// Does what the last events have left to do. Call it before the mirror is read.
    pub(super) fn settle(&mut self, netlink: &Netlink) -> Result<()> {
        if std::mem::take(&mut self.has_stale_ways) {
            let renew = |(list, way): (&store::List, &mut Arc<WaySpec>)| {
                let new = Some(self.surroundings.resolve(&list.entries)).filter(|new| *new != **way);
                new.map(|new| *way = new.into()).is_some()
            };
            let is_changed = Vec::from_iter(self.store.lists.iter().zip(&mut self.store.ways).map(renew));
            self.store.users_of(&is_changed).into_iter().for_each(|(table, prefix)| self.note(table, prefix, true));
        }
        self.store.tables.values_mut().for_each(PrefixTable::seal);
        if self.has_stale_rules {
            self.set_rules(rules::read(netlink).context(|| "list the ip rules")?);
        }
        Ok(())
    }

    fn set_rules(&mut self, rules: Vec<(RuleSpec, Option<u32>)>) {
        let links = |group| self.surroundings.links.iter().filter(move |it| Some(it.1.group) == group).map(|it| *it.0);
        let rules: Arc<[_]> = rules
            .into_iter()
            .map(|(rule, group)| RuleSpec { suppressed_links: links(group).collect(), ..rule })
            .collect();
        let named = rules.iter().filter_map(|rule| match rule.action {
            RuleAction::Lookup(table) => Some(Some(table)),
            RuleAction::LookupVrf => Some(None),
            _ => None,
        });
        (self.named, self.has_stale_rules) = (named.collect(), false);
        if std::mem::replace(&mut self.rules, rules) != self.rules {
            self.news = News::of_everything();
        }
    }

    pub(super) fn has_news(&self) -> bool {
        !self.news.concerned.is_empty()
    }

    pub fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }

    fn tables(&self) -> impl Iterator<Item = (u32, &PrefixTable)> {
        self.store.tables.iter().map(|(&id, table)| (id, table)).filter(|&(id, _)| self.is_named(id))
    }

    pub fn routing(&self) -> Routing {
        let tables = self.tables().map(|(id, table)| (id, table.clone())).collect();
        Routing { rules: self.rules.clone(), tables, ways: self.store.ways.clone() }
    }

    /// Whether a table in use has a usable route for just this prefix.
    pub fn has_route(&self, prefix: IpNet) -> bool {
        let mut ways =
            self.tables().filter_map(|(_, table)| table.get(prefix)).map(|place| &self.store.ways[place as usize]);
        ways.any(|way| !matches!(way.kind, WayKind::Dead | WayKind::Throw))
    }

    /// The links that have a default route in any table, whether or not it is the one in use.
    pub fn links_with_default_routes(&self) -> BTreeSet<u32> {
        let mut links = BTreeSet::new();
        for table in self.store.tables.values() {
            table.for_each(|prefix, place| {
                // VPN clients cover the default route with its two halves.
                let entries = self.store.lists[place as usize].entries.iter().filter(|_| prefix.prefix_len() <= 1);
                links.extend(entries.flat_map(|entry| self.surroundings.hops_of(entry)).map(|hop| hop.spec.link));
            });
        }
        links
    }

    /// Whether some flow may be left to the kernel to route.
    pub fn has_doubts(&self) -> bool {
        let refuses = || self.store.ways.iter().any(|way| way.kind == WayKind::Unreachable);
        self.rules
            .iter()
            .any(|rule| rule.rest == Rest::Perhaps || rule.ipv6 && rule.suppressed_length.is_some() && refuses())
            || self.store.ways.iter().any(|way| way.doubt.is_some())
    }

    /// Whether any rule selects by a mark.
    pub fn heeds_marks(&self) -> bool {
        self.rules.iter().any(|rule| rule.mark_mask != 0)
    }

    /// The links from which the kernel forwards no IPv4.
    pub fn unforwarded_links(&self) -> Vec<u32> {
        self.surroundings.links.keys().copied().filter(|&link| !self.forwards(false, link)).collect()
    }

    /// The links from which the kernel forwards IPv6, unless it does so from all.
    pub fn ipv6_only_from(&self) -> Option<Vec<u32>> {
        let is_forced = |&link: &u32| self.surroundings.settings.get(&(true, link)).is_some_and(|it| it.is_forced);
        (!self.forwards(true, ALL_LINKS)).then(|| self.surroundings.links.keys().copied().filter(is_forced).collect())
    }

    fn forwards(&self, is_ipv6: bool, link: u32) -> bool {
        self.surroundings.settings.get(&(is_ipv6, link)).is_some_and(|settings| settings.forwards)
    }

    /// It takes a few milliseconds for a million routes.
    pub fn summary(&mut self) -> Summary {
        let mut counts = AHashMap::<u32, usize>::new();
        for (list, way) in self.store.lists.iter().zip(&self.store.ways) {
            links_of(way).for_each(|link| *counts.entry(link).or_default() += list.users);
        }
        self.crowded = counts.into_iter().filter(|&(_, count)| count > MOST_PLANNED).map(|(link, _)| link).collect();
        let is_subnet = |list: &store::List| list.entries.iter().any(|entry| entry.protocol == libc::RTPROT_KERNEL);
        let lists = self.store.lists.iter().zip(&self.store.ways);
        let is_planned = Vec::from_iter(lists.map(|(list, way)| !self.is_crowded(way) || is_subnet(list)));

        // All of `fe80::/10` counts as the host's, since the mirror holds no link-local route or address.
        let link_local = Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10).into();
        let mut summary = Summary { local_ranges: vec![link_local], ..Summary::default() };
        let mut tables = Vec::from_iter(self.tables());
        tables.sort_by_key(|&(id, _)| id == MAIN_TABLE);
        for (id, table) in tables {
            table.for_each(|destination, place| {
                if is_planned[place as usize] || destination.prefix_len() <= 1 {
                    self.summarise(id, destination, place as usize, &mut summary);
                }
            });
        }
        Summary { local_ranges: IpNet::aggregate(&summary.local_ranges), ..summary }
    }

    fn summarise(&self, table: u32, destination: IpNet, place: usize, summary: &mut Summary) {
        let (way, entries) = (&self.store.ways[place], &self.store.lists[place].entries);
        let route = |next_hops| RouteSpec { destination, next_hops, mtu: way.mtu };
        let hops = entries.iter().flat_map(|entry| self.surroundings.hops_of(entry)).map(|hop| hop.spec);
        let is_announcement =
            entries.iter().all(|entry| [libc::RTN_BROADCAST, libc::RTN_ANYCAST].contains(&entry.kind));
        match way.kind {
            WayKind::Local if [LOCAL_TABLE, MAIN_TABLE].contains(&table) => summary.local_ranges.push(destination),
            WayKind::Local | WayKind::Throw => {}
            WayKind::Unreachable if is_announcement => {}
            WayKind::Dead if way.doubt.is_none() => summary.dormant.push(route(hops.collect())),
            _ => {
                let doubtful = way.doubt.iter().flatten().copied();
                summary.routes.push(route(way.next_hops.iter().map(|hop| hop.0).chain(doubtful).collect()));
            }
        }
    }
}
