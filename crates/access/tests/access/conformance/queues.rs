//! The states of queue pairs, shared receive queues, waiting, and closing.

use std::sync::mpsc;

use softib_access::*;

use super::rig::*;
use crate::on_fabric;

#[test]
fn adapters_and_ports_are_found_by_their_identifiers() {
    on_fabric(|site| {
        let port = site.fabric.ports().unwrap().pop().unwrap();
        let (device, info) = (port.device(), port.info().unwrap());
        assert_eq!(site.fabric.device(device.guid()).unwrap().name(), device.name());
        assert_eq!(site.fabric.port_with_gid(info.gids[0]).unwrap().device().guid(), device.guid());
        assert_eq!((info.state, info.lid == 0), (PortState::Active, device.is_ethernet()));
        assert!(info.mtu.is_power_of_two() && info.gigabits > 0 && info.pkeys[0] == 0xffff);
        assert!(device.open().unwrap().limits().depth >= 128);

        refused(site.fabric.device(7), ErrorKind::NotFound, "0x0000000000000007");
        refused(site.fabric.port_with_gid("::7".parse().unwrap()), ErrorKind::NotFound, "::7");
        invalid(device.port(0), "no port 0");
    });
}

#[test]
fn a_queue_pair_sends_only_once_it_is_connected() {
    on_fabric(|site| {
        let [mut near, mut far] = ends(&site.fabric, &QueuePairOptions::default());
        assert_eq!(near.state(), State::Init);
        let refusal = near.queue_pair.send(0, near.buffer(b"early")).unwrap_err();
        assert_eq!(&refusal.buffer.unwrap()[..], b"early");
        invalid(Err::<(), _>(refusal.error), "not ready to send");

        near.connect(&mut far);
        let found = near.queue_pair.attributes().unwrap();
        assert_eq!((found.state, found.peer), (State::ReadyToSend, far.queue_pair.number()));
        assert_eq!((found.timeout, found.access), (16, RemoteAccess::ALL));
    });
}

#[test]
fn a_reset_or_a_close_returns_the_buffers_and_leaves_no_completion() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        let capacities =
            |buffers: Vec<Buffer>| Vec::from_iter(buffers.iter().map(Buffer::capacity));
        [10, 20].into_iter().for_each(|len| far.receive(0, len));
        near.run(Request::send(b"unpolled")).outcome.unwrap();
        assert_eq!(capacities(far.queue_pair.reset().unwrap()), [10, 20]);
        assert!(far.completions.poll().unwrap().is_none());

        near.connect(&mut far);
        far.receive(0, 30);
        near.run(Request::send(b"unpolled")).outcome.unwrap();
        assert_eq!(capacities(far.queue_pair.close().unwrap()), [30]);
        assert!(far.completions.poll().unwrap().is_none());
    });
}

#[test]
fn a_full_receive_queue_is_exhausted_and_gives_the_buffer_back() {
    on_fabric(|site| {
        let [mut near, _] = ends(&site.fabric, &QueuePairOptions::default().receive_depth(4));
        let mut buffers = near.domain.allocate_many(64, 8).unwrap().into_iter().enumerate();
        let (posted, refusal) = buffers
            .find_map(|(index, buffer)| Some((index, near.queue_pair.receive(0, buffer).err()?)))
            .unwrap();
        assert!(posted >= 4 && refusal.buffer.is_some());
        assert_eq!(refusal.error.kind(), ErrorKind::Exhausted);
    });
}

#[test]
fn a_shared_queue_serves_several_queue_pairs_and_tells_when_it_runs_low() {
    on_fabric(|site| {
        let [mut near, base] = ends(&site.fabric, &QueuePairOptions::default());
        let shared = base.domain.create_shared_receive_queue(8, 1).unwrap();
        for (id, buffer) in (0..).zip(base.domain.allocate_many(3, 16).unwrap()) {
            shared.receive(id, buffer).unwrap();
        }
        shared.set_limit(2).unwrap();
        assert!(shared.limit().unwrap() == 2 && shared.depth().unwrap() >= 8);

        let options = QueuePairOptions::default().shared_receives(Some(shared.clone()));
        let mut takers = [(); 2].map(|()| End::within(&base.domain, &options));
        for (id, far) in (0..).zip(&mut takers) {
            near.connect(far);
            near.run(Request::send(b"shared")).outcome.unwrap();
            let received = far.completions.soon();
            assert_eq!((received.id, received.queue_pair()), (id, far.queue_pair.number()));
            assert_eq!(&received.into_buffer().unwrap()[..], b"shared");
        }
        let event = base.adapter.events().soon();
        assert_eq!((event.kind, event.object), (EventKind::ReceiveLimitReached, Some(shared.id())));
        assert_eq!(shared.limit().unwrap(), 0);

        refused(shared.close(), ErrorKind::Busy, "");
        drop(takers);
        shared.close().unwrap();
    });
}

#[test]
fn a_completion_queue_keeps_its_entries_when_it_grows_and_is_busy_while_in_use() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        for id in 0..3 {
            far.receive(id, 8);
            near.run(Request::send(&[])).outcome.unwrap();
        }
        far.completions.resize(1000).unwrap();
        assert!(far.completions.capacity().unwrap() >= 1000);
        assert_eq!([(); 3].map(|()| far.completions.soon().id), [0, 1, 2]);

        refused(far.completions.close(), ErrorKind::Busy, "");
        drop(far.queue_pair);
        far.completions.close().unwrap();
        refused(far.completions.poll(), ErrorKind::Closed, "completion queue");
    });
}

#[test]
fn only_a_solicited_message_notifies_a_queue_that_is_armed_for_one() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        let notifications = far.completions.notifications();
        (0..2).for_each(|id| far.receive(id, 8));
        far.completions.arm(Notify::Solicited).unwrap();
        near.run(Request::send(b"plain")).outcome.unwrap();
        assert_eq!(notifications.poll().unwrap(), None);
        near.run(Request::send(b"urgent").solicited()).outcome.unwrap();
        notifications.soon();

        let mut ended = Vec::new();
        assert_eq!(far.completions.poll_into(8, &mut ended).unwrap(), 2);
        assert_eq!([ended[0].id, ended[1].id], [0, 1]);
    });
}

#[test]
fn a_callback_gets_each_completion_in_order_until_the_adapter_closes() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        let (tell, told) = mpsc::channel();
        let forward = move |ended: Result<Completion>| tell.send(ended.unwrap().id).unwrap();
        let _callback = far.completions.clone().on_each(forward).unwrap();
        for id in 0..20 {
            far.receive(id, 8);
            near.run(Request::send(&[])).outcome.unwrap();
            assert_eq!(told.recv_timeout(PATIENCE), Ok(id));
        }
        far.adapter.close().unwrap();
        assert_eq!(told.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    });
}

#[test]
fn closing_a_domain_closes_all_that_is_in_it_and_spares_the_bytes() {
    on_fabric(|site| {
        let [_near, mut far] = connected(&site.fabric);
        let region = far.domain.expose(8, RemoteAccess::ALL).unwrap();
        let mut window = far.domain.create_window(WindowKind::OfDomain).unwrap();
        let bind = Request::bind(&mut window, region.span(..).unwrap(), RemoteAccess::READ);
        far.run(bind).outcome.unwrap();
        let shared = far.domain.create_shared_receive_queue(4, 1).unwrap();
        let buffer = far.buffer(b"spared");
        far.receive(0, 8);

        far.domain.close().unwrap();
        assert_eq!((&buffer[..], contents(&region)), (&b"spared"[..], vec![0; 8]));
        refused(far.queue_pair.send(0, buffer), ErrorKind::Closed, "queue pair");
        refused(shared.depth(), ErrorKind::Closed, "shared receive queue");
        refused(far.domain.allocate(1), ErrorKind::Closed, "domain");
        assert_eq!(far.queue_pair.close().unwrap().len(), 1);
        far.completions.close().unwrap();
    });
}
