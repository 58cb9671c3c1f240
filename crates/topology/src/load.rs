//! From a command-line argument to a topology.

use std::ffi::OsStr;

use crate::error::quoted;
use crate::{Error, Topology, preset};

impl Topology {
    /// Builds the preset `fat-tree:HOSTS`.
    pub fn load(spec: &OsStr) -> Result<Self, Error> {
        let spec = spec.to_string_lossy();
        match spec.strip_prefix("fat-tree:").map(str::parse) {
            Some(Ok(hosts @ 1..)) => preset::fat_tree(hosts),
            _ => Err(Error::new(format!("{} is not fat-tree:HOSTS", quoted(&spec)))),
        }
    }
}
