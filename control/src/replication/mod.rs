//! Keeps the gateways of a fleet supplied with each other's flows, ties, names and blocks.
//!
//! Each gateway calls every other, and only the caller tells. `wire` has the messages, `sending` and `receiving` the two
//! ends of a call, and `shared` what their threads have in common. No worker ever waits for any of it.
//!
//! A worker only sets a bit for a record that it changes. A thread collects those bits every 10 ms, and surveys the
//! whole table in turn for what the programs changed. Whoever sees a flow's packets tells of it, so a flow has no
//! owner.

mod receiving;
mod sending;
mod shared;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use arc_swap::ArcSwap;
use causeway_dataplane::{FlowTable, Replicator, Tables};
use nix::sys::socket::{Shutdown, shutdown};
use parking_lot::Mutex;
use tokio::sync::mpsc;

pub use self::shared::{Feed, Hearsay};
use self::shared::{Peer, Shared};
use self::wire::Hello;
pub use self::wire::{Entry, Fact, Key, Subject};
use crate::api::{PeerState, PeerStatus, ReplicationStatus};

/// What a gateway is to its peers.
#[derive(Clone, PartialEq, Eq)]
pub struct Identity {
    pub name: String,
    pub listens: SocketAddr,
    pub advertises: SocketAddr,
    pub key: Key,
}

/// What is replicated.
pub struct Subjects {
    pub table: Arc<FlowTable>,
    pub tables: Arc<ArcSwap<Tables>>,
    pub feed: Arc<Mutex<Feed>>,
    pub hearsay: mpsc::Sender<Hearsay>,
}

/// Its threads end soon after it is dropped.
pub struct Replication {
    shared: Arc<Shared>,
    listener: Arc<TcpListener>,
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

/// The peer of this name, which is being called at this address from now on.
fn enlist(shared: &Arc<Shared>, name: &str, address: SocketAddr) -> Arc<Peer> {
    let mut peers = shared.peers.lock();
    if let Some(known) = peers.get(name).filter(|known| known.address == address) {
        return known.clone();
    }
    let peer = Arc::new(Peer::new(address));
    let (own, own_name, called) = (shared.clone(), name.to_owned(), peer.clone());
    if !shared.is_stopped.load(Ordering::SeqCst)
        && spawn("peer-out", move || sending::serve(&own, &own_name, &called)).is_ok()
    {
        peers.insert(name.into(), peer.clone()).inspect(|old| old.abandon());
    }
    peer
}

impl Replication {
    pub fn start(identity: &Identity, Subjects { table, tables, feed, hearsay }: Subjects) -> io::Result<Self> {
        let listener = Arc::new(TcpListener::bind(identity.listens)?);
        let digest = openssl::sha::sha256(table.key().words().map(u64::to_le_bytes).as_flattened());
        let incarnation = u64::from_le_bytes(digest.as_chunks().0[0]);
        let own = Hello { name: identity.name.clone(), address: identity.advertises, incarnation };
        let (tls, replicator) = (identity.key.context()?, Replicator::new(&table).into());
        let (peers, origins, is_stopped, counts) = Default::default();
        let shared = Shared { own, tls, table, tables, replicator, feed, hearsay, peers, origins, is_stopped, counts };
        let replication = Self { shared: shared.into(), listener: listener.clone() };
        let [gathering, listening] = [(); 2].map(|()| replication.shared.clone());
        spawn("replication", move || sending::gather(&gathering))?;
        spawn("peers", move || {
            receiving::listen(&listening, &listener, |shared, it| enlist(shared, &it.name, it.address))
        })?;
        Ok(replication)
    }

    /// A peer that is calling us stays, listed or not.
    pub fn set_peers(&self, listed: &BTreeMap<&str, SocketAddr>) {
        let is_calling = |peer: &Peer| peer.state.lock().call.is_some();
        let mut peers = self.shared.peers.lock();
        peers
            .extract_if(.., |name, peer| !listed.contains_key(name.as_str()) && !is_calling(peer))
            .for_each(|(_, it)| it.abandon());
        let silent =
            Vec::from_iter(listed.iter().filter(|(name, _)| peers.get(**name).is_none_or(|it| !is_calling(it))));
        drop(peers);
        silent.into_iter().for_each(|(name, &address)| drop(enlist(&self.shared, name, address)));
    }

    /// Whether every peer has given its whole table, or cannot be reached and is not `serving`.
    pub fn has_everything(&self, serving: &BTreeSet<&str>) -> bool {
        self.shared.peers.lock().iter().all(|(name, peer)| {
            let it = peer.state.lock();
            it.has_given || it.call.is_none() && it.error.is_some() && !serving.contains(name.as_str())
        })
    }

    /// No flow or tie is written while the result is held.
    pub fn pause(&self) -> impl Sized {
        self.shared.replicator.lock()
    }

    /// How often the whole table has been searched for what is new.
    pub fn rounds(&self) -> u64 {
        self.shared.counts.rounds.load(Ordering::Relaxed)
    }

    pub fn status(&self) -> ReplicationStatus {
        let describe = |(name, peer): (&String, &Arc<Peer>)| {
            let it = peer.state.lock();
            let state = match it.outbox {
                None => PeerState::Down,
                Some(_) if it.has_ours => PeerState::InStep,
                Some(_) => PeerState::CatchingUp,
            };
            let lag_seconds = it.current_to.elapsed().as_secs_f64();
            PeerStatus { name: name.clone(), address: peer.address, state, lag_seconds, error: it.error.clone() }
        };
        let (counts, read) = (&self.shared.counts, |count: &AtomicU64| count.load(Ordering::Relaxed));
        ReplicationStatus {
            peers: self.shared.peers.lock().iter().map(describe).collect(),
            flows_sent: read(&counts.sent),
            flows_received: read(&counts.received),
            flows_not_adopted: read(&counts.unadopted),
            refused: read(&counts.refused),
            ..ReplicationStatus::default()
        }
    }
}

impl Drop for Replication {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Ordering::SeqCst);
        self.shared.peers.lock().values().for_each(|peer| peer.abandon());
        shutdown(self.listener.as_raw_fd(), Shutdown::Both).ok();
    }
}
