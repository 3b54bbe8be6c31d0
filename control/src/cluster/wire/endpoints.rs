//! Reads the older Endpoints object from a manifest, as the slices that a cluster would mirror it into.

use std::sync::Arc;

use causeway_dataplane::spec::ServiceName;
use serde::Deserialize;

use super::slice::{Named, names, sound};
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
    target_ref: Option<Named<'a>>,
}

impl Address<'_> {
    fn read(&self) -> Result<Endpoint, String> {
        let (text, node) = (given(&self.ip).unwrap_or_default(), given(&self.node_name).map(NameId::of));
        let left_out = || format!("`ip` {} is not a unicast address and is left out", quoted(text));
        let address = parse_unicast(text).ok_or_else(left_out)?;
        Ok(Endpoint { address, ready: true, serving: true, terminating: false, node, hints: None })
    }
}

impl Endpoints<'_> {
    /// One for each subset. `None` if the object has no name.
    pub fn slices<'a>(&'a self) -> Option<Vec<Object>> {
        let namespace = given(&self.metadata.namespace).unwrap_or("default");
        let owner = given(&self.metadata.name)?;
        let named = |name: String| Arc::new(ServiceName { namespace: namespace.into(), name });
        let read = |(index, subset): (usize, &'a Subset)| {
            let mut problems = Vec::new();
            let ports = sound(items(&subset.ports).iter().map(WirePort::read), &mut problems);
            let read = |it: &'a Address| it.read().map(|endpoint| (endpoint, names(&it.target_ref, &it.node_name)));
            let (endpoints, names): (_, Vec<_>) =
                sound(items(&subset.addresses).iter().map(read), &mut problems).into_iter().unzip();
            Object::Slice(Arc::new(Slice {
                // No real slice has a slash in its name.
                name: named(format!("endpoints/{owner}/{index}")),
                service: self.metadata.label(OTHER_PROXY_LABEL).is_none().then(|| named(owner.into())),
                ports,
                endpoints,
                problems,
                names: Slice::pack_names(names.into_iter()),
            }))
        };
        Some(items(&self.subsets).iter().enumerate().map(read).collect())
    }
}
