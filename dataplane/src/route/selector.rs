//! What routing rules and IPsec policies know of a packet, and how they match it.

use ipnet::IpNet;

use super::LinkId;
use crate::address::{Addr, Tuple};
use crate::spec::{Ports, Protocol, Selector};

/// A packet, as far as its route may depend on it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Key {
    pub src: Addr,
    pub dst: Addr,
    pub protocol: u8,
    pub ports: [u16; 2],
    /// The link that it comes in on.
    pub from: LinkId,
    pub mark: u32,
}

impl Key {
    #[inline(always)]
    pub fn new(tuple: &Tuple, from: LinkId) -> Self {
        let ports = if tuple.protocol.has_ports() { [tuple.src_port, tuple.dst_port] } else { [0; 2] };
        let protocol = if tuple.protocol == Protocol::Other {
            tuple.src_port as u8
        } else {
            tuple.protocol.number(tuple.src.is_v6())
        };
        Self { src: tuple.src, dst: tuple.dst, protocol, ports, from, mark: 0 }
    }

    pub fn marked(self, mark: u32) -> Self {
        Self { mark, ..self }
    }

    /// What the host asks before it has chosen a source.
    #[inline(always)]
    pub fn towards(dst: Addr) -> Self {
        Self { src: dst.unspecified(), dst, protocol: 0, ports: [0; 2], from: LinkId::HOST, mark: 0 }
    }
}

/// The addresses of one family that share some leading bits.
#[derive(Clone, Copy, Debug, Default)]
struct Net {
    bits: u128,
    mask: u128,
}

impl Net {
    fn new(prefix: IpNet) -> Self {
        let mask = u128::MAX.unbounded_shl((prefix.max_prefix_len() - prefix.prefix_len()).into());
        Self { bits: Addr::from(prefix.addr()).0 & mask, mask }
    }

    #[inline(always)]
    fn holds(&self, address: Addr) -> bool {
        address.0 & self.mask == self.bits
    }
}

/// A `Selector`, compiled. It does not tell the families apart.
#[derive(Clone, Debug)]
pub(super) struct Matcher {
    source: Net,
    destination: Net,
    protocol: Option<u8>,
    ports: [Option<Ports>; 2],
}

impl Matcher {
    pub fn new(Selector { source, destination, protocol, ports }: &Selector) -> Self {
        let [source, destination] = [source, destination].map(|prefix| prefix.map(Net::new).unwrap_or_default());
        Self { source, destination, protocol: *protocol, ports: ports.clone() }
    }

    #[inline]
    pub fn matches(&self, key: &Key) -> bool {
        let admits =
            |(ports, port): (&Option<Ports>, u16)| ports.as_ref().is_none_or(|it| it.range.contains(&(port & it.mask)));
        self.destination.holds(key.dst)
            && self.source.holds(key.src)
            && self.protocol.is_none_or(|protocol| protocol == key.protocol)
            && self.ports.iter().zip(key.ports).all(admits)
    }
}
