//! The first half of a start, which does only what open flows need.
//!
//! The last run's programs still send our traffic to the host port, where it is dropped. So open flows move again as
//! soon as they are indexed, the few Services that may refuse them are planned, and the workers serve that port.

use std::thread;

use causeway_dataplane::{Readiness, Recovery, Tables, TablesBuilder};
use causeway_runtime::Publisher;
use causeway_runtime::state::{Document, FlowStore, SetAside, StateDir};
use causeway_runtime::steering::{IndexMap, Sockets};
use causeway_runtime::worker::{Frames, Workers};

use super::links::{self, Links, Role};
use super::{GatewayError, joined};
use crate::config::Config;
use crate::kernel::{HostNetwork, Kernel};
use crate::plan::{self, Amendments, HostFacts, Planner, Snapshot};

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
    state: &StateDir,
    cores: &[usize],
) -> Result<Resumed, GatewayError> {
    let (file, rejected_flows) = state.flows(config.conntrack.max_flows as usize)?;
    let mut tables = Publisher::new(TablesBuilder::new(Vec::new()).tables().clone());
    let facts = HostFacts::new(config, &network.spec);
    let amendments = stored_amendments(state);
    let resumed = thread::scope(|scope| {
        let allocating = scope.spawn(|| Frames::near(cores));
        let reading = scope.spawn(|| {
            let (guards, services, rejected) = match stored_services(state) {
                Ok(Some((guards, encoded))) => (guards, Some(encoded), None),
                missing => (Snapshot::default(), None, missing.err()),
            };
            let mut guards = Planner::restore(config, guards, amendments.as_ref().ok().cloned());
            guards.set_host(facts);
            (guards.take_changes(), guards, services, rejected)
        });
        let (layout, checking) = (file.layout(), scope.spawn(|| file.check()));
        let index = IndexMap::new(layout)?;
        let memory = index.memory()?;
        let (flows, adoption) = joined(checking.join())?.open(memory);
        let adopting = scope.spawn(|| adoption.finish());
        let (sockets, frames) = (Sockets::load()?, joined(allocating.join())?);
        let mut workers = Workers::start(frames, flows.table(), &tables.reader(), config.workers.busy_poll)?;
        let (guarded, guards, services, rejected_services) = joined(reading.join());
        let mut builder = TablesBuilder::new(workers.counters());
        builder.set_services(guarded);
        builder.set_readiness(Readiness::Resuming);

        if links.has_inherited() {
            links.ensure_host_port(kernel)?;
            kernel.refresh_links(network)?;
        }
        let port = links.has_predecessor().then_some(links.host_port.worker_end);
        if let Some(port) = port {
            links.plan(config, network);
            builder.set_host(&network.spec, &plan::policy(config, &network.spec, &guards).0, &links.wiring());
            tables.publish(builder.tables().clone());
            // This waits for a grace period, and brings no packet until there is a socket.
            kernel.attach(port, links::worker_end_programs(&sockets))?;
        }
        let recovery = joined(adopting.join())?;
        report(&recovery);
        // Without the amendments any Service may have become a guard.
        if let Some(port) = port.filter(|_| amendments.is_ok()) {
            links::when_free(|| links::open_sockets(port, Role::WorkerEnd, kernel, &sockets, &mut workers, network))?;
            tracing::debug!("open flows are moving");
        }
        let (flows_restored, set_aside) =
            (recovery.adopted, rejected_flows.into_iter().chain(rejected_services).collect());
        let amendments = amendments.as_ref().ok().cloned();
        Ok(Resumed { flows, flows_restored, index, sockets, workers, builder, tables, services, amendments, set_aside })
    });
    resumed.map(|mut resumed| {
        resumed.set_aside.extend(amendments.err());
        resumed
    })
}

fn stored_amendments(state: &StateDir) -> Result<Amendments, SetAside> {
    let decode = |encoded: Vec<u8>| {
        Amendments::decode(&encoded).map_err(|error| state.reject(Document::Amendments, error.to_string()))
    };
    state.read(Document::Amendments).and_then(|found| found.map_or(Ok(Amendments::default()), decode))
}

/// The guards among the last good Services, and all of them still encoded.
fn stored_services(state: &StateDir) -> Result<Option<(Snapshot, Vec<u8>)>, SetAside> {
    let Some(encoded) = state.read(Document::Services)? else { return Ok(None) };
    let guards =
        Snapshot::decode_guards(&encoded).map_err(|error| state.reject(Document::Services, error.to_string()))?;
    Ok(Some((guards, encoded)))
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
