//! Registered memory.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{BitOr, Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use softib_provider::{Region, Registration, SharedPages};
use softib_transport::{Access, Segment};

use crate::{Domain, Error, Result};

const WORD: usize = size_of::<u64>();

/// Pages and the region over them.
struct Registered {
    start: NonNull<u8>,
    len: usize,
    region: Box<dyn Region>,
    pages: ManuallyDrop<SharedPages>,
    domain: Domain,
}

// SAFETY: it owns the memory behind the pointer, and its users order their own accesses to that.
unsafe impl Send for Registered {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registered {}

impl Registered {
    fn new(domain: &Domain, len: usize, access: Access) -> Result<Self> {
        let create = || {
            // Whole words, so that `ExposedMemory` can use atomics throughout; and never nothing.
            let pages =
                domain.adapter().context().allocate(len.saturating_add(WORD) / WORD * WORD)?;
            let (start, length) = (pages.map()?, len.max(1) as u64);
            let address = start.as_ptr() as u64;
            let extents = &[pages.extent(address, 0, length)];
            let access = access | Access::LOCAL_WRITE;
            // SAFETY: the pages are freed only after the region is destroyed. A `Buffer` is lent
            // out only while no request names it, and `ExposedMemory` never is.
            let region = unsafe {
                domain.inner().register(Registration {
                    address,
                    length,
                    iova: address,
                    access,
                    extents,
                    ..Registration::default()
                })
            }?;
            Ok(Self { start, len, region, pages: ManuallyDrop::new(pages), domain: domain.clone() })
        };
        create().map_err(Error::new)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // If the adapter may still reach the pages, they must never be used for anything else.
        if self.region.destroy().is_ok() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.pages) };
        }
    }
}

/// Memory for this side of a request. No peer can name it.
///
/// It derefs to its first [`len`](slice::len) bytes, which are what a request sends or reads into.
pub struct Buffer {
    memory: Box<Registered>,
    len: usize,
}

impl Domain {
    /// Allocates and registers `len` zeroed bytes. Reuse buffers: this is far slower than a request.
    #[doc(alias = "ib_reg_mem", alias = "ibv_reg_mr")]
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        let limit = self.adapter().context().limits().message_size;
        if len > limit as usize {
            return Err(Error::invalid(format!(
                "a buffer of {len} bytes is longer than a message, which has {limit}"
            )));
        }
        Ok(Buffer { memory: Box::new(Registered::new(self, len, Access::empty())?), len })
    }

    /// Allocates `len` zeroed bytes that peers may reach as `access` says.
    pub fn expose(&self, len: usize, access: RemoteAccess) -> Result<ExposedMemory> {
        Registered::new(self, len, access.0).map(ExposedMemory)
    }
}

impl Buffer {
    /// The length that it was allocated with.
    pub fn capacity(&self) -> usize {
        self.memory.len
    }

    /// Changes the length, and no byte.
    ///
    /// # Panics
    ///
    /// If `len` is above the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(
            len <= self.capacity(),
            "a length of {len} is above the capacity of {}",
            self.capacity()
        );
        self.len = len;
    }

    pub(crate) fn domain(&self) -> &Domain {
        &self.memory.domain
    }

    pub(crate) fn segment(&self, len: usize) -> Segment {
        Segment {
            address: self.memory.start.as_ptr() as u64,
            length: len as u32,
            key: self.memory.region.local_key(),
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, and the adapter touches them only while a queue owns `self`.
        unsafe { std::slice::from_raw_parts(self.memory.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.memory.start.as_ptr(), self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("capacity", &self.capacity())
            .finish()
    }
}

/// What peers may do to [`ExposedMemory`]. Combine rights with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAccess(Access);

impl RemoteAccess {
    /// RDMA reads.
    pub const READ: Self = Self(Access::REMOTE_READ);
    /// RDMA writes.
    pub const WRITE: Self = Self(Access::REMOTE_WRITE);
    /// Compare-and-swap and fetch-and-add.
    pub const ATOMIC: Self = Self(Access::REMOTE_ATOMIC);
}

impl BitOr for RemoteAccess {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Memory that peers reach by themselves, at any time. So it is copied, and never lent.
pub struct ExposedMemory(Registered);

impl ExposedMemory {
    /// What a peer needs in order to reach it.
    pub fn remote(&self) -> RemoteMemory {
        let Registered { start, len, region, .. } = &self.0;
        RemoteMemory {
            address: start.as_ptr() as u64,
            length: *len as u64,
            key: region.remote_key(),
        }
    }

    /// Each word that holds some of the bytes, which of its bytes those are, and which of them all.
    fn words(
        &self,
        offset: usize,
        len: usize,
    ) -> impl Iterator<Item = (&AtomicU64, Range<usize>, Range<usize>)> {
        let size = self.0.len;
        assert!(
            offset <= size && len <= size - offset,
            "{len} bytes at {offset} are not all within {size}"
        );
        (offset / WORD..(offset + len).div_ceil(WORD)).map(move |index| {
            let (start, end) = (offset.max(index * WORD), (offset + len).min((index + 1) * WORD));
            // SAFETY: the allocation is aligned and ends with a whole word, and this process
            // reaches it only through such words.
            let word = unsafe { self.0.start.cast::<AtomicU64>().add(index).as_ref() };
            (word, start - index * WORD..end - index * WORD, start - offset..end - offset)
        })
    }

    /// Copies bytes out. Once the last bytes of an RDMA write have been seen, later calls see all of it.
    ///
    /// # Panics
    ///
    /// If the range does not lie within the memory.
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) {
        for (word, part, place) in self.words(offset, into.len()) {
            into[place].copy_from_slice(&word.load(Relaxed).to_ne_bytes()[part]);
        }
        fence(Acquire);
    }

    /// Copies bytes in.
    ///
    /// # Panics
    ///
    /// If the range does not lie within the memory.
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        fence(Release);
        for (word, part, place) in self.words(offset, bytes.len()) {
            match bytes[place.clone()].try_into() {
                Ok(whole) => word.store(u64::from_ne_bytes(whole), Relaxed),
                Err(_) => drop(word.update(Relaxed, Relaxed, |old| {
                    let mut merged = old.to_ne_bytes();
                    merged[part.clone()].copy_from_slice(&bytes[place.clone()]);
                    u64::from_ne_bytes(merged)
                })),
            }
        }
    }
}

impl fmt::Debug for ExposedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExposedMemory").field(&self.remote()).finish()
    }
}

/// A range of a peer's memory, and the key to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteMemory {
    /// The address of its first byte, as requests give it.
    pub address: u64,
    /// Its length in bytes.
    pub length: u64,
    /// The R_Key.
    pub key: u32,
}

impl RemoteMemory {
    /// From the values that a peer has sent.
    pub fn new(address: u64, length: u64, key: u32) -> Self {
        Self { address, length, key }
    }

    /// The part from `offset` on, which is empty if that is past the end.
    pub fn skip(self, offset: u64) -> Self {
        let offset = offset.min(self.length);
        Self { address: self.address.wrapping_add(offset), length: self.length - offset, ..self }
    }
}
