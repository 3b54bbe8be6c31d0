//! A worker's frames, and who has each of them.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use crate::Mapping;

pub const FRAMES: usize = 16384;
/// The kernel's `XDP_PACKET_HEADROOM`, which it leaves free at the start of a frame.
const HEADROOM: u32 = 256;
/// What a link adds to a packet at most: the Ethernet header, two VLAN tags and the frame check sequence.
pub(super) const FRAMING: u32 = 26;

/// The sizes of frame that the kernel allows on every machine. Each is the logarithm of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameSize {
    /// Holds a full packet of an ordinary link, if the kernel copies it in.
    Small = 11,
    /// For zero-copy. Intel's drivers round a frame's room down to whole KiB, and lose what is longer without a word.
    Large = 12,
}

impl FrameSize {
    /// Zero-copy never spans frames: drivers differ in how many they allow, and accept an MTU that needs more.
    pub const ZERO_COPY_MTU: u32 = (Self::Large.bytes() as u32 - HEADROOM) / 1024 * 1024 - FRAMING;

    #[inline]
    pub const fn bytes(self) -> usize {
        1 << self as usize
    }

    /// The largest MTU whose packets the kernel can copy into one frame.
    pub const fn mtu(self) -> u32 {
        self.bytes() as u32 - HEADROOM - FRAMING
    }
}

/// The memory of one worker's frames. Sockets register it; only the `FramePool` reads or writes it.
#[derive(Clone)]
pub struct FrameArea {
    pub(super) mapping: Arc<Mapping>,
    pub(super) size: FrameSize,
}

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

impl FramePool {
    pub fn new(size: FrameSize) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::anonymous(FRAMES * size.bytes())?);
        mapping.populate()?;
        let free = (0..FRAMES).rev().map(|number| (number * size.bytes()) as u64).collect();
        Ok(Self { area: FrameArea { mapping, size }, free, holders: Box::new([None; FRAMES]) })
    }

    #[inline]
    pub fn frame_bytes(&self) -> usize {
        self.area.size.bytes()
    }

    #[inline]
    fn number(&self, address: u64) -> usize {
        (address >> self.area.size as u32) as usize % FRAMES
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
        self.holders[self.number(address)] = Some(holder);
    }

    /// Frees the frame that holds `address`. Freeing it twice does nothing, so the list never outgrows its room.
    #[inline]
    pub fn give(&mut self, address: u64) {
        if self.holders[self.number(address)].take().is_some() {
            self.free.push((self.number(address) * self.frame_bytes()) as u64);
        }
    }

    /// Frees the frames of a socket that is closed.
    pub fn reclaim(&mut self, holder: Holder) {
        for number in 0..FRAMES {
            if self.holders[number] == Some(holder) {
                self.give((number * self.frame_bytes()) as u64);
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
        let size = self.frame_bytes();
        let (start, offset) = (self.number(address) * size, address as usize & (size - 1));
        // SAFETY: the range lies within one frame of the mapping, and the caller vouches that nobody else uses it.
        unsafe { std::slice::from_raw_parts_mut(self.area.mapping.start().add(start + offset), len.min(size - offset)) }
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
