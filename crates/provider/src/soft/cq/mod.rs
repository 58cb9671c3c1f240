//! Polling for completions.

mod strict;

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};
use softib_device::limits;
use softib_device::profile::Features;
use softib_device::protocol::{CompChannelHandle, CqHandle, CreateCq, ModifyCq, ResizeCq, Verb};
use softib_device::shared::{self, CompletionReader, Cqe, Polled, RawSendWqe, SgeList};
use softib_device::strict::Rule;
use softib_transport::{Completion, CompletionFlags, CompletionKind, Status};
use softib_wire::Qpn;

use super::channel::SoftChannel;
use super::context::{Child, Holding, SoftContext};
use super::data_path::{CqBudget, CqProducer, KeyCache, Rq, Stalled, WorkQueues, scatter};
use crate::spin::SpinLock;
use crate::{Cq, Error, Reported, Result};

/// After this many empty polls in a row the thread yields its core, which the producer of the
/// completion may be waiting for.
const POLLS_BEFORE_YIELD: u32 = 512;

/// The QPs that complete on a CQ. Often there is only one, which is then found without hashing.
#[derive(Default)]
struct Qps {
    all: FxHashMap<Qpn, Arc<WorkQueues>>,
    newest: Option<Arc<WorkQueues>>,
}

impl Qps {
    fn insert(&mut self, queues: Arc<WorkQueues>) {
        self.all.insert(queues.number, queues.clone());
        self.newest = Some(queues);
    }

    fn remove(&mut self, number: Qpn) {
        self.all.remove(&number);
        self.newest.take_if(|newest| newest.number == number);
    }

    #[inline(always)]
    fn find(&self, number: Qpn) -> Option<&WorkQueues> {
        match &self.newest {
            Some(newest) if newest.number == number => Some(newest),
            _ => self.all.get(&number).map(|queues| &**queues),
        }
    }
}

struct Poller {
    reader: CompletionReader,
    /// CQEs that were taken out of the lanes so that one QP's could be removed from among them.
    spilled: VecDeque<Polled>,
    latest: Polled,
    qps: Qps,
    /// The CQEs of QPs that are being reset or destroyed. They are kept in case that fails.
    withheld: FxHashMap<Qpn, Vec<Polled>>,
    xrc_srqs: FxHashMap<Qpn, Arc<Rq>>,
    /// The QPs whose receives this side has flushed, because the daemon has died.
    flushed: FxHashSet<Qpn>,
    /// Caches the lkey of the latest receive buffer that a payload was scattered to.
    lkeys: KeyCache,
    empty_polls: u32,
    /// How many events the CQ had raised when it was last polled.
    events_at_poll: u32,
    is_destroyed: bool,
}

pub(super) struct SoftCq {
    context: Arc<SoftContext>,
    holding: Arc<Holding>,
    pub handle: CqHandle,
    pub budget: Arc<CqBudget>,
    /// The lane that new QPs of this process publish to.
    lane: AtomicU32,
    shared: shared::Cq,
    channel: Option<Arc<SoftChannel>>,
    pub stalled: Arc<Stalled>,
    poller: SpinLock<Poller>,
    /// Under `--strict`, the count of completions that have been polled.
    strict: Option<Mutex<u32>>,
}

impl SoftCq {
    pub fn create(
        context: Arc<SoftContext>,
        entries: u32,
        channel: Option<Arc<SoftChannel>>,
        token: u64,
    ) -> Result<Self> {
        context.declare_lock_limit()?;
        let holding = context.holding()?;
        let channel_handle =
            channel.as_ref().map_or(CompChannelHandle::NONE, |channel| channel.handle);
        let created =
            context.call(&CreateCq { context: context.token, channel: channel_handle, entries })?;
        let handle = CqHandle(created.handle.0);
        let shared = shared::Cq::open(&holding.session.arena.queues, created.block)
            .inspect_err(|_| _ = context.destroy(created.handle))?;
        if let Some(channel) = &channel {
            channel.admit(handle, shared.clone(), token);
        }
        holding.events.watch(handle, token);
        let poller = Poller {
            reader: CompletionReader::new(shared.clone()),
            spilled: VecDeque::new(),
            latest: Cqe::default().into(),
            qps: Qps::default(),
            withheld: FxHashMap::default(),
            xrc_srqs: FxHashMap::default(),
            flushed: FxHashSet::default(),
            lkeys: KeyCache::default(),
            empty_polls: 0,
            events_at_poll: 0,
            is_destroyed: false,
        };
        Ok(Self {
            strict: holding.session.dice.map(|_| Mutex::default()),
            context,
            holding,
            handle,
            budget: Arc::new(CqBudget {
                handle,
                capacity: created.capacity.into(),
                owed: 0.into(),
            }),
            lane: shared::Cq::OWNER_LANE.into(),
            shared,
            channel,
            stalled: Arc::default(),
            poller: SpinLock::new(poller),
        })
    }

    /// The producing end of this CQ, for this process's own posters.
    pub fn producer(&self) -> Result<CqProducer> {
        Ok(CqProducer {
            handle: self.handle,
            lane: self.shared.lane(self.lane.load(Relaxed))?,
            channel: self.channel.as_ref().map(|channel| channel.shared.clone()),
        })
    }

    pub fn set_xrc_srq(&self, number: Qpn, rq: Option<Arc<Rq>>) {
        let queues = &mut self.poller.lock().xrc_srqs;
        match rq {
            Some(rq) => queues.insert(number, rq),
            None => queues.remove(&number),
        };
    }

    pub fn attach(&self, queues: &Arc<WorkQueues>) {
        let poller = &mut *self.poller.lock();
        poller.qps.insert(queues.clone());
        let withheld = poller.withheld.remove(&queues.number).into_iter().flatten();
        withheld.rev().for_each(|polled| poller.spilled.push_front(polled));
    }

    /// Keeps a QP's completions from the program until it is attached again or purged.
    pub fn withhold(&self, queues: &WorkQueues) {
        let poller = &mut *self.poller.lock();
        poller.qps.remove(queues.number);
        poller.withheld.entry(queues.number).or_default();
    }

    fn spill(&self, Poller { reader, spilled, latest, .. }: &mut Poller) {
        // QPs may be adding entries all the while.
        for _ in 0..self.shared.unpolled() + u64::from(self.capacity()) {
            let Ok(true) = reader.next(latest) else { break };
            spilled.push_back(*latest);
        }
    }

    /// A completion that has not been polled, and that would raise an event. If an event has come since
    /// the last poll, the oldest completion is the one that it told of, and raises no second one.
    fn unreported(&self, solicited_only: bool) -> Option<Completion> {
        let Poller { reader, spilled, events_at_poll, is_destroyed, .. } = &mut *self.poller.lock();
        let reported = self.shared.events_beyond(*events_at_poll).min(1);
        let all = spilled.iter().map(|polled| polled.entry).chain(reader.unread());
        (all.take_while(|_| !*is_destroyed).skip(reported as usize).map(|entry| entry.completion))
            .find(|completion| !solicited_only || completion.is_solicited())
    }

    /// Removes the completions of a QP that has been reset or destroyed.
    pub fn purge(&self, queues: &WorkQueues) {
        let poller = &mut *self.poller.lock();
        self.spill(poller);
        poller.spilled.extend(poller.withheld.remove(&queues.number).into_iter().flatten());
        poller.spilled.retain(|Polled { entry, .. }| {
            let is_ours = entry.completion.qp == queues.number;
            if is_ours && entry.completion.kind.is_receive() {
                queues.rq.discard(entry.wqe_index);
            }
            !is_ours
        });
    }

    #[inline(always)]
    fn poll_with(&self, most: usize, mut sink: impl FnMut(&Polled)) -> Result<usize> {
        self.holding.session.admit(Verb::Poll, self.handle)?;
        self.stalled.retry();
        let mut guard = self.poller.lock();
        let mut count = 0;
        let Poller {
            reader,
            spilled,
            latest,
            qps,
            withheld,
            xrc_srqs,
            flushed,
            lkeys,
            empty_polls,
            events_at_poll,
            is_destroyed,
        } = &mut *guard;
        if *is_destroyed {
            return Err(Error::closed("completion queue"));
        }
        if self.channel.is_some() {
            *events_at_poll = self.shared.events_beyond(0);
        }
        while count < most {
            if !spilled.is_empty() {
                *latest = spilled.pop_front().unwrap_or(*latest);
            } else if !reader.next(latest)? {
                break;
            }
            if latest.entry.completion.flags.contains(CompletionFlags::SHARED) {
                if let Some(rq) = xrc_srqs.get(&latest.entry.completion.source) {
                    rq.end_audit(latest.entry.wqe_index, Some(&latest.entry.completion), false);
                    rq.retire(latest.entry.wqe_index);
                    sink(latest);
                    count += 1;
                }
                continue;
            }
            let number = latest.entry.completion.qp;
            let Some(queues) = qps.find(number) else {
                withheld.entry(number).and_modify(|kept| kept.push(*latest));
                continue;
            };
            let is_receive = latest.entry.completion.kind.is_receive();
            if is_receive {
                if !flushed.is_empty() && is_too_late(flushed, &latest.entry.completion) {
                    continue;
                }
                if latest.entry.carried.length > 0 && scatter(queues, lkeys, latest).is_none() {
                    latest.entry.completion.status = queues.fail();
                }
            }
            if let Some(audit) = &queues.audit {
                if latest.entry.completion.flags.contains(CompletionFlags::HIDDEN) {
                    self.reveal(qps, [&mut *latest]);
                }
                audit.polled(queues, &latest.entry);
            }
            match is_receive {
                true => queues.rq.retire(latest.entry.wqe_index),
                false => queues.retire_sends_through(latest.entry.wqe_index),
            }
            sink(latest);
            count += 1;
        }

        *empty_polls = if count > 0 { 0 } else { *empty_polls + 1 };
        if *empty_polls == POLLS_BEFORE_YIELD {
            *empty_polls = 0;
            drop(guard);
            std::thread::yield_now();
        } else if count < most.min(1)
            && !self.holding.session.is_served()
            && self.flush_orphans(&mut guard)
        {
            drop(guard);
            return self.poll_again(most, &mut sink);
        } else if count == 0 {
            drop(guard);
            self.holding.session.unmap_ended_exports();
        }
        Ok(count)
    }

    #[cold]
    fn poll_again(&self, most: usize, sink: &mut dyn FnMut(&Polled)) -> Result<usize> {
        self.poll_with(most, sink)
    }

    /// Flushes the outstanding requests after the daemon has died, since nobody else will. Returns
    /// whether there are now CQEs to poll.
    #[cold]
    fn flush_orphans(&self, poller: &mut Poller) -> bool {
        // One of our own threads may have been carrying a request out when the daemon died. Once
        // it has let go of its lock, no other request is carried out.
        let is_quiet = |queues: &&Arc<WorkQueues>| queues.progress.poster.try_lock().is_some();
        let quiet: Vec<_> = poller.qps.all.values().filter(is_quiet).cloned().collect();
        let in_use: FxHashSet<_> = self.holding.session.keys.keys_in_use().collect();
        // Requests may have completed since the lanes were last looked at.
        self.spill(poller);
        if !poller.spilled.is_empty() {
            return true;
        }
        let mut posted = RawSendWqe::empty();
        for queues in quiet {
            let mut flush = |wqe_index, id, kind| {
                let completion = Completion::new(id, queues.number, kind, Status::Flushed);
                poller.spilled.push_back(Cqe { completion, wqe_index, ..Cqe::default() }.into());
            };
            if queues.send_cq.handle == self.handle {
                for wqe_index in queues.unretired_wqes() {
                    if queues.sq.read(wqe_index, &mut posted) {
                        flush(wqe_index, posted.work.id, posted.work.opcode.completion_kind());
                    }
                }
            }
            if queues.recv_cq == self.handle && !queues.has_srq {
                let outstanding = queues.rq.outstanding();
                if !outstanding.iter().any(|&(slot, _)| is_being_filled(&queues, slot, &in_use)) {
                    outstanding
                        .into_iter()
                        .for_each(|(slot, id)| flush(slot, id, CompletionKind::Receive));
                    poller.flushed.insert(queues.number);
                }
            }
        }
        !poller.spilled.is_empty()
    }
}

/// Whether a sender may be in the middle of a copy to the receive's buffers.
fn is_being_filled(queues: &WorkQueues, slot: u32, in_use: &FxHashSet<u32>) -> bool {
    let mut sges = SgeList::new();
    queues.rq.read(slot, &mut sges);
    sges.iter().any(|sge| in_use.contains(&sge.key))
}

/// Whether a sender has completed a receive that this side has flushed already. It was stopped when
/// the daemon died, and has not touched the buffer since.
#[cold]
fn is_too_late(flushed: &FxHashSet<Qpn>, completion: &Completion) -> bool {
    completion.status != Status::Flushed && flushed.contains(&completion.qp)
}

impl Cq for SoftCq {
    fn handle(&self) -> u32 {
        self.handle.0
    }

    fn capacity(&self) -> u32 {
        self.budget.capacity.load(Relaxed)
    }

    fn poll(&self, most: usize, sink: &mut dyn FnMut(&Completion)) -> Result<usize> {
        match &self.strict {
            None => self.poll_with(most, |polled| sink(&polled.entry.completion)),
            Some(polled) => self.poll_strictly(polled, most, &mut |completion, _| sink(completion)),
        }
    }

    fn poll_timed(&self) -> Result<Option<(Completion, u64)>> {
        let mut found = None;
        match &self.strict {
            None => {
                self.poll_with(1, |polled| found = Some((polled.entry.completion, polled.time)))
            }
            Some(polled) => {
                self.poll_strictly(polled, 1, &mut |it, time| found = Some((*it, time)))
            }
        }?;
        Ok(found)
    }

    fn keep_times(&self) -> Result<()> {
        self.context.profile.require(Features::TIMESTAMPS, "the times of completions")?;
        self.shared.keep_times();
        Ok(())
    }

    fn peek(&self) -> Result<u32> {
        self.stalled.retry();
        let poller = self.poller.lock();
        Ok((poller.spilled.len() as u64 + self.shared.unpolled()) as u32)
    }

    fn resize(&self, entries: u32) -> Result<()> {
        self.context.admit(Verb::ResizeCq)?;
        self.context.declare_lock_limit()?;
        // With polls held off, two threads' resizes take effect here in the daemon's order.
        let poller = self.poller.lock();
        let resized = self.context.call(&ResizeCq {
            cq: self.handle,
            entries,
            set_aside: poller.spilled.len() as u32,
        })?;
        self.budget.capacity.store(resized.capacity, Relaxed);
        self.lane.store(resized.lane, Relaxed);
        Ok(())
    }

    fn moderate(&self, count: u16, microseconds: u16) -> Result<()> {
        let profile = &self.context.profile;
        profile.require(Features::CQ_MODERATION, "moderating events")?;
        limits::at_most(
            "completions for an event",
            count.into(),
            profile.limits.max_cq_count.into(),
        )?;
        limits::at_most("microseconds", microseconds.into(), profile.limits.max_cq_period.into())?;
        self.context.call(&ModifyCq { cq: self.handle, count, microseconds })
    }

    fn arm_after(&self, count: u32) -> Result<()> {
        let skipped = count
            .checked_sub(1)
            .ok_or(Error::invalid("an event cannot come after 0 completions"))?;
        self.shared.arm(false, skipped);
        Ok(())
    }

    fn arm(&self, solicited_only: bool) {
        self.shared.arm(solicited_only, 0);
        // ConnectX fires for what lies beyond both the consumer's index (`mlx5_arm_cq`) and the CQ's
        // `last_notified_index`. The specification promises no such event, and Soft-RoCE raises none.
        let Some(channel) = &self.channel else { return };
        if self.context.profile.habits.arming_raises_event {
            if self.unreported(solicited_only).is_some() && self.shared.fire_now() {
                channel.shared.announce(self.handle);
            }
        } else if self.strict.is_some()
            && let Some(waiting) = self.unreported(solicited_only)
        {
            self.note_rule(Rule::SilentArming, &waiting);
        }
    }

    fn destroy(&self) -> Result<Reported> {
        self.context.admit(Verb::DestroyCq)?;
        let destroy = || {
            let mut poller = self.poller.lock();
            self.context.destroy(self.handle).map(|_| poller.is_destroyed = true)
        };
        let completion_events = match &self.channel {
            Some(channel) => channel.expel(self.handle, destroy)?,
            None => destroy().map(|()| 0)?,
        };
        let async_events = self.holding.events.forget(self.handle, &self.holding.session);
        Ok(Reported { async_events, completion_events })
    }
}

impl Child for SoftCq {
    fn context(&self) -> &SoftContext {
        &self.context
    }
}
