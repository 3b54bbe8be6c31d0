//! Chooses the backends of one port from its slices, as kube-proxy does.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use causeway_dataplane::spec::{BackendSpec, Protocol};

use crate::cluster::{Endpoint, Hints, NameId, Port, Slice};

/// The gateway's place in the cluster.
#[derive(Clone, Copy, Default)]
pub(super) struct Here {
    pub node: Option<NameId>,
    pub zone: Option<NameId>,
}

pub(super) struct Candidate<'a> {
    pub address: SocketAddr,
    pub endpoint: &'a Endpoint,
    pub local: bool,
}

/// The ports of a Service's slices, sorted so that each of the Service's finds its own at once.
#[derive(Default)]
pub(super) struct Targets<'a> {
    ports: Vec<(&'a Port, &'a Slice)>,
    /// For each place in `ports` and for the end: the endpoints before it, in each family.
    before: Vec<[usize; 2]>,
}

pub(super) fn identity(port: &Port) -> (&str, Protocol) {
    (&port.name, port.protocol)
}

impl<'a> Targets<'a> {
    pub fn new(slices: &'a [Arc<Slice>]) -> Self {
        let mut counted = Vec::new();
        for slice in slices {
            let ipv6 = slice.endpoints.iter().filter(|endpoint| endpoint.address.is_ipv6()).count();
            counted.extend(slice.ports.iter().map(|port| ((port, &**slice), [slice.endpoints.len() - ipv6, ipv6])));
        }
        counted.sort_by_key(|&((port, _), _)| identity(port));
        let mut before = vec![[0; 2]];
        counted
            .iter()
            .for_each(|(_, more)| before.push([0, 1].map(|family| before[before.len() - 1][family] + more[family])));
        Self { ports: counted.into_iter().map(|(port, _)| port).collect(), before }
    }

    fn of(&self, port: &Port) -> Range<usize> {
        let start = self.ports.partition_point(|(target, _)| identity(target) < identity(port));
        start..self.ports.partition_point(|(target, _)| identity(target) <= identity(port))
    }

    /// How many endpoints `port` has in one family, ready or not.
    pub fn count(&self, port: &Port, ipv6: bool) -> usize {
        let (places, at) =
            (self.of(port), |place| self.before.get(place).map_or(0, |it: &[_; 2]| it[usize::from(ipv6)]));
        at(places.end) - at(places.start)
    }
}

/// The ready or serving endpoints of `port` in one family, sorted by address. Of duplicates the local one wins, and
/// then the healthier, so that the order of slices never matters.
pub(super) fn candidates<'a>(targets: &Targets<'a>, port: &Port, ipv6: bool, here: Here) -> Vec<Candidate<'a>> {
    let mut found = Vec::with_capacity(targets.count(port, ipv6));
    for (target, slice) in &targets.ports[targets.of(port)] {
        found.extend(slice.endpoints.iter().filter(|e| e.address.is_ipv6() == ipv6).map(|endpoint| Candidate {
            address: SocketAddr::new(endpoint.address, target.port),
            endpoint,
            local: endpoint.node.is_some() && endpoint.node == here.node,
        }));
    }
    let rank = |c: &Candidate| (!c.local, !c.endpoint.ready, !c.endpoint.serving, !c.endpoint.terminating);
    found.sort_by(|a, b| a.address.cmp(&b.address).then_with(|| rank(a).cmp(&rank(b))));
    found.dedup_by_key(|candidate| candidate.address);
    found.retain(|candidate| candidate.endpoint.ready || candidate.endpoint.serving);
    found
}

impl Candidate<'_> {
    /// Serving its last connections, and new ones if nothing is ready.
    fn draining(&self) -> bool {
        self.endpoint.serving && self.endpoint.terminating
    }

    pub fn can_take_flows(&self) -> bool {
        self.endpoint.ready || self.draining()
    }
}

/// Marks the two sets. Each is its ready candidates, else its draining ones; hints narrow only the ready cluster set.
pub(super) fn choose(candidates: &[Candidate], here: Here) -> Vec<BackendSpec> {
    let ready = || candidates.iter().filter(|candidate| candidate.endpoint.ready);
    type Pick = fn(&Hints) -> &[NameId];
    fn hints<'a>(candidate: &'a Candidate, pick: Pick) -> &'a [NameId] {
        candidate.endpoint.hints.as_deref().map_or(&[], pick)
    }
    let by_node: (Pick, _) = (|hints| &hints.nodes, here.node);
    let by_zone: (Pick, _) = (|hints| &hints.zones, here.zone);
    // A hint counts only if every ready candidate has one, and one of them names us.
    let narrowing = [by_node, by_zone].into_iter().filter_map(|(pick, us)| Some((pick, us?))).find(|&(pick, us)| {
        ready().all(|c| !hints(c, pick).is_empty()) && ready().any(|c| hints(c, pick).contains(&us))
    });
    let (any_ready, any_local_ready) = (ready().next().is_some(), ready().any(|candidate| candidate.local));

    let backend = |candidate: &Candidate| {
        let is_ready = candidate.endpoint.ready;
        let hinted_here = narrowing.is_none_or(|(pick, us)| hints(candidate, pick).contains(&us));
        BackendSpec {
            address: candidate.address,
            in_cluster_set: if any_ready { is_ready && hinted_here } else { candidate.draining() },
            in_local_set: candidate.local && if any_local_ready { is_ready } else { candidate.draining() },
            node_address: None,
        }
    };
    candidates.iter().map(backend).collect()
}
