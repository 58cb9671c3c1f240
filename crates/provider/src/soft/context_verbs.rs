//! The verbs of an open device, most of which create its objects.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use softib_device::profile::{Features, Profile};
use softib_device::protocol::{AllocPd, Describe, Handle, Message, PdHandle, VendorCall, Verb};
use softib_device::{limits, shared};

use super::channel::SoftChannel;
use super::context::SoftContext;
use super::controller::SoftController;
use super::cq::SoftCq;
use super::event_queue::SoftEventQueue;
use super::memory::SoftMemory;
use super::pd::SoftPd;
use super::port::SoftPort;
use super::xrc::SoftXrcd;
use crate::{
    AdapterMemory, AsyncEvent, Channel, Context, Controller, ControllerProfile, Cq, DeviceInfo,
    EventQueue, EventQueueKind, Limits, MemoryRequest, Pd, Port, QueueSize, Result, ServiceEntry,
    SharedPages, Xrcd,
};

impl Context for SoftContext {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn handle(&self) -> u32 {
        self.token.0
    }

    fn limits(&self) -> Limits {
        let model = &self.profile.limits;
        Limits {
            pds: model.max_pd,
            mrs: model.max_mr,
            mr_size: model.max_mr_size.min(limits::MAX_MR_SIZE),
            ahs: model.max_ah,
            qps: model.max_qp,
            srqs: model.max_srq,
            cqs: model.max_cq,
            completions: model.max_cqe,
            queue: QueueSize { depth: model.max_qp_wr, sges: model.max_sge },
            inline: model.max_inline_data,
            message_size: model.max_msg_sz,
            read_depth: model.max_qp_rd_atom.min(model.max_qp_init_rd_atom),
            groups: model.max_mcast_grp,
            group_members: model.max_mcast_qp_attach,
            mws: model.max_mw,
            device_memory: model.max_dm_size,
        }
    }

    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn port(&self, number: u8) -> Result<Box<dyn Port>> {
        Ok(SoftPort::boxed(&self.soft, self.attachment()?, self.info.guid, number))
    }

    fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let holding = self.holding()?;
        holding.events.next(&holding.session)
    }

    fn allocate(&self, len: usize) -> Result<SharedPages> {
        Ok(SharedPages { allocation: self.holding()?.session.pages.allocate(len)?, len })
    }

    fn knows(&self, pages: &SharedPages) -> bool {
        self.holding()
            .is_ok_and(|holding| Arc::ptr_eq(&holding.session.arena.data, pages.allocation.part()))
    }

    fn publish_controller(
        self: Arc<Self>,
        profile: &ControllerProfile,
        services: &[ServiceEntry],
    ) -> Result<Box<dyn Controller>> {
        Ok(Box::new(SoftController::publish(self, profile, services)?))
    }

    fn alloc_pd(self: Arc<Self>) -> Result<Arc<dyn Pd>> {
        self.admit(Verb::AllocPd)?;
        let handle = self.call(&AllocPd { context: self.token })?;
        Ok(Arc::new(SoftPd::new(self, handle)))
    }

    fn create_channel(self: Arc<Self>) -> Result<Arc<dyn Channel>> {
        self.admit(Verb::CreateCompChannel)?;
        Ok(Arc::new(SoftChannel::create(self)?))
    }

    fn create_cq(
        self: Arc<Self>,
        entries: u32,
        channel: Option<Arc<dyn Channel>>,
        token: u64,
    ) -> Result<Arc<dyn Cq>> {
        self.admit(Verb::CreateCq)?;
        let channel = channel.map(|channel| self.own(channel)).transpose()?;
        Ok(Arc::new(SoftCq::create(self, entries, channel, token)?))
    }

    fn import_pd(self: Arc<Self>, handle: u32) -> Result<Arc<dyn Pd>> {
        self.profile.require(Features::IMPORT, "importing a domain")?;
        self.call(&Describe {
            context: self.token,
            object: Handle(handle),
            is_pd: true,
            padding: Default::default(),
        })?;
        Ok(Arc::new(SoftPd::new(self, PdHandle(handle))))
    }

    fn clock(&self) -> Result<u64> {
        self.profile.require(Features::DEVICE_CLOCK, "reading the clock").map(|()| shared::clock())
    }

    fn open_memory(self: Arc<Self>, request: MemoryRequest) -> Result<Arc<dyn AdapterMemory>> {
        Ok(Arc::new(SoftMemory::open(self, request)?))
    }

    fn open_xrcd(
        self: Arc<Self>,
        file: Option<BorrowedFd<'_>>,
        create: bool,
        exclusive: bool,
    ) -> Result<Arc<dyn Xrcd>> {
        self.profile.require(Features::XRC, "XRC")?;
        Ok(Arc::new(SoftXrcd::open(self, file, create, exclusive)?))
    }

    fn create_event_queue(
        self: Arc<Self>,
        entries: u32,
        kind: EventQueueKind,
    ) -> Result<Box<dyn EventQueue>> {
        Ok(Box::new(SoftEventQueue::create(self, entries, kind)?))
    }

    fn vendor_call(&self, request: &[u8]) -> Result<Vec<u8>> {
        const LONGEST: u32 = 4096;
        limits::at_most("bytes of trailer", request.len().try_into().unwrap_or(u32::MAX), LONGEST)?;
        let request = Message::request(&VendorCall { context: self.token }).with_trailer(request);
        Ok(self.holding()?.session.connection.send(request)?.trailer)
    }

    fn is_still_open(&self) -> bool {
        self.is_open_in_process()
    }

    fn close(&self) -> Result<()> {
        self.close_once()
    }
}
