//! A yes or no that outlasts a restart, as a file in the state directory that is there or is not.

use std::sync::Arc;

use causeway_runtime::state::{Document, StateDir};

use super::notices::{Notices, Topic};

/// Its value holds whether or not it can be stored. A failure to store it stands under `topic` until it is mended.
pub(super) struct Flag {
    is_set: bool,
    state: Arc<StateDir>,
    document: Document,
    topic: Topic,
    notices: Notices,
}

impl Flag {
    pub fn read(state: &Arc<StateDir>, document: Document, topic: Topic, notices: &Notices) -> Self {
        let stored = state.read(document).map_err(|rejected| notices.add(Topic::SetAside, rejected));
        Self { is_set: matches!(stored, Ok(Some(_))), state: state.clone(), document, topic, notices: notices.clone() }
    }

    pub fn is_set(&self) -> bool {
        self.is_set
    }

    /// Says whether that changed it.
    pub fn set(&mut self, is_set: bool) -> bool {
        let is_changed = std::mem::replace(&mut self.is_set, is_set) != is_set;
        if is_changed || self.notices.has(self.topic) {
            self.store();
        }
        is_changed
    }

    /// Stores it again if its file is among the `damaged`, or could not be stored last time.
    pub fn mend(&self, damaged: &[Document]) {
        if damaged.contains(&self.document) || self.notices.has(self.topic) {
            self.store();
        }
    }

    fn store(&self) {
        let stored = if self.is_set { self.state.write(self.document, &[]) } else { self.state.delete(self.document) };
        let name = self.document.name();
        let explain = |error| format!("the change to `{name}` is not stored, so a restart would undo it: {error}");
        self.notices.set(self.topic, stored.err().map(explain));
    }
}
