//! The connection log: a thread that reads the flow table's events, and never holds up a worker.
//!
//! `recorder` makes a `record` of each event that needs one, and `sinks` gives it to the `file` and to `ipfix`. Each
//! waits for room as long as its `patience` allows.

mod file;
mod ipfix;
mod patience;
mod record;
mod recorder;
mod sinks;

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use causeway_dataplane::{Events, FlowTable, Tables};
use causeway_runtime::{Tallies, worker};
use parking_lot::{Mutex, MutexGuard};

use self::recorder::Recorder;
use self::sinks::Sinks;
use crate::api::LogStatus;
use crate::config::ConnectionLogConfig;

/// The events that may wait.
const BACKLOG: usize = 1 << 16;
/// The events that are taken with one look at the clock and the tables.
const BATCH: usize = 1024;
const PAUSE: Duration = Duration::from_millis(10);

/// The log's state. Whoever holds its lock takes the flow table's events: usually the log's thread, and the control thread
/// when it must catch up first.
pub struct Desk {
    recorder: Recorder,
    table: Arc<FlowTable>,
    /// How many of the events that were lost have been counted.
    counted: u64,
    status: Arc<Mutex<LogStatus>>,
    is_closing: bool,
}

impl Desk {
    /// Says whether more may be waiting.
    fn take_some(&mut self, tables: &Tables) -> bool {
        let (events, tick, now) = (self.table.events(BACKLOG), worker::now(), SystemTime::now());
        let taken =
            std::iter::from_fn(|| events.take(tick)).take(BATCH).map(|it| self.recorder.take(tables, &it, now)).count();
        let refusals = std::iter::from_fn(|| events.take_refusal()).take(BATCH);
        let refused = refusals.map(|it| self.recorder.refuse(tables, &it, now)).count();
        let lost = events.lost();
        self.recorder.sinks.note_lost(lost - std::mem::replace(&mut self.counted, lost));
        self.recorder.sinks.flush();
        *self.status.lock() = self.recorder.sinks.status();
        taken == BATCH || refused == BATCH
    }

    fn events(&self) -> &Events {
        self.table.events(BACKLOG)
    }

    /// Logs all that has happened so far, with the names that these tables have.
    pub fn catch_up(&mut self, tables: &Tables) {
        (0..=self.events().backlog() / BATCH).for_each(|_| _ = self.take_some(tables));
        while self.recorder.survey(tables, SystemTime::now()) {}
    }
}

pub struct ConnectionLog {
    desk: Arc<Mutex<Desk>>,
    /// As of the last batch. It is apart from the desk, whose holder may be waiting for a sink.
    status: Arc<Mutex<LogStatus>>,
    table: Arc<FlowTable>,
    thread: Option<JoinHandle<()>>,
}

impl ConnectionLog {
    /// It `continues` the last run's log if the tallies do.
    pub fn start(
        config: &ConnectionLogConfig,
        table: Arc<FlowTable>,
        (tallies, continues): (Arc<Tallies>, bool),
        tables: Arc<ArcSwap<Tables>>,
    ) -> io::Result<Self> {
        let mut sinks = Sinks::default();
        sinks.set_config(config)?;
        let (counted, recorder) =
            (table.events(BACKLOG).lost(), Recorder::new(sinks, table.clone(), tallies, continues));
        let status = Arc::<Mutex<LogStatus>>::default();
        let desk = Desk { recorder, table: table.clone(), counted, status: status.clone(), is_closing: false };
        let desk = Arc::new(Mutex::new(desk));
        let shared = desk.clone();
        let thread = thread::Builder::new().name("connections".into()).spawn(move || run(&shared, &tables))?;
        Ok(Self { desk, status, table, thread: Some(thread) })
    }

    pub fn set_config(&self, config: &ConnectionLogConfig) -> io::Result<()> {
        self.desk.lock().recorder.sinks.set_config(config)
    }

    /// Keeps the log's thread from taking events.
    pub fn hold(&self) -> MutexGuard<'_, Desk> {
        self.desk.lock()
    }

    /// Call it between the steps of what may end many flows, so that none of their records is lost.
    pub fn keep_up(&self, tables: &Tables) {
        if self.table.has_events_piling_up() {
            self.hold().catch_up(tables);
        }
    }

    pub fn status(&self) -> LogStatus {
        self.status.lock().clone()
    }
}

/// Writes what is waiting.
impl Drop for ConnectionLog {
    fn drop(&mut self) {
        self.desk.lock().is_closing = true;
        self.thread.take().inspect(|thread| thread.thread().unpark()).map(JoinHandle::join);
        self.table.stop_events();
    }
}

fn run(desk: &Mutex<Desk>, tables: &ArcSwap<Tables>) {
    loop {
        let mut desk = desk.lock();
        if desk.is_closing {
            desk.catch_up(&tables.load());
            return desk.recorder.sinks.flush();
        }
        let is_behind = desk.take_some(&tables.load()) || desk.recorder.survey(&tables.load(), SystemTime::now());
        MutexGuard::unlock_fair(desk);
        if !is_behind {
            thread::park_timeout(PAUSE);
        }
    }
}
