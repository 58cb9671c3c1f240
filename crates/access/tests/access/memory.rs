//! Buffers, shared memory, and the kinds of region that only softib has.

use softib_access::*;

use crate::support::*;

fn page() -> usize {
    rustix::param::page_size()
}

#[test]
fn new_memory_is_zero_even_where_old_memory_has_been() {
    let fabric = fabric();
    let [end, _] = connected(&fabric);
    for len in [1, 100, 4096, 70_000, 1, 100, 4096, 70_000] {
        let mut buffers = end.domain.allocate_many(2, len).unwrap();
        buffers[0].fill(0xff);
        assert_eq!(buffers[1][..], vec![0; len]);
        buffers[1].fill(0xff);
        let memory = end.adapter.allocate_memory(len).unwrap();
        assert_eq!(contents(&memory), vec![0; len]);
        memory.copy_in(0, &pattern(len)).unwrap();
    }
}

#[test]
fn a_buffer_has_a_length_within_its_capacity() {
    let fabric = fabric();
    let [end, _] = connected(&fabric);
    let mut buffer = end.buffer(b"abcdef");
    buffer.set(b"xy").unwrap();
    assert_eq!((&buffer[..], buffer.capacity()), (&b"xy"[..], 6));
    invalid(buffer.set(&[0; 7]), "7 bytes do not fit into a buffer of 6");
    buffer.set_len(4);
    assert_eq!(&buffer[..], b"xycd");
    assert!(std::thread::spawn(move || buffer.set_len(7)).join().is_err());
}

#[test]
fn absurd_sizes_are_errors() {
    let fabric = fabric();
    let [End { adapter, domain, .. }, _] = connected(&fabric);
    invalid(domain.allocate(usize::MAX), "longer than a message");
    refused(domain.allocate_many(usize::MAX, 64), ErrorKind::Exhausted, "");
    refused(adapter.allocate_memory(usize::MAX), ErrorKind::Exhausted, "");
    invalid(domain.expose(0, RemoteAccess::ALL), "cannot be empty");
    invalid(RemoteMemory::from_bytes(&[0; 19]), "there are 19");
    let memory = adapter.allocate_memory(16).unwrap();
    invalid(memory.copy_in(usize::MAX, &[0]), "not within 16 bytes");
    invalid(memory.load(9), "9..17");
    invalid(memory.load(16), "16..24");
    invalid(memory.slice(4..=16), "4..17");
    invalid(domain.register(&memory, RemoteAccess::ALL, None).unwrap().span(17..), "17..16");
}

#[test]
fn copies_at_every_offset_and_length_agree_with_a_vector() {
    let fabric = fabric();
    let adapter = fabric.devices().unwrap()[0].open().unwrap();
    let memory = adapter.allocate_memory(40).unwrap().slice(3..).unwrap();
    let mut model = vec![0; 37];
    for (start, end) in (0..=37).flat_map(|start| (start..=37).map(move |end| (start, end))) {
        let bytes = &pattern(start + end)[2 * start..];
        memory.copy_in(start, bytes).unwrap();
        model[start..end].copy_from_slice(bytes);
        assert_eq!(contents(&memory), model);
        assert_eq!(contents(&memory.slice(start..end).unwrap()), bytes);
        if let Some(word) = model[start..].first_chunk() {
            assert_eq!(memory.load(start).unwrap(), u64::from_ne_bytes(*word));
        }
    }
}

#[test]
fn a_region_gets_the_address_that_is_wanted_but_keeps_its_offset_into_a_page() {
    let fabric = fabric();
    let [mut near, far] = connected(&fabric);
    let memory = far.adapter.allocate_memory(100).unwrap().slice(24..).unwrap();
    let region = far.domain.register(&memory, RemoteAccess::ALL, Some(0x7000_0100)).unwrap();
    assert_eq!((region.remote().address, region.remote().length), (0x7000_0018, 76));
    near.write(b"there", region.remote()).unwrap();
    assert!(contents(&memory).starts_with(b"there"));

    let sharer = region.share(&far.domain, RemoteAccess::READ, Some(0)).unwrap();
    assert_eq!(sharer.remote().address, 24);
    assert_eq!(near.read(sharer.span(1..5).unwrap().remote()).unwrap(), b"here");
}

#[test]
fn scattered_pages_are_one_range_to_a_peer_and_to_this_side() {
    let fabric = fabric();
    let ([mut near, mut far], page) = (connected(&fabric), page());
    let [first, second] = [(); 2].map(|()| far.adapter.allocate_memory(2 * page).unwrap());
    let pieces = [first.slice(page + 8..), second.slice(..page), first.slice(..16)];
    let pieces = pieces.map(Result::unwrap);
    let joined = SharedMemory::join(&pieces).unwrap();
    let mut region = far.domain.register(&joined, RemoteAccess::ALL, Some(1 << 40)).unwrap();
    assert_eq!(region.remote().address, (1 << 40) + 8);

    let message = pattern(joined.len());
    near.write(&message, region.remote()).unwrap();
    assert_eq!(pieces.iter().flat_map(contents).collect::<Vec<_>>(), message);
    near.receive(0, message.len());
    far.run(Request::send(region.span(..).unwrap())).outcome.unwrap();
    assert_eq!(near.completions.soon().into_buffer().unwrap()[..], message);

    let swapped = SharedMemory::join(&[second.slice(page..).unwrap(), pieces[1].clone()]).unwrap();
    region.reregister(&far.domain, &swapped, RemoteAccess::READ, None).unwrap();
    assert_eq!(near.read(region.remote()).unwrap()[page..], contents(&pieces[1]));
    invalid(SharedMemory::join(&[pieces[2].clone(), second]), "pieces 0 and 1 do not meet");
}

#[test]
fn device_memory_is_reached_like_any_other_and_runs_out() {
    let fabric = fabric();
    let [mut near, far] = connected(&fabric);
    let memory = far.adapter.allocate_device_memory(64).unwrap();
    let region = far.domain.register(&memory.slice(8..).unwrap(), RemoteAccess::ALL, None).unwrap();
    memory.copy_in(8, &40u64.to_ne_bytes()).unwrap();
    near.run(Request::fetch_add(near.buffer(&[0; 8]), region.remote(), 2)).outcome.unwrap();
    assert_eq!(memory.load(8).unwrap(), 42);

    invalid(near.domain.register(&memory, RemoteAccess::ALL, None), "another adapter");
    let all = far.adapter.limits().device_memory as usize;
    refused(far.adapter.allocate_device_memory(all), ErrorKind::Exhausted, "");
    drop((memory, region));
    assert_eq!(far.adapter.allocate_device_memory(all).unwrap().len(), all);
}

#[test]
fn named_memory_is_shared_with_another_program_for_as_long_as_one_has_it() {
    let fabric = fabric();
    let [mut near, far] = connected(&fabric);
    let other = fabric.host("host1").unwrap().devices().unwrap()[0].open().unwrap();
    refused(other.open_named_memory(b"table", 0), ErrorKind::NotFound, "");
    let theirs = other.open_named_memory(b"table", 5).unwrap();
    let ours = far.adapter.open_named_memory(b"table", 0).unwrap();
    let region = far.domain.register(&ours, RemoteAccess::WRITE, None).unwrap();
    near.write(b"named", region.remote()).unwrap();
    assert_eq!(contents(&theirs), b"named");

    other.close().unwrap();
    assert_eq!(contents(&ours), b"named");
    drop((ours, region));
    refused(far.adapter.open_named_memory(b"table", 0), ErrorKind::NotFound, "");
    invalid(far.adapter.open_named_memory(&[1; 65], 8), "not 65");
}

#[test]
fn an_atomic_write_stores_a_word() {
    let fabric = fabric();
    let [mut near, far] = connected(&fabric);
    let region = far.domain.expose(8, RemoteAccess::WRITE).unwrap();
    near.run(Request::atomic_write(b"together", region.remote())).outcome.unwrap();
    assert_eq!(contents(&region), b"together");
}

#[test]
fn a_request_that_names_a_closed_region_fails_with_a_protection_error() {
    let fabric = fabric();
    let [mut near, mut far] = connected(&fabric);
    let mut region = near.domain.expose(8, RemoteAccess::NONE).unwrap();
    near.queue_pair.send(0, region.span(..).unwrap()).unwrap();
    region.close().unwrap();
    far.receive(0, 8);
    assert_eq!(near.completions.soon().outcome, Err(RequestError::Protection));
    let read = Request::read(region.span(..).unwrap(), RemoteMemory::new(0, 8, 0));
    refused(near.queue_pair.post(read), ErrorKind::Closed, "region");
}

#[test]
fn a_region_cannot_be_changed_under_a_read_or_a_window() {
    let fabric = fabric();
    let [mut near, far] = connected(&fabric);
    let [mut region, source] =
        [&near, &far].map(|end| end.domain.expose(8, RemoteAccess::READ).unwrap());
    let (domain, memory) = (near.domain.clone(), near.adapter.allocate_memory(16).unwrap());
    let change = |region: &mut Region| region.reregister(&domain, &memory, RemoteAccess::ALL, None);

    near.queue_pair.post(Request::read(region.span(..).unwrap(), source.remote())).unwrap();
    refused(change(&mut region), ErrorKind::Busy, "1 requests that fetch");
    near.completions.soon().outcome.unwrap();

    let mut window = domain.create_window(WindowKind::OfDomain).unwrap();
    let bind = Request::bind(&mut window, region.span(..).unwrap(), RemoteAccess::READ);
    near.run(bind).outcome.unwrap();
    refused(change(&mut region), ErrorKind::Busy, "1 windows");
    refused(region.close(), ErrorKind::Busy, "1 windows");
    assert_eq!(region.len(), 8);

    near.run(Request::unbind(&mut window)).outcome.unwrap();
    change(&mut region).unwrap();
    assert_eq!((region.len(), region.access()), (16, RemoteAccess::ALL));
    invalid(region.reregister(&far.domain, &memory, RemoteAccess::ALL, None), "another adapter");
}

#[test]
fn a_window_of_the_domain_serves_every_connection_and_one_of_a_queue_pair_only_its_own() {
    let fabric = fabric();
    let [mut near, mut far] = connected(&fabric);
    let mut binder = End::within(&far.domain, &QueuePairOptions::default());
    let mut binders_peer = End::within(&near.domain, &QueuePairOptions::default());
    binder.connect(&mut binders_peer);
    let region = far.domain.expose(1, RemoteAccess::NONE).unwrap();
    for (kind, expected) in
        [(WindowKind::OfDomain, Ok(())), (WindowKind::OfQueuePair, Err(RequestError::Access))]
    {
        let mut window = far.domain.create_window(kind).unwrap();
        let bind = Request::bind(&mut window, region.span(..).unwrap(), RemoteAccess::WRITE);
        binder.run(bind).outcome.unwrap();
        binders_peer.write(b"x", window.remote()).unwrap();
        assert_eq!(near.write(b"y", window.remote()), expected);
        near.connect(&mut far);
    }
}

#[test]
fn a_windows_key_ends_when_it_is_unbound_or_dropped_or_its_region_is() {
    let fabric = fabric();
    let [mut near, mut far] = connected(&fabric);
    for kind in [WindowKind::OfDomain, WindowKind::OfQueuePair] {
        for ending in ["unbound", "dropped", "region dropped"] {
            let region = far.domain.expose(1, RemoteAccess::NONE).unwrap();
            let mut window = far.domain.create_window(kind).unwrap();
            let bind = Request::bind(&mut window, region.span(..).unwrap(), RemoteAccess::READ);
            far.run(bind).outcome.unwrap();
            let remote = window.remote();
            near.read(remote).unwrap();
            match ending {
                "unbound" => far.run(Request::unbind(&mut window)).outcome.unwrap(),
                "dropped" => drop(window),
                _ => drop(region),
            }
            assert_eq!(near.read(remote), Err(RequestError::Access), "{kind:?}, {ending}");
            near.connect(&mut far);
        }
    }
}

#[test]
fn a_window_of_a_queue_pair_must_be_unbound_before_it_is_bound_again() {
    let fabric = fabric();
    let [_near, mut far] = connected(&fabric);
    let region = far.domain.expose(1, RemoteAccess::NONE).unwrap();
    let mut window = far.domain.create_window(WindowKind::OfQueuePair).unwrap();
    let outcomes = [true, false, true, true].map(|binds| {
        far.run(match binds {
            true => Request::bind(&mut window, region.span(..).unwrap(), RemoteAccess::READ),
            false => Request::unbind(&mut window),
        })
        .outcome
    });
    assert_eq!(outcomes, [Ok(()), Ok(()), Ok(()), Err(RequestError::Binding)]);
}
