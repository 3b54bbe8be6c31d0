//! Compiles the host's links, routes and neighbours into a `Network`.

use std::net::IpAddr;
use std::sync::Arc;

use ahash::{HashMap, HashSet};
use ipnet::IpNet;

use super::*;
use crate::layout::LOOPBACK_INDEX;
use crate::spec::{InterfaceSpec, LinkSpec, NeighbourSpec, NetworkSpec, NextHopSpec, PolicySpec, RouteSpec};

/// How the gateway is attached to the kernel, by interface index.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wiring {
    /// Links on which the workers have AF_XDP sockets.
    pub direct: Vec<u32>,
    /// Those of them that were asked to be in zero-copy.
    pub zero_copy: Vec<u32>,
    /// Links that have the tc hooks.
    pub hooked: Vec<u32>,
    /// The kernel's end of the host port. With none there is no kernel, and every link is direct.
    pub host_port: Option<u32>,
}

/// Gives each link name a `LinkId`, and keeps it for as long as there is room.
#[derive(Default)]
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

/// What routes are compiled against.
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

    /// The prefixes that lie inside, and now have only a default route that leads outside.
    ///
    /// Pods do lie that way if the link has them among its internal sources, unless they have just been elsewhere.
    fn stranded(&self) -> impl Iterator<Item = IpNet> {
        let routes: HashMap<IpNet, &RouteSpec> = self.spec.routes.iter().map(|it| (it.destination, it)).collect();
        let lost = self.spec.lost_routes.iter().map(|&prefix| (prefix, true));
        let prefixes = lost.chain(self.policy.cluster_cidrs.iter().map(|&prefix| (prefix, false)));
        prefixes.filter_map(move |(prefix, is_lost)| {
            let mut covering = std::iter::successors(Some(prefix.trunc()), IpNet::supernet);
            let route = covering.find_map(|it| routes.get(&it)).filter(|route| route.destination.prefix_len() == 0)?;
            let overlaps = |sources: &IpNet| sources.contains(&prefix) || prefix.contains(sources);
            let leads_out = |next: &NextHopSpec| {
                self.interface(next.link).map_or(is_lost, |interface| {
                    interface.scheme == Scheme::InternetFacing
                        && (is_lost || !interface.internal_sources.iter().any(overlaps))
                })
            };
            (route.destination != prefix && route.next_hops.iter().all(leads_out)).then_some(prefix)
        })
    }

    /// The configured addresses, else the link's own (on the next hop's subnet, if one is), else the Node's, else any.
    fn snat_addresses(&self, link: &Link, towards: IpAddr, v6: bool) -> Box<[SnatAddress]> {
        let fits = |address: &IpAddr| address.is_ipv6() == v6 && !address.is_loopback();
        let configured = self.interface(link.index).into_iter().flat_map(|interface| &interface.snat_addresses);
        let mut addresses: Vec<IpAddr> = configured.copied().filter(fits).collect();
        if addresses.is_empty() {
            let near = link.addresses.iter().filter(|own| own.contains(&towards));
            let own = near.chain(&link.addresses).map(IpNet::addr);
            let node = self.policy.own_node_addresses.iter().copied().filter(|address| self.local.contains(address));
            let any = self.spec.links.iter().flat_map(|link| &link.addresses).map(IpNet::addr);
            let declared = self.policy.own_node_addresses.iter().copied();
            addresses.extend(own.chain(node).chain(any).chain(declared).find(fits));
        }
        addresses.into_iter().map(|ip| SnatAddress { address: ip.into(), is_local: self.local.contains(&ip) }).collect()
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
            is_virtual: spec.is_virtual,
            attachment: match () {
                () if wiring.host_port.is_none() || wiring.direct.contains(&spec.index) => Attachment::Direct,
                () if wiring.hooked.contains(&spec.index) => Attachment::HostPort,
                () => Attachment::Unhooked,
            },
            is_zero_copy: wiring.zero_copy.contains(&spec.index),
            injections: [None; 2],
            addresses: spec.addresses.clone(),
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
    pub fn new(spec: &NetworkSpec, policy: &PolicySpec, wiring: &Wiring, ids: &mut LinkIds) -> Self {
        let local = spec.links.iter().flat_map(|link| &link.addresses).map(IpNet::addr).collect();
        let interfaces = policy.interfaces.iter().map(|interface| (interface.link, interface)).collect();
        let host = Host { spec, policy, local, interfaces };
        let mut specs: Vec<_> = spec.links.iter().filter(|link| link.kind != LinkKind::Loopback).collect();
        // Should ids run out, the listed links must have theirs.
        specs.sort_by_key(|link| host.interface(link.index).is_none());

        let own =
            Link { index: LOOPBACK_INDEX, name: "host".into(), mtu: MAX_MTU, is_virtual: true, ..Link::default() };
        let (mut links, mut by_index) = (vec![own], HashMap::default());
        for (id, link) in ids.assign(&specs) {
            links.resize_with(links.len().max(usize::from(id.0) + 1), Link::default);
            links[usize::from(id.0)] = host.link(link, wiring);
            by_index.insert(link.index, id);
        }

        let offline = wiring.host_port.is_none();
        let mut hop_ids = HashMap::default();
        for (id, link) in (0..).map(LinkId).zip(&mut links).filter(|(_, link)| link.index != 0) {
            link.injections =
                [false, true].map(|is_forwarded| intern(&mut hop_ids, HopKey::Inject { link: id, is_forwarded }));
        }
        let mut next_hop = |route: &RouteSpec, next: &NextHopSpec| {
            let id = *by_index.get(&next.link)?;
            let link = &links[usize::from(id.0)];
            let mtu = route.mtu.map_or(link.mtu, |mtu| capped(mtu).min(link.mtu));
            let addressed = link.attachment == Attachment::Direct && !offline;
            let gateway = next.gateway.map(Addr::from);
            let towards = next.gateway.unwrap_or(route.destination.addr());
            Some(NextHop {
                link: id,
                gateway,
                hop: intern(&mut hop_ids, HopKey::Out(id, gateway, mtu))?,
                by_neighbour: addressed && gateway.is_none() && mtu == link.mtu,
                snat: host.snat_addresses(link, towards, route.destination.addr().is_ipv6()),
            })
        };
        let own_address =
            |&ip: &IpAddr| (ip.into(), Route::Local([SnatAddress { address: ip.into(), is_local: true }]));
        let routed = spec.routes.iter().map(|route| {
            (route.destination, Route::Via(route.next_hops.iter().filter_map(|next| next_hop(route, next)).collect()))
        });
        let stranded = host.stranded().map(|prefix| (prefix, Route::Via(Box::default())));
        let routes = PrefixMap::new(host.local.iter().map(own_address).chain(routed).chain(stranded).collect());
        let local_ranges = PrefixSet::new(&spec.local_ranges);

        let host_port = wiring.host_port.and_then(|index| by_index.get(&index)).copied();
        let asymmetric = links.iter().any(|link| link.loose);
        let fixed_hops = hop_ids.len();
        let topology =
            Arc::new(Topology { links, by_index, routes, local_ranges, host_port, asymmetric, offline, fixed_hops });
        let mut network = Self { topology, hops: Vec::new(), hop_ids, neighbours: HashMap::default() };
        network.set_neighbours(&spec.neighbours);
        network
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
        self.hops = vec![Hop { macs: [0; 12], out_port: OutPort::NOWHERE, mtu: 0 }; self.hop_ids.len()];
        for (&key, hop) in &self.hop_ids {
            let HopKey::Out(id, neighbour, mtu) = key else { continue };
            let link = &self.topology.links[usize::from(id.0)];
            let addressed = neighbour.filter(|_| link.attachment == Attachment::Direct && !self.topology.offline);
            let mac = addressed.and_then(|neighbour| self.neighbours.get(&(id, neighbour)).copied());
            self.hops[usize::from(hop.0)] = match mac.or(self.topology.offline.then_some(OFFLINE_MAC)) {
                Some(mac) => Hop { macs: label::macs(mac, link.mac), out_port: OutPort(id.0), mtu },
                // A tunnel may need the route itself.
                None if link.kind == Some(LinkKind::Tunnel) => Hop { mtu, ..kernel_hop(Order::Out, id, link) },
                None => {
                    let macs = label::order(Order::Out, link.index, label::next_hop_field(neighbour.map(Addr::ip)));
                    Hop { macs, mtu, ..kernel_hop(Order::Out, id, link) }
                }
            };
        }
    }

    /// Whether so many hops belong to neighbours long gone that it is time to number them afresh.
    pub fn is_cluttered(&self) -> bool {
        self.hop_ids.len() > self.topology.fixed_hops + 2 * self.neighbours.len() + 4096
    }
}

fn intern(ids: &mut HashMap<HopKey, HopId>, key: HopKey) -> Option<HopId> {
    let next = u16::try_from(ids.len()).ok().map(HopId);
    ids.get(&key).copied().or_else(|| next.inspect(|&id| _ = ids.insert(key, id)))
}
