//! A port is one queue of one link, as a worker sees it: a source and a sink of batches of frames.
//!
//! `xsk` and `packet_socket` use the worker's own `frames`, or none. `dpdk` has buffers of its own.

pub mod dpdk;
mod drops;
mod frames;
mod packet_socket;
pub(crate) mod xsk;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use causeway_dataplane::{Arrival, Frame, MAX_BATCH, prefetch};

pub use self::frames::FrameSize;
pub(crate) use self::frames::{FRAMES, FrameArea, FramePool, Holder};
pub(crate) use self::packet_socket::PacketSocket;
pub use drops::SocketDrops;

/// The most packets in a batch.
pub(crate) const BATCH: usize = MAX_BATCH;
/// The longest frame that a DPDK port carries.
pub(crate) const LONGEST_POLLED: usize = 16 << 10;
/// The longest frame that any port carries.
pub(crate) const MAX_FRAME: usize = 66 << 10;

/// Every method runs on the packet path, so none may allocate, lock, block or panic.
pub(crate) trait Port: Send {
    /// Called once on its worker's thread, before the first packet.
    fn enter(&mut self) {}

    /// Whether `receive` is worth calling. A worker asks on every round, so this is also where a driver is prompted.
    fn poll(&mut self) -> bool {
        true
    }

    /// Adds the frames that wait, for as long as the batch has room.
    fn receive(&mut self, pool: &mut FramePool, intake: &mut Intake<'_, '_>);

    /// Takes frames in order until one cannot be taken, and returns how many it took. It takes over the buffer of each
    /// that it sends with no copy. Those of the pool's it leaves as they are until `flush`; DPDK's are gone at once.
    fn transmit(&mut self, pool: &mut FramePool, frames: &[Frame<'_>], buffers: &mut [Buffer]) -> usize;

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

    /// For a port that stands between the wire and the kernel: gives the kernel a frame that the port has received.
    fn pass_up(&mut self, _frame: &[u8]) {}

    /// For such a port: sends what the kernel has for the wire, and returns how many frames that was.
    fn relay(&mut self, _now: Duration, _has_slept: bool) -> usize {
        0
    }

    /// What becomes readable when a frame comes, or for such a port when the kernel has one.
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
    Mbuf(dpdk::Mbuf),
}

impl Buffer {
    #[inline]
    pub fn free(self, pool: &mut FramePool) {
        match self {
            Self::Borrowed => {}
            Self::Pool(address) => pool.give(address),
            Self::Mbuf(buffer) => buffer.free(),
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
