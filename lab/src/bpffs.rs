//! A bpffs that is mounted nowhere, so that it goes with its host.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::ptr::null;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

/// The kernel's `FSOPEN_CLOEXEC` and `FSMOUNT_CLOEXEC`, and its `FSCONFIG_CMD_CREATE`.
const CLOEXEC: u32 = 1;
const CREATE: u32 = 6;

pub(crate) struct Bpffs(OwnedFd);

impl Bpffs {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the one string ends in NUL, and each descriptor is new and has no other owner.
        unsafe {
            let owned = |fd: libc::c_long| Errno::result(fd).map(|fd| OwnedFd::from_raw_fd(fd as i32));
            let context = owned(libc::syscall(libc::SYS_fsopen, c"bpf".as_ptr(), CLOEXEC))?;
            Errno::result(libc::syscall(
                libc::SYS_fsconfig,
                context.as_raw_fd(),
                CREATE,
                null::<u8>(),
                null::<u8>(),
                0,
            ))?;
            Ok(Self(owned(libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), CLOEXEC, 0))?))
        }
    }

    /// Its root, for this process and for a child that has called `keep_open`.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    /// Between `fork` and `exec`.
    pub fn keep_open(&self) -> nix::Result<()> {
        fcntl(&self.0, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)
    }
}
