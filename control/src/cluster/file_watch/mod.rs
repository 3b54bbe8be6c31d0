//! Notices when files have changed, and their writers are done.
//!
//! `listing` finds the files, `notifier` hears of changes, and `lease` asks whether a file has a writer.

mod lease;
mod listing;
mod notifier;

use std::path::PathBuf;
use std::time::Duration;

use ahash::{AHashMap, AHashSet};
use tokio::time::{Instant, sleep_until, timeout_at};

pub(super) use self::listing::{Found, Listing, Stamp, scan};
use self::notifier::Notifier;

/// inotify misses network filesystems, folders that do not exist yet, and links in the middle of a chain.
const POLL: Duration = Duration::from_secs(1);
/// How long files must rest before they count as changed, since a save is often several steps.
const SETTLE: Duration = Duration::from_millis(25);
/// How long a file must stay away to count as deleted, since a script may remove one just before it writes it again.
const ABSENCE: Duration = Duration::from_millis(500);
/// How long to wait for files that do not come to rest.
const PATIENCE: Duration = Duration::from_secs(2);

/// What is said of a file that is not read yet.
pub(crate) const UNFINISHED: &str = "a program has it open for writing; it is read once that program closes it";

/// Waits for files, or the manifests in folders, to change: in place, by a rename, or by a swapped symlink.
///
/// Make it before reading the files, so that no change falls in between.
pub struct FileWatcher {
    paths: Vec<PathBuf>,
    reported: Listing,
    latest: Listing,
    /// Since when a report has been owed, and since when `latest` has been as it is.
    owed_since: Option<Instant>,
    resting_since: Instant,
    next_look: Instant,
    /// `None` if the kernel has no inotify instance to spare; polling still works.
    notifier: Option<Notifier>,
}

impl FileWatcher {
    /// Needs a tokio runtime.
    pub fn new(paths: Vec<PathBuf>) -> Self {
        let now = Instant::now();
        let mut watcher = Self {
            paths,
            reported: Vec::new(),
            latest: Vec::new(),
            owed_since: None,
            resting_since: now,
            next_look: now,
            notifier: Notifier::new(),
        };
        watcher.look();
        watcher.reported = watcher.latest.clone();
        watcher
    }

    /// Returns once something has changed since the last return, and has come to rest. A file's writer counts as one
    /// change when it starts, and one when it closes the file. Cancelling this loses neither a change nor time.
    pub async fn changed(&mut self) {
        loop {
            if let Some(notifier) = &mut self.notifier
                && Instant::now() < self.next_look
                && timeout_at(self.next_look, notifier.hear()).await.is_ok()
            {
                // The pause keeps a busy neighbour in the same folder from making this spin.
                self.next_look = self.next_look.min(Instant::now() + SETTLE);
            }
            if Instant::now() < self.next_look {
                sleep_until(self.next_look).await;
            }
            self.look();
            if self.latest != self.reported {
                self.owed_since.get_or_insert_with(Instant::now);
            }
            let is_due = self.owed_since.take_if(|since| since.elapsed() >= PATIENCE).is_some()
                || self.is_at_rest() && self.owed_since.take().is_some();
            if is_due {
                return self.reported.clone_from(&self.latest);
            }
            if self.owed_since.is_some() {
                self.next_look = Instant::now() + SETTLE;
            }
        }
    }

    /// Has `changed` return as soon as the files are at rest, whether or not they have changed.
    pub fn report_again(&mut self) {
        self.next_look = Instant::now();
        self.owed_since.get_or_insert(self.next_look);
    }

    /// Whether a file was still being written when `changed` last returned.
    pub fn is_unfinished(&self) -> bool {
        self.reported.iter().any(|(_, found)| *found == Found::Unfinished)
    }

    pub(super) fn set_paths(&mut self, paths: Vec<PathBuf>) {
        self.paths = paths;
        self.report_again();
    }

    /// The files as they were when `changed` last returned.
    pub(super) fn listing(&self) -> &Listing {
        &self.reported
    }

    fn is_at_rest(&self) -> bool {
        fn files(listing: &Listing) -> AHashSet<&PathBuf> {
            let files = listing.iter().filter(|(_, found)| matches!(found, Found::File(_) | Found::Unfinished));
            files.map(|(path, _)| path).collect()
        }
        let rest = self.resting_since.elapsed();
        rest >= ABSENCE || rest >= SETTLE && files(&self.reported).is_subset(&files(&self.latest))
    }

    fn look(&mut self) {
        let mut listing = scan(&self.paths);
        let is_news = self.notifier.as_mut().is_some_and(|notifier| notifier.follow(&self.paths, &listing));
        self.next_look = Instant::now() + if is_news { SETTLE } else { POLL };
        let before: AHashMap<_, _> = self.latest.iter().map(|(path, found)| (path, found)).collect();
        for (path, found) in &mut listing {
            let was_heard = || self.notifier.as_ref().is_some_and(|notifier| notifier.has_writer(path));
            if matches!(found, Found::File(_))
                && before.get(path) != Some(&&*found)
                && lease::has_writer(path).unwrap_or_else(was_heard)
            {
                *found = Found::Unfinished;
            }
        }
        if listing != self.latest {
            (self.latest, self.resting_since) = (listing, Instant::now());
        }
    }
}
