//! The pipeline's cost per packet: by `dpctl replay` beside VPP and the memory floor, and under harder conditions.
//!
//! The machine may be noisy, so every comparison alternates its two sides and sets best against best.

mod floor;
mod replayed;
mod report;
mod rig;
mod scaling;
mod vpp;
mod workload;

use std::path::PathBuf;

use clap::Parser;

use report::Report;

#[derive(Parser)]
struct Options {
    /// A build or an installation of VPP that has the cnat plugin: the folder that holds bin/vpp
    #[arg(long)]
    vpp: Option<PathBuf>,
    /// A tenth of the flows, for checking the benchmark itself
    #[arg(long)]
    quick: bool,
    /// How often each contender runs
    #[arg(long, default_value_t = 3)]
    rounds: u32,
    /// Run only the replays, or only the harder conditions
    #[arg(long, value_parser = ["replay", "scaling"])]
    only: Option<String>,
    /// Also write the figures to this file
    #[arg(long)]
    json: Option<PathBuf>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let (mut report, flows) = (Report::default(), if options.quick { 100_000 } else { 1_000_000 });
    if options.only.as_deref() != Some("scaling") {
        replayed::run(&mut report, options.vpp.as_deref(), flows, options.rounds)?;
    }
    if options.only.as_deref() != Some("replay") {
        scaling::established_flows(&mut report, flows, 8 * options.rounds);
        scaling::new_flows(&mut report, flows);
    }
    if let Some(path) = options.json {
        std::fs::write(path, serde_json::to_string_pretty(&report.rows)?)?;
    }
    Ok(())
}
