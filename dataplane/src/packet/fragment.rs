//! The headers of fragments: taking them off to join a datagram, and putting them on to split one.

use super::checksum;
use super::offsets::*;
use super::parse::{Fragment, Packet};

/// The part of a datagram's headers that every fragment repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stem {
    pub v6: bool,
    pub len: usize,
    /// IPv6: the last "next header" field in the stem.
    named_at: usize,
}

impl Stem {
    /// The stem of a packet that is whole.
    pub fn of_whole(packet: &Packet) -> Self {
        if packet.v6 {
            Self { v6: true, len: v6::LEN, named_at: v6::NEXT_HEADER }
        } else {
            Self { v6: false, len: packet.transport, named_at: 0 }
        }
    }

    pub fn of_fragment(packet: &Packet, fragment: &Fragment) -> Self {
        let len = usize::from(fragment.data).saturating_sub(if packet.v6 { v6::FRAGMENT_LEN } else { 0 });
        Self { v6: packet.v6, len, named_at: fragment.named_at.into() }
    }

    /// The length of a fragment's headers.
    pub fn fragment_len(self) -> usize {
        self.len + if self.v6 { v6::FRAGMENT_LEN } else { 0 }
    }

    /// Copies the Ethernet header and the stem from a first fragment, leaving the fragment header out.
    pub fn keep(self, first: &[u8], to: &mut [u8]) {
        copy(to, 0, part(first, 0, ETHERNET_LEN + self.len));
        if self.v6 {
            put(to, ETHERNET_LEN + self.named_at, [get8(first, ETHERNET_LEN + self.len)]);
        }
    }

    /// Makes a kept stem the header of the whole datagram. `false` if IP cannot say its length.
    pub fn join(self, ip: &mut [u8], data_len: usize, congested: bool) -> bool {
        let Ok(len) = u16::try_from(self.len + data_len - if self.v6 { v6::LEN } else { 0 }) else { return false };
        // RFC 3168 section 5.3: a congestion mark on any fragment must survive.
        if congested {
            put(ip, v4::TOS, [get8(ip, v4::TOS) | congestion_bits(self.v6)]);
        }
        if self.v6 {
            put16(ip, v6::PAYLOAD_LEN, len);
        } else {
            put16(ip, v4::TOTAL_LEN, len);
            put16(ip, v4::FRAGMENT, get16(ip, v4::FRAGMENT) & v4::DONT_FRAGMENT);
            checksum::fill(part_mut(ip, 0, self.len), v4::CHECKSUM, 0);
        }
        true
    }

    /// Builds in `to` the frame that carries `len` bytes of `datagram`'s data from `offset` on.
    pub fn split(self, datagram: &[u8], to: &mut [u8], id: u32, offset: usize, len: usize, more: bool) {
        let data = ETHERNET_LEN + self.len;
        copy(to, 0, part(datagram, 0, data));
        copy(to, ETHERNET_LEN + self.fragment_len(), part(datagram, data + offset, data + offset + len));
        let ip = part_mut(to, ETHERNET_LEN, usize::MAX);
        if self.v6 {
            put16(ip, v6::PAYLOAD_LEN, (self.fragment_len() - v6::LEN + len) as u16);
            put(ip, self.len, [get8(ip, self.named_at), 0]);
            put(ip, self.named_at, [v6::FRAGMENT]);
            put16(ip, self.len + v6::FRAGMENT_OFFSET, offset as u16 | u16::from(more));
            put(ip, self.len + v6::FRAGMENT_ID, id.to_be_bytes());
            return;
        }
        put16(ip, v4::TOTAL_LEN, (self.len + len) as u16);
        put16(ip, v4::ID, id as u16);
        let flags = get16(ip, v4::FRAGMENT) & v4::DONT_FRAGMENT | if more { v4::MORE_FRAGMENTS } else { 0 };
        put16(ip, v4::FRAGMENT, flags | (offset / 8) as u16);
        if offset != 0 {
            for (kind, at, len) in options(part(datagram, ETHERNET_LEN, data), v4::LEN, self.len) {
                if kind & v4::OPTION_COPIED == 0 {
                    part_mut(ip, at, at + len).fill(OPTION_NOP);
                }
            }
        }
        checksum::fill(part_mut(ip, 0, self.len), v4::CHECKSUM, 0);
    }
}

/// The ECN field within the header's second byte.
fn congestion_bits(v6: bool) -> u8 {
    if v6 { 0x30 } else { 0x03 }
}

pub(crate) fn is_congested(ip: &[u8], v6: bool) -> bool {
    get8(ip, v4::TOS) & congestion_bits(v6) == congestion_bits(v6)
}

/// Joining and splitting compute the header's checksum afresh, which must not launder a corrupt one.
pub(crate) fn header_is_intact(ip: &[u8], packet: &Packet) -> bool {
    packet.v6 || checksum::fold(checksum::sum(part(ip, 0, packet.transport))) == 0xffff
}

/// The id that a whole IPv4 packet's fragments would carry.
pub(crate) fn ipv4_id(ip: &[u8]) -> u32 {
    get16(ip, v4::ID).into()
}

/// Clears DF on a packet that the gateway splits on its sender's behalf.
pub(crate) fn allow_fragments(ip: &mut [u8], packet: &Packet) {
    if !packet.v6 {
        put16(ip, v4::FRAGMENT, 0);
    }
}

/// Copies a fragment's data to its place in `to`.
pub(crate) fn copy_data(ip: &[u8], packet: &Packet, fragment: &Fragment, to: &mut [u8]) {
    copy(to, fragment.offset.into(), part(ip, fragment.data.into(), packet.len));
}
