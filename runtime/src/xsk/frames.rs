//! A worker's frames, and who has each of them.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use crate::Mapping;

/// The smallest size that the kernel allows. After its headroom it still holds a full frame of an ordinary link.
pub const FRAME_BYTES: usize = 2048;
pub const FRAMES: usize = 16384;

/// The memory of one worker's frames. Sockets register it; only the `FramePool` reads or writes it.
#[derive(Clone)]
pub struct FrameArea(pub(super) Arc<Mapping>);

/// Names the socket whose rings a frame is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder(pub u32);

/// The frames that are in no ring.
pub struct FramePool {
    area: FrameArea,
    free: Vec<u64>,
    /// By frame. A socket that closes never gives its frames back, so this is how they are found again.
    holders: Box<[Option<Holder>; FRAMES]>,
}

#[inline]
fn number(address: u64) -> usize {
    address as usize / FRAME_BYTES % FRAMES
}

impl FramePool {
    pub fn new() -> io::Result<Self> {
        let mapping = Mapping::anonymous(FRAMES * FRAME_BYTES)?;
        mapping.populate()?;
        let free = (0..FRAMES).rev().map(|number| (number * FRAME_BYTES) as u64).collect();
        Ok(Self { area: FrameArea(Arc::new(mapping)), free, holders: Box::new([None; FRAMES]) })
    }

    pub fn area(&self) -> FrameArea {
        self.area.clone()
    }

    #[inline]
    pub fn free_count(&self) -> usize {
        self.free.len()
    }

    /// The address of a free frame, which is now `holder`'s. The one freed last comes first, while it is still cached.
    #[inline]
    pub fn take(&mut self, holder: Holder) -> Option<u64> {
        self.free.pop().inspect(|&address| self.pass(address, holder))
    }

    #[inline]
    pub fn pass(&mut self, address: u64, holder: Holder) {
        self.holders[number(address)] = Some(holder);
    }

    /// Frees the frame that holds `address`. Freeing it twice does nothing, so the list never outgrows its room.
    #[inline]
    pub fn give(&mut self, address: u64) {
        if self.holders[number(address)].take().is_some() {
            self.free.push((number(address) * FRAME_BYTES) as u64);
        }
    }

    /// Frees the frames of a socket that is closed.
    pub fn reclaim(&mut self, holder: Holder) {
        for number in 0..FRAMES {
            if self.holders[number] == Some(holder) {
                self.give((number * FRAME_BYTES) as u64);
            }
        }
    }

    /// Up to `len` bytes from `address` on, within its frame.
    ///
    /// # Safety
    /// The frame must be in no ring, and no other slice of it may exist, for as long as this one is used. The pool must
    /// outlive it.
    #[inline]
    pub unsafe fn bytes<'a>(&self, address: u64, len: usize) -> &'a mut [u8] {
        let (start, offset) = (number(address) * FRAME_BYTES, address as usize % FRAME_BYTES);
        // SAFETY: the range lies within one frame of the mapping, and the caller vouches that nobody else uses it.
        unsafe {
            std::slice::from_raw_parts_mut(self.area.0.start().add(start + offset), len.min(FRAME_BYTES - offset))
        }
    }

    /// Copies `data`, which must fit one frame, into a free one for `holder`, and returns its address.
    #[inline]
    pub fn store(&mut self, data: &[u8], holder: Holder) -> Option<u64> {
        let address = self.take(holder)?;
        // SAFETY: the frame has just left the free list, so it is in no ring and has no other slice.
        let frame = unsafe { self.bytes(address, data.len()) };
        frame.copy_from_slice(data.get(..frame.len())?);
        Some(address)
    }
}
