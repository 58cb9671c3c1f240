//! Matching connection requests to listeners.

use std::collections::HashMap;

use softib_wire::{Guid, Lid, Pkey};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Error, Manager, Path};

const PATTERN_LEN: usize = 92;

/// The bits that the start of a request's private data must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Pattern {
    pub value: [u8; PATTERN_LEN],
    pub mask: [u8; PATTERN_LEN],
}

impl Pattern {
    pub const ANY: Self = Self { value: [0; PATTERN_LEN], mask: [0; PATTERN_LEN] };

    /// A pattern of `bytes` at `offset`, or `None` if they reach past a request's private data.
    pub fn of(offset: usize, bytes: &[u8]) -> Option<Self> {
        let mut pattern = Self::ANY;
        let range = offset..offset.checked_add(bytes.len())?;
        pattern.value.get_mut(range.clone())?.copy_from_slice(bytes);
        pattern.mask[range].fill(0xff);
        Some(pattern)
    }

    fn matches(&self, data: &[u8]) -> bool {
        (0..PATTERN_LEN).all(|at| (self.value[at] ^ data[at]) & self.mask[at] == 0)
    }

    fn overlaps(&self, other: &Self) -> bool {
        (0..PATTERN_LEN)
            .all(|at| (self.value[at] ^ other.value[at]) & self.mask[at] & other.mask[at] == 0)
    }
}

/// Which requests a listener takes. A field that is `None` matches anything.
#[derive(Clone, Debug)]
pub struct Listener {
    /// The caller's name for the listener.
    pub token: u32,
    pub adapters: Option<Vec<Guid>>,
    /// As in a [`Path`].
    pub namespace: u64,
    pub port: Option<u8>,
    pub lid: Option<Lid>,
    pub pkey: Option<Pkey>,
    /// Whether the listener takes SIDR lookups, as opposed to connection requests.
    pub lookups: Option<bool>,
    pub pattern: Pattern,
}

fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_none_or(|(a, b)| a == b)
}

impl Listener {
    fn is_on(&self, adapter: Guid) -> bool {
        self.adapters.as_ref().is_none_or(|adapters| adapters.contains(&adapter))
    }

    fn covers(
        &self,
        port: Option<u8>,
        lid: Option<Lid>,
        pkey: Option<Pkey>,
        lookups: Option<bool>,
    ) -> bool {
        agree(self.port, port)
            && agree(self.lid, lid)
            && agree(self.pkey.map(Pkey::as_full), pkey.map(Pkey::as_full))
            && agree(self.lookups, lookups)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.adapters
            .as_ref()
            .is_none_or(|adapters| adapters.iter().any(|&adapter| other.is_on(adapter)))
            && self.namespace == other.namespace
            && self.covers(other.port, other.lid, other.pkey, other.lookups)
            && self.pattern.overlaps(&other.pattern)
    }
}

/// The listeners of each service id.
pub type Listeners = HashMap<u64, Vec<Listener>>;

impl Manager {
    /// Listeners share a service only if no request could be for both.
    pub fn listen(&mut self, service_id: u64, listener: Listener) -> Result<(), Error> {
        let others = self.listeners.entry(service_id).or_default();
        if others.iter().any(|other| other.overlaps(&listener)) {
            return Err(Error::Taken);
        }
        others.push(listener);
        Ok(())
    }

    pub fn stop_listening(&mut self, service_id: u64, token: u32) {
        let Some(listeners) = self.listeners.get_mut(&service_id) else { return };
        listeners.retain(|listener| listener.token != token);
        if listeners.is_empty() {
            self.listeners.remove(&service_id);
        }
    }

    pub(super) fn listener_for(
        &self,
        service_id: u64,
        adapter: Guid,
        path: &Path,
        is_lookup: bool,
        data: &[u8],
    ) -> Option<u32> {
        let is_meant = |listener: &&Listener| {
            listener.is_on(adapter)
                && listener.namespace == path.namespace
                && listener.covers(
                    Some(path.address.port),
                    Some(path.source_lid),
                    Some(path.pkey),
                    Some(is_lookup),
                )
                && listener.pattern.matches(data)
        };
        self.listeners.get(&service_id)?.iter().find(is_meant).map(|listener| listener.token)
    }
}
