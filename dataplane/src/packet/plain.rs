//! Plain packets at fixed offsets: whole UDP datagrams and TCP segments that only acknowledge or carry data, with no
//! IP options and hops to spare. Property tests hold this equal to `parse` and `rewrite`.

use super::checksum;
use super::layout::*;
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
    pub fn address_sum(&self) -> u64 {
        self.addresses.iter().map(|&word| checksum::halves(word)).sum()
    }
}

/// What a translation adds to the sums behind a packet's checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Deltas {
    pub ip: u16,
    pub transport: u16,
}

impl Deltas {
    #[inline]
    pub fn between(old: &WireTuple, new: &WireTuple) -> Self {
        let ip = checksum::difference(old.address_sum(), new.address_sum());
        Self { ip, transport: checksum::add(ip, checksum::difference(old.ports.into(), new.ports.into())) }
    }
}

/// The four kinds of frame that may be plain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Udp4,
    Tcp4,
    Udp6,
    Tcp6,
    Other,
}

impl Shape {
    #[inline(always)]
    pub fn of(frame: &[u8]) -> Self {
        let Some(head) = frame.first_chunk::<{ IP + v4::LEN + udp::LEN }>() else { return Self::Other };
        match get16(head, ETHER_TYPE) {
            ETHER_IPV4 if get8(head, IP + v4::PROTOCOL) == number::UDP => Self::Udp4,
            ETHER_IPV4 if get8(head, IP + v4::PROTOCOL) == number::TCP => Self::Tcp4,
            ETHER_IPV6 if get8(head, IP + v6::NEXT_HEADER) == number::UDP => Self::Udp6,
            ETHER_IPV6 if get8(head, IP + v6::NEXT_HEADER) == number::TCP => Self::Tcp6,
            _ => Self::Other,
        }
    }
}

/// The layout of one `Shape`.
pub(crate) struct Plain<const V6: bool, const TCP: bool>;

impl<const V6: bool, const TCP: bool> Plain<V6, TCP> {
    pub const PROTOCOL: Protocol = if TCP { Protocol::Tcp } else { Protocol::Udp };
    const IP_LEN: usize = if V6 { v6::LEN } else { v4::LEN };
    const TRANSPORT: usize = IP + Self::IP_LEN;
    const TRANSPORT_LEN: usize = if TCP { tcp::LEN } else { udp::LEN };
    const HEADERS_LEN: usize = Self::TRANSPORT + Self::TRANSPORT_LEN;
    const ADDRESSES: usize = IP + if V6 { v6::SRC } else { v4::SRC };
    const TTL: usize = IP + if V6 { v6::HOP_LIMIT } else { v4::TTL };
    const CHECKSUM: usize = Self::TRANSPORT + if TCP { tcp::CHECKSUM } else { udp::CHECKSUM };

    #[inline(always)]
    pub fn tuple(frame: &[u8]) -> Option<WireTuple> {
        let head = frame.get(..Self::HEADERS_LEN)?;
        let word = |n: usize| u64::from_le_bytes(get(head, Self::ADDRESSES + 8 * n));
        Some(WireTuple {
            addresses: if V6 { [word(0), word(1), word(2), word(3)] } else { [word(0), 0, 0, 0] },
            ports: u32::from_le_bytes(get(head, Self::TRANSPORT)),
        })
    }

    /// The IP packet's length, if the frame is plain.
    #[inline(always)]
    pub fn ip_len(frame: &[u8]) -> Option<usize> {
        let head = frame.get(..Self::HEADERS_LEN)?;
        let (ip_is_plain, len) = if V6 {
            (get8(head, IP) >> 4 == 6, v6::LEN + usize::from(get16(head, IP + v6::PAYLOAD_LEN)))
        } else {
            let whole = get16(head, IP + v4::FRAGMENT) & (v4::MORE_FRAGMENTS | v4::OFFSET_MASK) == 0;
            (get8(head, IP) == v4::PLAIN && whole, usize::from(get16(head, IP + v4::TOTAL_LEN)))
        };
        let (steady, claimed) = if TCP {
            let control = tcp::FLAG_ACK | tcp::FLAG_SYN | tcp::FLAG_FIN | tcp::FLAG_RST;
            let steady = get8(head, Self::TRANSPORT + tcp::FLAGS) & control == tcp::FLAG_ACK;
            (steady, usize::from(get8(head, Self::TRANSPORT + tcp::DATA_OFFSET) >> 4) * 4)
        } else {
            (true, usize::from(get16(head, Self::TRANSPORT + udp::LENGTH)))
        };
        let fits = claimed >= Self::TRANSPORT_LEN && Self::IP_LEN + claimed <= len && IP + len <= frame.len();
        (ip_is_plain && steady && fits && get8(head, Self::TTL) > 1).then_some(len)
    }

    #[inline(always)]
    pub fn seq(frame: &[u8]) -> u32 {
        get32(frame, Self::TRANSPORT + tcp::SEQ)
    }

    #[inline(always)]
    fn pseudo(tuple: &WireTuple, ip_len: usize) -> u64 {
        tuple.address_sum() + checksum::pseudo_tail(Self::PROTOCOL.number(V6), ip_len - Self::IP_LEN)
    }

    #[inline(always)]
    pub fn is_unfinished(frame: &[u8], tuple: &WireTuple, ip_len: usize) -> bool {
        checksum::is_unfinished(checksum::read(frame, Self::CHECKSUM), Self::pseudo(tuple, ip_len))
    }

    /// Finishes the checksum of a frame for which `is_unfinished` holds.
    #[inline(never)]
    pub fn finish(frame: &mut [u8], ip_len: usize) {
        super::rewrite::finish_sum(
            part_mut(frame, Self::TRANSPORT, IP + ip_len),
            Self::CHECKSUM - Self::TRANSPORT,
            !TCP,
        );
    }

    /// Gives the frame new MACs, addresses and ports, and takes one hop from it.
    #[inline(always)]
    pub fn translate(frame: &mut [u8], macs: [u8; 12], to: &WireTuple, deltas: Deltas) {
        let Some(head) = frame.get_mut(..Self::HEADERS_LEN) else { return };
        put(head, 0, macs);
        put(head, Self::TTL, [get8(head, Self::TTL).wrapping_sub(1)]);
        for (n, word) in to.addresses.iter().enumerate().take(if V6 { 4 } else { 1 }) {
            put(head, Self::ADDRESSES + 8 * n, word.to_le_bytes());
        }
        put(head, Self::TRANSPORT, to.ports.to_le_bytes());
        if !V6 {
            checksum::patch(head, IP + v4::CHECKSUM, checksum::add(deltas.ip, super::rewrite::ONE_HOP_LESS));
        }
        if TCP {
            checksum::patch(head, Self::CHECKSUM, deltas.transport);
        } else {
            checksum::patch_udp(head, Self::CHECKSUM, deltas.transport);
        }
    }
}
