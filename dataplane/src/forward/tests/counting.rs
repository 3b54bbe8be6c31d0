//! Counts by link, by Service and by backend.

use super::*;
use crate::{Frame, LinkId, ServiceTotals, Tally, Traffic};

fn link(g: &Gateway, index: u32) -> Tally {
    let (id, ..) = g.tables().links().find(|link| link.2 == index).unwrap();
    g.worker.pipeline.counters().link(id)
}

fn totals(g: &Gateway, service: u32) -> ServiceTotals {
    g.builder.service_totals(&service_name(service)).unwrap()
}

fn of_backend(g: &Gateway, backend: At) -> Option<Traffic> {
    let is_it = |one: &&crate::BackendTotals| (one.protocol, one.address) == (Protocol::Tcp, g.family.socket(backend));
    totals(g, 0).backends.iter().find(is_it).map(|backend| backend.traffic)
}

#[test]
fn each_verdict_is_counted_on_the_link_that_the_packet_came_by() {
    in_both_families(|g| {
        let to = [INGRESS_IP, INGRESS_IP, port(INGRESS_IP, 22), port(OWN_WAN, 22), CLUSTER_IP, INGRESS_IP];
        g.send_all(to.map(|to| udp(CLIENT, to).sized(g.family, 100 - ETHERNET)));
        let mut wan = Tally { bytes: 600, forwarded: 3, passed: 1, answered: 1, flows_created: 1, ..Tally::default() };
        wan.drops[DropReason::InternalOnly as usize] = 1;
        assert_eq!(link(g, WAN), wan);
        assert_eq!(link(g, PODS), Tally { sent_packets: 3, sent_bytes: 300, ..Tally::default() });

        g.send(&udp(OWN_LAN, CLUSTER_IP));
        assert_eq!(g.worker.pipeline.counters().link(LinkId::HOST).forwarded, 1);
    });
}

#[test]
fn a_service_keeps_the_counts_of_backends_that_have_left() {
    in_both_families(|g| {
        let len = tcp(CLIENT, INGRESS_IP, ACK).frame(g.family).len() as u64;
        let traffic =
            |packets: [u64; 2], flows_created| Traffic { packets, bytes: packets.map(|n| n * len), flows_created };
        let talk = g.connect(CLIENT, INGRESS_IP);
        g.backends(&[A, B]);
        g.carries(&talk);
        assert_eq!([A, B].map(|backend| of_backend(g, backend)), [Some(traffic([4, 3], 1)), Some(traffic([0, 0], 0))]);

        g.backends(&[B]);
        g.carries(&talk);
        assert_eq!((of_backend(g, A), totals(g, 0).traffic), (None, traffic([6, 5], 1)));

        g.backends(&[A]);
        g.carries(&talk);
        assert_eq!((of_backend(g, A), totals(g, 0).traffic), (Some(traffic([2, 2], 0)), traffic([8, 7], 1)));
    });
}

#[test]
fn a_connection_is_counted_and_guarded_however_long_ago_its_backend_left() {
    in_both_families(|g| {
        for successors in [1, 40] {
            g.serve(service(0, &[A]));
            let talk = g.connect(port(CLIENT, 1000 + successors), INGRESS_IP);
            let before = totals(g, 0).traffic.packets;
            for n in 0..successors {
                g.backends(&[port(B, 1000 + n)]);
                g.carries(&talk);
            }
            assert_eq!(totals(g, 0).traffic.packets, before.map(|packets| packets + 2 * u64::from(successors)));
            g.edit(|web| web.access.closed = true);
            assert_eq!(g.send(&talk.up()).verdict, Verdict::Dropped(DropReason::ServiceClosed));
        }
    });
}

#[test]
fn drops_are_counted_for_their_own_service() {
    in_both_families(|g| {
        g.serve(service(1, &[B]));
        g.send_all([CLUSTER_IP, nth(CLUSTER_IP, 1), nth(CLUSTER_IP, 1), nth(CLUSTER_IP, 9)].map(|to| syn(CLIENT, to)));
        g.backends(&[B]);
        assert_eq!([0, 1].map(|n| totals(g, n).drops[DropReason::InternalOnly as usize]), [1, 2]);
        assert_eq!([0, 1].map(|n| totals(g, n).drops.iter().sum::<u64>()), [1, 2]);
    });
}

#[test]
fn a_new_service_starts_from_zero_also_once_numbers_are_reused() {
    let mut g = Gateway::new(Family::V4, 2048);
    for n in 0..1100 {
        g.delete_service();
        g.serve(service(0, &[A]));
        g.send_all([udp(stranger(n), INGRESS_IP), udp(CLIENT, CLUSTER_IP)]);
        let totals = totals(&g, 0);
        assert_eq!((totals.traffic.packets, totals.drops.iter().sum::<u64>()), ([1, 0], 1), "round {n}");
    }
}

#[test]
fn each_egress_rule_has_a_counter_of_its_own() {
    in_both_families(|g| {
        g.configure(|host| {
            host.masquerade().from = nets(&["172.31.0.0/16"]);
            host.masquerade();
        });
        let talk = g.open_by(Way::Routed(PODS, WAN), &udp(POD, REMOTE));
        g.carries(&talk);
        let [other, own] = [0, 1].map(|place| g.builder.egress_traffic(place));
        assert_eq!((own.packets, own.flows_created), ([3, 2], 1));
        assert_eq!([other, totals(g, 0).traffic], [Traffic::default(); 2]);
    });
}

#[test]
fn a_frame_that_could_not_be_sent_counts_as_dropped_and_not_as_forwarded() {
    in_both_families(|g| {
        let (tables, now, mut bytes) = (g.tables().clone(), g.now(), syn(CLIENT, INGRESS_IP).frame(g.family));
        let mut frames = [Frame::new(&mut bytes, tables.wire_arrival(WAN))];
        g.worker.pipeline.run(&tables, now, &mut frames);
        frames[0].outcome.fail_to_send();
        g.worker.pipeline.counters().record(&frames);
        let wan = link(g, WAN);
        assert_eq!((wan.drops[DropReason::RingFull as usize], wan.packets(), link(g, PODS).sent_packets), (1, 1, 0));
    });
}

#[test]
fn a_port_that_is_given_up_is_counted_for_the_service_that_had_it() {
    in_both_families(|g| {
        g.configure(|host| host.policy.snat_ports = 50_000..=50_000);
        g.open(&udp(CLIENT, INGRESS_IP));
        g.wait(5);
        g.open(&udp(port(CLIENT, 5000), INGRESS_IP));
        let gave_way = g.builder.service_totals(&service_name(0)).unwrap().gave_way;
        assert_eq!(gave_way, crate::Resource::ALL.map(|it| u64::from(it == crate::Resource::SnatPort)));
    });
}
