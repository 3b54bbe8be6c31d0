//! Whom a frontend admits: deny lists, schemes, zones, node-port ranges and source ranges, in that order.

use std::sync::Arc;

use ipnet::IpNet;

use crate::address::Addr;
use crate::prefix::PrefixSet;
use crate::route::LinkId;
use crate::spec::{AccessSpec, FrontendKind, Scheme};
use crate::verdict::DropReason;

/// The sender of a packet, once the reverse path has vouched for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Client {
    pub address: Addr,
    pub scheme: Scheme,
    /// `None` when a reply is decided and the client may be using any of several links.
    pub link: Option<LinkId>,
    pub is_decrypted: bool,
}

impl Client {
    pub fn is_host(&self) -> bool {
        self.link == Some(LinkId::HOST)
    }
}

pub(crate) struct Zone {
    pub name: String,
    pub links: Option<Vec<LinkId>>,
    pub sources: Option<PrefixSet>,
    pub ipsec: bool,
}

impl Zone {
    pub fn holds(&self, client: &Client) -> bool {
        self.links.as_ref().is_none_or(|links| client.link.map_or(!links.is_empty(), |link| links.contains(&link)))
            && self.sources.as_ref().is_none_or(|sources| sources.contains(client.address))
            && (!self.ipsec || client.is_decrypted)
    }
}

/// The access rules that belong to the gateway rather than to a Service.
#[derive(Default)]
pub(crate) struct Gate {
    pub zones: Vec<Zone>,
    pub node_port_sources: PrefixSet,
    pub node_port_internal_sources: PrefixSet,
    pub node_port_link_sources: Vec<(LinkId, PrefixSet)>,
}

impl Gate {
    #[inline(never)]
    fn has_in_zones(&self, names: &[String], client: Client) -> bool {
        self.zones.iter().any(|zone| names.contains(&zone.name) && zone.holds(&client))
    }

    #[inline(never)]
    fn admits_to_node_ports(&self, client: Client) -> bool {
        let is_on_network = |(link, sources): &(LinkId, PrefixSet)| {
            client.link.is_none_or(|own| own == *link) && sources.contains(client.address)
        };
        client.is_host()
            || self.node_port_sources.contains(client.address)
            || client.scheme == Scheme::Internal
                && (self.node_port_internal_sources.contains(client.address)
                    || self.node_port_link_sources.iter().any(is_on_network))
    }
}

/// One Service's access rules. Each of its ports has a clone, at the cost of a few reference counts.
#[derive(Clone)]
pub(crate) struct Access {
    allow: Option<PrefixSet>,
    deny: Option<Arc<PrefixSet>>,
    zones: Option<Arc<[String]>>,
    internal_only: bool,
    closed: bool,
}

impl Access {
    pub fn new(spec: &AccessSpec) -> Self {
        Self {
            allow: spec.allow.as_deref().map(PrefixSet::new),
            deny: (!spec.deny.is_empty()).then(|| Arc::new(PrefixSet::new(&spec.deny))),
            zones: spec.zones.as_deref().map(Arc::from),
            internal_only: spec.internal_only,
            closed: spec.closed,
        }
    }

    #[inline(always)]
    pub fn admit(&self, gate: &Gate, kind: FrontendKind, client: &Client) -> Result<(), DropReason> {
        let internal = client.scheme == Scheme::Internal;
        let refusal = if self.closed {
            DropReason::ServiceClosed
        } else if let Some(deny) = &self.deny
            && deny.contains(client.address)
        {
            DropReason::DenyRange
        } else if !internal && (self.internal_only || kind == FrontendKind::ClusterIp) {
            DropReason::InternalOnly
        } else if let Some(names) = &self.zones
            && !client.is_host()
            && !gate.has_in_zones(names, *client)
        {
            DropReason::Zone
        } else if kind == FrontendKind::NodePort && !gate.admits_to_node_ports(*client) {
            DropReason::NodePortRange
        } else if ranges_guard(kind, client.scheme)
            && let Some(allow) = &self.allow
            && !allow.contains(client.address)
        {
            DropReason::SourceRange
        } else {
            return Ok(());
        };
        Err(refusal)
    }

    /// These two fetch, in turn, the lines of the source ranges that `admit` will read.
    #[inline(always)]
    pub fn prefetch_summary(&self, client: Addr) {
        if let Some(allow) = &self.allow {
            allow.prefetch_summary(client);
        }
    }

    #[inline(always)]
    pub fn prefetch_block(&self, client: Addr) {
        if let Some(allow) = &self.allow {
            allow.prefetch_block(client);
        }
    }
}

/// Whether source ranges apply. A cloud load balancer reaches node ports from inside, under its own address.
#[inline]
pub(crate) fn ranges_guard(kind: FrontendKind, scheme: Scheme) -> bool {
    match kind {
        FrontendKind::ClusterIp => false,
        FrontendKind::NodePort => scheme == Scheme::InternetFacing,
        FrontendKind::IngressIp | FrontendKind::ExternalIp => true,
    }
}

/// The longest of `ranges` that holds `address`.
pub(crate) fn longest_match(ranges: &[IpNet], address: Addr) -> Option<IpNet> {
    ranges.iter().filter(|range| range.contains(&address.ip())).max_by_key(|range| range.prefix_len()).copied()
}
