//! Translation, clamping and finishing against packets built afresh.

use super::*;
use crate::packet::checksum;

fn translated(mut frame: Vec<u8>, from: At, to: At) -> Vec<u8> {
    let (family, packet) = (family_of(&frame), Packet::from_frame(&frame).unwrap());
    let to = Tuple::new(Protocol::Udp, family.socket(from), family.socket(to));
    rewrite::translate(rewrite::ip_of(&mut frame), &packet, &to);
    frame
}

/// Whether the frames differ only in how a checksum writes zero.
fn are_equivalent(a: &[u8], b: &[u8]) -> bool {
    let is_zero = |word: &[u8]| word == [0, 0] || word == [0xff, 0xff];
    a.len() == b.len() && a.chunks(2).zip(b.chunks(2)).all(|(a, b)| a == b || is_zero(a) && is_zero(b))
}

fn by_fixed_offsets<const V6: bool, const TCP: bool>(mut frame: Vec<u8>, to: &Tuple) -> Option<Vec<u8>> {
    let old = Plain::<V6, TCP>::vet(&frame)?;
    if Plain::<V6, TCP>::is_unfinished(&frame, &old) {
        Plain::<V6, TCP>::finish(&mut frame);
    }
    Plain::<V6, TCP>::translate(&mut frame, [9; 12], &to.to_wire(), Deltas::between(&old, &to.to_wire(), V6));
    Some(frame)
}

proptest! {
    #![proptest_config(Config { cases: cases().saturating_mul(4), ..seeded() })]

    #[test]
    fn property_the_sum_agrees_with_etherparse(bytes in prop::collection::vec(prop_oneof![any::<u8>(), Just(0xff)], 0..200)) {
        let theirs = etherparse::checksum::Sum16BitWords::new().add_slice(&bytes).ones_complement();
        prop_assert_eq!((!checksum::fold(checksum::sum(&bytes))).to_le_bytes(), theirs.to_ne_bytes());
    }

    #[test]
    fn property_a_translated_packet_equals_one_built_afresh(
        family in any_family(), message in any_message(), from in any_address(), to in any_address(),
    ) {
        let (from, to) = ends(&message.kind, from, to);
        let out = translated(message.frame(family), from, to);
        prop_assert_eq!(Message::read(&out), message.between(from, to));
    }

    #[test]
    fn property_valid_stays_valid_corrupt_stays_corrupt_and_there_and_back_is_the_identity(
        frame in any_frame(), from in any_address(), to in any_address(),
    ) {
        let Some(packet) = Packet::from_frame(&frame) else { return Ok(()) };
        let Some(tuple) = packet.tuple() else { return Ok(()) };
        let kind = match packet.body {
            Body::EchoReply(_) => Kind::Pong,
            Body::Ports(Protocol::Icmp, ..) => Kind::Ping,
            _ => Kind::Udp,
        };
        let (from, to) = ends(&kind, from, to);
        let mut out = translated(frame.clone(), from, to);
        if !packet.malformed {
            prop_assert_eq!(checksums(&out), checksums(&frame));
        }
        let there = Packet::from_frame(&out).unwrap();
        rewrite::translate(rewrite::ip_of(&mut out), &there, &tuple);
        prop_assert!(are_equivalent(&out, &frame), "{out:02x?}");
    }

    #[test]
    fn property_the_fast_rewrite_equals_the_general_one(
        family in any_family(), message in any_message(), unfinished: bool, damage in any_damage(),
        from in any_address(), to in any_address(),
    ) {
        let mut frame = damage.apply(if unfinished { message.unfinished(family) } else { message.frame(family) });
        let Some(packet) = Packet::from_frame(&frame) else { return Ok(()) };
        let to = Tuple::new(Protocol::Udp, family_of(&frame).socket(from), family_of(&frame).socket(to));
        let Some(fast) = by_shape!(Shape::of(&frame), by_fixed_offsets(frame.clone(), &to), None) else { return Ok(()) };
        rewrite::set_macs(&mut frame, [9; 12]);
        let ip = rewrite::ip_of(&mut frame);
        rewrite::finish_checksum(ip, &packet);
        rewrite::translate(ip, &packet, &to);
        rewrite::lower_ttl(ip, packet.v6);
        prop_assert_eq!(fast, frame);
    }

    #[test]
    fn property_finishing_completes_what_is_unfinished_and_leaves_the_rest(
        family in any_family(), message in any_message(), unfinished: bool,
    ) {
        let offloaded = unfinished && !matches!(message.kind, Kind::Ping | Kind::Pong);
        let mut frame = if offloaded { message.unfinished(family) } else { message.frame(family) };
        let packet = Packet::from_frame(&frame).unwrap();
        rewrite::finish_checksum(rewrite::ip_of(&mut frame), &packet);
        prop_assert_eq!(Message::read(&frame), message);
    }

    #[test]
    fn property_clamping_changes_at_most_one_option(family in any_family(), message in any_message(), mtu: u16) {
        let Kind::Tcp { options: before, .. } = &message.kind else { return Ok(()) };
        let mut frame = message.frame(family);
        let packet = Packet::from_frame(&frame).unwrap();
        rewrite::clamp_mss(rewrite::ip_of(&mut frame), &packet, mtu);
        let out = Message::read(&frame);
        let Kind::Tcp { options: after, .. } = &out.kind else { panic!("not TCP") };
        prop_assert!(after <= before && before.iter().zip(after).filter(|(a, b)| a != b).count() <= 2);
        prop_assert_eq!(out.tcp_options(before), message);
    }

    #[test]
    fn property_a_readdressed_error_equals_one_built_afresh(
        family in any_family(), message in any_message(), from in any_address(), to in any_address(),
    ) {
        let (from, to) = ends(&message.kind, from, to);
        let mut frame = message.error(family, message.to, Problem::TimeExceeded, 999).frame(family);
        crate::readdress(&mut frame, family.socket(to), family.socket(from));
        let (out, expected) = (Message::read(&frame), message.between(from, to).error(family, to, Problem::TimeExceeded, 999));
        prop_assert!((out.from, out.to) == (expected.from, expected.to) && are_equivalent(&out.data, &expected.data));
    }
}
