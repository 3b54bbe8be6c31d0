//! A look at a frame from outside the pipeline, for replay and traces.

use std::net::SocketAddr;

use super::parse::{Body, Packet};
use super::{ETHERNET_LEN, rewrite};
use crate::address::Tuple;
use crate::spec::Protocol;

/// Who a frame is from and to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    /// `None` for ICMP other than echo, for other protocols, and for fragments after the first; the ports are then zero.
    pub protocol: Option<Protocol>,
    /// The number that the IP header gives the protocol.
    pub ip_protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub is_syn: bool,
    pub is_ack: bool,
    /// The id that the fragments of its datagram share.
    pub fragment_id: Option<u32>,
    pub is_later_fragment: bool,
    /// For an ICMP error: the protocol, source and destination of the packet that it quotes.
    pub quotes: Option<(Protocol, SocketAddr, SocketAddr)>,
}

/// Summarises an Ethernet frame; `None` if it is not IP.
pub fn inspect(frame: &[u8]) -> Option<Summary> {
    let packet = Packet::from_frame(frame)?;
    let ip = frame.get(ETHERNET_LEN..)?;
    let tuple_of = |packet: Packet| packet.tuple().filter(|tuple| tuple.protocol != Protocol::Other);
    let (tuple, tcp) = (tuple_of(packet), packet.tcp(ip));
    let quoted = packet.quoted(ip).and_then(tuple_of);
    Some(Summary {
        protocol: tuple.map(|tuple| tuple.protocol),
        ip_protocol: packet.protocol,
        source: SocketAddr::new(packet.src.ip(), tuple.map_or(0, |tuple| tuple.src_port)),
        destination: SocketAddr::new(packet.dst.ip(), tuple.map_or(0, |tuple| tuple.dst_port)),
        is_syn: tcp.is_some_and(|tcp| tcp.is_syn()),
        is_ack: tcp.is_some_and(|tcp| tcp.is_ack()),
        fragment_id: packet.fragment.map(|fragment| fragment.id),
        is_later_fragment: packet.fragment.is_some_and(|fragment| fragment.offset != 0),
        quotes: quoted.map(|tuple| (tuple.protocol, tuple.source(), tuple.destination())),
    })
}

/// Gives a frame other addresses of its own family, and other ports if it has any. An ICMP error's quote is made to match.
///
/// An unfinished checksum is finished first.
pub fn readdress(frame: &mut [u8], source: SocketAddr, destination: SocketAddr) {
    let Some(packet) = Packet::from_frame(frame) else { return };
    let ip = rewrite::ip_of(frame);
    let protocol = if let Body::Ports(protocol, ..) = packet.body { protocol } else { Protocol::Icmp };
    let to = Tuple::new(protocol, source, destination);
    rewrite::finish_checksum(ip, &packet);
    match packet.quoted(ip) {
        Some(quoted) => rewrite::translate_error(ip, &packet, &quoted, to.src, &to.reversed()),
        None => rewrite::translate(ip, &packet, &to),
    }
}
