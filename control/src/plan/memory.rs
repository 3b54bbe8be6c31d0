//! What a planner has learned over time, and the objects of the day would not tell another.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use causeway_dataplane::spec::{FrontendKind, Protocol, ServiceName, ServiceSpec};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::claims::Frontend;

const MOST_RETIRED: usize = 10_000;

/// It is part of a snapshot, so a change needs a new version there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Memory {
    /// The Nodes' `podCIDRs`, sorted.
    pub pod_ranges: Vec<IpNet>,
    /// Where the host listens, or did lately.
    pub listeners: BTreeSet<(Protocol, SocketAddr)>,
    /// The ingress and external frontends that are served on addresses of the host.
    pub holders: BTreeMap<Frontend, Arc<ServiceName>>,
    /// ClusterIPs outside every service range whose Service has gone, the oldest first.
    pub retired: VecDeque<IpAddr>,
}

/// The ingress and external frontends of a Service.
pub(super) fn outer_frontends(spec: Option<&ServiceSpec>) -> impl Iterator<Item = Frontend> {
    spec.into_iter().flat_map(|spec| &spec.ports).flat_map(|port| {
        let outer = port.frontends.iter().filter(|frontend| frontend.kind >= FrontendKind::IngressIp);
        outer.map(|frontend| (frontend.address.ip(), frontend.address.port(), port.protocol))
    })
}

/// Its ClusterIPs on which nothing else lives.
pub(super) fn own_cluster_ips(spec: Option<&ServiceSpec>) -> BTreeSet<IpAddr> {
    let frontends = spec.into_iter().flat_map(|spec| &spec.ports).flat_map(|port| &port.frontends);
    frontends.filter(|it| it.kind == FrontendKind::ClusterIp && it.exclusive).map(|it| it.address.ip()).collect()
}

impl Memory {
    pub fn retire(&mut self, address: IpAddr) {
        self.retired.retain(|&known| known != address);
        self.retired.push_back(address);
        self.retired.drain(..self.retired.len().saturating_sub(MOST_RETIRED));
    }

    /// The range of `pod_ranges` that holds `address`. Those of different Nodes do not overlap.
    pub fn pod_range_of(&self, address: IpAddr) -> Option<IpNet> {
        let after = self.pod_ranges.partition_point(|range| range.network() <= address);
        self.pod_ranges[..after].last().copied().filter(|range| range.contains(&address))
    }
}
