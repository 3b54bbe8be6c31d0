//! Runs replication as the config asks, and remembers the fleet for a start with no API server.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_dataplane::{FleetSpec, SHARES};
use causeway_runtime::state::{Document, StateDir};
use tokio::sync::mpsc;

use crate::api::{PeerState, ReplicationStatus};
use crate::config::{Config, ReplicationConfig};
use crate::fleet::{Card, Roll};
use crate::gateway::datapath::Datapath;
use crate::gateway::documents;
use crate::gateway::flags::Flag;
use crate::gateway::notices::{Notices, Topic};
use crate::gateway::roster::{DataDir, Roster};
use crate::plan::Planner;
use crate::replication::{Hearsay, Identity, Key, Replication, Subjects};

/// The time in which the others read a newcomer's card and find its MAC, so that they can pass its replies on.
const SETTLING: Duration = Duration::from_millis(1200);

pub(in crate::gateway) struct Peers {
    running: Option<(Identity, Replication)>,
    /// `None` if nothing is to be replicated.
    key: Option<Result<Key, String>>,
    /// The replicating gateways and our share, as stored in `dataDir`. `fit`, `excluded` and `local` are cleared, so that
    /// their changes cause no write.
    known: Roll,
    is_known_stored: bool,
    share_since: Option<Instant>,
    /// Stored, so that a restart, which keeps the flows, does not make it a newcomer.
    is_synced: Flag,
    hearsay: (mpsc::Sender<Hearsay>, mpsc::Receiver<Hearsay>),
    notices: Notices,
}

/// The configured address, or with none the Node's, else one of the host's `own`.
fn advertised(config: &ReplicationConfig, planner: &Planner, own: &[IpAddr]) -> Option<SocketAddr> {
    let listens = config.address.ip();
    let mut known =
        planner.own_node_addresses().iter().filter(|it| own.contains(it) && (listens.is_ipv6() || it.is_ipv4()));
    let address = if listens.is_unspecified() { *known.next()? } else { listens };
    Some(SocketAddr::new(address, config.address.port()))
}

impl Peers {
    /// Call it before new flows are admitted, so that they keep to this gateway's ports.
    pub fn read(
        config: &Config,
        state: &Arc<StateDir>,
        data: DataDir,
        datapath: &mut Datapath,
        notices: &Notices,
    ) -> Self {
        let known = data.ok().and_then(|dir| documents::read(&dir, Document::Members, notices)).unwrap_or_default();
        let is_synced = Flag::read(state, Document::Replicated, Topic::Replicated, notices);
        let (hearsay, notices) = (mpsc::channel(1), notices.clone());
        let mut peers = Self {
            running: None,
            key: None,
            known,
            is_known_stored: true,
            share_since: None,
            is_synced,
            hearsay,
            notices,
        };
        peers.set_config(config, datapath);
        peers
    }

    /// Reads the key afresh.
    pub fn set_config(&mut self, config: &Config, datapath: &mut Datapath) {
        self.key = config.fleet.replication.as_ref().map(|it| Key::read(&it.key_file));
        self.share_ports(datapath);
    }

    fn share_ports(&self, datapath: &mut Datapath) {
        datapath.set_fleet(self.key.as_ref().map(|key| {
            let mut fleet = FleetSpec {
                share: self.known.share,
                tie_key: key.as_ref().ok().map(Key::for_ties),
                ..FleetSpec::default()
            };
            for card in self.known.others.iter().filter(|it| it.share != self.known.share) {
                card.share
                    .and_then(|share| fleet.owners.get_mut(usize::from(share)))
                    .into_iter()
                    .for_each(|it| it.clone_from(&card.addresses));
            }
            fleet
        }));
    }

    pub fn known(&self) -> &Roll {
        &self.known
    }

    /// Where the other gateways reach this one.
    pub fn address(&self) -> Option<SocketAddr> {
        self.running.as_ref().map(|(identity, _)| identity.advertises)
    }

    /// Starts, replaces or stops replication. `own` are the host's addresses.
    pub fn run(
        &mut self,
        config: &Config,
        (planner, own): (&Planner, &[IpAddr]),
        datapath: &mut Datapath,
        roster: &Roster,
    ) {
        if matches!(self.key, Some(Err(_))) {
            self.set_config(config, datapath);
        }
        let wanted = config.fleet.replication.as_ref().zip(self.key.clone()).map(|(it, key)| {
            let unknown = "this gateway's Node has no address of the host's; give one in `fleet.replication.address`";
            let advertises = advertised(it, planner, own).ok_or(unknown)?;
            Ok::<_, String>(Identity { name: config.node_name.clone(), listens: it.address, advertises, key: key? })
        });
        self.running.take_if(|(identity, _)| wanted.as_ref().is_none_or(|it| it.as_ref() != Ok(identity)));
        let start = |identity: Identity| {
            let ((table, tables), feed, hearsay) = (datapath.flows_and_tables(), roster.feed(), self.hearsay.0.clone());
            let failed =
                |error| format!("cannot listen on {}: {error}; correct `fleet.replication.address`", identity.listens);
            Replication::start(&identity, Subjects { table, tables, feed, hearsay })
                .map_err(failed)
                .map(|it| (identity.clone(), it))
        };
        let started = wanted.filter(|_| self.running.is_none()).map(|it| it.and_then(start));
        self.notices.set(
            Topic::Replication,
            started.iter().filter_map(|it| Some(format!("no flow is replicated: {}", it.as_ref().err()?))),
        );
        self.running = self.running.take().or(started.and_then(Result::ok));
    }

    pub fn follow(&mut self, roll: &Roll, datapath: &mut Datapath, data: impl FnOnce() -> DataDir) {
        let Some((_, replication)) = &self.running else {
            // A gateway that serves without replication has flows of its own, and must not withdraw when that is turned on.
            self.is_synced.set(true);
            return self.notices.set(Topic::Peers, None::<String>);
        };
        let lasting = |it: &Card| Card { fit: false, excluded: false, local: Default::default(), ..it.clone() };
        let others = roll.others.iter().filter(|it| it.replication.is_some()).map(lasting).collect();
        let known =
            Roll { others, share: roll.share.or(self.known.share.filter(|_| !roll.is_read)), ..Roll::default() };
        self.is_known_stored &= std::mem::replace(&mut self.known, known) == self.known;
        if !self.is_known_stored {
            self.is_known_stored =
                data().and_then(|dir| documents::write(&dir, Document::Members, Some(&self.known))).is_ok();
        }
        replication
            .set_peers(&self.known.others.iter().filter_map(|it| Some((it.name.as_str(), it.replication?))).collect());
        let has_settled = self.known.share.is_some()
            && (self.share_since.get_or_insert_with(Instant::now).elapsed() > SETTLING || self.known.others.is_empty());
        let serving = roll.others.iter().filter(|it| it.fit && it.replication.is_some()).map(|it| it.name.as_str());
        if has_settled
            && (roll.is_read || roll.error.is_some())
            && replication.has_everything(&serving.collect())
            && self.is_synced.set(true)
        {
            tracing::info!("this gateway has its peers' flows");
        }
        let down = replication.status().peers.into_iter().filter(|it| it.error.is_some() && it.lag_seconds > 3.0);
        let down =
            down.map(|it| format!("peer {:?} at {} gets no flows; `dpctl status` says why", it.name, it.address));
        let is_full = roll.is_read && roll.share.is_none() && roll.others.len() >= SHARES.into();
        let full =
            is_full.then(|| "every share of the SNAT ports is another gateway's; stop one, and wait an hour".into());
        self.notices.set(Topic::Peers, down.chain(full));
        self.share_ports(datapath);
    }

    /// Whether it must have its peers' flows before it attracts traffic. If replication cannot start, it serves without.
    pub fn is_newcomer(&self) -> bool {
        self.running.is_some() && !self.is_synced.is_set()
    }

    /// Waits for names or blocks from a peer. Safe to cancel.
    pub async fn next_hearsay(&mut self) -> Option<Hearsay> {
        self.hearsay.1.recv().await
    }

    /// Keeps replication from writing flows until the result is dropped.
    pub fn pause(&self) -> impl Sized {
        self.running.as_ref().map(|(_, replication)| replication.pause())
    }

    pub fn rounds(&self) -> u64 {
        self.running.as_ref().map_or(0, |(_, replication)| replication.rounds())
    }

    /// Whether a gateway has all that is more than a second old, or needs nothing.
    pub fn is_in_step(&self, name: &str) -> bool {
        let has_it = |status: ReplicationStatus| {
            status.peers.iter().any(|it| it.name == name && it.state == PeerState::InStep && it.lag_seconds < 1.0)
        };
        self.key.is_none() || self.status().is_some_and(has_it)
    }

    pub fn status(&self) -> Option<ReplicationStatus> {
        let (_, replication) = self.running.as_ref()?;
        Some(ReplicationStatus { synced: self.is_synced.is_set(), share: self.known.share, ..replication.status() })
    }

    pub fn mend(&mut self, damaged: &[Document]) {
        self.is_synced.mend(damaged);
        self.is_known_stored &= !damaged.contains(&Document::Members);
    }
}
