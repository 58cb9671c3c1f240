//! A port's counters. Each is kept once, for the performance agent, sysfs, `status` and `top`.

use softib_device::protocol::{Flow, HwCounter, HwCounters, PortCounters};
use softib_transport::Traffic;
use softib_wire::Route;
use softib_wire::mad::sm::port_info::PKEY_VIOLATIONS;

use super::{Loss, Obstacle, Port, PortId, Subnet, Trace};
use crate::status::Counters;

/// Picks one counter out of a port's.
pub type Counter = fn(&mut Counters) -> &mut u64;

/// Those that a performance manager can clear for every reader.
const CLEARABLE: [Counter; 13] = [
    |all| &mut all.sent_packets,
    |all| &mut all.sent_bytes,
    |all| &mut all.received_packets,
    |all| &mut all.received_bytes,
    |all| &mut all.sent_multicast,
    |all| &mut all.received_multicast,
    |all| &mut all.looped_bytes,
    |all| &mut all.discards,
    |all| &mut all.relay_errors,
    |all| &mut all.link_downed,
    |all| &mut all.receive_errors,
    |all| &mut all.sent_constraint_errors,
    |all| &mut all.received_constraint_errors,
];

/// What most ports of a large fabric never need.
#[derive(Default)]
pub struct Details {
    hw: HwCounters,
    /// The totals as they were when each was last cleared.
    cleared: Counters,
    /// These are among the discards.
    pub inactive_discards: u64,
    pub mtu_discards: u64,
    pub faulted_discards: u64,
    /// Bytes sent and received at each service level. Level 0 has whatever the others do not.
    by_level: [[u64; 16]; 2],
}

/// The direction of traffic at a port.
#[derive(Clone, Copy)]
pub enum Way {
    Out,
    In,
}

impl Port {
    pub fn details(&self) -> Option<&Details> {
        self.details.as_deref()
    }

    fn details_mut(&mut self) -> &mut Details {
        self.details.get_or_insert_default()
    }

    /// The amount may be a poster's, and so anything at all.
    pub fn count(&mut self, counter: HwCounter, amount: u64) {
        if amount > 0 {
            let count = &mut self.details_mut().hw[counter as usize];
            *count = count.wrapping_add(amount);
        }
    }

    #[inline]
    pub fn count_traffic(&mut self, way: Way, route: &Route, traffic: Traffic) {
        let bytes = bytes_on_the_wire(route, traffic);
        let all = &mut self.counters;
        let counters = match way {
            Way::Out => [&mut all.sent_packets, &mut all.sent_bytes, &mut all.sent_multicast],
            Way::In => {
                [&mut all.received_packets, &mut all.received_bytes, &mut all.received_multicast]
            }
        };
        let multicast = if route.is_multicast() { traffic.packets } else { 0 };
        for (counter, amount) in counters.into_iter().zip([traffic.packets, bytes, multicast]) {
            *counter = counter.saturating_add(amount);
        }
        if let level @ 1..16 = usize::from(route.service_level) {
            let counter = &mut self.details_mut().by_level[way as usize][level];
            *counter = counter.saturating_add(bytes);
        }
    }

    pub fn bytes_at_level(&self, way: Way, level: usize) -> u64 {
        let levels = self.details().map_or([0; 16], |details| details.by_level[way as usize]);
        let total = [self.counters.sent_bytes, self.counters.received_bytes][way as usize];
        if level == 0 { levels.into_iter().fold(total, u64::saturating_sub) } else { levels[level] }
    }

    pub fn clear(&mut self, counter: Counter) {
        let mut totals = self.counters;
        let total = *counter(&mut totals);
        let cleared = &mut self.details_mut().cleared;
        *counter(cleared) = total;
        // The looped bytes are a part of those received.
        if cleared.received_bytes == totals.received_bytes {
            cleared.looped_bytes = totals.looped_bytes;
        }
    }

    /// The counters since each was last cleared.
    pub fn shown_counters(&self) -> Counters {
        let mut shown = self.counters;
        if let Some(mut cleared) = self.details().map(|details| details.cleared) {
            CLEARABLE.iter().for_each(|counter| *counter(&mut shown) -= *counter(&mut cleared));
        }
        shown
    }

    /// For sysfs.
    pub fn all_counters(&self) -> PortCounters {
        let shown = self.shown_counters();
        let mut hw = self.details().map_or_else(HwCounters::default, |details| details.hw);
        hw[HwCounter::EcnMarks as usize] = shown.congestion_marks;
        hw[HwCounter::CnpsHandled as usize] = shown.congestion_notifications;
        PortCounters {
            sent: Flow {
                packets: shown.sent_packets,
                bytes: shown.sent_bytes,
                multicast: shown.sent_multicast,
            },
            received: Flow {
                packets: shown.received_packets,
                bytes: shown.received_bytes,
                multicast: shown.received_multicast,
            },
            discards: shown.discards,
            receive_errors: shown.receive_errors,
            link_downed: shown.link_downed,
            pkey_violations: self.get(PKEY_VIOLATIONS),
            hw,
        }
    }
}

/// The figures may be a poster's, and so anything at all.
#[inline]
fn bytes_on_the_wire(route: &Route, Traffic { packets, bytes }: Traffic) -> u64 {
    bytes.wrapping_add(packets.wrapping_mul(route.overhead() as u64))
}

impl Subnet {
    pub(super) fn count_crossing(&mut self, exit: PortId, route: &Route, traffic: Traffic) {
        self[exit].count_traffic(Way::Out, route, traffic);
        if let Some(peer) = self[exit].peer {
            self[peer].count_traffic(Way::In, route, traffic);
        }
    }

    /// Adds traffic to the counters of every port that it passed, and of the one that lost it.
    pub fn count(&mut self, trace: &Trace, route: &Route, traffic: Traffic) {
        trace.exits.iter().for_each(|&exit| self.count_crossing(exit, route, traffic));
        match trace.end {
            Err(loss) => self.count_loss(loss, route, traffic),
            // As with mlx5, whose figures are those of its virtual port.
            Ok(to) if trace.exits.is_empty() && self.switch(to.node).is_none() => {
                self[trace.from].count_traffic(Way::Out, route, traffic);
                self[to].count_traffic(Way::In, route, traffic);
                let looped = &mut self[to].counters.looped_bytes;
                *looped = looped.saturating_add(bytes_on_the_wire(route, traffic));
            }
            Ok(_) => {}
        }
    }

    pub(super) fn count_loss(&mut self, loss: Loss, route: &Route, traffic: Traffic) {
        match loss {
            Loss::Discarded(port, Obstacle::Partition { is_inbound: true, .. }) => {
                self[port].peer.inspect(|&exit| self.count_crossing(exit, route, traffic));
                self[port].counters.received_constraint_errors += 1;
            }
            Loss::Discarded(port, Obstacle::Partition { .. }) => {
                self[port].counters.sent_constraint_errors += 1;
            }
            Loss::Discarded(port, obstacle) => {
                let port = &mut self[port];
                port.counters.discards += 1;
                match obstacle {
                    Obstacle::State(_) => port.details_mut().inactive_discards += 1,
                    Obstacle::Mtu { .. } => port.details_mut().mtu_discards += 1,
                    _ => {}
                }
            }
            Loss::Outbound(port) => self.count_crossing(port, route, traffic),
            Loss::Unroutable(port) => self[port].counters.relay_errors += 1,
            Loss::Misdelivered(_) => {}
        }
    }

    /// Counts traffic as far as the link out of `exit`, where a fault ends it. A corrupt packet does
    /// cross that link.
    pub fn count_up_to(
        &mut self,
        exit: PortId,
        is_corrupt: bool,
        trace: &Trace,
        route: &Route,
        traffic: Traffic,
    ) {
        match trace.exits.iter().position(|&other| other == exit) {
            Some(hop) => trace.exits[..hop + usize::from(is_corrupt)]
                .iter()
                .for_each(|&exit| self.count_crossing(exit, route, traffic)),
            None if is_corrupt => self.count(trace, route, traffic),
            None => {}
        }
    }

    /// For a packet that a fault has lost or corrupted on its way from one end of a link to the other.
    pub fn count_damage(&mut self, [from, to]: [PortId; 2], is_corrupt: bool) {
        if is_corrupt {
            self[to].counters.receive_errors += 1;
        } else {
            self[from].counters.discards += 1;
            self[from].details_mut().faulted_discards += 1;
        }
    }
}
