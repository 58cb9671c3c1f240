//! What each process shows the daemon: its doorbell, and the keys that it is using right now.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::Window;
use super::window::Block;
use crate::Result;
use crate::atomic::AtomicU64;

const HAZARDS: usize = 32;
const BELL_WORDS: usize = ProcessBlock::BELLS as usize / 64;

shared! {
    struct HazardSlot {
        /// Two keys, or zero when the slot is free.
        keys: AtomicU64,
    }

    struct Header {
        hazards: [HazardSlot; HAZARDS],
        /// The daemon has stopped serving the process, which is to act as if the daemon had died.
        evicted: AtomicU64,
        /// How often the process has heard from a peer, if it gets explanations.
        arrivals: AtomicU64,
        /// A bit for each word of `bells` that has one set.
        summary: [AtomicU64; BELL_WORDS / 64],
        bells: [AtomicU64; BELL_WORDS],
    }
}

pub struct ProcessBlock(Block<Header>);

/// Holds up the deregistration of two keys. Look a key up after naming it here, never before.
pub struct Hazard<'a>(&'a AtomicU64);

impl ProcessBlock {
    /// The most queue pairs in one process.
    pub const BELLS: u32 = 1 << 18;
    pub const LEN: usize = size_of::<Header>();

    pub fn open(window: &Arc<Window>, offset: u64) -> Result<Self> {
        window.block(offset, Self::LEN).map(Self)
    }

    pub fn evict(&self) {
        self.0.evicted.store(1, SeqCst);
    }

    #[inline]
    pub fn is_evicted(&self) -> bool {
        self.0.evicted.load(SeqCst) != 0
    }

    pub fn count_arrival(&self) {
        self.0.arrivals.fetch_add(1, SeqCst);
    }

    pub fn arrivals(&self) -> u64 {
        self.0.arrivals.load(SeqCst)
    }

    /// Returns whether the daemon must be woken, which is so unless the bell was ringing already.
    pub fn ring(&self, bell: u32) -> bool {
        let (word, bit) = (bell as usize / 64 % BELL_WORDS, 1 << (bell % 64));
        let fresh = self.0.bells[word].fetch_or(bit, SeqCst) & bit == 0;
        if fresh {
            self.0.summary[word / 64].fetch_or(1 << (word % 64), SeqCst);
        }
        fresh
    }

    /// Silences the bells that are ringing, and returns them.
    pub fn answer(&self) -> Vec<u32> {
        let take = |word: &AtomicU64, index: usize| {
            let mut bits = if word.load(SeqCst) == 0 { 0 } else { word.swap(0, SeqCst) };
            std::iter::from_fn(move || {
                let bit = (bits != 0).then(|| bits.trailing_zeros())?;
                bits &= bits - 1;
                Some(index * 64 + bit as usize)
            })
        };
        let words = self.0.summary.iter().enumerate().flat_map(|(index, word)| take(word, index));
        words.flat_map(|index| take(&self.0.bells[index], index)).map(|bell| bell as u32).collect()
    }

    /// Takes a free slot for the two keys. `hint` spreads callers over the slots.
    #[inline(always)]
    pub fn hazard(&self, hint: u32, keys: [u32; 2]) -> Hazard<'_> {
        let keys = pack(keys);
        self.try_hazard(hint as usize, keys)
            .unwrap_or_else(|| self.wait_for_hazard(hint as usize, keys))
    }

    #[inline(always)]
    fn try_hazard(&self, index: usize, keys: u64) -> Option<Hazard<'_>> {
        let slot = &self.0.hazards[index % HAZARDS].keys;
        slot.compare_exchange(0, keys, SeqCst, Relaxed).is_ok().then(|| Hazard(slot))
    }

    #[cold]
    fn wait_for_hazard(&self, mut index: usize, keys: u64) -> Hazard<'_> {
        loop {
            index += 1;
            match self.try_hazard(index, keys) {
                Some(hazard) => return hazard,
                None if index.is_multiple_of(HAZARDS) => std::thread::yield_now(),
                None => {}
            }
        }
    }

    pub fn is_using(&self, key: u32) -> bool {
        let mut slots = self.0.hazards.iter().map(|slot| slot.keys.load(SeqCst));
        slots.any(|keys| keys as u32 == key || (keys >> 32) as u32 == key)
    }
}

/// Neither zero nor one is anyone's key, but a slot that held zero would look free.
#[inline(always)]
fn pack(keys: [u32; 2]) -> u64 {
    (u64::from(keys[0]) << 32 | u64::from(keys[1])).max(1)
}

impl Drop for Hazard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::super::Arena;
    use super::*;

    fn block() -> ProcessBlock {
        ProcessBlock::open(&Arena::create().unwrap().queues, 0).unwrap()
    }

    #[test]
    fn a_bell_wakes_the_daemon_once_until_it_is_answered() {
        let (block, last) = (block(), ProcessBlock::BELLS - 1);
        assert_eq!([last, 0, 64, 0].map(|bell| block.ring(bell)), [true, true, true, false]);
        assert_eq!((block.answer(), block.answer()), (vec![0, 64, last], vec![]));
        assert!(block.ring(0));
    }

    #[test]
    fn hazards_with_one_hint_do_not_hide_each_other() {
        let block = block();
        let (first, _second) = (block.hazard(3, [0, 0x100]), block.hazard(3, [0x200, 0x300]));
        assert!([0x100, 0x200, 0x300].into_iter().all(|key| block.is_using(key)));
        drop(first);
        assert!(!block.is_using(0x100) && block.is_using(0x200));
    }
}
