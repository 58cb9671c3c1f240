//! The safe API, between the two adapters of a private fabric.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use softib_access::*;
use softib_testing::PrivateFabric;

struct End {
    domain: Domain,
    completions: CompletionQueue,
    queue_pair: QueuePair,
}

impl End {
    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.domain.allocate(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    fn next(&self) -> Completion {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < Duration::from_secs(30), "no completion came");
            if let Some(completion) = self.completions.poll().unwrap() {
                return completion;
            }
        }
    }
}

fn connect(fabric: &Fabric) -> [End; 2] {
    let mut options = QueuePairOptions::default();
    options.send_depth = 2;
    let prepared = [0, 1].map(|index| {
        let adapter = fabric.devices().unwrap()[index].open().unwrap();
        let (domain, completions) =
            (adapter.create_domain().unwrap(), adapter.create_completion_queue(16).unwrap());
        (domain.prepare_queue_pair(&completions, &options).unwrap(), domain, completions)
    });
    let mut peers = prepared
        .each_ref()
        .map(|(queue_pair, ..)| queue_pair.endpoint().to_bytes())
        .into_iter()
        .rev();
    prepared.map(|(queue_pair, domain, completions)| {
        let peer = Endpoint::from_bytes(&peers.next().unwrap()).unwrap();
        End { queue_pair: queue_pair.connect(&peer).unwrap(), domain, completions }
    })
}

#[test]
fn a_message_of_any_size_waits_for_its_receive_and_both_buffers_come_back() {
    let fabric = PrivateFabric::start().unwrap();
    let [mut a, mut b] = connect(&fabric);
    for size in [0, 1, 64, 65, 81, 100_000] {
        let message: Vec<_> = (0..size).map(|index| (index % 251) as u8).collect();
        a.queue_pair.send(1, a.buffer(&message)).unwrap();
        b.queue_pair.receive(2, b.domain.allocate(size + 9).unwrap()).unwrap();
        for (completion, id) in [(b.next(), 2), (a.next(), 1)] {
            assert_eq!(
                (completion.id, completion.outcome, &completion.buffer[..]),
                (id, Ok(()), &message[..])
            );
        }
    }
}

#[test]
fn one_sided_requests_reach_exposed_memory() {
    let fabric = PrivateFabric::start().unwrap();
    let [mut a, mut b] = connect(&fabric);
    let exposed = b
        .domain
        .expose(21, RemoteAccess::READ | RemoteAccess::WRITE | RemoteAccess::ATOMIC)
        .unwrap();
    let remote = exposed.remote();
    exposed.copy_in(9, b"............");
    b.queue_pair.receive(0, b.domain.allocate(0).unwrap()).unwrap();
    a.queue_pair.write_with_immediate(0, a.buffer(b"abc"), remote.skip(15), 77).unwrap();
    assert_eq!((a.next().outcome, b.next().immediate), (Ok(()), Some(77)));
    a.queue_pair.read(0, a.buffer(&[0; 8]), remote.skip(13)).unwrap();
    assert_eq!(&a.next().buffer[..], b"..abc...");

    a.queue_pair.fetch_add(0, a.buffer(&[9; 8]), remote, 5).unwrap();
    a.queue_pair.compare_swap(0, a.buffer(&[9; 8]), remote, 5, 6).unwrap();
    assert_eq!(
        [a.next().buffer.to_vec(), a.next().buffer.to_vec()],
        [0u64, 5].map(u64::to_ne_bytes)
    );
    let mut found = [0; 10];
    exposed.copy_out(0, &mut found);
    assert_eq!(found[..], [&6u64.to_ne_bytes()[..], b"\0."].concat());
}

#[test]
fn a_refused_request_names_its_cause_and_returns_its_buffer() {
    let fabric = PrivateFabric::start().unwrap();
    let [mut a, b] = connect(&fabric);
    let exposed = b.domain.expose(4, RemoteAccess::WRITE).unwrap();
    let refusal = a.queue_pair.write(0, a.buffer(b"fiver"), exposed.remote()).unwrap_err();
    assert_eq!(refusal.to_string(), "the buffer has 5 bytes, and the remote memory only 4");
    assert_eq!(
        a.queue_pair.send(0, b.buffer(b"")).unwrap_err().error.kind(),
        ErrorKind::InvalidInput
    );

    (0..2).for_each(|id| a.queue_pair.write(id, a.buffer(b"four"), exposed.remote()).unwrap());
    let refusal = a.queue_pair.send(2, refusal.buffer).unwrap_err();
    assert_eq!((refusal.error.kind(), &refusal.buffer[..]), (ErrorKind::Exhausted, &b"fiver"[..]));
    assert_eq!([a.next().id, a.next().id], [0, 1]);
    assert!(Endpoint::from_bytes(b"nonsense").is_err());
}

#[test]
fn memory_that_was_dropped_is_out_of_reach() {
    let fabric = PrivateFabric::start().unwrap();
    let [mut a, b] = connect(&fabric);
    let remote = b.domain.expose(4, RemoteAccess::WRITE).unwrap().remote();
    let successor = b.domain.allocate(4).unwrap();
    (0..2).for_each(|id| a.queue_pair.write(id, a.buffer(b"four"), remote).unwrap());
    assert_eq!(
        [a.next().outcome, a.next().outcome],
        [Err(RequestError::Access), Err(RequestError::Flushed)]
    );
    assert_eq!(successor[..], [0; 4]);
}

#[test]
fn dropping_a_queue_pair_cancels_its_requests() {
    let fabric = PrivateFabric::start().unwrap();
    let [mut a, mut b] = connect(&fabric);
    b.queue_pair.receive(0, b.buffer(b"....")).unwrap();
    a.queue_pair.send(0, a.buffer(b"four")).unwrap();
    a.next().outcome.unwrap();
    drop(b.queue_pair);
    assert!(b.completions.poll().unwrap().is_none());
}

#[test]
fn requests_are_flushed_when_the_fabric_ends() {
    let private = PrivateFabric::start().unwrap();
    let (fabric, [mut a, _b]) = (private.clone(), connect(&private));
    a.queue_pair.send(1, a.buffer(b"waits")).unwrap();
    a.queue_pair.receive(2, a.buffer(b"waits")).unwrap();
    drop(private);
    assert_eq!(
        [a.next(), a.next()].map(|ended| (ended.id, ended.outcome)),
        [1, 2].map(|id| (id, Err(RequestError::Flushed)))
    );
    assert!(a.completions.poll().unwrap().is_none());
    assert_eq!(fabric.devices().unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn a_completion_queue_of_another_fabric_is_refused() {
    // The same steps on each, so that the two queues have the same handle.
    let fabrics = [(); 2].map(|()| PrivateFabric::start().unwrap());
    let [(domain, own), (_, foreign)] = fabrics.each_ref().map(|fabric| {
        let adapter = fabric.devices().unwrap()[0].open().unwrap();
        (adapter.create_domain().unwrap(), adapter.create_completion_queue(16).unwrap())
    });
    let options = QueuePairOptions::default();
    let refusal = domain.prepare_queue_pair(&foreign, &options).err();
    assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::InvalidInput));
    domain.prepare_queue_pair(&own, &options).unwrap();
}
