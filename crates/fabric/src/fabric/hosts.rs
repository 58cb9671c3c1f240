//! The daemon's side of `--hosts`: crashes, and telling the hosts' keeper what has changed.

use std::os::fd::OwnedFd;

use rustix::net::SendFlags;
use softib_device::protocol::{ConfirmBoot, ConfirmCrash, HostState, PortState};
use softib_device::{Error, Result};
use softib_topology::hosts::{Host, Role};
use softib_wire::Guid;

use super::Fabric;
use crate::net::subnet::{NodeId, PortId};
use crate::status;

#[derive(Clone, Copy, Default)]
struct History {
    is_down: bool,
    crashes: u32,
    /// The crashes after which the keeper has killed the host's programs.
    confirmed: u32,
    changes: u32,
    /// The inode of its network namespace, while it is up.
    namespace: Option<u64>,
}

pub(super) struct Hosts {
    histories: Vec<History>,
    keeper: Option<OwnedFd>,
}

impl Hosts {
    pub fn new(count: usize) -> Self {
        Self { histories: vec![History::default(); count], keeper: None }
    }

    fn history(&mut self, host: u32) -> Result<&mut History> {
        self.histories.get_mut(host as usize).ok_or(Error::invalid("there is no such host"))
    }

    /// Call when a host's ports have changed.
    pub fn note_change(&mut self, host: usize) {
        self.histories[host].changes = self.histories[host].changes.wrapping_add(1);
        if let Some(keeper) = &self.keeper {
            // If the socket is full, the keeper has yet to look anyway.
            _ = rustix::net::send(keeper, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

fn ports_of(host: &Host) -> impl Iterator<Item = PortId> {
    host.interfaces.iter().filter(|it| it.role == Role::Port).map(|it| it.port.into())
}

impl Fabric {
    pub(super) fn host_statuses(&self) -> Vec<status::Host> {
        let status = |(host, history): (&Host, &History)| {
            let interfaces = host.interfaces.iter().map(|interface| status::Interface {
                name: interface.name.clone(),
                address: interface.address.to_string(),
            });
            let (name, interfaces) = (host.name.clone(), interfaces.collect());
            status::Host { name, is_up: !history.is_down, interfaces }
        };
        self.net.subnet.directory.hosts().iter().zip(&self.hosts.histories).map(status).collect()
    }

    pub fn watch_hosts(&mut self, keeper: OwnedFd) {
        self.hosts.keeper = Some(keeper);
    }

    pub fn host_states(&mut self) -> Vec<HostState> {
        self.direct().collect_all();
        let subnet = &self.net.subnet;
        let state = |(host, history): (&Host, &History)| {
            let carriers = host.interfaces.iter().rev().map(|interface| {
                interface.role == Role::Management
                    || subnet[interface.port.into()].state() == PortState::Active
            });
            let counters = ports_of(host).map(|port| subnet[port].counters);
            HostState {
                carriers: carriers.fold(0, |bits, has| bits << 1 | u64::from(has)),
                packets: counters
                    .map(|it| it.sent_packets + it.received_packets + it.discards)
                    .sum(),
                changes: history.changes,
                crashes: history.crashes,
                is_up: !history.is_down,
                padding: Default::default(),
            }
        };
        subnet.directory.hosts().iter().zip(&self.hosts.histories).map(state).collect()
    }

    /// Call when a `host-crash` fault on this adapter's host has started or ended.
    pub(super) fn update_power(&mut self, adapter: NodeId) {
        let Some(host) = self.net.subnet.directory.host_of(adapter) else { return };
        let history = &mut self.hosts.histories[host];
        let is_down = self.net.faults.crasher(adapter).is_some();
        history.crashes += u32::from(is_down && !history.is_down);
        history.is_down = is_down;
        self.power_adapters(host);
    }

    /// The host whose adapters a program in `namespace` sees, if it has `asked` for those of another
    /// or of none. Launchers such as mpiexec copy their own variables to every host.
    pub(super) fn host_to_see<'a>(&'a self, namespace: u64, asked: &'a str) -> &'a str {
        let subnet = &self.net.subnet;
        let Some(own) = self.hosts.histories.iter().position(|it| it.namespace == Some(namespace))
        else {
            return asked;
        };
        match subnet.adapters_of(asked).is_ok_and(|it| subnet.directory.host_of(it[0]) == Some(own))
        {
            true => asked,
            false => &subnet.directory.hosts()[own].name,
        }
    }

    pub fn confirm_boot(&mut self, ConfirmBoot { namespace, host, .. }: ConfirmBoot) -> Result<()> {
        self.hosts.history(host).map(|history| history.namespace = Some(namespace))
    }

    pub fn confirm_crash(&mut self, ConfirmCrash { host, crashes }: ConfirmCrash) -> Result<()> {
        let history = self.hosts.history(host)?;
        (history.confirmed, history.namespace) = (crashes, None);
        let ports = ports_of(&self.net.subnet.directory.hosts()[host as usize]);
        let adapters = Vec::from_iter(ports.map(|port| Guid(self.net.subnet.plan(port.node).guid)));
        self.cm.forget_connections(&adapters);
        self.power_adapters(host as usize);
        self.spread_news(std::time::Instant::now());
        Ok(())
    }

    /// Its ports stay silent until its programs are dead, however short the fault.
    fn power_adapters(&mut self, host: usize) {
        let History { is_down, crashes, confirmed, .. } = self.hosts.histories[host];
        for port in Vec::from_iter(ports_of(&self.net.subnet.directory.hosts()[host])) {
            self.net.subnet.set_powerless(port.node, is_down || confirmed != crashes);
        }
        self.hosts.note_change(host);
    }
}
