//! Each operation of a connected queue pair, and how it fails.

use softib_access::*;

use super::rig::*;
use crate::on_fabric;

#[test]
fn a_message_of_any_length_arrives_whole_and_both_buffers_come_back() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        for len in [0, 1, 64, 65, 4096, 4097, 300_000] {
            far.receive(7, 300_000);
            let sent = near.run(Request::send(near.buffer(&pattern(len))).id(8));
            assert_eq!((sent.id, sent.is_receive()), (8, false));
            assert_eq!(sent.into_buffer().unwrap()[..], pattern(len));

            let received = far.completions.soon();
            assert_eq!((received.id, received.is_receive()), (7, true));
            assert_eq!(received.queue_pair(), far.queue_pair.number());
            assert_eq!((received.immediate(), received.written()), (None, None));
            let buffer = received.into_buffer().unwrap();
            assert_eq!((&buffer[..], buffer.capacity()), (&pattern(len)[..], 300_000));
        }
    });
}

#[test]
fn inline_bytes_are_copied_at_the_post_and_wait_for_a_receive() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        let mut bytes = *b"first";
        near.queue_pair.post(Request::send(&bytes).immediate(0x0102_0304)).unwrap();
        bytes.fill(0);
        assert!(near.completions.poll().unwrap().is_none());

        far.receive(0, 16);
        let received = far.completions.soon();
        assert_eq!(received.immediate(), Some(0x0102_0304));
        assert_eq!(&received.into_buffer().unwrap()[..], b"first");
        assert!(near.completions.soon().buffer.is_none());
    });
}

#[test]
fn chains_gather_and_scatter() {
    on_fabric(|site| {
        let options = QueuePairOptions::default().segments(3);
        let [mut near, mut far] = connected_with(&site.fabric, &options);
        let message = pattern(300);
        let parts = far.domain.allocate_many(3, 200).unwrap();
        far.queue_pair.receive(0, parts.into_iter().reduce(Buffer::chain).unwrap()).unwrap();
        let chain = near.buffer(&message[..70]).chain(near.buffer(&message[70..]));
        near.run(Request::send(chain)).outcome.unwrap();

        let mut first = far.completions.soon().into_buffer().unwrap();
        let mut second = first.unchain().unwrap();
        let third = second.unchain().unwrap();
        assert_eq!([&first[..], &second[..], &third[..]], [&message[..200], &message[200..], &[]]);
    });
}

#[test]
fn writes_and_reads_touch_only_their_range() {
    on_fabric(|site| {
        let [mut near, far] = connected(&site.fabric);
        let region = far.domain.expose(20_000, RemoteAccess::READ | RemoteAccess::WRITE).unwrap();
        let remote = RemoteMemory::from_bytes(&region.remote().to_bytes()).unwrap();
        near.write(&pattern(10_000), remote.skip(3)).unwrap();

        let expected = [vec![0; 3], pattern(10_000), vec![0; 9997]].concat();
        assert_eq!(contents(&region), expected);
        assert_eq!(near.read(remote).unwrap(), expected);
        assert!(far.completions.poll().unwrap().is_none());
    });
}

#[test]
fn a_write_with_immediate_data_uses_up_a_receive_and_leaves_its_buffer_empty() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        let region = far.domain.expose(5, RemoteAccess::WRITE).unwrap();
        far.receive(3, 16);
        near.run(Request::write(b"hello", region.remote()).immediate(9)).outcome.unwrap();

        let received = far.completions.soon();
        assert_eq!((received.id, received.immediate(), received.written()), (3, Some(9), Some(5)));
        assert!(received.into_buffer().unwrap().is_empty());
        assert_eq!(contents(&region), b"hello");
    });
}

#[test]
fn atomics_return_the_old_value() {
    on_fabric(|site| {
        let [mut near, far] = connected(&site.fabric);
        let region = far.domain.expose(16, RemoteAccess::ATOMIC).unwrap();
        let word = region.remote().skip(8);
        let [a, b, c] = near.domain.allocate_many(3, 8).unwrap().try_into().unwrap();
        let old = [
            Request::fetch_add(a, word, 5),
            Request::compare_swap(b, word, 4, 100),
            Request::compare_swap(c, word, 5, u64::MAX),
        ]
        .map(|request| near.run(request).into_buffer().unwrap())
        .map(|buffer| u64::from_ne_bytes(buffer[..].try_into().unwrap()));
        assert_eq!(old, [0, 5, 5]);
        assert_eq!([region.load(0).unwrap(), region.load(8).unwrap()], [0, u64::MAX]);
    });
}

#[test]
fn a_fenced_write_sends_what_the_read_before_it_has_fetched() {
    on_fabric(|site| {
        let [mut near, far] = connected(&site.fabric);
        let [source, target] =
            [(); 2].map(|()| far.domain.expose(9000, RemoteAccess::ALL).unwrap());
        source.copy_in(0, &pattern(9000)).unwrap();
        let relay = near.domain.expose(9000, RemoteAccess::NONE).unwrap();
        let span = relay.span(..).unwrap();
        let requests = [
            Request::read(span, source.remote()).id(1),
            Request::write(span, target.remote()).fenced().id(2),
        ];
        near.queue_pair.post_all(requests).unwrap();
        for id in [1, 2] {
            let ended = near.completions.soon();
            assert_eq!((ended.id, ended.outcome), (id, Ok(())));
        }
        assert_eq!(contents(&target), pattern(9000));
    });
}

#[test]
fn only_signaled_requests_complete() {
    on_fabric(|site| {
        let [mut near, far] = connected(&site.fabric);
        let region = far.domain.expose(2, RemoteAccess::WRITE).unwrap();
        near.queue_pair.post(Request::write(b"a", region.remote()).id(1).unsignaled()).unwrap();
        assert_eq!(near.run(Request::write(b"b", region.remote().skip(1)).id(2)).id, 2);
        assert_eq!(contents(&region), b"ab");
        assert!(near.completions.poll().unwrap().is_none());
    });
}

#[test]
fn a_missing_right_fails_the_request_and_flushes_the_rest_with_their_buffers() {
    on_fabric(|site| {
        let [mut near, far] = connected(&site.fabric);
        let region = far.domain.expose(8, RemoteAccess::READ).unwrap();
        near.receive(1, 24);
        near.queue_pair
            .post(Request::write(near.buffer(b"denied"), region.remote()).id(2))
            .unwrap();

        let mut ended = [(); 2].map(|()| near.completions.soon());
        ended.sort_by_key(|ended| ended.id);
        assert_eq!(
            ended.map(|ended| (ended.outcome, ended.buffer.unwrap().capacity())),
            [(Err(RequestError::Flushed), 24), (Err(RequestError::Access), 6)]
        );
        assert_eq!((near.state(), contents(&region)), (State::Error, vec![0; 8]));
    });
}

#[test]
fn a_message_that_is_too_long_fails_at_both_ends() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        far.receive(0, 8);
        // Adapters differ in which statuses they give.
        assert!(near.run(Request::send(&pattern(9)[..])).outcome.is_err());
        let received = far.completions.soon();
        assert!(received.outcome.is_err() && received.buffer.unwrap().is_empty());
    });
}

#[test]
fn an_unreliable_connection_sends_and_writes_but_does_not_read() {
    on_fabric(|site| {
        let options = QueuePairOptions::default().transport(Transport::Unreliable);
        let [mut near, mut far] = connected_with(&site.fabric, &options);
        let region = far.domain.expose(5000, RemoteAccess::ALL).unwrap();
        far.receive(0, 16);
        near.write(&pattern(5000), region.remote()).unwrap();
        near.run(Request::send(b"written")).outcome.unwrap();
        assert_eq!(&far.completions.soon().into_buffer().unwrap()[..], b"written");
        assert_eq!(contents(&region), pattern(5000));
        let read = Request::read(near.buffer(&[0]), region.remote());
        invalid(near.queue_pair.post(read), "has no Read");
    });
}
