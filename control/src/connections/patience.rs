//! How long a sink that has no room may hold up the log, and with it whatever is ending many flows.
//!
//! Ending many flows fills a sink within milliseconds, and a sound disk or link may pause for longer than that. One that has
//! stalled must not be waited for at every record.

use std::time::{Duration, Instant};

/// A sink that has had room for this long has recovered.
const RECOVERY: Duration = Duration::from_secs(10);

pub(super) struct Patience {
    whole: Duration,
    left: Duration,
    last_full: Instant,
}

impl Patience {
    pub fn new(whole: Duration) -> Self {
        Self { whole, left: whole, last_full: Instant::now() }
    }

    /// Call it whenever the sink is full. If any time is left, `wait` may take that long to wait for room.
    pub fn spend(&mut self, wait: impl FnOnce(Duration)) {
        let since = Instant::now();
        if since - self.last_full >= RECOVERY {
            self.left = self.whole;
        }
        if !self.left.is_zero() {
            wait(self.left);
        }
        self.last_full = Instant::now();
        self.left = self.left.saturating_sub(self.last_full - since);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sink_that_stalls_is_not_waited_for_again_until_it_has_recovered() {
        let whole = Duration::from_millis(1);
        let mut patience = Patience::new(whole);
        let mut wait_after = |with_room: Duration| {
            let mut waited = None;
            patience.last_full -= with_room;
            patience.spend(|left| std::thread::sleep(*waited.insert(left)));
            waited
        };
        assert_eq!(wait_after(Duration::ZERO), Some(whole));
        assert_eq!([RECOVERY / 2; 3].map(&mut wait_after), [None; 3]);
        assert_eq!([RECOVERY, Duration::ZERO].map(wait_after), [Some(whole), None]);
    }
}
