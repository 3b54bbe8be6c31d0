//! Finds the files under some paths.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ahash::AHashSet;
use nix::errno::Errno;

/// Differs whenever the file's content may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    file: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        Self { file: (metadata.dev(), metadata.ino()), size: metadata.size(), changed }
    }

    /// Whether a regular file has been written to, replaced or deleted since. A pipe changes by being read.
    pub fn is_outdated(self, path: &Path) -> bool {
        !fs::metadata(path).is_ok_and(|now| !now.is_file() || Self::of(&now) == self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    File(Stamp),
    /// A file that some program has open for writing. Only a watcher tells it from a finished one.
    Unfinished,
    Folder,
    Unreadable(Errno),
}

pub type Listing = Vec<(PathBuf, Found)>;

/// Each path, and below a folder its `.yaml`, `.yml` and `.json` files by name. Hidden entries are skipped, which
/// covers editors' scratch files and the `..data` of a ConfigMap.
pub fn scan(paths: &[PathBuf]) -> Listing {
    let (mut listing, mut folders) = (Vec::new(), AHashSet::new());
    for path in paths {
        visit(path.clone(), fs::metadata(path), &mut folders, &mut listing);
    }
    listing
}

fn visit(path: PathBuf, metadata: io::Result<Metadata>, folders: &mut AHashSet<(u64, u64)>, listing: &mut Listing) {
    let unreadable = |error: io::Error| Found::Unreadable(Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO)));
    let metadata = match metadata {
        Ok(metadata) => metadata,
        Err(error) => return listing.push((path, unreadable(error))),
    };
    let file = (metadata.dev(), metadata.ino());
    if !metadata.is_dir() {
        return listing.push((path, Found::File(Stamp::of(&metadata))));
    }
    // A link may lead back to a folder above it.
    if !folders.insert(file) {
        return;
    }
    let names = fs::read_dir(&path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<_> = match names {
        Ok(names) => names,
        Err(error) => return listing.push((path, unreadable(error))),
    };
    names.sort();
    listing.push((path.clone(), Found::Folder));
    for name in names.iter().filter(|name| !name.as_encoded_bytes().starts_with(b".")) {
        let child = path.join(name);
        let is_manifest =
            child.extension().is_some_and(|e| ["yaml", "yml", "json"].iter().any(|x| e.eq_ignore_ascii_case(x)));
        match fs::metadata(&child) {
            Ok(found) if found.is_dir() || (found.is_file() && is_manifest) => {
                visit(child, Ok(found), folders, listing)
            }
            // A link to nothing is how a key removed from a ConfigMap looks at first.
            Err(error) if is_manifest && error.kind() != io::ErrorKind::NotFound => {
                listing.push((child, unreadable(error)))
            }
            _ => {}
        }
    }
}
