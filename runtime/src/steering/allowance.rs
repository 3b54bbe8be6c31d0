//! How many of a zero-copy socket's frames our own packets may take.
//!
//! In zero-copy the host's traffic is received into the socket's frames too, and the driver then uses them again. Ours
//! keeps them until the worker comes. So the XDP program drops ours before the frames run out, or the receive ring
//! overflows, at which several drivers stop the queue.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::Mapping;

/// `struct allowance` of `bpf/maps.h`. Nothing is published through it, so the worker's stores are relaxed.
#[repr(C, align(64))]
pub(super) struct Entry {
    applies: AtomicU32,
    /// The program takes packets until its count of them has reached this.
    until: AtomicU32,
    taken: AtomicU32,
    refused: AtomicU64,
}

/// One socket's entry in the map `allowances`.
#[derive(Clone)]
pub struct Allowance {
    pub(super) entries: Arc<Mapping>,
    pub(super) place: usize,
}

impl Allowance {
    #[inline]
    fn entry(&self) -> &Entry {
        // SAFETY: `Sockets` maps an entry for each place that it gives out, and all of its fields are atomic.
        unsafe { &*self.entries.start().cast::<Entry>().add(self.place) }
    }

    /// For a new socket, before any packet is steered to it.
    pub fn reset(&self, applies: bool) {
        let entry = self.entry();
        [&entry.until, &entry.taken].into_iter().for_each(|count| count.store(0, Ordering::SeqCst));
        entry.refused.store(0, Ordering::SeqCst);
        entry.applies.store(applies.into(), Ordering::SeqCst);
    }

    /// Lets the socket have had this many packets in all, modulo 2^32.
    #[inline]
    pub fn extend_to(&self, packets: u32) {
        self.entry().until.store(packets, Ordering::Relaxed);
    }

    pub fn refused(&self) -> u64 {
        self.entry().refused.load(Ordering::SeqCst)
    }
}
