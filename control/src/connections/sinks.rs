//! Where records go, and how many have not got there.

use std::io;
use std::time::Duration;

use super::file::FileSink;
use super::ipfix::IpfixSink;
use super::patience::Patience;
use super::record::Record;
use crate::api::LogStatus;
use crate::config::ConnectionLogConfig;

const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Sinks {
    config: ConnectionLogConfig,
    file: Option<FileSink>,
    ipfix: Option<IpfixSink>,
    records: u64,
    lost: u64,
}

impl Sinks {
    /// One whose key is as it was stays as it is.
    pub fn set_config(&mut self, config: &ConnectionLogConfig) -> io::Result<()> {
        self.flush();
        if config.file != self.config.file {
            self.file = config.file.clone().map(|path| FileSink::new(path, Patience::new(PATIENCE))).transpose()?;
        }
        if config.ipfix != self.config.ipfix {
            self.ipfix = config.ipfix.map(|collector| IpfixSink::new(collector, Patience::new(PATIENCE)));
        }
        self.config = config.clone();
        Ok(())
    }

    pub fn put(&mut self, record: &Record<'_>) {
        self.records += 1;
        self.lost += self.file.as_mut().map_or(0, |file| u64::from(!file.put(record)));
        self.lost += self.ipfix.as_mut().map_or(0, |ipfix| ipfix.put(record));
    }

    /// Counts records that never came this far.
    pub fn note_lost(&mut self, records: u64) {
        self.lost += records;
        self.file.iter_mut().for_each(|file| file.note_lost(records));
        self.ipfix.iter_mut().for_each(|ipfix| ipfix.note_lost(records));
    }

    pub fn flush(&mut self) {
        self.file.iter().for_each(FileSink::flush);
        self.lost += self.ipfix.as_mut().map_or(0, IpfixSink::flush);
    }

    pub fn status(&self) -> LogStatus {
        let failures =
            [self.file.as_ref().and_then(FileSink::failure), self.ipfix.as_ref().and_then(IpfixSink::failure)];
        LogStatus { records: self.records, lost: self.lost, errors: failures.into_iter().flatten().collect() }
    }
}
