//! A hash map whose clones share everything but the parts that have since been written.

use std::hash::Hash;
use std::sync::Arc;

use ahash::HashMap;

use crate::address::{Addr, spread};

const SHARDS: usize = 256;

/// A key with a cheap way to choose its shard. Keys come from the cluster, so the choice need not be secret.
pub(super) trait ShardKey: Hash + Eq + Clone {
    fn shard_bits(&self) -> u64;
}

impl ShardKey for Addr {
    #[inline]
    fn shard_bits(&self) -> u64 {
        self.0 as u64
    }
}

#[derive(Clone)]
pub(super) struct Sharded<K, V>(Arc<[Arc<HashMap<K, V>>; SHARDS]>);

#[inline]
fn shard_of(key: &impl ShardKey) -> usize {
    spread(key.shard_bits().wrapping_mul(0x9e37_79b9_7f4a_7c15), SHARDS) % SHARDS
}

impl<K: ShardKey, V: Clone> Sharded<K, V> {
    pub fn new() -> Self {
        let empty = Arc::new(HashMap::default());
        Self(Arc::new(std::array::from_fn(|_| empty.clone())))
    }

    #[inline(always)]
    pub fn get(&self, key: &K) -> Option<&V> {
        self.0[shard_of(key)].get(key)
    }

    /// The part of the map that holds `key`, for writing.
    pub fn shard_mut(&mut self, key: &K) -> &mut HashMap<K, V> {
        Arc::make_mut(&mut Arc::make_mut(&mut self.0)[shard_of(key)])
    }
}
