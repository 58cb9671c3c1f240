//! Asking the keeper for things.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, flock};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use softib_device::protocol::{self, Message};

use crate::namespaces::{self, Namespaces};
use crate::requests::{Environment, LOGIN_VARIABLE, Launch, Request, Start};
use crate::{FOLDER_NAME, mounts};

/// The folder of the fabric on one of whose hosts this process is.
pub fn enclosing_fabric() -> Option<PathBuf> {
    fs::read_link(mounts::FABRIC).ok()
}

/// This process's, with these changes.
fn own_environment(changes: Environment) -> BTreeMap<OsString, OsString> {
    env::vars_os().chain(changes).collect()
}

/// A connection to a fabric's keeper.
pub struct Cluster(OwnedFd);

impl Cluster {
    /// `None` if the fabric has no hosts.
    pub fn reach(fabric: &Path) -> Result<Option<Self>> {
        let Ok(folder) = File::open(fabric.join(FOLDER_NAME)) else { return Ok(None) };
        Ok(Some(Self(protocol::connect(folder).context("the fabric's hosts have ended")?)))
    }

    /// Returns once the fabric has no keeper.
    pub fn await_end(fabric: &Path) -> Result<()> {
        let Ok(folder) = File::open(fabric.join(FOLDER_NAME)) else { return Ok(()) };
        Ok(flock(folder, FlockOperation::LockExclusive)?)
    }

    fn receive(&self) -> Result<Message> {
        let answer = protocol::receive(&self.0, &mut vec![0; protocol::MAX_MESSAGE_LEN]);
        Ok(answer.context("the fabric's hosts have ended")?.accepted()?)
    }

    fn send(&self, request: &Request, descriptors: Vec<OwnedFd>) -> Result<()> {
        protocol::send(&self.0, &request.encode(descriptors)?).context("cannot reach the hosts")
    }

    fn ask(&self, request: &Request) -> Result<Message> {
        self.send(request, Vec::new()).and_then(|()| self.receive())
    }

    /// Keeps the hosts up while this process lives, also across `exec`.
    pub fn hold(&self) -> Result<()> {
        self.ask(&Request::Hold).map(drop)
    }

    /// Keeps the hosts up until the fabric ends.
    pub fn persist(&self) -> Result<()> {
        self.ask(&Request::Persist).map(drop)
    }

    /// Returns once the hosts show the fabric's faults.
    pub fn sync(&self) -> Result<()> {
        self.ask(&Request::Sync).map(drop)
    }

    /// Moves this process, which is outside and has one thread, onto a host. Returns the environment
    /// for a program there: this process's, with `changes` and with what hosts need.
    pub fn enter(&self, host: &str, changes: Environment) -> Result<Environment> {
        let mut environment = own_environment(changes);
        let path = environment.entry("PATH".into()).or_insert("/usr/bin:/bin".into());
        *path =
            env::join_paths([mounts::PROGRAMS.into()].into_iter().chain(env::split_paths(path)))?;
        environment.insert(LOGIN_VARIABLE.into(), std::process::id().to_string().into());
        // A system account's own shell refuses to run anything.
        let works = |shell: &Path| !shell.ends_with("nologin") && !shell.ends_with("false");
        if !environment.get(OsStr::new("SHELL")).is_some_and(|shell| works(shell.as_ref())) {
            environment.insert("SHELL".into(), "/bin/sh".into());
        }
        // Debian's pdsh would use rsh.
        environment.entry("PDSH_RCMD_TYPE".into()).or_insert("ssh".into());
        environment.entry("HOSTNAME".into()).and_modify(|name| *name = host.into());
        let environment = Vec::from_iter(environment);

        let request = Request::Enter { host: host.into(), environment: environment.clone() };
        let theirs = Namespaces(self.ask(&request)?.take_descriptors()?);
        let folder = env::current_dir().unwrap_or("/".into());
        namespaces::enter(namespaces::owner(theirs.network().as_fd())?)?;
        theirs.enter()?;
        self.ask(&Request::Arrive { host: host.into() })?;
        mounts::go_to(&folder, host);
        Ok(environment)
    }

    pub(crate) fn start(&self, host: &str, command: Launch, streams: [OwnedFd; 3]) -> Result<()> {
        self.send(&Request::Start(Start { host: host.into(), command }), streams.into())?;
        self.receive().map(drop)
    }

    pub(crate) fn wait(&self) -> Result<ExitStatus> {
        Ok(ExitStatus::from_raw(self.receive()?.core("a wait status")?))
    }

    /// Runs a program on a host with this process's streams, and passes signals on to it. The error
    /// of a program that cannot be run has the `errno` of that.
    pub fn run(self, host: &str, words: &[OsString], changes: Environment) -> Result<ExitStatus> {
        let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
        let program = Launch::Program {
            words: words.into(),
            environment: own_environment(changes).into_iter().collect(),
            folder: env::current_dir().unwrap_or("/".into()),
            // Setting it is how it is read, and this process creates no file.
            umask: rustix::process::umask(rustix::fs::Mode::RWXO).bits(),
        };
        self.start(host, program, crate::ssh::own_streams()?)?;
        let signaller = Self(self.0.try_clone()?);
        std::thread::spawn(move || {
            signals.forever().try_for_each(|it| signaller.send(&Request::Signal(it), Vec::new()))
        });
        self.wait()
    }
}
