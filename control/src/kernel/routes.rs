//! Reads a routing table, and reduces the main one to the best route for each prefix.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use causeway_dataplane::spec::{NextHopSpec, RouteSpec};
use ipnet::{IpNet, Ipv6Net};
use netlink_packet_core::Emitable;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};

use super::Kernel;
use super::error::{Context, Result};
use super::netlink::{FAMILIES, Request, address, attribute, number};

pub(super) const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;
const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;
const RTA_VIA: u16 = 18;
const RTA_PREF: u16 = 20;
const RTA_ENCAP: u16 = 22;
const RTAX_MTU: u16 = 2;
/// `RTNH_F_DEAD` and `RTNH_F_LINKDOWN`.
const HOP_IS_DOWN: u8 = 1 | 16;
/// The size of `struct rtnexthop`: length, flags, weight and interface index.
const HOP_HEADER_LEN: usize = 8;

/// One route as the kernel lists it.
pub(super) struct Route {
    pub destination: IpNet,
    pub metric: u32,
    pub protocol: u8,
    pub mtu: Option<u32>,
    pub hops: Vec<Hop>,
    /// The router's preference (RFC 4191 section 2.1), from -1 to 1.
    preference: i8,
    /// It forwards the packet as it is, rather than refusing, delivering or encapsulating it.
    plain: bool,
    is_local: bool,
}

pub(super) struct Hop {
    pub spec: NextHopSpec,
    down: bool,
    encapsulates: bool,
}

impl Route {
    fn is_down(&self) -> bool {
        self.plain && !self.hops.is_empty() && self.hops.iter().all(|hop| hop.down)
    }
}

impl Kernel {
    /// A table's routes in both families. Those with one prefix and metric are in the order that the kernel tries them.
    pub(super) fn routes(&self, table: u32) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for family in FAMILIES {
            let mut message = RouteMessage::default();
            message.header.address_family = family;
            message.attributes.push(RouteAttribute::Table(table));
            let request = Request::new(libc::RTM_GETROUTE, 0, &message);
            match self.route.dump(request, |payload| parse_route(payload, family)) {
                // A table exists only once it has held a route.
                Err(refusal) if refusal.is(libc::ENOENT) => {}
                other => routes.extend(other.context(|| format!("list routing table {table}"))?),
            }
        }
        Ok(routes)
    }

    /// All that the kernel delivers to the host: its addresses, the loopback range, and whatever has a `local` route.
    pub(super) fn local_ranges(&self) -> Result<Vec<IpNet>> {
        let routes = [self.routes(LOCAL_TABLE)?, self.routes(MAIN_TABLE)?].into_iter().flatten();
        // An address counts from when it is in use, and not only from when we hear of it.
        let link_local = Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10).into();
        let ranges: Vec<_> =
            routes.filter(|route| route.is_local).map(|route| route.destination).chain([link_local]).collect();
        Ok(IpNet::aggregate(&ranges))
    }

    /// A prefix whose every route is down keeps one with no next hop, lest its traffic leave by the default route.
    pub(super) fn best_routes(&self) -> Result<Vec<RouteSpec>> {
        let mut routes = self.routes(MAIN_TABLE)?;
        routes.retain(|route| !matches!(route.destination, IpNet::V6(net) if net.addr().is_unicast_link_local()));
        routes.sort_by_key(|route| (route.destination, route.is_down(), route.metric, Reverse(route.preference)));
        routes.dedup_by_key(|route| route.destination);
        let describe = |route: Route| RouteSpec {
            destination: route.destination,
            next_hops: route.hops.iter().filter(|hop| route.plain && !hop.down).map(|hop| hop.spec).collect(),
            mtu: route.mtu,
        };
        Ok(routes.into_iter().map(describe).collect())
    }
}

fn parse_route(payload: &[u8], family: AddressFamily) -> Option<Route> {
    let header = RouteHeader::parse(payload).ok()?;
    // A route for one source or one type of service says nothing of the prefix as a whole.
    if header.address_family != family || header.source_prefix_length != 0 || header.tos != 0 {
        return None;
    }
    let attributes = &payload[header.buffer_len()..];
    let get = |kind| attribute(attributes, kind);
    let any: IpAddr =
        if family == AddressFamily::Inet { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let hops = match (get(libc::RTA_MULTIPATH), get(libc::RTA_OIF).and_then(number)) {
        (Some(list), _) => parse_multipath(list),
        // The low byte of a route's flags holds those of its only next hop.
        (None, Some(link)) => vec![parse_hop(link, header.flags.bits() as u8, attributes)],
        (None, None) => Vec::new(),
    };
    let destination = get(libc::RTA_DST).and_then(address).unwrap_or(any);
    Some(Route {
        destination: IpNet::new(destination, header.destination_prefix_length).ok()?,
        metric: get(libc::RTA_PRIORITY).and_then(number).unwrap_or(0),
        protocol: header.protocol.into(),
        mtu: get(libc::RTA_METRICS).and_then(|metrics| attribute(metrics, RTAX_MTU)).and_then(number),
        preference: match get(RTA_PREF) {
            Some([1]) => 1,
            Some([3]) => -1,
            _ => 0,
        },
        plain: header.kind == RouteType::Unicast && !hops.iter().any(|hop| hop.encapsulates),
        is_local: header.kind == RouteType::Local,
        hops,
    })
}

fn parse_multipath(mut list: &[u8]) -> Vec<Hop> {
    let mut hops = Vec::new();
    while let Some(&[length_0, length_1, flags, _weight, link @ ..]) = list.first_chunk::<HOP_HEADER_LEN>() {
        let length = usize::from(u16::from_ne_bytes([length_0, length_1]));
        let Some(attributes) = list.get(HOP_HEADER_LEN..length) else { break };
        hops.push(parse_hop(u32::from_ne_bytes(link), flags, attributes));
        list = list.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    hops
}

fn parse_hop(link: u32, flags: u8, attributes: &[u8]) -> Hop {
    // A gateway of the other family comes after two bytes that name it.
    let via = || attribute(attributes, RTA_VIA)?.get(2..);
    let gateway = attribute(attributes, libc::RTA_GATEWAY).or_else(via).and_then(address);
    Hop {
        spec: NextHopSpec { link, gateway },
        down: flags & HOP_IS_DOWN != 0,
        encapsulates: attribute(attributes, RTA_ENCAP).is_some(),
    }
}
