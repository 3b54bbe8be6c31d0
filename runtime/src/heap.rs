//! Keeps the C library's heap no larger than what is in it. With a library other than glibc this does nothing.
#![allow(unsafe_code)]

/// Makes all threads allocate from one arena. Call it before there is a second thread.
///
/// Otherwise each helper thread that happens to overlap with another gets an arena of its own, which keeps the most that
/// it ever held. Workers allocate only to obey a command, never for a packet, so they rarely wait for it.
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Returns the unused pages to the kernel, such as those that a large list of Services was read into.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and touches only what is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
