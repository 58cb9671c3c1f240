//! InfiniBand verbs as a safe API.
//!
//! A [`Buffer`] moves into a request and comes back with its [`Completion`], so it cannot be
//! touched while the adapter is using it. Memory that peers may reach at any time is
//! [`ExposedMemory`], which is only ever copied to and from. Objects keep alive what they need,
//! and may be dropped in any order.
//!
//! ```
//! use softib_access::QueuePairOptions;
//!
//! # let fabric = softib_testing::PrivateFabric::start()?;
//! // Outside a test: `let fabric = softib_access::Fabric::current();`
//! let adapter = fabric.devices()?[0].open()?;
//! let (domain, completions) = (adapter.create_domain()?, adapter.create_completion_queue(16)?);
//!
//! // Two programs would exchange their endpoints' bytes by other means, such as TCP.
//! let a = domain.prepare_queue_pair(&completions, &QueuePairOptions::default())?;
//! let b = domain.prepare_queue_pair(&completions, &QueuePairOptions::default())?;
//! let (a_endpoint, b_endpoint) = (a.endpoint(), b.endpoint());
//! let (mut a, mut b) = (a.connect(&b_endpoint)?, b.connect(&a_endpoint)?);
//!
//! b.receive(1, domain.allocate(64)?)?;
//! let mut message = domain.allocate(5)?;
//! message.copy_from_slice(b"hello");
//! a.send(2, message)?;
//!
//! let received = loop {
//!     match completions.poll()? {
//!         Some(completion) if completion.id == 1 => break completion,
//!         _ => {}
//!     }
//! };
//! received.outcome?;
//! assert_eq!(&received.buffer[..], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

mod adapter;
mod completion;
mod error;
mod memory;
mod queue_pair;

pub use adapter::{Adapter, Device, Domain, Fabric};
pub use completion::{Completion, CompletionQueue, RequestError};
pub use error::{Error, ErrorKind, PostError, Result};
pub use memory::{Buffer, ExposedMemory, RemoteAccess, RemoteMemory};
pub use queue_pair::{Endpoint, PreparedQueuePair, QueuePair, QueuePairOptions};
