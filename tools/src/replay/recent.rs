//! A map that forgets what has not been used for longest, so that a long capture cannot make it grow.

use std::hash::Hash;

use ahash::AHashMap;

/// Keeps at least the `limit` keys last used, and at most twice as many. What it keeps depends only on the calls made.
pub(super) struct Recent<K, V> {
    limit: usize,
    young: AHashMap<K, V>,
    old: AHashMap<K, V>,
}

impl<K: Hash + Eq + Copy, V: Copy> Recent<K, V> {
    pub fn new(limit: usize) -> Self {
        Self { limit, young: AHashMap::new(), old: AHashMap::new() }
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.young.insert(key, value);
        if self.young.len() >= self.limit {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
    }

    pub fn get(&mut self, key: &K) -> Option<V> {
        if let Some(value) = self.young.get(key) {
            return Some(*value);
        }
        let value = *self.old.get(key)?;
        self.insert(*key, value);
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_in_use_outlives_those_that_came_after_it() {
        let mut recent = Recent::new(4);
        recent.insert(0, 'a');
        for key in 1..100 {
            recent.insert(key, 'b');
            assert_eq!(recent.get(&0), Some('a'));
        }
        assert_eq!((recent.get(&99), recent.get(&90)), (Some('b'), None));
    }
}
