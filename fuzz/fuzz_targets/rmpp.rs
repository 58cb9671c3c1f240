//! No segments or acknowledgements upset either end of a multi-packet transfer.

#![no_main]

mod datagrams;
#[expect(dead_code, reason = "it serves two targets")]
#[path = "../../crates/transport/tests/mutated/management.rs"]
mod management;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut transfers = management::Transfers::start();
    datagrams::split(bytes).for_each(|(mad, _)| transfers.take(&mad));
});
