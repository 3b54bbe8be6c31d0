//! The flow table that all workers share: fixed in size, free of pointers and of locks.
//!
//! A `record` holds one flow, and is the stored format. The `index` finds a record from either direction's tuple, and
//! is rebuilt from the records at every start. `table` ties the two together, `room` hands records out and takes them
//! back, `phase` follows a connection's life, `recovery` takes over an earlier run's records, and `upkeep` is what
//! the control thread does later: expiry and listing.

mod affinity;
mod cursors;
mod index;
mod key;
mod meta;
mod phase;
mod record;
mod recovery;
mod room;
mod shortcut;
mod storage;
mod table;
#[cfg(test)]
mod tests;
mod upkeep;
mod word;

pub(crate) use index::Slot;
pub use key::HashKey;
pub(crate) use meta::{Direction, Flags, Meta};
pub use phase::{Lifetimes, Phase};
pub(crate) use phase::{Signal, advance_seq, catch_up};
pub(crate) use record::Flow;
pub use recovery::Recovery;
pub use shortcut::Meter;
pub(crate) use shortcut::{ArrivalId, HopId, Shortcut};
pub use storage::{FlowTable, Layout, Memory, Storage};
pub(crate) use table::{Conflict, Flows, Keys};
pub use upkeep::FlowInfo;
