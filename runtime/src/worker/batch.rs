//! One trip: frames from a receive ring, through the pipeline, to the transmit rings or back to the pool.
#![allow(unsafe_code)]

use std::sync::Arc;

use causeway_dataplane::{ETHERNET_LEN, Frame, Outlet, Pipeline, Tables, Tick, divert_to_host_port, prefetch};

use super::tap::{Sampler, Tap};
use super::thread::Port;
use crate::xsk::{Descriptor, FramePool, FrameSize, MORE_BUFFERS};

/// The most packets in a batch. Frames lie a power of two apart, so many more would evict each other from the cache.
pub(super) const BATCH: usize = 64;
/// The longest frame that the host port carries.
const MAX_FRAME: usize = 66 << 10;
/// Room for the packets of one batch that came in several buffers, or by a packet socket.
const JOINED_BYTES: usize = 4 * MAX_FRAME;
/// How a frame for the workers starts: see the dataplane's `packet/label.rs`.
const LABEL: u8 = 0x02;
/// The most bytes that a batch can have.
pub(super) const BATCH_BYTES: usize = BATCH * FrameSize::Large.bytes() + JOINED_BYTES;

pub(super) struct Batch {
    /// Empty between trips; it is here only for its allocation.
    spare: Vec<Frame<'static>>,
    /// Each frame's address in the pool; `None` for one that was joined in `joined`.
    addresses: Vec<Option<u64>>,
    joined: Box<[u8]>,
    sampler: Sampler,
}

/// Empties the vector and frees it of its borrows, keeping its allocation.
fn recycle<'a>(mut frames: Vec<Frame<'_>>) -> Vec<Frame<'a>> {
    frames.clear();
    frames.into_iter().map_while(|_| None).collect()
}

impl Batch {
    pub fn new(worker: usize) -> Self {
        let (spare, addresses) = (Vec::with_capacity(BATCH), Vec::with_capacity(BATCH));
        Self { spare, addresses, joined: vec![0; JOINED_BYTES].into(), sampler: Sampler::new(worker) }
    }

    /// Lets time pass in the pipeline while no packet comes.
    pub fn idle(&self, pipeline: &mut Pipeline, tables: &Tables, taps: &[Arc<Tap>], now: Tick) {
        pipeline.run(tables, now, &mut []);
        self.sampler.offer_abandoned(taps, tables, pipeline.abandoned());
    }

    /// Handles what waits on `ports[from]`, and returns how many packets that was. The caller flushes the ports.
    #[expect(clippy::too_many_arguments, reason = "they are all of a worker, borrowed apart")]
    pub fn forward(
        &mut self,
        from: usize,
        ports: &mut [Port],
        pool: &mut FramePool,
        pipeline: &mut Pipeline,
        tables: &Tables,
        taps: &[Arc<Tap>],
        now: Tick,
    ) -> usize {
        let Some(port) = ports.get_mut(from) else { return 0 };
        let mut frames = recycle(std::mem::take(&mut self.spare));
        receive(port, pool, tables, &mut self.joined, &mut frames, &mut self.addresses);
        if !taps.is_empty() {
            self.sampler.remember(&frames);
        }
        pipeline.run(tables, now, &mut frames);

        // The rings are submitted only when the ports are flushed, so the frames stay ours to read until this returns.
        let mut sender = Sender { ports, pool, tables, last: None };
        let mut emitted = pipeline.outbox().iter().peekable();
        for (position, (frame, address)) in frames.iter_mut().zip(&mut self.addresses).enumerate() {
            let mut sent =
                frame.outgoing().is_none_or(|(outlet, len)| sender.send_own(frame.bytes, len, address, outlet));
            while let Some((_, outlet, bytes)) = emitted.next_if(|&(cause, ..)| cause == position) {
                sent = sent && sender.send_copy(bytes, outlet);
            }
            if !sent {
                frame.fate.fail_to_send();
            }
        }
        pipeline.counters().record(&frames);
        if !taps.is_empty() {
            self.sampler.offer_abandoned(taps, tables, pipeline.abandoned());
            self.sampler.offer(taps, tables, &frames, pipeline.outbox());
        }

        let count = frames.len();
        self.spare = recycle(frames);
        self.addresses.drain(..).flatten().for_each(|unsent| pool.give(unsent));
        count
    }
}

fn receive<'a>(
    port: &mut Port,
    pool: &mut FramePool,
    tables: &Tables,
    mut joined: &'a mut [u8],
    frames: &mut Vec<Frame<'a>>,
    addresses: &mut Vec<Option<u64>>,
) {
    let (ring, wire) = (&mut port.socket.rx, tables.wire_arrival(port.link));
    while frames.len() < BATCH && joined.len() >= MAX_FRAME {
        let Some(first) = ring.pop() else { break };
        let (bytes, address) = if first.options & MORE_BUFFERS == 0 {
            // SAFETY: the kernel has just handed the frame over. `forward` drops the slice before the frame is freed or
            // its ring submitted.
            (unsafe { pool.bytes(first.addr, first.len as usize) }, Some(first.addr))
        } else {
            // The kernel publishes all the buffers of a packet at once.
            let (mut len, mut next) = (0, Some(first));
            while let Some(part) = next {
                // SAFETY: the kernel has just handed the frame over, and the slice ends before the frame is freed.
                let bytes = unsafe { pool.bytes(part.addr, part.len as usize) };
                if let Some(place) = joined.get_mut(len..len + bytes.len()) {
                    place.copy_from_slice(bytes);
                    len += bytes.len();
                }
                pool.give(part.addr);
                next = if part.options & MORE_BUFFERS == 0 { None } else { ring.pop() };
            }
            (joined.split_off_mut(..len).unwrap_or_default(), None)
        };
        prefetch(bytes.as_ptr());
        let arrival = if port.is_host_port { tables.host_port_arrival(bytes) } else { wire };
        frames.push(Frame::new(bytes, arrival));
        addresses.push(address);
    }
    ring.release();
    while let Some(socket) = port.bypass.as_ref().filter(|_| frames.len() < BATCH && joined.len() >= MAX_FRAME)
        && let Some(len) = socket.receive(joined)
    {
        // It also sees what others send on the link.
        if joined.first() == Some(&LABEL) {
            let bytes = joined.split_off_mut(..len).unwrap_or_default();
            let arrival = tables.host_port_arrival(bytes);
            frames.push(Frame::new(bytes, arrival));
            addresses.push(None);
        }
    }
}

/// The port for an outlet and, if that is the host port only because this worker has no socket on the link, the link.
type Way = (usize, Option<u32>);

struct Sender<'a> {
    ports: &'a mut [Port],
    pool: &'a mut FramePool,
    tables: &'a Tables,
    last: Option<(Outlet, Way)>,
}

impl Sender<'_> {
    #[inline]
    fn way(&mut self, outlet: Outlet) -> Option<Way> {
        if self.last.is_none_or(|(last, _)| last != outlet) {
            let link = self.tables.link_index(outlet.link()).filter(|_| !outlet.is_host_port());
            let own = self.ports.iter().position(|port| Some(port.link) == link).map(|at| (at, None));
            let way = own.or_else(|| Some((self.ports.iter().position(|port| port.is_host_port)?, link)))?;
            self.last = Some((outlet, way));
        }
        self.last.map(|(_, way)| way)
    }

    /// Sends a frame that was received. If it goes as it lies, its address is taken.
    #[inline]
    fn send_own(&mut self, bytes: &mut [u8], len: usize, address: &mut Option<u64>, outlet: Outlet) -> bool {
        let whole = bytes.get(..len).unwrap_or_default();
        let Some((at, diverted)) = self.way(outlet) else { return false };
        let Some(port) = self.ports.get_mut(at) else { return false };
        let (Some(addr), None) = (*address, &port.bypass) else { return self.send_copy(whole, outlet) };
        if let Some(link) = diverted {
            divert_to_host_port(bytes, link);
        }
        let sent = port.socket.tx.push(Descriptor { addr, len: len as u32, options: 0 });
        if sent {
            self.pool.pass(addr, port.socket.holder);
            (*address, port.has_output) = (None, true);
        }
        sent
    }

    /// Sends a copy, in as many buffers as it takes, or sends nothing.
    fn send_copy(&mut self, bytes: &[u8], outlet: Outlet) -> bool {
        let Some((at, diverted)) = self.way(outlet) else { return false };
        let Some(port) = self.ports.get_mut(at) else { return false };
        if let Some(socket) = &port.bypass {
            let Some((&(mut header), packet)) = bytes.split_first_chunk::<ETHERNET_LEN>() else { return false };
            diverted.into_iter().for_each(|link| divert_to_host_port(&mut header, link));
            return socket.send(&header, packet);
        }
        let frame_bytes = self.pool.frame_bytes();
        let count = bytes.len().div_ceil(frame_bytes);
        if self.pool.free_count() < count || !port.socket.tx.has_room(count as u32) {
            return false;
        }
        for (part, number) in bytes.chunks(frame_bytes).zip(1..) {
            let Some(addr) = self.pool.store(part, port.socket.holder) else { return false };
            if let Some(link) = diverted.filter(|_| number == 1) {
                // SAFETY: the frame was free until just now, and is in no ring until the push below.
                divert_to_host_port(unsafe { self.pool.bytes(addr, part.len()) }, link);
            }
            let options = if number < count { MORE_BUFFERS } else { 0 };
            port.socket.tx.push(Descriptor { addr, len: part.len() as u32, options });
        }
        port.has_output = true;
        true
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn recycling_keeps_the_allocation() {
        let frames = Vec::with_capacity(super::BATCH);
        let start = frames.as_ptr();
        let recycled = super::recycle(frames);
        assert_eq!((recycled.as_ptr(), recycled.capacity()), (start, super::BATCH));
    }
}
