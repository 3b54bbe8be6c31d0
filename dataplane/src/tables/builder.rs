//! Keeps the next snapshot up to date, at a cost that follows the size of each change.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::HashMap;

use super::ledger::{BackendTotals, Ledger, ServiceTotals};
use super::service::Common;
use super::sharded::Sharded;
use super::{Frontend, FrontendKey, Policy, Readiness, ServicePort, Tables};
use crate::carried::CarriedCounts;
use crate::conntrack::CounterId;
use crate::counters::{Counters, Traffic};
use crate::frame::ServiceId;
use crate::layout::{STAMP_COUNT, STAMP_EPOCH, placed};
use crate::lb::Backend;
use crate::nat::PortPool;
use crate::route::{LinkIds, Network, Wiring};
use crate::spec::{FrontendKind, FrontendSpec, NetworkSpec, PolicySpec, PortSpec, Protocol, ServiceName, ServiceSpec};
use crate::verdict::DropReason;

/// A TCP port remembers this many backends that have left, or as many as it has if that is more.
const DEPARTED: usize = 16;

struct Service {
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

/// Owns the tables between snapshots. Cloning `tables()` takes a snapshot, and costs a few reference counts.
pub struct TablesBuilder {
    tables: Tables,
    services: BTreeMap<ServiceName, Service>,
    ledger: Ledger,
    link_ids: LinkIds,
    /// What the network and the policy were compiled from.
    host: (NetworkSpec, PolicySpec, Wiring),
    host_ports: Vec<u16>,
    /// How many frontends use each node port that lies in the SNAT range or may come to.
    node_ports: HashMap<u16, u32>,
}

impl TablesBuilder {
    /// Empty tables. `workers` are the counters that `service_totals` adds up.
    pub fn new(workers: Vec<Arc<Counters>>) -> Self {
        let host: (NetworkSpec, PolicySpec, Wiring) = Default::default();
        let mut link_ids = LinkIds::default();
        let network = Network::new(&host.0, &host.1, &host.2, &mut link_ids);
        let tables = Tables {
            policy: Arc::new(Policy::new(&host.1, &network)),
            network: Arc::new(network),
            ports: Arc::new(PortPool::new(host.1.snat_ports.clone(), [].into_iter())),
            frontends: Sharded::new(),
            addresses: Sharded::new(),
            stamps: Arc::new(vec![0; CounterId::EGRESS.0 as usize + 1]),
            epoch: 0,
            readiness: Readiness::Starting,
            halted: false,
            has_lost_services: false,
        };
        let ledger = Ledger::new(workers);
        Self {
            tables,
            services: BTreeMap::new(),
            ledger,
            link_ids,
            host,
            host_ports: Vec::new(),
            node_ports: HashMap::default(),
        }
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    /// Has `service_totals` add what the programs carry.
    pub fn count_carried(&mut self, counts: Arc<CarriedCounts>) {
        self.ledger.carried = Some(counts);
    }

    /// Sets the network and the policy. If only neighbours changed, no flow has to look again.
    pub fn set_host(&mut self, network: &NetworkSpec, policy: &PolicySpec, wiring: &Wiring) {
        let (old, old_policy, old_wiring) = &self.host;
        let same = (&old.links, &old.routes, old_policy, old_wiring)
            == (&network.links, &network.routes, policy, wiring)
            && (&old.local_ranges, &old.lost_routes) == (&network.local_ranges, &network.lost_routes);
        if same && old.neighbours == network.neighbours {
            return;
        }
        if same && !self.tables.network.is_cluttered() {
            Arc::make_mut(&mut self.tables.network).set_neighbours(&network.neighbours);
            self.host.0.neighbours.clone_from(&network.neighbours);
            return;
        }
        self.host = (network.clone(), policy.clone(), wiring.clone());
        self.tables.network = Arc::new(Network::new(network, policy, wiring, &mut self.link_ids));
        self.tables.policy = Arc::new(Policy::new(policy, &self.tables.network));
        self.compile_ports();
        self.restamp_all();
    }

    /// Sets the ports of the host's own sockets, which SNAT must leave alone, and says whether they changed.
    pub fn set_host_ports(&mut self, ports: &[u16]) -> bool {
        let changed = self.host_ports != ports;
        if changed {
            self.host_ports = ports.to_vec();
            self.compile_ports();
        }
        changed
    }

    pub fn set_readiness(&mut self, readiness: Readiness) {
        if std::mem::replace(&mut self.tables.readiness, readiness) != readiness {
            self.restamp_all();
        }
    }

    /// While they are lost, what has no frontend and no egress rule is dropped as `starting`.
    pub fn set_services_lost(&mut self, are_lost: bool) {
        if std::mem::replace(&mut self.tables.has_lost_services, are_lost) != are_lost {
            self.restamp_all();
        }
    }

    /// While halted, all our traffic is dropped as `host-policy`.
    pub fn set_halted(&mut self, halted: bool) {
        if std::mem::replace(&mut self.tables.halted, halted) != halted {
            self.restamp_all();
        }
    }

    /// Adds, replaces or (for `None`) removes Services. One may take over a frontend that another gives up in the same call.
    pub fn set_services(&mut self, changes: impl IntoIterator<Item = (ServiceName, Option<Arc<ServiceSpec>>)>) {
        let mut snat_ports_changed = false;
        let (mut withdrawn, mut has_new_frontends) = (Vec::new(), false);
        for (name, spec) in changes {
            let old = self.services.remove(&name);
            let frontends = |spec| ServiceSpec::frontends(spec).map(|(port, it)| (port.protocol, it.address));
            let known = old.iter().flat_map(|old| frontends(&old.spec));
            has_new_frontends |= spec.as_ref().is_some_and(|new| !frontends(new).eq(known));
            if let Some(old) = &old {
                snat_ports_changed |= self.withdraw(old);
            }
            withdrawn.push((name, old, spec));
        }
        for (name, old, spec) in withdrawn {
            let new = spec.map(|spec| self.compile(spec, old.as_ref()));
            let closed = old.as_ref().map(|old| self.retire(old, new.as_ref())).unwrap_or_default();
            if let Some(mut new) = new {
                new.past += closed;
                snat_ports_changed |= self.offer(&new);
                self.services.insert(name, new);
            }
        }
        // Flows whose Service was gone may have one again, and so may those for which the counters ran out.
        self.restamp(CounterId::NONE);
        // A frontend ends the masqueraded flows that go to its address.
        if has_new_frontends {
            self.restamp(CounterId::EGRESS);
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

    pub fn service_drops(&self, name: &ServiceName, reason: DropReason) -> u64 {
        self.services.get(name).map_or(0, |service| self.ledger.drops(service.id)[reason as usize])
    }

    pub fn service_totals(&self, name: &ServiceName) -> Option<ServiceTotals> {
        let service = self.services.get(name)?;
        let mut totals =
            ServiceTotals { traffic: service.past, drops: self.ledger.drops(service.id), backends: Vec::new() };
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
    fn compile(&mut self, spec: Arc<ServiceSpec>, old: Option<&Service>) -> Service {
        let id = old.map_or_else(|| self.ledger.open_service(), |old| old.id);
        let identity = |port: &PortSpec| (port.port, port.protocol, port.ipv6);
        let old_ports = old.iter().flat_map(|old| old.spec.ports.iter().map(identity).zip(&old.ports));
        let mut unclaimed: HashMap<_, _> = old_ports.collect();
        let (mut common, same_access) =
            (Common::new(spec.clone(), id), old.is_some_and(|old| old.spec.access == spec.access));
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
            let compiled = Arc::new(ServicePort::new(&mut common, position, counter, previous, counter_of));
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
                in_snat_range |= self.host.1.snat_ports.contains(&spec.address.port());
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
                in_snat_range |= self.host.1.snat_ports.contains(&spec.address.port());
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

    fn compile_ports(&mut self) {
        self.node_ports.retain(|_, users| *users > 0);
        let taken = self.host_ports.iter().chain(self.node_ports.keys()).copied();
        self.tables.ports = Arc::new(PortPool::new(self.host.1.snat_ports.clone(), taken));
    }

    fn open_counter(&mut self) -> CounterId {
        let counter = self.ledger.open_counter();
        self.restamp(counter);
        counter
    }

    /// Makes the flows on `counter` look again at their Service and their route.
    fn restamp(&mut self, counter: CounterId) {
        let (stamps, at) = (Arc::make_mut(&mut self.tables.stamps), counter.0 as usize);
        stamps.resize(stamps.len().max(at + 1), 0);
        stamps[at] = next_stamp(stamps[at], self.tables.epoch);
    }

    /// Hops may have other numbers from now on, so the tables leave their bank.
    fn restamp_all(&mut self) {
        self.set_epoch(0);
    }

    /// Changes every stamp, to one of this epoch.
    pub(crate) fn set_epoch(&mut self, epoch: usize) {
        self.tables.epoch = epoch;
        Arc::make_mut(&mut self.tables.stamps).iter_mut().for_each(|stamp| *stamp = next_stamp(*stamp, epoch));
    }
}

fn next_stamp(stamp: u16, epoch: usize) -> u16 {
    (placed(u64::from(stamp) + 1, STAMP_COUNT) | placed(epoch as u64, STAMP_EPOCH)) as u16
}
