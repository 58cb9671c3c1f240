//! Stands in for the device crate's module: every model has threads.

pub fn is_alone() -> bool {
    false
}
