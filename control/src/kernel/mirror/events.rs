//! Does to the mirror what the kernel has done to its own routes, be that announced or not.
//!
//! An event may be older than the listing that the mirror began with, so each leaves alone what is so already.

use std::net::IpAddr;

use causeway_dataplane::spec::MAIN_TABLE;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_REPLACE};

use super::Mirror;
use super::surroundings::LinkState;
use crate::kernel::links::{parse_ipv4_address, parse_link};
use crate::kernel::routes::{Entry, Hop, Object, Route, parse_object, parse_route};

pub(super) const RTM_NEWNETCONF: u16 = 80;
pub(super) const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;
const RTPROT_RA: u8 = 9;

/// Whether the kernel takes the two for rivals, of which a replacement ends the first.
fn competes(a: &Entry, b: &Entry) -> bool {
    (a.metric, a.tos, a.from) == (b.metric, b.tos, b.from)
}

fn is_same(a: &Entry, b: &Entry) -> bool {
    let alive = |entry: &Entry| Vec::from_iter(entry.hops.iter().map(|hop| Hop { is_dead: false, ..*hop }));
    let shares_hop = || a.hops.iter().any(|hop| b.hops.iter().any(|other| other.spec == hop.spec));
    match a.is_ipv6 {
        // There each hop is a route of its own, and a message is about some of a prefix's.
        true => competes(a, b) && a.object == b.object && (a.object.is_some() || shares_hop()),
        false => Entry { hops: alive(a), ..a.clone() } == Entry { hops: alive(b), ..b.clone() },
    }
}

fn may_be_multipath(entry: &Entry) -> bool {
    entry.is_ipv6 && entry.protocol != RTPROT_RA && entry.hops.iter().any(|hop| hop.spec.gateway.is_some())
}

impl Mirror {
    /// Takes in one message of the kernel's, of any kind.
    pub(in crate::kernel) fn apply(&mut self, kind: u16, flags: u16, payload: &[u8]) -> Option<()> {
        match kind {
            libc::RTM_NEWROUTE => self.add(parse_route(payload)?, flags),
            libc::RTM_DELROUTE => self.remove(&parse_route(payload)?),
            libc::RTM_NEWRULE | libc::RTM_DELRULE => self.has_stale_rules = true,
            // A bridge tells of its ports under a family of its own.
            libc::RTM_NEWLINK | libc::RTM_DELLINK if payload.first() == Some(&0) => {
                let link = parse_link(payload)?;
                self.set_link(link.spec.index, (kind == libc::RTM_NEWLINK).then(|| LinkState::of(&link)));
            }
            libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                let (link, address) = parse_ipv4_address(payload)?;
                self.set_address(link, address, kind == libc::RTM_NEWADDR);
            }
            RTM_NEWNETCONF => {
                self.surroundings.set(payload)?;
                self.has_stale_ways = true;
            }
            RTM_NEWNEXTHOP => {
                let (id, object) = parse_object(payload)?;
                self.has_stale_ways |= self.surroundings.objects.insert(id, object).is_some();
            }
            RTM_DELNEXTHOP => {
                let (id, _) = parse_object(payload)?;
                self.remove_objects(|known, _| known == id);
            }
            _ => {}
        }
        Some(())
    }

    fn add(&mut self, Route { table, destination, mut entry }: Route, flags: u16) {
        // A hop also shows as dead while its link lacks a carrier that it needs. The link's own events tell of that, but
        // they come late, and not at all if the carrier is soon back.
        for hop in &mut entry.hops {
            let has_address =
                entry.is_ipv6 || self.surroundings.addresses.get(&hop.spec.link).is_some_and(|it| !it.is_empty());
            hop.is_dead &= !has_address || !self.surroundings.needs_carrier(hop.spec.link, entry.is_ipv6);
        }
        let mut entries = self.entries(table, destination);
        let rival = |alike: bool| {
            entries
                .iter()
                .position(|it| competes(it, &entry) && (!alike || may_be_multipath(it) == may_be_multipath(&entry)))
        };
        let same = entries.iter().position(|known| is_same(known, &entry));
        let replaced = match flags & NLM_F_REPLACE {
            0 => same,
            _ if entry.is_ipv6 && entry.object.is_none() => rival(true).or(rival(false)),
            _ => same.or(rival(true)).or(rival(false)),
        };
        if let Some(at) = replaced {
            entries[at] = entry;
        } else {
            let goes_last = entry.is_ipv6 || flags & NLM_F_APPEND != 0;
            let at = entries.partition_point(|it| it.metric < entry.metric || goes_last && it.metric == entry.metric);
            entries.insert(at, entry);
        }
        self.set(table, destination, &entries);
    }

    fn remove(&mut self, Route { table, destination, entry }: &Route) {
        let mut entries = self.entries(*table, *destination);
        let Some(at) = entries.iter().position(|known| is_same(known, entry)) else { return };
        entries[at].hops.retain(|hop| entry.hops.iter().all(|gone| gone.spec != hop.spec));
        if entries[at].hops.is_empty() {
            entries.remove(at);
        }
        self.set(*table, *destination, &entries);
    }

    /// Lets `revise` change each route of a table, or end it by returning `false`.
    fn revise(&mut self, only_in: Option<u32>, revise: impl Fn(&mut Entry) -> bool) {
        let revised = |entries: &[Entry]| {
            let mut entries = entries.to_vec();
            entries.retain_mut(&revise);
            entries
        };
        let is_changed = Vec::from_iter(self.store.lists.iter().map(|list| revised(&list.entries) != *list.entries));
        for (table, prefix) in self.store.users_of(&is_changed) {
            if only_in.is_none_or(|only| only == table) {
                self.set(table, prefix, &revised(&self.entries(table, prefix)));
            }
        }
    }

    /// `None` if the link is gone.
    fn set_link(&mut self, index: u32, state: Option<LinkState>) {
        let (old, new) = (self.surroundings.links.remove(&index), state.unwrap_or_default());
        self.surroundings.links.extend(state.map(|state| (index, state)));
        // A listing may have had the routes of a link that was made after the links were listed.
        self.has_stale_ways |= old != state;
        let Some(old) = old.filter(|&old| Some(old) != state) else { return };
        self.has_stale_rules |= old.group != new.group;
        if !new.has_carrier {
            self.remove_objects(|_, object| matches!(object, Object::One(hop) if hop.spec.link == index));
        }
        if state.is_none() {
            self.surroundings.addresses.remove(&index);
            self.surroundings.settings.retain(|&(_, link), _| link != index);
            self.revise(None, |entry| {
                let before = entry.hops.len();
                entry.hops.retain(|hop| hop.spec.link != index);
                entry.hops.len() == before || entry.is_ipv6 && !entry.hops.is_empty()
            });
        } else if old.is_enabled != new.is_enabled {
            // The host keeps its IPv4 addresses on a link that is down.
            self.set_dead(index, !new.is_enabled, |entry| entry.is_ipv6 || entry.kind != libc::RTN_LOCAL);
        }
    }

    fn set_address(&mut self, link: u32, address: (IpAddr, u8), is_there: bool) {
        let addresses = self.surroundings.addresses.entry(link).or_default();
        let had_any = !addresses.is_empty();
        addresses.retain(|&known| known != address);
        addresses.extend(is_there.then_some(address));
        if addresses.is_empty() == had_any && (!is_there || self.surroundings.link(link).is_enabled) {
            self.set_dead(link, !is_there, |entry| !entry.is_ipv6);
        }
        if self.surroundings.addresses.values().flatten().all(|known| known.0 != address.0) {
            self.revise(Some(MAIN_TABLE), |entry| entry.source != Some(address.0));
        }
    }

    /// Kills or revives the hops on a link, in the routes that are `chosen`. A route ends with its last live hop.
    fn set_dead(&mut self, link: u32, is_dead: bool, chosen: impl Fn(&Entry) -> bool) {
        let is_off = Vec::from_iter(self.surroundings.links.iter().filter(|it| !it.1.is_enabled).map(|it| *it.0));
        self.revise(None, |entry| {
            if !chosen(entry) || entry.hops.iter().all(|hop| hop.spec.link != link) {
                return true;
            }
            entry.hops.iter_mut().filter(|hop| hop.spec.link == link).for_each(|hop| hop.is_dead = is_dead);
            entry.hops.iter().any(|hop| !hop.is_dead && !is_off.contains(&hop.spec.link))
        });
    }

    /// An object takes along its place in each group, the groups that it leaves empty, and the routes of all those.
    fn remove_objects(&mut self, is_gone: impl Fn(u32, &Object) -> bool) {
        let objects = &mut self.surroundings.objects;
        let mut gone = Vec::from_iter(objects.extract_if(.., |&id, object| is_gone(id, object)).map(|(id, _)| id));
        if gone.is_empty() {
            return;
        }
        let is_emptied = |_: &u32, object: &mut Object| {
            let Object::Group(members) = object else { return false };
            members.retain(|(member, _)| !gone.contains(member));
            members.is_empty()
        };
        let emptied = Vec::from_iter(objects.extract_if(.., is_emptied).map(|(id, _)| id));
        gone.extend(emptied);
        self.has_stale_ways = true;
        self.revise(None, |entry| entry.object.is_none_or(|id| !gone.contains(&id)));
    }
}
