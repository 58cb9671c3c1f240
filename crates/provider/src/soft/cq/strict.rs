//! Polling under `--strict`: short polls, spurious events, garbage in error completions, and data
//! that reaches its buffer only now.

use std::sync::Mutex;

use softib_device::protocol::{Message, Reveal, Revealed};
use softib_device::shared::Polled;
use softib_device::strict::{Dice, Rule};
use softib_transport::{Completion, CompletionFlags, CompletionKind, Status};
use softib_wire::{Lid, Qpn};

use super::{Poller, Qps, SoftCq};
use crate::{Result, Uncancellable, lock};

/// After a CQ's first completions, these rules apply to one poll in so many.
const SHORT_POLL_RARITY: u32 = 4;
const SPURIOUS_EVENT_RARITY: u32 = 8;

/// One poll returns no more, so that one command can reveal them all.
const MAX_BATCH: usize = 256;

/// What a poll leaves in the CQ.
enum Rest {
    Nothing,
    NotAskedFor,
    Withheld,
}

/// Leaves only the fields that an error completion defines. The opcode becomes that of the other
/// work queue, which is what trips a program that looks at it first.
fn scramble(completion: &mut Completion, dice: Dice, ordinal: u32) {
    let mut random = dice.roll(Rule::UndefinedFields, ordinal);
    let was_receive = completion.kind.is_receive();
    *completion = Completion {
        kind: if was_receive { CompletionKind::Send } else { CompletionKind::Receive },
        length: random.u32(1 << 30..),
        immediate: random.u32(..),
        flags: CompletionFlags::from_bits_retain(random.u8(..4)),
        service_level: random.u8(..),
        source: Qpn::new(random.u32(..)),
        source_lid: Lid(random.u16(..)),
        pkey_index: random.u8(..),
        path_bits: random.u8(..),
        ..*completion
    };
}

impl SoftCq {
    pub(super) fn note_rule(&self, rule: Rule, completion: &Completion) {
        self.holding.session.block.note_rule(rule, completion.qp, completion.id);
    }

    /// Has the daemon store the data that it holds for these entries. If it has died, that is lost.
    #[cold]
    pub(super) fn reveal<'a>(&self, qps: &Qps, entries: impl IntoIterator<Item = &'a mut Polled>) {
        let session = &self.holding.session;
        let (mut completions, mut asked) = (Vec::new(), Vec::new());
        for Polled { entry, .. } in entries {
            if entry.completion.flags.contains(CompletionFlags::HIDDEN)
                && let Some(queues) = qps.find(entry.completion.qp)
            {
                let is_receive = entry.completion.kind.is_receive();
                let wqe_index = entry.wqe_index;
                asked.push(Revealed {
                    qp: queues.handle,
                    wqe_index,
                    is_receive,
                    padding: Default::default(),
                });
                entry.completion.flags -= CompletionFlags::HIDDEN;
                completions.push(&mut entry.completion);
            }
        }
        // The buffers that a forked child polls for are its parent's.
        if asked.is_empty() || !session.incarnation.is_current() {
            return;
        }
        let _guard = Uncancellable::begin();
        if session.connection.send(Message::request(&Reveal {}).with_trailer(&asked)).is_err() {
            completions.into_iter().for_each(|completion| completion.status = Status::Flushed);
        }
    }

    /// Takes up to `most` entries out of the lanes, and reveals them. Returns how many the poll is to
    /// return, and what that leaves.
    fn prepare_poll(&self, dice: Dice, ordinal: u32, most: usize) -> Result<(usize, Rest)> {
        let Poller { reader, spilled, latest, qps, is_destroyed, .. } = &mut *self.poller.lock();
        let present = spilled.len() + self.shared.unpolled() as usize;
        let mut count = most.min(present);
        if count == 0 || *is_destroyed {
            return Ok((most.min(1), Rest::Nothing));
        }
        let is_short = count > 1 && dice.strikes(Rule::ShortPoll, ordinal, SHORT_POLL_RARITY);
        if is_short {
            count = dice.of(ordinal).roll(Rule::ShortPoll, 0).usize(1..count);
        }
        count = count.min(MAX_BATCH);
        while spilled.len() < count && reader.next(latest)? {
            spilled.push_back(*latest);
        }
        if let Some(last) = spilled.get(count - 1).filter(|_| is_short) {
            self.note_rule(Rule::ShortPoll, &last.entry.completion);
        }
        self.reveal(qps, spilled.iter_mut().take(count));
        Ok(match count {
            _ if count == present => (count, Rest::Nothing),
            _ if count == most => (count, Rest::NotAskedFor),
            _ => (count, Rest::Withheld),
        })
    }

    /// `polled` counts the CQ's completions. `sink` also gets each one's time.
    #[inline(never)]
    pub(super) fn poll_strictly(
        &self,
        polled: &Mutex<u32>,
        most: usize,
        sink: &mut dyn FnMut(&Completion, u64),
    ) -> Result<usize> {
        let Some(dice) = self.holding.session.dice else { return Ok(0) };
        let polled = &mut *lock(polled);
        let (most, rest) = self.prepare_poll(dice, *polled, most)?;
        let mut last = None;
        let count = self.poll_again(most, &mut |&Polled { mut entry, time, .. }| {
            if entry.completion.status != Status::Success {
                self.note_rule(Rule::UndefinedFields, &entry.completion);
                scramble(&mut entry.completion, dice, *polled);
            }
            *polled = polled.wrapping_add(1);
            sink(&last.insert(entry).completion, time);
        })?;
        let Some((last, channel)) = last.zip(self.channel.as_ref()) else { return Ok(count) };
        let fires = match rest {
            // On an adapter, a poll is short because the rest came just after it. Those raise their
            // event, on which programs that arm and then poll until a short batch rely.
            Rest::Withheld => {
                self.shared.is_armed_for(self.unreported(true).is_some()) && self.shared.fire_now()
            }
            // So it goes when a completion comes between the arming and the poll.
            Rest::Nothing => {
                let strikes = dice.strikes(Rule::SpuriousEvent, *polled, SPURIOUS_EVENT_RARITY);
                let fires = strikes && self.shared.is_armed_for(false) && self.shared.fire_now();
                fires.then(|| self.note_rule(Rule::SpuriousEvent, &last.completion)).is_some()
            }
            Rest::NotAskedFor => false,
        };
        if fires {
            channel.shared.announce(self.handle);
        }
        Ok(count)
    }
}
