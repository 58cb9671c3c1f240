//! What a fabric is made of: adapters, switches, routers, links and partitions.
//!
//! A [`Topology`] comes from a preset, a TOML file, `ibnetdiscover` output or an ibsim net file.
//!
//! **Internal to softib:** any release may change this crate. Use `softib-access`.

#![forbid(unsafe_code)]

mod builder;
mod error;
mod load;
mod lookup;
mod model;
mod preset;
mod rate;

pub use error::Error;
pub use model::{Link, Node, NodeKind, Partition, Port, PortRef, Topology};
pub use rate::{Speed, Width};

/// The number of unicast LIDs, which is also the highest one.
pub const MAX_LIDS: usize = 0xbfff;
/// The highest port number.
pub const MAX_PORTS: u8 = 254;
/// The size of a NodeDescription attribute.
pub const MAX_DESCRIPTION_BYTES: usize = 64;
/// A locally administered identifier, which also begins every GUID that is made up.
pub const VENDOR_ID: u32 = 0x02_5349;
