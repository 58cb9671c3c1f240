//! Device memory and named memory, which lie in an arena of the daemon's own.

use std::sync::Arc;

use softib_device::memory::{load_in_order, store_in_order};
use softib_device::protocol::{DmHandle, MemoryOpened, OpenMemory};
use softib_device::shared::{Arena, ArenaPart};

use super::context::SoftContext;
use crate::{AdapterMemory, Error, MemoryRequest, Result};

const NO_NAME: [u8; 64] = [0; 64];

pub(super) struct SoftMemory {
    context: Arc<SoftContext>,
    part: Arc<ArenaPart>,
    opened: MemoryOpened,
}

impl SoftMemory {
    pub fn open(context: Arc<SoftContext>, request: MemoryRequest) -> Result<Self> {
        let (name, length, existing) = match request {
            MemoryRequest::Device { .. } | MemoryRequest::Imported { .. }
                if context.profile.limits.max_dm_size == 0 =>
            {
                return Err(Error::unsupported("device memory"));
            }
            MemoryRequest::Device { length } => (NO_NAME, length, DmHandle::NONE),
            MemoryRequest::Imported { handle } => (NO_NAME, 0, DmHandle(handle)),
            MemoryRequest::Named { name, .. } if name == NO_NAME => {
                return Err(Error::invalid("shared memory needs a name"));
            }
            MemoryRequest::Named { name, length } => (name, length, DmHandle::NONE),
        };
        let session = context.holding()?.session.clone();
        let (opened, mut reply) = session.connection.exchange(&OpenMemory {
            name,
            length,
            context: context.token,
            existing,
        })?;
        let arena = reply.take_descriptors().and_then(|[arena]| Arena::open(arena));
        let arena = arena.inspect_err(|_| _ = context.destroy(opened.handle))?;
        let part = session.device_memory.get_or_init(|| arena.data).clone();
        Ok(Self { context, part, opened })
    }

    fn pointer_to(&self, offset: u64, len: usize) -> Result<*mut u8> {
        let length = self.opened.length;
        if offset > length || len as u64 > length - offset {
            return Err(Error::invalid(format!(
                "{len} bytes at {offset} are not all within {length}"
            )));
        }
        let start = self.part.map(self.opened.offset + offset, len as u64);
        Ok(start.map_err(Error::during("map the adapter's memory"))?.as_ptr())
    }
}

impl AdapterMemory for SoftMemory {
    fn handle(&self) -> u32 {
        self.opened.handle.0
    }

    fn length(&self) -> u64 {
        self.opened.length
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let from = self.pointer_to(offset, into.len())?;
        // SAFETY: the source is mapped while the `ArenaPart` lives, and the target is borrowed mutably.
        unsafe { load_in_order(from, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let to = self.pointer_to(offset, bytes.len())?;
        // SAFETY: the target is mapped while the `ArenaPart` lives, and no reference is ever made into that.
        unsafe { store_in_order(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    fn destroy(&self) -> Result<()> {
        self.context.destroy(self.opened.handle).map(drop)
    }
}
