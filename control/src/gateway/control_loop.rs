//! The control loop: waits for news from any part of the gateway, and tells the parts that it concerns.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_runtime::state::{Document, NamespaceLock, StateDir, StateError};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::MissedTickBehavior;

use super::catalogue::Catalogue;
use super::datapath::Datapath;
use super::error::GatewayError;
use super::flags::Flag;
use super::fleet::Fleet;
use super::host::Host;
use super::notices::{Notices, Topic};
use super::reloading::LiveConfig;
use super::report::Report;
use super::roster::Roster;
use super::servers::Servers;
use super::start;
use crate::api::{self, Audience, Call, Reply, Request};
use crate::config::Config;
use crate::http::Health;
use crate::kernel::Changes;
use crate::{cluster, kernel};

const TICK: Duration = Duration::from_millis(250);
const TICKS_PER_SECOND: u64 = 1000 / TICK.as_millis() as u64;
/// How often the kernel is read afresh, for what it does not announce and for what failed last time.
const RECONCILE_TICKS: u64 = 10 * TICKS_PER_SECOND;
/// How often a refused config is tried again.
const RELOAD_TICKS: u64 = 5 * TICKS_PER_SECOND;
/// How often the log repeats what could not be applied.
const REMINDER_TICKS: u64 = 60 * TICKS_PER_SECOND;
/// A supervisor waits no longer for the first Services. systemd's own limit is 90 s.
const SUPERVISOR_PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Gateway {
    datapath: Datapath,
    host: Host,
    catalogue: Catalogue,
    roster: Roster,
    /// The Services or the config have changed since the grants were checked.
    are_grants_unchecked: bool,
    fleet: Fleet,
    servers: Servers,
    config: LiveConfig,
    notices: Notices,
    /// Draining outlasts a restart, since maintenance is what it is for.
    draining: Flag,
    started: Instant,
    told_supervisor: bool,
    /// SIGTERM and SIGINT.
    stop_signals: [Signal; 2],
    /// The locks come last, so that they are dropped after all that they protect.
    state: Arc<StateDir>,
    _alone: NamespaceLock,
}

impl Gateway {
    pub fn start(config_path: &Path, config: Config) -> Result<Self, GatewayError> {
        kernel::check_requirements()?;
        cluster::check_access(&config.api)?;
        let listen = |kind| signal(kind).map_err(GatewayError::Runtime);
        let stop_signals = [listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?];
        let (config, notices) =
            (LiveConfig::new(config_path, config, listen(SignalKind::hangup())?), Notices::default());
        let mut host = Host::open(config.get(), &notices)?;
        let state = Arc::new(StateDir::open(&config.get().state_dir)?);
        let _alone = NamespaceLock::take()?;
        let servers = Servers::bind(config.get())?;
        let (datapath, catalogue, roster, peers) = start::start(config.get(), &state, &mut host, &notices)?;
        Ok(Self {
            fleet: Fleet::new(Flag::read(&state, Document::Leading, Topic::Leading, &notices), peers, &notices),
            draining: Flag::read(&state, Document::Drain, Topic::Drain, &notices),
            started: Instant::now(),
            told_supervisor: false,
            datapath,
            host,
            catalogue,
            roster,
            are_grants_unchecked: true,
            servers,
            config,
            notices,
            stop_signals,
            state,
            _alone,
        })
    }

    pub async fn run(mut self, log_lines_lost: impl Fn() -> u64) {
        let (mut clock, mut ticks) = (tokio::time::interval(TICK), 0);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.notices.set_log_lines_lost(log_lines_lost());
            // Handlers block, so the health and control tasks get their turn between any two.
            tokio::task::yield_now().await;
            // Traffic ignores a new policy until it has been read, so it waits for no other news, however much there is.
            if let Some(changes) = self.host.changed_policies() {
                self.follow_kernel(changes);
                self.follow_catalogue();
                self.follow_health();
            }
            let [terminate, interrupt] = &mut self.stop_signals;
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                () = self.config.changed() => self.reload(),
                may_claim_host_port = self.catalogue.changed() => if may_claim_host_port {
                    self.read_host_sockets();
                },
                changes = self.host.changed() => self.follow_kernel(changes),
                () = self.datapath.revision_due() => self.datapath.revise(),
                hearsay = self.fleet.changed() => if let Some((entries, done)) = hearsay {
                    self.roster.merge(entries, &mut self.datapath, self.catalogue.data_dir());
                    done.send(()).ok();
                },
                Some(call) = self.servers.next_call() => self.answer(call),
                _ = clock.tick() => {
                    ticks += 1;
                    self.tick(ticks);
                }
            }
            self.follow_catalogue();
            self.follow_health();
        }
        self.stop().await;
    }

    async fn stop(mut self) {
        sd_notify::notify(&[NotifyState::Stopping]).ok();
        self.mend_state_dir();
        self.host.follow_blocks(&mut self.datapath);
        self.catalogue.stop(self.host.policy()).await;
        self.fleet.stop().await;
        self.servers.stop().await;
        self.datapath.stop();
        let dropped = if self.datapath.has_kernel_path() { "open flows go on, and other " } else { "" };
        tracing::info!("stopped; {dropped}Service traffic is dropped until the next start, or until `dpd --cleanup`");
    }

    /// Takes what the catalogue has decided into the datapath.
    fn follow_catalogue(&mut self) {
        let (changes, is_policy_changed) = self.catalogue.take_changes();
        if is_policy_changed {
            self.reconcile();
        }
        if !changes.is_empty() {
            let new = self.datapath.change_services(changes);
            self.host.resolve_direct_neighbours(&new, self.datapath.tables());
            self.fleet.note_services_changed();
            self.are_grants_unchecked = true;
        }
        if self.catalogue.planner().is_synced() && self.datapath.mark_synced() {
            self.reconcile();
            self.datapath.end_refused();
            tracing::info!("in step with {} Services", self.datapath.builder().services().count());
        }
        if self.catalogue.knows_frontends() {
            self.host.reopen_frontends();
        }
        let health_checks = self.catalogue.finish_changes();
        if self.datapath.take_published() || health_checks.is_some() {
            self.servers.follow_tables(self.datapath.builder(), self.host.policy(), health_checks);
        }
    }

    /// Tells the health endpoints, the supervisor and the fleet how fit the gateway is.
    fn follow_health(&mut self) {
        self.catalogue.settle_readiness(self.host.policy());
        let health = Health {
            fault: self.notices.lines(Topic::makes_unfit).into_iter().next(),
            needs_restart: !self.notices.lines(Topic::needs_restart).is_empty(),
            ready: self.catalogue.is_ready(),
            draining: self.draining.is_set(),
            node_leaving: self.catalogue.planner().node_is_leaving(),
        };
        if self.servers.set_health(&health) {
            self.fleet.mark_stale();
        }
        // A supervisor would end a start that waits for a manifest or the API server, and another would not mend either.
        if !self.told_supervisor
            && (self.catalogue.is_loaded()
                || self.catalogue.has_api_failed()
                || self.started.elapsed() > SUPERVISOR_PATIENCE)
        {
            self.told_supervisor = true;
            sd_notify::notify(&[NotifyState::Ready]).ok();
        }
        self.fleet.update(
            self.config.get(),
            &health,
            (&self.host, &self.roster),
            &mut self.catalogue,
            &mut self.datapath,
        );
    }

    fn follow_kernel(&mut self, changes: Changes) {
        if self.host.follow(changes, &mut self.datapath) {
            self.reconcile();
        }
    }

    fn reconcile(&mut self) {
        self.host.reconcile(self.catalogue.planner(), &mut self.datapath);
        self.catalogue.set_host(self.host.facts());
        self.fleet.mark_stale();
    }

    /// The last reading stands if this one fails.
    fn read_host_sockets(&mut self) {
        self.host.read_sockets(&mut self.datapath).ok();
        self.catalogue.set_host(self.host.facts());
    }

    fn reload(&mut self) {
        let Some(config) = self.config.reload(|new| self.host.prepare_for(new)) else { return };
        self.catalogue.set_config(config);
        self.host.set_config(config);
        self.datapath.set_connection_log(&config.connection_log);
        self.roster.set_config(config, &mut self.datapath);
        self.fleet.peers.set_config(config, &mut self.datapath);
        self.datapath.retry_zero_copy();
        self.follow_kernel(Changes::ALL);
        self.read_host_sockets();
        self.datapath.end_refused();
        self.are_grants_unchecked = true;
        self.check_grants();
        self.config.log_reloaded();
    }

    fn check_grants(&mut self) {
        if self.catalogue.planner().is_synced() && std::mem::take(&mut self.are_grants_unchecked) {
            self.notices.set(Topic::Grants, api::idle_grants(self.datapath.builder()));
        }
    }

    fn answer(&mut self, call: Call) {
        match &call.request {
            Request::Status => call.answer(Reply::Status(Box::new(self.report().status()))),
            Request::Stats => {
                let of_workers = self.datapath.worker_stats();
                self.datapath.send_stats(self.report().stats(of_workers), call);
            }
            &Request::BusiestClients(count) => self.datapath.send_busiest_clients(count, call),
            Request::Services(name) => self.report().send_services(name.clone(), call),
            Request::Flows(query) => self.datapath.send_flows(query.clone(), call),
            Request::Samples(query) => self.datapath.send_samples(query.clone(), call),
            Request::Explain(request) => {
                let reply = self.datapath.explain(request, &|frame| self.host.consult_firewall(frame));
                call.answer(reply);
            }
            Request::Change(change) => {
                let outcome = self.roster.change(change, &mut self.datapath, self.catalogue.data_dir());
                call.answer(Reply::of(outcome, |()| Reply::Done));
            }
            Request::Names => call.answer(Reply::Names(self.roster.list_names(self.datapath.builder()))),
            Request::Blocks => call.answer(Reply::Blocks(self.roster.list_blocks(self.datapath.builder()))),
            Request::Reach(request) => {
                let reply = Reply::of(request.answer(self.datapath.builder()), Reply::Reach);
                call.answer(reply);
            }
            Request::Audience(name) => {
                let reply = Reply::of(Audience::of(self.datapath.builder(), name), Reply::Audience);
                call.answer(reply);
            }
            Request::Trial(trial) => match Config::parse(&trial.text, trial.path.as_ref()) {
                Ok(config) => {
                    let policy = self.host.policy_under(&config, self.catalogue.planner());
                    self.datapath.send_doomed_flows(&policy, &self.roster.names_with(config.names()), call);
                }
                Err(error) => call.answer(Reply::Error(error.to_string())),
            },
            &Request::Drain(draining) => {
                if self.draining.set(draining) {
                    tracing::info!("{}", if draining { "draining" } else { "no longer draining" });
                }
                self.follow_health();
                call.answer(Reply::Status(Box::new(self.report().status())));
            }
        }
    }

    fn report(&self) -> Report<'_> {
        let Self { datapath, host, catalogue, roster, fleet, servers, config, notices, draining, started, .. } = self;
        let (draining, uptime) = (draining.is_set(), started.elapsed());
        Report { datapath, host, catalogue, roster, fleet, servers, config, notices, draining, uptime }
    }

    /// Does what time alone calls for.
    fn tick(&mut self, ticks: u64) {
        self.datapath.tick(ticks);
        self.fleet.tick(self.catalogue.planner());
        self.roster.expire(&mut self.datapath, || self.catalogue.data_dir());
        self.catalogue.save_in_background(self.host.policy());
        if self.notices.lines(Topic::needs_restart).is_empty() {
            sd_notify::notify(&[NotifyState::Watchdog]).ok();
        }
        let is_new_second = ticks.is_multiple_of(TICKS_PER_SECOND);
        // This comes first, or a reconciliation would write into a directory that is not there.
        if is_new_second {
            self.mend_state_dir();
        }
        if ticks.is_multiple_of(RELOAD_TICKS) {
            self.config.retry();
        }
        if ticks.is_multiple_of(RECONCILE_TICKS) {
            self.host.verify_routes();
            self.follow_kernel(Changes::ALL);
        } else if self.host.is_unsettled() || is_new_second && !self.host.has_all_programs(&self.datapath) {
            self.reconcile();
        }
        if ticks.is_multiple_of(REMINDER_TICKS) {
            self.notices.remind();
        }
        self.host.check_firewall(&mut self.datapath);
        self.host.follow_devices(&mut self.datapath);
        self.host.follow_blocks(&mut self.datapath);
        if is_new_second {
            self.datapath.check();
            self.fleet.check(&self.host);
            self.check_grants();
            self.host.ask_neighbours(self.datapath.builder());
            self.read_host_sockets();
        }
    }

    /// Has each owner put back what has been deleted from the state directory, or cut short there.
    fn mend_state_dir(&mut self) {
        let note = |path: &Path| {
            self.notices.note_repair(format!("{} was removed or damaged, and is being made again", path.display()));
        };
        let mut damaged = Vec::new();
        let mut mend = || -> Result<(), StateError> {
            if self.state.relock()? {
                note(self.state.path());
            }
            damaged = self.state.take_damaged();
            damaged.iter().for_each(|document| note(&self.state.path().join(document.name())));
            self.datapath.put_flows_back(&self.state, || self.fleet.peers.pause())?.iter().for_each(|path| note(path));
            Ok(())
        };
        self.notices.set(Topic::StateDir, mend().err());
        if self.catalogue.mend(&damaged) {
            damaged.extend([Document::Blocks, Document::Members]);
        }
        self.roster.mend(&damaged, || self.catalogue.data_dir());
        self.draining.mend(&damaged);
        self.fleet.mend(&damaged);
    }
}
