//! Keeps the Services in the state and data directories fit for the next start, whenever that comes.
//!
//! A checkpoint of all the Services is saved in the background. What has changed since, but for endpoints, is written
//! as amendments before it takes effect.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_dataplane::spec::PolicySpec;
use causeway_runtime::heap;
use causeway_runtime::state::{Document, StateDir, StateError};
use futures::FutureExt;
use tokio::task::JoinHandle;

use crate::gateway::notices::{Notices, Topic};
use crate::kernel::Frontends;
use crate::plan::Planner;

/// The next save starts no sooner than this many times as long as encoding and writing the `stateDir` copy took.
const SAVE_DUTY: u32 = 20;
const DATA_RETRY: Duration = Duration::from_secs(5);

/// The copy in `stateDir`, for a restart. The planner's amendments start from its checkpoint.
struct StateCopy {
    dir: Arc<StateDir>,
    /// The planner's revision that is in the checkpoint, or on its way there.
    revision: Option<u64>,
}

impl StateCopy {
    fn note_saved(&mut self, is_saved: bool, planner: &mut Planner) {
        self.revision = self.revision.filter(|_| is_saved).inspect(|&revision| planner.note_saved(revision));
    }
}

/// The copy in `dataDir`, for a boot and for a damaged state directory. A gateway runs without it, and keeps trying it.
pub(super) struct DataCopy {
    path: PathBuf,
    dir: Option<Arc<StateDir>>,
    /// Its checkpoint is older than the one that the planner's amendments start from. This is when to try a newer one.
    behind: Option<Instant>,
}

impl DataCopy {
    pub fn new(path: PathBuf) -> Self {
        Self { path, dir: None, behind: Some(Instant::now()) }
    }

    pub fn open(&mut self) -> Result<Arc<StateDir>, StateError> {
        let dir = self.dir.clone().map_or_else(|| StateDir::open_lasting(&self.path).map(Arc::new), Ok)?;
        Ok(self.dir.insert(dir).clone())
    }

    /// Takes whether it holds the planner's checkpoint, and says whether that is news.
    pub fn set_current(&mut self, is_current: bool) -> bool {
        let behind = (!is_current).then(|| Instant::now() + DATA_RETRY);
        std::mem::replace(&mut self.behind, behind).is_none() != is_current
    }

    /// Whether something has been deleted from it, or cut short, since the last call.
    fn take_damaged(&mut self) -> bool {
        let is_damaged = |dir: &Arc<StateDir>| dir.relock().unwrap_or(false) | !dir.take_damaged().is_empty();
        let is_damaged = self.dir.as_ref().is_some_and(is_damaged);
        self.behind = is_damaged.then(Instant::now).or(self.behind);
        is_damaged
    }

    /// A directory that cannot be opened is reported when the checkpoint is saved.
    fn write_amendments(&mut self, encoded: Option<&[u8]>) -> Result<(), StateError> {
        let encoded = encoded.filter(|_| self.behind.is_none());
        self.open().map_or(Ok(()), |dir| write_or_spoil(&dir, encoded))
    }
}

/// Unreadable amendments keep the next start from trusting the checkpoint beside them.
fn write_or_spoil(dir: &StateDir, amendments: Option<&[u8]>) -> Result<(), StateError> {
    let Some(encoded) = amendments else { return dir.spoil(Document::Amendments) };
    dir.write(Document::Amendments, encoded).inspect_err(|_| drop(dir.spoil(Document::Amendments)))
}

/// How a save went in each directory, and when the next may start.
struct Saved {
    in_state: Result<(), StateError>,
    in_data: Result<(), StateError>,
    rest_until: Instant,
}

pub(super) struct Store {
    state: StateCopy,
    pub data: DataCopy,
    /// The amendments must be written even if the planner's have not changed. An empty list is written too, because on a
    /// full disk an existing file can still be marked as untrustworthy, while a new one cannot be made.
    are_amendments_due: bool,
    running: Option<JoinHandle<Saved>>,
    rest_until: Instant,
    notices: Notices,
}

impl Store {
    pub fn new(state: Arc<StateDir>, data: DataCopy, notices: &Notices) -> Self {
        let (state, rest_until, notices) = (StateCopy { dir: state, revision: None }, Instant::now(), notices.clone());
        Self { state, data, are_amendments_due: true, running: None, rest_until, notices }
    }

    pub fn write_amendments(&mut self, planner: &mut Planner) {
        if planner.take_amended() | std::mem::take(&mut self.are_amendments_due) {
            let encoded = planner.amendments().map(|amendments| amendments.encode());
            let outcomes =
                [write_or_spoil(&self.state.dir, encoded.as_deref()), self.data.write_amendments(encoded.as_deref())];
            self.notices.set(Topic::Amendments, outcomes.into_iter().filter_map(Result::err));
        }
    }

    pub fn save_in_background(&mut self, planner: &mut Planner, policy: &PolicySpec) {
        if let Some(running) = &mut self.running {
            let Some(finished) = running.now_or_never() else { return };
            self.running = None;
            if let Ok(saved) = finished {
                self.rest_until = saved.rest_until;
                self.note_saved(saved, planner);
            }
        }
        let now = Instant::now();
        let is_due = self.state.revision != Some(planner.revision()) || self.data.behind.is_some_and(|at| at <= now);
        if is_due && self.rest_until <= now {
            self.running = Some(tokio::task::spawn_blocking(self.prepare_save(planner, policy, true)));
        }
    }

    pub async fn finish_saving(&mut self) {
        if let Some(running) = self.running.take() {
            running.await.ok();
        }
    }

    /// No save may be running. This one does not wait for the disk. Should the power fail, a torn copy is refused whole.
    pub fn save_now(&mut self, planner: &mut Planner, policy: &PolicySpec) {
        let saved = self.prepare_save(planner, policy, false)();
        self.note_saved(saved, planner);
        self.write_amendments(planner);
    }

    /// Takes a checkpoint, and gives the work of saving it, which any thread may do.
    fn prepare_save(&mut self, planner: &Planner, policy: &PolicySpec, syncs: bool) -> impl FnOnce() -> Saved + use<> {
        self.state.revision = Some(planner.revision());
        let (checkpoint, state, data) = (planner.checkpoint(), self.state.dir.clone(), self.data.open());
        let (policy, services) = (policy.clone(), Vec::from_iter(planner.specs().cloned()));
        move || {
            let (started, encoded) = (Instant::now(), checkpoint.encode());
            let in_state = state.write(Document::Services, &encoded);
            let rest_until = started + started.elapsed() * SAVE_DUTY;
            let frontends = Frontends::new(&policy, services.iter().map(Arc::as_ref));
            let in_data = data.and_then(|dir| {
                let write = if syncs { StateDir::write_synced } else { StateDir::write };
                write(&dir, Document::Frontends, &serde_json::to_vec(&frontends).expect("plain data always encodes"))?;
                write(&dir, Document::Services, &encoded)
            });
            drop((encoded, frontends, services));
            // Every change of Services ends with a save, which leaves the most free memory behind.
            heap::trim();
            Saved { in_state, in_data, rest_until }
        }
    }

    fn note_saved(&mut self, Saved { in_state, in_data, .. }: Saved, planner: &mut Planner) {
        self.state.note_saved(in_state.is_ok(), planner);
        self.are_amendments_due |= self.data.set_current(in_data.is_ok());
        self.notices.set(Topic::Services, [in_state, in_data].into_iter().filter_map(Result::err));
    }

    /// `damaged` are the state directory's documents that are no longer as they were left.
    ///
    /// Says whether anything in the data directory is damaged.
    pub fn mend(&mut self, damaged: &[Document]) -> bool {
        let is_data_damaged = self.data.take_damaged();
        self.state.revision.take_if(|_| is_data_damaged || damaged.contains(&Document::Services));
        self.are_amendments_due |=
            is_data_damaged || damaged.contains(&Document::Amendments) || self.notices.has(Topic::Amendments);
        is_data_damaged
    }
}
