//! Remembers the routes that went with their link, lest their traffic take the default route out while it is away.

use std::time::{Duration, Instant};

use ahash::AHashMap;
use causeway_dataplane::spec::{LinkKind, Scheme};
use ipnet::IpNet;

use crate::config::Config;
use crate::kernel::{HostNetwork, Mirror};
use crate::plan::prefixes::is_single;

/// How long a route may take to come back after its link has.
const GRACE: Duration = Duration::from_secs(5);

/// A prefix that lies inside.
struct Way {
    link: String,
    /// When it last had its route, or a link that is expected back.
    since: Instant,
    /// One address behind a device that is no tunnel. Once that is gone, the address may turn up anywhere.
    is_pods: bool,
}

#[derive(Default)]
pub(super) struct LostRoutes(AHashMap<IpNet, Way>);

impl LostRoutes {
    /// Remembers the prefixes that lie inside, and forgets those that are not expected back.
    pub fn follow(&mut self, config: &Config, network: &HostNetwork, now: Instant) {
        let is_inside = |name: &str| config.interface(name).is_none_or(|it| it.scheme == Scheme::Internal);
        let routes = network.dormant_routes.iter().chain(&network.spec.routes);
        let routed = routes.filter_map(|it| Some((it.destination, network.link(it.next_hops.first()?.link)?)));
        // These need no memory, and so hold after a restart too.
        let down = network.spec.links.iter().filter(|link| !link.up);
        let subnets = down.flat_map(|link| link.addresses.iter().map(move |address| (address.trunc(), link)));
        for (prefix, link) in subnets.chain(routed) {
            if prefix.prefix_len() > 0 && is_inside(&link.name) {
                let is_pods = is_single(&prefix) && link.kind != LinkKind::Tunnel;
                self.0.insert(prefix, Way { link: link.name.clone(), since: now, is_pods });
            } else {
                self.0.remove(&prefix);
            }
        }

        let is_up: AHashMap<&str, bool> = network.spec.links.iter().map(|link| (&*link.name, link.up)).collect();
        let longest_flow = Duration::from_secs(config.conntrack.timeouts.tcp_established.into());
        self.0.retain(|_, way| {
            match (is_up.get(way.link.as_str()), config.interface(&way.link)) {
                (Some(true), _) => return now - way.since < GRACE,
                (None, None) => return false,
                (None, Some(listed)) if listed.is_pattern() => return !way.is_pods && now - way.since < longest_flow,
                _ => way.since = now,
            }
            true
        });
    }

    /// The prefixes that lack their route now, sorted.
    pub fn lost(&self, mirror: &Mirror) -> Vec<IpNet> {
        let mut lost: Vec<_> = self.0.keys().copied().filter(|&prefix| !mirror.has_route(prefix)).collect();
        lost.sort_unstable();
        lost
    }

    /// Whether a change of these prefixes may have lost one, or brought one back.
    pub fn is_any_of(&self, changed: &[IpNet]) -> bool {
        changed.iter().any(|prefix| prefix.prefix_len() == 0 || self.0.contains_key(prefix))
    }
}
