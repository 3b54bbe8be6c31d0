//! The first packets of ordinary Service flows, which a flood or a busy Service brings by the batch.
//!
//! `decide` takes the judge's decisions for a whole batch and changes nothing; `open` then makes each flow in its turn.
//! Whatever is refused, or is at all unusual, is left untouched for the general path, which comes to the same decisions
//! one packet at a time.

mod decide;
mod open;

use arrayvec::ArrayVec;

use self::decide::Decider;
use self::open::Opener;
use super::lookahead::Lookahead;
use super::{Context, Frame, MAX_BATCH};
use crate::address::{Addr, Tuple};
use crate::conntrack::{Flags, Shortcut};
use crate::counters::Counters;
use crate::cpu::Cpu;
use crate::nat::Tries;
use crate::packet::plain::{Plain, Shape, WireTuple, by_shape};

/// A flow that is decided, unless the SNAT port of its first try is taken.
struct Decided<'a> {
    position: u8,
    flags: Flags,
    shortcut: Shortcut,
    /// `None` if the source is kept.
    snat: Option<Tries<'a>>,
    reply: WireTuple,
    /// Of the forward tuple, and of `reply`.
    hashes: [u64; 2],
}

const _: () = assert!(MAX_BATCH <= 1 << u8::BITS);

/// The address again, in a form from which the compiler can tell its family.
#[inline(always)]
fn of_family<const V6: bool>(address: Addr) -> Addr {
    if V6 { address } else { Addr::v4(address.0 as u32) }
}

#[inline(always)]
fn to_wire<const V6: bool>(tuple: Tuple) -> WireTuple {
    Tuple { src: of_family::<V6>(tuple.src), dst: of_family::<V6>(tuple.dst), ..tuple }.to_wire()
}

/// The new flows of at most `MAX_BATCH` frames.
pub(super) struct Fresh<'a> {
    context: &'a Context<'a>,
    counters: &'a Counters,
    /// Grouped by shape, and within that in the order of the batch.
    decided: ArrayVec<Decided<'a>, MAX_BATCH>,
    /// For each shape that has been met, the part of `decided` that is still to be opened.
    waiting: [Option<(usize, usize)>; Shape::COUNT],
}

impl<'a> Fresh<'a> {
    #[inline(always)]
    pub fn new(context: &'a Context<'a>, counters: &'a Counters) -> Self {
        Self { context, counters, decided: ArrayVec::new(), waiting: [None; _] }
    }

    /// Opens flows for the frames from `at` on for as long as it can, and returns the position of the first that it cannot.
    #[inline(always)]
    pub fn open_from(&mut self, cpu: Cpu, lookahead: &mut Lookahead, frames: &mut [Frame<'_>], at: usize) -> usize {
        by_shape!(lookahead.unknown(at).0, self.open_run(cpu, lookahead, frames, at), at)
    }

    #[inline(never)]
    fn open_run<const V6: bool, const TCP: bool>(
        &mut self,
        cpu: Cpu,
        lookahead: &mut Lookahead,
        frames: &mut [Frame<'_>],
        at: usize,
    ) -> usize {
        let Self { context, counters, decided, waiting } = self;
        let opener = Opener::<V6, TCP>::new(context, counters);
        let (next, end) = waiting[Plain::<V6, TCP>::SHAPE as usize].get_or_insert_with(|| {
            let first = decided.len();
            Decider::<V6, TCP>::new(context, counters).decide_from(cpu, lookahead, frames, at, decided);
            opener.begin(decided.get(first..).unwrap_or_default());
            (first, decided.len())
        });
        opener.open_from(cpu, decided.get(..*end).unwrap_or_default(), next, frames, at)
    }
}
