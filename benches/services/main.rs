//! How dpd and kube-proxy follow a real API server that holds many Services. It needs root.
//!
//! They run one after the other, each in a new network, and are judged only by the connections that they carry.

mod cluster;
mod gateway;
#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../report/mod.rs"]
mod report;
mod sizes;
mod strain;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use causeway_lab::{ApiServer, DEADLINE, node, plan};
use clap::Parser;

use crate::cluster::{ENDPOINTS_EACH, frontend};
use crate::gateway::Gateway;
use crate::report::{KUBE_PROXY, OURS, Report, Target, can_run, quantile};

/// The Services of the small cluster.
const SMALL: u16 = 10;
/// Pods from this number on belong to no Service at first.
const SPARE_PODS: u32 = 950_000;
const DPD_WRITES: u32 = 41;
const DPD_PAUSE: Duration = Duration::from_millis(100);
const KUBE_PROXY_WRITES: u32 = 3;
/// Longer than kube-proxy's least time between two updates, so that no write waits for that.
const KUBE_PROXY_PAUSE: Duration = Duration::from_millis(1500);

/// Measures dpd beside kube-proxy, on an API server with many Services of 15 endpoints each
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u16).range(i64::from(SMALL)..=60_000))]
    services: u16,
    /// 500 Services, and less churn
    #[arg(long, conflicts_with = "services")]
    quick: bool,
    /// Leave out kube-proxy
    #[arg(long)]
    alone: bool,
    /// How long kube-proxy may take to start
    #[arg(long, value_name = "SECONDS", default_value_t = 150)]
    patience: u64,
    /// Also write the figures here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// The seconds from `spawned` until Services from all over the list answer.
fn cold_start(gateway: &Gateway, services: u16, spawned: Instant, limit: Duration) -> Option<f64> {
    for number in (0..services).rev().step_by(usize::from(services / SMALL)) {
        gateway.time_until(frontend(number), |_| true, spawned, limit)?;
    }
    Some(spawned.elapsed().as_secs_f64())
}

/// For each write, which gives a Service new pods, the milliseconds from sending it until a connection reaches one.
fn delays(api: &ApiServer, gateway: &Gateway, services: u16, writes: u32, pause: Duration) -> Vec<f64> {
    let delay = |write: u32| {
        let (number, first) = ((write * 7919 % u32::from(services)) as u16, SPARE_PODS + write * ENDPOINTS_EACH);
        let slices = cluster::with_pods(cluster::service(number), first..first + ENDPOINTS_EACH).slices("main");
        let is_new = |pod| (first..first + ENDPOINTS_EACH).any(|new| pod == cluster::pod(new).v4);
        assert!(!gateway.pod_behind(frontend(number), DEADLINE).is_none_or(is_new), "the Service has its old pods");
        std::thread::sleep(pause);
        let written = Instant::now();
        api.apply(&slices);
        let delay = gateway.time_until(frontend(number), is_new, written, 4 * DEADLINE);
        delay.expect("traffic follows the write").as_secs_f64() * 1e3
    };
    let delays = (0..writes).map(delay).collect();
    for write in 0..writes {
        api.apply(&cluster::service((write * 7919 % u32::from(services)) as u16).slices("main"));
    }
    delays
}

/// The seconds to start, and the median milliseconds to follow a write.
fn kube_proxy(api: &ApiServer, services: u16, patience: Duration, report: &mut Report) -> Option<(f64, f64)> {
    let (gateway, spawned) = (Gateway::new(api), Instant::now());
    let proxy = gateway.spawn_kube_proxy();
    let Some(start) = cold_start(&gateway, services, spawned, patience) else {
        println!("SKIPPED kube-proxy's other figures: no traffic within {patience:?}; raise --patience");
        report.figure("cold start, unfinished after", KUBE_PROXY, patience.as_secs_f64(), "s");
        proxy.process.show_log();
        gateway::kill_children(proxy.process.id());
        return None;
    };
    report.figure("cold start", KUBE_PROXY, start, "s");
    let delay = quantile(&mut delays(api, &gateway, services, KUBE_PROXY_WRITES, KUBE_PROXY_PAUSE), 0.5);
    report.figure("API write to traffic, median", KUBE_PROXY, delay, "ms");
    let [now, highest] = gateway::resident(proxy.process.id());
    report.figure("resident memory", KUBE_PROXY, now, "MiB");
    report.figure("resident memory at its highest", KUBE_PROXY, highest, "MiB");
    Some((start, delay))
}

fn main() {
    let options = Options::parse();
    let services = if options.quick { 500 } else { options.services };
    let mut report = Report::default();
    if !can_run("the Services benchmark", &["kube-apiserver", "kubectl", "etcd"]) {
        return report.save(options.json.as_deref());
    }
    let mut api = ApiServer::start();
    api.apply(&[node(plan::NODE, plan::GATEWAY_LAN)]);
    (0..SMALL).for_each(|number| api.apply(&cluster::service(number).objects()));
    let small_delay = {
        let gateway = Gateway::new(&api);
        let mut dpd = gateway.spawn_dpd();
        dpd.wait_ready();
        quantile(&mut delays(&api, &gateway, SMALL, DPD_WRITES, DPD_PAUSE), 0.5)
    };
    report.figure("API write to traffic at 10 Services, median", OURS, small_delay, "ms");
    sizes::measure(&api, &mut report);

    cluster::load(&mut api, SMALL..services);
    report.figure("Services", "cluster", services.into(), "Services");
    report.figure("endpoints", "cluster", (u32::from(services) * ENDPOINTS_EACH).into(), "endpoints");

    let (gateway, spawned) = (Gateway::new(&api), Instant::now());
    let mut dpd = gateway.spawn_dpd();
    let start = cold_start(&gateway, services, spawned, 4 * DEADLINE).expect("dpd carries traffic");
    report.figure("cold start", OURS, start, "s");
    let mut all = delays(&api, &gateway, services, DPD_WRITES, DPD_PAUSE);
    let delay = quantile(&mut all, 0.5);
    report.figure("API write to traffic, median", OURS, delay, "ms");
    report.figure("API write to traffic, slowest", OURS, quantile(&mut all, 1.0), "ms");
    report.judge("API write to traffic, against 10 Services", delay / small_delay, "times", Target::AtMost(2.0));
    strain::churn(&api, &gateway, &dpd, Duration::from_secs(if options.quick { 2 } else { 5 }), &mut report);
    let fixed = gateway::fixed_memory(&mut dpd);
    let [now, highest] = gateway::resident(dpd.process().id());
    report.figure("flow table and frames, left out of the next two", OURS, fixed, "MiB");
    report.judge("resident memory", now - fixed, "MiB", Target::AtMost(250.0));
    report.figure("resident memory at its highest", OURS, highest - fixed, "MiB");
    let added = strain::large_services(&api, &gateway, services, &mut report);
    drop((dpd, gateway));
    api.delete(&added);
    (0..SMALL).for_each(|number| api.apply(&cluster::service(number).slices("main")));

    if !options.alone
        && can_run("kube-proxy", &["kube-proxy", "nft"])
        && let Some(theirs) = kube_proxy(&api, services, Duration::from_secs(options.patience), &mut report)
    {
        report.judge("cold start, speed against kube-proxy", theirs.0 / start, "times", Target::AtLeast(4.0));
        report.judge(
            "API write to traffic, speed against kube-proxy",
            theirs.1 / delay,
            "times",
            Target::AtLeast(50.0),
        );
    }
    report.save(options.json.as_deref());
}
