//! One trip: frames from a port, through the pipeline, to other ports or back to the pool.

use std::sync::Arc;

use causeway_dataplane::{Frame, OutPort, Pipeline, Tables, Tick, divert_to_host_port};

use super::tap::{Sampler, Tap};
use crate::Reports;
use crate::port::{BATCH, Buffer, FramePool, Holder, Intake, LONGEST_POLLED, MAX_FRAME, Port};

/// Room for the frames of one batch that have no buffer of their own.
const SCRATCH_BYTES: usize = 4 * MAX_FRAME;
/// The most bytes that a batch can have.
const BATCH_BYTES: usize = BATCH * LONGEST_POLLED;

/// A port, with what its worker needs to know of it.
pub(super) struct Attached {
    pub port: Box<dyn Port>,
    pub holder: Holder,
    pub link: u32,
    pub kind: Kind,
    /// It may hold frames that are not flushed.
    pub has_output: bool,
}

/// What a port is on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// A link, with sockets that copy.
    Link,
    /// This queue of a link, whose NIC may write to the frames for a while after the port is closed.
    ZeroCopy(u32),
    HostPort,
    /// A DPDK device. It has to be polled, and brings others' packets too.
    Device,
}

/// Where a batch comes from.
pub(super) enum Source<'a> {
    /// The port at this place.
    Port(usize),
    /// The packets that were waiting for these reports.
    Firewall(&'a mut Reports),
}

pub(super) struct Batch {
    /// It is empty between trips, and here only for its allocation.
    frames: Vec<Frame<'static>>,
    /// One for each frame.
    buffers: Vec<Buffer>,
    scratch: Box<[u8]>,
    sampler: Sampler,
}

/// Takes the vector's allocation for items of the same size that borrow from elsewhere.
fn recycle<T, U>(items: &mut Vec<T>) -> Vec<U> {
    items.clear();
    std::mem::take(items).into_iter().map_while(|_| None).collect()
}

impl Batch {
    pub fn new(worker: usize) -> Self {
        Self {
            frames: Vec::with_capacity(BATCH),
            buffers: Vec::with_capacity(BATCH),
            scratch: vec![0; SCRATCH_BYTES].into(),
            sampler: Sampler::new(worker, BATCH_BYTES),
        }
    }

    /// Lets time pass in the pipeline while no packet comes.
    pub fn idle(&self, pipeline: &mut Pipeline, tables: &Tables, taps: &[Arc<Tap>], now: Tick) {
        pipeline.run(tables, now, &mut []);
        self.sampler.offer_abandoned(taps, tables, pipeline.abandoned());
    }

    /// Handles what waits at the source, and returns how many packets that was. The caller flushes the ports.
    #[expect(clippy::too_many_arguments, reason = "they are all of a worker, borrowed apart")]
    pub fn forward(
        &mut self,
        from: Source<'_>,
        ports: &mut [Attached],
        pool: &mut FramePool,
        pipeline: &mut Pipeline,
        tables: &Tables,
        taps: &[Arc<Tap>],
        now: Tick,
    ) -> usize {
        let (mut frames, buffers, scratch) = (recycle(&mut self.frames), &mut self.buffers, &mut *self.scratch);
        let mut origin = usize::MAX;
        match from {
            Source::Port(at) => {
                if let Some(source) = ports.get_mut(at) {
                    origin = at;
                    let arrival = match source.kind {
                        Kind::Device => tables.device_arrival(source.link),
                        _ => tables.wire_arrival(source.link),
                    };
                    source.port.receive(pool, &mut Intake { frames: &mut frames, buffers, scratch, arrival });
                    if source.kind == Kind::HostPort {
                        frames.iter_mut().for_each(|frame| frame.arrival = tables.host_port_arrival(frame.bytes));
                    }
                }
            }
            Source::Firewall(reports) => {
                let mut intake = Intake { frames: &mut frames, buffers, scratch, arrival: tables.wire_arrival(0) };
                while let Some(report) = intake.has_room().then(|| reports.take()).flatten() {
                    if let Some((len, arrival)) = pipeline.release_permitted(report, intake.scratch) {
                        intake.arrival = arrival;
                        intake.push_scratch(len);
                    }
                }
            }
        }
        if !taps.is_empty() {
            self.sampler.remember(&frames);
        }
        pipeline.run(tables, now, &mut frames);

        // A socket sends only when it is flushed, so its frames stay ours to read. DPDK must send copies for that.
        let sends_copies = !taps.is_empty() && matches!(buffers.first(), Some(Buffer::Mbuf(_)));
        let mut sender = Sender { ports, pool, tables };
        let (mut emitted, mut at) = (pipeline.outbox_mut().iter_mut().peekable(), 0);
        while let Some(rest @ [_, ..]) = frames.get_mut(at..) {
            let len = emitted.peek().map_or(rest.len(), |&(cause, ..)| cause.saturating_sub(at) + 1).min(rest.len());
            let len = Frame::run_len(&rest[..len]);
            let (run, buffers) = (&mut rest[..len], buffers.get_mut(at..at + len).unwrap_or_default());
            at += len;
            match run[0].outgoing() {
                Some((out_port, _)) if sends_copies => {
                    run.chunks_mut(1).for_each(|one| sender.send(out_port, one, &mut [Buffer::Borrowed]))
                }
                Some((out_port, _)) => sender.send(out_port, run, buffers),
                None if run[0].outcome.is_unclaimed() => sender.pass_up(origin, run),
                None => {}
            }
            // Once a piece of a datagram is refused, the others are of no use.
            let (cause, mut has_failed) = (&mut run[len - 1], false);
            while let Some((_, out_port, bytes)) = emitted.next_if(|&(cause, ..)| cause + 1 == at) {
                let mut piece = [Frame::emitted(bytes, cause.arrival, out_port)];
                if !has_failed {
                    sender.send(out_port, &mut piece, &mut [Buffer::Borrowed]);
                    has_failed = piece[0].outgoing().is_none();
                }
            }
            if has_failed {
                cause.outcome.fail_to_send();
            }
        }
        drop(emitted);

        pipeline.counters().record(&frames);
        if !taps.is_empty() {
            self.sampler.offer_abandoned(taps, tables, pipeline.abandoned());
            self.sampler.offer(taps, tables, &frames, pipeline.outbox());
        }
        let count = frames.len();
        self.frames = recycle(&mut frames);
        self.buffers.drain(..).for_each(|unsent| unsent.free(pool));
        count
    }
}

/// Hands frames to the ports that lead where they are to go.
struct Sender<'s> {
    ports: &'s mut [Attached],
    pool: &'s mut FramePool,
    tables: &'s Tables,
}

impl Sender<'_> {
    /// Gives each frame that cannot be sent that outcome. Its buffer stays in `buffers`.
    fn send(&mut self, out_port: OutPort, mut frames: &mut [Frame<'_>], mut buffers: &mut [Buffer]) {
        let link = self.tables.link_index(out_port.link()).filter(|_| !out_port.is_host_port());
        let own = self.ports.iter().position(|port| Some(port.link) == link);
        if let (None, Some(link)) = (own, link) {
            frames.iter_mut().for_each(|frame| divert_to_host_port(frame.bytes, link));
        }
        // A packet socket on the host port comes after the AF_XDP socket that it stands in for.
        let at = own.or_else(|| self.ports.iter().rposition(|port| port.kind == Kind::HostPort));
        let (mut target, mut is_stuck) = (at.and_then(|at| self.ports.get_mut(at)), false);
        while !frames.is_empty() {
            let taken = target.as_mut().filter(|_| !is_stuck).map_or(0, |target| {
                target.has_output = true;
                let taken = target.port.transmit(self.pool, frames, buffers);
                // A socket may take the frames behind one that is too long. A device's ring is simply full.
                is_stuck = target.kind == Kind::Device;
                taken
            });
            let Some([refused, behind @ ..]) = frames.get_mut(taken..) else { return };
            refused.outcome.fail_to_send();
            (frames, buffers) = (behind, buffers.get_mut(taken + 1..).unwrap_or_default());
        }
    }

    fn pass_up(&mut self, origin: usize, frames: &[Frame<'_>]) {
        if let Some(source) = self.ports.get_mut(origin) {
            frames.iter().for_each(|frame| source.port.pass_up(frame.bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recycling_keeps_the_allocation() {
        let mut frames = Batch::new(0).frames;
        let start = frames.as_ptr();
        let frames: Vec<Frame<'_>> = recycle(&mut frames);
        assert_eq!((frames.as_ptr(), frames.capacity()), (start, BATCH));
    }
}
