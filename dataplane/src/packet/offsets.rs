//! Field offsets and protocol numbers, and accessors that cannot panic.

use crate::spec::Protocol;

/// The length of the Ethernet header that every frame starts with.
pub const ETHERNET_LEN: usize = 14;
pub const ETHER_TYPE: usize = 12;
pub const ETHER_IPV4: u16 = 0x0800;
pub const ETHER_IPV6: u16 = 0x86dd;

pub mod v4 {
    pub const LEN: usize = 20;
    pub const TOS: usize = 1;
    pub const TOTAL_LEN: usize = 2;
    pub const ID: usize = 4;
    pub const FRAGMENT: usize = 6;
    pub const TTL: usize = 8;
    pub const PROTOCOL: usize = 9;
    pub const CHECKSUM: usize = 10;
    pub const SRC: usize = 12;
    pub const DST: usize = 16;
    /// Version 4 with no options.
    pub const PLAIN: u8 = 0x45;
    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const MORE_FRAGMENTS: u16 = 0x2000;
    pub const OFFSET_MASK: u16 = 0x1fff;
    pub const OPTION_COPIED: u8 = 0x80;
    pub const LOOSE_ROUTE: u8 = 131;
    pub const STRICT_ROUTE: u8 = 137;
}

pub mod v6 {
    pub const LEN: usize = 40;
    pub const PAYLOAD_LEN: usize = 4;
    pub const NEXT_HEADER: usize = 6;
    pub const HOP_LIMIT: usize = 7;
    pub const SRC: usize = 8;
    pub const DST: usize = 24;
    pub const HOP_BY_HOP: u8 = 0;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const AUTHENTICATION: u8 = 51;
    pub const DESTINATION: u8 = 60;
    pub const SEGMENTS_LEFT: usize = 3;
    pub const FRAGMENT_LEN: usize = 8;
    pub const FRAGMENT_OFFSET: usize = 2;
    pub const FRAGMENT_ID: usize = 4;
}

pub mod number {
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;
    pub const SCTP: u8 = 132;
}

pub const SRC_PORT: usize = 0;
pub const DST_PORT: usize = 2;
pub const PORTS_LEN: usize = 4;

pub mod tcp {
    pub const LEN: usize = 20;
    pub const SEQ: usize = 4;
    pub const ACK: usize = 8;
    pub const DATA_OFFSET: usize = 12;
    pub const FLAGS: usize = 13;
    pub const CHECKSUM: usize = 16;
    pub const FLAG_FIN: u8 = 0x01;
    pub const FLAG_SYN: u8 = 0x02;
    pub const FLAG_RST: u8 = 0x04;
    pub const FLAG_ACK: u8 = 0x10;
    pub const OPTION_MSS: u8 = 2;
}

pub mod udp {
    pub const LEN: usize = 8;
    pub const LENGTH: usize = 4;
    pub const CHECKSUM: usize = 6;
}

pub mod sctp {
    pub const LEN: usize = 12;
    pub const TAG: usize = 4;
    pub const CHECKSUM: usize = 8;
    pub const INIT: u8 = 1;
    pub const ABORT: u8 = 6;
    pub const SHUTDOWN_COMPLETE: u8 = 14;
}

pub mod icmp {
    pub const LEN: usize = 8;
    pub const CODE: usize = 1;
    pub const CHECKSUM: usize = 2;
    pub const ID: usize = 4;
    /// The word after the checksum, which holds the MTU in "too big".
    pub const REST: usize = 4;

    pub const fn echo_request(v6: bool) -> u8 {
        if v6 { 128 } else { 8 }
    }

    pub const fn echo_reply(v6: bool) -> u8 {
        if v6 { 129 } else { 0 }
    }

    /// Unreachable, too big, time exceeded and parameter problem. Redirects concern one link and are never relayed.
    pub const fn is_error(v6: bool, kind: u8) -> bool {
        if v6 { matches!(kind, 1..=4) } else { matches!(kind, 3 | 11 | 12) }
    }
}

impl Protocol {
    /// Its number in an IP header of the given family.
    pub const fn number(self, v6: bool) -> u8 {
        match self {
            Self::Tcp => number::TCP,
            Self::Udp => number::UDP,
            Self::Sctp => number::SCTP,
            Self::Icmp if v6 => number::ICMPV6,
            Self::Icmp => number::ICMP,
            Self::Other => crate::layout::PORTLESS,
        }
    }
}

/// The bytes at `at`, or zeros if they are not all there.
#[inline(always)]
pub fn get<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

/// Writes `value` at `at`, unless it does not fit: a quoted packet may end anywhere.
#[inline(always)]
pub fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    if let Some(field) = bytes.get_mut(at..).and_then(<[u8]>::first_chunk_mut) {
        *field = value;
    }
}

#[inline(always)]
pub fn get8(bytes: &[u8], at: usize) -> u8 {
    u8::from_be_bytes(get(bytes, at))
}

#[inline(always)]
pub fn get16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(get(bytes, at))
}

#[inline(always)]
pub fn get32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(get(bytes, at))
}

#[inline(always)]
pub fn put16(bytes: &mut [u8], at: usize, value: u16) {
    put(bytes, at, value.to_be_bytes());
}

/// The part of `from..to` that exists.
#[inline(always)]
pub fn part(bytes: &[u8], from: usize, to: usize) -> &[u8] {
    bytes.get(from..to.min(bytes.len())).unwrap_or_default()
}

#[inline(always)]
pub fn part_mut(bytes: &mut [u8], from: usize, to: usize) -> &mut [u8] {
    let to = to.min(bytes.len());
    bytes.get_mut(from..to).unwrap_or_default()
}

/// Copies as much of `from` as fits to `at`.
pub fn copy(to: &mut [u8], at: usize, from: &[u8]) {
    let to = part_mut(to, at, at + from.len());
    to.copy_from_slice(part(from, 0, to.len()));
}

/// Walks IPv4 or TCP options in `from..to`, giving each one's kind, offset and length. Stops at a broken one.
pub fn options(bytes: &[u8], from: usize, to: usize) -> impl Iterator<Item = (u8, usize, usize)> {
    const END: u8 = 0;
    let mut at = from;
    std::iter::from_fn(move || {
        let kind = get8(bytes, at);
        let len = if kind == OPTION_NOP { 1 } else { usize::from(get8(bytes, at + 1)).max(2) };
        let start = at;
        at += len;
        (kind != END && at <= to).then_some((kind, start, len))
    })
}

pub const OPTION_NOP: u8 = 1;
