//! Opens the stored flow table at a start, and moves its flows if it is to have another size or place.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use causeway_dataplane::{FlowTable, HashKey, Recovery, TableSize, Tick};

use super::stored::{Places, Shape, Stored};
use super::{SetAside, StateDir, StateError, private, remove};
use crate::pins::Pins;
use crate::{Bystanders, FlowMaps, Mapping};

pub(super) const NAME: &str = "flows";

/// The flow file, as found or made.
pub struct FlowFile {
    current: Stored,
    /// The last run's file, if its flows must move.
    previous: Option<Stored>,
    is_new: bool,
    final_path: PathBuf,
    boot_id: String,
    pins: Pins,
}

/// The flow table, until there is memory to rebuild its index in.
pub struct CheckedFlows {
    file: FlowFile,
    table: FlowTable,
    places: Places,
    checked: Recovery,
}

/// The work of taking the stored flows over, which is the longest part of a start.
pub struct Adoption {
    table: Arc<FlowTable>,
    checked: Recovery,
    previous: Option<Stored>,
    draft: Option<PathBuf>,
    final_path: PathBuf,
}

/// The flow table in its file.
pub struct FlowStore {
    pub(super) stored: Stored,
    /// Where the table is mapped, and how long the file has to be.
    pub(super) places: Places,
    pub(super) length: u64,
    boot_id: String,
    pub(super) pins: Pins,
    table: Arc<FlowTable>,
}

impl StateDir {
    /// Opens the stored flows, or makes room for `max_flows` of them. `for_programs` puts the records in pinned maps.
    pub fn flows(&self, max_flows: usize, for_programs: bool) -> Result<(FlowFile, Option<SetAside>), StateError> {
        // A start that was killed during a change of size leaves its draft, which is as large as a table.
        remove(&self.draft(NAME))?;
        let (size, final_path, pins) = (TableSize::new(max_flows), self.path.join(NAME), Pins::of(&self.path));
        let (found, set_aside) = match Stored::find(final_path.clone(), &self.boot_id, &pins) {
            Ok(found) => (found, None),
            Err(reason) => (None, Some(self.set_aside(NAME, reason))),
        };
        FlowMaps::unpin_strays(
            &pins,
            found.as_ref().and_then(|it| it.maps.as_ref()).map(FlowMaps::ids).unwrap_or_default(),
        );
        if found.is_none() {
            // What it holds is hashed with a key that is lost.
            Bystanders::forget(&pins);
        }
        let max_flows = size.max_flows as u64;
        let (current, previous, is_new) = match found {
            Some(current) if (current.shape.max_flows, current.maps.is_some()) == (max_flows, for_programs) => {
                // A copy of the file may have holes.
                current.reserve(0, current.shape.length(current.has_ipv6()))?;
                (current, None, false)
            }
            previous => {
                let key = previous.as_ref().map_or_else(random_key, |previous| Ok(previous.shape.key))?;
                let with_ipv6 = previous.as_ref().is_some_and(Stored::has_ipv6);
                let make = || {
                    let mut maps = FlowMaps::new(size)?;
                    with_ipv6.then(|| maps.make_addresses()).transpose()?;
                    maps.pin(&pins).map(|_| maps)
                };
                let maps = for_programs.then(make).transpose().map_err(StateError::Maps)?;
                let made = self.create_flows(Shape::new(max_flows, key, maps.as_ref()), with_ipv6)?;
                (Stored { maps, ..made }, previous, true)
            }
        };
        let file = FlowFile { current, previous, is_new, final_path, boot_id: self.boot_id.clone(), pins };
        // Before any record is migrated, so that an earlier release never misreads one.
        file.previous.as_ref().unwrap_or(&file.current).write_header(&self.boot_id)?;
        Ok((file, set_aside))
    }

    /// The flows that the last run has left, if they can be trusted. They have no index.
    pub fn stored_flows(&self) -> Option<FlowTable> {
        let stored = Stored::find(self.path.join(NAME), &self.boot_id, &Pins::of(&self.path)).ok()??;
        stored.write_header(&self.boot_id).ok()?;
        let (table, _) = stored.table(false).ok()?;
        table.check_stored([true; _]);
        Some(table)
    }

    pub(super) fn create_flows(&self, shape: Shape, with_ipv6: bool) -> Result<Stored, StateError> {
        let path = self.draft(NAME);
        let file =
            private().create(true).truncate(true).open(&path).map_err(|cause| StateError::Io(path.clone(), cause))?;
        let stored = Stored { file, path, shape, maps: None };
        (stored.reserve(0, shape.length(with_ipv6)))
            .and_then(|()| stored.write_header(&self.boot_id))
            .inspect_err(|_| drop(remove(&stored.path)))?;
        Ok(stored)
    }
}

fn random_key() -> Result<[u64; 8], StateError> {
    const SOURCE: &str = "/dev/urandom";
    let mut key = [0; 8];
    let read = File::open(SOURCE).and_then(|mut source| source.read_exact(bytemuck::bytes_of_mut(&mut key)));
    read.map(|()| key).map_err(|cause| StateError::Io(SOURCE.into(), cause))
}

impl FlowFile {
    pub fn size(&self) -> TableSize {
        self.current.shape.size()
    }

    pub fn key(&self) -> HashKey {
        HashKey::new(self.current.shape.key)
    }

    /// Maps the table and checks its records, which needs no index yet.
    pub fn check(self) -> Result<CheckedFlows, StateError> {
        let is_empty = self.is_new && self.previous.is_none();
        let (table, places) = self.current.table(is_empty).map_err(|cause| self.current.io(cause))?;
        let banks = self.current.maps.as_ref().map(FlowMaps::open_banks).transpose().map_err(StateError::Maps)?;
        let is_open = banks.map(|banks| banks.inherit()).unwrap_or_default();
        let checked = if self.is_new { Recovery::default() } else { table.check_stored(is_open) };
        Ok(CheckedFlows { file: self, table, places, checked })
    }
}

impl CheckedFlows {
    /// Puts the table over `index`, which must be zeros. Nothing may look a flow up until the adoption has finished.
    pub fn open(self, index: Mapping) -> (FlowStore, Adoption) {
        let Self { file, table, places, checked } = self;
        let FlowFile { mut current, previous, is_new, final_path, boot_id, pins } = file;
        let table = Arc::new(table.with_index(Box::new(index)));
        let draft = is_new.then_some(std::mem::replace(&mut current.path, final_path.clone()));
        let length = current.shape.length(current.has_ipv6());
        let store = FlowStore { stored: current, places, length, boot_id, pins, table: table.clone() };
        (store, Adoption { table, checked, previous, draft, final_path })
    }
}

impl Adoption {
    /// Indexes the stored flows. A new file replaces the old only once it is complete, so a kill loses nothing.
    pub fn finish(self, now: Tick) -> Result<Recovery, StateError> {
        let recovery = match self.previous {
            Some(previous) => self.table.adopt_from(&previous.table(false).map_err(|cause| previous.io(cause))?.0, now),
            None if self.draft.is_some() => Recovery::default(),
            None => self.table.adopt_stored(self.checked),
        };
        if let Some(draft) = self.draft {
            fs::rename(&draft, self.final_path).map_err(|cause| StateError::Io(draft, cause))?;
        }
        Ok(recovery)
    }
}

impl FlowStore {
    pub fn table(&self) -> &Arc<FlowTable> {
        &self.table
    }

    /// The maps that hold the records, unless the file does.
    pub fn maps(&self) -> Option<&FlowMaps> {
        self.stored.maps.as_ref()
    }

    /// Lets go of the maps that the flows have moved out of. Call it once the last run's programs are replaced.
    pub fn retire_old_maps(&self) {
        FlowMaps::retire_all_but(&self.pins, self.maps().map(FlowMaps::ids).unwrap_or_default());
    }

    /// Takes the space for IPv6 flows, if it is not taken yet. Until then they find the table full.
    pub fn make_room_for_ipv6(&mut self) -> Result<(), StateError> {
        // Making a truncated file long again would hide that its records are gone.
        self.check_length()?;
        if !self.stored.has_ipv6() {
            self.stored.add_ipv6(&self.places, &self.pins, &self.boot_id)?;
            self.length = self.stored.shape.length(true);
            self.table.set_takes_ipv6(true);
        }
        Ok(())
    }
}
