//! Sends samples of packets to `dpctl`. Each answer is a task that works in small steps, so the loop never waits for it.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use causeway_dataplane::{Summary, Tables, Verdict};
use causeway_runtime::Publisher;
use causeway_runtime::steering::Samples;
use causeway_runtime::worker::{self, Sample, Seen, Tap, Workers};
use tokio::task::spawn_local;

use super::streams::{ITEMS_PER_MESSAGE, RELAY_PAUSE};
use crate::api::{self, Call, Reply, SampleQuery};

/// A message of samples ends once its frames come to this.
const BYTES_PER_MESSAGE: usize = 128 << 10;
/// Every tap is offered every packet, and has its own buffers.
const MAX_TAPS: usize = 8;
const TAP_PAUSE: Duration = Duration::from_millis(10);

/// The readers of samples.
#[derive(Default)]
pub(super) struct Taps {
    /// Each with a token that its task holds too.
    open: Vec<(Arc<Tap>, Arc<()>)>,
    lost_by_closed: u64,
    /// Those that want what the programs carry.
    relayed: Weak<RefCell<Vec<Arc<Tap>>>>,
}

impl Taps {
    pub fn lost(&self) -> u64 {
        self.lost_by_closed + self.open.iter().map(|(tap, _)| tap.lost()).sum::<u64>()
    }

    pub fn send_samples(
        &mut self,
        query: SampleQuery,
        workers: &mut Workers,
        carried: Option<&Rc<Samples>>,
        tables: &Publisher<Tables>,
        call: Call,
    ) {
        self.close_idle(workers);
        if self.open.len() == MAX_TAPS {
            return call.answer(Reply::Error(format!("{MAX_TAPS} traces and captures are running already; end one")));
        }
        // The programs drop nothing that they carry.
        let carried = carried.filter(|_| !query.drops_only);
        let tap = Arc::new(Tap::new(query.snap_length as usize, move |seen, tables| selects(&query, seen, tables)));
        carried.into_iter().for_each(|samples| self.relay(samples.clone(), tap.clone(), tables));
        let (token, tables) = (Arc::new(()), tables.reader());
        self.open.push((tap.clone(), token.clone()));
        workers.set_taps(self.list());
        spawn_local(async move {
            let _reading = token;
            let mut reported = None;
            while let Ok(room) = call.replies.reserve().await {
                let (mut samples, mut bytes, mut is_behind) = (Vec::new(), 0, false);
                while !is_behind && let Some(sample) = tap.take(|sample| describe(&sample, &tables.load())) {
                    bytes += sample.before.len() + sample.after.len();
                    samples.push(sample);
                    is_behind = samples.len() == ITEMS_PER_MESSAGE || bytes >= BYTES_PER_MESSAGE;
                }
                let lost = tap.lost();
                if reported.replace(lost) != Some(lost) || !samples.is_empty() {
                    room.send(Reply::Samples(api::Samples { samples, lost }));
                }
                if is_behind { tokio::task::yield_now().await } else { tokio::time::sleep(TAP_PAUSE).await }
            }
        });
    }

    /// Has the tap offered what the programs carry. One task does that for all, and ends with the last of them.
    fn relay(&mut self, samples: Rc<Samples>, tap: Arc<Tap>, tables: &Publisher<Tables>) {
        let (running, tables) = (self.relayed.upgrade(), tables.reader());
        let taps = running.clone().unwrap_or_default();
        // What an earlier tap has left in the ring is not for this one.
        while taps.borrow().is_empty() && worker::relay_carried(&samples, &[], &tables.load()) {}
        taps.borrow_mut().push(tap);
        worker::relay_carried(&samples, &taps.borrow(), &tables.load());
        if running.is_none() {
            self.relayed = Rc::downgrade(&taps);
            spawn_local(async move {
                loop {
                    let is_behind = worker::relay_carried(&samples, &taps.borrow(), &tables.load());
                    if taps.borrow().is_empty() {
                        return;
                    }
                    if is_behind { tokio::task::yield_now().await } else { tokio::time::sleep(RELAY_PAUSE).await }
                }
            });
        }
    }

    pub fn close_idle(&mut self, workers: &mut Workers) {
        let closed: Vec<_> = self.open.extract_if(.., |(_, token)| Arc::strong_count(token) == 1).collect();
        if !closed.is_empty() {
            self.lost_by_closed += closed.iter().map(|(tap, _)| tap.lost()).sum::<u64>();
            let is_open = |tap: &Arc<Tap>| self.open.iter().any(|(open, _)| Arc::ptr_eq(open, tap));
            self.relayed.upgrade().inspect(|taps| taps.borrow_mut().retain(is_open));
            workers.set_taps(self.list());
        }
    }

    fn list(&self) -> Vec<Arc<Tap>> {
        self.open.iter().map(|(tap, _)| tap.clone()).collect()
    }
}

/// Runs on the workers, so it must not allocate.
fn selects(query: &SampleQuery, seen: &Seen, tables: &Tables) -> bool {
    let Some(before) = seen.before.0 else { return query.filter == api::Filter::default() && !query.drops_only };
    let after = seen.after.0.unwrap_or(before);
    let ends = [before.source, before.destination, after.source, after.destination];
    (!query.drops_only || matches!(seen.verdict, Verdict::Dropped(_)))
        && query.filter.matches(
            before.protocol,
            &ends,
            query.filter.service.as_ref().and_then(|_| seen.service(tables)),
        )
}

fn describe(sample: &Sample<'_>, tables: &Tables) -> api::Sample {
    let seen = &sample.seen;
    let name = |link| tables.link_name(link).unwrap_or("unknown").to_owned();
    let ((before, length), (after, out_length)): ((Option<Summary>, _), (Option<Summary>, _)) =
        (seen.before, seen.after);
    api::Sample {
        time_ns: seen.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
        path: if seen.worker.is_some() { api::Carrier::Workers } else { api::Carrier::Kernel },
        worker: seen.worker.unwrap_or(0),
        segments: seen.segments,
        interface: name(seen.link),
        out_interface: seen.out_link.map(name),
        outcome: seen.verdict.into(),
        service: seen.service(tables).cloned(),
        client_name: [before.map(|it| it.source), after.map(|it| it.destination)]
            .into_iter()
            .find_map(|end| Some(tables.name_of(end?.ip())?.to_string())),
        protocol: before.and_then(|before| before.protocol),
        source: before.map(|before| before.source),
        destination: before.map(|before| before.destination),
        out_source: after.map(|after| after.source),
        out_destination: after.map(|after| after.destination),
        length: length as u32,
        out_length: out_length as u32,
        before: sample.before.to_vec(),
        after: sample.after.to_vec(),
    }
}
