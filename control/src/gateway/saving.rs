//! Keeps the state and data directories fit for the next start, whenever that comes.
//!
//! All the Services are saved in the background. What has changed since, but for endpoints, is stored before it takes
//! effect, so that no kill can undo a refusal.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_runtime::heap;
use causeway_runtime::state::{Document, StateDir, StateError};
use futures::FutureExt;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::{Gateway, Topic, data_dir};
use crate::api::{Call, SOCKET_NAME, Server};
use crate::kernel::Frontends;

/// Saving the Services takes at most one part in this many of one core.
const SAVE_DUTY: u32 = 20;
const DATA_RETRY: Duration = Duration::from_secs(5);
const SOCKET_CHECK: Duration = Duration::from_millis(500);

/// In the state directory, and in the data directory.
type Saved = [Result<(), StateError>; 2];

#[derive(Default)]
pub(super) struct Saving {
    /// The planner's revision that is in the file, or on its way there.
    revision: Option<u64>,
    /// Gives the outcome, and when the next may start.
    running: Option<JoinHandle<(Saved, Instant)>>,
    next: Option<Instant>,
    /// When the data directory, which failed, is worth a save for its own sake.
    data_retry: Option<Instant>,
    /// The file is in place, if only with an empty list, so that it can be spoilt when nothing can be made.
    has_amendments: bool,
}

/// Serves the control socket, and makes it again whenever somebody deletes it.
pub(super) async fn serve_control_socket(mut server: Server, state_dir: PathBuf, calls: mpsc::Sender<Call>) {
    let path = state_dir.join(SOCKET_NAME);
    loop {
        let deleted = async {
            while path.exists() {
                tokio::time::sleep(SOCKET_CHECK).await;
            }
        };
        tokio::select! {
            () = server.run(calls.clone()) => return,
            () = deleted => {}
        }
        server = loop {
            match Server::bind(&state_dir) {
                Ok(server) => break server,
                Err(_) => tokio::time::sleep(SOCKET_CHECK).await,
            }
        };
        tracing::warn!("{} was removed, and has been made again", path.display());
    }
}

/// Unreadable amendments keep the next start from trusting the older Services.
fn store_or_spoil(dir: &StateDir, encoded: Option<&[u8]>) -> Result<(), StateError> {
    match encoded {
        Some(encoded) => {
            dir.write(Document::Amendments, encoded).inspect_err(|_| drop(dir.spoil(Document::Amendments)))
        }
        None => dir.spoil(Document::Amendments),
    }
}

impl Gateway {
    /// Call it before the planner's changes take effect.
    pub(super) fn store_amendments(&mut self) {
        if !self.planner.take_amended() & std::mem::replace(&mut self.saving.has_amendments, true) {
            return;
        }
        let encoded = self.planner.amendments().map(|amendments| amendments.encode());
        let in_state = store_or_spoil(&self.state, encoded.as_deref());
        let copy = encoded.as_deref().filter(|_| !self.data.is_behind);
        // A data directory that cannot be opened is reported when the Services are saved.
        let in_data = self.data.open().map_or(Ok(()), |dir| store_or_spoil(&dir, copy));
        self.notices.set(Topic::Amendments, [in_state, in_data].into_iter().filter_map(Result::err));
    }

    pub(super) fn save_services(&mut self) {
        if let Some(running) = &mut self.saving.running {
            let Some(finished) = running.now_or_never() else { return };
            self.saving.running = None;
            if let Ok((saved, next)) = finished {
                self.saving.next = Some(next);
                self.note_saved(saved);
            }
        }
        let (revision, saving) = (Some(self.planner.revision()), &mut self.saving);
        if self.upkeep.announced_ready
            && (saving.revision != revision || saving.data_retry.is_some_and(|at| at <= Instant::now()))
            && saving.next.is_none_or(|next| next <= Instant::now())
        {
            saving.revision = revision;
            let (snapshot, state, data) = (self.planner.snapshot(), self.state.clone(), self.data.open());
            let (policy, services) = (self.policy.clone(), Vec::from_iter(self.builder.services().cloned()));
            saving.running = Some(tokio::task::spawn_blocking(move || {
                let (started, encoded) = (Instant::now(), snapshot.encode());
                let in_state = state.write(Document::Services, &encoded);
                let next = started + started.elapsed() * SAVE_DUTY;
                let frontends = Frontends::new(&policy, services.iter().map(Arc::as_ref));
                let in_data = data
                    .and_then(|dir| data_dir::write(&dir, &encoded, &frontends).and_then(|()| data_dir::sync(&dir)));
                drop((encoded, frontends, services));
                // Every change of Services ends here, and leaves the most behind.
                heap::trim();
                ([in_state, in_data], next)
            }));
        }
    }

    /// No save may be running.
    pub(super) fn save_services_now(&mut self) {
        self.saving.revision = Some(self.planner.revision());
        let encoded = self.planner.snapshot().encode();
        // This one does not wait for the disk. Should the power fail, a torn copy is refused whole.
        let frontends = Frontends::new(&self.policy, self.builder.services().map(Arc::as_ref));
        let in_data = self.data.open().and_then(|dir| data_dir::write(&dir, &encoded, &frontends));
        self.note_saved([self.state.write(Document::Services, &encoded), in_data]);
        drop((encoded, frontends));
        self.store_amendments();
        heap::trim();
    }

    fn note_saved(&mut self, [in_state, in_data]: Saved) {
        self.saving.revision.filter(|_| in_state.is_ok()).inspect(|&revision| self.planner.note_saved(revision));
        self.saving.revision.take_if(|_| in_state.is_err());
        self.saving.data_retry = in_data.is_err().then(|| Instant::now() + DATA_RETRY);
        self.saving.has_amendments &= std::mem::replace(&mut self.data.is_behind, in_data.is_err()) == in_data.is_err();
        self.notices.set(Topic::Services, [in_state, in_data].into_iter().filter_map(Result::err));
    }

    pub(super) async fn save_before_exit(&mut self) {
        if let Some(running) = self.saving.running.take() {
            running.await.ok();
        }
        self.mend_state_dir();
        if self.upkeep.announced_ready {
            self.save_services_now();
        }
    }

    /// Puts back whatever has been deleted from the state directory, or cut short there.
    pub(super) fn mend_state_dir(&mut self) {
        self.saving.has_amendments &= self.notices.lines(|topic| topic == Topic::Amendments).next().is_none();
        self.notices.set(Topic::FlowFile, self.flows.check_length().err());
        if self.data.is_damaged() {
            (self.saving.revision, self.saving.has_amendments, self.data.is_behind) = (None, false, true);
        }
        let mended = self.mend_files();
        self.notices.set(Topic::StateDir, mended.err());
    }

    fn mend_files(&mut self) -> Result<(), StateError> {
        let path = self.state.path().to_owned();
        let mut note = |path: PathBuf| {
            self.links.note_repair(format!("{} was removed or damaged, and is being made again", path.display()));
        };
        if self.state.relock()? {
            note(path.clone());
        }
        for document in self.state.take_damaged() {
            note(path.join(document.name()));
            match document {
                Document::Services | Document::Frontends => self.saving.revision = None,
                Document::Amendments => self.saving.has_amendments = false,
                Document::Drain | Document::Leading => self.state.write(document, &[])?,
            }
        }
        if let Some(path) = self.flows.put_back(&self.state, &self.workers)? {
            note(path);
        }
        Ok(())
    }
}
