//! The atomic operations on the table's memory. Tests hook them to pause or kill a writer between any two.

use std::sync::atomic::{AtomicU64, Ordering};

/// One cache line.
pub(crate) type Line = [AtomicU64; crate::layout::LINE_WORDS];

#[inline(always)]
fn step() {
    #[cfg(test)]
    super::tests::step();
}

#[inline(always)]
pub(crate) fn load(word: &AtomicU64) -> u64 {
    step();
    word.load(Ordering::SeqCst)
}

#[inline(always)]
pub(crate) fn store(word: &AtomicU64, value: u64) {
    step();
    // Pairs with `load`: whoever sees this value also sees every store before it, such as the end of the record's last life.
    word.store(value, Ordering::Release);
}

/// Replaces `old` by `new`, unless the word has changed.
#[inline(always)]
pub(super) fn replace(word: &AtomicU64, old: u64, new: u64) -> bool {
    step();
    word.compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).is_ok()
}

/// Applies `change` atomically, unless it declines, and returns the value that it changed.
#[inline(always)]
pub(super) fn update(word: &AtomicU64, mut change: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
    loop {
        let old = load(word);
        if replace(word, old, change(old)?) {
            return Some(old);
        }
    }
}
