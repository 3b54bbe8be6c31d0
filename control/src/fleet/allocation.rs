//! Decides which address each LoadBalancer Service should have. The Services' status is the only record.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use causeway_dataplane::spec::Scheme;

use crate::cluster::annotations::{ADDRESSES, items};
use crate::cluster::{Service, ServiceType, Warning, parse_address};
use crate::config::FleetConfig;
use crate::config::error::quoted;
use crate::plan::settings::Settings;

const NOT_GRANTED: &str = "AddressNotGranted";

#[derive(Debug, Default)]
pub(super) struct Allocation {
    /// Services whose ingress IPs should change, and to what.
    pub writes: Vec<(Arc<Service>, Vec<IpAddr>)>,
    pub warnings: Vec<Warning>,
}

/// An address that a Service gives up here is free only in a later call, once that write has been seen.
pub(super) fn allocate<'a>(
    fleet: &FleetConfig,
    services: impl IntoIterator<Item = &'a Arc<Service>>,
    reserved: &BTreeSet<IpAddr>,
) -> Allocation {
    let mut services: Vec<_> = services.into_iter().map(|service| (is_ours(fleet, service), service)).collect();
    // Should two have one address, it stays with the one that we cannot move, else with the older.
    services.sort_by_key(|&(ours, service)| (ours, service.created, &service.name));

    let mut ledger =
        Ledger { fleet, reserved, holders: AHashMap::new(), spoken_for: AHashSet::new(), free: AHashMap::new() };
    for &(ours, service) in &services {
        for &address in service.ingress_ips.iter().chain(service.proxied_ingress.iter().flatten()) {
            ledger.holders.entry(address).or_insert(service);
        }
        ledger.spoken_for.extend(&service.external_ips);
        ledger.spoken_for.extend(requests(service).filter(|_| ours).filter_map(parse_address));
    }

    let mut allocation = Allocation::default();
    for (_, service) in services.into_iter().filter(|&(ours, _)| ours) {
        let settings = Settings::of(service);
        // The Service is closed and has its warning. Guessing could give a private Service a public address.
        if settings.scheme_unknown {
            continue;
        }
        let scheme = if settings.access.internal_only { Scheme::Internal } else { Scheme::InternetFacing };
        let mut warn = |reason, message| {
            let uid = Some(service.uid.clone());
            allocation.warnings.push(Warning { service: service.name.clone(), uid, reason, message });
        };
        let addresses = ledger.addresses_for(service, scheme, &mut warn);
        if addresses != service.ingress_ips {
            allocation.writes.push((service.clone(), addresses));
        }
    }
    allocation
}

/// A Service whose status holds anything from outside the pools is another controller's.
fn is_ours(fleet: &FleetConfig, service: &Service) -> bool {
    service.service_type == ServiceType::LoadBalancer
        && !service.ignored
        && !service.deleting
        && !service.cluster_ips.is_empty()
        && service.load_balancer_class == fleet.load_balancer_class
        && service.proxied_ingress.is_empty()
        && service.ingress_ips.iter().all(|&address| scheme_of(fleet, address).is_some())
}

fn scheme_of(fleet: &FleetConfig, address: IpAddr) -> Option<Scheme> {
    let pool = fleet.pools.iter().find(|pool| pool.addresses.iter().any(|span| span.contains(&address)));
    pool.map(|pool| pool.scheme)
}

/// The annotation, which can name an address of each family, else `spec.loadBalancerIP`.
fn requests(service: &Service) -> impl Iterator<Item = &str> {
    let annotation = service.annotation(ADDRESSES).filter(|list| !list.trim().is_empty());
    items(annotation.or(service.load_balancer_ip.as_deref()).unwrap_or_default())
}

struct Ledger<'a> {
    fleet: &'a FleetConfig,
    reserved: &'a BTreeSet<IpAddr>,
    holders: AHashMap<IpAddr, &'a Arc<Service>>,
    /// External IPs and requested addresses: given only to a Service that asks for them.
    spoken_for: AHashSet<IpAddr>,
    /// What has not been looked at yet, by whether it is internal and whether it is IPv6.
    free: AHashMap<(bool, bool), Box<dyn Iterator<Item = IpAddr> + 'a>>,
}

impl<'a> Ledger<'a> {
    fn addresses_for(
        &mut self,
        service: &'a Arc<Service>,
        scheme: Scheme,
        warn: &mut impl FnMut(&'static str, String),
    ) -> Vec<IpAddr> {
        let (mut requested, mut understood) = (Vec::<IpAddr>::new(), true);
        for text in requests(service) {
            let has_family = |list: &[IpAddr], ip: &IpAddr| list.iter().any(|other| other.is_ipv6() == ip.is_ipv6());
            match parse_address(text).filter(|ip| has_family(&service.cluster_ips, ip) && !has_family(&requested, ip)) {
                Some(address) => requested.push(address),
                None => {
                    understood = false;
                    let remedy = "ask for at most one address in each of the Service's families";
                    warn(NOT_GRANTED, format!("the request for {} cannot be granted; {remedy}", quoted(text)));
                    break;
                }
            }
        }

        let mut addresses = Vec::new();
        for ipv6 in service.cluster_ips.iter().map(IpAddr::is_ipv6) {
            let of_family = |address: &IpAddr| address.is_ipv6() == ipv6;
            let mut held = service.ingress_ips.iter().copied().filter(of_family);
            let current = held.find(|&address| self.obstacle(service, scheme, address).is_none());
            // A Service that asked for an address never gets a different new one, but keeps what it has.
            let address = match requested.iter().copied().find(of_family) {
                Some(wanted) => match self.obstacle(service, scheme, wanted) {
                    None => Some(wanted),
                    Some(cause) => {
                        warn(
                            NOT_GRANTED,
                            format!("the request for {wanted} cannot be granted: {cause}; ask for another"),
                        );
                        current
                    }
                },
                None if current.is_some() || !understood => current,
                None => self.next_free(scheme, ipv6).or_else(|| {
                    let family = if ipv6 { "IPv6" } else { "IPv4" };
                    warn(
                        "PoolEmpty",
                        format!("no {scheme} pool has a free {family} address; add some to `fleet.pools`"),
                    );
                    None
                }),
            };
            if let Some(address) = address {
                self.holders.insert(address, service);
                addresses.push(address);
            }
        }
        addresses
    }

    /// Why `service` cannot have `address`.
    fn obstacle(&self, service: &Service, scheme: Scheme, address: IpAddr) -> Option<String> {
        match self.holders.get(&address) {
            _ if scheme_of(self.fleet, address) != Some(scheme) => Some(format!("it is in no {scheme} pool")),
            Some(holder) if holder.name != service.name => Some(format!("Service {} has it", holder.name)),
            None if self.reserved.contains(&address) => Some("a machine or a manifest uses it".into()),
            _ => None,
        }
    }

    fn next_free(&mut self, scheme: Scheme, ipv6: bool) -> Option<IpAddr> {
        let pools = self.fleet.pools.iter().filter(move |pool| pool.scheme == scheme);
        let spans = pools.flat_map(|pool| &pool.addresses).filter(move |span| span.start().is_ipv6() == ipv6);
        let unseen =
            self.free.entry((scheme == Scheme::Internal, ipv6)).or_insert_with(|| Box::new(spans.flat_map(usable)));
        unseen.find(|ip| !self.holders.contains_key(ip) && !self.spoken_for.contains(ip) && !self.reserved.contains(ip))
    }
}

/// Skips what is usually a subnet's own or broadcast address, unless it is all that the range holds.
fn usable(span: &RangeInclusive<IpAddr>) -> impl Iterator<Item = IpAddr> + use<> {
    let number = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    let (first, last, ipv6) = (number(span.start()), number(span.end()), span.start().is_ipv6());
    let is_special = move |n: u128| if ipv6 { n as u64 == 0 } else { matches!(n as u8, 0 | 255) };
    (first..=last).filter(move |&n| first == last || !is_special(n)).map(move |n| match ipv6 {
        true => Ipv6Addr::from_bits(n).into(),
        false => Ipv4Addr::from_bits(n as u32).into(),
    })
}

#[cfg(test)]
mod tests;
