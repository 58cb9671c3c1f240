//! One seeded program of valid and invalid requests, run on the direct path and on packets.

mod end;
mod windows;

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use softib_fabric::status::Counters;
use softib_provider::Posting;
use softib_transport::{Access, SendFlags, SendOpcode, SendWork, Sge, State};
use softib_wire::{Mtu, Operation, Service};

use self::end::{End, INLINE, QKEY, RECEIVE_SLOT, RECEIVE_SLOTS, SEGMENTS, Settings, WORK_AREA};
use crate::support::Sandbox;

const STEPS: usize = 700;

struct Program {
    random: Rng,
    service: Service,
    last_id: u64,
    log: Vec<String>,
}

impl Program {
    fn rarely(&mut self) -> bool {
        self.random.u8(..100) == 0
    }

    fn settings(&mut self) -> Settings {
        Settings {
            mtu: self.random.choice([Mtu::B256, Mtu::B1024, Mtu::B4096]).unwrap(),
            // Close to wrapping, so that many connections do.
            psn: 0xff_ffff - self.random.u32(..300),
            access: if self.random.u8(..8) == 0 {
                Access::from_bits_truncate(self.random.u32(..))
            } else {
                Access::all()
            },
            global: self.random.bool(),
            stays_in_rtr: self.random.u8(..4) == 0,
        }
    }

    /// `length` bytes at `offset` of one of an end's two memories, now and then with a bad key or range.
    fn range(&mut self, end: &End, offset: u32, length: u32) -> Sge {
        let memory = &end.memories[self.random.usize(..2)];
        let key =
            if self.rarely() { self.random.choice(memory.bad_keys).unwrap() } else { memory.key };
        let offset = if self.rarely() { memory.len as u32 - length / 2 } else { offset };
        Sge { address: memory.iova + u64::from(offset), length, key }
    }

    /// Consecutive offsets, so that no two overlap.
    fn segments(&mut self, end: &End, mut offset: u32, mut length: u32) -> Vec<Sge> {
        let count = self.random.u32(1..=SEGMENTS).min(self.random.u32(1..=SEGMENTS));
        let mut next = |index| {
            let part = if index == count { length } else { self.random.u32(..=length) };
            (offset, length) = (offset + part, length - part);
            self.range(end, offset - part, part)
        };
        (1..=count).map(&mut next).collect()
    }

    fn post_receives(&mut self, end: &mut End, count: usize) {
        for _ in 0..count {
            // Each has a buffer of its own: when a small message is stored there is left open.
            let offset = WORK_AREA + end.receives_posted % RECEIVE_SLOTS * RECEIVE_SLOT;
            let length = if self.rarely() { self.random.u32(..100) } else { RECEIVE_SLOT };
            self.last_id += 1;
            let segments = self.segments(end, offset, length);
            end.post_receive(self.last_id, &segments);
        }
    }

    fn request(&mut self, from: &End, to: &End) -> (SendWork, Vec<Sge>) {
        use SendOpcode::*;
        let opcodes =
            [Send, Send, SendWithImmediate, Write, WriteWithImmediate, Read, FetchAdd, CompareSwap];
        let offered: Vec<_> = (opcodes.into_iter().chain([AtomicWrite]))
            .filter(|opcode| opcode.is_offered_by(self.service))
            .collect();
        let mut opcode = self.random.choice(offered).unwrap();
        if BindMw.is_offered_by(self.service) && self.random.u8(..12) == 0 {
            return (self.change_window(from), Vec::new());
        }
        let invalidated = (opcode == Send).then(|| self.key_to_invalidate(to)).flatten();
        if invalidated.is_some() {
            opcode = SendWithInvalidate;
        }
        let longest = match (opcode.operation(), self.service) {
            (_, Service::Ud) => 4200,
            (Operation::Send, _) => RECEIVE_SLOT - 40,
            _ => WORK_AREA / 2,
        };
        let (mut length, mut target) =
            (self.random.choice([1, 100, 100, longest]).unwrap(), self.random.u32(..WORK_AREA / 2));
        length = self.random.u32(..=length);
        if (opcode.operation().is_atomic() || opcode == AtomicWrite) && !self.rarely() {
            (length, target) = (8, self.random.u32(..4) * 8);
        }

        self.last_id += 1;
        let remote = self
            .through_window(to, target, length)
            .unwrap_or_else(|| self.range(to, target, length));
        let mut work = SendWork {
            id: self.last_id,
            opcode,
            flags: SendFlags::from_bits_truncate(self.random.u8(..)),
            immediate: invalidated.unwrap_or(self.random.u32(..)),
            rkey: remote.key,
            remote_address: remote.address,
            compare: self.random.u64(..2),
            swap_or_add: self.random.u64(..2),
            destination: to.queue_pair.number(),
            qkey: if self.rarely() { 7 } else { self.random.choice([QKEY, 1 << 31]).unwrap() },
            address: to.address(self.random.bool()),
            ..SendWork::default()
        };
        if length > INLINE.len() as u32 || opcode.operation().fetches() {
            work.flags -= SendFlags::INLINE;
        }
        let offset = self.random.u32(..WORK_AREA / 2);
        match work.flags.contains(SendFlags::INLINE) {
            true => (work, vec![Sge { address: INLINE.as_ptr() as u64, length, key: 0 }]),
            false => (work, self.segments(from, offset, length)),
        }
    }

    /// Posts a few requests, waits until they have had all their effects, and logs those.
    fn step(&mut self, from: &mut End, to: &mut End) {
        let mut batch: Vec<_> =
            (0..self.random.usize(1..=5)).map(|_| self.request(from, to)).collect();
        let needed = batch.iter().filter(|(work, _)| work.opcode.takes_receive()).count();
        let count = needed.saturating_sub(usize::from(self.rarely()));
        self.post_receives(to, count);
        batch.last_mut().unwrap().0.flags |= SendFlags::SIGNALED;
        let postings: Vec<_> =
            batch.iter().map(|(work, segments)| Posting { work, sges: segments }).collect();
        // SAFETY: inline requests point into a static.
        unsafe { from.queue_pair.post_sends(&postings) }.unwrap();

        from.await_completion(postings[postings.len() - 1].work.id, &mut self.log);
        for end in [from, to] {
            end.settle(&mut self.log);
            let mut hasher = DefaultHasher::new();
            end.memories.iter().for_each(|memory| memory.bytes().hash(&mut hasher));
            self.log.push(format!("memory {:x}", hasher.finish()));
        }
    }
}

/// Bad Q_Keys raise a trap each second, so a slower run counts more of them. Each is one MAD out and one
/// in, and this takes away as many such pairs as there could have been.
fn without_traps(counters: Counters) -> Counters {
    const MAD_PACKET: u64 = 288;
    let pairs = counters.sent_packets.min(counters.received_packets);
    Counters {
        sent_packets: counters.sent_packets - pairs,
        sent_bytes: counters.sent_bytes - pairs * MAD_PACKET,
        received_packets: counters.received_packets - pairs,
        received_bytes: counters.received_bytes - pairs * MAD_PACKET,
        ..counters
    }
}

/// Everything that the program could observe, and how many of its messages went directly.
fn run(
    seed: u64,
    service: Service,
    shares_receives: bool,
    packets_only: bool,
) -> (Vec<String>, u64) {
    let sandbox = Sandbox::with_fabric();
    let mut program =
        Program { random: Rng::with_seed(seed), service, last_id: 0, log: Vec::new() };
    let mut ends = [0, 1]
        .map(|index| End::new(&sandbox.fabric(), index, service, shares_receives, packets_only));
    for step in 0..STEPS {
        let [a, b] = &mut ends;
        if [&a, &b]
            .iter()
            .any(|end| !matches!(end.state, State::ReadyToSend | State::ReadyToReceive))
        {
            let settings = program.settings();
            a.reconnect(b, Settings { stays_in_rtr: false, ..settings });
            b.reconnect(a, settings);
        }
        if program.random.u8(..10) == 0 {
            b.arm(program.random.bool(), program.random.u32(..=RECEIVE_SLOTS));
        }
        if program.random.u8(..20) == 0 {
            // The bound rises, so that the queues outgrow their rings again and again.
            let size = program.random.u32(32..=64 << (step * 9 / STEPS));
            [&a, &b][program.random.usize(..2)].resize(size);
        }
        match b.state == State::ReadyToSend && program.random.u8(..3) == 0 {
            true => program.step(b, a),
            false => program.step(a, b),
        }
    }
    let status = sandbox.status();
    for mut counters in status.adapters.iter().map(|adapter| adapter.ports[0].counters) {
        if service == Service::Ud {
            counters = without_traps(counters);
        }
        program.log.push(format!("{counters:?}"));
    }
    (program.log, status.direct_messages)
}

fn compare(seed: u64, service: Service, shares_receives: bool, expected: &[&str]) {
    let (direct, direct_messages) = run(seed, service, shares_receives, false);
    let (packets, none) = run(seed, service, shares_receives, true);
    if let Some(line) =
        (0..direct.len().max(packets.len())).find(|&line| direct.get(line) != packets.get(line))
    {
        let before = direct[line.saturating_sub(8)..line].join("\n");
        panic!(
            "line {line} differs, after\n{before}\ndirect: {:?}\npackets: {:?}",
            direct.get(line),
            packets.get(line)
        );
    }
    assert!(
        direct_messages > STEPS as u64 && none == 0,
        "{direct_messages} and {none} went directly"
    );
    for outcome in expected {
        assert!(
            direct.iter().any(|line| line.contains(outcome)),
            "the program never met {outcome}"
        );
    }
}

#[test]
fn reliable_connections_agree() {
    let errors = [
        "LocalProtection",
        "LocalLength",
        "RemoteAccess",
        "RemoteInvalidRequest",
        "RemoteOperation",
        "RnrRetryExceeded",
        "MwBind",
        "Success, kind: BindMw",
        "Success, kind: LocalInvalidate",
        "Success, kind: AtomicWrite",
        "kind: Receive, flags: CompletionFlags(8)",
    ];
    compare(
        1,
        Service::Rc,
        false,
        &[&errors[..], &["Flushed", "AccessViolation", "Established", "woken"]].concat(),
    );
}

#[test]
fn reliable_connections_with_shared_receives_agree() {
    compare(2, Service::Rc, true, &["LastReceiveReached", "ReceiveLimitReached"]);
}

#[test]
fn unreliable_connections_agree() {
    compare(
        3,
        Service::Uc,
        false,
        &["SendQueueError", "LocalProtection", "ReceiveWrite", "Success, kind: BindMw"],
    );
}

#[test]
fn datagrams_agree() {
    compare(4, Service::Ud, false, &["SendQueueError", "LocalLength", "CompletionFlags(1)"]);
}
