//! A session: one process's connection to one daemon, and the memory that the two share.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use rustix::fs::{Mode, OFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::{DumpableBehavior, Pid};
use rustix::thread::Timespec;
use softib_device::EventFd;
use softib_device::memory::{Probe, ProcessMemory};
use softib_device::protocol::{
    Attach, Attached, Command, CountCall, CqHandle, Explain, Handle, Message, ProcessHandle, Unmap,
    Verb,
};
use softib_device::shared::{
    Allocator, Arena, ArenaPart, Hazard, Hazards, KeyTable, Mr, ProcessBlock,
};
use softib_device::strict::{Dice, Strictness};
use softib_wire::Guid;

use super::auditor::Auditor;
use super::connection::Connection;
use super::exports::Exports;
use super::lending;
use super::peers::Peers;
use super::shared_files::SharedFiles;
use crate::process::Incarnation;
use crate::spin::{SpinGuard, SpinLock};
use crate::{Errno, Error, Result, Uncancellable, explain};

/// Which fabric a process attaches to, and how.
#[derive(Clone)]
pub(super) struct Options {
    pub folder: PathBuf,
    pub packets_only: bool,
    /// The host whose adapters the program sees. If empty, it sees those of every host.
    pub host: String,
    pub is_guest: bool,
}

#[derive(Default)]
#[repr(align(64))]
struct LaneLock(SpinLock<()>);

pub(super) struct Session {
    pub connection: Connection,
    pub process: ProcessHandle,
    pub incarnation: Incarnation,
    /// The process id, which detects a child that was made without the C library's `fork`.
    pid: Pid,
    /// The addresses of its network namespace belong to its adapter.
    pub wants_addresses: bool,
    pub keys: KeyTable,
    hazards: Hazards,
    /// Whether the program has taken memory back since the daemon died. Nobody withdraws its keys.
    has_stale_keys: AtomicBool,
    /// The `RLIMIT_MEMLOCK` that the daemon has been told of.
    pub lock_limit: AtomicU64,
    pub arena: Arena,
    pub block: ProcessBlock,
    pub pages: Arc<Allocator>,
    pub peers: Peers,
    pub exports: Exports,
    pub shared_files: SharedFiles,
    /// The daemon's arena for device memory and named memory, once this process has opened any.
    pub device_memory: OnceLock<Arc<ArenaPart>>,
    /// It is there under `--explain`.
    pub auditor: Option<Arc<Auditor>>,
    pub strictness: Strictness,
    /// They are there under `--strict`.
    pub dice: Option<Dice>,
    doorbell: EventFd,
    lane_locks: [LaneLock; 32],
    _probe: Option<ProbePage>,
}

/// Opens this process's memory file, through which peers access what they cannot map.
fn open_memory() -> Result<OwnedFd> {
    let open =
        || rustix::fs::open("/proc/thread-self/mem", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    let is_dumpable = || rustix::process::dumpable_behavior() == Ok(DumpableBehavior::Dumpable);
    let opened = match open() {
        // The file of a process that is not dumpable is root's. Access is checked only at the open.
        Err(Errno::ACCESS) if !is_dumpable() => {
            rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).and_then(|()| {
                let opened = open();
                rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).and(opened)
            })
        }
        opened => opened,
    };
    opened.map_err(Error::during("open /proc/thread-self/mem"))
}

/// Sleeps by a raw system call, which is not a cancellation point.
fn nap() {
    const MILLISECOND: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
    _ = rustix::thread::nanosleep(&MILLISECOND);
}

impl Session {
    pub fn attach(options: &Options, caller: u64) -> Result<Arc<Self>> {
        let &Options { ref folder, ref host, packets_only, is_guest } = options;
        let connection = Connection::open(folder)?;
        let memory = open_memory()?;
        let page = ProbePage::new();
        let probe = page.as_ref().map(|page| page.probe).unwrap_or_default();
        let namespace = lending::namespace();
        let strictness = explain::strictness()?;
        let request = Message::request(&Attach {
            probe,
            caller,
            namespace,
            strictness,
            packets_only,
            padding: Default::default(),
        });
        let mut reply =
            connection.send(request.with_trailer(host.as_bytes()).with_descriptors([memory]))?;
        let Attached { block, process, hazard_page, wanted, wants_addresses, strictness, .. } =
            reply.core(Attach::NAME)?;
        let [keys, writable_keys, arena, doorbell] = reply.take_descriptors()?;
        lending::lend(&connection, wanted)?;
        let hazards = Hazards::occupy(writable_keys, hazard_page)?;
        let arena = if is_guest { Arena::open(arena) } else { Arena::open_with_buffers(arena) }?;
        let mut auditor = None;
        if explain::is_on() || strictness.seed().is_some() {
            // A job is told of a program that has closed its standard error, too.
            let sink = (std::io::stderr().as_fd().try_clone_to_owned())
                .or_else(|_| {
                    rustix::fs::open("/dev/null", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
                })
                .map_err(Error::during("open /dev/null"))?;
            let sinks = [Some(sink), explain::journal().map(OwnedFd::from)].into_iter().flatten();
            connection.send(Message::request(&Explain {}).with_descriptors(sinks))?;
            let memory =
                ProcessMemory::new(arena.data.clone(), open_memory()?, std::process::id(), probe);
            auditor = Some(Arc::new(Auditor::new(memory, strictness)));
        }
        let keys = KeyTable::open(keys)?;
        let block = ProcessBlock::open(&arena.queues, block)?;
        connection.use_mailbox(block.mailbox());
        Ok(Arc::new(Self {
            connection,
            process,
            wants_addresses,
            incarnation: Incarnation::current(),
            pid: rustix::process::getpid(),
            keys,
            hazards,
            has_stale_keys: false.into(),
            lock_limit: u64::MAX.into(),
            block,
            pages: Allocator::new(arena.data.clone()),
            arena,
            peers: Peers::default(),
            exports: Exports::default(),
            shared_files: SharedFiles::default(),
            device_memory: OnceLock::new(),
            auditor,
            strictness,
            dice: strictness.dice(),
            doorbell: EventFd::open(doorbell),
            lane_locks: Default::default(),
            _probe: page,
        }))
    }

    /// Whether a poster may carry requests out: not in a forked child, nor once the daemon is gone.
    #[inline(always)]
    pub fn may_act(&self) -> bool {
        self.incarnation.is_current() && self.keys.is_daemon_alive()
    }

    #[inline]
    pub fn is_served(&self) -> bool {
        self.keys.is_daemon_alive() && !self.block.is_evicted()
    }

    /// Keeps two keys registered during a poster's copy. `None` once the daemon has died, since
    /// the memory's owner may then have stopped waiting for posters.
    #[inline(always)]
    pub fn hazard(&self, hint: u32, keys: [u32; 2]) -> Option<Hazard<'_>> {
        let hazard = self.hazards.name(hint, keys);
        self.keys.is_daemon_alive().then_some(hazard)
    }

    /// Keeps a key registered while a poll copies into this process's own buffer. That works
    /// without a daemon until a key has gone stale. A forked child has no hazard page and needs
    /// none, since its copy of the buffer is not registered.
    #[inline(always)]
    pub fn own_hazard(&self, hint: u32, key: u32) -> Option<Option<Hazard<'_>>> {
        let hazard = self.incarnation.is_current().then(|| self.hazards.name(hint, [key, 0]));
        (!self.has_stale_keys.load(SeqCst)).then_some(hazard)
    }

    /// Returns once no poster is copying to or from an MR of this process that `matters` selects. A
    /// living daemon waits for that before it replies, so this does nothing unless the daemon has
    /// died. It allocates nothing.
    pub fn outwait_peers(&self, matters: impl Fn(u32, &Mr) -> bool) {
        let is_ours = |key| {
            self.keys.last_mr(key).is_some_and(|mr| mr.process == self.process && matters(key, &mr))
        };
        if !self.keys.is_daemon_alive() {
            self.has_stale_keys.store(true, SeqCst);
            while self.keys.keys_in_use().any(is_ours) {
                nap();
            }
        }
    }

    /// Returns once no peer can reach these addresses. It allocates nothing and takes no lock.
    pub fn withdraw_addresses(&self, addresses: &Range<u64>) {
        if self.pid != rustix::process::getpid() {
            return;
        }
        // A program that has closed the socket itself has lost its regions.
        while self.is_served() && self.connection.is_open() {
            if let Some(receipt) = self.block.take_receipt() {
                let length = addresses.end - addresses.start;
                let unmap =
                    Unmap { address: addresses.start, length, receipt: receipt.index, padding: 0 };
                match self.connection.tell(&unmap, &[]) {
                    Ok(()) => {
                        while self.is_served() && !receipt.wait() {}
                        break;
                    }
                    // The daemon is ending, or the kernel is short of memory.
                    Err(Errno::PIPE | Errno::CONNRESET | Errno::NOMEM | Errno::NOBUFS) => {}
                    Err(_) => break,
                }
            }
            nap();
        }
        self.outwait_peers(|_, mr| {
            mr.address < addresses.end && addresses.start < mr.address + mr.length
        });
    }

    #[inline(always)]
    pub fn unmap_ended_exports(&self) {
        if self.block.has_ended_exports() && self.may_act() {
            self.exports.unmap_ended(&self.connection);
        }
    }

    /// Closes every descriptor now, since objects that the program leaks would keep the session
    /// alive.
    pub fn close_descriptors(&self) {
        self.connection.close();
        self.keys.close_file();
        self.arena.data.close_file();
        self.doorbell.close();
        self.device_memory.get().inspect(|device_memory| device_memory.close_file());
        self.auditor.iter().for_each(|auditor| auditor.memory.close());
        self.peers.close_descriptors();
        self.exports.unmap_all();
    }

    /// Call this first in a verb on `object`. It fails if an injected fault makes the verb fail.
    #[inline(always)]
    pub fn admit(&self, verb: Verb, object: impl Into<Handle>) -> Result<()> {
        if self.keys.is_counted(verb) {
            self.count_call(verb, Guid(0), object.into())
        } else {
            Ok(())
        }
    }

    pub fn admit_on(&self, verb: Verb, device: Guid) -> Result<()> {
        if self.keys.is_counted(verb) {
            self.count_call(verb, device, Handle::NONE)
        } else {
            Ok(())
        }
    }

    /// A forked child must not use its parent's socket, so calls on inherited queues go uncounted.
    #[cold]
    #[inline(never)]
    fn count_call(&self, verb: Verb, device: Guid, object: Handle) -> Result<()> {
        let _guard = Uncancellable::begin();
        match self.incarnation.is_current().then(|| {
            self.connection.call(&CountCall { device, object, verb, padding: Default::default() })
        }) {
            Some(Err(error)) if self.is_served() => Err(error),
            _ => Ok(()),
        }
    }

    #[cold]
    pub fn ring(&self, doorbell_bit: u32) {
        if self.block.ring(doorbell_bit) {
            self.doorbell.raise();
        }
    }

    /// Keeps this process's threads from publishing to their lane of one CQ at the same time.
    #[inline(always)]
    pub fn lock_lane(&self, cq: CqHandle) -> SpinGuard<'_, ()> {
        self.lane_locks[cq.0 as usize % self.lane_locks.len()].0.lock()
    }
}

/// The page behind a [`Probe`]. No other process has one at that address, not even a child.
struct ProbePage {
    probe: Probe,
    incarnation: Incarnation,
}

impl ProbePage {
    const LEN: usize = 16;
    /// The page lies at a random address between this and twice this. Some ARM kernels have 39-bit addresses.
    const LOWEST_ADDRESS: u64 = 1 << if cfg!(target_arch = "x86_64") { 44 } else { 37 };
    /// A multiple of every base page size.
    const ALIGNMENT: u64 = 1 << 16;

    fn new() -> Option<Self> {
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()).ok()?;
        let value = u64::from_ne_bytes(random);
        let wanted =
            (Self::LOWEST_ADDRESS | value & (Self::LOWEST_ADDRESS - Self::ALIGNMENT)) as *mut _;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the address is a hint, so nothing is replaced, and the new page is ours alone.
        unsafe {
            let start =
                rustix::mm::mmap_anonymous(wanted, Self::LEN, rights, MapFlags::PRIVATE).ok()?;
            let page = Self {
                probe: Probe { address: start as u64, value },
                incarnation: Incarnation::current(),
            };
            start.cast::<u64>().write(value);
            rustix::mm::madvise(start, Self::LEN, Advice::LinuxDontFork).ok()?;
            (start == wanted).then_some(page)
        }
    }
}

impl Drop for ProbePage {
    fn drop(&mut self) {
        if self.incarnation.is_current() {
            // SAFETY: this process mapped the page, and nothing in it refers to it.
            let _ = unsafe { rustix::mm::munmap(self.probe.address as *mut _, Self::LEN) };
        }
    }
}
