//! Objects on their way through `kube`'s watcher. They stay raw text there, so that none can fail to be decoded.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use ahash::{AHashMap, AHashSet};
use causeway_dataplane::spec::ServiceName;
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::cluster::annotations::REFUSED;
use crate::cluster::wire::{self, Document};
use crate::cluster::{Kind, Object, Service, Update};
use crate::config::error::printable;

#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub(super) struct Item {
    raw: Box<RawValue>,
    /// Only the resource version, which the watcher asks of events and never of a list's items.
    #[serde(skip)]
    metadata: OnceLock<ObjectMeta>,
}

impl kube::Resource for Item {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.kind)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.group)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.version)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.plural)
    }

    fn meta(&self) -> &ObjectMeta {
        let read = || ObjectMeta { resource_version: wire::resource_version(&self.raw), ..ObjectMeta::default() };
        self.metadata.get_or_init(read)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.meta();
        self.metadata.get_mut().expect("`meta` has filled it")
    }
}

/// Turns the items of one kind into objects.
pub(super) struct Decoder {
    kind: Kind,
    /// Each Service as it last was, for the frontends of a later form that cannot be read.
    services: AHashMap<Arc<ServiceName>, Arc<Service>>,
}

impl Decoder {
    pub fn new(kind: Kind) -> Self {
        Self { kind, services: AHashMap::new() }
    }

    /// The object, and for a slice when its cause was. `None` if it has no name.
    pub fn decode(&self, item: &Item) -> Option<(Object, Option<SystemTime>)> {
        match serde_json::from_str::<Document>(item.raw.get()) {
            Ok(document) => {
                Some((document.object(self.kind)?, document.caused_at().filter(|_| self.kind == Kind::Slice)))
            }
            Err(error) => Some((self.salvage(item, &error)?, None)),
        }
    }

    fn salvage(&self, item: &Item, error: &serde_json::Error) -> Option<Object> {
        let error = printable(&error.to_string().chars().take(200).collect::<String>());
        let readable = wire::readable_part(&item.raw);
        let document: Document = serde_json::from_str(&readable).unwrap_or_default();
        if let Some(Object::Service(service)) = document.object(self.kind) {
            let mut service = Arc::unwrap_or_clone(service);
            if let Some(last) = self.services.get(&service.name) {
                keep_frontends(&mut service, last);
            }
            let cause = format!("it cannot be decoded, so the Service admits nobody: {error}");
            (service.annotations, service.problems) = (vec![(REFUSED.into(), cause)], Vec::new());
            return Some(Object::Service(Arc::new(service)));
        }
        let name = document.name(self.kind).map_or("with no name".into(), |name| printable(&name.to_string()));
        tracing::warn!("{} {name}: it cannot be decoded, so it counts as empty: {error}", self.kind);
        document.emptied().object(self.kind)
    }

    pub fn remember(&mut self, update: &Update) {
        let named = |object: &Object| match object {
            Object::Service(service) => Some((service.name.clone(), service.clone())),
            _ => None,
        };
        match update {
            Update::Listed(_, objects) => self.services = objects.iter().filter_map(named).collect(),
            Update::Put(object, _) => self.services.extend(named(object)),
            Update::Deleted(_, name) => drop(self.services.remove(name)),
            _ => {}
        }
    }
}

/// A frontend that was let go would be the kernel's again, and open to all if a backend listens on the host.
fn keep_frontends(service: &mut Service, last: &Service) {
    let has_family = |ipv6| service.cluster_ips.iter().any(|known| known.is_ipv6() == ipv6);
    let lost: Vec<_> = last.cluster_ips.iter().filter(|address| !has_family(address.is_ipv6())).collect();
    service.cluster_ips.extend(lost);
    for (now, before) in
        [(&mut service.external_ips, &last.external_ips), (&mut service.ingress_ips, &last.ingress_ips)]
    {
        let known: AHashSet<_> = now.iter().copied().collect();
        now.extend(before.iter().filter(|address| !known.contains(*address)));
    }
    let mut before: AHashMap<_, _> = last.ports.iter().map(|port| ((port.port, port.protocol), port)).collect();
    for port in &mut service.ports {
        port.node_port = port.node_port.or(before.remove(&(port.port, port.protocol)).and_then(|last| last.node_port));
    }
    service.ports.extend(last.ports.iter().filter(|port| before.contains_key(&(port.port, port.protocol))).cloned());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn property_a_service_that_cannot_be_decoded_is_closed_and_keeps_its_frontends() {
        let sound = r#"{"metadata": {"name": "web", "resourceVersion": "7", "annotations": {"a": "b"}},
            "spec": {"type": "NodePort", "clusterIPs": ["10.43.0.9"], "ports": [{"port": 80, "nodePort": 30080}]},
            "endpoints": [{"addresses": ["10.42.0.5"], "conditions": {"ready": true}}]}"#;
        let mut decoders = Kind::ALL.map(Decoder::new);
        let (last, _) = Decoder::new(Kind::Service).decode(&serde_json::from_str(sound).unwrap()).unwrap();
        decoders.iter_mut().for_each(|decoder| decoder.remember(&Update::Put(last.clone(), None)));
        causeway_lab::damage::try_damaged(&[sound], |text| {
            let Ok(item) = serde_json::from_slice::<Item>(text) else { return false };
            kube::Resource::meta(&item);
            let is_decoded = serde_json::from_slice::<Document>(text).is_ok();
            for (object, _) in decoders.iter().filter_map(|decoder| decoder.decode(&item)) {
                if let Object::Service(service) = object
                    && !is_decoded
                    && service.name == *last.name()
                {
                    assert_eq!(service.annotations[0].0, REFUSED);
                    assert!(!service.cluster_ips.is_empty() && service.ports.iter().any(|it| it.port == 80));
                }
            }
            !is_decoded
        });
    }
}
