//! The owner's side of a receive queue, shared or not.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use softib_device::protocol::{CreateSharedReceiveQueue, Handle};
use softib_device::shared::{ReceiveQueue, SegmentList};
use softib_transport::Segment;

use super::context::{Child, Holding, SoftContext};
use super::domain::SoftDomain;
use super::session::Session;
use crate::{Errno, Error, QueueSize, Reported, Result, SharedReceiveQueue, lock};

#[derive(Default)]
struct Writer {
    position: u64,
    posted: u32,
}

pub(super) struct Receives {
    pub shared: ReceiveQueue,
    pub size: QueueSize,
    pub domain: Handle,
    writer: Mutex<Writer>,
    /// A slot is busy from posting until its completion has been polled.
    busy: Box<[AtomicBool]>,
    retired: AtomicU32,
}

impl Receives {
    pub fn open(
        session: &Session,
        block: u64,
        size: QueueSize,
        domain: Handle,
    ) -> Result<Arc<Self>> {
        let shared = ReceiveQueue::open(&session.arena.queues, block, size)?;
        let busy = (0..shared.slots()).map(|_| AtomicBool::new(false)).collect();
        Ok(Arc::new(Self {
            shared,
            size,
            domain,
            writer: Mutex::default(),
            busy,
            retired: AtomicU32::new(0),
        }))
    }

    #[inline(always)]
    pub fn post(&self, id: u64, segments: &[Segment]) -> Result<()> {
        if segments.len() > self.size.segments as usize {
            return Err(Error::invalid(
                "the receive has more scatter entries than its queue allows",
            ));
        }
        let writer = &mut *lock(&self.writer);
        if writer.posted.wrapping_sub(self.retired.load(Acquire)) >= self.size.depth {
            return Err(Error::new(Errno::NOMEM, "the receive queue is full"));
        }
        let is_busy = |position| &self.busy[self.shared.slot_of(position) as usize];
        while is_busy(writer.position).load(Acquire) {
            self.shared.step_over(writer.position);
            writer.position += 1;
        }
        is_busy(writer.position).store(true, Relaxed);
        self.shared.post(writer.position, writer.posted, id, segments);
        writer.position += 1;
        writer.posted = writer.posted.wrapping_add(1);
        Ok(())
    }

    /// Frees the slot of a receive that has ended.
    #[inline]
    pub fn retire(&self, slot: u32) {
        if let Some(busy) = self.busy.get(slot as usize).filter(|busy| busy.load(Relaxed)) {
            busy.store(false, Release);
            self.retired.fetch_add(1, Release);
        }
    }

    /// The slot and identifier of every receive that has not been polled, oldest first.
    pub fn outstanding(&self) -> Vec<(u32, u64)> {
        let writer = lock(&self.writer);
        let slots = (0..self.shared.slots()).filter(|&slot| self.busy[slot as usize].load(Acquire));
        let mut found: Vec<_> =
            slots.map(|slot| (slot, self.shared.read(slot, &mut SegmentList::new()))).collect();
        found.sort_by_key(|(_, (_, ordinal))| ordinal.wrapping_sub(writer.posted));
        found.into_iter().map(|(slot, (id, _))| (slot, id)).collect()
    }
}

pub(super) struct SoftSharedReceiveQueue {
    context: Arc<SoftContext>,
    holding: Arc<Holding>,
    pub handle: Handle,
    pub receives: Arc<Receives>,
}

impl SoftSharedReceiveQueue {
    pub fn create(domain: &SoftDomain, size: QueueSize, token: u64) -> Result<Self> {
        let (context, holding) = (domain.context.clone(), domain.context.holding()?);
        let size = QueueSize { segments: size.segments.max(1), ..size };
        let created = context.call(&CreateSharedReceiveQueue { domain: domain.handle, size })?;
        let receives = Receives::open(&holding.session, created.block, size, domain.handle)
            .inspect_err(|_| _ = context.destroy(created.handle))?;
        holding.events.watch(created.handle, token);
        Ok(Self { context, holding, handle: created.handle, receives })
    }
}

impl SharedReceiveQueue for SoftSharedReceiveQueue {
    fn handle(&self) -> u32 {
        self.handle.0
    }

    fn size(&self) -> QueueSize {
        self.receives.size
    }

    fn post(&self, id: u64, segments: &[Segment]) -> Result<()> {
        self.receives.post(id, segments)
    }

    fn limit(&self) -> u32 {
        self.receives.shared.limit()
    }

    fn set_limit(&self, limit: u32) -> Result<()> {
        if limit > self.receives.size.depth {
            return Err(Error::invalid(format!("a limit of {limit} is above the queue's depth")));
        }
        self.receives.shared.set_limit(limit);
        Ok(())
    }

    fn destroy(&self) -> Result<Reported> {
        self.context.destroy(self.handle)?;
        let async_events = self.holding.events.forget(self.handle, &self.holding.session);
        Ok(Reported { async_events, completion_events: 0 })
    }
}

impl Child for SoftSharedReceiveQueue {
    fn context(&self) -> &SoftContext {
        &self.context
    }
}
