//! Changes a parsed packet in place. Every change keeps a valid checksum valid and a corrupt one corrupt.

use super::checksum::{self, difference, sum};
use super::offsets::*;
use super::parse::{Body, Packet};
use crate::address::{Addr, Tuple};
use crate::spec::Protocol;

/// The smallest TTL that leaves a hop to spend (RFC 1812 section 5.3.1).
pub(crate) const LEAST_TTL: u8 = 2;

#[inline]
fn address_sum(ip: &[u8], v6: bool) -> u64 {
    if v6 { sum(&get::<32>(ip, v6::SRC)) } else { sum(&get::<8>(ip, v4::SRC)) }
}

#[inline]
pub(super) fn pseudo_sum(ip: &[u8], v6: bool, protocol: u8, len: usize) -> u64 {
    address_sum(ip, v6) + checksum::pseudo_tail(protocol, len)
}

/// Finishes a checksum whose field holds the pseudo-header's sum.
#[inline]
pub(super) fn finish_sum(segment: &mut [u8], at: usize, is_udp: bool) {
    if !is_udp || checksum::read(segment, at) != 0 {
        let finished = !checksum::fold(sum(segment));
        checksum::write(segment, at, if is_udp { checksum::not_zero(finished) } else { finished });
    }
}

/// Does what the sender left to its NIC, if it did. Only for packets from a virtual device.
#[inline]
pub(crate) fn finish_checksum(ip: &mut [u8], packet: &Packet) {
    let Body::Ports(protocol, ..) = packet.body else { return };
    if packet.fragment.is_some() || packet.malformed {
        return;
    }
    let pseudo = pseudo_sum(ip, packet.v6, packet.protocol, packet.len - packet.transport);
    let segment = part_mut(ip, packet.transport, packet.len);
    let at = match protocol {
        Protocol::Tcp => tcp::CHECKSUM,
        Protocol::Udp => udp::CHECKSUM,
        Protocol::Sctp if get32(segment, sctp::CHECKSUM) == 0 => {
            return put(segment, sctp::CHECKSUM, checksum::sctp_crc(segment).to_le_bytes());
        }
        Protocol::Sctp | Protocol::Icmp | Protocol::Other => return,
    };
    if checksum::is_unfinished(checksum::read(segment, at), pseudo, 0) {
        finish_sum(segment, at, protocol == Protocol::Udp);
    }
}

/// Writes the addresses, and returns what that added to the pseudo-header's sum.
#[inline]
pub(super) fn set_addresses(ip: &mut [u8], v6: bool, src: Addr, dst: Addr) -> u16 {
    let old = address_sum(ip, v6);
    if v6 {
        put(ip, v6::SRC, src.0.to_be_bytes());
        put(ip, v6::DST, dst.0.to_be_bytes());
    } else {
        put(ip, v4::SRC, (u64::from(src.0 as u32) << 32 | u64::from(dst.0 as u32)).to_be_bytes());
    }
    let added = difference(old, address_sum(ip, v6));
    if !v6 {
        checksum::patch(ip, v4::CHECKSUM, added);
    }
    added
}

/// Gives the packet the addresses and ports of `to`.
#[inline]
pub(crate) fn translate(ip: &mut [u8], packet: &Packet, to: &Tuple) {
    let pseudo = set_addresses(ip, packet.v6, to.src, to.dst);
    let segment = part_mut(ip, packet.transport, packet.len);
    let set_ports = |segment: &mut [u8]| {
        let old = sum(&get::<PORTS_LEN>(segment, SRC_PORT));
        let ports = (u32::from(to.src_port) << 16 | u32::from(to.dst_port)).to_be_bytes();
        put(segment, SRC_PORT, ports);
        checksum::add(pseudo, difference(old, sum(&ports)))
    };
    match packet.body {
        Body::Ports(Protocol::Tcp, ..) => {
            let added = set_ports(segment);
            checksum::patch(segment, tcp::CHECKSUM, added);
        }
        Body::Ports(Protocol::Udp, ..) => {
            let added = set_ports(segment);
            checksum::patch_udp(segment, udp::CHECKSUM, added);
        }
        Body::Ports(Protocol::Sctp, ..) => {
            let error = u32::from_le_bytes(get(segment, sctp::CHECKSUM)) ^ checksum::sctp_crc(segment);
            set_ports(segment);
            put(segment, sctp::CHECKSUM, (checksum::sctp_crc(segment) ^ error).to_le_bytes());
        }
        Body::Ports(Protocol::Icmp, ..) | Body::EchoReply(_) => {
            let old = sum(&get::<2>(segment, icmp::ID));
            put16(segment, icmp::ID, to.src_port | to.dst_port);
            let added = difference(old, sum(&get::<2>(segment, icmp::ID)));
            checksum::patch_icmp(segment, if packet.v6 { checksum::add(added, pseudo) } else { added });
        }
        Body::Ports(Protocol::Other, ..) | Body::IcmpError | Body::Other => {}
    }
}

/// Sends an ICMP error from `src` to the sender of `quoted_as`, and makes its quote read as `quoted_as`.
pub(crate) fn translate_error(ip: &mut [u8], error: &Packet, quoted: &Packet, src: Addr, quoted_as: &Tuple) {
    let pseudo = set_addresses(ip, error.v6, src, quoted_as.src);
    let message = part_mut(ip, error.transport, error.len);
    let quote = part_mut(message, icmp::LEN, usize::MAX);
    let old = sum(quote);
    translate(quote, quoted, quoted_as);
    let added = difference(old, sum(quote));
    checksum::patch(message, icmp::CHECKSUM, if error.v6 { checksum::add(added, pseudo) } else { added });
}

/// Takes one hop from a packet that has at least `LEAST_TTL`.
#[inline(always)]
pub(crate) fn lower_ttl(ip: &mut [u8], v6: bool) {
    /// What that adds to the IPv4 header's sum.
    const ONE_HOP_LESS: u16 = !1;
    let at = if v6 { v6::HOP_LIMIT } else { v4::TTL };
    put(ip, at, [get8(ip, at).wrapping_sub(1)]);
    if !v6 {
        checksum::patch(ip, v4::CHECKSUM, ONE_HOP_LESS);
    }
}

/// Lowers a SYN's MSS option so that the peer's segments fit `mtu`.
pub(crate) fn clamp_mss(ip: &mut [u8], packet: &Packet, mtu: u16) {
    clamp_segment(part_mut(ip, packet.transport, packet.len), packet.v6, mtu);
}

#[inline]
pub(super) fn clamp_segment(segment: &mut [u8], v6: bool, mtu: u16) {
    let most = mtu.saturating_sub((if v6 { v6::LEN } else { v4::LEN } + tcp::LEN) as u16);
    let header = usize::from(get8(segment, tcp::DATA_OFFSET) >> 4) * 4;
    let option = options(segment, tcp::LEN, header).find(|&(kind, _, len)| kind == tcp::OPTION_MSS && len == 4);
    if let Some((_, at, _)) = option
        && get16(segment, at + 2) > most
    {
        // Summing all the options copes with one that starts on an odd byte.
        let old = sum(part(segment, tcp::LEN, header));
        put16(segment, at + 2, most);
        let added = difference(old, sum(part(segment, tcp::LEN, header)));
        checksum::patch(segment, tcp::CHECKSUM, added);
    }
}

/// Writes both MACs, or the label that stands in for them.
#[inline]
pub(crate) fn set_macs(frame: &mut [u8], macs: [u8; 12]) {
    put(frame, 0, macs);
}

/// The IP packet in a frame.
#[inline(always)]
pub(crate) fn ip_of(frame: &mut [u8]) -> &mut [u8] {
    part_mut(frame, ETHERNET_LEN, usize::MAX)
}
