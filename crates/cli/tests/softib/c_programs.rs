//! Runs every case of the C programs in `tests/c`, in each mode.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use softib_fabric::status::Objects;

use crate::support::{MODES, Sandbox, eventually, stdout, text};

fn sources() -> impl Iterator<Item = PathBuf> {
    let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c")).unwrap();
    folder
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "c"))
}

fn name_of(source: &Path) -> &str {
    source.file_stem().unwrap().to_str().unwrap()
}

pub fn compile(sandbox: &Sandbox, name: &str) -> String {
    let program = sandbox.path().join(name).into_os_string().into_string().unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu11", "-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", &program]);
    compiler.args(
        sources()
            .filter(|source| name_of(source) == name || name_of(source).starts_with("support")),
    );
    stdout(compiler.arg("-libverbs"));
    program
}

fn check(name: &str) {
    let sandbox = Sandbox::with_fabric();
    let program = compile(&sandbox, name);
    let (cases, mut failures) = (stdout(Command::new(&program).arg("--list")), String::new());
    assert!(!cases.is_empty());
    for (case, mode) in cases.lines().flat_map(|case| MODES.map(|mode| (case, mode))) {
        let output = sandbox.run(mode, &[&program, case]).output().unwrap();
        if !output.status.success() {
            failures +=
                &format!("{name} {case} {mode:?}: {}\n{}", output.status, text(&output.stderr));
        }
    }
    assert!(
        failures.is_empty(),
        "\n{failures}{}",
        fs::read_to_string(sandbox.fabric().join("log")).unwrap()
    );

    eventually("the daemon has forgotten the programs", || sandbox.status().processes.is_empty());
    let status = sandbox.status();
    assert!(
        status.direct_links == 0
            && status.adapters.iter().all(|adapter| adapter.objects == Objects::default())
    );
}

macro_rules! programs {
    ($($name:ident)*) => {
        $(
            #[test]
            fn $name() {
                check(stringify!($name));
            }
        )*

        #[test]
        fn every_program_is_listed() {
            for source in sources().filter(|source| !name_of(source).starts_with("support")) {
                assert!([$(stringify!($name)),*].contains(&name_of(&source)), "{source:?}");
            }
        }
    };
}

programs! {
    adoption adoption_hooks adoption_races atomics behaviour channels completions datagrams
    device_memory domains errors extended importing lifetimes on_demand processes queues
    region_kinds regions resizing resources srq states transfers transitions windows xrc
}
