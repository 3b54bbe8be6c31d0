//! Packet sockets, which serve the host port where AF_XDP cannot: they need no XDP program, and take frames of any length.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use causeway_dataplane::Frame;
use causeway_dataplane::layout::LABEL_MARKER;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, sockopt};

use super::{Buffer, FramePool, Intake, Port};
use crate::raw_socket::{get_option, link_address, set_option};

/// About as many full frames as an AF_XDP ring holds.
const BUFFER_BYTES: usize = 4 << 20;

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

    /// Frames that found its buffer full.
    pub fn overflowed(&self) -> u64 {
        // SAFETY: the structure is all integers.
        let counts =
            unsafe { get_option::<libc::tpacket_stats>(self.fd.as_fd(), libc::SOL_PACKET, libc::PACKET_STATISTICS) };
        let new = counts.map_or(0, |counts| counts.tp_drops.into());
        self.overflowed.fetch_add(new, Ordering::SeqCst) + new
    }
}

/// The control thread shares the socket, to read its losses.
impl Port for Arc<PacketSocket> {
    fn receive(&mut self, _pool: &mut FramePool, intake: &mut Intake<'_, '_>) {
        while intake.has_room()
            && let Ok(len) = socket::recv(self.fd.as_raw_fd(), intake.scratch, MsgFlags::empty())
        {
            // The socket also sees what others send on the link.
            if intake.scratch.first() == Some(&LABEL_MARKER) {
                intake.push_scratch(len);
            }
        }
    }

    fn transmit(&mut self, _pool: &mut FramePool, frames: &[Frame<'_>], _buffers: &mut [Buffer]) -> usize {
        frames.iter().take_while(|frame| nix::unistd::write(&self.fd, frame.sent()).is_ok()).count()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.fd.as_fd())
    }
}
