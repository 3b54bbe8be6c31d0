//! Turning each link type's header into a plain Ethernet header.

use pcap_file::DataLink;

use super::CaptureError;

const MAC_BYTES: usize = 12;
const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_IPV6: u16 = 0x86dd;
/// 802.1Q, 802.1ad, and what stood for 802.1ad before it was a standard.
const ETHERTYPES_VLAN: [u16; 3] = [0x8100, 0x88a8, 0x9100];
/// Reserved by the IEEE; stands for a payload that is known only not to be IP.
const ETHERTYPE_UNKNOWN: u16 = 0xffff;

enum Link {
    Ethernet,
    /// Linux cooked capture: a header of this length, with an EtherType at this offset.
    Cooked {
        length: usize,
        ethertype_at: usize,
    },
    /// An address family in four bytes of either order.
    Loopback,
    RawIp,
}

fn link(link_type: u16) -> Result<Link, CaptureError> {
    Ok(match link_type {
        1 => Link::Ethernet,
        113 => Link::Cooked { length: 16, ethertype_at: 14 },
        276 => Link::Cooked { length: 20, ethertype_at: 0 },
        0 | 108 => Link::Loopback,
        // 12 and 14 are the values of DLT_RAW, which some writers put in place of LINKTYPE_RAW.
        12 | 14 | 101 | 228 | 229 => Link::RawIp,
        _ => return Err(CaptureError::LinkType(link_type)),
    })
}

pub(super) fn check(link_type: u16) -> Result<(), CaptureError> {
    link(link_type).map(drop)
}

/// The number of an unsupported link type, with its name if it has one.
pub(super) fn describe(link_type: u16) -> String {
    match DataLink::from(u32::from(link_type)) {
        DataLink::Unknown(_) => link_type.to_string(),
        name => format!("{link_type} ({name:?})"),
    }
}

/// Replaces `frame` with `data` as an untagged Ethernet frame. It is left empty if `data` ends within its link header.
pub(super) fn to_ethernet(link_type: u16, data: &[u8], frame: &mut Vec<u8>) -> Result<(), CaptureError> {
    frame.clear();
    let link = link(link_type)?;
    if let Some((ethertype, payload)) = split(&link, data) {
        frame.extend_from_slice(if matches!(link, Link::Ethernet) { &data[..MAC_BYTES] } else { &[0; MAC_BYTES] });
        frame.extend_from_slice(&ethertype.to_be_bytes());
        frame.extend_from_slice(payload);
    }
    Ok(())
}

fn split<'a>(link: &Link, data: &'a [u8]) -> Option<(u16, &'a [u8])> {
    let after = |data: &'a [u8], ethertype_at: usize, length: usize| {
        Some((u16::from_be_bytes(*data.get(ethertype_at..)?.first_chunk()?), data.get(length..)?))
    };
    let (mut ethertype, mut payload) = match *link {
        Link::Ethernet => after(data, MAC_BYTES, MAC_BYTES + 2)?,
        Link::Cooked { length, ethertype_at } => after(data, ethertype_at, length)?,
        Link::Loopback => {
            let (family, payload) = data.split_first_chunk()?;
            let ethertype = match u32::from_le_bytes(*family).min(u32::from_be_bytes(*family)) {
                2 => ETHERTYPE_IPV4,
                // AF_INET6 on Linux, Windows, NetBSD, FreeBSD and macOS.
                10 | 23 | 24 | 28 | 30 => ETHERTYPE_IPV6,
                _ => ETHERTYPE_UNKNOWN,
            };
            (ethertype, payload)
        }
        Link::RawIp => match data.first()? >> 4 {
            4 => (ETHERTYPE_IPV4, data),
            6 => (ETHERTYPE_IPV6, data),
            _ => (ETHERTYPE_UNKNOWN, data),
        },
    };
    while ETHERTYPES_VLAN.contains(&ethertype) {
        (ethertype, payload) = after(payload, 2, 4)?;
    }
    Some((ethertype, payload))
}
