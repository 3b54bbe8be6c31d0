//! Starting up, in the order that gets open flows moving soonest and leaves nothing behind on failure.
//!
//! After `resume`, the last run's programs go on steering until the new ones have learned every frontend.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use causeway_dataplane::Readiness;
use causeway_dataplane::spec::{LinkKind, LinkSpec, PolicySpec};
use causeway_runtime::state::{Document, NamespaceLock, StateDir};
use causeway_runtime::steering::{Predecessor, Steering};
use causeway_runtime::worker;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::data_dir::DataDir;
use super::links::Role;
use super::listeners::Listeners;
use super::resume::{Resumed, resume};
use super::snat_ports::LeftoverPorts;
use super::{
    Fleet, Gateway, GatewayError, Inputs, Links, LostRoutes, Notices, Saving, Senders, Taps, Topic, Upkeep, Vacancies,
    joined, saving,
};
use crate::api::Server;
use crate::cluster::{self, Sources};
use crate::config::{Attach, Config};
use crate::fleet::Prober;
use crate::http::{self, Audience, Health, HealthChecks, Listener};
use crate::kernel::{self, HostNetwork, Kernel};
use crate::plan::{HostFacts, Planner, Snapshot, SnapshotError};

pub(super) fn start(config_path: &Path, config: Config) -> Result<(Gateway, Inputs), GatewayError> {
    kernel::check_requirements()?;
    cluster::check_access(&config.api)?;
    let (inputs, senders) = Inputs::open(config_path)?;
    let kernel = Kernel::open()?;
    let network = kernel.network()?;
    check_host(&config, &kernel, &network)?;
    let state = Arc::new(StateDir::open(&config.state_dir)?);
    let alone = NamespaceLock::take()?;

    let mut gateway = assemble(config_path, config, (kernel, network), (state, alone), senders)?;
    let is_first = !gateway.links.has_inherited();
    if let Err(error) = gateway.attach() {
        // What an earlier run attached stays, so that its flows wait for a start that works.
        if is_first {
            gateway.kernel.cleanup(gateway.state.path()).ok();
        }
        return Err(error);
    }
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

/// Changes nothing in the kernel, unless an earlier run has left programs there.
fn assemble(
    config_path: &Path,
    config: Config,
    (kernel, mut network): (Kernel, HostNetwork),
    (state, alone): (Arc<StateDir>, NamespaceLock),
    senders: Senders,
) -> Result<Gateway, GatewayError> {
    let (health, health_checks) = (watch::Sender::new(Health::default()), watch::Sender::new(HealthChecks::default()));
    let (failures, health_check_failures) = watch::channel(Vec::new());
    let audience = watch::Sender::new(Audience::default());
    let mut tasks = JoinSet::new();
    let listen = |key, address| Listener::bind(address).map_err(|cause| GatewayError::Listen { key, cause });
    if let Some(address) = config.healthz_bind_address {
        tasks.spawn_local(http::serve_health(
            listen("healthzBindAddress", address)?,
            health.subscribe(),
            audience.subscribe(),
        ));
    }
    if let Some(address) = config.metrics_bind_address {
        tasks.spawn_local(http::serve_metrics(listen("metricsBindAddress", address)?, senders.calls.clone()));
    }
    tasks.spawn_local(saving::serve_control_socket(Server::bind(state.path())?, state.path().into(), senders.calls));
    tasks.spawn_local(http::serve_health_checks(
        health_checks.subscribe(),
        health.subscribe(),
        audience.subscribe(),
        failures,
    ));

    let cores = cores(&config, &kernel, &network);
    kernel.pin_programs_for(state.path());
    let mut links = Links::new(cores.len() as u32, kernel.hooked_links()?);
    let mut data = DataDir::new(&config.data_dir);
    let Resumed {
        mut flows,
        flows_restored,
        index,
        sockets,
        workers,
        builder,
        tables,
        services,
        amendments,
        mut set_aside,
    } = resume(&config, (&kernel, &mut network, &mut links), (&state, &mut data), &cores)?;
    let (steering, restored, planner) = thread::scope(|scope| {
        let loading = scope.spawn(|| Steering::load(&index, flows.table().key(), sockets));
        let decoded = services.map(|encoded| Snapshot::decode(&encoded)).transpose();
        let reject = |error: SnapshotError| set_aside.push(state.reject(Document::Services, error.to_string()));
        let snapshot = decoded.map_err(reject).ok().flatten();
        let restored = snapshot.is_some();
        let planner = Planner::restore(&config, snapshot.unwrap_or_default(), amendments);
        (joined(loading.join()), restored, planner)
    });
    if config.cluster_cidrs.iter().chain(&config.service_cidrs).any(|range| range.addr().is_ipv6()) {
        flows.make_room_for_ipv6()?;
    }
    let mut read = |document| state.read(document).map_err(|rejected| set_aside.push(rejected)).ok().flatten();
    let (draining, was_leading) = (read(Document::Drain).is_some(), read(Document::Leading).is_some());
    let mut notices = Notices::default();
    notices.set(Topic::SetAside, set_aside);

    let sources = Sources::spawn(&config, senders.updates);
    Ok(Gateway {
        config_path: config_path.to_owned(),
        reload_error: None,
        restart_needed: Vec::new(),
        started: Instant::now(),
        notices,
        draining,
        links,
        lost_routes: LostRoutes::default(),
        vacancies: Vacancies::default(),
        listeners: Listeners::new(planner.listeners(), Instant::now()),
        leftover_ports: LeftoverPorts::default(),
        facts: HostFacts::new(&config, &network.spec),
        policy: PolicySpec::default(),
        policy_warnings: Vec::new(),
        service_routes: None,
        restored,
        manifests_read: config.manifests.is_empty(),
        planner,
        prober: Prober::new(config.probes, senders.probes),
        builder,
        flows_restored,
        fleet: Fleet::new(was_leading),
        taps: Taps::default(),
        upkeep: Upkeep::default(),
        saving: Saving::default(),
        _alone: alone,
        config,
        kernel,
        network,
        sources,
        steering: steering?,
        tables,
        workers,
        flows,
        health,
        audience,
        health_checks,
        health_check_failures,
        tasks,
        state,
        data,
    })
}

/// The configured cores, else one for each queue of the widest interface: those near its NIC first, and CPU 0 last.
fn cores(config: &Config, kernel: &Kernel, network: &HostNetwork) -> Vec<usize> {
    if !config.workers.cores.is_empty() {
        return config.workers.cores.clone();
    }
    let is_spread = |link: &&LinkSpec| config.interface(&link.name).is_some_and(|it| it.attach != Attach::Tc);
    let direct = network.spec.links.iter().filter(|link| link.kind == LinkKind::Ethernet).filter(is_spread);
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

impl Gateway {
    fn attach(&mut self) -> Result<(), GatewayError> {
        self.leftover_ports.add([]);
        self.find_leftover_ports();
        self.reserve_ports(self.config.snat.ports.clone())?;
        self.links.ensure_host_port(&self.kernel)?;
        self.kernel.refresh_links(&mut self.network)?;
        self.read_host_sockets()?;
        self.store_amendments();
        let mut changes = self.planner.take_changes();
        if changes.iter().flat_map(|(_, service)| service).flat_map(|service| &service.ports).any(|port| port.ipv6) {
            self.make_room_for_ipv6();
        }
        // The host's entries come first, in case the maps are full.
        self.compile_host();
        self.steering.add_services(changes.iter().flat_map(|(_, service)| service));
        if !self.restored && self.links.has_predecessor() {
            self.inherit_frontends();
        }
        // Planned among all the others, a Service may lose what it had among the few.
        let lost = self.builder.services().filter(|guard| self.planner.spec(&guard.name).is_none());
        changes.extend(lost.map(|guard| (guard.name.clone(), None)));
        self.builder.set_services(changes);
        // The new programs take some fragments unseen, so the tables must know every frontend first.
        self.builder.set_readiness(Readiness::Starting);
        self.publish();
        let _predecessor = self.replace_programs()?;
        self.links.open_all_sockets(&self.kernel, &self.steering, &mut self.workers, &self.network)?;
        self.builder.set_readiness(Readiness::Restored);
        self.reconcile();
        // The last run's programs are on no link now, and this lets go of them.
        self.kernel.hooked_links().ok();
        Ok(())
    }

    /// With no Services stored, only the old programs know what must stay closed until they are listed.
    fn inherit_frontends(&mut self) {
        let asked = Predecessor::reach(self.links.host_port.kernel_end, self.links.host_port.worker_end);
        if let Err(error) = asked.and_then(|asked| self.steering.inherit_frontends(&asked)) {
            tracing::warn!(
                "cannot learn the frontends from the last run's programs: {error}; \
                 they are not guarded until the Services are listed"
            );
        }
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
