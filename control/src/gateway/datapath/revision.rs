//! Revises the shortcuts of just those flows that a change of routes or of IPsec policies concerns.

use std::time::Duration;

use ahash::AHashSet;
use causeway_dataplane::Routing;
use causeway_dataplane::spec::{IpsecPolicy, IpsecSpec};
use causeway_runtime::worker;
use ipnet::IpNet;
use tokio::time::Instant;

use super::Datapath;

/// A revision reads every flow. While changes keep coming, that may take one part in this many of the control thread's time.
const SHARE: u32 = 20;
const LONGEST_REST: Duration = Duration::from_millis(70);
const SHORTEST_REST: Duration = Duration::from_millis(2);

/// The host's routes, and what has changed about them.
pub(in crate::gateway) struct HostRoutes {
    pub routing: Routing,
    /// The prefixes whose route went with a link, and is expected back.
    pub lost: Vec<IpNet>,
    /// The destinations that may be routed differently.
    pub concerned: Vec<IpNet>,
}

pub(super) struct Revision {
    waiting: Vec<IpNet>,
    rests_until: Instant,
}

impl Default for Revision {
    fn default() -> Self {
        Self { waiting: Vec::new(), rests_until: Instant::now() }
    }
}

impl Datapath {
    /// Puts the routes into the steering maps and the next tables.
    pub fn set_routes(&mut self, HostRoutes { routing, lost, concerned }: HostRoutes) {
        self.steering.set_gateways(&routing);
        self.builder.set_routing(routing, &lost);
        self.concern(concerned);
    }

    /// Puts the policies into the steering maps and the next tables.
    pub fn set_ipsec(&mut self, ipsec: &IpsecSpec) {
        self.steering.set_ipsec(ipsec);
        self.builder.set_ipsec(ipsec);
    }

    /// Has new policies hold for every flow before it returns.
    pub fn change_ipsec(&mut self, old: &IpsecSpec, new: &IpsecSpec) {
        self.set_ipsec(new);
        let differing = |a: &[IpsecPolicy], b: &[IpsecPolicy], is_outbound| {
            let (a, b) = (AHashSet::from_iter(a), AHashSet::from_iter(b));
            Vec::from_iter(a.symmetric_difference(&b).map(|policy: &&IpsecPolicy| policy.peers(is_outbound)))
        };
        let lists = [
            (&old.outbound, &new.outbound, true),
            (&old.forwarded, &new.forwarded, false),
            (&old.inbound, &new.inbound, false),
        ];
        let concerned =
            Vec::from_iter(lists.into_iter().flat_map(|(old, new, is_outbound)| differing(old, new, is_outbound)));
        // If only their order has changed, any of them may have come to the fore.
        self.concern(if concerned.is_empty() { new.by_peer().map(|(peers, _)| peers).collect() } else { concerned });
        self.publish();
        self.revise();
    }

    fn concern(&mut self, prefixes: Vec<IpNet>) {
        if prefixes.iter().any(|prefix| prefix.prefix_len() == 0) {
            self.builder.restamp_all();
        } else {
            self.revision.waiting.extend(prefixes);
        }
    }

    /// Returns when `revise` should be called. Safe to cancel.
    pub async fn revision_due(&self) {
        if self.revision.waiting.is_empty() {
            return std::future::pending().await;
        }
        tokio::time::sleep_until(self.revision.rests_until).await;
    }

    /// Brings the shortcuts in line with the published tables.
    pub fn revise(&mut self) {
        let (started, is_alone) = (Instant::now(), self.published.collect());
        let (tables, table, prefixes) = (self.builder.tables(), self.flows.table(), &self.revision.waiting);
        let banks = self.carrying.as_ref().map(|carrying| carrying.path.banks());
        if !prefixes.is_empty() {
            causeway_dataplane::revise_shortcuts(tables, table, banks, prefixes, worker::now());
        }
        // A worker that still had older tables may have made a shortcut by them since.
        if is_alone {
            self.revision.waiting.clear();
        }
        self.revision.rests_until = Instant::now() + (started.elapsed() * SHARE).clamp(SHORTEST_REST, LONGEST_REST);
    }
}
