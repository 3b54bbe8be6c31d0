//! Plain packets at fixed offsets: whole UDP datagrams and TCP segments right behind a bare IP header.
//! Property tests hold this equal to `parse` and `rewrite`.

use super::checksum;
use super::layout::*;
use super::parse::Tcp;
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
    #[inline(always)]
    pub fn between(old: &WireTuple, new: &WireTuple) -> Self {
        let ip = checksum::difference(old.address_sum(), new.address_sum());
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

    /// Whether the frame has this shape. Neighbouring fields are tested together, as little-endian words.
    #[inline(always)]
    pub fn fits(frame: &[u8]) -> bool {
        let Some(head) = frame.get(..Self::HEADERS_LEN) else { return false };
        let has = |at, mask: [u8; 4], value: [u8; 4]| {
            u32::from_le_bytes(get(head, at)) & u32::from_le_bytes(mask) == u32::from_le_bytes(value)
        };
        let protocol = Self::PROTOCOL.number(V6);
        if V6 {
            let [a, b] = ETHER_IPV6.to_be_bytes();
            has(ETHER_TYPE, [0xff, 0xff, 0xf0, 0], [a, b, 6 << 4, 0]) && get8(head, IP + v6::NEXT_HEADER) == protocol
        } else {
            let ([a, b], [c, d]) = (ETHER_IPV4.to_be_bytes(), (v4::MORE_FRAGMENTS | v4::OFFSET_MASK).to_be_bytes());
            has(ETHER_TYPE, [0xff, 0xff, 0xff, 0], [a, b, v4::PLAIN, 0])
                && has(IP + v4::FRAGMENT, [c, d, 0, 0xff], [0, 0, 0, protocol])
        }
    }

    /// The IP packet's length, if the frame, which `fits`, has sound lengths and a hop to spare.
    #[inline(always)]
    pub fn ip_len(frame: &[u8]) -> Option<usize> {
        let head = frame.get(..Self::HEADERS_LEN).filter(|head| get8(head, Self::TTL) > 1)?;
        let len = if V6 {
            v6::LEN + usize::from(get16(head, IP + v6::PAYLOAD_LEN))
        } else {
            get16(head, IP + v4::TOTAL_LEN).into()
        };
        if IP + len > frame.len() {
            return None;
        }
        let claimed = if TCP {
            usize::from(get8(head, Self::TRANSPORT + tcp::DATA_OFFSET) >> 4) * 4
        } else {
            usize::from(get16(head, Self::TRANSPORT + udp::LENGTH))
        };
        (claimed >= Self::TRANSPORT_LEN && Self::IP_LEN + claimed <= len).then_some(len)
    }

    /// Whether the packet neither opens nor ends anything.
    #[inline(always)]
    pub fn is_steady(frame: &[u8]) -> bool {
        const CONTROL: u8 = tcp::FLAG_ACK | tcp::FLAG_SYN | tcp::FLAG_FIN | tcp::FLAG_RST;
        !TCP || get8(frame, Self::TRANSPORT + tcp::FLAGS) & CONTROL == tcp::FLAG_ACK
    }

    #[inline(always)]
    pub fn tcp(frame: &[u8], ip_len: usize) -> Option<Tcp> {
        TCP.then(|| Tcp::read(part(frame, Self::TRANSPORT, IP + ip_len)))
    }

    #[inline(always)]
    pub fn clamp_mss(frame: &mut [u8], ip_len: usize, mtu: u16) {
        super::rewrite::clamp_segment(part_mut(frame, Self::TRANSPORT, IP + ip_len), V6, mtu);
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

    /// Computes the checksum afresh for a frame that was unfinished before it was translated.
    #[cold]
    #[inline(never)]
    pub fn finish_translated(frame: &mut [u8], ip_len: usize) {
        let Some(tuple) = Self::tuple(frame).filter(|_| TCP || checksum::read(frame, Self::CHECKSUM) != 0) else {
            return;
        };
        checksum::write(frame, Self::CHECKSUM, checksum::fold(Self::pseudo(&tuple, ip_len)));
        let segment = part_mut(frame, Self::TRANSPORT, IP + ip_len);
        super::rewrite::finish_sum(segment, Self::CHECKSUM - Self::TRANSPORT, !TCP);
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
