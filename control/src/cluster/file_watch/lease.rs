//! Asks the kernel whether a file is open for writing.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::statfs::fstatfs;

/// From `asm-generic/fcntl.h`; the `libc` crate lacks it.
const F_SETSIG: libc::c_int = 10;
/// NFS, CIFS and SMB2, from `linux/magic.h`. They also refuse a lease whenever their server has granted none.
const REMOTE_FILESYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// A read lease is refused while any process has the file open for writing, however long ago it opened it.
///
/// `None` if the kernel will not say, as for a file of another user's.
#[allow(unsafe_code)]
pub fn has_writer(path: &Path) -> Option<bool> {
    // Opening a pipe would let its writer start.
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    if REMOTE_FILESYSTEMS.contains(&(fstatfs(&file).ok()?.filesystem_type().0 as u32)) {
        return None;
    }
    // SAFETY: the descriptor is open, and both commands take an integer.
    let set = |command, value: libc::c_int| Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, value) });
    // A writer that comes before `file` is dropped raises a signal. SIGIO would end the process; SIGURG is ignored.
    set(F_SETSIG, libc::SIGURG).ok()?;
    match set(libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(_) => Some(false),
        Err(Errno::EAGAIN) => Some(true),
        Err(_) => None,
    }
}
