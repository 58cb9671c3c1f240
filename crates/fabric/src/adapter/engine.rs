//! The packet engine: runs queue pairs in turn and carries their packets.
//!
//! A packet is delivered as soon as it is made, and is answered before its sender makes another.
//! So requests take effect one after the other, just as on the direct path.

use std::time::{Duration, Instant};

use softib_device::protocol::Handle;
use softib_device::shared::{Claimant, EventKind};
use softib_transport::{Dropped, Outgoing, State, Traffic};
use softib_wire::{Headers, Packet, Service};

use super::Adapters;
use crate::subnet::Path;

/// The packets that one queue pair may send in a turn, and all of them between looks for commands.
const TURN: u32 = 64;
const ROUND: u32 = 256;

const PARKED_RETRY: Duration = Duration::from_micros(50);
/// A poster that keeps a datagram queue's gate shut for longer is taken to be stopped. Going
/// round it costs only the order of that queue's completions.
const PARKED_LIMIT: Duration = Duration::from_millis(100);

/// A datagram that waits for a poster to finish delivering another to the same queue pair.
pub struct Parked {
    path: Path,
    headers: Headers,
    payload: Vec<u8>,
    since: Instant,
}

impl Adapters {
    /// When [`Adapters::work`] next has something to do.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        self.schedule.deadline(now)
    }

    pub fn work(&mut self) {
        let mut spent = 0;
        while spent < ROUND {
            let now = Instant::now();
            let Some(queue_pair) = self.schedule.next(now) else { break };
            spent += 1 + self.run(queue_pair, now);
        }
    }

    /// Gives a queue pair one turn, and returns the packets that it took.
    pub(super) fn run(&mut self, handle: Handle, now: Instant) -> u32 {
        let mut budget = TURN;
        self.send_responses(handle, now, &mut budget);
        self.tend_receives(handle);
        if self.claim_sends(handle, now) {
            self.send_requests(handle, now, &mut budget);
            self.offer_path(handle, now);
        }
        let queue_pair = &self.queue_pairs[&handle];
        let parked = queue_pair.parked.as_ref().map(|_| now + PARKED_RETRY);
        let deadlines = [queue_pair.transport.deadline(), queue_pair.path.deadline(), parked];
        self.schedule.set_timer(handle, deadlines.into_iter().flatten().min());
        TURN - budget
    }

    fn tend_receives(&mut self, handle: Handle) {
        let transport = &self.queue_pairs[&handle].transport;
        let failed = transport.state() == State::Error;
        // A receive that a dead poster left behind must be the next one filled, by the engine.
        let bequeathed = transport.service() == Service::Ud && !transport.is_responder_idle();
        let undisturbed = (failed || bequeathed) && self.withdraw_inbound(handle, None);
        if !(failed && undisturbed) {
            return;
        }
        self.step(handle, |transport, host| transport.flush_receives(host));
        let queue_pair = self.queue_pair_mut(handle);
        if queue_pair.receives != handle
            && !std::mem::replace(&mut queue_pair.last_receive_reported, true)
        {
            self.raise(handle, EventKind::LastReceiveReached);
        }
    }

    /// Returns whether all have been sent. If not, the queue pair gets another turn.
    fn send_responses(&mut self, handle: Handle, now: Instant, budget: &mut u32) -> bool {
        while self.queue_pairs.get(&handle).is_some_and(|found| found.transport.has_responses()) {
            if *budget == 0 {
                self.schedule.enqueue(handle);
                return false;
            }
            *budget -= 1;
            let mut buffer = std::mem::take(&mut self.buffers[1]);
            let response =
                self.step(handle, |transport, host| transport.next_response(host, &mut buffer));
            if let Some(Outgoing { packet, address }) = response
                && let Some(path) = self.carry(handle, &address, &packet)
                && let Some(target) = self.target(&path, &packet.headers)
            {
                self.deliver(target, &path, &packet, now);
                // The response may have opened its window or moved its timer.
                self.schedule.enqueue(target);
            }
            self.buffers[1] = buffer;
        }
        true
    }

    fn send_requests(&mut self, handle: Handle, now: Instant, budget: &mut u32) {
        let mut buffer = std::mem::take(&mut self.buffers[0]);
        while self.unpark(handle, now) {
            let awaited = self.queue_pairs[&handle].awaited;
            if !awaited.is_none_or(|target| self.send_responses(target, now, budget))
                || *budget == 0
            {
                self.schedule.enqueue(handle);
                break;
            }
            match self
                .step(handle, |transport, host| transport.next_request(now, host, &mut buffer))
            {
                Some(Outgoing { packet, address }) => {
                    *budget -= 1;
                    if let Some(path) = self.carry(handle, &address, &packet) {
                        self.deliver_request(handle, path, &packet, now, now);
                    }
                }
                // Time runs out only for a queue pair with nothing else to do, so a busy daemon
                // is never mistaken for a lossy link.
                None if self.queue_pairs[&handle]
                    .transport
                    .deadline()
                    .is_some_and(|at| at <= now) =>
                {
                    self.step(handle, |transport, host| transport.expire(now, host));
                }
                None => break,
            }
        }
        self.buffers[0] = buffer;
    }

    /// Returns whether no datagram is parked any longer.
    fn unpark(&mut self, handle: Handle, now: Instant) -> bool {
        if let Some(parked) = self.queue_pair_mut(handle).parked.take() {
            let packet = Packet { headers: parked.headers, payload: &parked.payload };
            self.deliver_request(handle, parked.path, &packet, parked.since, now);
        }
        self.queue_pairs[&handle].parked.is_none()
    }

    /// Puts a packet on the wire, and returns its path if it gets anywhere.
    fn carry(
        &mut self,
        sender: Handle,
        address: &softib_transport::Address,
        packet: &Packet<'_>,
    ) -> Option<Path> {
        let from = self.queue_pairs[&sender].port();
        let traffic = Traffic { packets: 1, bytes: packet.encoded_len() as u64 };
        self.engine_packets += 1;
        self.subnet.count(from, &self.subnet.route(from, address)?, traffic);
        self.subnet.path(from, address)
    }

    fn target(&self, path: &Path, headers: &Headers) -> Option<Handle> {
        self.queue_pair_at(path.to, headers.destination)
    }

    fn deliver_request(
        &mut self,
        sender: Handle,
        path: Path,
        packet: &Packet<'_>,
        since: Instant,
        now: Instant,
    ) {
        let Some(target) = self.target(&path, &packet.headers) else { return };
        let found = &self.queue_pairs[&target];
        if found.transport.service() != Service::Ud {
            // A packet from a stranger must not act on state that a poster is using.
            if self.withdraw_inbound(target, Some(sender)) {
                self.deliver(target, &path, packet, now);
                self.queue_pair_mut(sender).awaited = Some(target);
            }
            return;
        }

        let receives = found.receives;
        if self.receive_queues[&receives].shared.close_gate(Claimant::ENGINE)
            || now - since > PARKED_LIMIT
        {
            self.deliver(target, &path, packet, now);
            self.receive_queues[&receives].shared.open_gate(Claimant::ENGINE);
        } else {
            let parked =
                Parked { path, headers: packet.headers, payload: packet.payload.to_vec(), since };
            self.queue_pair_mut(sender).parked = Some(Box::new(parked));
        }
    }

    fn deliver(&mut self, target: Handle, path: &Path, packet: &Packet<'_>, now: Instant) {
        let outcome = self.step(target, |transport, host| {
            let is_response = packet.headers.opcode.operation().is_response();
            transport.receive(
                now,
                &path.route,
                packet,
                if is_response { host } else { host.responding() },
            )
        });
        let Some(port) = self.subnet.port_mut(path.to) else { return };
        match outcome {
            Err(Dropped::Pkey) => port.pkey_violations = port.pkey_violations.saturating_add(1),
            Err(Dropped::Qkey) => port.qkey_violations = port.qkey_violations.saturating_add(1),
            _ => {}
        }
    }
}
