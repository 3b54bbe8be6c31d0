//! The first half of a start, which does only what open flows need.
//!
//! The last run's programs still send our traffic to the host port, where it is dropped. So open flows move again as
//! soon as they are indexed, the few Services that may refuse them are planned, and the workers serve that port.

use std::thread;

use causeway_dataplane::{Readiness, Recovery, Tables, TablesBuilder};
use causeway_runtime::state::{Document, FlowStore, SetAside, StateDir};
use causeway_runtime::steering::{IndexMap, Sockets};
use causeway_runtime::worker::{Frames, Workers};
use causeway_runtime::{FrameSize, Publisher};

use super::data_dir::DataDir;
use super::links::Links;
use super::{GatewayError, joined};
use crate::config::{Attach, Config};
use crate::kernel::{HostNetwork, Kernel};
use crate::plan::{self, Amendments, HostFacts, Planner, Snapshot, SnapshotError};

/// Workers on the last run's flows, and tables that hold only the access rules.
pub(super) struct Resumed {
    pub flows: FlowStore,
    pub flows_restored: usize,
    pub index: IndexMap,
    pub sockets: Sockets,
    pub workers: Workers,
    pub builder: TablesBuilder,
    pub tables: Publisher<Tables>,
    /// The last good Services, encoded.
    pub services: Option<Vec<u8>>,
    /// What had changed since; `None` if that is lost.
    pub amendments: Option<Amendments>,
    pub set_aside: Vec<SetAside>,
}

/// Changes nothing in the kernel, unless an earlier run has left programs there.
pub(super) fn resume(
    config: &Config,
    (kernel, network, links): (&Kernel, &mut HostNetwork, &mut Links),
    (state, data): (&StateDir, &mut DataDir),
    cores: &[usize],
) -> Result<Resumed, GatewayError> {
    let (file, rejected_flows) = state.flows(config.conntrack.max_flows as usize)?;
    let mut tables = Publisher::new(TablesBuilder::new(Vec::new()).tables().clone());
    let facts = HostFacts::new(config, &network.spec);
    let has_zero_copy = config.interfaces.iter().any(|interface| interface.attach == Attach::ZeroCopy);
    let frame_size = if has_zero_copy { FrameSize::Large } else { FrameSize::Small };
    thread::scope(|scope| {
        let allocating = scope.spawn(|| Frames::near(cores, frame_size));
        let reading = scope.spawn(|| {
            let stored = Stored::find(state, data);
            let mut guards = Planner::restore(config, stored.guards, stored.amendments.clone());
            guards.set_host(facts);
            (guards.take_changes(), guards, stored.services, stored.amendments, stored.set_aside)
        });
        let (layout, checking) = (file.layout(), scope.spawn(|| file.check()));
        let index = IndexMap::new(layout)?;
        let memory = index.memory()?;
        let (flows, adoption) = joined(checking.join())?.open(memory);
        let adopting = scope.spawn(|| adoption.finish());
        let (sockets, frames) = (Sockets::load()?, joined(allocating.join())?);
        let mut workers = Workers::start(frames, flows.table(), &tables.reader(), config.workers.busy_poll)?;
        let (guarded, guards, services, amendments, mut set_aside) = joined(reading.join());
        let mut builder = TablesBuilder::new(workers.counters());
        builder.set_services(guarded);
        builder.set_readiness(Readiness::Resuming);
        builder.set_services_lost(services.is_none() && links.has_inherited());

        if links.has_inherited() {
            links.ensure_host_port(kernel)?;
            kernel.refresh_links(network)?;
        }
        if links.has_predecessor() {
            // This brings no packet until there is a socket.
            links.take_over_host_port(kernel, &sockets, network)?;
            links.plan(config, network);
            builder.set_host(&network.spec, &plan::policy(config, &network.spec, &guards).0, &links.wiring());
            tables.publish(builder.tables().clone());
        }
        let recovery = joined(adopting.join())?;
        report(&recovery);
        // Without the amendments any Service may have become a guard.
        if links.has_predecessor() && amendments.is_some() {
            links.open_host_port(kernel, &sockets, &mut workers, network)?;
            tracing::debug!("open flows are moving");
        }
        set_aside.extend(rejected_flows);
        let flows_restored = recovery.adopted;
        Ok(Resumed { flows, flows_restored, index, sockets, workers, builder, tables, services, amendments, set_aside })
    })
}

/// The last good Services, and what had changed since.
#[derive(Default)]
struct Stored {
    guards: Snapshot,
    services: Option<Vec<u8>>,
    amendments: Option<Amendments>,
    set_aside: Vec<SetAside>,
}

impl Stored {
    /// The data directory's copy stands in for the state directory's.
    fn find(state: &StateDir, data: &mut DataDir) -> Self {
        let mut stored = Self { amendments: Some(Amendments::default()), ..Self::default() };
        if !stored.read(state) {
            data.is_behind = !data.open().is_ok_and(|dir| stored.read(&dir));
        }
        stored
    }

    /// Says whether the directory has Services.
    fn read(&mut self, dir: &StateDir) -> bool {
        let services = decoded(dir, Document::Services, Snapshot::decode_guards);
        let Ok(Some((guards, encoded))) = services.map_err(|rejected| self.set_aside.push(rejected)) else {
            return false;
        };
        let amendments = decoded(dir, Document::Amendments, Amendments::decode);
        let amendments = amendments.map_err(|rejected| self.set_aside.push(rejected)).ok();
        self.amendments = amendments.map(|found| found.unwrap_or_default().0);
        (self.guards, self.services) = (guards, Some(encoded));
        true
    }
}

/// A document, decoded and as it is stored.
fn decoded<T>(
    dir: &StateDir,
    document: Document,
    decode: impl Fn(&[u8]) -> Result<T, SnapshotError>,
) -> Result<Option<(T, Vec<u8>)>, SetAside> {
    let Some(encoded) = dir.read(document)? else { return Ok(None) };
    Ok(Some((decode(&encoded).map_err(|error| dir.reject(document, error.to_string()))?, encoded)))
}

fn report(recovery: &Recovery) {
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
