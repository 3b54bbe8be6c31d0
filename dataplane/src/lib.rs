//! What happens to a packet. Internal to Causeway: nothing here is a stable interface.
//!
//! This crate does no I/O, reads no clock and starts no thread. A caller gives [`Pipeline::run`] a batch of frames, the
//! current [`Tables`] and the time, and each frame comes back with its [`Fate`]. Live traffic, replay, tests and
//! benchmarks all do just that.
//!
//! | Module | Job |
//! |---|---|
//! | `spec` | plain descriptions of Services, policy and the network, written by the control plane |
//! | `tables` | those descriptions compiled into one immutable snapshot |
//! | `packet` | parsing and rewriting bytes |
//! | `conntrack` | the flow table that all workers share |
//! | `route` | where a packet came from and where it goes next |
//! | `acl` | whom a frontend admits |
//! | `lb` | which backend: Maglev and affinity |
//! | `nat` | which source address and port |
//! | `pipeline` | the order in which a packet meets them, and the same walk in words for `explain` |
//! | `counters` | what became of the packets |
//! | `cpu`, `hint` | vector instructions and prefetches, which hold the crate's only `unsafe` |
//!
//! A *frontend* is an address, protocol and port that clients use. A *backend* is an endpoint's address and port. A
//! *flow* is both directions of one conversation. A *link* is a network interface, and a *hop* is a link with the
//! header that takes a frame to one neighbour on it.

mod acl;
mod address;
mod clock;
mod conntrack;
mod counters;
mod cpu;
mod hint;
mod lb;
mod nat;
mod packet;
mod pipeline;
mod route;
pub mod spec;
mod tables;
#[cfg(test)]
mod testing;
mod verdict;

pub use clock::Tick;
pub use conntrack::{FlowInfo, FlowTable, HashKey, Layout, Memory, Phase, Recovery, Storage};
pub use counters::{Counters, Meter, Tally, Traffic};
pub use hint::prefetch;
pub use packet::label::divert_to_host_port;
pub use packet::{ETHERNET_LEN, Summary, inspect, readdress};
pub use pipeline::{
    Abandoned, Explanation, Fate, Frame, MAX_BATCH, Outbox, Pipeline, Question, Refuser, Step, end_refused, explain,
};
pub use route::{Arrival, LinkId, Outlet, Wiring};
pub use tables::{BackendTotals, Readiness, ServiceTotals, Tables, TablesBuilder};
pub use verdict::{DropReason, Verdict};
