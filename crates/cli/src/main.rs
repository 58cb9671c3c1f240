//! The `softib` executable.

mod arguments;
mod bench;
mod daemon;
mod environment;
mod fabrics;
mod libraries;
mod status;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use softib_fabric::Options;

use crate::arguments::{Action, Arguments, DataPath, ProgramOptions};
use crate::fabrics::{Lifetime, Place};

/// As `env` and `timeout` have them: `run` itself failed, the program cannot be run, or is not there.
const RUN_FAILED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Becomes the program, which thereby has this process's streams, signals and exit status.
fn run(place: Place, options: &ProgramOptions, command: &[OsString]) -> Result<ExitCode> {
    let (program, arguments) = command.split_first().context("no program was named")?;
    let libraries = libraries::unpack(&place)?;
    let (folder, _connection) = place.join(Lifetime::ThisProcess, &Options::default())?;
    let error = Command::new(program)
        .args(arguments)
        .envs(environment::variables(&folder, &libraries, options))
        .exec();
    eprintln!("softib: cannot run {program:?}: {error}");
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }))
}

fn up(place: Place, path: Option<DataPath>) -> Result<()> {
    let options = Options { packets_only: path == Some(DataPath::Packet) };
    let (_, connection) = place.join(Lifetime::UntilDown, &options)?;
    let is_as_asked =
        path.is_none() || status::fetch(&connection)?.packets_only == options.packets_only;
    anyhow::ensure!(
        is_as_asked,
        "the fabric is up already with another --path; `softib down` ends it"
    );
    Ok(())
}

fn act(action: Action, out: &mut impl Write) -> Result<ExitCode> {
    match action {
        Action::Run { private, fabric, options, command } => {
            return run(
                if private { Place::private() } else { fabric.place() },
                &options,
                &command,
            );
        }
        Action::Up { fabric, path } => up(fabric.place(), path)?,
        Action::Down { fabric } => fabric.place().stop()?,
        Action::Status { fabric, json } => status::show(&fabric.place(), json, out)?,
        Action::Env { fabric, options } => {
            let place = fabric.place();
            let (folder, _) = place.connect().context("`softib up` must come first")?;
            environment::print(
                environment::variables(&folder, &libraries::unpack(&place)?, &options),
                out,
            )?;
        }
        Action::Bench { path } => bench::lead(path, out)?,
        Action::BenchPeer => bench::follow()?,
        Action::Daemon { folder, packets_only } => {
            daemon::serve(&folder, Options { packets_only })?
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let action = Arguments::parse().action;
    let failure =
        if matches!(action, Action::Run { .. }) { RUN_FAILED.into() } else { ExitCode::FAILURE };
    act(action, &mut io::stdout()).unwrap_or_else(|error| {
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != ErrorKind::BrokenPipe)
        {
            eprintln!("softib: {error:#}");
        }
        failure
    })
}
