//! Finding the files behind registered memory that is shared already, and offering them to the daemon.
//!
//! A file is only ever opened by `O_PATH` here. Closing any other descriptor of it would release
//! the program's `fcntl` locks.

use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, Dev, FileType, Mode, OFlags, StatxFlags, makedev};
use softib_device::protocol::{Backing, FileMapping, OfferFile};

use super::Connection;
use crate::lock;
use crate::mappings::{self, Mapping, Mappings};
use crate::pacing::{self, Pacing};

/// Each becomes a mapping in every peer.
const MAX_FILES: usize = 8192;

const OVERLAY: u32 = 0x794c_7630;
const BTRFS: u32 = 0x9123_683e;

/// Opening a file on any of these never waits for a network, or for a program that serves it.
const LOCAL_FILE_SYSTEMS: [u32; 9] = [
    0x0102_1994, // tmpfs, which memfd and POSIX shared memory are too
    0x9584_58f6, // hugetlbfs
    0x8584_58f6, // ramfs
    0xef53,      // ext2 to ext4
    0x5846_5342, // XFS
    0xf2f5_2010, // F2FS
    0x2fc1_2fc1, // ZFS
    OVERLAY,
    BTRFS,
];

/// What one process has learnt of its files. A program may register one pool for each message.
#[derive(Default)]
pub(super) struct SharedFiles {
    last_batch: AtomicU32,
    /// The program's descriptor by which a file was last found.
    last_descriptor: AtomicI32,
    /// The latest files that the program had no descriptor of.
    without_descriptor: Mutex<Vec<(Dev, u64)>>,
    /// The latest files that the kernel's list showed no lease on. An inode's number may be used
    /// again, so each has the time of its last change too.
    without_lease: Mutex<Vec<(Dev, u64, i128)>>,
    pacing: Mutex<Pacing>,
}

fn remember<T>(latest: &Mutex<Vec<T>>, file: T) {
    const REMEMBERED: usize = 64;
    let mut latest = lock(latest);
    latest.truncate(REMEMBERED - 1);
    latest.insert(0, file);
}

/// What came of looking for the files under a region that is not private.
#[derive(Clone, Copy)]
pub(super) struct Offered {
    pub backing: Backing,
    /// To register it with. Zero if nothing was offered.
    pub batch: u32,
    length: usize,
    cost: Duration,
}

/// The file at `path`, if it is the one that is mapped.
fn open_if_mapped(path: impl AsRef<Path>, mapping: &Mapping) -> Option<OwnedFd> {
    let file =
        rustix::fs::open(path.as_ref(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let status = rustix::fs::fstat(&file).ok()?;
    // These two give one file different device numbers in a mapping and in `stat`.
    let is_by_its_name =
        || path.as_ref() == mapping.name && matches!(file_system(&file), OVERLAY | BTRFS);
    let is_same =
        status.st_ino == mapping.inode && (status.st_dev == mapping.device || is_by_its_name());
    (is_same && FileType::from_raw_mode(status.st_mode) == FileType::RegularFile).then_some(file)
}

fn file_system(file: &OwnedFd) -> u32 {
    rustix::fs::fstatfs(file).map_or(0, |status| status.f_type as u32)
}

/// A System V segment's inode number is its id, on the device that every memfd is on. So an
/// unrelated file may have the same two numbers.
fn is_system_v(mapping: &Mapping) -> bool {
    let name = mapping.name.as_os_str().as_bytes();
    name.starts_with(b"/SYSV") && name.ends_with(b" (deleted)")
}

impl SharedFiles {
    fn by_descriptor(&self, descriptor: RawFd, mapping: &Mapping) -> Option<(OwnedFd, RawFd)> {
        let path = format!("/proc/thread-self/fd/{descriptor}");
        // It may be any file at all, whose server must not be waited for.
        let status =
            rustix::fs::statx(CWD, &path, AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
        let found = (makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino);
        // The numbers of files that have no name are not always unique.
        let is_same = found == (mapping.device, mapping.inode)
            && std::fs::read_link(&path).is_ok_and(|name| name == mapping.name);
        let file = is_same.then(|| open_if_mapped(&path, mapping))??;
        self.last_descriptor.store(descriptor, Relaxed);
        Some((file, descriptor))
    }

    /// The file, and the program's descriptor of it.
    fn among_descriptors(&self, mapping: &Mapping) -> Option<(OwnedFd, RawFd)> {
        let identity = (mapping.device, mapping.inode);
        if lock(&self.without_descriptor).contains(&identity) {
            return None;
        }
        // A pool of many files has them in neighbouring descriptors.
        let last = self.last_descriptor.load(Relaxed);
        let likely = [last, last + 1, last - 1].into_iter();
        let all = std::iter::once("/proc/thread-self/fd").flat_map(std::fs::read_dir).flatten();
        let all = all.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let found =
            likely.chain(all).find_map(|descriptor| self.by_descriptor(descriptor, mapping));
        if found.is_none() {
            remember(&self.without_descriptor, identity);
        }
        found
    }

    /// Opening a file that has a lease sends its holder `SIGIO`, which ends a program by default.
    ///
    /// A lease that the daemon's open would break is granted only on a file's sole open description.
    /// So any descriptor shows it, and no new one comes while the mapping is all that is left.
    fn may_be_leased(&self, file: &OwnedFd, descriptor: Option<RawFd>) -> bool {
        // SAFETY: the command takes no argument and changes nothing, whatever the descriptor is.
        match descriptor.map(|descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETLEASE) }) {
            None | Some(-1) => {}
            Some(lease) => return lease != libc::F_UNLCK,
        }
        let Ok(status) = rustix::fs::fstat(file) else { return true };
        let changed = i128::from(status.st_ctime) << 64 | i128::from(status.st_ctime_nsec);
        let identity = (status.st_dev, status.st_ino, changed);
        // Reading the list can take milliseconds.
        if lock(&self.without_lease).contains(&identity) {
            return false;
        }
        let Ok(locks) = std::fs::read_to_string("/proc/locks") else { return true };
        // The device is left out, since some file systems give it another number there.
        let inode = format!(":{} ", status.st_ino);
        let is_leased = locks.lines().any(|line| line.contains(" LEASE ") && line.contains(&inode));
        if !is_leased {
            remember(&self.without_lease, identity);
        }
        is_leased
    }

    fn open(&self, mapping: &Mapping) -> Result<OwnedFd, Backing> {
        // Only a privileged process may follow this link. It alone leads to anonymous shared memory.
        let grant =
            format!("/proc/self/map_files/{:x}-{:x}", mapping.pages.start, mapping.pages.end);
        if is_system_v(mapping) || mapping.name == Path::new("/dev/zero (deleted)") {
            return open_if_mapped(grant, mapping).ok_or(Backing::NoFile);
        }
        let (file, descriptor) = self.among_descriptors(mapping).unzip();
        let file = file
            .or_else(|| open_if_mapped(grant, mapping))
            .or_else(|| open_if_mapped(&mapping.name, mapping))
            .ok_or(Backing::NoFile)?;
        if !LOCAL_FILE_SYSTEMS.contains(&file_system(&file)) {
            return Err(Backing::OtherFileSystem);
        }
        if self.may_be_leased(&file, descriptor) {
            return Err(Backing::Leased);
        }
        Ok(file)
    }

    /// Offers the files under a range whose pages are present. `None` if it is private.
    pub fn offer(
        &self,
        connection: &Connection,
        address: usize,
        length: usize,
        is_writable: bool,
    ) -> Option<Offered> {
        let walk = mappings::may_be_shared(address).then(|| Mappings::starting_at(address))?;
        let under = walk.and_then(|walk| walk.up_to(address + length)).ok()?;
        let refused = |backing| Some(Offered { backing, batch: 0, length, cost: Duration::ZERO });
        match under.iter().filter(|mapping| mapping.is_shared).count() {
            0 => return None,
            shared if shared < under.len() => return refused(Backing::PartlyShared),
            shared if shared > MAX_FILES => return refused(Backing::TooManyFiles),
            _ if !lock(&self.pacing).allows(length) => return refused(Backing::ShortLived),
            _ => {}
        }
        let started = pacing::time_spent();
        let batch = self.last_batch.fetch_add(1, Relaxed) % u32::MAX + 1;
        let offered = under.iter().try_for_each(|found| {
            let file = self.open(found)?;
            let mapping = FileMapping {
                address: found.pages.start as u64,
                length: found.pages.len() as u64,
                offset: found.offset,
            };
            let offer = OfferFile { mapping, batch, is_writable, padding: Default::default() };
            connection.tell(&offer, &[file.as_fd()]).map_err(|_| Backing::TooManyFiles)
        });
        let backing = offered.err().unwrap_or(Backing::SharedFile);
        // The daemon spends about as long again.
        Some(Offered { backing, batch, length, cost: 2 * (pacing::time_spent() - started) })
    }

    /// For a region that has been deregistered.
    pub fn retire(&self, offered: &Offered) {
        if offered.batch != 0 {
            lock(&self.pacing).charge(offered.length, offered.cost);
        }
    }
}
