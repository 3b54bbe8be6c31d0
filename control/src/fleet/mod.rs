//! What several gateways do together, and what one does for backends that no kubelet watches.
//!
//! `announce` makes addresses reachable. The rest are tasks that stop with their handles: [`Election`] picks a gateway,
//! [`Members`] lists them all, [`Pools`] hands out load-balancer addresses as `allocation` decides, and [`Prober`] checks backends.

mod allocation;
pub mod announce;
mod election;
mod lease;
mod members;
mod pools;
mod probes;

pub use election::Election;
pub use members::{Card, Members, Roll};
pub use pools::Pools;
pub use probes::Prober;
