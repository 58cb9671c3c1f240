//! Any bytes give a valid topology, or an error that is one printable line.

#![no_main]

#[path = "../../crates/topology/tests/topology/invariants.rs"]
mod invariants;

use softib_topology::Topology;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Topology::parse(bytes) {
        Ok(topology) => invariants::check(&topology),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
});
