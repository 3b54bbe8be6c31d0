//! Hands out counters and Service ids, and turns the counts by number into counts by Service.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use ahash::HashMap;

use crate::carried::CarriedCounts;
use crate::conntrack::CounterId;
use crate::counters::{Counters, Losses, Traffic};
use crate::frame::ServiceId;
use crate::spec::Protocol;
use crate::verdict::{DropReason, Resource};

/// A Service's counts since it appeared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceTotals {
    /// Backends that have left are included.
    pub traffic: Traffic,
    /// By `DropReason as usize`.
    pub drops: [u64; DropReason::ALL.len()],
    /// By `Resource as usize`.
    pub gave_way: [u64; Resource::ALL.len()],
    pub backends: Vec<BackendTotals>,
}

/// A backend's counts since it joined one port of a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackendTotals {
    pub port: u16,
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub traffic: Traffic,
}

/// Numbers from a range. A freed one waits behind many others, so that no worker is still counting on it.
struct Numbers {
    unused: std::ops::Range<u32>,
    freed: VecDeque<u32>,
}

impl Numbers {
    const QUARANTINE: usize = 1024;

    fn take(&mut self) -> Option<u32> {
        let fresh = if self.freed.len() < Self::QUARANTINE { self.unused.next() } else { None };
        fresh.or_else(|| self.freed.pop_front())
    }
}

/// Workers never reset a count, so a number that is reused starts from what it showed then.
pub(super) struct Ledger {
    workers: Vec<Arc<Counters>>,
    pub carried: Option<Arc<CarriedCounts>>,
    counter_ids: Numbers,
    services: Numbers,
    traffic_before: HashMap<CounterId, Traffic>,
    losses_before: HashMap<ServiceId, Losses>,
}

impl Ledger {
    pub fn new(workers: Vec<Arc<Counters>>) -> Self {
        Self {
            workers,
            carried: None,
            counter_ids: Numbers { unused: CounterId::BEYOND.0 + 1..CounterId::COUNT as u32, freed: VecDeque::new() },
            services: Numbers { unused: 1..1 << 16, freed: VecDeque::new() },
            traffic_before: HashMap::default(),
            losses_before: HashMap::default(),
        }
    }

    /// `CounterId::NONE` once all are in use: the traffic then flows, uncounted for its Service.
    pub fn open_counter(&mut self) -> CounterId {
        let counter = self.counter_ids.take().map_or(CounterId::NONE, CounterId);
        self.reset(counter);
        counter
    }

    /// Starts the counter's count from zero, and returns what it was.
    pub fn reset(&mut self, counter: CounterId) -> Traffic {
        let traffic = self.traffic(counter);
        if traffic != Traffic::default() {
            *self.traffic_before.entry(counter).or_default() += traffic;
        }
        traffic
    }

    /// Returns the counter's final count.
    pub fn close_counter(&mut self, counter: CounterId) -> Traffic {
        let traffic = self.traffic(counter);
        if counter != CounterId::NONE {
            self.traffic_before.remove(&counter);
            self.counter_ids.freed.push_back(counter.0);
        }
        traffic
    }

    pub fn traffic(&self, counter: CounterId) -> Traffic {
        if counter == CounterId::NONE {
            return Traffic::default();
        }
        let mut sum = self.carried.as_ref().map(|carried| carried.traffic(counter)).unwrap_or_default();
        self.workers.iter().for_each(|worker| sum += worker.traffic(counter));
        sum - self.traffic_before.get(&counter).copied().unwrap_or_default()
    }

    pub fn open_service(&mut self) -> ServiceId {
        let id = ServiceId(self.services.take().unwrap_or(0) as u16);
        let before = self.losses(id);
        if before != [0; _] {
            self.losses_before.insert(id, before);
        }
        id
    }

    pub fn close_service(&mut self, id: ServiceId) {
        if id != ServiceId::default() {
            self.losses_before.remove(&id);
            self.services.freed.push_back(id.0.into());
        }
    }

    fn losses(&self, id: ServiceId) -> Losses {
        let mut losses = self.losses_before.get(&id).copied().unwrap_or([0; _]).map(u64::wrapping_neg);
        for worker in self.workers.iter().filter(|_| id != ServiceId::default()) {
            losses.iter_mut().zip(worker.service_losses(id)).for_each(|(sum, more)| *sum = sum.wrapping_add(more));
        }
        losses
    }

    /// A Service's losses, with no traffic yet.
    pub fn totals(&self, id: ServiceId) -> ServiceTotals {
        let losses = self.losses(id);
        ServiceTotals {
            traffic: Traffic::default(),
            drops: std::array::from_fn(|reason| losses[reason]),
            gave_way: std::array::from_fn(|resource| losses[DropReason::ALL.len() + resource]),
            backends: Vec::new(),
        }
    }
}
