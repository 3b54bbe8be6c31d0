//! Keeps the planner's `Memory` in step with what it has decided.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use causeway_dataplane::spec::{Protocol, ServiceName, ServiceSpec};

use super::Planner;
use crate::plan::memory::{outer_frontends, own_cluster_ips};

impl Planner {
    /// `replaced` are the Services that have a new plan, each with its old spec.
    pub(super) fn remember(&mut self, replaced: &[(Arc<ServiceName>, Option<Arc<ServiceSpec>>)]) {
        if replaced.is_empty() {
            return;
        }
        let spec = |name: &ServiceName| self.plans.get(name).and_then(|plan| plan.spec.as_deref());
        let changed: BTreeSet<_> = replaced.iter().map(|(name, _)| name).collect();
        let mut holders = self.memory.holders.clone();
        holders.retain(|_, name| !changed.contains(name) && self.plans.contains_key(name));
        for &name in &changed {
            let own = outer_frontends(spec(name)).filter(|(address, ..)| self.host.addresses.contains(address));
            holders.extend(own.map(|frontend| (frontend, name.clone())));
        }
        let gone = replaced.iter().flat_map(|(_, old)| own_cluster_ips(old.as_deref()));
        let is_ranged = |address: &IpAddr| self.service_cidrs.iter().any(|range| range.contains(address));
        let retired: BTreeSet<_> = gone.filter(|it| !self.index.cluster_ips.contains(*it) && !is_ranged(it)).collect();

        if holders != self.memory.holders {
            self.memory.holders = holders;
            // Another may have been waiting for a frontend beside a listener.
            self.index.touch_claimants();
            self.revision += 1;
        }
        if !retired.is_empty() {
            self.memory.retire(retired);
            (self.revision, self.policy_changed) = (self.revision + 1, true);
        }
    }

    /// Former ClusterIPs that no service range covers, and that only the default route would take.
    pub(in crate::plan) fn retired(&self) -> impl Iterator<Item = IpAddr> {
        self.memory.retired.iter().copied().filter(|&address| !self.host.may_be_in_use(address))
    }

    /// The last `HostFacts::listened`, which after a restore are the last run's.
    pub fn listeners(&self) -> &BTreeSet<(Protocol, SocketAddr)> {
        &self.memory.listeners
    }
}
