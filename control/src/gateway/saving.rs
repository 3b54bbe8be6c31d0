//! Keeps the state directory fit for the next start, whenever that comes.
//!
//! All the Services are saved in the background. What has changed since, but for endpoints, is stored before it takes
//! effect, so that no kill can undo a refusal.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use causeway_runtime::heap;
use causeway_runtime::state::{Document, StateError};
use futures::FutureExt;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::{Gateway, Topic};
use crate::api::{Call, SOCKET_NAME, Server};

/// Saving the Services takes at most one part in this many of one core.
const SAVE_DUTY: u32 = 20;
const SOCKET_CHECK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Saving {
    /// The planner's revision that is in the file, or on its way there.
    revision: Option<u64>,
    /// Gives the outcome, and when the next may start.
    running: Option<JoinHandle<(Result<(), StateError>, Instant)>>,
    next: Option<Instant>,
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

impl Gateway {
    /// Call it before the planner's changes take effect.
    pub(super) fn store_amendments(&mut self) {
        if !self.planner.take_amended() & std::mem::replace(&mut self.saving.has_amendments, true) {
            return;
        }
        let stored = match self.planner.amendments() {
            Some(amendments) => self.state.write(Document::Amendments, &amendments.encode()),
            None => self.state.spoil(Document::Amendments),
        };
        // Unreadable amendments keep the next start from trusting the older Services.
        let stored = stored.inspect_err(|_| drop(self.state.spoil(Document::Amendments)));
        self.notices.set(Topic::Amendments, stored.err());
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
            && saving.revision != revision
            && saving.next.is_none_or(|next| next <= Instant::now())
        {
            saving.revision = revision;
            let (snapshot, state) = (self.planner.snapshot(), self.state.clone());
            saving.running = Some(tokio::task::spawn_blocking(move || {
                let started = Instant::now();
                let saved = state.write(Document::Services, &snapshot.encode());
                // Every change of Services ends here, and leaves the most behind.
                heap::trim();
                (saved, started + started.elapsed() * SAVE_DUTY)
            }));
        }
    }

    /// No save may be running.
    pub(super) fn save_services_now(&mut self) {
        self.saving.revision = Some(self.planner.revision());
        self.note_saved(self.state.write(Document::Services, &self.planner.snapshot().encode()));
        self.store_amendments();
        heap::trim();
    }

    fn note_saved(&mut self, saved: Result<(), StateError>) {
        self.saving.revision.take_if(|_| saved.is_err());
        self.saving.revision.inspect(|&revision| self.planner.note_saved(revision));
        self.notices.set(Topic::Services, saved.err());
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
                Document::Services => self.saving.revision = None,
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
