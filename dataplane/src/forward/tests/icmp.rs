//! ICMP errors about our flows, the errors that the gateway sends itself, and ping.

use super::*;

const PODS_ROUTER: At = at([10, 42, 0, 254], 0);
const PROBLEMS: [Problem; 4] =
    [Problem::TooBig(1300), Problem::PortUnreachable, Problem::TimeExceeded, Problem::BadParameter];

#[test]
fn an_error_reaches_the_sender_with_the_quote_as_it_was_sent() {
    for (client, extras) in [(OFFICE, Extras::None), (POD, Extras::None), (OFFICE, Extras::Harmless)] {
        in_both_families(|g| {
            for first in openers(client, CLUSTER_IP) {
                let talk = g.establish(&first);
                for problem in PROBLEMS {
                    let up = talk.up().data(41).extras(extras);
                    let error = talk.translated(&up).error(g.family, PODS_ROUTER, problem, 999);
                    assert_eq!(g.send(&error).forwarded(), up.error(g.family, CLUSTER_IP, problem, 999).ttl(63));

                    let down = talk.down().data(41).extras(extras);
                    let error = talk.translated(&down).error(g.family, LAN_ROUTER, problem, 999);
                    let from = if talk.source == client { LAN_ROUTER } else { talk.source };
                    assert_eq!(g.send(&error).forwarded(), down.error(g.family, from, problem, 999).ttl(63));
                }
            }
        });
    }
}

#[test]
fn an_error_is_translated_however_short_its_quote() {
    in_both_families(|g| {
        for first in openers(CLIENT, INGRESS_IP) {
            let talk = g.establish(&first);
            let sent = talk.up().data(1000);
            // A checksum that the quote cuts in two cannot be patched, nor can a CRC over data that is missing.
            let is_whole = |&quoted: &usize| match talk.protocol {
                Protocol::Tcp => quoted != 17,
                Protocol::Udp => quoted != 7,
                _ => quoted <= 8,
            };
            for quoted in (4..48).filter(is_whole) {
                let error = talk.translated(&sent).error(g.family, A, Problem::TooBig(1280), quoted);
                let expected = sent.error(g.family, INGRESS_IP, Problem::TooBig(1280), quoted).ttl(63);
                assert_eq!(g.send(&error).forwarded(), expected, "{quoted} bytes of {}", talk.protocol);
            }
        }
    });
}

#[test]
fn an_error_neither_refreshes_nor_ends_its_flow() {
    in_both_families(|g| {
        let talk = g.establish(&udp(CLIENT, INGRESS_IP));
        let error = talk.translated(&talk.up()).error(g.family, A, Problem::PortUnreachable, 8);
        g.wait(290);
        g.send(&error).forwarded();
        assert_eq!(g.phase(&talk), Some(Phase::Stream));
        g.wait(20);
        g.send(&error).dropped(DropReason::NoFlow);
    });
}

#[test]
fn an_error_about_no_flow_is_dropped_at_a_frontend_and_passed_at_the_host() {
    in_both_families(|g| {
        for frontend in [INGRESS_IP, port(INGRESS_IP, 22), EXTERNAL_IP] {
            let error = udp(frontend, CLIENT).error(g.family, WAN_ROUTER, Problem::PortUnreachable, 8);
            g.send(&error).dropped(DropReason::NoFlow);
        }
        let hosts = udp(OWN_WAN, REMOTE).error(g.family, WAN_ROUTER, Problem::TooBig(1400), 8);
        assert_eq!(g.send(&hosts).passed(), hosts);
    });
}

#[test]
fn an_error_must_go_to_the_sender_of_what_it_quotes_and_a_redirect_is_never_relayed() {
    in_both_families(|g| {
        let talk = g.connect(CLIENT, INGRESS_IP);
        let about = |problem| talk.translated(&talk.down()).error(g.family, WAN_ROUTER, problem, 8);
        let (misdirected, redirect) =
            (about(Problem::TimeExceeded).between(WAN_ROUTER, OWN_WAN), about(Problem::Redirect));
        g.send(&misdirected).passed();
        g.send(&redirect).dropped(DropReason::NoService);
    });
}

#[test]
fn the_internet_cannot_forge_an_error_about_an_internal_flow() {
    in_both_families(|g| {
        let talk = g.connect(OFFICE, INGRESS_IP);
        for quoted in [talk.up(), talk.down()] {
            let error = talk.translated(&quoted).error(g.family, WAN_ROUTER, Problem::TooBig(1280), 8);
            g.send(&error).dropped(DropReason::Spoofed);
        }
    });
}

#[test]
fn a_router_outside_the_source_ranges_may_report_on_an_admitted_client() {
    in_both_families(|g| {
        g.edit(|web| web.access.allow = Some(nets(&["198.51.100.7/32"])));
        let talk = g.connect(CLIENT, INGRESS_IP);
        let error = talk.translated(&talk.down()).error(g.family, WAN_ROUTER, Problem::TooBig(1280), 8);
        assert_eq!(g.send(&error).forwarded().to.ip(), A.ip());
    });
}

#[test]
fn a_packet_with_no_hop_left_draws_time_exceeded_from_the_gateway() {
    in_both_families(|g| {
        let talk = g.establish(&udp(CLIENT, INGRESS_IP));
        g.carries(&talk);
        for (probe, own) in [(syn(CLIENT, INGRESS_IP), OWN_WAN), (talk.up(), OWN_WAN), (talk.down(), OWN_PODS)] {
            for probe in [probe.clone().ttl(0), probe.ttl(1)] {
                assert_eq!(g.send(&probe).answered(), probe.error(g.family, own, Problem::TimeExceeded, 999));
            }
        }
        assert_eq!(g.flows().len(), 1);
        assert_eq!(g.send(&talk.up().ttl(2)).forwarded().ttl, 1);
    });
}

#[test]
fn a_traceroute_to_a_frontends_address_ends_at_the_gateway() {
    in_both_families(|g| {
        for ttl in [1, 2, 30] {
            let probe = udp(CLIENT, port(INGRESS_IP, 33_434)).ttl(ttl);
            assert_eq!(g.send(&probe).answered(), probe.error(g.family, INGRESS_IP, Problem::PortUnreachable, 999));
            assert_eq!(g.send(&ping(CLIENT, INGRESS_IP).ttl(ttl)).answered(), pong(INGRESS_IP, CLIENT));
        }
    });
}

#[test]
fn no_error_is_sent_about_an_error() {
    in_both_families(|g| {
        let talk = g.connect(VPN, INGRESS_IP);
        let error = talk.translated(&talk.up().data(2000)).error(g.family, A, Problem::TimeExceeded, 1420);
        g.send(&error.clone().ttl(1)).dropped(DropReason::TtlExpired);
        assert_eq!(g.send(&error).forwarded().to.ip(), VPN.ip(), "too big for the tunnel");
    });
}

#[test]
fn an_error_quotes_as_much_as_fits_the_smallest_mtu() {
    in_both_families(|g| {
        let big = udp(CLIENT, port(INGRESS_IP, 22)).sized(g.family, 1500);
        let answer = g.send(&big).answered();
        assert_eq!(answer.ip(g.family).len(), g.family.pick(576, 1280));
        assert!(big.ip(g.family).starts_with(&answer.data));
    });
}

#[test]
fn answers_are_limited_per_source_after_a_burst_of_100() {
    in_both_families(|g| {
        let talk = g.connect(CLIENT, INGRESS_IP);
        let answered = |g: &mut Gateway, probe: Message| {
            let outcomes = g.send_all(std::iter::repeat_n(probe, 1000));
            let answered = outcomes.iter().take_while(|outcome| outcome.verdict == Verdict::Answered).count();
            outcomes[answered..].iter().for_each(|outcome| outcome.dropped(DropReason::RateLimited));
            answered
        };
        assert_eq!(answered(g, syn(CLIENT, port(INGRESS_IP, 22))), 128);
        assert_eq!(answered(g, udp(CLIENT, port(INGRESS_IP, 22))), 0);
        assert_eq!(answered(g, syn(REMOTE, port(INGRESS_IP, 22))), 128);
        assert_eq!(answered(g, talk.up().data(1500)), 128, "path MTU discovery has its own allowance");
        g.wait(1);
        assert!((96..=128).contains(&answered(g, syn(CLIENT, port(INGRESS_IP, 22)))));
    });
}

#[test]
fn answers_to_many_sources_are_limited_in_all() {
    in_both_families(|g| {
        for batch in 0..40 {
            g.send_all((0..256).map(|n| syn(stranger(16 * (batch * 256 + n)), port(INGRESS_IP, 22))));
        }
        assert_eq!((g.total().answered, g.total().dropped()), (8192, 2048));
    });
}

#[test]
fn ping_is_answered_while_the_address_is_ours_and_has_a_backend() {
    in_both_families(|g| {
        for frontend in [CLUSTER_IP, INGRESS_IP] {
            assert_eq!(g.send(&ping(OFFICE, frontend)).answered(), pong(frontend, OFFICE));
        }
        g.send(&ping(OFFICE, EXTERNAL_IP)).passed();
        g.send(&ping(OFFICE, OWN_LAN)).passed();
        g.send(&pong(OFFICE, CLUSTER_IP)).dropped(DropReason::NoService);
        g.backends(&[]);
        g.send(&ping(OFFICE, CLUSTER_IP)).dropped(DropReason::NoBackend);
        assert_eq!(g.flows(), []);
    });
}

#[test]
fn a_shared_ingress_ip_answers_whoever_one_of_its_services_admits() {
    in_both_families(|g| {
        let mut second = service(1, &[B]);
        second.access.allow = Some(nets(&["198.18.0.0/24"]));
        second.ports.iter_mut().for_each(|spec| {
            let family = if spec.ipv6 { Family::V6 } else { Family::V4 };
            spec.frontends[2].address = family.socket(port(INGRESS_IP, 443));
        });
        g.serve(second);
        g.edit(|web| web.access.allow = Some(nets(&["198.51.100.0/24"])));
        for client in [CLIENT, REMOTE] {
            g.send(&ping(client, INGRESS_IP)).answered();
        }
        g.send(&ping(OFFICE, INGRESS_IP)).dropped(DropReason::SourceRange);
        g.send(&syn(CLIENT, port(INGRESS_IP, 443))).dropped(DropReason::SourceRange);
    });
}

#[test]
fn an_echo_reply_of_nothing_but_zeros_has_a_valid_checksum() {
    in_both_families(|g| {
        let client = port(POD, 0);
        assert_eq!(g.send(&ping(client, CLUSTER_IP).data(0)).answered(), pong(CLUSTER_IP, client).data(0));

        g.configure(|host| _ = host.masquerade());
        let talk = g.open_by(Way::Routed(PODS, WAN), &ping(client, REMOTE).data(0));
        g.relay(&talk, &talk.down().data(0));
    });
}

#[test]
fn an_error_that_is_too_big_for_the_next_link_is_not_lost() {
    in_both_families(|g| {
        let talk = g.open(&udp(VPN, CLUSTER_IP));
        let quoted = talk.translated(&talk.up()).sized(g.family, TUN_MTU.into());
        let effect = g.send(&quoted.error(g.family, A, Problem::PortUnreachable, TUN_MTU.into()));
        assert_eq!((effect.forwarded().to.ip(), effect.frames.len()), (VPN.ip(), 2));
    });
}
