//! Protection domains and memory regions.

use std::ffi::c_void;
use std::sync::Arc;

use softib_provider::{Error, Registration, Result};
use softib_transport::Access;

use super::abi::{ibv_mr, ibv_pd};
use super::devices::Context;
use crate::adoption::{self, Lease};
use crate::entry::{Code, Object};

#[repr(C)]
pub struct Domain {
    pub c: ibv_pd,
    pub inner: Arc<dyn softib_provider::Domain>,
}

#[repr(C)]
pub struct Region {
    c: ibv_mr,
    inner: Arc<dyn softib_provider::Region>,
    _lease: Lease,
}

fn rights(flags: u32) -> Result<Access> {
    const WINDOW_BIND: u32 = 1 << 4;
    const ZERO_BASED: u32 = 1 << 5;
    const ON_DEMAND: u32 = 1 << 6;
    const HUGE_PAGES: u32 = 1 << 7;
    /// A device is free to ignore these.
    const OPTIONAL: u32 = 0x3ff << 20;
    if flags & (ZERO_BASED | ON_DEMAND) != 0 {
        return Err(Error::unsupported("zero-based regions or on-demand paging"));
    }
    Access::from_bits(flags & !(WINDOW_BIND | HUGE_PAGES | OPTIONAL))
        .ok_or_else(|| Error::invalid(format!("the access flags {flags:#x} are not all known")))
}

entry! {
    control fn ibv_alloc_pd(context: Object<Context>) -> Object<Domain> {
        let inner = context.get()?.inner.clone().create_domain()?;
        Object::create(|_| Ok(Domain { c: ibv_pd { context, handle: inner.handle() }, inner }))
    }

    control fn ibv_dealloc_pd(domain: Object<Domain>) -> Code {
        domain.destroy(|domain| domain.inner.destroy())
    }

    control fn ibv_reg_mr_iova2(pd: Object<Domain>, addr: *mut c_void, length: usize, iova: u64, flags: u32) -> Object<Region> {
        let (domain, access) = (pd.get()?, rights(flags)?);
        let context = domain.c.context;
        let (lease, extents) = adoption::lease(&*context.get()?.inner, context.token(), addr as usize, length)?;
        let registration = Registration { address: addr as u64, length: length as u64, iova, access, extents: &extents };
        // SAFETY: the program asks for its memory to be exposed, and the lease keeps the extents.
        let inner: Arc<dyn softib_provider::Region> = unsafe { domain.inner.register(registration) }?.into();
        lease.bind(&inner);
        let (handle, lkey, rkey) = (inner.handle(), inner.local_key(), inner.remote_key());
        Object::create(|_| Ok(Region { c: ibv_mr { context, pd, addr, length, handle, lkey, rkey }, inner, _lease: lease }))
    }

    control fn ibv_reg_mr_iova(pd: Object<Domain>, addr: *mut c_void, length: usize, iova: u64, flags: u32) -> Object<Region> {
        Ok(ibv_reg_mr_iova2(pd, addr, length, iova, flags))
    }

    control fn ibv_reg_mr(pd: Object<Domain>, addr: *mut c_void, length: usize, flags: u32) -> Object<Region> {
        Ok(ibv_reg_mr_iova2(pd, addr, length, addr as u64, flags))
    }

    control fn ibv_dereg_mr(region: Object<Region>) -> Code {
        region.destroy(|region| region.inner.destroy())
    }
}
