//! What a port has lost before a worker saw it, or after.

use std::ops::AddAssign;

/// Packets that the kernel or a driver lost on a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SocketDrops {
    /// The receive ring, or on sending the device's own queue, was full.
    pub ring_full: u64,
    pub no_frame: u64,
    pub invalid: u64,
}

impl AddAssign for SocketDrops {
    fn add_assign(&mut self, other: Self) {
        self.ring_full += other.ring_full;
        self.no_frame += other.no_frame;
        self.invalid += other.invalid;
    }
}
