//! Creating, changing and destroying a QP.

use std::sync::Arc;

use softib_device::profile::{Features, Rounding};
use softib_device::protocol::{
    AttachMulticast, Command, CreateQp, ModifyQp, PdHandle, QueryQp, SrqHandle, Verb,
};
use softib_device::shared::SendQueue;
use softib_transport::{AttributeMask, Attributes, Sge, State};
use softib_wire::{Gid, Lid, Qpn, Service};

use super::context::{Holding, SoftContext};
use super::cq::SoftCq;
use super::data_path::{Audit, ReceiveAudit, Refusals, Rq, WorkQueues};
use super::srq::SoftSrq;
use crate::{Capacity, Posting, Qp, QpSetup, QueueSize, Reported, Result};

pub(super) struct SoftQp {
    context: Arc<SoftContext>,
    holding: Arc<Holding>,
    queues: Arc<WorkQueues>,
    cqs: [Arc<SoftCq>; 2],
}

impl SoftQp {
    pub fn create(context: Arc<SoftContext>, pd: PdHandle, setup: QpSetup) -> Result<Self> {
        let profile = &context.profile;
        let habits = profile.habits;
        let needs = match setup.service {
            Service::Uc => Features::UC,
            Service::Xrc => Features::XRC,
            Service::Rc | Service::Ud => Features::empty(),
        };
        if !profile.features.contains(needs) {
            return Err(habits
                .missing_qp_type
                .refusal("the adapter has no queue pairs of this type"));
        }
        if setup.blocks_own_multicast {
            profile
                .require(Features::BLOCK_SELF_MULTICAST, "blocking a queue pair's own multicast")?;
        }
        context.declare_lock_limit()?;
        let holding = context.holding()?;
        let send_cq: Arc<SoftCq> = context.own(setup.send_cq)?;
        let recv_cq: Arc<SoftCq> = context.own(setup.recv_cq)?;
        let srq: Option<Arc<SoftSrq>> = setup.srq.map(|srq| context.own(srq)).transpose()?;

        let usable = |size| profile.with_one_sge(size);
        let capacity = Capacity {
            send: usable(setup.capacity.send),
            receive: if srq.is_some() {
                QueueSize::default()
            } else {
                usable(setup.capacity.receive)
            },
            // Inline data takes the place of the SGEs, so it has at least that room, but on irdma.
            inline: setup.capacity.inline.max(match habits.rounding {
                Rounding::Irdma | Rounding::Exact => 0,
                _ => profile.limits.max_inline_data.min(size_of::<Sge>() as u32),
            }),
        };
        let created = context.call(&CreateQp {
            pd,
            send_cq: send_cq.handle,
            recv_cq: recv_cq.handle,
            srq: srq.as_ref().map_or(SrqHandle::NONE, |srq| srq.handle),
            send: capacity.send,
            receive: capacity.receive,
            inline: capacity.inline,
            service: setup.service,
            blocks_own_multicast: setup.blocks_own_multicast,
            padding: Default::default(),
        })?;

        let session = &holding.session;
        let refusals = Refusals { full: habits.full_queue, oversized: habits.oversized_receive };
        let open = || {
            Ok(Arc::new(WorkQueues {
                session: session.clone(),
                handle: created.handle,
                number: created.number,
                doorbell_bit: created.doorbell_bit,
                pd,
                service: setup.service,
                capacity,
                abilities: profile.abilities(),
                habits,
                signal_all: setup.signal_all,
                sq: SendQueue::open(
                    &session.arena.queues,
                    created.sq_block,
                    capacity.send,
                    capacity.inline,
                )?,
                send_cq: send_cq.producer()?,
                rq: match &srq {
                    Some(srq) => srq.rq.clone(),
                    None => {
                        let audit =
                            ReceiveAudit::new(session, created.handle.into(), created.number, pd);
                        Rq::open(session, created.rq_block, capacity.receive, pd, refusals, audit)?
                    }
                },
                has_srq: srq.is_some(),
                recv_cq: recv_cq.handle,
                stall_lists: [send_cq.stalled.clone(), recv_cq.stalled.clone()],
                audit: session.auditor.clone().map(|auditor| {
                    Audit::new(auditor, [send_cq.budget.clone(), recv_cq.budget.clone()])
                }),
                progress: Default::default(),
            }))
        };
        let queues = open().inspect_err(|_| _ = context.destroy(created.handle))?;
        let cqs = [send_cq, recv_cq];
        cqs.iter().for_each(|cq| cq.attach(&queues));
        holding.events.watch(created.handle, setup.token);
        Ok(Self { context, holding, queues, cqs })
    }

    /// Empties the QP's queues, for a reset or a destroy. `drop_work` sends that command to the
    /// daemon, and returns the slots of the receives that were being filled.
    fn clear(&self, detach: bool, drop_work: impl FnOnce() -> Result<Vec<u32>>) -> Result<()> {
        // In a forked child, the CQs are still the parent's to read.
        if !self.holding.session.incarnation.is_current() {
            return drop_work().map(drop);
        }
        // The rings may be reused once the daemon has replied, so no poll on another thread may be
        // reading them by then.
        let queues = &self.queues;
        queues.set_closing(true);
        self.cqs.iter().for_each(|cq| cq.withhold(queues));
        let outcome = drop_work().map(|lost| {
            self.cqs.iter().for_each(|cq| cq.purge(queues));
            let own = if queues.has_srq || detach { Vec::new() } else { queues.rq.outstanding() };
            lost.into_iter()
                .chain(own.into_iter().map(|(slot, _)| slot))
                .for_each(|slot| queues.rq.discard(slot));
            queues.forget_sends();
        });
        if outcome.is_err() || !detach {
            self.cqs.iter().for_each(|cq| cq.attach(queues));
            queues.set_closing(false);
        }
        outcome
    }
}

impl Qp for SoftQp {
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
        self.context.admit(Verb::ModifyQp)?;
        let request = ModifyQp { qp: self.queues.handle, mask, attributes: *attributes };
        let change = || {
            self.context.holding()?.session.connection.exchange(&request)?.1.trailer(ModifyQp::NAME)
        };
        match mask.contains(AttributeMask::STATE) && attributes.state == State::Reset {
            true => self.clear(false, change),
            false => change().map(drop),
        }
    }

    fn query(&self) -> Result<Attributes> {
        self.context.admit(Verb::QueryQp)?;
        self.context.call(&QueryQp { qp: self.queues.handle })
    }

    fn set_attached(&self, gid: Gid, lid: Lid, attach: bool) -> Result<()> {
        self.context.admit(if attach { Verb::Attach } else { Verb::Detach })?;
        self.context.call(&AttachMulticast { gid, qp: self.queues.handle, lid, attach, padding: 0 })
    }

    unsafe fn post_sends(&self, requests: &[Posting<'_>]) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe {
            match requests {
                [only] if self.queues.post_at_once(only) => Ok(()),
                _ => self.queues.post_sends(requests),
            }
        }
    }

    fn post_receive(&self, id: u64, sges: &[Sge]) -> Result<()> {
        self.queues.post_receive(id, sges)
    }

    fn destroy(&self) -> Result<Reported> {
        self.context.admit(Verb::DestroyQp)?;
        self.clear(true, || self.context.destroy(self.queues.handle))?;
        // A peer may still be filling one of this QP's receives, or writing through its connection.
        self.context.outwait_peers(|_, _| true);
        let async_events = self.holding.events.forget(self.queues.handle, &self.holding.session);
        Ok(Reported { async_events, completion_events: 0 })
    }
}
