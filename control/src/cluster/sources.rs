//! Runs the API watches and the manifest watcher, and keeps their status.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::manifests::{Reader, Reading};
use super::{Api, ApiError, Events, FileWatcher, Kind, Update};
use crate::config::{Config, ConfigError};

/// How the sources are doing. They log their own failures and recoveries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourcesStatus {
    /// `None` if only manifests are read.
    pub api: Option<ApiStatus>,
    /// Manifests whose last good content stands in for them.
    pub broken_files: Vec<ConfigError>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ApiStatus {
    /// Every watch is running.
    pub connected: bool,
    /// Why not; `None` once connected, or before the first answer.
    pub last_error: Option<String>,
    /// Failed lists and watches since the start.
    pub errors: u64,
    /// What the server's URL leads to, for `HostFacts::api_servers`.
    pub addresses: Vec<SocketAddr>,
}

#[derive(Default)]
struct State {
    /// The latest word from each watch that has had one.
    watches: BTreeMap<Kind, Option<String>>,
    errors: u64,
    addresses: Vec<SocketAddr>,
    broken_files: Vec<ConfigError>,
}

/// The running sources. Dropping this stops them.
pub struct Sources {
    api: Option<Api>,
    events: Events,
    manifests: watch::Sender<Vec<PathBuf>>,
    state: watch::Receiver<State>,
    _tasks: JoinSet<()>,
}

impl Sources {
    /// Needs a tokio runtime. Whatever fails is retried, and shows in the status meanwhile.
    pub fn spawn(config: &Config, updates: mpsc::Sender<Update>) -> Self {
        let api = Api::new(&config.api);
        let (state, state_receiver) = watch::channel(State::default());
        let (manifests, paths) = watch::channel(config.manifests.clone());
        let mut tasks = JoinSet::new();
        if let Some(api) = &api {
            for kind in Kind::ALL {
                let state = state.clone();
                let report = move |error: Option<&ApiError>| {
                    state.send_if_modified(|state| state.note(kind, error));
                };
                tasks.spawn(super::watch::follow(api.clone(), kind, updates.clone(), report));
            }
            let (mut addresses, state) = (api.addresses(), state.clone());
            // A watch may have found them already.
            addresses.mark_changed();
            tasks.spawn(async move {
                while addresses.changed().await.is_ok() {
                    state.send_modify(|state| state.addresses = addresses.borrow_and_update().clone());
                }
            });
        }
        tasks.spawn(follow_manifests(Reader::new(&config.api), paths, updates, state));
        let events = Events::spawn(api.clone(), &config.node_name);
        Self { api, events, manifests, state: state_receiver, _tasks: tasks }
    }

    /// Takes the `manifests` of a reloaded config, and reads them as soon as they are at rest.
    pub fn reconfigure(&self, config: &Config) {
        self.manifests.send_replace(config.manifests.clone());
    }

    pub fn status(&self) -> SourcesStatus {
        let state = self.state.borrow();
        let api = self.api.as_ref().map(|_| ApiStatus {
            connected: state.watches.values().filter(|error| error.is_none()).count() == Kind::ALL.len(),
            last_error: state.watches.values().flatten().next().cloned(),
            errors: state.errors,
            addresses: state.addresses.clone(),
        });
        SourcesStatus { api, broken_files: state.broken_files.clone() }
    }

    /// Returns when `status` may have changed. Safe to cancel.
    pub async fn status_changed(&mut self) {
        if self.state.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub fn api(&self) -> Option<&Api> {
        self.api.as_ref()
    }

    pub fn events(&self) -> &Events {
        &self.events
    }
}

impl State {
    /// Whether anything changed. An error that all the watches share is logged once.
    fn note(&mut self, kind: Kind, error: Option<&ApiError>) -> bool {
        let error = error.map(ApiError::to_string);
        if let Some(error) = &error {
            self.errors += 1;
            if !self.watches.values().flatten().any(|known| known == error) {
                tracing::warn!("watching {kind}s: {error}");
            }
        }
        let before = self.watches.insert(kind, error.clone());
        if matches!(before, Some(Some(_))) && self.watches.values().all(Option::is_none) {
            tracing::info!("the API server answers again");
        }
        error.is_some() || before != Some(None)
    }
}

async fn follow_manifests(
    mut reader: Reader,
    mut wanted: watch::Receiver<Vec<PathBuf>>,
    updates: mpsc::Sender<Update>,
    state: watch::Sender<State>,
) {
    let mut warned = Vec::new();
    let mut watcher = FileWatcher::new(wanted.borrow_and_update().clone());
    loop {
        let listing = watcher.listing().clone();
        let read = tokio::task::spawn_blocking(move || (reader.read(listing), reader));
        let Ok((Reading { manifests, broken: errors, warnings }, returned)) = read.await else { return };
        reader = returned;
        for warning in warnings.iter().filter(|warning| !warned.contains(*warning)) {
            tracing::warn!("{warning}");
        }
        warned = warnings;
        state.send_if_modified(|state| {
            for error in errors.iter().filter(|error| !state.broken_files.contains(error)) {
                tracing::warn!("{error} (its last good content stays in force)");
            }
            std::mem::replace(&mut state.broken_files, errors) != state.broken_files
        });
        if updates.send(Update::Manifests(manifests)).await.is_err() {
            return;
        }
        loop {
            tokio::select! {
                () = watcher.changed() => break,
                reloaded = wanted.changed() => match reloaded {
                    Ok(()) => watcher.set_paths(wanted.borrow_and_update().clone()),
                    Err(_) => return,
                },
            }
        }
    }
}
