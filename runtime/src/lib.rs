//! Internal to Causeway: nothing here is a stable interface.

pub mod capture;
