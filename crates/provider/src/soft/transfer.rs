//! Moving the bytes of a request on the direct path.
//!
//! Each step first tries the common case: one segment on each side, in memory that is mapped here.

use softib_device::memory::copy_in_order;
use softib_device::protocol::Handle;
use softib_device::shared::{Body, Carried};
use softib_transport::{Access, Atomic, Segment, SendWork, pieces, total_length};

use super::links::Link;
use super::poster::WorkQueues;
use super::reach::{Owner, Reach};

/// One request on its way through a link.
pub(super) struct Request<'a> {
    pub link: &'a Link,
    pub queues: &'a WorkQueues,
    pub work: &'a SendWork,
    pub body: Body<'a>,
    pub length: u32,
}

/// Buffers in the target process, and what entitles a request to them.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub segments: &'a [Segment],
    pub offset: u32,
    pub domain: Handle,
    pub needs: Access,
    pub reach: &'a Reach,
}

/// The range, if it lies wholly in the first of `segments`.
#[inline(always)]
fn only_piece(segments: &[Segment], offset: u32, length: u32) -> Option<Segment> {
    let first = segments
        .first()
        .filter(|first| u64::from(offset) + u64::from(length) <= first.length.into())?;
    Some(first.part(offset, length))
}

#[inline(never)]
fn all_granted(
    owner: Owner<'_>,
    domain: Handle,
    segments: &[Segment],
    offset: u32,
    length: u32,
    needs: Access,
) -> bool {
    u64::from(offset) + u64::from(length) <= total_length(segments)
        && pieces(segments, offset, length)
            .all(|range| owner.locate(domain, range, needs).is_some())
}

impl<'a> Request<'a> {
    #[inline(always)]
    fn local_needs(&self) -> Access {
        if self.work.opcode.operation().fetches() { Access::LOCAL_WRITE } else { Access::empty() }
    }

    /// The range that a read, a write or an atomic names.
    #[inline(always)]
    pub fn named(&self, range: &'a [Segment; 1]) -> Target<'a> {
        let (link, needs) = (self.link, Access::needed_for(self.work.opcode.operation()));
        Target { segments: range, offset: 0, domain: link.opened.domain, needs, reach: &link.named }
    }

    /// The buffers of a receive, from `offset` on.
    #[inline(always)]
    pub fn offered(&self, segments: &'a [Segment], offset: u32) -> Target<'a> {
        let (domain, reach) = (self.link.opened.receive_domain, &self.link.offered);
        Target { segments, offset, domain, needs: Access::LOCAL_WRITE, reach }
    }

    #[inline(always)]
    fn reach_own(&self, range: Segment) -> Option<*mut u8> {
        self.link.own.find(
            || self.queues.session.as_owner(),
            self.queues.domain,
            range,
            self.local_needs(),
        )
    }

    #[inline(always)]
    fn peer(&self) -> Owner<'_> {
        self.link.target(&self.queues.session)
    }

    #[inline(always)]
    fn reach_theirs(&self, target: Target<'_>, range: Segment) -> Option<*mut u8> {
        target.reach.find(|| self.peer(), target.domain, range, target.needs)
    }

    /// Whether every key is good. Without this look ahead, a bad one could be met after bytes have
    /// moved, or a receive has been taken, that an adapter would have left alone.
    #[inline(always)]
    pub fn own_keys_hold(&self) -> bool {
        let Body::Segments(segments) = self.body else { return true };

        matches!(only_piece(segments, 0, self.length), Some(only) if self.reach_own(only).is_some())
            || all_granted(
                self.queues.session.as_owner(),
                self.queues.domain,
                segments,
                0,
                self.length,
                self.local_needs(),
            )
    }

    /// The same for the target, which must also be long enough.
    #[inline(always)]
    pub fn keys_hold(&self, target: Target<'_>, length: u32) -> bool {
        let Target { segments, offset, domain, needs, .. } = target;
        matches!(only_piece(segments, offset, length), Some(only) if self.reach_theirs(target, only).is_some())
            || all_granted(self.peer(), domain, segments, offset, length, needs)
    }

    #[inline(always)]
    pub fn one_sided(&self) -> Option<()> {
        let range = [self.work.remote(self.length)];
        if self.work.opcode.operation().is_atomic() {
            return self.atomic(range[0]);
        }
        match self.transfer_at_once(self.named(&range), range[0]) {
            None => self.one_sided_in_pieces(),
            done => done,
        }
    }

    #[inline(never)]
    fn one_sided_in_pieces(&self) -> Option<()> {
        let range = [self.work.remote(self.length)];
        let target = self.named(&range);
        (self.own_keys_hold() && self.keys_hold(target, self.length))
            .then(|| self.transfer_in_pieces(target))?
    }

    /// The common case. If it does not apply, nothing has moved.
    #[inline(always)]
    fn transfer_at_once(&self, target: Target<'_>, theirs: Segment) -> Option<()> {
        let own_key = match self.body {
            Body::Segments([own]) => own.key,
            Body::Inline(_) => 0,
            Body::Segments(_) => return None,
        };
        let _hazard = self.queues.session.block.hazard(self.queues.bell, [own_key, theirs.key]);
        let far = self.reach_theirs(target, theirs)?;
        let near = match self.body {
            Body::Segments(segments) => self.reach_own(segments[0])?,
            Body::Inline(bytes) => bytes.as_ptr().cast_mut(),
        };
        let (from, to) =
            if self.work.opcode.operation().fetches() { (far, near) } else { (near, far) };
        // SAFETY: each range is inline data, which is only read, or lies in a region with the rights
        // needed, which the hazard keeps registered.
        unsafe { copy_in_order(from, to, self.length as usize) };
        Some(())
    }

    /// Moves the request's bytes to the target, or for a read, from it.
    #[inline(always)]
    pub fn transfer(&self, target: Target<'_>) -> Option<()> {
        match only_piece(target.segments, target.offset, self.length) {
            Some(whole) if self.transfer_at_once(target, whole).is_some() => Some(()),
            _ => self.transfer_in_pieces(target),
        }
    }

    /// It cannot be done again, so nothing that may fail comes after it.
    #[inline(never)]
    fn atomic(&self, word: Segment) -> Option<()> {
        let (session, opened, work) = (&self.queues.session, &self.link.opened, self.work);
        let Body::Segments(&[own @ Segment { length: Atomic::LEN, .. }]) = self.body else {
            return None;
        };
        let _hazard = session.block.hazard(self.queues.bell, [own.key, word.key]);
        let (region, address) = self.peer().locate(opened.domain, word, Access::REMOTE_ATOMIC)?;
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

    #[inline(never)]
    fn transfer_in_pieces(&self, target: Target<'_>) -> Option<()> {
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
                let (region, start) = self.peer().locate(target.domain, theirs, target.needs)?;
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

    #[inline(never)]
    pub fn store(&self, mut bytes: &[u8], target: Target<'_>) -> Option<()> {
        let (session, link) = (&self.queues.session, self.link);
        for piece in pieces(target.segments, target.offset, bytes.len() as u32) {
            let _hazard = session.block.hazard(self.queues.bell, [piece.key, 0]);
            let (region, address) = self.peer().locate(target.domain, piece, target.needs)?;
            link.peer
                .memory
                .write(&[region.mapped], address, bytes.split_off(..piece.length as usize)?)
                .ok()?;
        }
        Some(())
    }

    /// Copies out a message that is to ride in its completion.
    #[inline(always)]
    pub fn gather(&self, into: &'a mut [u8; Carried::MAX]) -> Option<&'a [u8]> {
        let into = into.get_mut(..self.length as usize)?;
        match self.body {
            Body::Inline(bytes) => return Some(bytes),
            Body::Segments(&[only]) if self.gather_at_once(only, into).is_some() => {}
            Body::Segments(segments) => self.gather_in_pieces(segments, into)?,
        }
        Some(into)
    }

    #[inline(always)]
    fn gather_at_once(&self, only: Segment, into: &mut [u8]) -> Option<()> {
        let _hazard = self.queues.session.block.hazard(self.queues.bell, [only.key, 0]);
        let from = self.reach_own(only.part(0, into.len() as u32))?;
        // SAFETY: that many bytes lie in a region that the hazard keeps registered.
        unsafe { copy_in_order(from, into.as_mut_ptr(), into.len()) };
        Some(())
    }

    #[inline(never)]
    fn gather_in_pieces(&self, segments: &[Segment], mut rest: &mut [u8]) -> Option<()> {
        let session = &self.queues.session;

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
                    unsafe { copy_in_order(from, part.as_mut_ptr().add(offset), len) };
                    Some(())
                },
            )?;
        }
        Some(())
    }
}
