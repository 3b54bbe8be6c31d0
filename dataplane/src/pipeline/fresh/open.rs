//! Makes the flows that have been decided, and forwards their first frames.

use super::{Decided, to_wire};
use crate::address::Tuple;
use crate::conntrack::{Direction, Entry, Meta, Signal};
use crate::counters::Counters;
use crate::cpu::Cpu;
use crate::hint::{expect, usually};
use crate::nat::Tries;
use crate::packet::ETHERNET_LEN;
use crate::packet::plain::{Deltas, Plain, WireTuple};
use crate::pipeline::judge::ordinary_flags;
use crate::pipeline::{Context, Fate, Frame};
use crate::verdict::Verdict;

/// The flows that are fetched for together.
const GROUP: usize = 4;
/// How many flows ahead the buckets are fetched, and how many ahead it is seen whether a port is taken.
const FETCH_LEAD: usize = 4 * GROUP;
const CHECK_LEAD: usize = 2 * GROUP;

pub(super) struct Opener<'a, const V6: bool, const TCP: bool> {
    context: Context<'a>,
    counters: &'a Counters,
}

impl<'a, const V6: bool, const TCP: bool> Opener<'a, V6, TCP> {
    #[inline(always)]
    pub fn new(context: &Context<'a>, counters: &'a Counters) -> Self {
        Self { context: *context, counters }
    }

    /// Makes the fetches that no earlier flow will make.
    #[inline(always)]
    pub fn begin(&self, decided: &[Decided<'_>]) {
        decided.iter().take(FETCH_LEAD + GROUP).for_each(|flow| self.fetch(flow.hashes[1]));
    }

    /// Opens the flows from `next` on while they are those of the frames from `at` on. Returns the first frame left.
    #[inline(always)]
    pub fn open_from(
        &self,
        cpu: Cpu,
        decided: &[Decided<'_>],
        next: &mut usize,
        frames: &mut [Frame<'_>],
        at: usize,
    ) -> usize {
        let (first, frames) = (*next, frames.get_mut(at..).unwrap_or_default());
        let decided = decided.get(first..).unwrap_or_default();
        let (opened, tried) = cpu.run(
            self,
            #[inline(always)]
            move |_, this| {
                let mut count = 0;
                for (flow, frame) in decided.iter().zip(frames) {
                    let Some(()) = expect(usize::from(flow.position) == at + count) else { break };
                    if (first + count) % GROUP == 0 {
                        this.look_ahead(decided, count);
                    }
                    let Some(()) = usually(this.open(flow, frame)) else { return (count, count + 1) };
                    count += 1;
                }
                (count, count)
            },
        );
        *next += tried;
        at + opened
    }

    #[inline(always)]
    fn fetch(&self, hash: u64) {
        self.context.flows.index.prefetch_home_of(hash);
    }

    #[inline(always)]
    fn look_ahead(&self, decided: &[Decided<'_>], at: usize) {
        let group = |lead: usize| decided.get(at + lead..).and_then(<[_]>::first_chunk::<GROUP>);
        if let Some(flows) = group(FETCH_LEAD) {
            flows.iter().for_each(|flow| flow.hashes.into_iter().for_each(|hash| self.fetch(hash)));
        }
        if let Some(flows) = group(CHECK_LEAD) {
            for flow in flows {
                if self.context.flows.index.may_have_tag(flow.hashes[1]) {
                    self.fetch_retries(flow);
                }
            }
        }
    }

    /// The reply tuples of a flow's later tries, each with its hash.
    #[inline(always)]
    fn retries(&self, flow: &Decided<'_>) -> impl Iterator<Item = (WireTuple, u64)> {
        let Context { tables, flows, .. } = &self.context;
        let first = Tuple::from_wire(&flow.reply, V6, Plain::<V6, TCP>::PROTOCOL);
        let replies = (1..Tries::COUNT).filter_map(move |attempt| flow.snat?.reply(&tables.ports, attempt, &first));
        replies.map(to_wire::<V6>).map(move |reply| (reply, flows.key.hash_wire(&reply, V6, first.protocol)))
    }

    #[cold]
    #[inline(never)]
    fn fetch_retries(&self, flow: &Decided<'_>) {
        self.retries(flow).take(2).for_each(|(_, hash)| self.fetch(hash));
    }

    #[cold]
    #[inline(never)]
    fn free_reply(&self, flow: &Decided<'_>) -> Option<(WireTuple, u64)> {
        let mut tries = [(flow.reply, flow.hashes[1])].into_iter().chain(self.retries(flow));
        tries.find(|&(_, hash)| !self.context.flows.index.has_tag(hash))
    }

    /// `None` leaves the frame as it was.
    #[inline(always)]
    fn open(&self, flow: &Decided<'_>, frame: &mut Frame<'_>) -> Option<()> {
        let Context { tables, flows, now } = &self.context;
        let (forward, ip_len) = (Plain::<V6, TCP>::tuple(frame.bytes)?, Plain::<V6, TCP>::ip_len(frame.bytes));
        let hop = tables.network.hops.get(usize::from(flow.shortcut.hop().0)).filter(|hop| ip_len <= hop.mtu.into())?;
        let signal = Plain::<V6, TCP>::tcp(frame.bytes, ip_len).map_or(Signal::Datagram, Signal::Tcp);
        let (phase, marks) = signal.start(flow.snat.is_none())?;
        // An earlier frame of this batch may have made the flow, or taken or freed a port.
        let (mut reply, mut hashes) = (flow.reply, flow.hashes);
        let mut vacancies = [flows.index.vacancy(hashes[0]), flows.index.vacancy(hashes[1])];
        expect(vacancies[0].is_some() || !flows.index.has_tag(hashes[0]))?;
        if vacancies[1].is_none() {
            (reply, hashes[1]) = self.free_reply(flow)?;
            vacancies[1] = flows.index.vacancy(hashes[1]);
        }

        let tuple = Tuple::from_wire(&forward, V6, Plain::<V6, TCP>::PROTOCOL);
        // Saying that it has no others spares the tests for them.
        let meta = Meta::new(V6, tuple.protocol, phase, ordinary_flags(flow.flags), *now);
        let id = flows.claim(&tuple, meta, *now, tables.lifetimes())?;
        let (entry, meter) = (Entry { id, meta, wires: [forward, reply], hashes }, flow.shortcut.meter());
        flows.link(&entry, vacancies, V6, marks, *now, flow.shortcut).ok()?;
        self.counters.record_flow(frame.arrival.link, meter);

        Plain::<V6, TCP>::translate(frame.bytes, hop.macs, &reply.reversed(V6), Deltas::between(&forward, &reply, V6));
        if signal.opens() && tables.policy.mss_clamp {
            let came_by = tables.network.link(frame.arrival.link).map_or(u16::MAX, |link| link.mtu);
            Plain::<V6, TCP>::clamp_mss(frame.bytes, ip_len, came_by.min(hop.mtu));
        }
        let account = Counters::account(meter, Direction::Forward);
        frame.fate = Fate::in_place(Verdict::Forwarded, hop.outlet, ETHERNET_LEN + ip_len, account);
        Some(())
    }
}
