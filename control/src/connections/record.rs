//! One record of the connection log, and its line of JSON.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use causeway_dataplane::spec::Protocol;
use causeway_dataplane::{Caller, FlowCounts, LinkId, Tables};
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Open,
    Close,
    Refused,
}

/// What the tables knew of a connection as it opened. Many connections share one.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Parties {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_name: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub zones: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    #[serde(skip)]
    pub interface_index: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
}

impl Parties {
    /// `frontend` is `None` for a connection that is no Service's.
    pub fn new(
        tables: &Tables,
        (client, link, is_decrypted): (SocketAddr, LinkId, bool),
        frontend: Option<(Protocol, SocketAddr)>,
    ) -> Self {
        Self {
            client_name: tables.name_of(client.ip()).cloned(),
            zones: Caller::known(tables, client.ip(), link, is_decrypted).zones().map(String::from).collect(),
            interface: tables.link_name(link).map(String::from),
            interface_index: tables.link_index(link).filter(|_| link != LinkId::HOST).unwrap_or(0),
            service: frontend.and_then(|(protocol, at)| tables.service_at(protocol, at)).map(ToString::to_string),
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Record<'a> {
    pub event: Kind,
    #[serde(serialize_with = "as_rfc3339")]
    pub time: SystemTime,
    pub protocol: Protocol,
    pub client: SocketAddr,
    #[serde(flatten)]
    pub parties: &'a Parties,
    pub frontend: SocketAddr,
    #[serde(flatten)]
    pub translation: Option<Translation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'static str>,
    #[serde(flatten)]
    pub totals: Option<Totals>,
    /// How many records are missing before this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<u64>,
}

impl<'a> Record<'a> {
    /// With only what every record has.
    pub fn new(
        event: Kind,
        time: SystemTime,
        protocol: Protocol,
        [client, frontend]: [SocketAddr; 2],
        parties: &'a Parties,
    ) -> Self {
        Self {
            event,
            time,
            protocol,
            client,
            parties,
            frontend,
            translation: None,
            reason: None,
            totals: None,
            lost: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Translation {
    pub backend: SocketAddr,
    pub source: SocketAddr,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Totals {
    /// The times of its first and its last packet, in milliseconds since the Unix epoch.
    #[serde(skip)]
    pub span: [u64; 2],
    pub duration_seconds: f64,
    pub client_packets: u64,
    pub client_bytes: u64,
    pub backend_packets: u64,
    pub backend_bytes: u64,
}

impl Totals {
    pub fn new(span @ [first, last]: [u64; 2], counts: FlowCounts) -> Self {
        let [[client_packets, client_bytes], [backend_packets, backend_bytes]] = counts;
        let duration_seconds = last.saturating_sub(first) as f64 / 1000.0;
        Self { span, duration_seconds, client_packets, client_bytes, backend_packets, backend_bytes }
    }
}

fn as_rfc3339<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&humantime::format_rfc3339_millis(*time))
}

/// Since the Unix epoch.
pub(super) fn millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
