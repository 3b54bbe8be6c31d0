//! Finds the ports that the host's own sockets use, through sock_diag.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::Path;

use causeway_dataplane::spec::Protocol;
use serde::{Deserialize, Serialize};

use super::Kernel;
use super::error::{Context, Result};
use super::netlink::{Request, address, attribute, put};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_REQ_BYTECODE: u16 = 1;
const INET_DIAG_SKV6ONLY: u16 = 11;
const INET_DIAG_BC_S_GE: u8 = 2;
const INET_DIAG_BC_S_LE: u8 = 3;
/// The size of `struct inet_diag_req_v2`.
const REQUEST_LEN: usize = 56;
/// The size of `struct inet_diag_msg`, and where it holds the local port and address.
const REPLY_LEN: usize = 72;
const REPLY_PORT: usize = 4;
const REPLY_ADDRESS: usize = 8;
const LISTENING: u32 = 1 << 10;
/// A UDP socket with no peer is in TCP's closed state.
const UNCONNECTED: u32 = 1 << 7;
const ANY_STATE: u32 = u32::MAX;

/// A socket that takes packets from anyone: a TCP or SCTP listener, or a bound UDP socket with no peer.
///
/// It is stored with the Services, so a change needs a new version there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HostSocket {
    pub protocol: Protocol,
    /// An unspecified address stands for all of the host's in that family.
    pub address: SocketAddr,
}

impl Kernel {
    /// What the host listens on. A socket that takes both families is listed in each.
    pub fn host_sockets(&self) -> Result<BTreeSet<HostSocket>> {
        let mut found = BTreeSet::new();
        // Asking for SCTP's sockets would load its module, and a kernel that has that may still lack `sctp_diag`.
        let sctp = Path::new("/proc/thread-self/net/sctp").exists().then_some((Protocol::Sctp, LISTENING));
        for (protocol, states) in [(Protocol::Tcp, LISTENING), (Protocol::Udp, UNCONNECTED)].into_iter().chain(sctp) {
            let sockets = self.sockets(protocol, states, &(1..=u16::MAX));
            for (address, both_families) in
                if protocol == Protocol::Sctp { sockets.unwrap_or_default() } else { sockets? }
            {
                found.insert(HostSocket { address, protocol });
                if both_families {
                    found.insert(HostSocket { address: (Ipv4Addr::UNSPECIFIED, address.port()).into(), protocol });
                }
            }
        }
        Ok(found)
    }

    /// The ports of `range` that any TCP or UDP socket has as its own, sorted. The kernel does the filtering.
    pub fn ports_in_use(&self, range: RangeInclusive<u16>) -> Result<Vec<u16>> {
        let mut ports = BTreeSet::new();
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            ports.extend(self.sockets(protocol, ANY_STATE, &range)?.iter().map(|(address, _)| address.port()));
        }
        Ok(ports.into_iter().collect())
    }

    fn sockets(&self, protocol: Protocol, states: u32, ports: &RangeInclusive<u16>) -> Result<Vec<(SocketAddr, bool)>> {
        let mut sockets = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut body = vec![family as u8, protocol.number(false), 0, 0];
            body.extend(states.to_ne_bytes());
            body.resize(REQUEST_LEN, 0);
            body.extend(port_filter(ports));
            let found = self.diag.dump(Request::raw(SOCK_DIAG_BY_FAMILY, 0, body), parse);
            sockets
                .extend(found.context(|| format!("list {protocol} sockets (is the {protocol}_diag module loaded?)"))?);
        }
        Ok(sockets)
    }
}

/// An attribute with two comparisons of the local port. Running off the end accepts; jumping 4 past it rejects.
fn port_filter(ports: &RangeInclusive<u16>) -> Vec<u8> {
    const COMPARISON_LEN: u8 = 8;
    let mut remaining = 2 * u16::from(COMPARISON_LEN);
    let mut filter = Vec::new();
    for (code, port) in [(INET_DIAG_BC_S_GE, ports.start()), (INET_DIAG_BC_S_LE, ports.end())] {
        filter.extend([[code, COMPARISON_LEN], (remaining + 4).to_ne_bytes(), [0, 0], port.to_ne_bytes()].concat());
        remaining -= u16::from(COMPARISON_LEN);
    }
    put(INET_DIAG_REQ_BYTECODE, &filter)
}

/// A socket's local address, and whether it is an IPv6 wildcard that takes IPv4 too.
pub(super) fn parse(payload: &[u8]) -> Option<(SocketAddr, bool)> {
    let (reply, attributes) = payload.split_at_checked(REPLY_LEN)?;
    let length = if i32::from(reply[0]) == libc::AF_INET { 4 } else { 16 };
    let local = address(&reply[REPLY_ADDRESS..][..length])?;
    let port = u16::from_be_bytes(*reply[REPLY_PORT..].first_chunk()?);
    let both_families =
        local == IpAddr::V6(Ipv6Addr::UNSPECIFIED) && attribute(attributes, INET_DIAG_SKV6ONLY) == Some(&[0]);
    Some((SocketAddr::new(local.to_canonical(), port), both_families))
}
