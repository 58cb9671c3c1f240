//! Creating, changing and destroying a queue pair.

use std::sync::Arc;

use softib_device::protocol::{Command, CreateQueuePair, Handle, ModifyQueuePair, QueryQueuePair};
use softib_device::shared::SendQueue;
use softib_transport::{AttributeMask, Attributes, Segment, State};
use softib_wire::Qpn;

use super::completion_queue::SoftCompletionQueue;
use super::context::{Holding, SoftContext};
use super::domain::SoftDomain;
use super::downcast;
use super::poster::WorkQueues;
use super::receives::{Receives, SoftSharedReceiveQueue};
use crate::{Capacity, Posting, QueuePair, QueuePairSetup, QueueSize, Reported, Result};

pub(super) struct SoftQueuePair {
    context: Arc<SoftContext>,
    holding: Arc<Holding>,
    queues: Arc<WorkQueues>,
    completion_queues: [Arc<SoftCompletionQueue>; 2],
}

impl SoftQueuePair {
    pub fn create(domain: &SoftDomain, setup: QueuePairSetup) -> Result<Self> {
        let (context, holding) = (domain.context.clone(), domain.context.holding()?);
        let send_completions: Arc<SoftCompletionQueue> = downcast(setup.send_completions)?;
        let receive_completions: Arc<SoftCompletionQueue> = downcast(setup.receive_completions)?;
        let shared: Option<Arc<SoftSharedReceiveQueue>> =
            setup.shared_receives.map(|queue| downcast(queue)).transpose()?;

        // Adapters give every queue room for one segment, and programs that ask for none use it.
        let usable = |size: QueueSize| QueueSize { segments: size.segments.max(1), ..size };
        let capacity = Capacity {
            send: usable(setup.capacity.send),
            receive: if shared.is_some() {
                QueueSize::default()
            } else {
                usable(setup.capacity.receive)
            },
            ..setup.capacity
        };
        let created = context.call(&CreateQueuePair {
            domain: domain.handle,
            send_completions: send_completions.handle,
            receive_completions: receive_completions.handle,
            shared_receives: shared.as_ref().map_or(Handle::NONE, |queue| queue.handle),
            send: capacity.send,
            receive: capacity.receive,
            inline: capacity.inline,
            service: setup.service,
            padding: [0; _],
        })?;

        let session = &holding.session;
        let open = || {
            Ok(Arc::new(WorkQueues {
                session: session.clone(),
                handle: created.handle,
                number: created.number,
                bell: created.bell,
                domain: domain.handle,
                service: setup.service,
                capacity,
                signal_all: setup.signal_all,
                sends: SendQueue::open(
                    &session.arena.queues,
                    created.send_block,
                    capacity.send,
                    capacity.inline,
                )?,
                outlet: send_completions.outlet()?,
                receives: match &shared {
                    Some(queue) => queue.receives.clone(),
                    None => Receives::open(
                        session,
                        created.receive_block,
                        capacity.receive,
                        domain.handle,
                    )?,
                },
                shares_receives: shared.is_some(),
                receive_completions: receive_completions.handle,
                stall_lists: [
                    send_completions.stalled.clone(),
                    receive_completions.stalled.clone(),
                ],
                progress: Default::default(),
            }))
        };
        let queues = open().inspect_err(|_| _ = context.destroy(created.handle))?;
        let completion_queues = [send_completions, receive_completions];
        completion_queues.iter().for_each(|queue| queue.attach(&queues));
        holding.events.watch(created.handle, setup.token);
        Ok(Self { context, holding, queues, completion_queues })
    }

    /// Frees what was in the queues when the daemon dropped their work. `lost` are the receives
    /// that were being filled.
    fn clear(&self, lost: Vec<u32>, detach: bool) {
        // In a forked child, the completion queues are still the parent's to read.
        if !self.holding.session.incarnation.is_current() {
            return;
        }
        let queues = &self.queues;
        self.completion_queues.iter().for_each(|queue| queue.purge(queues, detach));
        let own = if queues.shares_receives || detach {
            Vec::new()
        } else {
            queues.receives.outstanding()
        };
        lost.into_iter()
            .chain(own.into_iter().map(|(slot, _)| slot))
            .for_each(|slot| queues.receives.retire(slot));
        queues.forget_sends();
    }
}

impl QueuePair for SoftQueuePair {
    fn handle(&self) -> u32 {
        self.queues.handle.0
    }

    fn number(&self) -> Qpn {
        self.queues.number
    }

    fn capacity(&self) -> Capacity {
        self.queues.capacity
    }

    fn modify(&self, attributes: &Attributes, mask: AttributeMask) -> Result<()> {
        let request =
            ModifyQueuePair { queue_pair: self.queues.handle, mask, attributes: *attributes };
        let ((), reply) = self.context.holding()?.session.connection.exchange(&request)?;
        if mask.contains(AttributeMask::STATE) && attributes.state == State::Reset {
            self.clear(reply.trailer(ModifyQueuePair::NAME)?, false);
        }
        Ok(())
    }

    fn query(&self) -> Result<Attributes> {
        self.context.call(&QueryQueuePair { queue_pair: self.queues.handle })
    }

    unsafe fn post_sends(&self, requests: &[Posting<'_>]) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.queues.post_sends(requests) }
    }

    fn post_receive(&self, id: u64, segments: &[Segment]) -> Result<()> {
        self.queues.post_receive(id, segments)
    }

    fn destroy(&self) -> Result<Reported> {
        // The send queue's memory may be reused once the daemon has replied, so no poll on another
        // thread may be retrying it by then.
        self.queues.set_closing(true);
        let lost = self
            .context
            .destroy(self.queues.handle)
            .inspect_err(|_| self.queues.set_closing(false))?;
        self.clear(lost, true);
        let async_events = self.holding.events.forget(self.queues.handle, &self.holding.session);
        Ok(Reported { async_events, completion_events: 0 })
    }
}
