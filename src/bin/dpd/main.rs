//! `dpd`: reads its command line and its config, sets up logging, and runs the gateway.

mod cli;
mod panics;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use causeway_control::config::{Config, LogConfig, LogFormat};
use causeway_control::{cluster, gateway, plan};
use clap::Parser;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use cli::Cli;

fn main() -> ExitCode {
    match run(&Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            writeln!(io::stderr(), "dpd: {error}").ok();
            ExitCode::FAILURE
        }
    }
}

fn run(cli: &Cli) -> anyhow::Result<()> {
    let config = Config::load(&cli.config)?;
    if cli.check {
        return check(cli, &config);
    }
    if cli.cleanup {
        return Ok(gateway::cleanup(&config)?);
    }
    start_logging(config.log);
    panics::end_the_process();
    Ok(gateway::run(&cli.config, config)?)
}

/// Warnings are shown, and fail nothing: the gateway would run with them, as it would through an API server's outage.
fn check(cli: &Cli, config: &Config) -> anyhow::Result<()> {
    use causeway_control::config::ApiAccess;

    let warn = |warning: &dyn std::fmt::Display| drop(writeln!(io::stderr(), "dpd: warning: {warning}"));
    let mut planner = plan::Planner::new(&Config { api: ApiAccess::None, ..config.clone() });
    let (objects, warnings) = cluster::manifests::review(config)?;
    planner.apply(objects);
    let services = planner.take_changes().len();
    warnings.iter().for_each(|warning| warn(warning));
    planner.take_warnings().iter().for_each(|warning| warn(warning));
    // A pod's service account is not there to be tried while its config is written.
    if matches!(config.api, ApiAccess::Kubeconfig(_)) {
        match cluster::try_access(&config.api) {
            Err(error) if error.is_ours() => return Err(error.into()),
            Err(error) => warn(&error),
            Ok(()) => {}
        }
    }
    let manifests = if config.manifests.is_empty() {
        String::new()
    } else {
        format!(", and so are the {services} Services in its manifests")
    };
    writeln!(io::stdout(), "{} is valid{manifests}", cli.config.display()).ok();
    Ok(())
}

fn start_logging(config: LogConfig) {
    // The libraries' complaints repeat what the gateway says in its own words.
    let others =
        if config.level == Level::TRACE { Level::DEBUG.into() } else { tracing::level_filters::LevelFilter::OFF };
    let filter = Targets::new().with_target("causeway", config.level).with_default(others);
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(filter);
    match config.format {
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
        LogFormat::Text => {
            let colour =
                io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
            registry.with(layer.with_ansi(colour)).init();
        }
    }
}
