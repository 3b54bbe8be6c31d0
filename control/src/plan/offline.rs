//! Plans with no kernel and no cluster: the network comes from `offline`, and the Services from manifests.

use std::sync::Arc;

use ahash::AHashSet;
use causeway_dataplane::spec::{LinkKind, LinkSpec, NetworkSpec, NextHopSpec, PolicySpec, RouteSpec, ServiceSpec};
use ipnet::IpNet;

use super::{HostFacts, Planner, policy};
use crate::cluster::Update;
use crate::config::{ApiAccess, Config, OfflineLink};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OfflineError {
    #[error("`interfaces` holds only patterns, and no name under `offline` fits one; describe an interface there")]
    NoInterface,
}

/// Everything that the tables are made of.
pub struct Offline {
    pub network: NetworkSpec,
    pub policy: PolicySpec,
    /// Sorted by name.
    pub services: Vec<Arc<ServiceSpec>>,
    /// One line each, about the config and then about Services.
    pub warnings: Vec<String>,
    /// For what else is known of each Service.
    pub planner: Planner,
}

/// `manifests` is what `cluster::manifests::load` gives for `config.manifests`.
pub fn offline(config: &Config, manifests: Update) -> Result<Offline, OfflineError> {
    let network = offline_network(config)?;
    let mut planner = Planner::new(&Config { api: ApiAccess::None, ..config.clone() });
    // No neighbour is there to answer for an address.
    planner.set_host(HostFacts { subnets: Default::default(), ..HostFacts::new(config, &network) });
    planner.apply(manifests);
    let mut services: Vec<_> = planner.take_changes().into_iter().filter_map(|(_, spec)| spec).collect();
    services.sort_by(|a, b| a.name.cmp(&b.name));

    let (policy, mut warnings) = policy(config, &network, &planner);
    for link in config.offline.iter().filter(|link| config.interface(&link.name).is_none()) {
        warnings
            .push(format!("`offline` describes {:?}, which is not in `interfaces`; it counts as unlisted", link.name));
    }
    let mut about_services = planner.take_warnings();
    about_services.sort_by(|a, b| a.service.cmp(&b.service));
    warnings.extend(about_services.iter().map(ToString::to_string));
    Ok(Offline { network, policy, services, warnings, planner })
}

/// One link for each listed interface, in the config's order, and then any others that `offline` describes.
pub fn offline_network(config: &Config) -> Result<NetworkSpec, OfflineError> {
    let mut described = Vec::new();
    for interface in &config.interfaces {
        let before = described.len();
        described.extend(config.offline.iter().filter(|link| config.interface(&link.name) == Some(interface)).cloned());
        if described.len() == before && !interface.is_pattern() {
            let name = interface.name.clone();
            described.push(OfflineLink { name, addresses: Vec::new(), routes: Vec::new(), mtu: 1500 });
        }
    }
    if described.is_empty() {
        return Err(OfflineError::NoInterface);
    }
    described.extend(config.offline.iter().filter(|link| config.interface(&link.name).is_none()).cloned());

    let numbered = || (1u32..).zip(&described);
    let connected = numbered().flat_map(|(index, link)| link.addresses.iter().map(move |net| (index, net.trunc())));
    let listed = numbered().flat_map(|(index, link)| link.routes.iter().map(move |&net| (index, net)));
    let mut seen = AHashSet::<IpNet>::new();
    let routes = connected.chain(listed).filter(|&(_, net)| seen.insert(net)).map(|(link, destination)| RouteSpec {
        destination,
        next_hops: vec![NextHopSpec { link, gateway: None }],
        mtu: None,
    });
    let links = numbered().map(|(index, link)| LinkSpec {
        index,
        name: link.name.clone(),
        kind: LinkKind::Ethernet,
        // Apart from the next hops' MACs, which begin 02:00.
        mac: [2, 1, 0, 0, (index >> 8) as u8, index as u8],
        mtu: link.mtu,
        up: true,
        addresses: link.addresses.clone(),
        is_virtual: true,
    });
    Ok(NetworkSpec { links: links.collect(), routes: routes.collect(), ..NetworkSpec::default() })
}
