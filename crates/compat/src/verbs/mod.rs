//! libibverbs.

mod abi;
mod addresses;
mod completions;
mod devices;
mod events;
mod memory;
mod names;
mod posting;
mod queries;
mod queue_pairs;
mod shared_receives;
mod work_builder;
