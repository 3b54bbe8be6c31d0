//! What is done to the table from outside the packet path: expiry, listing and deleting.

use std::net::SocketAddr;
use std::ops::Range;

use super::events::Ending;
use super::lifetimes::Lifetimes;
use super::meta::{Direction, Life};
use super::phase::{Phase, Progress};
use super::portable::PortableFlow;
use super::record::{Flow, Record};
use super::shortcut::Shortcut;
use super::storage::FlowTable;
use super::table::Flows;
use crate::address::{Addr, Tuple};
use crate::clock::Tick;
use crate::spec::Protocol;
use crate::verdict::DropReason;

impl FlowTable {
    /// The number of flows, counting expired ones that no sweep has reached.
    pub fn len(&self) -> usize {
        self.flows().room.live()
    }

    /// How many flows have been ended to make room for new ones.
    pub fn evicted(&self) -> u64 {
        super::word::load(&self.flows().room.evicted)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Removes the expired flows among `records`, which may reach past the table's end.
    pub fn sweep(&self, records: Range<usize>, now: Tick, lifetimes: &Lifetimes, stamps: &[u16]) {
        let flows = self.flows();
        for id in flows.used(records) {
            let Some(record) = flows.record(id).filter(|record| record.meta().is(Life::Live)) else { continue };
            if lifetimes.is_expired(record.meta(), now) {
                flows
                    .get(id)
                    .filter(|flow| lifetimes.is_expired(flow.meta, now))
                    .map(|flow| flows.remove(&flow, Ending::Expired));
                continue;
            }
            if record.meta().phase().is_over() {
                // The programs close a flow themselves while no worker is there.
                flows.clients.discharge(id);
            }
            // Stamps are short, so a stale one must not wait until its value comes round again.
            for direction in Direction::BOTH {
                let shortcut = record.shortcut(direction);
                if shortcut != Shortcut::NONE && !shortcut.is_current(stamps) {
                    record.clear_shortcut(direction);
                }
            }
        }
    }

    /// Shows each unexpired flow among `records` to `visit`, and ends those for which it returns `true`.
    pub fn visit(
        &self,
        records: Range<usize>,
        now: Tick,
        lifetimes: &Lifetimes,
        mut visit: impl FnMut(&PortableFlow) -> bool,
    ) {
        self.end_each(records, now, lifetimes, |_| true, |flow| visit(&PortableFlow::new(flow, now)).then_some(None));
    }

    /// As `visit`, for the flows whose client `is_concerned`. `ends` may give the rule by which it ends one.
    pub(crate) fn end_each(
        &self,
        records: Range<usize>,
        now: Tick,
        lifetimes: &Lifetimes,
        is_concerned: impl Fn(Addr) -> bool,
        mut ends: impl FnMut(&Flow) -> Option<Option<DropReason>>,
    ) {
        let flows = self.flows();
        let concerns = |&id: &u32| {
            flows.prefetch_record(id + 16, false);
            flows.record(id).and_then(Record::client).is_some_and(&is_concerned)
        };
        for flow in flows.used(records).filter(concerns).filter_map(|id| flows.get(id)) {
            let is_gone = flow.meta.phase() == Phase::Deleted || lifetimes.is_expired(flow.meta, now);
            if let Some(rule) = (!is_gone).then(|| ends(&flow)).flatten() {
                let mut current = Some(flow);
                while current.is_some_and(|current| !flows.delete(&current, rule, now)) {
                    current = flows.get(flow.id).filter(|later| flow.meta.continues_as(later.meta));
                }
            }
        }
    }

    /// The flow in a record, expired or not.
    pub fn get(&self, record: u32, now: Tick) -> Option<PortableFlow> {
        self.flows().get(record).map(|flow| PortableFlow::new(&flow, now))
    }

    /// The flow, expired or not, that packets from `source` to `destination` belong to in either direction.
    pub fn find(
        &self,
        protocol: Protocol,
        source: SocketAddr,
        destination: SocketAddr,
        now: Tick,
    ) -> Option<PortableFlow> {
        self.flows().find(&Tuple::new(protocol, source, destination)).map(|(flow, _)| PortableFlow::new(&flow, now))
    }
}

impl Flows<'_> {
    /// Has `renew` replace the shortcuts among `records` of each direction that `is_due`. It is given both old ones.
    pub fn renew(
        &self,
        records: Range<usize>,
        is_due: impl Fn(Record<'_>) -> [bool; 2],
        mut renew: impl FnMut(&Flow, Direction, [Shortcut; 2]) -> Option<Shortcut>,
    ) {
        for id in self.used(records) {
            let Some(record) = self.record(id).filter(|record| record.meta().is(Life::Live)) else { continue };
            let due = is_due(record);
            let Some(flow) = due.contains(&true).then(|| self.get(id)).flatten() else { continue };
            let old = Direction::BOTH.map(|direction| record.shortcut(direction));
            for direction in Direction::BOTH.into_iter().filter(|&direction| due[direction as usize]) {
                match renew(&flow, direction, old) {
                    Some(new) => record.set_shortcut(flow.meta, direction, new),
                    None if old[direction as usize] != Shortcut::NONE => record.clear_shortcut(direction),
                    None => {}
                }
            }
        }
    }

    /// `false` if the flow changed since it was read.
    fn delete(&self, flow: &Flow, rule: Option<DropReason>, now: Tick) -> bool {
        // While a flow to a pod is remembered, the pod's datagrams are known for replies, and open no way back.
        if !flow.meta.protocol().has_connections() && !flow.is_to_pod() || flow.meta.phase().is_over() {
            return self.remove(flow, Ending::Deleted(rule));
        }
        let progress = Progress { meta: flow.meta.with_phase(Phase::Deleted).seen_at(now), sequences: flow.sequences };
        self.advance_for(flow, progress, Ending::Deleted(rule))
    }

    pub(super) fn used(&self, records: Range<usize>) -> impl Iterator<Item = u32> + use<> {
        let clip = |bound: usize| u32::try_from(bound).unwrap_or(u32::MAX);
        let (from, to) = (clip(records.start), clip(records.end));
        self.room.used().into_iter().flat_map(move |used| used.start.max(from)..used.end.min(to))
    }
}
