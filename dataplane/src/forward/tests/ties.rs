//! When a client's tie to its backend counts as proven, and to whom an unproven one gives way.

use super::carrying::{carried, programs, renew, shortcuts};
use super::explaining::{ask, step};
use super::*;
use crate::address::{Tuple, spread};

fn sticky(dialogue: impl Fn(&mut Gateway)) {
    in_both_families(|g| {
        g.edit(|web| web.affinity = Some(600));
        dialogue(g);
    });
}

fn proven(g: &Gateway) -> usize {
    g.worker.table.flows().affinity.proven(0..usize::MAX, g.now()).count()
}

#[test]
fn a_handshake_stays_with_the_workers_until_its_end_proves_the_tie() {
    sticky(|g| {
        programs(g);
        let first = syn(CLIENT, INGRESS_IP);
        let talk = g.open(&first);
        for message in [first, talk.down().flags(SYN | ACK)] {
            g.relay(&talk, &message);
            assert_eq!((proven(g), carried(g)), (0, false));
        }
        g.relay(&talk, &talk.up());
        assert_eq!((proven(g), carried(g)), (1, true));
    });
}

#[test]
fn the_programs_carry_one_way_datagrams_but_not_those_that_prove_a_tie() {
    sticky(|g| {
        let banks = programs(g);
        let held = |g: &Gateway| shortcuts(g).map(|it| it.is_some());
        let talk = g.open(&udp(CLIENT, INGRESS_IP));
        let steps = [(talk.up(), [true, false], 0), (talk.down(), [false, true], 0), (talk.up(), [true, true], 1)];
        for (message, directions, ties) in steps {
            g.relay(&talk, &message);
            assert_eq!((held(g), proven(g)), (directions, ties));
            renew(g, &banks);
            assert_eq!(held(g), directions, "after a renewal");
        }
    });
}

#[test]
fn a_connection_picked_up_half_way_proves_its_tie_when_the_backend_goes_on_with_it() {
    sticky(|g| {
        let talk = g.open(&tcp(CLIENT, INGRESS_IP, ACK));
        assert_eq!(proven(g), 0);
        g.relay(&talk, &talk.down());
        assert_eq!(proven(g), 1);
        assert!(step(&ask(g, Protocol::Tcp, port(CLIENT, 5000), INGRESS_IP, None), "backend").contains("affinity"));
    });
}

#[test]
fn nothing_that_a_forged_source_can_send_proves_a_tie() {
    sticky(|g| {
        let segment = |flags| tcp(CLIENT, INGRESS_IP, flags);
        for message in [udp(CLIENT, INGRESS_IP), udp(CLIENT, INGRESS_IP), segment(SYN), segment(ACK), segment(RST)] {
            g.send(&message).forwarded();
        }
        assert_eq!(proven(g), 0);
    });
}

#[test]
fn outsiders_who_crowd_an_insiders_place_in_the_table_leave_its_tie() {
    let g = &mut Gateway::new(Family::V4, 64);
    for n in 0..4 {
        g.serve(ServiceSpec { affinity: Some(600), ..service(n, &[A]) });
        let frontend = nth(INGRESS_IP, n);
        let place = |client| {
            let tuple = Tuple::new(Protocol::Udp, g.family.socket(client), g.family.socket(frontend));
            let sticky = g.tables().frontend(&tuple).unwrap().port.stickiness.as_ref().unwrap();
            spread(sticky.key(&g.worker.table.key(), tuple.src), g.worker.table.size().affinity)
        };
        let insiders = place(VPN);
        let crowd = Vec::from_iter((0..).map(|n| stranger(16 * n)).filter(|&it| place(it) == insiders).take(4));
        for client in [VPN].into_iter().chain(crowd) {
            g.open(&udp(client, frontend));
            g.wait(1);
        }
        assert!(step(&ask(g, Protocol::Udp, port(VPN, 5000), frontend, None), "backend").contains("affinity"));
    }
}
