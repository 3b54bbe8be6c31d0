//! Packets that do not fit, and the MSS that keeps TCP from sending any.

use super::*;

const MTU: usize = TUN_MTU as usize;

fn mss_of(outcome: Effect) -> u16 {
    let Kind::Tcp { options, .. } = outcome.forwarded().kind else { panic!("not TCP") };
    u16::from_be_bytes([options[2], options[3]])
}

#[test]
fn a_packet_that_may_not_be_split_draws_too_big_quoting_itself() {
    in_both_families(|g| {
        let talk = g.connect(VPN, CLUSTER_IP);
        g.carries(&talk);
        assert_eq!(g.relay(&talk, &talk.down().sized(g.family, MTU)).frames.len(), 1);
        for len in [MTU + 1, 1500] {
            let big = talk.down().sized(g.family, len);
            let outcome = g.send(&big);
            let quoted = g.family.pick(576 - 48, 1280 - 88);
            assert_eq!(outcome.answered(), big.error(g.family, OWN_PODS, Problem::TooBig(TUN_MTU), quoted));
            assert_eq!(outcome.exit(), Exit::Wire(PODS, mac(A)));
        }
    });
}

#[test]
fn a_first_packet_that_is_too_big_is_answered_from_the_frontend_and_leaves_no_flow() {
    in_both_families(|g| {
        g.backends(&[VPN]);
        let answer = g.send(&udp(CLIENT, INGRESS_IP).sized(g.family, 1500)).answered();
        assert_eq!((answer.from.ip(), answer.kind), (INGRESS_IP.ip(), Kind::Error(Problem::TooBig(TUN_MTU))));
        assert_eq!(g.flows(), []);
    });
}

#[test]
fn an_open_flow_follows_the_mtu_of_its_link_and_of_its_route() {
    in_both_families(|g| {
        let talk = g.connect(CLIENT, INGRESS_IP);
        let full = talk.down().sized(g.family, 1500);
        g.relay(&talk, &full);
        g.configure(|host| host.link(WAN).mtu = 1450);
        assert_eq!(g.send(&full).answered().kind, Kind::Error(Problem::TooBig(1450)));
        g.configure(|host| host.network.routes.iter_mut().for_each(|route| route.mtu = Some(1300)));
        assert_eq!(g.send(&full).answered().kind, Kind::Error(Problem::TooBig(1300)));
    });
}

#[test]
fn an_ipv4_packet_without_df_is_split_and_later_fragments_keep_only_copied_options() {
    let mut g = Gateway::new(Family::V4, 16);
    let talk = g.establish(&udp(VPN, CLUSTER_IP));
    for extras in [Extras::None, Extras::Harmless] {
        let big = talk.down().extras(extras).may_fragment().sized(g.family, 1500);
        let frames = g.relay(&talk, &big).frames;
        assert!(frames.len() == 2 && (MTU - 7..=MTU).contains(&(frames[0].len() - ETHERNET)));
        if extras == Extras::Harmless {
            assert_eq!(frames[0][ETHERNET..][20..32], big.ip(g.family)[20..32]);
            assert_eq!(frames[1][ETHERNET..][20..32], [148, 4, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1]);
        }
    }
}

#[test]
fn jumbo_frames_cross_whole() {
    in_both_families(|g| {
        g.configure(|host| host.network.links.iter_mut().for_each(|link| link.mtu = 9000));
        let talk = g.connect(OFFICE, CLUSTER_IP);
        for message in [talk.up(), talk.down(), talk.down()] {
            assert_eq!(g.relay(&talk, &message.sized(g.family, 9000)).frames.len(), 1);
        }
    });
}

#[test]
fn the_mss_is_clamped_to_the_narrower_interface_in_both_directions_and_never_raised() {
    in_both_families(|g| {
        let fits = TUN_MTU - g.family.pick(40, 60);
        let talk = g.open(&syn(VPN, CLUSTER_IP).mss(1000));
        for _ in 0..2 {
            assert_eq!(mss_of(g.send(&syn(VPN, CLUSTER_IP).mss(8960))), fits);
            assert_eq!(mss_of(g.send(&talk.down().flags(SYN | ACK).mss(1460))), fits);
        }
        assert_eq!(mss_of(g.send(&syn(OFFICE, CLUSTER_IP).mss(8960))), g.family.pick(1460, 1440));
        assert_eq!(mss_of(g.send(&talk.up().mss(1460))), 1460, "only a SYN's counts");

        g.configure(|host| host.policy.mss_clamp = false);
        assert_eq!(mss_of(g.send(&syn(port(VPN, 5000), CLUSTER_IP).mss(1460))), 1460);
    });
}

#[test]
fn the_mss_is_found_at_an_odd_offset_and_broken_options_are_left_alone() {
    in_both_families(|g| {
        let [high, low] = (TUN_MTU - g.family.pick(40, 60)).to_be_bytes();
        let cases = [
            ([1, 2, 4, 0xff, 0xfe, 3, 3, 7], [1, 2, 4, high, low, 3, 3, 7]),
            ([1, 1, 1, 1, 1, 2, 4, 0xff], [1, 1, 1, 1, 1, 2, 4, 0xff]),
            ([0, 0, 2, 4, 0xff, 0xff, 0, 0], [0, 0, 2, 4, 0xff, 0xff, 0, 0]),
        ];
        for (sent, expected) in cases {
            let [sent, expected] = [sent, expected].map(|options| syn(VPN, CLUSTER_IP).tcp_options(&options).data(4));
            let out = g.send(&sent).forwarded();
            assert_eq!((out.kind, out.data), (expected.kind, expected.data));
        }
    });
}

#[test]
fn what_the_host_sends_on_loopback_is_always_clamped_or_split() {
    in_both_families(|g| {
        g.configure(|host| host.policy.mss_clamp = false);
        let node_port = port(OWN_LAN, NODE_PORT);
        assert_eq!(mss_of(g.send(&syn(OWN_LAN, node_port).mss(65_495))), g.family.pick(1460, 1440));

        let talk = g.establish(&udp(OWN_LAN, node_port));
        let big = talk.up().data(60_000);
        let outcome = g.send(&big);
        assert!(outcome.frames.iter().all(|frame| frame.len() <= ETHERNET + 1500));
        assert_eq!(outcome.forwarded().data, big.data);
    });
}
