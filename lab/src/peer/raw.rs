//! Sending and sniffing below TCP and UDP.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, LinkAddr, MsgFlags, SockaddrLike, SockaddrStorage, sockopt};

use crate::{DEADLINE, Netns, wait_for};

/// A packet socket on one interface. It sees frames before tc and netfilter do, but after XDP.
///
/// Frames start with the Ethernet header, or on a tun with the IP header.
pub struct Tap(OwnedFd);

impl Tap {
    #[track_caller]
    pub fn open(host: &Netns, interface: &str) -> Self {
        // With protocol 0 it hears nothing until it is bound, and so nothing of other interfaces.
        let fd = raw_socket(host, libc::AF_PACKET, 0);
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: host.index(interface) as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the pointer and the length describe `address`.
        let address = unsafe { LinkAddr::from_raw((&raw const address).cast(), Some(size_of_val(&address) as u32)) };
        socket::bind(fd.as_raw_fd(), &address.expect("a link address")).expect("the interface exists");
        Self(fd)
    }

    /// Waits if the far end's queue is full: a veth with XDP holds 256 frames, and a busy core may be slow to take them.
    #[track_caller]
    pub fn send(&self, frame: &[u8]) {
        let send = || socket::send(self.0.as_raw_fd(), frame, MsgFlags::empty());
        let sent = wait_for("the link takes a frame", || Some(send()).filter(|sent| *sent != Err(Errno::ENOBUFS)));
        sent.expect("the frame fits the interface");
    }

    /// The first frame that `pick` makes something of, among those that have arrived (not left) since the last call.
    pub fn find<T>(&self, patience: Duration, mut pick: impl FnMut(&[u8]) -> Option<T>) -> Option<T> {
        receive(&self.0, patience, |frame, from| {
            let outgoing = from.as_link_addr().is_some_and(|link| link.pkttype() == libc::PACKET_OUTGOING);
            if outgoing { None } else { pick(frame) }
        })
    }

    /// [`find`](Self::find), for a frame that must come.
    #[track_caller]
    pub fn expect<T>(&self, what: &str, pick: impl FnMut(&[u8]) -> Option<T>) -> T {
        match self.find(DEADLINE, pick) {
            Some(found) => found,
            None => panic!("waited {DEADLINE:?} in vain for {what}"),
        }
    }
}

/// A raw socket for one IP protocol. The kernel writes the IP header, routes, and sends no "protocol unreachable".
pub struct RawSocket(OwnedFd);

impl RawSocket {
    #[track_caller]
    pub fn open(host: &Netns, local: IpAddr, protocol: u8) -> Self {
        let fd = raw_socket(host, if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }, protocol.into());
        socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(local, 0))).expect("the host's address");
        Self(fd)
    }

    #[track_caller]
    pub fn send(&self, to: IpAddr, payload: &[u8]) {
        let to = SockaddrStorage::from(SocketAddr::new(to, 0));
        socket::sendto(self.0.as_raw_fd(), payload, &to, MsgFlags::empty()).expect("the host has a route");
    }

    /// The next packet's source, and what follows its IP header.
    pub fn receive(&self, patience: Duration) -> Option<(IpAddr, Vec<u8>)> {
        receive(&self.0, patience, |packet, from| {
            let source = socket_address(from)?.ip();
            // Only IPv4 raw sockets are given the header.
            let header = if source.is_ipv4() { usize::from(packet[0] & 0x0f) * 4 } else { 0 };
            Some((source, packet[header..].to_vec()))
        })
    }
}

#[track_caller]
fn raw_socket(host: &Netns, domain: i32, protocol: i32) -> OwnedFd {
    // SAFETY: the call takes no pointers.
    let fd = host
        .enter(|| nix::Error::result(unsafe { libc::socket(domain, libc::SOCK_RAW | libc::SOCK_CLOEXEC, protocol) }));
    // SAFETY: the descriptor is new, and nothing else owns it.
    let fd = unsafe { OwnedFd::from_raw_fd(fd.expect("a raw socket")) };
    socket::setsockopt(&fd, sockopt::RcvBufForce, &(16 << 20)).expect("a larger buffer");
    fd
}

fn receive<T>(
    fd: &OwnedFd,
    patience: Duration,
    mut pick: impl FnMut(&[u8], &SockaddrStorage) -> Option<T>,
) -> Option<T> {
    let end = Instant::now() + patience;
    let mut buffer = vec![0; 1 << 17];
    loop {
        let left = PollTimeout::try_from(end.saturating_duration_since(Instant::now())).expect("a modest patience");
        match poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], left) {
            Ok(0) => return None,
            Ok(_) => {}
            Err(_interrupted) => continue,
        }
        // An error here reports, once, that the link went down.
        if let Ok((length, Some(from))) = socket::recvfrom(fd.as_raw_fd(), &mut buffer)
            && let Some(found) = pick(&buffer[..length], &from)
        {
            return Some(found);
        }
    }
}

pub(super) fn socket_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
    v4.or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into()))
}
