//! Where the search for a SNAT port, and the numbering of fragments, go on for each destination.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::address::spread;

/// Counters that all workers share, one per hashed destination. Two destinations that share one only skip some values.
pub(crate) struct Cursors(Box<[AtomicU32]>);

impl Cursors {
    pub fn new() -> Self {
        Self(bytemuck::zeroed_slice_box(1 << 16))
    }

    pub fn of(&self, secret: u64) -> Option<&AtomicU32> {
        self.0.get(spread(secret, self.0.len()))
    }

    /// A fragment id that no recent datagram between the addresses behind `secret` has had.
    pub fn next_fragment_id(&self, secret: u64) -> u32 {
        // Only the count matters; nothing is published through it.
        self.of(secret).map_or(0, |count| count.fetch_add(1, Ordering::Relaxed)).wrapping_add(secret as u32)
    }
}
