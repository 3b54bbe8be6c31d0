//! Decides which address each LoadBalancer Service should have. The Services' status is the only record.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use causeway_dataplane::spec::Scheme;

use crate::cluster::annotations::{ADDRESSES, METALLB_ADDRESSES, METALLB_POOL, METALLB_SHARING, SELECTOR, items};
use crate::cluster::{Service, ServiceType, Warning, parse_address};
use crate::config::error::quoted;
use crate::config::{FleetConfig, PoolConfig};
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

    let (holders, spoken_for, shared, free) = Default::default();
    let mut ledger = Ledger { fleet, reserved, holders, spoken_for, shared, free };
    for &(ours, service) in &services {
        for &address in service.ingress_ips.iter().chain(service.proxied_ingress.iter().flatten()) {
            if ledger.rival(service, address).is_none() {
                ledger.hold(service, address);
            }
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
        let scheme = settings.access.scheme();
        let is_firm = settings.access.internal_only || settings.says_public;
        let mut warn = |reason, message| {
            let uid = Some(service.uid.clone());
            allocation.warnings.push(Warning { service: service.name.clone(), uid, reason, message });
        };
        let addresses =
            ledger.addresses_for(service, Wish { scheme, is_firm, pool: metallb(service, METALLB_POOL) }, &mut warn);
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
        && service.ingress_ips.iter().all(|&address| fleet.pool_of(address).is_some())
}

fn metallb<'a>(service: &'a Service, keys: [&str; 2]) -> Option<&'a str> {
    keys.into_iter().find_map(|key| service.annotation(key)).map(str::trim).filter(|value| !value.is_empty())
}

/// Why two Services cannot have one address, by MetalLB's rules.
fn conflict(a: &Service, b: &Service) -> Option<&'static str> {
    let key = metallb(a, METALLB_SHARING);
    if key.is_none() || key != metallb(b, METALLB_SHARING) {
        Some("")
    } else if a.ports.iter().any(|own| b.ports.iter().any(|it| (it.port, it.protocol) == (own.port, own.protocol))) {
        Some(" with the same port")
    } else {
        let pods = |it: &'_ Service| it.external_local.then(|| it.annotation(SELECTOR).map(String::from));
        (pods(a) != pods(b)).then_some(" with another `externalTrafficPolicy` or selector")
    }
}

/// The pools that a Service may have addresses from.
#[derive(Clone, Copy)]
struct Wish<'a> {
    scheme: Scheme,
    /// It has named its scheme. If not, it may keep or ask for what is in an internal pool.
    is_firm: bool,
    pool: Option<&'a str>,
}

impl Wish<'_> {
    fn allows(self, pool: &PoolConfig) -> bool {
        (pool.scheme == self.scheme || !self.is_firm) && self.pool.is_none_or(|name| name == pool.name)
    }

    fn draws_on(self, pool: &PoolConfig) -> bool {
        self.allows(pool) && (self.pool.is_some() || pool.auto_assign && pool.scheme == self.scheme)
    }
}

impl fmt::Display for Wish<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pool {
            Some(name) if self.is_firm => write!(f, "{} pool named {}", self.scheme, quoted(name)),
            Some(name) => write!(f, "pool named {}", quoted(name)),
            None => write!(f, "{} pool", self.scheme),
        }
    }
}

/// Our annotation or MetalLB's, which can name an address of each family, else `spec.loadBalancerIP`.
fn requests(service: &Service) -> impl Iterator<Item = &str> {
    let annotation = service.annotation(ADDRESSES).filter(|list| !list.trim().is_empty());
    items(
        annotation.or(metallb(service, METALLB_ADDRESSES)).or(service.load_balancer_ip.as_deref()).unwrap_or_default(),
    )
}

struct Ledger<'a> {
    fleet: &'a FleetConfig,
    reserved: &'a BTreeSet<IpAddr>,
    holders: AHashMap<IpAddr, Vec<&'a Arc<Service>>>,
    /// External IPs and requested addresses: given only to a Service that asks for them.
    spoken_for: AHashSet<IpAddr>,
    /// The addresses that are held under each sharing key.
    shared: AHashMap<&'a str, BTreeSet<IpAddr>>,
    /// What has not been looked at yet, by the pool's name and by whether it is IPv6.
    free: AHashMap<(&'a str, bool), Box<dyn Iterator<Item = IpAddr> + 'a>>,
}

impl<'a> Ledger<'a> {
    fn addresses_for(
        &mut self,
        service: &'a Arc<Service>,
        wish: Wish<'_>,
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
            // A pool that does not exist may be about to be added under MetalLB's name for it.
            let known =
                Wish { pool: wish.pool.filter(|name| self.fleet.pools.iter().any(|it| it.name == *name)), ..wish };
            let current = held.find(|&address| self.obstacle(service, known, address).is_none());
            // A Service that asked for an address never gets a different new one, but keeps what it has.
            let address = match requested.iter().copied().find(of_family) {
                Some(wanted) => match self.obstacle(service, wish, wanted) {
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
                None => self.next_shared(service, wish, ipv6).or_else(|| self.next_free(wish, ipv6)).or_else(|| {
                    let family = if ipv6 { "IPv6" } else { "IPv4" };
                    warn("PoolEmpty", format!("no {wish} has a free {family} address; add some to `fleet.pools`"));
                    None
                }),
            };
            if let Some(address) = address {
                self.hold(service, address);
                addresses.push(address);
            }
        }
        addresses
    }

    fn hold(&mut self, service: &'a Arc<Service>, address: IpAddr) {
        let holders = self.holders.entry(address).or_default();
        holders.extend(holders.iter().all(|it| it.name != service.name).then_some(service));
        metallb(service, METALLB_SHARING).map(|key| self.shared.entry(key).or_default().insert(address));
    }

    fn rival(&self, service: &Service, address: IpAddr) -> Option<String> {
        let mut others = self.holders.get(&address)?.iter().filter(|it| it.name != service.name);
        others.find_map(|other| Some(format!("Service {} has it{}", other.name, conflict(service, other)?)))
    }

    /// Why `service` cannot have `address`.
    fn obstacle(&self, service: &Service, wish: Wish<'_>, address: IpAddr) -> Option<String> {
        if !self.fleet.pool_of(address).is_some_and(|pool| wish.allows(pool)) {
            return Some(format!("it is in no {wish}"));
        }
        let is_reserved = !self.holders.contains_key(&address) && self.reserved.contains(&address);
        is_reserved.then(|| "a machine or a manifest uses it".into()).or_else(|| self.rival(service, address))
    }

    fn next_shared(&self, service: &Service, wish: Wish<'_>, ipv6: bool) -> Option<IpAddr> {
        let mut held =
            self.shared.get(metallb(service, METALLB_SHARING)?)?.iter().copied().filter(|it| it.is_ipv6() == ipv6);
        held.find(|&it| {
            self.fleet.pool_of(it).is_some_and(|pool| wish.draws_on(pool)) && self.rival(service, it).is_none()
        })
    }

    fn next_free(&mut self, wish: Wish<'_>, ipv6: bool) -> Option<IpAddr> {
        self.fleet.pools.iter().filter(|pool| wish.draws_on(pool)).find_map(|pool| {
            let spans = pool.addresses.iter().filter(move |span| span.start().is_ipv6() == ipv6);
            let unseen = self.free.entry((&pool.name, ipv6)).or_insert_with(|| Box::new(spans.flat_map(usable)));
            unseen.find(|ip| {
                !self.holders.contains_key(ip) && !self.spoken_for.contains(ip) && !self.reserved.contains(ip)
            })
        })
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
