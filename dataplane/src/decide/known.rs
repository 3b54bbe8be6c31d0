//! A packet of a known flow that the fast path would not take: check everything afresh, and leave a shortcut.

use super::{Action, Decider, Forward, Note, Observer, Query, Stop};
use crate::acl::Client;
use crate::address::Addr;
use crate::conntrack::{CounterId, Direction, Ending, Flags, Flow, Phase};
use crate::route::{Arrival, Exit, LinkId};
use crate::spec::{Protocol, Scheme};
use crate::tables::Readiness;
use crate::verdict::DropReason;

/// What the flow's Service says of it now.
pub(super) struct Standing {
    pub counter: CounterId,
    /// Its backend, or its whole Service, is no longer there.
    pub orphaned: bool,
}

fn scheme(internal: bool) -> Scheme {
    if internal { Scheme::Internal } else { Scheme::InternetFacing }
}

impl<O: Observer> Decider<'_, '_, O> {
    /// `None` if the flow has ended, and the packet is to be decided as if it had none.
    #[inline]
    pub(super) fn known(
        &mut self,
        query: &Query<'_>,
        flow: &Flow,
        direction: Direction,
    ) -> Result<Option<Action>, Stop> {
        let (flows, now) = (&self.context.flows, self.context.now);
        let sender = self.vet(query, direction)?;
        if !self.is_expected(flow, direction, &sender) {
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
        if standing.orphaned && meta.protocol() == Protocol::Udp {
            self.end(flow, Ending::BackendGone)?;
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
            return Ok(Some(Action::Sever(Forward { to, exit, lowers_ttl: false, mss_limit: None, counted_as })));
        }
        let action = self.forward(query, to, exit, counted_as);
        if O::DRY_RUN || !matches!(action, Action::Forward(_)) {
            return Ok(Some(action));
        }

        let mut progress = flow.progress();
        progress.observe(direction, query.signal);
        if direction == Direction::Reply && !meta.has(Flags::REPLIED) {
            let scheme = Flags::REPLY_INTERNAL.when(sender.scheme == Scheme::Internal);
            progress.meta = progress.meta.without(Flags::REPLY_INTERNAL).with(Flags::REPLIED | scheme);
        }
        if progress.meta != meta || !self.context.tables.lifetimes().is_fresh(meta, now) {
            progress.meta = progress.meta.seen_at(now);
        }
        if !flows.advance(flow, progress) {
            return Err(Stop::Again);
        }
        if let (Some(shortcut), Some(record)) =
            (self.context.shortcut(query.arrival, exit, standing.counter), flows.record(flow.id))
        {
            record.set_shortcut(meta, direction, shortcut);
        }
        Ok(Some(action))
    }

    /// A direction must keep to the scheme that it first came by, while any route back has that scheme. The first reply
    /// may not come from further out than the backend lies.
    #[inline]
    pub(super) fn is_expected(&self, flow: &Flow, direction: Direction, sender: &Client) -> bool {
        let meta = flow.meta;
        let keeps_to = |flag: Flags, source: Addr| {
            let mut ways = self.context.tables.network.next_hops(source).iter();
            sender.scheme == scheme(meta.has(flag))
                || ways.all(|next| self.context.tables.scheme_on(next.link, source) == sender.scheme)
        };
        match direction {
            Direction::Forward => {
                keeps_to(Flags::CLIENT_INTERNAL, flow.forward().src) && sender.is_host() == meta.has(Flags::FROM_HOST)
            }
            Direction::Reply if meta.has(Flags::REPLIED) => keeps_to(Flags::REPLY_INTERNAL, flow.reply().src),
            Direction::Reply => {
                let backend = flow.reply().src;
                let mut ways = self.context.tables.network.next_hops(backend).iter();
                sender.scheme == Scheme::Internal
                    || ways.any(|next| self.context.tables.scheme_on(next.link, backend) == sender.scheme)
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
    ) -> Result<Standing, DropReason> {
        let tables = self.context.tables;
        if flow.meta.has(Flags::EGRESS) {
            return Ok(Standing { counter: CounterId::EGRESS, orphaned: false });
        }
        let is_certain = tables.readiness == Readiness::Synced;
        let Some(frontend) = tables.frontend(flow.forward()) else {
            let unserved = Standing { counter: CounterId::NONE, orphaned: is_certain };
            return if tables.has_lost_services { Err(DropReason::Starting) } else { Ok(unserved) };
        };
        let client = if direction == Direction::Forward { *sender } else { self.client_of(flow) };
        self.service = frontend.port.id;
        self.observer.note(Note::Matched(frontend, &client));
        frontend.port.access.admit(&tables.policy.gate, frontend.kind, &client)?;
        let backend = frontend.port.backend(flow.reply().src, flow.reply().src_port);
        Ok(Standing {
            counter: backend.map_or(frontend.port.counter, |backend| backend.counter),
            orphaned: backend.is_none() && is_certain,
        })
    }

    /// The client as far as it can be known without a packet from it.
    pub fn client_of(&self, flow: &Flow) -> Client {
        let (address, meta) = (flow.forward().src, flow.meta);
        let link = if meta.has(Flags::FROM_HOST) {
            Some(LinkId::HOST)
        } else {
            self.context.tables.network.only_link_from(address)
        };
        let tables = self.context.tables;
        let is_inside = |link| tables.scheme_on(link, address) == Scheme::Internal;
        let may_be_internal = || {
            let ways = tables.network.next_hops(address);
            let by_loose_link = || tables.network.links().any(|(id, link)| link.loose && is_inside(id));
            ways.iter().any(|next| is_inside(next.link))
                || meta.has(Flags::CLIENT_INTERNAL) && (ways.is_empty() || by_loose_link())
        };
        Client { address, scheme: scheme(link.map_or_else(may_be_internal, is_inside)), link }
    }

    #[inline]
    pub(super) fn exit_of(&self, arrival: Arrival, flow: &Flow, direction: Direction) -> Result<Exit, DropReason> {
        let network = &self.context.tables.network;
        let (forward, reply) = (flow.forward(), flow.reply());
        match direction {
            Direction::Forward if flow.meta.has(Flags::DIRECT) => {
                return network.exit_at(reply.dst).ok_or(DropReason::NoNeighbour);
            }
            Direction::Forward if network.is_local(reply.src) => {
                let translated = network.is_local(reply.dst);
                network.inject(if translated { LinkId::HOST } else { arrival.link })
            }
            Direction::Forward => {
                let routed = if flow.meta.has(Flags::EGRESS) { arrival.out_link } else { LinkId::UNKNOWN };
                network.exit_to(reply.src, routed)
            }
            Direction::Reply if flow.meta.has(Flags::VIA_KERNEL) => network.inject_from(forward.dst, forward.src),
            Direction::Reply => network.exit_to(forward.src, LinkId::UNKNOWN),
        }
        .ok_or(DropReason::NoRoute)
    }
}
