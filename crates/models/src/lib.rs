//! The device crate's shared queues, built from the same sources over atomics that loom watches.

mod atomic;
pub mod ordering;
#[path = "../../device/src/shared/mod.rs"]
pub mod shared;

pub use atomic::check;
use softib_device::{Errno, Error, Result, limits, memory, protocol};
