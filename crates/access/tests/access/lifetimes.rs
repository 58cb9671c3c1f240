//! Dropping, forgetting and closing, in any order and from any thread.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;

use softib_access::management::{Special, Watched};
use softib_access::*;

use crate::support::*;

/// Device memory shows whether all has been freed: this takes the whole of it.
fn all_device_memory(adapter: &Adapter) -> Result<SharedMemory> {
    adapter.allocate_device_memory(adapter.limits().device_memory as usize)
}

#[test]
fn objects_may_be_dropped_in_any_order_and_all_is_freed() {
    let fabric = fabric();
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..40 {
        let [mut near, mut far] = connected(&fabric);
        let memory = all_device_memory(&far.adapter).unwrap();
        let region = far.domain.register(&memory, RemoteAccess::ALL, None).unwrap();
        let sharer = region.share(&far.domain, RemoteAccess::READ, None).unwrap();
        let mut window = far.domain.create_window(WindowKind::OfQueuePair).unwrap();
        let bind = Request::bind(&mut window, region.span(..).unwrap(), RemoteAccess::ALL);
        far.run(bind).outcome.unwrap();
        let shared = far.domain.create_shared_receive_queue(1, 1).unwrap();
        shared.receive(0, far.buffer(b"offered")).unwrap();
        let taker =
            End::within(&far.domain, &for_datagrams().shared_receives(Some(shared.clone())));
        (0..2).for_each(|id| far.receive(id, 100));
        near.run(Request::send(b"unpolled")).outcome.unwrap();
        let (buffer, vector) = (far.buffer(b"last"), far.vector_to(&near));

        let mut objects: [Box<dyn Any>; 11] = [
            Box::new(far.adapter),
            Box::new(far.domain),
            Box::new(far.completions),
            Box::new(far.queue_pair),
            Box::new(memory),
            Box::new(region),
            Box::new(sharer),
            Box::new(window),
            Box::new(shared),
            Box::new(taker),
            Box::new(vector),
        ];
        random.shuffle(&mut objects);
        drop(objects);
        assert_eq!(&buffer[..], b"last");
    }
}

#[test]
fn a_region_that_is_dropped_under_a_window_is_freed_after_that() {
    let fabric = fabric();
    let [_near, mut far] = connected(&fabric);
    let memory = all_device_memory(&far.adapter).unwrap();
    let region = far.domain.register(&memory, RemoteAccess::NONE, None).unwrap();
    let mut window = far.domain.create_window(WindowKind::OfDomain).unwrap();
    let bind = Request::bind(&mut window, region.span(..).unwrap(), RemoteAccess::READ);
    far.run(bind).outcome.unwrap();
    drop((memory, region));
    refused(all_device_memory(&far.adapter), ErrorKind::Exhausted, "");
    drop(window);
    all_device_memory(&far.adapter).unwrap();
}

#[test]
fn what_is_forgotten_goes_on_working_until_its_parent_is_closed() {
    let fabric = fabric();
    let [mut near, mut far] = connected(&fabric);
    let region = far.domain.expose(4, RemoteAccess::ALL).unwrap();
    let remote = region.remote();
    far.receive(1, 8);
    std::mem::forget((far.queue_pair, region));
    drop(far.domain);
    near.write(b"live", remote).unwrap();
    near.run(Request::send(b"kept")).outcome.unwrap();
    assert_eq!(&far.completions.soon().into_buffer().unwrap()[..], b"kept");

    refused(far.completions.close(), ErrorKind::Busy, "");
    far.adapter.close().unwrap();
    refused(far.completions.poll(), ErrorKind::Closed, "");
}

#[test]
fn a_message_never_lands_in_memory_that_a_dropped_queue_pair_has_freed() {
    let fabric = fabric();
    let [mut near, mut far] = connected(&fabric);
    far.receive(0, 4096);
    drop(far.queue_pair);
    let successor = far.domain.allocate(4096).unwrap();
    near.queue_pair.send(0, near.buffer(&pattern(4096))).unwrap();
    near.queue_pair.modify(&Change::to(State::Error)).unwrap();
    assert_eq!(near.completions.soon().outcome, Err(RequestError::Flushed));
    assert_eq!(successor[..], [0; 4096]);
}

#[test]
fn closing_the_fabric_ends_every_wait_and_spares_other_programs() {
    let private = fabric();
    let fabric = private.host("host0").unwrap();
    let ([port], [end, _]) = (ports(&fabric), connected(&fabric));
    let listener = fabric.listen("127.0.0.1:4000").unwrap();
    let watcher = fabric.watch(&[]).unwrap();
    watcher.soon();
    let options = management::MadServiceOptions::default().class(9);
    let service = port.special_queue_pair(Special::General).unwrap().register(&options).unwrap();
    let queue = end.adapter.create_event_queue(4, Overrun::Report).unwrap();
    thread::scope(|scope| {
        let waits = [
            scope.spawn(|| end.completions.wait().map(drop)),
            scope.spawn(|| end.completions.notifications().wait()),
            scope.spawn(|| end.adapter.events().wait().map(drop)),
            scope.spawn(|| queue.wait().map(drop)),
            scope.spawn(|| listener.accept().map(drop)),
            scope.spawn(|| watcher.wait().map(drop)),
            scope.spawn(|| service.wait().map(drop)),
        ];
        private.listen("127.0.0.1:4000").unwrap_err();
        fabric.close().unwrap();
        waits.into_iter().for_each(|wait| refused(wait.join().unwrap(), ErrorKind::Closed, ""));
    });
    refused(fabric.devices(), ErrorKind::Closed, "fabric");
    private.listen("127.0.0.1:4000").unwrap();
}

#[test]
fn a_close_or_a_drop_waits_for_a_callback_in_progress_and_none_follows() {
    for closes in [true, false] {
        let fabric = fabric();
        let [mut near, mut far] = connected(&fabric);
        (0..2).for_each(|id| far.receive(id, 8));
        let ((enter, entered), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        let has_returned = Arc::new(AtomicBool::new(false));
        let returned = has_returned.clone();
        let callback = far.completions.clone().on_each(move |_| {
            enter.send(()).unwrap();
            _ = released.recv();
            returned.store(true, SeqCst);
        });
        near.run(Request::send(&[])).outcome.unwrap();
        entered.recv_timeout(PATIENCE).unwrap();

        thread::scope(|scope| {
            let ender = scope.spawn(|| {
                if closes {
                    far.adapter.close().unwrap()
                } else {
                    drop(callback)
                }
                has_returned.load(SeqCst)
            });
            eventually("the close has begun", || !closes || far.completions.capacity().is_err());
            drop(release);
            assert!(ender.join().unwrap());
        });
        assert_eq!(entered.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}

#[test]
fn a_callback_may_close_its_own_source() {
    let private = fabric();
    let fabric = private.host("host0").unwrap();
    let (tell, told) = mpsc::channel();
    let watcher = fabric.watch(&[Watched::Ports]).unwrap();
    let _callback = watcher.on_each(move |_| tell.send(fabric.close().is_ok()).unwrap()).unwrap();
    assert_eq!(told.iter().collect::<Vec<_>>(), [true]);
}

#[test]
fn closing_a_domain_under_traffic_loses_no_buffer() {
    let fabric = fabric();
    for _ in 0..20 {
        let [mut near, far] = connected(&fabric);
        let region = far.domain.expose(4096, RemoteAccess::READ).unwrap();
        let mut idle = near.domain.allocate_many(8, 4096).unwrap();
        let (start, started) = mpsc::channel();
        let domain = near.domain.clone();
        let closer = thread::spawn(move || started.recv().map(|()| domain.close().unwrap()));
        while !closer.is_finished() {
            idle.extend(near.completions.poll().unwrap().and_then(|ended| ended.buffer));
            let posted =
                idle.pop().map(|to| near.queue_pair.post(Request::read(to, region.remote())));
            idle.extend(posted.and_then(|posted| posted.err()?.buffer));
            _ = start.send(());
        }
        closer.join().unwrap().unwrap();
        assert_eq!(idle.len() + near.queue_pair.close().unwrap().len(), 8);
    }
}

#[test]
fn when_the_fabric_goes_requests_are_flushed_and_then_calls_fail() {
    let private = fabric();
    let fabric = private.clone();
    let [mut near, _far] = connected(&fabric);
    near.receive(1, 8);
    near.queue_pair.send(2, near.buffer(b"stalled")).unwrap();
    let listener = fabric.listen("127.0.0.1:4000").unwrap();
    drop(private);

    assert_eq!(near.adapter.events().soon().kind, EventKind::InternalError);
    for _ in 0..2 {
        let ended = near.completions.soon();
        assert!(ended.outcome == Err(RequestError::Flushed) && ended.buffer.is_some());
    }
    refused(near.completions.outcome(), ErrorKind::Unavailable, "has ended");
    refused(listener.accept(), ErrorKind::Unavailable, "");
    refused(fabric.devices(), ErrorKind::Unavailable, "");
    fabric.close().unwrap();
}
