//! Takes what the planner has decided about Services into the steering maps and the tables.

use std::net::SocketAddr;
use std::sync::Arc;

use ahash::AHashSet;
use causeway_dataplane::spec::{Forwarding, Protocol, ServiceName, ServiceSpec};
use causeway_dataplane::{Readiness, Refuser};
use causeway_runtime::worker;

use super::Gateway;
use crate::http::HealthCheck;

fn frontends(service: &Arc<ServiceSpec>) -> impl Iterator<Item = (Protocol, SocketAddr)> {
    service.ports.iter().flat_map(|port| port.frontends.iter().map(|frontend| (port.protocol, frontend.address)))
}

impl Gateway {
    pub(super) fn follow_planner(&mut self) {
        self.store_amendments();
        let changes = self.planner.take_changes();
        if self.planner.take_policy_changed() {
            self.reconcile();
        }
        if !changes.is_empty() {
            self.apply(changes);
        }
        if self.planner.is_synced() && self.builder.tables().readiness() != Readiness::Synced {
            self.builder.set_readiness(Readiness::Synced);
            self.builder.set_services_lost(false);
            self.steering.forget_inherited();
            self.reconcile();
            self.end_refused(|refuser| !refuser.is_closed);
            tracing::info!("in step with {} Services", self.builder.services().count());
        }

        for warning in self.planner.take_warnings() {
            tracing::warn!("{warning}");
            self.sources.events().publish(&warning);
        }
        if let Some(ports) = self.planner.take_health_checks() {
            let ports = ports.into_iter().map(|check| {
                (check.port, HealthCheck { service: check.service, local_endpoints: check.local_endpoints })
            });
            self.health_checks.send_modify(|checks| checks.ports = ports.collect());
        }
        if let Some(probes) = self.planner.take_probes() {
            self.prober.set_probes(probes);
        }
    }

    /// A frontend is steered before it enters the tables and until it has left them, so the kernel never sees it early.
    fn apply(&mut self, changes: Vec<(ServiceName, Option<Arc<ServiceSpec>>)>) {
        let new: Vec<_> = changes.iter().filter_map(|(_, service)| service.clone()).collect();
        let old: Vec<_> = changes.iter().filter_map(|(name, _)| self.builder.service(name).cloned()).collect();
        if new.iter().flat_map(|service| &service.ports).any(|port| port.ipv6) {
            self.make_room_for_ipv6();
        }
        // A closed Service's flows wait for it, and would go free with their frontend.
        let mut leaving: AHashSet<_> = old.iter().filter(|old| old.access.closed).flat_map(frontends).collect();
        if !leaving.is_empty() {
            new.iter().flat_map(frontends).for_each(|frontend| _ = leaving.remove(&frontend));
        }
        if !leaving.is_empty() {
            self.end_refused(|refuser| leaving.contains(&refuser.frontend));
        }
        self.steering.add_services(&new);
        self.builder.set_services(changes);
        self.publish();
        let has_new_rules =
            |old: &&Arc<ServiceSpec>| self.planner.spec(&old.name).is_some_and(|it| it.access != old.access);
        let edited: AHashSet<_> = old.iter().filter(has_new_rules).map(|old| &old.name).collect();
        if !edited.is_empty() {
            self.end_refused(|refuser| !refuser.is_closed && edited.contains(refuser.service));
        }
        old.iter().for_each(|service| self.steering.remove_service(service));
        self.retry_steering();
        self.resolve_direct_neighbours(&new);
        self.fleet.services_changed = true;
    }

    /// Call it when access may have narrowed.
    pub(super) fn end_refused(&self, is_final: impl Fn(Refuser<'_>) -> bool) {
        causeway_dataplane::end_refused(self.builder.tables(), self.flows.table(), worker::now(), is_final);
    }

    /// Direct server return addresses a neighbour that the packet does not name, so the kernel cannot be left to find it.
    pub(super) fn resolve_direct_neighbours<'a>(&self, services: impl IntoIterator<Item = &'a Arc<ServiceSpec>>) {
        let direct = services.into_iter().filter(|service| service.forwarding == Some(Forwarding::Dsr));
        let backends = direct.flat_map(|service| &service.ports).flat_map(|port| &port.backends);
        let neighbours = backends
            .filter_map(|backend| self.builder.tables().direct_neighbour(backend.address.ip(), backend.node_address));
        let mut cold: std::collections::BTreeSet<_> = neighbours.collect();
        let links: Vec<u32> = cold.iter().map(|&(link, _)| link).collect();
        self.network.spec.neighbours.iter().for_each(|known| _ = cold.remove(&(known.link, known.address)));
        // One that cannot be asked shows as `no-neighbour` drops, and is asked again in a second.
        cold.into_iter().for_each(|(link, address)| _ = self.kernel.resolve(link, address));
        if !links.is_empty() {
            self.kernel.refresh_stale(&links).ok();
        }
    }
}
