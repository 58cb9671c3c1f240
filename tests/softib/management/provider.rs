//! Management through the provider interface.

use std::sync::Arc;

use softib_provider::soft::Soft;
use softib_provider::*;
use softib_transport::Address;
use softib_wire::mad::gs::{controller_profile, packet, service_entry, unit_info};
use softib_wire::mad::sm::capability;
use softib_wire::mad::{self, MAD_LEN, Mad, Refusal, class, header, method};
use softib_wire::{Lid, Qpn};

use crate::support::{Sandbox, eventually};

/// A device management agent on the first adapter, and the second adapter.
struct Bench {
    port: Arc<dyn MadPort>,
    agent: u32,
    target: Arc<dyn Context>,
    _sandbox: Sandbox,
}

impl Bench {
    fn new() -> Self {
        let sandbox = Sandbox::with_fabric();
        let soft = Soft::new(sandbox.fabric(), false);
        let devices = soft.devices().unwrap();
        let port = soft.port(devices[0].guid, 1).unwrap().open_management().unwrap();
        let agent = port.register(AgentSetup::new(class::DEVICE, 1, 0)).unwrap();
        Self { port, agent, target: soft.open(&devices[1]).unwrap(), _sandbox: sandbox }
    }

    fn target_port(&self) -> PortInfo {
        self.target.port(1).unwrap().info().unwrap()
    }

    fn send(&self, lid: Lid, transaction: u32, attribute: u16, modifier: u32) {
        let mut request = mad::request(class::DEVICE, 1, method::GET, attribute, modifier);
        header::TRANSACTION.set(&mut request, transaction);
        let peer = Correspondent::new(Address { lid, ..Address::default() }, Qpn::GENERAL, 0);
        let envelope = Envelope { timeout_ms: 600_000, ..Envelope::new(self.agent, peer) };
        self.port.send(&envelope, &request).unwrap();
    }

    fn next(&self) -> (Envelope, Mad) {
        let (mut mad, mut received) = ([0; MAD_LEN], None);
        eventually("a datagram comes", || {
            received = self.port.receive(&mut mad).unwrap();
            received.is_some()
        });
        (received.unwrap().0, mad)
    }

    fn get(&self, attribute: u16, modifier: u32) -> Result<Vec<u8>, u64> {
        self.send(self.target_port().lid, 0, attribute, modifier);
        let (_, answer) = self.next();
        match header::STATUS.get(&answer) {
            0 => Ok(packet::DATA.bytes(&answer).to_vec()),
            status => Err(status),
        }
    }

    /// The change id, the number of slots, and the states of the first four.
    fn unit(&self) -> (u8, u8, [u8; 2]) {
        let info = self.get(unit_info::ID, 0).unwrap();
        (info[1], info[2], [info[4], info[5]])
    }

    fn publish(&self, name: &str, services: &[ServiceEntry]) -> Result<Box<dyn Controller>> {
        self.target.clone().publish_controller(&profile(name), services)
    }

    fn is_advertised(&self) -> bool {
        self.target_port().capabilities & capability::DEVICE_MANAGEMENT != 0
    }
}

fn profile(name: &str) -> ControllerProfile {
    let mut profile = [0; controller_profile::LEN];
    controller_profile::NAME.fill(&mut profile, name.as_bytes());
    profile
}

#[test]
fn a_cancelled_request_comes_back_once_and_others_go_on_waiting() {
    let bench = Bench::new();
    let cancel = |id| bench.port.cancel(bench.agent, class::DEVICE, id).map_err(|e| e.errno);
    [1, 2].into_iter().for_each(|id| bench.send(Lid(99), id, unit_info::ID, 0));
    for id in [2, 1] {
        assert_eq!([cancel(id), cancel(id)], [Ok(()), Err(Errno::NOENT)]);
        let (envelope, header) = bench.next();
        assert_eq!(envelope.status as i32, Errno::CANCELED.raw_os_error());
        assert_eq!(header::TRANSACTION.get(&header), u64::from(id));
    }
    bench.get(unit_info::ID, 0).unwrap();
    assert_eq!(cancel(0), Err(Errno::NOENT));
}

#[test]
fn a_published_controller_is_found_with_its_profile_and_services() {
    let bench = Bench::new();
    assert!(bench.unit() == (0, 0, [0xff; 2]) && !bench.is_advertised());
    let services: Vec<ServiceEntry> =
        (1..=6).map(|number| [number; size_of::<ServiceEntry>()]).collect();
    let first = bench.publish("first", &[]).unwrap();
    let second = bench.publish("second", &services).unwrap();
    assert!(bench.unit() == (2, 2, [0x11, 0xff]) && bench.is_advertised());

    let found = bench.get(controller_profile::ID, 2).unwrap();
    assert!(found[64..].starts_with(b"second\0") && found[54] == 6);
    let entries = |first: u32, last: u32| bench.get(service_entry::ID, 2 << 16 | last << 8 | first);
    assert_eq!(entries(0, 3), Ok(services[..4].concat()));
    assert!(entries(4, 5).unwrap().starts_with(&services[4..].concat()));
    for refused in
        [entries(0, 4), entries(5, 6), entries(3, 1), bench.get(controller_profile::ID, 0)]
    {
        assert_eq!(refused, Err(Refusal::Value as u64));
    }

    first.destroy().unwrap();
    assert_eq!(bench.get(controller_profile::ID, 1), Err(0x100));
    second.update(&profile("renamed"), &[]).unwrap();
    assert_eq!(bench.unit(), (4, 2, [0x01, 0xff]));
    assert!(bench.get(controller_profile::ID, 2).unwrap()[64..].starts_with(b"renamed\0"));
}

#[test]
fn controllers_are_limited_and_end_with_their_context() {
    let bench = Bench::new();
    assert_eq!(
        bench.publish("", &[[0; size_of::<ServiceEntry>()]; 256]).err().map(|e| e.errno),
        Some(Errno::INVAL)
    );
    assert_eq!((0..300).map_while(|_| bench.publish("", &[]).ok()).count(), 255);
    assert_eq!(bench.unit().1, 255);
    let port = bench.target.port(1).unwrap();
    bench.target.close().unwrap();
    assert_eq!(port.info().unwrap().capabilities & capability::DEVICE_MANAGEMENT, 0);
}
