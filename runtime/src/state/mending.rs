//! Notices what is deleted from the state directory, or cut short there, while it is in use.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::{Document, FlowStore, LOCK, StateDir, StateError, flows, lock, remove};

static LAST_WORDS: OnceLock<String> = OnceLock::new();

/// Whether `path` still leads to this file.
fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|it| (it.dev(), it.ino()));
    identity(file.metadata()) == identity(fs::symlink_metadata(path))
}

impl StateDir {
    /// Makes the directory and its lock again if they are gone, and says whether they were.
    pub fn relock(&self) -> Result<bool, StateError> {
        let is_gone = !is_at(&self.held.lock().lock, &self.path.join(LOCK));
        if is_gone {
            self.held.lock().lock = lock(&self.path)?;
        }
        Ok(is_gone)
    }

    /// The documents that are no longer as they were left.
    pub fn take_damaged(&self) -> Vec<Document> {
        let len = |document: &Document| fs::symlink_metadata(self.path.join(document.name())).ok().map(|it| it.len());
        let mut held = self.held.lock();
        held.documents.extract_if(.., |document, left| len(document) != Some(*left)).map(|(it, _)| it).collect()
    }
}

impl FlowStore {
    /// Touching a page that has been cut off the file raises SIGBUS. This has the process say why it ends.
    pub fn explain_bus_errors(state_dir: &Path) {
        extern "C" fn explain(_signal: i32) {
            let words = LAST_WORDS.get().map_or("", String::as_str);
            // SAFETY: both calls may be made in a signal handler, and the pointer and the length describe `words`.
            unsafe {
                libc::write(libc::STDERR_FILENO, words.as_ptr().cast(), words.len());
                libc::_exit(1);
            }
        }
        LAST_WORDS.get_or_init(|| format!("dpd: {}\n", StateError::Truncated(state_dir.join(flows::NAME))));
        // SAFETY: the handler neither allocates nor locks.
        unsafe { libc::signal(libc::SIGBUS, explain as *const () as libc::sighandler_t) };
    }

    /// Fails if the file has been cut short, even though nothing has touched the part that it lost.
    pub fn check_length(&self) -> Result<(), StateError> {
        let is_short = self.stored.file.metadata().is_ok_and(|it| it.len() < self.length);
        if is_short { Err(StateError::Truncated(self.stored.path.clone())) } else { Ok(()) }
    }

    /// Moves the table into a new file if its own has been deleted, or else pins a map again that has lost its pin, and
    /// then gives the path. `pause` must keep every other thread from writing to the table until its result is dropped.
    pub fn put_back<P>(
        &mut self,
        state: &StateDir,
        pause: impl FnOnce() -> Option<P>,
    ) -> Result<Option<PathBuf>, StateError> {
        // A file that has no records loses only affinity when it is cut short.
        let is_cut = self.maps().is_some() && self.check_length().is_err();
        if !is_cut && is_at(&self.stored.file, &self.stored.path) {
            return self.maps().map_or(Ok(None), |maps| maps.pin(&self.pins)).map_err(StateError::Maps);
        }
        if !is_cut {
            self.check_length()?;
        }
        let new = state.create_flows(self.stored.shape, self.stored.has_ipv6())?;
        let in_file = if self.maps().is_some() { &self.places[..1] } else { &self.places[..] };
        let copy = || {
            let paused = pause().ok_or(io::ErrorKind::TimedOut)?;
            (&self.stored.file).rewind()?;
            io::copy(&mut &self.stored.file, &mut &new.file)?;
            // The table stays on the old file until this has worked, so that another attempt copies what is current.
            fs::rename(&new.path, &self.stored.path).map(|()| paused)
        };
        let _paused = copy().map_err(|cause| new.io(cause)).inspect_err(|_| drop(remove(&new.path)))?;
        self.stored.file = new.file;
        // SAFETY: the table holds the mappings, the new file has the same content, and nothing is writing to either.
        let moved = in_file.iter().try_for_each(|place| unsafe { place.map(self.stored.file.as_fd()) });
        moved.map(|()| Some(self.stored.path.clone())).map_err(|cause| self.stored.io(cause))
    }
}
