//! How long new connections fail when the announcing gateway loses its link, or is drained, and how long a silent
//! backend stays in use.
//!
//! `cargo bench --bench failover [-- --quick]`, as root, with `etcd`, `kube-apiserver` and `kubectl` on `PATH`.

#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "report/mod.rs"]
mod report;

use std::thread;
use std::time::{Duration, Instant};

use causeway_lab::{ApiServer, Client, DEADLINE, Dpd, Dual, FleetTopology as Net, Service, eventually, plan, wait_for};
use serde_json::json;

use crate::report::{OURS, Report, Target};

const FRONTEND: Dual = Net::on_lan(200);
/// The default of `fleet.lease.duration`.
const LEASE: Duration = Duration::from_secs(5);
const MARGIN: Duration = Duration::from_secs(1);
/// `fall` × `interval` + `timeout`, and `rise` × `interval` + `timeout`, by default.
const PROBE_TARGETS: [Duration; 2] = [Duration::from_secs(7), Duration::from_secs(5)];
/// Each round begins just after a probe, which is the worst case, so the metrics' polling must be allowed for.
const POLLING: Duration = Duration::from_millis(100);
/// How long one try waits, and so the resolution of the figures.
const TRY: Duration = Duration::from_millis(25);

fn main() {
    let rounds = if std::env::args().any(|argument| argument == "--quick") { 2 } else { 10 };
    let (net, api) = (Net::new(), ApiServer::start());
    api.apply(&Service::new("web", plan::cluster_ip(10)).backends([Net::PODS[0]]).load_balancer([FRONTEND]).objects());
    let (dpds, access) = net.start(&api, &Net::config(json!({"announce": {"interfaces": ["lan"]}})));

    let (mut cuts, mut drains) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        let leader = settle(&net, &dpds);
        let port = format!("{}-lan", Net::GATEWAY_NAMES[leader]);
        // The holder renews three times in a duration, and the rounds fall at different points between two renewals.
        thread::sleep(LEASE / 3 * round / rounds);
        cuts.push(takeover(&net, 1 - leader, || {
            // The API server is behind the same link, so the Lease cannot be given up.
            access[leader].cut();
            net.switch.ip(&format!("link set {port} down"));
        }));
        net.switch.ip(&format!("link set {port} up"));
        access[leader].restore();

        let leader = settle(&net, &dpds);
        drains.push(takeover(&net, 1 - leader, || drop(dpds[leader].ctl("drain"))));
        dpds[leader].ctl("undrain");
    }
    println!(
        "Until the other gateway has served a new connection in both families ({rounds} rounds, Lease {LEASE:?}):"
    );
    let mut report = Report::default();
    judge(&mut report, "link cut", cuts, LEASE + MARGIN);
    judge(&mut report, "drain", drains, MARGIN);

    let probed = Service::new("probed", plan::cluster_ip(11)).annotate("causeway/health-check", "tcp");
    api.apply(&probed.backends(Net::PODS).objects());
    let (leaves, returns) = (0..rounds).map(|_| silence_backend(&net, &dpds[0])).unzip();
    println!("Until a probed backend has left the set, and is back (the targets allow {POLLING:?} for polling):");
    judge(&mut report, "silent", leaves, PROBE_TARGETS[0] + POLLING);
    judge(&mut report, "answering", returns, PROBE_TARGETS[1] + POLLING);
}

fn silence_backend(net: &Net, dpd: &Dpd) -> (Duration, Duration) {
    let series = format!("backend=\"{}:{}\"}}", Net::PODS[1].v4, plan::BACKEND_PORT);
    let time_until = |value: u8| {
        let (start, ending) = (Instant::now(), format!("{series} {value}"));
        let is_it = |line: &str| line.starts_with("causeway_backend_probe_healthy") && line.contains(&ending);
        eventually("the probe's verdict changes", || dpd.metrics().lines().any(is_it));
        start.elapsed()
    };
    time_until(1);
    net.pods[1].nft("table inet mute { chain input { type filter hook input priority 0; meta l4proto tcp drop; }; }");
    let left = time_until(0);
    net.pods[1].nft("flush ruleset");
    (left, time_until(1))
}

/// Waits until the gateways agree on which announces, and that one serves.
fn settle(net: &Net, dpds: &[Dpd; 2]) -> usize {
    let leader = wait_for("the gateways agree", || {
        let statuses = dpds.each_ref().map(|dpd| dpd.ctl("status"));
        let is_named =
            |name: &&str| statuses.iter().all(|status| status["announcer"] == *name && status["warnings"] == json!([]));
        Net::GATEWAY_NAMES.iter().position(is_named)
    });
    eventually("the leader serves", || is_served_by(net, leader));
    leader
}

/// The backend sees the address of the gateway that translated the connection.
fn is_served_by(net: &Net, gateway: usize) -> bool {
    let sources = Net::on_lan(Net::gateway_number(gateway)).both();
    FRONTEND.ports(80).into_iter().all(|to| {
        let answer = Client::tcp(&net.office).try_open(to, TRY).and_then(|mut conversation| conversation.try_ask());
        answer.is_ok_and(|answer| sources.contains(&answer.source.ip()))
    })
}

fn takeover(net: &Net, successor: usize, cause: impl FnOnce()) -> Duration {
    let start = Instant::now();
    cause();
    while !is_served_by(net, successor) {
        assert!(start.elapsed() < DEADLINE, "no gateway took over");
        thread::sleep(TRY / 5);
    }
    start.elapsed()
}

fn judge(report: &mut Report, cause: &str, mut times: Vec<Duration>, target: Duration) {
    times.sort();
    let [median, worst] = [times.len() / 2, times.len() - 1].map(|at| times[at].as_secs_f64());
    report.figure(&format!("{cause}, median"), OURS, median, "s");
    report.judge(&format!("{cause}, worst"), worst, "s", Target::AtMost(target.as_secs_f64()));
}
