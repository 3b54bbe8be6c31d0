//! A packet of a known flow that the fast path would not take: check everything afresh, and leave a shortcut.

use super::tftp::as_requested;
use super::{Action, Decider, Forward, Note, Observer, Query, Stop};
use crate::acl::Client;
use crate::conntrack::{CounterId, Direction, Ending, Flags, Flow, Phase, Shortcut};
use crate::lb::Backend;
use crate::route::{Arrival, Ends, Exit, LinkId, NextHop, Route};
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

fn scheme(internal: bool) -> Scheme {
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
        // A SYN alone is not believed over an open connection, unless the backend is gone and did not answer the last.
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
        flows.tallies.add(flow.id, direction, query.packet.len);
        if !flows.advance(flow, progress) {
            return Err(Stop::Again);
        }
        if let Some((sticky, backend)) = standing.tie.filter(|_| direction == Direction::Forward && phase.is_unproven())
        {
            match progress.meta.phase() {
                // A worker must see the end of the handshake too.
                Phase::Opening | Phase::Accepted => return Ok(Some(action)),
                later if later.is_unproven() || later.is_over() => {}
                _ => flows.affinity.confirm(
                    sticky.key(self.context.tie_key(), sender.address),
                    backend.fingerprint(),
                    now,
                ),
            }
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
        let (tables, forward, from) = (self.context.tables, flow.forward(), sender.link.unwrap_or(LinkId::HOST));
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

    /// The link by which a direction's packets came last, or else should come, if any route depends on that.
    pub(super) fn last_link(&self, flow: &Flow, direction: Direction) -> LinkId {
        let (network, source) = (&self.context.tables.network, flow.tuples[direction as usize].src);
        if !network.heeds_links() {
            return LinkId::HOST;
        }
        let shortcut = self.context.flows.record(flow.id).map(|record| record.shortcut(direction));
        let last =
            shortcut.filter(|shortcut| *shortcut != Shortcut::NONE).map(|shortcut| LinkId::of(shortcut.arrival()));
        last.unwrap_or_else(|| network.presumed_link(&network.route(source), source, LinkId::UNKNOWN))
    }

    /// The route of replies that come in on `from`, or else where they last did.
    pub(super) fn route_to_client(&self, flow: &Flow, from: Option<LinkId>) -> Route<'a> {
        let from = from.unwrap_or_else(|| self.last_link(flow, Direction::Reply));
        self.context.tables.network.route_of(&Ends::of(flow), Direction::Reply, from)
    }

    /// The client as far as it can be known without a packet from it. `replies_from` is as for `route_to_client`.
    pub fn client_of(&self, flow: &Flow, replies_from: Option<LinkId>) -> Client {
        let (tables, address, meta) = (self.context.tables, flow.forward().src, flow.meta);
        let back = self.route_to_client(flow, replies_from);
        let link = if meta.has(Flags::FROM_HOST) { Some(LinkId::HOST) } else { tables.network.only_link_of(&back) };
        let is_inside = |link| tables.scheme_on(link, address) == Scheme::Internal;
        let may_be_internal = || {
            let by_loose_link = || tables.network.links().any(|(id, link)| link.loose && is_inside(id));
            back.ways().any(|next| is_inside(next.link))
                || meta.has(Flags::CLIENT_INTERNAL) && (back.hops.is_empty() || by_loose_link())
        };
        let scheme = scheme(link.map_or_else(may_be_internal, is_inside));
        Client { address, scheme, link, is_decrypted: meta.has(Flags::DECRYPTED) }
    }

    #[inline]
    pub(super) fn exit_of(&self, arrival: Arrival, flow: &Flow, direction: Direction) -> Result<Exit, DropReason> {
        let (network, meta, ends) = (&self.context.tables.network, flow.meta, Ends::of(flow));
        let (forward, reply, leaving) = (flow.forward(), flow.reply(), flow.translated(direction));
        let exit = match direction {
            Direction::Forward if flow.is_to_pod() => {
                return self.way_to_pod(arrival.link, arrival.hook).ok_or(DropReason::NoRoute);
            }
            Direction::Forward if meta.has(Flags::DIRECT) => {
                return network.exit_at(reply.dst).ok_or(DropReason::NoNeighbour);
            }
            Direction::Forward if network.is_local(reply.src) => {
                let translated = network.is_local(reply.dst);
                network.inject(if translated { LinkId::HOST } else { arrival.link })
            }
            Direction::Forward if meta.has(Flags::EGRESS) => self.exit_taken(&ends, arrival),
            Direction::Reply if meta.has(Flags::EGRESS) && !arrival.is_after_routing() => {
                network.inject_to(arrival.link, !network.is_local(forward.src))
            }
            Direction::Reply if meta.has(Flags::VIA_KERNEL) => network.inject_from(forward.dst, forward.src),
            _ => network.exit_by(
                &network.route_of(&ends, direction, arrival.link),
                ends.addresses(direction),
                LinkId::UNKNOWN,
            ),
        };
        let exit = exit.ok_or(DropReason::NoRoute)?;
        if direction == Direction::Reply && meta.has(Flags::DECRYPTED) {
            network.check_encrypted(&leaving, exit.link())?;
        }
        network.protect(exit, &leaving)
    }

    /// The way on for a packet that the kernel has routed.
    pub(super) fn exit_taken(&self, ends: &Ends, arrival: Arrival) -> Option<Exit> {
        let network = &self.context.tables.network;
        let next = network.hop_taken(ends, arrival);
        next.map_or_else(|| network.out_of(arrival.out_link), |(next, _)| network.exit(next, ends.tuple.dst))
    }
}
