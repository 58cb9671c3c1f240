//! Registering and deregistering pages, beside locking and unlocking them.

use std::process::Command;

use anyhow::Result;

use crate::{c_program, compare, figure, on_private_fabric};

const ROUNDS: usize = 5;

pub fn run() -> Result<()> {
    for memory in ["auto", "copy"] {
        for kib in [4, 256, 4096] {
            compare(&format!("registration, {kib} KiB, {memory}"), "µs", "mlock", ROUNDS, || {
                let (program, kib) = (c_program("registration")?, kib.to_string());
                let ours = figure(
                    on_private_fabric(&["--memory", memory], &program).args(["verbs", &kib]),
                )?;
                Ok((ours, figure(Command::new(program).args(["mlock", &kib]))?))
            })?;
        }
    }
    Ok(())
}
