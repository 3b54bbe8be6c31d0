//! What the sockets here need and `nix` lacks: any option, and a packet socket's address.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::socket::{LinkAddr, SockaddrLike};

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

/// A packet socket's address for the frames of one EtherType on a link.
pub fn link_address(link: u32, ether_type: u16) -> io::Result<LinkAddr> {
    // SAFETY: the structure is all integers.
    let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
    (address.sll_family, address.sll_protocol) = (libc::AF_PACKET as u16, ether_type.to_be());
    address.sll_ifindex = link as i32;
    // SAFETY: the pointer and the length describe `address`.
    unsafe { LinkAddr::from_raw((&raw const address).cast(), Some(size_of_val(&address) as u32)) }
        .ok_or(io::ErrorKind::InvalidInput.into())
}
