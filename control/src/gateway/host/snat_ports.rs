//! Keeps the host's sockets off `snat.ports`, and off the ports that flows still have from an earlier range.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::gateway::datapath::Datapath;
use crate::kernel::{Kernel, KernelError};

/// Each search reads the whole flow table.
const BETWEEN_SEARCHES: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct SnatPorts {
    /// The ports outside `snat.ports` that flows may be using.
    leftover: BTreeSet<u16>,
    searched_at: Option<Instant>,
}

impl SnatPorts {
    /// At the start: leaves what the last run reserved outside today's range. With nothing there, no search is needed.
    pub fn inherit(&mut self, kernel: &Kernel, config: &Config) -> Result<(), KernelError> {
        let reserved = kernel.ports_reserved_by_us(&config.state_dir)?;
        self.leave(reserved.into_iter().filter(|port| !config.snat.ports.contains(port)));
        Ok(())
    }

    /// All of a range that is being left counts as in use, until the next search.
    pub fn leave(&mut self, ports: impl IntoIterator<Item = u16>) {
        self.leftover.extend(ports);
        self.searched_at = None;
    }

    /// Finds which leftover ports are still in use, and says whether a search was due. The workers must give out only
    /// today's range by now.
    pub fn search(&mut self, config: &Config, datapath: &Datapath) -> bool {
        let is_due = !self.leftover.is_empty() && self.searched_at.is_none_or(|at| at.elapsed() >= BETWEEN_SEARCHES);
        if is_due {
            (self.leftover, self.searched_at) = (datapath.snat_ports_outside(&config.snat.ports), Some(Instant::now()));
        }
        is_due
    }

    /// Reserves `range` and the leftover ports.
    pub fn reserve(&self, kernel: &Kernel, config: &Config, range: &RangeInclusive<u16>) -> Result<(), KernelError> {
        kernel.reserve_ports(range.clone(), &self.leftover, &config.state_dir)
    }
}
