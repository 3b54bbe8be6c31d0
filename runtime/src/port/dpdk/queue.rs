//! Moves frames between one queue of a device, its worker, and the same queue of its tap.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use causeway_dataplane::Frame;

use super::device::Device;
use super::ffi::{self, Mbuf, RawMbuf};
use super::library;
use super::stand_in::StandIn;
use crate::port::{BATCH, Buffer, FramePool, Intake, Port};

/// Looking at the tap takes a system call, so a busy worker leaves one that was empty alone for this long.
const RELAY_PAUSE: Duration = Duration::from_micros(100);
/// The most frames of the kernel's in one round.
const RELAYED: usize = 32;
const MAC_BITS: u64 = (1 << 48) - 1;

pub(super) struct Queue {
    /// It must be dropped before `device`, whose closing waits for every count to rise.
    polls: Arc<AtomicU64>,
    device: Arc<Device>,
    port: u16,
    number: u16,
    /// The buffers of one call to the driver. The first `waiting` have been received, and are still ours.
    burst: [*mut RawMbuf; BATCH],
    waiting: usize,
    next_relay: Duration,
}

// SAFETY: the buffers belong to no thread, and only the worker that has the queue uses it.
unsafe impl Send for Queue {}

impl Queue {
    pub fn new(device: Arc<Device>, port: u16, number: u16) -> Self {
        let (burst, polls) = ([std::ptr::null_mut(); BATCH], library::count_polls());
        Self { device, port, number, burst, waiting: 0, next_relay: Duration::ZERO, polls }
    }

    fn stand_in(&self) -> Option<&StandIn> {
        self.device.stand_ins.get(usize::from(self.number))
    }

    /// A new buffer whose frame has this length, if one is free and that large.
    fn allocate<'a>(&self, len: usize) -> Option<(Mbuf, &'a mut [u8])> {
        if len > self.device.room {
            return None;
        }
        // SAFETY: the pool is never freed. A buffer from it is ours alone, and has `room` bytes.
        unsafe {
            let mut buffer = Mbuf::new(ffi::cw_allocate(self.device.pool))?;
            buffer.set_len(len);
            buffer.bytes().map(|bytes| (buffer, bytes))
        }
    }

    #[inline(never)]
    fn copy_of(&self, frame: &[u8]) -> Option<Mbuf> {
        let (buffer, bytes) = self.allocate(frame.len())?;
        bytes.copy_from_slice(frame);
        Some(buffer)
    }

    /// A frame that the kernel has sent, made ready for the wire.
    fn take_from_kernel(&self) -> Option<Mbuf> {
        let (mut buffer, bytes) = self.allocate(self.device.room)?;
        let taken = self.stand_in().and_then(|stand_in| stand_in.take(bytes));
        // SAFETY: no more was read than the buffer holds, and the slice of it is used no more.
        let is_ready = taken.is_some_and(|(len, unfinished)| unsafe {
            buffer.set_len(len);
            unfinished
                .is_none_or(|(start, at)| ffi::cw_finish_checksum(self.port, self.number, buffer.raw(), start, at))
        });
        if is_ready {
            return Some(buffer);
        }
        buffer.free();
        None
    }

    /// Offers the driver the first `count` buffers of `burst`, and returns how many it took.
    #[inline]
    fn send(&mut self, count: usize) -> usize {
        let mut sent = 0;
        // Some drivers take only a few dozen in a call.
        while let Some(rest @ [_, ..]) = self.burst.get_mut(sent..count) {
            // SAFETY: the queue is ours, and so are these buffers until the driver takes them.
            match unsafe { ffi::cw_send(self.port, self.number, rest.as_mut_ptr(), rest.len() as u16) } {
                0 => break,
                taken => sent += usize::from(taken),
            }
        }
        sent
    }
}

impl Port for Queue {
    fn enter(&mut self) {
        // SAFETY: DPDK has been started.
        unsafe { ffi::cw_enter() }
    }

    fn poll(&mut self) -> bool {
        // Pairs with the loads of `library::await_workers`: whatever this thread did in a driver before is over.
        self.polls.store(self.polls.load(Ordering::Relaxed) + 1, Ordering::Release);
        // Drivers give a few dozen in a call, and take room only in multiples of eight. A short answer empties the ring.
        const STEP: usize = 32;
        while let Some(room) = self.burst.get_mut(self.waiting..).filter(|room| room.len() >= STEP) {
            // SAFETY: the queue is ours, and the pointer and the length describe `room`.
            let count = unsafe { ffi::cw_receive(self.port, self.number, room.as_mut_ptr(), room.len() as u16 & !7) };
            self.waiting += usize::from(count);
            if usize::from(count) < STEP {
                break;
            }
        }
        self.waiting > 0
    }

    fn receive(&mut self, pool: &mut FramePool, intake: &mut Intake<'_, '_>) {
        // A new MAC may as well hold from the next batch.
        let mac = self.device.mac.load(Ordering::Relaxed);
        for at in 0..std::mem::take(&mut self.waiting).min(BATCH) {
            // SAFETY: the driver has just handed the buffer over.
            let Some(buffer) = (unsafe { Mbuf::new(self.burst[at]) }) else { continue };
            // SAFETY: this is its only slice. A batch reads no frame whose buffer a port has taken.
            match unsafe { buffer.bytes() } {
                Some(bytes) if bytes.first_chunk().is_some_and(|&head| u64::from_le_bytes(head) & MAC_BITS == mac) => {
                    intake.push(bytes, Buffer::Mbuf(buffer));
                }
                Some(bytes) => {
                    let buffer = Buffer::Mbuf(buffer);
                    self.pass_up(bytes);
                    buffer.free(pool);
                }
                None => {
                    self.device.oversized.fetch_add(1, Ordering::SeqCst);
                    buffer.free();
                }
            }
        }
    }

    fn transmit(&mut self, _pool: &mut FramePool, frames: &[Frame<'_>], buffers: &mut [Buffer]) -> usize {
        let mut count = 0;
        for (frame, buffer) in frames.iter().zip(&mut *buffers).take(BATCH) {
            let offered = match std::mem::take(buffer) {
                Buffer::Mbuf(mut own) => {
                    if frame.sent().len() != frame.bytes.len() {
                        // SAFETY: the frame is the start of its buffer's, without the link's padding.
                        unsafe { own.set_len(frame.sent().len()) };
                    }
                    own
                }
                other => {
                    *buffer = other;
                    let Some(copy) = self.copy_of(frame.sent()) else { break };
                    copy
                }
            };
            self.burst[count % BATCH] = offered.raw();
            count += 1;
        }
        let sent = self.send(count);
        for ((frame, buffer), &offered) in frames.iter().zip(buffers).zip(&self.burst).take(count).skip(sent) {
            // SAFETY: the driver has not taken it.
            match unsafe { Mbuf::new(offered) } {
                Some(own) if own.holds(frame.bytes) => *buffer = Buffer::Mbuf(own),
                copy => copy.into_iter().for_each(Mbuf::free),
            }
        }
        sent
    }

    #[inline(never)]
    fn pass_up(&mut self, frame: &[u8]) {
        self.stand_in().into_iter().for_each(|stand_in| stand_in.give(frame));
        // The kernel has mostly answered by now.
        self.next_relay = Duration::ZERO;
    }

    fn relay(&mut self, now: Duration, has_slept: bool) -> usize {
        if now < self.next_relay && !has_slept {
            return 0;
        }
        let mut count = 0;
        while count < RELAYED
            && let Some(buffer) = self.take_from_kernel()
        {
            self.burst[count] = buffer.raw();
            count += 1;
        }
        let sent = self.send(count);
        // SAFETY: the driver has not taken these.
        self.burst.iter().take(count).skip(sent).filter_map(|&raw| unsafe { Mbuf::new(raw) }).for_each(Mbuf::free);
        if sent < count {
            self.device.unsent.fetch_add((count - sent) as u64, Ordering::SeqCst);
        }
        self.next_relay = if count == 0 { now + RELAY_PAUSE } else { now };
        count
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.stand_in().map(AsFd::as_fd)
    }
}
