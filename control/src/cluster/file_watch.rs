//! Finds the files under some paths, and notices when they change.

use std::fs::{self, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ahash::{AHashMap, AHashSet};
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, WatchDescriptor};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep, timeout};

/// inotify misses network filesystems, folders that do not exist yet, and links in the middle of a chain.
const POLL: Duration = Duration::from_secs(1);
/// How long files must rest before they count as changed, since a save is often several steps.
const SETTLE: Duration = Duration::from_millis(25);
/// How long to wait for files that do not come to rest, or for a writer that keeps one open.
const PATIENCE: Duration = Duration::from_secs(5);

/// Differs whenever the file's content may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    file: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Found {
    File(Stamp),
    Folder,
    Unreadable(Errno),
}

type Listing = Vec<(PathBuf, Found)>;

/// Each path, and below a folder its `.yaml`, `.yml` and `.json` files by name. Hidden entries are skipped, which
/// covers editors' scratch files and the `..data` of a ConfigMap.
pub(super) fn scan(paths: &[PathBuf]) -> Listing {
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
        let stamp = Stamp { file, size: metadata.size(), changed: (metadata.ctime(), metadata.ctime_nsec()) };
        return listing.push((path, Found::File(stamp)));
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

/// Waits for files, or the manifests in folders, to change: in place, by a rename, or by a swapped symlink.
///
/// Make it before reading the files, so that no change falls in between.
pub struct FileWatcher {
    paths: Vec<PathBuf>,
    reported: Listing,
    /// `None` if the kernel has no inotify instance to spare; polling still works.
    notifier: Option<Notifier>,
}

impl FileWatcher {
    /// Needs a tokio runtime.
    pub fn new(paths: Vec<PathBuf>) -> Self {
        let mut watcher = Self { paths, reported: Vec::new(), notifier: Notifier::new() };
        watcher.reported = watcher.look();
        watcher
    }

    /// Returns once something has changed since the last return, and has come to rest. Safe to cancel.
    pub async fn changed(&mut self) {
        let mut latest = self.look();
        while latest == self.reported {
            match &self.notifier {
                Some(notifier) => drop(timeout(POLL, notifier.wait()).await),
                None => sleep(POLL).await,
            }
            // Keeps a busy neighbour in the same folder from making this spin.
            sleep(SETTLE).await;
            latest = self.look();
        }
        let deadline = Instant::now() + PATIENCE;
        loop {
            sleep(SETTLE).await;
            let earlier = std::mem::replace(&mut latest, self.look());
            let being_written = self.notifier.as_ref().is_some_and(Notifier::has_writer);
            if (earlier == latest && !being_written) || Instant::now() >= deadline {
                break;
            }
        }
        self.reported = latest;
    }

    fn look(&mut self) -> Listing {
        let listing = scan(&self.paths);
        if let Some(notifier) = &mut self.notifier {
            notifier.follow(&self.paths, &listing);
        }
        listing
    }
}

struct Descriptor(Inotify);

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

struct Notifier {
    inotify: AsyncFd<Descriptor>,
    /// Each watch, and whether its file has been written to and not yet closed.
    watches: AHashMap<WatchDescriptor, bool>,
}

impl Notifier {
    #[allow(unsafe_code)]
    fn new() -> Option<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok()?;
        // SAFETY: `Descriptor` owns its one descriptor, which stays open and the same for as long as it lives.
        let inotify = unsafe { AsyncFd::register_with_interest(Descriptor(inotify), Interest::READABLE) }.ok()?;
        Some(Self { inotify, watches: AHashMap::new() })
    }

    async fn wait(&self) {
        if let Ok(mut ready) = self.inotify.readable().await {
            ready.clear_ready();
        }
    }

    fn has_writer(&self) -> bool {
        self.watches.values().any(|&writing| writing)
    }

    /// Watches what `listing` holds now, and takes in the events so far.
    fn follow(&mut self, roots: &[PathBuf], listing: &Listing) {
        let inotify = &self.inotify.get_ref().0;
        let of_folder = Mask::IN_CREATE | Mask::IN_DELETE | Mask::IN_MOVE;
        let of_file = Mask::IN_MODIFY | Mask::IN_CLOSE_WRITE | Mask::IN_DELETE_SELF;
        let parents = roots.iter().filter_map(|root| root.parent());
        let parents = parents.map(|parent| (if parent == "" { Path::new(".") } else { parent }, of_folder));
        let listed =
            listing.iter().map(|(path, found)| (&**path, if *found == Found::Folder { of_folder } else { of_file }));

        let before = std::mem::take(&mut self.watches);
        for watch in parents.chain(listed).filter_map(|(path, mask)| inotify.add_watch(path, mask).ok()) {
            self.watches.insert(watch, before.get(&watch) == Some(&true));
        }
        for &stale in before.keys().filter(|watch| !self.watches.contains_key(watch)) {
            // The kernel has already dropped the watch of a deleted file.
            let _ = inotify.rm_watch(stale);
        }
        while let Ok(events) = inotify.read_events() {
            for event in events {
                if let Some(writing) = self.watches.get_mut(&event.wd) {
                    *writing = event.mask.contains(Mask::IN_MODIFY);
                }
            }
        }
    }
}
