//! Whether to wait for the next command, or the network's next packet, without sleeping.
//!
//! That saves a wake-up in each round trip, but only if no other thread wants the core. Beside
//! programs that poll on every core it would make round trips several times slower.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// How long after one another is likely.
const SPIN: Duration = Duration::from_micros(60);
const LOOK_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Spinner {
    until: Option<Instant>,
    /// When to look at the load next, and whether a core was free the last time.
    look: Option<(Instant, bool)>,
    load: Option<(File, usize)>,
}

impl Spinner {
    pub fn note_work(&mut self, now: Instant) {
        self.until = Some(now + SPIN);
    }

    pub fn should_spin(&mut self, now: Instant) -> bool {
        if self.until.is_none_or(|until| until <= now) {
            return false;
        }
        if self.look.is_none_or(|(next, _)| next <= now) {
            self.look = Some((now + LOOK_INTERVAL, self.has_own_core().unwrap_or(false)));
        }
        self.look.is_some_and(|(_, is_free)| is_free)
    }

    fn has_own_core(&mut self) -> Option<bool> {
        if self.load.is_none() {
            self.load = Some((
                File::open("/proc/loadavg").ok()?,
                std::thread::available_parallelism().ok()?.get(),
            ));
        }
        let ((file, cores), mut line) = (self.load.as_ref()?, [0; 128]);
        let len = file.read_at(&mut line, 0).ok()?;
        // The fourth field counts the threads that can run now, this one among them.
        let runnable: usize =
            str::from_utf8(&line[..len]).ok()?.split([' ', '/']).nth(3)?.parse().ok()?;
        Some(runnable <= *cores)
    }
}
