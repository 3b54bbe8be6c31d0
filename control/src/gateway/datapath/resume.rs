//! Makes a datapath out of the last run's flows, doing first what they need to move again.

use std::thread::{Scope, ScopedJoinHandle};

use causeway_dataplane::spec::{IpsecSpec, LinkSpec, NetworkSpec, PolicySpec};
use causeway_dataplane::{Names, Readiness, Recovery, Routing, Tables, TablesBuilder};
use causeway_runtime::pins::Pins;
use causeway_runtime::state::{FlowStore, StateDir, StateError};
use causeway_runtime::steering::{IndexMap, Sockets, Steering};
use causeway_runtime::worker::{self, Frames, Workers};
use causeway_runtime::{Bystanders, FrameSize, Publisher};
use ipnet::IpNet;

use super::Datapath;
use super::carrying::{self, Carrying};
use super::links::{self, LinkMode, LinkModes};
use super::logging::Logging;
use super::moving::Moving;
use crate::config::{Attach, Config};
use crate::gateway::error::{GatewayError, joined};
use crate::gateway::notices::{Notices, Topic};
use crate::kernel::{self, Kernel, Programs};
use crate::plan::ServiceChanges;

/// Workers on the last run's flows, with tables that hold only the access rules, and no steering programs yet.
pub(in crate::gateway) struct Resuming<'scope> {
    sockets: Sockets,
    builder: TablesBuilder,
    published: Publisher<Tables>,
    workers: Workers,
    flows: FlowStore,
    index: IndexMap,
    indexing: Option<ScopedJoinHandle<'scope, Result<Recovery, StateError>>>,
    flows_restored: usize,
    blocks: Vec<IpNet>,
    notices: Notices,
}

impl<'scope> Resuming<'scope> {
    /// Starts the workers, and leaves a thread indexing the stored flows.
    pub fn start(
        scope: &'scope Scope<'scope, '_>,
        config: &Config,
        state: &StateDir,
        cores: &'scope [usize],
        notices: &Notices,
    ) -> Result<Self, GatewayError> {
        FlowStore::explain_bus_errors(state.path());
        let is_carried = carrying::is_wanted(config, state, notices);
        let (file, rejected) = state.flows(config.conntrack.max_flows as usize, is_carried)?;
        notices.set(Topic::SetAside, rejected);
        let has_zero_copy = config.interfaces.iter().any(|interface| interface.attach == Attach::ZeroCopy);
        let frame_size = if has_zero_copy { FrameSize::Large } else { FrameSize::Small };
        let allocating = scope.spawn(move || Frames::near(cores, frame_size));
        let (size, checking) = (file.size(), scope.spawn(|| file.check()));
        let index = IndexMap::new(size)?;
        let memory = index.memory()?;
        let (flows, adoption) = joined(checking.join())?.open(memory);
        let indexing = Some(scope.spawn(|| adoption.finish(causeway_runtime::worker::now())));
        let (sockets, frames) = (Sockets::load()?, joined(allocating.join())?);
        let published = Publisher::new(TablesBuilder::new(Vec::new()).tables().clone());
        let workers = Workers::start(
            frames,
            flows.table(),
            &published.reader(),
            &sockets.holds,
            is_carried,
            config.workers.busy_poll,
        )?;
        let (builder, notices) = (TablesBuilder::new(workers.counters()), notices.clone());
        Ok(Self {
            sockets,
            builder,
            published,
            workers,
            flows,
            index,
            indexing,
            flows_restored: 0,
            blocks: Vec::new(),
            notices,
        })
    }

    /// Takes the Services that may refuse an open flow. If the stored ones `are_lost`, open flows wait.
    pub fn set_services(&mut self, services: ServiceChanges, are_lost: bool) {
        self.builder.set_services(services);
        self.builder.set_readiness(Readiness::Resuming);
        self.builder.set_services_lost(are_lost);
    }

    pub fn set_roster(&mut self, names: Names, blocks: Vec<IpNet>) {
        self.builder.change_names(&Vec::from_iter(names.into_iter().map(|(prefix, name)| (prefix, Some(name)))));
        self.builder.set_blocks(&blocks);
        self.blocks = blocks;
    }

    /// Publishes the first tables.
    pub fn set_host(
        &mut self,
        network: &NetworkSpec,
        policy: &PolicySpec,
        modes: &LinkModes,
        (routing, ipsec): (Routing, &IpsecSpec),
    ) {
        self.builder.set_host(network, policy, &modes.wiring());
        self.builder.set_routing(routing, &[]);
        self.builder.set_ipsec(ipsec);
        self.published.publish(self.builder.tables().clone());
    }

    pub fn worker_end_programs(&self, has_xdp: bool) -> Programs<'_> {
        links::worker_end_programs(&self.sockets, has_xdp)
    }

    /// Waits until the stored flows are indexed. No socket may be opened before.
    pub fn await_flows(&mut self) -> Result<(), StateError> {
        let Some(indexing) = self.indexing.take() else { return Ok(()) };
        let Recovery { adopted, corrupt, left_out, .. } = joined(indexing.join())?;
        if corrupt > 0 {
            tracing::warn!(
                "{corrupt} stored flows are corrupt, and are set aside; their connections must be made again"
            );
        }
        if left_out > 0 {
            tracing::warn!("{left_out} stored flows do not fit the new `conntrack.maxFlows`, and are ended");
        }
        self.flows_restored = adopted;
        Ok(())
    }

    pub fn open_sockets(&mut self, kernel: &Kernel, link: &LinkSpec, mode: LinkMode) -> Result<(), GatewayError> {
        links::open_sockets(&mut self.workers, &self.sockets, kernel, link, mode)
    }

    /// Loads the steering programs, and attaches none.
    pub fn load_programs(self, config: &Config, state: &StateDir) -> Result<Datapath, GatewayError> {
        let Self {
            sockets, mut builder, published, workers, mut flows, index, flows_restored, blocks, notices, ..
        } = self;
        if config.cluster_cidrs.iter().chain(&config.service_cidrs).any(|range| range.addr().is_ipv6()) {
            flows.make_room_for_ipv6()?;
        }
        let bystanders = Bystanders::open(&Pins::of(state.path())).map_err(StateError::Maps)?;
        flows.table().set_bystanders(Box::new(bystanders.memory().map_err(StateError::Maps)?));
        let (steering, mut path) = Steering::load(&index, flows.table().key(), sockets, flows.maps(), &bystanders)?;
        if let Some((path, maps)) = path.as_mut().zip(flows.maps()) {
            path.follow_maps(maps).map_err(StateError::Maps)?;
            builder.count_carried(path.counts.clone());
        }
        let (is_newly_published, revision, taps, shortages) = Default::default();
        Ok(Datapath {
            steering,
            carrying: path.map(Carrying::new),
            builder,
            published,
            is_newly_published,
            revision,
            moving: Moving { empty_bystanders: bystanders.is_new.then_some(bystanders), ..Moving::default() },
            workers,
            flows,
            flows_restored,
            counted: Default::default(),
            blocks,
            are_blocks_changed: false,
            logging: Logging::new(Pins::of(state.path())),
            taps,
            shortages,
            notices,
        })
    }
}

/// The configured cores, else one for each queue of the widest NIC: those near it first, and CPU 0 last.
pub(in crate::gateway) fn choose_cores(config: &Config, widest_nic: Option<(u32, &str)>) -> Vec<usize> {
    if !config.workers.cores.is_empty() {
        return config.workers.cores.clone();
    }
    let near = widest_nic.map(|(_, name)| cores_near(name)).unwrap_or_default();
    let mut cores = worker::allowed_cores();
    cores.sort_by_key(|&core| (!near.contains(&(core as u16)), core == 0));
    cores.truncate(widest_nic.map_or(1, |(queues, _)| queues.clamp(1, kernel::MAX_QUEUES)) as usize);
    cores
}

/// The CPUs of a NIC's NUMA node. Only sysfs has them, and where it shows another namespace this finds none.
fn cores_near(link: &str) -> Vec<u16> {
    let list = std::fs::read_to_string(format!("/sys/class/net/{link}/device/local_cpulist")).unwrap_or_default();
    kernel::sysctl::ranges_in(&list).flatten().collect()
}
