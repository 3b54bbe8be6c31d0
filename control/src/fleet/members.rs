//! The gateways of a fleet, as each describes itself in an annotation of one Lease.
//!
//! As in an election, a gateway is taken for dead once its card has been seen unchanged for the Lease's duration.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use causeway_dataplane::SHARES;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::lease::LeaseClient;
use crate::cluster::{Api, ApiError, NameId};
use crate::config::LeaseConfig;

const PREFIX: &str = "causeway/gateway-";
const POLL: Duration = Duration::from_millis(500);
/// The pause after a 403 on a gateway that does not replicate and has never read the Lease. It may have no right to
/// Leases, and need none.
const POLL_IF_FORBIDDEN: Duration = Duration::from_secs(30);
/// What two machines' clocks may differ by.
const SKEW: Duration = Duration::from_secs(30);
/// A gateway that has been away for this long is no longer a member, and its share may go to another.
const GONE: Duration = Duration::from_secs(3600);

/// What a gateway says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    pub name: String,
    pub fit: bool,
    /// It attracts traffic only if no other gateway can.
    pub excluded: bool,
    /// The addresses that need a backend on the gateway, and have one on this.
    pub local: BTreeSet<IpAddr>,
    pub replication: Option<SocketAddr>,
    /// Its own, on the links that it serves.
    pub addresses: Vec<IpAddr>,
    /// Its share of the shared SNAT addresses' ports.
    pub share: Option<u8>,
}

#[derive(Serialize, Deserialize)]
struct Written {
    #[serde(flatten)]
    card: Card,
    /// In milliseconds since 1970.
    renewed: i64,
}

/// The fleet, as last read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roll {
    /// Those that are not alive are not `fit`.
    pub others: Vec<Card>,
    pub share: Option<u8>,
    #[serde(skip)]
    pub is_read: bool,
    #[serde(skip)]
    pub error: Option<String>,
}

/// This gateway's membership. Dropping it leaves its card to run out.
pub struct Members {
    card: watch::Sender<Card>,
    pub roll: watch::Receiver<Roll>,
    _task: JoinSet<()>,
}

impl Members {
    /// `known` is what the last run read, and stands until the API server answers.
    pub fn spawn(api: &Api, lease: &LeaseConfig, card: Card, known: Roll) -> Self {
        let ((card, own), (sender, roll), mut task) = (watch::channel(card), watch::channel(known), JoinSet::new());
        let (lease, seen) = (LeaseClient::new(api, lease, "members"), BTreeMap::new());
        task.spawn(Clerk { lease, own, roll: sender, seen, renewed: None }.run());
        Self { card, roll, _task: task }
    }

    pub fn set_card(&self, card: Card) {
        self.card.send_if_modified(|known| std::mem::replace(known, card) != *known);
    }
}

struct Clerk {
    lease: LeaseClient,
    own: watch::Receiver<Card>,
    roll: watch::Sender<Roll>,
    /// Each card's renewal, and since when that has been seen.
    seen: BTreeMap<String, (i64, Instant)>,
    renewed: Option<Instant>,
}

impl Clerk {
    async fn run(mut self) {
        loop {
            let pause = match self.step().await {
                Ok(roll) => {
                    self.lease.worked_at = Instant::now();
                    self.roll.send_if_modified(|known| std::mem::replace(known, roll) != *known);
                    POLL.min(self.lease.duration / 3)
                }
                Err(error) if error.code() == Some(409) => Duration::from_millis(fastrand::u64(..50)),
                Err(error) => {
                    if self.lease.is_in_outage() {
                        self.seen.values_mut().for_each(|(_, since)| *since = Instant::now());
                    }
                    let message = Some(format!("Lease {}: {error}", self.lease.name));
                    self.roll.send_if_modified(|known| std::mem::replace(&mut known.error, message) != known.error);
                    let is_idle = error.code() == Some(403) && self.own.borrow().replication.is_none();
                    if is_idle && !self.roll.borrow().is_read { POLL_IF_FORBIDDEN } else { POLL }
                }
            };
            tokio::select! {
                () = sleep(pause) => {}
                Ok(()) = self.own.changed() => {}
            }
        }
    }

    async fn step(&mut self) -> Result<Roll, ApiError> {
        let lease = self.lease.read().await?.map(|lease| lease.metadata);
        let (mut card, now) = (self.own.borrow_and_update().clone(), Timestamp::now().as_millisecond());
        let annotations =
            lease.iter().flat_map(|it| it.annotations.iter().flatten()).filter(|(key, _)| key.starts_with(PREFIX));
        let mut cards: BTreeMap<&String, Written> =
            annotations.filter_map(|(key, text)| Some((key, serde_json::from_str(text).ok()?))).collect();
        let key = format!("{PREFIX}{:016x}", NameId::of(&card.name));
        let stored = cards.remove(&key).map(|it| it.card);
        let age = |it: &Written| Duration::from_millis(now.saturating_sub(it.renewed).try_into().unwrap_or(0));

        // A share that nobody has ever had comes before that of a gateway which has gone.
        let holder = |share: u8| cards.iter().find(|(_, it)| it.card.share == Some(share));
        let had = stored.iter().filter_map(|it| it.share).chain(self.roll.borrow().share);
        let free = had.chain(0..SHARES).find(|&share| share < SHARES && holder(share).is_none());
        let abandoned = || (0..SHARES).find(|&share| holder(share).is_some_and(|(_, it)| age(it) > GONE));
        card.share = card.replication.and_then(|_| free.or_else(abandoned));

        if stored.as_ref() != Some(&card)
            || self.renewed.is_none_or(|at| at.elapsed() >= (self.lease.duration / 3).min(GONE / 4))
        {
            let is_void = |it: &Written| age(it) > 24 * GONE || it.card.share.is_some() && it.card.share == card.share;
            let mut changes: Value =
                cards.iter().filter(|(_, it)| is_void(it)).map(|(key, _)| (*key, Value::Null)).collect();
            changes[&key] = json!(Written { card: card.clone(), renewed: now }).to_string().into();
            // Only a claim to a share needs the Lease to be as it was read.
            let is_claim = stored.and_then(|it| it.share) != card.share;
            let mut metadata = json!({"annotations": changes});
            if let Some(version) = lease.as_ref().and_then(|it| it.resource_version.clone()).filter(|_| is_claim) {
                metadata["resourceVersion"] = version.into();
            }
            self.lease.write(lease.is_some(), json!({"metadata": metadata})).await?;
            self.renewed = Some(Instant::now());
        }

        self.seen.retain(|key, (renewed, _)| cards.get(key).is_some_and(|it| it.renewed == *renewed));
        let others = cards.into_iter().filter(|(_, it)| age(it) <= GONE).map(|(key, it)| {
            let (_, since) = self.seen.entry(key.clone()).or_insert((it.renewed, Instant::now()));
            let is_alive = since.elapsed() < self.lease.duration && age(&it) < self.lease.duration + SKEW;
            Card { fit: it.card.fit && is_alive, ..it.card }
        });
        Ok(Roll { others: others.collect(), share: card.share, is_read: true, error: None })
    }
}
