//! The BPF map that the flow table's index lives in.

use causeway_dataplane::TableSize;

use super::SteeringError;
use crate::Mapping;
use crate::lines::Lines;

/// The memory of the flow table's index. The programs read it, so a flow is steered from the moment it exists.
///
/// It is made apart from them, so that it can be filled before they are loaded.
pub struct IndexMap {
    pub(super) lines: Lines,
    pub(super) size: TableSize,
}

impl IndexMap {
    pub fn new(size: TableSize) -> Result<Self, SteeringError> {
        Ok(Self { lines: Lines::new("flow_index", size.index).map_err(SteeringError::Index)?, size })
    }

    pub fn memory(&self) -> Result<Mapping, SteeringError> {
        self.lines.memory().map_err(SteeringError::Index)
    }
}
