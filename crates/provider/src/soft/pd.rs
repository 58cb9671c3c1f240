//! PDs, and the MRs, MWs and AHs in them.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::Advice;
use softib_device::limits;
use softib_device::profile::Features;
use softib_device::protocol::{
    AllocMw, Backing, Command, Describe, Handle, Message, MrHandle, PdHandle, ProcessHandle,
    QpHandle, Register, Registered, ResolveNeighbour, Revoke, Verb,
};
use softib_device::shared::Scope;
use softib_transport::{Access, Address, Sge};

use super::context::{Holding, SoftContext};
use super::errors::is_gone;
use super::qp::SoftQp;
use super::shared_files::Offered;
use super::srq::SoftSrq;
use super::xrc::SoftXrcd;
use crate::{
    Ah, Context, Cq, Errno, Error, Mr, MrFlags, Mw, MwKind, Pd, Prefetch, Qp, QpSetup, QueueSize,
    Registration, Result, Srq, Xrcd,
};

pub(super) struct SoftPd {
    pub context: Arc<SoftContext>,
    pub handle: PdHandle,
    /// The number of AHs. An address travels in each work request, so the daemon does not know of
    /// them.
    ahs: AtomicU32,
}

impl SoftPd {
    pub fn new(context: Arc<SoftContext>, handle: PdHandle) -> Self {
        Self { context, handle, ahs: AtomicU32::new(0) }
    }

    fn register_as(
        &self,
        replace: MrHandle,
        registration: Registration<'_>,
    ) -> Result<Box<dyn Mr>> {
        let Registration {
            address,
            mut length,
            iova,
            access,
            flags,
            source,
            extents,
            backing,
            dma_buf,
        } = registration;
        if dma_buf.is_some() {
            return Err(Error::unsupported("dma-buf"));
        }
        let needs = [
            (flags.contains(MrFlags::ON_DEMAND), Features::ODP, "on-demand paging"),
            (
                flags.contains(MrFlags::ON_DEMAND) && length == u64::MAX,
                Features::IMPLICIT_ODP,
                "implicit on-demand paging",
            ),
            (flags.contains(MrFlags::NULL), Features::NULL_MR, "null regions"),
            (
                replace != MrHandle::NONE && !flags.contains(MrFlags::NEXT_KEY),
                Features::REREG_MR,
                "registering anew",
            ),
        ];
        for (_, feature, what) in needs.into_iter().filter(|(is_used, ..)| *is_used) {
            self.context.profile.require(feature, what)?;
        }
        self.context.declare_lock_limit()?;
        let session = &self.context.holding()?.session;
        let is_unpinned = flags.intersects(MrFlags::ON_DEMAND | MrFlags::NULL);
        let backing = match backing {
            _ if is_unpinned => Backing::OnDemand,
            Backing::Private if !extents.is_empty() => Backing::Allocated,
            given => given,
        };
        let mut offered = None;
        if is_unpinned && (address, length) == (0, u64::MAX) {
            length = limits::MAX_ON_DEMAND_SIZE;
        } else if !is_unpinned && source.is_none() && !flags.contains(MrFlags::PHYSICAL) {
            // Linux pins a region that windows can be bound to as if the adapter could write it.
            let is_bindable = flags.contains(MrFlags::BINDABLE);
            populate(address, length, access.contains(Access::LOCAL_WRITE) || is_bindable)?;
            if length > 0 && extents.is_empty() && backing != Backing::CopyAsked {
                let is_writable = access.contains(Access::LOCAL_WRITE);
                offered = session.shared_files.offer(
                    &session.connection,
                    address as usize,
                    length as usize,
                    is_writable,
                );
            }
        }
        let pd = self.handle;
        let source = Handle(source.unwrap_or(0));
        let request = Message::request(&Register {
            address,
            length,
            iova,
            pd,
            access,
            flags,
            source,
            replace,
            backing: offered.map_or(backing, |offered| offered.backing),
            batch: offered.map_or(0, |offered| offered.batch),
            padding: 0,
        });
        let reply = session.connection.send(request.with_trailer(extents))?;
        let Registered { handle, key } = reply.core(Register::NAME)?;
        Ok(Box::new(MrOrMw { context: self.context.clone(), handle, key, offered }))
    }
}

/// Faults the range in, as pinning would, and fails where pinning would. An empty range pins the
/// page that it is inside, and is refused at the start of a page (`ib_umem_get`).
fn populate(address: u64, length: u64, for_writing: bool) -> Result<()> {
    let skew = address % rustix::param::page_size() as u64;
    let has_no_page = length == 0 && skew == 0;
    if has_no_page || length > limits::MAX_MR_SIZE || address.checked_add(length).is_none() {
        return Err(Error::invalid(format!("a region cannot have {length} bytes at {address:#x}")));
    }
    let (advice, right) = match for_writing {
        true => (Advice::LinuxPopulateWrite, "writable"),
        false => (Advice::LinuxPopulateRead, "readable"),
    };
    let start = (address - skew) as *mut _;
    let len = (length + skew) as usize;
    // SAFETY: this advice changes no contents, and the kernel checks the range.
    rustix::io::retry_on_intr(|| unsafe { rustix::mm::madvise(start, len, advice) }).map_err(|_| {
        Error::new(
            Errno::FAULT,
            format!(
                "the {length} bytes at {address:#x} are not all {right}; register only memory \
                 that is mapped, and writable if the access has IBV_ACCESS_LOCAL_WRITE or \
                 IBV_ACCESS_MW_BIND"
            ),
        )
    })
}

impl Pd for SoftPd {
    fn handle(&self) -> u32 {
        self.handle.0
    }

    unsafe fn register(&self, registration: Registration<'_>) -> Result<Box<dyn Mr>> {
        self.context.admit(Verb::Register)?;
        self.register_as(MrHandle::NONE, registration)
    }

    unsafe fn reregister(
        &self,
        mr: &dyn Mr,
        registration: Registration<'_>,
    ) -> Result<Box<dyn Mr>> {
        self.context.admit(Verb::Reregister)?;
        self.register_as(MrHandle(mr.handle()), registration)
    }

    fn import_mr(&self, handle: u32) -> Result<(Box<dyn Mr>, u64)> {
        self.context.profile.require(Features::IMPORT, "importing a region")?;
        let found = self.context.call(&Describe {
            context: self.context.token,
            object: Handle(handle),
            is_pd: false,
            padding: Default::default(),
        })?;
        if found.pd != self.handle {
            return Err(Error::invalid("the region is not in this protection domain"));
        }
        Ok((
            Box::new(MrOrMw {
                context: self.context.clone(),
                handle: Handle(handle),
                key: found.key,
                offered: None,
            }),
            found.length,
        ))
    }

    fn prefetch(&self, ranges: &[Sge], how: Prefetch) -> Result<()> {
        self.context.profile.require(Features::ODP, "on-demand paging")?;
        let holding = self.context.holding()?;
        let needs = if how == Prefetch::Write { Access::LOCAL_WRITE } else { Access::empty() };
        for &range in ranges {
            let refusal =
                |errno, fault| Err(Error::new(errno, format!("the key {:#x} {fault}", range.key)));
            match holding.session.keys.find(range.key) {
                None => refusal(Errno::NOENT, "is not that of a region"),
                Some((mr, _)) if mr.is_mw || mr.process != ProcessHandle::NONE => {
                    refusal(Errno::INVAL, "is not that of an on-demand region")
                }
                Some((mr, _))
                    if mr.scope != Scope::Pd(self.handle) || !mr.access.contains(needs) =>
                {
                    refusal(Errno::PERM, "does not allow this")
                }
                Some((mr, _)) => match mr.locate(self.handle, QpHandle::NONE, range, needs).ok() {
                    None => refusal(Errno::FAULT, "does not cover the range"),
                    Some(_) if how == Prefetch::Present || range.length == 0 => Ok(()),
                    Some(address) => {
                        populate(address, range.length.into(), needs.contains(Access::LOCAL_WRITE))
                    }
                },
            }?;
        }
        Ok(())
    }

    fn alloc_mw(&self, kind: MwKind) -> Result<Box<dyn Mw>> {
        self.context.admit(Verb::AllocMw)?;
        let needs =
            if kind == MwKind::OfPd { Features::WINDOWS_TYPE_1 } else { Features::WINDOWS_TYPE_2 };
        self.context.profile.require(needs, "windows of this type")?;
        let Registered { handle, key } = self.context.call(&AllocMw { pd: self.handle, kind })?;
        Ok(Box::new(MrOrMw { context: self.context.clone(), handle, key, offered: None }))
    }

    fn create_xrc_srq(
        &self,
        size: QueueSize,
        xrcd: Arc<dyn Xrcd>,
        cq: Arc<dyn Cq>,
        token: u64,
    ) -> Result<Arc<dyn Srq>> {
        self.context.admit(Verb::CreateSrq)?;
        let xrc = (self.context.own::<SoftXrcd>(xrcd)?.handle, self.context.own(cq)?);
        Ok(Arc::new(SoftSrq::create(self.context.clone(), self.handle, size, Some(xrc), token)?))
    }

    fn create_ah(self: Arc<Self>, address: &Address) -> Result<Box<dyn Ah>> {
        self.context.admit(Verb::CreateAh)?;
        let info = self.context.info();
        if !(1..=info.ports).contains(&address.port) {
            return Err(Error::invalid(format!(
                "there is no port {}; set port_num to one from 1 to {}",
                address.port, info.ports
            )));
        }
        if info.link_layer.has_ip_gids() && !address.global {
            return Err(Error::invalid(
                "an address on RoCE needs a global route; set is_global, grh.dgid and \
                 grh.sgid_index",
            ));
        }
        let index = address.source_gid_index;
        if info.link_layer.has_ip_gids() {
            self.context.call(&ResolveNeighbour { device: info.guid, address: *address })?;
        } else if address.global && u16::from(index) >= info.gid_table_len {
            return Err(Error::no_source_gid(index, info.gid_table_len.into()));
        }
        // Zero states no limit.
        let stated = self.context.profile.limits.max_ah;
        self.ahs.fetch_add(1, Relaxed);
        let earlier = self.context.ahs.fetch_add(1, Relaxed);
        let handle = SoftAh { pd: self, address: *address };
        if earlier >= limits::MAX_AHS || (1..=earlier).contains(&stated) {
            return Err(Error::new(Errno::NOMEM, "the context has too many address handles"));
        }
        Ok(Box::new(handle))
    }

    fn create_srq(&self, size: QueueSize, token: u64) -> Result<Arc<dyn Srq>> {
        self.context.admit(Verb::CreateSrq)?;
        Ok(Arc::new(SoftSrq::create(self.context.clone(), self.handle, size, None, token)?))
    }

    fn create_qp(&self, setup: QpSetup) -> Result<Arc<dyn Qp>> {
        self.context.admit(Verb::CreateQp)?;
        Ok(Arc::new(SoftQp::create(self.context.clone(), self.handle, setup)?))
    }

    fn destroy(&self) -> Result<()> {
        self.context.admit(Verb::DeallocPd)?;
        if self.ahs.load(Relaxed) > 0 {
            return Err(Error::new(
                Errno::BUSY,
                "the protection domain still has address handles; destroy those first",
            ));
        }
        self.context.destroy(self.handle).map(drop)
    }
}

/// An MR or an MW.
struct MrOrMw {
    context: Arc<SoftContext>,
    handle: Handle,
    key: u32,
    /// The shared files that were offered to the daemon for this MR, if any.
    offered: Option<Offered>,
}

impl MrOrMw {
    /// Call it before the key is withdrawn.
    fn audit(&self) {
        if let Ok(Holding { session, .. }) = self.context.holding().as_deref()
            && let Some(auditor) = &session.auditor
        {
            auditor.deregistering(self.key, session.block.arrivals(), &session.connection);
        }
    }

    /// Waits for peers' copies if the daemon has died. Only the daemon knew which MWs are bound to
    /// an MR, so this waits for all of them.
    fn outwait_peers(&self) {
        self.context.outwait_peers(|key, mr| key >> 8 == self.key >> 8 || mr.is_mw);
    }
}

impl Mw for MrOrMw {
    fn handle(&self) -> u32 {
        self.handle.0
    }

    fn first_key(&self) -> u32 {
        self.key
    }

    fn destroy(&self) -> Result<()> {
        self.context.admit(Verb::DeallocMw)?;
        self.context.destroy(self.handle).map(|_| self.outwait_peers())
    }
}

impl Mr for MrOrMw {
    fn handle(&self) -> u32 {
        self.handle.0
    }

    fn lkey(&self) -> u32 {
        self.key
    }

    fn rkey(&self) -> u32 {
        self.key
    }

    fn revoke(&self) -> Result<()> {
        self.audit();
        match self.context.call(&Revoke { mr: MrHandle(self.handle.0) }) {
            Err(error) if !is_gone(error.errno) => return Err(error),
            _ => self.outwait_peers(),
        }
        Ok(())
    }

    fn destroy(&self) -> Result<()> {
        self.context.admit(Verb::Deregister)?;
        self.audit();
        if let Some((offered, Ok(holding))) =
            self.offered.map(|offered| (offered, self.context.holding()))
        {
            holding.session.shared_files.retire(&offered);
        }
        self.context.destroy(self.handle).map(|_| self.outwait_peers())
    }
}

struct SoftAh {
    pd: Arc<SoftPd>,
    address: Address,
}

impl Ah for SoftAh {
    fn address(&self) -> &Address {
        &self.address
    }
}

impl Drop for SoftAh {
    fn drop(&mut self) {
        self.pd.ahs.fetch_sub(1, Relaxed);
        self.pd.context.ahs.fetch_sub(1, Relaxed);
    }
}
