//! Nodes, their ports, the links between them, and the way that packets take.

use softib_device::protocol::{DeviceInfo, Name, PortInfo, PortState};
use softib_device::{Errno, Error, Result};
use softib_transport::{Address, Traffic};
use softib_wire::{Gid, Guid, Lid, Mtu, Pkey, Route};

use crate::status::Counters;

/// A locally administered identifier, which no vendor is ever assigned.
const VENDOR: u32 = 0x02_5349;
const PART: u32 = 1;
pub const PORT_MTU: Mtu = Mtu::B4096;
const MAX_HOPS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortId {
    pub node: NodeId,
    pub number: u8,
}

pub struct Port {
    pub lid: Lid,
    pub gid: Gid,
    pub pkeys: Vec<Pkey>,
    pub counters: Counters,
    pub pkey_violations: u16,
    pub qkey_violations: u16,
    peer: PortId,
}

enum Role {
    Adapter {
        name: String,
    },
    /// The port to leave by, for each LID.
    Switch {
        forwarding: Vec<Option<u8>>,
    },
}

pub struct Node {
    pub guid: Guid,
    role: Role,
    /// Numbered from one.
    pub ports: Vec<Port>,
}

pub struct Subnet {
    nodes: Vec<Node>,
    manager: Lid,
}

/// A way that packets can take, and what their route headers say.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub from: PortId,
    pub to: PortId,
    pub route: Route,
}

impl Subnet {
    /// Two single-port adapters on one switch, all active.
    pub fn default_fabric() -> Self {
        let guid = |node: usize| Guid(u64::from(VENDOR) << 40 | (node as u64 + 1) << 8);
        let port = |node: usize, peer: usize, peer_port: u8| Port {
            lid: Lid(node as u16 + 1),
            gid: Gid::new(Gid::DEFAULT_PREFIX, Guid(guid(node).0 + 1)),
            pkeys: vec![Pkey::DEFAULT],
            counters: Counters::default(),
            pkey_violations: 0,
            qkey_violations: 0,
            peer: PortId { node: NodeId(peer), number: peer_port },
        };
        let adapter = |node: usize| Node {
            guid: guid(node),
            role: Role::Adapter { name: format!("softib{node}") },
            ports: vec![port(node, 2, node as u8 + 1)],
        };
        let switch = Node {
            guid: guid(2),
            role: Role::Switch { forwarding: vec![None, Some(1), Some(2)] },
            ports: vec![port(2, 0, 1), port(2, 1, 1)],
        };
        Self { nodes: vec![adapter(0), adapter(1), switch], manager: Lid(3) }
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    pub fn adapters(&self) -> impl Iterator<Item = (NodeId, DeviceInfo)> {
        self.nodes.iter().enumerate().filter_map(|(index, node)| {
            let Role::Adapter { name } = &node.role else { return None };
            let info = DeviceInfo {
                guid: node.guid,
                system_guid: node.guid,
                name: Name::new(name),
                vendor: VENDOR,
                part: PART,
                gid_table_len: 1,
                pkey_table_len: 1,
                ports: node.ports.len() as u8,
                padding: [0; _],
            };
            Some((NodeId(index), info))
        })
    }

    pub fn find_adapter(&self, guid: Guid) -> Result<NodeId> {
        let found = self.adapters().find(|(_, info)| info.guid == guid).map(|(id, _)| id);
        found.ok_or_else(|| Error::new(Errno::NODEV, format!("no adapter has GUID {guid}")))
    }

    pub fn port(&self, id: PortId) -> Option<&Port> {
        self.node(id.node).ports.get(usize::from(id.number).checked_sub(1)?)
    }

    pub fn port_mut(&mut self, id: PortId) -> Option<&mut Port> {
        self.nodes[id.node.0].ports.get_mut(usize::from(id.number).checked_sub(1)?)
    }

    pub fn require_port(&self, id: PortId) -> Result<&Port> {
        self.port(id).ok_or_else(|| Error::invalid(format!("there is no port {}", id.number)))
    }

    pub fn pkey(&self, port: PortId, index: u16) -> Option<Pkey> {
        self.port(port)?.pkeys.get(usize::from(index)).copied()
    }

    pub fn port_info(&self, port: &Port) -> PortInfo {
        PortInfo {
            capabilities: 0,
            lid: port.lid,
            sm_lid: self.manager,
            pkey_violations: port.pkey_violations,
            qkey_violations: port.qkey_violations,
            state: PortState::Active,
            // Link up, on four lanes of EDR, with one virtual lane.
            physical_state: 5,
            width: 2,
            speed: 32,
            virtual_lanes: 1,
            mtu: PORT_MTU,
            lmc: 0,
            sm_service_level: 0,
            subnet_timeout: 18,
            padding: [0; _],
        }
    }

    /// Follows the forwarding tables and calls `cross` with the two ends of each link on the way.
    fn walk(
        &self,
        from: PortId,
        lid: Lid,
        mut cross: impl FnMut(PortId, PortId),
    ) -> Option<PortId> {
        if self.port(from)?.lid == lid {
            return Some(from);
        }
        let mut exit = from;
        for _ in 0..MAX_HOPS {
            let entry = self.port(exit)?.peer;
            cross(exit, entry);
            let Role::Switch { forwarding } = &self.node(entry.node).role else {
                return (self.port(entry)?.lid == lid).then_some(entry);
            };
            exit = PortId { node: entry.node, number: (*forwarding.get(usize::from(lid.0))?)? };
        }
        None
    }

    /// The route headers of a packet that leaves `from` for `address`.
    pub fn route(&self, from: PortId, address: &Address) -> Option<Route> {
        self.port(from).map(|port| address.route_from(port.lid, port.gid))
    }

    /// The way to the port that would accept such a packet, if there is one.
    pub fn path(&self, from: PortId, address: &Address) -> Option<Path> {
        let route = self.route(from, address)?;
        let to = self.walk(from, route.destination, |_, _| {})?;
        let gid = self.port(to)?.gid;
        route.global.is_none_or(|global| global.destination == gid).then_some(Path {
            from,
            to,
            route,
        })
    }

    /// Adds traffic to the counters of every port that it passes.
    pub fn count(&mut self, from: PortId, route: &Route, traffic: Traffic) {
        let packets = traffic.packets;
        let bytes = traffic.bytes.wrapping_add(packets.wrapping_mul(route.overhead() as u64));
        let mut links = smallvec::SmallVec::<[_; 8]>::new();
        self.walk(from, route.destination, |exit, entry| links.push((exit, entry)));
        for (exit, entry) in links {
            if let Some(Port { counters, .. }) = self.port_mut(exit) {
                counters.sent_packets = counters.sent_packets.saturating_add(packets);
                counters.sent_bytes = counters.sent_bytes.saturating_add(bytes);
            }
            if let Some(Port { counters, .. }) = self.port_mut(entry) {
                counters.received_packets = counters.received_packets.saturating_add(packets);
                counters.received_bytes = counters.received_bytes.saturating_add(bytes);
            }
        }
    }
}
