//! Event queues that a program creates, beside the one that comes with its context.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use softib_device::protocol::{CreateEventQueue, EqHandle, MapEvents, RefillEvents};
use softib_device::{EventSocket, shared};

use super::context::SoftContext;
use super::errors::{adapter_removed, daemon_gone};
use super::session::Session;
use crate::{Arming, EventMask, EventQueue, EventQueueKind, QueuedEvent, Result, lock};

pub(super) struct SoftEventQueue {
    context: Arc<SoftContext>,
    session: Arc<Session>,
    handle: EqHandle,
    ring: Mutex<shared::EventQueue>,
    socket: EventSocket,
}

impl SoftEventQueue {
    pub fn create(context: Arc<SoftContext>, entries: u32, kind: EventQueueKind) -> Result<Self> {
        let session = context.holding()?.session.clone();
        let (created, mut reply) = session.connection.exchange(&CreateEventQueue {
            context: context.token,
            entries,
            kind,
        })?;
        let mut open = || {
            let [socket] = reply.take_descriptors()?;
            let socket = EventSocket::open(socket);
            shared::EventQueue::open(&session.arena.queues, created.block, entries, socket)
        };
        let ring = open().inspect_err(|_| _ = context.destroy(created.handle))?;
        let socket = ring.counter.socket.clone();
        Ok(Self { context, session, handle: EqHandle(created.handle.0), ring: ring.into(), socket })
    }
}

impl EventQueue for SoftEventQueue {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn set_mapped(&self, mask: EventMask, mapped: bool) -> Result<()> {
        self.context.call(&MapEvents {
            mask,
            queue: self.handle,
            unmap: !mapped,
            padding: Default::default(),
        })
    }

    fn arm(&self, arming: Arming) {
        lock(&self.ring).arm(arming);
    }

    fn arming(&self) -> Arming {
        lock(&self.ring).arming()
    }

    fn take_interrupts(&self) -> u32 {
        let ring = lock(&self.ring);
        std::iter::from_fn(|| ring.counter.lower().then_some(())).count() as u32
    }

    fn pop(&self) -> Result<Option<QueuedEvent>> {
        let mut ring = lock(&self.ring);
        let was_served = self.session.is_served();
        let had_hung_up = ring.counter.has_hung_up();
        match ring.pop() {
            None if !was_served => Err(daemon_gone()),
            None if ring.take_backlogged() => {
                self.context.call(&RefillEvents { queue: self.handle }).map(|()| ring.pop())
            }
            None if had_hung_up => Err(adapter_removed()),
            event => Ok(event),
        }
    }

    fn destroy(&self) -> Result<()> {
        self.context.destroy(self.handle).map(drop)
    }
}
