//! Adds up the workers' and the programs' counters, and warns when they show that flows are refused for want of room.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use causeway_dataplane::{CarriedCounts, DropReason, LinkId, TablesBuilder, Tally};
use causeway_runtime::worker::{WorkerReport, Workers};

use crate::api;
use crate::gateway::notices::{Notices, Topic};

/// The drops that call for more SNAT ports, or for a larger flow table.
const SHORTAGES: [DropReason; 2] = [DropReason::SnatExhausted, DropReason::TableFull];
/// A warning about capacity stands until this long after the last such drop.
const SHORTAGE_MEMORY: Duration = Duration::from_secs(60);
const MOST_NAMED: usize = 8;

fn counters(tally: &Tally) -> api::Counters {
    let Tally { bytes, forwarded, passed, answered, .. } = *tally;
    api::Counters { packets: tally.packets(), bytes, forwarded, passed, answered, dropped: tally.dropped() }
}

/// The counts that are not zero, by the name of their reason.
pub(in crate::gateway) fn by_reason(drops: &[u64]) -> BTreeMap<String, u64> {
    let seen = DropReason::ALL.iter().zip(drops).filter(|(_, count)| **count > 0);
    seen.map(|(reason, &count)| (reason.name().to_owned(), count)).collect()
}

pub(super) fn of_all(reports: &[WorkerReport], carried: Tally) -> api::Stats {
    let (mut total, mut workers) = (carried, Vec::new());
    for (id, report) in reports.iter().enumerate() {
        let tally = report.counters.total();
        total += tally;
        workers.push(api::WorkerStats {
            id,
            core: Some(report.core),
            counters: counters(&tally),
            drops: by_reason(&tally.drops),
            flows_created: tally.flows_created,
            batches: report.batches,
            busy_seconds: report.busy.as_secs_f64(),
            latency: (&report.latency).into(),
        });
    }
    let latency = reports.iter().map(|report| report.latency.clone()).reduce(|sum, more| sum + more);
    api::Stats {
        total: counters(&total),
        kernel: api::Carried { packets: carried.forwarded, bytes: carried.bytes },
        drops: by_reason(&total.drops),
        flows_created: total.flows_created,
        free_frames: reports.iter().map(|report| report.free_frames as u64).sum(),
        total_frames: reports.iter().map(|report| report.total_frames as u64).sum(),
        latency: latency.as_ref().map(Into::into).unwrap_or_default(),
        workers,
        ..api::Stats::default()
    }
}

fn tally_of(workers: &Workers, links: impl IntoIterator<Item = LinkId>) -> Tally {
    let (mut tally, counters) = (Tally::default(), workers.counters());
    for link in links {
        counters.iter().for_each(|worker| tally += worker.link(link));
    }
    tally
}

/// A link's packets are counted under `id`, and its sockets' losses under `index`.
pub(super) fn of_link(
    workers: &Workers,
    carried: Option<&CarriedCounts>,
    name: &str,
    id: LinkId,
    index: u32,
) -> api::InterfaceStats {
    let (mut tally, lost) = (tally_of(workers, [id]), workers.link(index).drops);
    tally += carried.map(|counts| counts.link(id)).unwrap_or_default();
    let (ring_full, no_frame, invalid) = (lost.ring_full, lost.no_frame, lost.invalid);
    api::InterfaceStats {
        name: name.to_owned(),
        rx_packets: tally.packets(),
        rx_bytes: tally.bytes,
        tx_packets: tally.sent_packets,
        tx_bytes: tally.sent_bytes,
        dropped: tally.dropped(),
        drops: by_reason(&tally.drops),
        flows_created: tally.flows_created,
        kernel_drops: api::KernelDrops { ring_full, no_frame, no_socket: 0, invalid },
    }
}

/// The last total of each of `SHORTAGES`, and when one last rose.
#[derive(Default)]
pub(super) struct Shortages {
    totals: [u64; SHORTAGES.len()],
    rose_at: Option<Instant>,
}

impl Shortages {
    pub fn watch(&mut self, workers: &Workers, builder: &TablesBuilder, notices: &Notices) {
        let (tally, mut lines) = (tally_of(workers, builder.tables().links().map(|(link, ..)| link)), Vec::new());
        for (reason, total) in SHORTAGES.into_iter().zip(&mut self.totals) {
            if std::mem::replace(total, tally.drops[reason as usize]) < *total {
                let suffering = builder.services().filter(|service| builder.service_drops(&service.name, reason) > 0);
                let names: Vec<_> =
                    suffering.take(MOST_NAMED).map(|it| format!("Service {:?}", it.name.to_string())).collect();
                let whose = if names.is_empty() { "egress".to_owned() } else { names.join(", ") };
                let (name, meaning, remedy) = (reason.name(), reason.meaning(), reason.remedy());
                lines.push(format!("{whose}: new flows are dropped as {name}. {meaning} {remedy}"));
                self.rose_at = Some(Instant::now());
            }
        }
        if !lines.is_empty() || self.rose_at.is_some_and(|at| at.elapsed() > SHORTAGE_MEMORY) {
            notices.set(Topic::Capacity, lines);
        }
    }
}
