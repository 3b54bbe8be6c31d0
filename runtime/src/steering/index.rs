//! The BPF map that the flow table's index lives in.

use std::io;
use std::os::fd::AsFd;

use causeway_dataplane::TableSize;
use libbpf_rs::{MapHandle, MapType, libbpf_sys};

use super::SteeringError;
use crate::Mapping;

/// The memory of the flow table's index. The programs read it, so a flow is steered from the moment it exists.
///
/// It is made apart from them, so that it can be filled before they are loaded.
pub struct IndexMap {
    pub(super) map: MapHandle,
    pub(super) size: TableSize,
}

impl IndexMap {
    pub fn new(size: TableSize) -> Result<Self, SteeringError> {
        let sz = size_of::<libbpf_sys::bpf_map_create_opts>() as _;
        let options =
            libbpf_sys::bpf_map_create_opts { sz, map_flags: libbpf_sys::BPF_F_MMAPABLE, ..Default::default() };
        let (line, lines) = (TableSize::LINE_BYTES as u32, size.index as u32);
        let map = MapHandle::create(MapType::Array, Some("flow_index"), size_of::<u32>() as u32, line, lines, &options);
        Ok(Self { map: map.map_err(|cause| SteeringError::Index(io::Error::other(cause)))?, size })
    }

    pub fn memory(&self) -> Result<Mapping, SteeringError> {
        let mapping = Mapping::shared(self.map.as_fd(), 0, self.size.index * TableSize::LINE_BYTES);
        // The pages are all there, and mapping them at once costs far less than a fault each.
        mapping.inspect(|mapping| drop(mapping.populate())).map_err(SteeringError::Index)
    }
}
