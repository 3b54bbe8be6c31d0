//! Packets that no socket would send, and a place to send them from.

use std::net::{IpAddr, SocketAddr};

use causeway_lab::{Netns, Tap};
use etherparse::checksum::Sum16BitWords;
use etherparse::{Ethernet2Header, IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, TcpHeader};

/// An IP packet.
#[derive(Clone, Debug)]
pub struct Packet {
    from: IpAddr,
    to: IpAddr,
    protocol: IpNumber,
    pub ttl: u8,
    pub tos: u8,
    /// IPv4 options, or IPv6 extension headers with the number of the first.
    extras: Option<(IpNumber, Vec<u8>)>,
    /// From the transport header on.
    pub body: Vec<u8>,
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// Bytes in which no short run repeats.
pub fn data(length: usize) -> Vec<u8> {
    (0..length).map(|n| (n * 7 + n / 251) as u8).collect()
}

pub fn icmp_protocol(address: IpAddr) -> IpNumber {
    if address.is_ipv4() { IpNumber::ICMP } else { IpNumber::IPV6_ICMP }
}

impl Packet {
    fn new(from: IpAddr, to: IpAddr, protocol: IpNumber, mut body: Vec<u8>, checksum_at: usize) -> Self {
        let pseudo = [octets(from), octets(to), vec![0, protocol.0], (body.len() as u16).to_be_bytes().into()].concat();
        let pseudo = if protocol == IpNumber::ICMP { &[] } else { &pseudo[..] };
        let sum = Sum16BitWords::new().add_slice(pseudo).add_slice(&body).to_ones_complement_with_no_zero();
        body[checksum_at..][..2].copy_from_slice(&sum.to_ne_bytes());
        Self { from, to, protocol, ttl: 64, tos: 0, extras: None, body }
    }

    pub fn udp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Self {
        let header = [from.port(), to.port(), data.len() as u16 + 8, 0].map(u16::to_be_bytes).concat();
        Self::new(from.ip(), to.ip(), IpNumber::UDP, [&header, data].concat(), 6)
    }

    pub fn syn(from: SocketAddr, to: SocketAddr) -> Self {
        Self::syn_with(from, to, &[])
    }

    pub fn syn_with(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Self {
        let header = TcpHeader { syn: true, ..TcpHeader::new(from.port(), to.port(), 1, 1000) };
        Self::new(from.ip(), to.ip(), IpNumber::TCP, [&header.to_bytes(), data].concat(), 16)
    }

    pub fn ping(from: IpAddr, to: IpAddr) -> Self {
        Self::new(from, to, icmp_protocol(from), vec![if from.is_ipv4() { 8 } else { 128 }, 0, 0, 0, 0, 1, 0, 1], 2)
    }

    /// The "port unreachable" with which this packet's receiver would answer it.
    pub fn refusal(&self) -> Self {
        let codes = if self.from.is_ipv4() { [3, 3] } else { [1, 4] };
        Self::new(self.to, self.from, icmp_protocol(self.from), [&codes[..], &[0; 6], &self.bytes()].concat(), 2)
    }

    /// With a router alert, or with hop-by-hop and destination options that are only padding.
    pub fn with_options(self) -> Self {
        let padding = |next: IpNumber| [next.0, 0, 1, 4, 0, 0, 0, 0];
        let v6 = [padding(IpNumber::IPV6_DESTINATION_OPTIONS), padding(self.protocol)].concat();
        let bytes = if self.from.is_ipv4() { vec![148, 4, 0, 0] } else { v6 };
        Self { extras: Some((IpNumber::IPV6_HEADER_HOP_BY_HOP, bytes)), ..self }
    }

    pub fn with_source_route(self) -> Self {
        let head = if self.from.is_ipv4() { vec![1, 131, 7, 4] } else { vec![self.protocol.0, 2, 0, 1, 0, 0, 0, 0] };
        Self { extras: Some((IpNumber::IPV6_ROUTE_HEADER, [head, octets(self.to)].concat())), ..self }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.fragment(0, 0..self.body.len())
    }

    /// The fragment that carries a range of the body.
    pub fn fragment(&self, id: u16, range: std::ops::Range<usize>) -> Vec<u8> {
        let (offset, more) = (IpFragOffset::try_new(range.start as u16 / 8).unwrap(), range.end < self.body.len());
        let (part, mut extras) = (&self.body[range], self.extras.clone());
        match (self.from, self.to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut header = Ipv4Header::new(0, self.ttl, self.protocol, from.octets(), to.octets()).unwrap();
                header.options = extras.unwrap_or_default().1[..].try_into().unwrap();
                (header.dscp, header.ecn) = ((self.tos >> 2).try_into().unwrap(), (self.tos & 3).try_into().unwrap());
                (header.identification, header.dont_fragment) = (id, false);
                (header.fragment_offset, header.more_fragments) = (offset, more);
                header.set_payload_len(part.len()).unwrap();
                header.header_checksum = header.calc_header_checksum();
                [&header.to_bytes(), part].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                if part.len() < self.body.len() {
                    let header = Ipv6FragmentHeader::new(self.protocol, offset, more, id.into());
                    extras = Some((IpNumber::IPV6_FRAGMENTATION_HEADER, header.to_bytes().into()));
                }
                let (next_header, extensions) = extras.unwrap_or((self.protocol, Vec::new()));
                let header = Ipv6Header {
                    traffic_class: self.tos,
                    payload_length: (extensions.len() + part.len()) as u16,
                    next_header,
                    hop_limit: self.ttl,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                [&header.to_bytes()[..], &extensions, part].concat()
            }
            _ => panic!("{self:?} mixes the families"),
        }
    }
}

/// A neighbour's end of its link to the gateway.
pub struct Wire {
    pub tap: Tap,
    macs: Vec<u8>,
}

impl Wire {
    /// `interface` is the gateway's end.
    pub fn new(host: &Netns, gateway: &Netns, interface: &str) -> Self {
        Self { tap: Tap::open(host, "eth0"), macs: [gateway.mac(interface), host.mac("eth0")].concat() }
    }

    pub fn send(&self, packet: &Packet) {
        self.send_bytes(&packet.bytes());
    }

    pub fn send_bytes(&self, ip: &[u8]) {
        self.send_after(&[], ip);
    }

    pub fn send_on_vlan(&self, vlan: u16, packet: &Packet) {
        const PRIORITY: u16 = 5 << 13;
        self.send_after(&[0x8100, PRIORITY | vlan].map(u16::to_be_bytes).concat(), &packet.bytes());
    }

    fn send_after(&self, tag: &[u8], ip: &[u8]) {
        let ether_type = if ip[0] >> 4 == 4 { [0x08, 0x00] } else { [0x86, 0xdd] };
        self.tap.send(&[&self.macs, tag, &ether_type, ip].concat());
    }
}

/// What the IP header of a frame says.
#[derive(Debug, PartialEq, Eq)]
pub struct Header {
    pub ttl: u8,
    pub tos: u8,
    /// With its options or extension headers.
    pub length: usize,
    pub packet_length: usize,
}

/// The header of a frame that holds a UDP datagram for the port, or its first fragment.
pub fn udp_header(frame: &[u8], port: u16) -> Option<Header> {
    let bytes = &frame[Ethernet2Header::LEN..];
    let ip = etherparse::IpSlice::from_slice(bytes).ok()?;
    let (payload, header) = (ip.payload(), ip.header());
    let (ttl, tos, packet_length) = match header {
        etherparse::IpHeadersSlice::Ipv4(v4, _) => (v4.ttl(), bytes[1], v4.total_len().into()),
        etherparse::IpHeadersSlice::Ipv6(v6, _) => {
            (v6.hop_limit(), v6.traffic_class(), Ipv6Header::LEN + usize::from(v6.payload_length()))
        }
    };
    (payload.ip_number == IpNumber::UDP && payload.payload.get(2..4)? == port.to_be_bytes()).then(|| Header {
        ttl,
        tos,
        length: packet_length - payload.payload.len(),
        packet_length,
    })
}
