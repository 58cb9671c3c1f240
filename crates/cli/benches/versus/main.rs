//! softib beside its peers, as ratios from alternating runs: `cargo bench -- [ROW...]`.
//!
//! `docs/performance.md` has the method and the figures.

mod api;
mod connections;
mod management;
mod roce;
mod scale;
mod transfers;

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

const SOFTIB: &str = env!("CARGO_BIN_EXE_softib");
const ROUNDS: usize = 15;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints the median of each side's figures, and that of their ratios. `round` gives one of each.
fn compare(
    row: &str,
    unit: &str,
    peer: &str,
    rounds: usize,
    round: impl FnMut() -> Result<(f64, f64)>,
) -> Result<()> {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if wanted.is_empty() || wanted.iter().any(|part| row.contains(part)) {
        let pairs = std::iter::repeat_with(round).take(rounds).collect::<Result<Vec<_>>>()?;
        let ratio = median(pairs.iter().map(|(ours, theirs)| ours / theirs).collect());
        let (ours, theirs) = pairs.into_iter().unzip();
        println!(
            "{row}: softib {:.3} {unit}, {peer} {:.3} {unit}, ratio {ratio:.2}",
            median(ours),
            median(theirs)
        );
    }
    Ok(())
}

fn milliseconds(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    ensure!(command.stdout(Stdio::null()).status()?.success(), "{command:?} failed");
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn main() -> Result<()> {
    if let Some(outcome) = api::play_if_asked() {
        return outcome;
    }
    compare("start", "ms", "env", ROUNDS, || {
        let ours = milliseconds(Command::new(SOFTIB).args(["run", "--private", "--", "true"]))?;
        Ok((ours, milliseconds(Command::new("env").arg("true"))?))
    })?;
    api::run()?;
    connections::run()?;
    management::run()?;
    roce::run()?;
    scale::run()?;
    transfers::run()
}
