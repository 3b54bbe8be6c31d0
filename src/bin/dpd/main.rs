//! `dpd`: reads its command line and its config, sets up logging, and runs the gateway.

mod cli;
mod log;
mod panics;

use std::io::{self, Write};
use std::process::ExitCode;

use causeway_control::config::{Config, DEFAULT_DATA_DIR};
use causeway_control::{cluster, gateway, plan};
use clap::Parser;

use cli::Cli;
use log::Log;

/// Each `healthCheckNodePort` takes a descriptor on each address, so the usual soft limit of 1,024 is soon reached.
const WANTED_DESCRIPTORS: u64 = 1 << 20;

fn main() -> ExitCode {
    run(&Cli::parse()).unwrap_or_else(|error| {
        complain(error);
        ExitCode::FAILURE
    })
}

fn complain(error: impl std::fmt::Display) {
    writeln!(io::stderr(), "dpd: {error}").ok();
}

fn run(cli: &Cli) -> anyhow::Result<ExitCode> {
    let config = Config::load(&cli.config);
    if cli.close {
        // A gateway whose config is broken will not start, and needs this most.
        let data_dir = config.map_err(complain).map_or(DEFAULT_DATA_DIR.into(), |config| config.data_dir);
        gateway::close_last_frontends(&data_dir)?;
        return Ok(ExitCode::SUCCESS);
    }
    let config = config?;
    if cli.check {
        check(cli, config)?;
    } else if cli.cleanup {
        gateway::cleanup(&config)?;
    } else {
        return Ok(serve(cli, config));
    }
    Ok(ExitCode::SUCCESS)
}

fn serve(cli: &Cli, config: Config) -> ExitCode {
    let log = Log::start(config.log);
    panics::end_the_process();
    if let Err(error) = rlimit::increase_nofile_limit(WANTED_DESCRIPTORS) {
        tracing::warn!("cannot raise the limit on open files: {error}; raise it where dpd is started");
    }
    let failure = gateway::run(&cli.config, config, || log.lines_lost()).err().map(|error| error.to_string());
    let code = if failure.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
    log.finish(|| failure.into_iter().for_each(complain));
    code
}

/// Warnings are shown, and fail nothing: the gateway would run with them, as it would through an API server's outage.
fn check(cli: &Cli, mut config: Config) -> anyhow::Result<()> {
    use causeway_control::config::ApiAccess;

    gateway::check_build(&config)?;
    if cli.skip_manifests {
        cluster::manifests::check_paths(&std::mem::take(&mut config.manifests))?;
    }
    let warn = |warning: &dyn std::fmt::Display| drop(writeln!(io::stderr(), "dpd: warning: {warning}"));
    let mut planner = plan::Planner::new(&Config { api: ApiAccess::None, ..config.clone() });
    let (objects, warnings) = cluster::manifests::review(&config)?;
    planner.apply(objects);
    let services = planner.take_changes().len();
    warnings.iter().for_each(|warning| warn(warning));
    planner.take_warnings().iter().for_each(|warning| warn(warning));
    // A pod's service account is not there to be tried while its config is written.
    if matches!(config.api, ApiAccess::Kubeconfig(_)) {
        match cluster::try_access(&config.api) {
            Err(error) if error.is_ours() && !cli.skip_manifests => return Err(error.into()),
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
