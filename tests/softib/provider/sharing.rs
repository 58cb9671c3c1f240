//! Regions that share the pages of another region, or of memory with a name.

use std::sync::Arc;

use softib_provider::*;
use softib_transport::{Access, SendOpcode, Sge, Status};

use super::rig::{End, LEN, Rig};

const IOVA: u64 = 0x7000_0003;

fn share(
    domain: &dyn Pd,
    source: u32,
    offset: u64,
    length: u64,
    access: Access,
) -> Result<Box<dyn Mr>> {
    let registration = Registration {
        address: offset,
        length,
        iova: IOVA,
        access,
        source: Some(source),
        ..Registration::default()
    };
    // SAFETY: it exposes only what its source does.
    unsafe { domain.register(registration) }
}

fn range(region: &dyn Mr, length: u32) -> Sge {
    Sge { address: IOVA, length, key: region.rkey() }
}

fn errno<T>(outcome: Result<T>) -> Option<Errno> {
    outcome.err().map(|error| error.errno)
}

fn named(end: &End, letter: u8, length: u64) -> Result<Arc<dyn AdapterMemory>> {
    end.context.clone().open_memory(MemoryRequest::Named { name: [letter; 64], length })
}

#[test]
fn a_shared_region_has_the_same_bytes_under_its_own_address_and_rights() {
    let Rig { a, b, .. } = &Rig::new();
    let [writable, readable] = [Access::all(), Access::REMOTE_READ]
        .map(|access| share(&*b.domain, b.region.handle(), 100, 50, access).unwrap());
    a.fill(7);
    assert_eq!(a.request(SendOpcode::Write, range(&*writable, 50)), Status::Success);
    assert_eq!(b.bytes()[99..151], [&[0][..], &[7; 50], &[0]].concat());
    b.fill(8);
    assert_eq!(a.request(SendOpcode::Read, range(&*readable, 50)), Status::Success);
    assert_eq!(a.bytes()[49..51], [8, 7]);
    assert_eq!(a.request(SendOpcode::Write, range(&*readable, 50)), Status::RemoteAccess);
}

#[test]
fn sharing_grants_no_more_than_the_source_has_and_holds_the_source() {
    let Rig { a, b, .. } = &Rig::new();
    let (source, other) = (b.region.handle(), b.context.clone().alloc_pd().unwrap());
    let readable = share(&*other, source, 0, LEN.into(), Access::REMOTE_READ).unwrap();
    let refused = [
        share(&*other, source, 1, LEN.into(), Access::all()),
        share(&*other, readable.handle(), 0, 8, Access::all()),
        share(&*other, a.region.handle(), 0, 8, Access::all()),
        share(&*other, other.handle(), 0, 8, Access::all()),
    ];
    assert_eq!(refused.map(errno), [Some(Errno::INVAL); 4]);
    assert_eq!(errno(b.region.destroy()), Some(Errno::BUSY));
    readable.destroy().unwrap();
    b.region.destroy().unwrap();
}

#[test]
fn revoking_a_region_revokes_all_that_share_its_pages() {
    let Rig { a, b, .. } = &Rig::new();
    let child = share(&*b.domain, b.region.handle(), 0, 100, Access::all()).unwrap();
    let grandchild = share(&*b.domain, child.handle(), 0, 100, Access::all()).unwrap();
    assert_eq!(a.request(SendOpcode::Write, range(&*grandchild, 8)), Status::Success);
    b.region.revoke().unwrap();
    assert_eq!(a.request(SendOpcode::Write, range(&*grandchild, 8)), Status::RemoteAccess);
}

#[test]
fn memory_with_a_name_is_the_same_for_all_and_lasts_while_anyone_has_it() {
    let Rig { a, b, sandbox } = &Rig::new();
    let creator = End::new(sandbox, 1, false);
    assert_eq!(errno(named(b, b'x', 0)), Some(Errno::NOENT));
    named(&creator, b'x', 5000).unwrap().write(10, b"first").unwrap();
    assert_eq!([named(b, b'x', 4000), named(b, 0, 8)].map(errno), [Some(Errno::INVAL); 2]);
    let [memory, other] = [named(b, b'x', 0).unwrap(), named(b, b'y', 5000).unwrap()];
    assert_eq!(memory.length(), 5000);
    creator.context.close().unwrap();

    let region = share(&*b.domain, memory.handle(), 10, 100, Access::all()).unwrap();
    assert_eq!(a.request(SendOpcode::Read, range(&*region, 5)), Status::Success);
    assert!(a.bytes().starts_with(b"first"));
    a.fill(3);
    assert_eq!(a.request(SendOpcode::Write, range(&*region, 2)), Status::Success);
    let read = |memory: &dyn AdapterMemory| {
        let mut bytes = [9; 5];
        memory.read(10, &mut bytes).map(|()| bytes).unwrap()
    };
    assert_eq!([read(&*memory), read(&*other)], [*b"\x03\x03rst", [0; 5]]);

    region.destroy().and_then(|()| memory.destroy()).unwrap();
    assert_eq!(errno(named(b, b'x', 0)), Some(Errno::NOENT));
}
