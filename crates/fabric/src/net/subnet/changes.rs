//! Changing a port, and noting who has to hear of it.

use softib_device::protocol::PortState;
use softib_device::shared::PortEvent;
use softib_topology::NodeKind;
use softib_wire::mad::sm::port_info::*;
use softib_wire::mad::sm::{Block, switch_info, trap};
use softib_wire::mad::{self, Field};
use softib_wire::{Lid, Pkey, Qpn, Route};

use super::{PortId, Subnet};

/// Each service level on a virtual lane of its own, as far as there are lanes.
const DEFAULT_LANE_MAP: u64 = 0x0123_4567_0123_4567;

pub type Notice = [u8; mad::notice::LEN];

/// What has changed since those concerned last looked.
#[derive(Default)]
pub struct News {
    /// For the programs on an adapter.
    pub events: Vec<(PortId, PortEvent)>,
    /// Those of switch ports, which only `softib events` shows.
    pub switch_events: Vec<(PortId, PortEvent)>,
    /// For the subnet manager of an end port.
    pub traps: Vec<(PortId, Notice)>,
    /// Links to take down, once the answer to the request for that has crossed them.
    pub retraining: Vec<PortId>,
    /// Packets may now take another way, or none.
    pub routes_changed: bool,
    pub links_changed: bool,
    /// An adapter has come or gone, or a port or an I/O unit has changed in any way.
    pub nodes_changed: bool,
    /// The end ports whose LID or LMC an SMP has set.
    pub readdressed: Vec<PortId>,
}

impl News {
    pub fn is_empty(&self) -> bool {
        let events = self.events.len() + self.switch_events.len();
        let lists = [events, self.traps.len(), self.retraining.len(), self.readdressed.len()];
        lists == [0; 4] && !(self.routes_changed || self.links_changed || self.nodes_changed)
    }
}

/// `producer` is a node type, or 4 for a class manager.
pub fn notice(number: u16, producer: u8, issuer: Lid, details: &[u8]) -> Notice {
    use mad::notice::*;
    const URGENT: u8 = 1;
    const SECURITY: u8 = 2;
    const SUBNET_MANAGEMENT: u8 = 3;
    const INFORMATION: u8 = 4;
    let kind = match number {
        trap::LINK_STATE => URGENT,
        trap::CAPABILITIES => INFORMATION,
        trap::BAD_MKEY.. => SECURITY,
        _ => SUBNET_MANAGEMENT,
    };
    let mut notice = [0; mad::notice::LEN];
    GENERIC.set(&mut notice, true);
    KIND.set(&mut notice, kind);
    PRODUCER.set(&mut notice, producer);
    TRAP.set(&mut notice, number);
    ISSUER_LID.set(&mut notice, issuer.0);
    DETAILS.fill(&mut notice, details);
    notice
}

impl Subnet {
    /// The code for a node's type in management.
    pub fn node_type(&self, node: super::NodeId) -> u8 {
        match self.plan(node).kind {
            NodeKind::Adapter => 1,
            NodeKind::Switch => 2,
            NodeKind::Router => 3,
        }
    }

    pub fn announce(&mut self, port: PortId, event: PortEvent) {
        match (self.plan(port.node).kind, event) {
            (NodeKind::Adapter, _) => self.news.events.push((port, event)),
            (NodeKind::Switch, PortEvent::Active | PortEvent::Down | PortEvent::Lid) => {
                self.news.switch_events.push((port, event))
            }
            _ => {}
        }
    }

    pub fn trap(&mut self, port: PortId, number: u16, details: &[&[u8]]) {
        let port = self.end_port(port);
        if Lid(self[port].get(SM_LID) as u16).is_unicast() {
            let notice =
                notice(number, self.node_type(port.node), self[port].lid(), &details.concat());
            self.news.traps.push((port, notice));
        }
    }

    /// Every change to a port's settings goes through here.
    pub fn configure(&mut self, port: PortId, change: impl FnOnce(&mut Block)) {
        let old = self[port].info;
        let old_state = self[port].state();
        change(&mut self[port].info);
        let new = self[port].info;
        let state = self[port].state();
        if new == old {
            return;
        }
        self.news.nodes_changed = true;
        let differ = |fields: &[Field]| fields.iter().any(|field| !field.is_equal(&old, &new));
        let lid = self[self.end_port(port)].lid().0.to_be_bytes();

        self.news.routes_changed |= differ(&[STATE, LID, LMC, GID_PREFIX, NEIGHBOUR_MTU]);
        if differ(&[ENFORCE_INBOUND, ENFORCE_OUTBOUND]) {
            (self.may_enforce, self.news.routes_changed) = (true, true);
        }
        let events = [
            (differ(&[LID, LMC]), PortEvent::Lid),
            (differ(&[GID_PREFIX]), PortEvent::Gid),
            (differ(&[SM_LID, SM_SL]), PortEvent::Manager),
            (state != old_state && state == PortState::Active, PortEvent::Active),
            (state != old_state && old_state == PortState::Active, PortEvent::Down),
        ];
        events
            .into_iter()
            .filter(|&(happened, _)| happened)
            .for_each(|(_, event)| self.announce(port, event));
        if differ(&[CAPABILITIES]) {
            self.trap(
                port,
                trap::CAPABILITIES,
                &[&[0; 2], &lid, &[0; 2], CAPABILITIES.bytes(&new)],
            );
        }
        if (state == PortState::Down) != (old_state == PortState::Down) {
            self.news.links_changed = true;
            self.bridging.take();
            self[port].counters.link_downed += u64::from(state == PortState::Down);
            if let Some(switch) = self.switch_mut(port.node) {
                switch_info::PORT_STATE_CHANGED.set(&mut switch.info, true);
                self.trap(port, trap::LINK_STATE, &[&lid]);
            }
        }
    }

    pub fn set_capability(&mut self, port: PortId, capability: u32, present: bool) {
        self.configure(port, |info| {
            let others = CAPABILITIES.get(info) as u32 & !capability;
            CAPABILITIES.set(info, if present { others | capability } else { others });
        });
    }

    /// Entries beyond `pkeys` are cleared.
    pub fn set_pkeys(&mut self, port: PortId, pkeys: &[Pkey]) {
        let old = self[port].pkeys();
        let new: Box<[_]> =
            (0..old.len()).map(|index| pkeys.get(index).copied().unwrap_or_default()).collect();
        if *new != *old {
            self[port].pkeys = new;
            self.news.routes_changed = true;
            self.announce(port, PortEvent::Pkeys);
        }
    }

    /// The virtual lane for each service level, from the highest four bits down.
    pub fn lane_map(&self, output: PortId, input: u8) -> u64 {
        self.lane_maps.get(&(output, input)).copied().unwrap_or(DEFAULT_LANE_MAP)
    }

    pub fn set_lane_map(&mut self, output: PortId, input: u8, map: u64) {
        if self.lane_map(output, input) != map {
            self.lane_maps.insert((output, input), map);
            self.news.routes_changed = true;
        }
    }

    pub fn count_violation(&mut self, port: PortId, counter: Field) {
        let count = counter.max().min(self[port].get(counter) + 1);
        self.configure(port, |info| counter.set(info, count));
    }

    /// Counts a packet with a wrong P_Key or Q_Key, and tells the subnet manager.
    pub fn refuse_key(
        &mut self,
        port: PortId,
        number: u16,
        key: u32,
        route: &Route,
        qps: [Qpn; 2],
    ) {
        self.count_violation(
            port,
            if number == trap::BAD_PKEY { PKEY_VIOLATIONS } else { QKEY_VIOLATIONS },
        );
        let global = route.global.unwrap_or_default();
        let source = u32::from(route.service_level) << 28 | qps[0].get();
        let details: [&[u8]; 8] = [
            &[0; 2],
            &route.source.0.to_be_bytes(),
            &route.destination.0.to_be_bytes(),
            &key.to_be_bytes(),
            &source.to_be_bytes(),
            &qps[1].get().to_be_bytes(),
            &global.source.0,
            &global.destination.0,
        ];
        self.trap(port, number, &details);
    }
}
