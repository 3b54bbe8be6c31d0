//! The `fleet` and `probes` sections.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use causeway_dataplane::spec::Scheme;
use ipnet::IpNet;

use super::field::{Field, Read, Section};
use super::read::{is_object_name, listed_interface, scheme};
use super::{ApiAccess, InterfaceConfig, find_interface};

/// How several gateways work together. Each part is off until it is configured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FleetConfig {
    pub lease: LeaseConfig,
    /// The pools serve Services of this class; with none, Services that name no class.
    pub load_balancer_class: Option<String>,
    pub pools: Vec<PoolConfig>,
    pub announce: Option<AnnounceConfig>,
    pub bgp: Option<BgpConfig>,
}

/// The Leases by which gateways elect one of themselves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseConfig {
    pub namespace: String,
    /// What the Leases' names begin with. Gateways that share it are one fleet.
    pub name: String,
    /// Whole seconds.
    pub duration: Duration,
}

/// Addresses to give to LoadBalancer Services of one scheme.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolConfig {
    pub name: String,
    pub scheme: Scheme,
    /// No two overlap, in this pool or across pools.
    pub addresses: Vec<RangeInclusive<IpAddr>>,
}

/// Where the elected gateway answers ARP and NDP. Both lists hold names or patterns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AnnounceConfig {
    /// Interfaces on which frontends and egress addresses in their subnets are announced.
    pub interfaces: Vec<String>,
    /// Interfaces on which the whole service range is answered for.
    pub service_range: Vec<String>,
}

/// Where frontends are kept as routes for a BGP daemon to export.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BgpConfig {
    /// A kernel routing table; never one of the kernel's own.
    pub table: u32,
}

/// How the backends of Services with `causeway/health-check` are probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeConfig {
    pub interval: Duration,
    pub timeout: Duration,
    /// Successes in a row that bring a backend back.
    pub rise: u32,
    /// Failures in a row that take it out.
    pub fall: u32,
    pub concurrency: usize,
}

pub(super) fn probes(section: &Section) -> Read<ProbeConfig> {
    let shortest = Duration::from_millis(10);
    let interval =
        section.or("interval", Duration::from_secs(2), |f| f.duration(shortest..=Duration::from_secs(3600)))?;
    Ok(ProbeConfig {
        interval,
        timeout: section.or("timeout", interval.min(Duration::from_secs(1)), |f| f.duration(shortest..=interval))?,
        rise: section.or("rise", 2, |f| f.number(1..=100))?,
        fall: section.or("fall", 3, |f| f.number(1..=100))?,
        concurrency: section.or("concurrency", 64, |f| f.number(1..=4096))? as usize,
    })
}

/// `taken` holds the cluster and service ranges.
pub(super) fn fleet(
    section: &Section,
    interfaces: &[InterfaceConfig],
    api: &ApiAccess,
    taken: &[IpNet],
) -> Read<FleetConfig> {
    let lease = section.section("lease")?;
    let name = |field: &Field| field.text("a name of lower-case letters, digits, `-` and `.`", is_object_name);
    let is_label = |text: &str| is_object_name(text) && !text.contains('.');
    let namespace = |field: &Field| field.text("a name of lower-case letters, digits and `-`", is_label);
    let mut pools = Vec::new();
    section.list("pools", |field| {
        if *api == ApiAccess::None {
            return Err(field.fault("`fleet.pools` needs an API server to write addresses to; set `kubeconfig`"));
        }
        pool(field, &pools, taken).map(|pool| pools.push(pool))
    })?;
    Ok(FleetConfig {
        lease: LeaseConfig {
            namespace: lease.or("namespace", "kube-system".into(), namespace)?,
            name: lease.or("name", "causeway".into(), name)?,
            duration: Duration::from_secs(lease.or("duration", 5, |f| f.seconds(1..=3600))?.into()),
        },
        load_balancer_class: section.optional("loadBalancerClass", |f| {
            f.text("a class such as example.com/causeway", |text| !text.contains(char::is_whitespace))
        })?,
        pools,
        announce: section.optional("announce", |field| announce(field, interfaces))?,
        bgp: section.optional("bgp", bgp)?,
    })
}

fn pool(field: &Field, earlier: &[PoolConfig], taken: &[IpNet]) -> Read<PoolConfig> {
    let section = field.section()?;
    let name = section.required("name", "one such as `name: public`")?;
    let name = name.text("a name that no other pool has", |text| earlier.iter().all(|pool| pool.name != text))?;
    let mut addresses: Vec<RangeInclusive<IpAddr>> = Vec::new();
    section.required("addresses", "a list such as `addresses: [192.0.2.16/28]`")?.filled_list(|field| {
        let span = field.address_span()?;
        let overlaps = |other: &RangeInclusive<IpAddr>| span.start() <= other.end() && other.start() <= span.end();
        if let Some(net) = taken.iter().find(|net| overlaps(&(net.network()..=net.broadcast()))) {
            return Err(field.expected(&format!("a range that does not overlap the cluster's {net}")));
        }
        if let Some(other) = earlier.iter().flat_map(|pool| &pool.addresses).chain(&addresses).find(|s| overlaps(s)) {
            let (first, last) = (other.start(), other.end());
            return Err(field.expected(&format!("a range that does not overlap {first}-{last}, already in a pool")));
        }
        addresses.push(span);
        Ok(())
    })?;
    Ok(PoolConfig { name, scheme: scheme(&section)?, addresses })
}

fn announce(field: &Field, listed: &[InterfaceConfig]) -> Read<AnnounceConfig> {
    let section = field.section()?;
    let interfaces = section.list("interfaces", |f| listed_interface(f, "`fleet.announce`", listed))?;
    let service_range = section.list("serviceRange", |field| {
        let name = listed_interface(field, "`fleet.announce`", listed)?;
        match find_interface(listed, &name) {
            Some(interface) if !interface.has_internal_side() => {
                Err(field.expected("an internal interface: the service range never answers the internet"))
            }
            _ => Ok(name),
        }
    })?;
    if interfaces.is_empty() && service_range.is_empty() {
        return Err(field.fault("`fleet.announce` names no interface; add `interfaces: [NAME]`, or remove it"));
    }
    Ok(AnnounceConfig { interfaces, service_range })
}

fn bgp(field: &Field) -> Read<BgpConfig> {
    let field = field.section()?.required("table", "a routing table's number, such as `table: 200`")?;
    match field.number(1..=u32::MAX)? {
        252..=255 => Err(field.expected("another number: tables 252 to 255 are the kernel's own")),
        table => Ok(BgpConfig { table }),
    }
}
