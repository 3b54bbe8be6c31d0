//! Walks the flow table for `dpctl`. Each answer is a task that works in small steps, so the loop never waits for it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use causeway_dataplane::spec::ServiceName;
use causeway_dataplane::{Flags, FlowTable, PortableFlow, Tables, is_carried};
use causeway_runtime::{Publisher, worker};
use tokio::task::spawn_local;

use super::frequent::Frequent;
use crate::api::{self, Call, Reply};

/// Records of the flow table that are read in one step.
const STEP: usize = 4096;
pub(super) const ITEMS_PER_MESSAGE: usize = 256;
pub(super) const RELAY_PAUSE: Duration = Duration::from_millis(2);

fn steps(table: &FlowTable, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    (0..table.size().records).step_by(size).map(move |start| start..start + size)
}

fn service_of<'t>(flow: &PortableFlow, tables: &'t Tables) -> Option<&'t ServiceName> {
    tables.service_at(flow.protocol, flow.frontend).filter(|_| !flow.is_egress())
}

fn describe_flow(info: &PortableFlow, tables: &Tables, table: &FlowTable) -> api::Flow {
    api::Flow {
        protocol: info.protocol,
        client: info.client,
        client_name: tables.name_of(info.client.ip()).map(ToString::to_string),
        reason: None,
        frontend: info.frontend,
        source: info.translated_client,
        backend: info.backend,
        service: service_of(info, tables).cloned(),
        state: info.phase.to_string(),
        path: match () {
            () if info.flags.has(Flags::REPLICA) => api::Carrier::Peer,
            () if is_carried(tables, table, info) => api::Carrier::Kernel,
            () => api::Carrier::Workers,
        },
        age_seconds: info.age.as_secs(),
        idle_seconds: info.idle.as_secs(),
    }
}

/// Shows every flow to `visit`, unless the caller leaves first.
pub(super) async fn visit_in_steps(
    table: &FlowTable,
    tables: &Tables,
    call: &Call,
    mut visit: impl FnMut(&PortableFlow),
) {
    for records in steps(table, STEP).take_while(|_| !call.replies.is_closed()) {
        let mut seen = false;
        table.visit(records, worker::now(), tables.lifetimes(), |flow| {
            visit(flow);
            seen = true;
            false
        });
        if seen {
            tokio::task::yield_now().await;
        }
    }
}

pub(super) fn send_stats(mut stats: api::Stats, table: Arc<FlowTable>, tables: Arc<Tables>, call: Call) {
    spawn_local(async move {
        let mut open: HashMap<&ServiceName, u64> = HashMap::default();
        let mut ports = Frequent::new();
        let count = |flow: &PortableFlow| {
            service_of(flow, &tables).into_iter().for_each(|name| *open.entry(name).or_default() += 1);
            // A closed flow gives its port up to a new one.
            let holds_port =
                flow.translated_client.ip() != flow.client.ip() && flow.protocol.has_ports() && !flow.phase.is_over();
            if let Some(total) = holds_port.then(|| tables.snat_ports_of(flow.translated_client)).flatten() {
                ports.add((flow.protocol, flow.translated_client.ip(), flow.backend, total as u64));
            }
        };
        visit_in_steps(&table, &tables, &call, count).await;
        let pools = ports.into_counts().map(|((protocol, source, backend, total), used)| api::SnatPorts {
            protocol,
            source,
            backend,
            used,
            total,
        });
        stats.snat_ports = pools.max_by(|a, b| a.share().total_cmp(&b.share()));
        stats.services.iter_mut().for_each(|service| service.flows = open.get(&service.name).copied().unwrap_or(0));
        let is_used = |service: &api::ServiceStats| {
            service.packets + service.dropped + service.flows > 0 || !service.backends.is_empty()
        };
        stats.services.retain(is_used);
        call.answer(Reply::Stats(Box::new(stats)));
    });
}

/// Sends what `choose` makes of each flow, and if it `deletes` ends those.
pub(super) fn send_flows(
    choose: impl Fn(&PortableFlow, api::Flow) -> Option<api::Flow> + 'static,
    deletes: bool,
    table: Arc<FlowTable>,
    tables: &Publisher<Tables>,
    call: Call,
) {
    let tables = tables.reader();
    spawn_local(async move {
        let mut parts = steps(&table, ITEMS_PER_MESSAGE).peekable();
        // Nothing is read before there is room for it, so a client that stalls holds one small message.
        while parts.peek().is_some()
            && let Ok(room) = call.replies.reserve().await
        {
            let (mut flows, tables) = (Vec::new(), tables.load_full());
            for records in parts.by_ref().take(STEP / ITEMS_PER_MESSAGE) {
                table.visit(records, worker::now(), tables.lifetimes(), |info| {
                    let chosen = choose(info, describe_flow(info, &tables, &table));
                    chosen.map(|flow| flows.push(flow)).is_some() && deletes
                });
                if flows.len() >= ITEMS_PER_MESSAGE {
                    break;
                }
            }
            drop(tables);
            if !flows.is_empty() {
                room.send(Reply::Flows(flows));
            }
            while deletes && table.has_events_piling_up() {
                tokio::time::sleep(RELAY_PAUSE).await;
            }
            tokio::task::yield_now().await;
        }
    });
}
