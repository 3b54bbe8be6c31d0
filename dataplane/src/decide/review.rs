//! Ends the open flows that are no longer admitted, so that they stay ended whatever becomes of the rules.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use ipnet::IpNet;

use super::observer::{Nobody, Observer};
use super::tftp::as_requested;
use super::{Context, Decider};
use crate::acl::Client;
use crate::address::Addr;
use crate::clock::Tick;
use crate::conntrack::{Flow, FlowTable, PortableFlow};
use crate::prefix::PrefixSet;
use crate::spec::{FrontendKind, Protocol, ServiceName};
use crate::tables::Tables;
use crate::verdict::DropReason;

/// Who refuses a flow.
pub struct Refuser<'a> {
    /// `None` if it goes to no Service.
    pub service: Option<&'a ServiceName>,
    /// A node port has its family's unspecified address.
    pub frontend: (Protocol, SocketAddr),
    /// The Service admits nobody, and may only be mistyped or in doubt.
    pub is_closed: bool,
}

impl<O: Observer> Decider<'_, '_, O> {
    /// Whether the rules admit an open flow from this client.
    pub(super) fn admit_flow(&self, flow: &Flow, client: &Client) -> Result<(), DropReason> {
        let (tables, [tuple, _]) = (self.context.tables, as_requested(flow));
        match tables.frontend(&tuple).filter(|_| !flow.is_beyond_services()) {
            Some(frontend) => tables.admit(frontend, tuple.dst, client),
            None => tables.admit_beyond(tuple.dst, Some(&tuple), client),
        }
    }
}

/// Why the rules now refuse a flow. A client with no route is not refused by zone or by node-port range, since those
/// depend on a link that may come back.
fn refusal(context: &Context<'_>, flow: &Flow) -> Option<DropReason> {
    if flow.is_beyond_services() && !context.tables.policy.gate.restricts() {
        return None;
    }
    let decider = Decider::new(context, Nobody);
    let client = decider.client_of(flow, None);
    let reason = decider.admit_flow(flow, &client).err()?;
    (client.link.is_some() || !matches!(reason, DropReason::Zone | DropReason::NodePortRange)).then_some(reason)
}

/// Why these tables would end a flow, if they would.
pub fn refusal_of(tables: &Tables, table: &FlowTable, flow: &PortableFlow, now: Tick) -> Option<DropReason> {
    let context = Context { tables, flows: table.flows(), now };
    let imagined = flow.to_flow(now)?;
    refusal(&context, &context.flows.find(imagined.forward()).map_or(imagined, |(found, _)| found))
}

/// Among `records`, ends each refused flow for which `is_final`.
pub fn end_refused(
    tables: &Tables,
    table: &FlowTable,
    records: Range<usize>,
    now: Tick,
    is_final: impl Fn(Refuser<'_>) -> bool,
) {
    let context = Context { tables, flows: table.flows(), now };
    table.end_each(
        records,
        now,
        tables.lifetimes(),
        |_| true,
        |flow| {
            let (reason, [mut tuple, _]) = (refusal(&context, flow)?, as_requested(flow));
            let frontend =
                if flow.is_beyond_services() { tables.port_of_other_node(&tuple) } else { tables.frontend(&tuple) };
            if frontend.is_some_and(|it| it.kind == FrontendKind::NodePort) {
                tuple.dst = tuple.dst.unspecified();
            }
            let (service, is_closed) = (frontend.map(|it| &it.port.service.name), reason == DropReason::ServiceClosed);
            is_final(Refuser { service, frontend: (tuple.protocol, tuple.destination()), is_closed })
                .then_some(Some(reason))
        },
    );
}

/// Of the flows whose clients are in `prefixes`, ends those that are refused and those whose address `has_passed_on`.
pub fn end_refused_in(
    tables: &Tables,
    table: &FlowTable,
    records: Range<usize>,
    now: Tick,
    prefixes: &[IpNet],
    has_passed_on: impl Fn(IpAddr) -> bool,
) {
    let (context, prefixes) = (Context { tables, flows: table.flows(), now }, PrefixSet::new(prefixes));
    table.end_each(
        records,
        now,
        tables.lifetimes(),
        |client: Addr| prefixes.contains(client),
        |flow| match refusal(&context, flow).filter(|&reason| reason != DropReason::ServiceClosed) {
            None => has_passed_on(flow.forward().src.ip()).then_some(None),
            reason => Some(reason),
        },
    );
}
