//! Whom a frontend admits: blocks and `access`, which are the operator's, and then the Service's own deny list, scheme,
//! zones, node-port ranges and source ranges.

mod grants;
mod roster;
mod zones;

use std::sync::Arc;

use ipnet::IpNet;

pub(crate) use self::grants::{Destination, Grant};
pub use self::roster::Names;
pub(crate) use self::roster::Roster;
pub(crate) use self::zones::{Zone, ZoneSet, Zones};
use crate::address::Addr;
use crate::prefix::PrefixSet;
use crate::route::LinkId;
use crate::spec::{AccessSpec, FrontendKind, Scheme, ServiceSpec};
use crate::verdict::DropReason;

/// The sender of a packet, once the reverse path has vouched for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Client {
    pub address: Addr,
    pub scheme: Scheme,
    /// `None` for the client of an open flow that has no route just now.
    pub link: Option<LinkId>,
    pub is_decrypted: bool,
}

impl Client {
    pub fn is_host(&self) -> bool {
        self.link == Some(LinkId::HOST)
    }

    #[inline(always)]
    pub fn link_or_unknown(&self) -> LinkId {
        self.link.unwrap_or(LinkId::UNKNOWN)
    }
}

/// The access rules that belong to the gateway rather than to a Service.
#[derive(Clone)]
pub(crate) struct Gate {
    pub zones: Arc<Zones>,
    pub roster: Roster,
    /// Changes with the zones' patterns and grants. A set of zones that was worked out under another is void.
    pub edition: u32,
    pub node_port_sources: PrefixSet,
    pub node_port_internal_sources: PrefixSet,
    pub node_port_link_sources: Vec<(LinkId, PrefixSet)>,
}

impl Gate {
    /// Whether there is any block, or any zone under `access`.
    #[inline(always)]
    pub fn restricts(&self) -> bool {
        self.zones.has_access || self.roster.blocked.is_some()
    }

    /// Whether two versions of a Service may admit different clients.
    pub fn judges_apart(&self, old: &ServiceSpec, new: &ServiceSpec) -> bool {
        old.access != new.access || self.zones.has_access && old.labels != new.labels
    }

    pub fn zones_of<'a>(&'a self, client: &'a Client) -> impl Iterator<Item = &'a Zone> {
        let named = self.roster.zones_of(client.address);
        self.zones.all.iter().filter(move |zone| zone.holds(client, || named))
    }

    /// The zones whose grants are all that the client may reach; `None` if it is not restricted.
    ///
    /// A client with no link gets no replies either, so it is judged once it has one.
    #[inline(always)]
    pub fn confinement(&self, client: &Client) -> Option<ZoneSet> {
        let around = Some(self.zones.around(client.link?, client.address)).filter(|around| !around.is_empty())?;
        Some(self.zones.holding(around, self.roster.zones_of(client.address), client.is_decrypted))
    }

    /// Applies the blocks and `access`. `granted` are zones that are known to grant the destination.
    #[inline(always)]
    pub fn admit<'a>(
        &self,
        client: &Client,
        granted: ZoneSet,
        to: impl FnOnce() -> Destination<'a>,
    ) -> Result<(), DropReason> {
        if self.roster.is_blocked(client.address) && !client.is_host() {
            return Err(DropReason::Blocked);
        }
        let is_granted = |zones: ZoneSet| zones.meets(granted) || self.grant(zones, to()).is_some();
        if self.confinement(client).is_none_or(is_granted) { Ok(()) } else { Err(DropReason::Access) }
    }

    /// The first grant of these zones that matches.
    #[inline(never)]
    pub fn grant(&self, zones: ZoneSet, to: Destination<'_>) -> Option<(&Zone, &Grant)> {
        let mut among = self.zones.all.iter().filter(|zone| zone.own.meets(zones));
        among.find_map(|zone| Some((zone, zone.grants.iter().flatten().find(|grant| grant.matches(to))?)))
    }

    /// The zones that grant a destination.
    pub fn granting(&self, to: Destination<'_>) -> ZoneSet {
        self.zones.matching(|zone| zone.grants.iter().flatten().any(|grant| grant.matches(to)))
    }

    #[inline(never)]
    fn has_in_zones(&self, names: &[String], client: Client) -> bool {
        let named = || self.roster.zones_of(client.address);
        self.zones.all.iter().any(|zone| names.contains(&zone.name) && zone.holds(&client, named))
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
