//! Keeps frontends as routes in a table of their own, for BIRD to announce.
//!
//! They outlast the process by a grace, and then the kernel removes them. An IPv6 route has a lifetime of its own. An IPv4
//! route cannot, so they all lead into a veth whose one address has: a link that loses its last address loses its routes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use causeway_dataplane::spec::{Mac, Scheme};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressScope, CacheInfo};
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo};

use super::error::{Context, KernelError, Result, attempt_all};
use super::links::{Link, link_message};
use super::netlink::Request;
use super::own_routes::OwnRoute;
use super::{Kernel, sysctl};

/// The routes lead into the first. The second gives it a carrier.
const ENDS: [&str; 2] = ["causeway-bgp", "causeway-bgp-p"];
pub(super) const TIMER_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 202, 5, 2);
/// The seconds that an expired IPv6 route may stay: the kernel's default, and ours.
const SWEEP: (&str, &str, &str) = ("net/ipv6/route/gc_interval", "30", "1");
/// What `deploy/bird.conf` reads as `krt_metric`.
const PUBLIC_METRIC: u32 = 100;
const INTERNAL_METRIC: u32 = 200;

/// By which the next run knows the table that the link's routes are in.
fn mac_for(table: u32) -> Mac {
    let [a, b, c, d] = table.to_be_bytes();
    [2, 0xca, a, b, c, d]
}

impl Kernel {
    /// Makes `frontends` our only routes in `table`, until a second and the `grace` from now. An empty list withdraws all.
    ///
    /// An address that is listed with both schemes is public: some Service on it must be reachable from outside.
    pub fn set_export_routes(&self, table: u32, grace: Duration, frontends: &[(IpAddr, Scheme)]) -> Result<()> {
        if matches!(u8::try_from(table), Ok(libc::RT_TABLE_UNSPEC | libc::RT_TABLE_DEFAULT..)) {
            return Err(KernelError::ReservedTable { table });
        }
        let link = match self.link_named(ENDS[0])? {
            Some(link) if link.spec.mac == mac_for(table) => link,
            _ => {
                self.stop_exporting()?;
                if frontends.is_empty() {
                    return Ok(());
                }
                self.create_export_link(table)?
            }
        };
        let (link, lifetime) = (link.spec.index, grace.as_secs() as u32 + 1);
        for end in ENDS.into_iter().filter_map(|name| self.link_named(name).transpose()) {
            let end = end?;
            if !end.flags.contains(LinkFlags::Up) {
                self.bring_up(&end, end.spec.mtu).context(|| format!("bring up {}", end.spec.name))?;
            }
        }
        self.wind_timer(link, lifetime)?;
        if frontends.iter().any(|(address, _)| address.is_ipv6()) && sysctl::read(SWEEP.0).is_ok_and(|it| it == SWEEP.1)
        {
            // Where this cannot be written, IPv6 routes go up to half a minute later.
            sysctl::write(SWEEP.0, SWEEP.2).ok();
        }

        let mut metrics = BTreeMap::new();
        for &(address, scheme) in frontends {
            let metric = metrics.entry(address).or_insert(INTERNAL_METRIC);
            if scheme == Scheme::InternetFacing {
                *metric = PUBLIC_METRIC;
            }
        }
        let route =
            |(address, metric): (IpAddr, u32)| OwnRoute { table, destination: address.into(), link, metric, mtu: None };
        let wanted: BTreeSet<_> = metrics.into_iter().map(route).collect();
        let present: BTreeSet<_> =
            self.routes(table)?.iter().filter_map(|route| OwnRoute::recognise(route, table, link)).collect();
        // Adding first means that an address which changes its scheme is never missing in between.
        let due = wanted.iter().filter(|it| it.destination.addr().is_ipv6() || !present.contains(it));
        let additions = due.map(|route| self.add_expiring_route(route, lifetime));
        attempt_all(additions.chain(present.difference(&wanted).map(|route| self.remove_route(route))))
    }

    /// Withdraws every exported route, in whichever table, by deleting their link.
    pub fn stop_exporting(&self) -> Result<()> {
        let Some(link) = self.link_named(ENDS[0])? else { return Ok(()) };
        if sysctl::read(SWEEP.0).is_ok_and(|it| it == SWEEP.2) {
            sysctl::write(SWEEP.0, SWEEP.1).ok();
        }
        self.remove_link(&link.spec)
    }

    fn create_export_link(&self, table: u32) -> Result<Link> {
        let [near, far] = ENDS.map(|name| LinkAttribute::IfName(name.into()));
        let pair = vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(link_message(0, vec![far])))),
        ];
        let message =
            link_message(0, vec![near, LinkAttribute::Address(mac_for(table).into()), LinkAttribute::LinkInfo(pair)]);
        let action = || "create the link for exported routes";
        self.route.change(Request::new(libc::RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &message)).context(action)?;
        self.link_named(ENDS[0])?.ok_or(io::Error::from_raw_os_error(libc::ENODEV)).context(action)
    }

    fn wind_timer(&self, link: u32, seconds: u32) -> Result<()> {
        let (mut message, mut lifetime) = (AddressMessage::default(), CacheInfo::default());
        (lifetime.ifa_valid, lifetime.ifa_preferred) = (seconds, seconds);
        (message.header.family, message.header.prefix_len) = (AddressFamily::Inet, 32);
        (message.header.index, message.header.scope) = (link, AddressScope::Host);
        message.attributes = vec![AddressAttribute::Local(TIMER_ADDRESS.into()), AddressAttribute::CacheInfo(lifetime)];
        let request = Request::new(libc::RTM_NEWADDR, NLM_F_CREATE | NLM_F_REPLACE, &message);
        self.route.change(request).context(|| format!("renew the address of {}", ENDS[0]))
    }
}
