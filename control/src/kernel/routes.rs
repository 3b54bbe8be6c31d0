//! Reads the kernel's messages about routes and next-hop objects.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use causeway_dataplane::spec::NextHopSpec;
use ipnet::IpNet;
use netlink_packet_core::Emitable;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteHeader, RouteMessage};

use super::Kernel;
use super::error::{Context, Result};
use super::netlink::{FAMILIES, Request, address, attribute, number};

const RTA_VIA: u16 = 18;
const RTA_PREF: u16 = 20;
const RTA_ENCAP: u16 = 22;
const RTA_NH_ID: u16 = 30;
const RTAX_MTU: u16 = 2;
const RTNH_F_DEAD: u8 = 1;
/// The size of `struct rtnexthop`: length, flags, weight and interface index.
const HOP_HEADER_LEN: usize = 8;
/// The size of `struct nhmsg`, and its attributes.
pub(super) const OBJECT_HEADER_LEN: usize = 8;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
const NHA_ENCAP: u16 = 8;

/// One route as the kernel lists it.
pub(super) struct Route {
    pub table: u32,
    pub destination: IpNet,
    pub entry: Entry,
}

/// All of a route but its place.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Entry {
    pub is_ipv6: bool,
    /// One of the `RTN_` types.
    pub kind: u8,
    pub metric: u32,
    pub protocol: u8,
    pub mtu: Option<u32>,
    /// The router's preference (RFC 4191 section 2.1), from -1 to 1.
    pub preference: i8,
    /// It is only for this type of service, or for these sources.
    pub tos: u8,
    pub from: Option<IpNet>,
    /// The address that the host sends from.
    pub source: Option<IpAddr>,
    /// The id of the next-hop object that it has in place of hops.
    pub object: Option<u32>,
    pub hops: Vec<Hop>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Hop {
    pub spec: NextHopSpec,
    pub weight: u16,
    pub is_dead: bool,
    pub encapsulates: bool,
}

/// A next-hop object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Object {
    Blackhole,
    One(Hop),
    /// The ids of its members, with their weights.
    Group(Vec<(u32, u16)>),
}

/// Asks for the routes of one table, or of all.
pub(super) fn query(family: AddressFamily, table: Option<u32>) -> Request {
    let mut message = RouteMessage::default();
    message.header.address_family = family;
    message.attributes.extend(table.map(RouteAttribute::Table));
    Request::new(libc::RTM_GETROUTE, 0, &message)
}

impl Kernel {
    /// A table's routes in both families. Those with one prefix and metric are in the order that the kernel tries them.
    pub(super) fn routes(&self, table: u32) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for family in FAMILIES {
            // A kernel without IPv6 answers with every family that it has.
            let of_family = |route: &Route| route.entry.is_ipv6 == (family == AddressFamily::Inet6);
            match self.route.dump(query(family, Some(table)), |payload| parse_route(payload).filter(of_family)) {
                // A table exists only once it has held a route.
                Err(refusal) if refusal.is(libc::ENOENT) => {}
                other => routes.extend(other.context(|| format!("list routing table {table}"))?),
            }
        }
        Ok(routes)
    }
}

/// `None` for what no packet of ours can take: a cached route, or IPv6's own for each link.
pub(super) fn parse_route(payload: &[u8]) -> Option<Route> {
    let header = RouteHeader::parse(payload).ok().filter(|header| FAMILIES.contains(&header.address_family))?;
    let attributes = &payload[header.buffer_len()..];
    let (get, is_ipv6) = (|kind| attribute(attributes, kind), header.address_family == AddressFamily::Inet6);
    let any: IpAddr = if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let destination = get(libc::RTA_DST).and_then(address).unwrap_or(any);
    let is_per_link = matches!(destination, IpAddr::V6(it) if it.is_unicast_link_local() || it.is_multicast());
    if is_per_link || header.flags.contains(RouteFlags::Cloned) {
        return None;
    }
    let object = get(RTA_NH_ID).and_then(number);
    let hops = match (get(libc::RTA_MULTIPATH), get(libc::RTA_OIF).and_then(number)) {
        _ if object.is_some() => Vec::new(),
        (Some(list), _) => parse_multipath(list),
        // The low byte of a route's flags holds those of its only next hop.
        (None, Some(link)) => vec![parse_hop(link, header.flags.bits() as u8, 1, attributes)],
        (None, None) => Vec::new(),
    };
    let entry = Entry {
        is_ipv6,
        // The kernel shows a route as a blackhole for as long as its object is one.
        kind: Some(header.kind.into())
            .filter(|&it| it != libc::RTN_BLACKHOLE || object.is_none())
            .unwrap_or(libc::RTN_UNICAST),
        metric: get(libc::RTA_PRIORITY).and_then(number).unwrap_or(0),
        protocol: header.protocol.into(),
        mtu: get(libc::RTA_METRICS).and_then(|metrics| attribute(metrics, RTAX_MTU)).and_then(number),
        preference: match get(RTA_PREF) {
            Some([1]) => 1,
            Some([3]) => -1,
            _ => 0,
        },
        tos: header.tos,
        from: get(libc::RTA_SRC).and_then(address).and_then(|from| IpNet::new(from, header.source_prefix_length).ok()),
        source: get(libc::RTA_PREFSRC).and_then(address).filter(|_| !is_ipv6),
        object,
        hops,
    };
    let table = get(libc::RTA_TABLE).and_then(number).unwrap_or(header.table.into());
    Some(Route { table, destination: IpNet::new(destination, header.destination_prefix_length).ok()?.trunc(), entry })
}

fn parse_multipath(mut list: &[u8]) -> Vec<Hop> {
    let mut hops = Vec::new();
    while let Some(&[length_0, length_1, flags, weight, link @ ..]) = list.first_chunk::<HOP_HEADER_LEN>() {
        let length = usize::from(u16::from_ne_bytes([length_0, length_1]));
        let Some(attributes) = list.get(HOP_HEADER_LEN..length) else { break };
        hops.push(parse_hop(u32::from_ne_bytes(link), flags, u16::from(weight) + 1, attributes));
        list = list.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    hops
}

fn parse_hop(link: u32, flags: u8, weight: u16, attributes: &[u8]) -> Hop {
    // A gateway of the other family comes after two bytes that name it.
    let via = || attribute(attributes, RTA_VIA)?.get(2..);
    let gateway = attribute(attributes, libc::RTA_GATEWAY).or_else(via).and_then(address);
    let (is_dead, encapsulates) = (flags & RTNH_F_DEAD != 0, attribute(attributes, RTA_ENCAP).is_some());
    Hop { spec: NextHopSpec { link, gateway }, weight, is_dead, encapsulates }
}

/// An object, and its id.
pub(super) fn parse_object(payload: &[u8]) -> Option<(u32, Object)> {
    let get = |kind| attribute(payload.get(OBJECT_HEADER_LEN..)?, kind);
    let member = |&[a, b, c, d, low, high, ..]: &[u8; 8]| {
        (u32::from_ne_bytes([a, b, c, d]), u16::from_le_bytes([low, high]).saturating_add(1))
    };
    let object = match (get(NHA_GROUP), get(NHA_OIF).and_then(number)) {
        (Some(members), _) => Object::Group(members.as_chunks().0.iter().map(member).collect()),
        (None, Some(link)) => {
            let spec = NextHopSpec { link, gateway: get(NHA_GATEWAY).and_then(address) };
            Object::One(Hop { spec, weight: 1, is_dead: false, encapsulates: get(NHA_ENCAP).is_some() })
        }
        (None, None) => Object::Blackhole,
    };
    Some((get(NHA_ID).and_then(number)?, object))
}
