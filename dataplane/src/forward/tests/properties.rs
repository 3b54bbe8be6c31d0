//! What holds for every frame in every scenario. The gateway's twin adds that the fast path equals the general one,
//! and that any batching gives the same result.

use proptest::prelude::*;

use super::scenario::*;
use super::*;
use crate::{MAX_BATCH, inspect};

fn check(g: &Gateway, way: Way, frame: &[u8], outcome: &Effect) {
    let is = |address: std::net::SocketAddr, at: At| address.ip() == g.family.ip(*at.ip());
    let sent = inspect(frame);
    match outcome.verdict {
        Verdict::Held | Verdict::Dropped(_) => assert!(outcome.frames.is_empty()),
        Verdict::Passed => {
            assert!(sent.is_none_or(|sent| !is(sent.destination, CLUSTER_IP) && !is(sent.destination, INGRESS_IP)));
            // Fragments may wait for their first, and a checksum that was left for a NIC is finished.
            if sent.is_none_or(|sent| sent.fragment_id.is_none()) {
                let changed = outcome.frames[0].iter().zip(frame).skip(12).filter(|(out, sent)| out != sent).count();
                let is_finished = way == Way::In(WAN) || checksums(frame) == Some(Checksums::VALID);
                assert!(outcome.frames[0].len() == frame.len() && changed <= if is_finished { 0 } else { 4 });
            }
        }
        Verdict::Forwarded | Verdict::Answered => {
            let sent = sent.unwrap();
            let is_for_web = [CLUSTER_IP, INGRESS_IP].iter().any(|&frontend| is(sent.destination, frontend));
            assert!(!(is(sent.source, DENIED) && is_for_web && sent.protocol.is_some()));
            let (Exit::Wire(link, _) | Exit::Out(link) | Exit::Inject(link) | Exit::Send(link, _) | Exit::Route(link)) =
                outcome.exit();
            let mtu = g.tables().links().find(|known| known.2 == link).and_then(|known| g.tables().link_mtu(known.0));
            assert!(outcome.frames.iter().all(|out| out.len() - ETHERNET <= mtu.unwrap().into()));
        }
    }
    let (before, [out]) = (checksums(frame), &outcome.frames[..]) else { return };
    if before == Some(Checksums::VALID) {
        assert_eq!(checksums(out), before);
    } else if way == Way::In(WAN) && outcome.verdict == Verdict::Forwarded && before.is_some() {
        assert_eq!(checksums(out), before, "from a real NIC, nothing is made good");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn property_every_frame_gets_one_counted_verdict_and_keeps_the_promises(
        family in any_family(), events in prop::collection::vec(any_event(), 0..80),
    ) {
        let mut g = small_gateway(family);
        let mut count = 0;
        for event in &events {
            for ((way, frame), outcome) in event.happen(&mut g) {
                check(&g, way, &frame, &outcome);
                count += 1;
            }
        }
        g.drop_held_fragments();
        prop_assert_eq!(g.total().packets(), count);
        g.wait(90_000);
        g.sweep();
        prop_assert!(g.worker.table.is_empty());
    }
}

#[test]
fn a_batch_of_several_parts_keeps_each_answer_with_its_cause() {
    in_both_families(|g| {
        let talk = g.establish(&udp(CLIENT, INGRESS_IP));
        let message = |n| [talk.up(), talk.down(), syn(stranger(n), port(INGRESS_IP, 22))][n as usize % 3].clone();
        let outcomes = g.send_all((0..2 * MAX_BATCH as u32 + 7).map(message));
        for (n, outcome) in (0..).zip(outcomes).skip(2).step_by(3) {
            assert_eq!(outcome.answered().to, stranger(n));
        }
    });
}

#[test]
fn runs_of_every_length_of_known_new_and_odd_frames_fare_as_they_would_alone() {
    in_both_families(|g| {
        let talks = [g.establish(&udp(CLIENT, INGRESS_IP)), g.connect(CLIENT, INGRESS_IP)];
        let mut batch = Vec::new();
        for (run, len) in (0..).zip((1..=24).chain([70, 150])) {
            for n in 0..len {
                let talk = &talks[run as usize / 5 % 2];
                let message = match run % 5 {
                    0 => talk.up(),
                    1 => talk.down(),
                    2 => syn(stranger(200 * run + n / 2), INGRESS_IP),
                    3 => Message { ttl: if n % 7 == 6 { 1 } else { 64 }, ..talk.up() },
                    _ => udp(stranger(200 * run + n), if n % 9 == 8 { CLUSTER_IP } else { INGRESS_IP }),
                };
                let frame = if n % 11 == 10 { message.unfinished(g.family) } else { message.frame(g.family) };
                batch.push((g.way_of(&message), frame));
            }
        }
        let forwarded = g.batch(&batch).iter().filter(|outcome| outcome.verdict == Verdict::Forwarded).count();
        assert_eq!((batch.len(), forwarded, g.flows().len()), (520, 501, 145));
    });
}
