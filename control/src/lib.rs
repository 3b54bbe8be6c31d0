//! Internal to Causeway: nothing here is a stable interface.

pub mod api;
pub mod cluster;
pub mod config;
pub mod fleet;
pub mod gateway;
pub mod http;
pub mod kernel;
pub mod plan;

pub use config::error::printable;
