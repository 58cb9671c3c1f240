//! A CQ, as its producers see it.
//!
//! Each producing process has a lane of its own, so one that stops or dies blocks nobody else.
//! Entries carry a stamp from the queue's epoch, by which the reader merges the lanes in order.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use softib_transport::Completion;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::ArenaPart;
use super::part::Block;
use crate::atomic::{AtomicU32, AtomicU64, fence};
use crate::threads::is_alone;
use crate::{Errno, Error, Result};

const ARMED_FOR_ANY: u32 = 1;
const ARMED_FOR_SOLICITED: u32 = 2;
const ARMED: u32 = ARMED_FOR_ANY | ARMED_FOR_SOLICITED;

shared! {
    struct Producer {
        /// The count of published entries.
        tail: AtomicU32,
        /// `tail`, plus the entries that are reserved and not yet published.
        reserved: AtomicU32,
        /// The head when last looked at, which saves fetching the reader's cache line.
        known_head: AtomicU32,
        order: AtomicU32,
        offset: AtomicU64,
    }

    struct Consumer {
        head: AtomicU32,
    }

    struct LaneControl {
        producer: Producer,
        consumer: Consumer,
    }

    struct Arming {
        /// The armed bits, and above them a count of the events raised.
        word: AtomicU32,
        /// How many completions are to pass before one raises the event.
        skipped: AtomicU32,
    }

    struct Header {
        capacity: AtomicU32,
        lane_count: AtomicU32,
        /// While every lane holds at most `share` entries, their sum cannot overrun the queue.
        /// Once one holds more, `crowded` makes all producers add the lanes up.
        share: AtomicU32,
        crowded: AtomicU32,
        epoch: AtomicU32,
        /// Whether entries get a timestamp.
        timed: AtomicU32,
        arming: Arming,
        lanes: [LaneControl; Cq::MAX_LANES as usize],
    }
}

/// A small payload that travels in its receive's CQE, and is scattered when that is polled.
#[derive(Clone, Copy, Debug, Default, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Carried {
    /// Where the payload belongs in the receive's buffers.
    pub offset: u16,
    pub length: u16,
}

impl Carried {
    pub const MAX: usize = TIME_AT - PAYLOAD_AT;
}

#[derive(Clone, Copy, Debug, Default, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Cqe {
    pub completion: Completion,
    /// The WQE index of a send, or the slot of a receive.
    pub wqe_index: u32,
    pub carried: Carried,
}

/// A CQE and the payload that it carries. It is filled in place: passing one by value costs as much
/// as all the rest of a poll.
#[derive(Clone, Copy)]
pub struct Polled {
    pub entry: Cqe,
    pub payload: [u8; Carried::MAX],
    /// The entry's timestamp by [`clock`], if the CQ keeps times.
    pub time: u64,
}

impl From<Cqe> for Polled {
    fn from(entry: Cqe) -> Self {
        Self { entry, payload: [0; Carried::MAX], time: 0 }
    }
}

/// A slot holds its position plus one, a stamp, the CQE, the carried payload and the timestamp.
const ENTRY_LEN: usize = 128;
const ENTRY_AT: usize = 8;
const TIME_AT: usize = ENTRY_LEN - 8;
const PAYLOAD_AT: usize = ENTRY_AT + size_of::<Cqe>();

/// The adapters' clock, in nanoseconds. It is the same in every process.
pub fn clock() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

#[derive(Clone)]
pub struct Cq {
    block: Block<Header>,
    part: Arc<ArenaPart>,
}

impl Cq {
    pub const LEN: usize = size_of::<Header>();
    pub const MAX_LANES: u32 = 127;
    pub const OWNER_LANE: u32 = 0;

    pub fn open(part: &Arc<ArenaPart>, offset: u64) -> Result<Self> {
        Ok(Self { block: part.block(offset, Self::LEN)?, part: part.clone() })
    }

    pub fn lane_len(entries: u32) -> usize {
        entries as usize * ENTRY_LEN
    }

    /// The daemon adds lane `index`, of a power of two of entries, to a queue of `capacity`.
    pub fn add_lane(&self, index: u32, offset: u64, entries: u32, capacity: u32) -> Result<Lane> {
        let lane = self.open_lane(index, offset, entries)?;
        let producer = &self.block.lanes[index as usize].producer;
        producer.offset.store(offset, Relaxed);
        producer.order.store(entries.ilog2(), Relaxed);
        self.set_capacity(capacity, index + 1);
        self.block.lane_count.store(index + 1, Release);
        Ok(lane)
    }

    /// The daemon sets the CQ's capacity, and divides it among that many lanes.
    pub fn set_capacity(&self, capacity: u32, lanes: u32) {
        self.block.capacity.store(capacity, Relaxed);
        self.block.share.store(capacity / lanes, Relaxed);
        self.block.crowded.store(1, Relaxed);
    }

    /// Turns timestamps on. The owner calls this before any entry is published.
    pub fn keep_times(&self) {
        self.block.timed.store(1, Release);
    }

    #[inline]
    pub(super) fn lane_count(&self) -> u32 {
        self.block.lane_count.load(Acquire).min(Self::MAX_LANES)
    }

    pub fn lane(&self, index: u32) -> Result<Lane> {
        let damaged = || Error::new(Errno::FAULT, "a completion queue has been overwritten");
        let producer = &self.block.lanes.get(index as usize).ok_or_else(damaged)?.producer;
        let order =
            Some(producer.order.load(Relaxed)).filter(|&order| order <= 20).ok_or_else(damaged)?;
        self.open_lane(index, producer.offset.load(Relaxed), 1 << order)
    }

    fn open_lane(&self, index: u32, offset: u64, entries: u32) -> Result<Lane> {
        let slots = self.part.block(offset, Self::lane_len(entries))?;
        let control =
            self.block.part(offset_of!(Header, lanes) + index as usize * size_of::<LaneControl>());
        Ok(Lane { queue: self.clone(), slots, control, entries })
    }

    /// Arms the CQ. The event comes once `skipped` matching completions have passed, with the next.
    pub fn arm(&self, solicited_only: bool, skipped: u32) {
        let bit = if solicited_only { ARMED_FOR_SOLICITED } else { ARMED_FOR_ANY };
        self.block.arming.skipped.store(skipped, Relaxed);
        self.block.arming.word.fetch_or(bit, SeqCst);
        fence(SeqCst);
    }

    /// Whether the CQ is armed for such an entry. Call this after publishing the entry.
    #[inline]
    pub fn is_armed_for(&self, solicited: bool) -> bool {
        fence(SeqCst);
        self.block.arming.word.load(SeqCst) & if solicited { ARMED } else { ARMED_FOR_ANY } != 0
    }

    /// Disarms the CQ and counts an event, if the entry that was just published is due to raise
    /// one.
    #[inline(always)]
    pub fn fire(&self, solicited: bool) -> bool {
        self.is_armed_for(solicited)
            && self
                .block
                .arming
                .skipped
                .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
                .is_err()
            && self.fire_now()
    }

    /// Like [`Cq::fire`], whatever kind of completion the CQ is armed for.
    pub fn fire_now(&self) -> bool {
        let next = |word: u32| (word & ARMED != 0).then(|| (word | ARMED).wrapping_add(1));
        self.block.arming.word.fetch_update(SeqCst, SeqCst, next).is_ok()
    }

    /// How many events have been raised beyond the `taken` that the reader has collected.
    pub fn events_beyond(&self, taken: u32) -> u32 {
        (self.block.arming.word.load(SeqCst) & !ARMED).wrapping_sub(taken << 2) >> 2
    }

    /// Records that the reader found every lane empty.
    #[inline]
    pub(super) fn note_empty(&self) {
        if self.block.crowded.load(Relaxed) != 0 {
            self.block.crowded.store(0, Relaxed);
        }
    }

    fn occupancy(&self, end: impl Fn(&Producer) -> &AtomicU32) -> u64 {
        let lanes = &self.block.lanes[..self.lane_count() as usize];
        let held = |lane: &LaneControl| {
            ahead(end(&lane.producer).load(Acquire), lane.consumer.head.load(Acquire))
        };
        lanes.iter().map(|lane| u64::from(held(lane))).sum()
    }

    /// The entries that are published and not polled.
    pub fn unpolled(&self) -> u64 {
        self.occupancy(|producer| &producer.tail)
    }
}

/// Adds to a word that no other process changes, and returns the sum.
#[inline(always)]
fn add_among_threads(word: &AtomicU32, amount: u32) -> u32 {
    if !is_alone() {
        return word.fetch_add(amount, Relaxed).wrapping_add(amount);
    }
    let sum = word.load(Relaxed).wrapping_add(amount);
    word.store(sum, Relaxed);
    sum
}

/// How far `end` is past `head`. The head may have been read later, and so have passed it.
#[inline]
fn ahead(end: u32, head: u32) -> u32 {
    (end.wrapping_sub(head) as i32).max(0) as u32
}

pub struct Lane {
    queue: Cq,
    slots: Block<AtomicU32>,
    control: Block<LaneControl>,
    entries: u32,
}

/// Room for one CQE, which is given back unless it is used.
pub struct Reservation<'a>(&'a Lane);

impl Lane {
    #[inline]
    pub fn queue(&self) -> &Cq {
        &self.queue
    }

    #[inline]
    fn slot_at(&self, position: u32) -> usize {
        (position & (self.entries - 1)) as usize * ENTRY_LEN
    }

    /// Reserves a CQE, unless the lane or the whole CQ is full.
    #[inline(always)]
    pub fn reserve(&self) -> Option<Reservation<'_>> {
        let producer = &self.control.producer;
        let end = add_among_threads(&producer.reserved, 1);
        let reservation = Reservation(self);
        (self.is_within_share(ahead(end, producer.known_head.load(Acquire)))
            || self.has_room_up_to(end))
        .then_some(reservation)
    }

    #[inline(always)]
    fn is_within_share(&self, held: u32) -> bool {
        let header = &*self.queue.block;
        held <= header.share.load(Relaxed).min(self.entries) && header.crowded.load(Relaxed) == 0
    }

    #[inline(never)]
    fn has_room_up_to(&self, end: u32) -> bool {
        let head = self.control.consumer.head.load(Acquire);
        self.control.producer.known_head.store(head, Release);
        if self.is_within_share(ahead(end, head)) {
            return true;
        }
        self.mark_crowded();
        // Of two producers that want the last entry, at least one must count the other's reservation.
        fence(SeqCst);
        let total = self.queue.occupancy(|producer| &producer.reserved);
        ahead(end, head) <= self.entries && total <= self.queue.block.capacity.load(Relaxed).into()
    }

    fn mark_crowded(&self) {
        if self.queue.block.crowded.load(Relaxed) == 0 {
            self.queue.block.crowded.store(1, Relaxed);
        }
    }

    /// Reserves a CQE for the daemon, which decides on overruns and so counts only published
    /// entries.
    pub fn reserve_unless_overrun(&self, capacity: u32) -> Option<Reservation<'_>> {
        if self.queue.unpolled() >= capacity.into() {
            return None;
        }
        self.mark_crowded();
        self.control.producer.reserved.fetch_add(1, Relaxed);
        Some(Reservation(self))
    }

    /// Where the next entry goes.
    #[inline]
    pub fn tail(&self) -> u32 {
        self.control.producer.tail.load(Relaxed)
    }

    /// Prefetches the next slot, on which the reader may be spinning, and a later one.
    #[inline]
    pub fn prepare(&self) {
        self.slots.prefetch::<true>(self.slot_at(self.tail().wrapping_add(4)));
    }

    /// Whether the entry meant for `position` was published. The daemon asks after a producer dies.
    pub fn has_published(&self, position: u32) -> bool {
        ahead(self.tail(), position) > 0 || self.stamp_at(position).is_some()
    }

    /// Orders the lane's present entries before whatever is put into any lane later.
    pub fn seal(&self) {
        self.queue.block.epoch.fetch_add(1, AcqRel);
    }

    /// Makes the lane of a producer that has left, or died, fit for another.
    pub fn repair(&self) {
        let tail = self.tail().wrapping_add(self.stamp_at(self.tail()).is_some().into());
        self.control.producer.tail.store(tail, Release);
        self.control.producer.reserved.store(tail, Release);
    }

    /// The stamp of the entry at `position`, if that has been published.
    #[inline(always)]
    pub(super) fn stamp_at(&self, position: u32) -> Option<u32> {
        let [sequence, stamp] = self.slots.get::<[AtomicU32; 2]>(self.slot_at(position));
        (sequence.load(Acquire) == position.wrapping_add(1)).then(|| stamp.load(Relaxed))
    }

    /// The entry at `position`, if that has been published. It stays where it is.
    pub(super) fn peek(&self, position: u32) -> Option<Cqe> {
        self.stamp_at(position).and_then(|_| self.slots.read(self.slot_at(position) + ENTRY_AT))
    }

    /// Copies an entry out and frees its slot. False if it is garbled.
    #[inline(always)]
    pub(super) fn consume(&self, position: u32, into: &mut Polled) -> bool {
        let slot = self.slot_at(position);
        let is_valid = self.slots.read_into(slot + ENTRY_AT, &mut into.entry);
        match into.entry.carried.length {
            0 => {}
            // A payload this short shares a cache line with the entry.
            1..=16 => self.slots.read_bytes(slot + PAYLOAD_AT, &mut into.payload[..16]),
            _ => self.slots.read_bytes(slot + PAYLOAD_AT, &mut into.payload),
        }
        if self.queue.block.timed.load(Relaxed) != 0 {
            into.time = self.slots.read(slot + TIME_AT).unwrap_or(0);
        }
        self.control.consumer.head.store(position.wrapping_add(1), Release);
        is_valid
    }
}

impl Reservation<'_> {
    /// Appends an entry. One thread at a time may publish to a lane.
    ///
    /// With `barrier`, the entry is polled after all that is in any lane now and before all that
    /// comes later. That is needed where a work queue's completions may change lanes.
    #[inline(always)]
    pub fn publish(self, entry: &Cqe, payload: &[u8], barrier: bool) {
        let lane = std::mem::ManuallyDrop::new(self).0;
        let epoch = &lane.queue.block.epoch;
        let position = lane.tail();
        let stamp = match barrier {
            true => epoch.fetch_add(1, AcqRel).wrapping_add(1),
            false => epoch.load(Acquire),
        };
        let slot = lane.slot_at(position);
        if !payload.is_empty() {
            lane.slots.write_bytes(slot + PAYLOAD_AT, &payload[..payload.len().min(Carried::MAX)]);
        }
        if lane.queue.block.timed.load(Relaxed) != 0 {
            lane.slots.write(slot + TIME_AT, &[clock()]);
        }
        lane.slots
            .write_words::<{ size_of::<Cqe>() / 8 }>(slot + ENTRY_AT, zerocopy::transmute!(*entry));
        let [sequence, stamped] = lane.slots.get::<[AtomicU32; 2]>(slot);
        stamped.store(stamp, Relaxed);
        sequence.store(position.wrapping_add(1), Release);
        lane.control.producer.tail.store(position.wrapping_add(1), Release);
        if barrier {
            epoch.fetch_add(1, AcqRel);
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.control.producer.reserved.fetch_sub(1, Relaxed);
    }
}
