//! Writes addresses from the pools into the status of LoadBalancer Services, on the gateway that holds the Lease.
//!
//! No address is given twice because each term begins with a fresh list, each write names the version that it was
//! decided on, and the server is told to abandon a write that would outlast the Lease.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ahash::{AHashMap, AHashSet};
use causeway_dataplane::spec::ServiceName;
use http::Method;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::Election;
use super::allocation::allocate;
use super::election::Standing;
use crate::cluster::watch::follow;
use crate::cluster::{Api, ApiError, Events, Kind, Object, Service, ServiceType, Update, Warning, escaped};
use crate::config::{Config, FleetConfig};

/// How soon a write that the server refused is tried again.
const RETRY: Duration = Duration::from_secs(2);
const LONGEST_WRITE: Duration = Duration::from_secs(5);

/// The running allocator. On a change to `fleet`, [`stop`](Self::stop) it and spawn another.
pub struct Pools {
    /// `None` asks the task to finish.
    reserved: watch::Sender<Option<BTreeSet<IpAddr>>>,
    task: JoinSet<()>,
}

impl Pools {
    /// `None` if no pool is configured. `reserved` is `Planner::reserved_addresses`, once the planner is synced.
    ///
    /// It has a Lease of its own, and goes on while the gateway is drained.
    pub fn spawn(api: Option<&Api>, config: &Config, events: &Events, reserved: BTreeSet<IpAddr>) -> Option<Self> {
        let api = api.filter(|_| !config.fleet.pools.is_empty())?;
        let election = Election::for_role(Some(api), config, "pools", false);
        election.set_eligible(true);
        let (sender, reserved) = watch::channel(Some(reserved));
        let mut allocator = Allocator {
            api: api.clone(),
            fleet: config.fleet.clone(),
            events: events.clone(),
            standing: election.standing.clone(),
            reserved,
            warned: AHashSet::new(),
            failed: AHashMap::new(),
        };
        let mut task = JoinSet::new();
        task.spawn(async move {
            allocator.run().await;
            election.resign().await;
        });
        Some(Self { reserved: sender, task })
    }

    pub fn set_reserved(&self, addresses: BTreeSet<IpAddr>) {
        self.reserved.send_if_modified(|known| known.replace(addresses) != *known);
    }

    /// Finishes the write under way, and then gives up the Lease. Takes two seconds at most.
    pub async fn stop(mut self) {
        self.reserved.send_replace(None);
        let _ = timeout(Duration::from_secs(2), self.task.join_next()).await;
    }
}

/// The Services that have, want or name an outside address.
#[derive(Default)]
struct View {
    services: AHashMap<Arc<ServiceName>, Arc<Service>>,
    /// A list was behind what we knew. It may have begun before a write of ours, or the cluster may have been restored
    /// from a backup, and only a list with no write under way can tell.
    is_in_doubt: bool,
}

fn is_newer(known: &Service, seen: &Service) -> bool {
    let version = |service: &Service| service.resource_version.parse::<u128>().ok();
    known.uid == seen.uid && version(known) > version(seen)
}

impl View {
    /// The watch may still deliver versions from before a write of ours, which would make its address look free.
    fn put(&mut self, seen: Arc<Service>) {
        let service = self.services.remove(&seen.name).filter(|known| is_newer(known, &seen)).unwrap_or(seen);
        if service.service_type == ServiceType::LoadBalancer || !service.external_ips.is_empty() {
            self.services.insert(service.name.clone(), service);
        }
    }

    fn apply(&mut self, update: Update) {
        match update {
            Update::Listed(_, objects) => {
                let before = std::mem::take(&mut self.services);
                for object in objects {
                    if let Object::Service(seen) = object {
                        self.is_in_doubt |= before.get(&seen.name).is_some_and(|known| is_newer(known, &seen));
                        self.put(seen);
                    }
                }
            }
            Update::Put(Object::Service(seen), _) => self.put(seen),
            Update::Deleted(_, name) => drop(self.services.remove(&name)),
            _ => {}
        }
    }
}

struct Allocator {
    api: Api,
    fleet: FleetConfig,
    events: Events,
    standing: watch::Receiver<Standing>,
    reserved: watch::Receiver<Option<BTreeSet<IpAddr>>>,
    /// The warnings that stand, as logged.
    warned: AHashSet<String>,
    /// When each Service's write last failed with no clear answer. That ends a pass, so those come last, and take turns.
    failed: AHashMap<Arc<ServiceName>, Instant>,
}

/// How a pass over the Services ended.
enum Pass {
    Done,
    /// Something is left to do that no event will announce.
    Again(Instant),
    /// The view can no longer be trusted. List afresh, but not before this.
    StartOver(Instant),
}

impl Allocator {
    async fn run(&mut self) {
        while self.reserved.borrow_and_update().is_some() {
            let tenure = self.standing.borrow_and_update().tenure;
            match tenure.filter(|tenure| Instant::now() < tenure.until) {
                Some(tenure) => self.serve(tenure.term).await,
                None => tokio::select! {
                    _ = self.standing.changed() => {}
                    _ = self.reserved.changed() => {}
                },
            }
        }
    }

    async fn serve(&mut self, term: u64) {
        let (sender, mut updates) = mpsc::channel(256);
        let mut watch = JoinSet::new();
        watch.spawn(follow(self.api.clone(), Kind::Service, sender, |_| {}));
        let (mut view, mut again) = (View::default(), None);
        loop {
            let term_is_over = |standing: &Standing| standing.tenure.is_none_or(|tenure| tenure.term != term);
            tokio::select! {
                Some(update) = updates.recv() => view.apply(update),
                () = sleep_until(again.unwrap_or_else(Instant::now)), if again.is_some() => {}
                _ = self.reserved.changed() => {}
                _ = self.standing.wait_for(term_is_over) => return,
            }
            while let Ok(update) = updates.try_recv() {
                view.apply(update);
            }
            if view.is_in_doubt {
                return;
            }
            again = match self.pass(term, &mut view).await {
                Pass::Done => None,
                Pass::Again(at) => Some(at),
                Pass::StartOver(at) => return sleep_until(at).await,
            };
        }
    }

    async fn pass(&mut self, term: u64, view: &mut View) -> Pass {
        let Some(reserved) = self.reserved.borrow().clone() else { return Pass::StartOver(Instant::now()) };
        let mut allocation = allocate(&self.fleet, view.services.values(), &reserved);
        let mut outcome = Pass::Done;
        allocation.writes.sort_by_key(|(service, _)| self.failed.get(&service.name).copied());
        self.failed.retain(|name, _| view.services.contains_key(name));
        for (service, addresses) in allocation.writes {
            let now = Instant::now();
            let tenure = self.standing.borrow().tenure.filter(|tenure| tenure.term == term);
            let left = tenure.map_or(Duration::ZERO, |tenure| tenure.until.saturating_duration_since(now));
            if left < self.fleet.lease.duration / 4 || self.reserved.borrow().is_none() {
                outcome = Pass::Again(now + Duration::from_millis(100));
                break;
            }
            let limit = left.min(LONGEST_WRITE);
            match self.write(&service, addresses, limit).await {
                Ok(written) => view.put(Arc::new(written)),
                // It has changed or gone, and the watch will say how.
                Err(ApiError::Refused { code: 404 | 409, .. }) => {}
                Err(error) => {
                    let (uid, message) = (Some(service.uid.clone()), format!("its address cannot be written: {error}"));
                    let (service, reason) = (service.name.clone(), "StatusRefused");
                    allocation.warnings.push(Warning { service: service.clone(), uid, reason, message });
                    outcome = Pass::Again(now + RETRY);
                    if !matches!(error.code(), Some(400..500)) {
                        // The server may still apply this write until its time limit, so we wait that long and list afresh.
                        self.failed.insert(service, now);
                        outcome = Pass::StartOver(now + limit);
                        break;
                    }
                }
            }
        }
        let before = std::mem::take(&mut self.warned);
        for warning in allocation.warnings {
            let line = warning.to_string();
            if !before.contains(&line) {
                tracing::warn!("{line}");
                self.events.publish(&warning);
            }
            self.warned.insert(line);
        }
        outcome
    }

    /// Gives the Service as it is afterwards.
    async fn write(&self, service: &Service, addresses: Vec<IpAddr>, limit: Duration) -> Result<Service, ApiError> {
        let (namespace, name) = (escaped(&service.name.namespace), escaped(&service.name.name));
        let path = format!("/api/v1/namespaces/{namespace}/services/{name}/status?timeout={}ms", limit.as_millis());
        let ingress: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
        let patch = json!({
            "metadata": {"resourceVersion": service.resource_version},
            "status": {"loadBalancer": {"ingress": ingress}},
        });
        let answer = self.api.call(Method::PATCH, &path, Some(&patch), limit).await?;
        let answer: Value = serde_json::from_slice(&answer).map_err(ApiError::garbled)?;
        let resource_version = answer["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned();
        tracing::info!("Service {} now has the addresses {addresses:?}", service.name);
        Ok(Service { ingress_ips: addresses, resource_version, ..service.clone() })
    }
}
