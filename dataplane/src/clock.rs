//! The dataplane's coarse time. Callers read the clock; nothing in this crate does.

use std::time::Duration;

use crate::layout::TICK_MILLIS;

/// A moment, in steps of 256 ms from any fixed origin. It wraps after 34 years.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tick(pub(crate) u32);

impl Tick {
    /// The tick that holds the moment `elapsed` after the origin.
    pub fn at(elapsed: Duration) -> Self {
        Self((elapsed.as_millis() / u128::from(TICK_MILLIS)) as u32)
    }

    /// Ticks since `earlier`; zero if that is ahead, as another worker's reading may be.
    pub(crate) fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0).cast_signed().max(0).cast_unsigned()
    }

    pub(crate) fn duration(ticks: u32) -> Duration {
        Duration::from_millis(u64::from(ticks) * TICK_MILLIS)
    }

    pub(crate) fn minus(self, time: Duration) -> Self {
        Self(self.0.wrapping_sub(Self::at(time).0))
    }

    /// The fewest ticks that last `seconds`, capped well below the point where a flow's idle time wraps.
    pub(crate) const fn span(seconds: u32) -> u32 {
        let ticks = (seconds as u64 * 1000).div_ceil(TICK_MILLIS);
        if ticks > 1 << 25 { 1 << 25 } else { ticks as u32 }
    }
}
