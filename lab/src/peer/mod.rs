//! The two ends of test traffic, running as threads of the test.

mod acceptor;
mod client;
mod conversation;
mod crowd;
mod raw;
pub mod sctp;
mod server;

pub(crate) use acceptor::Acceptor;
pub use client::{Client, Outcome, Protocol};
pub use conversation::{Answer, Conversation};
pub use crowd::Crowd;
pub use raw::{RawSocket, Tap};
pub use server::Server;
