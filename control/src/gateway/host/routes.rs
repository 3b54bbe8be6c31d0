//! Takes each change of the kernel's routes and IPsec policies into the datapath at once, and into the plans at a pace.

use causeway_dataplane::spec::IpsecSpec;

use super::Host;
use crate::gateway::datapath::{Datapath, HostRoutes};
use crate::gateway::notices::Topic;

impl Host {
    /// The routes for the next tables. The mirror's news counts as told.
    pub(super) fn take_routes(&mut self) -> HostRoutes {
        let mirror = self.monitor.mirror();
        let news = mirror.take_news();
        if news.is_for_plans {
            self.pace.fall_behind();
        }
        if self.lost_routes.is_any_of(&news.concerned) {
            self.network.spec.lost_routes = self.lost_routes.lost(mirror);
        }
        HostRoutes { routing: mirror.routing(), lost: self.network.spec.lost_routes.clone(), concerned: news.concerned }
    }

    /// Reads the IPsec policies, and puts any change into force. Says whether there were none before, in which case the
    /// nftables rules for kernel-routed flows must be written.
    pub(super) fn follow_ipsec(&mut self, datapath: &mut Datapath) -> bool {
        let read = self.kernel.ipsec();
        self.notices.set(Topic::HostPolicy, read.as_ref().err());
        let Some(new) = read.ok().filter(|new| *new != self.ipsec) else { return false };
        let old = std::mem::replace(&mut self.ipsec, new);
        datapath.change_ipsec(&old, &self.ipsec);
        old == IpsecSpec::default()
    }

    pub(super) fn may_route_by_kernel(&self) -> bool {
        self.ipsec != IpsecSpec::default() || self.monitor.has_doubts()
    }
}
