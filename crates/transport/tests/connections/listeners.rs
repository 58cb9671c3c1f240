//! Which listener gets a request.

use softib_transport::cm::*;
use softib_wire::mad::cm::{lookup_status, reason};
use softib_wire::{Lid, Pkey, Service};

use crate::network::*;

const UNHEARD: Happening = Happening::Rejected { reason: reason::NO_LISTENER };

fn comparing(token: u32, offset: usize, bytes: &[u8]) -> Listener {
    Listener { pattern: Pattern::of(offset, bytes).unwrap(), ..listener(token) }
}

#[test]
fn listeners_share_a_service_by_comparing_private_data() {
    let mut net = Network::new();
    net.ends[B].listen(SERVICE, comparing(1, 2, b"red")).unwrap();
    net.ends[B].listen(SERVICE, comparing(2, 2, b"tan")).unwrap();
    for (number, data, token) in [(2, b"..tan", 2), (3, b"!!red", 1)] {
        net.connect(A, request(A, number, data));
        net.expect(B, Happening::Request { listener: Some(token) });
    }
    net.connect(A, request(A, 4, b"red.."));
    net.expect(A, UNHEARD);

    net.ends[B].stop_listening(SERVICE, 1);
    net.connect(A, request(A, 5, b"..red"));
    net.expect(A, UNHEARD);
}

#[test]
fn a_listener_that_could_get_another_s_requests_is_refused() {
    let mut manager = Manager::default();
    manager.listen(SERVICE, comparing(1, 2, b"red")).unwrap();
    for rival in [listener(2), comparing(2, 2, b"re"), comparing(2, 10, b"tan")] {
        assert_eq!(manager.listen(SERVICE, rival), Err(Error::Taken));
    }
    manager.stop_listening(SERVICE, 1);
    assert!(manager.is_empty());
    assert!(Pattern::of(91, b"x").is_some() && Pattern::of(91, b"xy").is_none());
}

#[test]
fn a_listener_is_narrowed_by_adapter_port_lid_and_partition() {
    let narrowed = |adapter, port, lid, pkey| Listener {
        adapters: Some(vec![guid(adapter)]),
        port: Some(port),
        lid: Some(lid),
        pkey: Some(Pkey(pkey)),
        ..listener(1)
    };
    let (mut net, lid) = (Network::new(), path(B, 1).source_lid);
    for other in [
        narrowed(A, 1, lid, 0xffff),
        narrowed(B, 2, lid, 0xffff),
        narrowed(B, 1, Lid(99), 0xffff),
        narrowed(B, 1, lid, 0x8001),
    ] {
        net.ends[B].listen(SERVICE, Listener { token: 2, ..other }).unwrap();
        net.connect(A, request(A, 2, &[]));
        net.expect(A, UNHEARD);
    }
    net.ends[B].listen(SERVICE, narrowed(B, 1, lid, 0x7fff)).unwrap();
    net.requested(request(A, 2, &[]));
}

#[test]
fn a_lookup_is_not_for_a_listener_of_connections() {
    let mut net = Network::new();
    net.ends[B].listen(SERVICE, Listener { lookups: Some(false), ..listener(1) }).unwrap();
    let terms = Terms { service: Service::Ud, ..terms(0) };
    net.connect(A, Request { terms, ..request(A, 0, &[]) });
    net.expect(A, Happening::LookupReply { status: lookup_status::NO_LISTENER });
}

#[test]
fn a_request_is_handed_off_until_it_is_answered() {
    let mut net = Network::listening();
    net.ends[B].listen(7, comparing(2, 0, b"red")).unwrap();
    net.ends[B].listen(8, comparing(3, 0, b"tan")).unwrap();
    let [_, b] = net.requested(request(A, 2, b"red"));
    assert_eq!([8, 9].map(|to| net.ends[B].hand_off(b, to)), [Err(Error::NoListener); 2]);
    net.ends[B].hand_off(b, 7).unwrap();
    let again = net.expect(B, Happening::Request { listener: Some(2) });
    assert!(again.id == b && again.data.starts_with(b"red"));

    net.accept(b, terms(3), &[]).unwrap();
    net.expect(A, Happening::Reply);
    assert_eq!(net.ends[B].hand_off(b, 7), Err(Error::State(State::ReplySent)));
}

#[test]
fn a_request_that_is_ignored_comes_again() {
    let mut net = Network::listening();
    let [_, b] = net.requested(request(A, 2, &[]));
    net.ends[B].ignore(b);
    net.run_for(std::time::Duration::from_secs(5));
    net.expect(B, Happening::Request { listener: Some(1) });
}
