//! Adoption: moving the pages that a program registers into its shared file, so that peers reach
//! them with plain loads and stores.
//!
//! It is an optimisation. Wherever a condition is in doubt the pages stay as they are, and peers
//! reach them through the kernel. `docs/memory.md` has the rules and their reasons.

mod eligibility;
mod fork;
mod hooks;
mod ledger;
mod mappings;
mod regions;
mod swap;
mod touched;

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use softib_provider::{Context, Errno, Error, Extent, ForkLocal, Region, Result, lock};

use self::ledger::Ledger;
use self::touched::Touched;

/// Addresses, from the start of one page to the start of another.
type Pages = Range<usize>;

fn page_size() -> usize {
    rustix::param::page_size()
}

/// The pages that hold any of these bytes.
fn pages_around(address: usize, length: usize) -> Option<Pages> {
    Some(
        address - address % page_size()
            ..address.checked_add(length)?.checked_next_multiple_of(page_size())?,
    )
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}

/// A forked child starts with none of this: its copies of adopted pages are private.
#[derive(Default)]
struct State {
    touched: Touched,
    ledger: Mutex<Ledger>,
}

static STATE: ForkLocal<State> = ForkLocal::new();

thread_local! {
    /// The ledger allocates, and an allocator may call the hooks.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

struct Open<'a> {
    ledger: MutexGuard<'a, Ledger>,
    touched: &'a Touched,
}

impl State {
    /// `None` if this thread has it open already.
    fn open(&self) -> Option<Open<'_>> {
        (!INSIDE.replace(true)).then(|| Open { ledger: lock(&self.ledger), touched: &self.touched })
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        INSIDE.set(false);
    }
}

/// A region's entry in the ledger. Drop it only after the region is destroyed.
pub struct Lease(u64);

/// Enters a region that is about to be registered, and adopts what it can of it. Returns the
/// parts that are in the shared file. `owner` names the context for [`release_all`].
pub fn lease(
    context: &dyn Context,
    owner: u64,
    address: usize,
    length: usize,
) -> Result<(Lease, Vec<Extent>)> {
    let lease = Lease::new();
    let is_plausible = (1..=context.limits().region_size).contains(&(length as u64))
        && pages_around(address, length).is_some_and(|pages| mappings::is_mapped(&pages));
    if !is_plausible {
        // The registration is going to say what is wrong.
        return Ok((lease, Vec::new()));
    }
    let extents = STATE
        .get()
        .open()
        .and_then(|mut open| open.enter(lease.0, owner, context, address..address + length));
    Ok((lease, extents.ok_or(Error::new(Errno::NOMEM, "cannot read the process's mappings"))?))
}

/// Enters an on-demand region. Peers reach its pages by address at any time, so while it lasts no
/// page is moved, in or out.
pub fn suspend(owner: u64) -> Lease {
    let lease = Lease::new();
    if let Some(mut open) = STATE.get().open() {
        open.ledger.on_demand.insert(lease.0, owner);
    }
    lease
}

impl Lease {
    fn new() -> Self {
        // Unique across a fork too, so that an inherited lease matches nothing in the child.
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        Self(LAST_ID.fetch_add(1, Relaxed))
    }

    /// Lets the region be revoked if memory that it reaches by address is unmapped.
    pub fn bind(&self, region: &Arc<dyn Region>) {
        if let Some(mut open) = STATE.get().open() {
            open.ledger.regions.bind(self.0, region.clone());
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(mut open) = STATE.peek().and_then(State::open) {
            open.leave(&[self.0]);
        }
    }
}

/// Ends the leases of a context that was closed with regions still in it.
pub fn release_all(owner: u64) {
    if let Some(mut open) = STATE.peek().and_then(State::open) {
        let mut ids = open.ledger.regions.owned_by(owner);
        ids.extend(
            open.ledger.on_demand.iter().filter(|(_, other)| **other == owner).map(|(id, _)| *id),
        );
        open.leave(&ids);
    }
}
