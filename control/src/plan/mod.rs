//! Decides what the tables should hold, from the config, the host and Kubernetes objects. No I/O and no clock.
//!
//! [`policy`] gives the gateway's own rules. The [`Planner`] gives the Services: `store` says which objects count,
//! `index` what they imply for each other, and `service` puts one together from `settings`, `claims` and `backends`.

mod amendments;
mod backends;
mod checkpoint;
mod claims;
mod host;
mod index;
mod limits;
mod memory;
mod offline;
mod planner;
pub mod pods;
mod policy;
pub mod prefixes;
mod refusals;
mod room;
mod service;
pub(crate) mod settings;
mod store;

pub use amendments::Amendments;
pub use checkpoint::{Checkpoint, CheckpointError};
pub use host::HostFacts;
pub use offline::{Offline, OfflineError, offline, offline_network};
pub use planner::{HealthCheck, Planner, ServiceChanges, ServiceInfo};
pub use policy::policy;
pub use settings::{Probe, ProbeKind};

#[cfg(test)]
mod tests;
