//! Links: the daemon's leave for a poster to serve one direction of a connection itself.
//!
//! A link exists only while every check that does not depend on the request would pass. Whatever
//! could change that withdraws the link first.

use std::os::fd::OwnedFd;

use softib_device::protocol::{Handle, LinkOpened, Message, OpenLink};
use softib_device::shared::{self, Allocation, Claimant, Intent, SegmentList};
use softib_device::{Errno, Error, Result};
use softib_transport::{Address, RETRY_FOREVER, ReceiveRequest};
use softib_wire::{Mtu, Qpn, Service};

use super::Adapters;
use super::processes::duplicate;
use super::registry::Kind;
use crate::subnet::{Path, PortId, Trace};

/// The most destinations that one datagram queue pair reaches directly.
const MAX_LINKS: usize = 1024;

/// Where a link's requests would go, and its responses come back.
struct Course {
    target: Handle,
    out: Leg,
    back: Option<Leg>,
}

struct Leg {
    trace: Trace,
    path: Path,
}

pub struct Link {
    sender: Handle,
    key: (Address, Qpn),
    course: Course,
    lane: u32,
    /// To be closed as soon as the poster is out of it.
    doomed: bool,
    shared: shared::Link,
    space: Allocation,
}

impl Adapters {
    pub(super) fn queue_pair_at(&self, port: PortId, number: Qpn) -> Option<Handle> {
        let handle = *self.numbers.get(&(port.node, number))?;
        self.queue_pairs[&handle].transport.listens_on(port.number).then_some(handle)
    }

    fn leg(&self, from: PortId, address: &Address, mtu: Mtu) -> Option<Leg> {
        let route = self.subnet.route(from, address);
        let trace = self.subnet.trace_data(from, &route, mtu.bytes() as usize);
        Some(Leg { path: self.subnet.arrival(&trace, route)?, trace })
    }

    /// The course of the sender's packets, if the engine would deliver them without incident.
    fn clear_course(&self, handle: Handle, (address, number): (Address, Qpn)) -> Option<Course> {
        let sender = &self.queue_pairs[&handle];
        let out = self.leg(sender.port(), &address, sender.transport.attributes().mtu)?;
        let target_handle = self.queue_pair_at(out.path.to, number)?;
        let target = &self.queue_pairs[&target_handle];
        let (ours, theirs) = (sender.transport.attributes(), target.transport.attributes());
        let (service, owner) = (sender.transport.service(), &self.processes[&target.home.process]);

        let back =
            self.leg(out.path.to, &theirs.address, ours.mtu).filter(|_| service == Service::Rc);
        let answered = back
            .as_ref()
            .filter(|back| back.path.to == sender.port())
            .and_then(|back| self.queue_pair_at(back.path.to, theirs.destination))
            == Some(handle);
        let sole = || target.inbound.iter().all(|link| self.links[link].sender == handle);
        let agreed = match service {
            Service::Rc => answered && ours.send_psn == theirs.receive_psn && sole(),
            // The first packet of a message sets the responder's sequence number.
            Service::Uc => sole(),
            Service::Ud => true,
            Service::Xrc => return None,
        };
        let pkeys = (
            self.subnet.pkey(sender.port(), ours.pkey_index)?,
            self.subnet.pkey(target.port(), theirs.pkey_index)?,
        );
        let queues = [sender.send_completions, target.receive_completions];
        let clear = agreed
            && self.captures.is_empty()
            && ![&out].into_iter().chain(&back).any(|leg| self.faults.watch(&leg.trace))
            && (!self.subnet.is_ethernet() || target.accepts_from(&out.path.route))
            && service == target.transport.service()
            && out.path.to == target.port()
            && ours.migration.is_settled_with(theirs.migration)
            && ours.mtu == theirs.mtu
            && pkeys.0.admits(pkeys.1)
            && target.transport.is_responder_idle()
            && !self.receive_queues[&target.receives].has_failed
            && queues.iter().all(|queue| self.suits_posters(*queue))
            && owner.alive
            && !owner.packets_only
            && !self.wanted.contains(&target_handle);
        clear.then_some(Course { target: target_handle, out, back })
    }

    pub(super) fn open_link(&mut self, caller: Handle, request: OpenLink) -> Result<Message> {
        let handle = request.queue_pair;
        let refusal = || Error::new(Errno::AGAIN, "the direct path is not available");
        let own = self.home_of(caller, handle, Kind::QueuePair)?.process == caller;
        let sender = &self.queue_pairs[&handle];
        if !own || !sender.path.granted || sender.path.generation != request.generation {
            return Err(refusal());
        }
        let attributes = sender.transport.attributes();
        let key = match sender.transport.service() {
            Service::Ud => (request.address, Qpn::new(request.destination.get())),
            _ => (attributes.address, attributes.destination),
        };
        if let Some(&link) = sender.path.links.get(&key) {
            return self.describe(link);
        }
        let course = self.clear_course(handle, key).filter(|_| sender.path.links.len() < MAX_LINKS);
        let course = course.ok_or_else(refusal)?;

        let space = self.processes[&caller].allocator.allocate(shared::Link::LEN)?;
        let shared = shared::Link::open(space.window(), space.offset())?;
        let target = &self.queue_pairs[&course.target];
        let queue =
            self.completion_queues.get_mut(&target.receive_completions).ok_or_else(refusal)?;
        let lane = queue.hold_lane(&self.processes[&target.home.process], caller)?;

        let target = course.target;
        let link = self.registry.fresh_handle(|link| self.links.contains_key(link));
        self.links
            .insert(link, Link { sender: handle, key, course, lane, doomed: false, shared, space });
        self.queue_pair_mut(handle).path.links.insert(key, link);
        self.queue_pair_mut(target).inbound.insert(link);
        self.describe(link)
    }

    fn describe(&self, handle: Handle) -> Result<Message> {
        let link = &self.links[&handle];
        let (sender, target) =
            (&self.queue_pairs[&link.sender], &self.queue_pairs[&link.course.target]);
        let (ours, theirs) = (sender.transport.attributes(), target.transport.attributes());
        let (owner, receives) =
            (&self.processes[&target.home.process], &self.receive_queues[&target.receives]);
        let completions = &self.completion_queues[&target.receive_completions];
        let channel = completions.channel.map(|channel| &self.channels[&channel]);
        let (service, route) = (sender.transport.service(), link.course.out.path.route);
        let opened = LinkOpened {
            link_block: link.space.offset(),
            receive_block: receives.space.offset(),
            completion_block: completions.space.offset(),
            channel_block: channel.map_or(0, |channel| channel.space.offset()),
            probe: owner.probe,
            pid: owner.pid,
            process: target.home.process,
            link: handle,
            domain: target.domain,
            receive_domain: receives.domain,
            receive_size: receives.size,
            completions: target.receive_completions,
            channel: completions.channel.unwrap_or_default(),
            lane: link.lane,
            target: target.transport.number(),
            target_handle: link.course.target,
            source: if service == Service::Ud {
                sender.transport.number()
            } else {
                theirs.destination
            },
            access: theirs.offered(),
            target_qkey: theirs.qkey,
            own_qkey: ours.qkey,
            source_gid: route.global.unwrap_or_default().source,
            source_lid: route.source,
            pkey_index: theirs.pkey_index,
            address: link.key.0,
            mtu: ours.mtu,
            patient: service == Service::Rc && ours.rnr_retry == RETRY_FOREVER,
            path_bits: route.path_bits,
            padding: 0,
        };
        let counter = channel.map(|channel| duplicate(&channel.shared.counter));
        let files = [owner.arena.queues.file(), owner.memory.file()].map(duplicate);
        let descriptors = files.into_iter().chain(counter).collect::<Result<Vec<OwnedFd>>>()?;
        Ok(Message::reply(&opened).with_descriptors(descriptors))
    }

    /// The links from a queue pair and to it.
    pub(super) fn links_of(&self, handle: Handle) -> Vec<Handle> {
        let queue_pair = &self.queue_pairs[&handle];
        queue_pair.path.links.values().chain(&queue_pair.inbound).copied().collect()
    }

    /// Brings sequence numbers and port counters up to date with what the poster has done.
    pub(super) fn collect(&mut self, handle: Handle) {
        let Some(link) = self.links.get_mut(&handle) else { return };
        let (tally, sender, Course { target, out, back }) =
            (link.shared.collect(), link.sender, &link.course);
        if tally == shared::Tally::default() {
            return;
        }
        self.subnet.count(&out.trace, &out.path.route, tally.requests);
        if let Some(back) = back {
            self.subnet.count(&back.trace, &back.path.route, tally.responses);
        }
        let target = *target;
        self.direct_messages = self.direct_messages.wrapping_add(tally.messages);
        let (out, back) = (tally.requests.bytes, tally.responses.bytes);
        self.queue_pair_mut(sender).activity.add(tally.messages, out, back);
        self.queue_pair_mut(target).activity.add(0, back, out);
        let transport = &mut self.queue_pair_mut(sender).transport;
        transport.skip_sent(tally.sequence_numbers as u32);
        let next = transport.attributes().send_psn;
        self.queue_pair_mut(target).transport.skip_received(next, tally.messages as u32);
    }

    pub(super) fn collect_all(&mut self) {
        let links: Vec<_> = self.links.keys().copied().collect();
        links.into_iter().for_each(|link| self.collect(link));
    }

    /// With the poster out of the way: accounts for its work, and finishes what it left undone.
    pub(super) fn wind_up(&mut self, handle: Handle) {
        self.collect(handle);
        let link = &self.links[&handle];
        let (target_handle, doomed, claimant) =
            (link.course.target, link.doomed, Claimant::link(handle));
        let target = &self.queue_pairs[&target_handle];
        let receives = &self.receive_queues[&target.receives].shared;
        let lane = self.completion_queues[&target.receive_completions].lane(link.lane);

        let unfinished = match link.shared.intent() {
            Intent::Publishing { position, .. } if lane.has_published(position) => {
                self.notify_again(target.receive_completions);
                None
            }
            Intent::Claiming { slot } | Intent::Publishing { slot, .. } => {
                Some(receives.slot_of(slot.into()))
            }
            Intent::None => None,
        };
        link.shared.intend(Intent::None);
        receives.open_gate(claimant);
        if let Some(slot) = unfinished.filter(|&slot| receives.is_claimed_by(slot, claimant)) {
            let mut segments = SegmentList::new();
            let (id, _) = receives.read(slot, &mut segments);
            let receive = ReceiveRequest { id, segments: segments[..].into(), ticket: slot };
            self.queue_pair_mut(target_handle).transport.hold(receive);
            self.schedule.enqueue(target_handle);
        }
        if doomed {
            self.close_link(handle);
            self.schedule.enqueue(target_handle);
        }
    }

    fn close_link(&mut self, handle: Handle) {
        self.collect(handle);
        let Some(link) = self.links.remove(&handle) else { return };
        let path = &mut self.queue_pair_mut(link.sender).path;
        path.links.remove(&link.key);
        path.generation = path.generation.wrapping_add(1);
        let target = self.queue_pair_mut(link.course.target);
        target.inbound.remove(&handle);
        let completions = target.receive_completions;
        self.completion_queue_mut(completions).release_lane(link.lane);
    }

    /// Whether the queue pair has a link, or as a connection would be given one.
    pub(super) fn has_direct_course(&self, sender: Handle) -> bool {
        let queue_pair = &self.queue_pairs[&sender];
        let attributes = queue_pair.transport.attributes();
        !queue_pair.path.links.is_empty()
            || (queue_pair.transport.service() != Service::Ud
                && self
                    .clear_course(sender, (attributes.address, attributes.destination))
                    .is_some())
    }

    /// The engine's work on a connection may have left its ends out of step. It cannot do that to
    /// datagrams.
    pub(super) fn close_outdated_link(&mut self, sender: Handle) {
        let queue_pair = &self.queue_pairs[&sender];
        if queue_pair.transport.service() != Service::Ud
            && let Some((&key, &link)) = queue_pair.path.links.iter().next()
            && self.clear_course(sender, key).is_none()
        {
            self.close_link(link);
        }
    }

    /// Closes a link and returns true, unless its poster is in the middle of a request on it.
    pub(super) fn withdraw(&mut self, handle: Handle) -> bool {
        let Some(link) = self.links.get_mut(&handle) else { return true };
        link.doomed = true;
        let sender = link.sender;
        if self.try_take_path(sender) == Err(handle) {
            return false;
        }
        self.close_link(handle);
        self.schedule.enqueue(sender);
        true
    }

    pub(super) fn withdraw_all(&mut self) {
        let links: Vec<_> = self.links.keys().copied().collect();
        links.into_iter().for_each(|link| _ = self.withdraw(link));
    }

    /// Those whose way passes a fault that needs their packets.
    pub(super) fn withdraw_watched_links(&mut self) {
        let is_watched = |Course { out, back, .. }: &Course| {
            [out].into_iter().chain(back).any(|leg| self.faults.watch(&leg.trace))
        };
        let links: Vec<_> = self
            .links
            .iter()
            .filter(|(_, link)| is_watched(&link.course))
            .map(|(handle, _)| *handle)
            .collect();
        links.into_iter().for_each(|link| _ = self.withdraw(link));
    }

    /// Withdraws the links to a queue pair, but for those of `spared`. True if none is left.
    pub(super) fn withdraw_inbound(&mut self, target: Handle, spared: Option<Handle>) -> bool {
        let inbound = self.queue_pairs[&target].inbound.iter().copied();
        let doomed: Vec<_> =
            inbound.filter(|link| Some(self.links[link].sender) != spared).collect();
        doomed.into_iter().filter(|&link| !self.withdraw(link)).count() == 0
    }
}
