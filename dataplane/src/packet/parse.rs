//! Reads any IPv4 or IPv6 packet into a `Packet`, whose offsets are from the start of the IP header.

use super::offsets::*;
use crate::address::{Addr, Tuple};
use crate::spec::Protocol;

/// What follows the IP headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    /// Any protocol but ICMP, or an echo request, with its source and destination ports.
    Ports(Protocol, u16, u16),
    EchoReply(u16),
    IcmpError,
    /// Other ICMP, or no transport header at all.
    Other,
}

/// A fragment's place in its datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fragment {
    pub id: u32,
    pub offset: u16,
    pub more: bool,
    /// Where the fragment's data starts.
    pub data: u16,
    /// IPv6: the "next header" field that names the fragment header.
    pub named_at: u16,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet {
    pub src: Addr,
    pub dst: Addr,
    pub v6: bool,
    pub ttl: u8,
    pub protocol: u8,
    /// Where the transport header starts.
    pub transport: usize,
    /// The packet's length without link padding; never more than there is.
    pub len: usize,
    pub body: Body,
    pub fragment: Option<Fragment>,
    pub may_fragment: bool,
    pub source_routed: bool,
    /// A length is wrong. The addresses, and any ports, still tell whether the packet is ours.
    pub malformed: bool,
}

impl Packet {
    /// Parses an Ethernet frame; `None` if it does not hold an IP header.
    #[inline]
    pub fn from_frame(frame: &[u8]) -> Option<Self> {
        let v6 = match get16(frame, ETHER_TYPE) {
            ETHER_IPV4 => false,
            ETHER_IPV6 => true,
            _ => return None,
        };
        Self::parse(frame.get(ETHERNET_LEN..)?, v6, false)
    }

    /// An ordinary small packet with this tuple.
    pub fn imagined(tuple: &Tuple) -> Self {
        let v6 = tuple.src.is_v6();
        Self {
            src: tuple.src,
            dst: tuple.dst,
            v6,
            ttl: 64,
            protocol: tuple.protocol.number(v6),
            transport: 0,
            len: 0,
            body: Body::Ports(tuple.protocol, tuple.src_port, tuple.dst_port),
            fragment: None,
            may_fragment: false,
            source_routed: false,
            malformed: false,
        }
    }

    #[inline]
    fn parse(ip: &[u8], v6: bool, is_quote: bool) -> Option<Self> {
        let mut packet = if v6 { Self::parse_v6(ip) } else { Self::parse_v4(ip) }?;
        if packet.fragment.is_none_or(|fragment| fragment.offset == 0) {
            packet.parse_transport(part(ip, packet.transport, packet.len), is_quote);
        }
        Some(packet)
    }

    #[inline]
    fn parse_v4(ip: &[u8]) -> Option<Self> {
        if ip.len() < v4::LEN || get8(ip, 0) >> 4 != 4 {
            return None;
        }
        let header = usize::from(get8(ip, 0) & 0xf) * 4;
        let total = usize::from(get16(ip, v4::TOTAL_LEN));
        let bits = get16(ip, v4::FRAGMENT);
        let is_route = |(kind, _, _)| kind == v4::LOOSE_ROUTE || kind == v4::STRICT_ROUTE;
        Some(Self {
            src: Addr::v4(get32(ip, v4::SRC)),
            dst: Addr::v4(get32(ip, v4::DST)),
            v6: false,
            ttl: get8(ip, v4::TTL),
            protocol: get8(ip, v4::PROTOCOL),
            transport: header.max(v4::LEN),
            len: total.clamp(v4::LEN, ip.len()),
            body: Body::Other,
            fragment: (bits & (v4::MORE_FRAGMENTS | v4::OFFSET_MASK) != 0).then(|| Fragment {
                id: get16(ip, v4::ID).into(),
                offset: (bits & v4::OFFSET_MASK) * 8,
                more: bits & v4::MORE_FRAGMENTS != 0,
                data: header as u16,
                named_at: 0,
            }),
            may_fragment: bits & v4::DONT_FRAGMENT == 0,
            source_routed: header > v4::LEN && options(ip, v4::LEN, header).any(is_route),
            malformed: header < v4::LEN || total < header || total > ip.len(),
        })
    }

    fn parse_v6(ip: &[u8]) -> Option<Self> {
        let src = Addr(u128::from_be_bytes(get(ip, v6::SRC)));
        let dst = Addr(u128::from_be_bytes(get(ip, v6::DST)));
        if ip.len() < v6::LEN || get8(ip, 0) >> 4 != 6 || !dst.is_v6() {
            return None;
        }
        // The kernel takes this for a jumbogram, with or without the option, and reads on to the end of the frame.
        let is_jumbo = get16(ip, v6::PAYLOAD_LEN) == 0 && get8(ip, v6::NEXT_HEADER) == v6::HOP_BY_HOP;
        let total = if is_jumbo { usize::MAX } else { v6::LEN + usize::from(get16(ip, v6::PAYLOAD_LEN)) };
        let mut packet = Self {
            // The kernel accepts a mapped source, which must not pass for the IPv4 address that it is written like.
            src: if src.is_v6() { src } else { Addr(0) },
            dst,
            v6: true,
            ttl: get8(ip, v6::HOP_LIMIT),
            protocol: get8(ip, v6::NEXT_HEADER),
            transport: v6::LEN,
            len: total.min(ip.len()),
            body: Body::Other,
            fragment: None,
            may_fragment: false,
            source_routed: false,
            malformed: total > ip.len(),
        };
        packet.skip_extensions(ip);
        Some(packet)
    }

    /// Steps over the headers that netfilter steps over, however many there are.
    fn skip_extensions(&mut self, ip: &[u8]) {
        let mut named_at = v6::NEXT_HEADER;
        loop {
            let at = self.transport;
            let len = match self.protocol {
                v6::HOP_BY_HOP | v6::ROUTING | v6::DESTINATION => (usize::from(get8(ip, at + 1)) + 1) * 8,
                v6::AUTHENTICATION => (usize::from(get8(ip, at + 1)) + 2) * 4,
                v6::FRAGMENT => v6::FRAGMENT_LEN,
                _ => return,
            };
            let bits = if self.protocol == v6::FRAGMENT { get16(ip, at + v6::FRAGMENT_OFFSET) } else { 0 };
            let (offset, more) = (bits & !7, bits & 1 != 0);
            if at + len > self.len || (offset != 0 || more) && self.fragment.is_some() {
                self.malformed = true;
                return;
            }
            self.source_routed |= self.protocol == v6::ROUTING && get8(ip, at + v6::SEGMENTS_LEFT) != 0;
            (self.protocol, self.transport) = (get8(ip, at), at + len);
            // A fragment header with no offset and nothing to follow is just a header (RFC 6946).
            if offset != 0 || more {
                let id = get32(ip, at + v6::FRAGMENT_ID);
                self.fragment = Some(Fragment { id, offset, more, data: (at + len) as u16, named_at: named_at as u16 });
                if offset != 0 {
                    return;
                }
            }
            named_at = at;
        }
    }

    #[inline]
    fn parse_transport(&mut self, segment: &[u8], is_quote: bool) {
        let ports = |protocol| match segment.len() {
            PORTS_LEN.. => Body::Ports(protocol, get16(segment, SRC_PORT), get16(segment, DST_PORT)),
            _ => Body::Other,
        };
        let (body, least, claimed) = match self.protocol {
            number::TCP => (ports(Protocol::Tcp), tcp::LEN, usize::from(get8(segment, tcp::DATA_OFFSET) >> 4) * 4),
            number::UDP if self.fragment.is_some() => (ports(Protocol::Udp), udp::LEN, udp::LEN),
            number::UDP => (ports(Protocol::Udp), udp::LEN, get16(segment, udp::LENGTH).into()),
            number::SCTP => (ports(Protocol::Sctp), sctp::LEN, sctp::LEN),
            other if other == Protocol::Icmp.number(self.v6) => (icmp_body(segment, self.v6), icmp::LEN, icmp::LEN),
            // A quote is usually cut short, and needs no more than its addresses.
            _ if self.malformed && !is_quote => return,
            other => (Body::Ports(Protocol::Other, other.into(), other.into()), 0, 0),
        };
        self.body = body;
        self.malformed |= claimed < least || claimed > segment.len();
    }

    /// The packet's own direction of its flow.
    #[inline]
    pub fn tuple(&self) -> Option<Tuple> {
        let (protocol, src_port, dst_port) = match self.body {
            Body::Ports(protocol, src_port, dst_port) => (protocol, src_port, dst_port),
            Body::EchoReply(id) => (Protocol::Icmp, 0, id),
            Body::IcmpError | Body::Other => return None,
        };
        Some(Tuple { src: self.src, dst: self.dst, src_port, dst_port, protocol })
    }

    /// The packet that an ICMP error quotes. It may be cut off anywhere after its ports.
    pub fn quoted(&self, ip: &[u8]) -> Option<Self> {
        if self.body != Body::IcmpError {
            return None;
        }
        Self::parse(part(ip, self.transport + icmp::LEN, self.len), self.v6, true)
    }

    #[inline]
    pub fn tcp(&self, ip: &[u8]) -> Option<Tcp> {
        let segment = part(ip, self.transport, self.len);
        matches!(self.body, Body::Ports(Protocol::Tcp, ..)).then(|| Tcp::read(segment))
    }

    pub fn sctp(&self, ip: &[u8]) -> Option<Sctp> {
        let segment = part(ip, self.transport, self.len);
        matches!(self.body, Body::Ports(Protocol::Sctp, ..))
            .then(|| Sctp { tag: get32(segment, sctp::TAG), first_chunk: get8(segment, sctp::LEN) })
    }
}

fn icmp_body(message: &[u8], v6: bool) -> Body {
    match get8(message, 0) {
        _ if message.len() < icmp::ID + 2 => Body::Other,
        kind if kind == icmp::echo_request(v6) => Body::Ports(Protocol::Icmp, get16(message, icmp::ID), 0),
        kind if kind == icmp::echo_reply(v6) => Body::EchoReply(get16(message, icmp::ID)),
        kind if icmp::is_error(v6, kind) => Body::IcmpError,
        _ => Body::Other,
    }
}

/// What tracking needs of a TCP segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tcp {
    flags: u8,
    pub seq: u32,
    pub ack: u32,
    pub data_len: u32,
}

impl Tcp {
    /// The first segment of a connection.
    pub const OPENING: Self = Self { flags: tcp::FLAG_SYN, seq: 0, ack: 0, data_len: 0 };

    #[inline(always)]
    pub(super) fn read(segment: &[u8]) -> Self {
        Self {
            flags: get8(segment, tcp::FLAGS),
            seq: get32(segment, tcp::SEQ),
            ack: get32(segment, tcp::ACK),
            data_len: segment.len().saturating_sub(usize::from(get8(segment, tcp::DATA_OFFSET) >> 4) * 4) as u32,
        }
    }

    pub fn is_syn(self) -> bool {
        self.flags & tcp::FLAG_SYN != 0
    }

    pub fn is_ack(self) -> bool {
        self.flags & tcp::FLAG_ACK != 0
    }

    pub fn is_fin(self) -> bool {
        self.flags & tcp::FLAG_FIN != 0
    }

    pub fn is_rst(self) -> bool {
        self.flags & tcp::FLAG_RST != 0
    }

    /// A bare SYN, whatever its ECN flags.
    pub fn opens(self) -> bool {
        self.is_syn() && !self.is_ack() && !self.is_fin() && !self.is_rst()
    }
}

/// What tracking needs of an SCTP packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sctp {
    pub tag: u32,
    first_chunk: u8,
}

impl Sctp {
    /// The first packet of an association.
    pub const OPENING: Self = Self { tag: 0, first_chunk: sctp::INIT };

    pub fn opens(self) -> bool {
        self.first_chunk == sctp::INIT
    }

    pub fn ends(self) -> bool {
        matches!(self.first_chunk, sctp::ABORT | sctp::SHUTDOWN_COMPLETE)
    }
}
