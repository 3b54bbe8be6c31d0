//! Keeps work that follows a stream of changes from taking more than a small share of the control thread's time.

use std::time::{Duration, Instant};

/// The work may take one part in this many.
const SHARE: u32 = 25;

#[derive(Default)]
pub(super) struct Pace {
    is_behind: bool,
    rests_until: Option<Instant>,
}

impl Pace {
    /// Notes a change since the work was last done.
    pub fn fall_behind(&mut self) {
        self.is_behind = true;
    }

    pub fn is_due(&self) -> bool {
        self.is_behind && self.rests_until.is_none_or(|until| Instant::now() >= until)
    }

    pub fn catch_up(&mut self, took: Duration) {
        *self = Self { is_behind: false, rests_until: Some(Instant::now() + took * SHARE) };
    }
}
