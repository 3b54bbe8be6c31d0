//! Netlink messages of any shape, as a kernel newer than this code might send them.

use causeway_lab::damage::{Rng, try_inputs};

use super::netlink::{Netlink, messages, put};
use super::*;

/// The lengths of the fixed headers that the kinds of message begin with.
const HEADERS: [usize; 9] = [4, 8, 12, 12, 12, 16, 20, 72, 168];

/// Mostly the small numbers that kinds, families and lengths are.
fn bytes(len: usize, rng: &mut Rng) -> Vec<u8> {
    let any = rng.u8(..);
    (0..len).map(|_| [0, 0, 0, 0, 1, 2, 3, 6, 10, 32, 254, any][rng.usize(..12)]).collect()
}

pub(super) fn attributes(depth: u8, rng: &mut Rng) -> Vec<u8> {
    let attribute = |rng: &mut Rng| {
        let value = match rng.u8(..8) {
            0..2 if depth > 0 => attributes(depth - 1, rng),
            2 => ["veth\0", "immediate\0", "target\0", "meta\0", "bridge\0", "bpf\0"][rng.usize(..6)].into(),
            _ => bytes([0, 1, 2, 4, 4, 4, 6, 8, 16, 16, 18, 64][rng.usize(..12)], rng),
        };
        let kinds = if rng.bool() { 8 } else { 48 };
        put(rng.u16(..kinds), &value)
    };
    (0..rng.usize(..12)).flat_map(|_| attribute(rng)).collect()
}

#[test]
fn property_no_message_upsets_a_parser_or_the_mirror() {
    let (mut mirror, netlink, mut taken) = (Mirror::default(), Netlink::open(NETLINK_ROUTE).unwrap(), 0);
    let make = |rng: &mut Rng| {
        let mut message = [bytes(HEADERS[rng.usize(..HEADERS.len())], rng), attributes(3, rng)].concat();
        message[0] = [0, libc::AF_INET, libc::AF_INET6][rng.usize(..3)] as u8;
        message.truncate(if rng.u8(..8) == 0 { rng.usize(..message.len()) } else { usize::MAX });
        message
    };
    try_inputs(make, |payload| {
        let parsed = [
            neighbours::parse(payload).is_some(),
            conntrack::parse(payload).is_some(),
            rules::parse(payload).is_some(),
            sockets::parse(payload).is_some(),
            ipsec::parse(payload).is_some(),
            filters::parse_filter(payload).is_some(),
            links::parse_address(payload).is_some(),
            messages(payload).count() > 0,
        ];
        taken += parsed.into_iter().filter(|&it| it).count();
        let kinds = [libc::RTM_NEWROUTE, libc::RTM_NEWLINK, libc::RTM_NEWADDR, 80, 104];
        for kind in kinds.map(|new| new + u16::from(payload.len() % 5 == 0)) {
            mirror.apply(kind, [0, netlink_packet_core::NLM_F_REPLACE][payload.len() / 4 % 2], payload);
        }
        mirror.settle(&netlink).unwrap();
    });
    assert!(taken > 0 && !mirror.listing().is_empty());
    mirror.summary();
}
