//! The provider for softib's own adapters.

mod audit;
mod channel;
mod cm;
mod completion_queue;
mod connection;
mod context;
mod controller;
mod direct;
mod domain;
mod event_queue;
mod events;
mod links;
mod memory;
mod port;
mod poster;
mod queue_pair;
mod reach;
mod receives;
mod session;
mod shortcut;
mod stream;
mod transfer;
mod xrc;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use connection::Connection;
use softib_device::protocol::{Command, Farewell, Handle, ListDevices, NoteUnmapped, Verb};
use softib_wire::Guid;

use self::context::SoftContext;
use self::port::SoftPort;
use self::session::Session;
use crate::cm::CmChannel;
use crate::{Context, DeviceInfo, Errno, Error, ForkLocal, Port, Provider, Result, lock};

/// Set to `packet`, it keeps a program off the direct path.
pub const PATH_VARIABLE: &str = "SOFTIB_PATH";

/// Set to `copy`, it keeps the C libraries from adopting a program's pages.
pub const MEMORY_VARIABLE: &str = "SOFTIB_MEMORY";

/// Names the host whose adapters are the only ones that a program sees.
pub const NODE_VARIABLE: &str = "SOFTIB_NODE";

/// The adapters of one fabric. It connects on first use, and again in a forked child.
#[derive(Clone)]
pub struct Soft(Arc<Shared>);

struct Shared {
    folder: PathBuf,
    packets_only: bool,
    /// Empty for all of them.
    host: String,
    session: ForkLocal<Mutex<Option<Arc<Session>>>>,
}

impl Soft {
    pub fn new(folder: PathBuf, packets_only: bool) -> Self {
        Self(Arc::new(Shared {
            folder,
            packets_only,
            host: String::new(),
            session: ForkLocal::new(),
        }))
    }

    /// The same fabric, as one of its hosts sees it.
    pub fn on_host(&self, host: &str) -> Self {
        let (folder, packets_only) = (self.0.folder.clone(), self.0.packets_only);
        Self(Arc::new(Shared {
            folder,
            packets_only,
            host: host.into(),
            session: ForkLocal::new(),
        }))
    }

    pub fn from_environment() -> Self {
        let packets_only = std::env::var_os(PATH_VARIABLE).is_some_and(|path| path == "packet");
        let host = std::env::var_os(NODE_VARIABLE).unwrap_or_default();
        Self::new(softib_device::folder::current(), packets_only).on_host(&host.to_string_lossy())
    }

    /// Where programs may keep files for as long as the fabric lasts.
    pub fn files_folder(&self) -> PathBuf {
        self.0.folder.join(softib_device::folder::FILES_NAME)
    }

    /// This process's, if it has one and gets explanations.
    fn explained_session(&self) -> Option<Arc<Session>> {
        self.0
            .session
            .peek()?
            .try_lock()
            .ok()?
            .clone()
            .filter(|session| session.audited_memory.is_some())
    }

    /// For memory that may be registered.
    pub fn note_unmapped(&self, address: u64, length: u64) {
        self.explained_session()
            .map(|session| session.connection.call(&NoteUnmapped { address, length }));
    }

    /// Has the last explanations given before the process ends, and not just after.
    pub fn take_leave(&self) {
        crate::explain::finish();
        self.explained_session().map(|session| session.connection.call(&Farewell {}));
    }

    fn call<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.session()?.connection.call(command)
    }

    fn session(&self) -> Result<Arc<Session>> {
        let mut slot = lock(self.0.session.get());
        match &*slot {
            Some(session) if session.is_served() => Ok(session.clone()),
            _ => Ok(slot
                .insert(Session::attach(&self.0.folder, &self.0.host, self.0.packets_only)?)
                .clone()),
        }
    }
}

impl Provider for Soft {
    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let (session, mut devices) = (self.session()?, Vec::new());
        session.admit(Verb::ListDevices, Handle::NONE)?;
        loop {
            let (_, reply) =
                session.connection.exchange(&ListDevices { first: devices.len() as u32 })?;
            match reply.trailer::<DeviceInfo>("the list of devices")? {
                none if none.is_empty() => return Ok(devices),
                more => devices.extend(more),
            }
        }
    }

    fn open(&self, device: &DeviceInfo) -> Result<Arc<dyn Context>> {
        self.session()?.admit_on(Verb::OpenDevice, device.guid)?;
        Ok(SoftContext::open(self.clone(), *device, Handle::NONE)?)
    }

    fn import(&self, device: &DeviceInfo, handle: u32) -> Result<Arc<dyn Context>> {
        let token = Handle(handle).some().ok_or(Error::invalid("no context has the handle 0"))?;
        Ok(SoftContext::open(self.clone(), *device, token)?)
    }

    fn create_cm_channel(&self) -> Result<Arc<dyn CmChannel>> {
        // As on a machine with no RDMA device.
        let session = self.session().map_err(|error| {
            if context::is_gone(error.errno) {
                Error { errno: Errno::NODEV, ..error }
            } else {
                error
            }
        })?;
        session.admit(Verb::CreateCmChannel, Handle::NONE)?;
        Ok(Arc::new(cm::SoftCmChannel::create(self)?))
    }

    fn port(&self, device: Guid, number: u8) -> Result<Box<dyn Port>> {
        Ok(SoftPort::boxed(self, self.session()?, device, number))
    }
}

fn daemon_gone() -> Error {
    Error::new(Errno::IO, "the fabric's daemon has ended")
}

fn socket_failure(errno: Errno) -> Error {
    match errno {
        Errno::PIPE | Errno::CONNRESET => daemon_gone(),
        _ => Error::during("talk to the fabric")(errno),
    }
}
