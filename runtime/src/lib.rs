//! Moving frames. Internal to Causeway: nothing here is a stable interface.
//!
//! | Module | Job |
//! |---|---|
//! | `steering` | loads the programs in `bpf/`, which bring our traffic to the workers, and tells them what is ours |
//! | `tcx` | the hooks that those programs hang on |
//! | `xsk` | AF_XDP sockets, their rings and their frames |
//! | `worker` | the pinned threads that take frames from the rings, through the pipeline, and back |
//! | `state` | the state directory: what outlives the process |
//! | `capture` | capture files, the other source and sink of frames |
//! | `heap` | keeps the process's memory from growing |

pub mod capture;
pub mod heap;
mod mapping;
mod rcu;
pub mod state;
pub mod steering;
pub mod tcx;
pub mod worker;
mod xsk;

pub use mapping::Mapping;
pub use rcu::Publisher;
pub use xsk::SocketDrops;
