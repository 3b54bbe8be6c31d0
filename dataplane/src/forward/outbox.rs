//! The frames that a batch gives rise to: answers and fragments.

use std::ops::Range;

use crate::route::OutPort;

/// The new frames of one batch.
pub struct Outbox {
    arena: Box<[u8]>,
    /// For each frame: the position in the batch of the frame that caused it, its way out, and its bytes in `arena`.
    entries: Vec<(usize, OutPort, Range<usize>)>,
}

impl Outbox {
    /// A batch whose frames add up to no more than this cannot overflow the outbox at any usual MTU.
    pub const SAFE_BATCH_BYTES: usize = 1 << 20;
    const ENTRIES: usize = 1 << 13;

    pub(super) fn new() -> Self {
        Self { arena: vec![0; 4 * Self::SAFE_BATCH_BYTES].into(), entries: Vec::with_capacity(Self::ENTRIES) }
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
    }

    /// Has `build` write a frame of at most `room` bytes and return its length; `None` if there is no room.
    pub(super) fn push(
        &mut self,
        cause: usize,
        out_port: OutPort,
        room: usize,
        build: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<()> {
        let start = self.entries.last().map_or(0, |(.., bytes)| bytes.end);
        let buffer = self.arena.get_mut(start..start + room).filter(|_| self.entries.len() < Self::ENTRIES)?;
        let len = build(buffer).min(room);
        self.entries.push((cause, out_port, start..start + len));
        Some(())
    }

    /// Takes back all that was pushed for `cause`.
    pub(super) fn withdraw(&mut self, cause: usize) {
        while self.entries.pop_if(|entry| entry.0 == cause).is_some() {}
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// As `iter`, for a sender that may have to relabel them.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, OutPort, &mut [u8])> {
        let mut rest = &mut *self.arena;
        (self.entries.iter()).map(move |(cause, out_port, bytes)| {
            (*cause, *out_port, rest.split_off_mut(..bytes.len()).unwrap_or_default())
        })
    }

    /// In order: the position in the batch of the frame that caused it, where it goes, and the frame.
    pub fn iter(&self) -> impl Iterator<Item = (usize, OutPort, &[u8])> {
        self.entries
            .iter()
            .map(|(cause, out_port, bytes)| (*cause, *out_port, self.arena.get(bytes.clone()).unwrap_or_default()))
    }
}
