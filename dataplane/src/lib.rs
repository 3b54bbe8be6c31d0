//! What happens to a packet. Internal to Causeway: nothing here is a stable interface.

pub mod spec;
mod verdict;

pub use verdict::{DropReason, Verdict};
