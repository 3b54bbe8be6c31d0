//! Works out which addresses the fleet attracts, and which of them this gateway announces or exports.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use causeway_dataplane::spec::{Forwarding, FrontendKind, LinkKind, LinkSpec, Scheme, ServiceName};

use crate::api;
use crate::config::{AnnounceConfig, Config, name_matches};
use crate::fleet::Card;
use crate::fleet::announce::Announcement;
use crate::gateway::host::Host;
use crate::plan::Planner;

/// An address that other machines should send to a gateway.
#[derive(Clone, Copy)]
struct Offer<'a> {
    /// `None` for a SNAT address.
    service: Option<&'a ServiceName>,
    scheme: Scheme,
    /// Under policy Local: whether this gateway has a backend for every port.
    has_local: Option<bool>,
}

pub(super) struct Offers<'a> {
    all: BTreeMap<IpAddr, Offer<'a>>,
    config: &'a Config,
    host: &'a Host,
    planner: &'a Planner,
}

fn is_named(patterns: &[String], link: &LinkSpec) -> bool {
    patterns.iter().any(|pattern| name_matches(pattern, &link.name))
}

fn is_on(link: &LinkSpec, address: IpAddr) -> bool {
    link.addresses.iter().any(|own| own.contains(&address))
}

impl<'a> Offers<'a> {
    /// The addresses of machines are left out, as they are theirs to announce.
    pub fn new(config: &'a Config, host: &'a Host, planner: &'a Planner) -> Self {
        let mut offers = Self { all: BTreeMap::new(), config, host, planner };
        if config.fleet.announce.is_none() && config.fleet.bgp.is_none() {
            return offers;
        }
        let machines: HashSet<IpAddr> =
            planner.node_addresses().chain(host.facts().addresses.iter().copied()).collect();
        for service in planner.specs() {
            let needs_local = service.external_local && service.forwarding != Some(Forwarding::Dsr);
            for (port, frontend) in service.frontends().filter(|(_, it)| it.kind >= FrontendKind::IngressIp) {
                let address = frontend.address.ip();
                let is_internal = service.access.internal_only
                    || config.fleet.pool_of(address).is_some_and(|it| it.scheme == Scheme::Internal);
                let scheme = if is_internal { Scheme::Internal } else { Scheme::InternetFacing };
                let has_local = needs_local.then(|| port.backends.iter().any(|backend| backend.in_local_set));
                if !machines.contains(&address) {
                    offers.add(address, Offer { service: Some(&service.name), scheme, has_local });
                }
            }
        }
        let policy = host.policy();
        let of_links = policy.interfaces.iter().map(|it| (it.link, &it.snat_addresses));
        for (link, addresses) in of_links.chain(policy.egress.iter().map(|it| (it.link, &it.addresses))) {
            let scheme = policy.interfaces.iter().find(|it| it.link == link).map_or(Scheme::Internal, |it| it.scheme);
            let foreign = addresses.iter().filter(|address| !host.facts().addresses.contains(address));
            foreign.for_each(|&address| offers.add(address, Offer { service: None, scheme, has_local: None }));
        }
        offers
    }

    /// An address is public if anything on it is.
    fn add(&mut self, address: IpAddr, offer: Offer<'a>) {
        let known = self.all.entry(address).or_insert(offer);
        known.scheme = if offer.scheme == Scheme::InternetFacing { offer.scheme } else { known.scheme };
        known.has_local = known.has_local.into_iter().chain(offer.has_local).min();
    }

    pub fn needs_local(&self) -> bool {
        self.all.values().any(|offer| offer.has_local.is_some())
    }

    /// The addresses that need a backend on the gateway, and have one on this.
    pub fn local(&self) -> BTreeSet<IpAddr> {
        self.all.iter().filter(|(_, offer)| offer.has_local == Some(true)).map(|(&address, _)| address).collect()
    }

    /// The addresses to export over BGP. `betters` are the fit gateways that this excluded one gives way to. A SNAT address
    /// is exported only with replication, since without it another gateway could not serve the replies.
    pub fn exported(&self, betters: &[&Card]) -> Vec<(IpAddr, Scheme)> {
        let is_exported = |address: &IpAddr, offer: &Offer<'_>| match offer.has_local {
            Some(has_local) => has_local && !betters.iter().any(|it| it.local.contains(address)),
            None => betters.is_empty() && (offer.service.is_some() || self.config.fleet.replication.is_some()),
        };
        self.all
            .iter()
            .filter(|(address, offer)| is_exported(address, offer))
            .map(|(&at, offer)| (at, offer.scheme))
            .collect()
    }

    pub fn links(&self, announce: &'a AnnounceConfig) -> impl Iterator<Item = &'a LinkSpec> + use<'a> {
        let config = self.config;
        self.host.links().iter().filter(move |link| {
            !matches!(link.kind, LinkKind::Tunnel | LinkKind::Loopback)
                && config.interface(&link.name).is_some()
                && (is_named(&announce.interfaces, link) || is_named(&announce.service_range, link))
        })
    }

    fn is_internal(&self, link: &LinkSpec) -> bool {
        self.config.interface(&link.name).is_some_and(|interface| interface.has_internal_side())
    }

    /// The links on which to announce `address`: those of `links` whose subnet holds it, or all of them for a pool's address
    /// that is in no subnet. An internal Service's is kept to internal links. The error says why none is left.
    fn places(&self, links: &[&LinkSpec], address: IpAddr, offer: &Offer<'_>) -> Result<Vec<u32>, &'static str> {
        let is_anywhere =
            self.config.fleet.pool_of(address).is_some() && !links.iter().any(|link| is_on(link, address));
        let near = Vec::from_iter(links.iter().filter(|link| is_anywhere || is_on(link, address)));
        let is_private = offer.scheme == Scheme::Internal && offer.service.is_some();
        match Vec::from_iter(near.iter().filter(|link| !is_private || self.is_internal(link)).map(|link| link.index)) {
            _ if links.is_empty() => Err("no link of `fleet.announce.interfaces` exists; correct that"),
            _ if near.is_empty() => Err(
                "it is in no pool, and in no subnet of `fleet.announce.interfaces`; add it to a pool, or route it here",
            ),
            places if places.is_empty() => {
                Err("it is internal, and only an internet-facing interface could announce it; move it")
            }
            places => Ok(places),
        }
    }

    fn answering(&self, announce: &'a AnnounceConfig) -> Vec<&'a LinkSpec> {
        self.links(announce).filter(|link| is_named(&announce.interfaces, link)).collect()
    }

    /// The addresses that the fleet attracts in no way.
    pub fn unannounced(&self) -> Vec<api::Warning> {
        let fleet = &self.config.fleet;
        let Some(announce) = fleet.announce.as_ref().filter(|it| !it.interfaces.is_empty() && fleet.bgp.is_none())
        else {
            return Vec::new();
        };
        let links = self.answering(announce);
        let describe = |(&address, offer): (&IpAddr, &Offer<'_>)| {
            let message = format!("{address} is not announced: {}", self.places(&links, address, offer).err()?);
            Some(api::Warning { service: offer.service.cloned(), message })
        };
        self.all.iter().filter_map(describe).collect()
    }

    /// `takes_local` says whose an address is that needs a backend on the gateway, if any gateway has one.
    pub fn announcements(
        &self,
        announce: &'a AnnounceConfig,
        leads: bool,
        takes_local: impl Fn(IpAddr) -> Option<bool>,
    ) -> Vec<Announcement> {
        let blank =
            |link: &LinkSpec| (link.index, Announcement { link: link.index, mac: link.mac, ..Announcement::default() });
        let (mut wanted, links) =
            (BTreeMap::from_iter(self.links(announce).filter(|it| it.up).map(blank)), self.answering(announce));
        for (&address, offer) in
            self.all.iter().filter(|&(&at, it)| it.has_local.and_then(|_| takes_local(at)).unwrap_or(leads))
        {
            for link in self.places(&links, address, offer).into_iter().flatten() {
                wanted.entry(link).and_modify(|it| _ = it.addresses.insert(address));
            }
        }
        for link in
            self.links(announce).filter(|it| leads && self.is_internal(it) && is_named(&announce.service_range, it))
        {
            let frontends = self.planner.specs().flat_map(|service| service.frontends());
            let cluster_ips =
                frontends.filter(|(_, it)| it.kind == FrontendKind::ClusterIp).map(|(_, it)| it.address.ip());
            wanted.entry(link.index).and_modify(|it| {
                it.prefixes.extend(self.planner.service_cidrs());
                it.addresses.extend(cluster_ips);
            });
        }
        wanted.into_values().filter(|it| leads || !it.addresses.is_empty()).collect()
    }
}
