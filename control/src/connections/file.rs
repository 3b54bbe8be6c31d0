//! Writes records as lines of JSON, on a thread of its own, since a disk or a reader may stall for ever.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::patience::Patience;
use super::record::Record;
use crate::config::ConnectionLogConfig;

/// The bytes that may wait, besides as many that are being written.
const BACKLOG: usize = 8 << 20;
const RETRY: Duration = Duration::from_millis(250);
/// How long the last lines may take to be written.
const CLOSING: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Outbox {
    lines: Vec<u8>,
    is_closed: bool,
    failure: Option<String>,
}

#[derive(Default)]
struct Shared {
    outbox: Mutex<Outbox>,
    has_news: Condvar,
    has_room: Condvar,
}

pub(super) struct FileSink {
    shared: Arc<Shared>,
    writer: JoinHandle<()>,
    patience: Patience,
    /// The records that are lost, and that no line has told of yet.
    untold: u64,
}

impl FileSink {
    pub fn new(path: PathBuf, patience: Patience) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let writers = shared.clone();
        let writer = thread::Builder::new().name("log-file".into()).spawn(move || write_lines(&path, &writers))?;
        Ok(Self { shared, writer, patience, untold: 0 })
    }

    pub fn note_lost(&mut self, records: u64) {
        self.untold += records;
    }

    /// Says whether there was room for it.
    pub fn put(&mut self, record: &Record<'_>) -> bool {
        let (mut outbox, is_full) = (self.shared.outbox.lock(), |outbox: &mut Outbox| outbox.lines.len() >= BACKLOG);
        if is_full(&mut outbox) {
            self.shared.has_news.notify_one();
            self.patience.spend(|left| _ = self.shared.has_room.wait_while_for(&mut outbox, is_full, left));
        }
        if is_full(&mut outbox) {
            self.untold += 1;
            return false;
        }
        let lost = Some(std::mem::take(&mut self.untold)).filter(|&lost| lost > 0);
        serde_json::to_writer(&mut outbox.lines, &Record { lost, ..*record }).expect("plain data always encodes");
        outbox.lines.push(b'\n');
        true
    }

    pub fn flush(&self) {
        if !self.shared.outbox.lock().lines.is_empty() {
            self.shared.has_news.notify_one();
        }
    }

    pub fn failure(&self) -> Option<String> {
        self.shared.outbox.lock().failure.clone()
    }
}

impl Drop for FileSink {
    fn drop(&mut self) {
        self.shared.outbox.lock().is_closed = true;
        self.shared.has_news.notify_one();
        let since = Instant::now();
        while !self.writer.is_finished() && since.elapsed() < CLOSING {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Lines that cannot be written are kept, so a full disk tears none.
fn write_lines(path: &Path, Shared { outbox, has_news, has_room }: &Shared) {
    let (mut file, mut lines) = (None, Vec::new());
    loop {
        let outcome = follow(path, &mut file).and_then(|mut file| {
            while !lines.is_empty() {
                lines.drain(..file.write(&lines)?);
            }
            Ok(())
        });
        let mut outbox = outbox.lock();
        outbox.failure = outcome.err().map(|error| format!("{}: {error}", path.display()));
        if outbox.is_closed && (outbox.failure.is_some() || outbox.lines.is_empty()) {
            return;
        }
        if outbox.failure.is_some() {
            drop(outbox);
            thread::sleep(RETRY);
            continue;
        }
        has_news.wait_while(&mut outbox, |outbox| outbox.lines.is_empty() && !outbox.is_closed);
        std::mem::swap(&mut lines, &mut outbox.lines);
        has_room.notify_one();
    }
}

/// The file that has this name now, which after a rotation is another.
fn follow<'a>(path: &Path, open: &'a mut Option<File>) -> io::Result<&'a File> {
    let identity = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|it| (it.dev(), it.ino()));
    let file = match open.take() {
        _ if path == Path::new(ConnectionLogConfig::STANDARD_OUTPUT) => {
            io::stdout().as_fd().try_clone_to_owned()?.into()
        }
        Some(file) if identity(file.metadata()) == identity(fs::metadata(path)) => file,
        _ => {
            DirBuilder::new().recursive(true).mode(0o750).create(path.parent().unwrap_or(path))?;
            OpenOptions::new().append(true).create(true).mode(0o640).open(path)?
        }
    };
    Ok(open.insert(file))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::time::SystemTime;

    use causeway_dataplane::spec::Protocol;
    use causeway_lab::eventually;
    use nix::sys::stat::Mode;

    use super::*;
    use crate::connections::record::{Kind, Parties};

    #[test]
    fn a_burst_of_twice_the_backlog_waits_for_a_reader_that_is_late() {
        const LINES: usize = 32;
        let dir = tempfile::tempdir().unwrap();
        let pipe = dir.path().join("pipe");
        nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
        let mut sink = FileSink::new(pipe.clone(), Patience::new(Duration::from_secs(60))).unwrap();
        let shared = sink.shared.clone();
        let burst = thread::spawn(move || {
            let parties = Parties { zones: vec!["z".repeat(2 * BACKLOG / LINES)], ..Parties::default() };
            let ends = ["192.0.2.1:80".parse().unwrap(); 2];
            let record = Record::new(Kind::Close, SystemTime::now(), Protocol::Udp, ends, &parties);
            (0..LINES).filter(|_| sink.put(&record)).count()
        });
        // A notice reaches a thread only if one is waiting for room.
        eventually("the backlog is full", || shared.has_room.notify_one() || burst.is_finished());
        let read = BufReader::new(File::open(pipe).unwrap()).lines().count();
        assert_eq!((burst.join().unwrap(), read), (LINES, LINES));
    }
}
