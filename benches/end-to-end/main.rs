//! Packets a second through the real `dpd`, between two memif ports, beside VPP's `cnat` and `testpmd` on the same ports.
//!
//! A contender has one core for all its threads, and the generator another. The contenders take short turns. A rate
//! is the median of its turns, and a ratio the median of those between neighbouring turns.

mod contender;
mod frames;
mod generator;
#[path = "../options/mod.rs"]
mod options;
#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../report/mod.rs"]
mod report;
#[expect(dead_code, reason = "the pipeline's benchmark uses the rest")]
#[path = "../vpp/mod.rs"]
mod vpp;
#[expect(dead_code, reason = "the pipeline's benchmark uses the rest")]
#[path = "../workload/mod.rs"]
mod workload;

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Parser;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use self::contender::Entrant;
use self::frames::Sizes;
use self::generator::{Generator, Run, Traffic};
use self::report::{OURS, Report, Target, can_run, quantile};
use self::workload::Workload;

const TURN: Duration = Duration::from_millis(100);
/// A turn is void if the contender had emptied its ring before more than this share of its frames were put in. That
/// happens to `testpmd` while a hypervisor keeps the two CPUs on cores that share no cache.
const MOST_STARVED: f64 = 0.1;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    common: options::Common,
    /// How many turns each contender gets
    #[arg(long, default_value_t = 31)]
    rounds: u32,
    /// Run only the cases whose names contain this
    #[arg(long, default_value = "")]
    only: String,
}

/// The least that our rate should be, as a multiple of each peer's.
type Targets = &'static [(&'static str, f64)];

struct Bench<'a> {
    report: Report,
    /// Ours is first.
    entrants: Vec<Entrant<'a>>,
    core: usize,
    rounds: u32,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let [.., own_core, core] = causeway_runtime::worker::allowed_cores()[..] else { bail!("this needs two CPUs") };
    let mut own = CpuSet::new();
    own.set(own_core)?;
    sched_setaffinity(Pid::from_raw(0), &own)?;
    if options.common.vpp.is_none() {
        println!("SKIPPED: the comparison with VPP; give --vpp DIR");
    }
    let peers = [
        options.common.vpp.as_deref().map(Entrant::Vpp),
        can_run("testpmd", &["dpdk-testpmd"]).then_some(Entrant::Testpmd),
    ];
    let entrants = [Entrant::Causeway].into_iter().chain(peers.into_iter().flatten()).collect();
    let mut bench = Bench { report: Report::default(), entrants, core, rounds: options.rounds };

    let traffic = |workload: Workload, sizes: Sizes| Traffic { workload, sizes, buffer_len: sizes.room(workload.v6) };
    let small = |flows| traffic(Workload::of(flows), Sizes::Least);
    let (most, many) = if options.common.quick { (100_000, 10_000) } else { (1_000_000, 100_000) };
    let cases: [(String, Traffic, Targets); _] = [
        ("1000 flows".into(), small(1000), &[("VPP", 2.0), ("testpmd", 0.65)]),
        (format!("{many} flows"), small(many), &[("VPP", 3.0)]),
        (format!("{most} flows"), small(most), &[("VPP", 3.0)]),
        (format!("IMIX, {many} flows"), traffic(Workload::of(many), Sizes::Imix), &[]),
        (format!("IPv6, {many} flows"), traffic(Workload { v6: true, ..Workload::of(many) }, Sizes::Least), &[]),
        ("Buffers of 2 KiB, 1000 flows".into(), Traffic { buffer_len: 2048, ..small(1000) }, &[]),
    ];
    let is_wanted = |name: &str| name.contains(&options.only);
    for (name, traffic, targets) in cases.into_iter().filter(|(name, ..)| is_wanted(name)) {
        bench.established(&name, traffic, targets)?;
    }
    if is_wanted("All new flows") {
        bench.new_flows("All new flows", small(most))?;
    }
    if is_wanted("Loads") {
        bench.loads(small(many))?;
    }
    bench.report.save(options.common.json.as_deref());
    Ok(())
}

impl Bench<'_> {
    fn ready(&self, traffic: Traffic) -> Result<Vec<Generator>> {
        let establish = |&entrant| {
            let mut generator = Generator::start(entrant, traffic, self.core)?;
            generator.open().and_then(|_| generator.establish()).map(|()| generator)
        };
        self.entrants.iter().map(establish).collect()
    }

    /// By entrant, what `turn` gave in each round.
    fn in_turns<T>(&self, rounds: u32, mut turn: impl FnMut(usize) -> Result<T>) -> Result<Vec<Vec<T>>> {
        let mut all = Vec::from_iter(self.entrants.iter().map(|_| Vec::new()));
        for _ in 0..rounds {
            for (entrant, results) in all.iter_mut().enumerate() {
                results.push(turn(entrant)?);
            }
        }
        Ok(all)
    }

    /// `rates` are by entrant and round, and `None` for a turn in which the generator was the bottleneck.
    fn compare(&mut self, name: &str, rates: &[Vec<Option<f64>>], targets: Targets) {
        let named = Vec::from_iter(self.entrants.iter().map(|entrant| entrant.name()).zip(rates));
        for &(entrant, rates) in named.iter().filter(|(_, rates)| rates.iter().any(Option::is_some)) {
            self.report.figure(name, entrant, median(rates.iter().flatten().copied()) / 1e6, "Mpps");
        }
        for &(peer, theirs) in &named[1..] {
            let ratios =
                Vec::from_iter(rates[0].iter().zip(theirs).filter_map(|(ours, theirs)| Some((*ours)? / (*theirs)?)));
            let name = format!("{name}: {OURS} over {peer}, in {} rounds", ratios.len());
            if ratios.is_empty() {
                println!("SKIPPED {name}: the generator was the bottleneck in each");
                continue;
            }
            let ratio = median(ratios);
            match targets.iter().find(|(against, _)| *against == peer) {
                Some(&(_, least)) => self.report.judge(&name, ratio, "times", Target::AtLeast(least)),
                None => self.report.figure(&name, OURS, ratio, "times"),
            }
        }
    }

    fn established(&mut self, name: &str, traffic: Traffic, targets: Targets) -> Result<()> {
        let mut generators = self.ready(traffic)?;
        let runs = self.in_turns(self.rounds, |entrant| generators[entrant].offer(None, TURN))?;
        let rate = |run: &Run| (run.starved <= MOST_STARVED).then_some(run.delivered);
        self.compare(name, &Vec::from_iter(runs.iter().map(|runs| runs.iter().map(rate).collect())), targets);
        Ok(())
    }

    fn new_flows(&mut self, name: &str, traffic: Traffic) -> Result<()> {
        let open = |entrant: usize| Generator::start(self.entrants[entrant], traffic, self.core)?.open().map(Some);
        let rates = self.in_turns(self.rounds.div_ceil(5), open)?;
        self.compare(name, &rates, &[("VPP", 3.0)]);
        Ok(())
    }

    /// Each contender at twice and at half its own peak.
    fn loads(&mut self, traffic: Traffic) -> Result<()> {
        let mut generators = self.ready(traffic)?;
        let turns = self.in_turns(self.rounds, |entrant| {
            let generator = &mut generators[entrant];
            let peak = generator.offer(None, TURN)?.delivered;
            let share = generator.offer(Some(2.0 * peak), TURN)?.delivered / peak;
            Ok((100.0 * share, generator.offer(Some(peak / 2.0), TURN)?.latencies))
        })?;
        for (entrant, turns) in self.entrants.iter().zip(turns) {
            let (shares, latencies): (Vec<_>, Vec<_>) = turns.into_iter().unzip();
            let (name, share, mut latencies) = ("Delivered at twice the peak", median(shares), latencies.concat());
            match entrant {
                Entrant::Causeway => self.report.judge(name, share, "%", Target::AtLeast(95.0)),
                _ => self.report.figure(name, entrant.name(), share, "%"),
            }
            for (percentile, share) in [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999)] {
                let name = format!("Latency at half the peak, {percentile}");
                self.report.figure(&name, entrant.name(), quantile(&mut latencies, share), "µs");
            }
        }
        Ok(())
    }
}

fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    quantile(&mut Vec::from_iter(samples), 0.5)
}
