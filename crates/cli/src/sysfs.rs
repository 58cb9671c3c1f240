//! `softib sysfs`: a real folder with the adapters' files, for programs that bypass the C library.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};
use softib_device::Errno;
use softib_provider::soft::Soft;
use softib_sysfs::{Depth, Machine, Mirror};

use crate::fabrics::Place;

const INTERVAL: Duration = Duration::from_millis(100);

/// On a large fabric, the time between passes is this many times that of one.
const REST: u32 = 9;

/// Takes a folder that is empty or has been ours, since whatever else is in it gets removed.
fn claim(folder: &Path) -> Result<File> {
    let mark = folder.join(Mirror::OWN_PREFIX);
    fs::create_dir_all(folder)?;
    ensure!(mark.is_file() || fs::read_dir(folder)?.next().is_none(), "it is not empty");
    let lock = File::create(mark)?;
    let is_ours = flock(&lock, FlockOperation::NonBlockingLockExclusive).is_ok();
    ensure!(is_ours, "another `softib sysfs` is writing it");
    Ok(lock)
}

/// Goes on until the fabric ends, unless `once`.
pub fn keep(place: &Place, node: Option<&str>, folder: &Path, once: bool) -> Result<()> {
    let (fabric, _) = place.connect()?;
    let inspector = Soft::new(fabric, true).on_host(node.unwrap_or_default()).inspect()?;
    let _lock = claim(folder).with_context(|| format!("cannot use {folder:?}"))?;
    let mirror = Mirror::new(folder.into(), "/sys");
    loop {
        let start = Instant::now();
        let Ok(machine) = Machine::look(&inspector) else {
            return Ok(mirror.write("/sys", &Machine::without_adapters().sys(), Depth::All)?);
        };
        match mirror.write("/sys", &machine.sys(), Depth::All) {
            Ok(()) if once => return Ok(()),
            Ok(()) => std::thread::sleep(INTERVAL.max(REST * start.elapsed())),
            // An adapter has gone during the pass, or the whole fabric.
            Err(error) if error.errno == Errno::NODEV || inspector.devices().is_err() => {}
            Err(error) => return Err(error.into()),
        }
    }
}
