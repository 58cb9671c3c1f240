//! Asynchronous events, event queues, and the vendor call.

use std::iter::from_fn;

use softib_access::*;

use crate::support::*;

#[test]
fn an_event_names_the_object_or_the_port_that_it_is_about() {
    let fabric = fabric();
    let [mut near, far] = connected(&fabric);
    let events = far.adapter.events();
    near.write(b"x", RemoteMemory::new(0, 1, 0)).unwrap_err();
    let Event { kind, object, port, .. } = events.soon();
    assert_eq!((kind, object, port), (EventKind::AccessViolation, Some(far.queue_pair.id()), None));
    assert_eq!((kind.bit(), kind.to_string()), (17, "wq_access_violation".into()));

    for (is_up, change) in [(false, PortChange::Down), (true, PortChange::Active)] {
        set_link(&ports::<2>(&fabric)[1], is_up);
        let event = events.until(|event| event.kind == EventKind::PortStateChange);
        assert_eq!((event.object, event.port), (None, Some((1, change))));
    }
}

#[test]
fn an_overrun_fails_the_completion_queue_and_its_queue_pairs() {
    let fabric = fabric();
    let [mut near, far] = connected(&fabric);
    let region = far.domain.expose(1, RemoteAccess::WRITE).unwrap();
    near.completions.resize(2).unwrap();
    for _ in 0..100 {
        near.queue_pair.post(Request::write(near.buffer(b"x"), region.remote())).unwrap();
    }
    let events = [(); 2].map(|()| near.adapter.events().soon());
    assert_eq!(
        events.map(|event| (event.kind, event.object.unwrap())),
        [
            (EventKind::CompletionQueueError, near.completions.id()),
            (EventKind::WorkQueueCatastrophe, near.queue_pair.id())
        ]
    );
    assert_eq!(near.queue_pair.close().unwrap().len(), 100);
}

#[test]
fn the_vendor_call_injects_an_event_and_checks_its_bytes() {
    let fabric = fabric();
    let [mut near, _far] = connected(&fabric);
    invalid(near.adapter.vendor_call(&[0; 3]), "3");
    near.receive(1, 8);
    inject(&near.adapter, EventKind::InternalError, 0);
    assert_eq!(near.adapter.events().soon().kind, EventKind::InternalError);
    assert_eq!(near.completions.soon().outcome, Err(RequestError::Flushed));
    refused(near.adapter.create_domain(), ErrorKind::Unavailable, "");
    near.adapter.close().unwrap();
    near.adapter.device().open().unwrap().create_domain().unwrap();
}

#[test]
fn an_event_goes_to_the_queue_that_it_was_last_mapped_to() {
    let fabric = fabric();
    let [near, _far] = connected(&fabric);
    let kinds = [EventKind::WorkQueueCatastrophe];
    let queues = [(); 2].map(|()| near.adapter.create_event_queue(8, Overrun::Report).unwrap());
    queues.iter().for_each(|queue| queue.map(&kinds).unwrap());
    inject(&near.adapter, kinds[0], near.queue_pair.number());
    assert_eq!(queues[1].soon().object, Some(near.queue_pair.id()));
    assert_eq!([queues[0].poll().unwrap(), near.adapter.events().poll().unwrap()], [None; 2]);

    queues[1].map(&[EventKind::Pin, EventKind::ExchangeError]).unwrap();
    queues[1].unmap(&[EventKind::Pin]).unwrap();
    inject(&near.adapter, EventKind::Pin, 0);
    inject(&near.adapter, EventKind::ExchangeError, 0);
    assert_eq!(queues[1].soon().kind, EventKind::ExchangeError);
    invalid(near.adapter.create_event_queue(6, Overrun::Report), "6");
}

#[test]
fn an_event_queue_fires_once_and_reports_or_ignores_an_overrun() {
    let fabric = fabric();
    let adapter = fabric.devices().unwrap()[0].open().unwrap();
    let overflows = adapter.create_event_queue(8, Overrun::Report).unwrap();
    overflows.map(&[EventKind::EventQueueOverflow]).unwrap();
    for (overrun, reports) in [(Overrun::Report, 1), (Overrun::Ignore, 0)] {
        let queue = adapter.create_event_queue(4, overrun).unwrap();
        assert_eq!(queue.arming().unwrap(), Arming::Always);
        queue.map(&[EventKind::Pin]).unwrap();
        queue.arm(Arming::Once).unwrap();
        (0..5).for_each(|pin| inject(&adapter, EventKind::Pin, pin));
        assert_eq!(queue.arming().unwrap(), Arming::Fired);
        assert_eq!(from_fn(|| overflows.poll().unwrap()).count(), reports);
        // A reader that has been lapped finds nothing where it looks.
        assert_eq!(from_fn(|| queue.poll().unwrap()).count(), 4 * reports);
    }
}
