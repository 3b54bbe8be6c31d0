//! What a planner has learned over time, and could not work out again from the current objects.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use causeway_dataplane::spec::{FrontendKind, ServiceName, ServiceSpec};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::claims::Frontend;
use crate::kernel::HostSocket;

const MOST_RETIRED: usize = 10_000;

/// It is part of a checkpoint, so a change needs a new version there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Memory {
    /// The Nodes' `podCIDRs`, sorted. Those of different Nodes do not overlap.
    pub pod_ranges: Vec<IpNet>,
    /// Filled only in a checkpoint, from `HostFacts::listened`.
    pub listeners: BTreeSet<HostSocket>,
    /// The ingress and external frontends that are served on addresses of the host.
    pub holders: BTreeMap<Frontend, Arc<ServiceName>>,
    /// ClusterIPs outside every service range whose Service has gone, the oldest first.
    pub retired: VecDeque<IpAddr>,
}

/// The ingress and external frontends of a Service.
pub(super) fn outer_frontends(spec: Option<&ServiceSpec>) -> impl Iterator<Item = Frontend> {
    let outer = spec.into_iter().flat_map(ServiceSpec::frontends).filter(|(_, it)| it.kind >= FrontendKind::IngressIp);
    outer.map(|(port, frontend)| (frontend.address.ip(), frontend.address.port(), port.protocol))
}

/// A Service's ClusterIPs on which nothing else lives.
pub(super) fn own_cluster_ips(spec: Option<&ServiceSpec>) -> BTreeSet<IpAddr> {
    let frontends = spec.into_iter().flat_map(ServiceSpec::frontends).map(|(_, frontend)| frontend);
    frontends.filter(|it| it.kind == FrontendKind::ClusterIp && it.exclusive).map(|it| it.address.ip()).collect()
}

impl Memory {
    pub fn retire(&mut self, address: IpAddr) {
        self.retired.retain(|&known| known != address);
        self.retired.push_back(address);
        self.retired.drain(..self.retired.len().saturating_sub(MOST_RETIRED));
    }
}
