//! BPF arrays of cache lines, which the programs and this process both have in memory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use causeway_dataplane::TableSize;
use libbpf_rs::{MapCore, MapHandle, MapType, libbpf_sys};

use crate::Mapping;

pub(crate) struct Lines {
    pub map: MapHandle,
    pub id: u32,
}

impl Lines {
    /// An array of `count` lines, all zero.
    pub fn new(name: &str, count: usize) -> io::Result<Self> {
        Self::with_flags(name, count, 0)
    }

    /// As `new`, with the flag that lets the array be put into the programs' `late_arrays`.
    pub fn late(name: &str, count: usize) -> io::Result<Self> {
        Self::with_flags(name, count, libbpf_sys::BPF_F_INNER_MAP)
    }

    fn with_flags(name: &str, count: usize, flags: u32) -> io::Result<Self> {
        let (sz, map_flags) = (size_of::<libbpf_sys::bpf_map_create_opts>() as _, libbpf_sys::BPF_F_MMAPABLE | flags);
        let options = libbpf_sys::bpf_map_create_opts { sz, map_flags, ..Default::default() };
        let (key, line) = (size_of::<u32>() as u32, TableSize::LINE_BYTES as u32);
        Self::of(
            MapHandle::create(MapType::Array, Some(name), key, line, count as u32, &options)
                .map_err(io::Error::other)?,
        )
    }

    pub fn of(map: MapHandle) -> io::Result<Self> {
        Ok(Self { id: map.info().map_err(io::Error::other)?.info.id, map })
    }

    pub fn count(&self) -> usize {
        self.map.max_entries() as usize
    }

    pub fn memory(&self) -> io::Result<Mapping> {
        let mapping = Mapping::shared(self.map.as_fd(), 0, self.count() * TableSize::LINE_BYTES)?;
        // The pages are all there, and mapping them at once costs far less than a fault each.
        mapping.populate().ok();
        Ok(mapping)
    }
}

impl AsFd for Lines {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}
