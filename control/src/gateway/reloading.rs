//! When the config is read again, and what is said while it is not in force.

use super::Gateway;
use crate::cluster::{FileWatcher, UNFINISHED};

impl Gateway {
    /// Call it when `config_file` has changed.
    pub(super) fn follow_config(&mut self, config_file: &FileWatcher) {
        if config_file.is_unfinished() {
            let wait = format!("{}: {UNFINISHED}", self.config_path.display());
            if self.reload_error.replace(wait.clone()).as_ref() != Some(&wait) {
                tracing::warn!("{wait}");
            }
        } else {
            self.reload();
        }
        self.upkeep.is_retrying_reload = false;
    }

    /// The cause of a refusal may lie outside the file, as with a missing folder or a full disk.
    pub(super) fn retry_reload(&mut self, config_file: &mut FileWatcher) {
        if self.reload_error.is_some() {
            self.upkeep.is_retrying_reload = true;
            config_file.report_again();
        }
    }

    pub(super) fn refuse_reload(&mut self, error: String) {
        if !self.upkeep.is_retrying_reload || self.reload_error.as_ref() != Some(&error) {
            tracing::error!("{error}; the config is refused, and the old one stays");
        }
        self.reload_error = Some(error);
    }
}
