//! Hears from inotify that files may have changed, and which have been written to and not closed since.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::{Path, PathBuf};

use ahash::{AHashMap, AHashSet};
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, WatchDescriptor};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Found, Listing};

const WRITES: Mask = Mask::IN_MODIFY.union(Mask::IN_CLOSE_WRITE);
/// The most reads in one go, so that a storm of events cannot hold up the control thread.
const READ_LIMIT: usize = 256;

struct Descriptor(Inotify);

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// A watched file, or a name in a watched folder. Only the folder hears the first writes to a new file.
type Written = AHashSet<(WatchDescriptor, Option<OsString>)>;

pub struct Notifier {
    inotify: AsyncFd<Descriptor>,
    watches: AHashMap<PathBuf, WatchDescriptor>,
    written: Written,
}

fn folder_of(path: &Path) -> Option<&Path> {
    path.parent().map(|parent| if parent == "" { Path::new(".") } else { parent })
}

/// Takes in one batch of events, if there is one, and says whether it calls for a look.
fn read(inotify: &Inotify, written: &mut Written) -> Option<bool> {
    let mut is_news = false;
    for event in inotify.read_events().ok()? {
        // A file that matters has a watch of its own, so this leaves out only the writes to its neighbours.
        is_news |= event.name.is_none() || !event.mask.intersects(WRITES);
        if event.mask.contains(Mask::IN_Q_OVERFLOW) {
            written.clear();
        } else if event.mask.contains(Mask::IN_MODIFY) {
            written.insert((event.wd, event.name));
        } else {
            written.remove(&(event.wd, event.name));
        }
    }
    Some(is_news)
}

impl Notifier {
    #[allow(unsafe_code)]
    pub fn new() -> Option<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok()?;
        // SAFETY: `Descriptor` owns its one descriptor, which stays open and the same for as long as it lives.
        let inotify = unsafe { AsyncFd::register_with_interest(Descriptor(inotify), Interest::READABLE) }.ok()?;
        Some(Self { inotify, watches: AHashMap::new(), written: Written::new() })
    }

    /// Returns when something may have changed. Safe to cancel.
    pub async fn hear(&mut self) {
        while let Ok(mut ready) = self.inotify.readable().await {
            match read(&ready.get_inner().0, &mut self.written) {
                Some(true) => return,
                Some(false) => tokio::task::yield_now().await,
                None => ready.clear_ready(),
            }
        }
    }

    pub fn has_writer(&self, path: &Path) -> bool {
        let is_written = |watched: Option<&Path>, name| {
            watched.and_then(|it| self.watches.get(it)).is_some_and(|&watch| self.written.contains(&(watch, name)))
        };
        is_written(Some(path), None) || is_written(folder_of(path), path.file_name().map(Into::into))
    }

    /// Watches what `listing` holds now, and takes in the events so far. Says whether one may be newer than `listing`.
    pub fn follow(&mut self, roots: &[PathBuf], listing: &Listing) -> bool {
        let inotify = &self.inotify.get_ref().0;
        // The writer of a deleted file must not pass for that of the new one under its name.
        let only_linked = Mask::from_bits_retain(libc::IN_EXCL_UNLINK);
        let of_folder = WRITES | Mask::IN_CREATE | Mask::IN_DELETE | Mask::IN_MOVE | only_linked;
        let of_file = WRITES | Mask::IN_DELETE_SELF;
        let parents = roots.iter().filter_map(|root| Some((folder_of(root)?, of_folder)));
        let listed =
            listing.iter().map(|(path, found)| (&**path, if *found == Found::Folder { of_folder } else { of_file }));
        let watch = |(path, mask): (&Path, Mask)| Some((path.to_owned(), inotify.add_watch(path, mask).ok()?));

        let before = std::mem::replace(&mut self.watches, parents.chain(listed).filter_map(watch).collect());
        let kept: AHashSet<_> = self.watches.values().collect();
        for &stale in before.values().filter(|watch| !kept.contains(watch)) {
            // The kernel has already dropped the watch of a deleted file.
            let _ = inotify.rm_watch(stale);
        }
        let batches = std::iter::from_fn(|| read(inotify, &mut self.written)).take(READ_LIMIT);
        let is_news = batches.max() == Some(true);
        self.written.retain(|(watch, _)| kept.contains(watch));
        is_news
    }
}
