//! What the tests of softib's own abilities share.

use std::time::{Duration, Instant};

use softib_access::management::Mad;
use softib_access::*;
pub use softib_testing::PrivateFabric;

pub use crate::conformance::rig::*;

pub trait Selectively: Patiently {
    /// Passes over the items that are not wanted.
    #[track_caller]
    fn until(&self, wanted: impl Fn(&Self::Item) -> bool) -> Self::Item {
        loop {
            let item = self.soon();
            if wanted(&item) {
                return item;
            }
        }
    }
}

impl<S: Source> Selectively for S {}

pub fn fabric() -> PrivateFabric {
    PrivateFabric::start().unwrap()
}

/// Two hosts, each with port 1 on one switch and port 2 on another.
pub fn two_rails() -> PrivateFabric {
    let text = r#"
        switch = [{ name = "left" }, { name = "right" }]
        link = [{ from = "left", to = "right" }]
        adapter = [
            { host = "near", links = ["left", "right"] },
            { host = "far", links = ["left", "right"] },
        ]
        partition = [{ name = "blue", pkey = 0x10, full = ["all"] }]
    "#;
    PrivateFabric::builder().topology_text(text).start().unwrap()
}

pub fn ports<const N: usize>(fabric: &Fabric) -> [Port; N] {
    fabric.ports().unwrap().try_into().unwrap()
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Makes an event happen by softib's vendor call.
pub fn inject(adapter: &Adapter, kind: EventKind, subject: u32) {
    adapter.vendor_call(&[subject.to_ne_bytes(), [kind.bit(), 0, 0, 0]].concat()).unwrap();
}

/// Where a subnet management packet has its attribute.
pub const SMP_DATA: usize = 64;

/// Reads a port's PortInfo attribute, has `change` edit it, and writes it back.
pub fn set_port_info(port: &Port, change: impl FnOnce(&mut [u8])) {
    let request = |method| Mad::request(1, 1, method, 0x15, port.number().into());
    let mut set = request(2);
    set[SMP_DATA..].copy_from_slice(&port.local_mad(&request(1)).unwrap()[SMP_DATA..]);
    let info = &mut set[SMP_DATA..];
    // Zeros leave the state and the physical state as they are.
    (info[32], info[33]) = (info[32] & 0xf0, 0);
    change(info);
    assert_eq!(port.local_mad(&set).unwrap().status(), 0);
}

pub fn set_link(port: &Port, is_up: bool) {
    const POLLING: u8 = 2;
    const DISABLED: u8 = 3;
    set_port_info(port, |info| info[33] = if is_up { POLLING } else { DISABLED } << 4);
}
