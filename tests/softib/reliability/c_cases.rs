//! Runs the C programs in `tests/c/reliability`, each case on a fabric of its own.

use super::{assert_nothing_is_left, run_case};
use crate::c_build::compile;
use crate::support::{MODES, Sandbox, stdout};

fn check(name: &str, modes: &[&[&str]]) {
    let folder = Sandbox::new();
    let program = compile("reliability", name, folder.path());
    let cases = stdout(folder.command(&program).arg("--list"));
    assert!(!cases.is_empty());
    for (case, mode) in cases.lines().flat_map(|case| modes.iter().map(move |mode| (case, mode))) {
        let sandbox = Sandbox::with_fabric();
        run_case(&sandbox, &mut sandbox.run(mode, &[&program, case]));
        if !case.contains("daemon_is_killed") {
            assert_nothing_is_left(&sandbox);
        }
    }
}

#[test]
fn limits() {
    check("limits", &MODES[..1]);
}

#[test]
fn scribbling() {
    check("scribbling", &MODES);
}

#[test]
fn shortages() {
    check("shortages", &[MODES[0], MODES[2]]);
}

/// `scripts/check-valgrind` runs many more.
#[test]
fn memcheck_finds_nothing_in_a_sample_of_the_cases() {
    let sandbox = Sandbox::with_fabric();
    let adoption = ["mremap_grows_a_registered_mapping", "mlock_during_registration_survives"];
    let srq = [
        "rc_queue_pairs_take_receives_in_order.plain",
        "ud_queue_pairs_take_receives_in_order.pages",
    ];
    let samples: [(_, _, &[_]); 4] = [
        ("", "adoption", &adoption),
        ("", "srq", &srq),
        ("cm", "events", &["several_threads_serve_one_channel"]),
        ("cm", "rsocket_connections", &["each_end_knows_both_addresses"]),
    ];
    for (folder, name, cases) in samples {
        let program = compile(folder, name, sandbox.path());
        for case in cases {
            let valgrind = ["valgrind", "--quiet", "--error-exitcode=99", "--fair-sched=yes"];
            let words = [&valgrind[..], &[&program, case]].concat();
            run_case(&sandbox, &mut sandbox.run(&[], &words));
        }
    }
}

#[test]
fn threads() {
    check("threads", &MODES);
}
