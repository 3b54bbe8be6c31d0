//! The file that the flow table lives in: a header, the affinity lines, the records, and their IPv6 addresses.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of};
use causeway_dataplane::{FlowTable, HashKey, Recovery, Storage, TableSize, Tick};
use nix::errno::Errno;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use super::{Header, SetAside, StateDir, StateError, private, remove};
use crate::Mapping;
use crate::mapping::Place;

pub(super) const NAME: &str = "flows";
/// Format 1 differs only in a record's first word, which the table migrates where it lies.
const VERSION: u32 = 2;
/// Each part starts on a multiple of the largest page size that Linux has.
const ALIGNMENT: u64 = 1 << 16;

/// The content that the header vouches for. Each record vouches for itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Shape {
    max_flows: u64,
    key: [u64; 8],
}

impl Shape {
    fn size(&self) -> TableSize {
        TableSize::new(self.max_flows as usize)
    }

    /// Where the affinity, the records and the IPv6 addresses start, and where the file ends.
    fn bounds(&self) -> [u64; 4] {
        let size = |lines: usize| ((lines * TableSize::LINE_BYTES) as u64).next_multiple_of(ALIGNMENT);
        let (affinity, records) = (size(self.size().affinity), size(self.size().records));
        [0, affinity, affinity + records, affinity + 2 * records].map(|offset| ALIGNMENT + offset)
    }
}

pub(super) struct Stored {
    pub file: File,
    pub path: PathBuf,
    pub shape: Shape,
}

impl Stored {
    pub fn io(&self, cause: io::Error) -> StateError {
        StateError::Io(self.path.clone(), cause)
    }

    fn write_header(&self, boot_id: &str) -> Result<(), StateError> {
        let start = [Header::seal(VERSION, bytes_of(&self.shape), boot_id), bytes_of(&self.shape).to_vec()].concat();
        self.file.write_all_at(&start, 0).map_err(|cause| self.io(cause))
    }

    /// Takes the disk space now, since writing to a mapping that has none behind it would end in SIGBUS.
    fn reserve(&self, from: u64, to: u64) -> Result<(), StateError> {
        // The call visits every page, even if all are there.
        if self.file.metadata().is_ok_and(|metadata| metadata.len() >= to && metadata.blocks() * 512 >= metadata.len())
        {
            return Ok(());
        }
        nix::fcntl::posix_fallocate(&self.file, from as i64, (to - from) as i64).map_err(|errno| match errno {
            Errno::ENOSPC | Errno::EDQUOT => {
                StateError::NoSpace { path: self.path.clone(), mebibytes: to.div_ceil(1 << 20) }
            }
            errno => self.io(errno.into()),
        })
    }

    /// Whether space has been taken for IPv6 addresses. It is only taken once they are needed.
    pub fn has_ipv6(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.len() >= self.shape.bounds()[3])
    }

    /// With `is_empty`, no open flow waits for the start, so the page faults that new flows would meet are taken now.
    /// Its index is a stand-in that takes no memory.
    fn table(&self, is_empty: bool) -> Result<(FlowTable, [Place; 3]), StateError> {
        let index =
            Mapping::anonymous(self.shape.size().index * TableSize::LINE_BYTES).map_err(|cause| self.io(cause))?;
        let bounds = self.shape.bounds();
        let part = |n: usize| {
            let mapping = Mapping::shared_in_step(self.file.as_fd(), bounds[n], (bounds[n + 1] - bounds[n]) as usize);
            mapping.map(Box::new).map_err(|cause| self.io(cause))
        };
        let records = part(1)?;
        // On a disk this would have the whole file written out. Should it fail, the faults just come later.
        if is_empty && fstatfs(&self.file).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC) {
            records.populate().and_then(|()| records.collapse()).ok();
        }
        let (affinity, wide) = (part(0)?, part(2)?);
        let places = [affinity.place(bounds[0]), records.place(bounds[1]), wide.place(bounds[2])];
        let storage = Storage { affinity, records, wide, index: Box::new(index) };
        let table = FlowTable::new(self.shape.size(), HashKey::new(self.shape.key), storage);
        table.set_takes_ipv6(self.has_ipv6());
        Ok((table, places))
    }
}

/// The flow file, as found or made.
pub struct FlowFile {
    current: Stored,
    /// The last run's file, if it is of another size and its flows must move.
    previous: Option<Stored>,
    is_new: bool,
    final_path: PathBuf,
}

/// The flow table, until there is memory to rebuild its index in.
pub struct CheckedFlows {
    file: FlowFile,
    table: FlowTable,
    places: [Place; 3],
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
    /// Where the table has the file mapped, and how long the file has to be.
    pub(super) places: [Place; 3],
    pub(super) length: u64,
    table: Arc<FlowTable>,
}

impl StateDir {
    /// Opens the stored flows, or makes a file for `max_flows` of them.
    pub fn flows(&self, max_flows: usize) -> Result<(FlowFile, Option<SetAside>), StateError> {
        // A start that was killed during a change of size leaves its draft, which is as large as a table.
        remove(&self.draft(NAME))?;
        let (found, set_aside) = match self.find_flows() {
            Ok(found) => (found, None),
            Err(reason) => (None, Some(self.set_aside(NAME, reason))),
        };
        let (max_flows, final_path) = (TableSize::new(max_flows).max_flows as u64, self.path.join(NAME));
        let file = match found {
            Some(current) if current.shape.max_flows == max_flows => {
                // A copy of the file may have holes.
                current.reserve(0, current.shape.bounds()[if current.has_ipv6() { 3 } else { 2 }])?;
                FlowFile { current, previous: None, is_new: false, final_path }
            }
            previous => {
                let key = previous.as_ref().map_or_else(random_key, |previous| Ok(previous.shape.key))?;
                let current =
                    self.create_flows(Shape { max_flows, key }, previous.as_ref().is_some_and(Stored::has_ipv6))?;
                FlowFile { current, previous, is_new: true, final_path }
            }
        };
        // Before any record is migrated, so that an earlier release never misreads one.
        file.previous.as_ref().unwrap_or(&file.current).write_header(&self.boot_id)?;
        Ok((file, set_aside))
    }

    fn find_flows(&self) -> Result<Option<Stored>, String> {
        let path = self.path.join(NAME);
        let mut start = Vec::new();
        let file = match private().open(&path).and_then(|file| (&file).take(4096).read_to_end(&mut start).map(|_| file))
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(|error| format!("it cannot be read ({error})"))?,
        };
        let shape: Shape =
            bytemuck::try_pod_read_unaligned(Header::open(VERSION, &start, &self.boot_id)?).or(Err("it is corrupt"))?;
        if !file.metadata().is_ok_and(|metadata| shape.bounds()[2..].contains(&metadata.len())) {
            return Err("it is truncated".into());
        }
        Ok(Some(Stored { file, path, shape }))
    }

    pub(super) fn create_flows(&self, shape: Shape, with_ipv6: bool) -> Result<Stored, StateError> {
        let path = self.draft(NAME);
        let file =
            private().create(true).truncate(true).open(&path).map_err(|cause| StateError::Io(path.clone(), cause))?;
        let stored = Stored { file, path, shape };
        (stored.reserve(0, shape.bounds()[if with_ipv6 { 3 } else { 2 }]))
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
        let (table, places) = self.current.table(self.is_new && self.previous.is_none())?;
        let checked = if self.is_new { Recovery::default() } else { table.check_stored() };
        Ok(CheckedFlows { file: self, table, places, checked })
    }
}

impl CheckedFlows {
    /// Puts the table over `index`, which must be zeros. Nothing may look a flow up until the adoption has finished.
    pub fn open(self, index: Mapping) -> (FlowStore, Adoption) {
        let Self { file: FlowFile { mut current, previous, is_new, final_path }, table, places, checked } = self;
        let table = Arc::new(table.with_index(Box::new(index)));
        let draft = is_new.then_some(std::mem::replace(&mut current.path, final_path.clone()));
        let length = current.shape.bounds()[if current.has_ipv6() { 3 } else { 2 }];
        let store = FlowStore { stored: current, places, length, table: table.clone() };
        (store, Adoption { table, checked, previous, draft, final_path })
    }
}

impl Adoption {
    /// Indexes the stored flows. A new file replaces the old only once it is complete, so a kill loses nothing.
    pub fn finish(self, now: Tick) -> Result<Recovery, StateError> {
        let recovery = match self.previous {
            Some(previous) => self.table.adopt_from(&previous.table(false)?.0, now),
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

    /// Takes the space for IPv6 flows, if it is not taken yet. Until then they find the table full.
    pub fn make_room_for_ipv6(&mut self) -> Result<(), StateError> {
        // Making a truncated file long again would hide that its records are gone.
        self.check_length()?;
        if !self.stored.has_ipv6() {
            let [.., wide, end] = self.stored.shape.bounds();
            // A failure may leave the file longer, and a length between the two would look like truncation.
            self.stored.reserve(wide, end).inspect_err(|_| drop(self.stored.file.set_len(wide)))?;
            self.length = end;
            self.table.set_takes_ipv6(true);
        }
        Ok(())
    }
}
