//! Ends the open flows that their Service no longer admits, so that they stay ended whatever becomes of its rules.

use super::Context;
use super::judge::{Judge, Observer};
use crate::clock::Tick;
use crate::conntrack::{Flags, FlowTable};
use crate::spec::ServiceName;
use crate::tables::Tables;
use crate::verdict::DropReason;

struct Nobody;

impl Observer for Nobody {
    const DRY_RUN: bool = true;
}

/// A closed Service may only be mistyped or in doubt, so its flows wait for it unless it `is_leaving`.
pub fn end_refused(tables: &Tables, table: &FlowTable, now: Tick, is_leaving: impl Fn(&ServiceName) -> bool) {
    let context = Context { tables, flows: table.flows(), now };
    let judge = Judge::new(&context, Nobody);
    table.end_each(0..usize::MAX, now, tables, |flow| {
        let Some(frontend) = tables.frontend(flow.forward()).filter(|_| !flow.meta.has(Flags::EGRESS)) else {
            return false;
        };
        match frontend.port.access.admit(&tables.policy.gate, frontend.kind, &judge.client_of(flow)) {
            Err(DropReason::ServiceClosed) => is_leaving(&frontend.port.service.name),
            verdict => verdict.is_err(),
        }
    });
}
