//! What time alone calls for: expiring flows, trying again, watching the workers and telling the supervisor.

use std::time::{Duration, Instant};

use causeway_dataplane::DropReason;
use causeway_runtime::state::Document;
use causeway_runtime::worker;
use sd_notify::NotifyState;

use super::{Gateway, TICK, Topic};
use crate::cluster::FileWatcher;
use crate::http::{Audience, Health};
use crate::kernel::Changes;

const TICKS_PER_SECOND: u64 = 1000 / TICK.as_millis() as u64;
/// The table is swept once in this many ticks. A lookup never returns an expired flow, so this only frees room.
const SWEEP_TICKS: u64 = 8 * TICKS_PER_SECOND;
/// For what the kernel does not announce, and for what failed last time.
const RECONCILE_TICKS: u64 = 10 * TICKS_PER_SECOND;
/// A worker goes round its loop four times a second even when idle.
const STUCK_AFTER: Duration = Duration::from_secs(3);
/// Restored Services make the gateway ready once the API server has failed, or has had this long to answer.
const API_PATIENCE: Duration = Duration::from_secs(5);
/// A supervisor waits no longer for the first Services. systemd's own limit is 90 s.
const SUPERVISOR_PATIENCE: Duration = Duration::from_secs(60);
/// How often a refused config is tried again.
const RELOAD_TICKS: u64 = 5 * TICKS_PER_SECOND;
/// How often the log repeats what could not be applied.
const REMINDER_TICKS: u64 = 60 * TICKS_PER_SECOND;
/// A warning about capacity stands until this long after the last such drop.
const CAPACITY_MEMORY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Upkeep {
    ticks: u64,
    /// The drops that call for more capacity: their last totals, and when one last rose.
    shortages: [u64; 2],
    short_at: Option<Instant>,
    pub announced_ready: bool,
    told_supervisor: bool,
    /// What was closed at the boot is now the programs' to guard.
    has_reopened: bool,
    /// Some manifest is broken, missing or still being written.
    pub lacks_a_manifest: bool,
    /// Nobody asked for the next reload, so the same refusal is not logged again.
    pub is_retrying_reload: bool,
    pub is_audience_stale: bool,
    /// Log lines that were dropped, and how many of them the log has owned up to.
    pub log_lines_lost: u64,
    log_lines_admitted: u64,
}

impl Gateway {
    pub(super) fn tick(&mut self, config_file: &mut FileWatcher) {
        self.upkeep.ticks += 1;
        let ticks = self.upkeep.ticks;
        let (table, part) = (self.flows.table(), (ticks % SWEEP_TICKS) as usize);
        let step = table.layout().records.div_ceil(SWEEP_TICKS as usize);
        table.sweep(part * step..(part + 1) * step, worker::now(), self.builder.tables());
        self.workers.maintain();
        self.tables.collect();
        self.close_idle_taps();
        while self.tasks.try_join_next().is_some() {}
        self.fleet.tick();
        self.save_services();

        let stuck = self.workers.silences().enumerate().filter(|&(_, silence)| silence > STUCK_AFTER);
        let stuck: Vec<_> =
            stuck.map(|(id, _)| format!("worker {id} is stuck; give its core to it alone, or restart dpd")).collect();
        self.notices.set(Topic::Workers, stuck);
        if self.notices.lines(Topic::needs_restart).next().is_none() {
            sd_notify::notify(&[NotifyState::Watchdog]).ok();
        }

        let is_due = ticks.is_multiple_of(TICKS_PER_SECOND);
        // A reconciliation would write into a directory that is not there.
        if is_due {
            self.mend_state_dir();
            self.retry_marks();
        }
        if ticks.is_multiple_of(RELOAD_TICKS) {
            self.retry_reload(config_file);
        }
        if ticks.is_multiple_of(RECONCILE_TICKS) {
            self.follow_kernel(Changes::ALL);
        } else if self.links.is_unsettled
            || self.links.has_newcomer_ready(&self.network)
            || is_due && !self.links.are_attached(&self.kernel, &self.steering)
        {
            self.reconcile();
        }
        if ticks.is_multiple_of(REMINDER_TICKS) {
            self.notices.remind();
            let lost = self.upkeep.log_lines_lost;
            if std::mem::replace(&mut self.upkeep.log_lines_admitted, lost) != lost {
                tracing::warn!("{lost} lines of this log have been dropped so far, as its reader did not keep up");
            }
        }
        if is_due {
            self.retry_steering();
            if self.notices.lines(|topic| topic == Topic::Ipv6).next().is_some() {
                self.make_room_for_ipv6();
            }
            self.look_for_vacancies();
            // The last reading stands if this one fails.
            self.read_host_sockets().ok();
            self.resolve_direct_neighbours(self.builder.services());
            self.watch_capacity();
            // A Service can gain a `healthCheckNodePort` with no change to the tables.
            self.upkeep.is_audience_stale = true;
        }
    }

    /// Every source has been heard, or the last run's Services stand in for it.
    fn is_loaded(&self) -> bool {
        let api_is_silent = || self.started.elapsed() > API_PATIENCE || self.has_api_failed();
        self.planner.is_synced() || self.restored && self.manifests_read && api_is_silent()
    }

    fn has_api_failed(&self) -> bool {
        self.sources.status().api.is_some_and(|api| api.errors > 0)
    }

    pub(super) fn is_ready(&self) -> bool {
        // To have no Service is the truth only if every manifest could be read.
        let knows_nothing = || self.upkeep.lacks_a_manifest && self.builder.services().next().is_none();
        self.upkeep.announced_ready || self.is_loaded() && !knows_nothing()
    }

    pub(super) fn update_audience(&mut self) {
        if !std::mem::take(&mut self.upkeep.is_audience_stale) {
            return;
        }
        let checks = self.health_checks.borrow();
        let services = checks.ports.values().filter_map(|check| self.builder.service(&check.service));
        let public = services.filter(|it| !it.access.internal_only && !it.access.closed && it.access.zones.is_none());
        let public = public.map(|service| service.name.clone()).collect();
        self.audience.send_replace(Audience { tables: Some(self.builder.tables().clone()), public });
    }

    pub(super) fn update_health(&mut self) {
        let health = Health {
            fault: self.notices.lines(Topic::makes_unfit).next().cloned(),
            needs_restart: self.notices.lines(Topic::needs_restart).next().is_some(),
            ready: self.is_ready(),
            draining: self.draining,
            node_leaving: self.planner.node_is_leaving(),
        };
        if health.ready && !std::mem::replace(&mut self.upkeep.announced_ready, true) {
            // A gateway that says it is ready must have something to restart from.
            self.save_services_now();
        }
        if !self.upkeep.has_reopened && (self.restored || self.planner.is_synced()) {
            let reopened = self.kernel.reopen_frontends();
            self.upkeep.has_reopened = reopened.is_ok();
            self.notices.set(Topic::Closed, reopened.err());
        }
        // A supervisor would end a start that waits for a manifest or the API server, and another would not mend either.
        if !self.upkeep.told_supervisor
            && (self.is_loaded() || self.has_api_failed() || self.started.elapsed() > SUPERVISOR_PATIENCE)
        {
            self.upkeep.told_supervisor = true;
            sd_notify::notify(&[NotifyState::Ready]).ok();
        }
        self.fleet.is_stale |= self.health.send_if_modified(|old| std::mem::replace(old, health.clone()) != health);
    }

    /// Stores whether the gateway drains, and whether it leads. Both hold whether or not they can be stored.
    pub(super) fn store_marks(&mut self) {
        let marks = [
            (Topic::Drain, Document::Drain, self.draining),
            (Topic::Leading, Document::Leading, self.fleet.was_leading),
        ];
        for (topic, document, is_set) in marks {
            let stored = match is_set {
                true if matches!(self.state.read(document), Ok(Some(_))) => Ok(()),
                true => self.state.write(document, &[]),
                false => self.state.delete(document),
            };
            let explain = |error| {
                format!("the change to `{}` is not stored, so a restart would undo it: {error}", document.name())
            };
            self.notices.set(topic, stored.err().map(explain));
        }
    }

    fn retry_marks(&mut self) {
        if self.notices.lines(|topic| matches!(topic, Topic::StateDir | Topic::Drain | Topic::Leading)).next().is_some()
        {
            self.store_marks();
        }
    }

    /// Warns when flows are refused for want of SNAT ports or of room in the table.
    fn watch_capacity(&mut self) {
        const REASONS: [DropReason; 2] = [DropReason::SnatExhausted, DropReason::TableFull];
        let (counters, tables) = (self.workers.counters(), self.builder.tables());
        let tallies: Vec<_> =
            counters.iter().flat_map(|worker| tables.links().map(|(link, ..)| worker.link(link))).collect();
        let totals = REASONS.map(|reason| tallies.iter().map(|tally| tally.drops[reason as usize]).sum::<u64>());
        let before = std::mem::replace(&mut self.upkeep.shortages, totals);
        let mut lines = Vec::new();
        for (reason, _) in
            REASONS.into_iter().zip(totals.into_iter().zip(before)).filter(|(_, (now, before))| now > before)
        {
            let suffers = |name: &_| self.builder.service_drops(name, reason) > 0;
            let names: Vec<_> =
                self.builder.services().map(|service| &service.name).filter(|name| suffers(name)).take(8).collect();
            let names: Vec<_> = names.iter().map(|name| format!("Service {:?}", name.to_string())).collect();
            let whose = if names.is_empty() { "egress".to_owned() } else { names.join(", ") };
            lines.push(format!(
                "{whose}: new flows are dropped as {}. {} {}",
                reason.name(),
                reason.meaning(),
                reason.remedy()
            ));
        }
        if !lines.is_empty() {
            self.upkeep.short_at = Some(Instant::now());
        }
        if !lines.is_empty() || self.upkeep.short_at.is_some_and(|at| at.elapsed() > CAPACITY_MEMORY) {
            self.notices.set(Topic::Capacity, lines);
        }
    }
}
