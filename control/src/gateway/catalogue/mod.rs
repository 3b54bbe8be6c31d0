//! Owns the Services: follows their sources, has the planner decide on them, probes their backends and stores them.
//!
//! `store` keeps the copies on disk current, and `stored` reads them at a start.

mod store;
mod stored;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use causeway_dataplane::spec::PolicySpec;
use causeway_runtime::state::{Document, StateDir, StateError};
use tokio::sync::mpsc;

use self::store::Store;
pub(super) use self::stored::Stored;
use super::notices::{Notices, Topic};
use crate::api::{Delays, SourceStatus};
use crate::cluster::{Object, Sources, Update};
use crate::config::Config;
use crate::fleet::Prober;
use crate::plan::{HealthCheck, HostFacts, Planner, Probe, ServiceChanges};

/// Restored Services make the gateway ready once the API server has failed, or has had this long to answer.
const API_PATIENCE: Duration = Duration::from_secs(5);
const BACKLOG: usize = 1024;

pub(super) struct Catalogue {
    sources: Sources,
    updates: mpsc::Receiver<Update>,
    planner: Planner,
    prober: Prober,
    verdicts: mpsc::Receiver<(Probe, Option<String>)>,
    store: Store,
    started: Instant,
    is_restored: bool,
    are_manifests_read: bool,
    /// Some manifest is broken, missing or still being written.
    lacks_a_manifest: bool,
    is_ready: bool,
    /// The times of the changes that are not in force yet.
    causes: Vec<SystemTime>,
    change_delays: Delays,
}

impl Catalogue {
    pub fn start(config: &Config, (stored, planner): (Stored, Planner), notices: &Notices) -> Self {
        let ((to_updates, updates), (to_verdicts, verdicts)) = (mpsc::channel(BACKLOG), mpsc::channel(BACKLOG));
        stored.set_aside.iter().for_each(|rejected| notices.add(Topic::SetAside, rejected));
        Self {
            sources: Sources::spawn(config, to_updates),
            updates,
            planner,
            prober: Prober::new(config.probes, to_verdicts),
            verdicts,
            started: Instant::now(),
            is_restored: stored.has_services(),
            store: Store::new(stored.state, stored.data, notices),
            are_manifests_read: config.manifests.is_empty(),
            lacks_a_manifest: false,
            is_ready: false,
            causes: Vec::new(),
            change_delays: Delays::default(),
        }
    }

    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    pub fn change_delays(&self) -> &Delays {
        &self.change_delays
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// Waits for news, and gives it to the planner. Safe to cancel.
    ///
    /// Says whether a Service may now claim a port of the host's, so that the host's sockets should be read afresh.
    pub async fn changed(&mut self) -> bool {
        tokio::select! {
            Some(update) = self.updates.recv() => {
                let mut may_claim_host_port = self.apply(update);
                // What has piled up meanwhile goes into the same tables.
                while let Ok(update) = self.updates.try_recv() {
                    may_claim_host_port |= self.apply(update);
                }
                return may_claim_host_port;
            }
            Some((probe, failure)) = self.verdicts.recv() => self.planner.set_probe(&probe, failure),
            () = self.sources.status_changed() => self.set_host(&self.planner.host().clone()),
        }
        false
    }

    /// Says whether the update may hold a Service with an address that could be the host's own.
    fn apply(&mut self, update: Update) -> bool {
        if let Update::Manifests(manifests) = &update {
            self.are_manifests_read = true;
            self.lacks_a_manifest = manifests.iter().any(|manifest| manifest.objects.is_none());
        }
        let (lists_external_ips, cause) = match &update {
            Update::Put(Object::Service(service), _) => (!service.external_ips.is_empty(), None),
            &Update::Put(_, cause) => (false, cause),
            Update::Deleted(..) | Update::Unavailable(_) => (false, None),
            Update::Listed(..) | Update::Manifests(_) => (true, None),
        };
        let revision = self.planner.revision();
        self.planner.apply(update);
        // A slice that somebody only labels keeps the time of its last real change.
        self.causes.extend(cause.filter(|_| self.planner.revision() != revision));
        lists_external_ips
    }

    pub fn set_host(&mut self, facts: &HostFacts) {
        let api_servers = self.sources.status().api.map(|api| api.addresses).unwrap_or_default();
        self.planner.set_host(HostFacts { api_servers, ..facts.clone() });
    }

    pub fn set_config(&mut self, config: &Config) {
        self.planner.set_config(config);
        self.sources.reconfigure(config);
        self.prober.set_config(config.probes);
    }

    /// The Services that have changed since the last call, and whether the policy may have too.
    ///
    /// The changes are stored before they are given out, so that no kill can undo a refusal that has taken effect.
    pub fn take_changes(&mut self) -> (ServiceChanges, bool) {
        self.store.write_amendments(&mut self.planner);
        (self.planner.take_changes(), self.planner.take_policy_changed())
    }

    /// Reports the warnings and starts the probes that the changes brought. Call it once those are in force.
    ///
    /// Gives every health-check port, if any has changed since the last call.
    pub fn finish_changes(&mut self) -> Option<BTreeMap<u16, HealthCheck>> {
        // A change from before the start says nothing of this process.
        let delays = self.causes.drain(..).map(|cause| cause.elapsed().unwrap_or_default());
        delays.filter(|&delay| delay < self.started.elapsed()).for_each(|it| self.change_delays.add(it.as_secs_f64()));
        for warning in self.planner.take_warnings() {
            tracing::warn!("{warning}");
            self.sources.events().publish(&warning);
        }
        if let Some(probes) = self.planner.take_probes() {
            self.prober.set_probes(probes);
        }
        self.planner.take_health_checks()
    }

    /// Whether the last run's Services were found at the start.
    pub fn is_restored(&self) -> bool {
        self.is_restored
    }

    /// Whether every frontend is known, from the sources or from the last run.
    pub fn knows_frontends(&self) -> bool {
        self.is_restored || self.planner.is_synced()
    }

    /// Whether every source has been heard, or the last run's Services stand in for it.
    pub fn is_loaded(&self) -> bool {
        let api_is_silent = || self.started.elapsed() > API_PATIENCE || self.has_api_failed();
        self.planner.is_synced() || self.is_restored && self.are_manifests_read && api_is_silent()
    }

    pub fn has_api_failed(&self) -> bool {
        self.sources.status().api.is_some_and(|api| api.errors > 0)
    }

    /// Whether the Services have been loaded and saved. Once true, it stays so.
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Becomes ready if it can. Call it when the changes that were taken are in force.
    pub fn settle_readiness(&mut self, policy: &PolicySpec) {
        // To have no Service is the truth only if every manifest could be read.
        let knows_nothing = || self.lacks_a_manifest && self.planner.specs().next().is_none();
        if !self.is_ready && self.is_loaded() && !knows_nothing() {
            self.is_ready = true;
            // A gateway that says it is ready must have something to restart from.
            self.store.save_now(&mut self.planner, policy);
        }
    }

    pub fn source_statuses(&self, config: &Config) -> Vec<SourceStatus> {
        let (status, synced) = (self.sources.status(), self.planner.is_synced());
        let api = status.api.map(|api| SourceStatus { name: "api".into(), synced, error: api.last_error });
        let broken: Vec<_> = status.broken_files.iter().map(ToString::to_string).collect();
        let error = (!broken.is_empty()).then(|| broken.join("; "));
        let manifests = SourceStatus { name: "manifests".into(), synced: self.are_manifests_read, error };
        api.into_iter().chain((!config.manifests.is_empty()).then_some(manifests)).collect()
    }

    /// Starts a save if one is due. Nothing is saved before the catalogue is ready, as it might undo a better copy.
    pub fn save_in_background(&mut self, policy: &PolicySpec) {
        if self.is_ready {
            self.store.save_in_background(&mut self.planner, policy);
        }
    }

    /// Waits for a save that is running, and saves once more.
    pub async fn stop(&mut self, policy: &PolicySpec) {
        self.store.finish_saving().await;
        if self.is_ready {
            self.store.save_now(&mut self.planner, policy);
        }
    }

    /// Has what is `damaged` in the state directory, or could not be written anywhere, written again.
    ///
    /// Says whether anything in the data directory is damaged.
    pub fn mend(&mut self, damaged: &[Document]) -> bool {
        self.store.mend(damaged)
    }

    pub fn data_dir(&mut self) -> Result<Arc<StateDir>, StateError> {
        self.store.data.open()
    }
}
