//! The daemon's HTTP endpoints: health, each Service's `healthCheckNodePort`, and metrics.
//!
//! Each `serve_*` future runs until it is dropped, and takes its connections with it.

mod audience;
mod health;
mod listener;
mod metrics;
mod node_ports;
#[cfg(test)]
mod tests;

pub use audience::Audience;
pub use health::{Health, serve_health};
pub use listener::{ListenError, Listener};
pub use metrics::{encode_metrics, serve_metrics};
pub use node_ports::{HealthChecks, serve_health_checks};
