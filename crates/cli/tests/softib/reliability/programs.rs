//! Building the C programs, and reading their figures. The benchmarks use this too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

/// Builds `tests/c/FOLDER/NAME.c`, with the harness and that folder's support, in `into`.
pub fn compile(folder: &str, name: &str, into: &Path) -> String {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c");
    let support: BTreeSet<_> = [root.clone(), root.join(folder)]
        .into_iter()
        .flat_map(|folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap()))
        .filter(|entry| entry.file_name().to_str().unwrap().starts_with("support"))
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "c"))
        .collect();
    let program = into.join(name).into_os_string().into_string().unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu11", "-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", &program]);
    compiler.arg(root.join(folder).join(format!("{name}.c"))).args(support).arg("-libverbs");
    let output = compiler.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    program
}

/// Each line is a name and a number.
pub fn figures(printed: &str) -> BTreeMap<String, f64> {
    let pairs = printed.lines().map(|line| line.split_once(' ').unwrap());
    pairs.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
}
