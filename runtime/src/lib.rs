//! Moving frames. Internal to Causeway: nothing here is a stable interface.
//!
//! | Module | Job |
//! |---|---|
//! | `steering` | loads the programs in `bpf/`, which bring our traffic to the workers, and tells them what is ours |
//! | `tcx` | the hooks that those programs hang on |
//! | `xsk` | AF_XDP sockets, their rings and their frames |
//! | `packet_socket` | their stand-in on the host port, where AF_XDP cannot serve it |
//! | `features` | what the kernel has of all this |
//! | `worker` | the pinned threads that take frames from the rings, through the pipeline, and back |
//! | `state` | the state directory: what outlives the process |
//! | `heap` | keeps the process's memory from growing |

pub mod features;
pub mod heap;
mod mapping;
mod packet_socket;
mod rcu;
mod socket_options;
pub mod state;
pub mod steering;
pub mod tcx;
pub mod worker;
mod xsk;

pub use mapping::Mapping;
pub use rcu::Publisher;
pub use socket_options::set_option;
pub use xsk::{FrameSize, SocketDrops};
