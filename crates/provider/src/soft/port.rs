//! Ports, and their management datagrams.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use softib_device::protocol::{
    self, CancelMad, Command, GidEntry, MAX_MESSAGE_LEN, MadMessage, MadPortHandle, Message,
    ModifyPort, OpenMadPort, QueryGids, QueryPort, RegisterAgent, UnregisterAgent, Verb,
};
use softib_wire::mad::MAD_LEN;
use softib_wire::{Gid, Guid, Pkey};

use super::attachment::Attachment;
use super::stream::Stream;
use super::{Inspector, Soft};
use crate::{AgentSetup, Envelope, MadPort, Port, PortInfo, Result, lock};

pub(super) struct SoftPort {
    soft: Soft,
    session: Arc<Attachment>,
    port: QueryPort,
}

impl SoftPort {
    pub fn boxed(soft: &Soft, session: Arc<Attachment>, device: Guid, port: u8) -> Box<dyn Port> {
        Box::new(Self {
            soft: soft.clone(),
            session,
            port: QueryPort { device, port, padding: Default::default() },
        })
    }
}

impl Port for SoftPort {
    fn info(&self) -> Result<PortInfo> {
        self.session.admit_on(Verb::QueryPort, self.port.device)?;
        self.session.connection.call(&self.port)
    }

    fn gids(&self) -> Result<Vec<Gid>> {
        Ok(self.gid_entries()?.into_iter().map(|entry| entry.gid).collect())
    }

    fn gid_entries(&self) -> Result<Vec<GidEntry>> {
        self.session.connection.exchange(&QueryGids { port: self.port })?.1.trailer(QueryGids::NAME)
    }

    fn pkeys(&self) -> Result<Vec<Pkey>> {
        Inspector(self.session.clone()).pkeys(self.port.device, self.port.port)
    }

    fn modify(&self, set: u32, clear: u32, zeroed: [bool; 2]) -> Result<()> {
        self.session.connection.call(&ModifyPort {
            port: self.port,
            set,
            clear,
            zeroed,
            padding: Default::default(),
        })
    }

    fn open_management(&self) -> Result<Arc<dyn MadPort>> {
        let (handle, mut reply) =
            self.session.connection.exchange(&OpenMadPort { port: self.port })?;
        let reader = Mutex::new(Reader { buffer: vec![0; MAX_MESSAGE_LEN], refused: None });
        Ok(Arc::new(SoftMadPort {
            soft: self.soft.clone(),
            _session: self.session.clone(),
            handle,
            stream: Stream::open(&mut reply)?,
            reader,
        }))
    }
}

struct Reader {
    buffer: Vec<u8>,
    /// The first part of a message that did not fit.
    refused: Option<Message>,
}

/// A MAD port belongs to whoever has its stream, so a forked child may go on using it.
struct SoftMadPort {
    soft: Soft,
    _session: Arc<Attachment>,
    handle: MadPortHandle,
    stream: Stream,
    reader: Mutex<Reader>,
}

impl MadPort for SoftMadPort {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    fn register(&self, setup: AgentSetup) -> Result<u32> {
        self.soft.call(&RegisterAgent { setup, port: self.handle, padding: 0 })
    }

    fn unregister(&self, agent: u32) -> Result<()> {
        self.soft.call(&UnregisterAgent { port: self.handle, agent })
    }

    fn send(&self, envelope: &Envelope, mad: &[u8]) -> Result<()> {
        self.stream.send(&protocol::pack_mad(envelope, mad)?)
    }

    fn cancel(&self, agent: u32, class: u8, transaction: u32) -> Result<()> {
        self.soft.call(&CancelMad {
            port: self.handle,
            agent,
            transaction,
            class,
            padding: Default::default(),
        })
    }

    fn receive(&self, into: &mut [u8]) -> Result<Option<(Envelope, usize)>> {
        let Reader { buffer, refused } = &mut *lock(&self.reader);
        let store = |into: &mut [u8], part: &[u8]| {
            let len = part.len().min(into.len());
            into[..len].copy_from_slice(&part[..len]);
            len
        };
        let describe = |first: &Message| {
            let core = first.core("a management datagram");
            core.map(|MadMessage { envelope, length }| (envelope, length as usize))
        };
        // A single packet has no further parts that would keep the descriptor readable.
        if into.len() < MAD_LEN && refused.is_none() {
            let Some(first) = self.stream.peek(buffer)? else { return Ok(None) };
            if store(into, &first.trailer) < first.trailer.len() {
                return describe(&first).map(Some);
            }
        }
        let first =
            refused.take().map_or_else(|| self.stream.try_receive(buffer), |first| Ok(Some(first)));
        let Some(first) = first? else { return Ok(None) };
        let (envelope, length) = describe(&first)?;
        let mut filled = store(into, &first.trailer);
        if length > into.len() {
            *refused = Some(first);
        } else {
            while filled < length {
                filled += store(&mut into[filled..], &self.stream.receive(buffer)?.trailer);
            }
        }
        Ok(Some((envelope, length)))
    }
}
