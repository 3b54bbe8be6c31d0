//! Finds what is new, and sends it to each peer on a thread of its own, after all that there was before.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use causeway_dataplane::Tidings;
use causeway_runtime::worker;

use super::shared::{Outbox, Peer, Shared, count};
use super::wire::{self, Flow, MOST_ITEMS, Message, PATIENCE, Stream};

const PASS: Duration = Duration::from_millis(10);
/// The records that one pass surveys, and the fewest passes in which all are.
const SURVEYED: usize = 1 << 14;
const PASSES: usize = 100;
/// The records that a step of a whole table covers.
const STEP: usize = 1 << 14;
const HEARTBEAT: Duration = Duration::from_millis(100);
const REDIAL: Duration = Duration::from_millis(250);

fn messages(shared: &Shared, flows: impl IntoIterator<Item = Tidings>) -> Vec<Arc<[u8]>> {
    let tables = shared.tables.load();
    let mut flows = flows.into_iter().filter(|it| tables.can_move(&it.flow)).map(Flow::from);
    let parts =
        std::iter::from_fn(|| Some(Vec::from_iter(flows.by_ref().take(MOST_ITEMS))).filter(|it| !it.is_empty()));
    parts
        .inspect(|part| count(&shared.counts.sent, part.len()))
        .map(|part| Message::Flows(part).encode().into())
        .collect()
}

fn ties(shared: &Shared, lines: Range<usize>, younger_than: Duration) -> Vec<Arc<[u8]>> {
    let ties = Vec::from_iter(shared.table.ties(lines, worker::now()).filter(|tie| tie.age < younger_than));
    ties.chunks(MOST_ITEMS).map(|part| Message::of_ties(part).encode().into()).collect()
}

fn part(n: usize, parts: usize, len: usize) -> Range<usize> {
    n * len / parts..(n + 1) * len / parts
}

pub(super) fn gather(shared: &Shared) {
    let (size, mut rounds) = (shared.table.size(), [Instant::now(); 2]);
    let passes = PASSES.max(size.records / SURVEYED);
    for n in (0..passes).cycle().take_while(|_| !shared.is_stopped.load(Ordering::SeqCst)) {
        let (mut news, survey) = (Vec::new(), part(n, passes, size.records));
        shared
            .replicator
            .lock()
            .gather(&shared.table, survey, worker::now(), shared.tables.load().lifetimes(), |it| news.push(it));
        // This part of the ties was last read in the previous round, so every tie renewed since that began is sent.
        let recent = ties(shared, part(n, passes, size.affinity), rounds[0].elapsed() + Duration::from_secs(1));
        let news = [messages(shared, news), recent].concat();
        shared.peers.lock().values().for_each(|peer| news.iter().for_each(|message| peer.post(message)));
        if n + 1 == passes {
            rounds = [rounds[1], Instant::now()];
            count(&shared.counts.rounds, 1);
        }
        thread::sleep(PASS);
    }
}

/// Calls the peer again and again, until it is dropped.
pub(super) fn serve(shared: &Shared, name: &str, peer: &Peer) {
    while !peer.state.lock().is_dropped {
        let outcome = converse(shared, name, peer);
        let mut state = peer.state.lock();
        (state.outbox, state.has_ours, state.error) = (None, false, outcome.err().map(|error| error.to_string()));
        drop(state);
        thread::sleep(REDIAL);
    }
}

fn converse(shared: &Shared, name: &str, peer: &Peer) -> io::Result<()> {
    let socket = TcpStream::connect_timeout(&peer.address, PATIENCE / 3)?;
    let (stream, hello) = wire::secure(&shared.tls, socket, true, &shared.own)?;
    if hello.name != name {
        return Err(io::Error::other(format!("{:?} answers there", hello.name)));
    }
    let (mut call, size) = (Call { shared, peer, stream, roster: 0 }, shared.table.size());
    {
        let mut state = peer.state.lock();
        (state.outbox, state.error) = (Some(Outbox::default()), None);
    }
    let steps = size.records.div_ceil(STEP);
    for n in 0..steps {
        let flows = shared.replicator.lock().all(&shared.table, part(n, steps, size.records), worker::now());
        // Flows that we learned from this peer are not sent back. If it no longer has one, our copy must not revive it.
        let origins = shared.origins.lock().clone();
        let flows =
            flows.into_iter().filter(|(_, origin)| origins.get(origin) != Some(&hello.incarnation)).map(|(it, _)| it);
        call.send([messages(shared, flows), ties(shared, part(n, steps, size.affinity), Duration::MAX)].concat())?;
    }
    call.send(vec![Message::Whole.encode().into()])?;
    loop {
        let mut state = peer.state.lock();
        state.has_ours = true;
        if state.outbox.as_ref().is_some_and(|it| it.messages.is_empty()) {
            peer.news.wait_for(&mut state, HEARTBEAT);
        }
        drop(state);
        let started = Instant::now();
        call.send(vec![Message::Alive.encode().into()])?;
        peer.state.lock().current_to = started;
    }
}

struct Call<'a> {
    shared: &'a Shared,
    peer: &'a Peer,
    stream: Stream,
    /// The version of the names and blocks that it has.
    roster: u64,
}

impl Call<'_> {
    /// Sends what waits and then `more`, and returns once the peer has taken all of it in.
    fn send(&mut self, more: Vec<Arc<[u8]>>) -> io::Result<()> {
        let waiting = {
            let mut state = self.peer.state.lock();
            let is_dropped = state.is_dropped;
            state
                .outbox
                .as_mut()
                .filter(|_| !is_dropped)
                .map(std::mem::take)
                .ok_or(io::Error::other("it has fallen too far behind"))?
        };
        // A name comes before the flows that were opened under it.
        let entries = self.shared.feed.lock().since(&mut self.roster);
        let roster = entries.chunks(MOST_ITEMS).map(|part| Message::Roster(part.into()).encode().into());
        let all = Vec::from_iter(roster.chain(waiting.messages).chain(more));
        for window in all.chunks(64) {
            window.iter().try_for_each(|message| self.stream.write_all(message))?;
            self.stream.read_exact(&mut [0; 64][..window.len()])?;
        }
        Ok(())
    }
}
