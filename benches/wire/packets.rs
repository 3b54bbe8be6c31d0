//! What a packet costs, what overload does, and what idling costs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::Options;
use crate::contender::Contender;
use crate::report::{KUBE_PROXY, OURS, Report, Target};
use crate::rig::{Feed, Rig, Sample};
use crate::threads::Cores;
use crate::traffic::Flows;

const MANY: u64 = 131_072;
/// Twice this fits the kernel's default `nf_conntrack_max`, which belongs to the whole machine.
const NEW: u64 = 100_000;
const FLOOD: f64 = 1e8;
/// Keeps the pace sane after a flood of which nothing arrived.
const LEAST_RATE: f64 = 1e3;
/// Shares of the rate that a flood gets through. A contender's figure is its best at any of them.
const LOADS: [f64; 3] = [0.8, 1.0, 1.25];
/// The rates at which new flows are offered. No contender is charged for what it has no time to take.
const NEW_FLOW_RATES: [f64; 2] = [2e5, 5e5];
const WARMING_RATE: f64 = 1e5;

const ONE_FLOW: &str = "one flow";
const MANY_FLOWS: &str = "131,072 flows";
const NEW_FLOWS: &str = "new flows";
/// testpmd spins, so its CPU time means something only where the generator can keep it busy: with the sink charged.
const SATURATED: &str = "sink charged";

/// One contender's best over all rounds.
#[derive(Default)]
struct Best {
    nanos: BTreeMap<&'static str, f64>,
    peak: f64,
    /// The rates offered and delivered, as shares of the round's peak.
    overloads: Vec<(f64, f64)>,
}

impl Best {
    fn note(&mut self, work: &'static str, samples: &[Sample]) {
        let nanos = samples.iter().map(|sample| sample.nanos_per_packet).fold(f64::INFINITY, f64::min);
        self.nanos.entry(work).and_modify(|best| *best = best.min(nanos)).or_insert(nanos);
    }
}

fn offer(rig: &mut Rig, options: &Options, work: &str, flows: Flows, rate: f64) -> Sample {
    let sample = rig.offer(flows, rate, Duration::from_millis(if options.quick { 200 } else { 300 }));
    if options.verbose {
        let Sample { offered, delivered, nanos_per_packet } = sample;
        eprintln!("  {work}: {offered:.0} offered, {delivered:.0} delivered a second, {nanos_per_packet:.0} ns each");
    }
    sample
}

/// A flood, and then each of `LOADS`.
fn sweep(rig: &mut Rig, options: &Options, work: &str, flows: Flows) -> Vec<Sample> {
    let flood = offer(rig, options, work, flows, FLOOD);
    let paced = LOADS.map(|load| offer(rig, options, work, flows, load * flood.delivered.max(LEAST_RATE)));
    paced.into_iter().chain([flood]).collect()
}

fn round(rig: &mut Rig, has_flows: bool, feed: Feed, options: &Options, best: &mut Best) {
    if has_flows {
        for (first, rate) in [0, NEW].into_iter().zip(NEW_FLOW_RATES) {
            best.note(NEW_FLOWS, &[offer(rig, options, NEW_FLOWS, Flows::New { first, count: NEW }, rate)]);
        }
        // Makes the flows whose first packet was lost.
        rig.offer(Flows::New { first: 0, count: MANY }, WARMING_RATE, Duration::from_secs(2));
        offer(rig, options, "warming up", Flows::Known(MANY), FLOOD);
        best.note(MANY_FLOWS, &sweep(rig, options, MANY_FLOWS, Flows::Known(MANY)));
        best.note(ONE_FLOW, &sweep(rig, options, ONE_FLOW, Flows::Known(1)));
    }
    if feed == Feed::Frames {
        rig.charge_sink();
        let samples = sweep(rig, options, "peak", Flows::Known(1));
        best.note(SATURATED, &samples);
        let peak = samples.iter().map(|sample| sample.delivered).fold(LEAST_RATE, f64::max);
        let overload = offer(rig, options, "overload", Flows::Known(1), 2.0 * peak);
        best.peak = best.peak.max(peak);
        best.overloads.push((overload.offered / peak, overload.delivered / peak));
    }
}

pub fn cost(contenders: &[Contender<'_>], feed: Feed, cores: Cores, options: &Options, report: &mut Report) {
    let mut results: BTreeMap<_, Best> = BTreeMap::new();
    for _ in 0..options.rounds() {
        for &contender in contenders {
            if options.verbose {
                eprintln!("{}", contender.name());
            }
            let mut rig = Rig::new(contender, feed, cores, options);
            let best = results.entry(contender.name()).or_default();
            round(&mut rig, !matches!(contender, Contender::Testpmd), feed, options, best);
        }
    }

    let case = if feed == Feed::Frames { "wire" } else { "pod-like" };
    let [one, many, new] = if feed == Feed::Frames { [8.0, 4.5, 4.5] } else { [1.7, 1.7, 1.3] };
    let peers = [
        (SATURATED, "testpmd", 0.9),
        (ONE_FLOW, KUBE_PROXY, one),
        (MANY_FLOWS, KUBE_PROXY, many),
        (NEW_FLOWS, KUBE_PROXY, new),
    ];
    let nanos = |contender, work| results.get(contender)?.nanos.get(work).copied();
    for work in [ONE_FLOW, MANY_FLOWS, NEW_FLOWS, SATURATED] {
        for (contender, nanos) in results.keys().filter_map(|&name| Some((name, nanos(name, work)?))) {
            report.figure(&format!("{case}, {work}: CPU per packet"), contender, nanos, "ns");
        }
        for (_, peer, target) in peers.into_iter().filter(|&(of, ..)| of == work) {
            let Some((theirs, ours)) = nanos(peer, work).zip(nanos(OURS, work)) else { continue };
            let name = format!("{case}, {work}: packets per CPU second against {peer}");
            report.judge(&name, theirs / ours, "times", Target::AtLeast(target));
        }
    }
    for (&contender, best) in results.iter_mut().filter(|(_, best)| !best.overloads.is_empty()) {
        best.overloads.sort_by(|a, b| a.1.total_cmp(&b.1));
        let (offered, delivered) = best.overloads[best.overloads.len() / 2];
        report.figure("overload: peak rate", contender, best.peak / 1e6, "Mpps");
        report.figure("overload: offered, of the peak", contender, 100.0 * offered, "%");
        let name = "overload: delivered, of the peak";
        match contender {
            OURS => report.judge(name, 100.0 * delivered, "%", Target::AtLeast(90.0)),
            _ => report.figure(name, contender, 100.0 * delivered, "%"),
        }
    }
}

/// With flows in the table, and for long enough to take in all that dpd does by the clock.
pub fn idle(dpd: Contender<'_>, cores: Cores, options: &Options, report: &mut Report) {
    let mut rig = Rig::new(dpd, Feed::Frames, cores, options);
    rig.offer(Flows::New { first: 0, count: NEW }, NEW_FLOW_RATES[0], Duration::from_millis(500));
    let (started, before) = (Instant::now(), rig.cpu_time());
    std::thread::sleep(Duration::from_secs(if options.quick { 3 } else { 10 }));
    let share = rig.cpu_time().saturating_sub(before).div_duration_f64(started.elapsed());
    report.judge("idle: CPU", 100.0 * share, "% of a core", Target::AtMost(1.0));
}
