//! Which Services ask for each frontend, and which of them gets it.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use causeway_dataplane::spec::{FrontendKind, Protocol, ServiceName};

use crate::cluster::{Port, Service};

/// A node port has its family's unspecified address.
pub(super) type Frontend = (IpAddr, u16, Protocol);

/// Ordered as they win: by kind, then the older, then by name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    pub kind: FrontendKind,
    created: i64,
    pub owner: Arc<ServiceName>,
}

/// Holds refused claims too. They never keep a frontend from anybody: whatever refuses one also refuses all that rank
/// below it, or else names the winner.
#[derive(Default)]
pub(super) struct Claims(BTreeMap<Frontend, Vec<Claim>>);

pub(super) fn node_port_address(ipv6: bool) -> IpAddr {
    if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

/// What one port asks for in the family of `cluster_ip`.
pub(super) fn wanted<'a>(
    service: &'a Service,
    port: &'a Port,
    cluster_ip: IpAddr,
) -> impl Iterator<Item = (FrontendKind, Frontend)> + 'a {
    let each = move |kind, addresses: &'a [IpAddr]| {
        let of_family = addresses.iter().filter(move |address| address.is_ipv6() == cluster_ip.is_ipv6());
        of_family.map(move |&address| (kind, (address, port.port, port.protocol)))
    };
    let node_port =
        port.node_port.map(|n| (FrontendKind::NodePort, (node_port_address(cluster_ip.is_ipv6()), n, port.protocol)));
    std::iter::once((FrontendKind::ClusterIp, (cluster_ip, port.port, port.protocol)))
        .chain(node_port)
        .chain(each(FrontendKind::IngressIp, &service.ingress_ips))
        .chain(each(FrontendKind::ExternalIp, &service.external_ips))
}

fn claims_of(service: &Service) -> impl Iterator<Item = (Frontend, Claim)> {
    let served = service.ports.iter().filter(|_| !service.ignored);
    served
        .flat_map(move |port| service.cluster_ips.iter().flat_map(move |&ip| wanted(service, port, ip)))
        .map(|(kind, frontend)| (frontend, Claim { kind, created: service.created, owner: service.name.clone() }))
}

impl Claims {
    /// Adds the frontends whose winner changes to `decided_anew`.
    pub fn add(&mut self, service: &Service, decided_anew: &mut Vec<Frontend>) {
        for (frontend, claim) in claims_of(service) {
            let claims = self.0.entry(frontend).or_insert_with(|| Vec::with_capacity(1));
            let at = claims.partition_point(|other| *other < claim);
            claims.insert(at, claim);
            // A first claim concerns nobody else, unless it is a node port: that stands for several addresses.
            if at == 0 && (claims.len() > 1 || frontend.0.is_unspecified()) {
                decided_anew.push(frontend);
            }
        }
    }

    pub fn remove(&mut self, service: &Service, decided_anew: &mut Vec<Frontend>) {
        for (frontend, claim) in claims_of(service) {
            let Some(claims) = self.0.get_mut(&frontend) else { continue };
            let Ok(at) = claims.binary_search(&claim) else { continue };
            claims.remove(at);
            if claims.is_empty() {
                self.0.remove(&frontend);
            }
            if at == 0 {
                decided_anew.push(frontend);
            }
        }
    }

    /// The winner first.
    pub fn on(&self, frontend: Frontend) -> &[Claim] {
        self.0.get(&frontend).map_or(&[], Vec::as_slice)
    }

    pub fn on_address(&self, address: IpAddr) -> impl Iterator<Item = &Claim> {
        self.0.range((address, 0, Protocol::Tcp)..=(address, u16::MAX, Protocol::Icmp)).flat_map(|(_, claims)| claims)
    }
}
