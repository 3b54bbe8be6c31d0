//! The shortcuts that are made with no packet at hand, by which the programs carry a flow.

use super::*;
use crate::address::Tuple;
use crate::conntrack::{Direction, Shortcut};
use crate::route::HopKey;
use crate::{Banks, Flags, PortableFlow, TableSize, is_carried, renew_shortcuts, revise_shortcuts};

/// Shows the programs the gateway's tables, in a bank that they have not been in.
fn mirror(g: &mut Gateway, banks: &mut Banks) {
    g.builder.restamp_all();
    banks.mirror(&mut g.builder, 1);
}

pub fn programs(g: &mut Gateway) -> Banks {
    let Ok(memory) = zeros(Banks::LINES * TableSize::LINE_BYTES);
    let mut banks = Banks::new(Box::new(memory));
    mirror(g, &mut banks);
    banks
}

pub fn renew(g: &Gateway, banks: &Banks) {
    renew_shortcuts(g.tables(), &g.worker.table, banks, 0..usize::MAX, g.now());
}

/// The shortcuts of the first flow that still hold, forward and back.
pub fn shortcuts(g: &Gateway) -> [Option<Shortcut>; 2] {
    let (flows, flow) = (g.worker.table.flows(), g.flows()[0]);
    let (found, _) = flows.find(&Tuple::new(flow.protocol, flow.client, flow.frontend)).unwrap();
    let holds = |shortcut: &Shortcut| shortcut.epoch() != 0 && shortcut.is_current(g.tables().stamps());
    Direction::BOTH.map(|direction| Some(flows.record(found.id).unwrap().shortcut(direction)).filter(holds))
}

pub fn carried(g: &Gateway) -> bool {
    is_carried(g.tables(), &g.worker.table, &g.flows()[0])
}

/// Requires that a renewal gives the shortcuts that packets by these ways leave, and says whether it also does so for a
/// flow that has lost its old ones.
#[track_caller]
fn foresees(g: &mut Gateway, first: &Message, [up, down]: [Way; 2]) -> bool {
    let decisions = |g: &Gateway| shortcuts(g).map(|it| it.map(|it| (it.arrival(), it.hop(), it.counter())));
    let mut banks = programs(g);
    let talk = g.open_by(up, first);
    for (way, message) in [(down, talk.down()), (up, talk.up())] {
        g.send_by(way, &message).forwarded();
    }
    let of_packets = decisions(g);
    assert!(carried(g));

    mirror(g, &mut banks);
    assert!(!carried(g));
    renew(g, &banks);
    assert_eq!(decisions(g), of_packets);

    mirror(g, &mut banks);
    g.sweep();
    renew(g, &banks);
    decisions(g) == of_packets
}

#[test]
fn a_renewed_shortcut_is_the_one_that_a_packet_would_leave() {
    let ways = [
        (CLIENT, Way::In(WAN)),
        (VPN, Way::In(TUN)),
        (VPN, Way::Decrypted(TUN, TUNNEL)),
        (OFFICE, Way::Routed(LAN, WAN)),
        (OWN_LAN, Way::Host(WAN)),
        // A transparent proxy on the host.
        (OFFICE, Way::Host(HOST_PORT)),
    ];
    for (client, way) in ways {
        in_both_families(|g| assert!(foresees(g, &udp(client, INGRESS_IP), [way, Way::In(PODS)]), "{way:?}"));
    }
}

#[test]
fn a_renewal_expects_decrypted_packets_only_from_behind_a_tunnel() {
    for (client, way) in [(CLIENT, Way::Decrypted(WAN, TUNNEL)), (OFFICE, Way::In(LAN)), (OWN_LAN, Way::Host(WAN))] {
        in_both_families(|g| {
            g.configure(|host| [CLIENT, OWN_LAN].into_iter().for_each(|peer| host.protect(peer)));
            assert!(foresees(g, &udp(client, INGRESS_IP), [way, Way::In(PODS)]), "{way:?}");
        });
    }
}

#[test]
fn a_renewal_expects_the_replies_of_a_link_with_no_hooks_after_routing() {
    in_both_families(|g| {
        let container = at([172, 18, 0, 9], 80);
        g.configure(|host| host.network.neighbours.extend(neighbours(UNHOOKED, container)));
        g.backends(&[container]);
        assert!(foresees(g, &udp(POD, CLUSTER_IP), [Way::In(PODS), Way::Routed(UNHOOKED, PODS)]));
    });
}

#[test]
fn a_renewal_follows_a_rule_for_the_link_that_the_replies_come_by() {
    in_both_families(|g| {
        g.configure(Host::route_by_link);
        assert!(foresees(g, &udp(CLIENT, INGRESS_IP), [Way::In(LAN), Way::In(PODS)]));
    });
}

#[test]
fn a_renewal_follows_a_rule_for_the_hosts_own_replies() {
    in_both_families(|g| {
        let from_host = |_| RuleSpec { link: Some("lo".into()), ..RuleSpec::default() };
        g.configure(|host| host.route_by(from_host, "198.51.100.0/24", (LAN, Some(LAN_ROUTER))));
        g.backends(&[port(OWN_LAN, 6443)]);
        assert!(foresees(g, &udp(CLIENT, INGRESS_IP), [Way::In(LAN), Way::Host(LAN)]));
    });
}

#[test]
fn only_the_old_shortcut_tells_that_a_client_comes_by_a_loose_link() {
    in_both_families(|g| {
        g.configure(|host| host.interface(LAN).loose_reverse_path = true);
        assert!(!foresees(g, &udp(VPN, INGRESS_IP), [Way::In(LAN), Way::In(PODS)]));
    });
}

#[test]
fn a_masqueraded_flow_is_renewed_and_the_kernel_forwards_its_replies() {
    in_both_families(|g| {
        g.configure(|host| _ = host.masquerade());
        assert!(foresees(g, &udp(POD, REMOTE), [Way::Routed(PODS, WAN), Way::In(WAN)]));
        let onward = HopKey::Inject { link: g.tables().link_id(WAN), is_forwarded: true };
        assert_eq!(shortcuts(g)[1].unwrap().hop(), g.tables().network.hop_ids[&onward]);
    });
}

type Step = fn(&mut Gateway);

/// Requires that after each step, on a new gateway, a renewal gives just these directions a shortcut.
fn renews(before: Step, cases: &[(&str, Step, [bool; 2])]) {
    for (case, step, expected) in cases {
        let g = &mut Gateway::new(Family::V4, 16);
        let mut banks = programs(g);
        before(g);
        step(g);
        mirror(g, &mut banks);
        renew(g, &banks);
        assert_eq!(shortcuts(g).map(|it| it.is_some()), *expected, "{case}");
    }
}

fn readopt(g: &mut Gateway, change: fn(PortableFlow) -> PortableFlow) {
    let flow = change(g.flows()[0]);
    g.restart(|_| crate::FlowTable::on_heap(16));
    g.serve(service(0, &[A]));
    g.flow_tables().into_iter().for_each(|table| table.adopt(&flow, g.now()).unwrap());
}

#[test]
fn a_connection_is_renewed_unless_a_worker_must_see_its_next_packet() {
    renews(
        |g| _ = g.connect(CLIENT, INGRESS_IP),
        &[
            ("its backend has left", |g| g.backends(&[B]), [true; 2]),
            ("its tie is proven", |g| g.edit(|web| web.affinity = Some(60)), [true; 2]),
            ("it is refused", |g| g.edit(|web| web.access.closed = true), [false; 2]),
            ("it is adopted", |g| readopt(g, |flow| flow), [true; 2]),
            (
                "it is a replica",
                |g| readopt(g, |it| PortableFlow { flags: it.flags | Flags::REPLICA, ..it }),
                [false; 2],
            ),
            ("it lacks its numbers", |g| readopt(g, |it| PortableFlow { sequences: [0; 2], ..it }), [false; 2]),
        ],
    );
}

#[test]
fn a_handshake_is_renewed_unless_it_may_prove_a_tie() {
    renews(
        |g| _ = g.open(&syn(CLIENT, INGRESS_IP)),
        &[("no affinity", |_| {}, [true; 2]), ("affinity", |g| g.edit(|web| web.affinity = Some(60)), [false, true])],
    );
}

#[test]
fn a_udp_flow_that_its_next_packet_would_end_is_not_renewed() {
    renews(
        |g| _ = g.establish(&udp(CLIENT, INGRESS_IP)),
        &[
            ("its backend has left", |g| g.backends(&[B]), [false; 2]),
            ("its source is gone", |g| g.configure(|it| it.interface(PODS).snat_addresses = ips(&[B])), [false, true]),
        ],
    );
    let masquerade: Step = |g| {
        g.configure(|host| _ = host.masquerade());
        let talk = g.open_by(Way::Routed(PODS, WAN), &udp(POD, nth(EXTERNAL_IP, 1)));
        g.carries(&talk);
    };
    renews(masquerade, &[("a Service has its destination", |g| g.serve(service(1, &[B])), [false, true])]);
}

#[test]
fn what_the_programs_cannot_carry_is_not_renewed() {
    let direct: Step = |g| {
        g.edit(|web| web.forwarding = Some(Forwarding::Dsr));
        g.send(&syn(CLIENT, INGRESS_IP));
    };
    let by_two_uplinks: Step = |g| {
        g.configure(|host| {
            host.masquerade();
            host.interface(LAN).scheme = Scheme::InternetFacing;
            host.network.routes.extend(routes("198.18.0.0/24", &[(WAN, Some(WAN_ROUTER)), (LAN, Some(LAN_ROUTER))]));
        });
        let talk = g.open_by(Way::Routed(PODS, WAN), &udp(POD, REMOTE));
        g.send_by(Way::In(WAN), &talk.down()).forwarded();
    };
    let out_of_a_former_tunnel: Step = |g| {
        g.configure(|host| host.protect(CLIENT));
        let talk = g.open_by(Way::Decrypted(WAN, TUNNEL), &udp(CLIENT, INGRESS_IP));
        g.carries(&talk);
        g.configure(|host| host.ipsec = IpsecSpec::default());
    };
    renews(
        |_| {},
        &[
            ("SCTP", |g| _ = g.establish(&sctp(CLIENT, INGRESS_IP, Chunk::Init, 0)), [false; 2]),
            ("direct server return", direct, [true, false]),
            ("either of two uplinks", by_two_uplinks, [false, true]),
            ("a tunnel that is gone", out_of_a_former_tunnel, [false; 2]),
        ],
    );
}

#[test]
fn a_first_reply_is_carried_only_if_its_scheme_was_noted_when_the_flow_opened() {
    in_both_families(|g| {
        g.open(&udp(CLIENT, INGRESS_IP));
        let banks = programs(g);
        renew(g, &banks);
        assert_eq!(shortcuts(g).map(|it| it.is_some()), [true, false]);
        g.delete_flows();
        g.open(&udp(CLIENT, INGRESS_IP));
        assert!(carried(g) && g.flows()[0].flags.has(Flags::REPLY_INTERNAL));
    });
}

#[test]
fn a_flow_counts_as_carried_only_with_a_bank_on_a_carried_link_and_in_tcp_or_udp() {
    in_both_families(|g| {
        let talk = g.establish(&udp(CLIENT, INGRESS_IP));
        assert!(!carried(g));
        for (uncarried, expected) in [(TUN, true), (PODS, false)] {
            g.configure(|host| host.wiring.uncarried = vec![uncarried]);
            programs(g);
            g.carries(&talk);
            assert_eq!(carried(g), expected);
        }
        g.delete_flows();
        g.configure(|host| host.wiring.uncarried.clear());
        programs(g);
        g.establish(&sctp(CLIENT, INGRESS_IP, Chunk::Init, 0));
        assert!(!carried(g));
    });
}

#[test]
fn a_new_route_revises_the_shortcuts_of_the_flows_in_its_prefix() {
    in_both_families(|g| {
        let banks = programs(g);
        let talk = g.establish(&udp(DATA_CENTRE, INGRESS_IP));
        let revise = |g: &Gateway, banks, prefix| {
            for table in g.flow_tables() {
                revise_shortcuts(g.tables(), table, banks, &nets(&[prefix]), g.now());
            }
            carried(g)
        };
        let mut host = Host::default();
        host.network.routes.extend(routes("172.17.0.0/24", &[(LAN, Some(NODE))]));
        g.builder.set_routing(host.routing(), &[]);
        assert!(revise(g, Some(&banks), "172.17.0.0/24"));
        assert_eq!(g.relay(&talk, &talk.down()).exit(), Exit::Wire(LAN, mac(NODE)));
        assert!(revise(g, None, "172.17.1.0/24"));
        assert!(!revise(g, None, "10.42.0.11/32"));
    });
}

#[test]
fn a_new_ipsec_policy_leaves_no_shortcut_for_cleartext() {
    for first_way in [Way::In(LAN), Way::Routed(LAN, WAN)] {
        in_both_families(|g| {
            let mut banks = programs(g);
            let talk = Talk { way: Way::In(LAN), ..g.open_by(first_way, &udp(OFFICE, INGRESS_IP)) };
            g.carries(&talk);
            g.configure(|host| host.protect(OFFICE));
            mirror(g, &mut banks);
            renew(g, &banks);
            g.send(&talk.up()).dropped(DropReason::Spoofed);
        });
    }
}
