//! `softib run`.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result};
use softib_device::Errno;
use softib_device::explain::{JOURNAL_VARIABLE, Reader};
use softib_hosts::Environment;

use crate::arguments::{ProgramOptions, Shape, Verdict};
use crate::fabrics::{Lifetime, Place};
use crate::faults::Batch;
use crate::hosts::{self, Destination};
use crate::job::{self, Job};
use crate::{blind_spots, capture, environment, layout, libraries};

/// As `env` and `timeout` have them: `run` itself failed, the program cannot be run, or is not there.
pub const FAILED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// As a shell reports a program that a signal has ended.
const SIGNALLED: i32 = 128;

/// Becomes the program, which thereby has this process's streams, signals and exit status. That is
/// not possible from one host to another, or if there is a verdict to give. It then passes those on.
pub fn run(
    place: Place,
    shape: &Shape,
    capture: Option<&Path>,
    faults: Batch,
    mut options: ProgramOptions,
    verdict: Verdict,
    command: &[OsString],
) -> Result<ExitCode> {
    let (program, arguments) = command.split_first().context("no program was named")?;
    options.explain |= options.is_strict() || verdict.report.is_some();
    let report = verdict.report.as_deref().map(job::create_report).transpose()?;
    let libraries = libraries::unpack(&place)?;
    let (folder, connection) = layout::join(&place, Lifetime::ThisProcess, shape, None)?;
    layout::check_node(&folder, options.node.as_deref())?;
    capture::start_in(&connection, capture, Lifetime::ThisProcess)?;
    faults.inject(&folder, &connection, Lifetime::ThisProcess)?;
    let is_judged = options.is_strict() || report.is_some();
    let allowed = options.is_strict().then_some(verdict.allow);
    let job = is_judged.then(|| Job::new(&folder, report, allowed)).transpose()?;
    if let Some(warning) = options.explain.then(|| blind_spots::explain(program)).flatten() {
        let reader = Reader { pid: std::process::id(), seed: None };
        eprint!("{}", warning.text(reader));
        job.as_ref().map(|job| job.record(&warning.json(reader))).transpose()?;
    }
    let destination =
        hosts::destination(&folder, &connection, options.node.as_deref(), shape.hosts.is_some())?;
    if let Destination::Enter(_, host) = &destination {
        options.node.get_or_insert_with(|| host.clone());
    }
    let mut variables = environment::variables(&folder, &libraries, &options);
    variables.extend(job.as_ref().map(|job| (JOURNAL_VARIABLE, job.journal().into())));
    let variables: Environment =
        variables.into_iter().map(|(name, value)| (name.into(), value)).collect();
    let variables = match destination {
        Destination::Here => variables,
        Destination::Enter(cluster, host) => cluster.enter(&host, variables)?,
        Destination::Remote(cluster, host) => {
            let connection = job.is_some().then_some(connection);
            let status = cluster.run(&host, command, variables);
            return match (status, job.zip(connection)) {
                (Ok(status), Some((job, connection))) => job.finish(code_of(status), &connection),
                (status, _) => relayed(status, || hint(program, &options)),
            };
        }
    };
    let mut command = Command::new(program);
    command.args(arguments).envs(variables);
    let error = match job {
        None => command.exec(),
        Some(mut job) => match job.supervise(command) {
            Ok(status) => return job.finish(code_of(status), &connection),
            Err(error) => error,
        },
    };
    let (code, hint) = match error.kind() {
        ErrorKind::NotFound => (NOT_FOUND, hint(program, &options)),
        _ => (NOT_EXECUTABLE, String::new()),
    };
    eprintln!("softib: cannot run {program:?}: {error}{hint}");
    Ok(code.into())
}

/// What the user may have meant by a program that is not there, to end the message with.
fn hint(program: &OsStr, options: &ProgramOptions) -> String {
    let seed = program.to_str().and_then(|word| word.parse::<u64>().ok());
    if let (Some(seed), Some(None)) = (seed, options.strict) {
        return format!("; if that is a seed, write --strict={seed}");
    }
    // Debian has the diagnostics in /usr/sbin, which only root's PATH lists.
    let elsewhere = [".", "/usr/sbin"].map(|folder| Path::new(folder).join(program));
    let is_bare = !program.as_encoded_bytes().contains(&b'/');
    let found = elsewhere.iter().find(|path| is_bare && which::which(path).is_ok());
    found
        .filter(|_| which::which(program).is_err())
        .map_or(String::new(), |path| format!("; did you mean {path:?}?"))
}

fn code_of(status: ExitStatus) -> u8 {
    status.code().unwrap_or(SIGNALLED + status.signal().unwrap_or(0)) as u8
}

fn relayed(outcome: Result<ExitStatus>, hint: impl FnOnce() -> String) -> Result<ExitCode> {
    let error = match outcome {
        Ok(status) => return Ok(code_of(status).into()),
        Err(error) => error,
    };
    let (code, hint) =
        match error.downcast_ref::<softib_device::Error>().map(|refusal| refusal.errno) {
            Some(Errno::NOENT) => (NOT_FOUND, hint()),
            Some(Errno::ACCESS | Errno::NOEXEC) => (NOT_EXECUTABLE, String::new()),
            _ => return Err(error),
        };
    eprintln!("softib: {error:#}{hint}");
    Ok(code.into())
}
