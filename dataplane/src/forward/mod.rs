//! Takes a batch of frames through the decisions, and rewrites them.
//!
//! `lookahead` finds the flows of a batch's plain packets. `fast` forwards those that have a shortcut, and `opening` those
//! that start ordinary flows. Every other packet takes the general path: it is parsed in full, waits in `reassembly` if
//! it is a fragment, is decided singly, and is rewritten or answered by `deliver`.

mod deliver;
mod fast;
mod limiter;
mod lookahead;
mod opening;
mod outbox;
mod reassembly;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use outbox::Outbox;
pub use reassembly::Abandoned;

use self::deliver::{Datagram, Delivery};
use self::fast::Fast;
use self::limiter::Limiter;
use self::lookahead::Lookahead;
use self::opening::Openings;
use self::reassembly::Reassembly;
use crate::carried::Holds;
use crate::clock::Tick;
use crate::conntrack::FlowTable;
use crate::counters::Counters;
use crate::cpu::Cpu;
use crate::decide::{Context, Counting, Decider};
use crate::frame::{Frame, MAX_BATCH, Outcome};
use crate::packet::{Packet, rewrite};
use crate::tables::Tables;
use crate::verdict::Verdict;

/// One worker's pipeline. After `new` it never allocates.
pub struct Pipeline {
    pub(crate) cpu: Cpu,
    table: Arc<FlowTable>,
    counters: Arc<Counters>,
    lookahead: Box<Lookahead>,
    outbox: Outbox,
    limiter: Limiter,
    reassembly: Reassembly,
}

/// The general path: all that a packet may touch when it is not plain, or its flow is not settled.
struct General<'a> {
    context: &'a Context<'a>,
    counters: &'a Counters,
    outbox: &'a mut Outbox,
    limiter: &'a mut Limiter,
}

impl Pipeline {
    pub fn new(table: Arc<FlowTable>) -> Self {
        Self {
            cpu: Cpu::detect(),
            table,
            counters: Arc::new(Counters::new()),
            lookahead: Box::default(),
            outbox: Outbox::new(),
            limiter: Limiter::new(),
            reassembly: Reassembly::new(),
        }
    }

    /// This pipeline's counts. The caller adds each batch with `Counters::record`, once it has tried to send it.
    pub fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    /// Gives each frame its outcome, in order, with the same result as one at a time.
    ///
    /// What is to be sent for a frame is the frame itself if `Frame::outgoing` says so, else its entries in `outbox`.
    pub fn run(&mut self, tables: &Tables, now: Tick, frames: &mut [Frame<'_>]) {
        let Self { cpu, table, counters, lookahead, outbox, limiter, reassembly } = self;
        outbox.clear();
        reassembly.abandoned.clear();
        reassembly.expire(now, counters);
        let context = Context { tables, flows: table.flows(), now };
        let mut general = General { context: &context, counters, outbox, limiter };
        let fast = Fast::new(&context);
        for (part, frames) in frames.chunks_mut(MAX_BATCH).enumerate() {
            lookahead.begin(*cpu, &context.flows, frames);
            let mut openings = Openings::new(&context, counters);
            let mut at = fast.forward_from(*cpu, lookahead, frames, 0);
            while at < frames.len() {
                let opened = openings.open_from(*cpu, lookahead, frames, at);
                if opened == at {
                    general.process(reassembly, part * MAX_BATCH + at, &mut frames[at]);
                }
                at = fast.forward_from(*cpu, lookahead, frames, opened.max(at + 1));
            }
        }
    }

    /// Lets the programs carry the UDP flows of the last `MAX_BATCH` frames again. Call it once those have been sent.
    pub fn release(&self, holds: &Holds) {
        self.lookahead.datagram_hashes().for_each(|hash| holds.release(hash));
    }

    /// The frames that the last batch gave rise to: answers and fragments.
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub fn outbox_mut(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    /// The incomplete datagrams that the last batch gave up. They are counted already.
    pub fn abandoned(&self) -> &[Abandoned] {
        &self.reassembly.abandoned
    }

    /// Counts every fragment that is still held as dropped, as at the end of a capture.
    pub fn drop_held_fragments(&mut self) {
        self.reassembly.clear(&self.counters);
    }
}

impl General<'_> {
    #[inline(never)]
    fn process(&mut self, reassembly: &mut Reassembly, position: usize, frame: &mut Frame<'_>) {
        let (arrival, len) = (frame.arrival, frame.bytes.len());
        frame.outcome = match Packet::from_frame(frame.bytes) {
            None => self.delivery(position).hand_back(frame.bytes, arrival),
            Some(packet) if packet.fragment.is_some() => reassembly.take(self, position, frame, &packet),
            Some(packet) => self.settle(position, &mut Datagram { frame: frame.bytes, packet, arrival, pieces: None }),
        };
        if frame.outcome.verdict() != Verdict::Forwarded && frame.outcome.len == 0 {
            frame.outcome.len = len as u32;
        }
    }

    /// Decides about a whole datagram and carries the decision out.
    #[inline]
    fn settle(&mut self, position: usize, datagram: &mut Datagram<'_>) -> Outcome {
        let ip = rewrite::ip_of(datagram.frame);
        if datagram.arrival.is_virtual {
            rewrite::finish_checksum(ip, &datagram.packet);
        }
        let query = datagram.query();
        let mut decider = Decider::new(self.context, Counting(self.counters));
        let action = decider.decide(&query);
        let service = decider.service();
        self.delivery(position).carry_out(datagram, action, service)
    }

    #[inline]
    fn delivery(&mut self, position: usize) -> Delivery<'_> {
        Delivery { context: self.context, outbox: self.outbox, limiter: self.limiter, position }
    }
}
