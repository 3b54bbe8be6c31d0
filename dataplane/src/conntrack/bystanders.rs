//! The connections that are not ours, as the programs see them leave. A new flow must not take one's tuple.
//!
//! `runtime/bpf/bystanders.h` keeps the words. This side reads them, and adds those that were open before the programs came.

use std::net::SocketAddr;

use super::storage::FlowTable;
use super::table::Flows;
use super::word::{Line, load, store};
use crate::address::{Tuple, spread};
use crate::clock::Tick;
use crate::hint::prefetch;
use crate::layout::*;
use crate::spec::Protocol;

fn seen(now: Tick) -> u64 {
    (now.0 >> SEEN_SHIFT).into()
}

fn is_live(word: u64, now: Tick) -> bool {
    // The programs' clock may be one unit ahead.
    let age = (seen(now) + 1).wrapping_sub(field(word, BYSTANDER_SEEN)) & BYSTANDER_SEEN;
    let state = field(word, BYSTANDER_STATE);
    state != 0 && age <= if matches!(state, STATE_MID_STREAM | STATE_PROVEN) { LONG_LIFE } else { SHORT_LIFE }
}

impl Flows<'_> {
    /// The line of the packets that leave with a tuple of this hash. There is none where there are no programs.
    #[inline(always)]
    fn bystanders_line(&self, hash: u64) -> Option<&Line> {
        self.bystanders.get(spread(hash, self.bystanders.len()))
    }

    #[inline(always)]
    pub fn prefetch_bystanders(&self, hash: u64) {
        prefetch(self.bystanders.as_ptr().wrapping_add(spread(hash, self.bystanders.len())));
    }

    /// Whether a connection that is not ours leaves with a tuple of this hash, and has these flags.
    #[inline(always)]
    pub fn has_bystander(&self, hash: u64, flags: u64, now: Tick) -> bool {
        let Some(line) = self.bystanders_line(hash) else { return false };
        for word in line {
            let word = load(word);
            if word & (BYSTANDER_TAG | flags) == placed(hash, BYSTANDER_TAG) | flags {
                std::hint::cold_path();
                if is_live(word, now) {
                    return true;
                }
            }
        }
        false
    }

    /// Whether neither a flow nor a bystander has a reply tuple, by its hash and that of its reverse.
    #[inline(always)]
    pub fn is_free(&self, hash: u64, leaving_hash: u64, now: Tick) -> bool {
        !self.index.has_tag(hash) && !self.has_bystander(leaving_hash, 0, now)
    }

    #[inline(always)]
    fn answers(&self, reply: &Tuple, flags: u64, now: Tick) -> bool {
        self.has_bystander(self.key.hash(&reply.reversed()), flags, now)
    }

    /// Whether packets with the tuple `reply` answer a connection that is not ours.
    #[inline(always)]
    pub fn answers_bystander(&self, reply: &Tuple, now: Tick) -> bool {
        self.answers(reply, 0, now)
    }

    /// Whether packets with the tuple `reply` go back to the end that opened a connection that is not ours.
    pub fn answers_opener(&self, reply: &Tuple, now: Tick) -> bool {
        self.answers(reply, BYSTANDER_OPENER, now)
    }

    /// Whether such packets answer a connection that was opened from one of the host's own addresses.
    pub fn answers_host(&self, reply: &Tuple, now: Tick) -> bool {
        self.answers(reply, BYSTANDER_OWN, now)
    }
}

impl FlowTable {
    /// Notes one direction of an open connection, as its packets leave. `opener` is `Some` for the direction of its first
    /// packet, and says whether that came from an address of the host's.
    pub fn note_bystander(
        &self,
        protocol: Protocol,
        from: SocketAddr,
        to: SocketAddr,
        opener: Option<bool>,
        now: Tick,
    ) {
        let flows = self.flows();
        let hash = flows.key.hash(&Tuple::new(protocol, from, to));
        let (Some(line), tag) = (flows.bystanders_line(hash), placed(hash, BYSTANDER_TAG)) else { return };
        let state = if protocol == Protocol::Tcp { STATE_PROVEN } else { STATE_ANSWERED };
        let word = tag
            | opener.map_or(0, |is_own| BYSTANDER_OPENER | placed(is_own.into(), BYSTANDER_OWN))
            | placed(state, BYSTANDER_STATE)
            | placed(seen(now), BYSTANDER_SEEN);
        let place = line
            .iter()
            .find(|it| load(it) & BYSTANDER_TAG == tag)
            .or_else(|| line.iter().find(|it| !is_live(load(it), now)));
        place.into_iter().for_each(|place| store(place, word));
    }
}
