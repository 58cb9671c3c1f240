//! The guides' commands run, and print what the guides say.
//!
//! In a `console` block, a line that starts with `$ ` is a command and the lines after it are its output,
//! where `...` stands for anything. All commands of a page run in one shell.

use std::fs;
use std::path::Path;

use crate::support::{SOFTIB, Sandbox, text};

const MARK: &str = "=== next command";

/// Each command, with the output that the page shows for it.
fn steps(page: &str) -> Vec<(String, String)> {
    let mut steps = Vec::<(String, String)>::new();
    let blocks = page.split("```console\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    for line in blocks.flat_map(str::lines) {
        match (line.strip_prefix("$ "), steps.last_mut()) {
            (Some(command), _) => steps.push((command.into(), String::new())),
            (None, Some((command, _))) if command.ends_with('\\') => {
                *command += &format!("\n{line}")
            }
            (None, last) => last.unwrap().1 += &format!("{line}\n"),
        }
    }
    steps
}

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// A command for which the page shows no output may print anything.
fn fits(printed: &str, shown: &str) -> bool {
    let printed = words(printed);
    let pieces: Vec<_> = shown.split("...").map(words).collect();
    let rest = pieces.iter().try_fold(&*printed, |rest, piece| Some(rest.split_once(piece)?.1));
    let is_whole = printed.starts_with(&pieces[0]) && printed.ends_with(&pieces[pieces.len() - 1]);
    rest.is_some() && is_whole
}

fn follow(page: &str) {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let steps = steps(&fs::read_to_string(repository.join("docs").join(page)).unwrap());
    let script = steps.iter().map(|(command, _)| format!("echo {MARK}\n{command}\n"));
    let script = format!("exec 2>&1\n{}", String::from_iter(script));
    let sandbox = Sandbox::new();
    let programs = Path::new(SOFTIB).parent().unwrap().display();
    let path = format!("{programs}:{}:/usr/sbin", std::env::var("PATH").unwrap());
    let output = sandbox.command("bash").args(["-ec", &script]).env("PATH", path).output().unwrap();
    let all = text(&output.stdout);
    assert!(output.status.success() && !steps.is_empty(), "{all}");
    for ((command, shown), printed) in steps.iter().zip(all.split(MARK).skip(1)) {
        assert!(fits(printed, shown), "{command} printed{printed}\nand the page has\n{shown}");
    }
}

#[test]
fn routes() {
    follow("routes.md");
}

#[test]
fn ci() {
    follow("ci.md");
}

#[test]
fn cluster() {
    follow("cluster.md");
}

#[test]
fn race() {
    follow("race.md");
}
