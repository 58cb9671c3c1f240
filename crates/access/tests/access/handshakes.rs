//! The connection manager, one message at a time.

use std::net::Ipv6Addr;
use std::thread;

use softib_access::ConnectionEventKind::*;
use softib_access::*;

use crate::support::*;

const SERVICE: u64 = 0x1234_5678_9abc_def0;

pub fn service_at(port: &Port, id: u64) -> Address {
    Address::Service { gid: port.info().unwrap().gids[0], id, pkey: 0 }
}

#[track_caller]
pub fn expect(connection: &Connection, kind: ConnectionEventKind) -> ConnectionEvent {
    let event = connection.soon();
    assert_eq!(event.kind, kind, "{event:?}");
    event
}

/// A connection with a queue pair attached.
struct Side(Connection, End);

impl Side {
    fn of(connection: Connection) -> Self {
        let options = QueuePairOptions::default().port(connection.destination().path.port);
        let end = End::open(&connection.device().unwrap(), &options);
        connection.attach(&end.queue_pair).unwrap();
        Self(connection, end)
    }

    fn towards(fabric: &Fabric, address: Address, route: &RouteOptions) -> Self {
        let connection = fabric.resolve(address, route).unwrap();
        expect(&connection, RouteResolved);
        Self::of(connection)
    }

    fn requesting(fabric: &Fabric, address: Address, options: &ConnectOptions) -> Self {
        let side = Self::towards(fabric, address, &RouteOptions::default());
        side.0.request(options).unwrap();
        side
    }
}

fn with_data(data: &[u8]) -> ConnectOptions {
    ConnectOptions::default().data(data.into())
}

fn listening() -> (PrivateFabric, Listener, Address) {
    let fabric = fabric();
    let address = service_at(&ports::<2>(&fabric)[1], SERVICE);
    let listener = fabric.listen_with(address, &ListenOptions::default()).unwrap();
    (fabric, listener, address)
}

/// Checks that a message carries `room` bytes, and that one more is refused.
#[track_caller]
fn carries(room: usize, send: impl Fn(&[u8]) -> Result<()>, receive: impl FnOnce() -> Vec<u8>) {
    invalid(send(&pattern(room + 1)), &(room + 1).to_string());
    send(&pattern(room)).unwrap();
    assert_eq!(receive(), pattern(room));
}

#[test]
fn each_message_of_a_connections_life_carries_all_its_private_data() {
    let (fabric, listener, address) = listening();
    let Side(client, mut near) = Side::towards(&fabric, address, &RouteOptions::default());
    let mut request = None;
    carries(92, |data| client.request(&with_data(data)), || request.insert(listener.soon()).data());
    let Side(server, mut far) = Side::of(request.unwrap());
    far.receive(0, 8);
    carries(222, |data| server.delay(24, data), || expect(&client, Delayed).data);
    carries(196, |data| server.accept(&with_data(data)), || expect(&client, Replied).data);
    assert_eq!(near.state(), State::Init);
    carries(224, |data| client.confirm(data), || expect(&server, Established).data);

    near.run(Request::send(b"ready")).outcome.unwrap();
    assert_eq!(&far.completions.soon().into_buffer().unwrap()[..], b"ready");
    carries(220, |data| client.disconnect(data), || expect(&server, DisconnectRequested).data);
    carries(224, |data| server.disconnect(data), || expect(&client, Disconnected).data);
}

#[test]
fn a_queue_pair_can_be_used_again_once_its_time_wait_is_over() {
    let (fabric, listener, address) = listening();
    let [from, to] = ports(&fabric).map(|port| port.info().unwrap().lid);
    let mut paths = ports::<2>(&fabric)[0].ask(&management::Query::paths_by_lid(from, to)).unwrap();
    paths[0].packet_life = 0;
    let route = RouteOptions::default().paths(paths);
    let Side(client, mut near) = Side::towards(&fabric, address, &route);
    let connect = |client: &Connection| {
        client.request(&ConnectOptions::default()).unwrap();
        let server = Side::of(listener.soon());
        server.0.accept(&ConnectOptions::default()).unwrap();
        expect(client, Replied);
        client.confirm(&[]).unwrap();
    };
    connect(&client);
    expect(&client, DisconnectRequested);
    client.disconnect(&[]).unwrap();
    client.until(|event| event.kind == TimeWaitOver);
    drop(client);

    near.queue_pair.reset().unwrap();
    let again = fabric.resolve(address, &route).unwrap();
    expect(&again, RouteResolved);
    again.attach(&near.queue_pair).unwrap();
    connect(&again);
}

#[test]
fn calls_out_of_order_and_queue_pairs_that_do_not_suit_are_refused() {
    let (fabric, listener, address) = listening();
    let (client, plain) =
        (fabric.resolve(address, &RouteOptions::default()).unwrap(), with_data(&[]));
    invalid(client.device(), "not resolved yet");
    expect(&client, RouteResolved);
    invalid(client.request(&plain), "no queue pair is attached");
    let ([near, far], [datagrams, _]) =
        (ends(&fabric, &QueuePairOptions::default()), ends(&fabric, &for_datagrams()));
    invalid(client.attach(&far.queue_pair), "not on the adapter");
    invalid(client.attach(&datagrams.queue_pair), "is Datagram");
    client.attach(&near.queue_pair).unwrap();

    client.request(&plain.clone().responder_depth(Some(2))).unwrap();
    for early in [client.request(&plain), client.confirm(&[]), client.accept(&plain)] {
        invalid(early, "");
    }
    assert_eq!(near.state(), State::Init);
    let Side(server, _far) = Side::of(listener.soon());
    invalid(server.accept(&plain.clone().initiator_depth(Some(3))), "3 is above the 2");
    server.accept(&plain).unwrap();
    expect(&client, Replied);
}

#[test]
fn a_request_or_a_reply_is_rejected_with_a_reason_and_details() {
    let (fabric, listener, address) = listening();
    for rejects_reply in [false, true] {
        let Side(client, _near) = Side::requesting(&fabric, address, &with_data(&[]));
        let Side(server, _far) = Side::of(listener.soon());
        let (refuser, other) = if rejects_reply { (&client, &server) } else { (&server, &client) };
        if rejects_reply {
            server.accept(&with_data(&[])).unwrap();
            expect(&client, Replied);
        }
        invalid(refuser.reject(26, &[0; 73], &[]), "73");
        refuser.reject(26, &pattern(72), &pattern(148)).unwrap();
        let ConnectionEvent { status, timed_out, details, data, .. } = expect(other, Rejected);
        assert_eq!((status, timed_out, details, data), (26, false, pattern(72), pattern(148)));
    }
}

#[test]
fn a_handshake_that_nobody_answers_is_a_rejection_that_has_timed_out() {
    let (fabric, _listener, address) = listening();
    let [from, to] = ports(&fabric).map(|port| port.info().unwrap().lid);
    let mut paths = ports::<2>(&fabric)[0].ask(&management::Query::paths_by_lid(from, to)).unwrap();
    paths[0].packet_life = 0;
    let connection = fabric.resolve(address, &RouteOptions::default().paths(paths)).unwrap();
    let hasty = ConnectOptions::default().timeout(8).resends(2);
    let handshake = connection.establish(&QueuePairOptions::default(), &hasty).unwrap();
    let error = handshake.outcome().unwrap_err();
    let rejection = error.rejection().unwrap();
    assert_eq!(
        (error.kind(), rejection.status, rejection.timed_out),
        (ErrorKind::TimedOut, 4, true)
    );
}

#[test]
fn an_address_that_is_nowhere_cannot_be_reached() {
    let fabric = fabric();
    refused(fabric.connect("127.1.0.2:4000"), ErrorKind::Refused, "nothing is listening");
    invalid(fabric.connect("127.1.0.2"), "cannot resolve");
    set_link(&ports::<2>(&fabric)[0], false);
    refused(fabric.connect("127.1.0.2:4000"), ErrorKind::Unavailable, "find the way");
}

#[test]
fn an_accept_passes_over_a_requester_that_has_given_up() {
    let fabric = fabric();
    let listener = fabric.listen("127.1.0.2:4000").unwrap();
    drop(Side::requesting(&fabric, listener.address(), &with_data(b"gone")));
    let server = thread::spawn(move || listener.accept().unwrap());
    let client = fabric.connect("127.1.0.2:4000").unwrap();
    assert_eq!(server.join().unwrap().connection.addresses().1, client.connection.addresses().0);
}

#[test]
fn dropping_a_listener_or_a_request_refuses_whoever_waits() {
    let (fabric, listener, address) = listening();
    let clients = [(); 2].map(|()| Side::requesting(&fabric, address, &with_data(&[])));
    let taken = listener.soon();
    drop(listener);
    expect(&clients[1].0, Rejected);
    assert_eq!(clients[0].0.poll().unwrap(), None);
    drop(taken);
    expect(&clients[0].0, Rejected);
}

#[test]
fn listeners_share_a_service_by_comparing_private_data() {
    let fabric = fabric();
    let address = service_at(&ports::<2>(&fabric)[1], SERVICE);
    let listen = |offset, bytes: &[u8]| {
        fabric.listen_with(address, &ListenOptions::default().compare(Some((offset, bytes.into()))))
    };
    let listeners = [listen(2, b"ab").unwrap(), listen(2, b"cd").unwrap()];
    refused(listen(2, b"ab"), ErrorKind::Busy, "");
    refused(listen(8, b"ef"), ErrorKind::Busy, "");
    invalid(listen(91, b"ef"), "2 bytes at 91");

    let clients = [b"..cd", b"..ab", b"..ef"]
        .map(|data| Side::requesting(&fabric, address, &with_data(data)));
    assert_eq!(listeners.each_ref().map(|listener| listener.soon().data()[2]), *b"ac");
    assert_eq!(expect(&clients[2].0, Rejected).status, 8);
}

#[test]
fn a_listener_is_narrowed_by_port_lid_or_partition() {
    let fabric = two_rails();
    let [_, _, first, second] = ports(&fabric);
    let (anywhere, gid) = (Ipv6Addr::UNSPECIFIED, first.info().unwrap().gids[0]);
    let at = |gid, id, pkey| Address::Service { gid, id, pkey };
    let by_lid = ListenOptions::default().lid(Some(first.info().unwrap().lid));
    let plain = ListenOptions::default();
    // Where it listens, how, an address that reaches it, and one that does not.
    let cases = [
        (at(gid, 1, 0), &plain, at(gid, 1, 0), service_at(&second, 1)),
        (at(anywhere, 2, 0), &by_lid, at(gid, 2, 0), service_at(&second, 2)),
        (at(gid, 3, 0x8010), &plain, at(gid, 3, 0x8010), at(gid, 3, 0xffff)),
    ];
    for (address, options, hit, miss) in cases {
        let listener = fabric.listen_with(address, options).unwrap();
        expect(&Side::requesting(&fabric, miss, &with_data(b"miss")).0, Rejected);
        let _client = Side::requesting(&fabric, hit, &with_data(b"hit"));
        assert!(listener.soon().data().starts_with(b"hit"));
    }
    let socket = std::net::SocketAddr::from(([127, 0, 0, 1], 0));
    invalid(fabric.listen_with(socket, &by_lid), "only a listener for a service id");
}

#[test]
fn a_request_is_handed_to_the_listener_of_another_service() {
    let (fabric, listener, address) = listening();
    let elsewhere = service_at(&ports::<2>(&fabric)[1], 7);
    let other = fabric.listen_with(elsewhere, &ListenOptions::default()).unwrap();
    let Side(client, _near) = Side::requesting(&fabric, address, &with_data(b"passed on"));
    let request = listener.soon();
    refused(request.hand_off(8), ErrorKind::Unavailable, "");
    request.hand_off(7).unwrap();
    drop(request);

    let Side(server, _far) = Side::of(other.soon());
    assert!(server.data().starts_with(b"passed on"));
    server.accept(&with_data(&[])).unwrap();
    expect(&client, Replied);
}

#[test]
fn two_peers_that_each_make_a_request_get_one_connection() {
    let fabric = fabric();
    let addresses = ports::<2>(&fabric).map(|port| service_at(&port, SERVICE));
    let options = ConnectOptions::default().peer_to_peer(true);
    let handshakes = [[0, 1], [1, 0]].map(|[own, other]| {
        let route = RouteOptions::default().source(Some(addresses[own]));
        let connection = fabric.resolve(addresses[other], &route).unwrap();
        expect(&connection, RouteResolved);
        connection.establish(&QueuePairOptions::default(), &options).unwrap()
    });
    let [mut first, mut second] = thread::scope(|scope| {
        let waits = handshakes.each_ref().map(|handshake| scope.spawn(|| handshake.soon()));
        waits.map(|wait| wait.join().unwrap())
    });
    refused(handshakes[0].poll(), ErrorKind::Closed, "is over");
    second.queue_pair.receive(0, second.domain.allocate(8).unwrap()).unwrap();
    first.queue_pair.send(0, b"equal").unwrap();
    assert_eq!(&second.soon().into_buffer().unwrap()[..], b"equal");
}

#[test]
fn an_unreliable_connection_is_set_up_like_a_reliable_one() {
    let (fabric, transport) = (fabric(), Transport::Unreliable);
    let address = service_at(&ports::<2>(&fabric)[1], SERVICE);
    let listener = fabric.listen_with(address, &ListenOptions::default().transport(transport));
    let server = thread::spawn(move || listener.unwrap().accept().unwrap());
    let connection =
        fabric.resolve(address, &RouteOptions::default().transport(transport)).unwrap();
    let client = connection.establish(&Default::default(), &Default::default()).unwrap().soon();
    for peer in [&client, &server.join().unwrap()] {
        let state = peer.queue_pair.attributes().unwrap().state;
        assert_eq!((peer.queue_pair.transport(), state), (transport, State::ReadyToSend));
    }
}

#[test]
fn a_lookup_is_answered_or_redirected() {
    const REDIRECTED: u16 = 4;
    let (fabric, transport) = (fabric(), Transport::Datagram);
    let address = service_at(&ports::<2>(&fabric)[1], SERVICE);
    let listener =
        fabric.listen_with(address, &ListenOptions::default().transport(transport)).unwrap();
    let [_, far] = ends(&fabric, &for_datagrams().qkey(77));
    for is_redirected in [false, true] {
        let lookup =
            fabric.resolve(address, &RouteOptions::default().transport(transport)).unwrap();
        expect(&lookup, RouteResolved);
        let mut asked = None;
        carries(
            216,
            |data| lookup.request(&with_data(data)),
            || asked.insert(listener.soon()).data(),
        );
        let asked = asked.unwrap();
        if is_redirected {
            asked.reject(REDIRECTED, &pattern(72), &[]).unwrap();
            let answer = expect(&lookup, Rejected);
            assert_eq!((answer.status, answer.details), (REDIRECTED, pattern(72)));
        } else {
            asked.attach(&far.queue_pair).unwrap();
            carries(
                136,
                |data| asked.accept(&with_data(data)),
                || expect(&lookup, Established).data,
            );
            let Destination { queue_pair, qkey, .. } = lookup.destination();
            assert_eq!((queue_pair, qkey), (far.queue_pair.number(), 77));
        }
    }
}

#[test]
fn a_request_beyond_the_backlog_waits_until_there_is_room() {
    let fabric = fabric();
    let address = service_at(&ports::<2>(&fabric)[1], SERVICE);
    let listener = fabric.listen_with(address, &ListenOptions::default().backlog(1)).unwrap();
    let _clients = [1, 2].map(|mark| Side::requesting(&fabric, address, &with_data(&[mark])));
    let first = listener.soon();
    assert!(listener.poll().unwrap().is_none());
    assert_eq!([first.data()[0], listener.soon().data()[0]], [1, 2]);
}
