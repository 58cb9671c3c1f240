//! Which queue pairs have work now, and which will at a known time.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use rustc_hash::FxHashSet;
use softib_device::protocol::Handle;

use super::Table;

#[derive(Default)]
pub struct Schedule {
    ready: VecDeque<Handle>,
    queued: FxHashSet<Handle>,
    timers: BTreeSet<(Instant, Handle)>,
    deadlines: Table<Instant>,
}

impl Schedule {
    pub fn enqueue(&mut self, queue_pair: Handle) {
        if self.queued.insert(queue_pair) {
            self.ready.push_back(queue_pair);
        }
    }

    pub fn set_timer(&mut self, queue_pair: Handle, deadline: Option<Instant>) {
        if let Some(old) = self.deadlines.remove(&queue_pair) {
            self.timers.remove(&(old, queue_pair));
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert(queue_pair, deadline);
            self.timers.insert((deadline, queue_pair));
        }
    }

    pub fn forget(&mut self, queue_pair: Handle) {
        self.set_timer(queue_pair, None);
        self.queued.remove(&queue_pair);
    }

    pub fn next(&mut self, now: Instant) -> Option<Handle> {
        while let Some(&(deadline, queue_pair)) = self.timers.first()
            && deadline <= now
        {
            self.set_timer(queue_pair, None);
            self.enqueue(queue_pair);
        }
        std::iter::from_fn(|| self.ready.pop_front())
            .find(|queue_pair| self.queued.remove(queue_pair))
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        if self.ready.is_empty() {
            self.timers.first().map(|&(deadline, _)| deadline)
        } else {
            Some(now)
        }
    }
}
