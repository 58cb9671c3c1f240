//! The examples in `--help`, the manual pages and the shells' completions.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};

use crate::arguments::Arguments;

/// Each is shown for the commands that it starts with.
const EXAMPLES: &[&str] = &[
    "run -- ibv_devinfo",
    "run --private --strict -- make test",
    "run --hosts 2 -- ssh host1 ibv_devinfo",
    "up --hosts 4 --adapter connectx-6",
    "down",
    "status --json",
    "env --explain",
    "capture --count 100 traffic.pcap",
    "events --json",
    "link down softib0:1 for=200ms",
    "link flap leaf1:3 down=50ms up=1s times=10",
    "fault add loss softib0:1 probability=1% for=2s",
    "fault add host-crash host2",
    "fault load faults.toml",
    "fault check faults.toml",
    "fault list",
    "fault clear 1",
    "top --once",
    "adapters connectx-6",
    "sysfs --once /tmp/sys",
    "doctor",
    "graph --topology fat-tree:16 > fabric.svg",
    "routes --topology fat-tree:16 host0 host15",
    "routes --topology fat-tree:64 --pattern all-to-all",
    "bench --path packet",
    "example echo.c > echo.c",
    "completions bash > ~/.local/share/bash-completion/completions/softib",
    "man run | man -l -",
];

/// `before` is the words that lead to the command, each with a space after it.
fn with_examples(command: Command, before: &str) -> Command {
    let words = format!("{before}{} ", command.get_name());
    let own = EXAMPLES.iter().filter(|example| format!("{example} ").starts_with(&words));
    let examples = String::from_iter(own.map(|example| format!("\n  softib {example}")));
    let earlier = command
        .get_after_help()
        .map_or(String::new(), |it| format!("{}\n\n", it.to_string().trim_end()));
    command
        .after_help(format!("{earlier}Examples:{examples}"))
        .mut_subcommands(|inner| with_examples(inner, &words))
}

pub fn command() -> Command {
    Arguments::command()
        .after_help(format!("Example:\n  softib {}", EXAMPLES[0]))
        .mut_subcommands(|it| if it.is_hide_set() { it } else { with_examples(it, "") })
}

/// Completions would otherwise offer the hidden commands.
fn public_command() -> Command {
    let all = command();
    Command::new("softib")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help(all.get_after_help().cloned().unwrap_or_default())
        .subcommand_required(true)
        .subcommands(all.get_subcommands().filter(|it| !it.is_hide_set()).cloned())
}

pub fn print_completions(shell: clap_complete::Shell, out: &mut impl Write) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_command(), "softib", &mut script);
    Ok(out.write_all(&script)?)
}

pub fn print_page(words: &[String], out: &mut impl Write) -> Result<()> {
    let mut all = public_command().disable_help_subcommand(true);
    all.build();
    let found = words.iter().try_fold(&all, |outer, word| {
        outer.find_subcommand(word).with_context(|| format!("there is no command {word:?}"))
    })?;
    Ok(clap_mangen::Man::new(found.clone()).render(out)?)
}

pub fn write_pages(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(public_command(), folder))
        .with_context(|| format!("cannot write manual pages into {folder:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        let all = public_command();
        for command in all.get_subcommands().flat_map(|it| it.get_subcommands().chain([it])) {
            let help = command.get_after_help().unwrap().to_string();
            assert!(help.contains("Examples:\n  softib "), "{}", command.get_name());
        }
        for example in EXAMPLES {
            let words = example.split(' ').take_while(|word| !["|", ">"].contains(word));
            command().try_get_matches_from(["softib"].into_iter().chain(words)).unwrap();
        }
    }

    #[test]
    fn pages_and_completions_have_the_options_and_no_hidden_command() {
        let (mut page, mut script) = (Vec::new(), Vec::new());
        print_page(&["run".into()], &mut page).unwrap();
        print_completions(clap_complete::Shell::Bash, &mut script).unwrap();
        let [page, script] = [page, script].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(page.contains(".TH softib-run 1") && page.contains(r"\-\-private"), "{page}");
        assert!(script.contains("--private") && !script.contains("keeper"));
        assert!(print_page(&["keeper".into()], &mut Vec::new()).is_err());
    }
}
