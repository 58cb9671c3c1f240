//! Members of C structures that need more than a plain value.

use std::cell::UnsafeCell;

/// A `pthread_mutex_t` in a structure that C can see.
#[repr(transparent)]
pub struct CMutex(UnsafeCell<libc::pthread_mutex_t>);

impl CMutex {
    pub fn lock(&self) {
        // SAFETY: it is initialised, and does not move while it is in use.
        unsafe { libc::pthread_mutex_lock(self.0.get()) };
    }

    pub fn unlock(&self) {
        // SAFETY: as for `lock`. The C caller pairs the calls that lead to each.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}

impl Default for CMutex {
    fn default() -> Self {
        Self(UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER))
    }
}

/// A `pthread_cond_t` in a structure that C can see.
#[repr(transparent)]
pub struct CCondition(UnsafeCell<libc::pthread_cond_t>);

impl Default for CCondition {
    fn default() -> Self {
        Self(UnsafeCell::new(libc::PTHREAD_COND_INITIALIZER))
    }
}

/// `text` in a C array, cut short if need be to leave room for the terminator.
pub fn c_text<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| {
        text.as_bytes().get(index).copied().filter(|_| index < N - 1).unwrap_or(0)
    })
}
