//! The log, which a thread of its own writes, so that a reader that stalls holds nothing else up.

use std::io::{self, IsTerminal};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use causeway_control::config::{LogConfig, LogFormat};
use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Lines that may wait for the reader. Further ones are dropped.
const BACKLOG: usize = 8192;
/// How long a process that is ending waits for the reader.
pub const PATIENCE: Duration = Duration::from_secs(1);

pub struct Log {
    lost: ErrorCounter,
    writer: WorkerGuard,
}

impl Log {
    pub fn start(config: LogConfig) -> Self {
        let (queue, writer) =
            NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).thread_name("log").finish(io::stderr());
        let lost = queue.error_counter();
        // The libraries' complaints repeat what the gateway says in its own words.
        let others = if config.level == Level::TRACE { LevelFilter::DEBUG } else { LevelFilter::OFF };
        let filter = Targets::new().with_target("causeway", config.level).with_default(others);
        let layer = tracing_subscriber::fmt::layer().with_writer(queue).with_target(false).log_internal_errors(false);
        let registry = tracing_subscriber::registry().with(filter);
        match config.format {
            LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
            LogFormat::Text => {
                let colour =
                    io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
                registry.with(layer.with_ansi(colour)).init();
            }
        }
        Self { lost, writer }
    }

    pub fn lines_lost(&self) -> u64 {
        self.lost.dropped_lines() as u64
    }

    /// Writes the lines that wait and then runs `last_words`, as far as the reader allows within [`PATIENCE`].
    pub fn finish(self, last_words: impl FnOnce() + Send + 'static) {
        let (done, finished) = mpsc::channel::<()>();
        // Even the guard may block: it complains of a full queue on standard output, which is often the same pipe.
        let flush = move || {
            drop(self.writer);
            last_words();
            drop(done);
        };
        if thread::Builder::new().spawn(flush).is_ok() {
            finished.recv_timeout(PATIENCE).ok();
        }
    }
}
