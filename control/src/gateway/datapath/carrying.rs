//! Keeps the programs' view of the tables, and the flows' shortcuts, in step with what is published.
//!
//! A changed stamp stops the programs as it stops the workers' fast way. The shortcuts are then renewed where that
//! needs no packet, so that a silent flow needs no worker either: the first at once, and the others within a sweep.

use std::ops::Range;

use causeway_dataplane::{FlowTable, Readiness, Tables, TablesBuilder};
use causeway_runtime::pins::Pins;
use causeway_runtime::state::StateDir;
use causeway_runtime::steering::KernelPath;
use causeway_runtime::worker;

use super::SWEEP_TICKS;
use crate::config::{Attach, Config};
use crate::gateway::notices::{Notices, Topic};

/// The records whose shortcuts are renewed with each change, in a few milliseconds. The others have theirs renewed by their
/// next packet, or by the next sweep.
const RENEWED_AT_ONCE: usize = 1 << 14;
const ALL: Range<usize> = 0..usize::MAX;

/// Whether the programs are to carry open flows. If they cannot though they should, it says why.
pub(super) fn is_wanted(config: &Config, state: &StateDir, notices: &Notices) -> bool {
    // Where the workers carry everything anyway, the records are better off on the huge pages of a file.
    if !config.kernel_path || config.interfaces.iter().all(|it| matches!(it.attach, Attach::ZeroCopy | Attach::Dpdk)) {
        return false;
    }
    let obstacle = Pins::of(state.path()).prepare().err();
    let line = |why| format!("the kernel path is off, and the workers carry every packet: {why}, and restart dpd");
    notices.set(Topic::KernelPath, obstacle.as_ref().map(line));
    obstacle.is_none()
}

pub(super) struct Carrying {
    pub path: KernelPath,
    /// The links that have our XDP program.
    xdp_links: Vec<u32>,
    /// How far the last tables that were shown to the programs could be trusted.
    mirrored: Option<Readiness>,
    /// For this many more ticks, the sweep may meet shortcuts that a change has made stale.
    stale_ticks: u64,
}

impl Carrying {
    pub fn new(path: KernelPath) -> Self {
        Self { path, xdp_links: Vec::new(), mirrored: None, stale_ticks: 0 }
    }

    pub fn set_xdp_links(&mut self, links: Vec<u32>) {
        self.xdp_links = links;
        self.check_links();
    }

    /// The kernel announces no change of what a link can do under XDP to us, so call this every second.
    pub fn check_links(&mut self) {
        self.path.follow_links(&self.xdp_links);
    }

    /// Has `publish` give the workers the builder's tables, in between the steps that give them to the programs.
    ///
    /// Until a start admits new flows, the programs go on with what the last run decided.
    pub fn around(
        &mut self,
        builder: &mut TablesBuilder,
        table: &FlowTable,
        notices: &Notices,
        publish: impl FnOnce(&Tables),
    ) {
        let readiness = builder.tables().readiness();
        if !readiness.admits_new_flows() {
            return publish(builder.tables());
        }
        let line = |error| format!("cannot count what the kernel carries for some backends: {error}; free some memory");
        notices.set(Topic::Counts, self.path.mirror(builder).err().map(line));
        publish(builder.tables());
        // A start leaves no flow behind, and none with a shortcut of the last run's.
        let is_starting = self.mirrored.replace(readiness) != Some(readiness);
        self.path.renew(builder.tables(), table, if is_starting { ALL } else { 0..RENEWED_AT_ONCE }, worker::now());
        self.stale_ticks = SWEEP_TICKS;
    }

    /// Call it before `records` are swept, which would clear what is stale.
    pub fn tick(&mut self, tables: &Tables, table: &FlowTable, records: Range<usize>) {
        if self.stale_ticks > 0 {
            self.stale_ticks -= 1;
            self.path.renew(tables, table, records, worker::now());
        }
    }

    /// Leaves every flow with shortcuts that need no worker.
    pub fn finish(&mut self, tables: &Tables, table: &FlowTable) {
        self.tick(tables, table, ALL);
    }
}
