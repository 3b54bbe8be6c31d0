//! Compiles the Services that have changed, and keeps their counters.

use std::sync::Arc;

use ahash::HashMap;

use super::TablesBuilder;
use crate::conntrack::CounterId;
use crate::counters::Traffic;
use crate::frame::ServiceId;
use crate::layout::TFTP_PORTS;
use crate::lb::Backend;
use crate::nat::PortPool;
use crate::spec::{FrontendKind, FrontendSpec, PortSpec, Protocol, ServiceName, ServiceSpec, TFTP_PORT};
use crate::tables::ledger::{BackendTotals, ServiceTotals};
use crate::tables::service::Common;
use crate::tables::{Frontend, FrontendKey, ServicePort};

/// Their Maglev tables take some 25 ms.
const FINISHED_AT_ONCE: usize = 400;

type Change = (ServiceName, Option<Arc<ServiceSpec>>);

/// A TCP port remembers this many backends that have left, or as many as it has if that is more.
const DEPARTED: usize = 16;

pub(super) struct Service {
    spec: Arc<ServiceSpec>,
    id: ServiceId,
    ports: Vec<Port>,
    /// The counts of counters that have been closed.
    past: Traffic,
}

struct Port {
    compiled: Arc<ServicePort>,
    /// Backends that have left, the latest first. Their connections go on as they are, so they keep their counters until
    /// later ones push them out, which spares them a second look.
    departed: Vec<Backend>,
}

impl Service {
    fn frontends(&self) -> impl Iterator<Item = (FrontendKey, &FrontendSpec, &Arc<ServicePort>)> {
        self.spec.ports.iter().zip(&self.ports).flat_map(|(spec, port)| {
            spec.frontends.iter().map(move |frontend| {
                let key = FrontendKey::new(frontend.address.ip().into(), frontend.address.port(), spec.protocol);
                (key, frontend, &port.compiled)
            })
        })
    }
}

impl Port {
    fn counter_ids(&self) -> impl Iterator<Item = CounterId> {
        self.compiled
            .backends
            .iter()
            .chain(&self.departed)
            .map(|backend| backend.counter)
            .chain([self.compiled.counter])
    }

    /// The backends, past and present, that `successor` lacks.
    fn left_behind(&self, successor: &ServicePort) -> Vec<Backend> {
        let known = self.compiled.backends.iter().chain(&self.departed);
        let gone = known.filter(|backend| successor.backend(backend.address, backend.port).is_none());
        gone.take(DEPARTED.max(successor.backends.len())).copied().collect()
    }
}

impl TablesBuilder {
    /// Adds, replaces or (for `None`) removes Services. One may take over a frontend that another gives up in the same call.
    pub fn set_services(&mut self, changes: impl IntoIterator<Item = Change>) {
        self.change_services(changes, usize::MAX);
    }

    /// The same, but very many get their Maglev tables only from `finish_tables`. Until then their new flows cost more.
    pub fn set_services_in_haste(&mut self, changes: impl IntoIterator<Item = Change>) {
        self.change_services(changes, FINISHED_AT_ONCE);
    }

    /// Builds some of the tables that were left for later, and says whether there were any.
    pub fn finish_tables(&mut self) -> bool {
        let names = self.unfinished.split_off(self.unfinished.len().saturating_sub(FINISHED_AT_ONCE));
        let changes = Vec::from_iter(names.into_iter().filter_map(|name| Some((self.service(&name)?.clone(), name))));
        let has_any = !changes.is_empty();
        if has_any {
            self.set_services(changes.into_iter().map(|(spec, name)| (name, Some(spec))));
        }
        has_any
    }

    fn change_services(&mut self, changes: impl IntoIterator<Item = Change>, most_finished: usize) {
        let mut snat_ports_changed = false;
        let (mut withdrawn, mut has_new_frontends) = (Vec::new(), false);
        for (name, spec) in changes {
            let old = self.services.remove(&name);
            let frontends = |spec| ServiceSpec::frontends(spec).map(|(port, it)| (port.protocol, it.address));
            let known = old.iter().flat_map(|old| frontends(&old.spec));
            has_new_frontends |= spec.as_ref().is_some_and(|new| !frontends(new).eq(known));
            if let Some(old) = &old {
                snat_ports_changed |= self.withdraw(old);
                self.count_tftp_ports(&old.spec, -1);
                self.count_endpoints(&old.spec, -1);
            }
            withdrawn.push((name, old, spec));
        }
        for (n, (name, old, spec)) in withdrawn.into_iter().enumerate() {
            let new = spec.map(|spec| self.compile(spec, old.as_ref(), n >= most_finished));
            let closed = old.as_ref().map(|old| self.retire(old, new.as_ref())).unwrap_or_default();
            if let Some(mut new) = new {
                new.past += closed;
                snat_ports_changed |= self.offer(&new);
                self.count_tftp_ports(&new.spec, 1);
                self.count_endpoints(&new.spec, 1);
                if new.ports.iter().flat_map(|port| &port.compiled.maglev).any(|table| table.is_deferred()) {
                    self.unfinished.push(name.clone());
                }
                self.services.insert(name, new);
            }
        }
        self.compile_tftp_ports();
        // Flows whose Service was gone may have one again, and so may those for which the counters ran out.
        self.restamp(CounterId::NONE);
        // A frontend ends the masqueraded flows that go to its address.
        if has_new_frontends {
            [CounterId::BEYOND].into_iter().chain(self.egress_counters.clone()).for_each(|it| self.restamp(it));
        }
        if snat_ports_changed {
            self.compile_ports();
        }
    }

    pub fn service(&self, name: &ServiceName) -> Option<&Arc<ServiceSpec>> {
        self.services.get(name).map(|service| &service.spec)
    }

    /// All Services, by name.
    pub fn services(&self) -> impl Iterator<Item = &Arc<ServiceSpec>> {
        self.services.values().map(|service| &service.spec)
    }

    /// What each Service has lost, without the traffic that `service_totals` adds up.
    pub fn service_losses(&self) -> impl Iterator<Item = (&ServiceName, ServiceTotals)> {
        self.services.iter().map(|(name, service)| (name, self.ledger.totals(service.id)))
    }

    pub fn service_totals(&self, name: &ServiceName) -> Option<ServiceTotals> {
        let service = self.services.get(name)?;
        let mut totals = ServiceTotals { traffic: service.past, ..self.ledger.totals(service.id) };
        for (spec, port) in service.spec.ports.iter().zip(&service.ports) {
            let unlisted = port.departed.iter().map(|backend| backend.counter).chain([port.compiled.counter]);
            unlisted.for_each(|counter| totals.traffic += self.ledger.traffic(counter));
            for backend in &port.compiled.backends {
                let (address, traffic) =
                    ((backend.address.ip(), backend.port).into(), self.ledger.traffic(backend.counter));
                totals.traffic += traffic;
                totals.backends.push(BackendTotals { port: spec.port, protocol: spec.protocol, address, traffic });
            }
        }
        Some(totals)
    }

    /// Compiles a Service, giving its ports and backends the counters that they had in `old`.
    fn compile(&mut self, spec: Arc<ServiceSpec>, old: Option<&Service>, may_defer: bool) -> Service {
        let id = old.map_or_else(|| self.ledger.open_service(), |old| old.id);
        let policy = self.tables.policy.clone();
        let identity = |port: &PortSpec| (port.port, port.protocol, port.ipv6);
        let old_ports = old.iter().flat_map(|old| old.spec.ports.iter().map(identity).zip(&old.ports));
        let mut unclaimed: HashMap<_, _> = old_ports.collect();
        let mut common = Common::new(spec.clone(), id, may_defer);
        let same_access = old.is_some_and(|old| !policy.gate.judges_apart(&old.spec, &spec));
        let (mut ports, mut past) = (Vec::with_capacity(spec.ports.len()), old.map(|old| old.past).unwrap_or_default());
        for (position, port) in spec.ports.iter().enumerate() {
            let before = unclaimed.remove(&identity(port));
            let previous = before.map(|before| &*before.compiled);
            let departed = before.iter().flat_map(|before| &before.departed);
            let mut departed: HashMap<_, _> = departed.map(|gone| ((gone.address, gone.port), gone.counter)).collect();
            let counter = previous.map_or_else(|| self.open_counter(), |previous| previous.counter);
            let counter_of = |address, port| {
                let stayed =
                    previous.and_then(|previous| previous.backend(address, port)).map(|backend| backend.counter);
                let returned = departed.remove(&(address, port)).inspect(|&counter| past += self.ledger.reset(counter));
                stayed.or(returned).unwrap_or_else(|| self.open_counter())
            };
            let compiled =
                Arc::new(ServicePort::new(&mut common, &policy.gate, position, counter, previous, counter_of));
            let departed =
                before.filter(|_| port.protocol == Protocol::Tcp).map(|before| before.left_behind(&compiled));
            let new = Port { compiled, departed: departed.unwrap_or_default() };
            let same_rules = previous.is_none_or(|previous| {
                same_access && previous.spec().is_some_and(|old| old.frontends == port.frontends)
            });
            if same_rules {
                // Flows whose backend had left may have it back.
                self.restamp(counter);
            } else {
                new.counter_ids().for_each(|counter| self.restamp(counter));
            }
            ports.push(new);
        }
        Service { spec, id, ports, past }
    }

    /// Closes the counters that `new` did not take over, and returns their counts.
    fn retire(&mut self, old: &Service, new: Option<&Service>) -> Traffic {
        let kept: ahash::HashSet<CounterId> =
            new.iter().flat_map(|new| &new.ports).flat_map(Port::counter_ids).collect();
        let mut closed = Traffic::default();
        for counter in old.ports.iter().flat_map(Port::counter_ids).filter(|counter| !kept.contains(counter)) {
            closed += self.ledger.close_counter(counter);
            self.restamp(counter);
        }
        if new.is_none() {
            self.ledger.close_service(old.id);
        }
        closed
    }

    /// Enters a Service's frontends, and returns whether one is a node port in the SNAT range.
    fn offer(&mut self, service: &Service) -> bool {
        let mut in_snat_range = false;
        for (key, spec, port) in service.frontends() {
            let frontend = Frontend { kind: spec.kind, exclusive: spec.exclusive, port: port.clone() };
            self.tables.frontends.update(key, |_| Some(frontend.clone()));
            if spec.kind == FrontendKind::NodePort {
                *self.node_ports.entry(spec.address.port()).or_default() += 1;
                in_snat_range |= self.policy.snat_ports.contains(&spec.address.port());
                continue;
            }
            self.tables.addresses.update(spec.address.ip().into(), |entry| {
                let mut entry = entry.unwrap_or_default();
                match entry.owners.last_mut().filter(|last| Arc::ptr_eq(&last.port.service, &service.spec)) {
                    _ if !spec.exclusive => entry.shared += 1,
                    Some(own) if !own.port.has_backends() => *own = frontend,
                    Some(_) => {}
                    None => entry.owners.push(frontend),
                }
                Some(entry)
            });
        }
        in_snat_range
    }

    /// The reverse of `offer`.
    fn withdraw(&mut self, service: &Service) -> bool {
        let mut in_snat_range = false;
        for (key, spec, _) in service.frontends() {
            self.tables.frontends.update(key, |_| None);
            if spec.kind == FrontendKind::NodePort {
                self.node_ports.entry(spec.address.port()).and_modify(|users| *users -= 1);
                in_snat_range |= self.policy.snat_ports.contains(&spec.address.port());
                continue;
            }
            self.tables.addresses.update(spec.address.ip().into(), |entry| {
                let mut entry = entry?;
                entry.owners.retain(|owner| !Arc::ptr_eq(&owner.port.service, &service.spec));
                entry.shared -= u32::from(!spec.exclusive);
                (entry.shared > 0 || !entry.owners.is_empty()).then_some(entry)
            });
        }
        in_snat_range
    }

    pub(super) fn compile_ports(&mut self) {
        self.node_ports.retain(|_, users| *users > 0);
        let taken = self.host_ports.iter().chain(self.node_ports.keys()).copied();
        let pool = PortPool::new(self.policy.snat_ports.clone(), taken);
        self.tables.ports = Arc::new(self.tables.fleet.iter().fold(pool, |pool, fleet| pool.sharing(fleet.share)));
    }

    fn count_tftp_ports(&mut self, service: &ServiceSpec, change: i64) {
        for port in service.ports.iter().filter(|port| port.protocol == Protocol::Udp) {
            let ports = port.backends.iter().map(|backend| backend.address.port());
            for number in ports.filter(|&number| [number, port.port].contains(&TFTP_PORT)) {
                *self.tftp_ports.entry(number).or_default() += change;
            }
        }
    }

    pub(super) fn compile_tftp_ports(&mut self) {
        self.tftp_ports.retain(|_, users| *users > 0);
        let of_egress =
            (!self.policy.egress.is_empty() && !self.tftp_ports.contains_key(&TFTP_PORT)).then_some(TFTP_PORT);
        self.tables.tftp_ports =
            of_egress.into_iter().chain(self.tftp_ports.keys().copied()).take(TFTP_PORTS).collect();
    }
}
