//! Internal to Causeway: nothing here is a stable interface.

pub mod api;
pub mod cluster;
pub mod config;
pub mod doctor;
pub mod fleet;
pub mod gateway;
pub mod http;
pub mod init;
pub mod kernel;
pub mod plan;
pub mod replay;

pub use config::error::printable;
