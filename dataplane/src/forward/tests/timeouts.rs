//! How long flows live in each phase.

use super::*;

type Scene = fn(&mut Gateway) -> Talk;

const DNS: At = port(REMOTE, 53);

fn then(g: &mut Gateway, talk: Talk, message: Message) -> Talk {
    g.relay(&talk, &message);
    talk
}

fn outbound(g: &mut Gateway, first: Message) -> Talk {
    g.open_by(Way::Routed(PODS, WAN), &first)
}

/// Each way to leave a flow idle, and the timeout that applies.
fn scenes(timeouts: Timeouts) -> [(Scene, u32); 17] {
    fn connected(g: &mut Gateway, last: fn(&Talk) -> Message) -> Talk {
        let talk = g.connect(CLIENT, INGRESS_IP);
        then(g, talk, last(&talk))
    }
    fn answered(g: &mut Gateway, first: Message) -> Talk {
        let talk = outbound(g, first);
        then(g, talk, talk.down())
    }
    [
        (|g| g.open(&syn(CLIENT, INGRESS_IP)), timeouts.tcp_opening),
        (|g| g.open(&tcp(CLIENT, INGRESS_IP, ACK)), timeouts.tcp_opening),
        (|g| g.open(&sctp(CLIENT, INGRESS_IP, Chunk::Init, 0)), timeouts.tcp_opening),
        (|g| g.connect(CLIENT, INGRESS_IP), timeouts.tcp_established),
        (|g| connected(g, |talk| talk.up().flags(FIN | ACK)), timeouts.tcp_half_closed),
        (|g| connected(g, |talk| talk.down().flags(FIN | ACK)), timeouts.tcp_half_closed),
        (
            |g| {
                let talk = g.connect(CLIENT, INGRESS_IP);
                g.close(&talk);
                talk
            },
            timeouts.tcp_closed,
        ),
        (|g| connected(g, |talk| talk.up().flags(RST)), timeouts.tcp_reset),
        (|g| connected(g, |talk| talk.down().flags(RST)), timeouts.tcp_reset),
        (|g| g.establish(&sctp(CLIENT, INGRESS_IP, Chunk::Init, 0)), timeouts.sctp),
        (|g| g.open(&udp(CLIENT, INGRESS_IP)), timeouts.udp),
        (|g| g.establish(&udp(CLIENT, INGRESS_IP)), timeouts.udp),
        (|g| answered(g, udp(POD, REMOTE)), timeouts.udp_exchange),
        (|g| outbound(g, udp(POD, DNS)), timeouts.udp_dns),
        (|g| answered(g, udp(POD, DNS)), timeouts.udp_dns),
        (|g| outbound(g, ping(POD, REMOTE)), timeouts.icmp),
        (|g| answered(g, ping(POD, REMOTE)), timeouts.icmp),
    ]
}

fn flows_live_as_long_as(timeouts: Timeouts) {
    in_both_families(|g| {
        g.configure(|host| _ = host.masquerade());
        g.configure(|host| host.policy.timeouts = timeouts);
        for (n, (scene, timeout)) in scenes(timeouts).into_iter().enumerate() {
            let talk = scene(g);
            g.wait(timeout);
            g.sweep();
            assert!(g.phase(&talk).is_some(), "scene {n} ended before {timeout} s");
            g.wait((timeout / 64).min(16) + 2);
            g.sweep();
            assert!(g.worker.table.is_empty(), "scene {n} outlived {timeout} s");
        }
    });
}

#[test]
fn the_default_timeouts_meet_the_rfcs() {
    let timeouts = Timeouts::default();
    assert!(timeouts.tcp_established.min(timeouts.tcp_half_closed) >= 2 * 3600 + 240 && timeouts.tcp_opening >= 240);
    assert!(timeouts.udp >= 300 && timeouts.icmp >= 60);
    flows_live_as_long_as(timeouts);
}

#[test]
fn each_phase_follows_its_own_configured_timeout() {
    flows_live_as_long_as(Timeouts {
        tcp_opening: 1,
        tcp_established: 400_000,
        tcp_half_closed: 20,
        tcp_closed: 30,
        tcp_reset: 40,
        udp: 50,
        udp_exchange: 60,
        udp_dns: 70,
        sctp: 80,
        icmp: 90,
    });
}

#[test]
fn a_packet_in_either_direction_gives_a_flow_its_whole_timeout_again() {
    in_both_families(|g| {
        let talk = g.establish(&udp(CLIENT, INGRESS_IP));
        g.carries(&talk);
        for (pause, message) in [1, 300, 4, 300, 5, 300, 300].into_iter().zip([talk.up(), talk.down()].iter().cycle()) {
            g.wait(pause);
            g.sweep();
            g.relay(&talk, message);
        }
        assert_eq!(g.total().flows_created, 1);
    });
}

#[test]
fn an_expired_flow_is_over_before_any_sweep() {
    in_both_families(|g| {
        let talks = [CLIENT, OFFICE].map(|client| g.establish(&udp(client, INGRESS_IP)));
        talks.iter().for_each(|talk| g.carries(talk));
        g.edit(|web| set_backends(web, &[B], &[A]));
        g.wait(310);
        assert_eq!(g.open(&talks[0].up()).backend, B);
        g.send(&talks[1].down()).dropped(DropReason::NoFlow);
    });
}

#[test]
fn a_refused_packet_does_not_keep_a_flow_alive() {
    in_both_families(|g| {
        let talk = g.establish(&udp(VPN, INGRESS_IP));
        g.wait(200);
        g.send_by(Way::In(WAN), &talk.up()).dropped(DropReason::Spoofed);
        g.wait(200);
        assert_eq!(g.phase(&talk), None);
    });
}

#[test]
fn a_flow_lives_through_the_wrap_of_the_clock() {
    in_both_families(|g| {
        g.wait_for(std::time::Duration::from_millis((256 << 32) - 1_100_000));
        let talk = g.establish(&udp(CLIENT, INGRESS_IP));
        g.wait(200);
        g.sweep();
        g.carries(&talk);
        g.wait(310);
        assert_eq!(g.phase(&talk), None);
    });
}

#[test]
fn a_backend_is_heard_after_hours_of_silence() {
    in_both_families(|g| {
        let talk = g.connect(CLIENT, INGRESS_IP);
        g.wait(23 * 3600);
        g.relay(&talk, &talk.down());
    });
}

#[test]
fn a_new_phase_has_its_whole_timeout() {
    in_both_families(|g| {
        let talk = g.connect(CLIENT, INGRESS_IP);
        g.wait(5);
        g.relay(&talk, &talk.up().flags(RST));
        g.wait(Timeouts::default().tcp_reset - 1);
        assert_eq!(g.phase(&talk), Some(Phase::ClientReset));
    });
}

#[test]
fn a_query_has_the_short_timeout_if_either_its_frontend_or_its_backend_is_on_port_53() {
    in_both_families(|g| {
        g.serve(service(1, &[port(B, 53)]));
        g.edit(|web| web.ports.iter_mut().for_each(|it| it.frontends[0].address.set_port(53)));
        let talks = [port(CLUSTER_IP, 53), nth(CLUSTER_IP, 1), INGRESS_IP].map(|to| g.open(&udp(VPN, to)));
        g.wait(Timeouts::default().udp_dns + 2);
        assert_eq!(talks.map(|talk| g.phase(&talk)), [None, None, Some(Phase::OneWay)]);
    });
}
