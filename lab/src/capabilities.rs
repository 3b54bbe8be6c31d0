//! Running part of a test with fewer privileges.

pub const CAP_NET_RAW: u32 = 13;
pub const CAP_SYS_ADMIN: u32 = 21;

/// Runs `work` on a thread in this thread's namespace that lacks the capabilities with these numbers.
#[allow(unsafe_code)]
pub fn without<T: Send>(capabilities: &[u32], work: impl FnOnce() -> T + Send) -> T {
    const VERSION_3: u32 = 0x2008_0522;
    let restricted = || {
        // Effective, permitted and inheritable, for the low and the high 32 capabilities.
        let (mut header, mut sets) = ([VERSION_3, 0], [[0u32; 3]; 2]);
        // SAFETY: both arrays have the layout that version 3 reads and writes.
        assert_eq!(unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) }, 0);
        for &capability in capabilities {
            sets[capability as usize / 32][0] &= !(1 << (capability % 32));
        }
        // SAFETY: as above.
        assert_eq!(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }, 0);
        work()
    };
    std::thread::scope(|scope| scope.spawn(restricted).join().unwrap())
}
