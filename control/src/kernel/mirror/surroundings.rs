//! What decides whether a route can be used: links, their settings, and next-hop objects.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use causeway_dataplane::spec::{WayKind, WaySpec};
use netlink_packet_route::link::LinkFlags;

use crate::kernel::links::Link;
use crate::kernel::netlink::{attribute, number};
use crate::kernel::routes::{Entry, Hop, Object};
use crate::kernel::sysctl;

/// The size of `struct netconfmsg` with its padding, and its attributes.
pub(super) const SETTINGS_HEADER_LEN: usize = 4;
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_FORWARDING: u16 = 2;
const NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN: u16 = 6;
const NETCONFA_FORCE_FORWARDING: u16 = 9;
/// The index under which the settings of `all` come.
pub(super) const ALL_LINKS: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct LinkState {
    pub is_enabled: bool,
    pub has_carrier: bool,
    pub group: u32,
}

impl LinkState {
    pub fn of(link: &Link) -> Self {
        let has_carrier = link.flags.intersects(LinkFlags::Running | LinkFlags::LowerUp);
        Self { is_enabled: link.details.is_enabled, has_carrier, group: link.group }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Settings {
    pub forwards: bool,
    /// IPv6's `force_forwarding`, of Linux 6.17.
    pub is_forced: bool,
    /// Routes count as gone while the link has no carrier.
    needs_carrier: bool,
}

#[derive(Default)]
pub(super) struct Surroundings {
    pub links: BTreeMap<u32, LinkState>,
    /// Each link's IPv4 addresses, with their prefix lengths.
    pub addresses: BTreeMap<u32, Vec<(IpAddr, u8)>>,
    /// By whether they are IPv6's, and by link.
    pub settings: BTreeMap<(bool, u32), Settings>,
    pub objects: BTreeMap<u32, Object>,
}

impl Surroundings {
    /// Takes in a message about a link's settings, which may name only those that changed.
    pub fn set(&mut self, payload: &[u8]) -> Option<()> {
        let get = |kind| number(attribute(payload.get(SETTINGS_HEADER_LEN..)?, kind)?);
        let is_ipv6 = [libc::AF_INET, libc::AF_INET6].iter().position(|&it| payload.first() == Some(&(it as u8)))? == 1;
        let link = get(NETCONFA_IFINDEX)?;
        let settings = self.settings.entry((is_ipv6, link)).or_default();
        // The kernel announces a change of this setting without its value, and so with no setting at all.
        let is_bare = get(NETCONFA_FORWARDING).or(get(NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN)).is_none();
        let read = || {
            let name = nix::net::if_::if_indextoname(link).ok()?;
            sysctl::read(&format!("net/ipv6/conf/{}/force_forwarding", name.to_str().ok()?)).ok()?.parse().ok()
        };
        let forced = get(NETCONFA_FORCE_FORWARDING).or_else(|| (is_ipv6 && is_bare).then(read)?);
        settings.is_forced = forced.map_or(settings.is_forced, |value| value != 0);
        settings.forwards = get(NETCONFA_FORWARDING).map_or(settings.forwards, |value| value != 0);
        settings.needs_carrier =
            get(NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN).map_or(settings.needs_carrier, |value| value != 0);
        Some(())
    }

    pub fn link(&self, index: u32) -> LinkState {
        self.links.get(&index).copied().unwrap_or_default()
    }

    /// Whether the link's routes are passed over while it has no carrier.
    pub fn needs_carrier(&self, index: u32, is_ipv6: bool) -> bool {
        let is_set = |link| self.settings.get(&(is_ipv6, link)).is_some_and(|settings| settings.needs_carrier);
        is_set(index) || !is_ipv6 && is_set(ALL_LINKS)
    }

    fn is_usable(&self, hop: &Hop, is_ipv6: bool) -> bool {
        let link = self.link(hop.spec.link);
        !hop.is_dead && link.is_enabled && (link.has_carrier || !self.needs_carrier(hop.spec.link, is_ipv6))
    }

    /// A route's own hops, or its object's. A blackhole has none.
    pub fn hops_of(&self, entry: &Entry) -> Vec<Hop> {
        let one = |&(id, weight): &(u32, u16)| match self.objects.get(&id)? {
            Object::One(hop) => Some(Hop { weight, ..*hop }),
            Object::Blackhole | Object::Group(_) => None,
        };
        match entry.object.map(|id| (id, self.objects.get(&id))) {
            None => entry.hops.clone(),
            Some((_, Some(Object::Group(members)))) => members.iter().filter_map(one).collect(),
            Some((id, _)) => one(&(id, 1)).into_iter().collect(),
        }
    }

    /// What the kernel does with a packet for a prefix that has these routes.
    pub fn resolve(&self, entries: &[Entry]) -> WaySpec {
        let usable = |entry: &Entry| {
            let mut hops = if entry.kind == libc::RTN_UNICAST { self.hops_of(entry) } else { Vec::new() };
            let kind = match entry.kind {
                libc::RTN_LOCAL => WayKind::Local,
                libc::RTN_THROW => WayKind::Throw,
                _ if hops.is_empty() => WayKind::Unreachable,
                _ => WayKind::Forward,
            };
            hops.retain(|hop| self.is_usable(hop, entry.is_ipv6));
            // Announcements and listings give them in different orders.
            hops.sort_by_key(|hop| (hop.spec.gateway, hop.spec.link));
            (kind != WayKind::Forward || !hops.is_empty()).then_some((kind, hops))
        };
        let (for_all, for_some): (Vec<_>, Vec<_>) =
            entries.iter().partition(|entry| entry.tos == 0 && entry.from.is_none());
        let mut ranked = Vec::from_iter(for_all.into_iter().filter_map(|entry| Some((entry, usable(entry)?))));
        let rank = |entry: &Entry| (entry.metric, Reverse(entry.preference));
        ranked.sort_by_key(|(entry, _)| rank(entry));
        let mut way = ranked.first().map_or_else(WaySpec::default, |(entry, (kind, hops))| WaySpec {
            kind: *kind,
            next_hops: hops.iter().map(|hop| (hop.spec, hop.weight)).collect(),
            mtu: entry.mtu,
            doubt: hops.iter().any(|hop| hop.encapsulates).then(Vec::new),
        });
        // Among IPv6 routes of equal rank, the kernel's choice can depend on the packet, so such a prefix is left to the
        // kernel to route. Its own subnet routes do not count as ties.
        let is_tied = |(entry, (_, hops)): &&(&Entry, (WayKind, Vec<Hop>))| {
            entry.is_ipv6
                && rank(entry) == rank(ranked[0].0)
                && entry.protocol != libc::RTPROT_KERNEL
                && !hops.is_empty()
        };
        let tied = ranked.iter().skip(1).filter(is_tied).map(|(_, way)| way.clone());
        for (_, hops) in for_some.into_iter().filter_map(usable).chain(tied) {
            way.doubt.get_or_insert_default().extend(hops.iter().map(|hop| hop.spec));
        }
        way
    }
}
