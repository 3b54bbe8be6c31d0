//! Waits for the kernel's network to change, keeps the mirror of its routes true, and says which parts changed.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use netlink_packet_core::NetlinkBuffer;
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, setsockopt, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use super::error::{Context, Result};
use super::export::TIMER_ADDRESS;
use super::links::parse_ipv4_address;
use super::mirror::Mirror;
use super::netlink::{Netlink, messages};

const RTNLGRP_NEXTHOP: u32 = 32;
const RTM_DELCHAIN: u16 = 101;
/// Policies, and their expiry.
const XFRM_GROUPS: [u32; 2] = [4, 2];
const XFRM_MSG_EXPIRE: u16 = 0x18;
const ROUTE_GROUPS: [u32; 12] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
    RTNLGRP_NEXTHOP,
];
/// The most datagrams read in one go, so that a storm of changes cannot hold up the control thread. It is about what the
/// queue holds: with fewer, the links of a burst of pods would be served while their routes still waited.
const DRAIN_LIMIT: usize = 1 << 16;
/// The rest after the routes could not be read.
const RETRY: Duration = Duration::from_millis(250);
const DATAGRAM_CAPACITY: usize = 32 * 1024;
/// Room for some 70,000 events, which costs memory only while they wait.
const QUEUE_BYTES: usize = 32 << 20;

/// Which parts of the network may have changed. Our own changes are reported like anyone's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// A link, or its XDP program.
    pub links: bool,
    pub addresses: bool,
    /// The mirror has news.
    pub routes: bool,
    pub neighbours: bool,
    pub ipsec: bool,
    /// The nftables ruleset.
    pub firewall: bool,
    /// A qdisc or a filter.
    pub tc: bool,
}

impl Changes {
    pub const ALL: Self =
        Self { links: true, addresses: true, routes: true, neighbours: true, ipsec: true, firewall: true, tc: true };

    fn note_route_message(&mut self, kind: u16, payload: &[u8]) {
        // A bridge reports its forwarding table as neighbours of a family of its own.
        let bridged = payload.first() == Some(&(libc::AF_BRIDGE as u8));
        match kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => self.links = true,
            libc::RTM_NEWADDR | libc::RTM_DELADDR => self.addresses = true,
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH if !bridged => self.neighbours = true,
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
    /// Absent on one without netfilter.
    nftables: Option<AsyncFd<OwnedFd>>,
    netlink: Netlink,
    mirror: Mirror,
    /// Events were lost, and a thread is reading the routes afresh. Later events wait for it.
    rereading: Option<oneshot::Receiver<Result<Mirror>>>,
    unreported: Changes,
}

impl Monitor {
    /// Must be called inside a tokio runtime.
    pub fn open() -> Result<Self> {
        let route = subscribe(NETLINK_ROUTE, &ROUTE_GROUPS).context(|| "watch the network")?;
        let xfrm = subscribe_if_built(NETLINK_XFRM, &XFRM_GROUPS).context(|| "watch IPsec policy")?;
        let nftables =
            subscribe_if_built(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32]).context(|| "watch nftables")?;
        let netlink = Netlink::open(NETLINK_ROUTE).context(|| "open a netlink socket")?;
        let mirror = Mirror::read(&netlink)?;
        Ok(Self { route, xfrm, nftables, netlink, mirror, rereading: None, unreported: Changes::default() })
    }

    /// The mirror as the last events that were read have left it.
    pub fn mirror(&mut self) -> &mut Mirror {
        &mut self.mirror
    }

    pub fn has_doubts(&self) -> bool {
        self.mirror.has_doubts()
    }

    /// Takes the changes of IPsec and nftables that wait, ahead of any others.
    pub fn changed_policies(&self) -> Changes {
        Changes {
            ipsec: has_heard(self.xfrm.as_ref(), |message| message.message_type() != XFRM_MSG_EXPIRE),
            firewall: has_heard(self.nftables.as_ref(), |_| true),
            ..Changes::default()
        }
    }

    /// Returns what `catch_up` has noted, or else waits for a change. Cancelling it loses none.
    pub async fn changed(&mut self) -> Changes {
        while self.unreported == Changes::default() {
            let is_rereading = self.rereading.is_some();
            tokio::select! {
                // IPsec events are read first, because our traffic ignores a new policy until it has been read.
                biased;
                () = readable(self.xfrm.as_ref()) => self.unreported = self.changed_policies(),
                () = readable(self.nftables.as_ref()) => self.unreported = self.changed_policies(),
                Some(read) = async { Some(self.rereading.as_mut()?.await) } => match read {
                    Ok(Ok(mirror)) => self.replace(mirror),
                    _ => self.reread(RETRY),
                },
                () = readable(Some(&self.route)), if !is_rereading => self.catch_up(),
            }
        }
        std::mem::take(&mut self.unreported)
    }

    /// Takes the waiting events into the mirror. `changed` still reports them.
    pub fn catch_up(&mut self) {
        let Self { route, mirror, unreported, rereading: None, .. } = self else { return };
        let is_whole = drain(route, DRAIN_LIMIT, |message| {
            // The export link's timer address is renewed every second. Ignoring that spares a reconciliation each time.
            let is_timer = || parse_ipv4_address(message.payload()).is_some_and(|(_, (it, _))| it == TIMER_ADDRESS);
            if message.message_type() == libc::RTM_NEWADDR && is_timer() {
                return;
            }
            mirror.apply(message.message_type(), message.flags(), message.payload());
            unreported.note_route_message(message.message_type(), message.payload());
        });
        if self.mirror.settle(&self.netlink).is_err() || !is_whole {
            self.reread(Duration::ZERO);
        }
        self.unreported.routes |= self.mirror.has_news();
    }

    /// Reads the routes afresh if they are few, for whatever the kernel may have done in silence.
    pub fn verify(&mut self) {
        self.catch_up();
        if self.rereading.is_none() && self.mirror.is_small() {
            Mirror::read(&self.netlink).into_iter().for_each(|mirror| self.replace(mirror));
        }
    }

    fn reread(&mut self, pause: Duration) {
        drain(&self.route, usize::MAX, |_| ());
        let (sender, receiver) = oneshot::channel();
        let read = || Mirror::read(&Netlink::open(NETLINK_ROUTE).context(|| "open a netlink socket")?);
        std::thread::spawn(move || {
            std::thread::sleep(pause);
            sender.send(read()).ok();
        });
        (self.rereading, self.unreported) = (Some(receiver), Changes::ALL);
    }

    fn replace(&mut self, mut mirror: Mirror) {
        mirror.succeed(&mut self.mirror);
        self.unreported.routes |= mirror.has_news();
        (self.mirror, self.rereading) = (mirror, None);
    }
}

fn subscribe(protocol: isize, groups: &[u32]) -> io::Result<AsyncFd<OwnedFd>> {
    let mut socket = Socket::new(protocol)?;
    socket.bind_auto()?;
    socket.set_non_blocking(true)?;
    // Without the privilege the queue is short, and overflows sooner.
    setsockopt(&socket, sockopt::RcvBufForce, &QUEUE_BYTES).ok();
    for &group in groups {
        socket.add_membership(group)?;
    }
    register(socket.as_fd().try_clone_to_owned()?, Interest::READABLE)
}

/// `None` on a kernel that lacks the protocol.
fn subscribe_if_built(protocol: isize, groups: &[u32]) -> io::Result<Option<AsyncFd<OwnedFd>>> {
    match subscribe(protocol, groups) {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => Ok(None),
        other => other.map(Some),
    }
}

/// Lets tokio wait on a non-blocking socket.
#[allow(unsafe_code)]
pub(crate) fn register(socket: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives, and no caller swaps it for another.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

/// Returns once there is a datagram or an error to read.
async fn readable(socket: Option<&AsyncFd<OwnedFd>>) {
    let Some(socket) = socket else { return std::future::pending().await };
    let look = |fd: &OwnedFd| {
        let mut watched = [nix::poll::PollFd::new(fd.as_fd(), nix::poll::PollFlags::POLLIN)];
        let is_quiet = nix::poll::poll(&mut watched, nix::poll::PollTimeout::ZERO)? == 0;
        if is_quiet { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
    };
    // Waiting fails only while the runtime shuts down.
    if socket.async_io(Interest::READABLE, look).await.is_err() {
        std::future::pending().await
    }
}

/// Whether any of the waiting messages `matters`, or some were lost.
fn has_heard(socket: Option<&AsyncFd<OwnedFd>>, matters: impl Fn(&NetlinkBuffer<&[u8]>) -> bool) -> bool {
    let mut has_heard = false;
    let is_whole = socket.is_none_or(|socket| drain(socket, DRAIN_LIMIT, |message| has_heard |= matters(message)));
    has_heard || !is_whole
}

/// Shows `note` the messages of up to `limit` datagrams. `false` if the queue has overflowed, or one was cut short.
fn drain(socket: &AsyncFd<OwnedFd>, limit: usize, mut note: impl FnMut(&NetlinkBuffer<&[u8]>)) -> bool {
    let (mut datagram, mut is_whole) = (vec![0; DATAGRAM_CAPACITY], true);
    for _ in 0..limit {
        match recv(socket.as_raw_fd(), &mut datagram, MsgFlags::MSG_TRUNC) {
            Ok(length) if length <= datagram.len() => messages(&datagram[..length]).for_each(|message| note(&message)),
            Err(Errno::EAGAIN) => break,
            _ => is_whole = false,
        }
    }
    is_whole
}
