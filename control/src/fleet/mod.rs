//! What lets several gateways work as one.

pub mod announce;
