//! The direct path: the posting thread moves the bytes and writes both completions.
//!
//! It knows only success. Wherever a check fails it stops, and the engine, which starts the
//! request again from its beginning, finds out what an adapter would have reported.

use softib_device::protocol::Handle;
use softib_device::shared::{
    Body, Carried, Claimant, Entry, Intent, Offer, Reservation, SegmentList,
};
use softib_transport::{
    Access, Atomic, Completion, CompletionFlags, CompletionKind, Footprint, MAX_MESSAGE, Segment,
    SendFlags, SendWork, Status, pieces, total_length,
};
use softib_wire::{GlobalRoute, Operation, Service};

use super::links::Link;
use super::poster::WorkQueues;

/// Other posters deliver a datagram within this many looks at the gate, unless they are stopped.
const GATE_ATTEMPTS: u32 = 64;

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Halt {
    /// The engine has the path.
    Closed,
    /// It may wait until the target posts a receive.
    NoReceive,
    /// It is the engine's to handle.
    Declined,
    /// It is the engine's, and so is the receive that was claimed for it.
    Abandoned,
}

fn require(condition: bool) -> Result<(), Halt> {
    if condition { Ok(()) } else { Err(Halt::Declined) }
}

/// One request on its way through a link.
struct Request<'a> {
    link: &'a Link,
    queues: &'a WorkQueues,
    work: &'a SendWork,
    body: Body<'a>,
    length: u32,
}

/// Buffers in the target process, and what entitles a request to them.
#[derive(Clone, Copy)]
struct Target<'a> {
    segments: &'a [Segment],
    offset: u32,
    domain: Handle,
    needs: Access,
}

impl Link {
    /// The caller holds the path.
    #[inline]
    pub fn carry_out(
        &self,
        queues: &WorkQueues,
        ticket: u32,
        work: &SendWork,
        body: Body<'_>,
    ) -> Result<(), Halt> {
        let (opened, operation) = (&self.opened, work.opcode.operation());
        let length = match body {
            Body::Segments(segments) => total_length(segments),
            Body::Inline(bytes) => bytes.len() as u64,
        };
        let datagram = queues.service == Service::Ud;
        require(length <= if datagram { opened.mtu.bytes() } else { MAX_MESSAGE }.into())?;
        require(opened.access.contains(Access::needed_for(operation)))?;
        require(!datagram || work.qkey_or(opened.own_qkey) == opened.target_qkey)?;

        let request = Request { link: self, queues, work, body, length: length as u32 };
        let room = match queues.is_signaled(work) {
            true => Some(queues.outlet.lane.reserve().ok_or(Halt::Declined)?),
            false => None,
        };
        if work.opcode.takes_receive() {
            request.deliver()?;
        } else {
            request.one_sided().ok_or(Halt::Declined)?;
            self.record.count(request.footprint());
        }

        if let Some(room) = room {
            let mut completion = Completion::new(
                work.id,
                queues.number,
                work.opcode.completion_kind(),
                Status::Success,
            );
            completion.length = request.length;
            let turn = queues.session.lock_lane(queues.outlet.queue);
            room.publish(&Entry { completion, ticket, carried: Carried::default() }, &[], false);
            drop(turn);
            queues.outlet.notify(false);
        }
        Ok(())
    }
}

impl Request<'_> {
    #[inline]
    fn footprint(&self) -> Footprint {
        Footprint::of(self.queues.service, self.work.opcode, self.length, self.link.opened.mtu)
    }

    #[inline]
    fn local_needs(&self) -> Access {
        if self.work.opcode.operation().fetches() { Access::LOCAL_WRITE } else { Access::empty() }
    }

    /// The range that a read, a write or an atomic names.
    #[inline]
    fn named<'a>(&self, range: &'a [Segment; 1]) -> Target<'a> {
        let needs = Access::needed_for(self.work.opcode.operation());
        Target { segments: range, offset: 0, domain: self.link.opened.domain, needs }
    }

    /// Whether every key is good. Without this look ahead, a bad one could be met after bytes have
    /// moved, or a receive has been taken, that an adapter would have left alone.
    #[inline]
    fn own_keys_hold(&self) -> bool {
        let (session, Body::Segments(segments)) = (&self.queues.session, self.body) else {
            return true;
        };
        pieces(segments, 0, self.length).all(|piece| {
            session.locate(session.process, self.queues.domain, piece, self.local_needs()).is_some()
        })
    }

    #[inline]
    fn keys_hold(&self, target: Target<'_>, length: u32) -> bool {
        let (session, process) = (&self.queues.session, self.link.opened.process);
        pieces(target.segments, target.offset, length)
            .all(|piece| session.locate(process, target.domain, piece, target.needs).is_some())
    }

    #[inline]
    fn one_sided(&self) -> Option<()> {
        let range = [self.work.remote(self.length)];
        let target = self.named(&range);
        if self.work.opcode.operation().is_atomic() {
            return self.atomic(range[0]);
        }
        let in_one_step = !matches!(self.body, Body::Segments([_, _, ..]));
        if !(in_one_step || self.own_keys_hold() && self.keys_hold(target, self.length)) {
            return None;
        }
        self.transfer(target)
    }

    /// It cannot be done again, so nothing that may fail comes after it.
    fn atomic(&self, word: Segment) -> Option<()> {
        let (session, opened, work) = (&self.queues.session, &self.link.opened, self.work);
        let Body::Segments(&[own @ Segment { length: Atomic::LEN, .. }]) = self.body else {
            return None;
        };
        let _hazard = session.block.hazard(self.queues.bell, [own.key, word.key]);
        let (region, address) =
            session.locate(opened.process, opened.domain, word, Access::REMOTE_ATOMIC)?;
        session.visit_own(self.queues.domain, own, Access::LOCAL_WRITE, |_, to, len| {
            if len != Atomic::LEN as usize || !word.address.is_multiple_of(Atomic::LEN.into()) {
                return None;
            }
            let atomic = Atomic::new(work.opcode.operation(), work.compare, work.swap_or_add);
            let original =
                self.link.peer.memory.update_mapped(&[region.mapped], address, atomic)?;
            // SAFETY: the eight bytes lie in a writable region, which the hazard keeps registered.
            unsafe { to.cast::<u64>().write_unaligned(original) };
            Some(())
        })
    }

    /// Moves the request's bytes to the target, or for a read, from it.
    #[inline]
    fn transfer(&self, target: Target<'_>) -> Option<()> {
        let (session, link, reads) =
            (&self.queues.session, self.link, self.work.opcode.operation().fetches());
        let segments = match self.body {
            Body::Inline(bytes) => return self.store(bytes, target),
            Body::Segments(segments) => segments,
        };
        let mut offset = target.offset;
        for mut own in pieces(segments, 0, self.length) {
            for theirs in pieces(target.segments, offset, own.length) {
                let _hazard = session.block.hazard(self.queues.bell, [own.key, theirs.key]);
                let (region, start) =
                    session.locate(link.opened.process, target.domain, theirs, target.needs)?;
                let part = own.part(0, theirs.length);
                session.visit_own(
                    self.queues.domain,
                    part,
                    self.local_needs(),
                    |skipped, local, len| {
                        let (memory, extents) = (&link.peer.memory, &[region.mapped]);
                        let address = start.wrapping_add(skipped as u64);
                        // SAFETY: the local bytes lie in a region with the rights needed, which the
                        // hazard keeps registered.
                        unsafe {
                            match reads {
                                true => memory.read_raw(extents, address, local, len).ok(),
                                false => memory.write_raw(extents, address, local, len).ok(),
                            }
                        }
                    },
                )?;
                own = own.part(theirs.length, own.length - theirs.length);
                offset += theirs.length;
            }
        }
        Some(())
    }

    #[inline]
    fn store(&self, mut bytes: &[u8], target: Target<'_>) -> Option<()> {
        let (session, link) = (&self.queues.session, self.link);
        for piece in pieces(target.segments, target.offset, bytes.len() as u32) {
            let _hazard = session.block.hazard(self.queues.bell, [piece.key, 0]);
            let (region, address) =
                session.locate(link.opened.process, target.domain, piece, target.needs)?;
            link.peer
                .memory
                .write(&[region.mapped], address, bytes.split_off(..piece.length as usize)?)
                .ok()?;
        }
        Some(())
    }

    /// Copies out a message that is to ride in its completion.
    #[inline]
    fn gather<'a>(&'a self, into: &'a mut [u8; Carried::MAX]) -> Option<&'a [u8]> {
        let (session, segments) = match self.body {
            Body::Inline(bytes) => return Some(bytes),
            Body::Segments(segments) => (&self.queues.session, segments),
        };
        let mut rest = &mut into[..];
        for piece in pieces(segments, 0, self.length) {
            let part = rest.split_off_mut(..piece.length as usize)?;
            let _hazard = session.block.hazard(self.queues.bell, [piece.key, 0]);
            session.visit_own(
                self.queues.domain,
                piece,
                Access::empty(),
                |offset, from, len| {
                    // SAFETY: the source lies in a region that the hazard keeps registered, and the
                    // visits add up to the length of `part`.
                    unsafe { part.as_mut_ptr().add(offset).copy_from_nonoverlapping(from, len) };
                    Some(())
                },
            )?;
        }
        Some(&into[..self.length as usize])
    }

    /// A send, or a write with immediate data.
    #[inline]
    fn deliver(&self) -> Result<(), Halt> {
        if self.queues.service != Service::Ud {
            return self.fill_receive(false);
        }
        let (receives, claimant) = (&self.link.receives, Claimant::link(self.link.opened.link));
        let mut attempts = 0;
        while !receives.close_gate(claimant) {
            attempts += 1;
            require(attempts < GATE_ATTEMPTS)?;
            std::hint::spin_loop();
        }
        let outcome = self.fill_receive(true);
        receives.open_gate(claimant);
        outcome
    }

    /// Claims the next receive, if it is fit to take `needed` bytes from `offset` on.
    #[inline]
    fn claim(
        &self,
        segments: &mut SegmentList,
        offset: u32,
        needed: u32,
    ) -> Result<(Offer, Reservation<'_>), Halt> {
        let (link, opened) = (self.link, &self.link.opened);
        loop {
            let offer = link.receives.peek(segments);
            let offer =
                offer.ok_or(if opened.patient { Halt::NoReceive } else { Halt::Declined })?;
            let buffers = Target {
                segments,
                offset,
                domain: opened.receive_domain,
                needs: Access::LOCAL_WRITE,
            };
            require(
                u64::from(offset + needed) <= total_length(segments)
                    && self.keys_hold(buffers, needed),
            )?;
            require(!link.receives.reaches_limit(&offer))?;
            let room = link.outlet.lane.reserve().ok_or(Halt::Declined)?;
            link.record.intend(Intent::Claiming { slot: offer.slot });
            if link.receives.claim(&offer, Claimant::link(opened.link)) {
                return Ok((offer, room));
            }
            link.record.intend(Intent::None);
        }
    }

    #[inline]
    fn fill_receive(&self, datagram: bool) -> Result<(), Halt> {
        let (link, opened, work) = (self.link, &self.link.opened, self.work);
        let is_send = work.opcode.operation() == Operation::Send;
        let range = [work.remote(self.length)];
        // A datagram leaves room for a global route header, whether or not it has one.
        let offset = if datagram { GlobalRoute::LEN as u32 } else { 0 };
        let global = link.route.global.filter(|_| datagram);

        let mut buffer = [0; Carried::MAX];
        let rides = is_send && global.is_none() && self.length as usize <= Carried::MAX;
        let payload = match rides {
            true => self.gather(&mut buffer).ok_or(Halt::Declined)?,
            false => require(self.own_keys_hold()).map(|()| &[][..])?,
        };
        require(is_send || self.keys_hold(self.named(&range), self.length))?;

        let mut segments = SegmentList::new();
        let (first, needed) = match global {
            Some(_) => (0, offset + self.length),
            None => (offset, if is_send { self.length } else { 0 }),
        };
        let (offer, room) = self.claim(&mut segments, first, needed)?;
        let footprint = self.footprint();
        if !rides {
            let buffers = Target {
                segments: &segments,
                offset,
                domain: opened.receive_domain,
                needs: Access::LOCAL_WRITE,
            };
            if let Some(global) = global {
                let header = global.encode(footprint.requests.bytes as usize);
                self.store(&header, Target { offset: 0, ..buffers }).ok_or(Halt::Abandoned)?;
            }
            self.transfer(if is_send { buffers } else { self.named(&range) })
                .ok_or(Halt::Abandoned)?;
        }

        let kind = if is_send { CompletionKind::Receive } else { CompletionKind::ReceiveWrite };
        let immediate = work.opcode.has_immediate().then_some(work.immediate);
        let solicited = work.flags.contains(SendFlags::SOLICITED);
        let mut completion = Completion::new(offer.id, opened.target, kind, Status::Success)
            .arrived(&link.route, opened.source, immediate, solicited);
        (completion.length, completion.pkey_index) = (offset + self.length, opened.pkey_index);
        completion.flags.set(CompletionFlags::GLOBAL, global.is_some());
        let carried = Carried { offset: offset as u16, length: payload.len() as u16 };

        link.record.count(footprint);
        let turn = self.queues.session.lock_lane(link.outlet.queue);
        link.record
            .intend(Intent::Publishing { slot: offer.slot, position: link.outlet.lane.tail() });
        // Datagrams for one queue come from many lanes.
        room.publish(&Entry { completion, ticket: offer.slot, carried }, payload, datagram);
        drop(turn);
        link.outlet.notify(solicited);
        link.record.intend(Intent::None);
        link.receives.look_ahead(&offer);
        Ok(())
    }
}
