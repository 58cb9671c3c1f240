//! Management datagrams, their services and their pools.

use std::time::Duration;

use softib_access::management::*;
use softib_access::*;

use crate::support::*;

const GET: u8 = 1;
const SET: u8 = 2;
/// A vendor's class of single packets, and one that has multi-packet transfers.
const PLAIN: u8 = 0x09;
const SEGMENTED: u8 = 0x30;
const OUI: u32 = 0x02_5349;

fn options(class: u8, methods: &[u8]) -> MadServiceOptions {
    MadServiceOptions::default().class(class).methods(methods.into()).oui(OUI)
}

fn service(port: &Port, options: &MadServiceOptions) -> Result<MadService> {
    port.special_queue_pair(Special::General)?.register(options)
}

fn towards(port: &Port) -> MadTarget {
    MadTarget::default().path(Path::default().lid(port.info().unwrap().lid))
}

fn request(transaction: u32) -> Mad {
    let mut mad = Mad::request(PLAIN, 1, GET, 0x10, 0);
    mad.set_transaction(transaction);
    mad
}

/// A message of the segmented class, whose header asks for a multi-packet transfer.
fn long_message(len: usize) -> Mad {
    let mut mad = Mad::request(SEGMENTED, 1, SET, 0x10, 0);
    mad.resize(len).unwrap();
    mad[24..27].copy_from_slice(&[1, 1, 1]);
    mad[37..40].copy_from_slice(&OUI.to_be_bytes()[1..]);
    mad[40..].copy_from_slice(&pattern(len - 40));
    mad
}

#[track_caller]
fn received(service: &MadService) -> (Mad, MadTarget) {
    match service.until(|event| !matches!(event, MadEvent::Sent(_))) {
        MadEvent::Received(mad, back) => (mad, back),
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn sent(service: &MadService) -> MadSend {
    match service.soon() {
        MadEvent::Sent(send) => send,
        other => panic!("{other:?}"),
    }
}

/// A request and its response, with what the client sees of them.
fn converse(client: &MadService, server: &MadService, target: MadTarget) {
    let mut question = request(7);
    question[8..12].fill(0xee);
    client.send(3, question, &target.timeout(Some(PATIENCE))).unwrap();
    let (mut mad, back) = received(server);
    assert!(mad.transaction() as u32 == 7 && mad.transaction() >> 32 != 0xeeee_eeee);
    assert!(client.poll().unwrap().is_none());
    mad.answer(0x1c);
    invalid(server.send(0, mad.clone(), &back.timeout(Some(PATIENCE))), "cannot wait");
    server.send(0, mad, &back).unwrap();

    let send = sent(client);
    assert!(send.id == 3 && send.outcome.is_ok() && send.mad.method() == GET);
    let MadEvent::Response(3, response) = client.soon() else { panic!("no response") };
    assert_eq!((response.method(), response.status(), response.len()), (0x81, 0x1c, 256));
    refused(client.cancel(3), ErrorKind::NotFound, "no request 3");
}

#[test]
fn a_send_is_reported_before_its_response() {
    let fabric = fabric();
    let [near, far] = ports(&fabric);
    let server = service(&far, &options(PLAIN, &[GET])).unwrap();
    converse(&service(&near, &options(PLAIN, &[])).unwrap(), &server, towards(&far));
}

#[test]
fn an_ordinary_queue_pair_carries_services_too() {
    let fabric = fabric();
    let ([_, port], ends) = (ports(&fabric), connected(&fabric));
    let shallow = QueuePairOptions::default().send_depth(2).receive_depth(64);
    let [near, far] =
        ends.each_ref().map(|end| end.domain.create_mad_queue_pair(&shallow).unwrap());
    let target = towards(&port).queue_pair(Some(far.number()));
    let server = far.register(&options(PLAIN, &[GET])).unwrap();
    converse(&near.register(&options(PLAIN, &[])).unwrap(), &server, target);

    let taker = far.register(&options(SEGMENTED, &[SET])).unwrap();
    let giver = near.register(&options(SEGMENTED, &[])).unwrap();
    giver.send(0, long_message(50_000), &target).unwrap();
    assert_eq!(received(&taker).0[40..], pattern(49_960));
    ends[1].domain.close().unwrap();
    refused(taker.poll(), ErrorKind::Closed, "service");
}

#[test]
fn each_method_has_one_owner_until_that_ends_with_its_queue_pair() {
    let fabric = fabric();
    let [port, other] = ports(&fabric);
    let alias = port.special_queue_pair(Special::General).unwrap();
    let owner = alias.register(&options(PLAIN, &[GET, 127])).unwrap();
    refused(service(&port, &options(PLAIN, &[SET, 127])), ErrorKind::Busy, "");
    service(&port, &options(PLAIN, &[SET])).unwrap();
    service(&port, &options(PLAIN, &[GET]).version(2)).unwrap();
    service(&other, &options(PLAIN, &[GET])).unwrap();

    alias.close().unwrap();
    refused(owner.poll(), ErrorKind::Closed, "service");
    service(&port, &options(PLAIN, &[GET])).unwrap();
    invalid(service(&port, &options(PLAIN, &[128])), "below 128");
    invalid(service(&port, &options(0x81, &[])), "queue pair 1 does not carry the class 0x81");
    invalid(service(&port, &options(SEGMENTED, &[]).oui(0)), "OUI");
    invalid(service(&port, &options(PLAIN, &[]).segmenting(Segmenting::Required)), "multi-packet");
}

#[test]
fn queue_pair_zero_takes_a_directed_route() {
    let fabric = fabric();
    let [near, far] = ports(&fabric);
    let alias = near.special_queue_pair(Special::Subnet).unwrap();
    let client = alias.register(&MadServiceOptions::default().class(0x81)).unwrap();
    // Two hops: out of port 1, and out of the switch's port 2.
    let mut node_info = Mad::request(0x81, 1, GET, 0x11, 0);
    (node_info[7], node_info[129], node_info[130]) = (2, 1, 2);
    node_info[32..36].fill(0xff);
    client.send(0, node_info, &MadTarget::default().timeout(Some(PATIENCE))).unwrap();
    sent(&client).outcome.unwrap();
    let MadEvent::Response(_, answer) = client.soon() else { panic!("no response") };
    assert_eq!((alias.number(), answer.status()), (0, 0));
    assert_eq!(answer[SMP_DATA + 12..][..8], far.device().guid().to_be_bytes());
}

#[test]
fn a_request_is_sent_again_until_it_times_out_unless_its_service_is_raw() {
    let fabric = fabric();
    let [near, far] = ports(&fabric);
    let server = service(&far, &options(PLAIN, &[GET])).unwrap();
    let target = towards(&far).timeout(Some(Duration::from_millis(2))).retries(2);
    for (segmenting, copies) in [(Segmenting::ByClass, 3), (Segmenting::Raw, 1)] {
        let client = service(&near, &options(PLAIN, &[]).segmenting(segmenting)).unwrap();
        client.send(0, request(1), &target).unwrap();
        refused(sent(&client).outcome, ErrorKind::TimedOut, "get a response");
        assert_eq!(std::iter::from_fn(|| server.poll().unwrap()).count(), copies);
    }
}

#[test]
fn a_cancelled_request_comes_back_and_its_late_response_is_dropped() {
    let fabric = fabric();
    let [near, far] = ports(&fabric);
    let server = service(&far, &options(PLAIN, &[GET])).unwrap();
    let client = service(&near, &options(PLAIN, &[])).unwrap();
    let target = towards(&far).timeout(Some(PATIENCE));
    [1, 2].into_iter().for_each(|id| client.send(id, request(id as u32), &target).unwrap());
    invalid(client.send(3, request(2), &target), "transaction 0x2 is still waiting");
    client.cancel(1).unwrap();
    refused(sent(&client).outcome, ErrorKind::Cancelled, "cancelled");

    for _ in 0..2 {
        let (mut mad, back) = received(&server);
        mad.answer(0);
        server.send(0, mad, &back).unwrap();
    }
    assert_eq!(sent(&client).id, 2);
}

#[test]
fn a_long_message_is_put_together_except_for_a_raw_service() {
    let fabric = fabric();
    let [near, far] = ports(&fabric);
    let client = service(&near, &options(SEGMENTED, &[]).segmenting(Segmenting::Required)).unwrap();
    for (segmenting, len) in [(Segmenting::ByClass, 10_000), (Segmenting::Raw, 256)] {
        let server = service(&far, &options(SEGMENTED, &[SET]).segmenting(segmenting)).unwrap();
        let mut message = long_message(10_000);
        message.set_transaction(len as u32);
        client.send(0, message, &towards(&far)).unwrap();
        assert_eq!(received(&server).0[40..], pattern(len - 40));
    }
    let mut unflagged = long_message(300);
    unflagged[26] = 0;
    invalid(client.send(0, unflagged, &towards(&far)), "300 bytes need a multi-packet");
    invalid(client.send(0, request(0), &towards(&far)), "of class 0x9");
}

#[test]
fn a_pool_grows_by_steps_to_its_maximum_and_is_busy_until_all_are_back() {
    let fabric = fabric();
    let ([near, far], [end, _]) = (ports(&fabric), connected(&fabric));
    invalid(end.domain.create_mad_pool(2, 1, 1), "from 2 to 1");
    let mut pool = end.domain.create_mad_pool(1, 4, 2).unwrap();
    let (mut taken, sizes): (Vec<_>, Vec<_>) =
        (0..4).map(|_| (pool.get(100).unwrap(), pool.size())).unzip();
    assert_eq!(sizes, [1, 3, 3, 4]);
    refused(pool.get(100), ErrorKind::Exhausted, "all 4");
    invalid(Mad::zeroed(23), "not 23");

    // One that is sent is padded, and is in use until the send has been polled.
    let mut short = taken.pop().unwrap();
    short.copy_from_slice(&request(5)[..100]);
    taken.clear();
    let (server, client) =
        (service(&far, &options(PLAIN, &[GET])), service(&near, &options(PLAIN, &[])));
    let (server, client) = (server.unwrap(), client.unwrap());
    client.send(0, short, &towards(&far)).unwrap();
    assert_eq!(received(&server).0.len(), 256);
    refused(pool.close(), ErrorKind::Busy, "1 datagrams");
    sent(&client);
    assert_eq!(pool.get(100).unwrap()[..], [0; 100]);
    pool.close().unwrap();
    refused(pool.get(100), ErrorKind::Closed, "pool");
}
