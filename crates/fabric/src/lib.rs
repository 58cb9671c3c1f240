//! The fabric daemon: it plays the adapters, their kernel driver, and the network between them.
//!
//! It is one thread that sleeps when idle and never blocks on a client. Commands and shared queues
//! are treated as bad input.
//!
//! **Internal to softib:** any release may change this crate. Use `softib-access`.

#![deny(unsafe_code)]

mod adapter;
mod server;
pub mod status;
mod subnet;

pub use server::{Daemon, Ending};

/// What is fixed when a fabric starts.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Grant no program the direct path.
    pub packets_only: bool,
}
