//! The management ports that programs open, each with a stream for its datagrams.

use std::time::Instant;

use softib_device::protocol::{
    self, AgentSetup, CancelMad, Envelope, Handle, MadMessage, Message, OpenMadPort, RegisterAgent,
    UnregisterAgent,
};
use softib_device::{Errno, Error, Result};
use softib_wire::mad::class;
use softib_wire::mad::sm::capability;

use super::Adapters;
use crate::management::agents::{AgentId, Owner};
use crate::stream::Stream;
use crate::subnet::PortId;

const MAX_AGENTS: usize = 32;
/// Requests for a program that has this much unread are dropped, as when QP1 has no receives left.
const MAX_BACKLOG: usize = 64 << 20;
/// The messages that one port may send before others get a turn.
const TURN: usize = 64;
/// More than fit into a socket.
const ALL: usize = 1 << 12;

pub struct MadPort {
    port: PortId,
    stream: Stream,
    agents: Vec<AgentId>,
}

impl Adapters {
    pub(super) fn open_mad_port(&mut self, request: OpenMadPort) -> Result<Message> {
        let port = self.subnet.find_adapter(request.port.device)?.port(request.port.port);
        self.subnet.require_port(port)?;
        let handle = self.registry.fresh_handle(|handle| self.mad_ports.contains_key(handle));
        let (stream, theirs) = Stream::open(&self.poller, handle)?;
        self.mad_ports.insert(handle, MadPort { port, stream, agents: Vec::new() });
        Ok(Message::reply(&handle).with_descriptors([theirs]))
    }

    /// With all that the program sent before its command taken in.
    fn settled_mad_port(&mut self, handle: Handle) -> Result<&mut MadPort> {
        self.read_mad_port(handle, ALL);
        self.mad_ports
            .get_mut(&handle)
            .ok_or(Error::new(Errno::BADF, "the management port is not open"))
    }

    pub(super) fn register_agent(
        &mut self,
        RegisterAgent { setup, port: handle, .. }: RegisterAgent,
    ) -> Result<u32> {
        let found = self.settled_mad_port(handle)?;
        let port = found.port;
        if found.agents.len() == MAX_AGENTS {
            return Err(Error::new(
                Errno::NOMEM,
                format!("a management port has at most {MAX_AGENTS} agents"),
            ));
        }
        let register = |this: &mut Self, setup: AgentSetup| {
            this.management.agents.register(Owner::Program(handle), port, setup)
        };
        let agent = register(self, setup).or_else(|_| {
            // Whoever has the methods may have closed its port a moment ago.
            let rivals: Vec<_> = self
                .mad_ports
                .iter()
                .filter(|(other, found)| found.port == port && **other != handle)
                .map(|(other, _)| *other)
                .collect();
            rivals.into_iter().for_each(|rival| self.read_mad_port(rival, ALL));
            register(self, setup)
        })?;
        self.mad_ports.entry(handle).and_modify(|found| found.agents.push(agent));
        self.show_whether_manager(port);
        Ok(agent.0)
    }

    pub(super) fn unregister_agent(
        &mut self,
        UnregisterAgent { port, agent }: UnregisterAgent,
    ) -> Result<()> {
        let MadPort { port, agents, .. } = self.settled_mad_port(port)?;
        let index = agents
            .iter()
            .position(|own| own.0 == agent)
            .ok_or(Error::invalid("there is no such agent"))?;
        let (port, agent) = (*port, agents.swap_remove(index));
        self.management.agents.unregister(agent);
        self.show_whether_manager(port);
        Ok(())
    }

    pub(super) fn cancel_mad(&mut self, request: CancelMad) -> Result<()> {
        let agent = AgentId(request.agent);
        let is_own = self.settled_mad_port(request.port)?.agents.contains(&agent);
        match is_own && self.management.agents.cancel(agent, request.class, request.transaction) {
            true => Ok(()),
            false => Err(Error::new(Errno::NOENT, "no such request is waiting for its answer")),
        }
    }

    /// A port counts as a subnet manager's while some agent on it takes SMPs.
    fn show_whether_manager(&mut self, port: PortId) {
        let is_manager = [class::SUBNET, class::DIRECTED]
            .iter()
            .any(|&class| self.management.agents.serves(port, class));
        self.subnet.set_capability(port, capability::SUBNET_MANAGER, is_manager);
    }

    pub fn serve_mad_port(&mut self, handle: Handle) {
        self.mad_ports.entry(handle).and_modify(|found| found.stream.flush());
        self.read_mad_port(handle, TURN);
    }

    fn read_mad_port(&mut self, handle: Handle, most: usize) {
        let (Some(found), now) = (self.mad_ports.get(&handle), Instant::now()) else { return };
        for _ in 0..most {
            match found.stream.pull(&mut self.stream_buffer) {
                Ok(None) => return,
                Ok(Some(message)) => {
                    if let Ok((envelope, mad)) = protocol::unpack_mad(message)
                        && found.agents.contains(&AgentId(envelope.agent))
                    {
                        self.management.agents.send(envelope, mad, now);
                    }
                }
                Err(_) => return self.close_mad_port(handle),
            }
        }
    }

    fn close_mad_port(&mut self, handle: Handle) {
        let Some(MadPort { port, agents, .. }) = self.mad_ports.remove(&handle) else { return };
        agents.into_iter().for_each(|agent| self.management.agents.unregister(agent));
        self.show_whether_manager(port);
    }

    pub(super) fn pass_to_program(&mut self, handle: Handle, envelope: Envelope, mad: &[u8]) {
        if let Some(MadPort { stream, .. }) =
            self.mad_ports.get_mut(&handle).filter(|found| found.stream.backlog() < MAX_BACKLOG)
        {
            MadMessage::split(envelope, mad).for_each(|message| stream.push(message));
        }
    }
}
