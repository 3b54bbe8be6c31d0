//! Puts names and blocks into force, and ends the flows that are no longer admitted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_dataplane::{Refuser, end_refused, end_refused_in};
use causeway_runtime::worker;
use ipnet::IpNet;

use super::{Datapath, STUCK_AFTER};

impl Datapath {
    /// Ends the flows that are no longer admitted. Call it when access may have narrowed.
    pub fn end_refused(&self) {
        self.end_refused_by(|refuser| !refuser.is_closed);
    }

    pub(super) fn end_refused_by(&self, is_final: impl Fn(Refuser<'_>) -> bool) {
        let (tables, table) = (self.tables(), self.flows.table());
        self.logging.in_steps(0..table.size().records, tables, |part| {
            end_refused(tables, table, part, worker::now(), &is_final)
        });
    }

    /// Gives these prefixes their names, or none, and ends the flows of each address that has lost the name it had.
    pub fn rename(&mut self, mut changes: Vec<(IpNet, Option<Arc<str>>)>) {
        changes.retain(|(prefix, name)| self.builder.names().get(prefix) != name.as_ref());
        if changes.is_empty() {
            return;
        }
        let (old, log) = (self.published.current(), self.logging.log());
        self.builder.change_names(&changes);
        // What the last owner has opened is logged under that name, however late the log comes to it.
        let desk = log.as_ref().map(|log| log.hold());
        self.publish_and_wait();
        desk.into_iter().for_each(|mut desk| desk.catch_up(&old));

        let (tables, prefixes) = (self.tables(), Vec::from_iter(changes.into_iter().map(|(prefix, _)| prefix)));
        self.end_in(&prefixes, |address| old.name_of(address).is_some_and(|it| Some(it) != tables.name_of(address)));
    }

    pub fn blocks(&self) -> &[IpNet] {
        &self.blocks
    }

    pub fn take_blocks_changed(&mut self) -> bool {
        std::mem::take(&mut self.are_blocks_changed)
    }

    /// Sets all the blocks, and ends the flows of those that are `new`.
    pub fn set_blocks(&mut self, blocks: Vec<IpNet>, new: &[IpNet]) {
        self.builder.set_blocks(&blocks);
        (self.blocks, self.are_blocks_changed) = (blocks, true);
        self.steering.set_restricted(self.builder.policy(), &self.blocks);
        self.publish_and_wait();
        self.retry_steering();
        if !new.is_empty() {
            self.end_in(new, |_| false);
        }
    }

    /// Returns once no worker can open a flow under earlier tables.
    fn publish_and_wait(&mut self) {
        self.publish();
        let since = Instant::now();
        while !self.published.collect() && since.elapsed() < STUCK_AFTER {
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    fn end_in(&self, prefixes: &[IpNet], has_passed_on: impl Fn(std::net::IpAddr) -> bool) {
        let (tables, table) = (self.tables(), self.flows.table());
        self.logging.in_steps(0..table.size().records, tables, |part| {
            end_refused_in(tables, table, part, worker::now(), prefixes, &has_passed_on);
        });
    }
}
