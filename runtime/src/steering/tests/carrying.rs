//! The programs forward a packet just as the pipeline would.

use std::collections::BTreeSet;

use causeway_dataplane::Phase;
use fastrand::Rng;

use super::talks::{Segment, Talk, services};
use super::twins::{self, LAN, PODS, Twins, WAN, WAN_MTU, Way};
use super::*;
use crate::worker;

const CASES: u64 = 400;

/// Runs `case` on empty tables until it has fallen within one tick, so that both clocks gave the same time throughout.
fn within_a_tick(twins: &mut Twins, mut case: impl FnMut(&mut Twins, Tick) -> Result<(), String>) {
    for _ in 0..1000 {
        for side in [&twins.fast, &twins.plain] {
            let (tables, far) = (side.builder.tables(), 40 * 86_400 * 4);
            side.age(far);
            side.table.sweep(0..usize::MAX, worker::now(), tables.lifetimes(), tables.stamps());
        }
        twins.change(|builder| builder.set_services(services(2, &[])));
        let Some(now) = twins::now() else { continue };
        let outcome = case(twins, now);
        if twins::now() == Some(now) {
            return outcome.unwrap_or_else(|difference| panic!("{difference}"));
        }
    }
    panic!("no case was quick enough");
}

fn same<T: PartialEq + std::fmt::Debug>(what: &str, fast: T, plain: T) -> Result<(), String> {
    if fast == plain { Ok(()) } else { Err(format!("{what}:\n  programs {fast:02x?}\n  pipeline {plain:02x?}")) }
}

/// Gives the frame to both twins, and says at which hook the programs carried it.
fn give(
    twins: &mut Twins,
    talk: &mut Talk,
    (side, way, frame): (usize, Way, Vec<u8>),
    now: Tick,
) -> Result<Option<Way>, String> {
    let (carried, expected) = (twins.carry(way, &frame, 0), twins.plain.run(way, &frame, now));
    let (what, hook) = (format!("{way:?} {frame:02x?}"), carried.as_ref().map(|(hook, _)| *hook));
    match (carried, &expected) {
        (None, _) => same(&what, &twins.fast.run(way, &frame, now), &expected)?,
        (Some(_), None) => return Err(format!("only the programs forward {what}")),
        (Some((hook, sent)), Some(expected)) => {
            // At tc the kernel fills the MACs in, unless the packet has an order.
            let has_macs = matches!(hook, Way::Xdp(_)) || sent.frame[..12] != frame[..12];
            let compared = if has_macs { 0 } else { 12 }..expected.frame.len();
            same(&what, (sent.link, &sent.frame[compared.clone()]), (expected.link, &expected.frame[compared]))?;
        }
    }
    if let Some(sent) = expected.filter(|_| side == 0) {
        talk.learn(&sent.frame, twins.plain.builder.tables().link_index(sent.link).unwrap());
    }
    same(&what, twins.fast.flows(now), twins.plain.flows(now)).map(|()| hook)
}

fn disturb(twins: &mut Twins, rng: &mut Rng, now: Tick) {
    let mut new = None;
    match rng.u8(..8) {
        0 => new = Some(services(rng.usize(1..=2), &[])),
        1 => new = Some(services(2, [&["192.168.50.7"][..], &["198.51.100.0/24"], &[]][rng.usize(..3)])),
        2 => twins.network.routes[rng.usize(..6)].mtu = rng.bool().then_some(1360),
        3 => twins.network.neighbours[rng.usize(..8)].mac[5] = rng.u8(..),
        4 => twins.policy.mss_clamp = rng.bool(),
        5 => {
            let port = 4000 + rng.u16(..4);
            for side in [&twins.fast, &twins.plain] {
                side.table.visit(0..usize::MAX, now, side.builder.tables().lifetimes(), |it| it.client.port() == port);
            }
        }
        _ => {
            let ticks = [1, 2, 19, 64, 119, 120, 470, 476, 477, 1190, 1191][rng.usize(..11)];
            [&twins.fast, &twins.plain].into_iter().for_each(|side| side.age(ticks));
        }
    }
    let change = |builder: &mut TablesBuilder| new.iter().for_each(|new| builder.set_services(new.clone()));
    if rng.bool() { twins.change(change) } else { twins.change_without_renewal(change) }
}

#[test]
fn any_frames_leave_the_same_bytes_flows_and_counts_by_either_path() {
    let first = std::env::var("CAUSEWAY_SEED").map_or(0, |seed| seed.parse::<u64>().unwrap() * CASES);
    let (mut twins, mut hooks, mut steps, mut carried) = (Twins::new(), BTreeSet::new(), BTreeSet::new(), 0);
    for seed in first..first + CASES {
        within_a_tick(&mut twins, |twins, now| {
            let (mut rng, before) = (Rng::with_seed(seed), twins.counts());
            let mut talks = Vec::from_iter((4000..4004).map(|port| Talk::any(&mut rng, port)));
            for _ in 0..80 {
                if rng.u8(..24) == 0 {
                    disturb(twins, &mut rng, now);
                }
                let talk = &mut talks[rng.usize(..4)];
                let (packet, client) = (talk.speak(&mut rng), talk.sides[0].unwrap().1);
                let phase =
                    |twins: &Twins| twins.plain.flows(now).iter().find(|it| it.client == client).map(|it| it.phase);
                let old = phase(twins);
                if let Some(hook) = give(twins, talk, packet, now).map_err(|it| format!("case {seed}: {it}"))? {
                    carried += 1;
                    hooks.insert((hook, client.is_ipv6()));
                    steps
                        .extend(old.zip(phase(twins)).filter(|(old, new)| old != new).map(|(a, b)| (a as u8, b as u8)));
                }
            }
            let since = |(after, before): (&Vec<u64>, &Vec<u64>)| {
                Vec::from_iter(after.iter().zip(before).map(|(a, b)| a.wrapping_sub(*b)))
            };
            let [fast, plain] = [0, 1].map(|side| since((&twins.counts()[side], &before[side])));
            same(&format!("case {seed}: counts"), fast, plain)
        });
    }
    assert!(carried > 20 * CASES, "the programs carried only {carried} packets");
    let wires = [LAN, PODS, WAN].into_iter().flat_map(|link| [Way::Tc(link), Way::Xdp(link)]);
    for way in wires.chain([Way::Routed(0, twins::PORT), Way::Routed(0, LAN), Way::Routed(PODS, WAN)]) {
        assert!(hooks.contains(&(way, false)) && hooks.contains(&(way, true)), "nothing was carried at {way:?}");
    }
    use Phase::*;
    let tcp = [(Opening, Accepted), (Accepted, Established), (Established, ClientClosed), (Established, BackendClosed)];
    let others = [
        (ClientClosed, Closed),
        (BackendClosed, Closed),
        (Established, Closed),
        (OneWay, Exchange),
        (Exchange, Stream),
    ];
    for (old, new) in tcp.into_iter().chain(others) {
        assert!(steps.contains(&(old as u8, new as u8)), "the programs never took a flow from {old} to {new}");
    }
}

/// A client on `wan` whose first packet has been through a worker.
fn opened(twins: &mut Twins, is_tcp: bool, family: Family, now: Tick) -> Talk {
    let mut talk = Talk::new(is_tcp, Way::Tc(WAN), family.at("198.51.100.8:4000"), family.at("10.43.0.1:80"));
    let sent = twins.fast.run(Way::Tc(WAN), &talk.frame(0, &Segment::new("S", [0, 0], 0)), now).unwrap();
    talk.learn(&sent.frame, PODS);
    talk
}

fn is_carried(twins: &Twins, talk: &Talk, side: usize, segment: &Segment, gso_size: u32) -> bool {
    twins.carry(talk.sides[side].unwrap().0, &talk.frame(side, segment), gso_size).is_some()
}

#[test]
fn a_short_connection_needs_a_worker_only_for_its_syn() {
    let mut twins = Twins::new();
    for family in Family::BOTH {
        within_a_tick(&mut twins, |twins, now| {
            let talk = opened(twins, true, family, now);
            same("shown as carried", twins.fast.is_carried(&twins.fast.flows(now)[0]), true)?;
            let rest =
                [(1, "SA", [9, 1]), (0, "A", [1, 10]), (0, "AF", [1, 10]), (1, "AF", [10, 2]), (0, "A", [2, 11])];
            for (side, flags, numbers) in rest {
                same(flags, is_carried(twins, &talk, side, &Segment::new(flags, numbers, 0), 0), true)?;
            }
            same("phase", twins.fast.flows(now)[0].phase, Phase::Closed)
        });
    }
}

#[test]
fn gso_is_counted_and_measured_by_its_segments_and_keeps_a_fin_in_the_window() {
    let mut twins = Twins::new();
    for (family, headers) in [(Family::V4, 40), (Family::V6, 60)] {
        within_a_tick(&mut twins, |twins, now| {
            let talk = opened(twins, true, family, now);
            is_carried(twins, &talk, 1, &Segment::new("SA", [0, 1], 0), 0);
            is_carried(twins, &talk, 0, &Segment::new("A", [1, 1], 0), 0);
            let (before, most) = (twins.path.counts.total(), WAN_MTU - headers);
            // Its first segment is just too near to be stored, and its last is not.
            let burst = Segment::new("A", [16_000, 1], 3000);
            same("too large", is_carried(twins, &talk, 1, &burst, most + 1), false)?;
            same("fits", is_carried(twins, &talk, 1, &burst, most), true)?;
            let after = twins.path.counts.total();
            let counted = (after.forwarded - before.forwarded, after.bytes - before.bytes);
            same("counted", counted, (3, 3000 + 3 * u64::from(14 + headers)))?;
            same("stored", twins.fast.flows(now)[0].sequences[1], 16_000 + 2 * most)
        });
    }
}

#[test]
fn a_datagram_follows_those_of_its_flow_that_a_worker_still_has() {
    let mut twins = Twins::new();
    let socket = unbound_socket();
    twins.steering.sockets.set(None, 0, socket.as_fd()).unwrap();
    twins.steering.add_services(&Vec::from_iter(services(2, &[]).into_iter().flat_map(|(_, service)| service)));
    let (holds, datagram) = (twins.steering.sockets.holds.clone(), Segment::new("", [0, 0], 10));
    for _ in 0..1000 {
        let (talk, started) = (
            Talk::new(false, Way::Tc(LAN), Family::V4.at(CLIENT), Family::V4.at("10.43.0.1:80")),
            std::time::Instant::now(),
        );
        twins.fast.table.visit(0..usize::MAX, worker::now(), twins.fast.builder.tables().lifetimes(), |_| true);
        twins.change(|builder| builder.set_services(services(2, &[])));
        let mut carried = vec![is_carried(&twins, &talk, 0, &datagram, 0)];
        for sends_on in [false, true, true, true] {
            twins.fast.run(Way::Tc(LAN), &talk.frame(0, &datagram), worker::now()).unwrap();
            // The first time, the worker has decided and has yet to send. Each later time it sends two.
            (0..2 * u8::from(sends_on)).for_each(|_| twins.fast.pipeline.release_holds(&holds));
            carried.push(is_carried(&twins, &talk, 0, &datagram, 0));
        }
        if started.elapsed() < Duration::from_millis(9) {
            return assert_eq!(carried, [false, false, true, true, true]);
        }
        std::thread::sleep(Duration::from_millis(11));
    }
    panic!("no attempt was quicker than a hold");
}

#[test]
fn counters_past_the_stripes_are_counted_too() {
    let mut twins = Twins::new();
    let (name, service) = services(2, &[]).remove(1);
    let mut large = ServiceSpec::clone(&service.unwrap());
    let backend = large.ports[0].backends[0];
    let at = |port| BackendSpec { address: SocketAddr::new(backend.address.ip(), port), ..backend };
    large.ports[0].backends = (1..=causeway_dataplane::layout::STRIPED_COUNTERS as u16).map(at).collect();
    twins.change(|builder| builder.set_services([(name.clone(), Some(Arc::new(large.clone())))]));
    let (name, service) = services(2, &[]).remove(0);
    twins.change(|builder| builder.set_services([(name.clone(), service.clone())]));

    let talk = opened(&mut twins, false, Family::V4, worker::now());
    assert!(is_carried(&twins, &talk, 1, &Segment::new("", [0, 0], 100), 0));
    let traffic = twins.fast.builder.service_totals(&name).unwrap().traffic;
    assert_eq!((traffic.packets, traffic.bytes), ([1, 1], [42, 142]));
}
