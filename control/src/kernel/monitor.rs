//! Waits for the kernel's network to change, and says which parts did.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_ROUTE, NETLINK_XFRM};
use nix::sys::socket::{MsgFlags, recv};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::error::{Context, Result};
use super::netlink::messages;

const RTNLGRP_NEXTHOP: u32 = 32;
const RTM_DELCHAIN: u16 = 101;
const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;
const XFRMNLGRP_POLICY: u32 = 4;
const ROUTE_GROUPS: [u32; 10] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    RTNLGRP_NEXTHOP,
];
/// The most datagrams read in one go, so that a storm of changes cannot hold up the control thread.
const DRAIN_LIMIT: usize = 4096;
const DATAGRAM_CAPACITY: usize = 32 * 1024;

/// Which parts of the network may have changed. Our own changes are reported like anyone's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// A link, or its XDP program.
    pub links: bool,
    pub addresses: bool,
    /// Also set with `links` and `addresses`, since IPv4 routes go with those unannounced.
    pub routes: bool,
    pub neighbours: bool,
    /// An `ip rule` or an IPsec policy.
    pub rules: bool,
    /// A qdisc or a filter.
    pub tc: bool,
}

impl Changes {
    pub const ALL: Self = Self { links: true, addresses: true, routes: true, neighbours: true, rules: true, tc: true };

    fn note_route_message(&mut self, kind: u16, payload: &[u8]) {
        // A bridge reports its forwarding table as neighbours of a family of its own.
        let bridged = payload.first() == Some(&(libc::AF_BRIDGE as u8));
        match kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => (self.links, self.routes) = (true, true),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => (self.addresses, self.routes) = (true, true),
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE | RTM_NEWNEXTHOP | RTM_DELNEXTHOP => self.routes = true,
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH if !bridged => self.neighbours = true,
            libc::RTM_NEWRULE | libc::RTM_DELRULE => self.rules = true,
            libc::RTM_NEWQDISC | libc::RTM_DELQDISC | libc::RTM_NEWTFILTER | libc::RTM_DELTFILTER => self.tc = true,
            RTM_DELCHAIN => self.tc = true,
            _ => {}
        }
    }
}

/// A subscription to the kernel's announcements.
pub struct Monitor {
    route: AsyncFd<OwnedFd>,
    /// Absent on a kernel built without IPsec.
    xfrm: Option<AsyncFd<OwnedFd>>,
}

impl Monitor {
    /// Must be called inside a tokio runtime.
    pub fn open() -> Result<Self> {
        let route = subscribe(NETLINK_ROUTE, &ROUTE_GROUPS).context(|| "watch the network")?;
        let xfrm = match subscribe(NETLINK_XFRM, &[XFRMNLGRP_POLICY]) {
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => None,
            other => Some(other.context(|| "watch IPsec policy")?),
        };
        Ok(Self { route, xfrm })
    }

    /// Waits for a change, and returns it with all that are queued behind it. Cancelling it loses none.
    pub async fn changed(&mut self) -> Changes {
        loop {
            let policy = async {
                match &self.xfrm {
                    Some(xfrm) => drain(xfrm, |changes, _, _| changes.rules = true).await,
                    None => std::future::pending().await,
                }
            };
            let changes = tokio::select! {
                changes = drain(&self.route, Changes::note_route_message) => changes,
                changes = policy => changes,
            };
            if changes != Changes::default() {
                return changes;
            }
        }
    }
}

fn subscribe(protocol: isize, groups: &[u32]) -> io::Result<AsyncFd<OwnedFd>> {
    let mut socket = Socket::new(protocol)?;
    socket.bind_auto()?;
    socket.set_non_blocking(true)?;
    for &group in groups {
        socket.add_membership(group)?;
    }
    register(socket.as_fd().try_clone_to_owned()?, Interest::READABLE)
}

/// Lets tokio wait on a non-blocking socket.
#[allow(unsafe_code)]
pub(crate) fn register(socket: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives, and no caller swaps it for another.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

async fn drain(socket: &AsyncFd<OwnedFd>, note: impl Fn(&mut Changes, u16, &[u8])) -> Changes {
    // Waiting fails only while the runtime shuts down.
    let Ok(mut ready) = socket.readable().await else { return std::future::pending().await };
    let mut changes = Changes::default();
    let mut datagram = vec![0; DATAGRAM_CAPACITY];
    for _ in 0..DRAIN_LIMIT {
        match ready.try_io(|socket| Ok(recv(socket.as_raw_fd(), &mut datagram, MsgFlags::MSG_TRUNC)?)) {
            Ok(Ok(length)) if length <= datagram.len() => {
                messages(&datagram[..length])
                    .for_each(|message| note(&mut changes, message.message_type(), message.payload()));
            }
            // The queue overflowed or the message was cut short, so anything may have happened.
            Ok(_) => changes = Changes::ALL,
            Err(_would_block) => break,
        }
    }
    changes
}
