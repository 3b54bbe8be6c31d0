//! Owns what carries packets: the workers, the steering programs, the flow table, and the tables that the workers read.
//!
//! | Module | Job |
//! |---|---|
//! | `links` | The programs and sockets that a link has in each mode |
//! | `carrying` | What the programs need to forward open flows themselves |
//! | `revision` | Which flows a change of routes or IPsec policies concerns |
//! | `moving` | Connections that come from the kernel's own NAT, and go back to it |
//! | `logging`, `access` | The connection log; names, blocks, and the flows that they end |
//! | `stats`, `streams`, `samples`, `busiest`, `frequent`, `trial` | The counters, and the flows, samples and clients that `dpctl` reads |
//! | `answers` | What `dpctl` and the metrics are told |
//! | `resume` | Makes a datapath out of the last run's flows |

mod access;
mod answers;
mod busiest;
mod carrying;
mod frequent;
mod links;
mod logging;
mod moving;
mod resume;
mod revision;
mod samples;
mod stats;
mod streams;
mod trial;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashSet;
use arc_swap::ArcSwap;
use causeway_dataplane::spec::{Limits, LinkSpec, PolicySpec, ServiceSpec};
use causeway_dataplane::{Firewall, FleetSpec, FlowTable, Readiness, Tables, TablesBuilder};
use causeway_runtime::state::{FlowStore, StateDir, StateError};
use causeway_runtime::steering::{Predecessor, Steering};
use causeway_runtime::worker::{self, LinkReport, Workers};
use causeway_runtime::{Mapping, Publisher, Reports};
use ipnet::IpNet;

use self::carrying::Carrying;
pub(super) use self::links::{LinkMode, LinkModes, when_free};
use self::logging::Logging;
use self::moving::Moving;
pub(super) use self::moving::{OthersNat, move_out};
pub(super) use self::resume::{Resuming, choose_cores};
pub(super) use self::revision::HostRoutes;
use self::revision::Revision;
use self::samples::Taps;
use self::stats::Shortages;
pub(super) use self::stats::{by_reason, by_resource};
use super::error::GatewayError;
use super::notices::{Notices, Topic};
use crate::kernel::{HostNetwork, HostPort, Kernel, KernelError, Programs};
use crate::plan::ServiceChanges;

/// The flow table is swept once in this many ticks. A lookup never returns an expired flow, so this only frees room.
const SWEEP_TICKS: u64 = 32;
/// SNAT gives a client whose source port is below this a port that is below it too.
pub(super) const FIRST_UNPRIVILEGED: u16 = 1024;
/// A worker goes round its loop four times a second even when idle.
const STUCK_AFTER: Duration = Duration::from_secs(3);

pub(super) struct Datapath {
    steering: Steering,
    /// `None` if the workers carry every packet.
    carrying: Option<Carrying>,
    builder: TablesBuilder,
    published: Publisher<Tables>,
    is_newly_published: bool,
    revision: Revision,
    moving: Moving,
    workers: Workers,
    flows: FlowStore,
    flows_restored: usize,
    /// The limits for which the open flows have been counted.
    counted: Limits,
    blocks: Vec<IpNet>,
    are_blocks_changed: bool,
    logging: Logging,
    taps: Taps,
    shortages: Shortages,
    notices: Notices,
}

/// The sockets by which the last run's programs were asked. Closing them waits for the kernel, so a start does it last.
pub(super) type Handover = Option<Predecessor>;

/// The tables and the steering maps.
impl Datapath {
    /// The Services and the tables, as they are or are about to be published.
    pub fn builder(&self) -> &TablesBuilder {
        &self.builder
    }

    pub fn tables(&self) -> &Tables {
        self.builder.tables()
    }

    pub fn publish(&mut self) {
        self.steering.set_tftp_ports(self.builder.tables().tftp_ports());
        for (endpoint, is_guarded) in self.builder.take_endpoint_changes() {
            self.steering.set_endpoint(endpoint, is_guarded);
        }
        let mut publish = |tables: &Tables| self.published.publish(tables.clone());
        match &mut self.carrying {
            Some(carrying) => carrying.around(&mut self.builder, self.flows.table(), &self.notices, publish),
            None => publish(self.builder.tables()),
        }
        self.is_newly_published = true;
    }

    /// Whether tables have been published since the last call.
    pub fn take_published(&mut self) -> bool {
        std::mem::take(&mut self.is_newly_published)
    }

    /// Puts the network and the policy into the steering maps and the next tables.
    pub fn set_host(&mut self, network: &HostNetwork, policy: &PolicySpec, modes: &LinkModes) {
        self.builder.set_host(&network.spec, policy, &modes.wiring());
        if self.counted != policy.limits {
            let counted = self.flows.table().count_clients(&policy.limits, Mapping::anonymous);
            self.counted = counted.as_ref().map_or(self.counted, |()| policy.limits);
            let line = |error| format!("`limits` do not hold, as clients cannot be counted: {error}; free some memory");
            self.notices.set(Topic::Limits, counted.err().map(line));
        }
        if policy.egress.iter().flat_map(|rule| &rule.from).any(|from| from.addr().is_ipv6()) {
            self.make_room_for_ipv6();
        }
        self.steering.set_host(&network.spec, policy, &modes.hooked(network), modes.host_port.kernel_end);
        self.steering.set_restricted(policy, &self.blocks);
        self.carrying.iter_mut().for_each(|carrying| carrying.set_xdp_links(modes.with(LinkMode::is_xdp)));
    }

    /// As `set_host` and then `publish`, when only neighbours have changed. The steering maps hold none.
    pub fn set_neighbours(&mut self, network: &HostNetwork, policy: &PolicySpec, modes: &LinkModes) {
        self.builder.set_host(&network.spec, policy, &modes.wiring());
        self.publish();
    }

    /// Keeps SNAT off the ports of the host's own sockets.
    pub fn set_host_ports(&mut self, ports: &[u16]) {
        if self.builder.set_host_ports(ports) {
            self.publish();
        }
    }

    pub fn set_firewall(&mut self, firewall: Firewall) {
        if self.builder.set_firewall(firewall) {
            self.publish();
        }
    }

    pub fn set_fleet(&mut self, fleet: Option<FleetSpec>) {
        if self.builder.set_fleet(fleet) {
            self.publish();
        }
    }

    /// What another thread needs to read and to add flows.
    pub fn flows_and_tables(&self) -> (Arc<FlowTable>, Arc<ArcSwap<Tables>>) {
        (self.flows.table().clone(), self.published.reader())
    }

    /// Gives each worker in turn its socket for the firewall's answers.
    pub fn listen(&self, reports: Vec<Reports>) {
        self.workers.listen(reports);
    }

    /// At the start: puts all the Services in the place of the few that resuming needed.
    ///
    /// If the last run's Services `are_lost`, its flows wait until they are listed again.
    pub fn set_first_services(&mut self, services: ServiceChanges, are_lost: bool) {
        self.steer(&specs(&services));
        self.builder.set_services_in_haste(services);
        self.builder.set_services_lost(are_lost);
        self.builder.set_readiness(Readiness::Starting);
        self.publish();
    }

    /// At the start, once every link has its programs and sockets. It holds from the next tables.
    pub fn admit_new_flows(&mut self, is_first_start: bool) {
        self.moving.is_first = is_first_start;
        self.move_in();
        self.builder.set_readiness(Readiness::Restored);
        self.flows.retire_old_maps();
    }

    /// Every source has been listed, so the last run's frontends count no longer. Says whether that is news.
    pub fn mark_synced(&mut self) -> bool {
        let is_news = self.tables().readiness() != Readiness::Synced;
        if is_news {
            self.builder.set_readiness(Readiness::Synced);
            self.builder.set_services_lost(false);
            self.steering.forget_inherited();
            self.moving.is_first = false;
        }
        is_news
    }

    /// Publishes the changes, and gives the Services that are new or changed.
    ///
    /// A frontend is steered before it enters the tables and until it has left them, so the kernel never sees it early.
    pub fn change_services(&mut self, changes: ServiceChanges) -> Vec<Arc<ServiceSpec>> {
        let new = specs(&changes);
        let old: Vec<_> = changes.iter().filter_map(|(name, _)| self.builder.service(name).cloned()).collect();
        let has_new_rules = |new: &&Arc<ServiceSpec>| {
            self.builder.service(&new.name).is_some_and(|old| self.tables().judges_apart(old, new))
        };
        let edited: AHashSet<_> = new.iter().filter(has_new_rules).map(|new| &new.name).collect();

        // The flows of a closed Service are kept, and their packets dropped. If its frontend goes, nothing would refuse them
        // any more, so they are ended first.
        let closed = old.iter().filter(|old| old.access.closed).flat_map(|old| old.frontends());
        let mut leaving: AHashSet<_> = closed.map(|(port, frontend)| (port.protocol, frontend.address)).collect();
        if !leaving.is_empty() {
            for (port, frontend) in new.iter().flat_map(|new| new.frontends()) {
                leaving.remove(&(port.protocol, frontend.address));
            }
        }
        if !leaving.is_empty() {
            self.end_refused_by(|refuser| leaving.contains(&refuser.frontend));
        }
        // A connection that the kernel has carried would be picked up as a new flow, and get another backend or port.
        let is_moving_in = self.is_moving_in() && new.iter().any(|new| self.builder.service(&new.name).is_none());
        if is_moving_in {
            self.builder.set_readiness(Readiness::Starting);
            self.publish();
        }
        self.steer(&new);
        self.builder.set_services(changes);
        if is_moving_in {
            self.move_in();
            self.builder.set_readiness(Readiness::Restored);
        }
        self.publish();
        if !edited.is_empty() {
            self.end_refused_by(|refuser| !refuser.is_closed && refuser.service.is_some_and(|it| edited.contains(it)));
        }
        old.iter().for_each(|service| self.steering.remove_service(service));
        self.retry_steering();
        new
    }

    fn steer(&mut self, services: &[Arc<ServiceSpec>]) {
        if services.iter().flat_map(|service| &service.ports).any(|port| port.ipv6) {
            self.make_room_for_ipv6();
        }
        self.steering.add_services(services);
    }

    /// Repeats the writes to the steering maps that failed, and reports those that still do.
    pub fn retry_steering(&mut self) {
        let lines = self.steering.retry().map(|(count, error)| format!("{error} ({count} entries wait to be written)"));
        self.notices.set(Topic::Steering, lines);
    }

    /// With no Services stored, only the old programs know what must stay closed until they are listed.
    pub fn inherit_frontends(&mut self, host_port: HostPort) {
        let asked = Predecessor::reach(host_port.kernel_end, host_port.worker_end);
        if let Err(error) = asked.and_then(|asked| self.steering.inherit_frontends(&asked)) {
            tracing::warn!(
                "cannot learn the frontends from the last run's programs: {error}; \
                 they are not guarded until the Services are listed"
            );
        }
    }

    /// Learns the inbound conversations from the old programs, while `replace` replaces them.
    ///
    /// The old programs are asked twice: first so that the new ones take nothing that the old let pass, and then for
    /// what the old learned until the last of them went. The one that answers is replaced last, by `replace(true)`.
    pub fn inherit_inbound(
        &self,
        host_port: HostPort,
        mut replace: impl FnMut(bool) -> Result<(), KernelError>,
    ) -> Result<Handover, KernelError> {
        let mut predecessor = Predecessor::reach(host_port.kernel_end, host_port.worker_end);
        for answers in [false, true] {
            predecessor = predecessor.and_then(|asked| self.steering.inherit_inbound(&asked).map(|()| asked));
            replace(answers)?;
        }
        if let Err(error) = &predecessor {
            tracing::warn!(
                "cannot learn of inbound connections from the last run's programs: {error}; \
                 under an egress rule, each waits until its client speaks"
            );
        }
        Ok(predecessor.ok())
    }
}

/// The links' programs and sockets.
impl Datapath {
    pub fn programs(&self, mode: LinkMode) -> Programs<'_> {
        mode.programs(&self.steering)
    }

    /// Gives a socket to each of the link's queues that should have one and has none.
    pub fn open_sockets(&mut self, kernel: &Kernel, link: &LinkSpec, mode: LinkMode) -> Result<(), GatewayError> {
        links::open_sockets(&mut self.workers, &self.steering.sockets, kernel, link, mode)
    }

    /// Closes the sockets of the links whose mode has none.
    pub fn close_spare_sockets(&mut self, modes: &LinkModes) {
        let is_spare = |&link: &u32| modes.of(link).is_none_or(|mode| mode.carriage().is_none());
        for link in self.workers.links().filter(is_spare).collect::<Vec<_>>() {
            self.workers.release(&self.steering.sockets, link);
        }
    }

    /// Closes the sockets that were refused zero-copy, so that `open_sockets` asks again.
    pub fn retry_zero_copy(&mut self) {
        self.workers.retry_zero_copy(&self.steering.sockets);
    }

    /// For opening and closing DPDK devices.
    pub fn workers_mut(&mut self) -> &mut Workers {
        &mut self.workers
    }

    pub fn sockets_of(&self, link: u32) -> LinkReport {
        self.workers.link(link)
    }
}

/// The flows, and the upkeep of the workers.
impl Datapath {
    /// The SNAT ports that flows have outside `range`. It reads the whole flow table.
    pub fn snat_ports_outside(&self, range: &RangeInclusive<u16>) -> BTreeSet<u16> {
        let mut ports = BTreeSet::new();
        self.flows.table().visit(0..usize::MAX, worker::now(), self.tables().lifetimes(), |flow| {
            let port = flow.translated_client.port();
            let is_chosen =
                flow.translated_client != flow.client && flow.protocol.has_ports() && port >= FIRST_UNPRIVILEGED;
            ports.extend(
                (is_chosen && self.tables().is_local(flow.translated_client.ip()) && !range.contains(&port))
                    .then_some(port),
            );
            false
        });
        ports
    }

    fn make_room_for_ipv6(&mut self) {
        let made = self.flows.make_room_for_ipv6().and_then(|()| {
            let carried = self.carrying.as_mut().zip(self.flows.maps());
            carried.map_or(Ok(()), |(carrying, maps)| carrying.path.follow_maps(maps)).map_err(StateError::Maps)
        });
        self.notices.set(Topic::Ipv6, made.err());
    }

    /// Makes the flows' file or a pin of theirs again if it has been deleted, and then gives its path.
    pub fn put_flows_back<P>(
        &mut self,
        state: &StateDir,
        pause_others: impl FnOnce() -> P,
    ) -> Result<Option<PathBuf>, StateError> {
        self.flows.put_back(state, || Some((pause_others(), self.workers.pause()?)))
    }

    /// Frees what has expired or is no longer read, and watches the workers. Call it four times a second.
    pub fn tick(&mut self, ticks: u64) {
        if self.builder.finish_tables() {
            self.publish();
        }
        let (table, part) = (self.flows.table(), (ticks % SWEEP_TICKS) as usize);
        let step = table.size().records.div_ceil(SWEEP_TICKS as usize);
        let (records, tables) = (part * step..(part + 1) * step, self.published.current());
        self.carrying.iter_mut().for_each(|carrying| carrying.tick(&tables, table, records.clone()));
        self.logging
            .in_steps(records, &tables, |part| table.sweep(part, worker::now(), tables.lifetimes(), tables.stamps()));
        self.workers.maintain();
        self.published.collect();
        self.taps.close_idle(&mut self.workers);
        let stuck = self.workers.silences().enumerate().filter(|&(_, silence)| silence > STUCK_AFTER);
        let stuck = stuck.map(|(id, _)| format!("worker {id} is stuck; give its core to it alone, or restart dpd"));
        self.notices.set(Topic::Workers, stuck);
    }

    /// Tries again what has failed, and looks for what is damaged or running out. Call it once a second.
    pub fn check(&mut self) {
        self.retry_steering();
        if self.notices.has(Topic::Ipv6) {
            self.make_room_for_ipv6();
        }
        self.notices.set(Topic::FlowFile, self.flows.check_length().err());
        self.check_connection_log();
        self.shortages.watch(&self.workers, &self.builder, &self.notices);
        self.carrying.iter_mut().for_each(Carrying::check_links);
    }

    /// Leaves the flows as the programs need them to go on alone.
    pub fn stop(&mut self) {
        self.carrying.iter_mut().for_each(|carrying| carrying.finish(&self.published.current(), self.flows.table()));
        self.close_connection_log();
    }
}

fn specs(changes: &ServiceChanges) -> Vec<Arc<ServiceSpec>> {
    changes.iter().filter_map(|(_, service)| service.clone()).collect()
}
