//! Keeping a program that registers a buffer for each message from spending its time on getting
//! those buffers mapped.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Mapping short-lived MRs may take at most one part in this many of the time.
const SHARE: u32 = 32;

/// Until a size class has once used up its share, the share is reckoned over this long. So a few
/// short-lived MRs do not stop the mapping.
const WINDOW: Duration = Duration::from_millis(800);

fn read(clock: ClockId) -> Duration {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default()
}

/// The CPU time of the calling thread. Waiting for a core does not count.
pub fn time_spent() -> Duration {
    read(ClockId::ThreadCPUTime)
}

#[derive(Clone, Copy)]
struct Size {
    next: Duration,
    has_run_out: bool,
}

/// A budget for each power of two of sizes, so that a pool that is registered once does not suffer
/// for small buffers that come and go.
pub struct Pacing([Size; usize::BITS as usize]);

impl Default for Pacing {
    fn default() -> Self {
        Self::new()
    }
}

impl Pacing {
    pub const fn new() -> Self {
        Self([Size { next: Duration::ZERO, has_run_out: false }; usize::BITS as usize])
    }

    pub fn allows(&mut self, len: usize) -> bool {
        let size = &mut self.0[len.ilog2() as usize];
        let is_due = size.next <= read(ClockId::Monotonic);
        size.has_run_out |= !is_due;
        is_due
    }

    /// Charges the `cost` of having mapped a range that no MR holds any more.
    pub fn charge(&mut self, len: usize, cost: Duration) {
        let size = &mut self.0[len.ilog2() as usize];
        let window = if size.has_run_out { Duration::ZERO } else { WINDOW };
        size.next = size.next.max(read(ClockId::Monotonic).saturating_sub(window)) + SHARE * cost;
    }
}
