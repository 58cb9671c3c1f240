//! Sparing the data path its locked instructions. Each costs about twenty cycles, and first waits
//! for every earlier store, which for a line that a peer is polling takes ten times that.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU8, compiler_fence, fence};

use rustix::io::Errno;
use rustix::thread::{MembarrierCommand, membarrier};

static NEVER: AtomicU8 = AtomicU8::new(0);
static SINGLE_THREADED: AtomicPtr<AtomicU8> = AtomicPtr::new((&raw const NEVER).cast_mut());

/// glibc has the flag only from 2.32 on. Looking it up any later would clear a program's `dlerror`.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn look_up() {
        // SAFETY: the name is terminated.
        let flag = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr()) };
        if !flag.is_null() {
            SINGLE_THREADED.store(flag.cast(), Relaxed);
        }
    }
    look_up
};

/// Whether the process is known to have only the calling thread.
#[inline(always)]
pub fn is_alone() -> bool {
    // SAFETY: it points at a static byte, ours or the C library's.
    unsafe { &*SINGLE_THREADED.load(Relaxed) }.load(Relaxed) != 0
}

/// A program's half of "each side stores, and then one sees the other's store". The daemon's half
/// is [`fence_everyone`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    /// The daemon interrupts this process, so only the compiler has to keep the order.
    Light,
    Full,
}

impl Fence {
    /// The cheapest that is safe, given what [`can_interrupt`] said in the daemon.
    pub fn choose(daemon_interrupts: bool) -> Self {
        // With several threads, registering waits tens of milliseconds for the kernel.
        let register = || membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
        if daemon_interrupts && is_alone() && register() { Self::Light } else { Self::Full }
    }

    #[inline(always)]
    pub fn apply(self) {
        match self {
            Self::Light => compiler_fence(SeqCst),
            Self::Full => fence(SeqCst),
        }
    }
}

/// Whether [`fence_everyone`] reaches processes with a light fence.
pub fn can_interrupt() -> bool {
    static WORKS: OnceLock<bool> = OnceLock::new();
    *WORKS.get_or_init(|| membarrier(MembarrierCommand::GlobalExpedited).is_ok())
}

/// Acts as a full fence here, and at this moment in every thread that uses light ones.
pub fn fence_everyone() {
    fence(SeqCst);
    while can_interrupt()
        && let Err(errno) = membarrier(MembarrierCommand::GlobalExpedited)
    {
        assert_eq!(errno, Errno::NOMEM, "membarrier has been forbidden to a running daemon");
    }
}
