//! Compiles the host's links, routes and neighbours into a `Network`.

use std::net::IpAddr;
use std::sync::Arc;

use ahash::{HashMap, HashSet};
use ipnet::IpNet;

use super::exit::{OFFLINE_MAC, kernel_hop};
use super::flat::flatten;
use super::lookup::{Rule, Way};
use super::selector::Matcher;
use super::*;
use crate::layout::LOOPBACK_INDEX;
use crate::packet::label::{self, Order};
use crate::spec::{
    InterfaceSpec, LinkSpec, NeighbourSpec, NetworkSpec, NextHopSpec, PolicySpec, Rest, RuleAction, RuleSpec, Selector,
    WaySpec,
};

/// The marks that are tried for a flow's route.
const MOST_MARKS: usize = 32;
/// So many unused hops are never worth a renumbering, after which every flow looks its route up again.
const SPARE_HOPS: usize = 4096;

/// How the gateway is attached to the kernel, by interface index.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wiring {
    /// Links on which the workers have AF_XDP sockets or DPDK ports.
    pub direct: Vec<u32>,
    /// Those of them whose packets the programs leave to the workers: in zero-copy, or with DPDK.
    pub uncarried: Vec<u32>,
    /// Links that have the tc hooks.
    pub hooked: Vec<u32>,
    /// The kernel's end of the host port. With none there is no kernel, and every link is direct.
    pub host_port: Option<u32>,
}

/// Gives each link name a `LinkId`, and keeps it for as long as there is room.
#[derive(Clone, Default)]
pub(crate) struct LinkIds(HashMap<String, LinkId>);

impl LinkIds {
    fn assign<'a>(&mut self, links: &[&'a LinkSpec]) -> Vec<(LinkId, &'a LinkSpec)> {
        if self.0.len() + links.len() > LinkId::COUNT / 2 {
            let present: HashSet<&str> = links.iter().map(|link| link.name.as_str()).collect();
            self.0.retain(|name, _| present.contains(name.as_str()));
        }
        let taken: HashSet<LinkId> = self.0.values().copied().collect();
        let mut free = (LinkId::UNKNOWN.0 + 1..LinkId::COUNT as u16).map(LinkId).filter(|id| !taken.contains(id));
        let mut id_of = |link: &LinkSpec| match self.0.get(&link.name) {
            Some(&id) => Some(id),
            None => free.next().inspect(|&id| _ = self.0.insert(link.name.clone(), id)),
        };
        links.iter().filter_map(|&link| Some((id_of(link)?, link))).collect()
    }
}

/// What links are compiled against.
struct Host<'a> {
    spec: &'a NetworkSpec,
    policy: &'a PolicySpec,
    local: HashSet<IpAddr>,
    interfaces: HashMap<u32, &'a InterfaceSpec>,
}

impl Host<'_> {
    fn interface(&self, index: u32) -> Option<&InterfaceSpec> {
        self.interfaces.get(&index).copied()
    }

    /// The configured addresses, else one of the link's own, else of the Node's, else of any link's.
    fn sources(&self, link: &LinkSpec, v6: bool) -> Sources {
        let fits = |address: &IpAddr| address.is_ipv6() == v6 && !address.is_loopback();
        let is_local = |address: &IpAddr| self.local.contains(address);
        let configured = self.interface(link.index).into_iter().flat_map(|interface| &interface.snat_addresses);
        let configured = Vec::from_iter(configured.copied().filter(fits));
        if !configured.is_empty() {
            return Sources::all_of(&configured, is_local);
        }
        let own = || link.addresses.iter().copied();
        let node = || self.policy.own_node_addresses.iter().copied().map(IpNet::from);
        let candidates: [&mut dyn Iterator<Item = IpNet>; 5] = [
            &mut own().filter(|own| !self.spec.shunned_addresses.contains(&own.addr())),
            &mut own(),
            &mut node().filter(|own| is_local(&own.addr())),
            &mut self
                .spec
                .links
                .iter()
                .flat_map(|link| &link.addresses)
                .copied()
                .filter(|own| fits(&own.addr()))
                .take(8),
            &mut node(),
        ];
        let mut candidates = candidates.into_iter().map(|all| Vec::from_iter(all.filter(|own| fits(&own.addr()))));
        Sources::one_of(&candidates.find(|some| !some.is_empty()).unwrap_or_default(), is_local)
    }

    fn link(&self, spec: &LinkSpec, wiring: &Wiring) -> Link {
        let interface = self.interface(spec.index);
        let inside = interface.map(|it| &it.internal_sources).or_else(|| self.policy.pod_sources.get(&spec.index));
        Link {
            index: spec.index,
            name: spec.name.clone(),
            kind: Some(spec.kind),
            mac: spec.mac,
            mtu: capped(spec.mtu),
            is_up: spec.up,
            is_virtual: spec.is_virtual,
            attachment: match () {
                () if wiring.host_port.is_none() || wiring.direct.contains(&spec.index) => Attachment::Direct,
                () if wiring.hooked.contains(&spec.index) => Attachment::HostPort,
                () => Attachment::Unhooked,
            },
            is_uncarried: wiring.uncarried.contains(&spec.index),
            injections: [None; 2],
            addresses: spec.addresses.clone(),
            sources: [false, true].map(|v6| self.sources(spec, v6)),
            vrf: None,
            scheme: interface.map(|interface| interface.scheme),
            internal_sources: PrefixSet::new(inside.map_or(&[], Vec::as_slice)),
            loose: interface.is_some_and(|interface| interface.loose_reverse_path),
        }
    }
}

fn capped(mtu: u32) -> u16 {
    mtu.min(MAX_MTU.into()) as u16
}

impl Network {
    /// A network with no routes yet.
    pub fn new(spec: &NetworkSpec, policy: &PolicySpec, wiring: &Wiring, ids: &mut LinkIds) -> Self {
        let local = spec.links.iter().flat_map(|link| &link.addresses).map(IpNet::addr).collect();
        let interfaces = policy.interfaces.iter().map(|interface| (interface.link, interface)).collect();
        let host = Host { spec, policy, local, interfaces };
        let mut specs: Vec<_> = spec.links.iter().filter(|link| link.kind != LinkKind::Loopback).collect();
        // Should ids run out, the listed links must have theirs.
        specs.sort_by_key(|link| host.interface(link.index).is_none());

        let own = Link { index: LOOPBACK_INDEX, name: "lo".into(), mtu: MAX_MTU, is_virtual: true, ..Link::default() };
        let (mut links, mut by_index) = (vec![own], HashMap::default());
        for (id, link) in ids.assign(&specs) {
            links.resize_with(links.len().max(usize::from(id.0) + 1), Link::default);
            links[usize::from(id.0)] = host.link(link, wiring);
            by_index.insert(link.index, id);
        }

        for (link, (vrf, table)) in spec.vrfs.iter().filter_map(|(link, vrf)| Some((by_index.get(link)?, vrf))) {
            links[usize::from(link.0)].vrf = by_index.get(vrf).map(|&vrf| (vrf, *table));
        }

        let mut hop_ids = HashMap::default();
        for (id, link) in (0..).map(LinkId).zip(&mut links).filter(|(_, link)| link.index != 0) {
            link.injections =
                [false, true].map(|is_forwarded| intern(&mut hop_ids, HopKey::Inject { link: id, is_forwarded }));
        }
        let own = |&ip: &IpAddr| (ip.into(), [SnatAddress { address: ip.into(), is_local: true }]);
        let host_port = wiring.host_port.and_then(|index| by_index.get(&index)).copied();
        let topology = Arc::new(Topology {
            has_loose_link: links.iter().any(|link| link.loose),
            links,
            by_index,
            own: PrefixMap::new(host.local.iter().map(own).collect()),
            cluster_cidrs: policy.cluster_cidrs.clone(),
            local_ranges: PrefixSet::new(&spec.local_ranges),
            host_port,
            offline: wiring.host_port.is_none(),
            routed: host_port.and_then(|link| intern(&mut hop_ids, HopKey::Route(link))),
        });
        let (routes, ipsec, hops, neighbours) = Default::default();
        let mut network = Self { topology, routes, ipsec, hops, hop_ids, neighbours };
        network.set_lost_routes(&spec.lost_routes);
        network.set_neighbours(&spec.neighbours);
        network
    }

    pub fn routing(&self) -> &Routing {
        &self.routes.source
    }

    /// Follows the rules and the routes, at a cost that no table's size adds to. Every `HopId` keeps its meaning.
    pub fn set_routing(&mut self, routing: Routing) {
        let (old, known_hops) = (std::mem::take(&mut self.routes), self.hop_ids.len());
        let mut known = old.source.ways.iter().zip(old.ways);
        let mut compile = |spec| match known.next() {
            Some((known, way)) if Arc::ptr_eq(known, spec) => way,
            _ => self.way(spec),
        };
        let ways = Vec::from_iter(routing.ways.iter().map(&mut compile));
        let rules = [false, true].map(|v6| {
            let of_family = routing.rules.iter().filter(|rule| rule.ipv6 == v6);
            Vec::from_iter(of_family.filter_map(|rule| self.rule(rule, &routing)))
        });
        let specs = || rules.iter().flatten().map(|rule| &rule.spec);
        let mut marks = Vec::new();
        for rule in specs().filter(|rule| rule.mark_mask != 0) {
            // A rule for the packets that have none of some bits is escaped by having them all.
            let mark = Some(rule.mark & rule.mark_mask).filter(|&mark| mark != 0).unwrap_or(rule.mark_mask);
            marks.extend((marks.len() < MOST_MARKS && !marks.contains(&mark)).then_some(mark));
        }
        let heeds_links = specs().any(|rule| rule.link.is_some() || rule.action == RuleAction::LookupVrf);
        let looks_further =
            |rule: &RuleSpec| Selector { destination: None, ..rule.selector.clone() } != Selector::default();
        let is_selective = heeds_links || !marks.is_empty() || specs().any(looks_further);
        let flat = [false, true].map(|v6| flatten(&rules[usize::from(v6)], &ways, v6).map(Arc::new));
        self.routes =
            Routes { source: routing, rules, ways, flat, marks, inside: old.inside, is_selective, heeds_links };
        if self.hop_ids.len() != known_hops {
            self.compile_hops();
        }
    }

    /// Sets the prefixes whose route went with a link, and is expected back.
    pub fn set_lost_routes(&mut self, lost: &[IpNet]) {
        let pods = self.topology.cluster_cidrs.iter().filter(|pods| pods.prefix_len() > 0);
        let pods = pods.filter(|pods| !lost.iter().any(|lost| lost.contains(*pods))).map(|&prefix| (prefix, false));
        let inside = Vec::from_iter(lost.iter().map(|&prefix| (prefix, true)).chain(pods));
        self.routes.inside = (!inside.is_empty()).then(|| Arc::new(PrefixMap::new(inside)));
    }

    /// `None` for a rule that can do nothing.
    fn rule(&self, spec: &RuleSpec, routing: &Routing) -> Option<Rule> {
        let table = match spec.action {
            RuleAction::Lookup(id) => {
                Some(routing.tables.get(&id).filter(|table| table.has_family(spec.ipv6))?.clone())
            }
            RuleAction::Goto(to) if !routing.rules.iter().any(|it| (it.ipv6, it.priority) == (spec.ipv6, to)) => {
                return None;
            }
            RuleAction::Nothing => return None,
            RuleAction::Goto(_) | RuleAction::LookupVrf | RuleAction::Refuse => None,
        };
        let named = |name: &String| match self.links().find(|(id, link)| *id != LinkId::HOST && link.name == *name) {
            Some((id, _)) => Some(id),
            None => (name == "lo").then_some(LinkId::HOST),
        };
        let link = spec.link.as_ref().map(named);
        let rest = if link == Some(None) { Rest::Never } else { spec.rest };
        let simple = RuleSpec { ipv6: spec.ipv6, priority: spec.priority, action: spec.action, ..RuleSpec::default() };
        let is_simple = *spec == simple && spec.action != RuleAction::LookupVrf;
        let (matcher, spec) = (Matcher::new(&spec.selector), RuleSpec { rest, ..spec.clone() });
        (rest != Rest::Never || spec.is_inverted).then_some(Rule {
            spec,
            matcher,
            link: link.flatten(),
            is_simple,
            table,
        })
    }

    fn way(&mut self, spec: &WaySpec) -> Way {
        let mut next_hop = |next: &NextHopSpec, weight| {
            let id = *self.topology.by_index.get(&next.link)?;
            let link = &self.topology.links[usize::from(id.0)];
            let (mtu, gateway) =
                (spec.mtu.map_or(link.mtu, |mtu| capped(mtu).min(link.mtu)), next.gateway.map(Addr::from));
            let addressed = link.attachment == Attachment::Direct && !self.topology.offline;
            let hop = intern(&mut self.hop_ids, HopKey::Out(id, gateway, mtu))?;
            Some(NextHop {
                link: id,
                gateway,
                hop,
                by_neighbour: addressed && gateway.is_none() && mtu == link.mtu,
                weight,
            })
        };
        Way {
            kind: spec.kind,
            hops: spec.next_hops.iter().filter_map(|(next, weight)| next_hop(next, *weight)).collect(),
            doubt: spec.doubt.as_ref().map(|hops| hops.iter().filter_map(|next| next_hop(next, 1)).collect()),
        }
    }

    /// Follows the neighbour table. Every `HopId` keeps its meaning, so no flow needs to look again.
    pub fn set_neighbours(&mut self, neighbours: &[NeighbourSpec]) {
        let known =
            |neighbour: &NeighbourSpec| ((self.link_id(neighbour.link), neighbour.address.into()), neighbour.mac);
        self.neighbours = neighbours.iter().map(known).collect();
        for &(id, address) in self.neighbours.keys() {
            if let Some(link) = self.topology.links.get(usize::from(id.0)).filter(|link| link.index != 0) {
                intern(&mut self.hop_ids, HopKey::Out(id, Some(address), link.mtu));
            }
        }
        self.compile_hops();
    }

    fn compile_hops(&mut self) {
        self.hops = vec![Hop { macs: [0; 12], out_port: OutPort::NOWHERE, mtu: 0 }; self.hop_ids.len()];
        for (&key, hop) in &self.hop_ids {
            let HopKey::Out(id, neighbour, mtu) = key else { continue };
            let link = &self.topology.links[usize::from(id.0)];
            let addressed = neighbour.filter(|_| link.attachment == Attachment::Direct && !self.topology.offline);
            let mac = addressed.and_then(|neighbour| self.neighbours.get(&(id, neighbour)).copied());
            self.hops[usize::from(hop.0)] = match mac.or(self.topology.offline.then_some(OFFLINE_MAC)) {
                Some(mac) => Hop { macs: label::macs(mac, link.mac), out_port: OutPort(id.0), mtu },
                // A tunnel with many peers finds the one in the route itself.
                None if link.kind == Some(LinkKind::Tunnel) && neighbour.is_some() => {
                    Hop { mtu, ..kernel_hop(Order::Out, id, link) }
                }
                None => {
                    let macs = label::order(Order::Out, link.index, label::next_hop_field(neighbour.map(Addr::ip)));
                    Hop { macs, mtu, ..kernel_hop(Order::Out, id, link) }
                }
            };
        }
    }

    /// Whether so many hops belong to neighbours and routes long gone that it is time to number them afresh.
    pub fn is_cluttered(&self) -> bool {
        let of_routes: usize = self.routes.ways.iter().map(|way| way.hops.len()).sum();
        let needed = 2 * self.topology.links.len() + self.neighbours.len() + of_routes;
        let spare = self.neighbours.len().min(usize::from(u16::MAX).saturating_sub(needed + SPARE_HOPS));
        self.hop_ids.len() > needed + spare + SPARE_HOPS
    }
}

fn intern(ids: &mut HashMap<HopKey, HopId>, key: HopKey) -> Option<HopId> {
    let next = u16::try_from(ids.len()).ok().map(HopId);
    ids.get(&key).copied().or_else(|| next.inspect(|&id| _ = ids.insert(key, id)))
}
