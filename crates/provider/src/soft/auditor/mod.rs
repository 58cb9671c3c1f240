//! What a session keeps under `--explain` about the buffers that its program has posted.
//!
//! The checks that use it are in `data_path/audit`.

mod garbage;
mod targets;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::hash::{Hash, Hasher};
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;

use rustc_hash::FxHasher;
use softib_device::memory::{Extent, ProcessMemory};
use softib_device::protocol::{Handle, QueryUse};
use softib_device::strict::{Rule, Strictness};
use softib_transport::Sge;

use self::garbage::Garbage;
pub use self::targets::{Overlap, Targets};
use super::connection::Connection;
use crate::explain::{self, Explanation, Kind};
use crate::lock;

/// Bytes of this process, where the adapter finds them.
#[derive(Clone, Copy)]
pub struct Bytes {
    pub key: u32,
    pub address: u64,
    pub length: u32,
    /// The part of their MR that lies in the arena.
    pub mapped: Extent,
}

impl Bytes {
    /// Those from `offset` on, and at most `most` of them.
    pub fn part(self, offset: u32, most: u32) -> Self {
        let offset = offset.min(self.length);
        let length = most.min(self.length - offset);
        Self { address: self.address + u64::from(offset), length, ..self }
    }
}

/// A work queue: that of an SRQ, or one of a QP's two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkQueue {
    pub handle: Handle,
    pub is_receive: bool,
}

/// A request that names a key.
#[derive(Clone, Copy)]
pub struct User {
    pub id: u64,
    /// Zero for an SRQ.
    pub qp: u32,
    /// For a send or a write, the process's count of arrivals at its post.
    pub arrivals: Option<u64>,
}

impl std::fmt::Display for User {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.qp {
            0 => write!(f, "wr_id {} on an SRQ", self.id),
            qp => write!(f, "wr_id {} on QP {qp:#x}", self.id),
        }
    }
}

pub struct Auditor {
    /// This process's memory as the adapter sees it. A bad address is an error here, and no fault.
    pub memory: ProcessMemory,
    seed: Option<u64>,
    /// What `--strict` fills buffers with.
    pub garbage: Option<Garbage>,
    pub targets: Mutex<Targets>,
    /// For each key and work queue, how many of its unpolled requests name the key, and the latest.
    users: Mutex<BTreeMap<(u32, WorkQueue), (u32, User)>>,
    /// How often `--strict` has held up the post of a receive for long.
    pub long_stalls: AtomicU32,
}

impl Auditor {
    pub fn new(memory: ProcessMemory, strictness: Strictness) -> Self {
        Self {
            memory,
            seed: strictness.seed(),
            garbage: strictness.dice().map(Garbage::new),
            targets: Mutex::default(),
            users: Mutex::default(),
            long_stalls: 0.into(),
        }
    }

    pub fn tell(&self, topic: impl Hash, instance: impl Hash, make: impl FnOnce() -> Explanation) {
        explain::tell_with(self.seed, topic, instance, make);
    }

    pub fn read(&self, bytes: Bytes) -> Option<Vec<u8>> {
        let mut found = vec![0; bytes.length as usize];
        self.memory.read(&[bytes.mapped], bytes.address, &mut found).ok().map(|()| found)
    }

    /// `None` if any of the bytes cannot be read.
    pub fn checksum(&self, all: impl Iterator<Item = Option<Bytes>>) -> Option<u64> {
        let mut hasher = FxHasher::default();
        for bytes in all {
            hasher.write(&self.read(bytes?)?);
        }
        Some(hasher.finish())
    }

    pub fn start_using(&self, queue: WorkQueue, sges: &[Sge], user: User) {
        let users = &mut *lock(&self.users);
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            let (count, latest) = users.entry((sge.key, queue)).or_insert((0, user));
            (*count, *latest) = (*count + 1, user);
        }
    }

    pub fn stop_using(&self, queue: WorkQueue, sges: &[Sge]) {
        let users = &mut *lock(&self.users);
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            if let Entry::Occupied(mut entry) = users.entry((sge.key, queue)) {
                entry.get_mut().0 -= 1;
                if entry.get().0 == 0 {
                    entry.remove();
                }
            }
        }
    }

    /// Call it before an MR is deregistered. `arrivals` is the process's count of those.
    ///
    /// Once a process has heard from a peer, it may know that its sends have arrived, and so those
    /// draw no warning. Nor does a queue that can no longer use its buffers.
    pub fn deregistering(&self, key: u32, arrivals: u64, connection: &Connection) {
        let first = WorkQueue { handle: Handle::NONE, is_receive: false };
        let users: Vec<_> = (lock(&self.users).range((key, first)..))
            .map_while(|(&(used, queue), &(_, user))| (used == key).then_some((queue, user)))
            .collect();
        if users.iter().any(|(queue, _)| queue.is_receive) {
            lock(&self.targets).restore_region(self, key);
        }
        let is_at_risk = |&(WorkQueue { handle, is_receive }, user): &(WorkQueue, User)| {
            let question = QueryUse { queue: handle, is_receive, padding: Default::default() };
            user.arrivals.is_none_or(|then| then == arrivals)
                && connection.call(&question).unwrap_or(false)
        };
        let Some((queue, user)) = users.into_iter().find(is_at_risk) else { return };
        let request = if queue.is_receive { "receive" } else { "request" };
        self.tell(Kind::DeregisteredWhilePosted, queue, || Explanation {
            kind: Kind::DeregisteredWhilePosted,
            what: format!(
                "the region with key {key:#x} is deregistered while its buffer is posted"
            ),
            why: format!(
                "the {request} with {user} has not been polled, and fails with a local protection \
                 error if the adapter has yet to use it"
            ),
            fix: "poll its completion first, or destroy the queue pair or move it to ERR".into(),
            rule: (!queue.is_receive).then_some(Rule::LateStart),
        });
    }
}
