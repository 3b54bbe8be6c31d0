//! Asks the last run's programs what only they know: which conversations came in without us, and what they guard.
//!
//! The question is a frame sent into the host port, and `bpf/handover.h` writes the answer into it. The next release
//! asks this one, so the frame is stored format.
//!
//! The frame goes into `causeway1` with the EtherType 0x88b5, and a source MAC of `02 04` and a count of entries to skip. The
//! old program fills the payload with pairs of words: a tuple's hash, and the nanosecond at which it was last seen.
//! With `02 05` it gives its frontends: each key of that map, and a word of flags.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use bytemuck::Pod;
use causeway_dataplane::ETHERNET_LEN;
use causeway_dataplane::layout::{LABEL_MARKER, ORDER_RECALL_FRONTENDS, ORDER_RECALL_INBOUND};
use nix::sys::socket::{self, AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, sockopt};
use nix::sys::time::TimeVal;

use super::maps::Frontend;
use crate::raw_socket::link_address;

/// IEEE 802's first local experimental EtherType.
const ETHER_TYPE: u16 = 0x88b5;
/// The start of the source MAC: a label, and what to recall.
const INBOUND: [u8; 2] = [LABEL_MARKER, ORDER_RECALL_INBOUND];
const FRONTENDS: [u8; 2] = [LABEL_MARKER, ORDER_RECALL_FRONTENDS];
const PAYLOAD: usize = 64_000;
/// The map may lose entries between two frames, which moves later ones forward. So each frame asks again for this many.
const OVERLAP: usize = 64;
/// The kernel usually answers before `sendto` returns. With no program there, it does not answer at all.
const PATIENCE: TimeVal = TimeVal::new(0, 500_000);

/// The way to the programs on the host port. Dropping it blocks for a grace period of the kernel's.
pub struct Predecessor {
    socket: OwnedFd,
    worker_end: LinkAddr,
}

impl Predecessor {
    pub fn reach(kernel_end: u32, worker_end: u32) -> io::Result<Self> {
        let socket = socket::socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
        socket::setsockopt(&socket, sockopt::ReceiveTimeout, &PATIENCE)?;
        socket::bind(socket.as_raw_fd(), &link_address(kernel_end, ETHER_TYPE)?)?;
        Ok(Self { socket, worker_end: link_address(worker_end, ETHER_TYPE)? })
    }

    /// Each conversation's hash, and when it was last seen.
    pub(super) fn inbound(&self) -> io::Result<Vec<[[u8; 8]; 2]>> {
        self.recall(INBOUND)
    }

    /// Each key of the map `frontends`, and its flags.
    pub(super) fn frontends(&self) -> io::Result<Vec<(Frontend, u64)>> {
        let entries = self.recall::<[u64; 4]>(FRONTENDS)?;
        Ok(entries.into_iter().map(|[key @ .., flags]| (bytemuck::cast(key), flags)).collect())
    }

    fn recall<E: Pod + PartialEq>(&self, order: [u8; 2]) -> io::Result<Vec<E>> {
        let (mut all, per_frame) = (Vec::new(), PAYLOAD / size_of::<E>());
        for skip in (0u32..).step_by(per_frame - OVERLAP) {
            let mut frame = [&[0; 6][..], &order, &skip.to_le_bytes(), &ETHER_TYPE.to_be_bytes()].concat();
            frame.resize(ETHERNET_LEN + PAYLOAD, 0);
            socket::sendto(self.socket.as_raw_fd(), &frame, &self.worker_end, MsgFlags::empty())?;
            socket::recv(self.socket.as_raw_fd(), &mut frame, MsgFlags::empty())?;
            let entries = frame[ETHERNET_LEN..].chunks(size_of::<E>()).map(bytemuck::pod_read_unaligned::<E>);
            let before = all.len();
            all.extend(entries.take_while(|entry| *entry != E::zeroed()));
            if all.len() - before < per_frame {
                break;
            }
        }
        Ok(all)
    }
}
