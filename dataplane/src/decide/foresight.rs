//! Makes a shortcut with no packet at hand, so that the programs can carry the next one without a worker.

use std::ops::Range;

use ipnet::IpNet;

use super::observer::Nobody;
use super::{Context, Decider, Observer};
use crate::address::Tuple;
use crate::banks::Banks;
use crate::clock::Tick;
use crate::conntrack::{Direction, Flags, Flow, FlowTable, PortableFlow, Record, Shortcut};
use crate::layout::LOOPBACK_INDEX;
use crate::packet::label::Hook;
use crate::prefix::PrefixSet;
use crate::route::{Arrival, Attachment, Ends, Key, LinkId};
use crate::spec::{Protocol, Scheme};
use crate::tables::Tables;

/// How a direction's packets came before: by an interface index, and whether through the kernel.
type Last = Option<(u32, bool)>;

impl<O: Observer> Decider<'_, '_, O> {
    /// How a direction's next packet will come, while the other direction's come in on `other`.
    fn expected_arrival(&self, flow: &Flow, direction: Direction, last: Last, other: LinkId) -> Option<Arrival> {
        let (network, is_forward) = (&self.context.tables.network, direction == Direction::Forward);
        let (ends, tuple) = (Ends::of(flow), &flow.tuples[direction as usize]);
        let last_link = last.map_or(LinkId::UNKNOWN, |(index, _)| network.link_id(index));
        let id = match () {
            () if is_forward && flow.meta.has(Flags::FROM_HOST) => LinkId::HOST,
            () if network.link(last_link).is_some_and(|link| link.loose) => last_link,
            () => network.presumed_link(&network.route_of(&ends, direction.opposite(), other), tuple.src, last_link),
        };
        if is_forward && flow.meta.has(Flags::EGRESS) {
            // Only a packet can tell which of several uplinks the kernel routes it to.
            let mut ways = network.route_of(&ends, direction, id).ways();
            let first = ways.next()?.link;
            return ways.all(|next| next.link == first).then(|| network.arrival(Hook::Egress, id, first));
        }
        let (link, via_kernel) = (network.link(id)?, is_forward && flow.meta.has(Flags::VIA_KERNEL));
        let is_decrypted = || match () {
            () if network.is_tunnel(id) && is_forward && flow.meta.has(Flags::DECRYPTED) => Some(true),
            () if !network.ipsec.is_in_use => Some(false),
            () => Some(network.ipsec.expects(&Key::new(tuple, id), link.index).ok()?.is_some()),
        };
        let hook = match () {
            () if link.attachment == Attachment::Unhooked => Hook::Egress,
            () if !via_kernel && is_decrypted()? => Hook::Decrypted,
            () if last.map_or(via_kernel, |(_, via_kernel)| via_kernel) => Hook::Egress,
            () if is_decrypted()? => Hook::Decrypted,
            () => Hook::Ingress,
        };
        Some(network.arrival(hook, id, LinkId::UNKNOWN))
    }

    /// The shortcut that `known` would leave for the next plain packet, and the flag that a first reply would set.
    #[inline(never)]
    pub(super) fn foresee(
        &mut self,
        flow: &Flow,
        direction: Direction,
        last: Last,
        other: LinkId,
    ) -> Option<(Shortcut, Flags)> {
        let (meta, protocol) = (flow.meta, flow.meta.protocol());
        let is_carried = matches!(protocol, Protocol::Tcp | Protocol::Udp)
            && meta.is_indexed(direction)
            && !meta.has(Flags::REPLICA);
        if !is_carried || self.is_overtaken(flow, direction) || flow.progress().lacks_sequences() {
            return None;
        }
        let (arrival, source) =
            (self.expected_arrival(flow, direction, last, other)?, flow.tuples[direction as usize].src);
        let sender =
            self.context.tables.sender(source, arrival.link, arrival.hook == Hook::Decrypted, direction).ok()?;
        let back = self.context.tables.network.route_back(&Ends::of(flow), direction, arrival.link);
        let standing = self.standing(flow, direction, &sender).ok()?;
        let is_sound = self.is_on_path(&sender, &back) && self.is_expected(flow, direction, &sender, &back);
        let has_lost_source = direction == Direction::Forward && self.has_lost_source(flow, arrival);
        let may_prove_tie = standing.needs_worker(meta.phase(), direction);
        if !is_sound || may_prove_tie || has_lost_source || standing.orphaned && protocol == Protocol::Udp {
            return None;
        }
        let shortcut =
            self.context.shortcut(arrival, self.exit_of(arrival, flow, direction).ok()?, standing.counter)?;
        Some((shortcut, Flags::REPLY_INTERNAL.when(sender.scheme == Scheme::Internal)))
    }
}

/// Brings the shortcuts among `records` up to date with tables that have been mirrored. A flow that needs a decision
/// loses its own.
pub fn renew_shortcuts(tables: &Tables, table: &FlowTable, banks: &Banks, records: Range<usize>, now: Tick) {
    let is_stale = |record: Record<'_>| Direction::BOTH.map(|it| !record.shortcut(it).is_current(tables.stamps()));
    remake(&Context { tables, flows: table.flows(), now }, Some(banks), records, is_stale);
}

/// Makes the shortcuts anew of the flows that have a machine in `prefixes`. With no banks, it leaves that to their packets.
pub fn revise_shortcuts(tables: &Tables, table: &FlowTable, banks: Option<&Banks>, prefixes: &[IpNet], now: Tick) {
    let prefixes = PrefixSet::new(prefixes);
    let is_concerned = |record: Record<'_>| {
        let (v6, is_direct) = (record.meta().is_v6(), record.meta().has(Flags::DIRECT));
        let (forward, reply) = record.wire_tuples(v6, Direction::Forward);
        let [forward, reply] = [forward, reply].map(|wire| Tuple::from_wire(&wire, v6, Protocol::Udp));
        // The kernel is given a reply on the link of the route to its frontend.
        let others = [is_direct.then_some(reply.dst), record.meta().has(Flags::VIA_KERNEL).then_some(forward.dst)];
        [[forward.src, reply.src].into_iter().chain(others.into_iter().flatten()).any(|it| prefixes.contains(it)); 2]
    };
    remake(&Context { tables, flows: table.flows(), now }, banks, 0..usize::MAX, is_concerned);
}

fn remake(
    context: &Context<'_>,
    banks: Option<&Banks>,
    records: Range<usize>,
    is_due: impl Fn(Record<'_>) -> [bool; 2],
) {
    let (mut decider, network) = (Decider::new(context, Nobody), &context.tables.network);
    context.flows.renew(records, is_due, |flow, direction, old| {
        let [last, others] = [direction, direction.opposite()].map(|it| banks?.arrival(old[it as usize]));
        let other = match others {
            Some((index, _)) if index != LOOPBACK_INDEX => network.link_id(index),
            Some(_) => LinkId::HOST,
            None => decider.last_link(flow, direction.opposite()),
        };
        let (shortcut, flag) = banks.and_then(|_| decider.foresee(flow, direction, last, other))?;
        // The programs mark a first reply, but cannot tell its scheme: the flow must have that already.
        let is_first_reply = direction == Direction::Reply && !flow.meta.has(Flags::REPLIED);
        (!is_first_reply || flow.meta.flags().only(Flags::REPLY_INTERNAL) == flag).then_some(shortcut)
    });
}

/// Whether the programs carry the flow's plain packets, in each direction that passes the gateway.
pub fn is_carried(tables: &Tables, table: &FlowTable, flow: &PortableFlow) -> bool {
    let flows = table.flows();
    let found = flows.find(&Tuple::new(flow.protocol, flow.client, flow.frontend));
    let Some((record, (found, _))) = found.and_then(|(found, _)| flows.record(found.id)).zip(found) else {
        return false;
    };
    let holds = |direction| {
        let shortcut = record.shortcut(direction);
        let link = tables.network.link(LinkId::of(shortcut.arrival()));
        shortcut.epoch() != 0 && shortcut.is_current(tables.stamps()) && link.is_some_and(|link| !link.is_uncarried)
    };
    matches!(flow.protocol, Protocol::Tcp | Protocol::Udp)
        && Direction::BOTH.into_iter().filter(|&direction| found.meta.is_indexed(direction)).all(holds)
}
