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
struct Inside {
    link: String,
    /// The last reconciliation at which the prefix had its route.
    routed_at: Instant,
    /// While it has none: whether its link is up, and since when that has been so.
    missing: Option<(bool, Instant)>,
    /// The prefix is a single address behind a link that is no tunnel, as a pod's is. It is forgotten when a link that
    /// matched a pattern goes, since the address may be reused elsewhere.
    is_pods: bool,
}

#[derive(Default)]
pub(super) struct LostRoutes(AHashMap<IpNet, Inside>);

impl LostRoutes {
    /// Remembers the prefixes that lie inside, and forgets those that are not expected back.
    pub fn follow(&mut self, config: &Config, network: &HostNetwork, now: Instant) {
        let is_inside = |name: &str| config.interface(name).is_none_or(|it| it.scheme == Scheme::Internal);
        let routes = network.dormant_routes.iter().chain(&network.spec.routes);
        let routed = routes.filter_map(|it| Some((it.destination, network.link(it.next_hops.first()?.link)?)));
        // A link that is down keeps its IPv4 addresses, so its subnets are known even if it went down before this start.
        let down = network.spec.links.iter().filter(|link| !link.up);
        let subnets = down.flat_map(|link| link.addresses.iter().map(move |address| (address.trunc(), link)));
        for (prefix, link) in subnets.chain(routed) {
            if prefix.prefix_len() > 0 && is_inside(&link.name) {
                let is_pods = is_single(&prefix) && link.kind != LinkKind::Tunnel;
                self.0.insert(prefix, Inside { link: link.name.clone(), routed_at: now, missing: None, is_pods });
            } else {
                self.0.remove(&prefix);
            }
        }

        let is_up: AHashMap<&str, bool> = network.spec.links.iter().map(|link| (&*link.name, link.up)).collect();
        let longest_flow = Duration::from_secs(config.conntrack.timeouts.tcp_established.into());
        self.0.retain(|_, inside| {
            if inside.routed_at == now {
                return true;
            }
            let is_up = is_up.get(inside.link.as_str()).copied();
            inside.missing.take_if(|(was_up, _)| *was_up != (is_up == Some(true)));
            let waited = now - inside.missing.get_or_insert((is_up == Some(true), now)).1;
            match (is_up, config.interface(&inside.link)) {
                (Some(true), _) => waited < GRACE,
                (None, None) => false,
                (None, Some(listed)) if listed.is_pattern() => !inside.is_pods && waited < longest_flow,
                _ => true,
            }
        });
    }

    /// Whether some prefix has had its grace, and is to be forgotten.
    pub fn has_overdue(&self, now: Instant) -> bool {
        self.0.values().any(|inside| inside.missing.is_some_and(|(is_up, since)| is_up && now - since >= GRACE))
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

#[cfg(test)]
mod tests {
    use causeway_dataplane::spec::{LinkSpec, NextHopSpec, RouteSpec};

    use super::*;

    /// Whether the route of a tunnel is remembered, after each of these: the second, the link's state, and if it has the route.
    fn remembered(steps: &[(u64, Option<bool>, bool)]) -> Vec<bool> {
        let config = Config::parse("interfaces: [{name: 'tun*', scheme: internal}]", "causeway.yaml".as_ref()).unwrap();
        let (mut lost, start, destination) = (LostRoutes::default(), Instant::now(), "10.9.0.0/24".parse().unwrap());
        let step = |&(second, up, is_routed): &(u64, Option<bool>, bool)| {
            let mut network = HostNetwork::default();
            let (name, kind, addresses) = ("tun0".into(), LinkKind::Tunnel, Vec::new());
            let link = |up| LinkSpec { index: 5, name, kind, mac: [0; 6], mtu: 1400, up, addresses, is_virtual: true };
            network.spec.links.extend(up.map(link));
            let next_hops = vec![NextHopSpec { link: 5, gateway: None }];
            network.spec.routes.extend(is_routed.then_some(RouteSpec { destination, next_hops, mtu: None }));
            lost.follow(&config, &network, start + Duration::from_secs(second));
            lost.is_any_of(&[destination])
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn the_grace_runs_from_when_the_route_is_first_missed_on_a_link_that_is_up() {
        let (up, down) = (Some(true), Some(false));
        assert_eq!(
            remembered(&[(0, up, true), (9, up, false), (13, up, false), (14, up, false)]),
            [true, true, true, false]
        );
        for away in [down, None] {
            let steps =
                [(0, up, true), (9, up, false), (10, away, false), (97, up, false), (101, up, false), (102, up, false)];
            assert_eq!(remembered(&steps), [true, true, true, true, true, false]);
        }
    }
}
