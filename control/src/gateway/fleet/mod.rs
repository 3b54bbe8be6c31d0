//! Runs the parts of `crate::fleet` that the config asks for, and tells them what this gateway can serve.
//!
//! `offers` works out the addresses, and `peers` runs replication.

mod offers;
mod peers;

use std::net::IpAddr;

use causeway_dataplane::spec::Scheme;
use causeway_runtime::state::Document;
use ipnet::IpNet;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};

use self::offers::Offers;
pub(super) use self::peers::Peers;
use super::catalogue::Catalogue;
use super::datapath::Datapath;
use super::flags::Flag;
use super::host::Host;
use super::notices::{Notices, Topic};
use super::roster::Roster;
use crate::api::FleetStatus;
use crate::config::{Config, FleetConfig};
use crate::fleet::announce::{AnnounceError, Announcement, Announcer};
use crate::fleet::{Card, Election, Members, Pools, Roll};
use crate::http::Health;
use crate::plan::Planner;
use crate::replication::Hearsay;

pub(super) struct Fleet {
    /// What the parts were started with.
    config: Option<FleetConfig>,
    announcing: Option<Announcing>,
    members: Option<Members>,
    pub peers: Peers,
    /// What the kernel is to have routes for, which must be told again every second.
    exported: Option<Vec<(IpAddr, Scheme)>>,
    /// As of the last `update`. `status()` adds the replication and handover fields, which change more often.
    status: FleetStatus,
    /// While draining: how often replication had searched the table when that began.
    drained_at: Option<u64>,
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
    /// The election's certainty, error and holder, as last acted on.
    known: (bool, Option<String>, Option<String>),
}

impl Fleet {
    pub fn new(leading: Flag, peers: Peers, notices: &Notices) -> Self {
        let (config, announcing, members, exported, status, drained_at, pools, stopping_pools) = Default::default();
        let (is_stale, are_services_changed, notices) = (true, false, notices.clone());
        Self {
            config,
            announcing,
            members,
            peers,
            exported,
            status,
            drained_at,
            pools,
            stopping_pools,
            leading,
            is_stale,
            are_services_changed,
            notices,
        }
    }

    /// Returns when this gateway gains or loses the lead, the fleet changes, or a peer has names or blocks. Safe to cancel.
    pub async fn changed(&mut self) -> Option<Hearsay> {
        let Self { announcing, members, peers, .. } = self;
        tokio::select! {
            Some(()) = async { announcing.as_mut()?.leading.changed().await.ok() } => {}
            Some(()) = async { members.as_mut()?.roll.changed().await.ok() } => {}
            Some(hearsay) = peers.next_hearsay() => return Some(hearsay),
        }
        self.mark_stale();
        None
    }

    /// Has the next `update` work out again what is announced and exported.
    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// As `mark_stale`, but only from the next tick: an update reads all the Services, and they may change often.
    pub fn note_services_changed(&mut self) {
        self.are_services_changed = true;
    }

    pub fn mend(&mut self, damaged: &[Document]) {
        self.peers.mend(damaged);
        self.leading.mend(damaged);
    }

    /// Notices what no event announces.
    pub fn tick(&mut self, planner: &Planner) {
        self.is_stale |= self.members.is_some() && planner.node_is_excluded() != self.status.excluded;
        self.is_stale |= std::mem::take(&mut self.are_services_changed);
        self.is_stale |= self.peers.is_newcomer();
        self.is_stale |= self.stopping_pools.take_if(|task| task.is_finished()).is_some();
        if let Some(Announcing { election, known, .. }) = &mut self.announcing {
            let now = (election.is_certain(), election.last_error(), election.holder());
            self.is_stale |= std::mem::replace(known, now) != *known;
        }
    }

    /// Keeps the routes and the peers' MACs from running out, and tries again what has failed. Call it once a second.
    pub fn check(&mut self, host: &Host) {
        self.export(host);
        self.is_stale |= self.config.as_ref().is_some_and(|it| it.replication.is_some()) || self.lacks_announcer();
    }

    fn export(&self, host: &Host) {
        let wanted = self.config.as_ref().and_then(|it| it.bgp).zip(self.exported.as_ref());
        let failure =
            wanted.and_then(|(bgp, routes)| host.kernel().set_export_routes(bgp.table, bgp.grace, routes).err());
        self.notices.set(Topic::Export, failure);
    }

    fn roll(&self) -> Roll {
        self.members.as_ref().map(|members| members.roll.borrow().clone()).unwrap_or_default()
    }

    pub fn status(&self, own_name: &str) -> FleetStatus {
        let handover_waits_for =
            self.drained_at.and_then(|rounds| self.obstacle_to_reboot(own_name, rounds)).map(String::from);
        FleetStatus { replication: self.peers.status(), handover_waits_for, ..self.status.clone() }
    }

    fn obstacle_to_reboot(&self, own_name: &str, rounds: u64) -> Option<&'static str> {
        let (roll, announcer) = (self.roll(), self.announcer(own_name));
        let mut fit = roll.others.iter().filter(|it| it.fit).peekable();
        if fit.peek().is_none() {
            Some("another gateway that is fit")
        } else if self.announcing.is_some() && announcer.is_none_or(|name| name == own_name) {
            Some("another gateway to announce the addresses")
        } else {
            let is_searched = self.peers.address().is_none() || self.peers.rounds() >= rounds + 2;
            (!is_searched || !fit.all(|it| self.peers.is_in_step(&it.name)))
                .then_some("its peers to have all its flows")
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

    pub fn update(
        &mut self,
        config: &Config,
        health: &Health,
        (host, roster): (&Host, &Roster),
        catalogue: &mut Catalogue,
        datapath: &mut Datapath,
    ) {
        self.drained_at = health.draining.then(|| self.drained_at.unwrap_or(self.peers.rounds()));
        // Until the gateway is ready, the last run's leadership stands, neither used nor given up.
        if !std::mem::take(&mut self.is_stale) || !health.ready {
            return;
        }
        let (fleet, mut problems) = (&config.fleet, Vec::new());
        if self.config.as_ref() != Some(fleet) {
            self.restart(fleet, host);
        }
        if self.lacks_announcer() {
            problems.extend(self.start_announcer(config, catalogue).err().map(|error| error.to_string()));
        }
        let served = host.links().iter().filter(|link| config.interface(&link.name).is_some());
        let addresses = Vec::from_iter(served.flat_map(|link| &link.addresses).map(IpNet::addr));
        self.peers.run(
            config,
            (catalogue.planner(), &Vec::from_iter(host.facts().addresses.iter().copied())),
            datapath,
            roster,
        );
        let roll = if self.members.is_some() { self.roll() } else { self.peers.known().clone() };
        self.peers.follow(&roll, datapath, || catalogue.data_dir());
        if fleet.replication.is_some() {
            let addresses = self.peers.known().others.iter().flat_map(|card| &card.addresses);
            host.resolve(addresses.filter_map(|&address| datapath.tables().direct_neighbour(address, None)).collect());
        }

        let planner = catalogue.planner();
        let offers = Offers::new(config, host, planner);
        let is_well = health.fault.is_none() && !health.draining && !health.node_leaving && !self.peers.is_newcomer();
        let has_links =
            fleet.announce.as_ref().is_none_or(|it| offers.links(it).map(|link| link.up).min() == Some(true));
        let card = Card {
            name: config.node_name.clone(),
            fit: is_well && has_links && !self.lacks_announcer(),
            excluded: planner.node_is_excluded(),
            local: offers.local(),
            replication: self.peers.address(),
            addresses: fleet.replication.as_ref().map(|_| addresses).unwrap_or_default(),
            share: None,
        };
        self.join(config, catalogue, card.clone());
        let is_needed = card.excluded || card.replication.is_some() || fleet.announce.is_some() && offers.needs_local();
        problems.extend(roll.error.clone().filter(|_| is_needed));

        let betters = Vec::from_iter(roll.others.iter().filter(|it| card.excluded && it.fit && !it.excluded));
        // Until it has looked, an excluded gateway neither takes traffic nor gives up what it has.
        let is_unsure = card.excluded && self.members.is_some() && !roll.is_read && roll.error.is_none();
        if !is_unsure {
            problems.extend(self.announce(config, &offers, (&card, &roll), card.fit && betters.is_empty()));
            let exported = fleet.bgp.map(|_| if is_well { offers.exported(&betters) } else { Vec::new() });
            if std::mem::replace(&mut self.exported, exported) != self.exported {
                self.export(host);
            }
        }
        let (gives_way_to, unannounced) = (betters.first().map(|it| it.name.clone()), offers.unannounced());
        self.status = FleetStatus {
            excluded: card.excluded && self.members.is_some(),
            gives_way_to,
            unannounced,
            ..FleetStatus::default()
        };
        if !fleet.pools.is_empty() && planner.is_synced() && self.stopping_pools.is_none() {
            let (reserved, sources) = (planner.reserved_addresses(), catalogue.sources());
            match &self.pools {
                Some(pools) => pools.set_reserved(reserved),
                None => self.pools = Pools::spawn(sources.api(), config, sources.events(), reserved),
            }
        }
        self.notices.set(Topic::Fleet, problems);
    }

    fn join(&mut self, config: &Config, catalogue: &Catalogue, card: Card) {
        let FleetConfig { announce, bgp, replication, lease, .. } = &config.fleet;
        let api = catalogue.sources().api().filter(|_| announce.is_some() || bgp.is_some() || replication.is_some());
        match &self.members {
            Some(members) => members.set_card(card),
            None => self.members = api.map(|api| Members::spawn(api, lease, card, self.peers.known().clone())),
        }
    }

    /// Tells the election whether this gateway may lead, and the announcer what to answer for. Gives the election's error.
    fn announce(
        &mut self,
        config: &Config,
        offers: &Offers<'_>,
        (own, roll): (&Card, &Roll),
        is_eligible: bool,
    ) -> Option<String> {
        let mut leads = false;
        if let (Some(announcing), Some(announce)) = (&self.announcing, &config.fleet.announce) {
            announcing.election.set_eligible(is_eligible);
            leads = *announcing.leading.borrow();
            let leader = if leads { Some(own.name.clone()) } else { announcing.election.holder() };
            let takes_local = |address| {
                let able =
                    roll.others.iter().chain([own]).filter(|it| roll.is_read && it.fit && it.local.contains(&address));
                able.min_by_key(|it| (Some(&it.name) != leader.as_ref(), it.excluded, &it.name))
                    .map(|it| it.name == own.name)
            };
            let only_answers = if leads { !announcing.election.is_certain() } else { roll.error.is_some() };
            let wanted = offers.announcements(announce, leads, takes_local).into_iter();
            let wanted = Vec::from_iter(wanted.map(|it| Announcement { only_answers, ..it }));
            announcing.wanted.send_if_modified(|old| std::mem::replace(old, wanted) != *old);
        }
        if self.leading.is_set() != leads {
            self.leading.set(leads);
            tracing::info!("this gateway {} announces the addresses", if leads { "now" } else { "no longer" });
        }
        self.announcing.as_ref()?.election.last_error()
    }

    /// Stops what was started under another config.
    fn restart(&mut self, new: &FleetConfig, host: &Host) {
        let old = self.config.replace(new.clone());
        if let Some(pools) = self.pools.take() {
            self.stopping_pools = Some(spawn_local(pools.stop()));
        }
        (self.members, self.exported) = (None, None);
        if new.bgp.is_none() {
            // What cannot be removed runs out.
            host.kernel().stop_exporting().ok();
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
        if !keeps_lease {
            self.leading.set(false);
        }
    }

    fn lacks_announcer(&self) -> bool {
        self.announcing.is_none() && self.config.as_ref().is_some_and(|it| it.announce.is_some())
    }

    fn start_announcer(&mut self, config: &Config, catalogue: &Catalogue) -> Result<(), AnnounceError> {
        let (wanted, receiver) = watch::channel(Vec::new());
        spawn_local(Announcer::open()?.run(receiver));
        let election = Election::spawn(catalogue.sources().api(), config, self.leading.is_set());
        // An ineligible holder would give up its Lease before this gateway knows whether it should.
        election.set_eligible(self.leading.is_set());
        self.announcing = Some(Announcing { leading: election.leading(), election, wanted, known: Default::default() });
        Ok(())
    }
}
