//! One trip: frames from a port, through the pipeline, to other ports or back to the pool.

use std::sync::Arc;

use causeway_dataplane::{Frame, OutPort, Pipeline, Tables, Tick, divert_to_host_port};

use super::tap::{Sampler, Tap};
use crate::Reports;
use crate::port::{BATCH, Buffer, FramePool, Holder, Intake, LONGEST_POLLED, MAX_FRAME, Outgoing, Port};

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
    /// These two are empty between trips, and here only for their allocations.
    frames: Vec<Frame<'static>>,
    run: Vec<Outgoing<'static>>,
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
            run: Vec::with_capacity(BATCH),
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
        let may_give = |buffer: &&mut Buffer| taps.is_empty() || !matches!(buffer, Buffer::Mbuf(_));
        let (run, failed) = (recycle(&mut self.run), [false; BATCH]);
        let mut sender = Sender { ports, pool, tables, buffers, run, last: None, failed };
        let mut emitted = pipeline.outbox_mut().iter_mut().peekable();
        for (position, frame) in frames.iter_mut().enumerate() {
            if let Some((out_port, len)) = frame.outgoing() {
                let buffer = sender.buffers.get_mut(position).filter(may_give).map(std::mem::take).unwrap_or_default();
                sender.add(position, out_port, frame.bytes.get_mut(..len).unwrap_or_default(), buffer);
            } else if frame.outcome.is_unclaimed()
                && let Some((source, buffer)) = sender.ports.get_mut(origin).zip(sender.buffers.get(position))
            {
                source.port.pass_up(frame.bytes, buffer);
            }
            while let Some((_, out_port, bytes)) = emitted.next_if(|&(cause, ..)| cause == position) {
                sender.add(position, out_port, bytes, Buffer::Borrowed);
            }
        }
        drop(emitted);
        sender.transmit();
        let (failed, mut run) = (sender.failed, sender.run);
        self.run = recycle(&mut run);
        drop(run);
        frames.iter_mut().zip(failed).filter(|(_, failed)| *failed).for_each(|(frame, _)| frame.outcome.fail_to_send());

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

/// How frames for an `OutPort` leave.
#[derive(Clone, Copy)]
struct Way {
    out_port: OutPort,
    /// `None` if this worker has no port that leads there.
    port: Option<usize>,
    /// Their link, if they go by the host port only because this worker has no port on it.
    diverted: Option<u32>,
}

/// Gathers neighbouring frames that leave by one port, and hands them to it together.
struct Sender<'s, 'f> {
    ports: &'s mut [Attached],
    pool: &'s mut FramePool,
    tables: &'s Tables,
    /// Takes back the buffers that no port took.
    buffers: &'s mut Vec<Buffer>,
    run: Vec<Outgoing<'f>>,
    /// The way of the run's last frame.
    last: Option<Way>,
    /// By position: the frame, or one that it gave rise to, could not be sent.
    failed: [bool; BATCH],
}

impl<'f> Sender<'_, 'f> {
    fn way(&self, out_port: OutPort) -> Way {
        let link = self.tables.link_index(out_port.link()).filter(|_| !out_port.is_host_port());
        match self.ports.iter().position(|port| Some(port.link) == link) {
            // A packet socket on the host port comes after the AF_XDP socket that it stands in for.
            None => {
                Way { out_port, port: self.ports.iter().rposition(|port| port.kind == Kind::HostPort), diverted: link }
            }
            port => Way { out_port, port, diverted: None },
        }
    }

    #[inline]
    fn add(&mut self, cause: usize, out_port: OutPort, bytes: &'f mut [u8], buffer: Buffer) {
        let way = self.last.filter(|last| last.out_port == out_port).unwrap_or_else(|| self.way(out_port));
        if self.run.len() == BATCH || self.last.is_some_and(|last| last.port != way.port) {
            self.transmit();
        }
        self.last = Some(way);
        if let Some(link) = way.diverted {
            divert_to_host_port(bytes, link);
        }
        self.run.push(Outgoing { bytes, buffer, cause });
    }

    fn transmit(&mut self) {
        let mut target = self.last.and_then(|last| self.ports.get_mut(last.port?));
        let mut rest = self.run.as_mut_slice();
        while !rest.is_empty() {
            let taken = target.as_mut().map_or(0, |target| {
                target.has_output = true;
                target.port.transmit(self.pool, rest)
            });
            // The frames behind one that is refused may still be taken, unless they are pieces of its datagram.
            let Some([refused, behind @ ..]) = rest.get_mut(taken..) else { break };
            self.failed[refused.cause % BATCH] = true;
            let pieces = behind.iter().take_while(|frame| frame.cause == refused.cause).count();
            rest = behind.get_mut(pieces..).unwrap_or_default();
        }
        for Outgoing { buffer, cause, .. } in self.run.drain(..) {
            if let (Buffer::Pool(_) | Buffer::Mbuf(_), Some(place)) = (&buffer, self.buffers.get_mut(cause)) {
                *place = buffer;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recycling_keeps_the_allocation() {
        let Batch { mut frames, mut run, .. } = Batch::new(0);
        let starts = (frames.as_ptr(), run.as_ptr());
        let (frames, run): (Vec<Frame<'_>>, Vec<Outgoing<'_>>) = (recycle(&mut frames), recycle(&mut run));
        assert_eq!(((frames.as_ptr(), run.as_ptr()), frames.capacity(), run.capacity()), (starts, BATCH, BATCH));
    }
}
