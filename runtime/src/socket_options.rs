//! Socket options that `nix` does not know.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

pub fn set_option<T>(fd: BorrowedFd<'_>, level: i32, name: i32, value: T) -> io::Result<()> {
    // SAFETY: the pointer and the length describe `value`, which the kernel only reads.
    let result =
        unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, (&raw const value).cast(), size_of::<T>() as u32) };
    Ok(Errno::result(result).map(drop)?)
}

/// # Safety
/// Every bit pattern must be a valid `T`.
pub unsafe fn get_option<T>(fd: BorrowedFd<'_>, level: i32, name: i32) -> io::Result<T> {
    let (mut value, mut len) = (std::mem::MaybeUninit::<T>::zeroed(), size_of::<T>() as u32);
    // SAFETY: the kernel writes at most `len` bytes to `value`.
    Errno::result(unsafe { libc::getsockopt(fd.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &raw mut len) })?;
    // SAFETY: it was zeroed, and the caller vouches for any bits.
    Ok(unsafe { value.assume_init() })
}
