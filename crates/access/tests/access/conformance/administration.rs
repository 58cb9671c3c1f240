//! The subnet administrator, which RoCE does not have, and plug and play.

use std::net::Ipv6Addr;

use softib_access::management::*;
use softib_access::*;

use super::rig::*;
use crate::on_fabric;

#[test]
fn a_service_is_found_while_it_is_registered_wherever_there_is_an_administrator() {
    on_fabric(|site| {
        let ports = site.fabric.ports().unwrap();
        let (asker, owner) = (&ports[0], ports.last().unwrap());
        let mut record = ServiceRecord::default();
        (record.id, record.name) = (0x51b0_0001, "conformance".into());
        let (registration, query) =
            (owner.register_service(&record), Query::services_with_id(record.id));
        if owner.device().is_ethernet() {
            refused(registration, ErrorKind::Unsupported, "no subnet administrator");
            return refused(asker.ask(&query), ErrorKind::Unsupported, "no subnet administrator");
        }
        let [found] = asker.ask(&query).unwrap().try_into().unwrap();
        assert_eq!((found.name, found.gid), (record.name, owner.info().unwrap().gids[0]));
        drop(registration.unwrap());
        assert_eq!(asker.ask(&query).unwrap(), []);
    });
}

#[test]
fn a_group_is_joined_and_sent_to() {
    on_fabric(|site| {
        let [mut near, mut far] = ends(&site.fabric, &for_datagrams());
        let port = far.adapter.device().port(1).unwrap();
        let options = JoinOptions::default().qkey(Some(QueuePairOptions::default().qkey));
        let group: Ipv6Addr = "ff12:51b0::1".parse().unwrap();
        let mut membership = port.join(group, &options).unwrap();
        membership.attach(&far.queue_pair).unwrap();
        assert_eq!(membership.record().gid, group);
        let sender = near.adapter.device().port(1).unwrap().join(group, &options).unwrap();

        far.receive(0, 64);
        let vector = near.domain.create_address_vector(sender.destination()).unwrap();
        near.run(Request::send(b"to all").to(&vector)).outcome.unwrap();
        if port.device().is_ethernet() {
            // Soft-RoCE does not loop a group's packets back, so this is all that one host can see.
            let source = usize::from(sender.destination().path.source_gid_index);
            let own = near.adapter.device().port(1).unwrap().info().unwrap();
            assert_eq!(own.gids[source].to_ipv4_mapped(), None);
        } else {
            assert_eq!(&far.completions.soon().into_buffer().unwrap()[..], b"to all");
        }
    });
}

#[test]
fn a_watcher_first_tells_of_each_adapter_and_then_of_its_ports() {
    on_fabric(|site| {
        use WatchEventKind::*;
        let watcher = site.fabric.watch(&[Watched::Adapters, Watched::Ports]).unwrap();
        let replay: Vec<_> = std::iter::from_fn(|| watcher.poll().unwrap()).collect();
        assert_eq!(replay.last().unwrap().kind, ReplayEnded);
        for device in site.fabric.devices().unwrap() {
            let own = replay.iter().filter(|event| event.adapter == device.guid());
            let kinds: Vec<_> = own.map(|event| event.kind).take(3).collect();
            assert_eq!(
                kinds,
                [AdapterAdded, PortAdded, PortState(softib_access::PortState::Active)]
            );
        }
    });
}
