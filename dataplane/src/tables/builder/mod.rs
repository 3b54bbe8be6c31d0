//! Keeps the next snapshot up to date, at a cost that follows the size of each change.

mod access;
mod services;

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::HashMap;
use ipnet::IpNet;

use self::services::Service;
use super::ledger::Ledger;
use super::{Endpoint, Firewall, FleetSpec, Policy, Readiness, Tables};
use crate::acl::{Names, Roster};
use crate::carried::CarriedCounts;
use crate::conntrack::CounterId;
use crate::counters::{Counters, Traffic};
use crate::layout::{STAMP_COUNT, STAMP_EPOCH, placed};
use crate::nat::PortPool;
use crate::route::{Ipsec, LinkIds, Network, Routing, Wiring};
use crate::sharded::Sharded;
use crate::spec::{IpsecSpec, NetworkSpec, PolicySpec, ServiceName};

/// Owns the tables between snapshots. Cloning `tables()` takes a snapshot, and costs a few reference counts.
pub struct TablesBuilder {
    tables: Tables,
    services: BTreeMap<ServiceName, Service>,
    /// Those whose Maglev tables were left for later.
    unfinished: Vec<ServiceName>,
    ledger: Ledger,
    /// By the place of each egress rule.
    egress_counters: Vec<CounterId>,
    link_ids: LinkIds,
    /// These three are what the tables' network and policy were compiled from.
    network: NetworkSpec,
    policy: PolicySpec,
    wiring: Wiring,
    names: Names,
    /// The endpoints that have come to be guarded, or ceased to be, and that nobody has been told of.
    endpoint_changes: Vec<(Endpoint, bool)>,
    host_ports: Vec<u16>,
    /// How many frontends use each node port that lies in the SNAT range or may come to.
    node_ports: HashMap<u16, u32>,
    /// How many backends take TFTP requests on each port.
    tftp_ports: BTreeMap<u16, i64>,
}

impl TablesBuilder {
    /// Empty tables. `workers` are the counters that `service_totals` adds up.
    pub fn new(workers: Vec<Arc<Counters>>) -> Self {
        let (network, policy, wiring) = (NetworkSpec::default(), PolicySpec::default(), Wiring::default());
        let mut link_ids = LinkIds::default();
        let compiled = Network::new(&network, &policy, &wiring, &mut link_ids);
        let tables = Tables {
            policy: Arc::new(Policy::new(&policy, &compiled, &[], |zones| {
                (Roster::new(&Names::new(), None, zones), 0)
            })),
            network: Arc::new(compiled),
            ports: Arc::new(PortPool::new(policy.snat_ports.clone(), [].into_iter())),
            fleet: None,
            frontends: Sharded::new(),
            addresses: Sharded::new(),
            endpoints: Sharded::new(),
            stamps: Arc::new(vec![0; CounterId::BEYOND.0 as usize + 1]),
            epoch: 0,
            readiness: Readiness::Starting,
            firewall: Firewall::Open,
            tftp_ports: Default::default(),
            has_lost_services: false,
        };
        let ledger = Ledger::new(workers);
        Self {
            tables,
            services: BTreeMap::new(),
            unfinished: Vec::new(),
            ledger,
            egress_counters: Vec::new(),
            link_ids,
            network,
            policy,
            wiring,
            names: Names::new(),
            endpoint_changes: Vec::new(),
            host_ports: Vec::new(),
            node_ports: HashMap::default(),
            tftp_ports: BTreeMap::new(),
        }
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn network(&self) -> &NetworkSpec {
        &self.network
    }

    pub fn policy(&self) -> &PolicySpec {
        &self.policy
    }

    /// What the egress rules that have had this place in the config have carried.
    pub fn egress_traffic(&self, place: usize) -> Traffic {
        self.egress_counters.get(place).map(|&counter| self.ledger.traffic(counter)).unwrap_or_default()
    }

    /// Has `service_totals` add what the programs carry.
    pub fn count_carried(&mut self, counts: Arc<CarriedCounts>) {
        self.ledger.carried = Some(counts);
    }

    /// Sets the links, their neighbours and the policy. If only neighbours changed, no flow has to look again.
    pub fn set_host(&mut self, network: &NetworkSpec, policy: &PolicySpec, wiring: &Wiring) {
        let (old, old_policy, old_wiring) = (&self.network, &self.policy, &self.wiring);
        let same = (&old.links, &old.local_ranges, old_policy, old_wiring)
            == (&network.links, &network.local_ranges, policy, wiring)
            && (&old.shunned_addresses, &old.vrfs) == (&network.shunned_addresses, &network.vrfs);
        if !same {
            let is_ruled_alike = access::is_ruled_alike(old_policy, policy);
            let moves_endpoints = !is_ruled_alike
                || (&old_policy.cluster_cidrs, &old_policy.node_addresses)
                    != (&policy.cluster_cidrs, &policy.node_addresses);
            if moves_endpoints {
                self.count_all_endpoints(-1);
            }
            while policy.egress.iter().any(|rule| rule.place >= self.egress_counters.len()) {
                let counter = self.open_counter();
                self.egress_counters.push(counter);
            }
            // The routes come by `set_routing`.
            let lost_routes = std::mem::take(&mut self.network.lost_routes);
            (self.network, self.policy, self.wiring) =
                (NetworkSpec { routes: Vec::new(), lost_routes, ..network.clone() }, policy.clone(), wiring.clone());
            self.compile_host(is_ruled_alike);
            if moves_endpoints {
                self.count_all_endpoints(1);
            }
            if !is_ruled_alike {
                self.recompile_services();
            }
        } else if old.neighbours != network.neighbours {
            self.network.neighbours.clone_from(&network.neighbours);
            self.change_network(|compiled| compiled.set_neighbours(&network.neighbours));
        }
    }

    /// Sets the rules and the routes, and the prefixes whose route is `lost` for now. No stamp changes: the caller revises
    /// the shortcuts of the flows that this concerns, or calls `restamp_all`.
    pub fn set_routing(&mut self, routing: Routing, lost: &[IpNet]) {
        let is_as_lost = std::mem::replace(&mut self.network.lost_routes, lost.to_vec()) == lost;
        self.change_network(|network| {
            network.set_routing(routing);
            if !is_as_lost {
                network.set_lost_routes(lost);
            }
        });
    }

    /// Sets the IPsec policies. As with routes, no stamp changes.
    pub fn set_ipsec(&mut self, ipsec: &IpsecSpec) {
        self.change_network(|network| network.ipsec = Arc::new(Ipsec::new(ipsec)));
    }

    fn change_network(&mut self, change: impl FnOnce(&mut Network)) {
        change(Arc::make_mut(&mut self.tables.network));
        if self.tables.network.is_cluttered() {
            self.compile_host(true);
        }
    }

    /// The links under a policy, with the routes and the IPsec policies as they are.
    fn compile_network(&self, policy: &PolicySpec, link_ids: &mut LinkIds) -> Network {
        let mut network = Network::new(&self.network, policy, &self.wiring, link_ids);
        network.set_routing(self.tables.network.routing().clone());
        network.ipsec = self.tables.network.ipsec.clone();
        network
    }

    fn compile_host(&mut self, is_ruled_alike: bool) {
        let mut link_ids = std::mem::take(&mut self.link_ids);
        let network = self.compile_network(&self.policy, &mut link_ids);
        self.link_ids = link_ids;
        self.tables.policy =
            Arc::new(self.compile_policy(&self.policy, &network, (!is_ruled_alike).then_some(&self.names)));
        self.tables.network = Arc::new(network);
        self.compile_ports();
        self.compile_tftp_ports();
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

    /// Says whether that is a change. It concerns no open flow.
    pub fn set_fleet(&mut self, fleet: Option<FleetSpec>) -> bool {
        let changed = self.tables.fleet.as_deref() != fleet.as_ref();
        if changed {
            self.tables.fleet = fleet.map(Arc::new);
            self.compile_ports();
        }
        changed
    }

    pub fn set_readiness(&mut self, readiness: Readiness) {
        if std::mem::replace(&mut self.tables.readiness, readiness) != readiness {
            self.restamp_all();
        }
    }

    /// Says whether that is a change. It concerns no open flow.
    pub fn set_firewall(&mut self, firewall: Firewall) -> bool {
        std::mem::replace(&mut self.tables.firewall, firewall) != firewall
    }

    /// While they are lost, what has no frontend and no egress rule is dropped as `starting`.
    pub fn set_services_lost(&mut self, are_lost: bool) {
        if std::mem::replace(&mut self.tables.has_lost_services, are_lost) != are_lost {
            self.restamp_all();
        }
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

    /// Makes every flow look again. Hops may have other numbers from now on, so the tables leave their bank.
    pub fn restamp_all(&mut self) {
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
