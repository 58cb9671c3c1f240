//! Asynchronous events, and the queues that select them.

use std::os::fd::BorrowedFd;

use softib_provider::{EventKind as Kind, EventMask, EventQueueKind, PortEvent, lock};

use crate::adapter::Names;
use crate::error::Public;
use crate::source::{Hub, Sealed};
use crate::tree::{Owned, Rank, Resource};
use crate::{Adapter, ObjectId, Result, Source};

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident,)*) => {
        /// What has happened. `Display` gives the name that `softib events` has for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[doc(alias = "ib_get_async_event_str")]
        pub enum EventKind { $($(#[$doc])* $kind,)* }

        impl EventKind {
            /// In the order of their bits.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            fn inner(self) -> Kind {
                match self { $(Self::$kind => Kind::$kind,)* }
            }

            fn of(kind: Kind) -> Self {
                match kind { $(Kind::$kind => Self::$kind,)* }
            }
        }
    };
}

kinds! {
    /// An armed completion queue has gained an entry. Only event queues get it.
    Completion,
    /// A queue pair has moved to its alternate path.
    PathMigrated,
    /// A queue pair that is only ready to receive has had its first packet.
    CommunicationEstablished,
    /// A queue pair that was asked to drain has done so.
    SendQueueDrained,
    /// A completion queue has overrun, or failed.
    CompletionQueueError,
    /// A queue pair has failed in a way that no completion reports.
    WorkQueueCatastrophe,
    /// A queue pair's context has failed. Only event queues get it.
    ContextCatastrophe,
    /// The peer has moved to a path that is not the alternate one.
    PathMigrationFailed,
    /// The adapter has failed, and must be opened again.
    InternalError,
    /// A port has become active, or is no longer.
    PortStateChange,
    /// A call to the adapter has ended. Only event queues get it.
    CommandDone,
    /// A Fibre Channel exchange has failed. Only event queues get it.
    ExchangeError,
    /// A full event queue has lost an event.
    EventQueueOverflow,
    /// A queue pair has received a request that is not allowed.
    InvalidRequest,
    /// A queue pair has received a request whose key does not grant it.
    AccessViolation,
    /// A shared receive queue has failed.
    ReceiveQueueCatastrophe,
    /// A queue pair in error will take no more from its shared receive queue.
    LastReceiveReached,
    /// A shared receive queue has fewer receives than its limit.
    ReceiveLimitReached,
    /// A general-purpose pin has changed. Only event queues get it.
    Pin,
    /// The subnet manager has forgotten this port's registrations.
    ClientReregister,
    /// A port's LID, GIDs, P_Keys or subnet manager have changed.
    PortManagement,
}

impl EventKind {
    /// Its place in the mask of a Hermon adapter.
    pub fn bit(self) -> u8 {
        self.inner() as u8
    }
}

impl std::fmt::Display for EventKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.inner().name())
    }
}

/// What has changed about a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortChange {
    /// It is no longer active.
    Down,
    /// It has become active.
    Active,
    /// Its registrations must be made again.
    Reregister,
    /// Its LID.
    Lid,
    /// Its table of GIDs.
    Gids,
    /// Its table of P_Keys.
    Pkeys,
    /// Its subnet manager.
    Manager,
}

/// Something that has happened, and that no completion reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What it is.
    pub kind: EventKind,
    /// The queue or queue pair that it is about.
    pub object: Option<ObjectId>,
    /// The port that it is about.
    pub port: Option<(u8, PortChange)>,
}

impl Event {
    fn new(kind: Kind, subtype: u8, port: u8, object: Option<ObjectId>) -> Self {
        let change = PortEvent::from_code((kind, subtype)).map(|change| match change {
            PortEvent::Down => PortChange::Down,
            PortEvent::Active => PortChange::Active,
            PortEvent::Reregister => PortChange::Reregister,
            PortEvent::Lid => PortChange::Lid,
            PortEvent::Gid => PortChange::Gids,
            PortEvent::Pkeys => PortChange::Pkeys,
            PortEvent::Manager => PortChange::Manager,
        });
        Self {
            kind: EventKind::of(kind),
            object: object.filter(|_| kind.is_of_object()),
            port: change.map(|change| (port, change)),
        }
    }
}

/// The events of an open adapter and its objects, but for those that are mapped to an [`EventQueue`].
#[derive(Clone, Debug)]
pub struct Events(Adapter);

impl Sealed for Events {
    fn hub(&self) -> &Hub {
        &self.0.owned.hub
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.context().event_descriptor())
    }
}

impl Source for Events {
    type Item = Event;

    fn poll(&self) -> Result<Option<Event>> {
        let found = self.0.owned.with(|open| open.context.next_event().public())?;
        Ok(found.map(|event| {
            Event::new(event.kind, event.subtype, event.token as u8, Some(ObjectId(event.token)))
        }))
    }
}

/// What a full [`EventQueue`] does with the next event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overrun {
    /// It loses it, and raises [`EventKind::EventQueueOverflow`].
    Report,
    /// It overwrites an entry that has not been read.
    Ignore,
}

/// Whether an entry wakes those who wait on an [`EventQueue`]. Entries gather in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arming {
    /// The next does, and the queue is then fired.
    Once,
    /// None does.
    Fired,
    /// Each does. A new queue is so.
    Always,
}

struct OpenEventQueue(Box<dyn softib_provider::EventQueue>, Names);

impl Resource for OpenEventQueue {
    const NAME: &str = "event queue";
    const RANK: Rank = Rank::Common;

    fn release(&self) -> Result<()> {
        self.0.destroy().public()
    }
}

/// A ring of the events that are mapped to it, as a Hermon adapter has.
pub struct EventQueue(Owned<OpenEventQueue>);

impl Adapter {
    /// Its asynchronous events.
    #[doc(alias = "ibv_get_async_event")]
    pub fn events(&self) -> Events {
        Events(self.clone())
    }

    /// `entries` is a power of two. The queue gets nothing until events are mapped to it.
    pub fn create_event_queue(&self, entries: u32, overrun: Overrun) -> Result<EventQueue> {
        let kind = if overrun == Overrun::Report {
            EventQueueKind::Strict
        } else {
            EventQueueKind::Overwriting
        };
        self.owned
            .child(|open, _| {
                Ok(OpenEventQueue(
                    open.context.clone().create_event_queue(entries, kind).public()?,
                    open.names.clone(),
                ))
            })
            .map(EventQueue)
    }
}

impl EventQueue {
    fn set_mapped(&self, kinds: &[EventKind], mapped: bool) -> Result<()> {
        let mask = EventMask(kinds.iter().fold(0, |mask, kind| mask | 1 << kind.bit()));
        self.0.with(|open| open.0.set_mapped(mask, mapped).public())
    }

    /// From now on these events come here, and nowhere else.
    pub fn map(&self, kinds: &[EventKind]) -> Result<()> {
        self.set_mapped(kinds, true)
    }

    /// From now on these events do not come here.
    pub fn unmap(&self, kinds: &[EventKind]) -> Result<()> {
        self.set_mapped(kinds, false)
    }

    /// An entry that is there already counts as the next.
    pub fn arm(&self, arming: Arming) -> Result<()> {
        let arming = match arming {
            Arming::Once => softib_provider::Arming::Armed,
            Arming::Fired => softib_provider::Arming::Fired,
            Arming::Always => softib_provider::Arming::AlwaysArmed,
        };
        self.0.with(|open| {
            open.0.arm(arming);
            Ok(())
        })
    }

    /// How it is armed now.
    pub fn arming(&self) -> Result<Arming> {
        Ok(match self.0.with(|open| Ok(open.0.arming()))? {
            softib_provider::Arming::Armed => Arming::Once,
            softib_provider::Arming::Fired => Arming::Fired,
            softib_provider::Arming::AlwaysArmed => Arming::Always,
        })
    }
}

impl Sealed for EventQueue {
    fn hub(&self) -> &Hub {
        &self.0.hub
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.value.0.descriptor())
    }

    fn prepare_to_sleep(&self) -> Result<()> {
        if self.0.with(|open| Ok(open.0.take_interrupts()))? > 0 {
            self.0.hub.wake();
        }
        Ok(())
    }
}

impl Source for EventQueue {
    type Item = Event;

    fn poll(&self) -> Result<Option<Event>> {
        self.0.with(|OpenEventQueue(queue, names)| {
            let found = queue.pop().public()?;
            Ok(found.map(|event| {
                Event::new(
                    event.kind,
                    event.subtype,
                    event.number as u8,
                    lock(names).get(&event.subject).copied(),
                )
            }))
        })
    }
}

debug_as!(EventQueue(this => this.0.id));
