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
    /// It is not the last run's, and so knows of no open connection.
    pub is_new: bool,
}

impl Bystanders {
    pub fn open(pins: &Pins) -> io::Result<Self> {
        if let Some(lines) = Self::pinned(pins) {
            return Ok(Self { lines, is_new: false });
        }
        let lines = Lines::new(NAME, BYSTANDERS)?;
        // With no pin, the next run learns of each connection again from its next packet.
        pins.add(Pinned::Map, lines.as_fd(), lines.id).ok();
        Ok(Self { lines, is_new: true })
    }

    pub(crate) fn pinned(pins: &Pins) -> Option<Lines> {
        let mut maps = pins.ids(Pinned::Map).filter_map(|id| Lines::of(pins.open_map(id)?).ok());
        maps.find(|lines| lines.map.name() == NAME && lines.count() == BYSTANDERS)
    }

    pub fn memory(&self) -> io::Result<Mapping> {
        self.lines.memory()
    }
}
