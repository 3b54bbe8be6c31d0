//! The host's links, routes and neighbours, as the kernel or the `offline` section gives them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The host's network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetworkSpec {
    /// Every link, served or not.
    pub links: Vec<LinkSpec>,
    /// The routes that plans go by: the best for each prefix of each table in use, the main table's last. Packets go by a
    /// `Routing`, which also has those of links that carry too many to plan by.
    pub routes: Vec<RouteSpec>,
    /// What the kernel delivers to the host besides the links' addresses, which may be among these too.
    pub local_ranges: Vec<IpNet>,
    /// Prefixes whose route went with a link that is down, and is expected back.
    pub lost_routes: Vec<IpNet>,
    /// The links' addresses that are no source while another is: deprecated and temporary ones.
    pub shunned_addresses: Vec<IpAddr>,
    /// For a VRF and each of its links: the VRF's index, and its table.
    pub vrfs: BTreeMap<u32, (u32, u32)>,
    /// Neighbours whose MAC is known.
    pub neighbours: Vec<NeighbourSpec>,
}

/// What a link is, as far as forwarding cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    Loopback,
    /// A NIC or a veth: it may have native XDP.
    Ethernet,
    /// A bridge, which switches frames between its ports where no hook of ours sees them.
    Bridge,
    /// Any other device with Ethernet headers, such as vxlan, VLAN, bond, macvlan or tap.
    Stacked,
    /// A device with no link header, such as tun or WireGuard.
    Tunnel,
}

/// One network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkSpec {
    /// The kernel's interface index; never zero.
    pub index: u32,
    pub name: String,
    pub kind: LinkKind,
    pub mac: Mac,
    pub mtu: u32,
    pub up: bool,
    /// Its own addresses with their prefix lengths, the preferred one of each family first. No IPv6 link-local ones.
    pub addresses: Vec<IpNet>,
    /// A software device, whose packets may come with an unfinished checksum.
    pub is_virtual: bool,
}

/// One route. With no next hop it is a blackhole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteSpec {
    pub destination: IpNet,
    pub next_hops: Vec<NextHopSpec>,
    pub mtu: Option<u32>,
}

/// Where a route leads. With no gateway the destination is on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NextHopSpec {
    pub link: u32,
    pub gateway: Option<IpAddr>,
}

/// A resolved neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NeighbourSpec {
    pub link: u32,
    pub address: IpAddr,
    pub mac: Mac,
}
