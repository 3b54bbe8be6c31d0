//! Opens an AF_XDP socket: a queue of an interface, and its four rings.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;

use super::ring::Ring;
use crate::port::SocketDrops;
use crate::port::{FrameArea, FrameSize, Holder};
use crate::raw_socket::{get_option, set_option};
use crate::steering::Allowance;

pub type Descriptor = libc::xdp_desc;
pub(super) const RING_SIZE: u32 = 2048;

/// Since Linux 6.17: how many frames one `sendto` takes in copy mode, in place of 32.
const XDP_MAX_TX_SKB_BUDGET: i32 = 9;
const BUSY_POLL_MICROSECONDS: i32 = 20;
const BUSY_POLL_BUDGET: i32 = 64;

/// How packets get into a socket's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Copy,
    /// A packet may span frames.
    CopyMultiBuffer,
    ZeroCopy,
}

impl Mode {
    pub fn copy_for(mtu: u32, size: FrameSize) -> Self {
        if mtu > size.mtu() { Self::CopyMultiBuffer } else { Self::Copy }
    }

    /// Whether a socket in this mode will do where `wanted` is.
    pub fn serves(self, wanted: Self) -> bool {
        self == wanted || (self, wanted) == (Self::CopyMultiBuffer, Self::Copy)
    }

    fn flags(self) -> u16 {
        match self {
            Self::Copy => libc::XDP_COPY,
            Self::CopyMultiBuffer => libc::XDP_COPY | libc::XDP_USE_SG,
            Self::ZeroCopy => libc::XDP_ZEROCOPY,
        }
    }
}

/// The part of a socket that the control thread keeps.
pub struct SocketHandle {
    pub(super) fd: OwnedFd,
    pub mode: Mode,
    pub(super) refused_by_device: AtomicU64,
    /// Set once the socket is bound, if it is in zero-copy.
    pub(super) allowance: OnceLock<Allowance>,
    /// The kernel writes to the area until the socket is closed.
    _area: FrameArea,
}

pub struct Socket {
    pub handle: Arc<SocketHandle>,
    pub holder: Holder,
    pub(super) rx: Ring<Descriptor>,
    pub(super) tx: Ring<Descriptor>,
    pub(super) fill: Ring<u64>,
    pub(super) completion: Ring<u64>,
    pub(super) busy_poll: bool,
}

fn open() -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    let raw = Errno::result(unsafe { libc::socket(libc::AF_XDP, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0) })?;
    // SAFETY: the descriptor is new, and nobody else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(raw) })
}

/// Whether the kernel has `Mode::CopyMultiBuffer`. It refuses an unknown flag before it looks for the link.
pub fn takes_multi_buffer() -> io::Result<bool> {
    Ok(bind(open()?.as_fd(), 0, 0, Mode::CopyMultiBuffer.flags()) == Err(Errno::ENODEV))
}

fn bind(fd: BorrowedFd<'_>, link: u32, queue: u32, flags: u16) -> Result<(), Errno> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: flags | libc::XDP_USE_NEED_WAKEUP,
        sxdp_ifindex: link,
        sxdp_queue_id: queue,
        sxdp_shared_umem_fd: 0,
    };
    // SAFETY: the pointer and the length describe `address`, which the kernel only reads.
    Errno::result(unsafe { libc::bind(fd.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) })
        .map(drop)
}

impl Socket {
    /// A socket that is not bound yet.
    pub fn new(area: &FrameArea, holder: Holder, mode: Mode, busy_poll: bool) -> io::Result<Self> {
        let owned = open()?;
        let fd = owned.as_fd();
        // SAFETY: the structure is all integers, and zero asks for nothing optional.
        let mut registration: libc::xdp_umem_reg = unsafe { std::mem::zeroed() };
        (registration.addr, registration.len) = (area.mapping.start() as u64, area.mapping.len() as u64);
        registration.chunk_size = area.size.bytes() as u32;
        // From here on the kernel writes to the area, which the handle keeps mapped until the socket is closed.
        set_option(fd, libc::SOL_XDP, libc::XDP_UMEM_REG, registration)?;
        for ring in [libc::XDP_RX_RING, libc::XDP_TX_RING, libc::XDP_UMEM_FILL_RING, libc::XDP_UMEM_COMPLETION_RING] {
            set_option(fd, libc::SOL_XDP, ring, RING_SIZE)?;
        }
        // SAFETY: the structure is all integers.
        let offsets: libc::xdp_mmap_offsets = unsafe { get_option(fd, libc::SOL_XDP, libc::XDP_MMAP_OFFSETS) }?;
        let rx = Ring::map(fd, libc::XDP_PGOFF_RX_RING as u64, offsets.rx, RING_SIZE)?;
        let tx = Ring::map(fd, libc::XDP_PGOFF_TX_RING as u64, offsets.tx, RING_SIZE)?;
        let fill = Ring::map(fd, libc::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, RING_SIZE)?;
        let completion = Ring::map(fd, libc::XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, RING_SIZE)?;

        set_option(fd, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, 4 << 20).ok();
        if busy_poll {
            set_option(fd, libc::SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, 1)?;
            set_option(fd, libc::SOL_SOCKET, libc::SO_BUSY_POLL, BUSY_POLL_MICROSECONDS)?;
            set_option(fd, libc::SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET, BUSY_POLL_BUDGET)?;
        }
        let (refused_by_device, allowance) = Default::default();
        let handle = SocketHandle { fd: owned, mode, refused_by_device, allowance, _area: area.clone() };
        Ok(Self { handle: Arc::new(handle), holder, rx, tx, fill, completion, busy_poll })
    }

    /// `EBUSY` means that another socket has the queue, or lately had.
    pub fn bind(&self, link: u32, queue: u32) -> io::Result<()> {
        bind(self.handle.as_fd(), link, queue, self.handle.mode.flags())?;
        // It only makes sending cheaper, and older kernels lack it.
        set_option(self.handle.as_fd(), libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, RING_SIZE / 4).ok();
        Ok(())
    }
}

impl SocketHandle {
    pub fn drops(&self) -> SocketDrops {
        // SAFETY: the structure is all integers.
        let Ok(counts) =
            (unsafe { get_option::<libc::xdp_statistics>(self.fd.as_fd(), libc::SOL_XDP, libc::XDP_STATISTICS) })
        else {
            return SocketDrops::default();
        };
        SocketDrops {
            ring_full: counts.rx_ring_full
                + self.refused_by_device.load(Ordering::SeqCst)
                + self.allowance.get().map_or(0, Allowance::refused),
            no_frame: counts.rx_dropped,
            invalid: counts.rx_invalid_descs + counts.tx_invalid_descs,
        }
    }
}

impl AsFd for SocketHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
