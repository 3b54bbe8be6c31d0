//! What the pipeline costs under harder conditions, each beside the easy case in alternating slices, best against best.

use std::sync::Barrier;
use std::time::Duration;

use causeway_dataplane::spec::Protocol;

use crate::floor::Floor;
use crate::report::{OURS, Report, Target};
use crate::rig::{Rig, SLICE};
use crate::workload::{Kind, PODS, WAN, Workload, mix, shuffled};

const UDP: [Kind; 3] = [Kind::Udp; 3];

/// The best time of each of two things that take turns.
fn side_by_side(rounds: u32, mut first: impl FnMut() -> f64, mut second: impl FnMut() -> f64) -> (f64, f64) {
    (0..rounds).fold((f64::MAX, f64::MAX), |best, _| (best.0.min(first()), best.1.min(second())))
}

fn established(workload: Workload, handshake: [Kind; 3]) -> (Rig, Vec<(std::net::SocketAddr, std::net::SocketAddr)>) {
    let (mut rig, _) = Rig::new(workload, workload.flows);
    let replies = rig.establish(handshake);
    (rig, replies)
}

/// The rows that compare with UDP requests to `flows` established flows.
pub fn established_flows(report: &mut Report, flows: u32, rounds: u32) {
    let workload = Workload::of(flows);
    let (mut easy, replies) = established(workload, UDP);
    let mut compare = |name: &str, most: f64, hard: &mut dyn FnMut() -> f64| {
        let (base, cost) = side_by_side(rounds, || easy.requests(), hard);
        crate::compare(report, name, (OURS, cost), ("UDP requests", base), Target::AtMost(most));
    };

    let tcp = Workload { protocol: Protocol::Tcp, ..workload };
    let (mut rig, tcp_replies) = established(tcp, [Kind::Syn, Kind::SynAck, Kind::Data(1)]);
    // Each packet stands for a full segment, and the clock goes as at a million packets a second.
    let mut sent = vec![[1; 2]; flows as usize];
    for (name, link) in [("TCP requests, clock advancing", WAN), ("TCP replies, clock advancing", PODS)] {
        compare(name, 1.3, &mut || {
            rig.clock += Duration::from_micros(SLICE.into());
            rig.slice(|flow| {
                let seq = &mut sent[flow as usize][usize::from(link == PODS)];
                *seq += 1460;
                (if link == WAN { tcp.ends(flow) } else { tcp_replies[flow as usize] }, Kind::Data(*seq), link)
            })
        });
    }

    let (mut rig, _) = established(Workload { v6: true, ..workload }, UDP);
    compare("IPv6", 1.5, &mut || rig.requests());

    let (mut rig, _) = established(Workload { has_limits: true, ..workload }, UDP);
    compare("With limits", 1.03, &mut || rig.requests());

    let (mut rig, _) = established(Workload { has_access: true, ..workload }, UDP);
    compare("With access", 1.03, &mut || rig.requests());

    let (mut rig, _) = established(Workload { is_logged: true, ..workload }, UDP);
    compare("With the connection log", 1.1, &mut || rig.requests());

    let (mut rig, _) = established(Workload { is_replicated: true, ..workload }, UDP);
    compare("With replication", 1.03, &mut || rig.requests());

    let (mut rig, _) = Rig::new(Workload { flows: 10 * flows, backends: 256, ..workload }, 10 * flows);
    (0..10).for_each(|part| drop(rig.open(part * flows..(part + 1) * flows, Kind::Udp)));
    compare("Ten times the flows, over 4,096 backends", 1.5, &mut || rig.requests());

    let [(mut rig, mut builder), (mut quiet, _)] = [(); 2].map(|()| Rig::new(tcp, flows));
    [&mut rig, &mut quiet].into_iter().for_each(|rig| drop(rig.establish([Kind::Syn, Kind::SynAck, Kind::Data(1)])));
    let (mut changes, mut since_change) = (0, 0.0);
    // Each change takes one backend out and puts the last one back, after every 10 ms of the worker's time.
    let mut churn = || {
        if since_change >= 1e7 {
            (changes, since_change) = (changes + 1, since_change - 1e7);
            let gone = mix(changes.into()) as u32 % tcp.backends;
            let service = tcp.service(changes % tcp.services, (0..tcp.backends).filter(|&backend| backend != gone));
            builder.set_services([(service.name.clone(), Some(service))]);
            rig.tables = builder.tables().clone();
        }
        let nanos = rig.slice(|flow| (tcp.ends(flow), Kind::Data(1), WAN));
        since_change += nanos * f64::from(SLICE);
        nanos
    };
    // Flows feel a change at their next packet, so its cost builds up, and is averaged over several slices.
    (0..4 * flows / SLICE).for_each(|_| _ = churn());
    let mean = |slice: &mut dyn FnMut() -> f64| (0..4).map(|_| slice()).sum::<f64>() / 4.0;
    let mut unchanged = || quiet.slice(|flow| (tcp.ends(flow), Kind::Data(1), WAN));
    let (base, cost) = side_by_side(rounds / 2, || mean(&mut unchanged), || mean(&mut churn));
    crate::compare(report, "100 endpoint changes a second", (OURS, cost), ("quiet", base), Target::AtMost(1.2));

    let mut floor = Floor::new(flows);
    let (cost, least) = side_by_side(rounds, || easy.requests(), || floor.slice());
    crate::compare(report, "Against the two-line floor", (OURS, cost), ("floor", least), Target::AtMost(2.5));

    let mut second = easy.second_worker();
    let shared =
        together(rounds, || easy.requests(), || second.slice(|flow| (replies[flow as usize], Kind::Udp, PODS)));
    let (mut other, other_replies) = established(workload, UDP);
    let apart =
        together(rounds, || easy.requests(), || other.slice(|flow| (other_replies[flow as usize], Kind::Udp, PODS)));
    crate::compare(
        report,
        "Two workers, a direction each",
        ("one table", shared),
        ("a table each", apart),
        Target::AtMost(1.11),
    );
}

/// The best time per packet of two workers that run at once.
fn together(rounds: u32, mut first: impl FnMut() -> f64, mut second: impl FnMut() -> f64 + Send) -> f64 {
    let barrier = Barrier::new(2);
    let in_step = |slice: &mut dyn FnMut() -> f64| (0..rounds).map(|_| (barrier.wait(), slice()).1).collect::<Vec<_>>();
    let (ours, theirs) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| in_step(&mut second));
        (in_step(&mut first), theirs.join().expect("the second worker"))
    });
    ours.iter().zip(theirs).map(|(ours, theirs)| 1.0 / (1.0 / ours + 1.0 / theirs)).fold(f64::MAX, f64::min)
}

/// The cost of a new flow as the Services grow, and as the table overflows.
pub fn new_flows(report: &mut Report, flows: u32) {
    let (step, rounds) = (flows / 16, 16);
    let opener = |workload: Workload| {
        let (mut rig, mut next) = (Rig::new(workload, flows).0, 0);
        // The Services come in no order, as the flows do.
        move || {
            next += step;
            rig.forward(step, |n| (workload.ends(shuffled(next - step + n, flows)), Kind::Udp, WAN))
        }
    };
    let few = Workload { ranges: 100, ..Workload::of(flows) };
    let (base, cost) = side_by_side(rounds, opener(few), opener(Workload { services: 10_000, ..few }));
    crate::compare(
        report,
        "New flows, 10,000 Services of 100 ranges",
        (OURS, cost),
        ("16 Services", base),
        Target::AtMost(2.0),
    );

    let (base, cost) = side_by_side(rounds, opener(few), opener(Workload { has_limits: true, ..few }));
    crate::compare(report, "New flows, with limits", (OURS, cost), ("no limits", base), Target::AtMost(1.05));

    let (base, cost) = side_by_side(rounds, opener(few), opener(Workload { is_replicated: true, ..few }));
    crate::compare(report, "New flows, with replication", (OURS, cost), ("none", base), Target::AtMost(1.1));

    let many = Workload { services: 10_000, ..Workload::of(flows) };
    let (base, cost) = side_by_side(rounds, opener(many), opener(Workload { has_access: true, ..many }));
    let name = "New flows, 10,000 names, 100 zones, 10,000 Services";
    crate::compare(report, name, (OURS, cost), ("no access", base), Target::AtMost(1.2));

    // Enough backends that the table runs out before the SNAT ports do.
    let workload = Workload { flows: flows / 4, backends: 256, protocol: Protocol::Tcp, ..Workload::of(0) };
    let flooded = |max_flows: u32| {
        let (mut rig, mut next) = (Rig::new(workload, max_flows).0, workload.flows);
        let replies = rig.establish([Kind::Syn, Kind::SynAck, Kind::Data(1)]);
        // Every other packet is of an established flow, and must get through. The rest are SYNs that nobody answers.
        move |count: u32| {
            let packet = |n: u32| {
                next += n % 2;
                let flow = mix((next + n).into()) as u32 % workload.flows;
                match n % 4 {
                    0 => (workload.ends(flow), Kind::Data(1), WAN),
                    2 => (replies[flow as usize], Kind::Data(1), PODS),
                    _ => (workload.ends(next), Kind::Syn, WAN),
                }
            };
            let (before, mut position, mut lost) = (rig.tally().flows_created, 0, 0);
            let nanos = rig.run(count, packet, |frame| {
                lost += u64::from(position % 2 == 0 && frame.outgoing().is_none());
                position += 1;
            });
            (nanos, lost, rig.tally().flows_created - before)
        }
    };
    let mut half_full = flooded(flows);
    half_full(flows / 4);
    let base = (0..8).map(|_| half_full(flows / 16).0).fold(f64::MAX, f64::min);
    drop(half_full);
    let mut full = flooded(flows);
    full(2 * flows);
    let resident = crate::memory::resident_bytes();
    let slices: Vec<_> = (0..160).map(|_| full(flows / 8)).collect();
    let cost = slices.iter().map(|slice| slice.0).fold(f64::MAX, f64::min);
    crate::compare(
        report,
        "Full table, flooded with ten times its size",
        (OURS, cost),
        ("half full", base),
        Target::AtMost(2.0),
    );
    report.judge(
        "Established packets lost in the flood",
        slices.iter().map(|slice| slice.1).sum::<u64>() as f64,
        "packets",
        Target::AtMost(0.0),
    );
    report.judge(
        "Memory growth in the flood",
        (crate::memory::resident_bytes() - resident) / 1024.0,
        "KiB",
        Target::AtMost(1024.0),
    );
    report.figure(
        "Flood flows that found room",
        OURS,
        slices.iter().map(|slice| slice.2).sum::<u64>() as f64 / f64::from(flows),
        "tables",
    );
}
