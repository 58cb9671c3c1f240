//! Replacing the pages under a running program without losing a store.
//!
//! Every call here is a raw system call. Libraries that hook libc's would take these for the
//! program unmapping its buffers, and nothing may touch the heap, which may be what is moving.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::FallocateFlags;
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MlockFlags, MremapFlags, ProtFlags, UserfaultfdFlags};

use super::Pages;
use super::mappings::Mapping;

/// Pages exist twice while they move, so they move this many bytes at a time.
const STEP: usize = 32 << 20;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

fn start(pages: &Pages) -> *mut c_void {
    pages.start as *mut c_void
}

fn steps(pages: &Pages) -> impl Iterator<Item = Pages> {
    pages.clone().step_by(STEP).map(|start| start..pages.end.min(start + STEP))
}

/// Keeps the program from storing into some pages: signals wait, and so do other threads.
struct Freeze {
    signals: libc::sigset_t,
    faults: Option<(OwnedFd, [u64; 2])>,
}

impl Freeze {
    const API: libc::c_ulong = 0xc018_aa3f;
    const REGISTER: libc::c_ulong = 0xc020_aa00;
    const WAKE: libc::c_ulong = 0x8010_aa02;
    const WRITE_PROTECT: libc::c_ulong = 0xc018_aa06;

    fn control<const N: usize>(
        faults: &OwnedFd,
        request: libc::c_ulong,
        mut argument: [u64; N],
    ) -> Result<()> {
        // SAFETY: each request is given the structure of `<linux/userfaultfd.h>` that it takes.
        match unsafe {
            libc::syscall(libc::SYS_ioctl, faults.as_raw_fd(), request, argument.as_mut_ptr())
        } {
            0 => Ok(()),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// `shared` says that the pages are in the shared file, which older kernels cannot protect.
    fn begin(pages: &Pages, alone: bool, shared: bool) -> Result<Self> {
        const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
        const PROTECTS_SHARED_MEMORY: u64 = 1 << 12;
        let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are writable, and zeros are a valid set.
        let signals = unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
            before.assume_init()
        };
        let mut freeze = Self { signals, faults: None };
        if !alone {
            let [address, len] = [pages.start as u64, pages.len() as u64];
            // SAFETY: the descriptor is used only to hold up stores until it is dropped.
            let faults = unsafe { mm::userfaultfd(UserfaultfdFlags::CLOEXEC | USER_MODE_ONLY) }?;
            let (faults, _) = freeze.faults.insert((faults, [address, len]));
            Self::control(
                faults,
                Self::API,
                [0xaa, if shared { PROTECTS_SHARED_MEMORY } else { 0 }, 0],
            )?;
            Self::control(faults, Self::REGISTER, [address, len, 2, 0])?;
            Self::control(faults, Self::WRITE_PROTECT, [address, len, 1])?;
        }
        Ok(freeze)
    }
}

impl Drop for Freeze {
    fn drop(&mut self) {
        if let Some((faults, range)) = self.faults.take() {
            let _ = Self::control(&faults, Self::WAKE, range);
        }
        // SAFETY: the set is the one that this thread had.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.signals, std::ptr::null_mut()) };
    }
}

/// Has the kernel copy between pages and the file.
///
/// # Safety
///
/// Reading the file overwrites the pages.
unsafe fn copy(call: libc::c_long, pages: &Pages, file: BorrowedFd<'_>, offset: u64) -> Result<()> {
    let mut done = 0;
    while done < pages.len() {
        let (address, rest) = (pages.start + done, pages.len() - done);
        // SAFETY: the kernel checks the range, and the caller allows it to be written.
        match unsafe { libc::syscall(call, file.as_raw_fd(), address, rest, offset + done as u64) }
        {
            moved @ 1.. => done += moved as usize,
            _ => return Err(Errno::NOMEM),
        }
    }
    Ok(())
}

/// Moves private pages to `offset` in the file, and returns how many bytes from their start moved.
///
/// # Safety
///
/// The pages must be plain, faulted in, and out of every peer's reach. `alone` must be true only
/// if the process has one thread.
pub unsafe fn adopt(pages: &Pages, file: BorrowedFd<'_>, offset: u64, alone: bool) -> usize {
    let move_step = |step: &Pages| -> Result<()> {
        let offset = offset + (step.start - pages.start) as u64;
        let _freeze = Freeze::begin(step, alone, false)?;
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
        // SAFETY: nothing can store between the copy and the mapping, which has the same contents.
        unsafe {
            copy(libc::SYS_pwrite64, step, file, offset)?;
            mm::mmap(start(step), step.len(), READ_WRITE, flags, file, offset).map(drop)
        }
    };
    steps(pages).take_while(|step| move_step(step).is_ok()).map(|step| step.len()).sum()
}

/// Gives `pages` the protection, the lock and the marks of `model`.
///
/// # Safety
///
/// The pages must be, or be about to take the place of, a part of `model`.
pub unsafe fn imitate(model: &Mapping, pages: &Pages) {
    const MARKS: [(&str, Advice); 6] = [
        ("dc", Advice::LinuxDontFork),
        ("dd", Advice::LinuxDontDump),
        ("hg", Advice::LinuxHugepage),
        ("nh", Advice::LinuxNoHugepage),
        ("sr", Advice::Sequential),
        ("rr", Advice::Random),
    ];
    // SAFETY: none of these changes contents, and the program asked for each of them.
    unsafe {
        for (_, advice) in MARKS.into_iter().filter(|(flag, _)| model.has(flag)) {
            let _ = mm::madvise(start(pages), pages.len(), advice);
        }
        // Valgrind lacks the newer call.
        if model.has("lf") {
            let _ = mm::mlock_with(start(pages), pages.len(), MlockFlags::ONFAULT);
        } else if model.has("lo") {
            let _ = mm::mlock(start(pages), pages.len());
        }
        let _ = mm::mprotect(start(pages), pages.len(), model.protection);
    }
}

/// Private pages that are not yet in their place.
pub struct Scratch(Pages);

impl Scratch {
    pub fn zeroed(len: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let address = unsafe {
            mm::mmap_anonymous(std::ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE)
        }?;
        Ok(Self(address as usize..address as usize + len))
    }

    pub fn copy_of(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let scratch = Self::zeroed(len)?;
        // SAFETY: the pages are new, and ours alone.
        unsafe { copy(libc::SYS_pread64, &scratch.0, file, offset) }.map(|()| scratch)
    }

    pub fn start(&self) -> *mut c_void {
        start(&self.0)
    }

    pub fn into_pages(self) -> Pages {
        std::mem::ManuallyDrop::new(self).0.clone()
    }

    /// Takes the place of `pages`, a part of `model`, in one step.
    ///
    /// # Safety
    ///
    /// The program must expect these contents there.
    pub unsafe fn replace(self, model: &Mapping, pages: &Pages) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            imitate(model, &self.0);
            relocate(&self.0, pages.start)?;
        }
        self.into_pages();
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the pages were never handed to anyone.
        let _ = unsafe { mm::munmap(start(&self.0), self.0.len()) };
    }
}

/// Moves pages that lie in one mapping.
///
/// # Safety
///
/// Nothing may expect them at their old address, nor what was at the new one.
pub unsafe fn relocate(pages: &Pages, to: usize) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe {
        mm::mremap_fixed(start(pages), pages.len(), pages.len(), MremapFlags::MAYMOVE, to as *mut _)
            .map(drop)
    }
}

/// Puts fresh private pages at `pages`, over whatever is there.
///
/// # Safety
///
/// The program must expect zeros there.
pub unsafe fn renew(pages: &Pages) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe {
        mm::mmap_anonymous(
            start(pages),
            pages.len(),
            READ_WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED,
        )
        .map(drop)
    }
}

/// Makes a mapping of `file` private again, and returns how many bytes from its start are.
///
/// # Safety
///
/// No peer may be able to reach the pages, nor any other mapping hold them. `alone` must be true
/// only if the process has one thread.
pub unsafe fn give_back(mapping: &Mapping, file: BorrowedFd<'_>, alone: bool) -> usize {
    let move_step = |step: &Pages| -> Result<()> {
        let offset = mapping.offset + (step.start - mapping.pages.start) as u64;
        let freeze = Freeze::begin(step, alone, true)?;
        // SAFETY: nothing can store meanwhile, and the pages end with the contents that they had.
        unsafe {
            if alone {
                // Pages that are mapped in place merge with their neighbours into one mapping again.
                renew(step)?;
                if let Err(errno) = copy(libc::SYS_pread64, step, file, offset) {
                    mm::mmap(
                        start(step),
                        step.len(),
                        READ_WRITE,
                        MapFlags::SHARED | MapFlags::FIXED,
                        file,
                        offset,
                    )?;
                    imitate(mapping, step);
                    return Err(errno);
                }
                imitate(mapping, step);
            } else {
                Scratch::copy_of(file, offset, step.len())?.replace(mapping, step)?;
            }
        }
        drop(freeze);
        let _ = rustix::fs::fallocate(
            file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            step.len() as u64,
        );
        Ok(())
    };
    steps(&mapping.pages).take_while(|step| move_step(step).is_ok()).map(|step| step.len()).sum()
}
