//! Moving frames. Internal to Causeway: nothing here is a stable interface.
//!
//! Each module uses only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `mapping`, `raw_socket`, `rcu` | memory from `mmap`, socket calls that `nix` lacks, and publishing to the workers |
//! | `heap` | keeps the process's memory from growing |
//! | `reports` | the firewall's answers to the workers |
//! | `tcx` | the hooks that the programs hang on |
//! | `pins`, `lines` | what is kept in bpffs, and arrays shared with the programs |
//! | `bystanders`, `tallies`, `flow_maps` | the connections that are not ours, the flows' counts, and the flows, in such arrays |
//! | `steering` | loads the programs in `bpf/`, and tells them what is ours and how to forward open flows |
//! | `port` | the trait by which a worker receives and sends, over AF_XDP, packet sockets and DPDK |
//! | `features` | what the kernel has of all this |
//! | `worker` | the pinned threads that take frames from the ports, through the pipeline, and back |
//! | `state` | the state directory: what outlives the process |

mod bystanders;
pub mod features;
mod flow_maps;
pub mod heap;
mod lines;
mod mapping;
pub mod pins;
mod port;
mod raw_socket;
mod rcu;
mod reports;
pub mod state;
pub mod steering;
mod tallies;
pub mod tcx;
pub mod worker;

pub use bystanders::Bystanders;
pub use flow_maps::FlowMaps;
pub use mapping::Mapping;
pub use port::{FrameSize, SocketDrops, dpdk};
pub use raw_socket::{link_address, set_option};
pub use rcu::Publisher;
pub use reports::Reports;
pub use tallies::Tallies;
