//! What one very large Service costs: within the limits at two sizes, and past them.

use std::net::Ipv4Addr;
use std::time::Instant;

use causeway_lab::{ApiServer, DEADLINE, Service, eventually, plan};
use serde_json::{Value, json};

use crate::SPARE_PODS;
use crate::cluster::{self, frontend};
use crate::gateway::{Gateway, resident};
use crate::report::{OURS, Report, Target};

const NUMBER: u16 = 61_000;

/// The first port is the usual one.
fn with_ports(count: u32) -> Service {
    let port = |n: u32| {
        let (port, target) = (u32::from(frontend(NUMBER).port()) + n, u32::from(plan::BACKEND_PORT) + n);
        json!({"name": format!("p{n}"), "protocol": "TCP", "port": port, "targetPort": target})
    };
    cluster::service(NUMBER).spec("ports", (0..count).map(port).collect::<Value>())
}

fn addresses(count: u32) -> impl Iterator<Item = Ipv4Addr> {
    (0..count).map(|n| Ipv4Addr::from_bits(11 << 24 | n << 2))
}

fn ports(count: u32) -> Vec<Value> {
    with_ports(count).annotate("causeway/forwarding", "nat").objects()
}

fn backends(count: u32) -> Vec<Value> {
    let slice =
        |first: u32| cluster::with_pods(cluster::service(NUMBER), first..first + 1000).slices(&first.to_string());
    let slices = (SPARE_PODS - count..SPARE_PODS).step_by(1000).flat_map(slice);
    slices.chain([cluster::service(NUMBER).object()]).collect()
}

fn ranges(count: u32) -> Vec<Value> {
    let service = cluster::service(NUMBER).load_balancer([plan::ingress_ip(2)]);
    service.source_ranges(addresses(count).map(|address| format!("{address}/32"))).objects()
}

/// For a new dpd: the milliseconds from the write of the last object until that is served or refused, and the MiB by
/// which all the objects raise its peak.
fn cost(api: &ApiServer, objects: &[Value], is_refused: bool) -> [f64; 2] {
    let gateway = Gateway::new(api);
    let mut dpd = gateway.spawn_dpd();
    dpd.wait_ready();
    let ([before, _], (last, others)) = (resident(dpd.process().id()), objects.split_last().expect("a Service"));
    api.apply(others);
    let written = Instant::now();
    api.create(last);
    if is_refused {
        eventually("it is refused", || dpd.log().contains("the limit is"));
    } else {
        gateway.time_until(frontend(NUMBER), |_| true, written, DEADLINE).expect("the Service answers");
    }
    let delay = written.elapsed().as_secs_f64() * 1e3;
    api.delete(objects);
    [delay, resident(dpd.process().id())[1] - before]
}

pub fn measure(api: &ApiServer, report: &mut Report) {
    let shapes: [(_, fn(u32) -> _, _); 3] =
        [("ports", ports, 1000), ("backends", backends, 5000), ("ranges", ranges, 5000)];
    for (what, objects, usual) in shapes {
        let [small, large] = [usual, 10 * usual].map(|count| {
            let [delay, memory] = cost(api, &objects(count), false);
            report.figure(&format!("{count} {what}: API write to traffic"), OURS, delay, "ms");
            report.figure(&format!("{count} {what}: memory"), OURS, memory, "MiB");
            delay
        });
        report.judge(&format!("ten times the {what}: delay"), large / small, "times", Target::AtMost(15.0));
    }
    for count in [520, 5000] {
        let service = with_ports(count).spec("externalIPs", addresses(count).map(|it| json!(it)).collect::<Value>());
        let ([delay, memory], name) = (cost(api, &[service.object()], true), format!("{count} addresses and ports"));
        report.judge(&format!("{name}: API write to refusal"), delay, "ms", Target::AtMost(1000.0));
        report.judge(&format!("{name}: memory"), memory, "MiB", Target::AtMost(100.0));
    }
}
