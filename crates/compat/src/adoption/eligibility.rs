//! Which pages may be adopted.

use std::ops::Range;

use rustix::mm::{Advice, MprotectFlags};

use super::mappings::{self, Mapping};
use super::touched::Touched;
use super::{Pages, page_size};

/// The flags of ordinary memory. Any other is a lock, a mark or a use that a shared mapping would lose.
const PLAIN_FLAGS: [&str; 8] = ["rd", "wr", "mr", "mw", "me", "ac", "nr", "sd"];

/// These drivers pin pages without its showing in the process's status.
const PINNING_DRIVERS: [&str; 5] =
    ["/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/vfio"];

/// A mapping just above an inaccessible one of at most this size is taken for a thread's stack.
const LARGEST_GUARD: usize = 1 << 20;

pub fn is_enabled() -> bool {
    std::env::var_os(softib_provider::soft::MEMORY_VARIABLE).is_none_or(|memory| memory != "copy")
}

fn longest(runs: impl Iterator<Item = Pages>) -> Option<Pages> {
    runs.filter(|run| !run.is_empty()).max_by_key(Range::len)
}

/// The longest run of `pages` in which no page is `excluded`.
fn longest_run(pages: Pages, excluded: impl Fn(usize) -> bool) -> Option<Pages> {
    let breaks =
        pages.clone().step_by(page_size()).filter(|&page| excluded(page)).chain([pages.end]);
    longest(
        breaks
            .scan(pages.start, |start, end| Some(std::mem::replace(start, end + page_size())..end)),
    )
}

/// The most whole pages of `bytes` that no region concerns. It is cheap: nothing is read from `/proc`.
pub fn untouched(bytes: &Range<usize>, touched: &Touched) -> Option<Pages> {
    let whole = bytes.start.next_multiple_of(page_size())..bytes.end - bytes.end % page_size();
    longest_run(whole, |page| touched.any(&(page..page + page_size())))
}

fn is_plain(mapping: &Mapping, below: Option<&Mapping>) -> bool {
    let is_guard = |below: &Mapping| {
        below.pages.end == mapping.pages.start
            && below.protection.is_empty()
            && below.pages.len() <= LARGEST_GUARD
    };
    let own_stack = std::ptr::from_ref(&below) as usize;
    mapping.is_anonymous()
        && matches!(&mapping.name[..], "" | "[heap]")
        && mapping.protection == MprotectFlags::READ | MprotectFlags::WRITE
        && mapping.flags().all(|flag| PLAIN_FLAGS.contains(&flag))
        && !mapping.protection_key
        && !mapping.pages.contains(&own_stack)
        && !below.is_some_and(is_guard)
}

/// Whether a page starts as glibc's header of a block that has a mapping to itself. `realloc` grows
/// such a block by a call that no hook sees, which must find that it is no longer one mapping.
///
/// # Safety
///
/// The page must be readable.
unsafe fn starts_malloc_mapping(page: usize) -> bool {
    const IS_MAPPED: usize = 2;
    // SAFETY: passed on to the caller. Another thread's store can only change the guess.
    let [previous, size] = unsafe { (page as *const [usize; 2]).read_volatile() };
    previous == 0 && size % page_size() == IS_MAPPED && size > page_size()
}

/// The most of `candidate` that is safe to adopt, with its pages faulted in.
pub fn choose(candidate: &Pages) -> Option<Pages> {
    let is_driver =
        |mapping: &Mapping| PINNING_DRIVERS.iter().any(|driver| mapping.name.starts_with(driver));
    let all = mappings::all()?;
    if all.iter().any(is_driver)
        || !mappings::within(&all, candidate).any(|mapping| mapping.is_anonymous())
    {
        return None;
    }
    let detailed = mappings::detailed(candidate.end)?;
    let belows = [None].into_iter().chain(detailed.iter().map(Some));
    let plain = detailed.iter().zip(belows).filter(|&(mapping, below)| is_plain(mapping, below));
    let mut runs = Vec::<Pages>::new();
    for part in plain.filter_map(|(mapping, _)| super::overlap(&mapping.pages, candidate)) {
        match runs.last_mut() {
            Some(run) if run.end == part.start => run.end = part.end,
            _ => runs.push(part),
        }
    }
    let run = longest(runs.into_iter())?;
    // SAFETY: the advice changes no contents. Once it has succeeded the pages are readable, and the
    // program does not unmap what it is registering.
    unsafe {
        rustix::mm::madvise(run.start as *mut _, run.len(), Advice::LinuxPopulateWrite).ok()?;
        longest_run(run, |page| starts_malloc_mapping(page))
    }
}
