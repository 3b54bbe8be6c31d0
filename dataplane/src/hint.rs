//! Hints to the compiler and the processor, none of which changes a result.

/// Marks `None` as rare. Without that the compiler takes each early return for an even chance, and so the end of a long
/// chain of checks for nearly dead code.
#[inline(always)]
pub(crate) fn usually<T>(outcome: Option<T>) -> Option<T> {
    if outcome.is_none() {
        std::hint::cold_path();
    }
    outcome
}

/// For `?` on a check that seldom fails.
#[inline(always)]
pub(crate) fn expect(holds: bool) -> Option<()> {
    usually(holds.then_some(()))
}

/// Starts loading the cache line that holds `value`.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch<T>(value: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no state that a program can see and never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(value.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = value;
}
