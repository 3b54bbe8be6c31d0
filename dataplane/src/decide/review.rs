//! Ends the open flows that their Service no longer admits, so that they stay ended whatever becomes of its rules.

use std::net::SocketAddr;

use super::observer::Nobody;
use super::tftp::as_requested;
use super::{Context, Decider};
use crate::clock::Tick;
use crate::conntrack::{Flags, FlowTable};
use crate::spec::{FrontendKind, Protocol, ServiceName};
use crate::tables::Tables;
use crate::verdict::DropReason;

/// Who refuses a flow.
pub struct Refuser<'a> {
    pub service: &'a ServiceName,
    /// A node port has its family's unspecified address.
    pub frontend: (Protocol, SocketAddr),
    /// The Service admits nobody, and may only be mistyped or in doubt.
    pub is_closed: bool,
}

/// Ends each refused flow for which `is_final`. One whose client has no route now waits for its link.
pub fn end_refused(tables: &Tables, table: &FlowTable, now: Tick, is_final: impl Fn(Refuser<'_>) -> bool) {
    let context = Context { tables, flows: table.flows(), now };
    let decider = Decider::new(&context, Nobody);
    table.end_each(0..usize::MAX, now, tables.lifetimes(), |flow| {
        let [mut tuple, _] = as_requested(flow);
        let Some(frontend) = tables.frontend(&tuple).filter(|_| !flow.meta.has(Flags::EGRESS)) else { return false };
        let client = decider.client_of(flow, None);
        let Err(reason) = frontend.port.access.admit(&tables.policy.gate, frontend.kind, &client) else { return false };
        if frontend.kind == FrontendKind::NodePort {
            tuple.dst = tuple.dst.unspecified();
        }
        let is_away = !client.is_host() && decider.route_to_client(flow, None).hops.is_empty();
        let is_unplaced = is_away && matches!(reason, DropReason::Zone | DropReason::NodePortRange);
        let (service, is_closed) = (&frontend.port.service.name, reason == DropReason::ServiceClosed);
        !is_unplaced && is_final(Refuser { service, frontend: (tuple.protocol, tuple.destination()), is_closed })
    });
}
