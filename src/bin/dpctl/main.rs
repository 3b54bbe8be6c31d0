//! `dpctl`: asks a running `dpd`, or works offline, and presents the answer.

mod access;
mod capture;
mod cli;
mod doctor;
mod drain;
mod explain;
mod flows;
mod manual;
mod output;
mod replay;
mod roster;
mod sampling;
mod services;
mod stats;
mod status;
mod table;
mod trace;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;

use causeway_control::api::RosterChange;
use causeway_control::config::DEFAULT_STATE_DIR;
use causeway_tools::client::Client;
use clap::Parser;

use cli::{Cli, Command};
use output::{Output, note};

/// A mistake in the command line that shows only after it is parsed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongCall(String);

fn main() -> ExitCode {
    let cli = Cli::parse();
    let mut out = Output::new(cli.output);
    let result = run(cli, &mut out);
    let Err(error) = result.and(out.flush().map_err(Into::into)) else { return ExitCode::SUCCESS };
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    if causes.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    note(format_args!("{error:#}"));
    ExitCode::from(if error.is::<WrongCall>() { 2 } else { 1 })
}

fn run(cli: Cli, out: &mut Output) -> anyhow::Result<()> {
    let client = &Client::new(cli.state_dir.as_deref().unwrap_or(DEFAULT_STATE_DIR.as_ref()));
    match cli.command {
        Command::Status => status::show(&client.status()?, out),
        Command::Stats(args) => stats::run(&args, client, out),
        Command::Services(args) => services::run(args, client, out),
        Command::Flows(args) => flows::run(args, client, out),
        Command::Explain(args) => explain::run(args, client, out),
        Command::Access(args) => access::run(args, client, out),
        Command::Client(command) => roster::client(command, client, out),
        Command::Block(args) => roster::block(args, client),
        Command::Unblock { address } => Ok(client.change(RosterChange::Unblock(address))?),
        Command::Blocks => roster::blocks(client, out),
        Command::Trace(args) => trace::run(args, client, out),
        Command::Capture(args) => capture::run(args, client, out),
        Command::Replay(args) => replay::run(&args, out),
        Command::Doctor(args) => doctor::run(args, cli.state_dir, client, out),
        Command::Init => doctor::init(out),
        Command::Drain(args) => drain::run(&args, client, out),
        Command::Undrain => drain::show(&client.drain(false)?, out),
        Command::Completions { shell } => manual::completions(shell, out),
        Command::Man { directory } => manual::pages(directory.as_deref(), out),
    }
}
