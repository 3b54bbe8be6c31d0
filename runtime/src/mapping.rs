//! Memory that comes from `mmap`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use causeway_dataplane::Memory;

const HUGE_PAGE: usize = 2 << 20;
/// Since Linux 6.1. Not every C library names it.
const MADV_COLLAPSE: i32 = 25;

/// A readable and writable mapping, unmapped on drop.
pub struct Mapping {
    whole: NonNull<[u8]>,
    /// The part of `whole` that is in use.
    skipped: usize,
    len: usize,
}

/// Where a part of a file is mapped.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    start: usize,
    len: usize,
    offset: u64,
}

impl Place {
    /// Maps the same part of `fd` there.
    ///
    /// # Safety
    /// The range must belong to a live `Mapping`, whose content nobody relies on or `fd` has too.
    pub unsafe fn map(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let (start, offset) = (self.start as *mut _, self.offset.try_into().map_err(io::Error::other)?);
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: the caller vouches for the range.
        let mapped = unsafe { libc::mmap(start, self.len, access, flags, fd.as_raw_fd(), offset) };
        if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

// SAFETY: a mapping is plain memory that belongs to no thread, and the only safe view of it is of atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeros, on huge pages where the kernel has them. A page takes memory only once it is touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        // The kernel aligns a mapping to a huge page only if its length is a multiple of one.
        let len = if len >= HUGE_PAGE { len.next_multiple_of(HUGE_PAGE) } else { len };
        let mapping = Self::map(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)?;
        mapping.advise(libc::MADV_HUGEPAGE).ok();
        Ok(mapping)
    }

    /// Addresses for something to be mapped at later. Until then they read as zeros.
    pub(crate) fn vacant(len: usize) -> io::Result<Self> {
        Self::map(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1, 0)
    }

    /// `len` bytes of `fd` from `offset` on, shared with everyone else who maps them.
    pub(crate) fn shared(fd: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        Self::map(len, libc::MAP_SHARED, fd.as_raw_fd(), offset)
    }

    /// As `shared`, at an address at which the file's huge pages can be mapped whole.
    pub(crate) fn shared_in_step(fd: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        let mut room = Self::vacant(len + HUGE_PAGE)?;
        (room.skipped, room.len) = ((offset as usize).wrapping_sub(room.start().addr()) % HUGE_PAGE, len);
        // SAFETY: the range lies within `room`, of which there is no borrow.
        unsafe { room.place(offset).map(fd) }.map(|()| room)
    }

    /// `offset` is where the mapping starts in its file.
    pub(crate) fn place(&self, offset: u64) -> Place {
        Place { start: self.start().expose_provenance(), len: self.len, offset }
    }

    /// Moves a file on tmpfs to huge pages, where it stays for those who map it later.
    pub(crate) fn collapse(&self) -> io::Result<()> {
        self.advise(MADV_COLLAPSE)
    }

    fn map(len: usize, flags: i32, fd: i32, offset: u64) -> io::Result<Self> {
        let offset = offset.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        // SAFETY: with no address given, the kernel picks a range that overlaps nothing of ours.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, fd, offset) };
        match NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED) {
            Some(start) => Ok(Self { whole: NonNull::slice_from_raw_parts(start, len), skipped: 0, len }),
            None => Err(io::Error::last_os_error()),
        }
    }

    /// Faults every page in now, so that no packet has to wait for one.
    pub(crate) fn populate(&self) -> io::Result<()> {
        self.advise(libc::MADV_POPULATE_WRITE)
    }

    fn advise(&self, advice: i32) -> io::Result<()> {
        // SAFETY: the range is this mapping, and no advice that this module gives changes its contents.
        match unsafe { libc::madvise(self.start().cast(), self.len, advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.whole.as_ptr().cast::<u8>().wrapping_add(self.skipped)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Memory for Mapping {
    #[inline]
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the range is mapped and page-aligned while `self` lives, and atomics allow others to write to it.
        unsafe { std::slice::from_raw_parts(self.start().cast(), self.len / size_of::<AtomicU64>()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and every borrow of it has ended.
        unsafe { libc::munmap(self.whole.as_ptr().cast(), self.whole.len()) };
    }
}
