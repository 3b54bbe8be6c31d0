//! The array in which each flow's packets are counted for the connection log. It is pinned if it can be.
//!
//! The tallies come first, then a word for each record in which the log notes what it has written, and last the word that
//! says which flow table all of that is about.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};

use causeway_dataplane::layout::{LINE_WORDS, TALLY_WORDS};
use causeway_dataplane::{FlowTable, Memory};
use libbpf_rs::MapCore;

use crate::Mapping;
use crate::lines::Lines;
use crate::pins::{Pinned, Pins};

const NAME: &str = "flow_tallies";

pub struct Tallies {
    pub(crate) lines: Lines,
    memory: Mapping,
    records: usize,
    identity: u64,
}

impl Tallies {
    /// Gives the table the last run's array, or a new one.
    pub fn open(pins: &Pins, table: &FlowTable) -> io::Result<Self> {
        let records = table.size().records;
        let count = (records * (TALLY_WORDS + 1) + 1).div_ceil(LINE_WORDS);
        let lines = match Self::pinned(pins).filter(|lines| lines.count() == count) {
            Some(lines) => lines,
            None => {
                Self::forget(pins);
                // With no pin, the counts of open flows begin again at the next start.
                Lines::late(NAME, count).inspect(|lines| drop(pins.add(Pinned::Map, lines.as_fd(), lines.id)))?
            }
        };
        table.set_tallies(Box::new(lines.memory()?));
        Ok(Self { memory: lines.memory()?, lines, records, identity: table.key().words()[0] | 1 })
    }

    pub(crate) fn pinned(pins: &Pins) -> Option<Lines> {
        pins.ids(Pinned::Map).filter_map(|id| Lines::of(pins.open_map(id)?).ok()).find(|lines| lines.map.name() == NAME)
    }

    /// Lets the last run's array go.
    pub fn forget(pins: &Pins) {
        Self::pinned(pins).inspect(|lines| pins.retain(Pinned::Map, |id| id != lines.id));
    }

    fn owner(&self) -> &AtomicU64 {
        &self.memory.words()[self.records * (TALLY_WORDS + 1)]
    }

    /// Says whether it has been kept for this table all along. If not, it is all zeros now.
    pub fn resume(&self) -> bool {
        let is_kept = self.owner().load(Ordering::SeqCst) == self.identity;
        if !is_kept {
            // The store of the owner below publishes these zeros.
            self.memory.words().iter().for_each(|word| word.store(0, Ordering::Relaxed));
            self.owner().store(self.identity, Ordering::SeqCst);
        }
        is_kept
    }

    /// Notes that nothing is counted from now on.
    pub fn lapse(&self) {
        self.owner().store(0, Ordering::SeqCst);
    }

    /// The log's word for each record.
    pub fn marks(&self) -> &[AtomicU64] {
        &self.memory.words()[self.records * TALLY_WORDS..][..self.records]
    }
}
