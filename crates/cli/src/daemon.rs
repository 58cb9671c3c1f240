//! The daemon as a process.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use rustix::fs::FlockOperation::{LockExclusive, NonBlockingLockExclusive, Unlock};
use rustix::fs::flock;
use rustix::process::{Resource, Rlimit};
use softib_fabric::{Daemon, Ending, Options};

use crate::{crash, fabrics, log, watchdog};

/// The daemon's log and its standard error, in the fabric's folder.
pub const LOG_NAME: &str = "log";

/// A topology may be too large for a command line.
pub const OPTIONS_NAME: &str = "options";

/// Starts the daemon. Its standard input is the listening socket.
///
/// With `logs_here` it holds the caller's standard error, and writes its log there.
pub fn spawn(folder: &Path, listener: OwnedFd, options: &Options, logs_here: bool) -> Result<()> {
    let mut command = detached("daemon", folder)?;
    fs::write(folder.join(OPTIONS_NAME), serde_json::to_vec(options)?)?;
    let file = File::create(folder.join(LOG_NAME))?;
    let log: Stdio = if logs_here { io::stderr().into() } else { file.try_clone()?.into() };
    command.stdin(listener).stdout(log).stderr(file);
    launch(command)
}

/// A hidden subcommand that is to be nobody's child and hold none of the caller's descriptors, so that
/// it keeps no `wait` and no pipe waiting.
pub fn detached(subcommand: &str, folder: &Path) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(subcommand).arg(folder).env_clear().current_dir("/");
    for name in [log::VARIABLE, "RUST_BACKTRACE"] {
        command.envs(std::env::var_os(name).map(|value| (name, value)));
    }
    // SAFETY: between fork and exec, the closure makes nothing but system calls.
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            let first = libc::STDERR_FILENO + 1;
            libc::syscall(libc::SYS_close_range, first, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            match libc::fork() {
                0 => Ok(()),
                -1 => Err(io::Error::last_os_error()),
                _ => libc::_exit(0),
            }
        });
    }
    Ok(command)
}

/// For a command that is [`detached`].
pub fn launch(mut command: Command) -> Result<()> {
    // It has been reaped already if this process was started with SIGCHLD ignored.
    let _ = command.spawn()?.wait();
    Ok(())
}

/// What a daemon that failed to start had to say.
pub fn complaint(folder: &Path) -> Option<anyhow::Error> {
    let log = fs::read_to_string(folder.join(LOG_NAME)).ok()?;
    let line = log.lines().find(|line| line.starts_with("softib: ")).or(log.lines().next_back())?;
    Some(anyhow!("the fabric cannot start: {}", line.trim_start_matches("softib: ")))
}

/// Asks for short time slices, with which the scheduler lets a waking daemon go before programs
/// that are polling on every core. Older kernels ignore it.
fn prefer_quick_wakeups() {
    const THIS_THREAD: libc::pid_t = 0;
    const NO_FLAGS: u32 = 0;
    const SLICE_NANOSECONDS: u64 = 100_000;
    // SAFETY: the structure is plain integers, which the kernel fills and reads up to the size given.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, THIS_THREAD, &raw mut attributes, size, NO_FLAGS)
            == 0
        {
            attributes.sched_runtime = SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, THIS_THREAD, &raw const attributes, NO_FLAGS);
        }
    }
}

pub fn serve(folder: &Path) -> Result<()> {
    crash::record_any(folder);
    log::start()?;
    let options = serde_json::from_slice(&fs::read(folder.join(OPTIONS_NAME))?)?;
    fs::remove_file(folder.join(OPTIONS_NAME))?;
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let _ =
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    // SAFETY: no handler is installed. A limit on file size then gives an error and not a death.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    if let Err(error) = watchdog::start() {
        tracing::info!("programs will not be woken if the daemon is killed: {error}");
    }
    prefer_quick_wakeups();

    let root = File::open(folder.parent().context("the folder has no parent")?)?;
    let own = File::open(folder)?;
    flock(&own, LockExclusive)?;
    let mut daemon = Daemon::new(io::stdin().as_fd().try_clone_to_owned()?, options)?;
    // Whoever holds the lock may be about to connect. After a shutdown, `down` removes the folder.
    while daemon.run()? == Ending::Idle {
        if flock(&root, NonBlockingLockExclusive).is_ok() {
            if !daemon.has_visitors() {
                // If the folder was removed under us, its name may be another fabric's by now.
                let is_ours =
                    |found: fs::Metadata| own.metadata().is_ok_and(|own| own.ino() == found.ino());
                return if fs::metadata(folder).is_ok_and(is_ours) {
                    fabrics::remove_stale(folder)
                } else {
                    Ok(())
                };
            }
            flock(&root, Unlock)?;
        }
    }
    Ok(())
}
