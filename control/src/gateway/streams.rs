//! Answers that take a while. Each is a task that works in small steps, so that the loop and the workers never wait.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ahash::HashMap;
use causeway_dataplane::spec::ServiceName;
use causeway_dataplane::{FlowInfo, FlowTable, LinkId, Summary, Tables, Verdict};
use causeway_runtime::worker::{self, Sample, Seen, Tap};

use super::Gateway;
use crate::api::{self, Call, FlowQuery, Reply, SampleQuery};

/// Records of the flow table that are read in one step.
const STEP: usize = 4096;
const ITEMS_PER_MESSAGE: usize = 256;
/// Every tap is offered every packet, and has its own buffers.
const MAX_TAPS: usize = 8;
const TAP_PAUSE: Duration = Duration::from_millis(10);

/// The readers of samples.
#[derive(Default)]
pub(super) struct Taps {
    /// Each with a token that its task holds too.
    open: Vec<(Arc<Tap>, Arc<()>)>,
    lost_by_closed: u64,
}

impl Taps {
    pub fn lost(&self) -> u64 {
        self.lost_by_closed + self.open.iter().map(|(tap, _)| tap.lost()).sum::<u64>()
    }

    fn list(&self) -> Vec<Arc<Tap>> {
        self.open.iter().map(|(tap, _)| tap.clone()).collect()
    }
}

fn steps(table: &FlowTable) -> impl Iterator<Item = Range<usize>> + use<> {
    (0..table.layout().records).step_by(STEP).map(|start| start..start + STEP)
}

fn service_of<'t>(flow: &FlowInfo, tables: &'t Tables) -> Option<&'t ServiceName> {
    tables.service_at(flow.protocol, flow.frontend).filter(|_| !flow.is_egress)
}

impl Gateway {
    pub(super) fn send_stats(&mut self, call: Call) {
        let (mut stats, table, tables) = (self.stats(), self.flows.table().clone(), self.tables.current());
        self.tasks.spawn_local(async move {
            let mut open: HashMap<&ServiceName, u64> = HashMap::default();
            for records in steps(&table) {
                let mut seen = false;
                table.visit(records, worker::now(), &tables, |flow| {
                    service_of(flow, &tables).into_iter().for_each(|name| *open.entry(name).or_default() += 1);
                    seen = true;
                    false
                });
                if seen {
                    tokio::task::yield_now().await;
                }
            }
            stats.services.iter_mut().for_each(|service| service.flows = open.get(&service.name).copied().unwrap_or(0));
            let is_used = |service: &api::ServiceStats| {
                service.packets + service.dropped + service.flows > 0 || !service.backends.is_empty()
            };
            stats.services.retain(is_used);
            call.answer(Reply::Stats(Box::new(stats)));
        });
    }

    pub(super) fn send_services(&mut self, services: Vec<api::Service>, call: Call) {
        self.tasks.spawn_local(async move {
            for part in services.chunks(ITEMS_PER_MESSAGE) {
                if call.replies.send(Reply::Services(part.to_vec())).await.is_err() {
                    return;
                }
            }
        });
    }

    pub(super) fn send_flows(&mut self, query: FlowQuery, call: Call) {
        let (table, tables) = (self.flows.table().clone(), self.tables.reader());
        self.tasks.spawn_local(async move {
            for records in steps(&table) {
                let (mut flows, tables) = (Vec::new(), tables.load_full());
                table.visit(records, worker::now(), &tables, |info| {
                    let flow = api::Flow {
                        protocol: info.protocol,
                        client: info.client,
                        frontend: info.frontend,
                        source: info.translated_client,
                        backend: info.backend,
                        service: service_of(info, &tables).cloned(),
                        state: info.phase.name().to_owned(),
                        age_seconds: info.age.as_secs(),
                        idle_seconds: info.idle.as_secs(),
                    };
                    let is_selected = flow.matches(&query.filter);
                    flows.extend(is_selected.then_some(flow));
                    is_selected && query.delete
                });
                drop(tables);
                if !flows.is_empty() && call.replies.send(Reply::Flows(flows)).await.is_err() {
                    return;
                }
                tokio::task::yield_now().await;
            }
        });
    }

    pub(super) fn send_samples(&mut self, query: SampleQuery, call: Call) {
        self.close_idle_taps();
        if self.taps.open.len() == MAX_TAPS {
            return call.answer(Reply::Error(format!("{MAX_TAPS} traces and captures are running already; end one")));
        }
        let tap = Arc::new(Tap::new(query.snap_length as usize, move |seen, tables| selects(&query, seen, tables)));
        let (token, tables) = (Arc::new(()), self.tables.reader());
        self.taps.open.push((tap.clone(), token.clone()));
        self.workers.set_taps(self.taps.list());
        self.tasks.spawn_local(async move {
            let _reading = token;
            let mut reported = None;
            while !call.replies.is_closed() {
                let next = || tap.take(|sample| describe(&sample, &tables.load()));
                let samples: Vec<_> = std::iter::from_fn(next).take(ITEMS_PER_MESSAGE).collect();
                let (is_behind, lost) = (samples.len() == ITEMS_PER_MESSAGE, tap.lost());
                if reported.replace(lost) != Some(lost) || !samples.is_empty() {
                    call.replies.send(Reply::Samples(api::Samples { samples, lost })).await.ok();
                }
                if is_behind { tokio::task::yield_now().await } else { tokio::time::sleep(TAP_PAUSE).await }
            }
        });
    }

    pub(super) fn close_idle_taps(&mut self) {
        let closed: Vec<_> = self.taps.open.extract_if(.., |(_, token)| Arc::strong_count(token) == 1).collect();
        if !closed.is_empty() {
            self.taps.lost_by_closed += closed.iter().map(|(tap, _)| tap.lost()).sum::<u64>();
            self.workers.set_taps(self.taps.list());
        }
    }
}

/// Runs on the workers, so it must not allocate.
fn selects(query: &SampleQuery, seen: &Seen, tables: &Tables) -> bool {
    let Some(before) = seen.before.0 else { return query.filter == api::Filter::default() && !query.drops_only };
    let after = seen.after.0.unwrap_or(before);
    let ends = [before.source, before.destination, after.source, after.destination];
    (!query.drops_only || matches!(seen.verdict, Verdict::Dropped(_)))
        && query.filter.matches(
            before.protocol,
            &ends,
            query.filter.service.as_ref().and_then(|_| seen.service(tables)),
        )
}

fn describe(sample: &Sample<'_>, tables: &Tables) -> api::Sample {
    let seen = &sample.seen;
    let name = |link| if link == LinkId::HOST { "lo" } else { tables.link_name(link).unwrap_or("unknown") }.to_owned();
    let ((before, length), (after, out_length)): ((Option<Summary>, _), (Option<Summary>, _)) =
        (seen.before, seen.after);
    api::Sample {
        time_ns: seen.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
        worker: seen.worker,
        interface: name(seen.link),
        out_interface: seen.out_link.map(name),
        outcome: seen.verdict.into(),
        service: seen.service(tables).cloned(),
        protocol: before.and_then(|before| before.protocol),
        source: before.map(|before| before.source),
        destination: before.map(|before| before.destination),
        out_source: after.map(|after| after.source),
        out_destination: after.map(|after| after.destination),
        length: length as u32,
        out_length: out_length as u32,
        before: sample.before.to_vec(),
        after: sample.after.to_vec(),
    }
}
