//! Raising asynchronous events.

use std::collections::VecDeque;
use std::sync::Arc;

use softib_device::Result;
use softib_device::protocol::Handle;
use softib_device::shared::{
    Allocation, Allocator, Counter, EventKind, EventMask, EventQueue, PortEvent, QueuedEvent,
};

use super::Adapters;
use crate::subnet::PortId;

/// A program that never reads its events costs the daemon no more than this many.
const MAX_BACKLOG: usize = 1 << 18;

/// One process's event queue for one context, and the events that did not fit into it yet.
pub struct EventSink {
    queue: EventQueue,
    mask: EventMask,
    backlog: VecDeque<QueuedEvent>,
    space: Allocation,
}

impl EventSink {
    pub fn new(allocator: &Arc<Allocator>, mask: EventMask) -> Result<Self> {
        let space = allocator.allocate(EventQueue::LEN)?;
        let queue = EventQueue::create(space.window(), space.offset())?;
        Ok(Self { queue, mask, backlog: VecDeque::new(), space })
    }

    pub fn block(&self) -> u64 {
        self.space.offset()
    }

    pub fn counter(&self) -> &Counter {
        &self.queue.counter
    }

    fn push(&mut self, event: QueuedEvent) {
        if self.mask.selects(event.kind) && self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back(event);
            self.refill();
        }
    }

    pub fn refill(&mut self) {
        while self.backlog.pop_front_if(|event| self.queue.push(*event)).is_some() {}
    }
}

impl Adapters {
    pub(super) fn sink(&mut self, context: Handle, process: Handle) -> Option<&mut EventSink> {
        self.contexts.get_mut(&context)?.holders.get_mut(&process)
    }

    fn sink_of(&mut self, object: Handle) -> Option<&mut EventSink> {
        let home = self.registry.get(object)?.home;
        self.sink(home.context, home.process)
    }

    /// Tells the process that created `object`.
    pub(super) fn raise(&mut self, object: Handle, kind: EventKind) {
        // For a completion queue, subtype 1 is an overrun.
        let subtype = u8::from(kind == EventKind::CompletionQueueError);
        if let Some(sink) = self.sink_of(object) {
            sink.push(QueuedEvent { kind, subtype, subject: object.0 });
        }
    }

    /// Tells every process that has the adapter open.
    pub(super) fn raise_port_events(&mut self, mut events: Vec<(PortId, PortEvent)>) {
        if events.is_empty() {
            return;
        }
        events.sort_by_key(|(port, _)| port.node);
        for context in self.contexts.values_mut() {
            let own =
                events[events.partition_point(|(port, _)| port.node < context.adapter)..].iter();
            for (port, event) in own.take_while(|(port, _)| port.node == context.adapter) {
                let ((kind, subtype), subject) = (event.code(), port.number.into());
                context
                    .holders
                    .values_mut()
                    .for_each(|sink| sink.push(QueuedEvent { kind, subtype, subject }));
            }
        }
    }

    /// Oldest first, so that destroying objects in the order of their events costs little each.
    /// Any that stay are skipped by the library, which no longer knows the handle.
    pub(super) fn forget_events_of(&mut self, object: Handle) {
        const SEARCHED: usize = 1024;
        if let Some(EventSink { backlog, .. }) = self.sink_of(object) {
            while let Some(index) =
                backlog.iter().take(SEARCHED).position(|event| event.concerns(object))
            {
                backlog.remove(index);
            }
        }
    }
}
