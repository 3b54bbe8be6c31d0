//! Runs the parts of `crate::fleet` that the config asks for, and tells them what this gateway can serve.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use causeway_dataplane::spec::{Forwarding, FrontendKind, LinkKind, LinkSpec, Scheme};
use causeway_runtime::state::Document;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};

use super::catalogue::Catalogue;
use super::flags::Flag;
use super::host::Host;
use super::notices::{Notices, Topic};
use crate::config::{AnnounceConfig, Config, FleetConfig, name_matches};
use crate::fleet::announce::{AnnounceError, Announcement, Announcer};
use crate::fleet::{Election, Pools};
use crate::http::Health;
use crate::plan::Planner;

pub(super) struct Fleet {
    /// What the parts were started with.
    config: Option<FleetConfig>,
    announcing: Option<Announcing>,
    pools: Option<Pools>,
    /// The next allocator waits for this one, which would otherwise give up the Lease under it.
    stopping_pools: Option<JoinHandle<()>>,
    /// Stored, so that a restart does not give the addresses away.
    leading: Flag,
    is_stale: bool,
    are_services_changed: bool,
    notices: Notices,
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
    pub fn new(leading: Flag, notices: &Notices) -> Self {
        let (config, announcing, pools, stopping_pools) = Default::default();
        let (is_stale, are_services_changed, notices) = (true, false, notices.clone());
        Self { config, announcing, pools, stopping_pools, leading, is_stale, are_services_changed, notices }
    }

    /// Returns when this gateway gains or loses the lead. Safe to cancel.
    pub async fn changed(&mut self) {
        if let Some(announcing) = &mut self.announcing
            && announcing.leading.changed().await.is_ok()
        {
            return self.mark_stale();
        }
        std::future::pending().await
    }

    /// Has the next `update` work out again what is announced and exported.
    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// As `mark_stale`, but only from the next tick: an update reads all the Services, and they may change often.
    pub fn note_services_changed(&mut self) {
        self.are_services_changed = true;
    }

    pub fn mend(&self, damaged: &[Document]) {
        self.leading.mend(damaged);
    }

    /// Notices what no event announces.
    pub fn tick(&mut self) {
        self.is_stale |= std::mem::take(&mut self.are_services_changed);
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

    pub fn update(&mut self, config: &Config, health: &Health, host: &Host, catalogue: &Catalogue) {
        // Until the gateway is ready, the last run's leadership stands, neither used nor given up.
        if !std::mem::take(&mut self.is_stale) || !health.ready {
            return;
        }
        let (fleet, planner, mut problems) = (&config.fleet, catalogue.planner(), Vec::new());
        if self.config.as_ref() != Some(fleet) {
            problems.extend(self.restart(config, host, catalogue).err().map(|error| error.to_string()));
        }
        let is_fit = health.fault.is_none() && !health.draining && !health.node_leaving;
        let offered = if fleet.announce.is_some() || fleet.bgp.is_some() { offered(host, planner) } else { Vec::new() };

        let mut leads = false;
        if let (Some(announcing), Some(announce)) = (&self.announcing, &fleet.announce) {
            let links = announcing_links(config, announce, host);
            announcing.election.set_eligible(is_fit && links.clone().map(|link| link.up).min() == Some(true));
            leads = *announcing.leading.borrow();
            let only_answers = !announcing.election.is_certain();
            let on =
                |link| Announcement { only_answers, ..announcement(link, (config, announce), &offered, host, planner) };
            let wanted: Vec<_> = links.filter(|link| leads && link.up).map(on).collect();
            announcing.wanted.send_if_modified(|old| std::mem::replace(old, wanted) != *old);
            problems.extend(announcing.election.last_error());
        }
        if self.leading.is_set() != leads {
            self.leading.set(leads);
            tracing::info!("this gateway {} announces the addresses", if leads { "now" } else { "no longer" });
        }
        if let Some(bgp) = &fleet.bgp {
            let exported = offered.iter().filter(|offered| is_fit && offered.is_served_here);
            let routes: Vec<_> = exported.map(|offered| (offered.address, offered.scheme)).collect();
            problems.extend(host.kernel().set_export_routes(bgp.table, &routes).err().map(|error| error.to_string()));
        }
        if !fleet.pools.is_empty() && planner.is_synced() && self.stopping_pools.is_none() {
            let (reserved, sources) = (planner.reserved_addresses(), catalogue.sources());
            match &self.pools {
                Some(pools) => pools.set_reserved(reserved),
                None => self.pools = Pools::spawn(sources.api(), config, sources.events(), reserved),
            }
        }
        self.notices.set(Topic::Fleet, problems);
    }

    /// Stops what the config no longer asks for, and starts the announcer if it does.
    fn restart(&mut self, config: &Config, host: &Host, catalogue: &Catalogue) -> Result<(), AnnounceError> {
        let (old, new) = (self.config.replace(config.fleet.clone()), &config.fleet);
        if let Some(pools) = self.pools.take() {
            self.stopping_pools = Some(spawn_local(pools.stop()));
        }
        if old.as_ref().is_some_and(|old| old.bgp != new.bgp) {
            host.kernel().stop_exporting();
        }
        let old = old.as_ref().map_or(&new.lease, |old| &old.lease);
        let keeps_lease =
            new.announce.is_some() && (&old.namespace, &old.name) == (&new.lease.namespace, &new.lease.name);
        // A new duration takes a new election, which resumes the Lease as a restart would.
        if let Some(announcing) = self.announcing.take_if(|_| !keeps_lease || *old != new.lease)
            && !keeps_lease
        {
            spawn_local(announcing.election.resign());
        }
        if new.announce.is_some() && self.announcing.is_none() {
            let (wanted, receiver) = watch::channel(Vec::new());
            spawn_local(Announcer::open()?.run(receiver));
            let election = Election::spawn(catalogue.sources().api(), config, keeps_lease && self.leading.is_set());
            self.announcing = Some(Announcing { leading: election.leading(), election, wanted, known: (false, None) });
        }
        Ok(())
    }
}

fn is_named(patterns: &[String], link: &LinkSpec) -> bool {
    patterns.iter().any(|pattern| name_matches(pattern, &link.name))
}

/// The addresses of machines are left out, as they are theirs to announce.
fn offered(host: &Host, planner: &Planner) -> Vec<Offered> {
    let machines: HashSet<IpAddr> = planner.node_addresses().chain(host.facts().addresses.iter().copied()).collect();
    let mut offered = Vec::new();
    for service in planner.specs() {
        let scheme = if service.access.internal_only { Scheme::Internal } else { Scheme::InternetFacing };
        let needs_local = service.external_local && service.forwarding != Some(Forwarding::Dsr);
        for port in &service.ports {
            let is_served_here = !needs_local || port.backends.iter().any(|backend| backend.in_local_set);
            let external = port.frontends.iter().filter(|frontend| frontend.kind >= FrontendKind::IngressIp);
            let addresses =
                external.map(|frontend| frontend.address.ip()).filter(|address| !machines.contains(address));
            offered.extend(addresses.map(|address| Offered { address, scheme, is_served_here }));
        }
    }
    offered
}

fn announcing_links<'a>(
    config: &Config,
    announce: &AnnounceConfig,
    host: &'a Host,
) -> impl Iterator<Item = &'a LinkSpec> + Clone {
    host.links().iter().filter(|link| {
        !matches!(link.kind, LinkKind::Tunnel | LinkKind::Loopback)
            && config.interface(&link.name).is_some()
            && (is_named(&announce.interfaces, link) || is_named(&announce.service_range, link))
    })
}

fn announcement(
    link: &LinkSpec,
    (config, announce): (&Config, &AnnounceConfig),
    offered: &[Offered],
    host: &Host,
    planner: &Planner,
) -> Announcement {
    let is_internal = config.interface(&link.name).is_some_and(|interface| interface.has_internal_side());
    let (mut addresses, mut prefixes) = (BTreeSet::new(), Vec::new());
    if is_named(&announce.interfaces, link) {
        let fitting = offered.iter().filter(|offered| is_internal || offered.scheme == Scheme::InternetFacing);
        let snat = host.policy().snat_addresses().filter(|address| !host.facts().addresses.contains(address));
        let candidates = fitting.map(|offered| offered.address).chain(snat);
        addresses.extend(candidates.filter(|address| link.addresses.iter().any(|own| own.contains(address))));
    }
    if is_internal && is_named(&announce.service_range, link) {
        prefixes.extend(planner.service_cidrs());
        let frontends = planner.specs().flat_map(|service| service.frontends());
        let cluster_ips = frontends.filter(|(_, frontend)| frontend.kind == FrontendKind::ClusterIp);
        addresses.extend(cluster_ips.map(|(_, frontend)| frontend.address.ip()));
    }
    Announcement { link: link.index, mac: link.mac, addresses, prefixes, only_answers: false }
}
