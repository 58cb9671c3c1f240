//! The provider interface.
//!
//! Objects are destroyed by a call, which can fail, and not by being dropped. None may be used
//! after that. A `token` is the caller's own name for an object, and comes back in its events.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use softib_transport::{Access, Address, AttributeMask, Attributes, Completion, Segment, SendWork};
use softib_wire::{Gid, Guid, Lid, Pkey, Qpn, Service};

use crate::cm::CmChannel;
use crate::{
    Controller, ControllerProfile, DeviceInfo, EventKind, Extent, MadPort, PortInfo, QueueSize,
    Result, ServiceEntry, SharedPages,
};

pub trait Provider: Send + Sync {
    fn devices(&self) -> Result<Vec<DeviceInfo>>;
    fn open(&self, device: &DeviceInfo) -> Result<Arc<dyn Context>>;
    fn create_cm_channel(&self) -> Result<Arc<dyn CmChannel>>;
    fn port(&self, device: Guid, number: u8) -> Result<Box<dyn Port>>;
}

/// Whether the port exists shows when it is asked something.
pub trait Port: Send + Sync {
    fn info(&self) -> Result<PortInfo>;
    fn gids(&self) -> Result<Vec<Gid>>;
    fn pkeys(&self) -> Result<Vec<Pkey>>;
    fn open_management(&self) -> Result<Arc<dyn MadPort>>;
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub domains: u32,
    pub regions: u32,
    pub region_size: u64,
    pub address_handles: u32,
    pub queue_pairs: u32,
    pub shared_receive_queues: u32,
    pub completion_queues: u32,
    pub completions: u32,
    pub queue: QueueSize,
    pub message_size: u32,
    pub read_depth: u8,
    pub groups: u32,
    pub group_members: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    pub kind: EventKind,
    pub subtype: u8,
    /// Of the object concerned, or the number of the port. Zero for an event of the whole device.
    pub token: u64,
}

pub trait Context: Send + Sync {
    fn info(&self) -> &DeviceInfo;
    fn limits(&self) -> Limits;
    fn port(&self, number: u8) -> Result<Box<dyn Port>>;
    /// Readable while [`Context::next_event`] has something to say.
    fn event_descriptor(&self) -> BorrowedFd<'_>;
    /// Never blocks.
    fn next_event(&self) -> Result<Option<AsyncEvent>>;

    /// Zeroed memory that peers reach at full speed once it is registered.
    fn allocate(&self, len: usize) -> Result<SharedPages>;
    /// Whether the pages may be among a registration's extents. Those of another fabric may not.
    fn knows(&self, pages: &SharedPages) -> bool;
    fn publish_controller(
        self: Arc<Self>,
        profile: &ControllerProfile,
        services: &[ServiceEntry],
    ) -> Result<Box<dyn Controller>>;
    fn create_domain(self: Arc<Self>) -> Result<Arc<dyn Domain>>;
    fn create_channel(self: Arc<Self>) -> Result<Arc<dyn Channel>>;
    fn create_completion_queue(
        self: Arc<Self>,
        entries: u32,
        channel: Option<Arc<dyn Channel>>,
        token: u64,
    ) -> Result<Arc<dyn CompletionQueue>>;

    /// Destroys whatever objects remain.
    fn close(&self) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub struct Registration<'a> {
    pub address: u64,
    pub length: u64,
    pub iova: u64,
    pub access: Access,
    /// Every part of the range that lies in [`SharedPages`], in order of address.
    pub extents: &'a [Extent],
}

pub struct QueuePairSetup {
    pub service: Service,
    pub send_completions: Arc<dyn CompletionQueue>,
    pub receive_completions: Arc<dyn CompletionQueue>,
    pub shared_receives: Option<Arc<dyn SharedReceiveQueue>>,
    pub capacity: Capacity,
    pub signal_all: bool,
    pub token: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub send: QueueSize,
    pub receive: QueueSize,
    pub inline: u32,
}

pub trait Domain: Send + Sync {
    fn handle(&self) -> u32;

    /// # Safety
    ///
    /// Until the region is revoked or destroyed, the adapter may read the range at any time, and
    /// write it if `access` allows. The pages behind the extents must live that long too.
    unsafe fn register(&self, registration: Registration<'_>) -> Result<Box<dyn Region>>;

    fn create_address_handle(self: Arc<Self>, address: &Address) -> Result<Box<dyn AddressHandle>>;
    fn create_shared_receive_queue(
        &self,
        size: QueueSize,
        token: u64,
    ) -> Result<Arc<dyn SharedReceiveQueue>>;
    fn create_queue_pair(&self, setup: QueuePairSetup) -> Result<Arc<dyn QueuePair>>;
    fn destroy(&self) -> Result<()>;
}

pub trait Region: Send + Sync {
    fn handle(&self) -> u32;
    fn local_key(&self) -> u32;
    fn remote_key(&self) -> u32;
    /// Makes the keys invalid. When it returns, nothing touches the memory again.
    fn revoke(&self) -> Result<()>;
    /// Revokes it too.
    fn destroy(&self) -> Result<()>;
}

/// This one object is destroyed by being dropped, since that cannot fail.
pub trait AddressHandle: Send + Sync {
    fn address(&self) -> &Address;
}

/// The events that were handed out for an object before it was destroyed. No more will be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reported {
    pub async_events: u32,
    pub completion_events: u32,
}

pub trait Channel: Any + Send + Sync {
    /// Readable while [`Channel::next_event`] has something to say.
    fn descriptor(&self) -> BorrowedFd<'_>;
    /// The token of a completion queue that has raised an event. Never blocks.
    fn next_event(&self) -> Result<Option<u64>>;
    fn destroy(&self) -> Result<()>;
}

pub trait CompletionQueue: Any + Send + Sync {
    fn handle(&self) -> u32;
    fn capacity(&self) -> u32;
    /// Hands at most `most` completions to `sink`, which must not use this queue, and counts them.
    fn poll(&self, most: usize, sink: &mut dyn FnMut(&Completion)) -> Result<usize>;
    fn arm(&self, solicited_only: bool);
    fn destroy(&self) -> Result<Reported>;
}

pub trait SharedReceiveQueue: Any + Send + Sync {
    fn handle(&self) -> u32;
    fn size(&self) -> QueueSize;
    fn post(&self, id: u64, segments: &[Segment]) -> Result<()>;
    /// Zero once the event has been raised.
    fn limit(&self) -> u32;
    fn set_limit(&self, limit: u32) -> Result<()>;
    fn destroy(&self) -> Result<Reported>;
}

#[derive(Clone, Copy, Debug)]
pub struct Posting<'a> {
    pub work: &'a SendWork,
    pub segments: &'a [Segment],
}

pub trait QueuePair: Send + Sync {
    fn handle(&self) -> u32;
    fn number(&self) -> Qpn;
    fn capacity(&self) -> Capacity;
    fn modify(&self, attributes: &Attributes, mask: AttributeMask) -> Result<()>;
    fn query(&self) -> Result<Attributes>;
    fn set_attached(&self, group: Gid, lid: Lid, attached: bool) -> Result<()>;

    /// Posts all of the requests or none.
    ///
    /// # Safety
    ///
    /// The segments of an inline request are plain addresses, and must be readable.
    unsafe fn post_sends(&self, requests: &[Posting<'_>]) -> Result<()>;

    fn post_receive(&self, id: u64, segments: &[Segment]) -> Result<()>;
    fn destroy(&self) -> Result<Reported>;
}
