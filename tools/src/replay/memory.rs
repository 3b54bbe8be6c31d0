//! A flow table in memory like the daemon's: on huge pages where the kernel has them, and faulted in ahead.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use causeway_dataplane::{FlowTable, HashKey, Memory, Storage, TableSize};
use causeway_runtime::Mapping;

const PAGE: usize = 4096;
/// A larger part is faulted in as it is used, so that a big gateway's config can be replayed on a small machine.
const MAX_POPULATED_BYTES: usize = 1 << 30;

#[derive(Clone)]
struct Region(Arc<Mapping>);

impl Region {
    /// Writes over the zeros, so it must come before the first flow. A read would map only the shared zero page.
    fn populate(self) {
        if size_of_val(self.words()) <= MAX_POPULATED_BYTES {
            self.words().iter().step_by(PAGE / size_of::<AtomicU64>()).for_each(|word| word.store(0, Ordering::SeqCst));
        }
    }
}

impl Memory for Region {
    #[inline]
    fn words(&self) -> &[AtomicU64] {
        self.0.words()
    }
}

/// The parts of a table that have not been faulted in yet.
pub(super) struct Pages {
    common: Vec<Region>,
    wide: Option<Region>,
}

impl Pages {
    /// Keeps page faults out of the timed part. Call it before each batch, with `ipv6` once there may be such a flow.
    pub fn populate(&mut self, ipv6: bool) {
        self.common.drain(..).chain(self.wide.take_if(|_| ipv6)).for_each(Region::populate);
    }
}

pub(super) fn flow_table(max_flows: usize) -> io::Result<(FlowTable, Pages)> {
    let size = TableSize::new(max_flows);
    let map = |lines| Mapping::anonymous(lines * TableSize::LINE_BYTES).map(|mapping| Region(Arc::new(mapping)));
    let (records, wide) = (map(size.records)?, map(size.records)?);
    let (affinity, index) = (map(size.affinity)?, map(size.index)?);
    let pages = Pages { common: vec![records.clone(), affinity.clone(), index.clone()], wide: Some(wide.clone()) };
    let storage = Storage {
        records: Box::new(records),
        wide: Box::new(wide),
        affinity: Box::new(affinity),
        index: Box::new(index),
    };
    Ok((FlowTable::new(size, HashKey::fixed(), storage), pages))
}
