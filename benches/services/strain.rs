//! What dpd must also bear in a large cluster: steady change, and Services that are large themselves.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use causeway_lab::{ApiServer, DEADLINE, Dpd, Family, Netns, SILENCE, eventually, plan};
use serde_json::Value;

use crate::cluster::{self, ENDPOINTS_EACH, frontend};
use crate::gateway::Gateway;
use crate::report::{OURS, Report, Target};
use crate::{SMALL, SPARE_PODS};

const WRITERS: u16 = 5;
const WRITER_PAUSE: Duration = Duration::from_millis(50);

/// The segments that a host has sent, and those that it has received.
fn segments(host: &Netns) -> [i64; 2] {
    let table = host.enter(|| std::fs::read_to_string("/proc/thread-self/net/snmp")).expect("/proc is mounted");
    let rows: Vec<_> = table.lines().filter(|line| line.starts_with("Tcp:")).collect();
    let count = |name| {
        let (_, value) = rows[0].split(' ').zip(rows[1].split(' ')).find(|&(heading, _)| heading == name)?;
        value.parse::<i64>().ok()
    };
    let count = |name| count(name).expect("the kernel counts it");
    [count("OutSegs") + count("RetransSegs"), count("InSegs")]
}

fn exchange((client, pod): &(TcpStream, TcpStream)) {
    for (mut from, mut to) in [(client, pod), (pod, client)] {
        to.set_read_timeout(Some(DEADLINE)).expect("a socket");
        from.write_all(&[0]).and_then(|()| to.read_exact(&mut [0])).expect("the connection lives");
    }
}

/// Replaces the pods of Services 100 times a second, while connections to those Services talk.
pub fn churn(api: &ApiServer, gateway: &Gateway, dpd: &Dpd, time: Duration, report: &mut Report) {
    let open: Vec<_> =
        (0..SMALL).map(|n| gateway.connect(frontend(n), DEADLINE).expect("the Service answers")).collect();
    // TCP would hide a loss, so the two hosts' own counts are compared, each time once nothing is in flight.
    let settled = || {
        std::thread::sleep(SILENCE);
        let (client, pods) = (segments(&gateway.net.lan), segments(&gateway.net.pods));
        (client[0] + pods[0], client[1] + pods[1])
    };
    let (before, rounds, started) = (settled(), time.div_duration_f64(WRITER_PAUSE) as u32, Instant::now());
    std::thread::scope(|scope| {
        let write = |writer| {
            for round in 0..rounds {
                let first = SPARE_PODS + round * ENDPOINTS_EACH;
                let service = cluster::service(writer + WRITERS * (round % 2) as u16);
                api.apply(&cluster::with_pods(service, first..first + ENDPOINTS_EACH).slices("main"));
                std::thread::sleep((WRITER_PAUSE * (round + 1)).saturating_sub(started.elapsed()));
            }
        };
        let writers: Vec<_> = (0..WRITERS).map(|writer| scope.spawn(move || write(writer))).collect();
        while !writers.iter().all(|writer| writer.is_finished()) {
            open.iter().for_each(exchange);
            std::thread::sleep(Duration::from_millis(2));
        }
    });
    let rate = f64::from(rounds * u32::from(WRITERS)) / started.elapsed().as_secs_f64();
    let after = settled();
    let (sent, lost) = (after.0 - before.0, (after.0 - before.0) - (after.1 - before.1));
    report.figure("churn: endpoint changes", OURS, rate, "per second");
    report.figure("churn: packets of open connections", OURS, sent as f64, "packets");
    report.judge("churn: packets lost", lost as f64, "packets", Target::AtMost(0.0));
    if lost > 0 {
        dpd.show();
    }
}

/// Adds two Services, with numbers from `unused` on, and returns their objects.
pub fn large_services(api: &ApiServer, gateway: &Gateway, unused: u16, report: &mut Report) -> Vec<Value> {
    let slice = |n: u32| {
        let first = SPARE_PODS + 1000 * n;
        cluster::with_pods(cluster::service(unused), first..first + 1000).slices(&format!("part{n}"))
    };
    let slices: Vec<_> = (0..5).flat_map(slice).collect();
    api.apply(&slices);
    let (wide, written) = (cluster::service(unused).object(), Instant::now());
    api.create(&wide);
    let delay = gateway.time_until(frontend(unused), |_| true, written, DEADLINE).expect("the Service answers");
    report.figure("5,000 backends: API write to traffic", OURS, delay.as_secs_f64() * 1e3, "ms");
    // Each client port leads to one backend, so there must be many more ports than backends.
    gateway.net.lan.sysctl("net/ipv4/ip_local_port_range", "1024 65535");
    let reached: BTreeSet<_> =
        (0..20_000).map(|_| gateway.pod_behind(frontend(unused), DEADLINE).expect("the Service answers")).collect();
    report.judge(
        "5,000 backends: reached by 20,000 connections",
        reached.len() as f64,
        "backends",
        Target::AtLeast(4500.0),
    );

    // No two of the ranges touch, so none can be merged.
    let others = (1..10_000).map(|n| format!("{}/24", Ipv4Addr::from_bits(11 << 24 | n << 9)));
    let guarded = |last: &str| {
        let service = cluster::service(unused + 1).load_balancer([plan::ingress_ip(1)]);
        service.source_ranges(others.clone().chain([last.to_owned()])).objects()
    };
    let ingress = plan::ingress_ip(1).port(Family::V4, 80);
    let (admitting, written) = (guarded(&plan::LAN.hosts()[0]), Instant::now());
    api.apply(&admitting);
    let delay = gateway.time_until(ingress, |_| true, written, DEADLINE).expect("a listed source is admitted");
    report.figure("10,000 source ranges: API write to traffic", OURS, delay.as_secs_f64() * 1e3, "ms");
    api.apply(&guarded(&plan::OFFICE.hosts()[0]));
    eventually("an unlisted source is refused", || gateway.pod_behind(ingress, SILENCE).is_none());
    [slices, vec![wide], admitting].concat()
}
