//! A packet as tests speak of it: a template, and the few fields that differ from it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};

use ipnet::{IpNet, Ipv4Net};

/// An address and port in either family.
pub type At = SocketAddrV4;

pub const fn at([a, b, c, d]: [u8; 4], port: u16) -> At {
    At::new(Ipv4Addr::new(a, b, c, d), port)
}

/// The same address with another port.
pub const fn port(address: At, port: u16) -> At {
    At::new(*address.ip(), port)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    /// In IPv6 the four bytes stand in both halves, so that a slip in either half shows.
    pub fn ip(self, ip: Ipv4Addr) -> IpAddr {
        let bits = u128::from(ip.to_bits());
        match self {
            Self::V4 => ip.into(),
            Self::V6 if ip.is_unspecified() => Ipv6Addr::UNSPECIFIED.into(),
            Self::V6 if ip.is_multicast() || ip.is_broadcast() => Ipv6Addr::from_bits(0xff0e << 112 | bits).into(),
            Self::V6 => Ipv6Addr::from_bits(0x2001_0db8 << 96 | bits << 64 | bits).into(),
        }
    }

    pub fn socket(self, address: At) -> SocketAddr {
        SocketAddr::new(self.ip(*address.ip()), address.port())
    }

    pub fn net(self, prefix: &str) -> IpNet {
        let prefix: Ipv4Net = prefix.parse().unwrap();
        let wider = if prefix.prefix_len() == 0 { 0 } else { self.pick(0, 32) };
        IpNet::new(self.ip(prefix.addr()), prefix.prefix_len() + wider).unwrap()
    }

    /// The reverse of `ip`.
    pub fn narrow(self, ip: IpAddr) -> Ipv4Addr {
        let narrow = match ip {
            IpAddr::V4(ip) => ip,
            IpAddr::V6(ip) => Ipv4Addr::from_bits(ip.to_bits() as u32),
        };
        assert_eq!(self.ip(narrow), ip);
        narrow
    }

    pub fn header_len(self) -> usize {
        self.pick(20, 40)
    }
}

/// The prefixes in both families.
pub fn nets(prefixes: &[&str]) -> Vec<IpNet> {
    prefixes.iter().flat_map(|prefix| Family::BOTH.map(|family| family.net(prefix))).collect()
}

/// The addresses in both families.
pub fn ips(addresses: &[At]) -> Vec<IpAddr> {
    addresses.iter().flat_map(|address| Family::BOTH.map(|family| family.ip(*address.ip()))).collect()
}

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
pub const ECE: u8 = 0x40;
pub const CWR: u8 = 0x80;

/// The sequence numbers that the templates use.
pub const CLIENT_SEQ: u32 = 1_000_000;
pub const BACKEND_SEQ: u32 = 0xffff_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunk {
    Data = 0,
    Init = 1,
    InitAck = 2,
    Abort = 6,
    CookieEcho = 10,
    ShutdownComplete = 14,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    PortUnreachable,
    HostUnreachable,
    TimeExceeded,
    TooBig(u16),
    BadParameter,
    Redirect,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Tcp {
        flags: u8,
        seq: u32,
        ack: u32,
        options: Vec<u8>,
    },
    Udp,
    Sctp {
        tag: u32,
        chunk: Chunk,
    },
    /// The identifier is the source port.
    Ping,
    /// The identifier is the destination port.
    Pong,
    /// The data is the quote.
    Error(Problem),
    /// An IP protocol with no ports.
    Other(u8),
}

/// IPv4 options, or IPv6 extension headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extras {
    None,
    Harmless,
    SourceRoute,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub from: At,
    pub to: At,
    pub kind: Kind,
    pub data: Vec<u8>,
    pub ttl: u8,
    /// DSCP and ECN.
    pub tos: u8,
    /// DF is clear. IPv6 has no way to say so.
    pub may_fragment: bool,
    pub extras: Extras,
}

pub fn message(from: At, to: At, kind: Kind) -> Message {
    Message { from, to, kind, data: Vec::new(), ttl: 64, tos: 0, may_fragment: false, extras: Extras::None }
}

/// A segment from a client.
pub fn tcp(from: At, to: At, flags: u8) -> Message {
    let ack = if flags & ACK == 0 { 0 } else { BACKEND_SEQ };
    message(from, to, Kind::Tcp { flags, seq: CLIENT_SEQ, ack, options: Vec::new() })
}

pub fn syn(from: At, to: At) -> Message {
    tcp(from, to, SYN)
}

pub fn udp(from: At, to: At) -> Message {
    message(from, to, Kind::Udp).data(11)
}

pub fn sctp(from: At, to: At, chunk: Chunk, tag: u32) -> Message {
    message(from, to, Kind::Sctp { tag, chunk }).data(16)
}

pub fn ping(from: At, to: At) -> Message {
    message(from, port(to, 0), Kind::Ping).data(9)
}

pub fn pong(from: At, to: At) -> Message {
    message(port(from, 0), to, Kind::Pong).data(9)
}

/// A packet of a protocol that has no ports.
pub fn gre(from: At, to: At) -> Message {
    message(port(from, 0), port(to, 0), Kind::Other(47)).data(8)
}

/// The first packet of a conversation in each protocol that Services have.
pub fn openers(from: At, to: At) -> [Message; 3] {
    [syn(from, to), udp(from, to), sctp(from, to, Chunk::Init, 0)]
}

impl Message {
    /// Gives it `len` bytes in which no short run repeats.
    pub fn data(self, len: usize) -> Self {
        Self { data: (0..len).map(|n| (n * 7 + n / 251 + 1) as u8).collect(), ..self }
    }

    /// Gives it as much data as makes the IP packet `len` bytes long.
    pub fn sized(self, family: Family, len: usize) -> Self {
        let headers = self.clone().data(0).ip(family).len();
        self.data(len - headers)
    }

    pub fn ttl(self, ttl: u8) -> Self {
        Self { ttl, ..self }
    }

    pub fn may_fragment(self) -> Self {
        Self { may_fragment: true, ..self }
    }

    pub fn extras(self, extras: Extras) -> Self {
        Self { extras, ..self }
    }

    pub fn between(self, from: At, to: At) -> Self {
        Self { from, to, ..self }
    }

    fn segment(mut self, change: impl FnOnce(&mut u8, &mut u32, &mut u32, &mut Vec<u8>)) -> Self {
        let Kind::Tcp { flags, seq, ack, options } = &mut self.kind else { panic!("{self:?} is not TCP") };
        change(flags, seq, ack, options);
        self
    }

    pub fn flags(self, to: u8) -> Self {
        self.segment(|flags, _, _, _| *flags = to)
    }

    /// Moves the sequence number on.
    pub fn seq_plus(self, more: u32) -> Self {
        self.segment(|_, seq, _, _| *seq = seq.wrapping_add(more))
    }

    pub fn ack_plus(self, more: u32) -> Self {
        self.segment(|_, _, ack, _| *ack = ack.wrapping_add(more))
    }

    pub fn tcp_options(self, to: &[u8]) -> Self {
        self.segment(|_, _, _, options| *options = to.to_vec())
    }

    pub fn mss(self, mss: u16) -> Self {
        let [high, low] = mss.to_be_bytes();
        self.tcp_options(&[2, 4, high, low])
    }

    /// The ICMP error that `router` sends about this packet, with at most `quoted` bytes after its IP header.
    pub fn error(&self, family: Family, router: At, problem: Problem, quoted: usize) -> Self {
        let mut data = self.ip(family);
        data.truncate(family.header_len() + quoted);
        Self { data, ..message(port(router, 0), port(self.from, 0), Kind::Error(problem)) }
    }
}
