//! Giving a forked child private copies of the adopted pages, as it would have of any others.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use softib_provider::Uncancellable;

use super::mappings::{self, Mapping};
use super::swap::Scratch;
use super::{Open, STATE, State};
use crate::entry::contained;

struct Copied {
    mapping: Mapping,
    contents: Option<Scratch>,
}

/// The ledger stays locked across the fork, so that no page is moving when it happens.
///
/// The heap itself may lie in adopted pages. So nothing is allocated or freed once copying has
/// begun, and the child, which shares those pages until it has replaced them, reads none of it.
struct Snapshot {
    /// Pages of their own that hold `count` of [`Copied`].
    records: Scratch,
    count: usize,
    _open: Open<'static>,
}

impl Snapshot {
    /// The ledger is still locked while they are taken.
    fn drain(&mut self) -> impl Iterator<Item = Copied> {
        let records = self.records.start().cast::<Copied>();
        // SAFETY: this many were written there, and each is read once.
        (0..std::mem::take(&mut self.count)).map(move |index| unsafe { records.add(index).read() })
    }
}

thread_local! {
    // With no destructor it can be used while a thread is ending, which may still fork.
    static SNAPSHOT: Cell<Option<ManuallyDrop<Snapshot>>> = const { Cell::new(None) };
}

/// Call with the ledger open, before the first page is adopted.
pub fn watch() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, Relaxed) {
        // SAFETY: the handlers are sound at any fork, and this library is never unloaded.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
    }
}

fn take_snapshot() -> Option<Snapshot> {
    let (mut open, everywhere) = (STATE.peek().and_then(State::open)?, 0..usize::MAX);
    let end = open.placed_in(&everywhere).last().map_or(0, |placement| placement.pages.end);
    let confirmed = mappings::detailed(end).map(|mappings| open.confirm(&everywhere, &mappings));
    let inherited: Vec<_> =
        confirmed.into_iter().flatten().filter(|(_, mapping)| !mapping.has("dc")).collect();
    let count = inherited.len();
    let records = Scratch::zeroed(1 + count * (size_of::<Copied>() + size_of::<RawFd>())).ok()?;
    let copies = records.start().cast::<Copied>();
    let files = copies.wrapping_add(count).cast::<RawFd>();
    // SAFETY: there is room for `count` of each, and each is written before it is read. The open
    // ledger keeps the files open.
    unsafe {
        for (index, (placement, mapping)) in inherited.into_iter().enumerate() {
            copies.add(index).write(Copied { mapping: mapping.inherited(), contents: None });
            files.add(index).write(open.file_of(&placement).as_raw_fd());
        }
        for (index, Copied { mapping, contents }) in
            std::slice::from_raw_parts_mut(copies, count).iter_mut().enumerate()
        {
            let file = BorrowedFd::borrow_raw(files.add(index).read());
            *contents = Scratch::copy_of(file, mapping.offset, mapping.pages.len()).ok();
        }
    }
    Some(Snapshot { records, count, _open: open })
}

extern "C" fn prepare() {
    let _guard = Uncancellable::begin();
    SNAPSHOT.set(contained(|| Ok(take_snapshot())).ok().flatten().map(ManuallyDrop::new));
}

extern "C" fn in_parent() {
    if let Some(mut snapshot) = SNAPSHOT.take().map(ManuallyDrop::into_inner) {
        snapshot.drain().for_each(drop);
    }
}

extern "C" fn in_child() {
    let Some(mut snapshot) = SNAPSHOT.take().map(ManuallyDrop::into_inner) else { return };
    for Copied { mapping, contents: copy } in snapshot.drain() {
        // SAFETY: the child has one thread, and the copy holds what the pages did at the fork.
        let replaced =
            copy.is_some_and(|copy| unsafe { copy.replace(&mapping, &mapping.pages) }.is_ok());
        if !replaced {
            // Memory ran out. The child must neither write to its parent's pages nor read wrong
            // bytes, so it gets none, as with `MADV_DONTFORK`.
            // SAFETY: the pages are the program's own, and none of our code refers to them.
            let _ =
                unsafe { rustix::mm::munmap(mapping.pages.start as *mut _, mapping.pages.len()) };
        }
    }
}
