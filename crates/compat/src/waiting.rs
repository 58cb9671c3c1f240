//! Blocking for events, and for their acknowledgement.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::{Condvar, Mutex};

use rustix::fs::OFlags;
use softib_provider::{Errno, Reported, Result, Uncancellable, lock};

use crate::entry::contained;

unsafe extern "C-unwind" {
    /// It is here that `pthread_cancel` takes effect, by unwinding.
    fn poll(descriptors: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// For a step between two waits.
pub fn attempt<T: Copy>(step: impl FnOnce() -> Result<T>) -> Result<T, Errno> {
    contained(|| {
        let _guard = Uncancellable::begin();
        step()
    })
}

/// False if the time ran out, which a negative one never does. The thread may be cancelled here, so
/// no caller may hold anything that needs dropping.
pub fn wait_until_readable(descriptor: c_int, milliseconds: c_int) -> Result<bool, Errno> {
    let mut wanted = libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 };
    // SAFETY: it is given one entry, and no frame of ours has anything to drop.
    match unsafe { poll(&mut wanted, 1, milliseconds) } {
        ..0 => Err(Errno::INTR),
        ready => Ok(ready > 0),
    }
}

/// Behaves as a `read` of `descriptor` would, with `next` giving what is read.
///
/// Neither this nor its callers may hold anything that needs dropping, which `Copy` enforces.
pub fn wait_for<T: Copy>(
    descriptor: c_int,
    next: impl Fn() -> Result<Option<T>> + Copy,
) -> Result<T, Errno> {
    loop {
        if let Some(event) = attempt(next)? {
            return Ok(event);
        }
        // SAFETY: the descriptor belongs to the object that the caller is waiting on.
        if rustix::fs::fcntl_getfl(unsafe { BorrowedFd::borrow_raw(descriptor) })?
            .contains(OFlags::NONBLOCK)
        {
            return Err(Errno::AGAIN);
        }
        if wait_until_readable(descriptor, -1).is_err() && may_be_interrupted() {
            return Err(Errno::INTR);
        }
    }
}

/// `poll` ends at every signal, but `read` only at one whose handler lacks `SA_RESTART`. Which one
/// came is not known, so this asks whether any that could have is of that kind.
fn may_be_interrupted() -> bool {
    const FAULTS: [c_int; 7] = [
        libc::SIGSEGV,
        libc::SIGBUS,
        libc::SIGILL,
        libc::SIGFPE,
        libc::SIGABRT,
        libc::SIGTRAP,
        libc::SIGSYS,
    ];
    let (mut blocked, mut action) =
        (MaybeUninit::zeroed(), MaybeUninit::<libc::sigaction>::zeroed());
    // SAFETY: these calls only report, into structures for which zeros are valid too.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), blocked.as_mut_ptr());
        (1..=libc::SIGRTMAX()).filter(|signal| !FAULTS.contains(signal)).any(|signal| {
            libc::sigismember(blocked.as_ptr(), signal) == 0
                && libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr()) == 0
                && action.assume_init_ref().sa_sigaction > libc::SIG_IGN
                && action.assume_init_ref().sa_flags & libc::SA_RESTART == 0
        })
    }
}

/// The events of one object that the program has acknowledged.
#[derive(Default)]
pub struct Acknowledgements {
    counts: Mutex<Reported>,
    changed: Condvar,
}

impl Acknowledgements {
    pub fn add(&self, async_events: u32, completion_events: u32) {
        let mut counts = lock(&self.counts);
        counts.async_events = counts.async_events.wrapping_add(async_events);
        counts.completion_events = counts.completion_events.wrapping_add(completion_events);
        // Under the lock, since the waiter goes on to free all this.
        self.changed.notify_all();
    }

    pub fn wait_for(&self, reported: Reported) {
        let owed =
            |reported: u32, acknowledged: u32| reported.wrapping_sub(acknowledged) as i32 > 0;
        drop(self.changed.wait_while(lock(&self.counts), |counts| {
            owed(reported.async_events, counts.async_events)
                || owed(reported.completion_events, counts.completion_events)
        }));
    }
}
