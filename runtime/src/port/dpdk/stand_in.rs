//! The tap device that stands for a DPDK device in the kernel, as `Documentation/networking/tuntap.rst` describes it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;

const NEEDS_CHECKSUM: u8 = 1;

/// `struct virtio_net_hdr`, which comes before each frame.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Header {
    flags: u8,
    segmentation: [u8; 5],
    checksum_start: u16,
    checksum_offset: u16,
}

/// One queue of the tap device. The device has no carrier while it has no queue.
pub(super) struct StandIn(File);

/// Makes a tap device that outlasts the process, so that its addresses and routes do.
pub fn create_stand_in(name: &str) -> io::Result<()> {
    StandIn::attach(name, libc::IFF_TUN_EXCL)?.order(libc::TUNSETPERSIST, 1)
}

impl StandIn {
    /// If the device `finishes_checksums`, the kernel leaves them to it.
    pub fn open(name: &str, finishes_checksums: bool) -> io::Result<Self> {
        let queue = Self::attach(name, 0)?;
        queue.order(libc::TUNSETOFFLOAD, if finishes_checksums { libc::TUN_F_CSUM as usize } else { 0 })?;
        Ok(queue)
    }

    fn attach(name: &str, flags: i32) -> io::Result<Self> {
        let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        let usual = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_MULTI_QUEUE | libc::IFF_NO_CARRIER;
        // SAFETY: the structure is all integers.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
        request.ifr_ifru.ifru_flags = (usual | flags) as i16;
        // SAFETY: the request reads and writes one `ifreq`.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        Ok(Self(file))
    }

    /// For a request that takes a number.
    fn order(&self, request: libc::Ioctl, argument: usize) -> io::Result<()> {
        // SAFETY: the two requests that come here use their argument as a number, and touch no memory of ours.
        Ok(Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument) }).map(drop)?)
    }

    pub fn set_carrier(&self, is_on: bool) -> io::Result<()> {
        let carrier = libc::c_int::from(is_on);
        // SAFETY: the request reads one `int`.
        Ok(Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETCARRIER, &raw const carrier) })
            .map(drop)?)
    }

    /// Has the kernel receive a frame. It is lost if the link is down.
    pub fn give(&self, frame: &[u8]) {
        let header = Header::default();
        nix::sys::uio::writev(&self.0, &[bytemuck::bytes_of(&header), frame].map(IoSlice::new)).ok();
    }

    /// Takes a frame that the kernel has sent. Gives its length, and for an unfinished checksum where the sum starts and
    /// how far from there it goes.
    pub fn take(&self, to: &mut [u8]) -> Option<(usize, Option<(u16, u16)>)> {
        let mut header = Header::default();
        let read = (&self.0).read_vectored(&mut [bytemuck::bytes_of_mut(&mut header), to].map(IoSliceMut::new)).ok()?;
        let unfinished =
            (header.flags & NEEDS_CHECKSUM != 0).then_some((header.checksum_start, header.checksum_offset));
        Some((read.checked_sub(size_of::<Header>())?.min(to.len()), unfinished))
    }
}

impl AsFd for StandIn {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
