//! The map in which the programs remember the connections that are not ours. It is pinned if it can be.

use std::io;
use std::os::fd::AsFd;

use causeway_dataplane::layout::BYSTANDERS;
use libbpf_rs::MapCore;

use crate::Mapping;
use crate::lines::Lines;
use crate::pins::{Pinned, Pins};

const NAME: &str = "bystanders";

pub struct Bystanders {
    pub(crate) lines: Lines,
    pins: Pins,
    /// It is not the last run's, and so knows of no open connection.
    pub is_new: bool,
}

impl Bystanders {
    pub fn open(pins: &Pins) -> io::Result<Self> {
        let found = Self::pinned(pins);
        let is_new = found.is_none();
        Ok(Self { lines: found.map_or_else(|| Lines::new(NAME, BYSTANDERS), Ok)?, pins: pins.clone(), is_new })
    }

    /// Leaves a new map to the next run. Call it once the map knows of the open connections, as that run will assume.
    pub fn keep(self) {
        // With no pin, the next run learns of the connections afresh.
        self.pins.add(Pinned::Map, self.lines.as_fd(), self.lines.id).ok();
    }

    pub(crate) fn forget(pins: &Pins) {
        Self::pinned(pins).inspect(|lines| pins.retain(Pinned::Map, |id| id != lines.id));
    }

    pub(crate) fn pinned(pins: &Pins) -> Option<Lines> {
        let mut maps = pins.ids(Pinned::Map).filter_map(|id| Lines::of(pins.open_map(id)?).ok());
        maps.find(|lines| lines.map.name() == NAME && lines.count() == BYSTANDERS)
    }

    pub fn memory(&self) -> io::Result<Mapping> {
        self.lines.memory()
    }
}
