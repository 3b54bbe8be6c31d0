//! Messages to bytes and back, by way of `etherparse` and of nothing in `packet`.

use std::net::IpAddr;
use std::ops::Range;

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, Ethernet2Header, IpFragOffset, IpNumber, IpSlice, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, TcpHeader,
    UdpHeader,
};

use super::message::*;

pub const ETHERNET: usize = Ethernet2Header::LEN;

/// The ICMP type and code of each problem.
fn codes(problem: Problem, family: Family) -> [u8; 2] {
    match problem {
        Problem::PortUnreachable => family.pick([3, 3], [1, 4]),
        Problem::HostUnreachable => family.pick([3, 1], [1, 3]),
        Problem::TimeExceeded => family.pick([11, 0], [3, 0]),
        Problem::TooBig(_) => family.pick([3, 4], [2, 0]),
        Problem::BadParameter => family.pick([12, 0], [4, 0]),
        Problem::Redirect => family.pick([5, 1], [137, 0]),
    }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn pseudo_header(from: IpAddr, to: IpAddr, protocol: IpNumber, len: usize) -> Vec<u8> {
    if protocol == IpNumber::ICMP {
        return Vec::new();
    }
    [octets(from), octets(to), vec![0, protocol.0], (len as u16).to_be_bytes().into()].concat()
}

/// The Internet checksum of the parts, as it is stored. All but the last have an even length.
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    parts.iter().fold(Sum16BitWords::new(), |sum, part| sum.add_slice(part)).ones_complement().to_ne_bytes()
}

/// Where a protocol keeps its Internet checksum.
fn checksum_field(protocol: IpNumber) -> Option<Range<usize>> {
    match protocol {
        IpNumber::TCP => Some(16..18),
        IpNumber::UDP => Some(6..8),
        IpNumber::ICMP | IpNumber::IPV6_ICMP => Some(2..4),
        _ => None,
    }
}

fn sctp_crc(packet: &[u8]) -> [u8; 4] {
    crc32c::crc32c(&[&packet[..8], &[0; 4], &packet[12..]].concat()).to_le_bytes()
}

impl Message {
    fn transport(&self, family: Family) -> (IpNumber, Vec<u8>) {
        let (from, to) = (self.from.port(), self.to.port());
        let icmp = |codes: [u8; 2], rest: [u16; 2]| {
            let header = [codes, [0; 2], rest[0].to_be_bytes(), rest[1].to_be_bytes()];
            (family.pick(IpNumber::ICMP, IpNumber::IPV6_ICMP), header.concat())
        };
        let (protocol, mut bytes) = match self.kind {
            Kind::Tcp { flags, seq, ack, ref options } => {
                let mut header = TcpHeader { acknowledgment_number: ack, ..TcpHeader::new(from, to, seq, 0) };
                header.set_options_raw(options).unwrap();
                let mut bytes = header.to_bytes().to_vec();
                bytes[13] = flags;
                (IpNumber::TCP, bytes)
            }
            Kind::Udp => {
                (IpNumber::UDP, UdpHeader::without_ipv4_checksum(from, to, self.data.len()).unwrap().to_bytes().into())
            }
            Kind::Sctp { tag, chunk } => {
                let ports = u32::from(from) << 16 | u32::from(to);
                let chunk = (chunk as u32) << 24 | (self.data.len() as u32 + 4);
                (IpNumber::SCTP, [ports, tag, 0, chunk].map(u32::to_be_bytes).concat())
            }
            Kind::Ping => icmp([family.pick(8, 128), 0], [from, 0]),
            Kind::Pong => icmp([family.pick(0, 129), 0], [to, 0]),
            Kind::Error(problem @ Problem::TooBig(mtu)) => icmp(codes(problem, family), [0, mtu]),
            Kind::Error(problem) => icmp(codes(problem, family), [0, 0]),
            Kind::Other(number) => (IpNumber(number), Vec::new()),
        };
        bytes.extend(&self.data);
        if let Some(field) = checksum_field(protocol) {
            let pseudo = pseudo_header(family.ip(*self.from.ip()), family.ip(*self.to.ip()), protocol, bytes.len());
            let sum = checksum(&[&pseudo, &bytes]);
            bytes[field].copy_from_slice(if protocol == IpNumber::UDP && sum == [0; 2] { &[0xff; 2] } else { &sum });
        } else if protocol == IpNumber::SCTP {
            let crc = sctp_crc(&bytes);
            bytes[8..12].copy_from_slice(&crc);
        }
        (protocol, bytes)
    }

    /// The IP packet.
    pub fn ip(&self, family: Family) -> Vec<u8> {
        let (protocol, transport) = self.transport(family);
        let header = match (family.ip(*self.from.ip()), family.ip(*self.to.ip())) {
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let padded = |next: IpNumber| [next.0, 0, 1, 4, 0, 0, 0, 0];
                let (next_header, extensions) = match self.extras {
                    Extras::None => (protocol, Vec::new()),
                    Extras::Harmless => (
                        IpNumber::IPV6_HEADER_HOP_BY_HOP,
                        [padded(IpNumber::IPV6_DESTINATION_OPTIONS), padded(protocol)].concat(),
                    ),
                    Extras::SourceRoute => {
                        (IpNumber::IPV6_ROUTE_HEADER, [&[protocol.0, 2, 0, 1, 0, 0, 0, 0], &to.octets()[..]].concat())
                    }
                };
                let header = Ipv6Header {
                    traffic_class: self.tos,
                    flow_label: 0xf10e.try_into().unwrap(),
                    payload_length: (extensions.len() + transport.len()).try_into().unwrap(),
                    next_header,
                    hop_limit: self.ttl,
                    source: from.octets(),
                    destination: to.octets(),
                };
                [&header.to_bytes()[..], &extensions].concat()
            }
            _ => {
                let mut header =
                    Ipv4Header::new(0, self.ttl, protocol, self.from.ip().octets(), self.to.ip().octets()).unwrap();
                let options: &[u8] = match self.extras {
                    Extras::None => &[],
                    // Router alert, which every fragment repeats, and record route, which only the first has.
                    Extras::Harmless => &[148, 4, 0, 0, 7, 7, 4, 0, 0, 0, 0, 1],
                    Extras::SourceRoute => &[1, 131, 7, 4, 10, 0, 0, 1],
                };
                header.options = options.try_into().unwrap();
                (header.dscp, header.ecn) = ((self.tos >> 2).try_into().unwrap(), (self.tos & 3).try_into().unwrap());
                (header.identification, header.dont_fragment) = (0x1d1d, !self.may_fragment);
                seal(header, transport.len())
            }
        };
        [header, transport].concat()
    }

    /// The Ethernet frame.
    pub fn frame(&self, family: Family) -> Vec<u8> {
        let ether_type = family.pick(EtherType::IPV4, EtherType::IPV6);
        let ethernet = Ethernet2Header { source: [6; 6], destination: [4; 6], ether_type };
        [&ethernet.to_bytes()[..], &self.ip(family)].concat()
    }

    /// The frame as a veth hands it over, with the checksum left for a NIC to finish.
    pub fn unfinished(&self, family: Family) -> Vec<u8> {
        let (mut frame, (protocol, transport)) = (self.frame(family), self.transport(family));
        let pseudo = pseudo_header(family.ip(*self.from.ip()), family.ip(*self.to.ip()), protocol, transport.len());
        let start = frame.len() - transport.len();
        match checksum_field(protocol) {
            Some(field) => frame[start..][field].copy_from_slice(&checksum(&[&pseudo]).map(|byte| !byte)),
            None => frame[start..][8..12].fill(0),
        }
        frame
    }

    /// Reads a whole packet, whose checksums must be right.
    #[track_caller]
    pub fn read(frame: &[u8]) -> Self {
        assert_eq!(checksums(frame), Some(Checksums::VALID), "{frame:02x?}");
        let ip = IpSlice::from_slice(&frame[ETHERNET..]).unwrap();
        let (family, bytes) = (family_of(frame), ip.payload().payload);
        let short = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let (kind, ports, header_len) = match ip.payload().ip_number {
            IpNumber::TCP => {
                let header = TcpHeader::from_slice(bytes).unwrap().0;
                let (seq, ack, options) = (header.sequence_number, header.acknowledgment_number, &header.options[..]);
                let kind = Kind::Tcp { flags: bytes[13], seq, ack, options: options.to_vec() };
                (kind, (header.source_port, header.destination_port), header.header_len())
            }
            IpNumber::UDP => (Kind::Udp, (short(0), short(2)), UdpHeader::LEN),
            IpNumber::SCTP => {
                use Chunk::*;
                let chunks = [Data, Init, InitAck, Abort, CookieEcho, ShutdownComplete];
                let chunk = chunks.into_iter().find(|&chunk| chunk as u8 == bytes[12]).unwrap();
                (Kind::Sctp { tag: u32::from(short(4)) << 16 | u32::from(short(6)), chunk }, (short(0), short(2)), 16)
            }
            IpNumber::ICMP | IpNumber::IPV6_ICMP if bytes[0] == family.pick(8, 128) => (Kind::Ping, (short(4), 0), 8),
            IpNumber::ICMP | IpNumber::IPV6_ICMP if bytes[0] == family.pick(0, 129) => (Kind::Pong, (0, short(4)), 8),
            IpNumber::ICMP | IpNumber::IPV6_ICMP => {
                use Problem::*;
                let problems =
                    [PortUnreachable, HostUnreachable, TimeExceeded, TooBig(short(6)), BadParameter, Redirect];
                let problem = problems.into_iter().find(|&problem| codes(problem, family) == bytes[..2]);
                (Kind::Error(problem.unwrap()), (0, 0), 8)
            }
            other => (Kind::Other(other.0), (0, 0), 0),
        };
        let (ttl, tos, may_fragment, has_extras) = match &ip {
            IpSlice::Ipv4(ip) => {
                let header = ip.header().to_header();
                let tos = header.dscp.value() << 2 | header.ecn.value();
                (header.time_to_live, tos, !header.dont_fragment, !header.options.is_empty())
            }
            IpSlice::Ipv6(ip) => {
                (ip.header().hop_limit(), ip.header().traffic_class(), false, !ip.extensions().is_empty())
            }
        };
        Self {
            from: At::new(family.narrow(ip.source_addr()), ports.0),
            to: At::new(family.narrow(ip.destination_addr()), ports.1),
            kind,
            data: bytes[header_len..].to_vec(),
            ttl,
            tos,
            may_fragment,
            extras: if has_extras { Extras::Harmless } else { Extras::None },
        }
    }
}

fn seal(mut header: Ipv4Header, payload_len: usize) -> Vec<u8> {
    header.set_payload_len(payload_len).unwrap();
    header.header_checksum = header.calc_header_checksum();
    header.to_bytes().to_vec()
}

pub fn family_of(frame: &[u8]) -> Family {
    if frame[12..ETHERNET] == EtherType::IPV6.0.to_be_bytes() { Family::V6 } else { Family::V4 }
}

/// Which of a packet's checksums are right. One that the packet does not have counts as right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checksums {
    pub header: bool,
    pub transport: bool,
}

impl Checksums {
    pub const VALID: Self = Self { header: true, transport: true };
}

/// `None` if the frame holds no whole IP packet.
pub fn checksums(frame: &[u8]) -> Option<Checksums> {
    let ip = IpSlice::from_slice(frame.get(ETHERNET..)?).ok().filter(|ip| !ip.is_fragmenting_payload())?;
    let (protocol, mut bytes) = (ip.payload().ip_number, ip.payload().payload);
    if protocol == IpNumber::UDP {
        bytes = bytes.get(..UdpHeader::from_slice(bytes).ok()?.0.length.into())?;
    }
    let pseudo = pseudo_header(ip.source_addr(), ip.destination_addr(), protocol, bytes.len());
    let transport = match checksum_field(protocol) {
        Some(field) => {
            bytes.get(field)? == [0; 2] && protocol == IpNumber::UDP || checksum(&[&pseudo, bytes]) == [0; 2]
        }
        None => protocol != IpNumber::SCTP || bytes.get(8..12)? == sctp_crc(bytes),
    };
    Some(Checksums { header: ip.ipv4().is_none_or(|ip| checksum(&[ip.header().slice()]) == [0; 2]), transport })
}

/// One fragment, taken apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub id: u32,
    pub offset: usize,
    pub more: bool,
    pub data: Vec<u8>,
    /// The Ethernet and IP headers that the whole packet has, but for their lengths.
    pub head: Vec<u8>,
}

impl Piece {
    /// Takes a fragment or a whole packet apart. In IPv6 the fragment header must come first.
    #[track_caller]
    pub fn read(frame: &[u8]) -> Self {
        let ip = &frame[ETHERNET..];
        if family_of(frame) == Family::V4 {
            let (header, data) = Ipv4Header::from_slice(ip).unwrap();
            assert_eq!((header.header_checksum, header.total_len.into()), (header.calc_header_checksum(), ip.len()));
            let (offset, head) = (header.fragment_offset.byte_offset().into(), &frame[..frame.len() - data.len()]);
            let (id, more) = (header.identification.into(), header.more_fragments);
            return Self { id, offset, more, data: data.to_vec(), head: head.to_vec() };
        }
        let (mut header, mut data) = Ipv6Header::from_slice(ip).unwrap();
        assert_eq!(usize::from(header.payload_length), data.len());
        let (mut id, mut offset, mut more) = (0, 0, false);
        if header.next_header == IpNumber::IPV6_FRAGMENTATION_HEADER {
            let fragment;
            (fragment, data) = Ipv6FragmentHeader::from_slice(data).unwrap();
            (id, more) = (fragment.identification, fragment.more_fragments);
            (offset, header.next_header) = (fragment.fragment_offset.byte_offset().into(), fragment.next_header);
        }
        Self { id, offset, more, data: data.to_vec(), head: [&frame[..ETHERNET], &header.to_bytes()].concat() }
    }

    /// The fragment that carries `range` of this whole packet's data.
    pub fn cut(&self, id: u32, range: Range<usize>) -> Self {
        let more = range.end < self.data.len();
        Self { id, offset: range.start, more, data: self.data[range].to_vec(), head: self.head.clone() }
    }

    pub fn frame(&self) -> Vec<u8> {
        let (ethernet, ip) = self.head.split_at(ETHERNET);
        let fragment_offset = IpFragOffset::try_new((self.offset / 8) as u16).unwrap();
        let is_fragment = self.more || self.offset != 0;
        let header = if family_of(ethernet) == Family::V4 {
            let mut header = Ipv4Header::from_slice(ip).unwrap().0;
            (header.identification, header.more_fragments) = (self.id as u16, self.more);
            seal(Ipv4Header { fragment_offset, ..header }, self.data.len())
        } else {
            let mut header = Ipv6Header::from_slice(ip).unwrap().0;
            let fragment = Ipv6FragmentHeader::new(header.next_header, fragment_offset, self.more, self.id).to_bytes();
            let fragment = if is_fragment { &fragment[..] } else { &[] };
            if is_fragment {
                header.next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
            }
            header.set_payload_length(fragment.len() + self.data.len()).unwrap();
            [&header.to_bytes(), fragment].concat()
        };
        [ethernet, &header, &self.data].concat()
    }
}

/// Splits a packet into fragments with `size` bytes of data.
pub fn split(frame: &[u8], id: u32, size: usize) -> Vec<Vec<u8>> {
    let whole = Piece::read(frame);
    let len = whole.data.len();
    (0..len).step_by(size).map(|start| whole.cut(id, start..len.min(start + size)).frame()).collect()
}

/// Joins the fragments of one packet, which must leave no gap.
#[track_caller]
pub fn join(fragments: &[Vec<u8>]) -> Vec<u8> {
    let mut pieces: Vec<_> = fragments.iter().map(|frame| Piece::read(frame)).collect();
    pieces.sort_by_key(|piece| piece.offset);
    let mut whole = Piece { data: Vec::new(), more: true, ..pieces[0].clone() };
    for piece in pieces {
        assert_eq!((piece.id, piece.offset, true), (whole.id, whole.data.len(), whole.more));
        whole.data.extend(piece.data);
        whole.more = piece.more;
    }
    assert!(!whole.more, "the last fragment is missing");
    whole.frame()
}
