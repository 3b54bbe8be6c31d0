//! Whether work follows the change and not the table: a million routes under churn, and a restart with 100,000 Services.
//!
//! `cargo bench --bench scale`, as root; `-- --quick` uses a tenth of each, and `-- --routes` or `-- --services` one part.

#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "report/mod.rs"]
mod report;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{ChildStdin, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use causeway_lab::{ApiServer, Client, Conversation, DEADLINE, Dpd, Dual, Family, Netns, Role, Service, Topology};
use causeway_lab::{eventually, node, plan, wait_up_to};
use serde_json::json;

use crate::report::{OURS, Report, Target, can_run, quantile};

const WEB: Dual = plan::cluster_ip(10);
const BETWEEN_CHANGES: Duration = Duration::from_millis(10);
const ROUNDS: usize = 15;
/// A datagram with no answer after this long is taken to have none.
const PATIENCE: Duration = Duration::from_millis(3);
const PAUSE: Duration = Duration::from_millis(150);

fn prefix(n: u32) -> String {
    format!("{}/24", Ipv4Addr::from_bits((11 << 24) + (n << 8)))
}

/// An `ip` that waits for commands, so that starting it is no part of any delay.
fn waiting_ip<T>(host: &Netns, work: impl FnOnce(&mut ChildStdin) -> T) -> T {
    let mut ip = host.command("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().expect("ip runs");
    let result = work(ip.stdin.as_mut().expect("a pipe"));
    assert!(ip.wait().expect("ip ends").success());
    result
}

fn field_of(file: &str, name: &str) -> f64 {
    let text = std::fs::read_to_string(file).expect("dpd runs");
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()).expect("a number")
}

/// The milliseconds from a command until an open flow's last datagram that is still answered; then `undo` is run.
fn cut_off(ip: &mut ChildStdin, flow: &mut Conversation, command: &str, undo: &str) -> f64 {
    eventually("the flow is answered", || flow.try_ask().is_ok());
    thread::sleep(PAUSE);
    let (given, mut last, mut misses) = (Instant::now(), Duration::ZERO, 0);
    ip.write_all(format!("{command}\n").as_bytes()).expect("ip reads");
    while misses < 10 {
        assert!(given.elapsed() < DEADLINE, "{command} has no effect");
        (last, misses) = if flow.try_ask().is_ok() { (given.elapsed(), 0) } else { (last, misses + 1) };
        thread::sleep(Duration::from_micros(200));
    }
    ip.write_all(format!("{undo}\n").as_bytes()).expect("ip reads");
    last.as_secs_f64() * 1e3
}

fn routes(count: u32, report: &mut Report) {
    let (net, api, web) = (Topology::new(), ApiServer::start(), || Service::new("web", WEB).only(Family::V4));
    api.apply(&[vec![node(plan::NODE, plan::GATEWAY_LAN)], web().backends([plan::A]).objects()].concat());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    let mut dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), access.kubeconfig(Role::NodeProxier));
    let resident = |dpd: &mut Dpd| field_of(&format!("/proc/{}/status", dpd.process().id()), "RssAnon:") / 1024.0;
    let (before, router) = (resident(&mut dpd), plan::INTERNET.v4);
    dpd.stop();
    net.gateway.ip(&(0..count).map(|n| format!("route add {} via {router}\n", prefix(n))).collect::<String>());
    let started = Instant::now();
    dpd.start();
    report.figure(&format!("a start with {count} routes"), OURS, started.elapsed().as_secs_f64(), "s");

    let (frontend, is_done) = (WEB.port(Family::V4, 80), AtomicBool::new(false));
    let churn = |ip: &mut ChildStdin| {
        let (started, verbs) = (Instant::now(), ["del", "add"].iter().cycle());
        for (n, verb) in (0..60_000).zip(verbs).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            let line = format!("route {verb} {} via {router}\n", prefix(n / 2 * 7919 % count));
            ip.write_all(line.as_bytes()).expect("ip reads");
            thread::sleep((BETWEEN_CHANGES * (n + 1)).saturating_sub(started.elapsed()));
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| waiting_ip(&net.gateway, churn));
        let mut flow = Client::udp(&net.lan).open(frontend);
        (0..4).for_each(|_| drop(flow.ask()));
        let by_workers = |dpd: &Dpd| dpd.ctl("stats")["workers"][0]["packets"].as_f64().expect("a count");
        let schedstat = format!("/proc/{0}/task/{0}/schedstat", dpd.process().id());
        let (packets, nanos, started) = (by_workers(&dpd), field_of(&schedstat, ""), Instant::now());
        for _ in 0..500 {
            flow.ask();
            thread::sleep(BETWEEN_CHANGES);
        }
        let share = (field_of(&schedstat, "") - nanos) / started.elapsed().as_nanos() as f64;
        report.judge("the control thread, at 100 changes a second", share * 100.0, "% of a core", Target::AtMost(10.0));
        report.judge(
            "packets of another flow that needed a worker",
            by_workers(&dpd) - packets,
            "",
            Target::AtMost(0.0),
        );

        flow.set_patience(PATIENCE);
        let (route, policy) = (format!("blackhole {}", plan::A.v4), format!("dst {} dir out", plan::LAN.v4));
        let changes = [
            ("a route", format!("route add {route}"), format!("route del {route}"), 100.0),
            (
                "an IPsec policy",
                format!("xfrm policy add {policy} tmpl proto esp"),
                format!("xfrm policy del {policy}"),
                10.0,
            ),
        ];
        for (what, command, undo, target) in changes {
            let mut delays =
                waiting_ip(&net.gateway, |ip| [(); ROUNDS].map(|()| cut_off(ip, &mut flow, &command, &undo)));
            report.figure(&format!("until {what} is in force, median"), OURS, quantile(&mut delays, 0.5), "ms");
            report.judge(
                &format!("until {what} is in force, slowest"),
                quantile(&mut delays, 1.0),
                "ms",
                Target::AtMost(target),
            );
        }

        let backends = [(plan::B, "b"), (plan::C, "c")].into_iter().cycle().take(ROUNDS);
        let mut delays = Vec::from_iter(backends.map(|(backend, name)| {
            thread::sleep(PAUSE);
            let written = Instant::now();
            api.apply(&web().backends([backend]).slices("main"));
            while Client::tcp(&net.lan).ask(frontend).server != name {
                assert!(written.elapsed() < DEADLINE, "traffic does not follow the write");
            }
            written.elapsed().as_secs_f64() * 1e3
        }));
        report.figure("API write to traffic, median", OURS, quantile(&mut delays, 0.5), "ms");
        is_done.store(true, Ordering::Relaxed);
    });
    report.figure("memory for the routes", OURS, resident(&mut dpd) - before, "MiB");
}

fn services(count: u32, report: &mut Report) {
    let (net, mut config) = (Topology::new(), Topology::config());
    let address = |n: u32| Dual { v4: Ipv4Addr::from_bits(Ipv4Addr::new(10, 48, 0, 1).to_bits() + n), ..WEB };
    let service = |n| {
        Service::new(&format!("service-{n}"), address(n)).only(Family::V4).ports(&[(
            "udp",
            "UDP",
            80,
            plan::BACKEND_PORT,
        )])
    };
    // Only the last Service is asked, so only its backend exists.
    let pod = |n: u32| Dual { v4: Ipv4Addr::from_bits(Ipv4Addr::new(10, 64, 0, 1).to_bits() + n), ..WEB };
    let backends = |n| if n == count - 1 { vec![plan::A] } else { Vec::from_iter((3 * n..3 * n + 3).map(pod)) };
    (config["serviceCIDRs"], config["manifests"]) = (json!(["10.48.0.0/12"]), json!(["services/"]));
    let (_servers, mut dpd) = (net.serve_backends(), Dpd::new(&net.gateway, &config));
    for first in (0..count).step_by(1000) {
        let items = Vec::from_iter((first..first + 1000).flat_map(|n| service(n).backends(backends(n)).objects()));
        dpd.write(
            &format!("services/{first}.json"),
            &json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
        );
    }
    let last = SocketAddr::from((address(count - 1).v4, 80));
    let until_admitted = |dpd: &mut Dpd| {
        let started = Instant::now();
        dpd.spawn();
        wait_up_to(4 * DEADLINE, "a new flow is admitted", || {
            Client::udp(&net.lan).probe(last, 3 * PATIENCE).server().map(drop)
        });
        started.elapsed().as_secs_f64()
    };
    report.figure(&format!("a first start with {count} Services"), OURS, until_admitted(&mut dpd), "s");
    let mut delays = [(); 3].map(|()| {
        dpd.process().wait_for_log("in step with");
        dpd.stop();
        until_admitted(&mut dpd)
    });
    println!("the last start:\n{}", dpd.log());
    report.judge("a restart, until it admits new flows", quantile(&mut delays, 0.5), "s", Target::AtMost(2.0));
}

fn main() {
    let has = |flag: &str| std::env::args().any(|argument| argument == flag);
    let (mut report, part) = (Report::default(), if has("--quick") { 10 } else { 1 });
    if !has("--services") && can_run("the routes", &["kube-apiserver", "kubectl", "etcd"]) {
        routes(1_000_000 / part, &mut report);
    }
    if !has("--routes") {
        services(100_000 / part, &mut report);
    }
}
