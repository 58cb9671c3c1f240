//! Fast regions, and pools of them.

use std::sync::mpsc;

use softib_access::*;

use crate::support::*;

const PAGE: usize = 4096;
const ADDRESS: u64 = 1 << 32;

/// A page that is filled with `mark`.
fn page(end: &End, mark: u8) -> SharedMemory {
    let memory = end.adapter.allocate_memory(PAGE).unwrap();
    memory.copy_in(0, &[mark; PAGE]).unwrap();
    memory
}

/// The mark that a peer finds with this key, if it works.
fn mark_at([near, far]: &mut [End; 2], remote: RemoteMemory) -> Option<u8> {
    near.connect(far);
    near.read(remote).ok().map(|bytes| bytes[0])
}

#[test]
fn each_mapping_has_a_new_key_until_the_limit_calls_for_an_unmap() {
    let fabric = fabric();
    let mut ends = connected(&fabric);
    let pages = [1, 2].map(|mark| page(&ends[1], mark));
    let options = FastRegionOptions::default().max_maps(2);
    let mut fast = ends[1].domain.create_fast_region(&options).unwrap();
    assert!(fast.region().is_none());

    let keys = pages.each_ref().map(|page| fast.map(page, ADDRESS).unwrap());
    assert_eq!((keys[1].address, fast.region().unwrap().remote()), (ADDRESS, keys[1]));
    assert_eq!(keys.map(|key| mark_at(&mut ends, key)), [None, Some(2)]);
    invalid(fast.map(&pages[0], ADDRESS), "mapped 2 times");

    fast.unmap().unwrap();
    assert_eq!(mark_at(&mut ends, keys[1]), None);
    let again = fast.map(&pages[0], ADDRESS).unwrap();
    assert_eq!([keys[0], keys[1], again].map(|key| mark_at(&mut ends, key)), [None, None, Some(1)]);
    drop(fast);
    assert_eq!(mark_at(&mut ends, again), None);
}

#[test]
fn a_mapping_is_a_list_of_whole_pages_with_the_regions_rights() {
    let fabric = fabric();
    let [mut near, far] = connected(&fabric);
    let options = FastRegionOptions::default().max_pages(2).access(RemoteAccess::READ);
    let mut fast = far.domain.create_fast_region(&options).unwrap();
    let list = [3, 2, 1].map(|mark| page(&far, mark));
    invalid(fast.map(&SharedMemory::join(&list).unwrap(), ADDRESS), "3 pages");
    invalid(fast.map(&list[0].slice(..100).unwrap(), ADDRESS), "100 bytes");
    invalid(fast.map(&list[0], 8), "at 0x8");

    let remote = fast.map(&SharedMemory::join(&list[..2]).unwrap(), ADDRESS).unwrap();
    assert_eq!(near.read(remote).unwrap(), [[3; PAGE], [2; PAGE]].concat());
    assert_eq!(near.write(b"x", remote), Err(RequestError::Access));

    invalid(far.domain.create_fast_region(&options.clone().page_shift(11)), "shift of 11");
    let mut coarse = far.domain.create_fast_region(&options.page_shift(13)).unwrap();
    invalid(coarse.map(&list[0], ADDRESS), "whole pages of 8192");
}

#[test]
fn a_pool_shares_equal_mappings_only_if_it_caches_and_is_busy_when_all_are_in_use() {
    let fabric = fabric();
    let [_, far] = connected(&fabric);
    let (memory, options) = (page(&far, 1), FastRegionOptions::default());
    for cache in [true, false] {
        let pool = far.domain.create_fast_region_pool(&options, 2, 1, cache).unwrap();
        let twins = [(); 2].map(|()| pool.map(&memory, ADDRESS).unwrap());
        assert_eq!(twins[0].remote() == twins[1].remote(), cache);
        let other = cache.then(|| pool.map(&memory, 2 * ADDRESS).unwrap());
        refused(pool.map(&memory, 3 * ADDRESS), ErrorKind::Busy, "all 2 fast regions");
        drop(twins);
        pool.map(&memory, 3 * ADDRESS).unwrap();
        drop(other);
    }
    invalid(far.domain.create_fast_region_pool(&options, 2, 3, true), "watermark of 3");
}

#[test]
fn a_key_outlives_its_mapping_until_the_region_is_used_again_or_flushed() {
    let fabric = fabric();
    let mut ends = connected(&fabric);
    let pages = [1, 2, 3].map(|mark| page(&ends[1], mark));
    let options = FastRegionOptions::default().max_maps(2);
    let pool = ends[1].domain.create_fast_region_pool(&options, 2, 2, true).unwrap();
    let used = |index: usize| pool.map(&pages[index], ADDRESS).unwrap().remote();

    let keys = [used(0), used(1)];
    assert_eq!(used(0), keys[0]);
    assert_eq!(keys.map(|key| mark_at(&mut ends, key)), [Some(1), Some(2)]);

    // It takes the region that has been idle for longer, which is dirty after that.
    let keys = [keys[0], keys[1], used(2)];
    assert_eq!(keys.map(|key| mark_at(&mut ends, key)), [Some(1), None, Some(3)]);
    pool.flush().unwrap();
    assert_eq!(keys.map(|key| mark_at(&mut ends, key)), [Some(1), None, None]);
    drop(pool);
    assert_eq!(mark_at(&mut ends, keys[0]), None);
}

#[test]
fn a_pool_flushes_itself_at_its_watermark() {
    let fabric = fabric();
    let mut ends = connected(&fabric);
    let (memory, options) = (page(&ends[1], 1), FastRegionOptions::default().max_maps(1));
    let pool = ends[1].domain.create_fast_region_pool(&options, 3, 2, false).unwrap();
    let (tell, flushes) = mpsc::channel();
    pool.on_flush(move || tell.send(()).unwrap());

    let first = pool.map(&memory, ADDRESS).unwrap().remote();
    assert_eq!((flushes.try_iter().count(), mark_at(&mut ends, first)), (0, Some(1)));
    drop(pool.map(&memory, ADDRESS).unwrap());
    assert_eq!((flushes.try_iter().count(), mark_at(&mut ends, first)), (1, None));
    let all = [(); 3].map(|()| pool.map(&memory, ADDRESS).unwrap());
    assert_eq!(all.map(|mapping| mark_at(&mut ends, mapping.remote())), [Some(1); 3]);
}
