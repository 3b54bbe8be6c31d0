//! Finds what a manifest says in vain. Mostly that is work for a cluster's controllers, which never see a manifest.
//!
//! | In a manifest | Result |
//! |---|---|
//! | A near miss of a field that is read, such as `loadBalancerSourceRange` or `sourceRanges` | Breaks the file |
//! | Source ranges outside a Service's `spec`, or an access annotation outside its `metadata.annotations` and labels | Breaks the file |
//! | Another field of `spec` at the wrong indentation, or a wrong `apiVersion` | A warning |
//! | `loadBalancerIP`, `causeway/addresses` or `type: LoadBalancer` with no address in `status`; `type: NodePort` with no `nodePort` | A warning |
//! | Source ranges on a Service that has only a ClusterIP | A warning |
//! | A slice with no Service label, with `addressType: FQDN`, or with several addresses in one endpoint | A warning |
//! | With no API server: a `selector` and no slice, or a slice and no Service | A warning |
//! | A Node's address or a ServiceCIDR's range that cannot be read | A warning |

use std::sync::Arc;

use ahash::AHashSet;
use causeway_dataplane::spec::ServiceName;

use crate::cluster::annotations::{ADDRESSES, OLD_SOURCE_RANGES, items};
use crate::cluster::wire::{OTHER_PROXY_LABEL, SERVICE_LABEL, parse_unicast};
use crate::cluster::{Kind, Manifest, Object, Service, ServiceType, Slice, parse_address};
use crate::config::error::quoted;
use crate::config::yaml::Node;

/// A remark on one object.
pub(super) struct Remark {
    pub line: u32,
    pub message: String,
    /// It does not hold if any source has this Service, or a slice of this Service.
    pub unless: Option<(Kind, Arc<ServiceName>)>,
}

/// What the manifests hold, in the terms of [`Remark::unless`].
pub(super) fn supplied(manifests: &[Manifest]) -> AHashSet<(Kind, Arc<ServiceName>)> {
    let service = |object: &Object| match object {
        Object::Slice(slice) => Some((Kind::Slice, slice.service.clone()?)),
        _ => Some((object.kind(), object.name().clone())),
    };
    manifests
        .iter()
        .flat_map(|manifest| &manifest.objects)
        .flat_map(|objects| objects.iter())
        .filter_map(service)
        .collect()
}

/// A requested address becomes the Service's own warning, so that `dpctl services` says why it does not answer.
pub(super) fn note_requests(service: &mut Service) {
    let requests =
        [("loadBalancerIP", service.load_balancer_ip.as_deref()), (ADDRESSES, service.annotation(ADDRESSES))];
    let is_served = |ip| service.external_ips.contains(&ip);
    let mut problems = Vec::new();
    for (key, list) in requests.into_iter().filter(|_| !service.ignored && service.ingress_ips.is_empty()) {
        let mut requested = items(list.unwrap_or_default());
        problems.extend(requested.find(|text| !parse_address(text).is_some_and(is_served)).map(|text| {
            let remedy = "put it in `status.loadBalancer.ingress`";
            format!("`{key}` {} is not served, as nothing assigns addresses for a manifest; {remedy}", quoted(text))
        }));
    }
    service.problems.extend(problems);
}

fn at<'n>(node: &'n Node<'n>, path: &[&str]) -> Option<&'n Node<'n>> {
    path.iter().try_fold(node, |node, key| node.get(key))
}

fn list<'n>(node: &'n Node<'n>, path: &[&str]) -> &'n [Node<'n>] {
    at(node, path).map_or(&[], Node::items)
}

pub(super) fn remarks(node: &Node, object: &Object) -> Vec<Remark> {
    let mut remarks = Vec::new();
    let mut add = |message: &str, unless| {
        let message = format!("{} {} {message}", object.kind(), quoted(&object.name().name));
        remarks.push(Remark { line: node.line, message, unless });
    };
    match object {
        Object::Service(service) if service.ignored => {}
        Object::Service(service) => {
            service_remark(service).into_iter().for_each(|message| add(message, None));
            if at(node, &["spec", "selector"]).is_some_and(|selector| !selector.entries().is_empty()) {
                let message = "has no backends, as its `selector` finds no pods for a manifest; add an EndpointSlice";
                add(message, Some((Kind::Slice, service.name.clone())));
            }
        }
        Object::Slice(slice) => {
            slice_remark(node, slice).into_iter().for_each(|message| add(&message, None));
            if let Some(owner) = &slice.service {
                let message = format!("is not used, as no manifest has Service {}; add it", quoted(&owner.to_string()));
                add(&message, Some((Kind::Service, owner.clone())));
            }
        }
        Object::Node(_) => {
            let is_ip = |entry: &&Node| entry.get("type").and_then(Node::text).is_none_or(|kind| kind.ends_with("IP"));
            for entry in list(node, &["status", "addresses"]).iter().filter(is_ip) {
                let text = entry.get("address").and_then(Node::text).unwrap_or_default();
                if entry.get("type").is_none() || parse_unicast(text).is_none() {
                    add(&format!("does not get {}; write an IP address, with `type: InternalIP`", quoted(text)), None);
                }
            }
        }
        Object::ServiceCidr(_) => {
            let texts = list(node, &["spec", "cidrs"]).iter().filter_map(Node::text);
            for text in texts.filter(|text| text.trim().parse::<ipnet::IpNet>().is_err()) {
                add(&format!("does not get {}; write a range such as 10.43.0.0/16", quoted(text)), None);
            }
        }
    }
    remarks
}

fn service_remark(service: &Service) -> Option<&'static str> {
    let has_address = !service.ingress_ips.is_empty() || !service.external_ips.is_empty();
    let node_ports = service.ports.iter().filter(|port| port.node_port.is_some()).count();
    let has_ranges = !service.source_ranges.is_empty() || service.annotation(OLD_SOURCE_RANGES).is_some();
    let has_requested = service.load_balancer_ip.is_some() || service.annotation(ADDRESSES).is_some();
    Some(match service.service_type {
        ServiceType::LoadBalancer if !has_address && !has_requested && service.proxied_ingress.is_empty() => {
            "has no ingress IP, as nothing assigns one for a manifest; put one in `status.loadBalancer.ingress`"
        }
        ServiceType::NodePort if node_ports < service.ports.len() => {
            "has no `nodePort` for a port, as nothing assigns one for a manifest; add it"
        }
        ServiceType::ClusterIp if has_ranges && !has_address && node_ports == 0 => {
            "is open, as source ranges do not guard a ClusterIP; use `causeway/zones`"
        }
        _ => return None,
    })
}

fn slice_remark(node: &Node, slice: &Slice) -> Option<String> {
    let has_label = |label| at(node, &["metadata", "labels", label]).is_some();
    if has_label(OTHER_PROXY_LABEL) {
        None
    } else if slice.service.is_some() {
        let has_more = list(node, &["endpoints"]).iter().any(|endpoint| list(endpoint, &["addresses"]).len() > 1);
        has_more.then(|| "has an endpoint with several `addresses`, and only the first is used; list each apart".into())
    } else if has_label(SERVICE_LABEL) {
        Some("is not used, as its `addressType` is FQDN; write IP addresses".into())
    } else {
        Some(format!("is not used, as it has no label `{SERVICE_LABEL}`; name its Service there"))
    }
}
