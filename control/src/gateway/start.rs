//! Starting up, in the order that gets open flows moving soonest and leaves nothing behind on failure.
//!
//! Until the new programs are attached, those of the last run go on dropping our traffic. So the new ones first learn
//! every flow and frontend. Then the workers get their sockets, and only then are most Services compiled, since open
//! flows need only those that may refuse them.

use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use causeway_dataplane::spec::{AccessSpec, FrontendKind, LinkKind, PolicySpec, ServiceSpec};
use causeway_dataplane::{Readiness, Recovery, TablesBuilder};
use causeway_runtime::Publisher;
use causeway_runtime::state::{Document, FlowFile, FlowStore, NamespaceLock, SetAside, StateDir, StateError};
use causeway_runtime::steering::{IndexMap, Predecessor, Steering};
use causeway_runtime::worker::{self, Workers};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::links::Role;
use super::{Fleet, Gateway, GatewayError, Inputs, Links, Notices, Senders, Taps, Topic, Upkeep, links};
use crate::api::Server;
use crate::cluster::{self, Sources};
use crate::config::Config;
use crate::fleet::Prober;
use crate::http::{self, Health, HealthChecks, Listener};
use crate::kernel::{self, HostNetwork, Kernel};
use crate::plan::{HostFacts, Planner};

/// The kernel frees a dead process's queues within about a tenth of a second.
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);
const QUEUE_RETRY: Duration = Duration::from_millis(2);

/// The thread that indexes the stored flows while everything else is made ready.
type Adopting = JoinHandle<Result<Recovery, StateError>>;

pub(super) fn start(config_path: &Path, config: Config) -> Result<(Gateway, Inputs), GatewayError> {
    kernel::check_requirements()?;
    cluster::check_access(&config.api)?;
    let (inputs, senders) = Inputs::open(config_path)?;
    let kernel = Kernel::open()?;
    let network = kernel.network()?;
    check_host(&config, &kernel, &network)?;
    let state = Arc::new(StateDir::open(&config.state_dir)?);
    let alone = NamespaceLock::take()?;

    let is_first = kernel.hooked_links()?.is_empty();
    let mut set_aside = Vec::new();
    let (mut gateway, adopting) =
        assemble(config_path, config, kernel, network, (state, alone), senders, &mut set_aside)?;
    if let Err(error) = gateway.attach(adopting) {
        // What an earlier run attached stays, so that its flows wait for a start that works.
        if is_first {
            gateway.kernel.cleanup(gateway.state.path()).ok();
        }
        return Err(error);
    }
    gateway.notices.set(Topic::SetAside, set_aside);
    tracing::info!(
        "forwarding with {} workers on {} interfaces; {} flows taken over",
        gateway.workers.counters().len(),
        gateway.policy.interfaces.len(),
        gateway.flows_restored
    );
    Ok((gateway, inputs))
}

pub(super) fn check_host(config: &Config, kernel: &Kernel, network: &HostNetwork) -> Result<(), GatewayError> {
    let links =
        network.spec.links.iter().filter(|link| link.kind != LinkKind::Loopback && !kernel::is_own_link(&link.name));
    if !links.clone().any(|link| config.interface(&link.name).is_some()) {
        let quoted = |names: Vec<&String>| names.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ");
        let present = quoted(links.map(|link| &link.name).take(16).collect());
        return Err(GatewayError::NoInterface {
            listed: quoted(config.interfaces.iter().map(|interface| &interface.name).collect()),
            present: if present.is_empty() { "only loopback".into() } else { present },
        });
    }
    let conflicts = kernel.policy_conflicts(&config.routing.ignore_rules)?;
    conflicts.into_iter().next().map_or(Ok(()), |conflict| Err(GatewayError::HostPolicy(conflict)))
}

/// Everything that changes nothing in the kernel.
fn assemble(
    config_path: &Path,
    config: Config,
    kernel: Kernel,
    network: HostNetwork,
    (state, alone): (Arc<StateDir>, NamespaceLock),
    senders: Senders,
    set_aside: &mut Vec<SetAside>,
) -> Result<(Gateway, Adopting), GatewayError> {
    let (health, health_checks) = (watch::Sender::new(Health::default()), watch::Sender::new(HealthChecks::default()));
    let (failures, health_check_failures) = watch::channel(Vec::new());
    let mut tasks = JoinSet::new();
    let listen = |key, address| Listener::bind(address).map_err(|cause| GatewayError::Listen { key, cause });
    if let Some(address) = config.healthz_bind_address {
        tasks.spawn_local(http::serve_health(listen("healthzBindAddress", address)?, health.subscribe()));
    }
    if let Some(address) = config.metrics_bind_address {
        tasks.spawn_local(http::serve_metrics(listen("metricsBindAddress", address)?, senders.calls.clone()));
    }
    tasks.spawn_local(Server::bind(state.path())?.run(senders.calls));
    tasks.spawn_local(http::serve_health_checks(health_checks.subscribe(), health.subscribe(), failures));

    let (file, rejected) = state.flows(config.conntrack.max_flows as usize)?;
    set_aside.extend(rejected);
    let mut read = |document| state.read(document).map_err(|rejected| set_aside.push(rejected)).ok().flatten();
    let services = read(Document::Services);
    let (draining, was_leading) = (read(Document::Drain).is_some(), read(Document::Leading).is_some());
    let (loaded, restored) = thread::scope(|scope| {
        let loading = scope.spawn(|| load_dataplane(file));
        let restored = services.map(|encoded| Planner::restore(&config, &encoded));
        (joined(loading.join()), restored)
    });
    let (steering, flows, adopting) = loaded?;
    let restored = restored.and_then(|restored| {
        restored.map_err(|error| set_aside.push(state.reject(Document::Services, error.to_string()))).ok()
    });
    if config.cluster_cidrs.iter().chain(&config.service_cidrs).any(|range| range.addr().is_ipv6()) {
        flows.make_room_for_ipv6()?;
    }

    let tables = Publisher::new(TablesBuilder::new(Vec::new()).tables().clone());
    let cores = cores(&config, &kernel, &network);
    let workers = Workers::start(&cores, flows.table(), &tables.reader(), config.workers.busy_poll)?;
    let sources = Sources::spawn(&config, senders.updates);
    let gateway = Gateway {
        config_path: config_path.to_owned(),
        reload_error: None,
        restart_needed: Vec::new(),
        started: Instant::now(),
        notices: Notices::default(),
        draining,
        links: Links::new(cores.len() as u32),
        facts: HostFacts::default(),
        policy: PolicySpec::default(),
        policy_warnings: Vec::new(),
        service_routes: None,
        restored: restored.is_some(),
        manifests_read: config.manifests.is_empty(),
        planner: restored.unwrap_or_else(|| Planner::new(&config)),
        prober: Prober::new(config.probes, senders.probes),
        builder: TablesBuilder::new(workers.counters()),
        flows_restored: 0,
        fleet: Fleet::new(was_leading),
        taps: Taps::default(),
        upkeep: Upkeep::default(),
        _alone: alone,
        config,
        kernel,
        network,
        sources,
        steering,
        tables,
        workers,
        flows,
        health,
        health_checks,
        health_check_failures,
        tasks,
        state,
    };
    Ok((gateway, adopting))
}

fn load_dataplane(file: FlowFile) -> Result<(Steering, FlowStore, Adopting), GatewayError> {
    let (index, key) = (IndexMap::new(file.layout())?, file.key());
    let (flows, adoption) = file.open(index.memory()?)?;
    let adopting = thread::Builder::new().name("adopting".into()).spawn(|| adoption.finish());
    let steering = Steering::load(&index, key)?;
    tracing::debug!("the programs are loaded");
    Ok((steering, flows, adopting.map_err(GatewayError::Runtime)?))
}

fn joined<T>(outcome: thread::Result<T>) -> T {
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn report_recovery(recovery: &Recovery) {
    if recovery.corrupt > 0 {
        tracing::warn!(
            "{} stored flows are corrupt, and are set aside; their connections must be made again",
            recovery.corrupt
        );
    }
    if recovery.left_out > 0 {
        tracing::warn!("{} stored flows do not fit the new `conntrack.maxFlows`, and are ended", recovery.left_out);
    }
}

/// The configured cores, else one for each queue of the widest interface: those near its NIC first, and CPU 0 last.
fn cores(config: &Config, kernel: &Kernel, network: &HostNetwork) -> Vec<usize> {
    if !config.workers.cores.is_empty() {
        return config.workers.cores.clone();
    }
    let direct = network.spec.links.iter().filter(|link| links::wants_xdp(config, network, link));
    let widest = direct.map(|link| (kernel.rx_queues(link.index).unwrap_or(1), &link.name)).max();
    let near = widest.map(|(_, name)| cores_near(name)).unwrap_or_default();
    let mut cores = worker::allowed_cores();
    cores.sort_by_key(|core| (!near.contains(core), *core == 0));
    cores.truncate(widest.map_or(1, |(queues, _)| queues.clamp(1, kernel::MAX_QUEUES)) as usize);
    cores
}

/// The CPUs of a NIC's NUMA node. Only sysfs has them, and where it shows another namespace this finds none.
fn cores_near(link: &str) -> Vec<usize> {
    let list = std::fs::read_to_string(format!("/sys/class/net/{link}/device/local_cpulist")).unwrap_or_default();
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// Whether a client that was once admitted may be so no longer. Its flow must not slip through during a start.
fn may_refuse_open_flows(service: &ServiceSpec) -> bool {
    let mut frontends = service.ports.iter().flat_map(|port| &port.frontends);
    service.access != AccessSpec::default() || frontends.any(|frontend| frontend.kind == FrontendKind::NodePort)
}

impl Gateway {
    fn attach(&mut self, adopting: Adopting) -> Result<(), GatewayError> {
        self.kernel.reserve_ports(self.config.snat.ports.clone(), self.state.path())?;
        self.read_host_sockets()?;
        let changes = self.planner.take_changes();
        for service in changes.iter().filter_map(|(_, service)| service.as_ref()) {
            self.steering.add_service(service)?;
        }

        self.links.adopt(self.kernel.hooked_links()?);
        self.links.ensure_host_port(&self.kernel, &mut self.steering)?;
        self.kernel.refresh_links(&mut self.network)?;
        let backends: Vec<_> = changes.iter().filter_map(|(_, service)| service.clone()).collect();
        self.compile_host(&backends)?;
        let (guarded, others): (Vec<_>, _) =
            changes.into_iter().partition(|(_, service)| service.as_deref().is_some_and(may_refuse_open_flows));
        self.builder.set_services(guarded);
        self.publish();
        tracing::debug!("the Services are planned");
        let recovery = joined(adopting.join())?;
        tracing::debug!("the flows are indexed");
        report_recovery(&recovery);
        self.flows_restored = recovery.adopted;
        if self.open_flows_need_unserved_link() {
            self.compile_host(&[])?;
            self.publish();
        }
        let _predecessor = self.replace_programs()?;
        let deadline = Instant::now() + QUEUE_PATIENCE;
        while let Err(error) =
            self.links.open_all_sockets(&self.kernel, &self.steering, &mut self.workers, &self.network)
        {
            if !links::is_busy(&error) || Instant::now() > deadline {
                return Err(error);
            }
            thread::sleep(QUEUE_RETRY);
        }

        tracing::debug!("open flows are moving");
        self.builder.set_services(others);
        self.builder.set_readiness(Readiness::Restored);
        self.reconcile();
        Ok(())
    }

    /// The old programs are asked twice: first so that the new ones take nothing that the old let pass, and then for
    /// what the old learned until the last of them went. The one that answers is replaced last.
    fn replace_programs(&mut self) -> Result<Option<Predecessor>, GatewayError> {
        if self.policy.egress.is_empty() || !self.links.has_predecessor() {
            self.links.attach_all(&self.kernel, &self.steering, |_| true)?;
            return Ok(None);
        }
        let mut predecessor = Predecessor::reach(self.links.host_port.kernel_end, self.links.host_port.worker_end);
        for answers in [false, true] {
            predecessor = predecessor.and_then(|asked| self.steering.inherit_inbound(&asked).map(|()| asked));
            self.links.attach_all(&self.kernel, &self.steering, |role| (role == Role::KernelEnd) == answers)?;
        }
        let warn = |error: &_| {
            tracing::warn!(
                "cannot learn of inbound connections from the last run's programs: {error}; \
                 under an egress rule, each waits until its client speaks"
            );
        };
        Ok(predecessor.inspect_err(warn).ok())
    }
}
