//! The way of frames into the engine: straight from the capture in the first pass, and from memory in the others.

use std::io;

use causeway_dataplane::{Arrival, LinkId, inspect, readdress};

use super::engine::Engine;
use super::offload::{self, DEFAULT_MTU};
use super::replies::Conversation;

/// What a frame stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Count {
    /// A captured packet, whose verdict is this frame's.
    Packet,
    /// A later segment of one.
    Segment,
    /// Nothing in the capture. It is neither counted nor saved.
    MadeUp,
}

/// A frame's turn in its conversation, as far as the replies after it depend on that.
/// `R` tells which conversation a reply belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn<R = Conversation> {
    Plain,
    /// It may replace its conversation's flow by a new one.
    Opener,
    /// It has been turned into what the backend would have sent.
    Reply(R),
    /// A reply for which no backend was chosen.
    Orphan,
}

/// The first pass.
pub(super) struct Feed<'s> {
    pub engine: Engine<'s>,
    pub tape: Option<Tape>,
}

impl Feed<'_> {
    /// The arrival of a frame, and the MTU of the interface that it comes in on.
    pub fn arrival(&mut self, frame: &[u8]) -> (Arrival, usize) {
        let source = inspect(frame).map(|summary| summary.source.ip());
        self.engine.has_ipv6 |= source.is_some_and(|source| source.is_ipv6());
        let tables = self.engine.gateway.tables();
        let arrival = tables.captured_arrival(source);
        let mtu = tables.link_mtu(arrival.link()).filter(|_| arrival.link() != LinkId::HOST);
        (arrival, mtu.map_or(DEFAULT_MTU, usize::from))
    }

    /// Hands a frame to the engine, in segments if it is GSO.
    pub fn put(&mut self, frame: &[u8], time_ns: u64, count: Count, turn: Turn) -> io::Result<()> {
        let (arrival, mtu) = self.arrival(frame);
        let mut put = |frame: &[u8], count| {
            if let Some(tape) = &mut self.tape {
                tape.record(frame, arrival, time_ns, count, turn);
            }
            if turn == Turn::Orphan {
                self.engine.drop_orphan(count);
                return Ok(());
            }
            self.engine.push(frame, arrival, time_ns, count)
        };
        match offload::segments(frame, mtu) {
            Some(segments) => {
                segments.iter().zip(count.then_segments()).try_for_each(|(frame, count)| put(frame, count))
            }
            None => put(frame, count),
        }
    }
}

impl Count {
    /// The counts of the segments that a frame with this count becomes.
    pub fn then_segments(self) -> impl Iterator<Item = Self> {
        std::iter::once(self).chain(std::iter::repeat(Self::Segment))
    }
}

struct Entry {
    length: u32,
    /// A position in `Tape::arrivals`.
    arrival: u16,
    count: Count,
    turn: Turn<()>,
}

const _: () =
    assert!(size_of::<Entry>() == 8, "a million small frames should not crowd the flow table out of the cache");

/// The frames of the first pass as they went into the engine, so that later passes only copy them.
pub(super) struct Tape {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    arrivals: Vec<Arrival>,
    /// Kept only if what leaves is saved.
    times_ns: Option<Vec<u64>>,
    /// One for each entry that is a reply.
    conversations: Vec<Conversation>,
    /// How many flows had been made when the replies were recorded. A new flow may get another port, which outdates them.
    flows_created: u64,
}

impl Tape {
    pub fn new(keeps_times: bool) -> Self {
        let (bytes, entries, arrivals, conversations) = Default::default();
        Self { bytes, entries, arrivals, times_ns: keeps_times.then(Vec::new), conversations, flows_created: 0 }
    }

    fn record(&mut self, frame: &[u8], arrival: Arrival, time_ns: u64, count: Count, turn: Turn) {
        let position = self.arrivals.iter().position(|known| *known == arrival).unwrap_or_else(|| {
            self.arrivals.push(arrival);
            self.arrivals.len() - 1
        });
        let turn = match turn {
            Turn::Plain => Turn::Plain,
            Turn::Opener => Turn::Opener,
            Turn::Orphan => Turn::Orphan,
            Turn::Reply(conversation) => {
                self.conversations.push(conversation);
                Turn::Reply(())
            }
        };
        self.bytes.extend_from_slice(frame);
        self.entries.push(Entry { length: frame.len() as u32, arrival: position as u16, count, turn });
        if let Some(times) = &mut self.times_ns {
            times.push(time_ns);
        }
    }

    /// Marks the end of the first pass.
    pub fn seal(&mut self, engine: &Engine) {
        self.flows_created = engine.flows_created();
    }

    /// One more pass. Looking a reply's flow up would bring it into the cache ahead of the timed part, so that is done
    /// only once a later pass has made flows of its own.
    pub fn play(&self, engine: &mut Engine) -> io::Result<()> {
        let (mut bytes, mut conversations, mut turned) = (self.bytes.as_slice(), self.conversations.iter(), Vec::new());
        let (mut batch_with_opener, mut batch_checked, mut is_stale) = (None, None, false);
        for (position, entry) in self.entries.iter().enumerate() {
            let frame;
            (frame, bytes) = bytes.split_at(entry.length as usize);
            let arrival = self.arrivals[usize::from(entry.arrival)];
            let time_ns = self.times_ns.as_ref().map_or(0, |times| times[position]);
            match entry.turn {
                Turn::Plain => {}
                Turn::Opener => batch_with_opener = Some(engine.batches),
                Turn::Orphan => {
                    engine.drop_orphan(entry.count);
                    continue;
                }
                Turn::Reply(()) => {
                    if batch_with_opener == Some(engine.batches) {
                        engine.flush()?;
                    }
                    if batch_checked.replace(engine.batches) != Some(engine.batches) {
                        is_stale = engine.flows_created() != self.flows_created;
                    }
                    if let Some(conversation) = conversations.next().filter(|_| is_stale) {
                        let Some(flow) = engine.flow(conversation) else {
                            engine.drop_orphan(entry.count);
                            continue;
                        };
                        frame.clone_into(&mut turned);
                        readdress(&mut turned, flow.backend, flow.translated_client);
                        let arrival = engine.gateway.tables().captured_arrival(Some(flow.backend.ip()));
                        engine.push(&turned, arrival, time_ns, entry.count)?;
                        continue;
                    }
                }
            }
            engine.push(frame, arrival, time_ns, entry.count)?;
        }
        Ok(())
    }
}
