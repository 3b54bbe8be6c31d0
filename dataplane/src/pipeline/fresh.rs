//! The first packets of ordinary Service flows, which a flood or a busy Service brings by the batch.
//!
//! The decisions are the judge's own, taken in stages that each fetch what the next will read. Whatever is refused, or
//! is at all unusual, is left untouched for the general path, which comes to the same decisions one packet at a time.

use arrayvec::ArrayVec;

use super::fast::{Miss, by_shape, usually};
use super::judge::{Judge, Silent, Sources, opening_flags};
use super::{Context, Fate, Frame, MAX_BATCH};
use crate::acl::Client;
use crate::address::{Addr, Tuple};
use crate::conntrack::{Direction, Entry, Flags, Meta, Shortcut, Signal};
use crate::counters::Counters;
use crate::lb::{self, Backend};
use crate::nat::Tries;
use crate::packet::ETHERNET_LEN;
use crate::packet::plain::{Deltas, Plain, Shape, WireTuple};
use crate::prefetch::prefetch;
use crate::route::Arrival;
use crate::spec::Scheme;
use crate::tables::{Frontend, Readiness};
use crate::verdict::Verdict;

/// A frame on its way through the stages.
struct Candidate<'a> {
    miss: &'a Miss,
    wire: WireTuple,
    arrival: Arrival,
    frontend: &'a Frontend,
    scheme: Scheme,
    maglev_slot: Option<&'a u16>,
    backend: Option<&'a Backend>,
}

/// A flow that is decided but for its SNAT port.
struct Decided<'a> {
    position: u32,
    flags: Flags,
    shortcut: Shortcut,
    backend: &'a Backend,
    /// `None` if the source is kept.
    snat: Option<Tries<'a>>,
    /// Of the forward tuple, and of the first reply tuple to try.
    hashes: [u64; 2],
}

pub(super) struct Fresh<'a> {
    context: &'a Context<'a>,
    counters: &'a Counters,
    /// Grouped by shape, and within that in the order of the batch.
    decided: ArrayVec<Decided<'a>, MAX_BATCH>,
    /// For each shape, the position in `decided` that `open` has come to.
    next: [usize; 5],
}

#[inline(always)]
fn tuple_of<const V6: bool, const TCP: bool>(frame: &Frame<'_>) -> Option<Tuple> {
    let tuple = Tuple::from_wire(&Plain::<V6, TCP>::tuple(frame.bytes)?, V6, Plain::<V6, TCP>::PROTOCOL);
    (tuple.src.is_v6() == V6 && tuple.dst.is_v6() == V6).then_some(tuple)
}

/// The address again, in a form from which the compiler can tell its family.
#[inline(always)]
fn of_family<const V6: bool>(address: Addr) -> Addr {
    if V6 { address } else { Addr::v4(address.0 as u32) }
}

impl<'a> Fresh<'a> {
    #[inline(always)]
    pub fn new(context: &'a Context<'a>, counters: &'a Counters) -> Self {
        Self { context, counters, decided: ArrayVec::new(), next: [0; 5] }
    }

    #[inline(always)]
    fn judge(&self) -> Judge<'a, Silent<'a>> {
        Judge::new(self.context, Silent(self.counters))
    }

    /// Decides what it can about the frames that have no flow, and changes nothing.
    #[inline(never)]
    pub fn prepare(&mut self, frames: &[Frame<'_>], misses: &'a [Miss]) {
        if self.context.tables.halted || self.context.tables.readiness == Readiness::Starting {
            return;
        }
        // One shape at a time keeps every offset a constant. `open` takes the shapes in the order of the batch again.
        for shape in [Shape::Udp4, Shape::Tcp4, Shape::Udp6, Shape::Tcp6] {
            self.next[shape as usize] = self.decided.len();
            if misses.iter().any(|miss| miss.shape == shape) {
                by_shape!(shape, self.prepare_shape(frames, misses), ());
            }
        }
    }

    #[inline(never)]
    fn prepare_shape<const V6: bool, const TCP: bool>(&mut self, frames: &[Frame<'_>], misses: &'a [Miss]) {
        let mut candidates = ArrayVec::<_, MAX_BATCH>::new();
        let own = || {
            let own = misses.iter().filter(|miss| miss.shape == Plain::<V6, TCP>::SHAPE);
            own.filter_map(|miss| Some((miss, frames.get(miss.position as usize)?)))
        };
        for tuple in own().filter_map(|(_, frame)| tuple_of::<V6, TCP>(frame)) {
            self.context.tables.prefetch_frontend(&tuple);
        }
        for (miss, frame) in own() {
            if let Some(candidate) = usually(self.find_frontend::<V6, TCP>(frame, miss)) {
                candidates.try_push(candidate).ok();
            }
        }
        for candidate in &mut candidates {
            candidate.maglev_slot = usually(self.find_slot::<V6, TCP>(candidate));
        }
        for candidate in &mut candidates {
            candidate.backend = usually(Self::find_backend::<V6, TCP>(candidate));
        }
        let first = self.decided.len();
        for candidate in &candidates {
            usually(self.decide::<V6, TCP>(candidate));
        }
        let (flows, protocol) = (&self.context.flows, Plain::<V6, TCP>::PROTOCOL);
        for decided in self.decided.iter().skip(first).filter(|decided| flows.index.has_tag(decided.hashes[1])) {
            let tries = decided.snat.iter().flat_map(|tries| (1..Tries::COUNT).map(move |attempt| (tries, attempt)));
            let backend = (of_family::<V6>(decided.backend.address), decided.backend.port);
            for reply in tries.take(2).filter_map(|(tries, attempt)| tries.reply(attempt, backend, protocol)) {
                flows.index.prefetch(flows.key.hash(&reply));
            }
        }
    }

    #[inline(always)]
    fn find_frontend<const V6: bool, const TCP: bool>(
        &self,
        frame: &Frame<'_>,
        miss: &'a Miss,
    ) -> Option<Candidate<'a>> {
        let (arrival, tuple) = (frame.arrival, tuple_of::<V6, TCP>(frame)?);
        arrival.ticket()?;
        let frontend = self.context.tables.frontend(&tuple)?;
        frontend.port.prefetch();
        let scheme = self.judge().vouch_for(tuple.src, arrival.link).ok()?.scheme;
        Some(Candidate { miss, wire: tuple.to_wire(), arrival, frontend, scheme, maglev_slot: None, backend: None })
    }

    #[inline(always)]
    fn find_slot<const V6: bool, const TCP: bool>(&self, candidate: &Candidate<'a>) -> Option<&'a u16> {
        let ((tuple, client), port) = (candidate.ends::<V6, TCP>(), &*candidate.frontend.port);
        let set = self.judge().backend_set(&tuple, candidate.frontend, &client);
        let slot = port.maglev[set as usize].slot(lb::flow_hash(&tuple)).filter(|_| port.stickiness.is_none())?;
        prefetch(slot);
        port.access.prefetch_summary(tuple.src);
        Some(slot)
    }

    #[inline(always)]
    fn find_backend<const V6: bool, const TCP: bool>(candidate: &Candidate<'a>) -> Option<&'a Backend> {
        let port = &*candidate.frontend.port;
        let backend = port.backends.get(usize::from(*candidate.maglev_slot?))?;
        prefetch(backend);
        port.access.prefetch_block(candidate.ends::<V6, TCP>().0.src);
        Some(backend)
    }

    #[inline(always)]
    fn decide<const V6: bool, const TCP: bool>(&mut self, candidate: &Candidate<'a>) -> Option<()> {
        let (tables, flows, frontend) = (self.context.tables, &self.context.flows, candidate.frontend);
        let ((tuple, client), chosen) = (candidate.ends::<V6, TCP>(), candidate.backend?);
        let backend = Backend { address: of_family::<V6>(chosen.address), ..*chosen };
        frontend.port.access.admit(&tables.policy.gate, frontend.kind, &client).ok()?;
        let plan = self.judge().plan(candidate.arrival.link, &tuple, frontend, &client, &backend).ok()?;
        let snat = match plan.sources {
            Sources::Kept => None,
            Sources::Snat(addresses) => Some(Tries::new(flows.key, &tables.ports, addresses, &tuple)?),
            Sources::Direct(_) => return None,
        };
        let hash = flows.key.hash(&reply::<V6>(&tuple, chosen, snat.as_ref(), 0)?);
        flows.index.prefetch(hash);
        self.counters.prefetch(backend.meter);
        let decided = Decided {
            position: candidate.miss.position,
            flags: opening_flags(&tuple, &client, &plan),
            shortcut: Shortcut::new(
                candidate.arrival.ticket,
                backend.meter,
                tables.stamp(backend.meter)?,
                plan.exit.id?,
            ),
            backend: chosen,
            snat,
            hashes: [candidate.miss.hash, hash],
        };
        self.decided.try_push(decided).ok()
    }

    /// Makes the flow of a frame that had none and forwards it; `false` leaves the frame as it was.
    #[inline(always)]
    pub fn open(&mut self, miss: &Miss, frame: &mut Frame<'_>) -> bool {
        let next = &mut self.next[miss.shape as usize];
        let Some(decided) = self.decided.get(*next).filter(|decided| decided.position == miss.position) else {
            return false;
        };
        *next += 1;
        by_shape!(miss.shape, self.commit(decided, frame), false)
    }

    #[inline(never)]
    fn commit<const V6: bool, const TCP: bool>(&self, decided: &Decided<'a>, frame: &mut Frame<'_>) -> bool {
        usually(self.try_commit::<V6, TCP>(decided, frame)).is_some()
    }

    #[inline(always)]
    fn try_commit<const V6: bool, const TCP: bool>(&self, decided: &Decided<'a>, frame: &mut Frame<'_>) -> Option<()> {
        let Context { tables, flows, now } = self.context;
        let (ip_len, tuple) = (Plain::<V6, TCP>::ip_len(frame.bytes)?, tuple_of::<V6, TCP>(frame)?);
        let hop =
            tables.network.hops.get(usize::from(decided.shortcut.hop().0)).filter(|hop| ip_len <= hop.mtu.into())?;
        let signal = Plain::<V6, TCP>::tcp(frame.bytes, ip_len).map_or(Signal::Datagram, Signal::Tcp);
        let (phase, marks) = signal.start(decided.snat.is_none())?;
        // An earlier frame of this batch may have made the flow, or taken or freed a port.
        if flows.index.has_tag(decided.hashes[0]) {
            return None;
        }
        let mut attempt = 0;
        let (reply, hash) = loop {
            let reply = reply::<V6>(&tuple, decided.backend, decided.snat.as_ref(), attempt)?.to_wire();
            let hash = if attempt == 0 { decided.hashes[1] } else { flows.key.hash_wire(&reply, V6, tuple.protocol) };
            if !flows.index.has_tag(hash) {
                break (reply, hash);
            }
            attempt += 1;
        };

        let (forward, meta) = (tuple.to_wire(), Meta::new(V6, tuple.protocol, phase, decided.flags, *now));
        let id = flows.claim(&tuple, meta, *now, tables.lifetimes())?;
        let entry = Entry { id, meta, wires: [forward, reply], hashes: [decided.hashes[0], hash] };
        flows.link(&entry, V6, marks, *now, decided.shortcut).ok()?;
        self.counters.record_flow(frame.arrival.link, decided.backend.meter);

        let is_unfinished = frame.arrival.is_virtual && Plain::<V6, TCP>::is_unfinished(frame.bytes, &forward, ip_len);
        Plain::<V6, TCP>::translate(frame.bytes, hop.macs, &reply.reversed(V6), Deltas::between(&forward, &reply));
        if is_unfinished {
            Plain::<V6, TCP>::finish_translated(frame.bytes, ip_len);
        }
        if signal.opens() && tables.policy.mss_clamp {
            let came_by = tables.network.link(frame.arrival.link).map_or(u16::MAX, |link| link.mtu);
            Plain::<V6, TCP>::clamp_mss(frame.bytes, ip_len, came_by.min(hop.mtu));
        }
        let account = Counters::account(decided.backend.meter, Direction::Forward);
        frame.fate = Fate::in_place(Verdict::Forwarded, hop.outlet, ETHERNET_LEN + ip_len, account);
        Some(())
    }
}

impl Candidate<'_> {
    #[inline(always)]
    fn ends<const V6: bool, const TCP: bool>(&self) -> (Tuple, Client) {
        let tuple = Tuple::from_wire(&self.wire, V6, Plain::<V6, TCP>::PROTOCOL);
        (tuple, Client { address: tuple.src, scheme: self.scheme, link: Some(self.arrival.link) })
    }
}

/// The tuple that replies would arrive with at this attempt; a source that is kept has only one.
#[inline(always)]
fn reply<const V6: bool>(tuple: &Tuple, backend: &Backend, snat: Option<&Tries<'_>>, attempt: u8) -> Option<Tuple> {
    let (src, src_port) = (of_family::<V6>(backend.address), backend.port);
    let Some(tries) = snat else { return (attempt == 0).then(|| Tuple { src, src_port, ..tuple.reversed() }) };
    let reply = tries.reply(attempt, (src, src_port), tuple.protocol)?;
    Some(Tuple { dst: of_family::<V6>(reply.dst), ..reply })
}
