//! Handing out memory keys, and what each leads to. An MR has one key for both lkey and rkey.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::task::Poll;

use rustc_hash::{FxHashMap, FxHashSet};
use softib_device::memory::{Extent, ProcessMemory};
use softib_device::protocol::{Backing, Handle, MrFlags, PdHandle, ProcessHandle, QpHandle};
use softib_device::shared::{Denial, Hazards, KeyTable, Mr};
use softib_device::{Errno, Error, Result};
use softib_transport::{Access, Atomic, Fault, Random, Sge, next_key};

use super::dm::Pages;
use super::process::Processes;
use crate::table::Table;

/// Freed slots rest until this many have gathered, so that a stale key stays stale for long.
const RESTING_SLOTS: usize = 256;

/// The most keys whose ends are remembered.
const MAX_RECORDS: usize = 1 << 16;

/// The daemon's own copy of a region or a bound window, with all its extents and not only the largest.
#[derive(Clone)]
pub struct LiveMr {
    pub mr: Mr,
    pub flags: MrFlags,
    pub backing: Backing,
    pub extents: Rc<[Extent]>,
    pub memory: Rc<ProcessMemory>,
    /// The device memory that it lies in, which it keeps alive.
    #[expect(dead_code, reason = "it is only held")]
    pub pages: Option<Rc<Pages>>,
    pub pin: Option<Rc<Pin>>,
    /// The same pages, if its adapter's model counts them against `RLIMIT_MEMLOCK`.
    pub charge: Option<Rc<Pin>>,
    /// The program has unmapped it. This is known only of a program that gets explanations.
    pub is_unmapped: bool,
}

/// A region's part of the memory that its process has locked.
pub struct Pin {
    pub bytes: u64,
    account: Rc<Cell<u64>>,
}

impl Pin {
    pub fn new(bytes: u64, account: &Rc<Cell<u64>>) -> Rc<Self> {
        account.update(|locked| locked + bytes);
        Rc::new(Self { bytes, account: account.clone() })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.account.update(|locked| locked - self.bytes);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Deregistered,
    Invalidated,
    Unmapped,
}

/// Why a key led to no memory.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    Unknown,
    Ended(Mr, Ending),
    Denied(Mr, Denial),
    Unreachable(Mr),
}

impl LiveMr {
    pub fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        if self.flags.contains(MrFlags::NULL) {
            into.fill(0);
            return Ok(());
        }
        self.memory.read(&self.extents, address, into)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        match self.flags {
            flags if flags.contains(MrFlags::NULL) => Ok(()),
            flags if flags.contains(MrFlags::ON_DEMAND) => {
                self.memory.write_on_demand(address, bytes)
            }
            _ => self.memory.write(&self.extents, address, bytes),
        }
    }

    /// Posters know only the largest extent. They take the rest of the MR to be at its address in
    /// the process and to stay there, which is untrue of physical and of moved pages.
    pub fn suits_posters(&self) -> bool {
        let has_left_its_address =
            self.flags.contains(MrFlags::PHYSICAL) || self.backing == Backing::Moved;
        let is_scattered = has_left_its_address && self.extents.len() > 1;
        !is_scattered && !self.flags.intersects(MrFlags::ON_DEMAND | MrFlags::NULL)
    }
}

pub struct Keys {
    table: KeyTable,
    live: Table<u32, LiveMr>,
    /// The latest key of each region and window, whose slot is its own for as long as it exists.
    keys: Table<Handle, u32>,
    /// The last key of each free slot.
    free: VecDeque<u32>,
    slots: u32,
    serial: u32,
    free_hazard_pages: VecDeque<u32>,
    hazard_pages: u32,
    /// Where strangers can send packets, whole keys are drawn at random instead.
    random: Option<Random>,
    taken: FxHashSet<u32>,
    /// What became of keys, while any program gets explanations.
    records: Option<FxHashMap<u32, (Mr, Ending)>>,
}

impl Keys {
    pub fn new(is_open_to_strangers: bool) -> Result<Self> {
        Ok(Self {
            table: KeyTable::create()?,
            live: Table::default(),
            keys: Table::default(),
            free: VecDeque::new(),
            slots: 1,
            serial: 0,
            free_hazard_pages: VecDeque::new(),
            hazard_pages: 0,
            random: is_open_to_strangers.then(Random::default),
            taken: FxHashSet::default(),
            records: None,
        })
    }

    pub fn table(&self) -> &KeyTable {
        &self.table
    }

    /// A page of hazards for a process that is attaching. It stays free until it is
    /// [taken](Self::take_hazard_page).
    pub fn next_hazard_page(&mut self) -> Result<(u32, Hazards)> {
        let pages = &self.table.hazard_pages;
        let free = &mut self.free_hazard_pages;
        // A process that was evicted goes on using its page.
        if free.front().is_none_or(|&oldest| pages.is_occupied(oldest)) {
            free.rotate_left(free.len().min(1));
            if self.hazard_pages == pages.capacity() {
                let reason = format!("the fabric has room for {} processes", self.hazard_pages);
                return Err(Error::new(Errno::NOMEM, reason));
            }
            free.push_front(self.hazard_pages);
            self.hazard_pages += 1;
        }
        Ok((free[0], self.table.open_hazards(free[0])?))
    }

    pub fn take_hazard_page(&mut self) {
        self.free_hazard_pages.pop_front();
    }

    pub fn free_hazard_page(&mut self, index: u32) {
        self.free_hazard_pages.push_back(index);
    }

    pub fn key_of(&self, object: Handle) -> u32 {
        self.keys.get(object).copied().unwrap_or(0)
    }

    pub fn all(&self) -> impl Iterator<Item = &LiveMr> {
        self.live.values()
    }

    /// What the key of an MR or MW leads to, unless it has been withdrawn.
    pub fn get(&self, object: Handle) -> Option<&LiveMr> {
        self.live.get(*self.keys.get(object)?)
    }

    pub fn with_key(&self, key: u32) -> Option<&LiveMr> {
        self.live.get(key)
    }

    /// The region that grants this access, and the address of `range` in its process.
    pub fn locate(
        &self,
        pd: PdHandle,
        qp: QpHandle,
        range: Sge,
        needs: Access,
    ) -> Result<(&LiveMr, u64), Refusal> {
        let live = self.live.get(range.key).ok_or_else(|| {
            let record = self.records.as_ref().and_then(|records| records.get(&range.key));
            record.map_or(Refusal::Unknown, |&(mr, ending)| Refusal::Ended(mr, ending))
        })?;
        let address = live.mr.locate(pd, qp, range, needs);
        Ok((live, address.map_err(|denial| Refusal::Denied(live.mr, denial))?))
    }

    pub fn keep_records(&mut self, is_wanted: bool) {
        self.records = is_wanted.then(|| self.records.take().unwrap_or_default());
    }

    /// Returns the regions that have lost memory for the first time. Posters lose their keys, so that
    /// the engine sees any further use.
    pub fn mark_unmapped(
        &mut self,
        process: ProcessHandle,
        addresses: Range<u64>,
    ) -> Vec<(u32, Mr)> {
        let is_hit = |LiveMr { mr, flags, pin, is_unmapped, .. }: &LiveMr| {
            mr.process == process
                && pin.is_some()
                && !flags.contains(MrFlags::PHYSICAL)
                && !is_unmapped
                && mr.address < addresses.end
                && addresses.start < mr.address + mr.length
        };
        let hit = self.live.iter_mut().filter(|(_, live)| is_hit(live));
        hit.map(|(key, live)| {
            live.is_unmapped = true;
            self.table.withdraw(key);
            (key, live.mr)
        })
        .collect()
    }

    pub fn update(&self, live: &LiveMr, address: u64, atomic: Atomic) -> Result<u64, Fault> {
        if !live.flags.contains(MrFlags::ON_DEMAND) {
            return live.memory.update(&live.extents, address, atomic);
        }
        // Through another region, posters may be changing the same word in its mapping.
        let is_beside = |other: &&LiveMr| {
            Rc::ptr_eq(&other.memory, &live.memory) && !other.flags.contains(MrFlags::PHYSICAL)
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
        let capacity = self.table.capacity();
        let key = match &mut self.random {
            Some(random) => {
                let keys = std::iter::repeat_with(|| random.draw() % (capacity << 8));
                keys.take(1000).find(|key| key >> 8 != 0 && self.taken.insert(key >> 8))
            }
            None if self.free.len() > RESTING_SLOTS || self.slots == capacity => {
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
    pub fn publish(&mut self, object: Handle, key: u32, live: Option<LiveMr>) -> Result<()> {
        self.keys.insert(object, key);
        let Some(live) = live else { return Ok(()) };
        self.serial = self.serial.wrapping_add(1);
        let process = if live.suits_posters() { live.mr.process } else { ProcessHandle::NONE };
        self.table.publish(key, self.serial, &Mr { process, ..live.mr })?;
        self.live.insert(key, live);
        Ok(())
    }

    /// Ready once nothing can touch memory by the object's key any more.
    pub fn withdraw(&mut self, object: Handle, processes: &Processes) -> Poll<()> {
        let Some(&key) = self.keys.get(object) else { return Poll::Ready(()) };
        self.close(object);
        match processes.values().any(|process| process.alive && process.hazards.is_using(key)) {
            true => Poll::Pending,
            false => Poll::Ready(()),
        }
    }

    /// Starts no more uses of the object's key, and does not wait for those under way.
    pub fn close(&mut self, object: Handle) {
        let key = self.key_of(object);
        let Some(LiveMr { mr, is_unmapped, .. }) = self.live.remove(key) else { return };
        self.table.withdraw(key);
        if let Some(records) = &mut self.records {
            if records.len() == MAX_RECORDS {
                records.clear();
            }
            let ending = if is_unmapped {
                Ending::Unmapped
            } else if mr.is_mw {
                Ending::Invalidated
            } else {
                Ending::Deregistered
            };
            records.insert(key, (mr, ending));
        }
    }

    /// Frees the slot of an object whose key has been withdrawn.
    pub fn release(&mut self, object: Handle) {
        match self.keys.remove(object) {
            Some(key) if self.taken.remove(&(key >> 8)) => self.table.trim(key),
            key => self.free.extend(key),
        }
    }
}
