//! Looks at the machine and writes a config to start from.
//!
//! It guesses only towards safety: a link is internal only if nothing suggests that the internet can reach it.

use std::net::IpAddr;
use std::path::Path;

use causeway_control::kernel::{HostNetwork, Kernel, KernelError, is_own_link};
use causeway_control::plan::pods::is_plugins_link;
use causeway_dataplane::spec::{LinkKind, LinkSpec, PrivateNetwork};
use ipnet::IpNet;

/// Devices that carry no clients' traffic.
const UNSERVED_LINKS: [&str; 7] = ["cni", "tunl", "docker", "kube-ipvs", "lxc", "nodelocaldns", "veth"];
/// Where kubeconfigs are kept: by us, then by the distributions that make one for a service proxy.
const KUBECONFIGS: [&str; 4] = [
    "/etc/causeway/kubeconfig",
    "/var/lib/rancher/k3s/agent/kubeproxy.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubeproxy.kubeconfig",
    "/var/lib/kube-proxy/kubeconfig",
];

/// A commented config for this machine. Needs no privilege, and changes nothing.
pub fn suggest() -> Result<String, KernelError> {
    let kernel = Kernel::open()?;
    let mut mirror = kernel.mirror()?;
    let (network, uplinks) = (kernel.network_with(&mut mirror)?, mirror.links_with_default_routes());
    let is_uplink = |link: &LinkSpec| uplinks.contains(&link.index);
    let links =
        Vec::from_iter(network.spec.links.iter().filter(|link| is_worth_serving(&network, link, is_uplink(link))));

    let mut lines = vec!["# A Causeway config to start from. Check each `scheme`, then run `dpctl doctor`.".to_owned()];
    lines.extend(sources());
    lines.extend(cluster_ranges(&network));
    lines.push("\n# ClusterIPs, node ports and internal Services answer only through `internal` interfaces.".into());
    lines.push("interfaces:".into());
    for link in &links {
        lines.extend(interface(&network, link, is_uplink(link)));
    }
    if links.is_empty() {
        lines.push("  # No interface has an address yet, so this name is a guess.".into());
        lines.push("  - {name: eth0, scheme: internet-facing}".into());
    }
    if let Some(uplink) = links.iter().find(|link| is_uplink(link)) {
        lines.push("\n# To let pods or VPN clients reach the internet under this machine's address:".into());
        lines.push(format!("# egress:\n#   - {{from: [10.8.0.0/24], interface: {}}}", quoted(&uplink.name)));
    }
    Ok(lines.join("\n") + "\n")
}

fn sources() -> [String; 2] {
    let found = KUBECONFIGS.into_iter().find(|path| Path::new(path).exists());
    let comment = match found {
        Some(_) => "Services come from the API server that this file names.",
        None => {
            "Put a kubeconfig here. In a pod, remove this key; with no cluster, use `manifests: [services/]` instead."
        }
    };
    [format!("\n# {comment}"), format!("kubeconfig: {}", found.unwrap_or(KUBECONFIGS[0]))]
}

/// The routes show only the nodes that exist today, so the ranges are offered and not set.
fn cluster_ranges(network: &HostNetwork) -> Vec<String> {
    let to_pods = |link: u32| network.link(link).is_some_and(|link| is_plugins_link(&link.name));
    let routes = network.spec.routes.iter().filter(|route| route.next_hops.iter().any(|hop| to_pods(hop.link)));
    let ranges = IpNet::aggregate(&routes.map(|route| route.destination).collect());
    let mut lines =
        vec!["\n# The whole range that pods get their addresses from. By default: the Nodes' podCIDRs, and the CNI's routes.".into()];
    if !ranges.is_empty() {
        let shown: Vec<_> = ranges.iter().take(4).map(IpNet::to_string).collect();
        lines.push(format!("# It includes {}, which this machine routes to pods.", shown.join(", ")));
    }
    lines.push("# clusterCIDRs: [10.42.0.0/16]".into());
    lines
}

fn is_worth_serving(network: &HostNetwork, link: &LinkSpec, is_uplink: bool) -> bool {
    // A name with one of these would be read as a pattern, or refused.
    let listable = !link.name.contains(|letter: char| letter.is_control() || "*?,[]\u{fffd}".contains(letter));
    let plumbing = is_plugins_link(&link.name) || starts_with_any(&link.name, &UNSERVED_LINKS);
    listable
        && link.kind != LinkKind::Loopback
        && !is_own_link(&link.name)
        && network.details[&link.index].master.is_none()
        && (is_uplink || (!link.addresses.is_empty() && !plumbing))
}

fn interface(network: &HostNetwork, link: &LinkSpec, is_uplink: bool) -> Vec<String> {
    let (private, public): (Vec<IpNet>, Vec<IpNet>) = link.addresses.iter().partition(|net| is_private(net.addr()));
    let (scheme, reason) = match (is_uplink, public.is_empty()) {
        (true, _) => ("internet-facing", "it has a default route"),
        (false, false) => ("internet-facing", "it has an address that is not private"),
        (false, true) => ("internal", "its addresses are private"),
    };
    let mut lines = vec![format!("  - name: {}", quoted(&link.name)), format!("    scheme: {scheme}  # {reason}")];
    if scheme != "internal" && !private.is_empty() {
        let networks = private.iter().map(|&own| network_of(network, link, own)).collect();
        let subnets: Vec<_> = IpNet::aggregate(&networks).iter().map(|net| quoted(&net.to_string())).collect();
        lines.push("    # If the cluster's own network also arrives here, as on a cloud node with one NIC:".into());
        lines.push(format!("    # internalSources: [{}]", subnets.join(", ")));
    }
    lines
}

/// The subnet of `own`, or for a single address the private network that the link's routes show.
fn network_of(network: &HostNetwork, link: &LinkSpec, own: IpNet) -> IpNet {
    match network.spec.private_network(link.index, own.addr()) {
        Some(PrivateNetwork::Routed(net) | PrivateNetwork::Within(net)) if own.prefix_len() == own.max_prefix_len() => {
            net
        }
        _ => own,
    }
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private() || address.is_link_local(),
        IpAddr::V6(address) => address.is_unique_local(),
    }
}

fn starts_with_any(name: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
}

/// A JSON string is a YAML one too, and keeps a name such as `no` or `#1` a name.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
