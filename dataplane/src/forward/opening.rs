//! The first packets of ordinary Service flows, which a flood or a busy Service brings by the batch: has them decided
//! together, and then makes each flow and forwards its frame in its turn.

use arrayvec::ArrayVec;

use super::lookahead::Lookahead;
use crate::address::Tuple;
use crate::conntrack::{Direction, Signal};
use crate::counters::Counters;
use crate::cpu::Cpu;
use crate::decide::{Context, Decided, Stages};
use crate::frame::{Frame, MAX_BATCH, Outcome};
use crate::hint::{expect, usually};
use crate::packet::ETHERNET_LEN;
use crate::packet::plain::{Deltas, Plain, Shape, by_shape};
use crate::route::Exit;
use crate::verdict::{DropReason, Verdict};

/// The flows that are fetched for together.
const GROUP: usize = 4;
/// How many flows ahead the buckets are fetched, and how many ahead it is seen whether a port is taken.
const FETCH_LEAD: usize = 4 * GROUP;
const CHECK_LEAD: usize = 2 * GROUP;

/// The new flows of at most `MAX_BATCH` frames.
pub(super) struct Openings<'a> {
    context: &'a Context<'a>,
    counters: &'a Counters,
    /// Grouped by shape, and within that in the order of the batch.
    decided: ArrayVec<Decided<'a>, MAX_BATCH>,
    /// For each shape that has been met, the part of `decided` that is still to be opened.
    waiting: [Option<(usize, usize)>; Shape::COUNT],
}

impl<'a> Openings<'a> {
    #[inline(always)]
    pub fn new(context: &'a Context<'a>, counters: &'a Counters) -> Self {
        Self { context, counters, decided: ArrayVec::new(), waiting: [None; _] }
    }

    /// Opens flows for the frames from `at` on for as long as it can, and returns the position of the first that it cannot.
    #[inline(always)]
    pub fn open_from(&mut self, cpu: Cpu, lookahead: &mut Lookahead, frames: &mut [Frame<'_>], at: usize) -> usize {
        by_shape!(lookahead.unknown(at).0, self.open_run(cpu, lookahead, frames, at), at)
    }

    #[inline(never)]
    fn open_run<const V6: bool, const TCP: bool>(
        &mut self,
        cpu: Cpu,
        lookahead: &mut Lookahead,
        frames: &mut [Frame<'_>],
        at: usize,
    ) -> usize {
        let Self { context, counters, decided, waiting } = self;
        let (stages, flows) = (Stages::<V6, TCP>::new(context, counters), &context.flows);
        let (next, end) = waiting[Plain::<V6, TCP>::SHAPE as usize].get_or_insert_with(|| {
            let first = decided.len();
            stages.decide_from(
                cpu,
                frames,
                at,
                #[inline(always)]
                |position| {
                    lookahead.approach(flows, position);
                    let (shape, hash) = lookahead.unknown(position);
                    (shape == Plain::<V6, TCP>::SHAPE).then_some(hash)
                },
                decided,
            );
            // No earlier flow will make the fetches for these.
            let earliest = decided.iter().skip(first).take(FETCH_LEAD + GROUP);
            earliest.for_each(|flow| stages.fetch(flow));
            (first, decided.len())
        });

        let (first, frames) = (*next, frames.get_mut(at..).unwrap_or_default());
        let decided = decided.get(first..*end).unwrap_or_default();
        let (opened, tried) = cpu.run(
            &stages,
            #[inline(always)]
            move |_, stages| {
                let mut count = 0;
                for (flow, frame) in decided.iter().zip(frames) {
                    let Some(()) = expect(usize::from(flow.position) == at + count) else { break };
                    if (first + count) % GROUP == 0 {
                        look_ahead(stages, decided, count);
                    }
                    let Some(()) = usually(open(stages, flow, frame)) else { return (count, count + 1) };
                    count += 1;
                }
                (count, count)
            },
        );
        *next += tried;
        at + opened
    }
}

#[inline(always)]
fn look_ahead<const V6: bool, const TCP: bool>(stages: &Stages<'_, V6, TCP>, decided: &[Decided<'_>], at: usize) {
    let index = stages.context.flows.index;
    let group = |lead: usize| decided.get(at + lead..).and_then(<[_]>::first_chunk::<GROUP>);
    if let Some(flows) = group(FETCH_LEAD) {
        flows.iter().for_each(|flow| stages.fetch(flow));
    }
    if let Some(flows) = group(CHECK_LEAD) {
        for flow in flows {
            if index.may_have_tag(flow.hashes[1]) {
                stages.fetch_retries(flow);
            }
        }
    }
}

/// `None` leaves the frame as it was.
#[inline(always)]
fn open<const V6: bool, const TCP: bool>(
    stages: &Stages<'_, V6, TCP>,
    flow: &Decided<'_>,
    frame: &mut Frame<'_>,
) -> Option<()> {
    let (forward, ip_len) = (Plain::<V6, TCP>::tuple(frame.bytes)?, Plain::<V6, TCP>::ip_len(frame.bytes));
    let (context, id) = (&stages.context, flow.shortcut.hop());
    let hop = context.tables.network.hops.get(usize::from(id.0)).filter(|hop| ip_len <= hop.mtu.into())?;
    let signal = Plain::<V6, TCP>::tcp(frame.bytes, ip_len).map_or(Signal::Datagram, Signal::Tcp);
    let reply = match stages.commit(flow, forward, signal, frame.arrival.link, ip_len)? {
        Ok(reply) => reply,
        Err(service) => {
            frame.outcome =
                Outcome { len: frame.bytes.len() as u32, ..Outcome::dropped(DropReason::TableFull, service) };
            return Some(());
        }
    };

    Plain::<V6, TCP>::translate(frame.bytes, hop.macs, &reply.reversed(V6), Deltas::between(&forward, &reply, V6));
    let (exit, backend) = (
        Exit { hop: *hop, id: Some(id), into_kernel: false },
        Tuple::from_wire(&reply, V6, Plain::<V6, TCP>::PROTOCOL),
    );
    if signal.opens()
        && let Some(mtu) = context.mss_limit(frame.arrival, exit, backend.src)
    {
        Plain::<V6, TCP>::clamp_mss(frame.bytes, ip_len, mtu);
    }
    let counted_as = flow.shortcut.counter().directed(Direction::Forward);
    frame.outcome = Outcome::in_place(Verdict::Forwarded, hop.out_port, ETHERNET_LEN + ip_len, counted_as);
    Some(())
}
