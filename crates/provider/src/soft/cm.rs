//! Connection ids and their event channels, whose state is all in the daemon.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use softib_device::EventSocket;
use softib_device::protocol::*;
use softib_transport::{AttributeMask, Attributes, State};
use softib_wire::mad::cm::alternate_status;
use softib_wire::{Lid, Service};
use zerocopy::IntoBytes;

use super::attachment::Attachment;
use super::errors::{daemon_gone, is_gone};
use super::{Soft, own_addresses};
use crate::cm::{CmChannel, CmId, PathRecord, Patience, Pattern, Received, Terms};
use crate::{Errno, Qp, Result};

/// Sends commands to the daemon that created a channel or an id. A forked child uses its own
/// session with that daemon.
#[derive(Clone)]
struct Commands {
    soft: Soft,
    origin: Arc<Attachment>,
}

impl Commands {
    fn exchange<C: Command>(&self, command: &C, trailer: &[u8]) -> Result<(C::Reply, Message)> {
        let session = match self.origin.incarnation.is_current() {
            true => self.origin.clone(),
            false if self.origin.keys.is_daemon_alive() => self.soft.session()?,
            false => return Err(daemon_gone()),
        };
        let reply = session.connection.send(Message::request(command).with_trailer(trailer))?;
        Ok((reply.core(C::NAME)?, reply))
    }

    fn tell<C: Command>(&self, command: &C, trailer: &[u8]) -> Result<C::Reply> {
        self.exchange(command, trailer).map(|(reply, _)| reply)
    }

    fn call<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.tell(command, &[])
    }

    /// Call this first in a verb. It fails if an injected fault makes the verb fail.
    fn admit(&self, verb: Verb) -> Result<()> {
        self.origin.admit(verb, Handle::NONE)
    }

    /// As [`Self::admit`], for a verb that looks an IP address up or makes one reachable.
    fn admit_with_addresses(&self, verb: Verb) -> Result<()> {
        self.admit(verb)?;
        if self.origin.wants_addresses {
            self.tell(&ClaimAddresses {}, own_addresses::list().as_bytes())?;
        }
        Ok(())
    }

    /// Sends a destroying command. It is no failure if the object has gone already.
    fn destroy<C: Command<Reply: Default>>(&self, command: &C) -> Result<C::Reply> {
        self.call(command).or_else(|error| {
            if is_gone(error.errno) { Ok(C::Reply::default()) } else { Err(error) }
        })
    }

    fn id(&self, id: CmIdHandle) -> Arc<dyn CmId> {
        Arc::new(SoftCmId { commands: self.clone(), id })
    }
}

pub(super) struct SoftCmChannel {
    commands: Commands,
    channel: CmChannelHandle,
    socket: EventSocket,
}

impl SoftCmChannel {
    pub fn create(soft: &Soft) -> Result<Self> {
        let commands = Commands { soft: soft.clone(), origin: soft.session()? };
        let (channel, mut reply) = commands.exchange(&CreateCmChannel {}, &[])?;
        let [socket] = reply
            .take_descriptors()
            .inspect_err(|_| _ = commands.call(&DestroyCmChannel { channel }))?;
        Ok(Self { commands, channel, socket: EventSocket::open(socket) })
    }
}

impl CmChannel for SoftCmChannel {
    fn handle(&self) -> u32 {
        self.channel.0
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn next_event(&self) -> Result<Option<Received>> {
        if self.commands.origin.is_served() && !self.socket.is_readable() {
            return Ok(None);
        }
        let (event, Message { trailer: mut details, .. }) =
            match self.commands.exchange(&TakeCmEvent { channel: self.channel }, &[]) {
                Err(error) if error.errno == Errno::AGAIN => return Ok(None),
                taken => taken?,
            };
        if (event.kind, event.status)
            == (CmEventKind::AlternateAnswered, alternate_status::LOADED.into())
        {
            // If the QP has failed meanwhile, the program hears of that in its own way.
            let _ = self.commands.call(&ArmAlternate { id: event.id });
        }
        let data = details.split_off(usize::from(event.details_len).min(details.len()));
        Ok(Some(Received {
            event,
            details,
            data,
            new_id: event.listener.some().map(|_| self.commands.id(event.id)),
        }))
    }

    fn create_id(
        &self,
        space: PortSpace,
        service: Service,
        detailed: bool,
    ) -> Result<Arc<dyn CmId>> {
        self.commands.admit(Verb::CreateId)?;
        Ok(self.commands.id(self.commands.call(&CreateCmId {
            channel: self.channel,
            space,
            service,
            detailed,
        })?))
    }

    fn destroy(&self) -> Result<()> {
        self.commands.destroy(&DestroyCmChannel { channel: self.channel })
    }
}

struct SoftCmId {
    commands: Commands,
    id: CmIdHandle,
}

/// A length that does not fit is refused for being too long anyway.
fn length_of(details: &[u8]) -> u8 {
    details.len().try_into().unwrap_or(u8::MAX)
}

impl CmId for SoftCmId {
    fn handle(&self) -> u32 {
        self.id.0
    }

    fn set_option(&self, option: CmOption, value: u8) -> Result<()> {
        self.commands.call(&SetCmOption { id: self.id, option, value, padding: 0 })
    }

    fn post_event(&self, kind: CmEventKind, status: i32, argument: u64) -> Result<()> {
        self.commands.call(&PostCmEvent {
            argument,
            id: self.id,
            status,
            kind,
            padding: Default::default(),
        })
    }

    fn bind(&self, address: SocketAddress) -> Result<Ends> {
        self.commands.admit_with_addresses(Verb::Bind)?;
        self.commands.call(&Bind { address, id: self.id, padding: 0 })
    }

    fn listen(&self, backlog: u32, pattern: Pattern, lid: Lid) -> Result<Ends> {
        self.commands.admit_with_addresses(Verb::Listen)?;
        self.commands.call(&Listen { id: self.id, backlog, pattern, lid, padding: 0 })
    }

    fn resolve_address_within(
        &self,
        source: SocketAddress,
        destination: SocketAddress,
        timeout_ms: u32,
    ) -> Result<()> {
        self.commands.admit_with_addresses(Verb::ResolveAddress)?;
        self.commands.call(&ResolveAddress { source, destination, id: self.id, timeout_ms })
    }

    fn resolve_route(&self, timeout_ms: u32) -> Result<()> {
        self.commands.admit(Verb::ResolveRoute)?;
        self.commands.call(&ResolveRoute { id: self.id, timeout_ms })
    }

    fn set_paths(&self, records: &[PathRecord]) -> Result<()> {
        self.commands.tell(&SetPaths { id: self.id }, records.as_flattened())
    }

    fn manage(&self, qp: &dyn Qp) -> Result<()> {
        self.commands.call(&Manage { id: self.id, qp: QpHandle(qp.handle()) })
    }

    fn transition(&self, state: State) -> Result<(Attributes, AttributeMask)> {
        let Transition { attributes, mask } = self.commands.call(&QueryTransition {
            id: self.id,
            state,
            padding: Default::default(),
        })?;
        Ok((attributes, mask))
    }

    fn connect(
        &self,
        terms: Terms,
        patience: Patience,
        peer_to_peer: bool,
        data: &[u8],
    ) -> Result<()> {
        self.commands.admit(Verb::Connect)?;
        self.commands
            .tell(&Connect { id: self.id, terms, patience, peer_to_peer, padding: 0 }, data)
    }

    fn accept(&self, terms: Terms, data: &[u8]) -> Result<()> {
        self.commands.admit(Verb::Accept)?;
        self.commands.tell(&Accept { id: self.id, terms }, data)
    }

    fn establish(&self, data: &[u8]) -> Result<()> {
        self.commands.tell(&Establish { id: self.id }, data)
    }

    fn reject(&self, reason: u16, details: &[u8], data: &[u8]) -> Result<()> {
        self.commands.admit(Verb::Reject)?;
        self.commands.tell(
            &Reject { id: self.id, reason, details_len: length_of(details), padding: 0 },
            &[details, data].concat(),
        )
    }

    fn delay(&self, timeout: u8, data: &[u8]) -> Result<()> {
        self.commands.tell(&Delay { id: self.id, timeout, padding: Default::default() }, data)
    }

    fn hand_off(&self, service_id: u64) -> Result<()> {
        self.commands.call(&HandOff { service_id, id: self.id, padding: 0 })
    }

    fn notice_traffic(&self) -> Result<()> {
        self.commands.call(&NoticeTraffic { id: self.id })
    }

    fn notice_migration(&self) -> Result<()> {
        self.commands.call(&NoticeMigration { id: self.id })
    }

    fn disconnect(&self, data: &[u8]) -> Result<()> {
        self.commands.admit(Verb::Disconnect)?;
        self.commands.tell(&Disconnect { id: self.id }, data)
    }

    fn propose_alternate(&self, record: &PathRecord, data: &[u8]) -> Result<()> {
        self.commands.tell(&ProposeAlternate { id: self.id, record: *record }, data)
    }

    fn answer_alternate(&self, status: u8, details: &[u8], data: &[u8]) -> Result<()> {
        self.commands.tell(
            &AnswerAlternate { id: self.id, status, details_len: length_of(details), padding: 0 },
            &[details, data].concat(),
        )?;
        if status == alternate_status::LOADED {
            self.commands.call(&ArmAlternate { id: self.id })
        } else {
            Ok(())
        }
    }

    fn join(&self, group: SocketAddress, send_only: bool, argument: u64) -> Result<()> {
        self.commands.admit(Verb::Join)?;
        self.commands.call(&Join {
            group,
            argument,
            id: self.id,
            send_only,
            padding: Default::default(),
        })
    }

    fn leave(&self, argument: u64) -> Result<()> {
        self.commands.destroy(&Leave { argument, id: self.id, padding: 0 })
    }

    fn move_to(&self, channel: &dyn CmChannel) -> Result<u32> {
        self.commands.call(&MoveCmId { id: self.id, channel: CmChannelHandle(channel.handle()) })
    }

    fn destroy(&self) -> Result<u32> {
        self.commands.destroy(&DestroyCmId { id: self.id })
    }
}
