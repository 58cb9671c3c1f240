//! Allocates the space of one half of an arena.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::ArenaPart;
use crate::{Errno, Error, Result};

const SMALLEST: u64 = 128;
const CLASSES: usize = u64::BITS as usize;

/// Sizes are rounded up to powers of two. The file is sparse, so that wastes no memory.
pub struct Allocator {
    part: Arc<ArenaPart>,
    /// The process that clears what is freed. A forked child must not clear its parent's space.
    owner: AtomicU32,
    space: Mutex<Space>,
}

struct Space {
    end: u64,
    /// Offsets that are free again, by the logarithm of their size.
    free: [Vec<u64>; CLASSES],
}

/// Zeroed space, which is returned on drop.
pub struct Allocation {
    allocator: Arc<Allocator>,
    offset: u64,
    size: u64,
}

impl Allocator {
    pub fn new(part: Arc<ArenaPart>) -> Arc<Self> {
        let space = Mutex::new(Space { end: 0, free: [const { Vec::new() }; CLASSES] });
        Arc::new(Self { part, owner: std::process::id().into(), space })
    }

    /// Stops clearing freed space, which from now on keeps its contents.
    pub fn abandon(&self) {
        self.owner.store(0, Relaxed);
    }

    /// Allocates zeroed space. An allocation of a page or more is page-aligned.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Allocation> {
        let full = || {
            let reason = format!(
                "no room for {len} bytes in {} KiB of shared memory, which `ulimit -f` bounds",
                self.part.size() >> 10
            );
            Error::new(Errno::NOMEM, reason)
        };
        let size = (len as u64).max(SMALLEST).checked_next_power_of_two().ok_or_else(full)?;
        let mut space = self.space.lock().map_err(|_| full())?;
        let offset = match space.free[size.ilog2() as usize].pop() {
            Some(offset) => offset,
            None => {
                let offset =
                    space.end.next_multiple_of(size.min(rustix::param::page_size() as u64));
                space.end =
                    Some(offset + size).filter(|&end| end <= self.part.size()).ok_or_else(full)?;
                offset
            }
        };
        Ok(Allocation { allocator: self.clone(), offset, size })
    }
}

impl Allocation {
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn part(&self) -> &Arc<ArenaPart> {
        &self.allocator.part
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.allocator.owner.load(Relaxed) == std::process::id()
            && self.part().clear(self.offset, self.size).is_ok()
            && let Ok(mut space) = self.allocator.space.lock()
        {
            space.free[self.size.ilog2() as usize].push(self.offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Arena;
    use super::*;

    #[test]
    fn freed_space_comes_back_zeroed_and_spares_its_neighbour() {
        let part = Arena::create().unwrap().data;
        let allocator = Allocator::new(part.clone());
        for len in [100, 10_000] {
            let [first, second] = [(); 2].map(|()| allocator.allocate(len).unwrap());
            let bytes = |offset| part.block::<[AtomicU32; 0]>(offset, len).unwrap();
            [&first, &second]
                .iter()
                .for_each(|each| bytes(each.offset()).write(0, &vec![1u8; len]));
            let offset = first.offset();
            drop(first);
            assert_eq!(allocator.allocate(len).unwrap().offset(), offset);
            assert_eq!(bytes(offset).read::<u8>(len - 1), Some(0));
            assert_eq!(bytes(second.offset()).read::<u8>(0), Some(1));
        }
        assert_eq!(allocator.allocate(usize::MAX).err().unwrap().errno, Errno::NOMEM);
    }
}
