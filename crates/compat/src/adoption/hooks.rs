//! libc's mapping calls, interposed so that they do to registered memory what they would do to
//! pinned pages. A call that concerns none goes straight on.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{self, MapFlags, ProtFlags};
use softib_provider::{Errno, Uncancellable, explain};

use super::mappings::{self, Mapping};
use super::swap::{self, Scratch};
use super::{INSIDE, Open, Pages, STATE, page_size, pages_around};
use crate::entry::{contained, fail};

/// The definition that ours hides. Until it is looked up, the system call stands in for it: an
/// allocator may map memory before this library is initialised, and `dlsym` allocates.
struct Next(&'static CStr, libc::c_long, AtomicPtr<c_void>);

static NEXT: [Next; 4] = [
    Next(c"mmap", libc::SYS_mmap, AtomicPtr::new(std::ptr::null_mut())),
    Next(c"munmap", libc::SYS_munmap, AtomicPtr::new(std::ptr::null_mut())),
    Next(c"mremap", libc::SYS_mremap, AtomicPtr::new(std::ptr::null_mut())),
    Next(c"madvise", libc::SYS_madvise, AtomicPtr::new(std::ptr::null_mut())),
];
const MMAP: usize = 0;
const MUNMAP: usize = 1;
const MREMAP: usize = 2;
const MADVISE: usize = 3;

#[used]
#[unsafe(link_section = ".init_array")]
static LOOK_UP: extern "C" fn() = {
    extern "C" fn look_up() {
        for Next(name, _, function) in &NEXT {
            // SAFETY: the name is terminated.
            function.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }, Relaxed);
        }
    }
    look_up
};

/// # Safety
///
/// The arguments must be the program's own for that call.
unsafe fn forward(call: usize, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> isize;
    let Next(_, number, function) = &NEXT[call];
    // SAFETY: each takes at most six integers, which are passed in registers, and returns one.
    unsafe {
        match std::mem::transmute::<*mut c_void, Option<Function>>(function.load(Relaxed)) {
            Some(function) => function(a, b, c, d, e, f),
            None => libc::syscall(*number, a, b, c, d, e, f) as isize,
        }
    }
}

/// The pages that a call names, unless the kernel is going to refuse it.
fn named(address: usize, length: usize) -> Option<Pages> {
    pages_around(address, length).filter(|_| address.is_multiple_of(page_size()))
}

/// Runs `act` on the ledger, leaving `errno` as it was.
fn with_ledger<T>(act: impl FnOnce(&mut Open<'_>) -> Option<T>) -> Option<T> {
    let (_guard, errno) = (Uncancellable::begin(), std::io::Error::last_os_error());
    let outcome = contained(|| Ok(STATE.peek().and_then(|state| act(&mut state.open()?))));
    Errno::from_io_error(&errno).map(fail::<()>);
    outcome.ok().flatten()
}

fn is_touched(pages: &Pages) -> bool {
    STATE.peek().is_some_and(|state| state.touched.any(pages))
}

/// Revokes the regions that peers would otherwise reach in whatever comes to lie at `pages`.
fn revoke_exposed(pages: &Pages) {
    let exposed =
        with_ledger(|open| Some(open.ledger.regions.exposed_in(pages))).unwrap_or_default();
    for (id, region) in exposed {
        // This may wait for a stopped peer, so the ledger is not held meanwhile.
        let _guard = Uncancellable::begin();
        if contained(|| region.revoke()).is_ok() {
            with_ledger(|open| open.ledger.regions.conceal(id, open.touched));
        }
    }
}

/// Makes a call that unmaps `pages`, if it succeeds.
fn unmapping(pages: Option<Pages>, call: impl FnOnce() -> isize) -> isize {
    let Some(pages) = pages.filter(is_touched) else { return call() };
    if explain::is_on() && !INSIDE.get() {
        let _guard = Uncancellable::begin();
        _ = contained(|| {
            crate::provider().note_unmapped(pages.start as u64, pages.len() as u64);
            Ok(())
        });
    }
    revoke_exposed(&pages);
    let outcome = call();
    // Another thread may have mapped and adopted that address since, so the kernel is asked.
    with_ledger(|open| {
        let stale = !open.placed_in(&pages).is_empty();
        Some(open.confirm(&pages, &stale.then(mappings::all)??))
    });
    outcome
}

#[unsafe(export_name = "softib_munmap")]
unsafe extern "C" fn munmap(address: usize, length: usize) -> c_int {
    // SAFETY: it is the program's own call.
    unmapping(named(address, length), || unsafe { forward(MUNMAP, [address, length, 0, 0, 0, 0]) })
        as c_int
}

#[unsafe(export_name = "softib_mmap")]
unsafe extern "C" fn mmap(
    address: usize,
    length: usize,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> isize {
    let replaces = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) == libc::MAP_FIXED;
    let arguments = [address, length, protection as usize, flags as usize, file as usize, offset];
    // SAFETY: it is the program's own call.
    unmapping(replaces.then(|| named(address, length)).flatten(), || unsafe {
        forward(MMAP, arguments)
    })
}

#[unsafe(export_name = "softib_mmap64")]
unsafe extern "C" fn mmap64(
    address: usize,
    length: usize,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> isize {
    // SAFETY: on 64-bit systems the two are one call.
    unsafe { mmap(address, length, protection, flags, file, offset) }
}

/// The program gets fresh pages, and regions keep the old ones.
fn discard(open: &mut Open<'_>, pages: &Pages, even_locked: bool) -> Option<()> {
    let placed = !open.placed_in(pages).is_empty();
    for (_, mapping) in open.confirm(pages, &placed.then(|| mappings::detailed(pages.end))??) {
        if mapping.has("lo") && !even_locked {
            // The kernel refuses the call from here on.
            break;
        }
        // SAFETY: the program is asking for zeros there.
        unsafe {
            swap::renew(&mapping.pages).ok()?;
            swap::imitate(&mapping, &mapping.pages);
        }
        open.unplace(&mapping.pages);
    }
    Some(())
}

#[unsafe(export_name = "softib_madvise")]
unsafe extern "C" fn madvise(address: usize, length: usize, advice: c_int) -> c_int {
    if let Some(pages) = named(address, length).filter(is_touched) {
        match advice {
            libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED => {
                with_ledger(|open| discard(open, &pages, advice == libc::MADV_DONTNEED_LOCKED));
            }
            // It is a hint, which the kernel ignores for pinned pages and refuses for shared ones.
            libc::MADV_FREE if with_ledger(|open| open.placed_in(&pages).pop()).is_some() => {
                return 0;
            }
            _ => {}
        }
    }
    // SAFETY: it is the program's own call.
    unsafe { forward(MADVISE, [address, length, advice as usize, 0, 0, 0]) as c_int }
}

/// What `mremap` was asked for.
struct Remap {
    old: Pages,
    new_len: usize,
    flags: c_int,
    target: usize,
}

impl Remap {
    fn has(&self, flag: c_int) -> bool {
        self.flags & flag != 0
    }

    /// The parts of the old range, if adoption is all that keeps them from being one mapping.
    fn parts(&self, open: &mut Open<'_>) -> Option<Vec<Mapping>> {
        let mappings = open.ledger.has_adopted.then(|| mappings::detailed(self.old.end))??;
        let adopted = open.confirm(&self.old, &mappings);
        let parts: Vec<_> = mappings::within(&mappings, &self.old).collect();
        let is_adopted =
            |part: &Mapping| adopted.iter().any(|(_, found)| found.pages.start == part.pages.start);
        let fits = |part: &Mapping| {
            (part.is_anonymous() || is_adopted(part)) && part.protection == parts[0].protection
        };
        let whole = parts.iter().map(|part| part.pages.len()).sum::<usize>() == self.old.len();
        (whole && !parts.is_empty() && parts.iter().all(fits)).then_some(parts)
    }

    /// Maps the pages that are to be added right after the old ones, if there is room.
    fn grow_in_place(&self, last: &Mapping) -> bool {
        let (tail, flags) = (
            self.old.end..self.old.start + self.new_len,
            MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE,
        );
        // SAFETY: nothing is replaced, and the new pages continue `last`.
        unsafe {
            let mapped =
                mm::mmap_anonymous(tail.start as *mut _, tail.len(), ProtFlags::empty(), flags);
            match mapped {
                Ok(start) if start as usize == tail.start => swap::imitate(last, &tail),
                // Valgrind, for one, takes the address for a hint.
                Ok(elsewhere) => _ = mm::munmap(elsewhere, tail.len()),
                Err(_) => {}
            }
            mapped == Ok(tail.start as *mut _)
        }
    }

    /// Moves the parts one by one, so that regions follow their pages as they do on an adapter.
    fn move_parts(&self, open: &mut Open<'_>, parts: &[Mapping]) -> Result<usize, Errno> {
        let new = match self.has(libc::MREMAP_FIXED) {
            true => self.target..self.target + self.new_len,
            false => Scratch::zeroed(self.new_len)?.into_pages(),
        };
        // SAFETY: the program is asking for its pages to be at the new address, with zeros after.
        unsafe {
            swap::renew(&new)?;
            swap::imitate(&parts[parts.len() - 1], &new);
            open.unplace(&new);
            let moved = |address: usize| address - self.old.start + new.start;
            for part in parts {
                swap::relocate(&part.pages, moved(part.pages.start))?;
                let placements = open.placed_in(&part.pages);
                open.unplace(&part.pages);
                placements.iter().for_each(|placement| {
                    open.place(placement.moved_to(moved(placement.pages.start)))
                });
                if self.has(libc::MREMAP_DONTUNMAP) {
                    swap::renew(&part.pages)?;
                    swap::imitate(part, &part.pages);
                }
            }
        }
        Ok(new.start)
    }

    /// Does what the kernel does for one mapping. `None` leaves the answer to the kernel.
    fn emulate(&self) -> Option<Result<usize, Errno>> {
        let last = with_ledger(|open| self.parts(open)?.pop())?;
        if !self.has(libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) && self.grow_in_place(&last) {
            return Some(Ok(self.old.start));
        }
        if !self.has(libc::MREMAP_MAYMOVE) {
            return Some(Err(Errno::NOMEM));
        }
        revoke_exposed(&self.old);
        with_ledger(|open| self.parts(open).map(|parts| self.move_parts(open, &parts)))
    }
}

/// The last argument is variadic in C, and passed like any other on the systems that this runs on.
#[unsafe(export_name = "softib_mremap")]
unsafe extern "C" fn mremap(
    address: usize,
    old_len: usize,
    new_len: usize,
    flags: c_int,
    target: usize,
) -> isize {
    // SAFETY: it is the program's own call.
    let call = |old_len| unsafe {
        forward(MREMAP, [address, old_len, new_len, flags as usize, target, 0])
    };
    let (Some(old), Some(new)) = (named(address, old_len), named(address, new_len)) else {
        return call(old_len);
    };
    let must_move = flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0;
    let cut = Some(new.end..old.end).filter(|cut| !cut.is_empty());
    if new.is_empty() || (new.end <= old.end && !must_move) {
        return unmapping(cut.filter(|_| !new.is_empty()), || call(old_len));
    }
    let replaced = named(target, new_len).filter(|_| flags & libc::MREMAP_FIXED != 0);
    if must_move
        && (flags & libc::MREMAP_MAYMOVE == 0
            || replaced.as_ref().is_some_and(|pages| super::overlap(pages, &old).is_some()))
    {
        return call(old_len);
    }

    let remap = Remap { old: address..old.end.min(new.end), new_len: new.len(), flags, target };
    let emulate = || {
        let outcome = contained(|| Ok(remap.emulate())).unwrap_or(Some(Err(Errno::IO)))?;
        if let (Ok(_), Some(cut)) = (outcome, &cut) {
            // SAFETY: the program is asking for the range to shrink.
            unsafe { munmap(cut.start, cut.len()) };
        }
        Some(outcome.map_or_else(
            |errno| fail::<crate::entry::Value>(errno).0 as isize,
            |start| start as isize,
        ))
    };
    unmapping(replaced, || {
        // The kernel would grow an adopted mapping into its neighbours in the shared file.
        let is_adopted =
            is_touched(&old) && with_ledger(|open| open.placed_in(&old).pop()).is_some();
        if is_adopted && let Some(outcome) = emulate() {
            return outcome;
        }
        match call(old_len) {
            // Pages that were given back beside other threads do not merge with their neighbours.
            -1 if std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT) => {
                emulate().unwrap_or(-1)
            }
            moved if moved != -1 && moved != address as isize => {
                unmapping(Some(old.clone()), || moved)
            }
            outcome => outcome,
        }
    })
}
