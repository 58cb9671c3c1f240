//! Which pages are adopted, where they are mapped, and which regions hold them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use softib_provider::{Context, Extent, SharedPages};

use super::mappings::{self, Mapping};
use super::regions::{Entry, Regions};
use super::{Open, Pages, eligibility, fork, overlap, pages_around, swap};

/// Each adoption splits a mapping, and the kernel's lists of those grow slow and then full.
const MAX_ADOPTIONS: usize = 1024;
const MAX_ADOPTED_BYTES: usize = 64 << 30;

/// Each adoption also reads about all the others in `/proc`, so the later ones must be worth more.
fn may_follow(adoptions: usize, len: usize) -> bool {
    const OF_ANY_SIZE: usize = 256;
    adoptions < (len >> 10).clamp(OF_ANY_SIZE, MAX_ADOPTIONS)
}

struct Adoption {
    pages: SharedPages,
    inode: u64,
    len: usize,
    regions: usize,
}

/// Where a part of an adoption was last known to be mapped. The program may have unmapped it by a
/// call that no hook sees, so the kernel is asked before anything is done about it.
#[derive(Clone, Debug)]
pub struct Placement {
    pub pages: Pages,
    adoption: u64,
    /// How far into the adoption it starts.
    skipped: usize,
}

impl Placement {
    fn part(&self, pages: Pages) -> Self {
        Self {
            skipped: self.skipped + (pages.start - self.pages.start),
            pages,
            adoption: self.adoption,
        }
    }

    pub fn moved_to(&self, start: usize) -> Self {
        Self { pages: start..start + self.pages.len(), ..self.clone() }
    }
}

#[derive(Default)]
pub struct Ledger {
    pub regions: Regions,
    /// By the lease that made each.
    adoptions: HashMap<u64, Adoption>,
    placements: BTreeMap<usize, Placement>,
    pub has_adopted: bool,
    /// The leases of on-demand regions, and their owners.
    pub on_demand: HashMap<u64, u64>,
}

impl Open<'_> {
    /// The parts of placements that lie in `pages`, in order.
    pub(super) fn placed_in(&self, pages: &Pages) -> Vec<Placement> {
        let below = self.ledger.placements.range(..pages.end).rev().map(|(_, placement)| placement);
        let mut found: Vec<_> =
            below.map_while(|found| Some(found.part(overlap(&found.pages, pages)?))).collect();
        found.reverse();
        found
    }

    pub(super) fn place(&mut self, placement: Placement) {
        if !placement.pages.is_empty() {
            self.touched.add(&placement.pages);
            self.ledger.placements.insert(placement.pages.start, placement);
        }
    }

    /// Records that `pages` no longer map the shared file.
    pub(super) fn unplace(&mut self, pages: &Pages) {
        while let Some((&start, last)) = self.ledger.placements.range(..pages.end).next_back()
            && let Some(gone) = overlap(&last.pages, pages)
            && let Some(whole) = self.ledger.placements.remove(&start)
        {
            self.place(whole.part(whole.pages.start..gone.start));
            self.place(whole.part(gone.end..whole.pages.end));
            self.touched.remove(&whole.pages);
        }
    }

    pub(super) fn file_of(&self, placement: &Placement) -> std::os::fd::BorrowedFd<'_> {
        self.ledger.adoptions[&placement.adoption].pages.file().0
    }

    /// Brings the placements in `pages` into line with `mappings`, and returns each that is real
    /// with the part of a mapping that it is.
    pub(super) fn confirm(
        &mut self,
        pages: &Pages,
        mappings: &[Mapping],
    ) -> Vec<(Placement, Mapping)> {
        let mut confirmed = Vec::new();
        for placement in self.placed_in(pages) {
            let adoption = &self.ledger.adoptions[&placement.adoption];
            let mut is_gone = vec![placement.pages.clone()];
            for mapping in mappings::within(mappings, &placement.pages) {
                let part = placement.part(mapping.pages.clone());
                if mapping.inode == adoption.inode
                    && mapping.offset == adoption.pages.file().1 + part.skipped as u64
                {
                    let rest = is_gone.pop().unwrap_or_default();
                    is_gone.extend([rest.start..part.pages.start, part.pages.end..rest.end]);
                    confirmed.push((part, mapping));
                }
            }
            is_gone.iter().filter(|gap| !gap.is_empty()).for_each(|gap| self.unplace(gap));
        }
        confirmed
    }

    fn has_room(&self, len: usize) -> bool {
        let adoptions = &self.ledger.adoptions;
        may_follow(adoptions.len(), len)
            && adoptions.values().map(|adoption| adoption.len).sum::<usize>() + len
                <= MAX_ADOPTED_BYTES
    }

    fn adopt(&mut self, id: u64, context: &dyn Context, bytes: &Range<usize>) -> Option<()> {
        let candidate = eligibility::untouched(bytes, self.touched)?;
        let wanted = self.has_room(candidate.len())
            && self.ledger.on_demand.is_empty()
            && eligibility::is_enabled();
        let status = wanted.then(mappings::status)?.filter(|status| !status.pinned)?;
        let chosen = eligibility::choose(&candidate)?;
        let pages = context.allocate(chosen.len()).ok()?;
        let (file, offset) = pages.file();
        let inode = rustix::fs::fstat(file).ok()?.st_ino;
        fork::watch();
        // SAFETY: the pages were chosen as plain and faulted in, and no region touches them.
        let len = unsafe { swap::adopt(&chosen, file, offset, status.alone) };
        if len > 0 {
            self.ledger.has_adopted = true;
            self.ledger.adoptions.insert(id, Adoption { pages, inode, len, regions: 0 });
            self.place(Placement {
                pages: chosen.start..chosen.start + len,
                adoption: id,
                skipped: 0,
            });
        }
        Some(())
    }

    /// `None` if it cannot be found out which of the bytes are shared.
    pub(super) fn enter(
        &mut self,
        id: u64,
        owner: u64,
        context: &dyn Context,
        bytes: Range<usize>,
    ) -> Option<Vec<Extent>> {
        let around = |bytes: Range<usize>| {
            pages_around(bytes.start, bytes.len()).filter(|_| !bytes.is_empty())
        };
        let pages = around(bytes.clone())?;
        if !self.placed_in(&pages).is_empty() {
            self.confirm(&pages, &mappings::all()?);
        }
        self.adopt(id, context, &bytes);

        let (mut extents, mut adoptions) = (Vec::new(), Vec::new());
        for placement in self.placed_in(&bytes) {
            let adoption = self.ledger.adoptions.get_mut(&placement.adoption)?;
            let Placement { pages: part, skipped, .. } = &placement;
            // Pages that were adopted under an earlier daemon are in a file that this one lacks.
            if context.knows(&adoption.pages) {
                extents.push(adoption.pages.extent(
                    part.start as u64,
                    *skipped as u64,
                    part.len() as u64,
                ));
            }
            adoption.regions += 1;
            adoptions.push(placement.adoption);
        }
        let exposed = match Extent::largest(&extents) {
            Extent { length: 0, .. } => vec![pages],
            Extent { address, length, .. } => {
                let sides = [bytes.start..address as usize, (address + length) as usize..bytes.end];
                sides.into_iter().filter_map(around).collect()
            }
        };
        self.ledger.regions.insert(
            id,
            Entry { owner, adoptions, exposed, region: None },
            self.touched,
        );
        Some(extents)
    }

    pub(super) fn leave(&mut self, ids: &[u64]) {
        let mut released = false;
        for &id in ids {
            released |= self.ledger.on_demand.remove(&id).is_some();
            for adoption in self
                .ledger
                .regions
                .remove(id, self.touched)
                .into_iter()
                .flat_map(|entry| entry.adoptions)
            {
                self.ledger.adoptions.entry(adoption).and_modify(|adoption| {
                    adoption.regions -= 1;
                    released |= adoption.regions == 0;
                });
            }
        }
        if released && self.ledger.on_demand.is_empty() {
            self.give_back_unused();
        }
    }

    /// Pages that cannot be moved safely now stay adopted, and are tried again the next time.
    fn give_back_unused(&mut self) -> Option<()> {
        let Ledger { placements, adoptions, .. } = &*self.ledger;
        let unused =
            placements.values().filter(|placement| adoptions[&placement.adoption].regions == 0);
        let unused: Vec<_> = unused.map(|placement| placement.pages.clone()).collect();
        if let Some(last) = unused.last() {
            let (status, mappings) = (mappings::status()?, mappings::detailed(last.end)?);
            let confirmed: Vec<_> =
                unused.iter().flat_map(|pages| self.confirm(pages, &mappings)).collect();
            for (placement, mapping) in confirmed.into_iter().filter(|_| !status.pinned) {
                // SAFETY: no region holds the pages, and the kernel has just said where they are.
                let len =
                    unsafe { swap::give_back(&mapping, self.file_of(&placement), status.alone) };
                self.unplace(&(mapping.pages.start..mapping.pages.start + len));
            }
        }
        let Ledger { placements, adoptions, .. } = &mut *self.ledger;
        let placed: std::collections::HashSet<_> =
            placements.values().map(|placement| placement.adoption).collect();
        adoptions.retain(|id, adoption| adoption.regions > 0 || placed.contains(id));
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn larger_ranges_are_adopted_for_longer_but_not_for_ever() {
        let most = |len| (0..).take_while(|&adoptions| may_follow(adoptions, len)).count();
        assert_eq!([4 << 10, 512 << 10, 1 << 20, 1 << 30].map(most), [256, 512, 1024, 1024]);
    }
}
