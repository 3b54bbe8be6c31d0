//! `Plain::vet` and `Plain::is_unfinished` for four frames at once. A property test holds them equal.

use super::offsets::*;
use super::plain::Plain;
use super::rewrite::LEAST_TTL;
use crate::cpu::Quad;
use crate::hint::{expect, usually};

/// Four `WireTuple`s.
#[derive(Clone, Copy)]
pub(crate) struct WireTuples {
    pub addresses: [Quad; 4],
    pub ports: Quad,
}

/// The headers of four frames. Neighbouring fields come from the same loads, which the compiler then makes once.
#[derive(Clone, Copy)]
struct Heads<'f, const V6: bool, const TCP: bool>(Quad, [&'f [u8]; 4]);

impl<const V6: bool, const TCP: bool> Heads<'_, V6, TCP> {
    /// The word that holds offset `at`, and how far into it that is in bits. No field that is read spans two words.
    #[inline(always)]
    fn place(self, at: usize) -> (Quad, u64) {
        let start = match at.checked_sub(Plain::<V6, TCP>::ADDRESSES) {
            None => ETHER_TYPE - 2,
            Some(beyond) => (at - beyond % 16).min(Plain::<V6, TCP>::HEADERS_LEN - 16),
        };
        let Self(quad, [a, b, c, d]) = self;
        let [first, second] = quad.columns([get(a, start), get(b, start), get(c, start), get(d, start)]);
        (if at - start < 8 { first } else { second }, (at - start) as u64 % 8 * 8)
    }

    /// A little-endian field of `len` bytes.
    #[inline(always)]
    fn field(self, at: usize, len: u32) -> Quad {
        let (word, shift) = self.place(at);
        (word >> shift) & (u64::MAX >> (64 - 8 * len))
    }

    #[inline(always)]
    fn big_endian(self, at: usize) -> Quad {
        (self.field(at, 1) << 8) | self.field(at + 1, 1)
    }

    /// Zero where the frame has that part of the signature.
    #[inline(always)]
    fn lacks(self, (at, (mask, value)): (usize, (u32, u32))) -> Quad {
        let (word, shift) = self.place(at);
        (word & (u64::from(mask) << shift)) ^ (u64::from(value) << shift)
    }
}

#[inline(always)]
fn halves(word: Quad) -> Quad {
    (word >> 32) + (word & 0xffff_ffff)
}

impl<const V6: bool, const TCP: bool> Plain<V6, TCP> {
    /// The frames' tuples, if `vet` accepts them all and no checksum is unfinished.
    #[inline(always)]
    pub fn vet_four(zero: Quad, [a, b, c, d]: [&[u8]; 4]) -> Option<WireTuples> {
        let head = ..Self::HEADERS_LEN;
        let heads = [usually(a.get(head))?, usually(b.get(head))?, usually(c.get(head))?, usually(d.get(head))?];
        let (heads, at) = (Heads::<V6, TCP>(zero, heads), Self::ADDRESSES);
        let addresses = match heads.field(at, 8) {
            first if V6 => [first, heads.field(at + 8, 8), heads.field(at + 16, 8), heads.field(at + 24, 8)],
            only => [only, zero, zero, zero],
        };

        let lens = zero.of([a.len() as u64, b.len() as u64, c.len() as u64, d.len() as u64]);
        let payload = heads.big_endian(Self::LENGTH) - (Self::IP_LEN - Self::UNCOUNTED) as u64;
        let claimed = if TCP {
            (heads.field(Self::TRANSPORT + tcp::DATA_OFFSET, 1) >> 4) << 2
        } else {
            heads.big_endian(Self::TRANSPORT + udp::LENGTH)
        };
        // Each of these is negative if it has found a fault.
        let faults = (heads.field(Self::TTL, 1) - u64::from(LEAST_TTL))
            | (claimed - Self::TRANSPORT_LEN as u64)
            | (payload - claimed)
            | (lens - Self::TRANSPORT as u64 - payload);
        let fits = (heads.lacks(Self::SIGNATURE[0]) | heads.lacks(Self::SIGNATURE[1])).equals(0);

        let [a, b, c, d] = addresses;
        let pseudo = halves(a) + halves(b) + halves(c) + halves(d) + heads.field(Self::LENGTH, 2) + Self::PSEUDO_REST;
        let sum = pseudo + 0xffff - heads.field(Self::CHECKSUM, 2);
        let sum = (sum >> 16) + (sum & 0xffff);
        let is_unfinished = ((sum >> 16) + (sum & 0xffff)).equals(0xffff);

        expect((faults | is_unfinished | (fits ^ u64::MAX)).signs() == 0)?;
        Some(WireTuples { addresses, ports: heads.field(Self::TRANSPORT, 4) })
    }
}
