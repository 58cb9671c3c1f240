//! Asynchronous events, in a ring laid out like the event queue of a Hermon adapter.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::window::Block;
use super::{Counter, Window};
use crate::Result;
use crate::protocol::Handle;

/// An event's type, which is also its bit in an [`EventMask`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum EventKind {
    PathMigrated = 0x01,
    CommunicationEstablished = 0x02,
    SendQueueDrained = 0x03,
    CompletionQueueError = 0x04,
    WorkQueueCatastrophe = 0x05,
    PathMigrationFailed = 0x07,
    InternalError = 0x08,
    PortStateChange = 0x09,
    InvalidRequest = 0x10,
    AccessViolation = 0x11,
    LastReceiveReached = 0x13,
    ReceiveLimitReached = 0x14,
    ClientReregister = 0x16,
    PortManagement = 0x1d,
}

impl EventKind {
    /// Whether its subject is a port's number, and not an object.
    pub fn is_of_port(self) -> bool {
        matches!(self, Self::PortStateChange | Self::ClientReregister | Self::PortManagement)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortEvent {
    Down,
    Active,
    Reregister,
    Lid,
    Gid,
    Pkeys,
    Manager,
}

impl PortEvent {
    /// Its type and subtype.
    pub const fn code(self) -> (EventKind, u8) {
        match self {
            Self::Down => (EventKind::PortStateChange, 1),
            Self::Active => (EventKind::PortStateChange, 4),
            Self::Reregister => (EventKind::ClientReregister, 0),
            Self::Lid => (EventKind::PortManagement, 1),
            Self::Gid => (EventKind::PortManagement, 2),
            Self::Pkeys => (EventKind::PortManagement, 3),
            Self::Manager => (EventKind::PortManagement, 4),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct EventMask(pub u64);

impl EventMask {
    /// Everything but completions, which go to channels.
    pub const ASYNCHRONOUS: Self = Self(!1);

    pub fn selects(self, kind: EventKind) -> bool {
        self.0 >> kind as u8 & 1 == 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuedEvent {
    pub kind: EventKind,
    pub subtype: u8,
    /// The handle of an object, or the number of a port.
    pub subject: u32,
}

impl QueuedEvent {
    pub fn concerns(&self, object: Handle) -> bool {
        self.subject == object.0 && !self.kind.is_of_port()
    }
}

const ENTRIES: u32 = 128;
const ENTRY_LEN: usize = 32;

/// An entry's bytes 28 to 31, when the owner bit is set.
const OWNER: u32 = u32::from_ne_bytes([0, 0, 0, 0x80]);

shared! {
    struct Header {
        consumed: AtomicU32,
        /// The daemon is keeping events that did not fit, and wants to hear when there is room.
        backlogged: AtomicU32,
    }
}

/// One end of the ring. An entry is ready when its owner bit equals the parity of the lap.
pub struct EventQueue {
    block: Block<Header>,
    /// The entries that this end has written, or read.
    position: u32,
    pub counter: Counter,
}

impl EventQueue {
    pub const LEN: usize = size_of::<Header>() + ENTRIES as usize * ENTRY_LEN;

    pub fn create(window: &Arc<Window>, offset: u64) -> Result<Self> {
        let queue = Self::open(window, offset, Counter::create()?)?;
        (0..ENTRIES).for_each(|position| queue.owner(position).store(OWNER, Release));
        Ok(queue)
    }

    pub fn open(window: &Arc<Window>, offset: u64, counter: Counter) -> Result<Self> {
        Ok(Self { block: window.block(offset, Self::LEN)?, position: 0, counter })
    }

    fn entry_at(position: u32) -> usize {
        size_of::<Header>() + (position % ENTRIES) as usize * ENTRY_LEN
    }

    fn owner(&self, position: u32) -> &AtomicU32 {
        self.block.get(Self::entry_at(position) + ENTRY_LEN - 4)
    }

    fn ready_mark(&self) -> u32 {
        OWNER * (self.position / ENTRIES % 2)
    }

    /// Returns false if the ring is full, after asking the reader to say when it no longer is.
    pub fn push(&mut self, event: QueuedEvent) -> bool {
        let is_full = || self.position.wrapping_sub(self.block.consumed.load(SeqCst)) >= ENTRIES;
        if is_full() {
            self.block.backlogged.store(1, SeqCst);
            if is_full() {
                return false;
            }
        }
        let fields = [[0, event.kind as u8, 0, event.subtype], event.subject.to_be_bytes()];
        self.block.write(Self::entry_at(self.position), &fields);
        self.owner(self.position).store(self.ready_mark(), Release);
        self.position = self.position.wrapping_add(1);
        self.counter.raise();
        true
    }

    pub fn pop(&mut self) -> Option<QueuedEvent> {
        if self.owner(self.position).load(Acquire) & OWNER != self.ready_mark() {
            return None;
        }
        let [[_, kind, _, subtype], subject] =
            self.block.read::<[[u8; 4]; 2]>(Self::entry_at(self.position))?;
        self.position = self.position.wrapping_add(1);
        self.block.consumed.store(self.position, SeqCst);
        let kind = EventKind::try_read_from_bytes(&[kind]).ok()?;
        Some(QueuedEvent { kind, subtype, subject: u32::from_be_bytes(subject) })
    }

    /// After popping: whether to tell the daemon that there is room.
    pub fn take_backlogged(&self) -> bool {
        self.block.backlogged.swap(0, SeqCst) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::super::Arena;
    use super::*;

    #[test]
    fn the_owner_bit_tells_laps_apart_and_a_full_ring_loses_nothing() {
        let window = Arena::create().unwrap().queues;
        let mut writer = EventQueue::create(&window, 0).unwrap();
        let mut reader = EventQueue::open(&window, 0, Counter::create().unwrap()).unwrap();
        let event =
            |subject| QueuedEvent { kind: EventKind::SendQueueDrained, subtype: 1, subject };
        for lap in 0..3 {
            assert_eq!(reader.pop(), None);
            assert!((0..ENTRIES).all(|n| writer.push(event(lap + n))) && !writer.push(event(0)));
            assert!((0..ENTRIES).all(|n| reader.pop() == Some(event(lap + n))));
            assert!(reader.take_backlogged() && !reader.take_backlogged());
        }
    }
}
