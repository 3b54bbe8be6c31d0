//! One AF_XDP socket: a queue of an interface, and its four rings.
#![allow(unsafe_code)]

use std::io;
use std::ops::AddAssign;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;

use super::frames::{FRAME_BYTES, FRAMES, FrameArea, FramePool, Holder};
use super::ring::Ring;

pub type Descriptor = libc::xdp_desc;
/// In a descriptor's options: the packet goes on in the next one.
pub const MORE_BUFFERS: u32 = libc::XDP_PKT_CONTD;
const RING_SIZE: u32 = 2048;

/// Since Linux 6.17: how many frames one `sendto` takes in copy mode, in place of 32.
const XDP_MAX_TX_SKB_BUDGET: i32 = 9;
/// The longest packet that fits one frame behind the kernel's headroom, Ethernet header and a VLAN tag left out.
const SINGLE_BUFFER_MTU: u32 = FRAME_BYTES as u32 - 256 - 18;
/// The frames that a socket gets to receive into, however few are free.
const LEAST_LENT: u32 = 64;
const BUSY_POLL_MICROSECONDS: i32 = 20;
const BUSY_POLL_BUDGET: i32 = 64;

/// Packets that the kernel lost on a socket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SocketDrops {
    /// The receive ring, or on sending the device's own queue, was full.
    pub ring_full: u64,
    pub no_frame: u64,
    pub invalid: u64,
}

impl AddAssign for SocketDrops {
    fn add_assign(&mut self, other: Self) {
        self.ring_full += other.ring_full;
        self.no_frame += other.no_frame;
        self.invalid += other.invalid;
    }
}

/// The part of a socket that the control thread keeps.
pub struct SocketHandle {
    fd: OwnedFd,
    pub is_zero_copy: bool,
    refused_by_device: AtomicU64,
    /// The kernel writes to the area until the socket is closed.
    _area: FrameArea,
}

pub struct Socket {
    pub handle: Arc<SocketHandle>,
    pub holder: Holder,
    pub rx: Ring<Descriptor>,
    pub tx: Ring<Descriptor>,
    fill: Ring<u64>,
    completion: Ring<u64>,
    busy_poll: bool,
}

fn set_option<T>(fd: BorrowedFd<'_>, level: i32, name: i32, value: T) -> io::Result<()> {
    // SAFETY: the pointer and the length describe `value`, which the kernel only reads.
    let result =
        unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, (&raw const value).cast(), size_of::<T>() as u32) };
    Ok(Errno::result(result).map(drop)?)
}

/// # Safety
/// Every bit pattern must be a valid `T`.
unsafe fn get_option<T>(fd: BorrowedFd<'_>, name: i32) -> io::Result<T> {
    let (mut value, mut len) = (std::mem::MaybeUninit::<T>::zeroed(), size_of::<T>() as u32);
    // SAFETY: the kernel writes at most `len` bytes to `value`.
    Errno::result(unsafe {
        libc::getsockopt(fd.as_raw_fd(), libc::SOL_XDP, name, value.as_mut_ptr().cast(), &raw mut len)
    })?;
    // SAFETY: it was zeroed, and the caller vouches for any bits.
    Ok(unsafe { value.assume_init() })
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
    /// Binds a queue in the best mode that its driver has. `EBUSY` means that another socket has it, or lately had.
    pub fn open(
        area: &FrameArea,
        holder: Holder,
        (link, queue): (u32, u32),
        mtu: u32,
        busy_poll: bool,
    ) -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let raw = Errno::result(unsafe { libc::socket(libc::AF_XDP, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0) })?;
        // SAFETY: the descriptor is new, and nobody else owns it.
        let owned = unsafe { OwnedFd::from_raw_fd(raw) };
        let fd = owned.as_fd();
        // SAFETY: the structure is all integers, and zero asks for nothing optional.
        let mut registration: libc::xdp_umem_reg = unsafe { std::mem::zeroed() };
        (registration.addr, registration.len) = (area.0.start() as u64, area.0.len() as u64);
        registration.chunk_size = FRAME_BYTES as u32;
        set_option(fd, libc::SOL_XDP, libc::XDP_UMEM_REG, registration)?;
        for ring in [libc::XDP_RX_RING, libc::XDP_TX_RING, libc::XDP_UMEM_FILL_RING, libc::XDP_UMEM_COMPLETION_RING] {
            set_option(fd, libc::SOL_XDP, ring, RING_SIZE)?;
        }
        // SAFETY: the structure is all integers.
        let offsets: libc::xdp_mmap_offsets = unsafe { get_option(fd, libc::XDP_MMAP_OFFSETS) }?;
        let rx = Ring::map(fd, libc::XDP_PGOFF_RX_RING as u64, offsets.rx, RING_SIZE)?;
        let tx = Ring::map(fd, libc::XDP_PGOFF_TX_RING as u64, offsets.tx, RING_SIZE)?;
        let fill = Ring::map(fd, libc::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, RING_SIZE)?;
        let completion = Ring::map(fd, libc::XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, RING_SIZE)?;

        // With no mode named the kernel tries zero-copy and falls back. It also falls back for a driver that has
        // zero-copy for single buffers only, so more are asked for only where they may be needed.
        let may_grow = mtu > SINGLE_BUFFER_MTU;
        bind(fd, link, queue, if may_grow { libc::XDP_USE_SG } else { 0 })?;
        // SAFETY: the structure is one integer.
        let options: libc::xdp_options = unsafe { get_option(fd, libc::XDP_OPTIONS) }?;

        // Both only make sending cheaper, and older kernels lack the first.
        set_option(fd, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, RING_SIZE / 4).ok();
        set_option(fd, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, 4 << 20).ok();
        if busy_poll {
            set_option(fd, libc::SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, 1)?;
            set_option(fd, libc::SOL_SOCKET, libc::SO_BUSY_POLL, BUSY_POLL_MICROSECONDS)?;
            set_option(fd, libc::SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET, BUSY_POLL_BUDGET)?;
        }
        let is_zero_copy = options.flags & libc::XDP_OPTIONS_ZEROCOPY != 0;
        let handle =
            SocketHandle { fd: owned, is_zero_copy, refused_by_device: AtomicU64::new(0), _area: area.clone() };
        Ok(Self { handle: Arc::new(handle), holder, rx, tx, fill, completion, busy_poll })
    }

    /// Whether a socket that was opened for the first MTU can serve the second.
    pub fn suits(opened_for: u32, mtu: u32) -> bool {
        opened_for > SINGLE_BUFFER_MTU || mtu <= SINGLE_BUFFER_MTU
    }

    /// Takes back the frames that have been sent.
    #[inline]
    pub fn reap(&mut self, pool: &mut FramePool) {
        if self.completion.waiting() > 0 {
            std::iter::from_fn(|| self.completion.pop()).for_each(|address| pool.give(address));
            self.completion.release();
        }
    }

    /// Gives the kernel frames to receive into, until it has `share` of them or can use no more.
    #[inline]
    pub fn refill(&mut self, pool: &mut FramePool, share: u32) {
        // In copy mode a frame beyond the receive ring's room would only have a packet copied in before it is dropped.
        let target = if self.handle.is_zero_copy { share } else { share.min(RING_SIZE) };
        // Sockets that came earlier may hold more than their share. What is left must do for sending and for newcomers.
        let spare = pool.free_count().saturating_sub(FRAMES / 8) as u32;
        let missing = target.saturating_sub(self.lent()).min(spare.max(LEAST_LENT.saturating_sub(self.lent())));
        let missing = if missing > 0 { missing.min(RING_SIZE - self.fill.outstanding()) } else { 0 };
        for address in (0..missing).map_while(|_| pool.take(self.holder)) {
            self.fill.push(address);
        }
        if missing > 0 {
            self.fill.submit();
        }
    }

    /// The frames given to receive into and not taken back. The fill ring shows only some of them, since a zero-copy
    /// driver moves thousands on to the NIC's own ring.
    #[inline]
    pub fn lent(&self) -> u32 {
        self.fill.position().wrapping_sub(self.rx.position())
    }

    /// Has the driver look for packets, if it has stopped doing so or is polled from here.
    #[inline]
    pub fn prompt_receive(&self) {
        if self.busy_poll || self.handle.is_zero_copy && self.fill.needs_wakeup() {
            let null = std::ptr::null_mut();
            // SAFETY: with no buffer and no address, the call only runs the driver.
            unsafe {
                libc::recvfrom(self.handle.fd.as_raw_fd(), null, 0, libc::MSG_DONTWAIT, null.cast(), null.cast())
            };
        }
    }

    /// Sends what is in the transmit ring, and says whether the device has yet to take some of it.
    pub fn flush(&mut self, pool: &mut FramePool) -> bool {
        self.tx.submit();
        let mut outstanding = self.tx.outstanding();
        while outstanding > 0 && (self.busy_poll || self.tx.needs_wakeup() || !self.handle.is_zero_copy) {
            let null = std::ptr::null();
            // SAFETY: with no buffer and no address, the call only takes what is in the ring.
            let result =
                unsafe { libc::sendto(self.handle.fd.as_raw_fd(), null, 0, libc::MSG_DONTWAIT, null.cast(), 0) };
            let before = std::mem::replace(&mut outstanding, self.tx.outstanding());
            if Errno::result(result) == Err(Errno::EBUSY) && outstanding < before {
                // A count with one writer, through which nothing is published.
                self.handle.refused_by_device.fetch_add(1, Ordering::Relaxed);
            }
            self.reap(pool);
            // In copy mode a call takes only so many frames. A zero-copy driver goes on by itself.
            if outstanding == before || self.handle.is_zero_copy {
                break;
            }
        }
        outstanding > 0
    }
}

impl SocketHandle {
    pub fn drops(&self) -> SocketDrops {
        // SAFETY: the structure is all integers.
        let Ok(counts) = (unsafe { get_option::<libc::xdp_statistics>(self.fd.as_fd(), libc::XDP_STATISTICS) }) else {
            return SocketDrops::default();
        };
        SocketDrops {
            ring_full: counts.rx_ring_full + self.refused_by_device.load(Ordering::SeqCst),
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
