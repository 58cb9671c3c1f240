//! The API as a program with no `unsafe` uses it, each test on a private fabric.

#![forbid(unsafe_code)]

mod administration;
#[cfg(feature = "tokio")]
mod awaiting;
mod conformance;
mod datagram_services;
mod events;
mod fabrics;
mod fast_regions;
mod faults;
mod handshakes;
mod lifetimes;
mod memory;
mod migration;
mod names;
mod queues;
mod support;
mod watching;

use softib_testing::PrivateFabric;

/// Runs a case of the conformance suite on the soft provider, once on each of its paths.
fn on_fabric(case: fn(&conformance::Site)) {
    for builder in [PrivateFabric::builder(), PrivateFabric::builder().packets_only()] {
        let private = builder.start().unwrap();
        let address = private.address(&private.ports().unwrap()[1]).unwrap();
        case(&conformance::Site { fabric: private.clone(), address });
    }
}
