//! The program's regions, by the pages that peers reach in them by address.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use softib_provider::Region;

use super::Pages;
use super::touched::Touched;

pub struct Entry {
    pub owner: u64,
    /// The adoptions that it has bytes in.
    pub adoptions: Vec<u64>,
    /// If any of these is unmapped, a peer's write would land in whatever is mapped there next.
    pub exposed: Vec<Pages>,
    pub region: Option<Arc<dyn Region>>,
}

#[derive(Default)]
pub struct Regions {
    entries: HashMap<u64, Entry>,
    /// The ends of exposed ranges, by their size's logarithm, their start and their region. Within
    /// one size, those that reach an address start in a known interval below it.
    exposed: BTreeMap<(u32, usize, u64), usize>,
}

impl Regions {
    pub fn insert(&mut self, id: u64, entry: Entry, touched: &Touched) {
        for pages in &entry.exposed {
            touched.add(pages);
            self.exposed.insert((pages.len().ilog2(), pages.start, id), pages.end);
        }
        self.entries.insert(id, entry);
    }

    pub fn bind(&mut self, id: u64, region: Arc<dyn Region>) {
        self.entries.entry(id).and_modify(|entry| entry.region = Some(region));
    }

    pub fn owned_by(&self, owner: u64) -> Vec<u64> {
        self.entries.iter().filter(|(_, entry)| entry.owner == owner).map(|(id, _)| *id).collect()
    }

    /// The regions that are exposed in `pages`.
    pub fn exposed_in(&self, pages: &Pages) -> Vec<(u64, Arc<dyn Region>)> {
        let of_size =
            |size: u32| (size, pages.start.saturating_sub(2 << size), 0)..(size, pages.end, 0);
        let nearby = (0..usize::BITS - 1).flat_map(|size| self.exposed.range(of_size(size)));
        let ids = nearby.filter(|(_, end)| **end > pages.start).map(|(&(.., id), _)| id);
        ids.filter_map(|id| Some((id, self.entries[&id].region.clone()?))).collect()
    }

    /// For a region that peers can no longer reach.
    pub fn conceal(&mut self, id: u64, touched: &Touched) -> Option<()> {
        for pages in self.entries.get_mut(&id)?.exposed.drain(..) {
            touched.remove(&pages);
            self.exposed.remove(&(pages.len().ilog2(), pages.start, id));
        }
        Some(())
    }

    pub fn remove(&mut self, id: u64, touched: &Touched) -> Option<Entry> {
        self.conceal(id, touched);
        self.entries.remove(&id)
    }
}
