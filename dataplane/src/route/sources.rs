//! Chooses the address that a source is translated to on a link, as the kernel's masquerade does.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::address::Addr;

/// An address that sources may be translated to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SnatAddress {
    pub address: Addr,
    /// The host's sockets share its ports.
    pub is_local: bool,
}

/// A link's addresses of one family.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sources {
    pub addresses: Box<[SnatAddress]>,
    /// If each destination gets only one of them: how many leading bits of each are its subnet's.
    lengths: Box<[u32]>,
}

/// Linux's default policy table (RFC 6724 section 2.1): each of these prefixes has a label of its own.
const LABELLED: [(u32, u32); 6] =
    [(0x2001_0000, 32), (0x2001_0010, 28), (0x2002_0000, 16), (0x3ffe_0000, 16), (0xfc00_0000, 7), (0xfec0_0000, 10)];

fn label(address: Addr) -> Option<usize> {
    LABELLED.iter().position(|&(bits, length)| ((address.0 >> 96) as u32 ^ bits).leading_zeros() >= length)
}

impl Sources {
    /// Addresses that all serve every destination.
    pub fn all_of(addresses: &[IpAddr], is_local: impl Fn(&IpAddr) -> bool) -> Self {
        let addresses = addresses.iter().map(|ip| SnatAddress { address: (*ip).into(), is_local: is_local(ip) });
        Self { addresses: addresses.collect(), lengths: Box::default() }
    }

    /// Addresses among which the destination chooses. Of equals it gets the first.
    pub fn one_of(own: &[IpNet], is_local: impl Fn(&IpAddr) -> bool) -> Self {
        let length = |net: &IpNet| u128::BITS - u32::from(net.max_prefix_len() - net.prefix_len());
        let lengths = own.iter().map(length).filter(|_| own.len() > 1).collect();
        Self { lengths, ..Self::all_of(&Vec::from_iter(own.iter().map(IpNet::addr)), is_local) }
    }

    #[inline(always)]
    pub fn towards(&self, destination: Addr, gateway: Option<Addr>) -> &[SnatAddress] {
        if self.lengths.is_empty() { &self.addresses } else { self.best(destination, gateway) }
    }

    /// IPv4 takes one on the next hop's subnet. IPv6 takes one with the destination's label, and then the longest match.
    #[inline(never)]
    fn best(&self, destination: Addr, gateway: Option<Addr>) -> &[SnatAddress] {
        let shared = |own: Addr, other: Addr| (own.0 ^ other.0).leading_zeros();
        let score = |&(own, &length): &(&SnatAddress, &u32)| match own.address {
            own if own.is_v6() => (label(own) == label(destination), shared(own, destination).min(length)),
            own => (shared(own, gateway.unwrap_or(destination)) >= length, 0),
        };
        self.addresses
            .iter()
            .zip(&self.lengths)
            .rev()
            .max_by_key(score)
            .map_or(&[], |(own, _)| std::slice::from_ref(own))
    }
}
