//! The copy of the Services in `dataDir`, for a start after a reboot or with a damaged state directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use causeway_runtime::state::{Document, StateDir, StateError};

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

/// It blocks until they are on disk.
pub(super) fn save_services(dir: Result<Arc<StateDir>, StateError>, encoded: &[u8]) -> Result<(), StateError> {
    let dir = dir?;
    dir.write(Document::Services, encoded)?;
    dir.sync(Document::Services)
}
