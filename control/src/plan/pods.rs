//! Finds the pods' ranges, and the links by which pods arrive although `interfaces` does not list them.

use std::collections::BTreeMap;

use ahash::AHashMap;
use causeway_dataplane::spec::{LinkKind, LinkSpec, NetworkSpec, RouteSpec, Scheme};
use ipnet::IpNet;

use super::prefixes::{is_single, longest_match};
use crate::config::Config;
use crate::kernel::is_own_link;

/// Devices that only network plugins make, by the start of their names.
const PLUGINS_LINKS: [&str; 9] =
    ["flannel", "cali", "cilium_", "kube-bridge", "vxlan.calico", "wireguard.cali", "weave", "antrea-gw", "ovn-k8s-mp"];
/// With a number, these are a plugin's bridge. Podman's is `cni-podman0`.
const PLUGINS_BRIDGES: [&str; 2] = ["cni", "cbr"];

pub fn is_plugins_link(name: &str) -> bool {
    PLUGINS_LINKS.iter().any(|start| name.starts_with(start))
        || PLUGINS_BRIDGES.contains(&name.trim_end_matches(|letter: char| letter.is_ascii_digit()))
}

/// What stands for `clusterCIDRs`, and by link the sources that are pods there.
pub(super) struct Pods {
    pub ranges: Vec<IpNet>,
    pub sources: BTreeMap<u32, Vec<IpNet>>,
}

/// A VPN covers the default route with its two halves.
fn is_default(route: &RouteSpec) -> bool {
    route.destination.prefix_len() <= 1
}

fn is_link_local(route: &RouteSpec) -> bool {
    matches!(route.destination, IpNet::V6(net) if net.addr().is_unicast_link_local() || net.addr().is_multicast())
}

/// A plugin's device, or a veth to which only single addresses are routed: a pod's own.
fn leads_to_pods(link: &LinkSpec, routes: &[&RouteSpec]) -> bool {
    let is_to_one =
        |route: &&RouteSpec| is_single(&route.destination) && route.next_hops.iter().all(|next| next.gateway.is_none());
    let is_veth = link.kind == LinkKind::Ethernet && link.is_virtual;
    !routes.iter().any(|route| is_default(route))
        && (is_plugins_link(&link.name) || is_veth && routes.iter().all(is_to_one))
}

/// The Nodes' pod ranges, without those that are routed by an internet-facing interface and are not in its
/// `internalSources`. Packets from those would be dropped there as spoofed if they counted as pods.
fn inside(of_nodes: &[IpNet], config: &Config, network: &NetworkSpec) -> Vec<IpNet> {
    let links: AHashMap<u32, &LinkSpec> = network.links.iter().map(|link| (link.index, link)).collect();
    let routes: AHashMap<IpNet, &RouteSpec> = network.routes.iter().map(|route| (route.destination, route)).collect();
    let is_outside = |range: &IpNet| {
        let route = longest_match(&routes, *range);
        let mut ways = route.into_iter().flat_map(|route| &route.next_hops).filter_map(|next| links.get(&next.link));
        ways.any(|link| {
            let internal = |sources: &[IpNet]| sources.iter().any(|source| source.contains(range));
            let outer = config.interface(&link.name).filter(|it| it.scheme != Scheme::Internal);
            outer.is_some_and(|interface| !internal(&interface.internal_sources))
        })
    };
    of_nodes.iter().copied().filter(|range| !is_outside(range)).collect()
}

impl Pods {
    /// `of_nodes` are the Nodes' `podCIDRs`.
    pub fn find(config: &Config, network: &NetworkSpec, of_nodes: &[IpNet]) -> Self {
        let is_given = !config.cluster_cidrs.is_empty();
        let known = if is_given { config.cluster_cidrs.clone() } else { inside(of_nodes, config, network) };
        let index: AHashMap<IpNet, ()> = known.iter().map(|&range| (range, ())).collect();
        let mut routes: AHashMap<u32, Vec<&RouteSpec>> = AHashMap::new();
        for route in network.routes.iter().filter(|route| !is_link_local(route)) {
            route.next_hops.iter().for_each(|next| routes.entry(next.link).or_default().push(route));
        }

        let (mut ranges, mut sources) = (known.clone(), BTreeMap::new());
        let unlisted =
            network.links.iter().filter(|link| config.interface(&link.name).is_none() && !is_own_link(&link.name));
        for (link, routes) in unlisted.filter_map(|link| Some((link, routes.get(&link.index)?))) {
            let (is_pods, mut found) = (leads_to_pods(link, routes), Vec::new());
            for prefix in routes.iter().filter(|route| !is_default(route)).map(|route| route.destination) {
                if longest_match(&index, prefix).is_some() {
                    found.push(prefix);
                } else if is_pods && !is_given {
                    // Some plugins ignore the Nodes' ranges.
                    found.push(prefix);
                    ranges.push(prefix);
                } else if is_pods {
                    found.extend(known.iter().filter(|range| prefix.contains(*range)));
                }
            }
            sources.extend((!found.is_empty()).then_some((link.index, found)));
        }
        Self { ranges, sources }
    }
}
