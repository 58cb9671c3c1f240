//! An open device.

use std::any::Any;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock, Weak};

use softib_device::protocol::Name;
use softib_device::shared::{Allocator, Arena};
use softib_wire::{Guid, LinkLayer};

use super::abi::{ibv_context, ibv_context_ops, ibv_cq, ibv_qp, ibv_srq};
use super::cq::{SystemChannel, SystemCq};
use super::library::{Object, Verbs, check, check_ready, set_nonblocking};
use super::pd::SystemPd;
use super::port::{SystemPort, query_port};
use crate::abi::verbs::{EVENTS, PORT_EVENTS, Subject, ibv_async_event, ibv_device_attr};
use crate::{
    AsyncEvent, Channel, Context, Controller, ControllerProfile, Cq, DeviceInfo, Error, Limits, Pd,
    Port, QueueSize, Raw, Result, ServiceEntry, SharedPages,
};

/// The device is closed when this is dropped, which is after the last of its objects.
pub(super) struct Opened {
    pub verbs: &'static Verbs,
    pub pointer: *mut ibv_context,
}

// SAFETY: a context may be used from any thread, and from several at once.
unsafe impl Send for Opened {}
// SAFETY: as for `Send`.
unsafe impl Sync for Opened {}

impl Opened {
    #[inline]
    pub fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the table does not change while the context is open.
        unsafe { &(*self.pointer).ops }
    }

    fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open for as long as the context does.
        unsafe { BorrowedFd::borrow_raw((*self.pointer).async_fd) }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the context.
        unsafe { (self.verbs.ibv_close_device)(self.pointer) };
    }
}

pub(super) struct SystemContext {
    pub device: Opened,
    info: DeviceInfo,
    limits: Limits,
    itself: Weak<Self>,
}

/// Downcasts an object of the provider interface to this provider's own type.
pub(super) fn own<T: Any + Send + Sync>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>> {
    object.downcast().map_err(|_| foreign())
}

pub(super) fn foreign() -> Error {
    Error::invalid("the object belongs to another context")
}

fn limits(found: &ibv_device_attr, message_size: u32) -> Limits {
    Limits {
        pds: found.max_pd,
        mrs: found.max_mr,
        mr_size: found.max_mr_size,
        ahs: found.max_ah,
        qps: found.max_qp,
        srqs: found.max_srq,
        cqs: found.max_cq,
        completions: found.max_cqe,
        queue: QueueSize { depth: found.max_qp_wr, sges: found.max_sge },
        inline: 0,
        message_size,
        read_depth: found
            .max_qp_rd_atom
            .min(found.max_qp_init_rd_atom)
            .try_into()
            .unwrap_or(u8::MAX),
        groups: found.max_mcast_grp,
        group_members: found.max_mcast_qp_attach,
        mws: found.max_mw,
        device_memory: 0,
    }
}

impl SystemContext {
    /// # Safety
    ///
    /// `device` must be from a list of devices that has not been freed.
    pub unsafe fn open(device: *mut c_void, name: &str, index: u32) -> Result<Arc<Self>> {
        const ETHERNET: u8 = 2;
        let verbs = Verbs::load()?;
        // SAFETY: the caller vouches for the device. Zeros are valid attributes.
        let (device, found) = unsafe {
            let device = Object::new("context", (verbs.ibv_open_device)(device))?
                .with(|pointer| Ok(Opened { verbs, pointer }))?;
            let mut found: ibv_device_attr = std::mem::zeroed();
            check("query the adapter", (verbs.ibv_query_device)(device.pointer, &mut found))?;
            (device, found)
        };
        set_nonblocking(device.event_descriptor())?;
        let port = query_port(&device, 1)?;
        let info = DeviceInfo {
            guid: Guid(u64::from_be(found.node_guid)),
            system_guid: Guid(u64::from_be(found.sys_image_guid)),
            name: Name::new(name),
            vendor: found.vendor_id,
            part: found.vendor_part_id,
            index,
            pci: Default::default(),
            interface: 0,
            numa: -1,
            is_virtual: false,
            has_interface_per_port: false,
            gid_table_len: port.gid_tbl_len.min(256) as u16,
            pkey_table_len: port.pkey_tbl_len,
            ports: found.phys_port_cnt,
            link_layer: if port.link_layer == ETHERNET {
                LinkLayer::Ethernet
            } else {
                LinkLayer::InfiniBand
            },
            origin_port: 0,
            padding: Default::default(),
        };
        Ok(Arc::new_cyclic(|itself| Self {
            device,
            info,
            limits: limits(&found, port.max_msg_sz),
            itself: itself.clone(),
        }))
    }

    /// # Safety
    ///
    /// The event must not have been acknowledged, which is what keeps its object alive.
    unsafe fn translate(event: &ibv_async_event) -> Option<AsyncEvent> {
        if let Some((port, _)) = PORT_EVENTS.iter().find(|(_, value)| *value == event.event_type) {
            let (kind, subtype) = port.code();
            // Only the bytes of a C `int` have been written, into a structure of zeros.
            let number = i32::from_ne_bytes(*event.element.to_ne_bytes().first_chunk()?);
            return Some(AsyncEvent { kind, subtype, token: number as u64 });
        }
        let &(kind, _, subject) = EVENTS.iter().find(|(_, value, _)| *value == event.event_type)?;
        // SAFETY: the event's type says what its element points at.
        let token = unsafe {
            match subject {
                Subject::Device => 0,
                Subject::CompletionQueue => (*(event.element as *const ibv_cq)).cq_context,
                Subject::QueuePair => (*(event.element as *const ibv_qp)).qp_context,
                Subject::SharedReceiveQueue => (*(event.element as *const ibv_srq)).srq_context,
            }
        };
        Some(AsyncEvent { kind, subtype: 0, token })
    }
}

impl Context for SystemContext {
    fn raw(&self) -> Option<Raw> {
        Raw::new(self.device.pointer.cast())
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn handle(&self) -> u32 {
        0
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn port(&self, number: u8) -> Result<Box<dyn Port>> {
        Ok(Box::new(SystemPort {
            context: self.itself.upgrade().ok_or_else(|| Error::closed("adapter"))?,
            number,
        }))
    }

    fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.device.event_descriptor()
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let Opened { verbs, pointer } = self.device;
        loop {
            let mut event = ibv_async_event { element: 0, event_type: 0 };
            // SAFETY: the usual rules, and the event is acknowledged only after it has been read.
            unsafe {
                if !check_ready("read an event", (verbs.ibv_get_async_event)(pointer, &mut event))?
                {
                    return Ok(None);
                }
                let known = Self::translate(&event);
                (verbs.ibv_ack_async_event)(&mut event);
                if known.is_some() {
                    return Ok(known);
                }
            }
        }
    }

    fn allocate(&self, len: usize) -> Result<SharedPages> {
        static PAGES: OnceLock<Result<Arc<Allocator>>> = OnceLock::new();
        let pages = PAGES
            .get_or_init(|| Ok(Allocator::new(Arena::create_with_buffers()?.data)))
            .as_ref()
            .map_err(Error::clone)?;
        Ok(SharedPages { allocation: pages.allocate(len)?, len })
    }

    fn knows(&self, _: &SharedPages) -> bool {
        true
    }

    fn publish_controller(
        self: Arc<Self>,
        _: &ControllerProfile,
        _: &[ServiceEntry],
    ) -> Result<Box<dyn Controller>> {
        Err(Error::unsupported("publishing an I/O controller"))
    }

    fn alloc_pd(self: Arc<Self>) -> Result<Arc<dyn Pd>> {
        Ok(SystemPd::create(self)?)
    }

    fn create_channel(self: Arc<Self>) -> Result<Arc<dyn Channel>> {
        Ok(Arc::new(SystemChannel::create(self)?))
    }

    fn create_cq(
        self: Arc<Self>,
        entries: u32,
        channel: Option<Arc<dyn Channel>>,
        token: u64,
    ) -> Result<Arc<dyn Cq>> {
        let channel = channel.map(|channel| own(channel)).transpose()?;
        Ok(Arc::new(SystemCq::create(self, entries, channel, token)?))
    }

    fn close(&self) -> Result<()> {
        Ok(())
    }
}
