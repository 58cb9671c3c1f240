//! What a poster records of its work under one grant, for the daemon to account for or to finish.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use softib_transport::{Footprint, Traffic};
use softib_wire::Operation;

use super::ArenaPart;
use super::part::Block;
use crate::Result;
use crate::atomic::AtomicU64;

shared! {
    struct Header {
        intent: AtomicU64,
        /// The fields of a [`Tally`].
        counts: [AtomicU64; COUNTS],
        /// One more than the sends and writes that had been counted when one last had to wait.
        last_wait: AtomicU64,
    }
}

/// Where each count is. Those of traffic come first, and the commonest share their cache line.
const SENDS: usize = 5;
const WRITES: usize = 6;
const READS: usize = 7;
const ATOMICS: usize = 8;
const WAITS: usize = 9;
const COUNTS: usize = 10;

/// How far a poster has come with filling a receive. It records each step before it takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    None,
    Claiming {
        slot: u32,
    },
    /// The completion goes at `position` of the poster's lane.
    Publishing {
        slot: u32,
        position: u32,
    },
}

/// The traffic that a grant's requests would have caused as packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub messages: u64,
    /// These are among the messages.
    pub writes: u64,
    pub reads: u64,
    pub atomics: u64,
    /// The messages that found no receive at first, and so would have met an RNR NAK.
    pub waits: u64,
    pub sequence_numbers: u64,
    pub requests: Traffic,
    pub responses: Traffic,
}

pub struct Grant {
    block: Block<Header>,
    collected: [u64; COUNTS],
}

impl Grant {
    pub const LEN: usize = size_of::<Header>();

    pub fn open(part: &Arc<ArenaPart>, offset: u64) -> Result<Self> {
        Ok(Self { block: part.block(offset, Self::LEN)?, collected: [0; COUNTS] })
    }

    #[inline]
    pub fn intend(&self, intent: Intent) {
        let word = match intent {
            Intent::None => 0,
            Intent::Claiming { slot } => u64::from(slot) << 2 | 1,
            Intent::Publishing { slot, position } => {
                u64::from(position) << 32 | u64::from(slot) << 2 | 2
            }
        };
        self.block.intent.store(word, Release);
    }

    pub fn intent(&self) -> Intent {
        let word = self.block.intent.load(Acquire);
        let slot = word as u32 >> 2;
        let position = (word >> 32) as u32;
        match word & 3 {
            1 => Intent::Claiming { slot },
            2 => Intent::Publishing { slot, position },
            _ => Intent::None,
        }
    }

    /// Adds one message to the tally. Only a poster that has entered the send queue may call this.
    #[inline(always)]
    pub fn count(&self, operation: Operation, message: Footprint) {
        let Footprint { sequence_numbers, requests, responses } = message;
        let amounts = [
            sequence_numbers.into(),
            requests.packets,
            requests.bytes,
            responses.packets,
            responses.bytes,
        ];
        amounts.into_iter().enumerate().for_each(|(index, amount)| self.add(index, amount));
        let kind = match operation {
            Operation::Send => SENDS,
            Operation::Write | Operation::AtomicWrite => WRITES,
            Operation::Read => READS,
            _ => ATOMICS,
        };
        self.add(kind, 1);
    }

    /// Notes that the next message has found no receive. It counts once, however often it is tried.
    #[cold]
    pub fn count_wait(&self) {
        let [sends, writes] = [SENDS, WRITES].map(|kind| self.block.counts[kind].load(Relaxed));
        let message = sends.wrapping_add(writes).wrapping_add(1);
        if self.block.last_wait.load(Relaxed) != message {
            self.block.last_wait.store(message, Relaxed);
            self.add(WAITS, 1);
        }
    }

    #[inline(always)]
    fn add(&self, index: usize, amount: u64) {
        let count = &self.block.counts[index];
        count.store(count.load(Relaxed).wrapping_add(amount), Release);
    }

    /// What has been counted since the last call.
    pub fn collect(&mut self) -> Tally {
        let now = self.block.counts.each_ref().map(|count| count.load(Acquire));
        let before = std::mem::replace(&mut self.collected, now);
        let added = |index: usize| now[index].wrapping_sub(before[index]);
        let traffic = |index| Traffic { packets: added(index), bytes: added(index + 1) };
        Tally {
            messages: (SENDS..=ATOMICS).map(added).fold(0, u64::wrapping_add),
            writes: added(WRITES),
            reads: added(READS),
            atomics: added(ATOMICS),
            waits: added(WAITS),
            sequence_numbers: added(0),
            requests: traffic(1),
            responses: traffic(3),
        }
    }
}
