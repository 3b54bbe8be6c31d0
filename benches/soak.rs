//! Ten minutes of traffic and churn through a gateway with access rules, a connection log and a peer. Afterwards neither
//! gateway may hold more than it did early on.
//!
//! `cargo bench --bench soak`, as root, with `etcd` and `kube-apiserver` on `PATH`; `-- --quick` runs for forty seconds.

#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "report/mod.rs"]
mod report;

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use causeway_lab::{
    ApiServer, Client, Crowd, Dpd, Dual, Family, FleetTopology as Net, Server, Service, eventually, plan,
};
use serde_json::{Value, json};

use crate::report::{Report, Target};

const FLOWS: usize = 200;
const CHURNING_SERVICES: u16 = 50;
/// Those of them that get new backends in each step.
const CHANGED_SERVICES: u16 = 4;
const WEB: Dual = plan::cluster_ip(10);
const STEADY: Dual = plan::cluster_ip(11);
const FORBIDDEN: Dual = plan::cluster_ip(12);
const ROLES: [&str; 2] = ["carrier", "standby"];
const LOG: &str = "connections.jsonl";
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

/// Each step brings addresses that were never seen before.
fn churning(n: u16, step: u16) -> Vec<Value> {
    let backend = |k: u16| {
        let host = step.wrapping_mul(17).wrapping_add(n % CHURNING_SERVICES * 3 + k) & 0x7fff;
        Dual::new([10, 42, 128 | (host >> 8) as u8, host as u8], [0xfd00, 0x42, 0, 0x80], host)
    };
    Service::new(&format!("churn-{n}"), plan::cluster_ip(100 + n)).backends((0..3).map(backend)).objects()
}

fn web(step: u16) -> Vec<Value> {
    Service::new("web", WEB).backends(Net::PODS.into_iter().take(1 + usize::from(step % 2))).objects()
}

fn config() -> Value {
    let mut config = Net::replicated(json!({}), Family::V4);
    config["conntrack"] = json!({"maxFlows": 65536});
    config["egress"] = json!([{"from": Net::OFFICE.subnets(), "interface": "wan"}]);
    config["clients"] = json!({"office": Net::OFFICE.subnets()});
    config["zones"] = json!({"staff": {"sources": Net::OFFICE.subnets()}});
    config["access"] = json!({"staff": [{"services": ["default/web", "default/steady", "default/churn-*"]}]});
    config["connectionLog"] = json!({"file": LOG});
    config
}

/// Changes Services, names and blocks, has a packet refused, and now and then reloads.
fn churn(step: u16, net: &Net, api: &ApiServer, dpds: &mut [Dpd; 2]) {
    api.delete(&churning(step - 1, 0));
    let newest = step + CHURNING_SERVICES - 1;
    (0..CHANGED_SERVICES).for_each(|back| api.apply(&churning(newest - back, step)));
    api.apply(&web(step));

    // They come from a pool, as a VPN server's do. The last 10,000 addresses that lost a name are remembered on purpose.
    let visitor = |step: u16| format!("10.8.0.{}", step % 200);
    dpds[0].tell(&format!("client add visitor-{step} {}", visitor(step)));
    dpds[0].tell(&format!("block {} --for 5s", visitor(step)));
    if step > 1 {
        dpds[0].tell(&format!("client remove {}", visitor(step - 1)));
    }
    assert!(Client::udp(&net.office).probe(FORBIDDEN.ports(80)[usize::from(step % 2)], STEP / 50).server().is_none());

    for dpd in dpds.iter_mut().filter(|_| step.is_multiple_of(STEPS_PER_RELOAD)) {
        let mut config = dpd.config();
        config["zones"] = json!({"staff": config["zones"]["staff"], format!("zone-{step}"): {"interfaces": ["lan"]}});
        dpd.reload(&config);
    }
}

/// Takes the log away, as a rotation does, and gives the number of its records.
fn rotate_log(dpd: &Dpd) -> usize {
    let path = dpd.dir().join(LOG);
    let text = fs::read_to_string(&path).expect("the log is written");
    fs::remove_file(path).expect("the log is ours");
    for word in ["\"open\"", "\"close\"", "\"refused\"", "\"office\""] {
        assert!(text.contains(word), "no record has {word}");
    }
    assert!(!text.contains("\"lost\""), "records were lost");
    text.lines().count()
}

fn main() -> ExitCode {
    let is_quick = std::env::args().any(|argument| argument == "--quick");
    let period = Duration::from_secs(if is_quick { 40 } else { 600 }) / PERIODS;
    let (net, api, carrier) = (Net::new(), ApiServer::start(), Net::on_lan(Net::gateway_number(0)));
    net.gateways.iter().for_each(|it| it.route(["10.42.128.0/17", "fd00:42:0:80::/64"], Net::NODES[0]));
    net.inside.default_route(carrier);
    net.nodes.iter().for_each(|node| node.route(Net::SHARED.hosts(), carrier));
    let _site = Server::start(&net.internet, "site", &plan::OFFICE.ports(80));
    // A UDP flow is meant to move when its backend leaves, so those get a Service that stays as it is.
    for (name, address) in [("steady", STEADY), ("forbidden", FORBIDDEN)] {
        api.apply(&Service::new(name, address).backends(Net::PODS).objects());
    }
    api.apply(&web(0));
    (0..CHURNING_SERVICES).for_each(|n| api.apply(&churning(n, 0)));
    let (mut dpds, _access) = net.start(&api, &config());
    let is_in_step = |dpd: &Dpd| dpd.ctl("status")["replication"]["peers"][0]["state"] == "in-step";
    eventually("the gateways are in step", || dpds.iter().all(is_in_step));

    let mut paths = Vec::new();
    for host in [&net.office, &net.gateways[0]] {
        paths.extend(WEB.ports(80).map(|to| (Client::tcp(host), to)));
        paths.extend(STEADY.ports(80).map(|to| (Client::udp(host), to)));
    }
    paths
        .extend(plan::OFFICE.ports(80).into_iter().flat_map(|to| Client::both(&net.office).map(|client| (client, to))));
    let crowd = Crowd::gather(paths, FLOWS);

    println!("seconds  gateway  memory KiB  descriptors  threads  frames in use   flows");
    let (start, mut step, mut records, mut periods) = (Instant::now(), 0, 0, Vec::new());
    for number in 1..=PERIODS {
        let mut least = dpds.each_mut().map(Holdings::read);
        while start.elapsed() < period * number {
            step += 1;
            churn(step, &net, &api, &mut dpds);
            thread::sleep((STEP * u32::from(step)).saturating_sub(start.elapsed()).max(STEP / 5));
            least.iter_mut().zip(&mut dpds).for_each(|(least, dpd)| *least = least.least(Holdings::read(dpd)));
        }
        crowd.assert_unharmed();
        records += rotate_log(&dpds[0]);
        for ((name, dpd), least) in ROLES.iter().zip(&dpds).zip(least) {
            assert!(is_in_step(dpd), "the {name} has lost its peer");
            let Holdings { memory_kib, descriptors, threads, frames_in_use } = least;
            let (seconds, flows) = (start.elapsed().as_secs(), dpd.ctl("status")["flows"].to_string());
            print!("{seconds:>7}  {name:>7}  {memory_kib:>10}  {descriptors:>11}  {threads:>7}  ");
            println!("{frames_in_use:>13}  {flows:>6}");
        }
        periods.push(least);
    }

    let (arrivals, reloads) = (crowd.arrivals(), dpds[0].log().matches("the config is reloaded").count());
    println!("\n{arrivals} new flows, {records} records, {step} rounds of changes, {reloads} reloads; no flow harmed");
    let mut report = Report::default();
    for ((name, early), late) in ROLES.iter().zip(periods[BASELINE]).zip(periods[periods.len() - 1]) {
        for (unit, early, late, slack) in [
            ("KiB of memory", early.memory_kib, late.memory_kib, MEMORY_SLACK_KIB),
            ("descriptors", early.descriptors, late.descriptors, COUNT_SLACK),
            ("threads", early.threads, late.threads, COUNT_SLACK),
            ("frames in use", early.frames_in_use, late.frames_in_use, 0),
        ] {
            report.judge(
                &format!("Growth of the {name}"),
                late as f64 - early as f64,
                unit,
                Target::AtMost(slack as f64),
            );
        }
    }
    report.exit_code()
}
