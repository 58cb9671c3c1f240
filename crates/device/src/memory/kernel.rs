//! Having the kernel copy to and from another process, so that aligned words stay whole.
//!
//! On x86-64 the kernel copies with `rep movsb`. Measured on AMD Zen 3, that keeps words whole
//! unless the copy starts inside a word, or its source is misaligned against its target, or its
//! target lies just after its source within 4 KiB. The calls here are shaped to avoid all three.
//!
//! A processor without FSRM gets other code, `rep_movs_alternative`, which moves anything shorter
//! than 8 bytes one byte at a time. There the ragged ends of a copy take calls of their own.
//!
//! Other processors may show one call's bytes in any order, and Linux on arm64 aligns a copy's source
//! rather than its target. There each ordered part takes a call, and no copy is skewed.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, fence};

use arrayvec::ArrayVec;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use softib_transport::Fault;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::words::{Direction, WORD, load_in_order, parts, store_in_order};
use crate::Closable;

const IS_X86: bool = cfg!(target_arch = "x86_64");

/// The processor compares only this much of two addresses to see whether a copy overlaps itself.
const PERIOD: usize = 4096;
/// It goes byte by byte if the target is ahead by less than this.
const NEAR: usize = 32;
/// Where there is a choice, the two are kept this far apart.
const CLOSE: usize = 2 * NEAR;

/// Whether the kernel would tear a word of 2 or 4 bytes in a call by process id.
static TEARS_SMALL_WORDS: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    {
        const FEATURES_LEAF: u32 = 7;
        const FSRM: u32 = 1 << 4;
        use std::arch::x86_64::{__cpuid, __cpuid_count};
        #[allow(unused_unsafe, reason = "these are safe only from Rust 1.94 on")]
        // SAFETY: every x86-64 processor has the instruction.
        let (last, features) = unsafe { (__cpuid(0).eax, __cpuid_count(FEATURES_LEAF, 0).edx) };
        last < FEATURES_LEAF || features & FSRM == 0
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
});

/// Two words at a random address in a process, the first of which holds `value`.
///
/// A process id may be reused, or mean another process in another namespace. So every call by id
/// starts with the probe, and fails there in any process but the right one.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Probe {
    pub address: u64,
    pub value: u64,
}

/// `len` bytes at `far` in the other process, and at `near` in this one.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub direction: Direction,
    pub far: usize,
    pub near: *mut u8,
    pub len: usize,
}

fn seems_to_overlap(direction: Direction, far: usize, near: usize) -> bool {
    let lead = match direction {
        Direction::Read => near.wrapping_sub(far),
        Direction::Write => far.wrapping_sub(near),
    };
    (1..CLOSE).contains(&(lead % PERIOD))
}

impl Transfer {
    fn part(&self, offset: usize, len: usize) -> Self {
        Self {
            far: self.far.wrapping_add(offset),
            near: self.near.wrapping_add(offset),
            len,
            ..*self
        }
    }

    fn would_tear(&self) -> bool {
        let is_skewed = !(self.far ^ self.near.addr()).is_multiple_of(WORD);
        seems_to_overlap(self.direction, self.far, self.near.addr())
            || (is_skewed && (self.direction == Direction::Read || !IS_X86))
    }

    /// The memory file copies through a page of the kernel's own, from the start of that page.
    fn would_tear_in_file(&self) -> bool {
        self.len > 1 && seems_to_overlap(self.direction, self.far, 0)
    }
}

/// How a call by process id ended.
#[derive(PartialEq, Eq)]
enum Outcome {
    Done,
    /// It came to a page that the process itself could not use in that way.
    Protected,
    Unavailable,
}

fn iovec(address: usize, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address as *mut _, iov_len: len }
}

/// Room for a long copy, which never comes from the program's allocator. A copy is made under a
/// hazard, and an allocator that unmaps registered pages waits for hazards with its lock held.
struct Buffer(*mut u8);

/// Buffers that are not in use. Mapping one costs more than the copy that it is for.
static SPARE_BUFFERS: [AtomicPtr<u8>; 8] = [const { AtomicPtr::new(null_mut()) }; 8];

impl Buffer {
    const LEN: usize = (128 << 10) + CLOSE;

    fn take() -> Option<Self> {
        let mut spares = SPARE_BUFFERS.iter().map(|spare| spare.swap(null_mut(), Acquire));
        spares.find(|spare| !spare.is_null()).map(Self).or_else(|| {
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel picks the address, so nothing is replaced, and the advice only keeps
            // a peer's bytes out of core files.
            unsafe {
                let start =
                    mm::mmap_anonymous(null_mut(), Self::LEN, rights, MapFlags::PRIVATE).ok()?;
                let _ = mm::madvise(start, Self::LEN, Advice::LinuxDontDump);
                Some(Self(start.cast()))
            }
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let keeps = |spare: &AtomicPtr<u8>| {
            spare.compare_exchange(null_mut(), self.0, Release, Relaxed).is_ok()
        };
        if !SPARE_BUFFERS.iter().any(keeps) {
            // SAFETY: the mapping is this value's alone.
            let _ = unsafe { mm::munmap(self.0.cast(), Self::LEN) };
        }
    }
}

/// The kernel's two ways into one process.
pub(super) struct KernelCopier {
    /// The process's own `/proc/self/mem`, which needs no ptrace right.
    file: Closable,
    pid: u32,
    probe: Probe,
    /// Whether calls by process id have worked so far.
    by_id: AtomicBool,
    tears_small_words: bool,
}

impl KernelCopier {
    pub fn new(file: OwnedFd, pid: u32, probe: Probe) -> Self {
        let mut found = 0u64;
        let local = iovec(&raw mut found as usize, WORD);
        let remote = iovec(probe.address as usize, WORD);
        // SAFETY: the kernel writes at most one word, into `found`.
        let read = unsafe { libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) };
        let by_id = AtomicBool::new(read == WORD as isize && found == probe.value);
        Self { file: file.into(), pid, probe, by_id, tears_small_words: *TEARS_SMALL_WORDS }
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn close(&self) {
        self.file.close();
    }

    /// Ignores page protection, as an adapter does for pinned pages.
    ///
    /// # Safety
    ///
    /// The near bytes must be readable, and for a read writable with no reference pointing at them.
    #[inline(never)]
    pub unsafe fn copy(&self, transfer: Transfer) -> Result<(), Fault> {
        let Transfer { direction, far, len, .. } = transfer;
        // SAFETY: each part lies within the bytes that the caller vouches for, or is `word`.
        unsafe {
            if !self.tears_small_words || (far | len).is_multiple_of(WORD) {
                return self.copy_by_any_way(transfer);
            }
            let head = (far.wrapping_neg() % WORD).min(len);
            let tail = (len - head) % WORD;
            for (offset, len) in [(0, head), (head, len - head - tail), (len - tail, tail)] {
                let part = transfer.part(offset, len);
                match (len, direction) {
                    (0, _) => {}
                    (1 | WORD.., _) => self.copy_by_any_way(part)?,
                    // The rest of its 8-byte word is in the same page, and so can be read too.
                    (_, Direction::Read) => {
                        let mut word = 0u64;
                        let (skipped, near) = (part.far % WORD, (&raw mut word).cast::<u8>());
                        self.copy_by_any_way(Transfer {
                            far: part.far - skipped,
                            near,
                            len: WORD,
                            direction,
                        })?;
                        store_in_order(near.add(skipped), part.near, len);
                    }
                    // The memory file stores 4 bytes at once. Nothing does that for 2.
                    (_, Direction::Write) => {
                        for (offset, len) in parts(direction, part.far, len) {
                            self.copy_by_any_way(part.part(offset, len))?;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    unsafe fn copy_by_any_way(&self, transfer: Transfer) -> Result<(), Fault> {
        // For one word the file is quicker, since it needs no probe.
        let Transfer { far, len, .. } = transfer;
        let is_one_word = len <= WORD && len.is_power_of_two() && far.is_multiple_of(len);
        let prefers_file = is_one_word && !transfer.would_tear_in_file();
        // SAFETY: the contracts are the same.
        unsafe {
            match !prefers_file && self.by_id(transfer) == Outcome::Done {
                true => Ok(()),
                false => self.by_file(transfer),
            }
        }
    }

    /// Fails where the process could not do it itself. The memory file, which ignores protection,
    /// is used only if there is no other way.
    ///
    /// # Safety
    ///
    /// As for [`KernelCopier::copy`].
    pub unsafe fn copy_as_permitted(&self, transfer: Transfer) -> Result<(), Fault> {
        // SAFETY: the contracts are the same.
        unsafe {
            match self.by_id(transfer) {
                Outcome::Done => Ok(()),
                Outcome::Protected => Err(Fault::Denied),
                Outcome::Unavailable => self.by_file(transfer),
            }
        }
    }

    unsafe fn by_id(&self, transfer: Transfer) -> Outcome {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.by_id.load(Relaxed) {
                false => Outcome::Unavailable,
                true if transfer.would_tear() => self.by_id_through_buffer(transfer),
                true => self.call_by_id(transfer),
            }
        }
    }

    unsafe fn call_by_id(&self, transfer: Transfer) -> Outcome {
        let call = |part| {
            fence(AcqRel);
            // SAFETY: it lies within the bytes that the caller vouches for.
            unsafe { self.call_once_by_id(part) }
        };
        if IS_X86 {
            return call(transfer);
        }
        let parts = parts(transfer.direction, transfer.far, transfer.len);
        let mut outcomes = parts.map(|(offset, len)| call(transfer.part(offset, len)));
        outcomes.find(|outcome| *outcome != Outcome::Done).unwrap_or(Outcome::Done)
    }

    /// The kernel copies each local part separately and in order. It pins pages once for each
    /// remote part, which is the costly step, so the remote range is left whole.
    unsafe fn call_once_by_id(&self, Transfer { direction, far, near, len }: Transfer) -> Outcome {
        // The probe, three small words at each end, and the first, middle and last of the rest.
        let mut local = ArrayVec::<_, 10>::new();
        let mut scratch = 0u64;
        local.push(iovec(&raw mut scratch as usize, WORD));
        local.extend(parts(direction, far, len).map(|(at, part)| iovec(near as usize + at, part)));
        let remote =
            [iovec((self.probe.address as usize).wrapping_add(WORD), WORD), iovec(far, len)];
        let call = match direction {
            Direction::Read => libc::process_vm_readv,
            Direction::Write => libc::process_vm_writev,
        };
        // SAFETY: the local parts are `scratch` and the bytes that the caller vouches for.
        match unsafe {
            call(self.pid as i32, local.as_ptr(), local.len() as _, remote.as_ptr(), 2, 0)
        } {
            moved if moved == (len + WORD) as isize => Outcome::Done,
            -1 => {
                self.by_id.store(false, Relaxed);
                Outcome::Unavailable
            }
            _ => Outcome::Protected,
        }
    }

    /// Gives the kernel a well-placed copy of the near bytes instead of the bytes themselves.
    #[cold]
    unsafe fn by_id_through_buffer(&self, transfer: Transfer) -> Outcome {
        let Transfer { direction, far, len, .. } = transfer;
        // This serves a short copy, and a long one in many steps if memory has run out.
        let mut small = [MaybeUninit::<u8>::uninit(); 512];
        let large = (len + CLOSE > small.len()).then(Buffer::take).flatten();
        let (start, room) = match &large {
            Some(buffer) => (buffer.0, Buffer::LEN),
            None => (small.as_mut_ptr().cast(), small.len()),
        };
        let mut done = 0;
        while done < len {
            let whole_words = room - CLOSE - far.wrapping_add(done) % WORD;
            let chunk = transfer.part(done, whole_words.min(len - done));
            // A whole number of `CLOSE` apart is neither skewed nor close.
            let buffer = start.wrapping_add(chunk.far.wrapping_sub(start.addr()) % CLOSE);
            // SAFETY: the buffer has room for the chunk, whose near bytes the caller vouches for.
            unsafe {
                if direction == Direction::Write {
                    load_in_order(chunk.near, buffer, chunk.len);
                }
                match self.call_by_id(Transfer { near: buffer, ..chunk }) {
                    Outcome::Done => {}
                    failure => return failure,
                }
                if direction == Direction::Read {
                    store_in_order(buffer, chunk.near, chunk.len);
                }
            }
            done += chunk.len;
        }
        Outcome::Done
    }

    unsafe fn by_file(&self, transfer: Transfer) -> Result<(), Fault> {
        let Transfer { direction, far, len, .. } = transfer;
        // A write that ends just inside a page stores those last bytes together. Starting one at its
        // last word would tear that word.
        let end = far.wrapping_add(len) % PERIOD;
        let ends_at_edge =
            IS_X86 && direction == Direction::Write && end < NEAR + WORD && end <= len;
        let together = if ends_at_edge { end } else { 0 };
        let tail = Some((len - together, together)).filter(|_| together > 0);
        for (offset, part) in parts(direction, far, len - together).chain(tail) {
            let part = transfer.part(offset, part);
            fence(AcqRel);
            // SAFETY: each part lies within the bytes that the caller vouches for.
            unsafe {
                match part.would_tear_in_file() {
                    true => self.by_file_near_page_edge(part)?,
                    false => self.call_file(part)?,
                }
            }
        }
        Ok(())
    }

    /// Takes the bytes up to the next cache line apart, so that the rest starts at a good place.
    #[cold]
    unsafe fn by_file_near_page_edge(&self, transfer: Transfer) -> Result<(), Fault> {
        let skipped = transfer.far % CLOSE;
        let edge = transfer.part(0, transfer.len.min(CLOSE - skipped));
        // SAFETY: the parts lie within the bytes that the caller vouches for, or within `line`.
        unsafe {
            if transfer.direction == Direction::Read {
                let mut line = [0; CLOSE];
                let (far, near) = (edge.far - skipped, line.as_mut_ptr());
                self.call_file(Transfer { far, near, len: CLOSE, ..edge })?;
                store_in_order(line[skipped..].as_ptr(), edge.near, edge.len);
            } else {
                // A write cannot start earlier. This is the one case in which words may tear.
                self.call_file(edge)?;
            }
            match transfer.len - edge.len {
                0 => Ok(()),
                rest => self.call_file(transfer.part(edge.len, rest)),
            }
        }
    }

    unsafe fn call_file(&self, mut rest: Transfer) -> Result<(), Fault> {
        let call = match rest.direction {
            Direction::Read => libc::SYS_pread64,
            Direction::Write => libc::SYS_pwrite64,
        };
        // One call moves a page less than 2 GiB at most.
        while rest.len > 0 {
            // SAFETY: the caller vouches for the bytes. The raw call, unlike the C library's, is not
            // a point at which the thread can be cancelled.
            match unsafe {
                libc::syscall(call, self.file().as_raw_fd(), rest.near, rest.len, rest.far)
            } {
                moved @ 1.. => rest = rest.part(moved as usize, rest.len - moved as usize),
                // The file of a process that has died is empty.
                0 => return Err(Fault::Gone),
                _ if rustix::io::pread(&self.file, &mut [0], 0) == Ok(0) => {
                    return Err(Fault::Gone);
                }
                _ => return Err(Fault::Denied),
            }
        }
        Ok(())
    }
}
