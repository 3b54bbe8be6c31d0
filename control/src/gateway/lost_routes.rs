//! Remembers the routes that went with their link, lest their traffic take the default route out while it is away.

use std::time::{Duration, Instant};

use ahash::{AHashMap, AHashSet};
use causeway_dataplane::spec::Scheme;
use ipnet::IpNet;

use crate::config::Config;
use crate::kernel::HostNetwork;

/// How long a route may take to come back after its link has.
const GRACE: Duration = Duration::from_secs(5);

/// For each prefix that lies inside: the name of its link, and when it last had its route or a reason to lack it.
#[derive(Default)]
pub(super) struct LostRoutes(AHashMap<IpNet, (String, Instant)>);

impl LostRoutes {
    /// The prefixes that lack their route now, sorted.
    pub fn follow(&mut self, config: &Config, network: &HostNetwork, now: Instant) -> Vec<IpNet> {
        let is_inside = |name: &str| config.interface(name).is_none_or(|it| it.scheme == Scheme::Internal);
        let routes = network.spec.routes.iter();
        let routed = routes.clone().filter_map(|it| Some((it.destination, network.link(it.next_hops.first()?.link)?)));
        // These need no memory, and so hold after a restart too.
        let down = network.spec.links.iter().filter(|link| !link.up);
        let subnets = down.flat_map(|link| link.addresses.iter().map(move |address| (address.trunc(), link)));
        for (prefix, link) in subnets.chain(routed) {
            if prefix.prefix_len() > 0 && is_inside(&link.name) {
                self.0.insert(prefix, (link.name.clone(), now));
            } else {
                self.0.remove(&prefix);
            }
        }

        let is_up: AHashMap<&str, bool> = network.spec.links.iter().map(|link| (&*link.name, link.up)).collect();
        self.0.retain(|_, (name, since)| {
            match is_up.get(name.as_str()) {
                Some(true) => return now - *since < GRACE,
                // A pod's link is gone for good, and its address may turn up anywhere.
                None if config.interface(name).is_none_or(|it| it.is_pattern()) => return false,
                _ => *since = now,
            }
            true
        });
        let present: AHashSet<IpNet> = routes.map(|route| route.destination).collect();
        let mut lost: Vec<_> = self.0.keys().copied().filter(|prefix| !present.contains(prefix)).collect();
        lost.sort_unstable();
        lost
    }
}
