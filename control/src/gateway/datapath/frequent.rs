//! Finds what occurs most often in memory that does not grow with the number of kinds, by Misra and Gries's method.

use std::hash::Hash;

use ahash::HashMap;

/// Every key with more than one in this many of the occurrences is found, and no count is short by more than that share.
pub(super) const TRACKED: usize = 1 << 13;

pub(super) struct Frequent<K>(HashMap<K, u64>);

impl<K: Eq + Hash> Frequent<K> {
    pub fn new() -> Self {
        Self(HashMap::default())
    }

    pub fn add(&mut self, key: K) {
        *self.0.entry(key).or_default() += 1;
        if self.0.len() > TRACKED {
            self.0.retain(|_, count| std::mem::replace(count, *count - 1) > 1);
        }
    }

    pub fn into_counts(self) -> impl Iterator<Item = (K, u64)> {
        self.0.into_iter()
    }
}
