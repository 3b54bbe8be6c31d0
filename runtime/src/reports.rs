//! The socket on which netfilter reports the questions that the host's firewall has let through.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};

/// The sizes of `struct nlmsghdr` and `struct nfgenmsg`, which the attributes follow.
const HEADERS_LEN: usize = 20;
const NFULA_PAYLOAD: u16 = 9;

/// It is bound to one group of nfnetlink_log, which sends each report in a datagram of its own.
pub struct Reports {
    socket: OwnedFd,
    datagram: [u8; 1024],
}

impl Reports {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, datagram: [0; _] }
    }

    /// The next packet that waits, from its IP header on. It is empty for a message that has none.
    pub fn take(&mut self) -> Option<&[u8]> {
        let len = match recv(self.socket.as_raw_fd(), &mut self.datagram, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::ENOBUFS) => 0,
            received => received.ok()?,
        };
        Some(payload(self.datagram.get(HEADERS_LEN..len).unwrap_or_default()).unwrap_or_default())
    }
}

fn payload(mut attributes: &[u8]) -> Option<&[u8]> {
    loop {
        let &[len_0, len_1, kind_0, kind_1] = attributes.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([len_0, len_1]));
        let value = attributes.get(4..len)?;
        if u16::from_ne_bytes([kind_0, kind_1]) == NFULA_PAYLOAD {
            return Some(value);
        }
        attributes = attributes.get(len.next_multiple_of(4)..)?;
    }
}

impl AsFd for Reports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
