//! The daemon's condition.

use std::net::SocketAddr;

use causeway_dataplane::spec::{Scheme, ServiceName};
use serde::{Deserialize, Serialize};

/// What `dpctl status` shows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub node_name: String,
    pub pid: u32,
    pub uptime_seconds: u64,
    pub config_path: String,
    /// State is restored and every source has been listed. With no Service at all, every manifest has been read too.
    pub ready: bool,
    pub draining: bool,
    /// Why `draining` is not stored, so that a restart would undo it.
    pub drain_error: Option<String>,
    /// The gateway that answers ARP and NDP for the fleet, as far as this one knows.
    pub announcer: Option<String>,
    /// What is wrong with the dataplane now, such as a stuck worker. Empty when it is healthy.
    pub faults: Vec<String>,
    /// How many of the faults and warnings are about something that could not be done, and is being tried again.
    pub unapplied: usize,
    /// Why the config file's present content is not in force.
    pub reload_error: Option<String>,
    /// Config keys whose new value takes effect only at the next start.
    pub restart_needed: Vec<String>,
    pub sources: Vec<SourceStatus>,
    pub interfaces: Vec<InterfaceStatus>,
    pub workers: usize,
    /// The programs forward open flows.
    pub kernel_path: bool,
    pub services: usize,
    pub backends: usize,
    /// The Services that serve nobody on some port.
    pub unavailable: Vec<Unavailable>,
    pub flows: u64,
    pub max_flows: u64,
    /// Flows taken over from the previous process.
    pub flows_restored: u64,
    pub warnings: Vec<Warning>,
    /// The latest repairs, oldest first.
    pub repairs: Vec<Repair>,
    pub repairs_total: u64,
    /// Lines that the log's reader was too slow for.
    pub log_lines_lost: u64,
    pub named_addresses: usize,
    pub blocks: usize,
    /// `None` while there is no connection log.
    pub connection_log: Option<LogStatus>,
    #[serde(flatten)]
    pub fleet: FleetStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetStatus {
    /// Its Node is labelled to be left out of load balancers.
    pub excluded: bool,
    /// The gateway that it gives way to for that reason.
    pub gives_way_to: Option<String>,
    /// The addresses that no gateway answers ARP or NDP for, and why.
    pub unannounced: Vec<Warning>,
    /// Why a drain has not made it safe to reboot yet.
    pub handover_waits_for: Option<String>,
    pub replication: Option<ReplicationStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicationStatus {
    /// It has had the flows of every peer that it can reach, and so may attract traffic.
    pub synced: bool,
    /// Which ports of the shared SNAT addresses are this gateway's.
    pub share: Option<u8>,
    pub peers: Vec<PeerStatus>,
    pub flows_sent: u64,
    pub flows_received: u64,
    pub flows_not_adopted: u64,
    /// Calls without the key, and messages that were forged, replayed, too long or senseless.
    pub refused: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PeerStatus {
    pub name: String,
    pub address: SocketAddr,
    pub state: PeerState,
    /// It has all that is older than this.
    pub lag_seconds: f64,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum PeerState {
    InStep,
    CatchingUp,
    Down,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogStatus {
    /// How many records it has made.
    pub records: u64,
    /// How many have not reached the file or the collector.
    pub lost: u64,
    pub errors: Vec<String>,
}

/// The API server, or the manifests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SourceStatus {
    /// One of a few fixed names, since it becomes a metric's label.
    pub name: String,
    /// It has been listed in full at least once.
    pub synced: bool,
    /// Why it cannot be followed now. Its last good content stays in force.
    pub error: Option<String>,
}

/// One served interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InterfaceStatus {
    pub name: String,
    /// `None` for an interface that the config does not list.
    pub scheme: Option<Scheme>,
    pub attachment: Attachment,
    pub up: bool,
    /// Queues with an AF_XDP socket, or of a DPDK device.
    pub queues: u32,
    pub mtu: u32,
    /// Why it has this attachment, if it is served.
    pub reason: Option<String>,
    /// Why it is not attached, or not in the way that was asked for.
    pub note: Option<String>,
}

/// How an interface's packets reach the workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Attachment {
    XdpZeroCopy,
    XdpCopy,
    /// Through the host port.
    Tc,
    Dpdk,
    /// It is listed, but does not exist now.
    Absent,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unavailable {
    pub service: ServiceName,
    pub reason: Outage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Outage {
    NoBackend,
    /// The gateway has closed it, or serves none of it. Its warnings say why.
    Refused,
}

/// Something that is ignored or closed until an operator corrects it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Warning {
    pub service: Option<ServiceName>,
    pub message: String,
}

/// Something of ours that was removed from the kernel and put back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Repair {
    pub seconds_ago: u64,
    pub message: String,
}
