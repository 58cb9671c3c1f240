//! Shared files, their mappings, and checked access to what lies in them.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use rustix::fs::{FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::Resource;
use softib_transport::Sge;

use super::SgeList;
use crate::memory::{prefetch, store_in_order};
use crate::protocol::Record;
use crate::{Closable, Errno, Error, Result};

/// A type that may be borrowed from shared memory.
///
/// # Safety
///
/// Every bit pattern must be valid, and every byte that is read must lie in an atomic.
pub unsafe trait Shared: Sync {}

// SAFETY: it is an atomic integer.
unsafe impl Shared for AtomicU32 {}
// SAFETY: it is an atomic integer.
unsafe impl Shared for AtomicU64 {}
// SAFETY: an array holds nothing but its elements.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] {}

/// A sparse file that can never shrink, so that no mapping of it can fault. It has two equal
/// halves, each of `half_len` bytes, or of less if `ulimit -f` allows no more.
pub(super) fn sealed_file(name: &str, half_len: u64) -> Result<OwnedFd> {
    const SMALLEST: u64 = 512 << 10;
    let limit = rustix::process::getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    if limit < SMALLEST {
        let reason = format!(
            "shared memory needs files of {} KiB, and `ulimit -f` allows {}",
            SMALLEST >> 10,
            limit >> 10
        );
        return Err(Error::new(Errno::FBIG, reason));
    }
    let create = || {
        let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, (2 * half_len).min(1 << limit.ilog2()))?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    };
    create().map_err(Error::during("create shared memory"))
}

/// The length of each half of a file from [`sealed_file`].
pub(super) fn half_len(file: impl AsFd) -> Result<u64> {
    let status = rustix::fs::fstat(file).map_err(Error::during("open shared memory"))?;
    Ok(status.st_size as u64 / 2)
}

/// Opens `file` again, as a new open file description that shares no lock and no access mode with
/// it.
pub fn reopen(file: impl AsFd, flags: OFlags) -> Result<OwnedFd, Errno> {
    let path = format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd());
    rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty())
}

/// The one shared file of a process.
#[derive(Clone)]
pub struct Arena {
    /// The half that holds queues, which the daemon allocates.
    pub queues: Arc<ArenaPart>,
    /// The half that the process allocates, for buffers and for pages that it adopts.
    pub data: Arc<ArenaPart>,
}

impl Arena {
    const PART_LEN: u64 = 1 << 40;

    pub fn create() -> Result<Self> {
        Self::open(sealed_file("softib", Self::PART_LEN)?)
    }

    /// Opens an arena that is left out of core files.
    pub fn open(file: OwnedFd) -> Result<Self> {
        Self::open_with(file, Usage::Shared)
    }

    /// Opens the arena of a program whose buffers exist only in the data half, which core files
    /// then include.
    pub fn open_with_buffers(file: OwnedFd) -> Result<Self> {
        Self::open_with(file, Usage::Buffers)
    }

    pub fn create_with_buffers() -> Result<Self> {
        Self::open_with_buffers(sealed_file("softib", Self::PART_LEN)?)
    }

    fn open_with(file: OwnedFd, data: Usage) -> Result<Self> {
        let len = half_len(&file)?;
        let file = Arc::new(Closable::from(file));
        let queues = ArenaPart::new(file.clone(), 0..len, Usage::Shared);
        Ok(Self { queues, data: ArenaPart::new(file, len..2 * len, data) })
    }
}

/// How an [`ArenaPart`] is mapped. Only buffers go into core files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Usage {
    ReadOnly,
    Shared,
    Buffers,
    /// The process with this id alone has the mapping. A forked child does not.
    Uninherited(u32),
}

const VIEWS: usize = 41;

/// A part of a sealed file, mapped as far as it has been needed.
///
/// Mapping all of it would defeat `mlockall` and address-space limits. So it grows by mapping a
/// view twice as large, and keeps the older views, into which pointers stay valid.
pub struct ArenaPart {
    file: Arc<Closable>,
    range: Range<u64>,
    usage: Usage,
    /// The view at index `n` covers the first 2^n bytes.
    views: [AtomicPtr<u8>; VIEWS],
    largest: AtomicU32,
}

impl ArenaPart {
    const SMALLEST_VIEW: u64 = 1 << 18;

    /// The length of `range` is a power of two.
    pub(super) fn new(file: Arc<Closable>, range: Range<u64>, usage: Usage) -> Arc<Self> {
        let views = [const { AtomicPtr::new(ptr::null_mut()) }; VIEWS];
        Arc::new(Self { file, range, usage, views, largest: AtomicU32::new(0) })
    }

    /// Closes the file, also for any other part of it. What is mapped already stays mapped.
    pub fn close_file(&self) {
        self.file.close();
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn file_offset(&self, offset: u64) -> u64 {
        self.range.start + offset
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// A pointer to `len` bytes at `offset`, valid for as long as `self` lives.
    #[inline]
    pub fn map(&self, offset: u64, len: u64) -> Result<NonNull<u8>, Errno> {
        let end = offset.checked_add(len).ok_or(Errno::FAULT)?;
        let order = self.largest.load(Acquire);
        let view = match NonNull::new(self.views[order as usize].load(Acquire)) {
            Some(view) if end <= 1 << order => view,
            _ => self.grow(end)?,
        };
        // SAFETY: the view covers `end` bytes, and `offset` is at most that.
        Ok(unsafe { view.add(offset as usize) })
    }

    #[cold]
    fn grow(&self, end: u64) -> Result<NonNull<u8>, Errno> {
        if end > self.size() {
            return Err(Errno::FAULT);
        }
        let len = end.max(Self::SMALLEST_VIEW.min(self.size())).next_power_of_two() as usize;
        let order = len.trailing_zeros();
        let new = self.map_view(len)?;
        let slot = &self.views[order as usize];
        let view = match slot.compare_exchange(ptr::null_mut(), new.cast(), AcqRel, Acquire) {
            Ok(_) => new.cast(),
            Err(earlier) => {
                // SAFETY: another thread's view won, and nothing has seen this one.
                let _ = unsafe { rustix::mm::munmap(new, len) };
                earlier
            }
        };
        self.largest.fetch_max(order, AcqRel);
        NonNull::new(view).ok_or(Errno::FAULT)
    }

    fn map_view(&self, len: usize) -> Result<*mut std::ffi::c_void, Errno> {
        let mut rights = ProtFlags::READ;
        rights.set(ProtFlags::WRITE, self.usage != Usage::ReadOnly);
        let advice: &[_] = match self.usage {
            Usage::Buffers => &[],
            Usage::ReadOnly | Usage::Shared => &[Advice::LinuxDontDump],
            Usage::Uninherited(_) => &[Advice::LinuxDontDump, Advice::LinuxDontFork],
        };
        // SAFETY: the kernel picks the address, so nothing is replaced. No advice changes contents.
        unsafe {
            let anywhere = ptr::null_mut();
            let start = self.range.start;
            let view =
                rustix::mm::mmap(anywhere, len, rights, MapFlags::SHARED, self.file(), start)?;
            advice.iter().for_each(|&advice| _ = rustix::mm::madvise(view, len, advice));
            Ok(view)
        }
    }

    /// Makes a range read as zeros, and gives its whole pages back to the kernel.
    pub(super) fn clear(&self, offset: u64, len: u64) -> Result<(), Errno> {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(self.file(), mode, self.file_offset(offset), len)
        })
    }

    pub(super) fn block<H: Shared>(self: &Arc<Self>, offset: u64, len: usize) -> Result<Block<H>> {
        if !offset.is_multiple_of(BLOCK_ALIGN as u64) || len < size_of::<H>() {
            return Err(Error::new(Errno::FAULT, "a shared queue is misplaced"));
        }
        let start = self.map(offset, len as u64).map_err(Error::during("map shared memory"))?;
        Ok(Block { start, len, _part: self.clone(), header: PhantomData })
    }
}

impl Drop for ArenaPart {
    fn drop(&mut self) {
        // A child has something else at those addresses, if anything.
        if matches!(self.usage, Usage::Uninherited(owner) if owner != std::process::id()) {
            return;
        }
        for (order, view) in self.views.iter_mut().enumerate() {
            if !view.get_mut().is_null() {
                // SAFETY: pointers into a view are valid only while the `ArenaPart` lives.
                let _ = unsafe { rustix::mm::munmap(view.get_mut().cast(), 1 << order) };
            }
        }
    }
}

const BLOCK_ALIGN: usize = 64;

/// A header, and the bytes after it. Offsets count from the header's start, and one that is out
/// of range or misaligned is a panic: callers compute them from their own geometry.
pub(super) struct Block<H> {
    start: NonNull<u8>,
    len: usize,
    _part: Arc<ArenaPart>,
    header: PhantomData<H>,
}

// SAFETY: the memory is shared between processes already, and is reached by atomics and copies.
unsafe impl<H: Shared> Send for Block<H> {}
// SAFETY: as for `Send`.
unsafe impl<H: Shared> Sync for Block<H> {}

impl<H> Clone for Block<H> {
    fn clone(&self) -> Self {
        Self { _part: self._part.clone(), ..*self }
    }
}

impl<H: Shared> Deref for Block<H> {
    type Target = H;

    #[inline]
    fn deref(&self) -> &H {
        const { assert!(align_of::<H>() <= BLOCK_ALIGN) };
        // SAFETY: `ArenaPart::block` checked the size and alignment, and `H` is `Shared`.
        unsafe { self.start.cast().as_ref() }
    }
}

impl<H> Block<H> {
    /// The part at `offset`, as a block of its own.
    pub fn part<T: Shared>(&self, offset: usize) -> Block<T> {
        let start = NonNull::from(self.get::<T>(offset)).cast();
        Block { start, len: size_of::<T>(), _part: self._part.clone(), header: PhantomData }
    }

    /// All from `offset` on, as a block of its own.
    pub fn rest<T: Shared>(&self, offset: usize) -> Block<T> {
        let (start, len) = (NonNull::new(self.pointer::<T>(offset, 1)), self.len - offset);
        let start = start.expect("it lies in a mapping").cast();
        Block { start, len, _part: self._part.clone(), header: PhantomData }
    }

    #[inline(always)]
    fn pointer<T>(&self, offset: usize, count: usize) -> *mut T {
        assert!(offset.checked_add(count * size_of::<T>()).is_some_and(|end| end <= self.len));
        assert!(align_of::<T>() <= BLOCK_ALIGN && offset.is_multiple_of(align_of::<T>()));
        // SAFETY: the offset was just checked to lie in the block.
        unsafe { self.start.add(offset).cast().as_ptr() }
    }

    #[inline]
    pub fn get<T: Shared>(&self, offset: usize) -> &T {
        // SAFETY: the pointer is in range and aligned, and `T` is `Shared`.
        unsafe { &*self.pointer(offset, 1) }
    }

    /// Copies a record out once, and returns it if the copy is valid.
    #[inline(always)]
    pub fn read<T: Record>(&self, offset: usize) -> Option<T> {
        // SAFETY: the pointer is in range and aligned. A concurrent writer can only garble the copy.
        let copy = unsafe { self.pointer::<MaybeUninit<T>>(offset, 1).read_volatile() };
        // SAFETY: mapped memory is initialised, and a `Record` has no padding to lose in the copy.
        let bytes = unsafe { std::slice::from_raw_parts(copy.as_ptr().cast(), size_of::<T>()) };
        T::try_read_from_bytes(bytes).ok()
    }

    /// As [`Block::read`], for a record that is too large to return cheaply.
    #[inline(always)]
    pub fn read_into<T: Record>(&self, offset: usize, into: &mut T) -> bool {
        // SAFETY: as in `read`. The copy is stored only once it has been found valid.
        unsafe {
            let copy = self.pointer::<MaybeUninit<T>>(offset, 1).read_volatile();
            let bytes = std::slice::from_raw_parts(copy.as_ptr().cast(), size_of::<T>());
            let is_valid = T::try_read_from_bytes(bytes).is_ok();
            if is_valid {
                ptr::from_mut(into).cast::<MaybeUninit<T>>().write(copy);
            }
            is_valid
        }
    }

    #[inline(always)]
    pub fn write_bytes(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the target is in range. No reference points at bytes outside atomics.
        unsafe { store_in_order(bytes.as_ptr(), self.pointer(offset, bytes.len()), bytes.len()) }
    }

    #[inline]
    pub fn read_bytes(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the source is in range, and cannot overlap a slice that is borrowed mutably.
        unsafe {
            into.as_mut_ptr().copy_from_nonoverlapping(self.pointer(offset, into.len()), into.len())
        }
    }

    #[inline(always)]
    pub fn read_sges(&self, offset: usize, count: u32, into: &mut SgeList) {
        into.clear();
        let offsets = (0..count as usize).map(|index| offset + index * size_of::<Sge>());
        offsets.filter_map(|offset| self.read(offset)).for_each(|sge| into.push(sge));
    }

    #[inline]
    pub fn write<T: Record>(&self, offset: usize, records: &[T]) {
        let into = self.pointer::<T>(offset, records.len());
        // SAFETY: the target is in range and aligned. No reference points at bytes outside atomics.
        unsafe { into.copy_from_nonoverlapping(records.as_ptr(), records.len()) }
    }

    /// Writes each word with one store. A reader that spins on the cache line may take it away
    /// between any two.
    #[inline(always)]
    pub fn write_words<const N: usize>(&self, offset: usize, words: [u64; N]) {
        let into = self.pointer::<u64>(offset, N);
        for (index, word) in words.into_iter().enumerate() {
            // SAFETY: as in `write`.
            unsafe { into.add(index).write_volatile(word) }
        }
    }

    #[inline]
    pub fn prefetch<const WRITE: bool>(&self, offset: usize) {
        prefetch::<WRITE>(self.start.as_ptr().wrapping_add(offset));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_block_outlives_the_growth_of_its_part() {
        let part = Arena::create().unwrap().queues;
        let early = part.block::<AtomicU32>(64, 4).unwrap();
        part.map(1 << 24, 1).unwrap();
        part.block::<AtomicU32>(64, 4).unwrap().store(7, Relaxed);
        assert_eq!(early.load(Relaxed), 7);
    }

    #[test]
    fn nothing_outside_the_part_is_mapped() {
        let part = Arena::create().unwrap().data;
        assert_eq!(part.map(part.size(), 1), Err(Errno::FAULT));
        assert_eq!(part.map(u64::MAX, 2), Err(Errno::FAULT));
        assert!(part.block::<AtomicU32>(4, 4).is_err());
    }
}
