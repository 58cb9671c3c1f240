//! Breaking a fabric on purpose, and being told why something failed.

mod command_line;
mod effects;
mod explanations;
mod programs;
mod watching;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Sandbox, stdout};

fn c_files(folder: &str) -> Vec<PathBuf> {
    let entries =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c").join(folder)).unwrap();
    entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "c"))
        .collect()
}

fn cc() -> Command {
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread"]);
    compiler
}

/// Compiles programs against one build of the harness.
struct Workshop(Sandbox);

impl Workshop {
    fn new() -> Self {
        static HARNESS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
            let is_harness =
                |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with("support");
            [c_files(""), c_files("cm")].concat().into_iter().filter(is_harness).collect()
        });
        let sandbox = Sandbox::new();
        stdout(cc().args(["-r", "-o"]).arg(sandbox.path().join("harness.o")).args(&*HARNESS));
        Self(sandbox)
    }

    fn compile(&self, source: &Path) -> String {
        let program = self.0.path().join(source.file_stem().unwrap());
        stdout(
            cc().arg("-o")
                .args([&program, source, &self.0.path().join("harness.o")])
                .args(["-lrdmacm", "-libverbs"]),
        );
        program.into_os_string().into_string().unwrap()
    }
}

/// Runs a command of softib that must succeed.
#[track_caller]
fn softib(sandbox: &Sandbox, line: &str) -> String {
    stdout(&mut sandbox.softib(&line.split(' ').collect::<Vec<_>>()))
}
