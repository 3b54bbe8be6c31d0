//! The control plane's tasks on a thread of their own, so that a test can be plain blocking code.

use std::path::Path;
use std::thread::{self, JoinHandle};

use causeway_control::cluster::{ApiStatus, Sources, Update};
use causeway_control::config::Config;
use causeway_control::plan::Planner;
use causeway_lab::{Netns, eventually};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, oneshot};

pub struct Runtime {
    pub handle: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Runtime {
    pub fn start() -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let (stop, stopped) = oneshot::channel();
        let handle = runtime.handle().clone();
        let thread = thread::spawn(move || drop(runtime.block_on(stopped)));
        Self { handle, running: Some((stop, thread)) }
    }

    pub fn start_in(host: &Netns) -> Self {
        host.enter(Self::start)
    }

    /// Runs `work` where it can spawn tasks.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _guard = self.handle.enter();
        work()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().unwrap();
        }
    }
}

pub fn config(keys: &str) -> Config {
    Config::parse(&format!("interfaces: [{{name: lan, scheme: internal}}]\n{keys}"), Path::new("/c.yaml")).unwrap()
}

/// Sources that feed a planner.
pub struct Gateway {
    pub sources: Sources,
    pub planner: Planner,
    updates: mpsc::Receiver<Update>,
    _runtime: Runtime,
}

impl Gateway {
    pub fn start(runtime: Runtime, keys: &str) -> Self {
        let config = config(keys);
        let (sender, updates) = mpsc::channel(1024);
        let sources = runtime.enter(|| Sources::spawn(&config, sender));
        Self { sources, planner: Planner::new(&config), updates, _runtime: runtime }
    }

    pub fn catch_up(&mut self) {
        while let Ok(update) = self.updates.try_recv() {
            self.planner.apply(update);
        }
        self.planner.take_changes();
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        eventually(what, || {
            self.catch_up();
            holds(self)
        });
    }

    /// The names of the Services that are served.
    pub fn served(&self) -> String {
        let served = self.planner.services().into_iter().filter(|service| service.spec.is_some());
        served.map(|service| service.name.name).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn until_serving(&mut self, names: &str) {
        self.until(&format!("it serves {names:?}"), |gateway| gateway.planner.is_synced() && gateway.served() == names);
    }

    pub fn api_status(&self) -> ApiStatus {
        self.sources.status().api.unwrap()
    }

    #[track_caller]
    pub fn until_error(&mut self, part: &str) {
        self.until(&format!("it reports {part:?}"), |g| g.api_status().last_error.is_some_and(|e| e.contains(part)));
    }
}
