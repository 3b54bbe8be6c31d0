//! The parts of a packet that must come through as they were, and checksums in every state.

use super::*;

/// A first packet, and ordinary packets in both directions, twice: that is every path that a packet can take.
fn every_path(g: &mut Gateway, client: At, mut check: impl FnMut(&mut Gateway, Message)) {
    for first in openers(client, INGRESS_IP) {
        check(g, first.clone());
        let talk = g.establish(&first);
        [talk.up(), talk.down(), talk.up(), talk.down()].into_iter().for_each(|message| check(g, message.data(33)));
    }
}

/// Sends `frame`, and requires that it leaves as `message` would be built with its new addresses.
#[track_caller]
fn leaves_as(g: &mut Gateway, frame: &[u8], message: Message) {
    let outcome = g.send_frame(g.way_of(&message), frame);
    let out = outcome.forwarded();
    assert_eq!(outcome.frames[0][12..], message.between(out.from, out.to).ttl(63).frame(g.family)[12..]);
}

#[test]
fn dscp_ecn_flow_label_id_options_and_extension_headers_are_kept() {
    for (tos, extras) in [(0xb8, Extras::None), (0x03, Extras::None), (0xfd, Extras::Harmless)] {
        in_both_families(|g| {
            every_path(g, CLIENT, |g, message| {
                let message = Message { tos, extras, ..message };
                leaves_as(g, &message.frame(g.family), message);
            });
        });
    }
}

#[test]
fn ethernet_padding_is_neither_summed_nor_forwarded() {
    in_both_families(|g| {
        every_path(g, OFFICE, |g, message| {
            leaves_as(g, &[message.unfinished(g.family), vec![0xa5; 9]].concat(), message);
        });
    });
}

#[test]
fn an_unfinished_checksum_from_a_veth_is_finished() {
    for extras in [Extras::None, Extras::Harmless] {
        in_both_families(|g| {
            every_path(g, OFFICE, |g, message| {
                let message = message.extras(extras);
                leaves_as(g, &message.unfinished(g.family), message);
            });
        });
    }
}

#[test]
fn an_unfinished_checksum_is_finished_also_on_a_packet_that_is_handed_back() {
    in_both_families(|g| {
        for message in openers(OFFICE, port(OWN_LAN, 22)) {
            assert_eq!(g.send_frame(Way::In(LAN), &message.unfinished(g.family)).passed(), message);
        }
    });
}

#[test]
fn a_checksum_from_a_real_nic_is_never_finished() {
    in_both_families(|g| {
        every_path(g, CLIENT, |g, message| {
            let out = g.send_frame(g.way_of(&message), &message.unfinished(g.family)).frames.remove(0);
            assert_eq!(checksums(&out).unwrap().transport, message.from != CLIENT);
        });
    });
}

#[test]
fn a_corrupt_packet_leaves_corrupt_by_the_same_bit() {
    in_both_families(|g| {
        every_path(g, OFFICE, |g, message| {
            let mut frame = message.clone().data(8).frame(g.family);
            *frame.last_mut().unwrap() ^= 0x10;
            let mut out = g.send_frame(g.way_of(&message), &frame).frames.remove(0);
            assert!(!checksums(&out).unwrap().transport);
            *out.last_mut().unwrap() ^= 0x10;
            assert_eq!(checksums(&out), Some(Checksums::VALID));
        });
    });
}

#[test]
fn a_corrupt_ipv4_header_is_not_made_good_by_splitting_or_joining() {
    let mut g = Gateway::new(Family::V4, 16);
    let talk = g.establish(&udp(VPN, CLUSTER_IP));
    let big = talk.down().may_fragment().sized(g.family, 1500).frame(g.family);
    for mut frame in [split(&big, 1, 800).remove(0), big] {
        frame[ETHERNET + 1] ^= 0x10;
        g.send_frame(Way::In(PODS), &frame).dropped(DropReason::Malformed);
    }
}

#[test]
fn a_zero_udp_checksum_stays_zero_and_no_other_becomes_zero() {
    in_both_families(|g| {
        let field = ETHERNET + g.family.header_len() + 6..ETHERNET + g.family.header_len() + 8;
        let mut unchecked = udp(OFFICE, CLUSTER_IP).frame(g.family);
        unchecked[field.clone()].fill(0);
        for _ in 0..2 {
            assert_eq!(g.send_frame(Way::In(LAN), &unchecked).frames[0][field.clone()], [0, 0]);
        }

        // Data that equals the checksum without it makes the sum come out as zero.
        let talk = g.open(&udp(OFFICE, CLUSTER_IP));
        let blank = Message { data: vec![0, 0], ..talk.up() };
        let message = Message { data: talk.translated(&blank).frame(g.family)[field.clone()].to_vec(), ..blank };
        for frame in [message.frame(g.family), message.unfinished(g.family)] {
            assert_eq!(g.send_frame(Way::In(LAN), &frame).frames[0][field.clone()], [0xff, 0xff]);
        }
    });
}

#[test]
fn a_source_route_is_dropped() {
    in_both_families(|g| {
        every_path(g, CLIENT, |g, message| {
            g.send(&message.extras(Extras::SourceRoute)).dropped(DropReason::SourceRoute)
        });
    });
}

#[test]
fn a_packet_of_ours_that_is_cut_short_is_malformed() {
    in_both_families(|g| {
        every_path(g, CLIENT, |g, message| {
            let frame = message.frame(g.family);
            for len in ETHERNET + g.family.header_len() + 4..frame.len() {
                g.send_frame(g.way_of(&message), &frame[..len]).dropped(DropReason::Malformed);
            }
        });
    });
}

#[test]
fn any_chain_of_extension_headers_meets_the_rules() {
    const DESTINATION: u8 = 60;
    const AUTHENTICATION: u8 = 51;
    let mut g = Gateway::new(Family::V6, 16);
    g.edit(|service| service.access.deny = nets(&["198.18.0.0/16"]));
    for (client, expected) in [(CLIENT, Verdict::Forwarded), (REMOTE, Verdict::Dropped(DropReason::DenyRange))] {
        let mut frame = udp(client, EXTERNAL_IP).frame(g.family);
        let (next_header, payload_len, payload) = (ETHERNET + 6, ETHERNET + 5, ETHERNET + 40);
        for kind in [DESTINATION, AUTHENTICATION].repeat(10) {
            frame.splice(payload..payload, [frame[next_header], 0, 1, 4, 0, 0, 0, 0]);
            (frame[next_header], frame[payload_len]) = (kind, frame[payload_len] + 8);
            assert_eq!(g.send_frame(Way::In(WAN), &frame).verdict, expected);
        }
    }
}

#[test]
fn a_tagged_frame_and_one_that_is_not_ip_are_left_to_the_kernel() {
    in_both_families(|g| {
        let talk = g.establish(&udp(CLIENT, INGRESS_IP));
        let frame = talk.up().frame(g.family);
        let tagged = [&frame[..12], &[0x81, 0, 0, 7], &frame[12..]].concat();
        let arp = [&frame[..12], &[8, 6], &frame[14..]].concat();
        for frame in [tagged, arp] {
            let outcome = g.send_frame(Way::In(WAN), &frame);
            assert_eq!((outcome.verdict, &outcome.frames[0][12..]), (Verdict::Passed, &frame[12..]));
        }
    });
}
