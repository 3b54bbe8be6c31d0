//! Elects one gateway by a Kubernetes Lease.
//!
//! No clock is compared with another machine's: a Lease has expired once it has been seen unchanged for its duration.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::lease::LeaseClient;
use crate::cluster::{Api, ApiError};
use crate::config::Config;
use crate::config::error::quoted;

/// How often a waiting gateway reads the Lease. It bounds the time to take over one that was given up.
const POLL: Duration = Duration::from_millis(250);
/// How long leaving waits for the API server. After that the Lease just runs out.
const FAREWELL: Duration = Duration::from_secs(1);

/// A stretch of time in which no other gateway can hold the Lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tenure {
    /// Changes whenever another may have held the Lease in between.
    pub term: u64,
    pub until: Instant,
}

/// This gateway's part in one election. Dropping it leaves the Lease to run out, or to be resumed after a restart.
pub struct Election {
    eligible: watch::Sender<bool>,
    leading: watch::Sender<bool>,
    pub(super) standing: watch::Receiver<Standing>,
    /// Empty with no API server.
    task: JoinSet<()>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Standing {
    /// As last seen, the Lease names this gateway.
    holds: bool,
    pub tenure: Option<Tenure>,
    holder: Option<String>,
    error: Option<String>,
}

impl Election {
    /// The election of the gateway that announces addresses. It starts ineligible.
    ///
    /// `was_leading` is what the previous run last knew; it stands until the API server says otherwise. With no API
    /// server there is nobody to share with, and the gateway leads whenever it is eligible.
    pub fn spawn(api: Option<&Api>, config: &Config, was_leading: bool) -> Self {
        Self::for_role(api, config, "announce", was_leading)
    }

    pub(super) fn for_role(api: Option<&Api>, config: &Config, role: &str, was_leading: bool) -> Self {
        let (eligible, leading) = (watch::Sender::new(false), watch::Sender::new(false));
        let (standing, receiver) =
            watch::channel(Standing { holds: was_leading || api.is_none(), ..Standing::default() });
        let mut task = JoinSet::new();
        if let Some(api) = api {
            let candidate = Candidate {
                lease: LeaseClient::new(api, &config.fleet.lease, role),
                identity: config.node_name.clone(),
                seen: None,
                written: None,
                term: 0,
                eligible: eligible.subscribe(),
                leading: leading.clone(),
                standing,
            };
            task.spawn(candidate.run());
        }
        Self { eligible, leading, standing: receiver, task }
    }

    /// An ineligible gateway stops leading before this returns, and gives up the Lease as soon as it can.
    pub fn set_eligible(&self, eligible: bool) {
        set(&self.eligible, eligible);
        set(&self.leading, eligible && self.standing.borrow().holds);
    }

    /// Whether this gateway leads. A holder that loses the API server goes on leading until it learns of a successor.
    pub fn leading(&self) -> watch::Receiver<bool> {
        self.leading.subscribe()
    }

    /// Whether no other gateway can lead just now. A lead that is only remembered may have passed to a successor.
    pub fn is_certain(&self) -> bool {
        self.task.is_empty() || self.standing.borrow().tenure.is_some_and(|tenure| Instant::now() < tenure.until)
    }

    /// The node that held the Lease when it was last read.
    pub fn holder(&self) -> Option<String> {
        self.standing.borrow().holder.clone()
    }

    /// Why the Lease cannot be read or written just now.
    pub fn last_error(&self) -> Option<String> {
        self.standing.borrow().error.clone()
    }

    /// Gives up the Lease, so that another gateway need not wait for it to run out. Takes a second at most.
    pub async fn resign(mut self) {
        self.set_eligible(false);
        let _ = timeout(FAREWELL, self.standing.wait_for(|standing| !standing.holds)).await;
    }
}

fn set(flag: &watch::Sender<bool>, value: bool) {
    flag.send_if_modified(|known| std::mem::replace(known, value) != value);
}

struct Candidate {
    lease: LeaseClient,
    identity: String,
    /// Another holder's record, and since when it has been seen unchanged.
    seen: Option<(LeaseSpec, Instant)>,
    /// The renewal that this gateway last wrote.
    written: Option<String>,
    term: u64,
    eligible: watch::Receiver<bool>,
    leading: watch::Sender<bool>,
    standing: watch::Sender<Standing>,
}

impl Candidate {
    async fn run(mut self) {
        let mut eligibility = self.eligible.clone();
        loop {
            let eligible = *eligibility.borrow_and_update();
            let round = async {
                let stepped = self.step(eligible).await.inspect(|_| self.lease.worked_at = Instant::now());
                let next = stepped.unwrap_or_else(|error| self.failed(&error));
                sleep_until(next).await;
            };
            tokio::select! {
                () = round => {}
                changed = eligibility.changed() => if changed.is_err() { return },
            }
        }
    }

    /// Reads the Lease and acts on it. Gives the time of the next step.
    async fn step(&mut self, eligible: bool) -> Result<Instant, ApiError> {
        let lease = self.lease.read().await?;
        let now = Instant::now();
        let spec = lease.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        let holder = spec.holder_identity.clone().filter(|holder| !holder.is_empty());
        let is_ours = holder.as_ref() == Some(&self.identity);
        let mut free_from = now;
        // If the Lease does not show our last renewal, somebody else has written it or the store was restored from a backup.
        // A new term makes the pools list afresh, since after a restore their watch may stay silent.
        if self
            .written
            .take()
            .is_some_and(|written| spec.renew_time.as_ref().is_none_or(|it| format!("{:.6}", it.0) != written))
        {
            self.term += 1;
        }
        if !is_ours {
            self.term += 1;
            if lease.is_some() {
                self.note(holder.clone(), None);
            } else {
                self.standing.send_if_modified(|standing| standing.tenure.take().is_some());
            }
            if holder.is_some() {
                self.seen.take_if(|(seen, _)| *seen != spec);
                let duration = spec
                    .lease_duration_seconds
                    .map_or(self.lease.duration, |s| Duration::from_secs(s.unsigned_abs().into()));
                free_from = self.seen.get_or_insert((spec.clone(), now)).1 + duration;
            }
        }

        match (eligible, is_ours) {
            (false, false) => Ok(now + POLL * 4),
            (false, true) => {
                self.write(lease.as_ref(), json!({"holderIdentity": null})).await?;
                self.note(None, None);
                Ok(now + POLL * 4)
            }
            (true, _) if now < free_from => Ok(free_from.min(now + POLL)),
            (true, _) => {
                let time = format!("{:.6}", Timestamp::now());
                let mut claim = json!({
                    "holderIdentity": self.identity,
                    "leaseDurationSeconds": self.lease.duration.as_secs(),
                    "renewTime": time,
                });
                if !is_ours {
                    claim["acquireTime"] = time.clone().into();
                    claim["leaseTransitions"] = spec.lease_transitions.map_or(0, |n| n.saturating_add(1)).into();
                }
                self.write(lease.as_ref(), claim).await?;
                self.written = Some(time);
                self.note(
                    Some(self.identity.clone()),
                    Some(Tenure { term: self.term, until: now + self.lease.duration }),
                );
                Ok(now + self.lease.duration / 3)
            }
        }
    }

    /// Fails with a conflict if the Lease is no longer as it was read.
    async fn write(&self, read: Option<&Lease>, spec: Value) -> Result<(), ApiError> {
        let metadata = read.map_or(json!({}), |lease| json!({"resourceVersion": lease.metadata.resource_version}));
        self.lease.write(read.is_some(), json!({"metadata": metadata, "spec": spec})).await
    }

    fn note(&self, holder: Option<String>, tenure: Option<Tenure>) {
        let holds = holder.as_ref() == Some(&self.identity);
        if holder != self.standing.borrow().holder {
            tracing::info!(
                "Lease {} is held by {}",
                self.lease.name,
                holder.as_deref().map_or("nobody".into(), quoted)
            );
        }
        // Reading may work where writing does not, so only a success to write, or another holder, ends an error.
        let error = self.standing.borrow().error.clone().filter(|_| holder.is_none() && *self.eligible.borrow());
        let standing = Standing { holds, tenure, holder, error };
        self.standing.send_if_modified(|known| std::mem::replace(known, standing) != *known);
        set(&self.leading, holds && *self.eligible.borrow());
    }

    /// Gives the time of the next step.
    fn failed(&mut self, error: &ApiError) -> Instant {
        let mut pause = POLL;
        if error.code() != Some(409) {
            self.seen.take_if(|_| self.lease.is_in_outage());
            let message = format!("Lease {}: {error}", self.lease.name);
            if self.standing.borrow().error.is_none() {
                tracing::warn!("{message}");
            }
            self.standing.send_modify(|standing| standing.error = Some(message));
        }
        if let ApiError::Refused { retry_after: Some(asked), .. } = error {
            pause = pause.max(self.lease.duration.min(*asked));
        }
        Instant::now() + pause
    }
}
