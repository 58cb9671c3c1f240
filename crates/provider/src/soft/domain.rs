//! Protection domains, and the regions and address handles in them.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::Advice;
use softib_device::limits;
use softib_device::protocol::{Command, Handle, Message, Register, Registered, Revoke};
use softib_transport::{Access, Address};

use super::context::{SoftContext, is_gone};
use super::queue_pair::SoftQueuePair;
use super::receives::SoftSharedReceiveQueue;
use crate::{
    AddressHandle, Context, Domain, Errno, Error, QueuePair, QueuePairSetup, QueueSize, Region,
    Registration, Result, SharedReceiveQueue,
};

pub(super) struct SoftDomain {
    pub context: Arc<SoftContext>,
    pub handle: Handle,
    /// An address travels in each work request, so the daemon does not know of these.
    address_handles: AtomicU32,
}

impl SoftDomain {
    pub fn new(context: Arc<SoftContext>, handle: Handle) -> Self {
        Self { context, handle, address_handles: AtomicU32::new(0) }
    }
}

/// Faults the range in, as pinning would, and fails where pinning would.
fn populate(address: u64, length: u64, access: Access) -> Result<()> {
    if length == 0 || length > limits::MAX_REGION_SIZE || address.checked_add(length).is_none() {
        return Err(Error::invalid(format!("a region cannot have {length} bytes at {address:#x}")));
    }
    let (advice, right) = match access.contains(Access::LOCAL_WRITE) {
        true => (Advice::LinuxPopulateWrite, "writable"),
        false => (Advice::LinuxPopulateRead, "readable"),
    };
    let skew = address % rustix::param::page_size() as u64;
    let (start, len) = ((address - skew) as *mut _, (length + skew) as usize);
    // SAFETY: this advice changes no contents, and the kernel checks the range.
    rustix::io::retry_on_intr(|| unsafe { rustix::mm::madvise(start, len, advice) }).map_err(|_| {
        Error::new(Errno::FAULT, format!("the {length} bytes at {address:#x} are not all {right}"))
    })
}

impl Domain for SoftDomain {
    fn handle(&self) -> u32 {
        self.handle.0
    }

    unsafe fn register(&self, registration: Registration<'_>) -> Result<Box<dyn Region>> {
        let Registration { address, length, iova, access, extents } = registration;
        populate(address, length, access)?;
        let request =
            Message::request(&Register { address, length, iova, domain: self.handle, access });
        let reply =
            self.context.holding()?.session.connection.send(request.with_trailer(extents))?;
        let Registered { handle, key } = reply.core(Register::NAME)?;
        Ok(Box::new(SoftRegion { context: self.context.clone(), handle, key }))
    }

    fn create_address_handle(self: Arc<Self>, address: &Address) -> Result<Box<dyn AddressHandle>> {
        let info = self.context.info();
        if !(1..=info.ports).contains(&address.port) {
            return Err(Error::invalid(format!("there is no port {}", address.port)));
        }
        if info.is_ethernet && !address.global {
            return Err(Error::invalid("an address on RoCE needs a global route"));
        }
        if address.global && u16::from(address.source_gid_index) >= info.gid_table_len {
            return Err(Error::invalid(format!(
                "there is no GID at index {}",
                address.source_gid_index
            )));
        }
        self.address_handles.fetch_add(1, Relaxed);
        let earlier = self.context.address_handles.fetch_add(1, Relaxed);
        let handle = SoftAddressHandle { domain: self, address: *address };
        if earlier >= limits::MAX_ADDRESS_HANDLES {
            return Err(Error::new(Errno::NOMEM, "the context has too many address handles"));
        }
        Ok(Box::new(handle))
    }

    fn create_shared_receive_queue(
        &self,
        size: QueueSize,
        token: u64,
    ) -> Result<Arc<dyn SharedReceiveQueue>> {
        Ok(Arc::new(SoftSharedReceiveQueue::create(self, size, token)?))
    }

    fn create_queue_pair(&self, setup: QueuePairSetup) -> Result<Arc<dyn QueuePair>> {
        Ok(Arc::new(SoftQueuePair::create(self, setup)?))
    }

    fn destroy(&self) -> Result<()> {
        if self.address_handles.load(Relaxed) > 0 {
            return Err(Error::new(Errno::BUSY, "the protection domain still has address handles"));
        }
        self.context.destroy(self.handle).map(drop)
    }
}

struct SoftRegion {
    context: Arc<SoftContext>,
    handle: Handle,
    key: u32,
}

impl Region for SoftRegion {
    fn handle(&self) -> u32 {
        self.handle.0
    }

    fn local_key(&self) -> u32 {
        self.key
    }

    fn remote_key(&self) -> u32 {
        self.key
    }

    fn revoke(&self) -> Result<()> {
        match self.context.call(&Revoke { region: self.handle }) {
            Err(error) if !is_gone(error.errno) => Err(error),
            _ => Ok(()),
        }
    }

    fn destroy(&self) -> Result<()> {
        self.context.destroy(self.handle).map(drop)
    }
}

struct SoftAddressHandle {
    domain: Arc<SoftDomain>,
    address: Address,
}

impl AddressHandle for SoftAddressHandle {
    fn address(&self) -> &Address {
        &self.address
    }
}

impl Drop for SoftAddressHandle {
    fn drop(&mut self) {
        self.domain.address_handles.fetch_sub(1, Relaxed);
        self.domain.context.address_handles.fetch_sub(1, Relaxed);
    }
}
