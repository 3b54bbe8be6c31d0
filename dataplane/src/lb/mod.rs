//! Which backend a new flow gets.

mod maglev;

pub(crate) use maglev::{Maglev, Maglevs, client_hash, flow_hash};

use crate::address::Addr;
use crate::conntrack::CounterId;

/// The two sets that a traffic policy chooses between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BackendSet {
    Cluster = 0,
    Local = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Backend {
    pub address: Addr,
    pub port: u16,
    /// Whether it is in each `BackendSet`.
    pub sets: [bool; 2],
    pub counter: CounterId,
}

impl Backend {
    /// The same on every gateway and after every restart.
    pub fn identity(&self) -> u64 {
        self.address.stable_hash(self.port.into())
    }

    pub fn fingerprint(&self) -> u32 {
        self.identity() as u32
    }

    pub fn is_in(&self, set: BackendSet) -> bool {
        self.sets[set as usize]
    }
}
