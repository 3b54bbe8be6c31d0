//! Keeps the names, the blocks and the guarded endpoints in the next tables.

use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::TablesBuilder;
use crate::acl::{Destination, Grant, Names, Roster};
use crate::prefix::PrefixSet;
use crate::route::Network;
use crate::spec::{FrontendKind, GrantSpec, PolicySpec, PortSpec, ServiceSpec, ZoneSpec};
use crate::tables::{Endpoint, Policy, Tables};

/// Whether what was worked out of the zones' patterns and grants under one policy holds under the other.
pub(super) fn is_ruled_alike(old: &PolicySpec, new: &PolicySpec) -> bool {
    let is_alike = |(old, new): (&ZoneSpec, &ZoneSpec)| (&old.clients, &old.grants) == (&new.clients, &new.grants);
    old.zones.len() == new.zones.len() && old.zones.iter().zip(&new.zones).all(is_alike)
}

impl TablesBuilder {
    /// With `names`, these are matched against the zones anew. Otherwise the roster stays.
    pub(super) fn compile_policy(&self, spec: &PolicySpec, network: &Network, names: Option<&Names>) -> Policy {
        let gate = &self.tables.policy.gate;
        Policy::new(spec, network, &self.egress_counters, |zones| match names {
            Some(names) => (Roster::new(names, gate.roster.blocked.clone(), zones), gate.edition.wrapping_add(1)),
            None => (gate.roster.clone(), gate.edition),
        })
    }

    pub fn names(&self) -> &Names {
        &self.names
    }

    /// Gives these prefixes their names, or none. No stamp changes: the caller ends the flows that this concerns.
    pub fn change_names(&mut self, changes: &[(IpNet, Option<Arc<str>>)]) {
        for (prefix, name) in changes {
            match name {
                Some(name) => self.names.insert(*prefix, name.clone()),
                None => self.names.remove(prefix),
            };
        }
        let gate = &mut Arc::make_mut(&mut self.tables.policy).gate;
        gate.roster.follow(&self.names, changes.iter().map(|(prefix, _)| prefix), &gate.zones);
    }

    /// Sets all the blocks. As with names, no stamp changes.
    pub fn set_blocks(&mut self, blocks: &[IpNet]) {
        let gate = &self.tables.policy.gate;
        let moves_endpoints = gate.restricts() != (gate.zones.has_access || !blocks.is_empty());
        if moves_endpoints {
            self.count_all_endpoints(-1);
        }
        Arc::make_mut(&mut self.tables.policy).gate.roster.blocked =
            (!blocks.is_empty()).then(|| PrefixSet::new(blocks));
        if moves_endpoints {
            self.count_all_endpoints(1);
        }
    }

    /// The tables as they would be under another policy and other names, to put questions to.
    pub fn trial(&self, policy: &PolicySpec, names: &Names) -> Tables {
        let network = self.compile_network(policy, &mut self.link_ids.clone());
        let compiled = Arc::new(self.compile_policy(policy, &network, Some(names)));
        let mut tables = Tables { policy: compiled, network: Arc::new(network), ..self.tables.clone() };
        tables.endpoints = crate::sharded::Sharded::new();
        self.services().for_each(|service| count_endpoints(&mut tables, policy, service, 1, &mut Vec::new()));
        tables
    }

    /// The grants that match no frontend and no pod, each with its zone's name.
    pub fn idle_grants(&self) -> impl Iterator<Item = (&str, &GrantSpec)> {
        let serves = |grant: &Grant| self.services().any(|service| self.is_granted(service, grant));
        let has_pods = |range: &IpNet| {
            let mut backends = self.services().flat_map(|service| &service.ports).flat_map(|port| &port.backends);
            self.policy.cluster_cidrs.iter().any(|pods| pods.contains(range) || range.contains(pods))
                || backends.any(|backend| range.contains(&backend.address.ip()))
        };
        let is_idle = move |grant: &Grant| {
            (grant.spec.names_services() || !grant.spec.addresses.iter().flatten().any(has_pods)) && !serves(grant)
        };
        self.tables
            .policy
            .gate
            .zones
            .grants()
            .filter(move |(_, grant)| is_idle(grant))
            .map(|(zone, grant)| (zone, &grant.spec))
    }

    /// Each address at which each of a Service's ports is served.
    pub fn frontends_of<'a>(&'a self, service: &'a ServiceSpec) -> impl Iterator<Item = (&'a PortSpec, SocketAddr)> {
        service.frontends().flat_map(|(port, frontend)| {
            let (is_node_port, at) = (frontend.kind == FrontendKind::NodePort, frontend.address);
            let own = self
                .policy
                .node_ports
                .addresses
                .iter()
                .filter(move |own| is_node_port && own.is_ipv6() == at.is_ipv6());
            own.copied().chain((!is_node_port).then_some(at.ip())).map(move |ip| (port, SocketAddr::new(ip, at.port())))
        })
    }

    /// The grants that match some frontend of a Service, each with its zone's name.
    pub fn grants_of<'a>(&'a self, service: &'a ServiceSpec) -> impl Iterator<Item = (&'a str, &'a GrantSpec)> {
        let grants = self.tables.policy.gate.zones.grants();
        grants.filter(|(_, grant)| self.is_granted(service, grant)).map(|(zone, grant)| (zone, &grant.spec))
    }

    fn is_granted(&self, service: &ServiceSpec, grant: &Grant) -> bool {
        let to = |port, at: SocketAddr| Destination::service(service, port, self.tables.grantable(at.ip().into()));
        self.frontends_of(service).any(|(port, at)| grant.matches(to(port, at)))
    }

    /// Each endpoint that has come to be guarded since the last call, or has ceased to be.
    pub fn take_endpoint_changes(&mut self) -> Vec<(Endpoint, bool)> {
        let mut changes = std::mem::take(&mut self.endpoint_changes);
        changes.retain(|&(endpoint, is_guarded)| self.tables.endpoints.get(&endpoint.key()).is_some() == is_guarded);
        changes
    }

    pub(super) fn count_endpoints(&mut self, service: &ServiceSpec, change: i32) {
        count_endpoints(&mut self.tables, &self.policy, service, change, &mut self.endpoint_changes);
    }

    pub(super) fn count_all_endpoints(&mut self, change: i32) {
        if self.tables.policy.gate.restricts() {
            Vec::from_iter(self.services().cloned()).iter().for_each(|service| self.count_endpoints(service, change));
        }
    }

    pub(super) fn recompile_services(&mut self) {
        if self.tables.policy.gate.zones.has_access {
            self.set_services(Vec::from_iter(self.services().map(|it| (it.name.clone(), Some(it.clone())))));
        }
    }
}

fn count_endpoints(
    tables: &mut Tables,
    policy: &PolicySpec,
    service: &ServiceSpec,
    change: i32,
    changes: &mut Vec<(Endpoint, bool)>,
) {
    for port in service.ports.iter().filter(|_| tables.policy.gate.restricts()) {
        for backend in port.backends.iter().filter(|it| !tables.policy.cluster_cidrs.contains(it.address.ip().into())) {
            let (address, own_port) = (backend.address.ip(), (backend.address.port(), port.protocol));
            let endpoint = Endpoint(address, policy.node_addresses.binary_search(&address).ok().map(|_| own_port));
            tables.endpoints.update(endpoint.key(), |before| {
                let after = Some(before.unwrap_or(0).saturating_add_signed(change)).filter(|&users| users > 0);
                changes.extend((before.is_some() != after.is_some()).then_some((endpoint, after.is_some())));
                after
            });
        }
    }
}
