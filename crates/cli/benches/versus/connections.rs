//! Setting up and tearing down connections through librdmacm, beside the same over loopback TCP.

use std::cell::OnceCell;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::{SOFTIB, compare};

const ROUNDS: usize = 7;
const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/versus/connections.c");

fn compile(program: &Path) -> bool {
    let mut compiler = Command::new("cc");
    compiler.args(["-O2", SOURCE, "-lrdmacm", "-libverbs", "-o"]).arg(program);
    compiler.status().is_ok_and(|status| status.success())
}

pub fn run() -> Result<()> {
    let (folder, is_compiled) = (TempDir::new()?, OnceCell::new());
    let program = folder.path().join("connections");
    // The microseconds for one of `count` connections, which are all open at once.
    let cost = |kind: &str, count: u32| -> Result<f64> {
        ensure!(*is_compiled.get_or_init(|| compile(&program)), "librdmacm-dev must be installed");
        let mut command = Command::new(if kind == "tcp" { &program } else { Path::new(SOFTIB) });
        if kind != "tcp" {
            command.args(["run", "--private", "--"]).arg(&program);
        }
        let output = command.args([kind, &count.to_string()]).stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "{command:?} failed");
        Ok(String::from_utf8(output.stdout)?.trim().parse()?)
    };
    for count in [1_000, 10_000] {
        compare(&format!("connections, {count} at once"), "k/s", "TCP", ROUNDS, || {
            Ok((1e3 / cost("rdma", count)?, 1e3 / cost("tcp", count)?))
        })?;
    }
    compare("connections, each of 10000", "µs", "each of 1000", ROUNDS, || {
        Ok((cost("rdma", 10_000)?, cost("rdma", 1_000)?))
    })
}
