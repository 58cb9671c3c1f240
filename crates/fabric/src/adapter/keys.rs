//! Handing out memory keys, and what each leads to.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::Poll;

use rustc_hash::{FxHashMap, FxHashSet};
use softib_device::memory::{Extent, ProcessMemory};
use softib_device::protocol::{Handle, RegionFlags};
use softib_device::shared::{KeyTable, Region};
use softib_device::{Errno, Error, Result};
use softib_transport::{Access, Atomic, Fault, Random, Segment, next_key};

use super::Table;
use super::commons::Pages;
use super::processes::Process;

/// Freed slots rest until this many have gathered, so that a stale key stays stale for long.
const RESTING_SLOTS: usize = 256;

/// The daemon's own copy of a region or a bound window, with all its extents and not only the largest.
#[derive(Clone)]
pub struct LiveRegion {
    pub region: Region,
    pub flags: RegionFlags,
    pub extents: Rc<[Extent]>,
    pub memory: Rc<ProcessMemory>,
    /// Memory of the adapter's own, which it keeps.
    pub pages: Option<Rc<Pages>>,
}

impl LiveRegion {
    pub fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        if self.flags.contains(RegionFlags::NULL) {
            into.fill(0);
            return Ok(());
        }
        self.memory.read(&self.extents, address, into)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        match self.flags {
            flags if flags.contains(RegionFlags::NULL) => Ok(()),
            flags if flags.contains(RegionFlags::ON_DEMAND) => {
                self.memory.write_on_demand(address, bytes)
            }
            _ => self.memory.write(&self.extents, address, bytes),
        }
    }

    /// Posters take what is not in the largest extent to be at its address, and to stay there.
    fn suits_posters(&self) -> bool {
        let is_scattered = self.flags.contains(RegionFlags::PHYSICAL) && self.extents.len() > 1;
        !is_scattered && !self.flags.intersects(RegionFlags::ON_DEMAND | RegionFlags::NULL)
    }
}

pub struct Keys {
    table: KeyTable,
    live: FxHashMap<u32, LiveRegion>,
    /// The latest key of each region and window, whose slot is its own for as long as it exists.
    keys: Table<u32>,
    /// The last key of each free slot.
    free: VecDeque<u32>,
    slots: u32,
    serial: u32,
    /// Where strangers can send packets, whole keys are drawn at random instead.
    random: Option<Random>,
    taken: FxHashSet<u32>,
}

impl Keys {
    pub fn new(is_exposed: bool) -> Result<Self> {
        Ok(Self {
            table: KeyTable::create()?,
            live: FxHashMap::default(),
            keys: Table::default(),
            free: VecDeque::new(),
            slots: 1,
            serial: 0,
            random: is_exposed.then(Random::default),
            taken: FxHashSet::default(),
        })
    }

    pub fn table(&self) -> &KeyTable {
        &self.table
    }

    pub fn key_of(&self, object: Handle) -> u32 {
        self.keys.get(&object).copied().unwrap_or(0)
    }

    /// `None` if its key has been withdrawn.
    pub fn get(&self, object: Handle) -> Option<&LiveRegion> {
        self.live.get(self.keys.get(&object)?)
    }

    /// The region that grants this access, and the address of `range` in its process.
    pub fn locate(
        &self,
        domain: Handle,
        queue_pair: Handle,
        range: Segment,
        needs: Access,
    ) -> Result<(&LiveRegion, u64), Fault> {
        let live = self.live.get(&range.key).ok_or(Fault::Denied)?;
        let scope = live.region.scope(domain, queue_pair);
        Ok((live, live.region.locate(scope, range, needs).ok_or(Fault::Denied)?))
    }

    pub fn update(&self, live: &LiveRegion, address: u64, atomic: Atomic) -> Result<u64, Fault> {
        if !live.flags.contains(RegionFlags::ON_DEMAND) {
            return live.memory.update(&live.extents, address, atomic);
        }
        // Through another region, posters may be changing the same word in its mapping.
        let is_beside = |other: &&LiveRegion| {
            Rc::ptr_eq(&other.memory, &live.memory) && !other.flags.contains(RegionFlags::PHYSICAL)
        };
        if let Some(original) = self
            .live
            .values()
            .filter(is_beside)
            .find_map(|other| live.memory.update_mapped(&other.extents, address, atomic))
        {
            return Ok(original);
        }
        let mut word = [0; 8];
        live.read(address, &mut word)?;
        let original = u64::from_ne_bytes(word);
        atomic
            .apply(original)
            .map_or(Ok(()), |new| live.write(address, &new.to_ne_bytes()))
            .map(|()| original)
    }

    /// Gives an object a slot, and returns a key of it that leads nowhere yet.
    pub fn reserve(&mut self, object: Handle) -> Result<u32> {
        let key = match &mut self.random {
            Some(random) => {
                let keys = std::iter::repeat_with(|| random.draw() % (KeyTable::SLOTS << 8));
                keys.take(1000).find(|key| key >> 8 != 0 && self.taken.insert(key >> 8))
            }
            None if self.free.len() > RESTING_SLOTS || self.slots == KeyTable::SLOTS => {
                self.free.pop_front().map(next_key)
            }
            None => {
                self.slots += 1;
                Some((self.slots - 1) << 8)
            }
        };
        let key = key.ok_or(Error::new(Errno::NOMEM, "the fabric has no memory keys left"))?;
        self.keys.insert(object, key);
        Ok(key)
    }

    /// Makes `key`, which is of the object's slot, its key. The earlier one must have been withdrawn.
    pub fn publish(&mut self, object: Handle, key: u32, live: Option<LiveRegion>) -> Result<()> {
        self.keys.insert(object, key);
        let Some(live) = live else { return Ok(()) };
        self.serial = self.serial.wrapping_add(1);
        let process = if live.suits_posters() { live.region.process } else { Handle::NONE };
        self.table.publish(key, self.serial, &Region { process, ..live.region })?;
        self.live.insert(key, live);
        Ok(())
    }

    /// Ready once nothing can touch memory by the object's key any more.
    pub fn withdraw(&mut self, object: Handle, processes: &Table<Process>) -> Poll<()> {
        let Some(&key) = self.keys.get(&object) else { return Poll::Ready(()) };
        self.close(object);
        match processes.values().any(|process| process.alive && process.block.is_using(key)) {
            true => Poll::Pending,
            false => Poll::Ready(()),
        }
    }

    /// Starts no more uses of the object's key, and does not wait for those under way.
    pub fn close(&mut self, object: Handle) {
        if self.live.remove(&self.key_of(object)).is_some() {
            self.table.withdraw(self.key_of(object));
        }
    }

    /// Frees the slot of an object whose key has been withdrawn.
    pub fn release(&mut self, object: Handle) {
        match self.keys.remove(&object) {
            Some(key) if self.taken.remove(&(key >> 8)) => self.table.trim(key),
            key => self.free.extend(key),
        }
    }
}
