//! Runs the C programs in `tests/c/fabric`, with a fresh fabric for each case.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::site::{PATHS, Site};
use crate::support::{SOFTIB, Sandbox, stdout, text};

/// The C files of a folder under `tests`: those of the harness, and the programs.
fn sources(folder: &str) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(folder));
    let paths = entries.unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "c"))
        .partition(|path| path.file_name().unwrap().to_str().unwrap().starts_with("support"))
}

fn check(name: &str, paths: &[&str]) {
    let (folder, (harness, programs)) = (Sandbox::new(), sources("c/fabric"));
    let program = folder.path().join(name).into_os_string().into_string().unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", &program]);
    compiler.args(programs.iter().find(|source| source.file_stem().unwrap() == name));
    stdout(compiler.args(harness).args(sources("c").0).args(["-libverbs", "-libumad"]));

    let (cases, mut failures) = (stdout(Command::new(&program).arg("--list")), String::new());
    assert!(!cases.is_empty());
    for (case, path) in cases.lines().flat_map(|case| paths.iter().map(move |path| (case, path))) {
        let site = Site::two_switches();
        let mut command = site.run(&["--path", path], &[&program, case]);
        let output = command.env("SOFTIB", SOFTIB).output().unwrap();
        if !output.status.success() {
            let log = fs::read_to_string(site.fabric().join("log")).unwrap_or_default();
            let complaint = text(&output.stderr);
            failures += &format!("{case}, path {path}: {}\n{complaint}{log}", output.status);
        }
    }
    assert!(failures.is_empty(), "\n{failures}");
}

macro_rules! programs {
    ($($name:ident: $paths:expr,)*) => {
        $(
            #[test]
            fn $name() {
                check(stringify!($name), &$paths);
            }
        )*

        #[test]
        fn every_program_is_listed() {
            for source in sources("c/fabric").1 {
                let name = source.file_stem().unwrap().to_str().unwrap();
                assert!([$(stringify!($name)),*].contains(&name), "{source:?}");
            }
        }
    };
}

programs! {
    administration: ["auto"],
    agents: ["auto"],
    daemon_loss: PATHS,
    library: ["auto"],
    multicast: PATHS,
    rmpp: ["auto"],
    subnet: ["auto"],
    traffic: PATHS,
}
