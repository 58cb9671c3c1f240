//! Memory regions and their keys.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::Poll;

use rustc_hash::{FxHashMap, FxHashSet};
use softib_device::memory::{Extent, ProcessMemory};
use softib_device::protocol::{Handle, Register, Registered};
use softib_device::shared::{KeyTable, Region};
use softib_device::{Errno, Error, Result, limits};
use softib_transport::{Access, Fault, Random, Segment};

use super::registry::{Home, Kind};
use super::{Adapters, Table};

/// Freed slots rest until this many have gathered, so that a stale key stays stale for long.
const RESTING_SLOTS: usize = 256;

/// The daemon's own copy of a region, with all its extents and not only the largest.
pub struct LiveRegion {
    region: Region,
    pub extents: Vec<Extent>,
    pub memory: Rc<ProcessMemory>,
}

pub struct Regions {
    table: KeyTable,
    live: FxHashMap<u32, LiveRegion>,
    /// The key of each region, until it is withdrawn and nobody is using it.
    keys: Table<u32>,
    /// The last key of each free slot.
    free: VecDeque<u32>,
    slots: u32,
    /// Where strangers can send packets, whole keys are drawn at random instead.
    random: Option<Random>,
    taken: FxHashSet<u32>,
}

impl Regions {
    pub fn new(is_exposed: bool) -> Result<Self> {
        let table = KeyTable::create()?;
        Ok(Self {
            table,
            live: FxHashMap::default(),
            keys: Table::default(),
            free: VecDeque::new(),
            slots: 1,
            random: is_exposed.then(Random::default),
            taken: FxHashSet::default(),
        })
    }

    pub fn table(&self) -> &KeyTable {
        &self.table
    }

    /// The region that grants this access, and the address of `range` in its process.
    pub fn locate(
        &self,
        domain: Handle,
        range: Segment,
        needs: Access,
    ) -> Result<(&LiveRegion, u64), Fault> {
        let live = self.live.get(&range.key).ok_or(Fault::Denied)?;
        Ok((live, live.region.locate(domain, range, needs).ok_or(Fault::Denied)?))
    }

    /// A key whose slot is free, and is now taken.
    fn fresh_key(&mut self) -> Result<u32> {
        let exhausted = || Error::new(Errno::NOMEM, "the fabric has no memory keys left");
        if let Some(random) = &mut self.random {
            let keys = std::iter::repeat_with(|| random.draw() % (KeyTable::SLOTS << 8));
            return keys
                .take(1000)
                .find(|key| key >> 8 != 0 && self.taken.insert(key >> 8))
                .ok_or_else(exhausted);
        }
        if self.free.len() > RESTING_SLOTS || self.slots == KeyTable::SLOTS {
            return self
                .free
                .pop_front()
                .map(|last| last & !0xff | last.wrapping_add(1) & 0xff)
                .ok_or_else(exhausted);
        }
        self.slots += 1;
        Ok((self.slots - 1) << 8)
    }

    fn free_key(&mut self, key: u32) {
        match self.taken.remove(&(key >> 8)) {
            true => self.table.trim(key),
            false => self.free.push_back(key),
        }
    }

    fn publish(&mut self, handle: Handle, live: LiveRegion) -> Result<u32> {
        let key = self.fresh_key()?;
        self.table.publish(key, handle, &live.region).inspect_err(|_| self.free_key(key))?;
        self.live.insert(key, live);
        self.keys.insert(handle, key);
        Ok(key)
    }
}

fn check(request: &Register, extents: &[Extent]) -> Result<()> {
    let Register { address, length, iova, access, .. } = *request;
    if length > limits::MAX_REGION_SIZE || address.max(iova).checked_add(length).is_none() {
        return Err(Error::invalid(format!("a region cannot have {length} bytes at {address:#x}")));
    }
    if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
        && !access.contains(Access::LOCAL_WRITE)
    {
        return Err(Error::invalid("remote write and atomic access need local write access too"));
    }
    // Adapters translate by pages, and atomics rely on a word's alignment being kept.
    if !(address ^ iova).is_multiple_of(rustix::param::page_size() as u64) {
        return Err(Error::invalid("a region's iova must have its address's offset within a page"));
    }
    let end_of = |end: u64, next: &Extent| {
        next.address.checked_add(next.length).filter(|_| end <= next.address)
    };
    extents
        .iter()
        .try_fold(0, end_of)
        .map(drop)
        .ok_or_else(|| Error::invalid("a region's extents are out of order"))
}

impl Adapters {
    pub(super) fn register(
        &mut self,
        caller: Handle,
        request: Register,
        extents: Vec<Extent>,
    ) -> Result<Registered> {
        let Register { address, length, iova, domain, access } = request;
        let home = Home { process: caller, ..self.home_of(caller, domain, Kind::Domain)? };
        check(&request, &extents)?;
        let mapped = Extent::largest(&extents);
        let region = Region { domain, process: caller, access, iova, address, length, mapped };
        let live = LiveRegion { region, extents, memory: self.processes[&caller].memory.clone() };

        let handle = self.registry.insert(Kind::Region, home, &[domain])?;
        let key =
            self.regions.publish(handle, live).inspect_err(|_| self.registry.remove(handle))?;
        Ok(Registered { handle, key })
    }

    /// Ready once nothing can touch the region's memory any more.
    pub(super) fn revoke(&mut self, region: Handle) -> Poll<()> {
        let Some(&key) = self.regions.keys.get(&region) else { return Poll::Ready(()) };
        self.regions.live.remove(&key);
        self.regions.table.withdraw(key);
        if self.processes.values().any(|process| process.alive && process.block.is_using(key)) {
            return Poll::Pending;
        }
        self.regions.keys.remove(&region);
        self.regions.free_key(key);
        Poll::Ready(())
    }
}
