//! Reads the `ip rule`s. The attributes are `linux/fib_rules.h`'s.

use causeway_dataplane::spec::{Ports, Rest, RuleAction, RuleSpec, Selector};
use ipnet::IpNet;
use netlink_packet_core::Emitable;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::rule::{self, RuleFlags, RuleHeader, RuleMessage};

use super::error::Refusal;
use super::netlink::{FAMILIES, Netlink, Request, address, attribute, attributes, number, text};

const DST: u16 = 1;
const SRC: u16 = 2;
const IIFNAME: u16 = 3;
const GOTO: u16 = 4;
const PRIORITY: u16 = 6;
const FWMARK: u16 = 10;
const REALM: u16 = 11;
const SUPPRESS_IFGROUP: u16 = 13;
const SUPPRESS_PREFIXLEN: u16 = 14;
const TABLE: u16 = 15;
const FWMASK: u16 = 16;
const OIFNAME: u16 = 17;
const PAD: u16 = 18;
const L3MDEV: u16 = 19;
const UID_RANGE: u16 = 20;
const MADE_BY: u16 = 21;
const IP_PROTO: u16 = 22;
const SPORT_RANGE: u16 = 23;
const DPORT_RANGE: u16 = 24;
const SPORT_MASK: u16 = 28;
const DPORT_MASK: u16 = 29;

/// Each rule of both families in the kernel's order, with the group of links that it suppresses.
pub(super) fn read(netlink: &Netlink) -> Result<Vec<(RuleSpec, Option<u32>)>, Refusal> {
    netlink.dump(Request::new(libc::RTM_GETRULE, 0, &RuleMessage::default()), parse)
}

pub(super) fn parse(payload: &[u8]) -> Option<(RuleSpec, Option<u32>)> {
    let header = RuleHeader::parse(payload).ok().filter(|header| FAMILIES.contains(&header.family))?;
    let all = &payload[header.buffer_len()..];
    let get = |kind| attribute(all, kind);
    let prefix = |kind, length| IpNet::new(get(kind).and_then(address)?, length).ok();
    let half = |bytes: &[u8]| bytes.first_chunk().copied().map(u16::from_ne_bytes);
    let ports = |range, mask| {
        let (first, last, mask) =
            (half(get(range)?)?, half(get(range)?.get(2..)?)?, get(mask).and_then(half).unwrap_or(!0));
        Some(Ports { range: first & mask..=last & mask, mask })
    };
    let met = |kind| match kind {
        OIFNAME => Rest::Never,
        // A forwarded packet counts as root's.
        UID_RANGE if get(UID_RANGE).and_then(number) != Some(0) => Rest::Never,
        DST | SRC | IIFNAME | GOTO | PRIORITY | FWMARK | REALM | SUPPRESS_IFGROUP | SUPPRESS_PREFIXLEN | TABLE
        | FWMASK | PAD | L3MDEV | UID_RANGE | MADE_BY | IP_PROTO | SPORT_RANGE | DPORT_RANGE | SPORT_MASK
        | DPORT_MASK => Rest::Always,
        _ => Rest::Perhaps,
    };
    let by_tos = if header.tos == 0 { Rest::Always } else { Rest::Perhaps };
    let spec = RuleSpec {
        ipv6: header.family == AddressFamily::Inet6,
        priority: get(PRIORITY).and_then(number).unwrap_or(0),
        selector: Selector {
            source: prefix(SRC, header.src_len),
            destination: prefix(DST, header.dst_len),
            protocol: get(IP_PROTO).and_then(<[u8]>::first).copied(),
            ports: [ports(SPORT_RANGE, SPORT_MASK), ports(DPORT_RANGE, DPORT_MASK)],
        },
        link: get(IIFNAME).map(text),
        mark: get(FWMARK).and_then(number).unwrap_or(0),
        mark_mask: get(FWMASK).and_then(number).unwrap_or(0),
        rest: attributes(all).map(|attribute| met(attribute.kind())).fold(by_tos, Rest::max),
        is_inverted: header.flags.contains(RuleFlags::Invert),
        action: match header.action {
            rule::RuleAction::ToTable if get(L3MDEV) == Some(&[1]) => RuleAction::LookupVrf,
            rule::RuleAction::ToTable => RuleAction::Lookup(get(TABLE).and_then(number).unwrap_or(header.table.into())),
            rule::RuleAction::Goto => RuleAction::Goto(get(GOTO).and_then(number)?),
            rule::RuleAction::Nop => RuleAction::Nothing,
            _ => RuleAction::Refuse,
        },
        suppressed_length: get(SUPPRESS_PREFIXLEN)
            .and_then(number)
            .filter(|&it| it != u32::MAX)
            .map(|it| it.min(128) as u8),
        suppressed_links: Vec::new(),
    };
    Some((spec, get(SUPPRESS_IFGROUP).and_then(number)))
}
