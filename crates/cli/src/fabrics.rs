//! Finding, starting and stopping fabrics.
//!
//! Whoever creates or removes a fabric's folder holds a lock on the folder above it. A daemon
//! holds a lock on its own folder for as long as it lives.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::FlockOperation::{LockExclusive, NonBlockingLockExclusive};
use rustix::fs::flock;
use softib_device::protocol::{self, Hold, Report, Shutdown, ShutdownIfIdle};
use softib_device::{Errno, folder};
use softib_fabric::Options;
use softib_fabric::status::Status;
use softib_hosts::Cluster;
use softib_provider::soft::Connection;

use crate::{daemon, hosts, log, status};

const PRIVATE_PREFIX: &str = ".private-";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// The hold survives `exec`.
    ThisProcess,
    UntilDown,
}

/// Where a fabric is, or is to be.
pub struct Place {
    root: PathBuf,
    /// A private fabric's is made up when it starts.
    name: Option<PathBuf>,
}

fn is_absent(error: &softib_device::Error) -> bool {
    matches!(error.errno, Errno::NOENT | Errno::CONNREFUSED | Errno::IO)
}

pub fn remove(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).context(format!("cannot remove {folder:?}"))
        }
        _ => Ok(()),
    }
}

impl Place {
    pub fn current() -> Self {
        let folder = folder::current();
        let root = folder.parent().unwrap_or(&folder).to_owned();
        Self { root, name: Some(folder.file_name().unwrap_or_default().into()) }
    }

    pub fn named(name: &str) -> Self {
        Self { root: folder::root(), name: Some(name.into()) }
    }

    pub fn private() -> Self {
        Self { root: folder::root(), name: None }
    }

    /// The folder above the fabric's, if it exists and is the user's alone.
    pub fn own_root(&self) -> Option<&Path> {
        folder::open_private(&self.root).ok().map(|_| self.root.as_path())
    }

    /// The absolute path of the folder above the fabric's, which is made if need be, and its lock.
    pub fn lock_root(&self) -> Result<(PathBuf, File)> {
        let lock = || -> Result<_> {
            let root = std::path::absolute(&self.root)?;
            match DirBuilder::new().mode(0o700).create(&root) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(error).context(format!("cannot create the folder {root:?}"));
                }
                _ => {}
            }
            let lock = File::from(folder::open_private(&root)?);
            flock(&lock, LockExclusive).context(format!("cannot lock the folder {root:?}"))?;
            Ok((root, lock))
        };
        lock().map_err(|error| {
            anyhow::anyhow!("{error:#}; set SOFTIB_DIR to another folder, one that exists")
        })
    }

    /// Reaches a fabric that is running.
    pub fn connect(&self) -> softib_device::Result<(PathBuf, Connection)> {
        let folder = self.root.join(self.name.as_deref().unwrap_or(Path::new(PRIVATE_PREFIX)));
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        Connection::open(&folder).map(|connection| (folder, connection))
    }

    /// Reaches the fabric, starting it with `options` if it is not running, and keeps it up.
    /// One that was running must pass `check`, unless it only lingers and can be replaced.
    pub fn join(
        &self,
        lifetime: Lifetime,
        options: &Options,
        check: impl FnOnce(&Connection) -> Result<()>,
    ) -> Result<(PathBuf, Connection)> {
        let (root, _lock) = self.lock_root()?;
        let (folder, connection) = match self.connect() {
            Err(error) if is_absent(&error) => self.make_way_and_start(&root, options)?,
            Ok((folder, connection)) if hosts::hold(&folder).is_err() => {
                let is_kept = status::fetch::<Status>(&connection, &Report {});
                ensure!(
                    !is_kept.is_ok_and(|status| status.persistent),
                    "the fabric's hosts have ended; `softib down` stops what is left"
                );
                // The hosts' last program has just ended, and their fabric is about to.
                end(&folder, &connection)?;
                self.start(&root, options)?
            }
            running => {
                let (folder, connection) = running?;
                match check(&connection) {
                    Ok(()) => (folder, connection),
                    Err(_) if end_if_idle(&folder, &connection) => {
                        self.make_way_and_start(&root, options)?
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        connection.call(&Hold { until_shutdown: lifetime == Lifetime::UntilDown })?;
        Ok((folder, connection))
    }

    /// A fabric that lingers after its last program may hold the UDP port that this one needs.
    fn make_way_and_start(&self, root: &Path, options: &Options) -> Result<(PathBuf, Connection)> {
        self.start(root, options).or_else(|error| {
            let ends = |folder: &PathBuf| {
                Connection::open(folder).is_ok_and(|it| end_if_idle(folder, &it))
            };
            let others = entries(root).filter(|folder| is_served(folder));
            if options.roce.interfaces.is_empty() || others.filter(ends).count() == 0 {
                return Err(error);
            }
            self.start(root, options)
        })
    }

    fn start(&self, root: &Path, options: &Options) -> Result<(PathBuf, Connection)> {
        ensure!(
            options.hosts.is_empty() || softib_hosts::enclosing_fabric().is_none(),
            "a host of --hosts cannot start hosts of its own"
        );
        // Nobody could find the log of a private fabric before it is removed.
        let logs_here = log::level()?.is_some() && self.name.is_none();
        for folder in abandoned(root).filter(|folder| has_prefix(folder, PRIVATE_PREFIX)) {
            remove(&folder)?;
        }
        let mut builder = tempfile::Builder::new();
        builder.permissions(Permissions::from_mode(0o700));
        match &self.name {
            Some(name) => {
                remove_stale(&root.join(name))?;
                builder.prefix(name).rand_bytes(0)
            }
            None => builder.prefix(PRIVATE_PREFIX),
        };
        let folder = builder.tempdir_in(root).context("cannot create the fabric's folder")?.keep();
        if !options.hosts.is_empty() {
            hosts::announce(&folder)?;
        }
        let listener = protocol::listen(folder::open_private(&folder)?)
            .with_context(|| format!("cannot create a socket in {folder:?}"))?;
        daemon::spawn(&folder, listener, options, logs_here).context("cannot start the daemon")?;
        let connection = Connection::open(&folder)
            .map_err(|error| daemon::complaint(&folder).unwrap_or(error.into()))?;
        if !options.hosts.is_empty() {
            hosts::start(&folder)?;
        }
        Ok((folder, connection))
    }

    /// Returns once the daemon has gone. It is no error if there was none.
    pub fn stop(&self) -> Result<()> {
        let (root, _lock) = self.lock_root()?;
        match self.connect() {
            Err(error) if is_absent(&error) => {}
            running => {
                let (folder, connection) = running?;
                end(&folder, &connection)?;
            }
        }
        self.name.as_ref().map_or(Ok(()), |name| remove_stale(&root.join(name)))
    }
}

/// Returns once the daemon has gone, and the hosts with all that ran on them.
fn end(folder: &Path, connection: &Connection) -> Result<()> {
    connection
        .call(&Shutdown {})
        .or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })?;
    flock(File::open(folder)?, LockExclusive)?;
    Cluster::await_end(folder)
}

/// Ends a fabric that nobody else is using, and returns whether it has gone.
fn end_if_idle(folder: &Path, connection: &Connection) -> bool {
    connection.call(&ShutdownIfIdle {}).unwrap_or(false)
        && File::open(folder).is_ok_and(|folder| flock(folder, LockExclusive).is_ok())
        && remove_stale(folder).is_ok()
}

/// Removes what a daemon left, and nothing else: the path may come from the environment.
pub fn remove_stale(folder: &Path) -> Result<()> {
    for name in [protocol::SOCKET_NAME, daemon::LOG_NAME, daemon::OPTIONS_NAME] {
        let _ = fs::remove_file(folder.join(name));
    }
    remove(&folder.join(folder::FILES_NAME))?;
    let hosts = folder.join(softib_hosts::FOLDER_NAME);
    let _ = (fs::remove_file(hosts.join(protocol::SOCKET_NAME)), fs::remove_dir(hosts));
    match fs::remove_dir(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).context(format!("cannot remove {folder:?}"))
        }
        _ => Ok(()),
    }
}

pub fn has_prefix(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

pub fn entries(root: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn is_served(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|folder| flock(folder, NonBlockingLockExclusive).is_err())
}

/// The folders in `root` that no daemon holds.
pub fn abandoned(root: &Path) -> impl Iterator<Item = PathBuf> {
    entries(root).filter(|folder| !is_served(folder))
}

pub fn any_running(root: &Path) -> bool {
    entries(root).any(|folder| is_served(&folder))
}
