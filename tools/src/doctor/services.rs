//! Finds Services that nobody can reach, and backends that the gateway cannot.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use causeway_control::api::Service;
use causeway_control::config::Config;
use causeway_control::kernel::{HostNetwork, is_own_link};
use causeway_control::plan::prefixes::longest_match;
use causeway_dataplane::spec::{FrontendKind, RouteSpec};
use ipnet::IpNet;

use super::{CheckStatus, Report, named};

const MOST_WARNINGS: usize = 20;

/// `services` is `None` if they could not be read.
pub(super) fn check(config: &Config, network: &HostNetwork, services: Option<&[Service]>, report: &mut Report) {
    let Some(services) = services else {
        let detail = "could not be read, so neither they nor the routes to their backends were checked";
        return report.topic("Services").warn(detail, "put their source right first");
    };
    check_backend_routes(config, network, services, report);

    let mut topic = report.topic("Services");
    let having = |fault: fn(&Service) -> bool| named(services.iter().filter(|s| fault(s)).map(|service| &service.name));
    if let Some(names) = having(denies_all_that_it_allows) {
        topic.warn(
            format!("every allowed source range is also denied: {names}"),
            "correct `loadBalancerSourceRanges` or `causeway/deny-source-ranges`",
        );
    }
    if let Some(names) = having(lacks_backends) {
        topic.warn(
            format!("a port has no backend to send to: {names}"),
            "check the pods' readiness, the selector and the traffic policy",
        );
    }
    // These cover the Services that a scheme, a zone or a bad annotation has closed.
    let mut warnings = services.iter().flat_map(|service| service.warnings.iter().map(move |text| (service, text)));
    for (service, text) in warnings.by_ref().take(MOST_WARNINGS) {
        topic.message(CheckStatus::Warning, &format!("{}: {text}", service.name), "correct the Service");
    }
    if let more @ 1.. = warnings.count() {
        topic.warn(format!("there are {more} more warnings"), "see `dpctl services`");
    }
    topic.otherwise_ok(format!("{} in force, each with a backend and a way in", services.len()));
}

fn denies_all_that_it_allows(service: &Service) -> bool {
    let denied = |allowed: &IpNet| service.deny_source_ranges.iter().any(|denied| denied.contains(allowed));
    service.source_ranges.as_ref().is_some_and(|allowed| !allowed.is_empty() && allowed.iter().all(denied))
}

fn lacks_backends(service: &Service) -> bool {
    service.ports.iter().any(|port| {
        port.frontends.iter().any(|frontend| {
            let local = match frontend.kind {
                FrontendKind::ClusterIp => service.internal_policy_local,
                _ => service.external_policy_local,
            };
            !port.backends.iter().any(|backend| if local { backend.in_local_set } else { backend.in_cluster_set })
        })
    })
}

fn check_backend_routes(config: &Config, network: &HostNetwork, services: &[Service], report: &mut Report) {
    let own: HashSet<IpAddr> = network.spec.links.iter().flat_map(|link| &link.addresses).map(IpNet::addr).collect();
    let routes: HashMap<IpNet, &RouteSpec> =
        network.spec.routes.iter().map(|route| (route.destination, route)).collect();
    let ports = services.iter().flat_map(|service| &service.ports);
    let backends: BTreeSet<IpAddr> =
        ports.flat_map(|port| &port.backends).map(|backend| backend.address.ip()).collect();

    let (mut unrouted, mut sent_outside) = (Vec::new(), Vec::new());
    for backend in backends.iter().filter(|backend| !own.contains(backend)) {
        let route = longest_match(&routes, IpNet::from(*backend));
        let hops = route.iter().flat_map(|route| &route.next_hops);
        let Some(link) = hops.filter_map(|hop| network.link(hop.link)).find(|link| !is_own_link(&link.name)) else {
            unrouted.push(backend);
            continue;
        };
        if route.is_some_and(|route| route.destination.prefix_len() == 0)
            && config.cluster_cidrs.iter().any(|range| range.contains(backend))
            && config.interface(&link.name).is_some_and(|entry| !entry.has_internal_side())
        {
            sent_outside.push(backend);
        }
    }

    let mut topic = report.topic("routes to backends");
    let remedy = "add a route, or check the network plugin on this node";
    if let Some(backends) = named(unrouted) {
        topic.fail(format!("no usable route to {backends}"), remedy);
    }
    if let Some(backends) = named(sent_outside) {
        topic.fail(format!("only an internet-facing default route leads to the pods {backends}"), remedy);
    }
    topic.otherwise_ok(format!("all {} have one", backends.len()));
}
