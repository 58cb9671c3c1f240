//! Regions and windows.

use softib_access::*;

use super::rig::*;
use crate::on_fabric;

#[test]
fn a_programs_own_bytes_can_be_sent_and_received_into() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        far.queue_pair.receive(0, far.domain.buffer_from(vec![0; 6000]).unwrap()).unwrap();
        near.run(Request::send(near.domain.buffer_from(pattern(5000)).unwrap())).outcome.unwrap();
        assert_eq!(far.completions.soon().into_buffer().unwrap()[..], pattern(5000));
    });
}

#[test]
fn a_closed_region_keeps_its_bytes_and_loses_its_key() {
    on_fabric(|site| {
        let [mut near, far] = connected(&site.fabric);
        let mut region = far.domain.expose(4, RemoteAccess::ALL).unwrap();
        near.write(b"kept", region.remote()).unwrap();
        region.close().unwrap();
        assert_eq!(near.write(b"late", region.remote()), Err(RequestError::Access));
        assert_eq!(contents(&region), b"kept");
    });
}

#[test]
fn a_key_works_only_in_its_domain() {
    on_fabric(|site| {
        let [mut near, far] = connected(&site.fabric);
        let region = far.adapter.create_domain().unwrap().expose(4, RemoteAccess::ALL).unwrap();
        assert_eq!(near.read(region.remote()), Err(RequestError::Access));
    });
}

#[test]
fn a_sharer_has_its_own_domain_rights_and_key_and_keeps_its_source_busy() {
    on_fabric(|site| {
        let [mut near, far] = connected(&site.fabric);
        let elsewhere = far.adapter.create_domain().unwrap();
        let mut source = elsewhere.expose(6, RemoteAccess::WRITE).unwrap();
        let sharer = source.share(&far.domain, RemoteAccess::READ, None).unwrap();
        source.copy_in(0, b"shared").unwrap();
        assert_eq!((sharer.domain(), sharer.access()), (&far.domain, RemoteAccess::READ));
        assert_eq!(near.read(sharer.remote()).unwrap(), b"shared");
        assert_eq!(near.write(b"x", sharer.remote()), Err(RequestError::Access));

        refused(source.close(), ErrorKind::Busy, "1 regions share");
        drop(sharer);
        source.close().unwrap();
    });
}

#[test]
fn reregistering_changes_the_domain_the_memory_and_the_rights() {
    on_fabric(|site| {
        let [mut near, far] = connected(&site.fabric);
        let earlier = far.adapter.create_domain().unwrap();
        let mut region = earlier.expose(8, RemoteAccess::READ).unwrap();
        let memory = far.adapter.allocate_memory(3).unwrap();
        region.reregister(&far.domain, &memory, RemoteAccess::WRITE, None).unwrap();
        earlier.close().unwrap();

        near.write(b"new", region.remote()).unwrap();
        assert_eq!(contents(&memory), b"new");
        assert_eq!(near.read(region.remote()), Err(RequestError::Access));
    });
}

#[test]
fn a_window_grants_a_part_of_a_region_until_it_is_bound_again() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        let region = far.domain.expose(8, RemoteAccess::NONE).unwrap();
        let mut window = far.domain.create_window(WindowKind::OfDomain).unwrap();
        assert_eq!(window.remote().length, 0);
        let grants = [2..4, 6..8].map(|range| {
            let bind = Request::bind(&mut window, region.span(range).unwrap(), RemoteAccess::WRITE);
            far.run(bind).outcome.unwrap();
            near.write(b"ok", window.remote()).unwrap();
            window.remote()
        });
        assert_eq!(near.write(b"no", grants[0]), Err(RequestError::Access));
        assert_eq!(contents(&region), b"\0\0ok\0\0ok");
    });
}

#[test]
fn a_send_invalidates_a_window_of_its_connection() {
    on_fabric(|site| {
        let [mut near, mut far] = connected(&site.fabric);
        let region = far.domain.expose(4, RemoteAccess::NONE).unwrap();
        let mut window = far.domain.create_window(WindowKind::OfQueuePair).unwrap();
        let bind = Request::bind(&mut window, region.span(..).unwrap(), RemoteAccess::WRITE);
        far.run(bind).outcome.unwrap();
        let remote = window.remote();
        near.write(b"once", remote).unwrap();

        far.receive(0, 8);
        near.run(Request::send(b"done").invalidating(remote.key)).outcome.unwrap();
        assert_eq!(far.completions.soon().invalidated(), Some(remote.key));
        assert_eq!(near.write(b"late", remote), Err(RequestError::Access));
        assert_eq!(contents(&region), b"once");
    });
}
