//! Stand-ins for the device crate's fences. A light one that the daemon interrupts acts as a full
//! one, which is the kernel's promise and not something that loom can check.

use std::sync::atomic::Ordering::SeqCst;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    Light,
    Full,
}

impl Fence {
    pub fn apply(self) {
        fence_everyone();
    }
}

pub fn fence_everyone() {
    loom::sync::atomic::fence(SeqCst);
}

pub fn is_alone() -> bool {
    false
}

pub fn can_interrupt() -> bool {
    true
}
