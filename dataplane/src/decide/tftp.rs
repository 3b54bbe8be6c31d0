//! A TFTP server answers a request from a new port (RFC 1350 section 4), which makes a second flow.
//!
//! As under Linux's helper, the client sees that port on the frontend's address. The flow is its request's Service's, and
//! keeps that request's two ports where a connection has its sequence numbers.

use super::new_flow::Account;
use super::{Decider, Observer, Query, Stop};
use crate::address::Tuple;
use crate::clock::Tick;
use crate::conntrack::{Conflict, Direction, Flags, Flow, Meta, Phase, Shortcut};
use crate::route::Ends;
use crate::spec::{Protocol, TFTP_PORT};
use crate::verdict::DropReason;

/// How long after a request its answer may come.
const PATIENCE: i32 = Tick::span(30).cast_signed();

/// The flow's tuples, with the ports by which its Service knows it.
#[inline]
pub(super) fn as_requested(flow: &Flow) -> [Tuple; 2] {
    let ([forward, reply], [frontend, backend]) = (flow.tuples, flow.sequences.map(|port| port as u16));
    let is_transfer = flow.meta.protocol() == Protocol::Udp && frontend != 0;
    if is_transfer {
        [Tuple { dst_port: frontend, ..forward }, Tuple { src_port: backend, ..reply }]
    } else {
        flow.tuples
    }
}

impl<O: Observer> Decider<'_, '_, O> {
    /// The request that a datagram with no flow answers.
    #[inline]
    pub(super) fn tftp_request(&self, query: &Query<'_>) -> Option<Flow> {
        let (tables, tuple) = (self.context.tables, query.tuple.filter(|tuple| tuple.protocol == Protocol::Udp)?);
        let is_tftp = |request: &Flow| {
            let port = tables.frontend(request.forward()).and_then(|frontend| frontend.port.spec());
            request.reply().src_port == TFTP_PORT || port.is_some_and(|port| port.port == TFTP_PORT)
        };
        let is_waiting =
            |request: &Flow| request.meta.phase() == Phase::OneWay && request.meta.idle(self.context.now) < PATIENCE;
        let found =
            tables.tftp_ports().iter().filter_map(|&src_port| self.context.flows.find(&Tuple { src_port, ..tuple }));
        let mut requests =
            found.filter(|(_, direction)| *direction == Direction::Reply && !O::DRY_RUN).map(|(flow, _)| flow);
        requests.find(|request| is_waiting(request) && is_tftp(request))
    }

    #[cold]
    pub(super) fn open_transfer(&mut self, query: &Query<'_>, request: &Flow) -> Result<(), Stop> {
        let back = self.context.tables.network.route_back(&Ends::of(request), Direction::Reply, query.arrival.link);
        let server = self.vet_by(query, Direction::Reply, &back)?;
        let (standing, reply) =
            (self.standing(request, Direction::Reply, &server)?, query.tuple.ok_or(DropReason::NoFlow)?);
        if !self.is_expected(request, Direction::Reply, &server, &back) {
            return Err(DropReason::Spoofed.into());
        }
        let tuples = [Tuple { dst_port: reply.src_port, ..*request.forward() }, reply];
        if standing.orphaned || self.context.flows.find(&tuples[0]).is_some() {
            return Err(DropReason::FlowClash.into());
        }
        let flags = request.meta.without(Flags::REPLY_INTERNAL).flags();
        let meta = Meta::new(reply.src.is_v6(), Protocol::Udp, Phase::OneWay, flags, self.context.now);
        let ports = [request.forward().dst_port, request.reply().src_port].map(u32::from);
        let link = self.client_of(request, server.link).link_or_unknown();
        match self.commit(
            meta,
            &self.context.flows.keys(&tuples),
            ports,
            Shortcut::NONE,
            Account { link, counter: standing.counter, charge: None, bytes: None },
        ) {
            Err(Conflict::NoRoom) => Err(DropReason::TableFull.into()),
            Ok(()) | Err(Conflict::Taken) => Ok(()),
        }
    }
}
