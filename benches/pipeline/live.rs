//! What the pipeline costs as a live worker runs it, beside the easy conditions of a replay.

use std::time::Duration;

use causeway_dataplane::Tick;

use crate::report::{OURS, Report};
use crate::rig::{Rig, SLICE, Setting};
use crate::workload::{Kind, PODS, WAN, Workload, mix};

/// A busy DPDK port, whose buffers have headers between them, and with no other link the records in a file.
const DPDK: Setting = Setting { spacing: 2368, has_huge_index: false, ..Setting::REPLAY };
/// A busy AF_XDP socket under the default config.
const SOCKET: Setting = Setting { spacing: 2048, has_huge_records: false, ..DPDK };
/// How many times the table's flows are replaced, a quarter at a time.
const GENERATIONS: u32 = 2;

/// A rig whose clock moves, and whose flows have come and gone.
struct Aged {
    rig: Rig,
    /// The numbers of its flows.
    flows: Vec<u32>,
}

impl Aged {
    fn new(setting: Setting, workload: Workload, max_flows: u32) -> Self {
        let (mut rig, mut flows, mut next) = (Rig::with(setting, workload, max_flows).0, Vec::new(), 0);
        for round in 0..=4 * u64::from(GENERATIONS) {
            let ends = |client: std::net::SocketAddr| mix(round << 32 | u64::from(client.port())).is_multiple_of(4);
            rig.table.visit(0..usize::MAX, Tick::at(rig.clock), rig.tables.lifetimes(), |flow| ends(flow.client));
            flows.retain(|&flow| !ends(workload.ends(flow).0));
            rig.clock += Duration::from_secs(1);
            rig.table.sweep(0..usize::MAX, Tick::at(rig.clock), rig.tables.lifetimes(), rig.tables.stamps());

            let new = next..next + workload.flows - flows.len() as u32;
            let (_, replies) = rig.open(new.clone(), Kind::Udp);
            rig.forward(new.len() as u32, |n| (replies[n as usize], Kind::Udp, PODS));
            rig.forward(new.len() as u32, |n| (workload.ends(new.start + n), Kind::Udp, WAN));
            next = new.end;
            flows.extend(new);
        }
        Self { rig, flows }
    }

    /// The clock goes as at ten million packets a second.
    fn requests(&mut self) -> f64 {
        let workload = self.rig.workload;
        self.rig.clock += Duration::from_micros(SLICE.into()) / 10;
        self.rig.slice(|at| (workload.ends(self.flows[at as usize]), Kind::Udp, WAN))
    }
}

pub fn run(report: &mut Report, most_flows: u32, rounds: u32) {
    for flows in [1000, most_flows / 10, most_flows] {
        let workload = Workload::of(flows);
        let (mut easy, _) = Rig::new(workload, most_flows);
        easy.establish([Kind::Udp; 3]);
        let settings = [
            ("aged, with a moving clock", Setting::REPLAY),
            ("as a DPDK worker", DPDK),
            ("as a DPDK worker, were the index on huge pages", Setting { has_huge_index: true, ..DPDK }),
            ("as an AF_XDP worker", SOCKET),
            ("as an AF_XDP worker, in batches of 32", Setting { batch: 32, ..SOCKET }),
        ];
        let mut live = settings.map(|(_, setting)| (Aged::new(setting, workload, most_flows), Vec::new()));
        let mut base = Vec::new();
        for _ in 0..rounds {
            // The first slice of each turn refills the caches. A moving clock costs some slices more than others.
            let turn = |slice: &mut dyn FnMut() -> f64| (0..9).map(|_| slice()).skip(1).sum::<f64>() / 8.0;
            base.push(turn(&mut || easy.requests()));
            live.iter_mut().for_each(|(aged, times)| times.push(turn(&mut || aged.requests())));
        }
        let median = |times: &mut [f64]| crate::report::quantile(times, 0.5);
        report.figure(&format!("{flows} flows, as replayed"), OURS, median(&mut base), "ns");
        for ((name, _), (_, times)) in settings.iter().zip(&mut live) {
            report.figure(&format!("{flows} flows, {name}"), OURS, median(times), "ns");
        }
    }
}
