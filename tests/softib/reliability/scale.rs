//! The cases of `scale.c` work at full size, and an object takes no more memory there.
//!
//! Their times are the benchmark's to judge.

use super::{assert_nothing_is_left, run_case};
use crate::c_build::{compile, figures};
use crate::support::{Sandbox, eventually, process_figure};

/// What the daemon may keep of its heap once a job has gone.
const KEPT_KIB: u64 = 3072;

fn figure(program: &str, case: &str, count: u32, name: &str) -> f64 {
    let sandbox = Sandbox::with_fabric();
    let daemon = sandbox.status().pid;
    let heap_before = process_figure(daemon, "RssAnon");
    let mut command = sandbox.run(&[], &[program, case]);
    let printed = run_case(&sandbox, command.env("COUNT", count.to_string()));
    assert_nothing_is_left(&sandbox);
    eventually("the daemon gives its memory back", || {
        process_figure(daemon, "RssAnon") <= heap_before + KEPT_KIB
    });
    assert!(sandbox.status().direct_messages >= count.into());
    figures(&printed)[name]
}

fn assert_memory_is_flat(case: &str, counts: [u32; 2]) {
    let folder = Sandbox::new();
    let program = compile("reliability", "scale", folder.path());
    let [usual, large] = counts.map(|count| figure(&program, case, count, "memory"));
    // Tables double as they grow, so one size may find them half empty and the other full.
    assert!(large > 0.0 && large < 1.5 * usual, "{usual} bytes each, and then {large}");
}

#[test]
fn sixty_four_processes_talk_all_to_all() {
    assert_memory_is_flat("all_to_all", [20, 64]);
}

#[test]
fn a_process_has_16384_queue_pairs() {
    assert_memory_is_flat("queue_pairs", [1_638, 16_384]);
}

#[test]
fn a_process_has_100000_regions() {
    assert_memory_is_flat("regions", [10_000, 100_000]);
}

#[test]
fn a_token_goes_round_more_polling_processes_than_there_are_cores() {
    let folder = Sandbox::new();
    let cores = std::thread::available_parallelism().unwrap().get() as u32;
    let program = compile("reliability", "scale", folder.path());
    assert!(figure(&program, "ring", (4 * cores).min(256), "hop") > 0.0);
}
