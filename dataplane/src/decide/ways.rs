//! The links and routes of an open flow: how its packets come, where its client is, and how each direction leaves.

use super::known::scheme;
use super::{Decider, Observer};
use crate::acl::Client;
use crate::conntrack::{Direction, Flags, Flow, Shortcut};
use crate::route::{Arrival, Ends, Exit, LinkId, Route};
use crate::verdict::DropReason;

impl<'a, O: Observer> Decider<'_, 'a, O> {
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
        let scheme = scheme(meta.has(Flags::CLIENT_INTERNAL));
        let unrouted = Client { address, scheme, link: None, is_decrypted: meta.has(Flags::DECRYPTED) };
        let on = |link| Client { scheme: tables.scheme_on(link, address), link: Some(link), ..unrouted };
        if meta.has(Flags::FROM_HOST) {
            return on(LinkId::HOST);
        }
        let back = self.route_to_client(flow, replies_from);
        let Some(first) = back.ways().next().map(|next| on(next.link)) else { return unrouted };
        if back.hops.len() == 1 && !tables.network.has_loose_link() {
            return first;
        }
        // It may be using any of several links, and gets the benefit of the doubt. But its replies go where the route
        // leads, so no loose link excuses it from the `access` of that.
        let mut loose = tables.network.links().filter(|(_, link)| link.loose).map(|(id, _)| on(id));
        let is_admitted = |client: &Client| self.admit_flow(flow, client).is_ok();
        let by_loose_link = || match self.admit_flow(flow, &first) {
            Err(DropReason::Access) => None,
            _ => loose.find(|client| client.scheme == scheme && is_admitted(client)),
        };
        back.ways().map(|next| on(next.link)).find(is_admitted).or_else(by_loose_link).unwrap_or(first)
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
