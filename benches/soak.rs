//! Ten minutes of traffic, endpoint churn and reloads, after which `dpd` must hold no more than it did early on.
//!
//! `cargo bench --bench soak`, as root; `-- --quick` runs for forty seconds.

#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "report/mod.rs"]
mod report;

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use causeway_lab::{Client, Crowd, Dpd, Dual, Service, Topology, plan};
use serde_json::{Value, json};

use crate::report::{Report, Target};

const FLOWS: usize = 200;
const CHURNING_SERVICES: u16 = 50;
const STEP: Duration = Duration::from_millis(500);
const STEPS_PER_RELOAD: u16 = 4;
const PERIODS: u32 = 10;
/// Caches and the heap fill during the periods before this one.
const BASELINE: usize = 2;
const MEMORY_SLACK_KIB: u64 = 1024;
/// A reading may catch a reload between closing one thing and opening the next. A leak would come to hundreds.
const COUNT_SLACK: u64 = 1;

/// The best reading of a period. Work in progress only ever adds to what is held, so a leak shows in the least.
#[derive(Clone, Copy)]
struct Holdings {
    /// Anonymous memory. The flow table is a mapping of fixed size, whose pages only come into view over time.
    memory_kib: u64,
    descriptors: u64,
    threads: u64,
    frames_in_use: u64,
}

impl Holdings {
    fn read(dpd: &mut Dpd) -> Self {
        let process = format!("/proc/{}", dpd.process().id());
        let status = fs::read_to_string(format!("{process}/status")).expect("dpd runs");
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            value.and_then(|value| value.parse().ok()).expect("a number")
        };
        let descriptors = fs::read_dir(format!("{process}/fd")).expect("dpd runs").count() as u64;
        let stats = dpd.ctl("stats");
        let frames = |key: &str| stats[key].as_u64().expect("a count");
        let frames_in_use = frames("totalFrames") - frames("freeFrames");
        Self { memory_kib: field("RssAnon:"), descriptors, threads: field("Threads:"), frames_in_use }
    }

    fn least(self, other: Self) -> Self {
        Self {
            memory_kib: self.memory_kib.min(other.memory_kib),
            descriptors: self.descriptors.min(other.descriptors),
            threads: self.threads.min(other.threads),
            frames_in_use: self.frames_in_use.min(other.frames_in_use),
        }
    }
}

/// The Service that carries the traffic, and others. Each step brings addresses and a name that were never seen before.
fn objects(step: u16) -> Vec<Value> {
    let coming_and_going = step.is_multiple_of(2).then_some(plan::C);
    let web =
        Service::new("web", plan::cluster_ip(10)).backends([plan::A, plan::B].into_iter().chain(coming_and_going));
    // A UDP flow is meant to move when its backend leaves, so those get a Service that stays as it is.
    let steady = Service::new("steady", plan::cluster_ip(11)).backends([plan::A, plan::B]);
    let churning = (step..step + CHURNING_SERVICES).map(|n| {
        let backend = |k: u16| {
            let host = step.wrapping_mul(7).wrapping_add(n * 3 + k);
            Dual::new([10, 42, 128 | (host >> 8) as u8, host as u8], [0xfd00, 0x42, 0, 0x80], host)
        };
        Service::new(&format!("churn-{n}"), plan::cluster_ip(100 + n)).backends((0..3).map(backend))
    });
    [web, steady].into_iter().chain(churning).flat_map(|service| service.objects()).collect()
}

fn main() -> ExitCode {
    let is_quick = std::env::args().any(|argument| argument == "--quick");
    let period = Duration::from_secs(if is_quick { 40 } else { 600 }) / PERIODS;
    let net = Topology::new();
    net.gateway.route(["10.42.128.0/17", "fd00:42:0:80::/64"], plan::A);
    let _servers = (net.serve_backends(), causeway_lab::Server::start(&net.internet, "site", &plan::OFFICE.ports(80)));
    let mut config = Topology::config();
    config["conntrack"] = json!({"maxFlows": 65536});
    config["egress"] = json!([{"from": plan::CLUSTER_CIDRS, "interface": "wan"}]);
    let mut dpd = Dpd::with_manifests(&net.gateway, config, &objects(0));

    let mut paths = Vec::new();
    for host in [&net.lan, &net.pod, &net.gateway] {
        paths.extend(plan::cluster_ip(10).ports(80).map(|to| (Client::tcp(host), to)));
        paths.extend(plan::cluster_ip(11).ports(80).map(|to| (Client::udp(host), to)));
    }
    paths.extend(plan::OFFICE.ports(80).into_iter().flat_map(|to| Client::both(&net.pod).map(|client| (client, to))));
    let crowd = Crowd::gather(paths, FLOWS);

    println!("seconds  memory KiB  descriptors  threads  frames in use   flows");
    let (start, mut step, mut periods) = (Instant::now(), 0, Vec::new());
    for number in 1..=PERIODS {
        let mut least = Holdings::read(&mut dpd);
        while start.elapsed() < period * number {
            step += 1;
            dpd.set_manifests(&objects(step));
            if step.is_multiple_of(STEPS_PER_RELOAD) {
                let mut config = dpd.config();
                config["zones"] = json!({format!("zone-{step}"): {"interfaces": ["lan"]}});
                dpd.reload(&config);
            }
            thread::sleep(STEP);
            least = least.least(Holdings::read(&mut dpd));
        }
        crowd.assert_unharmed();
        let Holdings { memory_kib, descriptors, threads, frames_in_use } = least;
        let (seconds, flows) = (start.elapsed().as_secs(), dpd.ctl("status")["flows"].to_string());
        println!("{seconds:>7}  {memory_kib:>10}  {descriptors:>11}  {threads:>7}  {frames_in_use:>13}  {flows:>6}");
        periods.push(least);
    }

    let (packets, reloads) = (&dpd.ctl("stats")["packets"], dpd.log().matches("the config is reloaded").count());
    println!("\n{packets} packets, {} new flows, {step} changes, {reloads} reloads; no flow harmed", crowd.arrivals());
    let (early, late) = (periods[BASELINE], periods[periods.len() - 1]);
    let mut report = Report::default();
    for (unit, early, late, slack) in [
        ("KiB of memory", early.memory_kib, late.memory_kib, MEMORY_SLACK_KIB),
        ("descriptors", early.descriptors, late.descriptors, COUNT_SLACK),
        ("threads", early.threads, late.threads, COUNT_SLACK),
        ("frames in use", early.frames_in_use, late.frames_in_use, 0),
    ] {
        report.judge("Growth", late as f64 - early as f64, unit, Target::AtMost(slack as f64));
    }
    report.exit_code()
}
