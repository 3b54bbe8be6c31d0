//! DPDK ports. Each queue of a device is paired with a queue of a tap device, which stands for it in the kernel.
//!
//! | Module | Job |
//! |---|---|
//! | `ffi`, `shim.c` | The calls into DPDK. Without the feature `dpdk` none is ever made |
//! | `library` | Starts DPDK, once for the process |
//! | `stand_in` | The tap device |
//! | `device` | Opens and closes a device, on the control thread |
//! | `queue` | Moves frames, on a worker |
#![allow(unsafe_code)]

mod device;
mod ffi;
mod library;
mod queue;
mod stand_in;

use std::io;

pub(crate) use self::device::Device;
pub use self::device::DeviceSpec;
pub(crate) use self::ffi::Mbuf;
pub use self::library::{IS_BUILT, huge_pages};
pub use self::stand_in::create_stand_in;

/// The most devices at once. Each may hold a full ring of every other's buffers, and the pools are sized for that.
pub const MOST_DEVICES: usize = 8;

/// Why a device cannot be opened.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DpdkError {
    #[error(
        "this dpd was built without DPDK; install libdpdk-dev, and build it with `scripts/package --dpdk` or \
         `cargo build --release --features dpdk`"
    )]
    NotBuilt,
    #[error("DPDK does not start ({0}); correct that, and restart dpd")]
    Start(String),
    #[error("a PCI device needs huge pages, and none is free; reserve some, as with `sysctl vm.nr_hugepages=256`")]
    NoHugePages,
    #[error(
        "a PCI device needs huge pages, and dpd opened its first device without them; reserve some, and restart dpd"
    )]
    StartedWithoutHugePages,
    #[error("DPDK cannot open it ({0}); correct `device`, or install the librte-net package of its driver")]
    Probe(String),
    #[error("there is no memory for its {mebibytes} MiB of buffers; reserve more huge pages")]
    Buffers { mebibytes: usize },
    #[error("it does not start with an MTU of {mtu} ({cause}); check the MTU, the options in `device`, and its peer")]
    Configure { mtu: u32, cause: String },
    #[error("cannot use its tap device: {0}; dpd needs /dev/net/tun, and a tap that was made with `multi_queue`")]
    StandIn(String),
}

impl From<io::Error> for DpdkError {
    fn from(error: io::Error) -> Self {
        Self::StandIn(error.to_string())
    }
}
