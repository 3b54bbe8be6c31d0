//! Reads an EndpointSlice.

use std::sync::Arc;

use causeway_dataplane::spec::ServiceName;
use serde::Deserialize;

use super::{Document, List, OTHER_PROXY_LABEL, SERVICE_LABEL, Text, WirePort, given, items, parse_unicast};
use crate::cluster::{Endpoint, Hints, NameId, Slice};
use crate::config::error::quoted;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound = "'de: 'a")]
pub(super) struct WireEndpoint<'a> {
    addresses: List<Text<'a>>,
    conditions: Option<Conditions>,
    node_name: Option<Text<'a>>,
    target_ref: Option<Named<'a>>,
    hints: Option<WireHints<'a>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound = "'de: 'a")]
struct WireHints<'a> {
    for_nodes: List<Named<'a>>,
    for_zones: List<Named<'a>>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
pub(super) struct Named<'a> {
    name: Option<Text<'a>>,
}

/// The names of an endpoint's pod and its node.
pub(super) fn names<'a>(target: &'a Option<Named>, node: &'a Option<Text>) -> [Option<&'a str>; 2] {
    [target.as_ref().and_then(|target| given(&target.name)), given(node)]
}

pub(super) fn read<'a>(name: Arc<ServiceName>, document: &'a Document) -> Slice {
    let metadata = &document.metadata;
    let address_type = given(&document.address_type);
    let service = metadata
        .label(SERVICE_LABEL)
        .filter(|_| metadata.label(OTHER_PROXY_LABEL).is_none() && address_type != Some("FQDN"))
        .map(|service| Arc::new(ServiceName { namespace: name.namespace.clone(), name: service.trim().into() }));
    let (ports, endpoints, problems, names) = Default::default();
    let mut slice = Slice { name, service, ports, endpoints, problems, names };
    if slice.service.is_none() {
        return slice;
    }

    slice.ports = sound(items(&document.ports).iter().map(WirePort::read), &mut slice.problems);
    let read = |it: &'a WireEndpoint| {
        WireEndpoint::read(it, address_type).map(|read| (read, self::names(&it.target_ref, &it.node_name)))
    };
    let endpoints = sound(items(&document.endpoints).iter().map(read), &mut slice.problems);
    slice.names = Slice::pack_names(endpoints.iter().map(|&(_, names)| names));
    slice.endpoints = Vec::with_capacity(endpoints.len());
    slice.endpoints.extend(endpoints.into_iter().map(|(endpoint, _)| endpoint));
    slice
}

/// The items that could be read. What is wrong with the others goes into `problems`.
pub(super) fn sound<T>(items: impl ExactSizeIterator<Item = Result<T, String>>, problems: &mut Vec<String>) -> Vec<T> {
    let mut sound = Vec::with_capacity(items.len());
    sound.extend(items.filter_map(|item| item.map_err(|problem| problems.push(problem)).ok()));
    sound
}

impl WireEndpoint<'_> {
    fn read(&self, address_type: Option<&str>) -> Result<Endpoint, String> {
        let text = items(&self.addresses).first().ok_or("an endpoint has no `addresses` and is left out")?;
        let other_family = |is_ipv6| address_type == Some(if is_ipv6 { "IPv4" } else { "IPv6" });
        let address = parse_unicast(text).filter(|ip| !other_family(ip.is_ipv6())).ok_or_else(|| {
            format!("endpoint {} is not a unicast address of the slice's `addressType` and is left out", quoted(text))
        })?;
        let conditions = self.conditions.unwrap_or_default();
        let ids = |list: &List<Named>| items(list).iter().filter_map(|n| given(&n.name)).map(NameId::of).collect();
        Ok(Endpoint {
            address,
            ready: conditions.ready.unwrap_or(true),
            serving: conditions.serving.unwrap_or(true),
            terminating: conditions.terminating.unwrap_or(false),
            node: given(&self.node_name).map(NameId::of),
            hints: self.hints.as_ref().map(|h| Box::new(Hints { nodes: ids(&h.for_nodes), zones: ids(&h.for_zones) })),
        })
    }
}
