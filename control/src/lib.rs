//! Internal to Causeway: nothing here is a stable interface.

pub mod api;
pub mod cluster;
pub mod config;
pub mod http;
pub mod kernel;
pub mod plan;
