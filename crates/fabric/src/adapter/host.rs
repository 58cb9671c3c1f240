//! A queue pair's view of its adapter: the shared queues, and memory through keys.

use std::cell::Cell;
use std::task::Poll;

use softib_device::protocol::Handle;
use softib_device::shared::{Body, Claimant, EventKind, Posted, Region, SegmentList, SendQueue};
use softib_transport::{
    Access, Atomic, Cause, Completion, Event, Fault, Host, Payload, ReceiveRequest, Segment,
    SendRequest, SendWork, State,
};
use softib_wire::{Pkey, Qpn};

use super::explain::Reason;
use super::keys::{Ending, LiveRegion, Refusal};
use super::processes::Process;
use super::receive_queues::ReceiveQueue;
use super::regions::Regions;
use super::windows::Asker;
use super::{Adapters, Table};
use crate::subnet::{NodeId, PortId, Subnet};

/// Something for the program to see, held back until the change of state behind it is in force.
pub enum Effect {
    Complete(Completion, u32),
    Raise(Handle, EventKind),
}

pub struct QueuePairHost<'a> {
    handle: Handle,
    adapter: NodeId,
    domain: Handle,
    sends: &'a SendQueue,
    /// How many more requests the engine may take from the send queue.
    allowance: &'a mut u32,
    receives: &'a ReceiveQueue,
    receives_handle: Handle,
    /// Bounds a flush, which a program could otherwise keep going for ever.
    receives_left: u32,
    regions: &'a mut Regions,
    processes: &'a Table<Process>,
    is_window_busy: &'a mut bool,
    subnet: &'a Subnet,
    effects: &'a mut Vec<Effect>,
    /// The buffers of a shared receive queue are checked against its domain, not the queue pair's.
    local_domain: Handle,
    is_responding: bool,
    /// Of the last check that failed.
    reason: Cell<Option<Reason>>,
    /// A region that was used although its program has unmapped it.
    unmapped: Cell<Option<(u32, Region)>>,
}

impl QueuePairHost<'_> {
    /// Marks what follows as the work of the responder, whose local buffers are receives.
    pub fn responding(&mut self) -> &mut Self {
        (self.local_domain, self.is_responding) = (self.receives.domain, true);
        self
    }

    fn locate(&self, range: Segment, needs: Access) -> Result<(&LiveRegion, u64), Fault> {
        let domain = if needs == Access::LOCAL_WRITE { self.local_domain } else { self.domain };
        let found = self.regions.keys.locate(domain, self.handle, range, needs);
        if let Ok((&LiveRegion { region, is_unmapped: true, .. }, _)) = found {
            self.unmapped.set(Some((range.key, region)));
        }
        found.map_err(|refusal| self.deny(range, needs, refusal))
    }

    #[cold]
    fn deny(&self, range: Segment, needs: Access, refusal: Refusal) -> Fault {
        if let Refusal::Unreachable(region) | Refusal::Ended(region, Ending::Unmapped) = refusal {
            self.unmapped.set(Some((range.key, region)));
        }
        self.reason.set(Some(Reason::Key { range, needs, refusal }));
        Fault::Denied
    }

    fn reach<T>(
        &self,
        range: Segment,
        needs: Access,
        act: impl FnOnce(&LiveRegion, u64) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (live, address) = self.locate(range, needs)?;
        act(live, address).map_err(|fault| {
            if fault == Fault::Gone {
                fault
            } else {
                self.deny(range, needs, Refusal::Unreachable(live.region))
            }
        })
    }

    fn refuse_window(&self, why: String) -> Fault {
        self.reason.set(Some(Reason::Window(why)));
        Fault::Denied
    }

    fn asker(&self) -> Asker {
        Asker { queue_pair: self.handle, domain: self.domain }
    }
}

impl Host for QueuePairHost<'_> {
    fn next_send(&mut self) -> Option<SendRequest> {
        let (ticket, backlog) = (self.sends.taken(), self.sends.backlog());
        if backlog == 0 || *self.allowance == 0 {
            return None;
        }
        *self.allowance -= 1;
        let (mut posted, plausible) = (Posted::empty(), backlog <= self.sends.slots());
        let (work, payload) =
            match (plausible && self.sends.read(ticket, &mut posted), posted.body()) {
                (true, Body::Segments(segments)) => {
                    (posted.work, Payload::Segments(segments.into()))
                }
                (true, Body::Inline(bytes)) => (posted.work, Payload::Inline(bytes.into())),
                (false, _) => (SendWork::default(), Payload::Malformed),
            };
        self.sends.set_taken(ticket.wrapping_add(if plausible { 1 } else { backlog }));
        Some(SendRequest { work, payload, ticket })
    }

    fn next_receive(&mut self) -> Option<ReceiveRequest> {
        let (queue, mut segments) = (&self.receives.shared, SegmentList::new());
        let offer = loop {
            self.receives_left = self.receives_left.checked_sub(1)?;
            let offer = queue.peek(&mut segments)?;
            if queue.claim(&offer, Claimant::ENGINE) {
                break offer;
            }
        };
        if self.receives_handle != self.handle && queue.reaches_limit(&offer) {
            queue.set_limit(0);
            self.effects.push(Effect::Raise(self.receives_handle, EventKind::ReceiveLimitReached));
        }
        Some(ReceiveRequest { id: offer.id, segments: segments[..].into(), ticket: offer.slot })
    }

    fn complete(&mut self, completion: Completion, ticket: u32) {
        self.effects.push(Effect::Complete(completion, ticket));
    }

    fn raise(&mut self, event: Event) {
        let kind = match event {
            Event::Established => EventKind::CommunicationEstablished,
            Event::MigrationRefused => EventKind::PathMigrationFailed,
            Event::Drained => EventKind::SendQueueDrained,
            Event::InvalidRequest => EventKind::InvalidRequest,
            Event::AccessViolation => EventKind::AccessViolation,
        };
        self.effects.push(Effect::Raise(self.handle, kind));
    }

    fn explain(&self, cause: Cause) {
        self.reason.set(Some(Reason::Check(cause)));
    }

    fn pkey(&self, port: u8, index: u16) -> Pkey {
        self.subnet.pkey(PortId { node: self.adapter, number: port }, index).unwrap_or_default()
    }

    fn permits(&self, range: Segment, needs: Access) -> bool {
        self.locate(range, needs).is_ok()
    }

    fn read(&mut self, range: Segment, needs: Access, into: &mut [u8]) -> Result<(), Fault> {
        self.reach(range, needs, |region, address| region.read(address, into))
    }

    fn write(&mut self, range: Segment, needs: Access, bytes: &[u8]) -> Result<(), Fault> {
        self.reach(range, needs, |region, address| region.write(address, bytes))
    }

    fn update(&mut self, word: Segment, atomic: Atomic) -> Result<u64, Fault> {
        self.reach(word, Access::REMOTE_ATOMIC, |region, address| {
            self.regions.keys.update(region, address, atomic)
        })
    }

    fn change_window(&mut self, work: &SendWork) -> Poll<Result<(), Fault>> {
        let outcome = self.regions.change_window(self.asker(), work, self.processes);
        *self.is_window_busy = outcome.is_pending();
        outcome.map_err(|why| self.refuse_window(why))
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Fault> {
        self.regions.invalidate(self.asker(), key).map_err(|why| self.refuse_window(why))
    }

    fn has_selected(&self, shared_queue: Qpn) -> bool {
        self.receives_handle != self.handle && Qpn::new(self.receives_handle.0) == shared_queue
    }
}

impl Adapters {
    /// Lets a queue pair's state machine act, and then passes on what came of it.
    pub(super) fn step<R>(
        &mut self,
        handle: Handle,
        act: impl FnOnce(&mut softib_transport::QueuePair, &mut QueuePairHost<'_>) -> R,
    ) -> R {
        let mut effects = std::mem::take(&mut self.effects);
        let queue_pair = self.queue_pairs.get_mut(&handle).expect("a live queue pair");
        let receives = &self.receive_queues[&queue_pair.receives];
        // A queue pair in error leaves the receives of a shared queue to the others.
        let spared = queue_pair.receives != handle && queue_pair.transport.state() == State::Error;
        let mut host = QueuePairHost {
            handle,
            adapter: queue_pair.home.adapter,
            domain: queue_pair.domain,
            local_domain: queue_pair.domain,
            sends: &queue_pair.sends,
            allowance: &mut queue_pair.path.allowance,
            receives,
            receives_handle: queue_pair.receives,
            receives_left: if spared || receives.has_failed { 0 } else { receives.shared.slots() },
            regions: &mut self.regions,
            processes: &self.processes,
            is_window_busy: &mut queue_pair.is_window_busy,
            subnet: &self.subnet,
            effects: &mut effects,
            is_responding: false,
            reason: Cell::default(),
            unmapped: Cell::default(),
        };
        let result = act(&mut queue_pair.transport, &mut host);

        let QueuePairHost { reason, unmapped, is_responding, .. } = host;
        let has_migrated = queue_pair.transport.take_migration();
        if self.explainer.is_on() {
            unmapped
                .take()
                .into_iter()
                .for_each(|(key, region)| self.warn_of_unmapped(handle, key, region));
            self.note_reason(handle, reason.take(), is_responding);
        }
        if has_migrated {
            self.links_of(handle).into_iter().for_each(|link| _ = self.withdraw(link));
            self.connections.migrated(handle);
            self.raise(handle, EventKind::PathMigrated);
        }
        self.publish_state(handle);
        for effect in effects.drain(..) {
            match effect {
                Effect::Complete(completion, ticket) => self.complete(handle, completion, ticket),
                Effect::Raise(object, kind) => self.raise(object, kind),
            }
        }
        self.effects = effects;
        result
    }
}
