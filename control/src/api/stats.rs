//! Counters and gauges. Counters run from the daemon's start; readers take rates from two samples.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use causeway_dataplane::spec::{Protocol, ServiceName};
use hdrhistogram::Histogram;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// What `dpctl stats` and `/metrics` show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stats {
    /// When the sample was taken, by a monotonic clock.
    pub uptime_seconds: f64,
    /// The sum over all workers and the kernel path.
    #[serde(flatten)]
    pub total: Counters,
    pub kernel: Carried,
    /// Packets dropped, by the reason's name. A reason that never occurred may be left out.
    pub drops: BTreeMap<String, u64>,
    pub flows: u64,
    pub max_flows: u64,
    pub flows_created: u64,
    /// Flows ended early to make room for new ones.
    pub flows_evicted: u64,
    /// How often something unproven has given way, by the name of what it gave up. What never was may be left out.
    pub gave_way: BTreeMap<String, u64>,
    pub free_frames: u64,
    pub total_frames: u64,
    /// Samples that `dpctl trace` and `dpctl capture` were too slow for.
    pub samples_lost: u64,
    pub latency: Latency,
    pub workers: Vec<WorkerStats>,
    pub interfaces: Vec<InterfaceStats>,
    /// A Service or backend with no traffic and no probe may be left out.
    pub services: Vec<ServiceStats>,
    /// In the order of the config.
    pub egress: Vec<EgressStats>,
    /// The fullest, if any flow has a SNAT port.
    pub snat_ports: Option<SnatPorts>,
    pub change_delays: Delays,
}

/// One egress rule, both directions together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EgressStats {
    /// Its place in the config, from 1.
    pub rule: usize,
    pub interface: String,
    pub packets: u64,
    pub bytes: u64,
    pub flows_created: u64,
}

/// The ports that one SNAT address has for one backend, or for one remote server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnatPorts {
    pub protocol: Protocol,
    pub source: IpAddr,
    pub backend: SocketAddr,
    pub used: u64,
    pub total: u64,
}

impl SnatPorts {
    pub fn share(&self) -> f64 {
        self.used as f64 / self.total as f64
    }
}

/// How long the changes of pods and Services took to come into force here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Delays {
    /// For each of [`Delays::BOUNDS`], those that took no longer than it and longer than the one before.
    pub counts: [u64; Delays::BOUNDS.len()],
    pub sum_seconds: f64,
}

impl Delays {
    /// In seconds. Prometheus' encoder takes the last for infinity.
    pub const BOUNDS: [f64; 10] = [0.01, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 15.0, 60.0, f64::MAX];

    pub fn add(&mut self, seconds: f64) {
        self.counts[Self::BOUNDS.partition_point(|&bound| bound < seconds)] += 1;
        self.sum_seconds += seconds;
    }
}

/// What the programs have forwarded without a worker, with GSO counted in segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Carried {
    pub packets: u64,
    pub bytes: u64,
}

/// Packets by verdict. `packets` is the sum of the four verdicts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counters {
    pub packets: u64,
    pub bytes: u64,
    pub forwarded: u64,
    pub passed: u64,
    pub answered: u64,
    pub dropped: u64,
}

impl Counters {
    /// Each verdict's count, with the name used in metrics and on screen.
    pub fn by_verdict(&self) -> [(&'static str, u64); 4] {
        [("forwarded", self.forwarded), ("passed", self.passed), ("answered", self.answered), ("dropped", self.dropped)]
    }
}

/// Recent times from taking a batch off its ring to handing its last frame to the next ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Latency {
    /// How many times the percentiles rest on. With none they are all zero.
    pub count: u64,
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
    pub max_ns: u64,
}

impl From<&Histogram<u64>> for Latency {
    fn from(nanoseconds: &Histogram<u64>) -> Self {
        if nanoseconds.is_empty() {
            return Self::default();
        }
        Self {
            count: nanoseconds.len(),
            p50_ns: nanoseconds.value_at_quantile(0.5),
            p90_ns: nanoseconds.value_at_quantile(0.9),
            p99_ns: nanoseconds.value_at_quantile(0.99),
            p999_ns: nanoseconds.value_at_quantile(0.999),
            max_ns: nanoseconds.max(),
        }
    }
}

/// One worker thread.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerStats {
    pub id: usize,
    pub core: Option<usize>,
    #[serde(flatten)]
    pub counters: Counters,
    /// By the reason's name, as in [`Stats`].
    pub drops: BTreeMap<String, u64>,
    pub flows_created: u64,
    pub batches: u64,
    /// Time spent on packets, spinning and sleeping left out. Its rate is the worker's load.
    pub busy_seconds: f64,
    pub latency: Latency,
}

/// One served interface.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InterfaceStats {
    pub name: String,
    pub rx_packets: u64,
    pub rx_bytes: u64,
    pub tx_packets: u64,
    pub tx_bytes: u64,
    /// Packets that came in here and were dropped by the pipeline.
    pub dropped: u64,
    pub drops: BTreeMap<String, u64>,
    pub flows_created: u64,
    pub kernel_drops: KernelDrops,
}

/// Packets that the kernel lost on their way to or from a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KernelDrops {
    /// The socket's receive ring was full.
    pub ring_full: u64,
    /// The socket had no free frame, or the packet did not fit one (`rx_dropped`).
    pub no_frame: u64,
    /// The packet was ours, but its queue had no socket.
    pub no_socket: u64,
    /// The kernel refused a descriptor, or could not carry the packet through the host port.
    pub invalid: u64,
    /// The packet had no flow, and too many for its destination were waiting for the workers.
    pub shed: u64,
}

impl KernelDrops {
    /// Each count, with the name used in metrics and on screen.
    pub fn by_name(&self) -> [(&'static str, u64); 5] {
        [
            ("ring-full", self.ring_full),
            ("no-frame", self.no_frame),
            ("no-socket", self.no_socket),
            ("invalid", self.invalid),
            ("shed", self.shed),
        ]
    }

    /// The sum of all counts.
    pub fn total(&self) -> u64 {
        self.by_name().iter().map(|(_, count)| count).sum()
    }
}

/// One Service, both directions together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceStats {
    #[serde(flatten)]
    pub name: ServiceName,
    pub packets: u64,
    pub bytes: u64,
    /// Those that are open now.
    pub flows: u64,
    pub flows_created: u64,
    pub dropped: u64,
    pub drops: BTreeMap<String, u64>,
    /// As in [`Stats`].
    pub gave_way: BTreeMap<String, u64>,
    pub backends: Vec<BackendStats>,
}

/// One backend of one Service, both directions together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendStats {
    pub address: SocketAddr,
    pub packets: u64,
    pub bytes: u64,
    pub flows_created: u64,
    /// `None` unless the Service asks for probes.
    pub probe_healthy: Option<bool>,
}

/// One address, or an outsider's IPv6 /64, and the flows that it has now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientStats {
    pub client: IpNet,
    pub client_name: Option<String>,
    /// Those that are not closed.
    pub flows: u64,
    pub unproven: u64,
    /// Those that it has opened in the last ten seconds, closed or not.
    pub recent: u64,
}
