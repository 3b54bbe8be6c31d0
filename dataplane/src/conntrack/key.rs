//! The keyed hash of a tuple. The steering program computes the same function, so it uses no wide multiply.

use crate::address::{Addr, Tuple, mix};
use crate::cpu::Quad;
use crate::layout::{HASH_LAST_FACTOR, HASH_TAKEN};
use crate::packet::plain::WireTuple;
use crate::packet::plain_quad::WireTuples;
use crate::spec::Protocol;

/// The secret that keeps outsiders from aiming flows at one bucket, or guessing SNAT ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HashKey([u64; 8]);

impl HashKey {
    /// The key for replay and tests, whose results must repeat.
    pub fn fixed() -> Self {
        Self::new(std::array::from_fn(|n| mix(0x6361_7573_6577_6179 + n as u64)))
    }

    /// A key from random words.
    pub fn new(random: [u64; 8]) -> Self {
        Self(random.map(|word| word | 1))
    }

    pub fn words(&self) -> [u64; 8] {
        self.0
    }

    #[inline(always)]
    pub(crate) fn hash_wire(&self, tuple: &WireTuple, v6: bool, protocol: Protocol) -> u64 {
        let key = &self.0;
        let addresses = if v6 {
            // NH (RFC 4418 section 5.2.2) squeezes the four words into one.
            let pair = |(word, key): (&u64, &u64)| {
                u64::from((*word as u32).wrapping_add(*key as u32))
                    * u64::from(((word >> 32) as u32).wrapping_add((key >> 32) as u32))
            };
            tuple.addresses.iter().zip(key).map(pair).fold(0, u64::wrapping_add)
        } else {
            tuple.addresses[0]
        };
        let x = (addresses ^ key[4]).wrapping_mul(key[5]);
        let rest = u64::from(tuple.ports) | u64::from(protocol.number(v6)) << 32;
        let x = (x ^ x >> 32).wrapping_add(rest).wrapping_mul(key[6]);
        (x ^ x >> 32).wrapping_mul(HASH_LAST_FACTOR) | HASH_TAKEN
    }

    /// `hash_wire` of four tuples.
    #[inline(always)]
    pub(crate) fn hash_four(&self, tuples: &WireTuples, v6: bool, protocol: Protocol) -> Quad {
        let (key, [a, b, c, d]) = (&self.0, tuples.addresses);
        let addresses = if v6 { pair(a, key[0]) + pair(b, key[1]) + pair(c, key[2]) + pair(d, key[3]) } else { a };
        let x = (addresses ^ key[4]).times(key[5]);
        let x = ((x ^ x >> 32) + (tuples.ports | u64::from(protocol.number(v6)) << 32)).times(key[6]);
        return (x ^ x >> 32).times(HASH_LAST_FACTOR) | HASH_TAKEN;

        #[inline(always)]
        fn pair(word: Quad, key: u64) -> Quad {
            (word + key).times_low((word >> 32) + (key >> 32))
        }
    }

    #[inline(always)]
    pub(crate) fn hash(&self, tuple: &Tuple) -> u64 {
        self.hash_wire(&tuple.to_wire(), tuple.src.is_v6(), tuple.protocol)
    }

    /// A secret function of an address and a number, for uses that the steering program does not share.
    #[inline(always)]
    pub(crate) fn hash_address(&self, address: Addr, salt: u64) -> u64 {
        address.stable_hash(self.0[7] ^ salt)
    }
}

impl Tuple {
    #[inline(always)]
    pub(crate) fn to_wire(self) -> WireTuple {
        let (src, dst) = (self.src.0, self.dst.0);
        let addresses = if self.src.is_v6() {
            [(src >> 64) as u64, src as u64, (dst >> 64) as u64, dst as u64].map(u64::swap_bytes)
        } else {
            [(u64::from(src as u32) << 32 | u64::from(dst as u32)).swap_bytes(), 0, 0, 0]
        };
        WireTuple { addresses, ports: (u32::from(self.src_port) << 16 | u32::from(self.dst_port)).swap_bytes() }
    }

    #[inline(always)]
    pub(crate) fn from_wire(wire: &WireTuple, v6: bool, protocol: Protocol) -> Self {
        let [a, b, c, d] = wire.addresses.map(u64::swap_bytes);
        let wide = |high, low| Addr(u128::from(high) << 64 | u128::from(low));
        let (src, dst) = if v6 { (wide(a, b), wide(c, d)) } else { (Addr::v4((a >> 32) as u32), Addr::v4(a as u32)) };
        let ports = wire.ports.swap_bytes();
        Self { src, dst, src_port: (ports >> 16) as u16, dst_port: ports as u16, protocol }
    }
}
