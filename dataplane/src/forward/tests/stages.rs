//! Which first packets are decided in stages. Were none, every dialogue would still pass, by the general path.

use arrayvec::ArrayVec;

use super::*;
use crate::Frame;
use crate::address::Tuple;
use crate::conntrack::Signal;
use crate::cpu::Cpu;
use crate::decide::{Context, Stages};

/// Takes a datagram through the stages alone, and gives the source of the flow that they make.
fn staged(g: &Gateway, link: u32, from: At, to: At) -> Option<At> {
    if g.family == Family::V6 { staged_in::<true>(g, link, from, to) } else { staged_in::<false>(g, link, from, to) }
}

fn staged_in<const V6: bool>(g: &Gateway, link: u32, from: At, to: At) -> Option<At> {
    let context = Context { tables: g.tables(), flows: g.worker.table.flows(), now: g.now() };
    let stages = Stages::<V6, false>::new(&context, g.worker.pipeline.counters());
    let tuple = Tuple::new(Protocol::Udp, g.family.socket(from), g.family.socket(to));
    let (mut bytes, arrival, mut decided) =
        (udp(from, to).frame(g.family), g.tables().wire_arrival(link), ArrayVec::new());
    let hash = context.flows.key.hash(&tuple);
    stages.decide_from(Cpu::PORTABLE, &[Frame::new(&mut bytes, arrival)], 0, |_| Some(hash), &mut decided);
    let reply = stages.commit(decided.first()?, tuple.to_wire(), Signal::Datagram, arrival.link(), 0)?.ok()?;
    let source = Tuple::from_wire(&reply, V6, Protocol::Udp).destination();
    Some(At::new(g.family.narrow(source.ip()), source.port()))
}

#[test]
fn ordinary_flows_are_made_in_stages_and_refused_ones_are_left_out() {
    in_both_families(|g| {
        assert_eq!(staged(g, PODS, POD, CLUSTER_IP), Some(POD));
        assert_eq!(staged(g, WAN, CLIENT, INGRESS_IP).unwrap().ip(), OWN_PODS.ip());
        assert_eq!(staged(g, WAN, CLIENT, CLUSTER_IP), None);
        assert_eq!(staged(g, WAN, OFFICE, INGRESS_IP), None);
    });
}

#[test]
fn the_stages_go_on_to_another_snat_port_when_the_first_is_taken() {
    in_both_families(|g| {
        let first = staged(g, WAN, CLIENT, INGRESS_IP).unwrap();
        assert_ne!(staged(g, WAN, CLIENT, EXTERNAL_IP).unwrap(), first);
    });
}

#[test]
fn a_flow_out_of_an_ipsec_device_is_known_as_decrypted_from_its_first_packet() {
    in_both_families(|g| {
        g.open_by(Way::Decrypted(TUN, TUNNEL), &udp(VPN, port(OWN_LAN, NODE_PORT)));
        assert!(g.flows()[0].flags.has(crate::Flags::DECRYPTED));
    });
}

#[test]
fn an_ipv6_packet_with_a_mapped_address_opens_no_flow() {
    let g = &mut Gateway::new(Family::V6, 16);
    for (offset, address) in [(8, CLIENT), (24, INGRESS_IP)] {
        let mut frame = udp(CLIENT, INGRESS_IP).frame(Family::V6);
        frame[ETHERNET + offset..][..16].copy_from_slice(&address.ip().to_ipv6_mapped().octets());
        g.send_frame(Way::In(WAN), &frame);
    }
    assert_eq!(g.flows(), []);
}

#[test]
fn two_datagrams_of_one_flow_in_a_batch_count_once_against_the_clients_rate() {
    in_both_families(|g| {
        g.configure(|host| host.policy.limits.internet_facing.new_flows_per_second = Some(2));
        let effects = g.send_all([CLIENT, CLIENT, port(CLIENT, 5000)].map(|client| udp(client, INGRESS_IP)));
        assert!(effects.iter().all(|effect| effect.verdict == Verdict::Forwarded));
    });
}
