//! Packet sockets, which serve the host port where AF_XDP cannot: they need no XDP program, and take frames of any length.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::socket::{self, AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, SockaddrLike, sockopt};

use crate::socket_options::{get_option, set_option};

/// About as many full frames as an AF_XDP ring holds.
const BUFFER_BYTES: usize = 4 << 20;

/// A packet socket's address for the frames of one EtherType on a link.
pub fn link_address(link: u32, ether_type: u16) -> io::Result<LinkAddr> {
    // SAFETY: the structure is all integers.
    let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
    (address.sll_family, address.sll_protocol) = (libc::AF_PACKET as u16, ether_type.to_be());
    address.sll_ifindex = link as i32;
    // SAFETY: the pointer and the length describe `address`.
    unsafe { LinkAddr::from_raw((&raw const address).cast(), Some(size_of_val(&address) as u32)) }
        .ok_or(io::ErrorKind::InvalidInput.into())
}

/// One worker's share of a link's frames.
pub struct PacketSocket {
    fd: OwnedFd,
    /// The kernel's count starts again whenever it is read.
    overflowed: AtomicU64,
}

impl PacketSocket {
    /// Opens `count` sockets that share the link's frames by flow. All fragments of a datagram go to one.
    pub fn group(link: u32, count: usize) -> io::Result<Vec<Self>> {
        let mut fanout = (libc::PACKET_FANOUT_HASH | libc::PACKET_FANOUT_FLAG_UNIQUEID) << 16;
        let mut join = |_| {
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            let fd = socket::socket(AddressFamily::Packet, SockType::Raw, flags, None)?;
            socket::setsockopt(&fd, sockopt::RcvBufForce, &BUFFER_BYTES)?;
            socket::setsockopt(&fd, sockopt::SndBufForce, &BUFFER_BYTES)?;
            set_option(fd.as_fd(), libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS, 1)?;
            socket::bind(fd.as_raw_fd(), &link_address(link, libc::ETH_P_ALL as u16)?)?;
            set_option(fd.as_fd(), libc::SOL_PACKET, libc::PACKET_FANOUT, fanout)?;
            // SAFETY: the option is one integer.
            fanout = unsafe { get_option(fd.as_fd(), libc::SOL_PACKET, libc::PACKET_FANOUT) }?;
            Ok(Self { fd, overflowed: AtomicU64::new(0) })
        };
        (0..count).map(&mut join).collect()
    }

    /// Takes a waiting frame, and returns its length.
    #[inline]
    pub fn receive(&self, into: &mut [u8]) -> Option<usize> {
        socket::recv(self.fd.as_raw_fd(), into, MsgFlags::empty()).ok()
    }

    #[inline]
    pub fn send(&self, header: &[u8], packet: &[u8]) -> bool {
        nix::sys::uio::writev(&self.fd, &[IoSlice::new(header), IoSlice::new(packet)]).is_ok()
    }

    /// Frames that found its buffer full.
    pub fn overflowed(&self) -> u64 {
        // SAFETY: the structure is all integers.
        let counts =
            unsafe { get_option::<libc::tpacket_stats>(self.as_fd(), libc::SOL_PACKET, libc::PACKET_STATISTICS) };
        let new = counts.map_or(0, |counts| counts.tp_drops.into());
        self.overflowed.fetch_add(new, Ordering::SeqCst) + new
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
