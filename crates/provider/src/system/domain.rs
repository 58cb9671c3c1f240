//! Protection domains, and the regions, windows and address handles in them.

use std::any::Any;
use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;
use softib_transport::Address;

use super::abi::{ibv_mr, ibv_mw, ibv_pd};
use super::context::{SystemContext, foreign};
use super::library::Object;
use super::queue_pair::{SystemQueuePair, SystemSharedReceiveQueue};
use crate::{
    AddressHandle, Domain, Error, QueuePair, QueuePairSetup, QueueSize, Region, RegionFlags,
    Registration, Result, SharedReceiveQueue, Window, WindowKind, lock,
};

pub(super) struct SystemDomain {
    pub context: Arc<SystemContext>,
    pub object: Object<ibv_pd>,
    /// Requests name an address and not a handle, and may still be using one. So they last as long
    /// as the domain does.
    addresses: Mutex<FxHashMap<Address, Object<c_void>>>,
    /// For requests to bind, which name both by handles of this provider's own.
    pub regions: Mutex<FxHashMap<u32, Arc<Object<ibv_mr>>>>,
    pub windows: Mutex<FxHashMap<u32, Arc<Object<ibv_mw>>>>,
    last_handle: AtomicU32,
    itself: Weak<Self>,
}

impl SystemDomain {
    pub fn create(context: Arc<SystemContext>) -> Result<Arc<Self>> {
        // SAFETY: the usual rules.
        let object = Object::new("protection domain", unsafe {
            (context.device.verbs.ibv_alloc_pd)(context.device.pointer)
        })?;
        let (addresses, regions, windows, last_handle) = Default::default();
        Ok(Arc::new_cyclic(|itself| Self {
            context,
            object,
            addresses,
            regions,
            windows,
            last_handle,
            itself: itself.clone(),
        }))
    }

    fn shared(&self) -> Result<Arc<Self>> {
        self.itself.upgrade().ok_or_else(|| Error::closed("protection domain"))
    }

    fn fresh_handle(&self) -> u32 {
        self.last_handle.fetch_add(1, Relaxed).wrapping_add(1)
    }

    /// It is good until the domain is destroyed, which it cannot be while it has a queue pair.
    pub fn address_handle(&self, address: &Address) -> Result<*mut c_void> {
        let mut addresses = lock(&self.addresses);
        if !addresses.contains_key(address) {
            let create = |domain| {
                // SAFETY: the usual rules.
                Object::new("address handle", unsafe {
                    (self.context.device.verbs.ibv_create_ah)(domain, &mut address.into())
                })
            };
            addresses.insert(*address, self.object.with(create)?);
        }
        addresses[address].with(Ok)
    }
}

impl Domain for SystemDomain {
    fn handle(&self) -> u32 {
        // SAFETY: the usual rules.
        self.object.with(|domain| Ok(unsafe { (*domain).handle })).unwrap_or(0)
    }

    unsafe fn register(&self, registration: Registration<'_>) -> Result<Box<dyn Region>> {
        let Registration { address, length, iova, access, flags, source, .. } = registration;
        if source.is_some()
            || flags.intersects(RegionFlags::NULL | RegionFlags::PHYSICAL | RegionFlags::NEXT_KEY)
        {
            return Err(Error::unsupported("this kind of region"));
        }
        let register = self.context.device.verbs.ibv_reg_mr_iova2;
        // SAFETY: the usual rules, and the caller vouches for the memory.
        let (object, keys) = self.object.with(|domain| unsafe {
            let region =
                register(domain, address, length as usize, iova, access.bits() | flags.bits());
            Ok((Arc::new(Object::new("memory region", region)?), ((*region).lkey, (*region).rkey)))
        })?;
        let handle = self.fresh_handle();
        lock(&self.regions).insert(handle, object.clone());
        Ok(Box::new(SystemRegion { domain: self.shared()?, object, handle, keys }))
    }

    /// Few adapters change a region in place, and one that fails to may leave it unusable.
    unsafe fn reregister(
        &self,
        region: &dyn Region,
        registration: Registration<'_>,
    ) -> Result<Box<dyn Region>> {
        (region as &dyn Any).downcast_ref::<SystemRegion>().ok_or_else(foreign)?;
        // SAFETY: the contract is the same.
        let new = unsafe { self.register(registration) }?;
        region.destroy().inspect_err(|_| _ = new.destroy()).map(|()| new)
    }

    fn create_window(&self, kind: WindowKind) -> Result<Box<dyn Window>> {
        let create = self
            .context
            .device
            .operations()
            .alloc_mw
            .ok_or_else(|| Error::unsupported("memory windows"))?;
        // SAFETY: the usual rules.
        let (object, first_key) = self.object.with(|domain| unsafe {
            let window = create(domain, kind as u32);
            Ok((Arc::new(Object::new("memory window", window)?), (*window).rkey))
        })?;
        let handle = self.fresh_handle();
        lock(&self.windows).insert(handle, object.clone());
        Ok(Box::new(SystemWindow { domain: self.shared()?, object, handle, first_key }))
    }

    fn create_address_handle(self: Arc<Self>, address: &Address) -> Result<Box<dyn AddressHandle>> {
        self.address_handle(address)?;
        Ok(Box::new(*address))
    }

    fn create_shared_receive_queue(
        &self,
        size: QueueSize,
        token: u64,
    ) -> Result<Arc<dyn SharedReceiveQueue>> {
        Ok(Arc::new(SystemSharedReceiveQueue::create(self.shared()?, size, token)?))
    }

    fn create_queue_pair(&self, setup: QueuePairSetup) -> Result<Arc<dyn QueuePair>> {
        Ok(SystemQueuePair::create(self.shared()?, setup)?)
    }

    fn destroy(&self) -> Result<()> {
        let verbs = self.context.device.verbs;
        // SAFETY: the usual rules. The caller has destroyed the queue pairs that used the addresses.
        unsafe {
            lock(&self.addresses).drain().try_for_each(|(_, handle)| {
                handle.destroy(|handle| (verbs.ibv_destroy_ah)(handle))
            })?;
            self.object.destroy(|domain| (verbs.ibv_dealloc_pd)(domain))
        }
    }
}

impl AddressHandle for Address {
    fn address(&self) -> &Address {
        self
    }
}

struct SystemRegion {
    domain: Arc<SystemDomain>,
    object: Arc<Object<ibv_mr>>,
    handle: u32,
    keys: (u32, u32),
}

impl Region for SystemRegion {
    fn handle(&self) -> u32 {
        self.handle
    }

    fn local_key(&self) -> u32 {
        self.keys.0
    }

    fn remote_key(&self) -> u32 {
        self.keys.1
    }

    fn revoke(&self) -> Result<()> {
        // SAFETY: the usual rules.
        self.object
            .destroy(|region| unsafe { (self.domain.context.device.verbs.ibv_dereg_mr)(region) })
    }

    fn destroy(&self) -> Result<()> {
        self.revoke().map(|()| _ = lock(&self.domain.regions).remove(&self.handle))
    }
}

struct SystemWindow {
    domain: Arc<SystemDomain>,
    object: Arc<Object<ibv_mw>>,
    handle: u32,
    first_key: u32,
}

impl Window for SystemWindow {
    fn handle(&self) -> u32 {
        self.handle
    }

    fn first_key(&self) -> u32 {
        self.first_key
    }

    fn destroy(&self) -> Result<()> {
        let destroy = self
            .domain
            .context
            .device
            .operations()
            .dealloc_mw
            .ok_or_else(|| Error::unsupported("memory windows"))?;
        // SAFETY: the usual rules.
        self.object
            .destroy(|window| unsafe { destroy(window) })
            .map(|()| _ = lock(&self.domain.windows).remove(&self.handle))
    }
}
