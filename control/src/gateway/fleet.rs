//! Runs the parts of `crate::fleet` that the config asks for, and tells them what this gateway can serve.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use causeway_dataplane::spec::{Forwarding, FrontendKind, LinkKind, LinkSpec, Scheme};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::{Gateway, Topic};
use crate::config::{AnnounceConfig, FleetConfig, name_matches};
use crate::fleet::announce::{Announcement, Announcer};
use crate::fleet::{Election, Pools};

pub(super) struct Fleet {
    /// What the parts were started with.
    config: Option<FleetConfig>,
    announcing: Option<Announcing>,
    pools: Option<Pools>,
    /// The next allocator waits for this one, which would otherwise give up the Lease under it.
    stopping_pools: Option<AbortHandle>,
    /// As the state directory has it, so that a restart does not give the addresses away.
    pub was_leading: bool,
    /// What is announced and exported must be worked out again now; for `services_changed`, at the next tick.
    pub is_stale: bool,
    pub services_changed: bool,
}

struct Announcing {
    election: Election,
    leading: watch::Receiver<bool>,
    wanted: watch::Sender<Vec<Announcement>>,
    /// The election's certainty and error, as last acted on.
    known: (bool, Option<String>),
}

/// An ingress or external IP that other machines should send to us.
struct Offered {
    address: IpAddr,
    scheme: Scheme,
    /// Under policy Local with no backend here, another gateway serves it better.
    is_served_here: bool,
}

impl Fleet {
    pub fn new(was_leading: bool) -> Self {
        Self {
            config: None,
            announcing: None,
            pools: None,
            stopping_pools: None,
            was_leading,
            is_stale: true,
            services_changed: false,
        }
    }

    pub async fn leadership_changed(&mut self) {
        if let Some(announcing) = &mut self.announcing
            && announcing.leading.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }

    /// Notices what no event announces.
    pub fn tick(&mut self) {
        self.is_stale |= std::mem::take(&mut self.services_changed);
        self.is_stale |= self.stopping_pools.take_if(|task| task.is_finished()).is_some();
        if let Some(Announcing { election, known, .. }) = &mut self.announcing {
            let now = (election.is_certain(), election.last_error());
            self.is_stale |= std::mem::replace(known, now) != *known;
        }
    }

    pub fn announcer(&self, own_name: &str) -> Option<String> {
        let announcing = self.announcing.as_ref()?;
        if *announcing.leading.borrow() {
            return Some(own_name.to_owned());
        }
        announcing.election.holder().filter(|holder| holder != own_name)
    }

    /// The announcer's Lease is kept, so that an upgrade moves no address. Draining first gives it away.
    pub async fn stop(&mut self) {
        if let Some(pools) = self.pools.take() {
            pools.stop().await;
        }
    }
}

fn is_named(patterns: &[String], link: &LinkSpec) -> bool {
    patterns.iter().any(|pattern| name_matches(pattern, &link.name))
}

impl Gateway {
    pub(super) fn update_fleet(&mut self) {
        if !std::mem::take(&mut self.fleet.is_stale) {
            return;
        }
        let health = self.health.borrow().clone();
        // Until then the last run's leadership stands, neither used nor given up.
        if !health.ready {
            return;
        }
        let mut problems = Vec::new();
        if self.fleet.config.as_ref() != Some(&self.config.fleet) {
            problems.extend(self.restart_fleet());
        }
        let is_fit = health.fault.is_none() && !health.draining && !health.node_leaving;
        let config = &self.config.fleet;
        let offered = if config.announce.is_some() || config.bgp.is_some() { self.offered() } else { Vec::new() };

        let mut leads = false;
        if let (Some(announcing), Some(announce)) = (&self.fleet.announcing, &config.announce) {
            let links_are_up = self.announcing_links(announce).map(|link| link.up).min();
            announcing.election.set_eligible(is_fit && links_are_up == Some(true));
            leads = *announcing.leading.borrow();
            let only_answers = !announcing.election.is_certain();
            let wanted = if leads { self.announcements(announce, &offered, only_answers) } else { Vec::new() };
            announcing.wanted.send_if_modified(|old| std::mem::replace(old, wanted.clone()) != wanted);
            problems.extend(announcing.election.last_error());
        }
        if std::mem::replace(&mut self.fleet.was_leading, leads) != leads {
            tracing::info!(
                "this gateway {} the addresses",
                if leads { "now announces" } else { "no longer announces" }
            );
            self.store_marks();
        }
        let config = &self.config.fleet;
        if let Some(bgp) = &config.bgp {
            let exported = offered.iter().filter(|offered| is_fit && offered.is_served_here);
            let routes: Vec<_> = exported.map(|offered| (offered.address, offered.scheme)).collect();
            problems.extend(self.kernel.set_export_routes(bgp.table, &routes).err().map(|error| error.to_string()));
        }
        if !config.pools.is_empty() && self.planner.is_synced() && self.fleet.stopping_pools.is_none() {
            let reserved = self.planner.reserved_addresses();
            match &self.fleet.pools {
                Some(pools) => pools.set_reserved(reserved),
                None => {
                    self.fleet.pools = Pools::spawn(self.sources.api(), &self.config, self.sources.events(), reserved)
                }
            }
        }
        self.notices.set(Topic::Fleet, problems);
    }

    /// Stops what the config no longer asks for, and starts the announcer if it does. Returns why that failed.
    fn restart_fleet(&mut self) -> Option<String> {
        let (old, new) = (self.fleet.config.replace(self.config.fleet.clone()), &self.config.fleet);
        if let Some(pools) = self.fleet.pools.take() {
            self.fleet.stopping_pools = Some(self.tasks.spawn_local(pools.stop()));
        }
        if old.as_ref().is_some_and(|old| old.bgp != new.bgp) {
            self.kernel.stop_exporting();
        }
        let old = old.as_ref().map_or(&new.lease, |old| &old.lease);
        let keeps_lease =
            new.announce.is_some() && (&old.namespace, &old.name) == (&new.lease.namespace, &new.lease.name);
        // A new duration takes a new election, which resumes the Lease as a restart would.
        if let Some(announcing) = self.fleet.announcing.take_if(|_| !keeps_lease || *old != new.lease)
            && !keeps_lease
        {
            self.tasks.spawn_local(announcing.election.resign());
        }
        if new.announce.is_some() && self.fleet.announcing.is_none() {
            let announcer = match Announcer::open() {
                Ok(announcer) => announcer,
                Err(error) => return Some(error.to_string()),
            };
            let (wanted, receiver) = watch::channel(Vec::new());
            self.tasks.spawn_local(announcer.run(receiver));
            let election = Election::spawn(self.sources.api(), &self.config, keeps_lease && self.fleet.was_leading);
            self.fleet.announcing =
                Some(Announcing { leading: election.leading(), election, wanted, known: (false, None) });
        }
        None
    }

    /// The addresses of machines are theirs to announce.
    fn offered(&self) -> Vec<Offered> {
        let machines: HashSet<IpAddr> =
            self.planner.node_addresses().chain(self.facts.addresses.iter().copied()).collect();
        let mut offered = Vec::new();
        for service in self.builder.services() {
            let scheme = if service.access.internal_only { Scheme::Internal } else { Scheme::InternetFacing };
            for port in &service.ports {
                let needs_local = service.external_local && service.forwarding != Some(Forwarding::Dsr);
                let is_served_here = !needs_local || port.backends.iter().any(|backend| backend.in_local_set);
                let external = port.frontends.iter().filter(|frontend| frontend.kind >= FrontendKind::IngressIp);
                let addresses =
                    external.map(|frontend| frontend.address.ip()).filter(|address| !machines.contains(address));
                offered.extend(addresses.map(|address| Offered { address, scheme, is_served_here }));
            }
        }
        offered
    }

    fn announcing_links<'a>(&'a self, config: &'a AnnounceConfig) -> impl Iterator<Item = &'a LinkSpec> {
        self.network.spec.links.iter().filter(|link| {
            !matches!(link.kind, LinkKind::Tunnel | LinkKind::Loopback)
                && self.config.interface(&link.name).is_some()
                && (is_named(&config.interfaces, link) || is_named(&config.service_range, link))
        })
    }

    fn announcements(&self, config: &AnnounceConfig, offered: &[Offered], only_answers: bool) -> Vec<Announcement> {
        let announcement = |link: &LinkSpec| {
            let is_internal = self.config.interface(&link.name).is_some_and(|interface| interface.has_internal_side());
            let (mut addresses, mut prefixes) = (BTreeSet::new(), Vec::new());
            if is_named(&config.interfaces, link) {
                let fitting = offered.iter().filter(|offered| is_internal || offered.scheme == Scheme::InternetFacing);
                let snat = self.policy.snat_addresses().filter(|address| !self.facts.addresses.contains(address));
                let candidates = fitting.map(|offered| offered.address).chain(snat);
                addresses.extend(candidates.filter(|address| link.addresses.iter().any(|own| own.contains(address))));
            }
            if is_internal && is_named(&config.service_range, link) {
                prefixes.extend(self.planner.service_cidrs());
                let frontends =
                    self.builder.services().flat_map(|service| &service.ports).flat_map(|port| &port.frontends);
                let cluster_ips = frontends.filter(|frontend| frontend.kind == FrontendKind::ClusterIp);
                addresses.extend(cluster_ips.map(|frontend| frontend.address.ip()));
            }
            Announcement { link: link.index, mac: link.mac, addresses, prefixes, only_answers }
        };
        self.announcing_links(config).filter(|link| link.up).map(announcement).collect()
    }
}
