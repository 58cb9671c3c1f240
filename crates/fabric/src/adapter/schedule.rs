//! Which queue pairs have work now, and which will at a known time.

use std::collections::VecDeque;
use std::time::Instant;

use rustc_hash::FxHashSet;
use softib_device::protocol::Handle;

use crate::timers::Timers;

#[derive(Default)]
pub struct Schedule {
    ready: VecDeque<Handle>,
    queued: FxHashSet<Handle>,
    timers: Timers<Handle>,
}

impl Schedule {
    pub fn enqueue(&mut self, queue_pair: Handle) {
        if self.queued.insert(queue_pair) {
            self.ready.push_back(queue_pair);
        }
    }

    pub fn set_timer(&mut self, queue_pair: Handle, deadline: Option<Instant>) {
        self.timers.set(queue_pair, deadline);
    }

    pub fn forget(&mut self, queue_pair: Handle) {
        self.set_timer(queue_pair, None);
        self.queued.remove(&queue_pair);
    }

    pub fn next(&mut self, now: Instant) -> Option<Handle> {
        while let Some(queue_pair) = self.timers.pop_due(now) {
            self.enqueue(queue_pair);
        }
        std::iter::from_fn(|| self.ready.pop_front())
            .find(|queue_pair| self.queued.remove(queue_pair))
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        if self.ready.is_empty() { self.timers.earliest() } else { Some(now) }
    }
}
