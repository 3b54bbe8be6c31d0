//! The pinned maps from which the programs carry flows: the records, their IPv6 addresses, and the banks.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use causeway_dataplane::{Banks, TableSize};
use libbpf_rs::MapCore;

use crate::lines::Lines;
use crate::pins::{Pinned, Pins};
use crate::{Bystanders, Tallies};

const RECORDS: &str = "flow_records";
const ADDRESSES: &str = "flow_addresses";
const BANKS: &str = "flow_banks";

/// The ids of the records, the banks and the IPv6 addresses; zero for a map that there is not.
pub(crate) type Ids = [u32; 3];

pub struct FlowMaps {
    pub(crate) records: Lines,
    pub(crate) banks: Lines,
    /// They are made only once they are needed.
    pub(crate) addresses: Option<Lines>,
}

impl FlowMaps {
    /// Empty maps, which are not pinned yet.
    pub(crate) fn new(size: TableSize) -> io::Result<Self> {
        Ok(Self {
            records: Lines::new(RECORDS, size.records)?,
            banks: Lines::new(BANKS, Banks::LINES)?,
            addresses: None,
        })
    }

    pub(crate) fn open(pins: &Pins, [records, banks, addresses]: Ids, size: TableSize) -> Option<Self> {
        let addresses = if addresses == 0 { None } else { Some(open(pins, addresses, ADDRESSES, size.records)?) };
        let (records, banks) = (open(pins, records, RECORDS, size.records)?, open(pins, banks, BANKS, Banks::LINES)?);
        Some(Self { records, banks, addresses })
    }

    pub(crate) fn make_addresses(&mut self) -> io::Result<&Lines> {
        let made = self.addresses.take().map_or_else(|| Lines::late(ADDRESSES, self.records.count()), Ok)?;
        Ok(self.addresses.insert(made))
    }

    pub(crate) fn ids(&self) -> Ids {
        [self.records.id, self.banks.id, self.addresses.as_ref().map_or(0, |addresses| addresses.id)]
    }

    pub(crate) fn open_banks(&self) -> io::Result<Banks> {
        Ok(Banks::new(Box::new(self.banks.memory()?)))
    }

    /// Pins the maps that have no pin, and gives the path of the last of those.
    pub(crate) fn pin(&self, pins: &Pins) -> io::Result<Option<PathBuf>> {
        let mut made = None;
        for map in [&self.records, &self.banks].into_iter().chain(&self.addresses) {
            let path = pins.path(Pinned::Map, map.id);
            if !path.exists() {
                pins.add(Pinned::Map, map.as_fd(), map.id)?;
                made = Some(path);
            }
        }
        Ok(made)
    }

    /// Unpins the flow maps but these, which a start that failed or was killed has left. Banks that are open stay for
    /// `retire_all_but`, since some program may be using them.
    pub(crate) fn unpin_strays(pins: &Pins, ids: Ids) {
        let is_table = |id| pins.open_map(id).is_some_and(|map| map.name() == RECORDS || map.name() == ADDRESSES);
        let is_closed = |banks: Lines| banks.memory().is_ok_and(|memory| Banks::new(Box::new(memory)).are_closed());
        let is_stray = |id| is_table(id) || open(pins, id, BANKS, Banks::LINES).is_some_and(is_closed);
        pins.retain(Pinned::Map, |id| ids.contains(&id) || !is_stray(id));
    }

    /// Unpins all flow maps but these. An old program that is still attached somewhere carries nothing from then on.
    pub(crate) fn retire_all_but(pins: &Pins, ids: Ids) {
        let banks =
            pins.ids(Pinned::Map).filter(|id| !ids.contains(id)).filter_map(|id| open(pins, id, BANKS, Banks::LINES));
        banks.flat_map(|banks| banks.memory()).for_each(|memory| Banks::new(Box::new(memory)).close_others());
        let others = [Bystanders::pinned(pins), Tallies::pinned(pins)].map(|lines| lines.map(|lines| lines.id));
        pins.retain(Pinned::Map, |id| ids.contains(&id) || others.contains(&Some(id)));
    }
}

fn open(pins: &Pins, id: u32, name: &str, count: usize) -> Option<Lines> {
    Lines::of(pins.open_map(id)?).ok().filter(|lines| lines.map.name() == name && lines.count() == count)
}
