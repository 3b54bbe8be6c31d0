//! The Internet checksum (RFC 1071, RFC 1624) and SCTP's CRC (RFC 9260).
//!
//! Sums are over little-endian words throughout: the result is the same bytes, and needs no swapping.

use super::offsets::{get, icmp, part, put, sctp};

/// Adds up `bytes` without folding. The result stays below 2^48 for any packet.
#[inline]
pub fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let whole: u64 = words.iter().map(|word| u64::from(u32::from_le_bytes(*word))).sum();
    whole + rest.iter().rev().fold(0, |tail, &byte| tail << 8 | u64::from(byte))
}

/// One's complement addition of whole words, which keeps their sum modulo 0xffff too.
#[inline(always)]
pub fn add_words(a: u64, b: u64) -> u64 {
    let (sum, carry) = a.overflowing_add(b);
    sum + u64::from(carry)
}

#[inline(always)]
pub fn fold(sum: u64) -> u16 {
    let (low, carry) = (sum as u32).overflowing_add((sum >> 32) as u32);
    let word = low + u32::from(carry);
    (word.wrapping_add(word.rotate_left(16)) >> 16) as u16
}

/// One's complement addition.
#[inline(always)]
pub fn add(a: u16, b: u16) -> u16 {
    let (sum, carry) = a.overflowing_add(b);
    sum + u16::from(carry)
}

/// What to add to a sum when data that summed to `old` comes to sum to `new`.
#[inline(always)]
pub fn difference(old: u64, new: u64) -> u16 {
    add(fold(new), !fold(old))
}

#[inline(always)]
pub fn read(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(get(bytes, at))
}

#[inline(always)]
pub fn write(bytes: &mut [u8], at: usize, value: u16) {
    put(bytes, at, value.to_le_bytes());
}

/// A checksum moved by `difference`, so that it stays exactly as right or as wrong as it was.
#[inline(always)]
pub fn moved(checksum: u16, difference: u16) -> u16 {
    let (rest, borrow) = checksum.overflowing_sub(difference);
    rest.wrapping_sub(borrow.into())
}

#[inline(always)]
pub fn patch(bytes: &mut [u8], at: usize, difference: u16) {
    write(bytes, at, moved(read(bytes, at), difference));
}

/// As `patch`, where zero means that there is no checksum (RFC 768). An addition never gives zero.
#[inline(always)]
pub fn patch_udp(bytes: &mut [u8], at: usize, difference: u16) {
    let old = read(bytes, at);
    if old != 0 {
        write(bytes, at, add(old, !difference));
    }
}

/// As `patch`, for an ICMP message. In IPv4 it can be all zeros, and then only one of the two zeros is right.
#[inline]
pub fn patch_icmp(message: &mut [u8], difference: u16) {
    patch(message, icmp::CHECKSUM, difference);
    if read(message, icmp::CHECKSUM) == 0 && sum(message) == 0 {
        write(message, icmp::CHECKSUM, 0xffff);
    }
}

#[inline(always)]
pub fn not_zero(checksum: u16) -> u16 {
    if checksum == 0 { 0xffff } else { checksum }
}

/// The part of the pseudo-header that is not addresses.
#[inline(always)]
pub const fn pseudo_tail(protocol: u8, len: usize) -> u64 {
    // Multiplying by 256 swaps the bytes of a one's complement word.
    (protocol as u64 + len as u64) << 8
}

/// Whether a checksum field holds only the pseudo-header's sum, as a sender leaves it for the NIC to finish.
#[inline(always)]
pub fn is_unfinished(field: u16, addresses: u64, tail: u64) -> bool {
    // A number is a multiple of 0xffff if multiplying it by the inverse of that gives a possible quotient.
    const INVERSE: u64 = 0x0001_0001_0001_0001_u64.wrapping_neg();
    add_words(addresses, tail + 0xffff - u64::from(field)).wrapping_mul(INVERSE) <= u64::MAX / 0xffff
}

/// Sets the checksum at `at` to cover `bytes` and `pseudo`.
#[inline]
pub fn fill(bytes: &mut [u8], at: usize, pseudo: u64) {
    write(bytes, at, 0);
    write(bytes, at, !fold(pseudo + sum(bytes)));
}

/// The CRC that an SCTP packet should carry, in the byte order in which it is stored.
pub fn sctp_crc(packet: &[u8]) -> u32 {
    let head = crc32c::crc32c(part(packet, 0, sctp::CHECKSUM));
    crc32c::crc32c_append(crc32c::crc32c_append(head, &[0; 4]), part(packet, sctp::LEN, packet.len()))
}
