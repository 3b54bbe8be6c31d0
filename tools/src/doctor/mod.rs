//! Examines a gateway, and gives the remedy for each thing that is wrong. It changes nothing, and `dpd` may be down.
//!
//! `daemon` asks `dpd`, `cluster` the API server, and `host`, `interfaces` and `devices` the kernel. `services` judges the
//! Services against all of that, and `fleet` what would survive a failover.

mod cluster;
mod daemon;
mod devices;
mod fleet;
mod host;
mod interfaces;
mod services;

use causeway_control::config::Config;
use causeway_control::kernel::{Kernel, KernelError};
use causeway_control::printable;
use serde::Serialize;

use daemon::Presence;

/// How many names a check lists before it only counts the rest.
const MOST_NAMED: usize = 5;

/// How a check came out, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum CheckStatus {
    Ok,
    /// Nothing is wrong, but the operator should know.
    Note,
    /// Some traffic may not work, or the check could not be made.
    Warning,
    /// `dpd` cannot start, or traffic that it should carry cannot work.
    Failure,
}

/// One finding. A name appears once for each thing that is wrong under it. The texts hold no control characters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Check {
    pub name: String,
    pub status: CheckStatus,
    pub detail: String,
    pub remedy: Option<String>,
}

/// Runs every check. It blocks, so it must not be called on a tokio thread.
pub fn run(config: &Config) -> Vec<Check> {
    let mut report = Report::default();
    let daemon = daemon::check(config, &mut report);
    host::check_requirements(matches!(daemon, Presence::Running(_)), &mut report);
    if let Err(error) = check_network_and_services(config, daemon, &mut report) {
        report.topic("network").error(CheckStatus::Failure, &error);
    }
    report.0
}

fn check_network_and_services(config: &Config, daemon: Presence, report: &mut Report) -> Result<(), KernelError> {
    let daemon_runs = !matches!(daemon, Presence::Absent);
    let daemon = if let Presence::Running(daemon) = daemon { Some(daemon) } else { None };
    let kernel = Kernel::open()?;
    let mut mirror = kernel.mirror()?;
    let network = kernel.network_with(&mut mirror)?;
    let status = daemon.as_ref().map(|daemon| &daemon.status);
    interfaces::check(config, &kernel, &network, status, report);
    devices::check(config, status, report);
    host::check_forwarding(config, report);
    host::check_policy(&kernel, &mirror, report);
    host::check_firewall(config, &kernel, &mirror, report);
    fleet::check(config, &network, report);

    let sockets = kernel.host_sockets().map(Vec::from_iter);
    let services = match daemon {
        Some(daemon) => {
            cluster::check_running(&daemon.status, report);
            Some(daemon.services)
        }
        None => cluster::check_alone(config, &network, sockets.as_deref().unwrap_or_default(), report),
    };
    host::check_ports(config, &kernel, sockets, daemon_runs, services.as_deref().unwrap_or_default(), report);
    services::check(config, &network, services.as_deref(), report);
    Ok(())
}

#[derive(Default)]
struct Report(Vec<Check>);

/// The findings under one name.
struct Topic<'a> {
    checks: &'a mut Vec<Check>,
    name: String,
    found_something: bool,
}

impl Report {
    fn topic(&mut self, name: impl AsRef<str>) -> Topic<'_> {
        Topic { checks: &mut self.0, name: printable(name.as_ref()), found_something: false }
    }
}

impl Topic<'_> {
    fn add(&mut self, status: CheckStatus, detail: &str, remedy: Option<&str>) {
        self.found_something = true;
        let (detail, remedy) = (printable(detail), remedy.map(printable));
        self.checks.push(Check { name: self.name.clone(), status, detail, remedy });
    }

    fn warn(&mut self, detail: impl AsRef<str>, remedy: impl AsRef<str>) {
        self.add(CheckStatus::Warning, detail.as_ref(), Some(remedy.as_ref()));
    }

    fn fail(&mut self, detail: impl AsRef<str>, remedy: impl AsRef<str>) {
        self.add(CheckStatus::Failure, detail.as_ref(), Some(remedy.as_ref()));
    }

    /// Takes one of the project's own messages, which give their remedy after a semicolon.
    fn message(&mut self, status: CheckStatus, message: &str, other_remedy: &str) {
        let (detail, remedy) = message.split_once("; ").unwrap_or((message, other_remedy));
        self.add(status, detail, Some(remedy).filter(|it| !it.is_empty()));
    }

    fn error(&mut self, status: CheckStatus, error: &KernelError) {
        self.message(status, &error.to_string(), "run dpctl as root, in the gateway's network namespace");
    }

    /// Passes the check, unless something has been found.
    fn otherwise_ok(mut self, detail: impl AsRef<str>) {
        if !self.found_something {
            self.add(CheckStatus::Ok, detail.as_ref(), None);
        }
    }
}

fn named(items: impl IntoIterator<Item = impl ToString>) -> Option<String> {
    causeway_control::api::listed(items, MOST_NAMED)
}
