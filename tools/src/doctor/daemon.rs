//! Asks a running `dpd` how it is, and what it serves.

use causeway_control::api::{Service, Status};
use causeway_control::config::Config;

use super::{CheckStatus, Report, named};
use crate::client::{Client, ClientError};

/// What a running `dpd` has said.
pub(super) struct Daemon {
    pub status: Status,
    pub services: Vec<Service>,
}

pub(super) enum Presence {
    Absent,
    /// It runs, and is frozen or will not tell this user.
    Mute,
    Running(Box<Daemon>),
}

pub(super) fn check(config: &Config, report: &mut Report) -> Presence {
    let mut topic = report.topic("dpd");
    let client = Client::new(&config.state_dir);
    let daemon = match client.status().and_then(|status| Ok(Daemon { status, services: client.services(None)? })) {
        Ok(daemon) => daemon,
        Err(ClientError::NotRunning(path)) => {
            topic.warn(format!("not running: nothing listens on {}", path.display()), "start dpd");
            return Presence::Absent;
        }
        Err(error) => {
            let status =
                if matches!(error, ClientError::Denied(_)) { CheckStatus::Warning } else { CheckStatus::Failure };
            topic.message(status, &error.to_string(), "look at its log");
            return Presence::Mute;
        }
    };
    let status = &daemon.status;
    for fault in &status.faults {
        topic.message(CheckStatus::Failure, fault, "look at its log");
    }
    if !status.ready {
        topic.warn("not ready: it has yet to list every source of Services", "see the checks of its sources");
    }
    if status.draining {
        topic.warn("draining, so it attracts no new traffic", "end the drain once the maintenance is over");
    }
    if let Some(error) = &status.reload_error {
        topic.message(CheckStatus::Warning, &format!("the config file is not in force: {error}"), "correct the file");
    }
    if let Some(keys) = named(&status.restart_needed) {
        topic.warn(format!("changes to {keys} are not in force"), "restart dpd; connections survive it");
    }
    if status.flows > status.max_flows / 10 * 9 {
        let detail = format!("the flow table holds {} of {} flows", status.flows, status.max_flows);
        topic.warn(detail, "raise `conntrack.maxFlows` and restart dpd");
    }
    for warning in status.warnings.iter().filter(|warning| warning.service.is_none()) {
        topic.message(CheckStatus::Warning, &warning.message, "correct the config");
    }
    topic.otherwise_ok(format!("version {} is running and ready", status.version));
    Presence::Running(Box::new(daemon))
}
