//! Completion queues, their lanes, and the channels that they wake.

use rustc_hash::FxHashSet;
use softib_device::protocol::{CreateCompletionQueue, Created, Handle, Message};
use softib_device::shared::{self, Allocation, Counter, Entry, EventKind, Lane};
use softib_device::{Errno, Error, Result, limits};
use softib_transport::{Completion, State};

use super::Adapters;
use super::processes::{Process, duplicate};
use super::registry::{Home, Kind};

/// A guest whose lane is full goes through the engine, so its lane need not be as large.
const GUEST_LANE_ENTRIES: u32 = 4096;

pub struct Channel {
    pub shared: shared::Channel,
    pub space: Allocation,
}

struct LaneUse {
    lane: Lane,
    /// The process that publishes to it, and through how many links. With none, it is free.
    producer: Handle,
    links: u32,
    _space: Allocation,
}

pub struct CompletionQueue {
    shared: shared::CompletionQueue,
    lanes: Vec<LaneUse>,
    capacity: u32,
    pub channel: Option<Handle>,
    pub queue_pairs: FxHashSet<Handle>,
    pub overrun: bool,
    pub space: Allocation,
}

impl CompletionQueue {
    const FIRST_GUEST_LANE: usize = shared::CompletionQueue::ENGINE_LANE as usize + 1;

    fn add_lane(&mut self, owner: &Process, producer: Handle, entries: u32) -> Result<usize> {
        let index = self.lanes.len() as u32;
        if index == shared::CompletionQueue::MAX_LANES {
            return Err(Error::new(Errno::NOSPC, "the completion queue has no free lane"));
        }
        let space = owner.allocator.allocate(shared::CompletionQueue::lane_len(entries))?;
        let lane = self.shared.add_lane(index, space.offset(), entries, self.capacity)?;
        self.lanes.push(LaneUse { lane, producer, links: 0, _space: space });
        Ok(index as usize)
    }

    /// The lane through which `producer` publishes, held for one more link.
    pub fn hold_lane(&mut self, owner: &Process, producer: Handle) -> Result<u32> {
        let own = self.lanes.iter().position(|used| used.producer == producer);
        let free = || {
            (Self::FIRST_GUEST_LANE..self.lanes.len()).find(|&index| self.lanes[index].links == 0)
        };
        let index = match own.or_else(free) {
            Some(index) => index,
            None => self.add_lane(owner, producer, GUEST_LANE_ENTRIES.min(self.capacity + 1))?,
        };
        self.lanes[index].producer = producer;
        self.lanes[index].links += 1;
        Ok(index as u32)
    }

    pub fn release_lane(&mut self, index: u32) {
        let used = &mut self.lanes[index as usize];
        used.links -= 1;
        if used.links == 0 && index as usize >= Self::FIRST_GUEST_LANE {
            used.lane.repair();
        }
    }

    pub fn lane(&self, index: u32) -> &Lane {
        &self.lanes[index as usize].lane
    }
}

impl Adapters {
    pub(super) fn create_channel(&mut self, home: Home) -> Result<Message> {
        let space = self.processes[&home.process].allocator.allocate(shared::Channel::LEN)?;
        let shared = shared::Channel::open(space.window(), space.offset(), Counter::create()?)?;
        let counter = duplicate(&shared.counter)?;
        let handle = self.registry.insert(Kind::Channel, home, &[])?;
        let reply = Created { block: space.offset(), handle, capacity: 0 };
        self.channels.insert(handle, Channel { shared, space });
        Ok(Message::reply(&reply).with_descriptors([counter]))
    }

    /// Queues that work together must be in one context, and in one process's arena.
    pub(super) fn check_sibling(&self, home: Home, object: Handle, kind: Kind) -> Result<()> {
        if self.home_of(home.process, object, kind)? == home {
            return Ok(());
        }
        Err(Error::invalid(format!("the {} belongs to another context or process", kind.name())))
    }

    pub(super) fn create_completion_queue(
        &mut self,
        caller: Handle,
        request: CreateCompletionQueue,
    ) -> Result<Created> {
        let (home, channel) = (self.home_in(caller, request.context)?, request.channel.some());
        if request.entries == 0 {
            return Err(Error::invalid("a completion queue needs at least one entry"));
        }
        limits::at_most("completions", request.entries, limits::MAX_COMPLETIONS)?;
        if let Some(channel) = channel {
            self.check_sibling(home, channel, Kind::Channel)?;
        }
        // As on mthca, the ring is the next power of two above the request, less one entry.
        let entries = (request.entries + 1).next_power_of_two();
        let owner = &self.processes[&caller];
        let space = owner.allocator.allocate(shared::CompletionQueue::LEN)?;
        let mut queue = CompletionQueue {
            shared: shared::CompletionQueue::open(space.window(), space.offset())?,
            lanes: Vec::new(),
            capacity: entries - 1,
            channel,
            queue_pairs: FxHashSet::default(),
            overrun: false,
            space,
        };
        queue.add_lane(owner, caller, entries)?;
        queue.add_lane(owner, Handle::NONE, entries)?;

        let handle = self.registry.insert(Kind::CompletionQueue, home, &[request.channel])?;
        let reply = Created { block: queue.space.offset(), handle, capacity: queue.capacity };
        self.completion_queues.insert(handle, queue);
        Ok(reply)
    }

    pub(super) fn completion_queue_mut(&mut self, handle: Handle) -> &mut CompletionQueue {
        self.completion_queues.get_mut(&handle).expect("a live completion queue")
    }

    pub(super) fn complete(&mut self, queue_pair: Handle, completion: Completion, ticket: u32) {
        let source = &self.queue_pairs[&queue_pair];
        let handle = if completion.kind.is_receive() {
            source.receive_completions
        } else {
            source.send_completions
        };
        let queue = &self.completion_queues[&handle];
        if queue.overrun {
            return self.break_queue_pair(queue_pair);
        }
        let entry = Entry { completion, ticket, ..Entry::default() };
        let room =
            queue.lane(shared::CompletionQueue::ENGINE_LANE).reserve_unless_overrun(queue.capacity);
        match room.map(|room| room.publish(&entry, &[], true)) {
            Some(()) => drop(self.notify(handle, completion.is_solicited())),
            None => self.overrun(handle),
        }
    }

    /// Returns whether an event was raised.
    fn notify(&self, handle: Handle, solicited: bool) -> bool {
        let queue = &self.completion_queues[&handle];
        let channel = queue.channel.filter(|_| queue.shared.fire(solicited));
        channel.map(|channel| self.channels[&channel].shared.announce(handle)).is_some()
    }

    /// For a poster that died after publishing, perhaps before it could wake the reader. If it did
    /// not, the reader wakes once for nothing.
    pub(super) fn notify_again(&self, handle: Handle) {
        let queue = &self.completion_queues[&handle];
        if let Some(channel) = queue.channel
            && !self.notify(handle, true)
            && queue.shared.events_beyond(0) != 0
        {
            self.channels[&channel].shared.counter.raise();
        }
    }

    fn overrun(&mut self, handle: Handle) {
        let queue = self.completion_queue_mut(handle);
        queue.overrun = true;
        let mut queue_pairs: Vec<_> = queue.queue_pairs.iter().copied().collect();
        queue_pairs.sort_unstable();
        self.raise(handle, EventKind::CompletionQueueError);
        queue_pairs.into_iter().for_each(|queue_pair| self.break_queue_pair(queue_pair));
    }

    /// A queue pair that cannot report completions cannot go on.
    fn break_queue_pair(&mut self, handle: Handle) {
        let transport = &mut self.queue_pair_mut(handle).transport;
        if !matches!(transport.state(), State::Reset | State::Error) {
            transport.fail();
            self.publish_state(handle);
            self.raise(handle, EventKind::WorkQueueCatastrophe);
        }
    }
}
