//! One flow in one cache line, with a second line for IPv6 addresses. The layout says which word holds what.
//!
//! Only the first word, the sequences and the shortcuts change while a flow lives. A reader takes the first word, reads
//! what it needs and takes the first word again: if the record went to another flow in between, the generation tells.
//!
//! # The stored format
//!
//! A flow has a forward tuple and a reply tuple, each as that direction's packets arrive. A packet leaves as the other
//! tuple, reversed. Times are ticks of 256 ms on `CLOCK_MONOTONIC`.
//!
//! | Word | Content |
//! |---|---|
//! | 0 | State; see below |
//! | 1, 2 | IPv4 source and destination of the forward tuple, then of the reply tuple |
//! | 3 | Source and destination port of the forward tuple, then of the reply tuple. A free record has anything here |
//! | 4 | The forward direction's IP and transport checksum deltas (16 bits each), then the tick of creation |
//! | 5 | For each direction, a recent TCP sequence number or the SCTP verification tag |
//! | 6, 7 | Shortcuts. A start keeps those whose bank is open, until it has renewed them |
//!
//! An IPv6 flow keeps its four addresses, in the same order, in the line of a second array that has its number.
//!
//! | Bits of word 0 | In format 1 | Content |
//! |---|---|---|
//! | 0–1 | 0–1 | 0 free, 1 being inserted, 2 live in format 1, 3 live |
//! | 2 | 2 | IPv6 |
//! | 3–4 | 3–4 | For each direction: a plain packet changes nothing. They follow from the phase and the flags |
//! | 5–7 | 5–6 | TCP, UDP, SCTP, ICMP echo; in format 2 also one without ports, whose number takes their place |
//! | 8–11 | 7–10 | The phase, from 0: opening, accepted, mid-stream, established, client closed, backend closed, closed, client reset, backend reset, one-way, exchange, stream, deleted |
//! | 12–21 | 11–20 | Flags: port 53, caught after routing, from the host, egress, internal client, replied, internal reply, direct return, superseded, SYN repeated |
//! | 22 | | The client came through IPsec |
//! | 23–26 | | For each direction, in two bits: which of the routes that marks lead to is its own |
//! | 27–36 | 21–31 | A generation, which grows with each flow that the record holds |
//! | 37 | | A copy of a flow whose packets pass another gateway |
//! | 38–63 | 32–63 | The tick of the last packet; in format 2 its low 26 bits |
//!
//! Format 1 differs in nothing else. A start raises the header's version, and then rewrites each such word where it
//! lies. The word tells its own format, so a kill half way loses nothing.
//!
//! Word 0 is written last, so a record that a killed writer left is not live, and no packet was sent for it. A live
//! record is adopted if its deltas agree with its addresses and ports, its state agrees with itself, and no earlier
//! record has one of its tuples. Any other is freed and counted in a warning.

use super::meta::{Direction, Flags, Life, Meta};
use super::phase::Progress;
use super::shortcut::Shortcut;
use super::word::{Line, load, replace, store};
use crate::address::{Addr, Tuple};
use crate::clock::Tick;
use crate::layout::*;
use crate::packet::plain::{Deltas, WireTuple};

const _: () = assert!(size_of::<Line>() == 64);

/// A consistent copy of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Flow {
    pub id: u32,
    pub meta: Meta,
    /// Each direction's packets as they arrive. They leave as the other direction's tuple, reversed.
    pub tuples: [Tuple; 2],
    pub sequences: [u32; 2],
    pub created: Tick,
}

impl Flow {
    #[inline(always)]
    pub fn forward(&self) -> &Tuple {
        &self.tuples[0]
    }

    #[inline(always)]
    pub fn reply(&self) -> &Tuple {
        &self.tuples[1]
    }

    /// What a packet in `direction` leaves as.
    #[inline(always)]
    pub fn translated(&self, direction: Direction) -> Tuple {
        self.tuples[direction.opposite() as usize].reversed()
    }

    /// Whether it goes to a pod's own address. It then has no replies, and translates nothing.
    #[inline(always)]
    pub fn is_to_pod(&self) -> bool {
        self.meta.has(Flags::DIRECT) && *self.reply() == self.forward().reversed()
    }

    #[inline(always)]
    pub fn is_beyond_services(&self) -> bool {
        self.meta.has(Flags::EGRESS) || self.is_to_pod()
    }

    #[inline(always)]
    pub fn progress(&self) -> Progress {
        Progress { meta: self.meta, sequences: self.sequences }
    }
}

/// A record in the table's memory.
#[derive(Clone, Copy)]
pub(crate) struct Record<'t> {
    pub(super) line: &'t Line,
    /// Touched only for IPv6 flows, so it costs IPv4 no memory.
    pub(super) wide: &'t Line,
}

fn pack(pair: [u32; 2]) -> u64 {
    u64::from(pair[0]) | u64::from(pair[1]) << 32
}

fn unpack(word: u64) -> [u32; 2] {
    [word as u32, (word >> 32) as u32]
}

impl Record<'_> {
    #[inline(always)]
    pub fn meta(self) -> Meta {
        Meta(load(&self.line[RECORD_META]))
    }

    #[inline(always)]
    pub fn replace_meta(self, old: Meta, new: Meta) -> bool {
        replace(&self.line[RECORD_META], old.0, new.0)
    }

    /// Only for the thread that owns a record that is not live.
    #[inline(always)]
    pub(super) fn set_meta(self, meta: Meta) {
        store(&self.line[RECORD_META], meta.0);
    }

    /// The tuple that packets in `direction` arrive with, and that of the other direction.
    #[inline(always)]
    pub fn wire_tuples(self, v6: bool, direction: Direction) -> (WireTuple, WireTuple) {
        let addresses = |direction: Direction| {
            let at = direction as usize;
            if v6 {
                std::array::from_fn(|n| load(&self.wide[4 * at + n]))
            } else {
                [load(&self.line[RECORD_ADDRESSES + at]), 0, 0, 0]
            }
        };
        let [own, other] = unpack(load(&self.line[RECORD_PORTS]).rotate_left(32 * direction as u32));
        (
            WireTuple { addresses: addresses(direction), ports: own },
            WireTuple { addresses: addresses(direction.opposite()), ports: other },
        )
    }

    /// The client of a live flow. It may be torn, as the record changes hands.
    #[inline(always)]
    pub fn client(self) -> Option<Addr> {
        let meta = Some(self.meta()).filter(|meta| meta.is(Life::Live))?;
        Some(Tuple::from_wire(&self.wire_tuples(meta.is_v6(), Direction::Forward).0, meta.is_v6(), meta.protocol()).src)
    }

    #[inline(always)]
    pub fn deltas(self, direction: Direction) -> Deltas {
        // The reply undoes what the forward direction did, and one's complement negation flips every bit.
        let both = load(&self.line[RECORD_DELTAS]) as u32 ^ 0u32.wrapping_sub(direction as u32);
        Deltas { ip: both as u16, transport: (both >> 16) as u16 }
    }

    #[inline(always)]
    pub(super) fn created(self) -> Tick {
        Tick(unpack(load(&self.line[RECORD_DELTAS]))[1])
    }

    #[inline(always)]
    pub fn sequences(self) -> [u32; 2] {
        unpack(load(&self.line[RECORD_SEQUENCES]))
    }

    /// Losing the race to another packet of the flow only leaves a number one packet behind.
    #[inline(always)]
    pub fn replace_sequences(self, old: [u32; 2], new: [u32; 2]) {
        replace(&self.line[RECORD_SEQUENCES], pack(old), pack(new));
    }

    #[inline(always)]
    pub fn sequence(self, direction: Direction) -> u32 {
        (load(&self.line[RECORD_SEQUENCES]) >> (32 * direction as u32)) as u32
    }

    #[inline]
    pub fn set_sequence(self, direction: Direction, sequence: u32) {
        let old = self.sequences();
        self.replace_sequences(
            old,
            if direction == Direction::Forward { [sequence, old[1]] } else { [old[0], sequence] },
        );
    }

    #[inline(always)]
    pub fn shortcut(self, direction: Direction) -> Shortcut {
        Shortcut(load(&self.line[RECORD_SHORTCUTS + direction as usize]))
    }

    /// Sets a shortcut for the flow that `meta` was read from, and for no later tenant of the record.
    ///
    /// A shortcut that names a bank is never replaced by one that names none. A starting run makes only the latter, and
    /// the last run's programs are still using the former.
    #[inline]
    pub fn set_shortcut(self, meta: Meta, direction: Direction, shortcut: Shortcut) {
        let word = &self.line[RECORD_SHORTCUTS + direction as usize];
        let old = load(word);
        if old != shortcut.0
            && (shortcut.epoch() != 0 || Shortcut(old).epoch() == 0)
            && meta.continues_as(self.meta())
            && replace(word, old, shortcut.0)
            && !meta.continues_as(self.meta())
        {
            store(word, Shortcut::NONE.0);
        }
    }

    #[inline(always)]
    pub fn clear_shortcut(self, direction: Direction) {
        store(&self.line[RECORD_SHORTCUTS + direction as usize], Shortcut::NONE.0);
    }

    /// Fills a record that the caller owns, all but its first word.
    #[inline(always)]
    pub(super) fn write(
        self,
        v6: bool,
        wires: &[WireTuple; 2],
        sequences: [u32; 2],
        created: Tick,
        shortcuts: [Shortcut; 2],
    ) {
        for (at, wire) in wires.iter().enumerate() {
            store(&self.line[RECORD_ADDRESSES + at], wire.addresses[0]);
            if v6 {
                (0..4).for_each(|n| store(&self.wide[4 * at + n], wire.addresses[n]));
            }
        }
        let deltas = Deltas::between(&wires[0], &wires[1], v6);
        store(&self.line[RECORD_PORTS], pack([wires[0].ports, wires[1].ports]));
        store(&self.line[RECORD_DELTAS], pack([u32::from(deltas.ip) | u32::from(deltas.transport) << 16, created.0]));
        store(&self.line[RECORD_SEQUENCES], pack(sequences));
        store(&self.line[RECORD_SHORTCUTS], shortcuts[0].0);
        store(&self.line[RECORD_SHORTCUTS + 1], shortcuts[1].0);
    }

    /// Copies the record if it is live or pending.
    #[inline]
    pub(super) fn read(self, id: u32) -> Option<Flow> {
        let meta = self.meta();
        if meta.is(Life::Free) {
            return None;
        }
        let (forward, reply) = self.wire_tuples(meta.is_v6(), Direction::Forward);
        let tuples = [forward, reply].map(|wire| Tuple::from_wire(&wire, meta.is_v6(), meta.protocol()));
        let (sequences, created) = (self.sequences(), self.created());
        // A pending record that went live meanwhile is still the same flow.
        let later = self.meta();
        let same = meta.with_life(Life::Live).continues_as(later.with_life(Life::Live)) && !later.is(Life::Free);
        same.then_some(Flow { id, meta: later, tuples, sequences, created })
    }

    /// The forward tuple, if the record agrees with itself. The deltas cover every address and port, so they double as a
    /// checksum.
    #[inline(always)]
    pub(super) fn intact_tuple(self, meta: Meta, v6: bool) -> Option<Tuple> {
        let (forward, reply) = self.wire_tuples(v6, Direction::Forward);
        let deltas = Deltas::between(&forward, &reply, v6);
        let is_intact = meta.is_sound() && self.deltas(Direction::Forward) == deltas;
        is_intact.then(|| Tuple::from_wire(&forward, v6, meta.protocol()))
    }
}
