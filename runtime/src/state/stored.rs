//! Where one flow table lies: a file with a header and the affinity lines, and the records there too or in pinned maps.
//!
//! The header's content is `maxFlows`, the eight words of the secret hash key, and from format 2 on four numbers of 32
//! bits: the ids of the maps of records, of banks and of IPv6 addresses, and a zero. Three parts follow, each made of
//! 64-byte lines and starting on the next multiple of 64 KiB. With the kernel path the last two are those maps instead;
//! without it the ids are zero.
//!
//! | Part | Lines | |
//! |---|---|---|
//! | Affinity | `maxFlows` / 16, at least 1,024 | Four entries a line |
//! | Records | `maxFlows` + `maxFlows` / 16 | One flow a line |
//! | IPv6 addresses | As many as records | Present once the config or a Service has IPv6 |
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use causeway_dataplane::{FlowTable, HashKey, Storage, TableSize};
use nix::errno::Errno;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use super::{Header, StateError, private};
use crate::flow_maps::Ids;
use crate::mapping::Place;
use crate::pins::Pins;
use crate::{FlowMaps, Mapping};

/// Format 1 has no maps, and differs in a record's first word, which the table migrates where it lies.
const VERSION: u32 = 2;
/// Each part starts on a multiple of the largest page size that Linux has.
const ALIGNMENT: u64 = 1 << 16;

/// The content that the header vouches for. Each record vouches for itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Shape {
    pub max_flows: u64,
    pub key: [u64; 8],
    /// Zeros if the records are in the file.
    maps: Ids,
    zero: u32,
}

impl Shape {
    pub fn new(max_flows: u64, key: [u64; 8], maps: Option<&FlowMaps>) -> Self {
        Self { max_flows, key, maps: maps.map(FlowMaps::ids).unwrap_or_default(), zero: 0 }
    }

    pub fn size(&self) -> TableSize {
        TableSize::new(self.max_flows as usize)
    }

    fn has_maps(&self) -> bool {
        self.maps != Ids::default()
    }

    /// Where the affinity, the records and the IPv6 addresses start, and where the file ends.
    fn bounds(&self) -> [u64; 4] {
        let size = |lines: usize| ((lines * TableSize::LINE_BYTES) as u64).next_multiple_of(ALIGNMENT);
        let (affinity, records) =
            (size(self.size().affinity), if self.has_maps() { 0 } else { size(self.size().records) });
        [0, affinity, affinity + records, affinity + 2 * records].map(|offset| ALIGNMENT + offset)
    }

    pub fn length(&self, with_ipv6: bool) -> u64 {
        self.bounds()[if with_ipv6 { 3 } else { 2 }]
    }
}

/// Where a table has its affinity, its records and their IPv6 addresses mapped.
pub(super) type Places = [Place; 3];

pub(super) struct Stored {
    pub file: File,
    pub path: PathBuf,
    pub shape: Shape,
    pub maps: Option<FlowMaps>,
}

impl Stored {
    /// What an earlier run has left at `path`, or why that cannot be trusted.
    pub fn find(path: PathBuf, boot_id: &str, pins: &Pins) -> Result<Option<Self>, String> {
        let mut start = Vec::new();
        let file = match private().open(&path).and_then(|file| (&file).take(4096).read_to_end(&mut start).map(|_| file))
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(|error| format!("it cannot be read ({error})"))?,
        };
        let (content, mut shape) = (Header::open(VERSION, &start, boot_id)?, Shape::zeroed());
        bytes_of_mut(&mut shape).get_mut(..content.len()).ok_or("it is corrupt")?.copy_from_slice(content);
        if !file.metadata().is_ok_and(|metadata| shape.bounds()[2..].contains(&metadata.len())) {
            return Err("it is truncated".into());
        }
        let open = || FlowMaps::open(pins, shape.maps, shape.size()).ok_or("its records are no longer pinned in bpffs");
        Ok(Some(Self { maps: shape.has_maps().then(open).transpose()?, file, path, shape }))
    }

    pub fn io(&self, cause: io::Error) -> StateError {
        StateError::Io(self.path.clone(), cause)
    }

    pub fn write_header(&self, boot_id: &str) -> Result<(), StateError> {
        let start = [Header::seal(VERSION, bytes_of(&self.shape), boot_id), bytes_of(&self.shape).to_vec()].concat();
        self.file.write_all_at(&start, 0).map_err(|cause| self.io(cause))
    }

    /// Takes the disk space now, since writing to a mapping that has none behind it would end in SIGBUS.
    pub fn reserve(&self, from: u64, to: u64) -> Result<(), StateError> {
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
        let is_long = || self.file.metadata().is_ok_and(|metadata| metadata.len() >= self.shape.length(true));
        if self.shape.has_maps() { self.shape.maps[2] != 0 } else { is_long() }
    }

    /// Takes the space for IPv6 addresses, which a table of these `places` has not written yet.
    pub fn add_ipv6(&mut self, places: &Places, pins: &Pins, boot_id: &str) -> Result<(), StateError> {
        let Some(maps) = &mut self.maps else {
            let [short, long] = [false, true].map(|with_ipv6| self.shape.length(with_ipv6));
            // A failure may leave the file longer, and a length between the two would look like truncation.
            return self.reserve(short, long).inspect_err(|_| drop(self.file.set_len(short)));
        };
        // SAFETY: the table holds the mapping, and both the map and what it replaces are all zeros.
        let made = maps.make_addresses().and_then(|addresses| unsafe { places[2].map(addresses.as_fd()) });
        made.and_then(|()| maps.pin(pins)).map_err(StateError::Maps)?;
        let (old, ids) = (self.shape, maps.ids());
        self.shape.maps = ids;
        self.write_header(boot_id).inspect_err(|_| self.shape = old)
    }

    /// Maps the table. If it `is_empty`, no open flow is waiting for the start, so its pages are faulted in now and not by
    /// new flows. The table gets a placeholder index, which takes no memory until it is touched.
    pub fn table(&self, is_empty: bool) -> io::Result<(FlowTable, Places)> {
        let (size, bounds) = (self.shape.size(), self.shape.bounds());
        let part =
            |n: usize| Mapping::shared_in_step(self.file.as_fd(), bounds[n], (bounds[n + 1] - bounds[n]) as usize);
        let (affinity, records, wide) = match &self.maps {
            None => (part(0)?, part(1)?, part(2)?),
            Some(maps) => {
                let vacant = || Mapping::vacant(size.records * TableSize::LINE_BYTES);
                (part(0)?, maps.records.memory()?, maps.addresses.as_ref().map_or_else(vacant, |it| it.memory())?)
            }
        };
        let is_in_tmpfs = fstatfs(&self.file).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC);
        // On a disk this would have the whole file written out. Should it fail, the faults just come later.
        if is_empty && is_in_tmpfs && self.maps.is_none() {
            records.populate().and_then(|()| records.collapse()).ok();
        }
        let offset = |n: usize| if self.maps.is_some() { 0 } else { bounds[n] };
        let places = [affinity.place(bounds[0]), records.place(offset(1)), wide.place(offset(2))];
        let index = Mapping::anonymous(size.index * TableSize::LINE_BYTES)?;
        let [affinity, records, wide, index] = [affinity, records, wide, index].map(Box::new);
        let table = FlowTable::new(size, HashKey::new(self.shape.key), Storage { affinity, records, wide, index });
        table.set_takes_ipv6(self.has_ipv6());
        Ok((table, places))
    }
}
