//! Moves frames through an AF_XDP socket's rings.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering;

use causeway_dataplane::Frame;
use nix::errno::Errno;

use super::socket::{Descriptor, Mode, RING_SIZE, Socket};
use crate::port::{Buffer, FRAMES, FramePool, Intake, Port};
use crate::steering::Allowance;

/// In a descriptor's options: the packet goes on in the next one.
const MORE_BUFFERS: u32 = libc::XDP_PKT_CONTD;
/// The frames that a socket gets to receive into, however few are free.
const LEAST_LENT: u32 = 64;
/// The frames that a zero-copy socket keeps, and how many of them our own packets must leave to the host's.
const ZERO_COPY_LENT: u32 = 1536;
const HOST_RESERVE: u32 = 512;
/// The frames that stay free for sending, and for the sockets to come.
const KEPT_FREE: usize = FRAMES / 8;

impl Socket {
    #[inline]
    fn is_zero_copy(&self) -> bool {
        self.handle.mode == Mode::ZeroCopy
    }

    /// Gives a new socket its first frames. One in zero-copy gets none if its share is not free.
    pub fn fill(&mut self, pool: &mut FramePool) {
        if !self.is_zero_copy() || pool.free_count() >= KEPT_FREE + ZERO_COPY_LENT as usize {
            self.refill(pool, LEAST_LENT);
        }
    }

    pub fn has_frames(&self) -> bool {
        !self.is_zero_copy() || self.lent() == ZERO_COPY_LENT
    }

    /// Takes over the entry of its place among the steering programs' sockets.
    pub fn keep_to(&self, allowance: Allowance) {
        allowance.reset(self.is_zero_copy());
        if self.is_zero_copy() {
            self.handle.allowance.set(allowance).ok();
            self.extend_allowance();
        }
    }

    #[inline]
    fn extend_allowance(&self) {
        if let Some(allowance) = self.handle.allowance.get() {
            allowance.extend_to(self.fill.position().wrapping_sub(HOST_RESERVE));
        }
    }

    /// Takes back the frames that have been sent.
    #[inline]
    fn reap(&mut self, pool: &mut FramePool) {
        if self.completion.waiting() > 0 {
            std::iter::from_fn(|| self.completion.pop()).for_each(|address| pool.give(address));
            self.completion.release();
        }
    }

    /// Gives the kernel frames to receive into, until it has `share` of them or can use no more.
    #[inline]
    fn refill(&mut self, pool: &mut FramePool, share: u32) {
        // In copy mode a frame beyond the receive ring's room would only have a packet copied in before it is dropped.
        let (target, least) =
            if self.is_zero_copy() { (ZERO_COPY_LENT, ZERO_COPY_LENT) } else { (share.min(RING_SIZE), LEAST_LENT) };
        // Sockets that came earlier may hold more than their share.
        let spare = pool.free_count().saturating_sub(KEPT_FREE) as u32;
        let missing = target.saturating_sub(self.lent()).min(spare.max(least.saturating_sub(self.lent())));
        let missing = if missing > 0 { missing.min(RING_SIZE - self.fill.outstanding()) } else { 0 };
        for address in (0..missing).map_while(|_| pool.take(self.holder)) {
            self.fill.push(address);
        }
        if missing > 0 {
            self.fill.submit();
            self.extend_allowance();
        }
    }

    /// Sends a copy, in as many buffers as it takes, or sends nothing.
    fn transmit_copy(&mut self, pool: &mut FramePool, bytes: &[u8]) -> bool {
        let count = bytes.len().div_ceil(pool.frame_bytes());
        if pool.free_count() < count || !self.tx.has_room(count as u32) {
            return false;
        }
        bytes.chunks(pool.frame_bytes()).zip(1..).all(|(part, number)| {
            let (len, options) = (part.len() as u32, if number < count { MORE_BUFFERS } else { 0 });
            pool.store(part, self.holder).is_some_and(|addr| self.tx.push(Descriptor { addr, len, options }))
        })
    }
}

impl Port for Socket {
    fn poll(&mut self) -> bool {
        // Also while packets wait, or a driver that ran out of frames would rest until all of them were handled.
        if self.busy_poll || self.is_zero_copy() && self.fill.needs_wakeup() {
            let null = std::ptr::null_mut();
            // SAFETY: with no buffer and no address, the call only runs the driver.
            unsafe {
                libc::recvfrom(self.handle.fd.as_raw_fd(), null, 0, libc::MSG_DONTWAIT, null.cast(), null.cast())
            };
        }
        self.rx.waiting() > 0
    }

    fn receive(&mut self, pool: &mut FramePool, intake: &mut Intake<'_, '_>) {
        while intake.has_room()
            && let Some(first) = self.rx.pop()
        {
            if first.options & MORE_BUFFERS == 0 {
                // SAFETY: the kernel has just handed the frame over. A batch ends its slices before it frees their
                // buffers, or flushes the ports that took them.
                intake.push(unsafe { pool.bytes(first.addr, first.len as usize) }, Buffer::Pool(first.addr));
                continue;
            }
            // The kernel publishes all the buffers of a packet at once.
            let (mut len, mut next) = (0, Some(first));
            while let Some(part) = next {
                // SAFETY: the kernel has just handed the frame over, and the slice ends before the frame is freed.
                let bytes = unsafe { pool.bytes(part.addr, part.len as usize) };
                if let Some(place) = intake.scratch.get_mut(len..len + bytes.len()) {
                    place.copy_from_slice(bytes);
                    len += bytes.len();
                }
                pool.give(part.addr);
                next = if part.options & MORE_BUFFERS == 0 { None } else { self.rx.pop() };
            }
            intake.push_scratch(len);
        }
        self.rx.release();
    }

    fn transmit(&mut self, pool: &mut FramePool, frames: &[Frame<'_>], buffers: &mut [Buffer]) -> usize {
        let mut take = |frame: &Frame<'_>, buffer: &mut Buffer| {
            let Buffer::Pool(addr) = *buffer else { return self.transmit_copy(pool, frame.sent()) };
            let is_taken = self.tx.push(Descriptor { addr, len: frame.sent().len() as u32, options: 0 });
            if is_taken {
                pool.pass(addr, self.holder);
                *buffer = Buffer::Borrowed;
            }
            is_taken
        };
        frames.iter().zip(buffers).position(|(frame, buffer)| !take(frame, buffer)).unwrap_or(frames.len())
    }

    fn flush(&mut self, pool: &mut FramePool) -> bool {
        self.tx.submit();
        let mut outstanding = self.tx.outstanding();
        while outstanding > 0 && (self.busy_poll || self.tx.needs_wakeup() || !self.is_zero_copy()) {
            let null = std::ptr::null();
            // SAFETY: with no buffer and no address, the call only takes what is in the ring.
            let result =
                unsafe { libc::sendto(self.handle.fd.as_raw_fd(), null, 0, libc::MSG_DONTWAIT, null.cast(), 0) };
            let before = std::mem::replace(&mut outstanding, self.tx.outstanding());
            if Errno::result(result) == Err(Errno::EBUSY) && outstanding < before {
                // A count with one writer, through which nothing is published.
                self.handle.refused_by_device.fetch_add(1, Ordering::Relaxed);
            }
            self.reap(pool);
            // In copy mode a call takes only so many frames. A zero-copy driver goes on by itself.
            if outstanding == before || self.is_zero_copy() {
                break;
            }
        }
        outstanding > 0
    }

    fn replenish(&mut self, pool: &mut FramePool, share: u32) {
        self.reap(pool);
        self.refill(pool, share);
    }

    /// The frames given to receive into and not taken back. The fill ring shows only some of them, since a zero-copy
    /// driver moves them on to the NIC's own ring.
    #[inline]
    fn lent(&self) -> u32 {
        self.fill.position().wrapping_sub(self.rx.position())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.handle.as_fd())
    }
}
