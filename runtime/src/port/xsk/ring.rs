//! A ring that is shared with the kernel, with one producer and one consumer.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::Mapping;

/// Our end of a ring. Either `push` or `pop` is used on it, never both.
pub struct Ring<T> {
    mapping: Mapping,
    offsets: libc::xdp_ring_offset,
    size: u32,
    /// Our own index, ahead of the shared one until it is published.
    own: u32,
    /// The kernel's index when it was last read.
    theirs: u32,
    entries: PhantomData<T>,
}

impl<T: Copy> Ring<T> {
    /// Maps a ring of `size` entries, a power of two, whose `offsets` the kernel gave.
    pub fn map(socket: BorrowedFd<'_>, position: u64, offsets: libc::xdp_ring_offset, size: u32) -> io::Result<Self> {
        let mapping = Mapping::shared(socket, position, offsets.desc as usize + size as usize * size_of::<T>())?;
        Ok(Self { mapping, offsets, size, own: 0, theirs: 0, entries: PhantomData })
    }

    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel put an aligned `u32` at this offset in the mapping, and changes it only atomically.
        unsafe { AtomicU32::from_ptr(self.mapping.start().add(offset as usize).cast()) }
    }

    #[inline]
    fn entry(&self, index: u32) -> *mut T {
        let entries = self.mapping.start().wrapping_add(self.offsets.desc as usize).cast::<T>();
        entries.wrapping_add((index & (self.size - 1)) as usize)
    }

    /// How many entries have been pushed, or popped, modulo 2^32.
    #[inline]
    pub fn position(&self) -> u32 {
        self.own
    }

    /// As the consumer: how many entries wait.
    #[inline]
    pub fn waiting(&mut self) -> u32 {
        // Pairs with the kernel's release of its producer index: the entries before it are complete.
        self.theirs = self.word(self.offsets.producer).load(Ordering::Acquire);
        self.theirs.wrapping_sub(self.own)
    }

    /// Takes one of the entries that `waiting` last found.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        if self.own == self.theirs {
            return None;
        }
        // SAFETY: the entry is in the mapping, and the kernel leaves it alone until `release` passes it.
        let value = unsafe { self.entry(self.own).read() };
        self.own = self.own.wrapping_add(1);
        Some(value)
    }

    #[inline]
    pub fn release(&self) {
        // Pairs with the kernel's read of the consumer index: our reads of the entries are over.
        self.word(self.offsets.consumer).store(self.own, Ordering::Release);
    }

    /// As the producer: how many entries the kernel has yet to take.
    #[inline]
    pub fn outstanding(&mut self) -> u32 {
        // Pairs with the kernel's release of its consumer index: it has finished with the entries before it.
        self.theirs = self.word(self.offsets.consumer).load(Ordering::Acquire);
        self.own.wrapping_sub(self.theirs)
    }

    #[inline]
    pub fn has_room(&mut self, count: u32) -> bool {
        self.own.wrapping_sub(self.theirs) + count <= self.size || self.outstanding() + count <= self.size
    }

    /// Adds an entry; `false` if the ring is full.
    #[inline]
    pub fn push(&mut self, value: T) -> bool {
        let has_room = self.has_room(1);
        if has_room {
            // SAFETY: the entry is in the mapping, and the kernel does not look at it until `submit` passes it.
            unsafe { self.entry(self.own).write(value) };
            self.own = self.own.wrapping_add(1);
        }
        has_room
    }

    #[inline]
    pub fn submit(&self) {
        // Pairs with the kernel's acquire of the producer index: the entries, and their frames, are complete.
        self.word(self.offsets.producer).store(self.own, Ordering::Release);
    }

    /// Whether the kernel has stopped looking at the ring until it gets a system call.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        // The fence keeps this read behind `submit`, or a driver could fall asleep unseen just before the entries show.
        std::sync::atomic::fence(Ordering::SeqCst);
        self.word(self.offsets.flags).load(Ordering::SeqCst) & libc::XDP_RING_NEED_WAKEUP != 0
    }
}
