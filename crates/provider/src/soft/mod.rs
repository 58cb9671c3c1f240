//! The provider for softib's own adapters.

mod channel;
mod completion_queue;
mod connection;
mod context;
mod direct;
mod domain;
mod events;
mod links;
mod poster;
mod queue_pair;
mod reach;
mod receives;
mod session;
mod transfer;

use std::any::Any;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use connection::Connection;
use softib_device::protocol::ListDevices;
use softib_wire::Guid;

use self::context::SoftContext;
use self::session::Session;
use crate::{Context, DeviceInfo, Errno, Error, ForkLocal, Provider, Result, lock};

/// Set to `packet`, it keeps a program off the direct path.
pub const PATH_VARIABLE: &str = "SOFTIB_PATH";

/// Set to `copy`, it keeps the C libraries from adopting a program's pages.
pub const MEMORY_VARIABLE: &str = "SOFTIB_MEMORY";

/// The adapters of one fabric. It connects on first use, and again in a forked child.
#[derive(Clone)]
pub struct Soft(Arc<Shared>);

struct Shared {
    folder: PathBuf,
    packets_only: bool,
    session: ForkLocal<Mutex<Option<Arc<Session>>>>,
}

impl Soft {
    pub fn new(folder: PathBuf, packets_only: bool) -> Self {
        Self(Arc::new(Shared { folder, packets_only, session: ForkLocal::new() }))
    }

    pub fn from_environment() -> Self {
        let packets_only = std::env::var_os(PATH_VARIABLE).is_some_and(|path| path == "packet");
        Self::new(softib_device::folder::current(), packets_only)
    }

    fn session(&self) -> Result<Arc<Session>> {
        let mut slot = lock(self.0.session.get());
        match &*slot {
            Some(session) if session.keys.is_daemon_alive() => Ok(session.clone()),
            _ => Ok(slot.insert(Session::attach(&self.0.folder, self.0.packets_only)?).clone()),
        }
    }
}

impl Provider for Soft {
    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let (session, mut devices) = (self.session()?, Vec::new());
        loop {
            let (_, reply) =
                session.connection.exchange(&ListDevices { first: devices.len() as u32 })?;
            match reply.trailer::<DeviceInfo>("the list of devices")? {
                none if none.is_empty() => return Ok(devices),
                more => devices.extend(more),
            }
        }
    }

    fn open(&self, device: Guid) -> Result<Arc<dyn Context>> {
        let info = self.devices()?.into_iter().find(|info| info.guid == device);
        let info =
            info.ok_or_else(|| Error::new(Errno::NODEV, format!("no adapter has GUID {device}")))?;
        Ok(SoftContext::open(self.clone(), info)?)
    }
}

fn downcast<T: Any + Send + Sync>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>> {
    object.downcast().map_err(|_| Error::invalid("the object belongs to another provider"))
}

fn daemon_gone() -> Error {
    Error::new(Errno::IO, "the fabric's daemon has ended")
}
