//! Reaching the registered memory of a process.
//!
//! Bytes that lie in an [`Extent`] are in the process's arena and are reached through a mapping.
//! All others take a system call.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use softib_transport::{Atomic, Fault};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::shared::Window;

/// From this size on, `process_vm_writev` beats the memory file despite its greater fixed cost.
const BULK: usize = 8192;

/// The end of a write, which programs spin on, is stored after the rest.
const TAIL: usize = 8;

/// Bytes of a process that are a mapping of its arena's data window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Extent {
    pub address: u64,
    pub length: u64,
    pub offset: u64,
}

impl Extent {
    /// The one extent of a region that posters know of. They reach the rest by address.
    pub fn largest(extents: &[Self]) -> Self {
        extents.iter().max_by_key(|extent| extent.length).copied().unwrap_or_default()
    }
}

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

/// The first `len` bytes of a range, which are all reached in one way.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// Null if they are not mapped here.
    pub mapped: *mut u8,
    pub len: usize,
}

/// The run at `address`, given the `extents` of its region in order of address.
#[inline]
pub fn first_run(
    data: &Window,
    extents: &[Extent],
    address: u64,
    len: usize,
) -> Result<Run, Fault> {
    let next =
        extents.partition_point(|extent| extent.address.wrapping_add(extent.length) <= address);
    let up_to = |room: u64| room.min(len as u64) as usize;
    Ok(match extents.get(next) {
        Some(extent) if extent.address <= address => {
            let skipped = address - extent.address;
            let len = up_to(extent.length - skipped);
            let mapped = data.map(extent.offset.wrapping_add(skipped), len as u64);
            Run { mapped: mapped.map_err(|_| Fault::Denied)?.as_ptr(), len }
        }
        Some(extent) => Run { mapped: std::ptr::null_mut(), len: up_to(extent.address - address) },
        None => Run { mapped: std::ptr::null_mut(), len },
    })
}

/// Starts to fetch a cache line that is about to be read, or written. Any address will do.
#[inline(always)]
pub fn prefetch<const WRITE: bool>(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        let line = line as usize;
        match WRITE {
            true => {
                std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, nomem, preserves_flags))
            }
            false => {
                std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, nomem, preserves_flags))
            }
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = line;
}

/// Copies `len` bytes so that the last become visible last, and an aligned last word all at once.
///
/// # Safety
///
/// Both ranges must be mapped, and no reference may point into the target.
#[inline(always)]
pub unsafe fn copy_in_order(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: every access lies within the `len` bytes that the caller vouches for.
    unsafe {
        if len < TAIL {
            for index in 0..len {
                fence(Release);
                to.add(index).write_volatile(from.add(index).read());
            }
            return;
        }
        let body = len - TAIL;
        let tail = from.add(body).cast::<u64>().read_unaligned();
        if body > 0 {
            from.copy_to(to, body);
        }
        fence(Release);
        let end = to.add(body);
        if end.cast::<u64>().is_aligned() {
            AtomicU64::from_ptr(end.cast()).store(tail, Relaxed);
        } else {
            for (index, byte) in tail.to_ne_bytes().into_iter().enumerate() {
                fence(Release);
                end.add(index).write_volatile(byte);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Read,
    Write,
}

/// The memory of one process, as seen from any process.
pub struct ProcessMemory {
    data: Arc<Window>,
    /// The process's own `/proc/self/mem`, which needs no ptrace right.
    file: OwnedFd,
    pid: u32,
    probe: Probe,
    /// Whether calls by process id have worked so far.
    by_id: AtomicBool,
}

fn iovec(address: usize, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address as *mut _, iov_len: len }
}

impl ProcessMemory {
    pub fn new(data: Arc<Window>, file: OwnedFd, pid: u32, probe: Probe) -> Self {
        let mut found = 0u64;
        let (local, remote) = (iovec(&raw mut found as usize, 8), iovec(probe.address as usize, 8));
        // SAFETY: the kernel writes at most eight bytes, into `found`.
        let read = unsafe { libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) };
        let by_id = AtomicBool::new(read == 8 && found == probe.value);
        Self { data, file, pid, probe, by_id }
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn read(&self, extents: &[Extent], address: u64, into: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: the slice is writable, and borrowed for the whole call.
        unsafe { self.read_raw(extents, address, into.as_mut_ptr(), into.len()) }
    }

    /// Fails where the process could not store itself. The memory file, which ignores protection, is
    /// used only if there is no other way.
    pub fn write_on_demand(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        if self.by_id.load(Relaxed) {
            let (scratch, body) = (0u64, bytes.len().saturating_sub(TAIL));
            let parts = |probe: usize, start: usize| {
                [
                    iovec(probe, 8),
                    iovec(start, body),
                    iovec(start.wrapping_add(body), bytes.len() - body),
                ]
            };
            let near = parts(&raw const scratch as usize, bytes.as_ptr() as usize);
            let far = parts(self.probe.address.wrapping_add(8) as usize, address as usize);
            // SAFETY: the kernel only reads the local parts, which are `scratch` and `bytes`.
            match unsafe {
                libc::process_vm_writev(self.pid as i32, near.as_ptr(), 3, far.as_ptr(), 3, 0)
            } {
                -1 => {}
                moved => {
                    return if moved == bytes.len() as isize + 8 {
                        Ok(())
                    } else {
                        Err(Fault::Denied)
                    };
                }
            }
        }
        self.write(&[], address, bytes)
    }

    pub fn write(&self, extents: &[Extent], address: u64, bytes: &[u8]) -> Result<(), Fault> {
        // SAFETY: the slice is readable.
        unsafe { self.write_raw(extents, address, bytes.as_ptr(), bytes.len()) }
    }

    /// # Safety
    ///
    /// `len` bytes at `into` must be writable, with no reference pointing at them.
    #[inline]
    pub unsafe fn read_raw(
        &self,
        extents: &[Extent],
        address: u64,
        into: *mut u8,
        len: usize,
    ) -> Result<(), Fault> {
        // SAFETY: passed on to the caller.
        unsafe { self.transfer(Direction::Read, extents, address, into, len) }
    }

    /// # Safety
    ///
    /// `len` bytes at `from` must be readable.
    #[inline]
    pub unsafe fn write_raw(
        &self,
        extents: &[Extent],
        address: u64,
        from: *const u8,
        len: usize,
    ) -> Result<(), Fault> {
        // SAFETY: passed on to the caller. In this direction the local bytes are only read.
        unsafe { self.transfer(Direction::Write, extents, address, from.cast_mut(), len) }
    }

    #[inline]
    unsafe fn transfer(
        &self,
        direction: Direction,
        extents: &[Extent],
        address: u64,
        local: *mut u8,
        len: usize,
    ) -> Result<(), Fault> {
        let mut done = 0;
        while done < len {
            let (address, local) = (address.wrapping_add(done as u64), local.wrapping_add(done));
            let run = first_run(&self.data, extents, address, len - done)?;
            // SAFETY: the caller vouches for the local bytes, and a mapped run lies in the data
            // window, into which no reference is ever made.
            unsafe {
                match direction {
                    _ if run.mapped.is_null() => {
                        self.by_kernel(direction, address, local, run.len)?
                    }
                    Direction::Read => copy_in_order(run.mapped, local, run.len),
                    Direction::Write => copy_in_order(local, run.mapped, run.len),
                }
            }
            done += run.len;
        }
        Ok(())
    }

    /// The kernel copies the parts of a vector in order, so the tail gets a part of its own.
    #[inline(never)]
    unsafe fn by_kernel(
        &self,
        direction: Direction,
        address: u64,
        local: *mut u8,
        len: usize,
    ) -> Result<(), Fault> {
        let body = len.saturating_sub(TAIL);
        let parts =
            |start: usize| [iovec(start, body), iovec(start.wrapping_add(body), len - body)];
        let near = parts(local as usize);
        if len >= BULK && self.by_id.load(Relaxed) {
            let (mut scratch, far) = (0u64, parts(address as usize));
            let near = [iovec(&raw mut scratch as usize, 8), near[0], near[1]];
            let far = [iovec(self.probe.address.wrapping_add(8) as usize, 8), far[0], far[1]];
            let call = match direction {
                Direction::Read => libc::process_vm_readv,
                Direction::Write => libc::process_vm_writev,
            };
            // SAFETY: the local parts are `scratch` and the bytes that the caller vouches for.
            match unsafe { call(self.pid as i32, near.as_ptr(), 3, far.as_ptr(), 3, 0) } {
                moved if moved == len as isize + 8 => return Ok(()),
                -1 => self.by_id.store(false, Relaxed),
                // The pages have been protected since, which does not stop the memory file.
                _ => {}
            }
        }

        let call = if direction == Direction::Read { libc::SYS_preadv } else { libc::SYS_pwritev };
        let near = &near[usize::from(body == 0)..];
        // SAFETY: the parts are the bytes that the caller vouches for. The raw call, unlike the C
        // library's, is not a point at which the thread can be cancelled.
        match unsafe {
            libc::syscall(call, self.file.as_raw_fd(), near.as_ptr(), near.len(), address, 0)
        } {
            moved if moved == len as libc::c_long => Ok(()),
            // The process may have died between the two parts. Its file then reads as empty.
            _ if rustix::io::pread(&self.file, &mut [0], 0) == Ok(0) => Err(Fault::Gone),
            _ => Err(Fault::Denied),
        }
    }

    /// Changes a word and returns what it held, if the word is mapped and aligned.
    #[inline]
    pub fn update_mapped(&self, extents: &[Extent], address: u64, atomic: Atomic) -> Option<u64> {
        let run = first_run(&self.data, extents, address, 8).ok()?;
        if run.mapped.is_null() || run.len < 8 || !run.mapped.cast::<u64>().is_aligned() {
            return None;
        }
        // SAFETY: the word is aligned and stays mapped while the window lives.
        let word = unsafe { AtomicU64::from_ptr(run.mapped.cast()) };
        Some(match atomic {
            Atomic::FetchAdd(addend) => word.fetch_add(addend, SeqCst),
            Atomic::CompareSwap { compare, swap } => {
                word.compare_exchange(compare, swap, SeqCst, SeqCst).unwrap_or_else(|found| found)
            }
        })
    }

    /// Changes any word. This is atomic for an unmapped one only because the daemon alone calls it.
    pub fn update(&self, extents: &[Extent], address: u64, atomic: Atomic) -> Result<u64, Fault> {
        if let Some(original) = self.update_mapped(extents, address, atomic) {
            return Ok(original);
        }
        let mut original = 0u64;
        self.read(extents, address, original.as_mut_bytes())?;
        if let Some(new) = atomic.apply(original) {
            self.write(extents, address, new.as_bytes())?;
        }
        Ok(original)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::shared::Arena;

    fn own_memory(probe: Probe) -> ProcessMemory {
        let file = File::options().read(true).write(true).open("/proc/self/mem").unwrap();
        ProcessMemory::new(Arena::create().unwrap().data, file.into(), std::process::id(), probe)
    }

    #[test]
    fn a_range_is_split_at_the_edges_of_its_extents() {
        let mut words = [7u64, 0];
        let good = Probe { address: words.as_mut_ptr() as u64, value: 7 };
        for probe in [good, Probe { value: 8, ..good }] {
            let (memory, mut random) = (own_memory(probe), fastrand::Rng::with_seed(3));
            let mut target = vec![0u8; 40_000];
            let base = target.as_mut_ptr() as u64;
            let extents = [(100, 0), (20_000, 8192)].map(|(start, offset)| Extent {
                address: base + start,
                length: 4096,
                offset,
            });
            let mut model = target.clone();
            for _ in 0..200 {
                let start = random.usize(..model.len());
                let longest = (model.len() - start).min(random.choice([20, 40_000]).unwrap());
                let bytes = &mut model[start..][..random.usize(..=longest)];
                random.fill(bytes);
                memory.write(&extents, base + start as u64, bytes).unwrap();
            }
            let mut found = vec![0; model.len()];
            memory.read(&extents, base, &mut found).unwrap();
            assert!(found == model);
            let target = std::hint::black_box(target);
            assert!(target[100..4196].iter().all(|&byte| byte == 0));
            assert!(target[4196..20_000] == model[4196..20_000]);
        }
    }

    #[test]
    fn an_address_that_is_not_mapped_is_denied() {
        assert_eq!(own_memory(Probe::default()).write(&[], 8, b"x"), Err(Fault::Denied));
    }
}
