//! Reads ARP requests and neighbour solicitations, and writes their answers (RFC 826, RFC 4861).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use causeway_dataplane::spec::Mac;
use etherparse::icmpv6::NeighborAdvertisementHeader;
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, EtherType, Ethernet2Header, Icmpv6Type, NetSlice, PacketBuilder, SlicedPacket,
    TransportSlice,
};

const BROADCAST: Mac = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const ALL_NODES_MAC: Mac = [0x33, 0x33, 0, 0, 0, 1];
/// Shows that a packet has crossed no router.
const ON_LINK_HOP_LIMIT: u8 = 255;
/// The type and length of the option that carries the target's MAC.
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

/// A neighbour's question: who has `target`?
pub(super) enum Solicitation {
    Arp { from: Mac, sender: Ipv4Addr, target: Ipv4Addr },
    Ndp { from: Mac, sender: Ipv6Addr, target: Ipv6Addr },
}

impl Solicitation {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (ethernet, _) = Ethernet2Header::from_slice(frame).ok()?;
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        match (packet.net?, packet.transport) {
            (NetSlice::Arp(arp), _) => {
                let arp = arp.to_packet().try_eth_ipv4().ok()?;
                let (sender, target) = (arp.sender_ipv4_addr(), arp.target_ipv4_addr());
                // A request for the sender's own address is another gateway taking over, and is not to be contested.
                let asks = arp.operation == ArpOperation::REQUEST && sender != target;
                asks.then_some(Self::Arp { from: arp.sender_mac, sender, target })
            }
            (NetSlice::Ipv6(ip), Some(TransportSlice::Icmpv6(icmp))) => {
                let ip = ip.header();
                // RFC 4861 section 7.1.1.
                let valid = icmp.icmp_type() == Icmpv6Type::NeighborSolicitation
                    && ip.hop_limit() == ON_LINK_HOP_LIMIT
                    && icmp.is_checksum_valid(ip.source(), ip.destination());
                let target = Ipv6Addr::from(*icmp.payload().first_chunk::<16>()?);
                valid.then_some(Self::Ndp { from: ethernet.source, sender: ip.source_addr(), target })
            }
            _ => None,
        }
    }

    pub fn target(&self) -> IpAddr {
        match *self {
            Self::Arp { target, .. } => target.into(),
            Self::Ndp { target, .. } => target.into(),
        }
    }

    /// The frame that says that `mac` has the target.
    pub fn answer(&self, mac: Mac) -> Vec<u8> {
        match *self {
            Self::Arp { from, sender, target } => arp(ArpOperation::REPLY, (mac, target), (from, sender)),
            // One who is checking that the address is free has none to be answered at (RFC 4861 section 7.2.4).
            Self::Ndp { sender, target, .. } if sender.is_unspecified() => announcement(mac, target.into()),
            Self::Ndp { from, sender, target } => advertisement((mac, target), (from, sender)),
        }
    }
}

/// The frame that tells the whole link that `mac` has `address`.
pub(super) fn announcement(mac: Mac, address: IpAddr) -> Vec<u8> {
    match address {
        // A request rather than a reply, as RFC 5227 section 3 explains.
        IpAddr::V4(address) => arp(ArpOperation::REQUEST, (mac, address), (Mac::default(), address)),
        IpAddr::V6(address) => advertisement((mac, address), (ALL_NODES_MAC, ALL_NODES)),
    }
}

/// The multicast group in which neighbours ask for `address` (RFC 4291 section 2.7.1).
pub(super) fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0) | (address & Ipv6Addr::from_bits(0xff_ffff))
}

fn arp(
    operation: ArpOperation,
    (sender_mac, sender): (Mac, Ipv4Addr),
    (target_mac, target): (Mac, Ipv4Addr),
) -> Vec<u8> {
    let destination = if operation == ArpOperation::REQUEST { BROADCAST } else { target_mac };
    let ethernet = Ethernet2Header { source: sender_mac, destination, ether_type: EtherType::ARP };
    let (sender_ipv4, target_ipv4) = (sender.octets(), target.octets());
    let arp = ArpEthIpv4Packet { operation, sender_mac, sender_ipv4, target_mac, target_ipv4 };
    [&ethernet.to_bytes()[..], &arp.to_bytes()].concat()
}

fn advertisement((mac, target): (Mac, Ipv6Addr), (to_mac, to): (Mac, Ipv6Addr)) -> Vec<u8> {
    let flags = NeighborAdvertisementHeader { router: false, solicited: !to.is_multicast(), r#override: true };
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac, to_mac)
        .ipv6(target.octets(), to.octets(), ON_LINK_HOP_LIMIT)
        .icmpv6(Icmpv6Type::NeighborAdvertisement(flags))
        .write(&mut frame, &[&target.octets()[..], &TARGET_MAC_OPTION, &mac].concat())
        .expect("a short packet fits its length field, and a vector takes every write");
    frame
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn property_a_damaged_solicitation_is_ignored_or_gets_an_answer_that_asks_nothing() {
        let (mac, [sender, target]) = ([2, 0, 0, 0, 0, 1], [1, 2].map(|n| Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, n)));
        let (mut ndp, headers) = (Vec::new(), etherparse::PacketBuilder::ethernet2(mac, ALL_NODES_MAC));
        let headers =
            headers.ipv6(sender.octets(), target.octets(), ON_LINK_HOP_LIMIT).icmpv6(Icmpv6Type::NeighborSolicitation);
        headers.write(&mut ndp, &target.octets()).unwrap();
        let request = arp(ArpOperation::REQUEST, (mac, [10, 0, 0, 1].into()), (Mac::default(), [10, 0, 0, 2].into()));
        causeway_lab::damage::try_damaged(&[ndp, request], |frame| {
            let answer = Solicitation::parse(frame).map(|it| it.answer(mac));
            answer.inspect(|answer| assert!(Solicitation::parse(answer).is_none())).is_some()
        });
    }
}
