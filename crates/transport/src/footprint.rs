//! What a message puts on the wire when nothing is lost, for those who skip the packets.

use softib_wire::{Mtu, Operation, Service};

use crate::SendOpcode;
use crate::requester::ACK_INTERVAL;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets: u64,
    /// Transport headers and padded payload.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub sequence_numbers: u32,
    pub requests: Traffic,
    pub responses: Traffic,
}

impl Footprint {
    #[inline(always)]
    pub fn of(service: Service, opcode: SendOpcode, length: u32, mtu: Mtu) -> Self {
        const BASE: u64 = 12;
        const DATAGRAM: u64 = 8;
        const RANGE: u64 = 16;
        const ATOMIC: u64 = 28;
        const SYNDROME: u64 = 4;
        const ORIGINAL: u64 = 8;
        const IMMEDIATE: u64 = 4;
        let traffic = |packets: u64, extra: u64| Traffic { packets, bytes: packets * BASE + extra };

        let sequence_numbers = mtu.packets(length);
        let (packets, payload) =
            (u64::from(sequence_numbers), u64::from(length).next_multiple_of(4));
        let (requests, responses) = match opcode.operation() {
            Operation::Read => {
                (traffic(1, RANGE), traffic(packets, payload + SYNDROME * packets.min(2)))
            }
            Operation::AtomicWrite => (traffic(1, RANGE + payload), traffic(1, SYNDROME)),
            operation if operation.is_atomic() => {
                (traffic(1, ATOMIC), traffic(1, SYNDROME + ORIGINAL))
            }
            operation => {
                let headers = DATAGRAM * u64::from(service == Service::Ud)
                    + RANGE * u64::from(operation == Operation::Write)
                    + IMMEDIATE * u64::from(opcode.has_immediate());
                let acks =
                    u64::from(service == Service::Rc) * packets.div_ceil(ACK_INTERVAL.into());
                (traffic(packets, headers + payload), traffic(acks, acks * SYNDROME))
            }
        };
        Self { sequence_numbers, requests, responses }
    }
}
