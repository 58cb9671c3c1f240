//! The performance management agent of every node.

use rustc_hash::FxHashMap;
use softib_wire::mad::gs::{
    discard_details, extended_counters as wide, packet, port_counters as narrow,
    receive_error_details, received_by_level, sent_by_level,
};
use softib_wire::mad::{self, Field, Mad, Refusal, class_port_info, header, method};

use self::Source::{Level, Own, Shared, Words};
use crate::net::subnet::{Counter, Details, Port, PortId, Subnet, Way};

const ALL_PORTS: u8 = 0xff;

/// Selecting all ports at once, and 64-bit counters.
const CAPABILITIES: u16 = 1 << 8 | 1 << 9;

/// Where a field's figure comes from.
#[derive(Clone, Copy)]
enum Source {
    /// A counter that sysfs and `softib status` show too. Clearing it clears it for them.
    Shared(Counter),
    /// Likewise, for bytes that are given in words of four.
    Words(Counter),
    /// A running total, from which the agent takes what it was when last cleared.
    Own(fn(&Port) -> u64),
    /// Likewise, the words of one service level.
    Level(Way, usize),
}

/// A field, the bit that selects it for clearing, and its source. Fields that have no row stay zero.
type Row = (Field, u8, Source);

/// Monitors clear the 32-bit traffic counters often, which must leave the 64-bit ones alone.
const NARROW: &[Row] = &[
    (narrow::LINK_DOWNED, 2, Shared(|all| &mut all.link_downed)),
    (narrow::RECEIVE_ERRORS, 3, Shared(|all| &mut all.receive_errors)),
    (narrow::RELAY_ERRORS, 5, Shared(|all| &mut all.relay_errors)),
    (narrow::DISCARDS, 6, Shared(|all| &mut all.discards)),
    (narrow::SENT_CONSTRAINT_ERRORS, 7, Shared(|all| &mut all.sent_constraint_errors)),
    (narrow::RECEIVED_CONSTRAINT_ERRORS, 8, Shared(|all| &mut all.received_constraint_errors)),
    (narrow::SENT_WORDS, 12, Own(|port| port.counters.sent_bytes / 4)),
    (narrow::RECEIVED_WORDS, 13, Own(|port| port.counters.received_bytes / 4)),
    (narrow::SENT_PACKETS, 14, Own(|port| port.counters.sent_packets)),
    (narrow::RECEIVED_PACKETS, 15, Own(|port| port.counters.received_packets)),
];

const WIDE: &[Row] = &[
    (wide::SENT_WORDS, 0, Words(|all| &mut all.sent_bytes)),
    (wide::RECEIVED_WORDS, 1, Words(|all| &mut all.received_bytes)),
    (wide::SENT_PACKETS, 2, Shared(|all| &mut all.sent_packets)),
    (wide::RECEIVED_PACKETS, 3, Shared(|all| &mut all.received_packets)),
    (wide::SENT_UNICAST, 4, Own(|it| it.counters.sent_packets - it.counters.sent_multicast)),
    (
        wide::RECEIVED_UNICAST,
        5,
        Own(|it| it.counters.received_packets - it.counters.received_multicast),
    ),
    (wide::SENT_MULTICAST, 6, Shared(|all| &mut all.sent_multicast)),
    (wide::RECEIVED_MULTICAST, 7, Shared(|all| &mut all.received_multicast)),
];

fn detail(port: &Port, pick: fn(&Details) -> u64) -> u64 {
    port.details().map_or(0, pick)
}

/// A switch that drops packets on a healthy link does so when they have waited too long, so that is
/// what a `loss` fault counts as.
const DISCARDS: &[Row] = &[
    (discard_details::INACTIVE, 0, Own(|port| detail(port, |it| it.inactive_discards))),
    (discard_details::MTU, 1, Own(|port| detail(port, |it| it.mtu_discards))),
    (discard_details::HEAD_OF_QUEUE, 3, Own(|port| detail(port, |it| it.faulted_discards))),
];

const RECEIVE_ERRORS: &[Row] = &[
    (receive_error_details::PHYSICAL, 0, Own(|port| port.counters.receive_errors)),
    (receive_error_details::DLID_MAPPING, 3, Own(|port| port.counters.relay_errors)),
];

fn rows_of(attribute: u16) -> Option<Vec<Row>> {
    let by_level = |way| {
        let field = |level: usize| Field::new(32 * level, 32).within(sent_by_level::WORDS);
        (0..16).map(|level| (field(level), level as u8, Level(way, level))).collect()
    };
    Some(match attribute {
        narrow::ID => NARROW.into(),
        wide::ID => WIDE.into(),
        discard_details::ID => DISCARDS.into(),
        receive_error_details::ID => RECEIVE_ERRORS.into(),
        sent_by_level::ID => by_level(Way::Out),
        received_by_level::ID => by_level(Way::In),
        _ => return None,
    })
}

#[derive(Default)]
pub struct PerformanceAgents {
    /// By attribute and select bit: the total when the counter was last cleared.
    cleared: FxHashMap<(PortId, u16, u8), u64>,
}

/// The answer to a Get of ClassPortInfo, in any class.
pub fn class_info(version: u8, capabilities: u16) -> [u8; class_port_info::LEN] {
    let mut info = [0; class_port_info::LEN];
    class_port_info::BASE_VERSION.set(&mut info, 1u8);
    class_port_info::CLASS_VERSION.set(&mut info, version);
    class_port_info::CAPABILITIES.set(&mut info, capabilities);
    class_port_info::RESPONSE_TIME.set(&mut info, 16u8);
    info
}

impl PerformanceAgents {
    /// Turns a Get or a Set into its answer.
    pub fn answer(&mut self, subnet: &mut Subnet, port: PortId, mad: &mut Mad) {
        let attribute = mad::attribute_of(mad);
        let clears = mad::method_of(mad) == method::SET;
        let outcome = match (header::CLASS_VERSION.get(mad), attribute) {
            (1, class_port_info::ID) if !clears => {
                packet::DATA.fill(mad, &class_info(1, CAPABILITIES));
                Ok(())
            }
            (1, _) => self.report(subnet, port, attribute, clears, &mut mad[packet::DATA.range()]),
            _ => Err(Refusal::Version),
        };
        mad::answer(mad, outcome);
    }

    fn report(
        &mut self,
        subnet: &mut Subnet,
        asked: PortId,
        attribute: u16,
        clears: bool,
        data: &mut [u8],
    ) -> Result<(), Refusal> {
        let rows = rows_of(attribute).ok_or(Refusal::Attribute)?;
        let ports: Vec<_> = match narrow::PORT.get(data) as u8 {
            ALL_PORTS => subnet.sockets(asked.node).collect(),
            0 => vec![asked],
            number if subnet.has_port(asked.node.port(number)) => vec![asked.node.port(number)],
            _ => return Err(Refusal::Value),
        };
        let selected = if clears { narrow::SELECT.get(data) } else { 0 };
        data[narrow::SELECT.range().end..].fill(0);
        for (field, bit, source) in rows {
            let clears = selected >> bit & 1 == 1;
            let read = |&port: &PortId| {
                self.read(&mut subnet[port], (port, attribute, bit), source, clears)
            };
            let sum = ports.iter().map(read).fold(0, u64::saturating_add);
            // Counters stop at their highest value.
            field.set(data, sum.min(field.max()));
        }
        Ok(())
    }

    fn read(
        &mut self,
        port: &mut Port,
        key: (PortId, u16, u8),
        source: Source,
        clears: bool,
    ) -> u64 {
        let total = match source {
            Shared(counter) | Words(counter) => {
                if clears {
                    port.clear(counter);
                }
                let unit = if matches!(source, Words(_)) { 4 } else { 1 };
                return *counter(&mut port.shown_counters()) / unit;
            }
            Own(total) => total(port),
            Level(way, level) => port.bytes_at_level(way, level) / 4,
        };
        if clears {
            self.cleared.insert(key, total);
        }
        total.saturating_sub(self.cleared.get(&key).copied().unwrap_or(0))
    }
}
