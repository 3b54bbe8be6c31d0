//! A port is one queue of one link, as a worker sees it: a source and a sink of batches of frames.
//!
//! `xsk` and `packet_socket` are the two kinds. Both use the worker's own `frames`, or none.

mod frames;
mod packet_socket;
pub(crate) mod xsk;

use std::os::fd::BorrowedFd;

use causeway_dataplane::{Arrival, Frame, prefetch};

pub use self::frames::FrameSize;
pub(crate) use self::frames::{FRAMES, FrameArea, FramePool, Holder};
pub(crate) use self::packet_socket::PacketSocket;

/// The most packets in a batch. Frames lie a power of two apart, so many more would evict each other from the cache.
pub(crate) const BATCH: usize = 64;
/// The longest frame that any port carries.
pub(crate) const MAX_FRAME: usize = 66 << 10;

/// Every method runs on the packet path, so none may allocate, lock, block or panic.
pub(crate) trait Port: Send {
    /// Whether `receive` is worth calling. A worker asks on every round, so this is also where a driver is prompted.
    fn poll(&mut self) -> bool {
        true
    }

    /// Adds the frames that wait, for as long as the batch has room.
    fn receive(&mut self, pool: &mut FramePool, intake: &mut Intake<'_, '_>);

    /// Takes frames in order until one cannot be taken, and returns how many it took. It takes over the buffer of each
    /// that it sends with no copy, and leaves the bytes as they are until `flush`.
    fn transmit(&mut self, pool: &mut FramePool, run: &mut [Outgoing<'_>]) -> usize;

    /// Hands the device what `transmit` took, and says whether the device has yet to take some of it.
    fn flush(&mut self, _pool: &mut FramePool) -> bool {
        false
    }

    /// Frees the frames that have been sent, and keeps up to `share` of the pool's frames ready to receive into.
    fn replenish(&mut self, _pool: &mut FramePool, _share: u32) {}

    /// How many of the pool's frames it has ready to receive into.
    fn lent(&self) -> u32 {
        0
    }

    /// What becomes readable when a frame comes. A port with none has to be polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}

/// The memory that a frame lies in. A port sends from a kind that it knows, and copies from any other.
#[derive(Debug, Default)]
pub(crate) enum Buffer {
    /// Memory that is used again with the next batch, or is no longer the batch's to free.
    #[default]
    Borrowed,
    /// At this address in the worker's pool.
    Pool(u64),
}

impl Buffer {
    #[inline]
    pub fn free(self, pool: &mut FramePool) {
        if let Self::Pool(address) = self {
            pool.give(address);
        }
    }
}

/// A batch that is being received.
pub(crate) struct Intake<'b, 'f> {
    pub frames: &'b mut Vec<Frame<'f>>,
    /// One for each frame.
    pub buffers: &'b mut Vec<Buffer>,
    /// Where a port can put together a frame that has no one buffer.
    pub scratch: &'f mut [u8],
    pub arrival: Arrival,
}

impl<'f> Intake<'_, 'f> {
    /// Whether one more frame fits, however long.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.frames.len() < BATCH && self.scratch.len() >= MAX_FRAME
    }

    #[inline]
    fn push(&mut self, bytes: &'f mut [u8], buffer: Buffer) {
        prefetch(bytes.as_ptr());
        self.frames.push(Frame::new(bytes, self.arrival));
        self.buffers.push(buffer);
    }

    /// Adds the frame that has been written to the start of `scratch`.
    pub fn push_scratch(&mut self, len: usize) {
        let bytes = self.scratch.split_off_mut(..len).unwrap_or_default();
        self.push(bytes, Buffer::Borrowed);
    }
}

/// A frame that is to be sent.
pub(crate) struct Outgoing<'f> {
    pub bytes: &'f [u8],
    pub buffer: Buffer,
    /// The position in the batch of the frame that it is, or that gave rise to it.
    pub cause: usize,
}
