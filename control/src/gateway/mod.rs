//! The running gateway: one loop on one thread, which turns every event into new tables.
//!
//! `start` brings it up, and `resume` first gets the last run's flows moving. Then news of Services goes through
//! `services`, and news of the kernel or the config through `host`, which has `links` attach the programs and sockets.
//! `reloading` says when the config is read, `upkeep` is what time alone calls for, `saving` what the next start needs,
//! `fleet` what is shared with other gateways, and `report` and `streams` answer `dpctl`.

mod data_dir;
mod error;
mod fleet;
mod host;
mod links;
mod listeners;
mod lost_routes;
mod notices;
mod reloading;
mod report;
mod resume;
mod saving;
mod services;
mod snat_ports;
mod start;
mod streams;
mod upkeep;
mod vacancies;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_dataplane::spec::PolicySpec;
use causeway_dataplane::{Tables, TablesBuilder};
use causeway_runtime::state::{FlowStore, NamespaceLock, StateDir};
use causeway_runtime::steering::Steering;
use causeway_runtime::worker::Workers;
use causeway_runtime::{Publisher, heap};
use ipnet::IpNet;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Interval, MissedTickBehavior};

pub use self::data_dir::close_last_frontends;
pub use self::error::GatewayError;
use self::fleet::Fleet;
use self::links::Links;
use self::lost_routes::LostRoutes;
use self::notices::{Notices, Topic};
use self::saving::Saving;
use self::streams::Taps;
use self::upkeep::Upkeep;
use self::vacancies::Vacancies;
use crate::api::{self, Call};
use crate::cluster::{FileWatcher, Object, Sources, Update};
use crate::config::Config;
use crate::fleet::Prober;
use crate::http::{Audience, Health, HealthChecks};
use crate::kernel::{self, Changes, HostNetwork, HostPort, Kernel, Monitor};
use crate::plan::{HostFacts, Planner, Probe};

const TICK: Duration = Duration::from_millis(250);

/// Runs the gateway until SIGTERM or SIGINT. Its programs and its state stay, for the next start.
///
/// `log_lines_lost` counts the lines that the log's reader was too slow for.
pub fn run(config_path: &Path, config: Config, log_lines_lost: impl Fn() -> u64) -> Result<(), GatewayError> {
    heap::share_between_threads();
    FlowStore::explain_bus_errors(&config.state_dir);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(GatewayError::Runtime)?;
    let outcome = LocalSet::new().block_on(&runtime, async {
        let (mut gateway, mut inputs) = start::start(config_path, config)?;
        loop {
            gateway.upkeep.log_lines_lost = log_lines_lost();
            match inputs.next(&mut gateway).await {
                Event::Stop => break,
                event => gateway.handle(event, &mut inputs),
            }
        }
        gateway.stop().await;
        Ok(())
    });
    // A name lookup may hang on a blocking thread, and must not hold the exit up.
    runtime.shutdown_background();
    outcome
}

/// Removes what a gateway with this config put into the kernel, the state directory and the data directory.
pub fn cleanup(config: &Config) -> Result<(), GatewayError> {
    kernel::check_capabilities()?;
    let state = StateDir::open(&config.state_dir)?;
    let _alone = NamespaceLock::take()?;
    let kernel = Kernel::open()?;
    kernel.cleanup(state.path()).and(kernel.reopen_frontends())?;
    if config.data_dir.exists() {
        StateDir::open_lasting(&config.data_dir)?.clear(&[])?;
    }
    Ok(state.clear(&[api::SOCKET_NAME])?)
}

/// A thread's result, or its panic.
fn joined<T>(outcome: std::thread::Result<T>) -> T {
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

struct Gateway {
    config_path: PathBuf,
    config: Config,
    reload_error: Option<String>,
    restart_needed: Vec<&'static str>,
    started: Instant,
    notices: Notices,
    draining: bool,

    kernel: Kernel,
    network: HostNetwork,
    links: Links,
    lost_routes: LostRoutes,
    listeners: listeners::Listeners,
    leftover_ports: snat_ports::LeftoverPorts,
    data: data_dir::DataDir,
    vacancies: Vacancies,
    facts: HostFacts,
    policy: PolicySpec,
    /// What `policy` drew, until a reconciliation reports it.
    policy_warnings: Vec<String>,
    /// The port, the ranges and the MTU that were last routed.
    service_routes: Option<(HostPort, Vec<IpNet>, u32)>,

    sources: Sources,
    planner: Planner,
    prober: Prober,
    /// The Services came from the last run, and whether the manifests have been read since.
    restored: bool,
    manifests_read: bool,

    steering: Steering,
    builder: TablesBuilder,
    tables: Publisher<Tables>,
    workers: Workers,
    flows: FlowStore,
    flows_restored: usize,

    health: watch::Sender<Health>,
    audience: watch::Sender<Audience>,
    health_checks: watch::Sender<HealthChecks>,
    health_check_failures: watch::Receiver<Vec<api::Warning>>,
    fleet: Fleet,
    taps: Taps,
    upkeep: Upkeep,
    saving: Saving,
    tasks: JoinSet<()>,
    state: Arc<StateDir>,
    _alone: NamespaceLock,
}

enum Event {
    Stop,
    HangUp,
    ConfigFile,
    Objects(Update),
    Probed(Probe, Option<String>),
    Sources,
    Kernel(Changes),
    Leadership,
    Call(Call),
    Tick,
}

/// Where events come from.
struct Inputs {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
    config_file: FileWatcher,
    monitor: Monitor,
    updates: mpsc::Receiver<Update>,
    probes: mpsc::Receiver<(Probe, Option<String>)>,
    calls: mpsc::Receiver<Call>,
    tick: Interval,
}

/// The other ends of the channels in `Inputs`.
struct Senders {
    updates: mpsc::Sender<Update>,
    probes: mpsc::Sender<(Probe, Option<String>)>,
    calls: mpsc::Sender<Call>,
}

impl Inputs {
    /// Opened before anything is read, so that no change falls in between.
    fn open(config_path: &Path) -> Result<(Self, Senders), GatewayError> {
        let listen = |kind| signal(kind).map_err(GatewayError::Runtime);
        let (updates, probes, calls) = (mpsc::channel(1024), mpsc::channel(1024), mpsc::channel(64));
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut config_file = FileWatcher::new(vec![config_path.to_owned()]);
        // A start takes the file as it is, and says that more may come.
        if config_file.is_unfinished() {
            config_file.report_again();
        }
        let inputs = Self {
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
            hang_up: listen(SignalKind::hangup())?,
            config_file,
            monitor: Monitor::open()?,
            updates: updates.1,
            probes: probes.1,
            calls: calls.1,
            tick,
        };
        Ok((inputs, Senders { updates: updates.0, probes: probes.0, calls: calls.0 }))
    }

    async fn next(&mut self, gateway: &mut Gateway) -> Event {
        // Handlers block, so the health and control tasks get their turn between any two.
        tokio::task::yield_now().await;
        tokio::select! {
            _ = self.terminate.recv() => Event::Stop,
            _ = self.interrupt.recv() => Event::Stop,
            _ = self.hang_up.recv() => Event::HangUp,
            () = self.config_file.changed() => Event::ConfigFile,
            Some(update) = self.updates.recv() => Event::Objects(update),
            Some((probe, failure)) = self.probes.recv() => Event::Probed(probe, failure),
            () = gateway.sources.status_changed() => Event::Sources,
            changes = self.monitor.changed() => Event::Kernel(changes),
            () = gateway.fleet.leadership_changed() => Event::Leadership,
            Some(call) = self.calls.recv() => Event::Call(call),
            _ = self.tick.tick() => Event::Tick,
        }
    }
}

/// Whether an update may hold a Service with an address that could be the host's own.
fn lists_external_ips(update: &Update) -> bool {
    match update {
        Update::Put(Object::Service(service)) => !service.external_ips.is_empty(),
        Update::Put(_) | Update::Deleted(..) | Update::Unavailable(_) => false,
        Update::Listed(..) | Update::Manifests(_) => true,
    }
}

impl Gateway {
    fn handle(&mut self, event: Event, inputs: &mut Inputs) {
        match event {
            Event::HangUp => inputs.config_file.report_again(),
            Event::ConfigFile => self.follow_config(&inputs.config_file),
            Event::Objects(update) => {
                let mut may_claim_host_port = false;
                // What has piled up meanwhile goes into the same snapshot.
                for update in [update].into_iter().chain(std::iter::from_fn(|| inputs.updates.try_recv().ok())) {
                    if let Update::Manifests(manifests) = &update {
                        self.manifests_read = true;
                        self.upkeep.lacks_a_manifest = manifests.iter().any(|manifest| manifest.objects.is_none());
                    }
                    may_claim_host_port |= lists_external_ips(&update);
                    self.planner.apply(update);
                }
                // The last reading may be a second old, and stands if this one fails.
                if may_claim_host_port {
                    self.read_host_sockets().ok();
                }
            }
            Event::Probed(probe, failure) => self.planner.set_probe(&probe, failure),
            Event::Sources => self.tell_planner_about_host(),
            Event::Kernel(changes) => self.follow_kernel(changes),
            Event::Leadership => self.fleet.is_stale = true,
            Event::Call(call) => self.answer(call),
            Event::Tick => self.tick(&mut inputs.config_file),
            Event::Stop => {}
        }
        self.follow_planner();
        self.update_audience();
        self.update_health();
        self.update_fleet();
    }

    fn publish(&mut self) {
        self.tables.publish(self.builder.tables().clone());
        self.upkeep.is_audience_stale = true;
    }

    async fn stop(mut self) {
        sd_notify::notify(&[sd_notify::NotifyState::Stopping]).ok();
        self.save_before_exit().await;
        self.fleet.stop().await;
        self.tasks.shutdown().await;
        tracing::info!("stopped; Service traffic is dropped until the next start, or until `dpd --cleanup`");
    }
}
