//! Kubernetes objects, cut down to what a gateway needs and with their defaults filled in.
//!
//! These types are also the stored form of a checkpoint: a change to any of them needs a new version there.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

use causeway_dataplane::spec::{Protocol, ServiceName};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::config::error::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::IntoStaticStr)]
pub enum Kind {
    Service,
    #[strum(serialize = "EndpointSlice")]
    Slice,
    Node,
    #[strum(serialize = "ServiceCIDR")]
    ServiceCidr,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Service, Self::Slice, Self::Node, Self::ServiceCidr];

    pub(super) fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Object {
    Service(Arc<Service>),
    Slice(Arc<Slice>),
    Node(Arc<Node>),
    ServiceCidr(Arc<ServiceCidr>),
}

impl Object {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Service(_) => Kind::Service,
            Self::Slice(_) => Kind::Slice,
            Self::Node(_) => Kind::Node,
            Self::ServiceCidr(_) => Kind::ServiceCidr,
        }
    }

    /// The namespace is empty for Nodes and ServiceCIDRs.
    pub fn name(&self) -> &Arc<ServiceName> {
        match self {
            Self::Service(service) => &service.name,
            Self::Slice(slice) => &slice.name,
            Self::Node(node) => &node.name,
            Self::ServiceCidr(cidr) => &cidr.name,
        }
    }
}

/// Stands for the name of a Node or a topology zone, which endpoints only ever compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NameId(NonZeroU64);

impl NameId {
    /// FNV-1a, because the value is stored and so must not change between runs.
    pub fn of(name: &str) -> Self {
        let hash =
            name.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |h, c| (h ^ u64::from(c)).wrapping_mul(0x100_0000_01b3));
        Self(NonZeroU64::new(hash).unwrap_or(NonZeroU64::MIN))
    }
}

impl fmt::LowerHex for NameId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum ServiceType {
    #[serde(rename = "ClusterIP")]
    #[strum(serialize = "ClusterIP")]
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalName,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub name: Arc<ServiceName>,
    pub uid: String,
    pub resource_version: String,
    /// Seconds since 1970; zero if not given.
    pub created: i64,
    /// Only its finalizers keep it. Not stored, as only the pools ask, and they read the API server themselves.
    #[serde(skip)]
    pub deleting: bool,
    pub service_type: ServiceType,
    /// Headless, an ExternalName, or another proxy's.
    pub ignored: bool,
    /// At most one of each family.
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub ingress_ips: Vec<IpAddr>,
    /// Ingress entries that are not ours to serve: a host name (`None`), or an address with `ipMode: Proxy`.
    pub proxied_ingress: Vec<Option<IpAddr>>,
    pub ports: Vec<Port>,
    /// As written.
    pub source_ranges: Vec<String>,
    /// Only ours, and those that concern load balancers. The labels are among them, with `LABEL` before each key.
    pub annotations: Vec<(String, String)>,
    pub internal_local: bool,
    pub external_local: bool,
    /// The `ClientIP` affinity timeout, in seconds.
    pub affinity: Option<u32>,
    pub health_check_port: Option<u16>,
    pub load_balancer_class: Option<String>,
    pub load_balancer_ip: Option<String>,
    /// What had to be left out, in words.
    pub problems: Vec<String>,
}

impl Service {
    /// No annotation's key begins so.
    pub(super) const LABEL: char = '\0';

    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(Self::LABEL)?, value.as_str())))
    }

    pub fn annotations(&self) -> impl Iterator<Item = &(String, String)> {
        self.annotations.iter().filter(|(key, _)| !key.starts_with(Self::LABEL))
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }
}

/// A port of a Service or of a slice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub port: u16,
    pub protocol: Protocol,
    pub node_port: Option<u16>,
}

/// An EndpointSlice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub name: Arc<ServiceName>,
    /// `None` if it belongs to no Service that we serve.
    pub service: Option<Arc<ServiceName>>,
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
    /// What had to be left out, in words.
    pub problems: Vec<String>,
    /// A line for each endpoint: its pod, a tab, and its node. They are only shown, so they are packed and not stored.
    #[serde(skip)]
    pub names: Box<str>,
}

impl Slice {
    pub(super) fn pack_names<'a>(names: impl Iterator<Item = [Option<&'a str>; 2]>) -> Box<str> {
        let line = |names: [Option<&str>; 2]| names.map(|name| printable(name.unwrap_or_default())).join("\t") + "\n";
        names.map(line).collect()
    }

    /// Each endpoint's address, with its pod and its node.
    pub fn whereabouts(&self) -> impl Iterator<Item = (IpAddr, [Option<&str>; 2])> {
        let names = self.names.lines().filter_map(|line| line.split_once('\t'));
        let names = names.map(|(pod, node)| [pod, node].map(|name| Some(name).filter(|name| !name.is_empty())));
        self.endpoints.iter().map(|endpoint| endpoint.address).zip(names)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub node: Option<NameId>,
    pub hints: Option<Box<Hints>>,
}

/// The Nodes and zones that should use an endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hints {
    pub nodes: Vec<NameId>,
    pub zones: Vec<NameId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: Arc<ServiceName>,
    /// The internal ones first.
    pub addresses: Vec<IpAddr>,
    pub zone: Option<NameId>,
    /// Being deleted, or tainted for deletion by the autoscaler.
    pub leaving: bool,
    /// Labelled to be left out of load balancers.
    #[serde(skip)]
    pub excluded: bool,
    /// A checkpoint stores those of all Nodes together.
    #[serde(skip)]
    pub pod_cidrs: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceCidr {
    pub name: Arc<ServiceName>,
    pub cidrs: Vec<IpNet>,
}
