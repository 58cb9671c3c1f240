//! libibverbs.

pub mod abi;
mod addresses;
mod buffers;
pub mod completions;
pub mod devices;
mod events;
pub mod memory;
mod names;
mod posting;
mod queries;
pub mod queue_pairs;
pub mod shared_receives;
mod work_builder;
