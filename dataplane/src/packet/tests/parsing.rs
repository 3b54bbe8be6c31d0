//! Both parsers against `etherparse`.

use etherparse::{IpNumber, NetSlice, SlicedPacket, TransportSlice};

use super::*;
use crate::HashKey;
use crate::cpu::Cpu;

/// The tuple and length of a TCP or UDP packet that `etherparse` finds no fault with, and whether it is plain.
fn by_etherparse(frame: &[u8]) -> Option<(Tuple, usize, bool)> {
    let sliced = SlicedPacket::from_ethernet(frame).ok().filter(|sliced| sliced.link_exts.is_empty())?;
    let (src, dst, len, ttl, bare) = match sliced.net? {
        // An authentication header forbids translation, so the gateway does not look behind one.
        NetSlice::Ipv4(ip) if ip.extensions().is_empty() => {
            let header = ip.header();
            let (src, dst) = (header.source_addr().into(), header.destination_addr().into());
            (src, dst, header.total_len().into(), header.ttl(), header.options().is_empty())
        }
        NetSlice::Ipv6(ip) => {
            let header = ip.header();
            let (src, dst) = (header.source_addr(), header.destination_addr());
            let is_authenticated = (ip.extensions().clone().into_iter())
                .any(|extension| matches!(extension, etherparse::Ipv6ExtensionSlice::Authentication(_)));
            // A length of zero stands for a jumbogram.
            if is_authenticated
                || header.payload_length() == 0
                || src.to_ipv4_mapped().or(dst.to_ipv4_mapped()).is_some()
            {
                return None;
            }
            let len = 40 + usize::from(header.payload_length());
            (src.into(), dst.into(), len, header.hop_limit(), ip.extensions().is_empty())
        }
        _ => return None,
    };
    let (protocol, ports, steady) = match sliced.transport? {
        TransportSlice::Udp(udp) if udp.length() != 0 => {
            (Protocol::Udp, [udp.source_port(), udp.destination_port()], true)
        }
        TransportSlice::Tcp(tcp) => {
            let steady = tcp.ack() && !(tcp.syn() || tcp.fin() || tcp.rst());
            (Protocol::Tcp, [tcp.source_port(), tcp.destination_port()], steady)
        }
        _ => return None,
    };
    let [src, dst]: [std::net::IpAddr; 2] = [src, dst];
    Some((Tuple::new(protocol, (src, ports[0]).into(), (dst, ports[1]).into()), len, bare && steady && ttl > 1))
}

fn by_fixed_offsets<const V6: bool, const TCP: bool>(frame: &[u8]) -> Option<(Tuple, usize)> {
    let tuple = Tuple::from_wire(&Plain::<V6, TCP>::vet(frame)?, V6, Plain::<V6, TCP>::PROTOCOL);
    Plain::<V6, TCP>::is_steady(frame).then(|| (tuple, Plain::<V6, TCP>::ip_len(frame)))
}

/// The hashes of four frames that are sound and finished: taken one by one, and all at once where the processor can.
fn hashed_both_ways<const V6: bool, const TCP: bool>(frames: [&[u8]; 4], key: HashKey) -> [Option<Vec<u64>>; 2] {
    let protocol = Plain::<V6, TCP>::PROTOCOL;
    let alone = |frame| Plain::<V6, TCP>::vet(frame).filter(|tuple| !Plain::<V6, TCP>::is_unfinished(frame, tuple));
    let singly: Option<_> = frames.into_iter().map(|frame| Some(key.hash_wire(&alone(frame)?, V6, protocol))).collect();
    let together = Cpu::detect().quad().map_or(singly.clone(), |zero| {
        Plain::<V6, TCP>::vet_four(zero, frames).map(|tuples| key.hash_four(&tuples, V6, protocol).words().into())
    });
    [singly, together]
}

proptest! {
    #![proptest_config(Config { cases: cases().saturating_mul(8), ..seeded() })]

    #[test]
    fn property_a_valid_packet_parses_as_it_was_built(family in any_family(), message in any_message()) {
        let frame = message.frame(family);
        let (packet, summary) = (Packet::from_frame(&frame).unwrap(), crate::inspect(&frame).unwrap());
        prop_assert!(!packet.malformed && !packet.source_routed && packet.fragment.is_none());
        prop_assert_eq!((packet.len, packet.ttl), (frame.len() - ETHERNET, message.ttl));
        prop_assert_eq!([summary.source, summary.destination], [message.from, message.to].map(|end| family.socket(end)));
        if let Kind::Tcp { flags, seq, ack, .. } = message.kind {
            let tcp = packet.tcp(&frame[ETHERNET..]).unwrap();
            prop_assert_eq!((tcp.seq, tcp.ack, tcp.data_len as usize), (seq, ack, message.data.len()));
            let seen = [tcp.is_fin(), tcp.is_syn(), tcp.is_rst(), tcp.is_ack()];
            prop_assert_eq!(seen, [FIN, SYN, RST, ACK].map(|flag| flags & flag != 0));
        }
    }

    #[test]
    fn property_the_general_parser_agrees_with_etherparse(frame in any_frame()) {
        let sound = Packet::from_frame(&frame).filter(|packet| !packet.malformed && packet.fragment.is_none());
        let ours = sound.filter(|packet| [IpNumber::TCP, IpNumber::UDP].contains(&IpNumber(packet.protocol)));
        let theirs = by_etherparse(&frame).map(|(tuple, len, _)| (tuple, len));
        // It also refuses a hop-by-hop header that is not the first, which the gateway leaves to the receiver.
        let is_misplaced = SlicedPacket::from_ethernet(&frame).is_err_and(|error| {
            error == etherparse::err::packet::SliceError::Ipv6Exts(etherparse::err::ipv6_exts::HeaderError::HopByHopNotAtStart)
        });
        prop_assert!(is_misplaced || ours.map(|packet| (packet.tuple().unwrap(), packet.len)) == theirs, "{ours:?} {theirs:?}");
    }

    #[test]
    fn property_the_fast_parser_agrees_with_etherparse(frame in any_frame()) {
        let theirs = by_etherparse(&frame).filter(|found| found.2).map(|(tuple, len, _)| (tuple, len));
        // No flow has a mapped address in IPv6, so such a frame matches none whatever is read from it.
        let is_possible = |(tuple, _): &(Tuple, usize)| family_of(&frame) == Family::V4 || tuple.src.is_v6() && tuple.dst.is_v6();
        prop_assert_eq!(by_shape!(Shape::of(&frame), by_fixed_offsets(&frame), None).filter(is_possible), theirs);
    }

    #[test]
    fn property_four_frames_at_once_parse_and_hash_as_they_do_alone(
        family in any_family(), message in any_message(), others in [any_address(), any_address(), any_address(), any_address()],
        odd in 0..4usize, damage in any_damage(), is_unfinished in prop::bool::weighted(0.2), key in any::<[u64; 8]>(),
    ) {
        let messages = others.map(|from| Message { from, ..message.clone() });
        let mut frames = messages.each_ref().map(|message| message.frame(family));
        let shape = Shape::of(&frames[0]);
        if is_unfinished && shape != Shape::Other {
            frames[odd] = messages[odd].unfinished(family);
        }
        frames[odd] = damage.apply(frames[odd].clone());
        let frames = frames.each_ref().map(Vec::as_slice);
        let [singly, together] = by_shape!(shape, hashed_both_ways(frames, HashKey::new(key)), [None, None]);
        prop_assert_eq!(singly, together);
    }
}
