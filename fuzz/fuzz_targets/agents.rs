//! No management datagrams stop a daemon. Each input has a fabric of its own, which it may wreck.

#![no_main]

mod datagrams;

use softib_device::protocol::{AgentSetup, Correspondent, Envelope};
use softib_provider::Provider;
use softib_provider::soft::Soft;
use softib_testing::PrivateFabric;
use softib_transport::Address;
use softib_wire::mad::{class, header};
use softib_wire::{Lid, Qpn};

/// With their versions.
const CLASSES: [(u8, u8); 6] = [
    (class::SUBNET, 1),
    (class::DIRECTED, 1),
    (class::ADMINISTRATION, 2),
    (class::PERFORMANCE, 1),
    (class::DEVICE, 1),
    (class::CONNECTION, 2),
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let fabric = PrivateFabric::start().unwrap();
    let soft = Soft::new(fabric.folder().into(), false);
    let adapter = soft.devices().unwrap()[0].guid;
    let port = soft.port(adapter, 1).unwrap().open_management().unwrap();
    let agents = CLASSES.map(|(class, version)| {
        port.register(AgentSetup { rmpp: false, ..AgentSetup::new(class, version, 0) }).unwrap()
    });
    for (mut mad, choice) in datagrams::split(bytes) {
        let index = usize::from(choice >> 2) % CLASSES.len();
        let (class, version) = CLASSES[index];
        header::BASE_VERSION.set(&mut mad, 1u8);
        header::CLASS.set(&mut mad, class);
        header::CLASS_VERSION.set(&mut mad, version);
        let lid = if choice & 3 == 0 { Lid::PERMISSIVE } else { Lid((choice & 3).into()) };
        let queue_pair = if class::is_subnet(class) { Qpn::SUBNET } else { Qpn::GENERAL };
        let peer = Correspondent::new(Address { lid, ..Address::default() }, queue_pair, 0);
        // It may be refused. The daemon has taken it by the time that it has answered a command.
        let _ = port.send(&Envelope::new(agents[index], peer), &mad);
        soft.devices().unwrap();
    }
});
