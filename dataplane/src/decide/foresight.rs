//! Makes a shortcut with no packet at hand, so that the programs can carry the next one without a worker.

use std::ops::Range;

use super::observer::Nobody;
use super::{Context, Decider, Observer};
use crate::address::Tuple;
use crate::banks::Banks;
use crate::clock::Tick;
use crate::conntrack::{Direction, Flags, Flow, FlowTable, PortableFlow, Shortcut};
use crate::layout::{ARRIVAL_LINK, field};
use crate::packet::label::Hook;
use crate::route::{Arrival, Attachment, LinkId};
use crate::spec::{Protocol, Scheme};
use crate::tables::Tables;

impl<O: Observer> Decider<'_, '_, O> {
    /// How a direction's next packet will come. `last` is how it came before: an interface index, and whether after routing.
    fn expected_arrival(&self, flow: &Flow, direction: Direction, last: Option<(u32, bool)>) -> Option<Arrival> {
        let (network, is_forward) = (&self.context.tables.network, direction == Direction::Forward);
        let last_link = last.map_or(LinkId::UNKNOWN, |(index, _)| network.link_id(index));
        let link = match () {
            () if is_forward && flow.meta.has(Flags::FROM_HOST) => LinkId::HOST,
            () if network.link(last_link).is_some_and(|link| link.loose) => last_link,
            () => network.presumed_link(flow.tuples[direction as usize].src, last_link),
        };
        let is_unhooked = network.link(link)?.attachment == Attachment::Unhooked;
        let after_routing = is_unhooked
            || last.map_or(is_forward && flow.meta.has(Flags::VIA_KERNEL), |(_, after_routing)| after_routing);
        if is_forward && flow.meta.has(Flags::EGRESS) {
            // Only a packet can tell which of several uplinks the kernel routes it to.
            let (first, others) = network.next_hops(flow.forward().dst).split_first()?;
            let is_certain = others.iter().all(|next| next.link == first.link);
            return is_certain.then(|| network.arrival(Hook::Egress, link, first.link));
        }
        Some(network.arrival(if after_routing { Hook::Egress } else { Hook::Ingress }, link, LinkId::UNKNOWN))
    }

    /// The shortcut that `known` would leave for the next plain packet, and the flag that a first reply would set.
    #[inline(never)]
    pub(super) fn foresee(
        &mut self,
        flow: &Flow,
        direction: Direction,
        last: Option<(u32, bool)>,
    ) -> Option<(Shortcut, Flags)> {
        let (meta, protocol) = (flow.meta, flow.meta.protocol());
        let is_carried = matches!(protocol, Protocol::Tcp | Protocol::Udp) && meta.is_indexed(direction);
        if !is_carried || self.context.tables.halted || self.is_overtaken(flow, direction) {
            return None;
        }
        let arrival = self.expected_arrival(flow, direction, last)?;
        let sender = self.vouch_for(flow.tuples[direction as usize].src, arrival.link, direction).ok()?;
        let standing = self.standing(flow, direction, &sender).ok()?;
        if !self.is_expected(flow, direction, &sender) || standing.orphaned && protocol == Protocol::Udp {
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
    let context = Context { tables, flows: table.flows(), now };
    let mut decider = Decider::new(&context, Nobody);
    context.flows.renew_stale(records, tables.stamps(), |flow, direction, old| {
        let (shortcut, flag) = decider.foresee(flow, direction, banks.arrival(old))?;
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
        let link = tables.network.link(LinkId(field(shortcut.arrival().0.into(), ARRIVAL_LINK) as u16));
        shortcut.epoch() != 0 && shortcut.is_current(tables.stamps()) && link.is_some_and(|link| !link.is_zero_copy)
    };
    matches!(flow.protocol, Protocol::Tcp | Protocol::Udp)
        && Direction::BOTH.into_iter().filter(|&direction| found.meta.is_indexed(direction)).all(holds)
}
