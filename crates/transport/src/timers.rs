//! At most one deadline for each key.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::time::Instant;

use rustc_hash::FxHashMap;

pub struct Timers<K> {
    ordered: BTreeSet<(Instant, K)>,
    deadlines: FxHashMap<K, Instant>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { ordered: BTreeSet::new(), deadlines: FxHashMap::default() }
    }
}

impl<K: Copy + Ord + Hash> Timers<K> {
    pub fn set(&mut self, key: K, deadline: Option<Instant>) {
        if let Some(old) = self.deadlines.remove(&key) {
            self.ordered.remove(&(old, key));
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert(key, deadline);
            self.ordered.insert((deadline, key));
        }
    }

    pub fn earliest(&self) -> Option<Instant> {
        self.ordered.first().map(|&(deadline, _)| deadline)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        let &(_, key) = self.ordered.first().filter(|&&(deadline, _)| deadline <= now)?;
        self.set(key, None);
        Some(key)
    }
}
