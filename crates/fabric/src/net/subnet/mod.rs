//! The network as hardware has it: nodes, ports, cables and tables.
//!
//! It configures nothing by itself. A subnet manager does, the built-in one or a program.

mod bridging;
mod cables;
mod changes;
mod counters;
mod directory;
mod ethernet;
mod forwarding;
mod gids;
mod port;
mod switch;

use std::cell::RefCell;
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use softib_adapters::Models;
use softib_device::profile::{LinkLimits, Profile};
use softib_device::protocol::{DeviceInfo, Name};
use softib_device::{Errno, Error, Result};
use softib_topology::hosts::Host;
use softib_topology::text::without_controls;
use softib_topology::{NodeKind, PciAddress, PortRef, Topology};
use softib_wire::mad::sm::Block;
use softib_wire::{Gid, Guid, LinkLayer, Pkey};

pub use self::cables::{DISABLED, GENERATIONS, POLLING, Rate};
pub use self::changes::{News, Notice, notice};
pub use self::counters::{Counter, Details, Way};
pub use self::directory::Directory;
pub use self::ethernet::Attachment;
pub use self::forwarding::{Load, Loss, Obstacle, Path, Trace};
pub use self::gids::{GidTable, HostAddress, InterfaceId, NamespaceId, TableEntry};
pub use self::port::{PORT_MTU, Port};
pub use self::switch::{MULTICAST_CAPACITY, NO_PORT, Switch};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub u32);

impl NodeId {
    pub fn port(self, number: u8) -> PortId {
        PortId { node: self, number }
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PortId {
    pub node: NodeId,
    pub number: u8,
}

impl From<PortRef> for PortId {
    fn from(PortRef { node, port }: PortRef) -> Self {
        NodeId(node as u32).port(port)
    }
}

/// What lies between the adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// The topology's switches and cables.
    Simulated(LinkLayer),
    /// This machine's network interfaces.
    Interfaces,
}

struct Node {
    profile: Rc<Profile>,
    /// Its PCI address, unless it has none or an earlier host's adapter has the same.
    pci: Option<PciAddress>,
    /// By number. Only a switch has a port 0; for others it is a placeholder.
    ports: Vec<Port>,
    switch: Option<Box<Switch>>,
}

impl Medium {
    #[inline]
    fn link_layer(self) -> LinkLayer {
        match self {
            Self::Simulated(link_layer) => link_layer,
            Self::Interfaces => LinkLayer::Ethernet,
        }
    }
}

pub struct Subnet {
    topology: Topology,
    medium: Medium,
    nodes: Vec<Node>,
    adapters: Vec<NodeId>,
    /// The adapters but for aggregation nodes, which are in switches.
    adapters_in_hosts: Vec<NodeId>,
    switches: Vec<NodeId>,
    adapters_by_guid: FxHashMap<Guid, NodeId>,
    /// The Ethernet port that has each address.
    ports_by_gid: FxHashMap<Gid, PortId>,
    pub directory: Directory,
    bridging: RefCell<bridging::Routes>,
    is_one_host: bool,
    /// A manager has told some switch port to enforce partitions.
    may_enforce: bool,
    /// By output port and the number of the input port. Only those that a manager has set.
    lane_maps: FxHashMap<(PortId, u8), u64>,
    /// By port and block, likewise. They are kept and have no effect, since no packet ever queues.
    pub arbitration: FxHashMap<(PortId, u8), Block>,
    /// What faults have taken out: both ends of cables, and nodes.
    pulled: FxHashSet<PortId>,
    removed: FxHashSet<NodeId>,
    /// The adapters of crashed hosts.
    powerless: FxHashSet<NodeId>,
    pub news: News,
}

impl Subnet {
    /// With every link trained: in the Init state on InfiniBand, and active on Ethernet.
    pub fn new(topology: Topology, medium: Medium, models: &Models, hosts: Vec<Host>) -> Self {
        let link_layer = medium.link_layer();
        let mut profiles = FxHashMap::default();
        let mut functions = FxHashSet::default();
        let plain = Rc::new(Profile::SOFTIB);
        let node = |node: &softib_topology::Node| {
            let profile = match node.kind {
                NodeKind::Adapter => (profiles.entry(node.fitting.model.clone()))
                    .or_insert_with(|| Rc::new(*models.of(node).profile()))
                    .clone(),
                _ => plain.clone(),
            };
            let port = |number| Port::new(node, number, &profile, link_layer);
            Node {
                ports: (0..=node.port_count()).map(port).collect(),
                switch: (node.kind == NodeKind::Switch)
                    .then(|| Box::new(Switch::new(node.has_enhanced_port_0))),
                pci: node.fitting.pci.filter(|&pci| functions.insert(pci)),
                profile,
            }
        };
        let adapters = || {
            let numbered = (0..).map(NodeId).zip(&topology.nodes);
            numbered.filter(|(_, node)| node.kind == NodeKind::Adapter)
        };
        let in_hosts = || adapters().filter(|(_, node)| node.is_in_host());
        let switches = (0..).map(NodeId).zip(&topology.nodes);
        let switches = switches.filter(|(_, node)| node.kind == NodeKind::Switch);
        let first_host = in_hosts().next().map(|(_, node)| &node.host);
        let mut subnet = Self {
            may_enforce: false,
            adapters_in_hosts: in_hosts().map(|(id, _)| id).collect(),
            switches: switches.map(|(id, _)| id).collect(),
            is_one_host: in_hosts().all(|(_, node)| Some(&node.host) == first_host),
            ports_by_gid: FxHashMap::default(),
            directory: Directory::new(&topology, hosts),
            bridging: RefCell::default(),
            nodes: topology.nodes.iter().map(node).collect(),
            adapters: adapters().map(|(id, _)| id).collect(),
            adapters_by_guid: adapters().map(|(id, node)| (Guid(node.guid), id)).collect(),
            lane_maps: FxHashMap::default(),
            arbitration: FxHashMap::default(),
            pulled: FxHashSet::default(),
            removed: FxHashSet::default(),
            powerless: FxHashSet::default(),
            news: News::default(),
            topology,
            medium,
        };
        if medium == Medium::Simulated(LinkLayer::Ethernet) {
            subnet.give_addresses();
        }
        subnet.plug_in();
        subnet
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    #[inline]
    pub fn link_layer(&self) -> LinkLayer {
        self.medium.link_layer()
    }

    /// Packets may then come from outside the fabric, and so be forged.
    #[inline]
    pub fn is_on_interfaces(&self) -> bool {
        self.medium == Medium::Interfaces
    }

    /// The profile of an adapter's model.
    #[inline]
    pub fn profile(&self, node: NodeId) -> &Rc<Profile> {
        &self.nodes[node.index()].profile
    }

    pub fn link_limits(&self, node: NodeId) -> &LinkLimits {
        self.profile(node).limits.on(self.link_layer())
    }

    /// What the topology says of a node.
    pub fn plan(&self, node: NodeId) -> &softib_topology::Node {
        &self.topology.nodes[node.index()]
    }

    /// As users name it, and fit for a terminal.
    pub fn name_of(&self, port: PortId) -> String {
        format!("{}:{}", without_controls(&self.plan(port.node).label()), port.number)
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.nodes.len() as u32).map(NodeId)
    }

    /// The ports that take a cable.
    pub fn sockets(&self, node: NodeId) -> impl Iterator<Item = PortId> + use<> {
        (1..=self.plan(node).port_count()).map(move |number| node.port(number))
    }

    pub fn switch(&self, node: NodeId) -> Option<&Switch> {
        self.nodes[node.index()].switch.as_deref()
    }

    /// For changing its tables.
    pub fn switch_mut(&mut self, node: NodeId) -> Option<&mut Switch> {
        self.nodes[node.index()].switch.as_deref_mut()
    }

    pub fn switches_mut(&mut self) -> impl Iterator<Item = &mut Switch> {
        self.nodes.iter_mut().filter_map(|node| node.switch.as_deref_mut())
    }

    /// The port that has the address and the agents for this one: on a switch, port 0.
    pub fn end_port(&self, port: PortId) -> PortId {
        if self.switch(port.node).is_some() { port.node.port(0) } else { port }
    }

    pub fn has_port(&self, id: PortId) -> bool {
        let node = &self.nodes[id.node.index()];
        usize::from(id.number) < node.ports.len() && (id.number > 0 || node.switch.is_some())
    }

    pub fn require_port(&self, id: PortId) -> Result<&Port> {
        match self.has_port(id) {
            true => Ok(&self[id]),
            false => Err(Error::invalid(format!(
                "there is no port {}; use one from 1 to {}",
                id.number,
                self.plan(id.node).port_count()
            ))),
        }
    }

    pub fn pkey(&self, port: PortId, index: u16) -> Option<Pkey> {
        self.has_port(port).then(|| self[port].pkeys().get(usize::from(index)).copied())?
    }

    pub fn adapters(&self) -> &[NodeId] {
        &self.adapters
    }

    pub fn adapters_in_hosts(&self) -> &[NodeId] {
        &self.adapters_in_hosts
    }

    pub fn switches(&self) -> &[NodeId] {
        &self.switches
    }

    /// The adapters of a host, or the one adapter that has this name.
    pub fn adapters_of(&self, host: &str) -> Result<Vec<NodeId>> {
        let found = self
            .topology
            .find_host(host)
            .map_err(|error| Error::new(Errno::NODEV, error.to_string()))?;
        Ok(found.into_iter().map(|index| NodeId(index as u32)).collect())
    }

    pub fn find_adapter(&self, guid: Guid) -> Result<NodeId> {
        let found =
            self.adapters_by_guid.get(&guid).copied().filter(|&node| !self.is_removed(node));
        found.ok_or_else(|| Error::new(Errno::NODEV, format!("no adapter has GUID {guid}")))
    }

    /// An adapter's place among all of the fabric's.
    pub fn index_of(&self, adapter: NodeId) -> u32 {
        self.adapters.partition_point(|other| *other < adapter) as u32
    }

    /// For a program in `namespace`. One that sees several hosts must find no name and no PCI
    /// address twice.
    pub fn device_info(
        &self,
        adapter: NodeId,
        sees_one_host: bool,
        namespace: NamespaceId,
    ) -> DeviceInfo {
        let plan = self.plan(adapter);
        let Node { profile, pci, .. } = &self.nodes[adapter.index()];
        let (name, pci) = match sees_one_host || self.is_one_host {
            true => (&*plan.name, plan.fitting.pci),
            false => (plan.alias(), *pci),
        };
        let index = self.index_of(adapter);
        let pci = pci.unwrap_or(PciAddress::made_up(index)).to_string();
        let attachment = self[adapter.port(1)].attachment();
        let is_in_sight = namespace == NamespaceId::OWN || !self.is_on_interfaces();
        let on_host = self.directory.interface(adapter.port(1)).filter(|_| sees_one_host);
        DeviceInfo {
            guid: Guid(plan.guid),
            system_guid: Guid(plan.system_guid),
            name: Name::new(name),
            // Never those of a dump: programs would turn to that vendor's own interfaces.
            vendor: profile.identity.vendor_id,
            part: profile.identity.vendor_part_id,
            index,
            pci: pci.as_bytes().try_into().unwrap_or_default(),
            interface: on_host
                .or(attachment.filter(|_| is_in_sight).map(|it| it.interface))
                .unwrap_or(0),
            has_interface_per_port: on_host.is_some(),
            numa: plan.fitting.numa.map_or(-1, |numa| numa as i16),
            gid_table_len: self.link_limits(adapter).gid_tbl_len,
            pkey_table_len: self.link_limits(adapter).pkey_tbl_len,
            link_layer: self.link_layer(),
            ports: plan.port_count(),
            is_virtual: profile.identity.is_virtual,
            origin_port: (self.topology.origin)
                .filter(|origin| origin.node == adapter.index())
                .map_or(0, |origin| origin.port),
            padding: Default::default(),
        }
    }
}

impl Index<PortId> for Subnet {
    type Output = Port;

    fn index(&self, id: PortId) -> &Port {
        &self.nodes[id.node.index()].ports[usize::from(id.number)]
    }
}

impl IndexMut<PortId> for Subnet {
    fn index_mut(&mut self, id: PortId) -> &mut Port {
        &mut self.nodes[id.node.index()].ports[usize::from(id.number)]
    }
}
