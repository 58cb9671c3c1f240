//! `--hosts`: starting the hosts' keeper, and choosing the host that a program runs on.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::FlockOperation::LockExclusive;
use rustix::fs::flock;
use rustix::process::Pid;
use softib_device::protocol::{self, ReportLayout};
use softib_fabric::status::Layout;
use softib_hosts::{Cluster, FOLDER_NAME, Keeper};
use softib_provider::soft::Connection;
use softib_topology::text::quoted;

use crate::{daemon, fabrics, status};

/// Call it before the daemon starts, so that its fabric is never taken for one without hosts.
pub fn announce(fabric: &Path) -> Result<()> {
    Ok(fs::create_dir(fabric.join(FOLDER_NAME))?)
}

/// Returns once the hosts are up. They stay so while this process lives.
pub fn start(fabric: &Path) -> Result<()> {
    let folder = fabric.join(FOLDER_NAME);
    let mut command = daemon::detached("keeper", fabric)?;
    let log = File::options().append(true).open(fabric.join(daemon::LOG_NAME))?;
    command.arg(std::process::id().to_string());
    command.stdin(protocol::listen(File::open(folder)?)?).stdout(log.try_clone()?).stderr(log);
    daemon::launch(command)?;
    hold(fabric).map_err(|error| daemon::complaint(fabric).unwrap_or(error))
}

/// Keeps a fabric's hosts up while this process lives, if it has any. It fails if they are ending.
pub fn hold(fabric: &Path) -> Result<()> {
    Cluster::reach(fabric)?.map_or(Ok(()), |cluster| cluster.hold())
}

/// Returns once a fabric's hosts show its faults, if it has any.
pub fn sync(fabric: &Path) -> Result<()> {
    Cluster::reach(fabric)?.map_or(Ok(()), |cluster| cluster.sync())
}

/// Becomes the keeper. Standard input is the listening socket.
pub fn keep(fabric: &Path, starter: i32) -> Result<()> {
    let root = File::open(fabric.parent().context("the folder has no parent")?)?;
    let (daemons_lock, own_lock) = (File::open(fabric)?, File::open(fabric.join(FOLDER_NAME))?);
    flock(&own_lock, LockExclusive)?;
    let connection = Connection::open(fabric)?;
    let plans = status::fetch::<Layout>(&connection, &ReportLayout {})?.options.hosts;
    let listener = io::stdin().as_fd().try_clone_to_owned()?;
    let starter = Pid::from_raw(starter).context("there is no such process")?;
    let outcome = Keeper::new(plans, fabric, connection, listener, starter)?.run();

    // Whoever has the lock on `root` may be waiting for an answer, or for either of the other locks.
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    flock(&daemons_lock, LockExclusive)?;
    drop((daemons_lock, own_lock));
    flock(&root, LockExclusive)?;
    if !fabrics::is_served(fabric) {
        fabrics::remove_stale(fabric)?;
    }
    outcome
}

/// Where `run` is to put its program.
pub enum Destination {
    /// This process is there already, or the program belongs on no host.
    Here,
    /// This process is outside the cluster, and can move.
    Enter(Cluster, String),
    /// This process is on another host.
    Remote(Cluster, String),
}

/// For the host of `node`, or else the first if `wants_host`.
pub fn destination(
    fabric: &Path,
    connection: &Connection,
    node: Option<&str>,
    wants_host: bool,
) -> Result<Destination> {
    let is_inside = softib_hosts::enclosing_fabric().is_some_and(|enclosing| enclosing == fabric);
    let is_wanted = node.is_some() || wants_host && !is_inside;
    let Some(cluster) = Cluster::reach(fabric)?.filter(|_| is_wanted) else {
        return Ok(Destination::Here);
    };
    let options = status::fetch::<Layout>(connection, &ReportLayout {})?.options;
    let host = match node {
        Some(node) => &options.topology.nodes[options.topology.find_host(node)?[0]].host,
        None => &options.hosts[0].name,
    };
    let is_started = options.hosts.iter().any(|started| started.name == *host);
    ensure!(is_started || !is_inside, "{} is not among the hosts of --hosts", quoted(host));
    Ok(match is_inside {
        _ if !is_started => Destination::Here,
        true if rustix::system::uname().nodename().to_bytes() == host.as_bytes() => {
            Destination::Here
        }
        true => Destination::Remote(cluster, host.clone()),
        false => Destination::Enter(cluster, host.clone()),
    })
}
