//! Management: datagrams and their services, the subnet administrator, I/O controllers, and plug and play.
//!
//! All of it starts from a [`Port`](crate::Port), but for [`Fabric::watch`](crate::Fabric::watch). On
//! real adapters it needs the right to open `/dev/infiniband/umad*`.

mod controller;
mod mad;
mod own_queue_pair;
mod queries;
mod records;
mod registrations;
mod service;
mod survey;
mod watcher;

pub use controller::IoController;
pub use mad::{Mad, MadPool};
pub use queries::{Answer, PendingQuery, Query};
pub use records::{
    ControllerProfile, MemberRecord, NodeKind, NodeRecord, Notice, PathRecord, PortRecord, Record,
    ServiceEntry, ServiceRecord,
};
pub(crate) use registrations::Memberships;
pub use registrations::{JoinOptions, Membership, NoticeFilter, ServiceRegistration, Subscription};
pub use service::{
    MadEvent, MadQueuePair, MadSend, MadService, MadServiceOptions, MadTarget, Segmenting, Special,
};
pub use watcher::{WatchEvent, WatchEventKind, Watched, Watcher};
