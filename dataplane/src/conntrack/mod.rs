//! The flow table that all workers share: fixed in size, free of pointers and of locks.
//!
//! | Module | Job |
//! |---|---|
//! | `word`, `storage` | the atomic operations, and the memory that they work on |
//! | `record`, `meta`, `shortcut` | the one home of a flow, its first word, and what it remembers of each direction |
//! | `key`, `index` | finding a record from either direction's tuple. The index is rebuilt at every start |
//! | `table`, `room`, `fairness` | inserting and removing, handing records out, and who gives way when there are none |
//! | `phase`, `lifetimes` | a connection's life, and how long it may be idle |
//! | `portable`, `events`, `adoption`, `replicas` | a flow outside the table: told of, brought in, and shared with peers |
//! | `upkeep` | what the control thread does: expiry, listing and deleting |
//! | `affinity`, `cursors`, `clients`, `tallies` | ties to backends, SNAT's place, and counts for the limits and the log |
//! | `bystanders` | the connections that are not ours |

mod adoption;
mod affinity;
mod bystanders;
mod clients;
mod cursors;
mod events;
mod fairness;
mod index;
mod key;
mod lifetimes;
mod meta;
mod phase;
mod portable;
mod record;
mod replicas;
mod room;
mod shortcut;
mod storage;
mod table;
mod tallies;
#[cfg(test)]
mod tests;
mod upkeep;
mod word;

pub use adoption::{NotAdopted, Recovery};
pub use affinity::PortableTie;
pub(crate) use clients::{Charge, OverLimit};
pub(crate) use cursors::PortCursor;
pub use events::{Change, Ending, Event, Events, Refusal};
pub(crate) use fairness::{Found, Hand, Offer, Party, Places};
pub(crate) use index::Slot;
pub use key::HashKey;
pub use lifetimes::Lifetimes;
pub use meta::Flags;
pub(crate) use meta::{Direction, Meta};
pub use phase::Phase;
pub(crate) use phase::{Signal, advance_seq, catch_up};
pub use portable::PortableFlow;
pub(crate) use record::{Flow, Record};
pub use replicas::{Replicator, Tidings};
pub use shortcut::CounterId;
pub(crate) use shortcut::{ArrivalId, HopId, Shortcut};
pub use storage::{FlowTable, Memory, Storage, TableSize};
pub(crate) use table::{Conflict, Flows, Keys};
pub use tallies::FlowCounts;
