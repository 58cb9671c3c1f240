//! Numbers that a stranger on the network cannot predict.

use std::hash::{BuildHasher, RandomState};

/// A counter under a keyed hash, whose key the standard library draws from the system.
#[derive(Debug, Default)]
pub struct Random {
    key: RandomState,
    count: u64,
}

impl Random {
    pub fn draw(&mut self) -> u32 {
        self.count += 1;
        self.key.hash_one(self.count) as u32
    }
}
