//! `/metrics`, in Prometheus' text format.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use causeway_dataplane::{DropReason, Resource};
use http::StatusCode;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeCounterValue, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::listener::{Listener, Pool, Response, not_found, response};
use crate::api::{
    Attachment, BackendStats, Call, Delays, EgressStats, InterfaceStats, Outage, PeerState, PeerStatus,
    ReplicationStatus, Reply, Request, ServiceStats, SnatPorts, Stats, Status,
};
use crate::printable;

/// Only the busiest of each get series, so that a large cluster cannot flood Prometheus.
const MAX_INTERFACES: usize = 256;
const MAX_EGRESS_RULES: usize = 256;
const MAX_SERVICES: usize = 1000;
const MAX_BACKENDS: usize = 2000;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves `/metrics`, asking the control loop for its status and its counters at each scrape.
pub async fn serve_metrics(listener: Listener, calls: mpsc::Sender<Call>) {
    listener.serve(Pool::for_one_listener(), move |_, path| scrape(path, calls.clone())).await;
}

async fn scrape(path: String, calls: mpsc::Sender<Call>) -> Response {
    if path != "/metrics" {
        return not_found("/metrics");
    }
    let ask = async |request| {
        let (call, mut replies) = Call::new(request);
        calls.send(call).await.ok()?;
        replies.recv().await
    };
    match timeout(ANSWER_TIMEOUT, async { (ask(Request::Status).await, ask(Request::Stats).await) }).await {
        Ok((Some(Reply::Status(status)), Some(Reply::Stats(stats)))) => {
            response(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", encode_metrics(*status, *stats))
        }
        _ => response(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "the control loop did not answer\n".into()),
    }
}

/// The body of `/metrics`.
pub fn encode_metrics(status: Status, stats: Stats) -> String {
    let mut registry = Registry::with_prefix("causeway");
    registry.register_collector(Box::new(Scrape { status, stats }));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

#[derive(Debug)]
struct Scrape {
    status: Status,
    stats: Stats,
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let out = &mut Families(encoder);
        condition(out, &self.status)?;
        replication(out, &self.status.fleet.replication.clone().unwrap_or_default())?;
        totals(out, &self.stats)?;
        workers(out, &self.stats)?;
        let omitted = [
            ("interface", interfaces(out, &self.stats.interfaces)?),
            ("service", services(out, &self.stats.services)?),
            ("backend", backends(out, &self.stats.services)?),
            ("egress-rule", egress(out, &self.stats.egress)?),
            ("unavailable-service", outages(out, &self.status)?),
        ];
        let omitted = omitted.map(|(kind, count)| (label("kind", kind), count as f64));
        out.gauges("metrics_omitted", "Objects left out to bound the number of series.", omitted)
    }
}

type Labels = Vec<(&'static str, String)>;

fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, printable(&value.to_string()))]
}

struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    fn counters<V: EncodeCounterValue>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, V)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        series.into_iter().try_for_each(|(labels, value)| {
            family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&value, None)
        })
    }

    fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        series.into_iter().try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.counters(name, help, [(Labels::new(), value)])
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.gauges(name, help, [(Labels::new(), value as f64)])
    }
}

fn replication(out: &mut Families, status: &ReplicationStatus) -> fmt::Result {
    let each = |value: fn(&PeerStatus) -> f64| status.peers.iter().map(move |it| (label("peer", &it.name), value(it)));
    out.gauges(
        "peer_in_step",
        "Whether a peer has this gateway's flows.",
        each(|it| (it.state == PeerState::InStep).into()),
    )?;
    out.gauges("peer_lag_seconds", "How far a peer is behind.", each(|it| it.lag_seconds))?;
    out.counter("replication_flows_sent", "Flows and their changes that were sent.", status.flows_sent)?;
    out.counter("replication_flows_received", "Flows and their changes that were received.", status.flows_received)?;
    out.counter(
        "replication_flows_not_adopted",
        "Those that found no room, or cannot be served here.",
        status.flows_not_adopted,
    )?;
    out.counter("replication_refused", "Calls without the key, and bad messages.", status.refused)
}

fn condition(out: &mut Families, status: &Status) -> fmt::Result {
    out.gauges("build_info", "The daemon's version.", [(label("version", &status.version), 1.0)])?;
    out.gauge("uptime_seconds", "Time since the daemon started.", status.uptime_seconds)?;
    out.gauge("healthy", "Whether the dataplane has no fault.", status.faults.is_empty().into())?;
    out.gauge("ready", "Whether state is restored and the Services are loaded.", status.ready.into())?;
    out.gauge("draining", "Whether the gateway is draining.", status.draining.into())?;
    out.gauge("kernel_path", "Whether the programs forward open flows.", status.kernel_path.into())?;
    out.gauge("config_reload_failed", "Whether the config file is refused.", status.reload_error.is_some().into())?;
    out.gauge("config_restart_needed", "Changed keys that wait for a restart.", status.restart_needed.len() as u64)?;
    out.gauge("services", "Services in force.", status.services as u64)?;
    out.gauge("backends", "Backends in force.", status.backends as u64)?;
    out.gauge("warnings", "Warnings that `dpctl status` lists.", status.warnings.len() as u64)?;
    out.gauge("unapplied", "Things that could not be done, and are being tried again.", status.unapplied as u64)?;
    out.counter("repairs", "Things of ours that were removed from the kernel and put back.", status.repairs_total)?;
    out.counter("log_lines_lost", "Lines that the log's reader was too slow for.", status.log_lines_lost)?;
    out.gauge("named_addresses", "Addresses and ranges that have a client's name.", status.named_addresses as u64)?;
    out.gauge("blocks", "Addresses and ranges that are blocked.", status.blocks as u64)?;
    let log = status.connection_log.clone().unwrap_or_default();
    out.counter("connection_log_records", "Records that the connection log has made.", log.records)?;
    out.counter("connection_log_lost", "Records that have not reached the file or the collector.", log.lost)?;
    let failed = status.interfaces.iter().filter(|interface| interface.attachment == Attachment::Failed);
    out.gauge("interfaces_failed", "Interfaces that exist but could not be attached to.", failed.count() as u64)?;
    let dead = status.interfaces.iter().filter(|it| it.attachment == Attachment::Dpdk && !it.up);
    out.gauge("devices_down", "DPDK devices that are open and have no link.", dead.count() as u64)?;
    let unannounced = status.fleet.unannounced.len() as u64;
    out.gauge("addresses_unannounced", "Addresses for which no gateway answers ARP or NDP.", unannounced)?;
    let sources = status
        .sources
        .iter()
        .map(|source| (label("source", &source.name), (source.synced && source.error.is_none()).into()));
    out.gauges("source_up", "Whether a source of Services is listed and followed.", sources)
}

fn totals(out: &mut Families, stats: &Stats) -> fmt::Result {
    let total = &stats.total;
    let verdicts = total.by_verdict().map(|(verdict, count)| (label("verdict", verdict), count));
    out.counters("packets", "Packets by verdict.", verdicts)?;
    out.counter("bytes", "Bytes received.", total.bytes)?;
    out.counter("kernel_path_packets", "Packets forwarded without a worker.", stats.kernel.packets)?;
    out.counter("kernel_path_bytes", "Bytes forwarded without a worker.", stats.kernel.bytes)?;
    // Every reason is there from the start, so that its first drop shows as an increase.
    let drops = DropReason::ALL.iter().map(|reason| reason.name());
    let drops = drops.map(|reason| (label("reason", reason), stats.drops.get(reason).copied().unwrap_or(0)));
    out.counters("drops", "Dropped packets by reason.", drops)?;
    out.gauge("flows", "Flows in the table.", stats.flows)?;
    out.gauge("flows_max", "Flows that the table can hold.", stats.max_flows)?;
    out.counter("flows_created", "Flows created.", stats.flows_created)?;
    out.counter("flows_evicted", "Flows ended early to make room.", stats.flows_evicted)?;
    let gave_way =
        Resource::ALL.map(|it| (label("resource", it), stats.gave_way.get(&it.to_string()).copied().unwrap_or(0)));
    out.counters("gave_way", "Unproven flows and ties that gave way, by what they gave up.", gave_way)?;
    let fullest = [(Labels::new(), stats.snat_ports.as_ref().map_or(0.0, SnatPorts::share))];
    out.gauges("snat_ports_used_ratio", "The share of its SNAT ports that the fullest backend has in use.", fullest)?;
    let (Delays { counts, sum_seconds }, help) =
        (&stats.change_delays, "From a pod's or a Service's change until it is in force.");
    let buckets = Vec::from_iter(Delays::BOUNDS.into_iter().zip(*counts));
    let mut delays = out.0.encode_descriptor("change_delay_seconds", help, None, MetricType::Histogram)?;
    delays.encode_histogram::<NoLabelSet>(*sum_seconds, counts.iter().sum(), &buckets, None)?;
    out.gauge("frames_free", "Frame buffers that hold no packet.", stats.free_frames)?;
    out.gauge("frames_max", "Frame buffers in all.", stats.total_frames)?;
    out.counter("samples_lost", "Samples that trace and capture were too slow for.", stats.samples_lost)?;
    let latency = &stats.latency;
    let percentiles = [
        ("50", latency.p50_ns),
        ("90", latency.p90_ns),
        ("99", latency.p99_ns),
        ("99.9", latency.p999_ns),
        ("100", latency.max_ns),
    ];
    let percentiles = percentiles.map(|(percentile, ns)| (label("percentile", percentile), ns as f64 / 1e9));
    out.gauges("latency_seconds", "Recent time that a batch spent in a worker.", percentiles)
}

fn workers(out: &mut Families, stats: &Stats) -> fmt::Result {
    let workers = || stats.workers.iter().map(|worker| (label("worker", worker.id), worker));
    out.counters("worker_packets", "Packets by worker.", workers().map(|(id, worker)| (id, worker.counters.packets)))?;
    out.counters("worker_batches", "Batches by worker.", workers().map(|(id, worker)| (id, worker.batches)))?;
    out.counters(
        "worker_busy_seconds",
        "Time spent on packets.",
        workers().map(|(id, worker)| (id, worker.busy_seconds)),
    )
}

/// Keeps the `limit` items that rank highest, and returns how many it left out.
fn keep_top<T, R: Ord>(items: &mut Vec<T>, limit: usize, rank: impl Fn(&T) -> R) -> usize {
    let omitted = items.len().saturating_sub(limit);
    items.sort_by_key(|item| Reverse(rank(item)));
    items.truncate(limit);
    omitted
}

fn interfaces(out: &mut Families, all: &[InterfaceStats]) -> Result<usize, fmt::Error> {
    let mut top: Vec<_> = all.iter().collect();
    let omitted = keep_top(&mut top, MAX_INTERFACES, |interface| interface.rx_packets + interface.tx_packets);
    let each = |value: fn(&InterfaceStats) -> u64| top.iter().map(move |it| (label("interface", &it.name), value(it)));
    out.counters("interface_receive_packets", "Packets received.", each(|it| it.rx_packets))?;
    out.counters("interface_receive_bytes", "Bytes received.", each(|it| it.rx_bytes))?;
    out.counters("interface_transmit_packets", "Packets sent.", each(|it| it.tx_packets))?;
    out.counters("interface_transmit_bytes", "Bytes sent.", each(|it| it.tx_bytes))?;
    out.counters("interface_drops", "Received packets that the pipeline dropped.", each(|it| it.dropped))?;
    let kernel = top.iter().flat_map(|interface| {
        let labels = |reason| [label("interface", &interface.name), label("reason", reason)].concat();
        interface.kernel_drops.by_name().map(|(reason, count)| (labels(reason), count))
    });
    out.counters("kernel_drops", "Packets that the kernel lost on their way to or from a worker.", kernel)?;
    Ok(omitted)
}

fn egress(out: &mut Families, all: &[EgressStats]) -> Result<usize, fmt::Error> {
    let mut top: Vec<_> = all.iter().collect();
    let omitted = keep_top(&mut top, MAX_EGRESS_RULES, |rule| rule.packets);
    let labels = |it: &EgressStats| [label("rule", it.rule), label("interface", &it.interface)].concat();
    let each = |value: fn(&EgressStats) -> u64| top.iter().map(move |it| (labels(it), value(it)));
    out.counters("egress_packets", "Packets of an egress rule, both ways.", each(|it| it.packets))?;
    out.counters("egress_bytes", "Bytes of an egress rule, both ways.", each(|it| it.bytes))?;
    out.counters("egress_flows_created", "Flows created under an egress rule.", each(|it| it.flows_created))?;
    Ok(omitted)
}

fn outages(out: &mut Families, status: &Status) -> Result<usize, fmt::Error> {
    let count = |reason| status.unavailable.iter().filter(|it| it.reason == reason).count() as f64;
    let counts = [Outage::NoBackend, Outage::Refused].map(|reason| (label("reason", reason), count(reason)));
    out.gauges("services_unavailable", "Services that have no backend on some port, or are refused.", counts)?;
    let mut top: Vec<_> = status.unavailable.iter().collect();
    let omitted = keep_top(&mut top, MAX_SERVICES, |it| it.reason == Outage::Refused);
    let each = top.iter().map(|it| ([label("service_name", &it.service), label("reason", it.reason)].concat(), 1.0));
    out.gauges("service_unavailable", "There for each such Service.", each)?;
    Ok(omitted)
}

fn services(out: &mut Families, all: &[ServiceStats]) -> Result<usize, fmt::Error> {
    let mut top: Vec<_> = all.iter().collect();
    let omitted = keep_top(&mut top, MAX_SERVICES, |service| service.packets + service.dropped);
    let each = |value: fn(&ServiceStats) -> u64| top.iter().map(move |it| (service_label(it), value(it)));
    out.counters("service_packets", "Packets of a Service, both ways.", each(|it| it.packets))?;
    out.counters("service_bytes", "Bytes of a Service, both ways.", each(|it| it.bytes))?;
    out.counters("service_flows_created", "Flows created for a Service.", each(|it| it.flows_created))?;
    out.counters("service_drops", "Dropped packets of a Service.", each(|it| it.dropped))?;
    out.counters(
        "service_gave_way",
        "Unproven flows and ties of a Service that gave way.",
        each(|it| it.gave_way.values().sum()),
    )?;
    Ok(omitted)
}

/// Not `namespace` and `service`, which the Prometheus Operator overwrites with those of the scraped pod.
fn service_label(service: &ServiceStats) -> Labels {
    label("service_name", &service.name)
}

fn backends(out: &mut Families, all: &[ServiceStats]) -> Result<usize, fmt::Error> {
    let mut top: Vec<_> = all.iter().flat_map(|service| service.backends.iter().map(move |it| (service, it))).collect();
    // A failing backend has no traffic, and is the one that an alert needs.
    let omitted = keep_top(&mut top, MAX_BACKENDS, |(_, it)| (it.probe_healthy == Some(false), it.packets));
    let labelled =
        || top.iter().map(|&(service, it)| ([service_label(service), label("backend", it.address)].concat(), it));
    let each = |value: fn(&BackendStats) -> u64| labelled().map(move |(labels, it)| (labels, value(it)));
    out.counters("backend_packets", "Packets of a backend, both ways.", each(|it| it.packets))?;
    out.counters("backend_bytes", "Bytes of a backend, both ways.", each(|it| it.bytes))?;
    out.counters("backend_flows_created", "Flows created for a backend.", each(|it| it.flows_created))?;
    let probed = labelled().filter_map(|(labels, it)| Some((labels, it.probe_healthy?.into())));
    out.gauges("backend_probe_healthy", "Whether a probed backend answers.", probed)?;
    Ok(omitted)
}
