//! What a record's first word says: its flags, which packets change nothing, and when the flow is stale.

use super::*;
use crate::conntrack::meta::Life;
use crate::layout::{LIFETIME_LIMIT, LIFETIME_SLACK, META_FLAGS, field};

#[test]
fn each_direction_keeps_its_own_choice_of_route_beside_the_other_flags() {
    for choices in (0..16).map(|n| [n / 4, n % 4]) {
        let meta = numbered(0).meta.with(Flags::DECRYPTED | Flags::of_choices(choices));
        assert_eq!(meta.flags().choices(), choices);
        assert_eq!(meta.without(Flags::CHOICES).flags(), Flags::DECRYPTED);
    }
}

#[test]
fn a_peer_can_send_every_flag_and_no_other_part_of_the_word() {
    let flags = Flags::DNS | Flags::CHOICES | Flags::REPLICA;
    assert_eq!(Flags::from(u64::from(flags)), flags);
    assert_eq!(u64::from(Flags::from(u64::MAX)), META_FLAGS);
}

#[test]
fn a_flag_that_is_given_twice_is_set() {
    assert_eq!(Flags::DNS | Flags::DNS, Flags::DNS);
    assert_eq!(numbered(0).meta.with(Flags::DNS).with(Flags::DNS).flags(), Flags::DNS);
}

#[test]
fn a_direction_is_steady_only_where_a_plain_packet_has_nothing_to_teach() {
    let cases = [
        (Phase::Established, Flags::REPLIED, [true, true]),
        (Phase::Established, Flags::NONE, [true, false]),
        (Phase::Established, Flags::REPLIED | Flags::SYN_AGAIN, [false, false]),
        (Phase::Established, Flags::DIRECT, [false, false]),
        (Phase::Closed, Flags::REPLIED | Flags::SUPERSEDED, [false, true]),
        (Phase::Accepted, Flags::REPLIED, [false, false]),
        (Phase::MidStream, Flags::REPLIED, [true, false]),
    ];
    for (phase, flags, expected) in cases {
        let meta = Meta::new(true, Protocol::Tcp, phase, flags, NOW).with_life(Life::Live);
        let steady =
            |meta: Meta, v6, protocol| Direction::BOTH.map(|direction| meta.is_steady(v6, protocol, direction));
        assert_eq!(steady(meta, true, Protocol::Tcp), expected, "{phase} {flags:?}");
        let others = [
            steady(meta, false, Protocol::Tcp),
            steady(meta, true, Protocol::Udp),
            steady(meta.with_life(Life::Pending), true, Protocol::Tcp),
        ];
        assert_eq!(others, [[false; 2]; 3]);
    }
}

#[test]
fn workers_and_programs_let_a_flow_go_stale_by_a_64th_of_its_timeout_and_at_most_16_seconds() {
    let lifetimes = Lifetimes::new(&Timeouts { udp: 256, tcp_established: 25_600, ..Timeouts::default() });
    // In ticks.
    let cases = [(Protocol::Udp, Phase::Stream, 1000, 15), (Protocol::Tcp, Phase::Established, 100_000, 63)];
    for (protocol, phase, timeout, slack) in cases {
        let (meta, limit) = (in_protocol(numbered(0), protocol, phase).meta, timeout + slack);
        assert_eq!([slack, slack + 1].map(|idle| lifetimes.is_fresh(meta, Tick(NOW.0 + idle))), [true, false]);
        assert_eq!([limit, limit + 1].map(|idle| lifetimes.is_expired(meta, Tick(NOW.0 + idle))), [false, true]);
        let word = lifetimes.words().nth(meta.class()).unwrap();
        assert_eq!([LIFETIME_SLACK, LIFETIME_LIMIT].map(|mask| field(word, mask) as u32), [slack, limit]);
    }
}
