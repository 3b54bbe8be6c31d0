//! The way that a new flow takes to its backend, and what becomes of its source.

use super::{Decider, Observer};
use crate::acl::Client;
use crate::address::{Addr, Tuple};
use crate::conntrack::{CounterId, Direction, Flags};
use crate::layout::MASQUERADE_MARK;
use crate::lb::Backend;
use crate::nat::{Circumstances, SourceRule};
use crate::route::{Arrival, Attachment, Ends, Exit, LinkId, NextHop, Route, SnatAddress};
use crate::spec::{Forwarding, FrontendKind, LinkKind, Scheme};
use crate::tables::{EgressRule, Frontend};
use crate::verdict::DropReason;

const DNS_PORT: u16 = 53;

/// A flow that is decided but for its SNAT port.
pub(super) struct Plan<'a> {
    pub ends: Ends,
    pub rule: SourceRule,
    pub sources: Sources<'a>,
    pub exit: Exit,
    pub counter: CounterId,
}

/// The addresses to translate to; for direct server return, the one neighbour to send to.
pub(super) enum Sources<'a> {
    Kept,
    Snat(&'a [SnatAddress]),
    Direct(Addr),
}

impl Plan<'_> {
    #[inline(always)]
    pub fn backend(&self) -> (Addr, u16) {
        (self.ends.tuple.dst, self.ends.tuple.dst_port)
    }

    #[inline(always)]
    pub fn flags(&self, tuple: &Tuple, client: &Client) -> Flags {
        Flags::DNS.when(tuple.dst_port == DNS_PORT || self.backend().1 == DNS_PORT)
            | Flags::FROM_HOST.when(client.is_host())
            | Flags::EGRESS.when(matches!(self.rule, SourceRule::Egress | SourceRule::Clash))
            | Flags::DIRECT.when(self.rule.is_one_way())
            | Flags::CLIENT_INTERNAL.when(client.scheme == Scheme::Internal)
            | Flags::DECRYPTED.when(client.is_decrypted)
            | Flags::of_choices(self.ends.choices)
    }
}

impl<'a, O: Observer> Decider<'_, 'a, O> {
    /// Another machine can answer for a frontend only if the address is not the gateway's own, and no tunnel ends here.
    #[inline(always)]
    pub(super) fn may_return_directly(&self, tuple: &Tuple, frontend: &Frontend, client: &Client) -> bool {
        frontend.port.forwarding == Some(Forwarding::Dsr)
            && !client.is_host()
            && !client.is_decrypted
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

    /// `marks` are those that netfilter gives each direction, if it has been asked.
    #[inline]
    pub(super) fn plan(
        &self,
        tuple: &Tuple,
        frontend: &Frontend,
        client: &Client,
        backend: &Backend,
        marks: Option<[u32; 2]>,
    ) -> Result<Plan<'a>, DropReason> {
        let Some(neighbour) = self.direct_neighbour(tuple, frontend, client, backend)? else {
            return self.plan_translation(tuple, frontend, client, backend, marks);
        };
        let exit = self.context.tables.network.exit_at(neighbour).ok_or(DropReason::NoNeighbour)?;
        let (ends, sources) = (Ends::new(tuple, (backend.address, backend.port)), Sources::Direct(neighbour));
        self.checked(Plan { ends, rule: SourceRule::Direct, sources, exit, counter: backend.counter }, client)
    }

    #[inline(always)]
    pub(super) fn plan_translation(
        &self,
        tuple: &Tuple,
        frontend: &Frontend,
        client: &Client,
        backend: &Backend,
        marks: Option<[u32; 2]>,
    ) -> Result<Plan<'a>, DropReason> {
        let (tables, from, counter) = (self.context.tables, client.link_or_unknown(), backend.counter);
        let (network, mut ends) = (&*tables.network, Ends::new(tuple, (backend.address, backend.port)));
        if network.heeds_marks() {
            ends.choices = self.choices(&ends, frontend, client, marks).ok_or(DropReason::NoRoute)?;
        }
        let route = network.route_of(&ends, Direction::Forward, from);
        let next = network.next_hop(&route, ends.addresses(Direction::Forward), LinkId::UNKNOWN);
        let mut rule = self.source_rule(&ends, &route, next, frontend, client);
        if route.is_local {
            let Some(own) = network.own(backend.address) else {
                let exit = network.by_kernel().ok_or(DropReason::NoRoute)?;
                return self.checked(
                    Plan { ends, rule: SourceRule::BackendOnHost, sources: Sources::Kept, exit, counter },
                    client,
                );
            };
            let (link, sources) =
                if rule.translates() { (LinkId::HOST, Sources::Snat(own)) } else { (from, Sources::Kept) };
            let exit = network.inject(link).ok_or(DropReason::NoRoute)?;
            return self.checked(Plan { ends, rule, sources, exit, counter }, client);
        }
        let next = next.ok_or(DropReason::NoRoute)?;
        let mut addresses = network.snat_addresses(next.link, next.gateway, backend.address);
        if rule.yields_to_egress()
            && let Some(egress) = tables.policy.egress_rule(client.address, backend.address, next.link)
        {
            (rule, addresses) = (SourceRule::BackendBeyondEgress, egress.addresses_or(addresses, backend.address));
        }
        if network.ipsec.is_in_use && rule.translates() && self.would_leave_tunnel(&ends, next.link, addresses) {
            rule = SourceRule::InsideTunnel;
        }
        let exit = if route.doubt.is_some() { network.by_kernel() } else { network.exit(next, backend.address) };
        let sources = if rule.translates() { Sources::Snat(addresses) } else { Sources::Kept };
        self.checked(Plan { ends, rule, sources, exit: exit.ok_or(DropReason::NoRoute)?, counter }, client)
    }

    #[inline(always)]
    pub(super) fn source_rule(
        &self,
        ends: &Ends,
        route: &Route<'_>,
        next: Option<&NextHop>,
        frontend: &Frontend,
        client: &Client,
    ) -> SourceRule {
        let (tables, port, id) = (self.context.tables, &*frontend.port, client.link_or_unknown());
        let from = || tables.network.link(id);
        let replies_bypass = match next {
            // The kernel would encrypt the host's own replies before any hook saw them.
            None if client.is_decrypted && !tables.network.is_tunnel(id) => true,
            None => from().is_some_and(|link| link.attachment == Attachment::Unhooked),
            Some(next) => next.link == id && from().is_some_and(|link| link.kind == Some(LinkKind::Bridge)),
        };
        SourceRule::choose(&Circumstances {
            kind: frontend.kind,
            forwarding: port.forwarding,
            external_local: port.external_local,
            snat_always: tables.policy.snat_always,
            from_host: client.is_host(),
            from_cluster: frontend.kind == FrontendKind::ClusterIp
                && tables.policy.cluster_cidrs.contains(client.address),
            reaches_itself: ends.tuple.dst == client.address,
            backend_on_host: route.is_local,
            replies_bypass,
        })
    }

    /// The mark that kube-proxy would give the flow.
    pub(super) fn own_mark(&self, ends: &Ends, frontend: &Frontend, client: &Client) -> u32 {
        let route = self.context.tables.network.route_of(ends, Direction::Forward, client.link_or_unknown());
        let rule = self.source_rule(ends, &route, route.hops.first(), frontend, client);
        if rule.translates() { MASQUERADE_MARK } else { 0 }
    }

    /// A host that routes by kube-proxy's mark, as GKE's do, gives it to the replies too.
    #[cold]
    pub(super) fn choices(
        &self,
        ends: &Ends,
        frontend: &Frontend,
        client: &Client,
        marks: Option<[u32; 2]>,
    ) -> Option<[u8; 2]> {
        let (network, own, from) =
            (&self.context.tables.network, self.own_mark(ends, frontend, client), client.link_or_unknown());
        let [forward, reply] = marks.map_or([own; 2], |[forward, reply]| [forward, reply | own]);
        let forward = network.choice_of(&ends.key(Direction::Forward, from).marked(forward))?;
        let onward = network.link_of(&Ends { choices: [forward, 0], ..*ends }, Direction::Forward, from);
        Some([forward, network.choice_of(&ends.key(Direction::Reply, onward).marked(reply))?])
    }

    /// Whether an IPsec policy covers the flow with the client's own address, and would not with one of these.
    #[cold]
    fn would_leave_tunnel(&self, ends: &Ends, link: LinkId, addresses: &[SnatAddress]) -> bool {
        let encrypts = |src| self.context.tables.network.encrypts(&Tuple { src, ..ends.tuple }, link) != Ok(false);
        encrypts(ends.tuple.src) && (addresses.is_empty() || !addresses.iter().all(|source| encrypts(source.address)))
    }

    /// The plan for a packet that the kernel has routed: out under an egress rule, or else with a tuple that a flow has.
    pub(super) fn plan_egress(
        &self,
        arrival: Arrival,
        tuple: &Tuple,
        rule: Option<&'a EgressRule>,
        client: &Client,
    ) -> Result<Plan<'a>, DropReason> {
        let (network, mut ends) = (&*self.context.tables.network, Ends::new(tuple, (tuple.dst, tuple.dst_port)));
        let (taken, exit) =
            (network.hop_taken(&ends, arrival), self.exit_taken(&ends, arrival).ok_or(DropReason::NoRoute)?);
        ends.choices[0] = taken.map_or(0, |(_, choice)| choice);
        let plan = Plan { ends, rule: SourceRule::Clash, sources: Sources::Kept, exit, counter: CounterId::BEYOND };
        let Some(rule) = rule else { return Ok(plan) };
        let of_link = network.snat_addresses(arrival.out_link, taken.and_then(|(next, _)| next.gateway), tuple.dst);
        let sources = Sources::Snat(rule.addresses_or(of_link, tuple.dst));
        self.checked(Plan { rule: SourceRule::Egress, sources, counter: rule.counter, ..plan }, client)
    }

    /// Refuses a plan whose replies would not go back the way that the client came.
    #[inline(always)]
    pub(super) fn checked(&self, plan: Plan<'a>, client: &Client) -> Result<Plan<'a>, DropReason> {
        let is_sound = !self.context.tables.network.is_selective() || self.leads_back(plan.ends, *client);
        if is_sound { Ok(plan) } else { Err(DropReason::Spoofed) }
    }

    /// It takes copies, so that its caller can keep the plan in registers.
    #[inline(never)]
    fn leads_back(&self, ends: Ends, client: Client) -> bool {
        self.is_on_path(
            &client,
            &self.context.tables.network.route_back(&ends, Direction::Forward, client.link_or_unknown()),
        )
    }
}
