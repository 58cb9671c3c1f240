//! No messages upset the connection manager, or leave anything in it for good.

#![no_main]

mod datagrams;
#[expect(dead_code, reason = "it serves two targets")]
#[path = "../../crates/transport/tests/mutated/management.rs"]
mod management;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut connections = management::Connections::start();
    datagrams::split(bytes).for_each(|(mad, choice)| connections.take(mad, choice));
    connections.finish();
});
