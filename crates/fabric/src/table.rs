//! Objects by their handles.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use softib_device::{Errno, Error, Result};

/// The room that an emptied table keeps. A fabric may outlive its largest job by weeks.
const KEPT_CAPACITY: usize = 16;

/// It cannot be indexed. One daemon serves every program, so a handle that has gone stale must
/// fail the operation that used it, and not end the fabric.
pub struct Table<H, T>(FxHashMap<H, T>);

impl<H, T> Default for Table<H, T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

pub fn gone() -> Error {
    Error::new(Errno::NOENT, "the object does not exist")
}

impl<H: Copy + Eq + Hash, T> Table<H, T> {
    #[inline]
    pub fn get(&self, handle: H) -> Option<&T> {
        self.0.get(&handle)
    }

    #[inline]
    pub fn get_mut(&mut self, handle: H) -> Option<&mut T> {
        self.0.get_mut(&handle)
    }

    pub fn require(&self, handle: H) -> Result<&T> {
        self.get(handle).ok_or_else(gone)
    }

    pub fn require_mut(&mut self, handle: H) -> Result<&mut T> {
        self.get_mut(handle).ok_or_else(gone)
    }

    /// Changes the object, if it exists.
    #[inline]
    pub fn update<R>(&mut self, handle: H, change: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.get_mut(handle).map(change)
    }

    pub fn get_or_default(&mut self, handle: H) -> &mut T
    where
        T: Default,
    {
        self.0.entry(handle).or_default()
    }

    pub fn contains(&self, handle: H) -> bool {
        self.0.contains_key(&handle)
    }

    pub fn insert(&mut self, handle: H, object: T) {
        self.0.insert(handle, object);
    }

    pub fn remove(&mut self, handle: H) -> Option<T> {
        let object = self.0.remove(&handle);
        if self.0.is_empty() {
            self.0.shrink_to(KEPT_CAPACITY);
        }
        object
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn handles(&self) -> impl Iterator<Item = H> {
        self.0.keys().copied()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    pub fn iter(&self) -> impl Iterator<Item = (H, &T)> {
        self.0.iter().map(|(handle, object)| (*handle, object))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (H, &mut T)> {
        self.0.iter_mut().map(|(handle, object)| (*handle, object))
    }
}
