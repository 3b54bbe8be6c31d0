//! The control socket: what `dpctl` asks, what `dpd` answers, and `dpd`'s end of the connection.
//!
//! A connection carries one [`Request`] as a line, then [`Reply`] lines of JSON up to [`Reply::End`]. The server only
//! moves messages: it hands each request to the control loop as a [`Call`].
//!
//! Only a `dpctl` and a `dpd` of one build talk, so any message may change but [`Reply::Error`], which says so.

mod access;
mod answer;
mod explain;
mod filter;
mod flows;
mod roster;
mod samples;
mod server;
mod services;
mod stats;
mod status;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use access::{Audience, Member, Reach, ReachRequest, Reachable, ZoneGrant, idle_grants, zones_of};
pub use answer::{ExplainError, listed};
pub use explain::{ExplainRequest, Explanation, Step, Target, Who};
pub use filter::{Filter, parse_service_name};
pub use flows::{Carrier, Flow, FlowQuery, Trial};
pub use roster::{Block, NamedAddress, RosterChange};
pub use samples::{Outcome, Sample, SampleQuery, Samples, VerdictKind};
pub use server::{BindError, Call, Server};
pub use services::{Backend, Frontend, Probe, Service, ServicePort};
pub use stats::{
    BackendStats, Carried, ClientStats, Counters, Delays, EgressStats, InterfaceStats, KernelDrops, Latency,
    ServiceStats, SnatPorts, Stats, WorkerStats,
};
pub use status::{
    Attachment, FleetStatus, InterfaceStatus, LogStatus, Outage, PeerState, PeerStatus, Repair, ReplicationStatus,
    SourceStatus, Status, Unavailable, Warning,
};

/// The socket's name within the state directory.
pub const SOCKET_NAME: &str = "control.sock";
/// Begins each request. It differs between any two builds whose messages may.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("CAUSEWAY_API_HASH"));

/// What `dpctl` asks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// Answered by one [`Reply::Status`].
    Status,
    /// Answered by one [`Reply::Stats`].
    Stats,
    /// Asks for so many of the busiest clients. Answered by one [`Reply::BusiestClients`].
    BusiestClients(usize),
    /// Answered by any number of [`Reply::Services`], sorted by name. `dpctl` filters by namespace itself.
    Services(Option<causeway_dataplane::spec::ServiceName>),
    /// Answered by any number of [`Reply::Flows`].
    Flows(FlowQuery),
    /// Answered by one [`Reply::Explanation`].
    Explain(ExplainRequest),
    /// Answered by [`Reply::Samples`] until the client leaves. The first, which may be empty, says that sampling is on.
    Samples(SampleQuery),
    /// Starts (`true`) or ends draining. Answered by one [`Reply::Status`].
    Drain(bool),
    /// Answered by [`Reply::Done`] once it is in force.
    Change(RosterChange),
    /// Answered by one [`Reply::Names`].
    Names,
    /// Answered by one [`Reply::Blocks`].
    Blocks,
    /// Answered by one [`Reply::Reach`].
    Reach(ReachRequest),
    /// Answered by one [`Reply::Audience`].
    Audience(causeway_dataplane::spec::ServiceName),
    /// Asks which open flows a config would end. Answered by any number of [`Reply::Flows`].
    Trial(Trial),
}

impl Request {
    /// The line that a client sends: its [`BUILD`], a space, and JSON.
    pub fn encode(&self) -> String {
        format!("{BUILD} {}\n", serde_json::json!(self))
    }

    /// The request in a client's line, or what to tell that client.
    pub fn decode(line: &[u8]) -> Result<Self, String> {
        let request = line.strip_prefix(BUILD.as_bytes()).and_then(|json| serde_json::from_slice(json).ok());
        request.ok_or_else(|| {
            format!(
                "dpctl and the running dpd ({BUILD}) are not of the same version and build; \
                 restart dpd if it has been upgraded, or use the dpctl that came with it"
            )
        })
    }
}

/// One message of an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Status(Box<Status>),
    Stats(Box<Stats>),
    BusiestClients(Vec<ClientStats>),
    Services(Vec<Service>),
    Flows(Vec<Flow>),
    Explanation(Explanation),
    Samples(Samples),
    Done,
    Names(Vec<NamedAddress>),
    Blocks(Vec<Block>),
    Reach(Vec<Reach>),
    Audience(Audience),
    /// The request failed; one line that names the cause and the remedy.
    Error(String),
    /// Written by the server once the call is dropped, so that a whole answer can be told from a dead daemon.
    End,
}

impl Reply {
    pub fn of<T>(outcome: Result<T, impl ToString>, reply: impl FnOnce(T) -> Self) -> Self {
        outcome.map_or_else(|error| Self::Error(error.to_string()), reply)
    }
}

/// Calls `act` with a path to the socket that fits the 108 bytes of a socket address, however long `state_dir` is.
pub fn with_socket_path<T>(state_dir: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = state_dir.join(SOCKET_NAME);
    if path.as_os_str().len() < 100 {
        return act(&path);
    }
    let directory = File::open(state_dir)?;
    act(&PathBuf::from(format!("/proc/self/fd/{}/{SOCKET_NAME}", directory.as_raw_fd())))
}
