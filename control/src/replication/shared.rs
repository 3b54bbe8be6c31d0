//! What the threads of replication have in common.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use arc_swap::ArcSwap;
use causeway_dataplane::{FlowTable, Replicator, Tables};
use openssl::ssl::SslContext;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{mpsc, oneshot};

use super::wire::{Entry, Hello, Subject};

/// The bytes that may wait for one peer. If more would, it is sent everything afresh instead.
const BACKLOG: usize = 32 << 20;

/// Names and blocks from a peer, which waits until they are in force.
pub type Hearsay = (Vec<Entry>, oneshot::Sender<()>);

/// The names and blocks that `dpctl` has set, here or on a peer, each with the version at which it last changed.
#[derive(Default)]
pub struct Feed {
    version: u64,
    entries: BTreeMap<Subject, (u64, Entry)>,
}

impl Feed {
    pub fn get(&self, subject: Subject) -> Option<&Entry> {
        self.entries.get(&subject).map(|(_, entry)| entry)
    }

    pub fn all(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().map(|(_, entry)| entry)
    }

    /// Says whether it is later than what was known.
    pub fn put(&mut self, entry: &Entry) -> bool {
        let is_later = self.get(entry.subject()).is_none_or(|known| known < entry);
        if is_later {
            self.version += 1;
            self.entries.insert(entry.subject(), (self.version, entry.clone()));
        }
        is_later
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Entry) -> bool) {
        self.entries.retain(|_, (_, entry)| is_kept(entry));
    }

    /// What has changed since `version`, which it advances.
    pub(super) fn since(&self, version: &mut u64) -> Vec<Entry> {
        let known = std::mem::replace(version, self.version);
        let changed = self.entries.values().take_while(|_| known != self.version).filter(|(at, _)| *at > known);
        changed.map(|(_, entry)| entry.clone()).collect()
    }
}

pub(super) struct Shared {
    pub own: Hello,
    pub tls: SslContext,
    pub table: Arc<FlowTable>,
    pub tables: Arc<ArcSwap<Tables>>,
    pub replicator: Mutex<Replicator>,
    pub feed: Arc<Mutex<Feed>>,
    pub hearsay: mpsc::Sender<Hearsay>,
    pub peers: Mutex<BTreeMap<String, Arc<Peer>>>,
    /// The incarnation of each peer that has called, by the number of that call, which is its flows' origin.
    pub origins: Mutex<BTreeMap<u32, u64>>,
    pub is_stopped: AtomicBool,
    pub counts: Counts,
}

#[derive(Default)]
pub(super) struct Counts {
    pub sent: AtomicU64,
    pub received: AtomicU64,
    /// Flows that found no room, or that cannot be served here.
    pub unadopted: AtomicU64,
    /// Calls and messages.
    pub refused: AtomicU64,
    /// Surveys of the whole table.
    pub rounds: AtomicU64,
}

pub(super) fn count(counter: &AtomicU64, more: usize) {
    counter.fetch_add(more as u64, Ordering::Relaxed);
}

pub(super) struct Peer {
    pub address: SocketAddr,
    pub state: Mutex<PeerState>,
    pub news: Condvar,
}

pub(super) struct PeerState {
    /// `None` unless we are connected to it, and it is keeping up.
    pub outbox: Option<Outbox>,
    /// It has all that happened before this.
    pub current_to: Instant,
    pub has_ours: bool,
    /// Its own table has come whole.
    pub has_given: bool,
    /// The number of its call to us, while that lasts.
    pub call: Option<u32>,
    pub error: Option<String>,
    pub is_dropped: bool,
}

#[derive(Default)]
pub(super) struct Outbox {
    pub messages: VecDeque<Arc<[u8]>>,
    pub bytes: usize,
}

impl Peer {
    pub fn new(address: SocketAddr) -> Self {
        let (outbox, has_ours, has_given, call, error, is_dropped) = Default::default();
        let state = PeerState { outbox, current_to: Instant::now(), has_ours, has_given, call, error, is_dropped };
        Self { address, state: state.into(), news: Condvar::new() }
    }

    pub fn post(&self, message: &Arc<[u8]>) {
        let mut state = self.state.lock();
        state.outbox.take_if(|outbox| outbox.bytes > BACKLOG);
        if let Some(outbox) = &mut state.outbox {
            outbox.bytes += message.len();
            outbox.messages.push_back(message.clone());
        }
        self.news.notify_one();
    }

    pub fn abandon(&self) {
        self.state.lock().is_dropped = true;
        self.news.notify_one();
    }
}
