//! The steps of `new_flow` for a batch of plain frames, in stages that each fetch what the next will read.
//!
//! The stages change nothing; `commit` then makes each flow in its turn. A frame that is refused, or is at all unusual, is
//! left out, to be decided singly.

use arrayvec::ArrayVec;

use super::new_flow::Account;
use super::plan::Sources;
use super::{Context, Counting, Decider};
use crate::acl::Client;
use crate::address::Tuple;
use crate::conntrack::{Conflict, Direction, Flags, HashKey, Keys, Meta, Shortcut, Signal};
use crate::counters::Counters;
use crate::cpu::Cpu;
use crate::frame::{Frame, MAX_BATCH, ServiceId};
use crate::hint::{expect, prefetch, usually};
use crate::lb::Backend;
use crate::nat::{Tries, is_privileged};
use crate::packet::label::Hook;
use crate::packet::plain::{Plain, WireTuple};
use crate::route::{Arrival, Key, LinkId, SnatAddress};
use crate::spec::{ClientLimit, Forwarding, Scheme};
use crate::tables::{Firewall, Frontend};

/// The frames that go through the stages together. Their candidates, and what is fetched for them, fit the nearest cache.
const WINDOW: usize = 64;

/// A frame on its way through the stages. One that a stage gives up lacks what the next one needs.
struct Candidate<'a> {
    position: u8,
    hash: u64,
    tuple: Tuple,
    arrival: Arrival,
    frontend_hint: u64,
    scheme: Scheme,
    frontend: Option<&'a Frontend>,
    maglev_slot: Option<&'a u16>,
    backend: Option<&'a Backend>,
    is_admitted: bool,
    snat: Option<&'a [SnatAddress]>,
    flags: Flags,
    shortcut: Shortcut,
}

/// A flow that is decided, unless the SNAT port of its first try is taken.
pub(crate) struct Decided<'a> {
    /// Of its frame in the batch.
    pub position: u8,
    pub shortcut: Shortcut,
    /// Of the forward tuple, and of `reply`.
    pub hashes: [u64; 2],
    /// Of the tuple that the packet leaves with, which no bystander may have.
    leaving_hash: u64,
    flags: Flags,
    /// Its client's hash and limit, if that has one.
    limit: Option<(u64, ClientLimit)>,
    /// `None` if the source is kept.
    snat: Option<Tries<'a>>,
    reply: WireTuple,
}

const _: () = assert!(MAX_BATCH <= 1 << u8::BITS);

/// The stages for frames of one shape. It holds copies, so that the compiler can keep them out of the loops.
pub(crate) struct Stages<'a, const V6: bool, const TCP: bool> {
    pub context: Context<'a>,
    counters: &'a Counters,
    key: HashKey,
}

impl<'a, const V6: bool, const TCP: bool> Stages<'a, V6, TCP> {
    #[inline(always)]
    pub fn new(context: &Context<'a>, counters: &'a Counters) -> Self {
        Self { context: *context, counters, key: *context.flows.key }
    }

    /// Adds to `decided` what it can decide of the frames from `from` on. `flowless` gives the hash of the tuple at a
    /// position, if that frame has this shape and no flow.
    #[inline(always)]
    pub fn decide_from(
        &self,
        cpu: Cpu,
        frames: &[Frame<'_>],
        from: usize,
        mut flowless: impl FnMut(usize) -> Option<u64>,
        decided: &mut ArrayVec<Decided<'a>, MAX_BATCH>,
    ) {
        let tables = self.context.tables;
        if !tables.readiness.admits_new_flows() || tables.network.ipsec.is_in_use || tables.firewall != Firewall::Open {
            return;
        }
        for (from, frames) in (from..).step_by(WINDOW).zip(frames.get(from..).unwrap_or_default().chunks(WINDOW)) {
            let mut all = ArrayVec::<_, WINDOW>::new();
            cpu.run(
                self,
                #[inline(always)]
                |_, this| {
                    for (position, frame) in (from..).zip(frames) {
                        if let Some(hash) = flowless(position)
                            && let Some(candidate) = usually(this.candidate(position as u8, hash, frame))
                            && !all.is_full()
                        {
                            all.push(candidate);
                        }
                    }
                },
            );
            macro_rules! stage {
                (|$this:ident, $candidate:ident| $step:expr) => {
                    cpu.run(
                        self,
                        #[inline(always)]
                        |_, $this| {
                            for $candidate in all.as_mut_slice() {
                                usually($step);
                            }
                        },
                    )
                };
            }
            stage!(|this, candidate| this.find_frontend(candidate));
            stage!(|this, candidate| this.find_slot(candidate));
            stage!(|this, candidate| this.find_backend(candidate));
            stage!(|this, candidate| this.admit(candidate));
            stage!(|this, candidate| this.plan(candidate));
            stage!(|this, candidate| this.find_port(candidate, decided));
        }
    }

    #[inline(always)]
    fn decider(&self) -> Decider<'_, 'a, Counting<'a>> {
        Decider::new(&self.context, Counting(self.counters))
    }

    #[inline(always)]
    fn ends(&self, candidate: &Candidate<'_>) -> (Tuple, Client) {
        let tuple = Tuple { protocol: Plain::<V6, TCP>::PROTOCOL, ..candidate.tuple.in_family::<V6>() };
        (
            tuple,
            Client {
                address: tuple.src,
                scheme: candidate.scheme,
                link: Some(candidate.arrival.link),
                is_decrypted: false,
            },
        )
    }

    #[inline(always)]
    fn candidate(&self, position: u8, hash: u64, frame: &Frame<'_>) -> Option<Candidate<'a>> {
        let tuple = Tuple::from_wire(&Plain::<V6, TCP>::tuple(frame.bytes)?, V6, Plain::<V6, TCP>::PROTOCOL);
        frame
            .arrival
            .id()
            .filter(|_| frame.arrival.hook != Hook::Decrypted && tuple.src.is_v6() == V6 && tuple.dst.is_v6() == V6)?;
        Some(Candidate {
            position,
            hash,
            tuple,
            arrival: frame.arrival,
            frontend_hint: self.context.tables.prefetch_frontend(&tuple),
            scheme: Scheme::InternetFacing,
            frontend: None,
            maglev_slot: None,
            backend: None,
            is_admitted: false,
            snat: None,
            flags: Flags::NONE,
            shortcut: Shortcut::NONE,
        })
    }

    #[inline(always)]
    fn find_frontend(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let (tuple, _) = self.ends(candidate);
        let frontend = self.context.tables.fetched_frontend(&tuple, candidate.frontend_hint)?;
        frontend.port.prefetch();
        expect(candidate.arrival.hook != Hook::Device || !self.decider().may_answer_host(&tuple, frontend))?;
        let client = self.context.tables.sender(tuple.src, candidate.arrival.link, false, Direction::Forward).ok()?;
        let back = self.context.tables.network.lookup(&Key::new(&tuple.reversed(), LinkId::HOST));
        expect(self.decider().is_on_path(&client, &back))?;
        candidate.scheme = client.scheme;
        candidate.frontend = Some(frontend);
        Some(())
    }

    #[inline(always)]
    fn find_slot(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let ((tuple, client), frontend) = (self.ends(candidate), candidate.frontend?);
        let port = &*frontend.port;
        expect(port.stickiness.is_none() && port.forwarding != Some(Forwarding::Dsr))?;
        let slot = port.maglev_slot(self.decider().backend_set(&tuple, frontend, &client), &tuple)?;
        prefetch(slot);
        port.access.prefetch_summary(tuple.src);
        if self.context.tables.policy.gate.zones.has_access {
            self.context.tables.policy.gate.roster.prefetch(tuple.src);
            prefetch(&port.granted);
            prefetch(&port.granted.1);
        }
        candidate.maglev_slot = Some(slot);
        Some(())
    }

    #[inline(always)]
    fn find_backend(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let port = &*candidate.frontend?.port;
        let backend = port.backend_in(candidate.maglev_slot?)?;
        prefetch(backend);
        port.access.prefetch_block(self.ends(candidate).1.address);
        candidate.backend = Some(backend);
        Some(())
    }

    #[inline(always)]
    fn admit(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let (frontend, backend) = (candidate.frontend?, candidate.backend?);
        self.counters.prefetch(backend.counter);
        self.context.tables.prefetch_stamp(backend.counter);
        let (tuple, client) = self.ends(candidate);
        self.context.tables.admit(frontend, tuple.dst, &client).ok()?;
        candidate.is_admitted = true;
        Some(())
    }

    #[inline(always)]
    fn plan(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let (frontend, chosen) = candidate.frontend.zip(candidate.backend).filter(|_| candidate.is_admitted)?;
        let ((tuple, client), arrival) = (self.ends(candidate), candidate.arrival);
        let backend = Backend { address: chosen.address.in_family::<V6>(), ..*chosen };
        let plan = self.decider().plan_translation(&tuple, frontend, &client, &backend, None).ok()?;
        candidate.snat = match plan.sources {
            Sources::Kept => None,
            Sources::Snat(addresses) => Some(addresses),
            Sources::Direct(_) => return None,
        };
        expect(!is_privileged(&tuple) && !self.context.tables.network.is_unresolved(plan.exit, backend.address))?;
        candidate.flags = plan.flags(&tuple, &client);
        candidate.shortcut = self.context.shortcut(arrival, plan.exit, backend.counter)?;
        Some(())
    }

    #[inline(always)]
    fn find_port(&self, candidate: &Candidate<'a>, decided: &mut ArrayVec<Decided<'a>, MAX_BATCH>) -> Option<()> {
        let Candidate { position, hash, flags, shortcut, backend, snat, .. } = *candidate;
        let ((tuple, client), backend) = (self.ends(candidate), backend.filter(|_| shortcut != Shortcut::NONE)?);
        let kept = tuple.answered_by((backend.address, backend.port));
        let (snat, reply) = match snat {
            None => (None, kept),
            Some(addresses) => {
                let tries = Tries::new(&self.key, addresses, &tuple)?;
                (Some(tries), tries.replies(&self.context.tables.ports, kept).next()?)
            }
        };
        let reply = reply.in_family::<V6>().to_wire();
        let [reply_hash, leaving_hash] = self.hashes_of(&reply);
        let hashes = [hash, reply_hash];
        expect(!decided.is_full())?;
        let Context { tables, flows, .. } = &self.context;
        let limit = tables.policy.limit_on(&client).map(|limit| (flows.client_hash(tuple.src, flags), limit));
        limit.inspect(|&(client, _)| flows.clients.prefetch(client));
        decided.push(Decided { position, flags, limit, shortcut, snat, reply, hashes, leaving_hash });
        Some(())
    }

    #[inline(always)]
    fn tuple_of(wire: &WireTuple) -> Tuple {
        Tuple::from_wire(wire, V6, Plain::<V6, TCP>::PROTOCOL)
    }

    /// Fetches what `commit` will read of the flow's first try.
    #[inline(always)]
    pub fn fetch(&self, flow: &Decided<'_>) {
        flow.hashes.into_iter().for_each(|hash| self.context.flows.index.prefetch_home_of(hash));
        self.context.flows.prefetch_bystanders(flow.leaving_hash);
    }

    /// The hashes of a reply tuple, and of its reverse.
    #[inline(always)]
    fn hashes_of(&self, reply: &WireTuple) -> [u64; 2] {
        [*reply, reply.reversed(V6)].map(|wire| self.key.hash_wire(&wire, V6, Plain::<V6, TCP>::PROTOCOL))
    }

    /// Fetches the same for the next tries, for a flow whose first SNAT port seems to be taken.
    #[cold]
    #[inline(never)]
    pub fn fetch_retries(&self, flow: &Decided<'_>) {
        let (Context { tables, flows, .. }, Some(tries)) = (&self.context, flow.snat) else { return };
        for reply in tries.replies(&tables.ports, Self::tuple_of(&flow.reply)).skip(1).take(2) {
            let [hash, leaving_hash] = self.hashes_of(&reply.in_family::<V6>().to_wire());
            flows.index.prefetch_home_of(hash);
            flows.prefetch_bystanders(leaving_hash);
        }
    }

    /// A reply tuple that nobody has, and its hash, where it did not show at a glance that the first is free.
    #[cold]
    #[inline(never)]
    fn free_reply(&self, flow: &Decided<'_>) -> Option<(WireTuple, u64)> {
        let Context { tables, flows, now } = &self.context;
        let if_free = |reply: WireTuple| {
            let [hash, leaving_hash] = self.hashes_of(&reply);
            flows.is_free(hash, leaving_hash, *now).then_some((reply, hash))
        };
        let Some(tries) = flow.snat else { return if_free(flow.reply) };
        for reply in tries.replies(&tables.ports, Self::tuple_of(&flow.reply)) {
            if let free @ Some(_) = if_free(reply.in_family::<V6>().to_wire()) {
                return free;
            }
        }
        None
    }

    /// Makes the flow whose first packet has `forward` and came in on `link`, and returns its reply tuple. If there
    /// is no room for it, it returns its Service.
    #[inline(always)]
    pub fn commit(
        &self,
        flow: &Decided<'_>,
        forward: WireTuple,
        signal: Signal,
        link: LinkId,
        bytes: usize,
    ) -> Option<Result<WireTuple, ServiceId>> {
        let (index, (phase, sequences)) = (self.context.flows.index, signal.start(flow.snat.is_none())?);
        // An earlier frame of this batch may have made the flow, or taken or freed a port.
        let (hashes, vacancies) = (flow.hashes, [index.vacancy(flow.hashes[0]), index.vacancy(flow.hashes[1])]);
        let mut keys = Keys { wires: [forward, flow.reply], hashes, vacancies };
        expect(vacancies[0].is_some() || !index.has_tag(hashes[0]))?;
        if vacancies[1].is_none() || self.context.flows.has_bystander(flow.leaving_hash, 0, self.context.now) {
            (keys.wires[1], keys.hashes[1]) = self.free_reply(flow)?;
            keys.vacancies[1] = index.vacancy(keys.hashes[1]);
        }
        // A translated flow from a wire to a frontend has no other flags, and saying so spares the tests for them.
        let flags = flow.flags.only(Flags::DNS | Flags::CLIENT_INTERNAL | Flags::CHOICES);
        let meta = Meta::new(V6, Plain::<V6, TCP>::PROTOCOL, phase, flags, self.context.now);
        let charge = match flow.limit {
            Some((client, limit)) => self.context.flows.clients.admit(client, limit, self.context.now).ok()?,
            None => None,
        };
        match self.decider().commit(
            meta,
            &keys,
            sequences,
            flow.shortcut,
            Account { link, counter: flow.shortcut.counter(), charge, bytes: Some(bytes) },
        ) {
            Ok(()) => Some(Ok(keys.wires[1])),
            Err(Conflict::NoRoom) => Some(Err(self.context.tables.frontend(&Self::tuple_of(&forward))?.port.id)),
            Err(Conflict::Taken) => None,
        }
    }
}
