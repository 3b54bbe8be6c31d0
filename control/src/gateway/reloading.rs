//! The config in force: when its file is read again, and what is said while that is refused.

use std::error::Error;
use std::path::{Path, PathBuf};

use tokio::signal::unix::Signal;

use super::error::GatewayError;
use crate::cluster::{FileWatcher, UNFINISHED, manifests};
use crate::config::Config;

pub(super) struct LiveConfig {
    in_force: Config,
    path: PathBuf,
    file: FileWatcher,
    hang_up: Signal,
    /// Why the file's present content is not in force.
    error: Option<String>,
    /// Nobody asked for the next reload, so the same refusal is not logged again.
    is_retrying: bool,
    restart_needed: Vec<&'static str>,
}

impl LiveConfig {
    pub fn new(path: &Path, in_force: Config, hang_up: Signal) -> Self {
        let mut file = FileWatcher::new(vec![path.to_owned()]);
        // A start takes the file as it is, and says that more may come.
        if file.is_unfinished() {
            file.report_again();
        }
        Self { in_force, path: path.into(), file, hang_up, error: None, is_retrying: false, restart_needed: Vec::new() }
    }

    pub fn get(&self) -> &Config {
        &self.in_force
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn error(&self) -> Option<String> {
        self.error.clone()
    }

    /// The keys whose new value takes effect only at the next start.
    pub fn restart_needed(&self) -> &[&'static str] {
        &self.restart_needed
    }

    /// Returns when the file should be read again. Safe to cancel.
    pub async fn changed(&mut self) {
        loop {
            tokio::select! {
                _ = self.hang_up.recv() => self.file.report_again(),
                () = self.file.changed() => return,
            }
        }
    }

    /// The cause of a refusal may lie outside the file, as with a missing folder or a full disk.
    pub fn retry(&mut self) {
        if self.error.is_some() {
            self.is_retrying = true;
            self.file.report_again();
        }
    }

    /// Reads the file, and gives the config if a new one is in force. One that is bad, or fails `check`, is refused whole.
    pub fn reload(&mut self, check: impl FnOnce(&Config) -> Result<(), GatewayError>) -> Option<&Config> {
        let (is_retrying, last_error) = (std::mem::take(&mut self.is_retrying), self.error.take());
        if self.file.is_unfinished() {
            let wait = self.error.insert(format!("{}: {UNFINISHED}", self.path.display()));
            if last_error.as_ref() != Some(wait) {
                tracing::warn!("{wait}");
            }
            return None;
        }
        let load = || -> Result<Config, Box<dyn Error>> {
            let config = Config::load(&self.path)?;
            manifests::check_paths(&config.manifests)?;
            check(&config)?;
            Ok(config)
        };
        match load() {
            Ok(config) => {
                self.restart_needed = config.keys_needing_restart(&self.in_force);
                self.in_force = config.reloaded_over(&self.in_force);
                Some(&self.in_force)
            }
            Err(error) => {
                self.error = Some(error.to_string());
                if !is_retrying || self.error != last_error {
                    tracing::error!("{error}; the config is refused, and the old one stays");
                }
                None
            }
        }
    }

    /// Call it once a reloaded config has taken effect.
    pub fn log_reloaded(&self) {
        match self.restart_needed() {
            [] => tracing::info!("the config is reloaded"),
            keys => tracing::warn!("the config is reloaded, but for what needs a restart: {}", keys.join(", ")),
        }
    }
}
