//! The judge's decisions about frames that have no flow, in stages that each fetch what the next will read.

use arrayvec::ArrayVec;

use super::{Decided, of_family, to_wire};
use crate::acl::Client;
use crate::address::Tuple;
use crate::conntrack::{Direction, Flags, HashKey, Shortcut};
use crate::counters::Counters;
use crate::cpu::Cpu;
use crate::hint::{expect, prefetch, usually};
use crate::lb::{self, Backend};
use crate::nat::{SnatAddress, Tries};
use crate::packet::plain::Plain;
use crate::pipeline::judge::{Judge, Silent, Sources, opening_flags};
use crate::pipeline::lookahead::Lookahead;
use crate::pipeline::{Context, Frame, MAX_BATCH};
use crate::route::{Arrival, Route};
use crate::spec::{Forwarding, Scheme};
use crate::tables::{Frontend, Tables};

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
    route: Option<&'a Route>,
    snat: Option<&'a [SnatAddress]>,
    flags: Flags,
    shortcut: Shortcut,
}

pub(super) struct Decider<'a, const V6: bool, const TCP: bool> {
    context: &'a Context<'a>,
    counters: &'a Counters,
    /// Copies, from which the compiler can take what is the same for all frames out of a loop.
    tables: &'a Tables,
    key: HashKey,
}

impl<'a, const V6: bool, const TCP: bool> Decider<'a, V6, TCP> {
    #[inline(always)]
    pub fn new(context: &'a Context<'a>, counters: &'a Counters) -> Self {
        Self { context, counters, tables: context.tables, key: *context.flows.key }
    }

    /// Adds to `decided` what it can decide of this shape's frames from `from` on.
    #[inline(always)]
    pub fn decide_from(
        &self,
        cpu: Cpu,
        lookahead: &mut Lookahead,
        frames: &[Frame<'_>],
        from: usize,
        decided: &mut ArrayVec<Decided<'a>, MAX_BATCH>,
    ) {
        if self.tables.halted || !self.tables.readiness.admits_new_flows() {
            return;
        }
        for (from, frames) in (from..).step_by(WINDOW).zip(frames.get(from..).unwrap_or_default().chunks(WINDOW)) {
            let mut all = ArrayVec::<_, WINDOW>::new();
            cpu.run(
                self,
                #[inline(always)]
                |_, this| {
                    for (position, frame) in (from..).zip(frames) {
                        lookahead.approach(&this.context.flows, position);
                        let (shape, hash) = lookahead.unknown(position);
                        if shape == Plain::<V6, TCP>::SHAPE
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
    fn judge(&self) -> Judge<'a, Silent<'a>> {
        Judge::new(self.context, Silent(self.counters))
    }

    #[inline(always)]
    fn ends(&self, candidate: &Candidate<'_>) -> (Tuple, Client) {
        let (src, dst) = (of_family::<V6>(candidate.tuple.src), of_family::<V6>(candidate.tuple.dst));
        let tuple = Tuple { src, dst, protocol: Plain::<V6, TCP>::PROTOCOL, ..candidate.tuple };
        (tuple, Client { address: src, scheme: candidate.scheme, link: Some(candidate.arrival.link) })
    }

    #[inline(always)]
    fn candidate(&self, position: u8, hash: u64, frame: &Frame<'_>) -> Option<Candidate<'a>> {
        let tuple = Tuple::from_wire(&Plain::<V6, TCP>::tuple(frame.bytes)?, V6, Plain::<V6, TCP>::PROTOCOL);
        frame.arrival.ticket().filter(|_| tuple.src.is_v6() == V6 && tuple.dst.is_v6() == V6)?;
        Some(Candidate {
            position,
            hash,
            tuple,
            arrival: frame.arrival,
            frontend_hint: self.tables.prefetch_frontend(&tuple),
            scheme: Scheme::InternetFacing,
            frontend: None,
            maglev_slot: None,
            backend: None,
            route: None,
            snat: None,
            flags: Flags::NONE,
            shortcut: Shortcut::NONE,
        })
    }

    #[inline(always)]
    fn find_frontend(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let (tuple, _) = self.ends(candidate);
        let frontend = self.tables.fetched_frontend(&tuple, candidate.frontend_hint)?;
        frontend.port.prefetch();
        candidate.scheme = self.judge().vouch_for(tuple.src, candidate.arrival.link, Direction::Forward).ok()?.scheme;
        candidate.frontend = Some(frontend);
        Some(())
    }

    #[inline(always)]
    fn find_slot(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let ((tuple, client), frontend) = (self.ends(candidate), candidate.frontend?);
        let port = &*frontend.port;
        expect(port.stickiness.is_none() && port.forwarding != Some(Forwarding::Dsr))?;
        let slot =
            port.maglev[self.judge().backend_set(&tuple, frontend, &client) as usize].slot(lb::flow_hash(&tuple))?;
        prefetch(slot);
        port.access.prefetch_summary(tuple.src);
        candidate.maglev_slot = Some(slot);
        Some(())
    }

    #[inline(always)]
    fn find_backend(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let port = &*candidate.frontend?.port;
        let backend = port.backends.get(usize::from(*candidate.maglev_slot?))?;
        prefetch(backend);
        port.access.prefetch_block(self.ends(candidate).1.address);
        candidate.backend = Some(backend);
        Some(())
    }

    #[inline(always)]
    fn admit(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let (frontend, backend) = (candidate.frontend?, candidate.backend?);
        self.counters.prefetch(backend.meter);
        self.tables.prefetch_stamp(backend.meter);
        frontend.port.access.admit(&self.tables.policy.gate, frontend.kind, &self.ends(candidate).1).ok()?;
        candidate.route = self.tables.network.route(of_family::<V6>(backend.address));
        Some(())
    }

    #[inline(always)]
    fn plan(&self, candidate: &mut Candidate<'a>) -> Option<()> {
        let (route, frontend, chosen) = (candidate.route?, candidate.frontend?, candidate.backend?);
        let ((tuple, client), arrival) = (self.ends(candidate), candidate.arrival);
        let backend = Backend { address: of_family::<V6>(chosen.address), ..*chosen };
        let plan = self.judge().plan_by(route, arrival.link, frontend, &client, &backend).ok()?;
        candidate.snat = match plan.sources {
            Sources::Kept => None,
            Sources::Snat(addresses) => Some(addresses),
            Sources::Direct(_) => return None,
        };
        candidate.flags = opening_flags(&tuple, &client, &plan);
        candidate.shortcut =
            Shortcut::new(arrival.ticket, backend.meter, self.tables.stamp(backend.meter)?, plan.exit.id?);
        Some(())
    }

    #[inline(always)]
    fn find_port(&self, candidate: &Candidate<'a>, decided: &mut ArrayVec<Decided<'a>, MAX_BATCH>) -> Option<()> {
        let Candidate { position, hash, flags, shortcut, backend, snat, .. } = *candidate;
        let ((tuple, _), backend) = (self.ends(candidate), backend.filter(|_| shortcut != Shortcut::NONE)?);
        let kept = Tuple { src: backend.address, src_port: backend.port, ..tuple.reversed() };
        let (snat, reply) = match snat {
            None => (None, to_wire::<V6>(kept)),
            Some(addresses) => {
                let tries = Tries::new(&self.key, addresses, &tuple)?;
                (Some(tries), to_wire::<V6>(tries.reply(&self.tables.ports, 0, &kept)?))
            }
        };
        let hashes = [hash, self.key.hash_wire(&reply, V6, tuple.protocol)];
        expect(!decided.is_full())?;
        decided.push(Decided { position, flags, shortcut, snat, reply, hashes });
        Some(())
    }
}
