//! The pipeline's cost per packet: by `dpctl replay` beside VPP and the memory floor, and under harder conditions.
//!
//! The machine may be noisy, so every comparison alternates its two sides and sets best against best.

mod floor;
mod live;
mod memory;
#[path = "../options/mod.rs"]
mod options;
mod replayed;
mod replicated;
#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../report/mod.rs"]
mod report;
mod rig;
mod scaling;
#[expect(dead_code, reason = "the end-to-end benchmark uses the rest")]
#[path = "../vpp/mod.rs"]
mod vpp;
#[path = "../workload/mod.rs"]
mod workload;

use clap::Parser;

use report::{Report, Target};

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    common: options::Common,
    /// How often each contender runs
    #[arg(long, default_value_t = 6)]
    rounds: u32,
    /// Run only the replays, only a live worker's conditions, or only the harder conditions
    #[arg(long, value_parser = ["replay", "live", "scaling"])]
    only: Option<String>,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let (mut report, flows) = (Report::default(), if options.common.quick { 100_000 } else { 1_000_000 });
    let is_wanted = |part| options.only.as_deref().is_none_or(|only| only == part);
    if is_wanted("replay") {
        replayed::run(&mut report, options.common.vpp.as_deref(), flows, options.rounds)?;
    }
    if is_wanted("live") {
        live::run(&mut report, flows, 2 * options.rounds);
    }
    if is_wanted("scaling") {
        scaling::established_flows(&mut report, flows, 4 * options.rounds);
        scaling::new_flows(&mut report, flows);
        replicated::run(&mut report, flows)?;
    }
    report.save(options.common.json.as_deref());
    Ok(())
}

/// Reports two times per packet, and judges the first over the second.
fn compare(report: &mut Report, name: &str, first: (&str, f64), second: (&str, f64), target: Target) {
    [first, second].into_iter().for_each(|(contender, nanos)| report.figure(name, contender, nanos, "ns"));
    report.judge(&format!("{name}: {} over {}", first.0, second.0), first.1 / second.1, "times", target);
}
