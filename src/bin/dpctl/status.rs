//! `dpctl status`.

use causeway_control::api::Status;

use crate::output::{BAD, DOUBTFUL, GOOD, Output, PLAIN};
use crate::table;
use crate::units::{age, counted, exact, list, percent, share};

/// Warnings past this many are left to the JSON form.
const WARNINGS_SHOWN: usize = 20;

pub fn show(status: &Status, out: &mut Output) -> anyhow::Result<()> {
    if out.is_json {
        return Ok(out.json(status)?);
    }
    let (style, state) = match status {
        _ if !status.faults.is_empty() => (BAD, "unhealthy"),
        Status { ready: false, .. } => (DOUBTFUL, "starting"),
        Status { draining: true, .. } => (DOUBTFUL, "draining; `dpctl undrain` ends it"),
        _ => (GOOD, "ready"),
    };
    out.field("State", style, state)?;
    status.faults.iter().try_for_each(|fault| out.field("Fault", BAD, fault))?;
    if status.unapplied > 0 {
        out.field("Unapplied", BAD, format!("{}; dpd keeps trying", counted(status.unapplied as u64, "change")))?;
    }
    out.field("Node", PLAIN, &status.node_name)?;
    status.announcer.iter().try_for_each(|node| out.field("Announcer", PLAIN, node))?;
    if status.fleet.excluded {
        let outcome = status
            .fleet
            .gives_way_to
            .as_ref()
            .map_or("serves, as no other gateway can".into(), |it| format!("gives way to {it}"));
        out.field("Excluded", DOUBTFUL, format!("its Node is excluded from load balancers, and it {outcome}"))?;
    }
    if status.fleet.replication.as_ref().is_some_and(|it| !it.synced) {
        out.field("Newcomer", DOUBTFUL, "it attracts no traffic until it has its peers' flows")?;
    }
    status
        .fleet
        .handover_waits_for
        .iter()
        .try_for_each(|what| out.field("Handover", DOUBTFUL, format!("waits for {what}")))?;
    let (uptime, workers) = (age(status.uptime_seconds), counted(status.workers as u64, "worker"));
    out.field("Daemon", PLAIN, format!("dpd {}, pid {}, up {uptime}, {workers}", status.version, status.pid))?;
    out.field("Config", PLAIN, &status.config_path)?;
    if let Some(error) = &status.reload_error {
        out.field("", BAD, format!("not reloaded: {error}"))?;
    }
    if !status.restart_needed.is_empty() {
        out.field("", DOUBTFUL, format!("restart dpd to apply: {}", list(&status.restart_needed)))?;
    }
    if status.log_lines_lost > 0 {
        out.field("Log", DOUBTFUL, format!("{} lost to a slow reader", counted(status.log_lines_lost, "line")))?;
    }
    for source in &status.sources {
        let (style, state) = match (&source.error, source.synced) {
            (Some(error), _) => (BAD, error.as_str()),
            (None, false) => (DOUBTFUL, "loading"),
            (None, true) => (PLAIN, "in sync"),
        };
        out.field("Source", style, format!("{}: {state}", source.name))?;
    }
    let backends = counted(status.backends as u64, "backend");
    out.field("Services", PLAIN, format!("{}, with {backends}", exact(status.services as u64)))?;
    let [flows, max, restored] = [status.flows, status.max_flows, status.flows_restored].map(exact);
    let fill = percent(share(status.flows, status.max_flows));
    out.field("Flows", PLAIN, format!("{flows} of {max} ({fill}); {restored} restored at start"))?;
    if status.named_addresses + status.blocks > 0 {
        let [named, blocked] = [status.named_addresses, status.blocks].map(|count| exact(count as u64));
        out.field("Clients", PLAIN, format!("{named} named, {blocked} blocked"))?;
    }
    if let Some(log) = &status.connection_log {
        let style = if log.lost > 0 { DOUBTFUL } else { PLAIN };
        out.field("Logged", style, format!("{}, {} lost", counted(log.records, "record"), exact(log.lost)))?;
    }
    out.field(
        "Path",
        PLAIN,
        format!("open flows go by the {}", if status.kernel_path { "kernel" } else { "workers" }),
    )?;

    let interfaces = status.interfaces.iter().map(|interface| {
        [
            interface.name.clone(),
            interface.scheme.map_or("not listed".into(), |scheme| scheme.to_string()),
            interface.attachment.to_string(),
            if interface.up { "up" } else { "down" }.into(),
            interface.queues.to_string(),
            interface.mtu.to_string(),
            interface.note.clone().or_else(|| interface.reason.clone()).unwrap_or_default(),
        ]
    });
    table::print_section(out, ["INTERFACE", "SCHEME", "ATTACHED", "LINK", ">QUEUES", ">MTU", "WHY"], interfaces)?;

    let peers = status.fleet.replication.iter().flat_map(|it| &it.peers);
    let peers = peers.map(|it| {
        [
            it.name.clone(),
            it.address.to_string(),
            it.state.to_string(),
            format!("{:.1} s", it.lag_seconds),
            it.error.clone().unwrap_or_default(),
        ]
    });
    table::print_section(out, ["PEER", "ADDRESS", "STATE", ">LAG", "WHY"], peers)?;

    let warnings = Vec::from_iter(status.warnings.iter().chain(&status.fleet.unannounced));
    if !warnings.is_empty() || !status.repairs.is_empty() {
        out.line("")?;
    }
    for warning in warnings.iter().take(WARNINGS_SHOWN) {
        let service = warning.service.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
        out.field("Warning", DOUBTFUL, service + &warning.message)?;
    }
    if warnings.len() > WARNINGS_SHOWN {
        out.field("", PLAIN, format!("and {} more, which `-o json` lists", warnings.len() - WARNINGS_SHOWN))?;
    }
    for repair in &status.repairs {
        out.field("Repaired", PLAIN, format!("{} ago: {}", age(repair.seconds_ago), repair.message))?;
    }
    Ok(())
}
