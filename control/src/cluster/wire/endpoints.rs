//! Reads the older Endpoints object from a manifest, as the slices that a cluster would mirror it into.

use std::sync::Arc;

use causeway_dataplane::spec::ServiceName;
use serde::Deserialize;

use super::{List, Metadata, OTHER_PROXY_LABEL, Text, WirePort, given, items, parse_unicast};
use crate::cluster::{Endpoint, NameId, Object, Slice};
use crate::config::error::quoted;

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
pub(in crate::cluster) struct Endpoints<'a> {
    #[serde(default)]
    metadata: Metadata<'a>,
    subsets: List<Subset<'a>>,
}

/// Its `notReadyAddresses` would be no backends, so they are skipped.
#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Subset<'a> {
    addresses: List<Address<'a>>,
    ports: List<WirePort<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound = "'de: 'a")]
struct Address<'a> {
    ip: Option<Text<'a>>,
    node_name: Option<Text<'a>>,
}

impl Endpoints<'_> {
    /// One for each subset. `None` if the object has no name.
    pub fn slices(&self) -> Option<Vec<Object>> {
        let namespace = given(&self.metadata.namespace).unwrap_or("default");
        let owner = given(&self.metadata.name)?;
        let named = |name: String| Arc::new(ServiceName { namespace: namespace.into(), name });
        let read = |(index, subset): (usize, &Subset)| {
            let mut slice = Slice {
                // No real slice has a slash in its name.
                name: named(format!("endpoints/{owner}/{index}")),
                service: self.metadata.label(OTHER_PROXY_LABEL).is_none().then(|| named(owner.into())),
                ports: Vec::new(),
                endpoints: Vec::new(),
                problems: Vec::new(),
            };
            for port in items(&subset.ports) {
                match port.read() {
                    Ok(port) => slice.ports.push(port),
                    Err(problem) => slice.problems.push(problem),
                }
            }
            for Address { ip, node_name } in items(&subset.addresses) {
                let (text, node) = (given(ip).unwrap_or_default(), given(node_name).map(NameId::of));
                let ready =
                    |address| Endpoint { address, ready: true, serving: true, terminating: false, node, hints: None };
                match parse_unicast(text) {
                    Some(address) => slice.endpoints.push(ready(address)),
                    None => {
                        slice.problems.push(format!("`ip` {} is not a unicast address and is left out", quoted(text)))
                    }
                }
            }
            Object::Slice(Arc::new(slice))
        };
        Some(items(&self.subsets).iter().enumerate().map(read).collect())
    }
}
