//! Giving memory back to the kernel. For gigabytes, that takes too long for the daemon's own thread.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::mpsc::{Sender, channel};
use std::thread::Builder;

use rustix::fs::{FallocateFlags, FlockOperation, OFlags, Stat};
use softib_device::shared::{Arena, reopen};
use softib_device::{Error, Result};

/// Less than this is freed within a fraction of a millisecond, and is no burden to a peer.
const LARGE: u64 = 1 << 20;

fn is_large(status: &Stat) -> bool {
    const BLOCK: u64 = 512;
    status.st_blocks as u64 * BLOCK >= LARGE
}

fn helper() -> Builder {
    Builder::new().name("reclaim".into()).stack_size(128 << 10)
}

/// Closes a program's file. If the file has no name, this may be what frees its pages.
pub fn close(file: OwnedFd) {
    static CLOSER: OnceLock<Sender<OwnedFd>> = OnceLock::new();
    if rustix::fs::fstat(&file).is_ok_and(|status| status.st_nlink == 0 && is_large(&status)) {
        let closer = CLOSER.get_or_init(|| {
            let (sender, files) = channel();
            _ = helper().spawn(|| files.into_iter().for_each(drop));
            sender
        });
        // If there is no thread, the file comes back and is closed here.
        _ = closer.send(file);
    }
}

/// An arena's descriptor for the process that owns it.
///
/// It carries a lock, which lasts as long as that process or a forked child has the descriptor or
/// any mapping made from it.
pub fn lend_arena(arena: &Arena) -> Result<OwnedFd> {
    let lend = || {
        let file = reopen(arena.data.file(), OFlags::RDWR)?;
        rustix::fs::flock(&file, FlockOperation::NonBlockingLockShared).map(|()| file)
    };
    lend().map_err(Error::during("open shared memory for a process"))
}

/// Empties the arena of a process that has left, as soon as its owner has let go of it. Closing
/// would not free it, since peers keep it mapped for as long as they make no call.
pub fn empty_arena(arena: Arena) {
    if !rustix::fs::fstat(arena.data.file()).is_ok_and(|status| is_large(&status)) {
        return;
    }
    _ = helper().spawn(move || {
        let file = arena.data.file();
        let len = arena.queues.size() + arena.data.size();
        rustix::io::retry_on_intr(|| rustix::fs::flock(file, FlockOperation::LockExclusive))?;
        rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, len)
    });
}

/// By itself glibc gives back only the end of its heap, which one lasting object is enough to hold.
#[allow(unsafe_code, reason = "rustix does not wrap the allocator")]
pub fn trim_heap() {
    // SAFETY: it touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}
