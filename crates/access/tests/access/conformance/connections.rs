//! Connections by socket address.

use std::net::SocketAddr;
use std::thread;

use softib_access::*;

use super::Site;
use super::rig::*;
use crate::on_fabric;

fn listen(site: &Site, options: &ListenOptions) -> (Listener, SocketAddr) {
    let listener = site.fabric.listen_with(SocketAddr::new(site.address, 0), options).unwrap();
    let address = listener.address().socket().unwrap();
    (listener, address)
}

/// The client and the server.
fn peers(site: &Site) -> [Peer; 2] {
    let (listener, address) = listen(site, &ListenOptions::default());
    let server = thread::spawn(move || listener.accept().unwrap());
    [site.fabric.connect(address).unwrap(), server.join().unwrap()]
}

#[test]
fn peers_send_and_read_in_both_directions() {
    on_fabric(|site| {
        let [mut first, mut second] = peers(site);
        assert_eq!(first.connection.addresses().1, second.connection.addresses().0);
        for _ in 0..2 {
            assert_eq!(first.queue_pair.attributes().unwrap().min_rnr_timer, 4);
            let region = first.domain.expose(5000, RemoteAccess::READ).unwrap();
            region.copy_in(0, &pattern(5000)).unwrap();
            second.queue_pair.receive(0, second.domain.allocate(20).unwrap()).unwrap();
            first.queue_pair.send(0, &region.remote().to_bytes()).unwrap();
            first.soon().outcome.unwrap();

            let remote = RemoteMemory::from_bytes(&second.soon().into_buffer().unwrap()).unwrap();
            let read = Request::read(second.domain.allocate(5000).unwrap(), remote);
            second.queue_pair.post(read).unwrap();
            assert_eq!(second.soon().into_buffer().unwrap()[..], pattern(5000));
            std::mem::swap(&mut first, &mut second);
        }
    });
}

#[test]
fn a_peer_that_goes_flushes_the_others_requests_and_then_ends_its_waits() {
    on_fabric(|site| {
        let [client, mut server] = peers(site);
        server.queue_pair.receive(4, server.domain.allocate(8).unwrap()).unwrap();
        drop(client);
        let flushed = server.soon();
        assert_eq!((flushed.id, flushed.outcome), (4, Err(RequestError::Flushed)));
        refused(server.outcome(), ErrorKind::Disconnected, "has ended");
    });
}

#[test]
fn a_disconnect_is_requested_and_then_answered() {
    on_fabric(|site| {
        let [client, server] = peers(site);
        client.connection.disconnect(&[]).unwrap();
        assert_eq!(server.connection.soon().kind, ConnectionEventKind::DisconnectRequested);
        server.connection.disconnect(&[]).unwrap();
        assert_eq!(client.connection.soon().kind, ConnectionEventKind::Disconnected);
        for peer in [client, server] {
            assert_eq!(peer.queue_pair.attributes().unwrap().state, State::Error);
        }
    });
}

#[test]
fn private_data_and_read_depths_reach_the_other_end() {
    on_fabric(|site| {
        let (listener, address) = listen(site, &ListenOptions::default());
        let server = thread::spawn(move || {
            let request = listener.soon();
            assert_eq!(request.data(), pattern(56));
            let options = ConnectOptions::default().data(pattern(196));
            request.establish(&QueuePairOptions::default(), &options).unwrap().soon()
        });
        let options = ConnectOptions::default()
            .data(pattern(56))
            .initiator_depth(Some(2))
            .responder_depth(Some(4));
        let connection = site.fabric.resolve(address, &RouteOptions::default()).unwrap();
        let client = connection.establish(&QueuePairOptions::default(), &options).unwrap().soon();
        assert_eq!(client.connection.data(), pattern(196));

        let depths = [client, server.join().unwrap()]
            .map(|peer| peer.queue_pair.attributes().unwrap())
            .map(|found| (found.initiator_depth, found.responder_depth));
        assert_eq!(depths, [(2, 4), (4, 2)]);
    });
}

#[test]
fn a_rejection_says_why() {
    on_fabric(|site| {
        let (listener, address) = listen(site, &ListenOptions::default());
        thread::scope(|scope| {
            let client = scope.spawn(|| site.fabric.connect(address).unwrap_err());
            listener.soon().reject(Connection::CONSUMER_REASON, &[], b"not now").unwrap();
            let error = client.join().unwrap();
            assert_eq!(error.kind(), ErrorKind::Refused);
            assert!(error.rejection().unwrap().data.starts_with(b"not now\0"));
        });
        refused(site.fabric.listen(address), ErrorKind::Busy, "");
        drop(listener);
        refused(site.fabric.connect(address), ErrorKind::Refused, "nothing is listening");
    });
}

#[test]
fn a_lookup_finds_a_datagram_service() {
    on_fabric(|site| {
        let transport = Transport::Datagram;
        let (listener, address) = listen(site, &ListenOptions::default().transport(transport));
        let lookup =
            site.fabric.resolve(address, &RouteOptions::default().transport(transport)).unwrap();
        assert_eq!(lookup.soon().kind, ConnectionEventKind::RouteResolved);
        lookup.request(&ConnectOptions::default().data(b"who".into())).unwrap();

        let question = listener.soon();
        assert!(question.data().starts_with(b"who\0"));
        let mut server = End::open(&question.device().unwrap(), &for_datagrams());
        server.receive(0, 64);
        question.attach(&server.queue_pair).unwrap();
        question.accept(&ConnectOptions::default().data(b"me".into())).unwrap();

        let answer = lookup.soon();
        assert!(
            answer.kind == ConnectionEventKind::Established && answer.data.starts_with(b"me\0")
        );
        let mut client = End::open(&lookup.device().unwrap(), &for_datagrams());
        let vector = client.domain.create_address_vector(lookup.destination()).unwrap();
        client.run(Request::send(b"found").to(&vector)).outcome.unwrap();
        assert_eq!(&server.completions.soon().into_buffer().unwrap()[..], b"found");
    });
}
