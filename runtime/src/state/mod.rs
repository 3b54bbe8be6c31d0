//! The state directory: what a new `dpd` takes over from the last. `docs/state.md` lists the files.
//!
//! Every file starts with the same `header`. `flows` is mapped and changed in place; the others are replaced whole.
//!
//! `flows` has format 2, and the other files format 1. `names` and `blocks` are JSON: entries with a `prefix`, a
//! `fact`, and the time `at` which it was said; `names` has those `given` by `dpctl` and those last `configured`.
//! `members` is JSON too. `frontends` is a JSON object whose `ranges` lists prefixes, and whose `ports` lists an
//! address, a protocol and a port each; the unspecified address stands for all of the host's. Its `confined` has the `pods`'
//! ranges, and the `zones` under `access` with their `links` and `sources`. `reserved-ports` has no header,
//! and two lines of text: the boot's id, and the ports. Files in the data directory have an empty boot id.
//!
//! # Changing a format
//!
//! A release must open the state of every earlier one. `runtime/src/state/fixtures/` has a directory for each format,
//! left by a real `dpd`, and the tests open each with its flows, affinity and Services. Never make one again. For a new
//! format, raise the version, keep reading the old, and add the output of this to the list in
//! `tests/lab/restarts/fixture.rs`:
//!
//! ```text
//! CAUSEWAY_SAVE_STATE=$PWD/runtime/src/state/fixtures/v4 cargo test --test lab -- the_state_of_this_build_opens
//! ```

mod flows;
mod header;
mod locks;
mod mending;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

pub use self::flows::{Adoption, FlowFile, FlowStore};
use self::header::Header;
pub use self::locks::NamespaceLock;
use self::locks::{LOCK, lock};

/// The format of every file but `flows`. What a document holds has a version of its own.
const DOCUMENT_VERSION: u32 = 1;
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("{}: another dpd is running with this state directory; stop it first", .0.display())]
    InUse(PathBuf),
    #[error("another dpd is running in this network namespace, and has its interfaces; stop it first")]
    NamespaceInUse,
    #[error(
        "{}: no space for {mebibytes} MiB of flow state; enlarge the filesystem of `stateDir`, or lower `conntrack.maxFlows`",
        path.display()
    )]
    NoSpace { path: PathBuf, mebibytes: u64 },
    #[error(
        "cannot keep the flows in pinned BPF maps: {0}; lower `conntrack.maxFlows`, free some memory, or set `kernelPath: false`"
    )]
    Maps(io::Error),
    #[error("{} was cut short while in use, and its flows are lost; restart dpd", .0.display())]
    Truncated(PathBuf),
    #[error("{}: {}; check that `stateDir` and `dataDir` are directories that dpd may write, with room to spare", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

/// A stored file that cannot be trusted, and has been renamed.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}, so it is set aside as {} and dpd starts without it", path.display(), kept.display())]
pub struct SetAside {
    path: PathBuf,
    kept: PathBuf,
    reason: String,
}

impl SetAside {
    fn new(path: PathBuf, reason: String) -> Self {
        Self { kept: path.with_extension("rejected"), path, reason }
    }
}

/// The files that are replaced whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Document {
    /// The last good Services.
    Services,
    /// What has changed since those were saved.
    Amendments,
    /// In the data directory: their addresses and ports, to be closed at the next boot.
    Frontends,
    /// Present while the gateway is draining.
    Drain,
    /// Present while the gateway is the one that announces addresses.
    Leading,
    /// The clients' names.
    Names,
    /// In both directories: the addresses that are blocked.
    Blocks,
    /// In the data directory: the fleet's gateways, and this one's share of the ports.
    Members,
    /// Present once the gateway has had its peers' flows.
    Replicated,
}

impl Document {
    const ALL: [Self; 9] = [
        Self::Services,
        Self::Amendments,
        Self::Frontends,
        Self::Drain,
        Self::Leading,
        Self::Names,
        Self::Blocks,
        Self::Members,
        Self::Replicated,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Services => "services",
            Self::Amendments => "amendments",
            Self::Frontends => "frontends",
            Self::Drain => "drain",
            Self::Leading => "leading",
            Self::Names => "names",
            Self::Blocks => "blocks",
            Self::Members => "members",
            Self::Replicated => "replicated",
        }
    }
}

/// A state directory that this process has to itself.
pub struct StateDir {
    path: PathBuf,
    boot_id: String,
    held: Mutex<Held>,
}

/// What the directory should hold.
struct Held {
    lock: File,
    /// The length of each document that has been read or written.
    documents: BTreeMap<Document, u64>,
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

fn remove(path: &Path) -> Result<(), StateError> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(StateError::Io(path.into(), cause)),
        _ => Ok(()),
    }
}

impl StateDir {
    /// Makes the directory if need be, and locks it.
    pub fn open(path: &Path) -> Result<Self, StateError> {
        let boot_id = fs::read_to_string(BOOT_ID).map_err(|cause| StateError::Io(BOOT_ID.into(), cause))?;
        Self::open_as(path, boot_id.trim())
    }

    /// As `open`, for a directory whose documents hold in every boot.
    pub fn open_lasting(path: &Path) -> Result<Self, StateError> {
        Self::open_as(path, "")
    }

    /// As `open`, in the boot with this id.
    pub fn open_as(path: &Path, boot_id: &str) -> Result<Self, StateError> {
        let held = Held { lock: lock(path)?, documents: BTreeMap::new() };
        Ok(Self { path: path.into(), boot_id: boot_id.into(), held: held.into() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A document's content, if there is one. One that cannot be trusted is set aside.
    pub fn read(&self, document: Document) -> Result<Option<Vec<u8>>, SetAside> {
        self.inspect(document).map_err(|reason| self.reject(document, reason))
    }

    /// As `read`, but a document that cannot be trusted stays where it is, and the error says why.
    pub fn inspect(&self, document: Document) -> Result<Option<Vec<u8>>, String> {
        let name = document.name();
        let mut bytes = Vec::new();
        match private().open(self.path.join(name)).and_then(|mut file| file.read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(format!("it cannot be read ({error})")),
            Ok(_) => {}
        }
        let content = Header::open(DOCUMENT_VERSION, &bytes, &self.boot_id)?;
        self.held.lock().documents.insert(document, bytes.len() as u64);
        Ok(Some(content.to_vec()))
    }

    /// Replaces a document in one step. It is not synced to disk.
    pub fn write(&self, document: Document, content: &[u8]) -> Result<(), StateError> {
        self.replace(document, content, |_| Ok(()))
    }

    /// As `write`, and waits for the disk. Whenever the power fails, the old document or the new is there whole.
    pub fn write_synced(&self, document: Document, content: &[u8]) -> Result<(), StateError> {
        self.replace(document, content, File::sync_data)?;
        File::open(&self.path).and_then(|it| it.sync_all()).map_err(|cause| StateError::Io(self.path.clone(), cause))
    }

    fn replace(
        &self,
        document: Document,
        content: &[u8],
        finish: fn(&File) -> io::Result<()>,
    ) -> Result<(), StateError> {
        let (path, draft) = (self.path.join(document.name()), self.draft(document.name()));
        let write = || {
            let mut file = private().create(true).truncate(true).open(&draft)?;
            file.write_all(&Header::seal(DOCUMENT_VERSION, content, &self.boot_id))?;
            file.write_all(content)?;
            finish(&file)?;
            let (len, mut held) = (file.metadata()?.len(), self.held.lock());
            fs::rename(&draft, &path).map(|()| _ = held.documents.insert(document, len))
        };
        write().map_err(|cause| {
            remove(&draft).ok();
            StateError::Io(path.clone(), cause)
        })
    }

    /// Leaves a document that `read` refuses. If there was one, this takes no space, inode or descriptor.
    pub fn spoil(&self, document: Document) -> Result<(), StateError> {
        let path = self.path.join(document.name());
        self.held.lock().documents.insert(document, 0);
        let emptied = nix::unistd::truncate(&path, 0).or_else(|_| private().create(true).open(&path).map(drop));
        emptied.map_err(|cause| StateError::Io(path, cause))
    }

    pub fn delete(&self, document: Document) -> Result<(), StateError> {
        self.held.lock().documents.remove(&document);
        remove(&self.path.join(document.name()))
    }

    /// Sets a document aside whose content its reader could not use.
    pub fn reject(&self, document: Document, reason: String) -> SetAside {
        self.held.lock().documents.remove(&document);
        self.set_aside(document.name(), reason)
    }

    fn draft(&self, name: &str) -> PathBuf {
        self.path.join(name).with_extension("new")
    }

    /// As `reject`, but what is set aside is a copy, so that the next reader refuses the document too.
    pub fn reject_in_place(&self, document: Document, reason: String) -> SetAside {
        let rejected = SetAside::new(self.path.join(document.name()), reason);
        fs::copy(&rejected.path, &rejected.kept).ok();
        rejected
    }

    fn set_aside(&self, name: &str, reason: String) -> SetAside {
        let rejected = SetAside::new(self.path.join(name), reason);
        // If this fails, the next write replaces the file all the same.
        fs::rename(&rejected.path, &rejected.kept).ok();
        rejected
    }

    /// Removes every file of ours, `others` among them, and then the directory if nothing else is in it.
    ///
    /// A lasting directory keeps its blocks.
    pub fn clear(self, others: &[&str]) -> Result<(), StateError> {
        let documents = Document::ALL.into_iter().filter(|&it| it != Document::Blocks || !self.boot_id.is_empty());
        for name in documents.map(Document::name).chain([flows::NAME]) {
            ["", "new", "rejected"]
                .iter()
                .try_for_each(|suffix| remove(&self.path.join(name).with_extension(suffix)))?;
        }
        others.iter().chain(&[LOCK]).try_for_each(|name| remove(&self.path.join(name)))?;
        fs::remove_dir(&self.path).ok();
        Ok(())
    }
}
