//! The verbs as a set of traits, and their providers: for a softib fabric, and for real adapters.
//!
//! The C libraries and the safe Rust API are both written against these traits. Nothing here
//! starts a thread or installs a signal handler.
//!
//! **Internal to softib:** any release may change this crate. Use `softib-access`.

pub mod abi;
pub mod cm;
pub mod explain;
mod extensions;
mod interface;
mod management;
mod pages;
mod process;
pub mod soft;
mod spin;
#[cfg(feature = "system")]
pub mod system;

pub use extensions::*;
pub use interface::*;
pub use management::*;
pub use pages::SharedPages;
pub use process::{ForkLocal, Uncancellable, lock};
pub use softib_device::memory::Extent;
pub use softib_device::protocol::{
    AgentSetup, ControllerProfile, Correspondent, DeviceInfo, Envelope, EventQueueKind, PortInfo,
    PortState, QueueSize, RegionFlags, ServiceEntry, VendorRequest, WindowKind, file_of,
};
pub use softib_device::shared::{Arming, EventKind, EventMask, PortEvent, QueuedEvent};
pub use softib_device::{Errno, Error, Result};
