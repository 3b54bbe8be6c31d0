//! Turns the flow table's events into records: for each connection one `open` and one `close`, even across a restart.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use ahash::HashSet;
use causeway_dataplane::{
    Change, Ending, Event, Flags, FlowCounts, FlowTable, LinkId, Phase, PortableFlow, Refusal, Tables,
};
use causeway_runtime::{Tallies, worker};

use super::record::{Kind, Parties, Record, Totals, Translation, millis};
use super::sinks::Sinks;

/// The records that one step of the survey reads.
const STEP: u32 = 4096;

/// What has been logged of a record's flow. It is kept beside the tallies, and so outlasts the process.
#[derive(Clone, Copy)]
struct Mark {
    /// Its `close` is yet to be written.
    is_open: bool,
    is_named: bool,
    /// A hash of the flow's addresses, which tells it from earlier flows that used the same record.
    fingerprint: u64,
    /// In milliseconds since the Unix epoch.
    opened: u64,
}

impl Mark {
    const FINGERPRINT: u64 = (1 << 18) - 1;

    fn from_word(word: u64) -> Self {
        Self {
            is_open: word & 1 != 0,
            is_named: word & 2 != 0,
            fingerprint: word >> 2 & Self::FINGERPRINT,
            opened: word >> 20,
        }
    }

    fn word(self) -> u64 {
        u64::from(self.is_open) | u64::from(self.is_named) << 1 | self.fingerprint << 2 | self.opened << 20
    }

    fn fingerprint(flow: &PortableFlow) -> u64 {
        let mut sum = 0;
        for end in [flow.client, flow.frontend, flow.translated_client] {
            let ip = match end.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            sum = crc32c::crc32c_append(crc32c::crc32c_append(sum, &ip.octets()), &end.port().to_be_bytes());
        }
        (u64::from(sum) & Self::FINGERPRINT).max(1)
    }
}

pub(super) struct Recorder {
    pub sinks: Sinks,
    table: Arc<FlowTable>,
    tallies: Arc<Tallies>,
    /// For each record whose flow is open.
    parties: Vec<Option<Arc<Parties>>>,
    shared: HashSet<Arc<Parties>>,
    /// The next record that the survey of the flows which were there before is to read.
    surveyed: u32,
    /// The last run kept a log, so an open flow that has no mark has gone unlogged.
    continues: bool,
}

impl Recorder {
    pub fn new(sinks: Sinks, table: Arc<FlowTable>, tallies: Arc<Tallies>, continues: bool) -> Self {
        Self { sinks, table, tallies, parties: Vec::new(), shared: HashSet::default(), surveyed: 0, continues }
    }

    fn stored(&self, record: u32) -> Mark {
        Mark::from_word(self.tallies.marks()[record as usize].load(Ordering::Relaxed))
    }

    fn mark_of(&self, record: u32, flow: &PortableFlow) -> Option<Mark> {
        Some(self.stored(record)).filter(|mark| mark.fingerprint == Mark::fingerprint(flow))
    }

    fn store(&mut self, record: u32, mark: Mark, parties: Option<Arc<Parties>>) {
        self.tallies.marks()[record as usize].store(mark.word(), Ordering::Relaxed);
        self.parties.resize(self.parties.len().max(record as usize + 1), None);
        self.parties[record as usize] = parties;
    }

    /// With no `link`, it is that of the route back to the client. A flow that opened with no name gets none later.
    fn parties_of(
        &mut self,
        tables: &Tables,
        flow: &PortableFlow,
        link: Option<LinkId>,
        mark: Option<Mark>,
    ) -> Arc<Parties> {
        let routed = || tables.link_from(flow.client.ip());
        let link = link.or(flow.flags.has(Flags::FROM_HOST).then_some(LinkId::HOST)).unwrap_or_else(routed);
        let frontend = (!flow.is_egress()).then_some((flow.protocol, flow.frontend));
        let mut parties = Parties::new(tables, (flow.client, link, flow.flags.has(Flags::DECRYPTED)), frontend);
        parties.client_name.take_if(|_| mark.is_some_and(|mark| !mark.is_named));
        if let Some(known) = self.shared.get(&parties) {
            return known.clone();
        }
        if self.shared.len() == self.shared.capacity() {
            self.shared.retain(|it| Arc::strong_count(it) > 1);
            self.shared.reserve(self.shared.len());
        }
        let parties = Arc::new(parties);
        self.shared.insert(parties.clone());
        parties
    }

    fn open(
        &mut self,
        tables: &Tables,
        record: u32,
        flow: &PortableFlow,
        link: Option<LinkId>,
        time: SystemTime,
        is_written: bool,
    ) {
        let parties = self.parties_of(tables, flow, link, None);
        if is_written {
            self.sinks.put(&record_of(Kind::Open, time, flow, &parties));
        }
        let (is_named, fingerprint) = (parties.client_name.is_some(), Mark::fingerprint(flow));
        self.store(record, Mark { is_open: true, is_named, fingerprint, opened: millis(time) }, Some(parties));
    }

    fn close(
        &mut self,
        tables: &Tables,
        record: u32,
        flow: &PortableFlow,
        (ending, counts): (Ending, FlowCounts),
        now: SystemTime,
    ) {
        let mark = self.mark_of(record, flow);
        if mark.is_some_and(|mark| !mark.is_open) {
            return;
        }
        let known = mark.and_then(|_| self.parties.get(record as usize)?.clone());
        let parties = known.unwrap_or_else(|| self.parties_of(tables, flow, None, mark));
        let opened = mark.map_or_else(|| millis(now - flow.age), |mark| mark.opened);
        let silent = if ending == Ending::Expired { flow.idle } else { Duration::ZERO };
        let span = [opened, millis(now - silent).max(opened)];
        let has_passed_on =
            parties.client_name.is_some() && tables.name_of(flow.client.ip()) != parties.client_name.as_ref();
        let (reason, totals) = (Some(reason(flow.phase, ending, has_passed_on)), Some(Totals::new(span, counts)));
        self.sinks.put(&Record { reason, totals, ..record_of(Kind::Close, now, flow, &parties) });
        self.store(
            record,
            Mark { is_open: false, is_named: false, fingerprint: Mark::fingerprint(flow), opened },
            None,
        );
    }

    pub fn take(&mut self, tables: &Tables, Event { change, record, flow, counts }: &Event, now: SystemTime) {
        let link = match *change {
            Change::Opened(link) => Some(LinkId::from_bits(link)),
            Change::Changed if flow.flags.has(Flags::REPLICA) => {
                if self.mark_of(*record, flow).is_some_and(|mark| mark.is_open) {
                    self.close(tables, *record, flow, (Ending::Moved, *counts), now);
                }
                return;
            }
            Change::Changed if flow.phase.is_over() => return,
            // A replica that has had a packet has changed.
            Change::Reopened | Change::Adopted | Change::Changed => None,
            Change::Over(ending) | Change::Ended(ending) => {
                return self.close(tables, *record, flow, (ending, *counts), now);
            }
        };
        // The survey may have come first.
        if self.mark_of(*record, flow).is_none_or(|mark| !mark.is_open) {
            self.open(tables, *record, flow, link, now, true);
        }
    }

    pub fn refuse(&mut self, tables: &Tables, refusal: &Refusal, now: SystemTime) {
        let Refusal { protocol, client, frontend, link, is_decrypted, reason } = *refusal;
        let parties = Parties::new(tables, (client, LinkId::from_bits(link), is_decrypted), Some((protocol, frontend)));
        let record = Record::new(Kind::Refused, now, protocol, [client, frontend], &parties);
        self.sinks.put(&Record { reason: Some(reason.name()), ..record });
    }

    /// Looks at some more of the flows that were there before the log began, and says whether there were any left.
    pub fn survey(&mut self, tables: &Tables, now: SystemTime) -> bool {
        let records = self.surveyed..(self.surveyed + STEP).min(self.tallies.marks().len() as u32);
        let tick = worker::now();
        for record in records.clone() {
            let Some(flow) = self.table.get(record, tick).filter(|it| !it.flags.has(Flags::REPLICA)) else { continue };
            match self.mark_of(record, &flow) {
                Some(_) if flow.phase.is_over() => {
                    self.close(tables, record, &flow, (Ending::Closed, self.table.counts(record)), now)
                }
                Some(mark) if mark.is_open && self.parties.get(record as usize).is_none_or(Option::is_none) => {
                    let parties = self.parties_of(tables, &flow, None, Some(mark));
                    self.store(record, mark, Some(parties));
                }
                Some(_) => {}
                None if flow.phase.is_over() && !self.continues => {
                    let fingerprint = Mark::fingerprint(&flow);
                    self.store(record, Mark { fingerprint, ..Mark::from_word(0) }, None);
                }
                None => self.open(tables, record, &flow, None, now - flow.age, self.continues),
            }
        }
        self.surveyed = records.end;
        !records.is_empty()
    }
}

fn record_of<'a>(event: Kind, time: SystemTime, flow: &PortableFlow, parties: &'a Parties) -> Record<'a> {
    let translation = Some(Translation { backend: flow.backend, source: flow.translated_client });
    Record { translation, ..Record::new(event, time, flow.protocol, [flow.client, flow.frontend], parties) }
}

fn reason(phase: Phase, ending: Ending, has_passed_on: bool) -> &'static str {
    match (phase, ending) {
        (Phase::Closed, _) => "closed",
        (Phase::ClientReset | Phase::BackendReset, _) => "reset",
        (_, Ending::Deleted(Some(rule))) => rule.name(),
        (_, Ending::Deleted(None)) if has_passed_on => "renamed",
        (Phase::Deleted, _) | (_, Ending::Deleted(None) | Ending::Closed) => "deleted",
        (_, Ending::Expired) => "expired",
        (_, Ending::Evicted) => "evicted",
        (_, Ending::Moved) => "moved",
        (_, Ending::Replaced) => "replaced",
        (_, Ending::BackendGone) => "backend-gone",
    }
}
