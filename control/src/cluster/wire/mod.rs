//! Objects as Kubernetes writes them. One shape holds the fields of all four kinds, and skips every other field.

mod endpoints;
mod salvage;
mod service;
mod slice;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use causeway_dataplane::spec::{Protocol, ServiceName};
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

use super::{Kind, NameId, Node, Object, Port, ServiceCidr};
use crate::config::error::quoted;
pub(super) use endpoints::Endpoints;
pub(super) use salvage::{readable_part, resource_version};

pub(super) const SERVICE_LABEL: &str = "kubernetes.io/service-name";
pub(super) const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";

/// A string that is borrowed from the input where it has no escapes.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// Kubernetes takes an empty string for an absent one.
fn given<'a>(text: &'a Option<Text>) -> Option<&'a str> {
    text.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

/// Go writes an empty list as `null`.
type List<T> = Option<Vec<T>>;
type Labels<'a> = Option<BTreeMap<Text<'a>, Option<Text<'a>>>>;

fn items<T>(list: &List<T>) -> &[T] {
    list.as_deref().unwrap_or_default()
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound = "'de: 'a")]
pub(super) struct Document<'a> {
    #[serde(default)]
    metadata: Metadata<'a>,
    spec: Option<Box<Spec<'a>>>,
    status: Option<Status<'a>>,
    address_type: Option<Text<'a>>,
    endpoints: List<slice::WireEndpoint<'a>>,
    ports: List<WirePort<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound = "'de: 'a")]
struct Metadata<'a> {
    name: Option<Text<'a>>,
    namespace: Option<Text<'a>>,
    uid: Option<Text<'a>>,
    resource_version: Option<Text<'a>>,
    creation_timestamp: Option<Text<'a>>,
    deletion_timestamp: Option<Text<'a>>,
    labels: Labels<'a>,
    annotations: Labels<'a>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound = "'de: 'a")]
struct Spec<'a> {
    r#type: Option<Text<'a>>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<Text<'a>>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: List<Text<'a>>,
    #[serde(rename = "externalIPs")]
    external_ips: List<Text<'a>>,
    ports: List<WirePort<'a>>,
    selector: Labels<'a>,
    load_balancer_source_ranges: List<Text<'a>>,
    load_balancer_class: Option<Text<'a>>,
    #[serde(rename = "loadBalancerIP")]
    load_balancer_ip: Option<Text<'a>>,
    internal_traffic_policy: Option<Text<'a>>,
    external_traffic_policy: Option<Text<'a>>,
    session_affinity: Option<Text<'a>>,
    session_affinity_config: Option<service::AffinityConfig>,
    health_check_node_port: Option<i64>,
    taints: List<Taint<'a>>,
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<Text<'a>>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: List<Text<'a>>,
    cidrs: List<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound = "'de: 'a")]
struct Status<'a> {
    load_balancer: Option<service::LoadBalancer<'a>>,
    addresses: List<NodeAddress<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound = "'de: 'a")]
struct WirePort<'a> {
    name: Option<Text<'a>>,
    port: Option<i64>,
    protocol: Option<Text<'a>>,
    node_port: Option<i64>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Taint<'a> {
    key: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct NodeAddress<'a> {
    r#type: Option<Text<'a>>,
    address: Option<Text<'a>>,
}

impl Metadata<'_> {
    fn label(&self, key: &str) -> Option<&str> {
        let (_, value) = self.labels.as_ref()?.iter().find(|(name, _)| &***name == key)?;
        Some(value.as_deref().unwrap_or_default())
    }
}

impl Document<'_> {
    /// The same object with nothing but its name.
    pub fn emptied(self) -> Self {
        let Metadata { name, namespace, .. } = self.metadata;
        Self { metadata: Metadata { name, namespace, ..Metadata::default() }, ..Self::default() }
    }

    pub fn name(&self, kind: Kind) -> Option<Arc<ServiceName>> {
        let namespace = match kind {
            Kind::Service | Kind::Slice => given(&self.metadata.namespace).unwrap_or("default"),
            Kind::Node | Kind::ServiceCidr => "",
        };
        Some(Arc::new(ServiceName { namespace: namespace.into(), name: given(&self.metadata.name)?.into() }))
    }

    /// When a pod or a Service changed, if the controller that wrote this slice says so.
    pub fn caused_at(&self) -> Option<SystemTime> {
        let is_it = |(key, _): &(&Text, _)| &***key == "endpoints.kubernetes.io/last-change-trigger-time";
        let (_, time) = self.metadata.annotations.as_ref()?.iter().find(is_it)?;
        given(time)?.parse::<Timestamp>().ok().map(Into::into)
    }

    /// `None` if it has no name.
    pub fn object(&self, kind: Kind) -> Option<Object> {
        let name = self.name(kind)?;
        Some(match kind {
            Kind::Service => Object::Service(Arc::new(service::read(name, self))),
            Kind::Slice => Object::Slice(Arc::new(slice::read(name, self))),
            Kind::Node => Object::Node(Arc::new(self.node(name))),
            Kind::ServiceCidr => {
                let cidrs = self.spec.iter().flat_map(|spec| items(&spec.cidrs));
                Object::ServiceCidr(Arc::new(ServiceCidr { name, cidrs: ranges(cidrs) }))
            }
        })
    }

    fn node(&self, name: Arc<ServiceName>) -> Node {
        let mut addresses = Vec::new();
        for wanted in ["InternalIP", "ExternalIP"] {
            let listed = self.status.iter().flat_map(|status| items(&status.addresses));
            let listed = listed.filter(|entry| given(&entry.r#type) == Some(wanted));
            for address in listed.filter_map(|entry| parse_unicast(given(&entry.address)?)) {
                if !addresses.contains(&address) {
                    addresses.push(address);
                }
            }
        }
        let mut taints = self.spec.iter().flat_map(|spec| items(&spec.taints));
        Node {
            name,
            pod_cidrs: ranges(self.spec.iter().flat_map(|spec| items(&spec.pod_cidrs).iter().chain(&spec.pod_cidr))),
            addresses,
            excluded: self.metadata.label("node.kubernetes.io/exclude-from-external-load-balancers").is_some(),
            zone: self.metadata.label("topology.kubernetes.io/zone").filter(|zone| !zone.is_empty()).map(NameId::of),
            leaving: given(&self.metadata.deletion_timestamp).is_some()
                || taints.any(|taint| given(&taint.key) == Some("ToBeDeletedByClusterAutoscaler")),
        }
    }
}

impl WirePort<'_> {
    fn read(&self) -> Result<Port, String> {
        let number = self.port.ok_or("a port has no `port` number and is left out")?;
        let port = port_number(number).ok_or_else(|| format!("port {number} is not within 1-65535 and is left out"))?;
        let protocol = match given(&self.protocol).unwrap_or("TCP") {
            name if name.eq_ignore_ascii_case("TCP") => Protocol::Tcp,
            name if name.eq_ignore_ascii_case("UDP") => Protocol::Udp,
            name if name.eq_ignore_ascii_case("SCTP") => Protocol::Sctp,
            name => {
                return Err(format!("port {port} has protocol {} and is left out; use TCP, UDP or SCTP", quoted(name)));
            }
        };
        Ok(Port { name: given(&self.name).unwrap_or_default().into(), port, protocol, node_port: None })
    }
}

fn ranges<'a>(texts: impl Iterator<Item = &'a Text<'a>>) -> Vec<ipnet::IpNet> {
    texts.filter_map(|text| text.trim().parse().ok()).map(|net: ipnet::IpNet| net.trunc()).collect()
}

fn port_number(number: i64) -> Option<u16> {
    u16::try_from(number).ok().filter(|&port| port != 0)
}

/// Reads an address as Kubernetes does: leading zeros are decimal, and IPv4 written as IPv6 is IPv4.
pub(crate) fn parse_address(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    let padded = || {
        let octet = |part: &str| part.bytes().all(|c| c.is_ascii_digit()).then(|| part.parse::<u8>().ok())?;
        let octets: [u8; 4] = text.split('.').map(octet).collect::<Option<Vec<_>>>()?.try_into().ok()?;
        Some(IpAddr::from(octets))
    };
    text.parse().ok().map(|address: IpAddr| address.to_canonical()).or_else(padded)
}

pub(super) fn parse_unicast(text: &str) -> Option<IpAddr> {
    parse_address(text).filter(|ip| !ip.is_unspecified() && !ip.is_multicast() && *ip != Ipv4Addr::BROADCAST)
}
