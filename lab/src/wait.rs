//! Waiting for conditions.

use std::thread;
use std::time::{Duration, Instant};

/// How long to wait for what should happen. Only a failing test waits this long, so it suits a very busy machine.
pub const DEADLINE: Duration = Duration::from_secs(30);

/// How long to wait for what should not happen: thousands of the lab's round trips.
pub const SILENCE: Duration = Duration::from_millis(250);

/// Polls until `check` gives a value, and panics after [`DEADLINE`].
#[track_caller]
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    wait_up_to(DEADLINE, what, check)
}

/// Polls until `holds`, and panics after [`DEADLINE`].
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Polls until `check` gives a value, and panics after `limit`.
#[track_caller]
pub fn wait_up_to<T>(limit: Duration, what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
