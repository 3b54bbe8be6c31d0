//! A packet of ours that has no flow: admit it, choose its backend and its source, and make the flow.

use super::{Action, Context, Decider, Note, Observer, Query, Stop, Target};
use crate::acl::Client;
use crate::address::{Addr, Tuple};
use crate::conntrack::{Change, Conflict, CounterId, Direction, Ending, Flags, Flow, Keys, Meta, Shortcut, Signal};
use crate::lb::{Backend, BackendSet};
use crate::nat::{Circumstances, PortSearch, SourceRule};
use crate::packet::Body;
use crate::route::{Attachment, Exit, LinkId, NextHop, Route, SnatAddress};
use crate::spec::{Forwarding, FrontendKind, LinkKind, Protocol, Scheme};
use crate::tables::{EgressRule, Frontend, FrontendAddress, ServicePort};
use crate::verdict::DropReason;

/// The Services on a shared address that are asked whether they admit a ping or a rejection.
const MAX_OWNERS: usize = 64;
const DNS_PORT: u16 = 53;

/// A flow that is decided but for its SNAT port.
pub(super) struct Plan<'a> {
    backend: (Addr, u16),
    rule: SourceRule,
    /// The addresses to translate to; for direct server return, the one neighbour to send to.
    pub sources: Sources<'a>,
    pub exit: Exit,
    counter: CounterId,
}

pub(super) enum Sources<'a> {
    Kept,
    Snat(&'a [SnatAddress]),
    Direct(Addr),
}

impl<'a> Plan<'a> {
    #[inline(always)]
    fn new(backend: &Backend, rule: SourceRule, sources: Sources<'a>, exit: Exit) -> Self {
        Self { backend: (backend.address, backend.port), rule, sources, exit, counter: backend.counter }
    }
}

impl<'a, O: Observer> Decider<'_, 'a, O> {
    #[inline]
    pub(super) fn first(&mut self, query: &Query<'_>, target: Target<'a>) -> Result<Action, Stop> {
        if let Target::Frontend(frontend) | Target::NodePortElsewhere(frontend) = target {
            self.service = frontend.port.id;
        }
        let client = self.vet(query, Direction::Forward)?;
        match (target, query.tuple) {
            (Target::Void(reason), _) => Err(reason.into()),
            _ if !self.context.tables.readiness.admits_new_flows() => Err(DropReason::Starting.into()),
            (Target::Frontend(frontend), Some(tuple)) => self.balance(query, &tuple, frontend, &client),
            (Target::Frontend(frontend), None) => self.relay_without_flow(query, frontend, &client),
            (Target::NodePortElsewhere(frontend), _) => self.node_port_elsewhere(frontend, &client),
            (Target::Address(address), _) => self.unlisted(query, address, &client),
            (Target::Egress(rule, link), Some(tuple)) if !matches!(query.packet.body, Body::EchoReply(_)) => {
                self.masquerade(query, &tuple, rule, link, &client)
            }
            (Target::Egress(..), _) => Err(DropReason::NoFlow.into()),
        }
    }

    #[inline]
    fn balance(
        &mut self,
        query: &Query<'_>,
        tuple: &Tuple,
        frontend: &'a Frontend,
        client: &Client,
    ) -> Result<Action, Stop> {
        let (context, port) = (self.context, &*frontend.port);
        // The host is let in everywhere, and a datagram that the kernel has split again may have lost its way in.
        if client.is_host() && query.came_in_pieces && !context.tables.network.is_local(tuple.src) {
            return Err(DropReason::Spoofed.into());
        }
        self.observer.note(Note::Matched(frontend, client));
        port.access.admit(&context.tables.policy.gate, frontend.kind, client)?;
        if !port.has_backends() {
            return Ok(reject(query, DropReason::NoBackend));
        }
        let backend = self.choose(tuple, frontend, client).ok_or(DropReason::NoLocalBackend)?;
        let plan = match self.plan(query.arrival.link, tuple, frontend, client, backend) {
            Ok(plan) => plan,
            Err(reason) => return Ok(self.without_route(reason)),
        };
        let action = self.open(query, tuple, client, &plan)?;
        if let (Action::Forward(_), Some(sticky), false) = (&action, &port.stickiness, O::DRY_RUN) {
            let key = context.flows.key.hash_address(tuple.src, sticky.salt);
            context.flows.affinity.remember(key, backend.fingerprint(), context.now);
        }
        Ok(action)
    }

    /// Under external policy Local the host and pods still use the cluster set, and so does direct server return, which
    /// hands each packet to a node that has the backend.
    #[inline(always)]
    pub(super) fn backend_set(&self, tuple: &Tuple, frontend: &Frontend, client: &Client) -> BackendSet {
        let (context, port) = (self.context, &*frontend.port);
        let local = match frontend.kind {
            FrontendKind::ClusterIp => port.internal_local,
            _ => {
                port.external_local
                    && !client.is_host()
                    && !context.tables.policy.cluster_cidrs.contains(client.address)
                    && !self.may_return_directly(tuple, frontend, client)
            }
        };
        if local { BackendSet::Local } else { BackendSet::Cluster }
    }

    pub(super) fn choose(&mut self, tuple: &Tuple, frontend: &'a Frontend, client: &Client) -> Option<&'a Backend> {
        let (context, port, set) = (self.context, &*frontend.port, self.backend_set(tuple, frontend, client));
        let remembered = port.stickiness.as_ref().and_then(|sticky| {
            let key = context.flows.key.hash_address(tuple.src, sticky.salt);
            let fingerprint = context.flows.affinity.recall(key, context.now, sticky.timeout)?;
            port.backend_by_fingerprint(fingerprint).filter(|backend| backend.is_in(set))
        });
        let backend = remembered.or_else(|| port.backend_in(port.maglev_slot(set, tuple)?))?;
        self.observer.note(Note::Chose { backend, set, by_affinity: remembered.is_some() });
        Some(backend)
    }

    /// Another machine can answer for a frontend only if the address is not the gateway's own.
    #[inline(always)]
    fn may_return_directly(&self, tuple: &Tuple, frontend: &Frontend, client: &Client) -> bool {
        frontend.port.forwarding == Some(Forwarding::Dsr)
            && !client.is_host()
            && !self.context.tables.network.is_local(tuple.dst)
    }

    /// The neighbour for direct server return, unless this flow must be translated after all.
    #[inline]
    pub(super) fn direct_neighbour(
        &self,
        tuple: &Tuple,
        frontend: &Frontend,
        client: &Client,
        backend: &Backend,
    ) -> Result<Option<Addr>, DropReason> {
        if !self.may_return_directly(tuple, frontend, client) {
            return Ok(None);
        }
        let (network, node) = (&self.context.tables.network, frontend.port.node_of(backend));
        if backend.address == client.address
            || [Some(backend.address), node].into_iter().flatten().any(|at| network.is_local(at))
        {
            return Ok(None);
        }
        network.direct_neighbour(backend.address, node).map(Some).ok_or(DropReason::NoNeighbour)
    }

    #[inline]
    fn plan(
        &self,
        from: LinkId,
        tuple: &Tuple,
        frontend: &Frontend,
        client: &Client,
        backend: &Backend,
    ) -> Result<Plan<'a>, DropReason> {
        let network = &self.context.tables.network;
        if let Some(neighbour) = self.direct_neighbour(tuple, frontend, client, backend)? {
            let exit = network.exit_at(neighbour).ok_or(DropReason::NoNeighbour)?;
            return Ok(Plan::new(backend, SourceRule::Direct, Sources::Direct(neighbour), exit));
        }
        self.plan_by(network.route(backend.address).ok_or(DropReason::NoRoute)?, from, frontend, client, backend)
    }

    /// The plan for a flow that is translated, given the route to its backend.
    #[inline(always)]
    pub(super) fn plan_by(
        &self,
        route: &'a Route,
        from: LinkId,
        frontend: &Frontend,
        client: &Client,
        backend: &Backend,
    ) -> Result<Plan<'a>, DropReason> {
        let (tables, port): (_, &ServicePort) = (self.context.tables, &frontend.port);
        let network = &tables.network;
        let next = route.next_hop(backend.address, LinkId::UNKNOWN);
        let replies_bypass = match next {
            None => network.link(from).is_some_and(|link| link.attachment == Attachment::Unhooked),
            Some(next) => {
                next.link == from && network.link(from).is_some_and(|link| link.kind == Some(LinkKind::Bridge))
            }
        };
        let rule = SourceRule::choose(&Circumstances {
            kind: frontend.kind,
            forwarding: port.forwarding,
            external_local: port.external_local,
            snat_always: tables.policy.snat_always,
            from_host: client.is_host(),
            from_cluster: frontend.kind == FrontendKind::ClusterIp
                && tables.policy.cluster_cidrs.contains(client.address),
            reaches_itself: backend.address == client.address,
            backend_on_host: matches!(route, Route::Local(_)),
            replies_bypass,
        });
        if rule.yields_to_egress()
            && let Some(next) = next
            && let Some(egress) = tables.policy.egress_rule(client.address, backend.address, next.link)
        {
            let exit = network.exit(next, backend.address).ok_or(DropReason::NoRoute)?;
            return Ok(Plan::new(
                backend,
                SourceRule::BackendBeyondEgress,
                masquerade_as(egress, next, backend.address),
                exit,
            ));
        }
        let (exit, addresses): (_, &[SnatAddress]) = match (route, next) {
            (Route::Local(own), _) => (network.inject(if rule.translates() { LinkId::HOST } else { from }), own),
            (_, Some(next)) => (network.exit(next, backend.address), &next.snat),
            (_, None) => (None, &[]),
        };
        let sources = if rule.translates() { Sources::Snat(addresses) } else { Sources::Kept };
        Ok(Plan::new(backend, rule, sources, exit.ok_or(DropReason::NoRoute)?))
    }

    fn masquerade(
        &mut self,
        query: &Query<'_>,
        tuple: &Tuple,
        rule: &'a EgressRule,
        link: LinkId,
        client: &Client,
    ) -> Result<Action, Stop> {
        self.observer.note(Note::Masqueraded(rule));
        // Picking this up would draw a reset, which would kill an inbound connection that we never saw begin.
        if matches!(query.signal, Signal::Tcp(tcp) if !tcp.opens()) {
            return Err(DropReason::NoFlow.into());
        }
        let network = &self.context.tables.network;
        let next =
            network.route(tuple.dst).and_then(|route| route.next_hop(tuple.dst, link)).ok_or(DropReason::NoRoute)?;
        let plan = Plan {
            backend: (tuple.dst, tuple.dst_port),
            rule: SourceRule::Egress,
            sources: masquerade_as(rule, next, tuple.dst),
            exit: network.exit(next, tuple.dst).ok_or(DropReason::NoRoute)?,
            counter: CounterId::EGRESS,
        };
        self.open(query, tuple, client, &plan)
    }

    /// Makes the flow, unless the packet cannot be forwarded: a refusal leaves no state.
    #[inline]
    fn open(&mut self, query: &Query<'_>, tuple: &Tuple, client: &Client, plan: &Plan<'_>) -> Result<Action, Stop> {
        let (flows, tables, now) = (&self.context.flows, self.context.tables, self.context.now);
        let (phase, sequences) = query.signal.start(!plan.rule.translates()).ok_or(DropReason::NoFlow)?;
        let (reply, displaced) = self.reply_tuple(tuple, plan)?;
        self.observer.note(Note::Source(plan.rule, &reply));
        let to = if plan.rule == SourceRule::Direct { *tuple } else { reply.reversed() };
        let action = self.forward(query, to, plan.exit, plan.counter.directed(Direction::Forward));
        if !matches!(action, Action::Forward(_)) {
            return Ok(action);
        }

        let flags = opening_flags(tuple, client, plan) | Flags::VIA_KERNEL.when(query.arrival.is_after_routing());
        let meta = Meta::new(tuple.src.is_v6(), tuple.protocol, phase, flags, now);
        if O::DRY_RUN {
            let fits = displaced.is_some() || flows.has_room(tuple, meta, now, tables.lifetimes());
            return if fits { Ok(action) } else { Err(DropReason::TableFull.into()) };
        }
        if let Some(displaced) = displaced {
            self.end(&displaced, Ending::Replaced)?;
        }
        let shortcut = self.context.shortcut(query.arrival, plan.exit, plan.counter).unwrap_or(Shortcut::NONE);
        match self.commit(meta, &flows.keys(&[*tuple, reply]), sequences, shortcut, (query.arrival.link, plan.counter))
        {
            Ok(()) => Ok(action),
            Err(Conflict::Taken) => Err(Stop::Again),
            Err(Conflict::NoRoom) => Err(DropReason::TableFull.into()),
        }
    }

    /// Puts a decided flow into the table, and counts it. Every flow that a packet opens is made here.
    #[inline(always)]
    pub(super) fn commit(
        &mut self,
        meta: Meta,
        keys: &Keys<'a>,
        sequences: [u32; 2],
        shortcut: Shortcut,
        (link, counter): (LinkId, CounterId),
    ) -> Result<(), Conflict> {
        let Context { tables, flows, now } = self.context;
        let tuple = |wire| Tuple::from_wire(wire, meta.is_v6(), meta.protocol());
        let id = flows.claim(&tuple(&keys.wires[0]), meta, *now, tables.lifetimes()).ok_or(Conflict::NoRoom)?;
        let flow = |meta| Flow { id, meta, tuples: keys.wires.each_ref().map(tuple), sequences, created: *now };
        // With the reply's shortcut made now, a whole connection may need no other trip to a worker.
        let foreseen = (tables.epoch != 0).then(|| self.foresee(&flow(meta), Direction::Reply, None)).flatten();
        let (meta, reply) = foreseen.map_or((meta, Shortcut::NONE), |(reply, flag)| (meta.with(flag), reply));
        flows.insert(id, meta, keys, sequences, *now, [shortcut, reply])?;
        flows.report(Change::Opened, || Some(flow(meta)));
        self.observer.flow_created(link, counter);
        Ok(())
    }

    /// The tuple that replies will arrive with, and the flow that has to give it up.
    #[inline]
    fn reply_tuple(&self, tuple: &Tuple, plan: &Plan<'_>) -> Result<(Tuple, Option<Flow>), Stop> {
        let (flows, tables, now) = (&self.context.flows, self.context.tables, self.context.now);
        let kept = tuple.answered_by(plan.backend);
        let search = |addresses: &[SnatAddress]| {
            let (pool, lifetimes, backend) = (&*tables.ports, tables.lifetimes(), plan.backend);
            PortSearch { flows, pool, lifetimes, now, addresses, forward: tuple, backend, dry_run: O::DRY_RUN }.run()
        };
        match plan.sources {
            Sources::Direct(neighbour) => Ok((Tuple { dst: neighbour, ..kept }, None)),
            Sources::Kept => match flows.find(&kept).map(|(holder, _)| holder) {
                None => Ok((kept, None)),
                Some(holder) if holder.meta.phase().is_over() || tables.lifetimes().is_expired(holder.meta, now) => {
                    Ok((kept, Some(holder)))
                }
                // This very flow: made by another worker just now, or ended by this attempt had it not been a dry run.
                Some(holder) if holder.forward() == tuple => {
                    if O::DRY_RUN {
                        Ok((kept, Some(holder)))
                    } else {
                        Err(Stop::Again)
                    }
                }
                // The client is using this port towards the same backend through another frontend, so it gets another, as
                // under Linux. Not with `nat`, where any gateway must be able to pick the flow up with no state.
                Some(_) => (plan.rule != SourceRule::AnnotatedNat)
                    .then(|| search(&[SnatAddress { address: tuple.src, is_local: false }]))
                    .flatten()
                    .ok_or(DropReason::FlowClash.into()),
            },
            Sources::Snat([]) => Err(DropReason::NoSnatAddress.into()),
            Sources::Snat(addresses) => search(addresses).ok_or(DropReason::SnatExhausted.into()),
        }
    }

    /// Another proxy may serve a node port where we do not. It may do so only for insiders whom the rules admit.
    fn node_port_elsewhere(&mut self, node_port: &Frontend, client: &Client) -> Result<Action, Stop> {
        self.observer.note(Note::Matched(node_port, client));
        node_port.port.access.admit(&self.context.tables.policy.gate, node_port.kind, client)?;
        if client.scheme == Scheme::Internal { Ok(Action::Pass) } else { Err(DropReason::NodePortAddress.into()) }
    }

    /// A packet to one of our addresses that no Service's port matches. Only a source that could use the address learns so.
    fn unlisted(&mut self, query: &Query<'_>, address: &FrontendAddress, client: &Client) -> Result<Action, Stop> {
        let gate = &self.context.tables.policy.gate;
        let admit = |owner: &Frontend| owner.port.access.admit(gate, owner.kind, client);
        let mut admitting = address.owners.iter().take(MAX_OWNERS).filter(|owner| admit(owner).is_ok()).peekable();
        let owner = admitting.peek().copied().or(address.owners.first()).ok_or(DropReason::NoService)?;
        self.service = owner.port.id;
        self.observer.note(Note::Matched(owner, client));
        admit(owner)?;
        self.observer.note(Note::UnlistedPort);
        Ok(match query.packet.body {
            Body::Ports(Protocol::Icmp, ..) if admitting.any(|owner| owner.port.has_backends()) => Action::Echo,
            Body::Ports(Protocol::Icmp, ..) => Action::Drop(DropReason::NoBackend),
            Body::Ports(..) => reject(query, DropReason::NoService),
            Body::IcmpError => Action::Drop(DropReason::NoFlow),
            Body::EchoReply(_) | Body::Other => Action::Drop(DropReason::NoService),
        })
    }
}

/// The rule's own addresses, else those of the way out.
fn masquerade_as<'a>(rule: &'a EgressRule, next: &'a NextHop, destination: Addr) -> Sources<'a> {
    let fixed = &rule.addresses[usize::from(destination.is_v6())];
    Sources::Snat(if fixed.is_empty() { &next.snat } else { fixed })
}

#[inline(always)]
pub(super) fn opening_flags(tuple: &Tuple, client: &Client, plan: &Plan<'_>) -> Flags {
    Flags::DNS.when(tuple.dst_port == DNS_PORT || plan.backend.1 == DNS_PORT)
        | Flags::FROM_HOST.when(client.is_host())
        | Flags::EGRESS.when(plan.rule == SourceRule::Egress)
        | Flags::DIRECT.when(plan.rule == SourceRule::Direct)
        | Flags::CLIENT_INTERNAL.when(client.scheme == Scheme::Internal)
}

/// A reset is never answered.
fn reject(query: &Query<'_>, otherwise: DropReason) -> Action {
    if matches!(query.signal, Signal::Tcp(tcp) if tcp.is_rst()) { Action::Drop(otherwise) } else { Action::Reject }
}
