//! Frames to put into a capture, and a plain view of those that come out. Neither rests on Causeway's own parser.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    IpHeaders, IpNumber, Ipv4Header, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TransportSlice,
};

pub const ETHERNET: usize = 14;

fn ip(from: SocketAddr, to: SocketAddr) -> PacketBuilderStep<IpHeaders> {
    let ethernet = PacketBuilder::ethernet2([2; 6], [4; 6]);
    match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} are of different families"),
    }
}

pub fn udp(from: &str, to: &str, data: &[u8]) -> Vec<u8> {
    let (from, to, mut frame) = (from.parse().unwrap(), to.parse().unwrap(), Vec::new());
    ip(from, to).udp(from.port(), to.port()).write(&mut frame, data).unwrap();
    frame
}

/// `flags` holds any of S, A and F. Each side's SYN has sequence number 0, and its other segments 1.
pub fn tcp(from: &str, to: &str, flags: &str, data: &[u8]) -> Vec<u8> {
    let (from, to, mut frame) = (from.parse().unwrap(), to.parse().unwrap(), Vec::new());
    let start = ip(from, to).tcp(from.port(), to.port(), u32::from(!flags.contains('S')), 65535);
    let segment = flags.chars().fold(start, |segment, flag| match flag {
        'S' => segment.syn(),
        'F' => segment.fin(),
        _ => segment.ack(1),
    });
    segment.write(&mut frame, data).unwrap();
    frame
}

/// An echo request, or its reply. The ports are left out.
pub fn echo(from: &str, to: &str, is_request: bool) -> Vec<u8> {
    let (from, mut frame): (SocketAddr, _) = (from.parse().unwrap(), Vec::new());
    let packet = ip(from, to.parse().unwrap());
    match (from.is_ipv6(), is_request) {
        (false, true) => packet.icmpv4_echo_request(7, 1).write(&mut frame, b""),
        (false, false) => packet.icmpv4_echo_reply(7, 1).write(&mut frame, b""),
        (true, true) => packet.icmpv6_echo_request(7, 1).write(&mut frame, b""),
        (true, false) => packet.icmpv6_echo_reply(7, 1).write(&mut frame, b""),
    }
    .unwrap();
    frame
}

pub fn gre(from: &str, to: &str) -> Vec<u8> {
    let mut frame = Vec::new();
    ip(from.parse().unwrap(), to.parse().unwrap()).write(&mut frame, IpNumber::GRE, &[0; 4]).unwrap();
    frame
}

/// "Port unreachable" about an IPv4 frame, from its destination to its source.
pub fn unreachable(about: &[u8]) -> Vec<u8> {
    let (seen, mut frame) = (Seen::from(about), Vec::new());
    let error = ip(seen.to.parse().unwrap(), seen.from.parse().unwrap()).icmpv4_raw(3, 3, [0; 4]);
    error.write(&mut frame, &about[ETHERNET..]).unwrap();
    frame
}

/// An IPv4 frame in fragments of 1,200 bytes.
pub fn fragments(frame: &[u8]) -> Vec<Vec<u8>> {
    let (whole, data) = Ipv4Header::from_slice(&frame[ETHERNET..]).unwrap();
    let fragment = |(index, chunk): (usize, &[u8])| {
        let mut header =
            Ipv4Header::new(chunk.len() as u16, 64, IpNumber::UDP, whole.source, whole.destination).unwrap();
        header.dont_fragment = false;
        header.more_fragments = (index + 1) * 1200 < data.len();
        header.fragment_offset = (index as u16 * 150).try_into().unwrap();
        header.header_checksum = header.calc_header_checksum();
        [&frame[..ETHERNET], &header.to_bytes(), chunk].concat()
    };
    data.chunks(1200).enumerate().map(fragment).collect()
}

/// A frame's fields. The ports are zero, and `data` is all that follows the IP header, unless it is whole TCP or UDP.
#[derive(Clone, Debug, PartialEq)]
pub struct Seen {
    pub from: String,
    pub to: String,
    pub ttl: u8,
    pub sequence: u32,
    pub fin: bool,
    pub data: Vec<u8>,
}

impl From<&[u8]> for Seen {
    fn from(frame: &[u8]) -> Self {
        let packet = SlicedPacket::from_ethernet(frame).unwrap();
        let (from, to, ttl): (IpAddr, IpAddr, _) = match packet.net.as_ref().unwrap() {
            NetSlice::Ipv4(ip) => (ip.header().source().into(), ip.header().destination().into(), ip.header().ttl()),
            NetSlice::Ipv6(ip) => {
                (ip.header().source().into(), ip.header().destination().into(), ip.header().hop_limit())
            }
            NetSlice::Arp(_) => panic!("ARP has no such fields"),
        };
        let (from_port, to_port, sequence, fin, data) = match &packet.transport {
            Some(TransportSlice::Tcp(tcp)) => {
                (tcp.source_port(), tcp.destination_port(), tcp.sequence_number(), tcp.fin(), tcp.payload())
            }
            Some(TransportSlice::Udp(udp)) => (udp.source_port(), udp.destination_port(), 0, false, udp.payload()),
            _ => (0, 0, 0, false, packet.ip_payload().unwrap().payload),
        };
        let [from, to] = [(from, from_port), (to, to_port)].map(|end| SocketAddr::from(end).to_string());
        Self { from, to, ttl, sequence, fin, data: data.to_vec() }
    }
}
