//! The built-in subnet manager.
//!
//! It sets ports and tables directly, where a program would send SMPs. Each part of the fabric that
//! hangs together has a manager at its first switch, as if every switch had one standing by.

mod directory;
mod routing;
mod sa;

use std::time::Instant;

use rustc_hash::FxHashMap;
use softib_device::protocol::{AgentSetup, Envelope, PortState};
use softib_device::shared::PortEvent;
use softib_device::{Error, Result};
use softib_wire::mad::sm::{Block, capability, port_info, sm_info, smp, switch_info};
use softib_wire::mad::{self, Refusal, class, header, method, notice};
use softib_wire::{Gid, Pkey};

use self::directory::{Directory, Entry};
use self::routing::Backbone;
use self::sa::{Sa, View};
use crate::mad::agents::{AgentId, Agents, Delivery, Owner};
use crate::net::subnet::{PortId, Subnet};

/// The tables take a byte for each LID on each switch.
const MAX_SWITCHES: usize = 8192;

/// About a second, as 4.096 µs times two to this power. It is OpenSM's default too.
const SUBNET_TIMEOUT: u8 = 18;

/// OpenSM's default, among managers and for trusted queries. It ignores a master that shows another.
const MANAGER_KEY: u64 = 1;

pub struct Manager {
    directory: Directory,
    backbone: Backbone,
    partitions: FxHashMap<PortId, Vec<Pkey>>,
    /// The agents at each manager's port: for the two classes of SMP, and for administration.
    homes: FxHashMap<PortId, Vec<AgentId>>,
    sa: Sa,
    started: Instant,
}

/// The P_Keys of the ports that the topology puts into partitions. The default one comes first.
fn partitions(subnet: &Subnet) -> FxHashMap<PortId, Vec<Pkey>> {
    let mut tables = FxHashMap::<_, Vec<_>>::default();
    for partition in &subnet.topology().partitions {
        let pkey = Pkey(partition.pkey);
        let full = partition.full.iter().map(|&port| (port, pkey.as_full()));
        for (port, pkey) in full.chain(partition.limited.iter().map(|&port| (port, pkey))) {
            let table = tables.entry(port.into()).or_insert_with(|| vec![default_pkey(subnet)]);
            if pkey.as_full() == Pkey::DEFAULT { table[0] = pkey } else { table.push(pkey) }
        }
    }
    tables
}

/// A port that a topology leaves out of the default partition must still reach the SA.
fn default_pkey(subnet: &Subnet) -> Pkey {
    let mut defined = subnet.topology().partitions.iter().map(|partition| Pkey(partition.pkey));
    defined.find(|pkey| pkey.as_full() == Pkey::DEFAULT).unwrap_or(Pkey::DEFAULT)
}

/// For each node that is a switch, the first switch that it is linked to, however far away.
fn first_switches(subnet: &Subnet, backbone: &Backbone) -> Vec<Option<PortId>> {
    let mut firsts = vec![None; subnet.nodes().count()];
    for &first in &backbone.switches {
        let mut pending = vec![first];
        while let Some(node) = pending.pop() {
            if subnet.switch(node).is_some() && firsts[node.index()].is_none() {
                firsts[node.index()] = Some(first.port(0));
                pending.extend(
                    subnet.sockets(node).filter_map(|port| Some(subnet[port].neighbour()?.node)),
                );
            }
        }
    }
    firsts
}

impl Manager {
    /// Brings the subnet up.
    pub fn start(subnet: &mut Subnet, agents: &mut Agents) -> Result<Self> {
        if subnet.switches().len() > MAX_SWITCHES {
            return Err(Error::invalid(format!(
                "the built-in subnet manager takes at most {MAX_SWITCHES} switches"
            )));
        }
        let partitions = partitions(subnet);
        let is_overfull =
            |&(&port, pkeys): &(&PortId, &Vec<Pkey>)| pkeys.len() > subnet[port].pkeys().len();
        if let Some((&port, pkeys)) =
            partitions.iter().filter(is_overfull).min_by_key(|(port, _)| **port)
        {
            return Err(Error::invalid(format!(
                "{} needs {} P_Keys, and the table of its model has room for {}",
                subnet.name_of(port),
                pkeys.len(),
                subnet[port].pkeys().len()
            )));
        }
        let mut manager = Self {
            directory: Directory::new(subnet)?,
            backbone: Backbone::default(),
            partitions,
            homes: FxHashMap::default(),
            sa: Sa::new(subnet),
            started: Instant::now(),
        };
        manager.sweep(subnet, agents, manager.started);
        Ok(manager)
    }

    /// Fails unless there are enough LIDs for [`Manager::restart`] to give out new ones.
    pub fn check_renumbering(&self, subnet: &Subnet) -> Result<()> {
        self.directory.renumbered(subnet).map(drop)
    }

    /// Starts afresh, knowing nothing of groups, services and subscriptions.
    pub fn restart(
        &mut self,
        subnet: &mut Subnet,
        agents: &mut Agents,
        new_lids: bool,
        now: Instant,
    ) -> Result<()> {
        if new_lids {
            self.directory = self.directory.renumbered(subnet)?;
        }
        self.directory.entries.iter_mut().for_each(|entry| entry.home = None);
        subnet.switches_mut().for_each(|switch| switch.multicast.clear());
        (self.backbone, self.sa, self.started) = (Backbone::default(), Sa::new(subnet), now);
        self.sweep(subnet, agents, now);
        Ok(())
    }

    /// For ports whose LID or LMC a tool has set. LIDs that are free stay and get routes, and others
    /// are put back.
    pub fn follow_tools(
        &mut self,
        subnet: &mut Subnet,
        agents: &mut Agents,
        ports: &[PortId],
        now: Instant,
    ) {
        ports.iter().for_each(|&port| self.directory.take_over_lids(subnet, port));
        for entry in self.directory.entries.iter().filter(|entry| ports.contains(&entry.port)) {
            subnet.configure(entry.port, |info| {
                port_info::LID.set(info, entry.lid.0);
                port_info::LMC.set(info, entry.lmc);
            });
            for served in self.directory.entries.iter().filter(|it| it.home == Some(entry.port)) {
                subnet.configure(served.port, |info| port_info::SM_LID.set(info, entry.lid.0));
            }
        }
        self.backbone = Backbone::default();
        self.sweep(subnet, agents, now);
    }

    /// Brings everything into line with the links that are up now.
    pub fn sweep(&mut self, subnet: &mut Subnet, agents: &mut Agents, now: Instant) {
        let backbone = Backbone::of(subnet);
        if backbone != self.backbone {
            for (&node, table) in
                backbone.switches.iter().zip(backbone.route(subnet, &self.directory))
            {
                let Some(switch) = subnet.switch_mut(node) else { continue };
                switch_info::LFT_TOP.set(&mut switch.info, self.directory.top().0);
                switch.lft = table;
            }
            (self.backbone, subnet.news.routes_changed) = (backbone, true);
        }

        let firsts = first_switches(subnet, &self.backbone);
        let mut moved = Vec::new();
        for entry in &mut self.directory.entries {
            let port = entry.port;
            let neighbour = subnet[entry.port].neighbour();
            // Two ports that are cabled to each other have one of them for their manager.
            let home = firsts[port.node.index()]
                .or(neighbour.map(|other| firsts[other.node.index()].unwrap_or(port.min(other))));
            // A link that went down and came up between two sweeps has left and joined all the same.
            if entry.home != home || (home.is_some() && subnet[port].state() != PortState::Active) {
                moved.push((*entry, Entry { home, ..*entry }));
                entry.home = home;
            }
        }
        moved.iter().for_each(|(_, entry)| self.adopt(subnet, entry));
        self.activate(subnet);
        self.settle(subnet, agents);
        self.sa.follow(subnet, &self.directory, &moved);
        self.send_reports(subnet, agents, now);
    }

    fn adopt(&self, subnet: &mut Subnet, entry: &Entry) {
        let Some(manager) = entry.home.and_then(|home| self.directory.by_guid(subnet[home].guid))
        else {
            return;
        };
        subnet.configure(entry.port, |info| {
            port_info::GID_PREFIX.set(info, Gid::DEFAULT_PREFIX);
            port_info::LID.set(info, entry.lid.0);
            port_info::LMC.set(info, entry.lmc);
            port_info::SM_LID.set(info, manager.lid.0);
            port_info::SUBNET_TIMEOUT.set(info, SUBNET_TIMEOUT);
        });
        let mut pkeys =
            self.partitions.get(&entry.port).cloned().unwrap_or_else(|| vec![default_pkey(subnet)]);
        if entry.port.number == 0 || entry.port == manager.port {
            pkeys[0] = Pkey::DEFAULT;
        }
        subnet.set_pkeys(entry.port, &pkeys);
        subnet.announce(entry.port, PortEvent::Reregister);
    }

    fn activate(&self, subnet: &mut Subnet) {
        for node in subnet.nodes() {
            for port in subnet.sockets(node) {
                if matches!(subnet[port].state(), PortState::Init | PortState::Armed) {
                    subnet.configure(port, |info| {
                        port_info::STATE.set(info, PortState::Active as u8)
                    });
                }
            }
            if let Some(switch) = subnet.switch_mut(node) {
                switch_info::PORT_STATE_CHANGED.set(&mut switch.info, false);
            }
        }
    }

    /// Has agents at the ports that are managers now, and at no others.
    fn settle(&mut self, subnet: &mut Subnet, agents: &mut Agents) {
        for &Entry { port, home, .. } in &self.directory.entries {
            let is_home = home == Some(port);
            if is_home == self.homes.contains_key(&port) {
                continue;
            }
            if is_home {
                let setups = [
                    (class::SUBNET, 1),
                    (class::DIRECTED, 1),
                    (class::ADMINISTRATION, mad::sa::CLASS_VERSION),
                ]
                .map(|(class, version)| AgentSetup::new(class, version, u128::MAX));
                // If a program has a class already, it is the one to answer.
                let registered = setups.map(|setup| {
                    agents.register(Owner::Manager, port, setup).unwrap_or(AgentId(0))
                });
                self.homes.insert(port, registered.into());
            } else {
                self.homes
                    .remove(&port)
                    .into_iter()
                    .flatten()
                    .for_each(|agent| agents.unregister(agent));
            }
            subnet.set_capability(
                port,
                capability::SUBNET_MANAGER,
                agents.serves(port, class::SUBNET),
            );
        }
    }

    fn info(&self, subnet: &Subnet, home: PortId, now: Instant) -> Block {
        const HIGHEST_PRIORITY: u8 = 15;
        const MASTER: u8 = 3;
        let mut info = [0; size_of::<Block>()];
        sm_info::GUID.set(&mut info, subnet[home].guid.0);
        // A standby manager takes a count that stands still for a dead master.
        sm_info::ACTIVITY.set(&mut info, (now - self.started).as_millis() as u64);
        sm_info::PRIORITY.set(&mut info, HIGHEST_PRIORITY);
        sm_info::STATE.set(&mut info, MASTER);
        info
    }

    pub fn receive(
        &mut self,
        subnet: &mut Subnet,
        agents: &mut Agents,
        delivery: Delivery,
        now: Instant,
    ) {
        let Delivery { port: home, envelope, message: mut mad, .. } = delivery;
        // The answers to reports, and their timeouts, ask for nothing more.
        if envelope.status != 0 || mad::is_response(&mad) {
            return;
        }
        mad.resize(mad.len().max(mad::MAD_LEN), 0);
        let info = self.info(subnet, home, now);
        let sender = self.directory.by_lid(envelope.peer.address.lid);
        match (mad::class_of(&mad), mad::method_of(&mad), sender) {
            (class::ADMINISTRATION, ..)
                if ![0, MANAGER_KEY].contains(&mad::sa::packet::KEY.get(&mad)) =>
            {
                return;
            }
            (class::ADMINISTRATION, _, Some(&requester)) => {
                let view = View { directory: &self.directory, home, requester, manager_info: info };
                mad = self.sa.answer(subnet, &view, envelope.peer, mad, now);
            }
            (class::SUBNET, method::TRAP, Some(sender)) => {
                let mut notice = [0; notice::LEN];
                notice[..size_of::<Block>()].copy_from_slice(smp::DATA.bytes(&mad));
                notice::ISSUER_GID.fill(&mut notice, &subnet[sender.port].gid().0);
                self.sa.notify(home, sender, notice);
                header::METHOD.set(&mut mad, method::TRAP_REPRESS);
            }
            (class::SUBNET | class::DIRECTED, asked @ (method::GET | method::SET), _) => {
                smp::DATA.fill(&mut mad, &info);
                sm_info::KEY.within(smp::DATA).set(&mut mad, MANAGER_KEY);
                mad::answer(
                    &mut mad,
                    if asked == method::GET { Ok(()) } else { Err(Refusal::Value) },
                );
            }
            _ => return,
        }
        agents.send(Envelope::new(envelope.agent, envelope.peer), mad, now);
        self.send_reports(subnet, agents, now);
    }

    fn send_reports(&mut self, subnet: &Subnet, agents: &mut Agents, now: Instant) {
        for (home, peer, report) in self.sa.take_reports(subnet, &self.directory) {
            if let Some(&[.., AgentId(agent)]) = self.homes.get(&home).map(Vec::as_slice) {
                agents.send(
                    Envelope { timeout_ms: 500, retries: 3, ..Envelope::new(agent, peer) },
                    report.to_vec(),
                    now,
                );
            }
        }
    }
}
