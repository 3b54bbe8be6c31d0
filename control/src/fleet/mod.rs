//! What several gateways do together, and what one does for backends that no kubelet watches.
//!
//! `announce` makes addresses reachable. The rest are tasks that stop with their handles: [`Election`] picks a gateway,
//! [`Pools`] hands out load-balancer addresses as `allocation` decides, and [`Prober`] checks backends.

mod allocation;
pub mod announce;
mod election;
mod pools;
mod probes;

pub use election::Election;
pub use pools::Pools;
pub use probes::Prober;
