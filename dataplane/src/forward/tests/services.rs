//! What a Service means: which backend, which source, which refusal, and what outlives a change.

use std::collections::BTreeSet;

use super::*;

const FRONTENDS: [At; 4] = [CLUSTER_IP, port(OWN_LAN, NODE_PORT), INGRESS_IP, EXTERNAL_IP];

/// Whether a new flow from `client` keeps its source. Either way the flow must work.
#[track_caller]
fn keeps_source(g: &mut Gateway, client: At, frontend: At) -> bool {
    let talk = g.connect(port(client, 10_000 + g.flows().len() as u16), frontend);
    g.carries(&talk);
    talk.source == talk.client
}

/// The backends that 64 new flows from `client` get.
fn backends_of(g: &mut Gateway, client: At, frontend: At) -> Vec<At> {
    let first = 10_000 + g.flows().len() as u16;
    let chosen = (first..first + 64).map(|n| g.open(&syn(port(client, n), frontend)).backend);
    chosen.collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn every_kind_of_frontend_carries_every_protocol() {
    in_both_families(|g| {
        for first in FRONTENDS.into_iter().flat_map(|frontend| openers(OFFICE, frontend)) {
            let talk = g.establish(&first);
            assert_eq!((talk.source.ip(), talk.backend), (OWN_PODS.ip(), A));
            g.carries(&talk);
        }
        assert_eq!(g.flows().len(), 12);
    });
}

#[test]
fn forwarding_lowers_the_ttl_by_one_and_addresses_the_next_hop() {
    in_both_families(|g| {
        let talk = g.connect(CLIENT, INGRESS_IP);
        for _ in 0..2 {
            let (up, down) = (g.relay(&talk, &talk.up()), g.relay(&talk, &talk.down()));
            assert_eq!((up.forwarded().ttl, up.exit()), (63, Exit::Wire(PODS, mac(A))));
            assert_eq!((down.forwarded().ttl, down.exit()), (63, Exit::Wire(WAN, mac(WAN_ROUTER))));
        }
    });
}

#[test]
fn flows_spread_evenly_and_every_gateway_chooses_alike() {
    in_both_families(|g| {
        let mut other = Gateway::new(g.family, 4096);
        g.backends(&[A, B, FAR]);
        other.backends(&[FAR, B, A]);
        let choices = |g: &mut Gateway| (0..900).map(|n| g.open(&syn(stranger(n), INGRESS_IP)).backend).collect();
        let chosen: Vec<At> = choices(g);
        assert_eq!(chosen, choices(&mut other));
        for backend in [A, B, FAR] {
            let share = chosen.iter().filter(|&&chosen| chosen == backend).count();
            assert!((240..360).contains(&share), "{backend} has {share} of 900");
        }
    });
}

#[test]
fn a_cluster_ip_translates_the_source_unless_it_is_in_the_cluster() {
    in_both_families(|g| {
        assert!(keeps_source(g, POD, CLUSTER_IP));
        assert!(!keeps_source(g, OFFICE, CLUSTER_IP));
        assert!(!keeps_source(g, VPN, CLUSTER_IP));
        g.configure(|host| host.policy.snat_always = true);
        assert!(!keeps_source(g, POD, CLUSTER_IP));
    });
}

#[test]
fn other_frontends_keep_the_source_only_under_policy_local() {
    in_both_families(|g| {
        for local in [false, true] {
            g.edit(|web| web.external_local = local);
            for frontend in &FRONTENDS[1..] {
                assert_eq!([OFFICE, POD].map(|client| keeps_source(g, client, *frontend)), [local; 2]);
                assert!(!keeps_source(g, OWN_LAN, *frontend));
            }
            assert!(!keeps_source(g, OFFICE, CLUSTER_IP));
        }
    });
}

#[test]
fn the_forwarding_annotation_overrides_all_but_hairpin_and_the_host() {
    in_both_families(|g| {
        g.edit(|web| (web.forwarding, web.external_local) = (Some(Forwarding::Snat), true));
        assert!(!keeps_source(g, POD, CLUSTER_IP) && !keeps_source(g, CLIENT, INGRESS_IP));

        g.edit(|web| (web.forwarding, web.external_local) = (Some(Forwarding::Nat), false));
        g.configure(|host| host.policy.snat_always = true);
        assert!(keeps_source(g, OFFICE, CLUSTER_IP) && keeps_source(g, CLIENT, INGRESS_IP));
        assert!(!keeps_source(g, A, CLUSTER_IP) && !keeps_source(g, OWN_LAN, CLUSTER_IP));
    });
}

#[test]
fn a_backend_that_reaches_itself_is_translated() {
    in_both_families(|g| {
        g.edit(|web| web.external_local = true);
        assert!(FRONTENDS.into_iter().all(|frontend| !keeps_source(g, A, frontend)));
    });
}

#[test]
fn cluster_ips_follow_the_internal_policy_and_the_rest_the_external() {
    in_both_families(|g| {
        g.backends(&[A, FAR]);
        g.edit(|web| web.internal_local = true);
        assert_eq!(backends_of(g, POD, CLUSTER_IP), [A]);
        assert_eq!(backends_of(g, CLIENT, INGRESS_IP), [A, FAR]);

        g.edit(|web| (web.internal_local, web.external_local) = (false, true));
        assert_eq!(backends_of(g, POD, CLUSTER_IP), [A, FAR]);
        for frontend in &FRONTENDS[1..] {
            assert_eq!(backends_of(g, OFFICE, *frontend), [A]);
        }
    });
}

#[test]
fn under_external_policy_local_pods_and_the_host_use_the_cluster_set() {
    in_both_families(|g| {
        g.backends(&[FAR]);
        g.edit(|web| web.external_local = true);
        g.send(&syn(CLIENT, INGRESS_IP)).dropped(DropReason::NoLocalBackend);
        assert_eq!([POD, OWN_WAN].map(|client| g.connect(client, INGRESS_IP).backend), [FAR; 2]);

        g.edit(|web| web.internal_local = true);
        g.send(&syn(POD, CLUSTER_IP)).dropped(DropReason::NoLocalBackend);
    });
}

#[test]
fn with_no_backend_anywhere_tcp_gets_a_reset_and_the_rest_port_unreachable() {
    in_both_families(|g| {
        g.backends(&[]);
        g.edit(|web| web.external_local = true);
        for frontend in FRONTENDS {
            let [syn, rest @ ..] = openers(OFFICE, frontend);
            let reset = Kind::Tcp { flags: RST | ACK, seq: 0, ack: CLIENT_SEQ + 1, options: Vec::new() };
            assert_eq!(g.send(&syn).answered(), message(frontend, OFFICE, reset));
            for first in rest {
                let outcome = g.send(&first);
                assert_eq!(outcome.answered(), first.error(g.family, frontend, Problem::PortUnreachable, 999));
                assert_eq!(outcome.exit(), Exit::Wire(LAN, mac(OFFICE)));
            }
        }
    });
}

#[test]
fn a_reset_takes_its_numbers_from_the_segment_and_is_never_answered() {
    in_both_families(|g| {
        g.backends(&[]);
        let reset = |flags, seq, ack| message(INGRESS_IP, CLIENT, Kind::Tcp { flags, seq, ack, options: Vec::new() });
        assert_eq!(g.send(&tcp(CLIENT, INGRESS_IP, ACK).data(5)).answered(), reset(RST, BACKEND_SEQ, 0));
        assert_eq!(g.send(&syn(CLIENT, INGRESS_IP).data(5)).answered(), reset(RST | ACK, 0, CLIENT_SEQ + 6));
        g.send(&tcp(CLIENT, INGRESS_IP, RST)).dropped(DropReason::NoBackend);
        g.send(&tcp(CLIENT, port(INGRESS_IP, 22), RST)).dropped(DropReason::NoService);
    });
}

#[test]
fn an_unlisted_port_is_rejected_where_the_whole_address_is_ours_and_else_passed() {
    in_both_families(|g| {
        for frontend in [CLUSTER_IP, INGRESS_IP] {
            for first in openers(OFFICE, port(frontend, 22)) {
                assert_eq!(g.send(&first).answered().from.ip(), frontend.ip());
            }
            g.send(&gre(OFFICE, frontend)).dropped(DropReason::NoService);
        }
        for first in [EXTERNAL_IP, OWN_LAN].into_iter().flat_map(|shared| openers(OFFICE, port(shared, 22))) {
            assert_eq!(g.send(&first).passed(), first);
        }
        assert_eq!(g.flows(), []);
    });
}

#[test]
fn an_unallocated_address_in_the_service_range_is_dropped() {
    in_both_families(|g| {
        let vacant = nth(CLUSTER_IP, 77);
        for first in openers(POD, vacant).into_iter().chain([ping(POD, vacant), gre(POD, vacant)]) {
            g.send(&first).dropped(DropReason::NoService);
        }
    });
}

#[test]
fn a_refusal_leaves_no_state() {
    in_both_families(|g| {
        g.backends(&[]);
        for _ in 0..3 {
            g.send(&udp(CLIENT, INGRESS_IP)).answered();
            g.wait(1);
        }
        assert!(g.worker.table.is_empty());
        g.backends(&[A]);
        assert_eq!(g.open(&udp(CLIENT, INGRESS_IP)).backend, A);
    });
}

#[test]
fn tcp_and_sctp_stay_with_their_backend_even_once_the_service_is_deleted() {
    in_both_families(|g| {
        let talks = [syn(CLIENT, INGRESS_IP), syn(POD, CLUSTER_IP), sctp(CLIENT, INGRESS_IP, Chunk::Init, 0)]
            .map(|first| g.establish(&first));
        let changes: [fn(&mut Gateway); 4] =
            [|g| g.backends(&[B]), |g| g.backends(&[]), Gateway::delete_service, |g| g.serve(service(0, &[B]))];
        for change in changes {
            change(g);
            talks.iter().for_each(|talk| g.carries(talk));
        }
    });
}

#[test]
fn a_one_way_udp_flow_ends_with_its_backend_although_its_packets_refresh_it() {
    in_both_families(|g| {
        let talk = g.open(&udp(CLIENT, INGRESS_IP));
        g.relay(&talk, &talk.up());
        g.backends(&[]);
        assert_eq!(g.send(&talk.up()).answered().kind, Kind::Error(Problem::PortUnreachable));
        assert_eq!(g.flows(), []);
    });
}

#[test]
fn a_udp_flow_moves_when_its_backend_stops_serving_or_changes_its_port() {
    in_both_families(|g| {
        let mut talk = g.establish(&udp(POD, CLUSTER_IP));
        g.edit(|web| set_backends(web, &[B], &[A]));
        g.carries(&talk);
        for next in [B, port(B, 9090)] {
            g.backends(&[next]);
            talk = g.open(&talk.up());
            assert_eq!((talk.backend, g.flows().len()), (next, 1));
            g.carries(&talk);
        }
    });
}

#[test]
fn a_udp_flow_ends_with_its_service() {
    in_both_families(|g| {
        let talks = [POD, OFFICE].map(|client| g.establish(&udp(client, CLUSTER_IP)));
        talks.iter().for_each(|talk| g.carries(talk));
        g.delete_service();
        g.send(&talks[0].up()).dropped(DropReason::NoService);
        g.send(&talks[1].down()).dropped(DropReason::NoFlow);
        assert_eq!(g.flows(), []);
    });
}

#[test]
fn until_the_services_are_synced_no_flow_is_ended() {
    in_both_families(|g| {
        let talk = g.establish(&udp(CLIENT, INGRESS_IP));
        g.builder.set_readiness(Readiness::Starting);
        g.backends(&[B]);
        g.carries(&talk);
        g.send(&udp(OFFICE, INGRESS_IP)).dropped(DropReason::Starting);
        g.send(&udp(OFFICE, nth(CLUSTER_IP, 1))).dropped(DropReason::Starting);

        g.builder.set_readiness(Readiness::Restored);
        g.carries(&talk);
        assert_eq!(g.open(&udp(OFFICE, INGRESS_IP)).backend, B);

        g.builder.set_readiness(Readiness::Synced);
        assert_eq!(g.open(&talk.up()).backend, B);
    });
}

#[test]
fn affinity_is_shared_by_the_frontends_and_survives_new_backends() {
    in_both_families(|g| {
        g.edit(|web| web.affinity = Some(100));
        let clients = || (0..32).map(|n| nth(OFFICE, n));
        clients().for_each(|client| _ = g.open(&syn(client, CLUSTER_IP)));
        g.backends(&[A, B, FAR]);
        for frontend in FRONTENDS {
            assert!(clients().all(|client| g.open(&syn(port(client, 5000), frontend)).backend == A));
        }
        assert!(clients().any(|client| g.open(&udp(client, CLUSTER_IP)).backend != A), "each port has its own");
    });
}

#[test]
fn with_affinity_a_new_clients_port_does_not_choose_its_backend() {
    in_both_families(|g| {
        g.backends(&[A, B, FAR]);
        g.edit(|web| web.affinity = Some(1));
        let chosen = (0..32).map(|n| {
            g.wait(5);
            g.open(&syn(port(CLIENT, 5000 + n), INGRESS_IP)).backend
        });
        assert_eq!(chosen.collect::<BTreeSet<_>>().len(), 1);
    });
}

#[test]
fn affinity_is_refreshed_by_each_connection_and_ends_after_its_timeout() {
    for timeout in [100, 86_400] {
        in_both_families(|g| {
            g.edit(|web| web.affinity = Some(timeout));
            let all_on_a = |g: &mut Gateway, from: u16| {
                let chosen = g.send_all((0..32).map(|n| syn(port(nth(CLIENT, n), from), INGRESS_IP)));
                chosen.iter().all(|outcome| outcome.forwarded().to == A)
            };
            assert!(all_on_a(g, 1));
            g.backends(&[A, B]);
            for from in [2, 3] {
                g.wait(timeout);
                assert!(all_on_a(g, from));
            }
            g.wait(timeout + 1);
            assert!(!all_on_a(g, 4));
        });
    }
}

#[test]
fn affinity_lets_go_of_a_terminating_backend_while_open_connections_stay() {
    in_both_families(|g| {
        g.edit(|web| web.affinity = Some(10_800));
        let old = g.connect(CLIENT, INGRESS_IP);
        g.edit(|web| set_backends(web, &[B], &[A]));
        assert_eq!(g.connect(port(CLIENT, 4001), INGRESS_IP).backend, B);
        g.carries(&old);

        g.backends(&[A, B]);
        assert_eq!(backends_of(g, CLIENT, INGRESS_IP), [B]);
    });
}

#[test]
fn a_frontend_passes_from_one_service_to_another_in_one_change() {
    in_both_families(|g| {
        let talk = g.establish(&udp(CLIENT, INGRESS_IP));
        let heir = ServiceSpec { name: service_name(1), ..service(0, &[B]) };
        g.builder.set_services([(service_name(1), Some(heir.into())), (service_name(0), None)]);
        assert_eq!(g.open(&talk.up()).backend, B);
        g.send(&ping(CLIENT, INGRESS_IP)).answered();

        g.builder.set_services([(service_name(1), None)]);
        g.send(&ping(CLIENT, INGRESS_IP)).passed();
    });
}

#[test]
fn a_kept_source_gets_another_port_to_reach_one_backend_through_two_frontends() {
    in_both_families(|g| {
        g.serve(service(1, &[A]));
        let talks = [g.connect(POD, CLUSTER_IP), g.connect(POD, nth(CLUSTER_IP, 1))];
        assert_eq!((talks[0].source, talks[1].source.ip()), (POD, POD.ip()));
        assert_ne!(talks[1].source.port(), POD.port());
        talks.iter().for_each(|talk| g.carries(talk));
    });
}

#[test]
fn with_nat_forwarding_a_port_is_never_changed() {
    in_both_families(|g| {
        g.serve(crate::spec::ServiceSpec { forwarding: Some(crate::spec::Forwarding::Nat), ..service(1, &[A]) });
        let first = g.connect(POD, CLUSTER_IP);
        g.send(&syn(POD, nth(CLUSTER_IP, 1))).dropped(DropReason::FlowClash);
        g.carries(&first);
        g.close(&first);
        assert_eq!(g.connect(POD, nth(CLUSTER_IP, 1)).source, POD);
    });
}

#[test]
fn a_closed_flow_gives_way_to_a_direct_connection_to_its_backend() {
    in_both_families(|g| {
        let talk = g.connect(POD, CLUSTER_IP);
        g.close(&talk);
        g.send(&talk.down().flags(SYN | ACK).ack_plus(1 << 28)).passed();
        assert_eq!(g.flows(), []);
    });
}

#[test]
fn only_what_the_host_itself_sent_is_admitted_as_the_hosts() {
    in_both_families(|g| {
        g.edit(|web| web.access.internal_only = true);
        g.send_by(Way::Routed(WAN, LO), &syn(CLIENT, INGRESS_IP)).dropped(DropReason::InternalOnly);
        for (source, verdict) in [(CLIENT, Verdict::Dropped(DropReason::Spoofed)), (OWN_WAN, Verdict::Forwarded)] {
            let pieces = split(&udp(source, INGRESS_IP).data(2000).frame(g.family), 7, 1200);
            let verdicts: Vec<_> = pieces.iter().map(|piece| g.send_frame(Way::Host(WAN), piece).verdict).collect();
            assert_eq!(verdicts, [Verdict::Held, verdict]);
        }
    });
}

#[test]
fn a_range_of_ports_with_the_same_backends_shares_one_table() {
    const PORTS: u16 = 1000;
    let mut g = Gateway::new(Family::V4, 16);
    let mut spec = ServiceSpec { forwarding: Some(Forwarding::Nat), ..service(0, &[A, B]) };
    let numbered = |number| {
        let mut port = PortSpec { port: number, ..spec.ports[0].clone() };
        port.frontends.truncate(1);
        port.frontends[0].address.set_port(number);
        port.backends.iter_mut().for_each(|backend| backend.address.set_port(number));
        port
    };
    spec.ports = (1..=PORTS).map(numbered).collect();
    g.serve(spec);
    let table = |number| {
        let to = g.family.socket(port(CLUSTER_IP, number));
        let frontend = g.tables().frontend(&crate::address::Tuple::new(Protocol::Tcp, to, to)).unwrap();
        std::ptr::from_ref(frontend.port.maglev[0].slot(0, |_| 0).unwrap())
    };
    assert!((2..=PORTS).all(|number| table(number) == table(1)));
    assert_eq!(g.open(&syn(POD, port(CLUSTER_IP, 700))).backend.port(), 700);
}
