//! What a NIC would have done to a captured packet before it reached the wire: segmentation, and checksums.

use std::net::IpAddr;

use causeway_dataplane::ETHERNET_LEN;
use etherparse::checksum::Sum16BitWords;
use etherparse::{IpHeaders, IpNumber, LaxIpSlice, LenSource, TcpHeader};

/// That of an interface whose MTU is not given, and of the host itself.
pub(super) const DEFAULT_MTU: usize = 1500;

const TCP_CHECKSUM: usize = 16;
const UDP_CHECKSUM: usize = 6;
const ICMP_CHECKSUM: usize = 2;
const SCTP_CHECKSUM: usize = 8;

/// The segments of a TCP packet that is longer than `mtu`, or `None` for any other frame.
pub(super) fn segments(frame: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
    let (ethernet, packet) = frame.split_at_checked(ETHERNET_LEN).filter(|(_, packet)| packet.len() > mtu)?;
    // The lax parser takes the frame's length where the header gives none, as BIG TCP and some drivers' TSO do.
    let (mut ip, transport, error) = IpHeaders::from_slice_lax(packet).ok()?;
    if error.is_some() || transport.incomplete || transport.fragmented || transport.ip_number != IpNumber::TCP {
        return None;
    }
    if let (IpHeaders::Ipv6(_, extensions), LenSource::Slice) = (&mut ip, transport.len_source) {
        // It holds only the jumbogram's length.
        extensions.hop_by_hop_options = None;
        ip.set_next_headers(IpNumber::TCP);
    }
    let (whole, data) = TcpHeader::from_slice(transport.payload).ok()?;
    let room = mtu.checked_sub(ip.header_len() + whole.header_len()).filter(|room| (1..data.len()).contains(room))?;

    let segment = |(index, chunk): (usize, &[u8])| {
        let (is_first, is_last) = (index == 0, index * room + chunk.len() == data.len());
        let tcp = TcpHeader {
            sequence_number: whole
                .sequence_number
                .wrapping_add((index * room) as u32 + u32::from(whole.syn && !is_first)),
            syn: whole.syn && is_first,
            cwr: whole.cwr && is_first,
            psh: whole.psh && is_last,
            fin: whole.fin && is_last,
            ..whole.clone()
        };
        let mut frame = ethernet.to_vec();
        ip.set_payload_len(tcp.header_len() + chunk.len()).ok()?;
        ip.write(&mut frame).ok()?;
        frame.extend(tcp.to_bytes().iter().chain(chunk));
        fill_checksum(&mut frame);
        if let IpHeaders::Ipv4(header, _) = &mut ip {
            header.identification = header.identification.wrapping_add(1);
        }
        Some(frame)
    };
    data.chunks(room).enumerate().map(segment).collect()
}

/// Makes the transport checksum right for the frame as it is, such as one whose snapped bytes have become zeros.
pub(super) fn fill_checksum(frame: &mut [u8]) -> Option<()> {
    let packet = frame.get_mut(ETHERNET_LEN..)?;
    let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
    let is_fragment = ip.is_fragmenting_payload();
    let starts_ipv4_datagram = ip.ipv4().is_some_and(|ip| ip.header().fragments_offset().value() == 0);
    let (number, transport) = (ip.payload_ip_number(), ip.payload().payload);
    let pseudo_header = [ip.source_addr(), ip.destination_addr()]
        .into_iter()
        .fold(Sum16BitWords::new(), |sum, address| match address {
            IpAddr::V4(address) => sum.add_slice(&address.octets()),
            IpAddr::V6(address) => sum.add_slice(&address.octets()),
        })
        .add_2bytes([0, number.0])
        .add_slice(&(transport.len() as u32).to_be_bytes());
    let (start, length) = (transport.as_ptr().addr().checked_sub(packet.as_ptr().addr())?, transport.len());
    let transport = packet.get_mut(start..start + length)?;
    let (at, sum) = match number {
        // One fragment cannot give its datagram's sum, but UDP over IPv4 may go without.
        IpNumber::UDP if is_fragment && starts_ipv4_datagram => {
            return transport.get_mut(UDP_CHECKSUM..UDP_CHECKSUM + 2).map(|checksum| checksum.fill(0));
        }
        _ if is_fragment => return None,
        IpNumber::TCP => (TCP_CHECKSUM, pseudo_header),
        IpNumber::UDP => (UDP_CHECKSUM, pseudo_header),
        IpNumber::ICMP => (ICMP_CHECKSUM, Sum16BitWords::new()),
        IpNumber::IPV6_ICMP => (ICMP_CHECKSUM, pseudo_header),
        // Zero marks a CRC as unfinished, and the pipeline finishes it.
        IpNumber::SCTP => return transport.get_mut(SCTP_CHECKSUM..SCTP_CHECKSUM + 4).map(|crc| crc.fill(0)),
        _ => return None,
    };
    transport.get_mut(at..at + 2)?.fill(0);
    let sum = sum.add_slice(transport);
    let checksum = if number == IpNumber::UDP { sum.to_ones_complement_with_no_zero() } else { sum.ones_complement() };
    transport[at..at + 2].copy_from_slice(&checksum.to_ne_bytes());
    Some(())
}
