//! A packet of a known flow that the fast path would not take: check everything afresh, and leave a shortcut.

use super::tftp::as_requested;
use super::{Action, Decider, Forward, Note, Observer, Query, Stop};
use crate::acl::Client;
use crate::conntrack::{CounterId, Direction, Ending, Flags, Flow, Phase};
use crate::lb::Backend;
use crate::route::{Arrival, Ends, LinkId, NextHop, Route};
use crate::spec::{Protocol, Scheme};
use crate::tables::{Readiness, Stickiness};
use crate::verdict::DropReason;

/// What the flow's Service says of it now.
pub(super) struct Standing<'a> {
    pub counter: CounterId,
    /// Its backend, or its whole Service, is no longer there.
    pub orphaned: bool,
    /// Under `ClientIP` affinity: what ties the client, and to whom.
    pub tie: Option<(&'a Stickiness, &'a Backend)>,
}

impl Standing<'_> {
    /// Whether a direction must do without a shortcut, because only a worker can prove a tie.
    ///
    /// One-way datagrams may have one, so their first reply comes to a worker, which takes it away.
    pub fn needs_worker(&self, phase: Phase, direction: Direction) -> bool {
        self.tie.is_some()
            && match direction {
                Direction::Forward => matches!(phase, Phase::Opening | Phase::Accepted | Phase::Exchange),
                Direction::Reply => phase == Phase::OneWay,
            }
    }
}

pub(super) fn scheme(internal: bool) -> Scheme {
    if internal { Scheme::Internal } else { Scheme::InternetFacing }
}

impl<'a, O: Observer> Decider<'_, 'a, O> {
    /// `None` if the flow has ended, and the packet is to be decided as if it had none.
    #[inline]
    pub(super) fn known(
        &mut self,
        query: &Query<'_>,
        flow: &Flow,
        direction: Direction,
    ) -> Result<Option<Action>, Stop> {
        let (flows, now) = (&self.context.flows, self.context.now);
        let back = self.context.tables.network.route_back(&Ends::of(flow), direction, query.arrival.link);
        // What the host's own NAT has translated has the host's address, whatever link it came in on.
        let is_translated = back.is_local && direction == Direction::Forward && flow.meta.has(Flags::EGRESS);
        let sender = if is_translated { self.vet(query, direction)? } else { self.vet_by(query, direction, &back)? };
        if !self.is_expected(flow, direction, &sender, &back) {
            return Err(DropReason::Spoofed.into());
        }
        if direction == Direction::Reply && flow.progress().is_anothers_answer(query.signal) {
            self.end(flow, Ending::Replaced)?;
            return Ok(Some(Action::Pass));
        }
        let standing = self.standing(flow, direction, &sender)?;
        let (meta, phase) = (flow.meta, flow.meta.phase());
        let opens = direction == Direction::Forward && query.signal.opens();
        // A SYN on an open connection may be forged, so it replaces the flow only if the backend has left the Service.
        // If the flow is established, an earlier SYN must also have gone unanswered.
        let abandoned = standing.orphaned && (phase != Phase::Established || meta.has(Flags::SYN_AGAIN));
        if opens && (phase.is_over() || abandoned) {
            if !O::DRY_RUN {
                flows.supersede(flow);
            }
            return Ok(None);
        }
        if phase == Phase::Deleted && !meta.protocol().has_connections() {
            self.end(flow, Ending::Replaced)?;
            return Ok(None);
        }
        if standing.orphaned && meta.protocol() == Protocol::Udp {
            self.end(flow, Ending::BackendGone)?;
            return Ok(None);
        }
        if direction == Direction::Forward && self.has_lost_source(flow, query.arrival) {
            self.end(flow, Ending::Replaced)?;
            return Ok(None);
        }
        self.observer.note(Note::Known(flow));

        let exit = match self.exit_of(query.arrival, flow, direction) {
            Err(reason) if direction == Direction::Forward => return Ok(Some(self.without_route(reason))),
            exit => exit?,
        };
        let to = if meta.has(Flags::DIRECT) { *flow.forward() } else { flow.translated(direction) };
        let counted_as = standing.counter.directed(direction);
        if phase == Phase::Deleted {
            return Ok(Some(Action::Sever(Forward {
                to,
                exit,
                lowers_ttl: false,
                mss_limit: None,
                counted_as,
                clears: None,
            })));
        }
        let action = self.forward(query, to, exit, counted_as);
        if O::DRY_RUN || !matches!(action, Action::Forward(_)) {
            return Ok(Some(action));
        }

        let mut progress = flow.progress();
        progress.meta = meta.without(Flags::REPLICA);
        progress.observe(direction, query.signal);
        if direction == Direction::Reply && !meta.has(Flags::REPLIED) {
            let scheme = Flags::REPLY_INTERNAL.when(sender.scheme == Scheme::Internal);
            progress.meta = progress.meta.without(Flags::REPLY_INTERNAL).with(Flags::REPLIED | scheme);
        }
        if progress.meta != meta || !self.context.tables.lifetimes().is_fresh(meta, now) {
            progress.meta = progress.meta.seen_at(now);
        }
        let later = progress.meta.phase();
        if let Some(record) = flows.record(flow.id).filter(|_| standing.needs_worker(later, Direction::Forward)) {
            record.clear_shortcut(Direction::Forward);
        }
        flows.tallies.add(flow.id, direction, query.packet.len);
        if !flows.advance(flow, progress) {
            return Err(Stop::Again);
        }
        let is_proof = phase.is_unproven() && !later.is_unproven() && !later.is_over();
        if let Some((sticky, backend)) = standing.tie.filter(|_| is_proof) {
            flows.affinity.confirm(sticky.key(self.context.tie_key(), flow.forward().src), backend.fingerprint(), now);
        }
        if standing.needs_worker(later, direction) {
            return Ok(Some(action));
        }
        let shortcut = self.context.shortcut(self.vetted_arrival(query.arrival, &sender), exit, standing.counter);
        if let Some((shortcut, record)) = shortcut.zip(flows.record(flow.id)) {
            record.set_shortcut(meta, direction, shortcut);
        }
        Ok(Some(action))
    }

    /// A direction must keep to the scheme that it first came by, while any route back has that scheme. The first reply
    /// may not come from further out than the backend lies.
    #[inline]
    pub(super) fn is_expected(&self, flow: &Flow, direction: Direction, sender: &Client, back: &Route<'_>) -> bool {
        let (meta, source) = (flow.meta, flow.tuples[direction as usize].src);
        let has_its_scheme = |next: &NextHop| self.context.tables.scheme_on(next.link, source) == sender.scheme;
        let keeps_to = |flag: Flags| sender.scheme == scheme(meta.has(flag)) || back.ways().all(has_its_scheme);
        match direction {
            Direction::Forward => {
                keeps_to(Flags::CLIENT_INTERNAL)
                    && sender.is_host() == meta.has(Flags::FROM_HOST)
                    && (sender.is_decrypted || !meta.has(Flags::DECRYPTED))
            }
            Direction::Reply if meta.has(Flags::REPLIED) => keeps_to(Flags::REPLY_INTERNAL),
            Direction::Reply => {
                sender.scheme == Scheme::Internal || sender.is_decrypted || back.ways().any(has_its_scheme)
            }
        }
    }

    /// Asks the Service again whether it admits the client, for packets in both directions.
    #[inline]
    pub(super) fn standing(
        &mut self,
        flow: &Flow,
        direction: Direction,
        sender: &Client,
    ) -> Result<Standing<'a>, DropReason> {
        let tables = self.context.tables;
        if flow.is_beyond_services() {
            if tables.policy.gate.restricts() {
                let client = if direction == Direction::Forward { *sender } else { self.client_of(flow, sender.link) };
                self.observer.note(Note::Beyond(&client));
                tables.admit_beyond(flow.forward().dst, Some(flow.forward()), &client)?;
            }
            return Ok(Standing { counter: self.egress_counter(flow, direction, sender), orphaned: false, tie: None });
        }
        let is_certain = tables.readiness == Readiness::Synced;
        let [forward, reply] = as_requested(flow);
        let Some(frontend) = tables.frontend(&forward) else {
            if tables.policy.gate.roster.is_blocked(forward.src) && !flow.meta.has(Flags::FROM_HOST) {
                return Err(DropReason::Blocked);
            }
            let unserved = Standing { counter: CounterId::NONE, orphaned: is_certain, tie: None };
            return if tables.has_lost_services { Err(DropReason::Starting) } else { Ok(unserved) };
        };
        let client = if direction == Direction::Forward { *sender } else { self.client_of(flow, sender.link) };
        self.service = frontend.port.id;
        self.observer.note(Note::Matched(frontend, &client));
        tables.admit(frontend, forward.dst, &client)?;
        let backend = frontend.port.backend(reply.src, reply.src_port);
        Ok(Standing {
            counter: backend.map_or(frontend.port.counter, |backend| backend.counter),
            orphaned: backend.is_none() && is_certain,
            tie: frontend.port.stickiness.as_deref().zip(backend),
        })
    }

    /// The counter of the egress rule that would masquerade the flow now.
    #[inline(never)]
    fn egress_counter(&self, flow: &Flow, direction: Direction, sender: &Client) -> CounterId {
        let (tables, forward, from) = (self.context.tables, flow.forward(), sender.link_or_unknown());
        let uplink = match direction {
            Direction::Forward => tables.network.link_of(&Ends::of(flow), direction, from),
            Direction::Reply => from,
        };
        let rule = tables.policy.egress_rule(forward.src, forward.dst, uplink).filter(|_| flow.meta.has(Flags::EGRESS));
        rule.map_or(CounterId::BEYOND, |rule| rule.counter)
    }

    /// Whether a flow that can start afresh has a translated source that no new flow would get on its way out.
    #[inline]
    pub(super) fn has_lost_source(&self, flow: &Flow, arrival: Arrival) -> bool {
        let (tables, meta, client, reply) = (self.context.tables, flow.meta, flow.forward().src, flow.reply());
        let (network, is_egress) = (&tables.network, meta.has(Flags::EGRESS));
        let is_translated = reply.dst != client && !meta.has(Flags::DIRECT);
        if !is_translated || meta.protocol().has_connections() || !tables.readiness.admits_new_flows() {
            return false;
        }
        let out = if is_egress {
            arrival.out_link
        } else {
            network.link_of(&Ends::of(flow), Direction::Forward, arrival.link)
        };
        let Some(link) = network.link(out).filter(|_| out != LinkId::HOST) else { return false };
        let rule = tables.policy.egress_rule(client, reply.src, out);
        let of_rule = rule.map_or(&[][..], |rule| rule.addresses_or(&[], reply.src));
        let of_link = link.snat_addresses().filter(|_| !is_egress || of_rule.is_empty());
        !of_rule.iter().chain(of_link).any(|source| source.address == reply.dst)
    }
}
