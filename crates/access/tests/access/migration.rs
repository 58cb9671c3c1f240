//! Alternate paths.

use std::thread;

use softib_access::ConnectionEventKind::*;
use softib_access::management::{PathRecord, Query};
use softib_access::*;

use crate::handshakes::{expect, service_at};
use crate::support::*;

/// The paths from the first host to the second, on each rail.
fn rails(fabric: &Fabric) -> [PathRecord; 2] {
    let [near_1, near_2, far_1, far_2] = ports(fabric);
    [(near_1, far_1), (near_2, far_2)].map(|(from, to)| {
        let [source, destination] = [&from, &to].map(|port| port.info().unwrap().gids[0]);
        from.ask(&Query::paths_by_gid(source, destination)).unwrap().remove(0)
    })
}

fn peers(fabric: &Fabric, paths: &[PathRecord]) -> [Peer; 2] {
    let address = service_at(&ports::<4>(fabric)[2], 1);
    let listener = fabric.listen_with(address, &ListenOptions::default()).unwrap();
    let server = thread::spawn(move || listener.accept().unwrap());
    let connection = fabric.resolve(address, &RouteOptions::default().paths(paths.into())).unwrap();
    let handshake = connection.establish(&Default::default(), &Default::default()).unwrap();
    [handshake.soon(), server.join().unwrap()]
}

/// Has a packet go each way, which arms both ends or makes the second follow. Returns their ports.
fn exchange(peers: &mut [Peer; 2]) -> [(u8, Migration); 2] {
    for peer in &mut *peers {
        peer.queue_pair.post(Request::write(&[], RemoteMemory::default())).unwrap();
        peer.completions.soon().outcome.unwrap();
    }
    let attributes = peers.each_ref().map(|peer| peer.queue_pair.attributes().unwrap());
    attributes.map(|found| (found.path.port, found.migration))
}

#[test]
fn an_armed_path_is_taken_on_demand_and_another_can_then_be_loaded() {
    let fabric = two_rails();
    let rails = rails(&fabric);
    let mut peers = peers(&fabric, &rails);
    assert_eq!(exchange(&mut peers), [(1, Migration::Armed); 2]);
    peers[0].queue_pair.migrate().unwrap();
    assert_eq!(exchange(&mut peers), [(2, Migration::Migrated); 2]);
    let event =
        peers[1].domain.adapter().events().until(|event| event.kind == EventKind::PathMigrated);
    assert_eq!(event.object, Some(peers[1].queue_pair.id()));
    invalid(peers[0].queue_pair.migrate(), "not armed");

    // A peer that is polled takes a proposal by itself.
    peers[0].connection.propose_alternate(&rails[0], &[]).unwrap();
    eventually("the proposal is answered", || {
        assert!(peers[1].poll().unwrap().is_none());
        let answer = peers[0].connection.poll().unwrap();
        answer
            .inspect(|answer| assert_eq!((answer.kind, answer.status), (AlternateAnswered, 0)))
            .is_some()
    });
    assert_eq!(exchange(&mut peers), [(2, Migration::Armed); 2]);
    peers.reverse();
    peers[0].queue_pair.migrate().unwrap();
    assert_eq!(exchange(&mut peers), [(1, Migration::Migrated); 2]);
}

#[test]
fn a_proposal_is_loaded_only_if_it_is_accepted() {
    let fabric = two_rails();
    let [primary, alternate] = rails(&fabric);
    let [client, server] = peers(&fabric, &[primary]);
    invalid(server.connection.answer_alternate(0, &[], &[]), "");
    invalid(client.connection.propose_alternate(&alternate, &[0; 169]), "169");
    for status in [3, 0] {
        client.connection.propose_alternate(&alternate, &pattern(168)).unwrap();
        let proposal = expect(&server.connection, AlternateProposed);
        let path = proposal.path.unwrap();
        assert_eq!((proposal.data, path.port, path.lid), (pattern(168), 2, alternate.source_lid));
        server.connection.delay(20, &[]).unwrap();
        expect(&client.connection, Delayed);

        server.connection.answer_alternate(status, &pattern(72), &pattern(148)).unwrap();
        let answer = expect(&client.connection, AlternateAnswered);
        assert_eq!(
            (answer.status, answer.details, answer.data),
            (status.into(), pattern(72), pattern(148))
        );
        for peer in [&client, &server] {
            let loaded = peer.queue_pair.attributes().unwrap().alternate.map(|path| path.port);
            assert_eq!(loaded, (status == 0).then_some(2));
        }
    }
}

#[test]
fn a_path_that_is_loaded_by_hand_takes_over_when_the_link_fails() {
    let fabric = two_rails();
    let [mut near, mut far] = connected(&fabric);
    let [_, record] = rails(&fabric);
    let region = far.domain.expose(5, RemoteAccess::WRITE).unwrap();
    for (end, path) in
        [(&mut near, record.path(2)), (&mut far, record.path(2).lid(record.source_lid))]
    {
        let change = Change::default().alternate(path, 0, 14).migration(Migration::Rearm);
        end.queue_pair.modify(&change).unwrap();
    }
    near.write(b"first", region.remote()).unwrap();
    set_link(&ports::<4>(&fabric)[0], false);
    near.write(b"later", region.remote()).unwrap();
    assert_eq!(contents(&region), b"later");
    assert_eq!(near.queue_pair.attributes().unwrap().path.port, 2);
}
