//! Plain packets at fixed offsets: whole UDP datagrams and TCP segments right behind a bare IP header.
//! Property tests hold this equal to `parse` and `rewrite`.

use super::offsets::*;
use super::parse::Tcp;
use super::{checksum, rewrite};
use crate::hint::{expect, usually};
use crate::spec::Protocol;

const IP: usize = ETHERNET_LEN;

/// The addresses and ports of a packet as they lie in it, read as little-endian words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WireTuple {
    /// IPv4 uses only the first word.
    pub addresses: [u64; 4],
    pub ports: u32,
}

impl WireTuple {
    /// Equality word by word, in registers; the derived one goes through memory.
    #[inline(always)]
    pub fn same_as(&self, other: &Self) -> bool {
        let differences = self.addresses.iter().zip(&other.addresses).fold(0, |all, (a, b)| all | a ^ b);
        differences == 0 && self.ports == other.ports
    }

    #[inline(always)]
    pub fn reversed(&self, v6: bool) -> Self {
        let [a, b, c, d] = self.addresses;
        Self {
            addresses: if v6 { [c, d, a, b] } else { [a.rotate_left(32), 0, 0, 0] },
            ports: self.ports.rotate_left(16),
        }
    }

    #[inline(always)]
    fn address_sum(&self, v6: bool) -> u64 {
        let [a, b, c, d] = self.addresses;
        if v6 { [b, c, d].into_iter().fold(a, checksum::add_words) } else { a }
    }
}

/// What a translation adds to the sums behind a packet's checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Deltas {
    pub ip: u16,
    pub transport: u16,
}

impl Deltas {
    #[inline(always)]
    pub fn between(old: &WireTuple, new: &WireTuple, v6: bool) -> Self {
        let ip = checksum::difference(old.address_sum(v6), new.address_sum(v6));
        Self { ip, transport: checksum::add(ip, checksum::difference(old.ports.into(), new.ports.into())) }
    }
}

/// The four kinds of frame that may be plain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Other,
    Udp4,
    Tcp4,
    Udp6,
    Tcp6,
}

impl Shape {
    pub const COUNT: usize = 5;

    #[inline(always)]
    pub fn of(frame: &[u8]) -> Self {
        match () {
            () if Plain::<false, true>::fits(frame) => Self::Tcp4,
            () if Plain::<false, false>::fits(frame) => Self::Udp4,
            () if Plain::<true, true>::fits(frame) => Self::Tcp6,
            () if Plain::<true, false>::fits(frame) => Self::Udp6,
            () => Self::Other,
        }
    }

    #[inline(always)]
    pub fn is_v6(self) -> bool {
        matches!(self, Self::Udp6 | Self::Tcp6)
    }
}

/// Calls a function or a method with the `<V6, TCP>` of a shape, or gives `$other`.
macro_rules! by_shape {
    ($shape:expr, $($function:ident).+($($argument:expr),*), $other:expr) => {
        match $shape {
            Shape::Udp4 => $($function).+::<false, false>($($argument),*),
            Shape::Tcp4 => $($function).+::<false, true>($($argument),*),
            Shape::Udp6 => $($function).+::<true, false>($($argument),*),
            Shape::Tcp6 => $($function).+::<true, true>($($argument),*),
            Shape::Other => $other,
        }
    };
}
pub(crate) use by_shape;

/// The layout of one `Shape`.
pub(crate) struct Plain<const V6: bool, const TCP: bool>;

impl<const V6: bool, const TCP: bool> Plain<V6, TCP> {
    pub const PROTOCOL: Protocol = if TCP { Protocol::Tcp } else { Protocol::Udp };
    pub const SHAPE: Shape = match (V6, TCP) {
        (false, false) => Shape::Udp4,
        (false, true) => Shape::Tcp4,
        (true, false) => Shape::Udp6,
        (true, true) => Shape::Tcp6,
    };
    pub(super) const IP_LEN: usize = if V6 { v6::LEN } else { v4::LEN };
    pub(super) const TRANSPORT: usize = IP + Self::IP_LEN;
    pub(super) const TRANSPORT_LEN: usize = if TCP { tcp::LEN } else { udp::LEN };
    pub(super) const HEADERS_LEN: usize = Self::TRANSPORT + Self::TRANSPORT_LEN;
    pub(super) const ADDRESSES: usize = IP + if V6 { v6::SRC } else { v4::SRC };
    pub(super) const TTL: usize = IP + if V6 { v6::HOP_LIMIT } else { v4::TTL };
    pub(super) const CHECKSUM: usize = Self::TRANSPORT + if TCP { tcp::CHECKSUM } else { udp::CHECKSUM };
    /// The IP header's length field, and the bytes that it does not count.
    pub(super) const LENGTH: usize = IP + if V6 { v6::PAYLOAD_LEN } else { v4::TOTAL_LEN };
    pub(super) const UNCOUNTED: usize = if V6 { v6::LEN } else { 0 };
    /// What the pseudo-header sums to, besides the addresses and the length field as they lie in the packet.
    pub(super) const PSEUDO_REST: u64 =
        checksum::pseudo_tail(Self::PROTOCOL.number(V6), 0xffff - (Self::IP_LEN - Self::UNCOUNTED));
    /// What tells this shape: neighbouring fields as little-endian words, each with its offset, mask and value.
    pub(super) const SIGNATURE: [(usize, (u32, u32)); 2] = {
        const fn part_of(at: usize, mask: [u8; 4], value: [u8; 4]) -> (usize, (u32, u32)) {
            (at, (u32::from_le_bytes(mask), u32::from_le_bytes(value)))
        }
        let protocol = Self::PROTOCOL.number(V6);
        let [a, b] = if V6 { ETHER_IPV6 } else { ETHER_IPV4 }.to_be_bytes();
        let [c, d] = (v4::MORE_FRAGMENTS | v4::OFFSET_MASK).to_be_bytes();
        if V6 {
            [
                part_of(ETHER_TYPE, [0xff, 0xff, 0xf0, 0], [a, b, 6 << 4, 0]),
                part_of(IP + v6::NEXT_HEADER, [0xff, 0, 0, 0], [protocol, 0, 0, 0]),
            ]
        } else {
            [
                part_of(ETHER_TYPE, [0xff, 0xff, 0xff, 0], [a, b, v4::PLAIN, 0]),
                part_of(IP + v4::FRAGMENT, [c, d, 0, 0xff], [0, 0, 0, protocol]),
            ]
        }
    };

    /// The headers, as a slice whose length the compiler knows. A frame that is too short reads as zeros.
    #[inline(always)]
    fn head(frame: &[u8]) -> &[u8] {
        frame.get(..Self::HEADERS_LEN).unwrap_or(&[0; 128][..Self::HEADERS_LEN])
    }

    #[inline(always)]
    pub fn tuple(frame: &[u8]) -> Option<WireTuple> {
        let head = frame.get(..Self::HEADERS_LEN)?;
        let word = |n: usize| u64::from_le_bytes(get(head, Self::ADDRESSES + 8 * n));
        Some(WireTuple {
            addresses: if V6 { [word(0), word(1), word(2), word(3)] } else { [word(0), 0, 0, 0] },
            ports: u32::from_le_bytes(get(head, Self::TRANSPORT)),
        })
    }

    #[inline(always)]
    fn fits(frame: &[u8]) -> bool {
        let has = |(at, (mask, value))| u32::from_le_bytes(get(Self::head(frame), at)) & mask == value;
        has(Self::SIGNATURE[0]) && has(Self::SIGNATURE[1])
    }

    /// The length that the IP header gives its packet.
    #[inline(always)]
    pub fn ip_len(frame: &[u8]) -> usize {
        Self::UNCOUNTED + usize::from(get16(Self::head(frame), Self::LENGTH))
    }

    /// The tuple of a frame that has this shape, a hop to spare and sound lengths.
    #[inline(always)]
    pub fn vet(frame: &[u8]) -> Option<WireTuple> {
        let head = usually(frame.get(..Self::HEADERS_LEN))?;
        expect(Self::fits(head) && get8(head, Self::TTL) >= rewrite::LEAST_TTL)?;
        let claimed = if TCP {
            usize::from(get8(head, Self::TRANSPORT + tcp::DATA_OFFSET) >> 4) * 4
        } else {
            usize::from(get16(head, Self::TRANSPORT + udp::LENGTH))
        };
        // A length below its header's wraps round, and so fails as well.
        let beyond = Self::ip_len(head).wrapping_sub(Self::IP_LEN + Self::TRANSPORT_LEN);
        expect(beyond <= frame.len() - Self::HEADERS_LEN)?;
        expect(claimed.wrapping_sub(Self::TRANSPORT_LEN) <= beyond)?;
        Self::tuple(head)
    }

    /// Whether the packet neither opens nor ends anything.
    #[inline(always)]
    pub fn is_steady(frame: &[u8]) -> bool {
        const CONTROL: u8 = tcp::FLAG_ACK | tcp::FLAG_SYN | tcp::FLAG_FIN | tcp::FLAG_RST;
        !TCP || get8(Self::head(frame), Self::TRANSPORT + tcp::FLAGS) & CONTROL == tcp::FLAG_ACK
    }

    #[inline(always)]
    pub fn tcp(frame: &[u8], ip_len: usize) -> Option<Tcp> {
        TCP.then(|| Tcp::read(part(frame, Self::TRANSPORT, IP + ip_len)))
    }

    #[inline(always)]
    pub fn clamp_mss(frame: &mut [u8], ip_len: usize, mtu: u16) {
        rewrite::clamp_segment(part_mut(frame, Self::TRANSPORT, IP + ip_len), V6, mtu);
    }

    #[inline(always)]
    pub fn seq(frame: &[u8]) -> u32 {
        get32(Self::head(frame), Self::TRANSPORT + tcp::SEQ)
    }

    #[inline(always)]
    pub fn ack(frame: &[u8]) -> u32 {
        get32(Self::head(frame), Self::TRANSPORT + tcp::ACK)
    }

    /// Whether the sender of a frame with this tuple left the checksum to its NIC.
    #[inline(always)]
    pub fn is_unfinished(frame: &[u8], tuple: &WireTuple) -> bool {
        let head = Self::head(frame);
        let tail = u64::from(checksum::read(head, Self::LENGTH)) + Self::PSEUDO_REST;
        checksum::is_unfinished(checksum::read(head, Self::CHECKSUM), tuple.address_sum(V6), tail)
    }

    /// Finishes a checksum that `is_unfinished`.
    pub fn finish(frame: &mut [u8]) {
        let segment = part_mut(frame, Self::TRANSPORT, IP + Self::ip_len(frame));
        rewrite::finish_sum(segment, Self::CHECKSUM - Self::TRANSPORT, !TCP);
    }

    /// Gives the frame new MACs, addresses and ports, and takes one hop from it.
    #[inline(always)]
    pub fn translate(frame: &mut [u8], macs: [u8; 12], to: &WireTuple, deltas: Deltas) {
        let Some(head) = frame.get_mut(..Self::HEADERS_LEN) else { return };
        put(head, 0, macs);
        for (n, word) in to.addresses.iter().enumerate().take(if V6 { 4 } else { 1 }) {
            put(head, Self::ADDRESSES + 8 * n, word.to_le_bytes());
        }
        put(head, Self::TRANSPORT, to.ports.to_le_bytes());
        if !V6 {
            checksum::patch(head, IP + v4::CHECKSUM, deltas.ip);
        }
        rewrite::lower_ttl(rewrite::ip_of(head), V6);
        if TCP {
            checksum::patch(head, Self::CHECKSUM, deltas.transport);
        } else {
            checksum::patch_udp(head, Self::CHECKSUM, deltas.transport);
        }
    }
}
