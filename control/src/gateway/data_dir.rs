//! The copy of the Services in `dataDir`, for a boot, and for a start with a damaged state directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use causeway_runtime::state::{Document, StateDir, StateError};

use super::GatewayError;
use crate::kernel::{Frontends, Kernel};

/// A gateway runs without one that cannot be used, and keeps trying it.
pub(super) struct DataDir {
    path: PathBuf,
    dir: Option<Arc<StateDir>>,
    /// Its `services` are older than those which the planner's amendments start from.
    pub is_behind: bool,
}

impl DataDir {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), dir: None, is_behind: true }
    }

    pub fn open(&mut self) -> Result<Arc<StateDir>, StateError> {
        let dir = self.dir.clone().map_or_else(|| StateDir::open_lasting(&self.path).map(Arc::new), Ok)?;
        self.dir = Some(dir.clone());
        Ok(dir)
    }

    /// Whether something has been deleted from it, or cut short.
    pub fn is_damaged(&self) -> bool {
        self.dir.as_ref().is_some_and(|dir| dir.relock().unwrap_or(false) | !dir.take_damaged().is_empty())
    }
}

pub(super) fn write(dir: &StateDir, services: &[u8], frontends: &Frontends) -> Result<(), StateError> {
    dir.write(Document::Frontends, &serde_json::to_vec(frontends).expect("plain data always encodes"))?;
    dir.write(Document::Services, services)
}

/// It blocks until what `write` wrote is on disk.
pub(super) fn sync(dir: &StateDir) -> Result<(), StateError> {
    [Document::Frontends, Document::Services].into_iter().try_for_each(|document| dir.sync(document))
}

/// Closes the frontends that are stored in a data directory, until a gateway starts. After one has, this does nothing.
pub fn close_last_frontends(path: &Path) -> Result<(), GatewayError> {
    let kernel = Kernel::open()?;
    if kernel.has_host_port()? || !path.exists() {
        return Ok(());
    }
    let dir = StateDir::open_lasting(path)?;
    let Some(stored) = dir.read(Document::Frontends)? else { return Ok(()) };
    let frontends =
        serde_json::from_slice(&stored).map_err(|error| dir.reject(Document::Frontends, error.to_string()))?;
    Ok(kernel.close_frontends(&frontends)?)
}
