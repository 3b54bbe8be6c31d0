//! Internal to Causeway: nothing here is a stable interface.

pub mod capture;
mod mapping;

pub use mapping::Mapping;
