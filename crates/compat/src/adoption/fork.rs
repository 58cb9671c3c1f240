//! Giving a forked child private copies of the adopted pages, as it would have of any others.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use softib_provider::Uncancellable;

use super::mappings::{self, Mapping};
use super::swap::Scratch;
use super::{Open, STATE, State};
use crate::entry::contained;

/// The ledger stays locked across the fork, so that no page is moving when it happens.
struct Snapshot {
    copies: Vec<(Mapping, Option<Scratch>)>,
    _open: Open<'static>,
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
    let inherited = confirmed.into_iter().flatten().filter(|(_, mapping)| !mapping.has("dc"));
    let copy = |(placement, mapping): (_, Mapping)| {
        let copy = Scratch::copy_of(open.file_of(&placement), mapping.offset, mapping.pages.len());
        (mapping.unlocked(), copy.ok())
    };
    Some(Snapshot { copies: inherited.map(copy).collect(), _open: open })
}

extern "C" fn prepare() {
    let _guard = Uncancellable::begin();
    SNAPSHOT.set(contained(|| Ok(take_snapshot())).ok().flatten().map(ManuallyDrop::new));
}

extern "C" fn in_parent() {
    SNAPSHOT.take().map(ManuallyDrop::into_inner);
}

extern "C" fn in_child() {
    let Some(snapshot) = SNAPSHOT.take().map(ManuallyDrop::into_inner) else { return };
    for (mapping, copy) in snapshot.copies {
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
