//! One process's attachment to one fabric.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustc_hash::FxHashMap;
use rustix::event::epoll;
use rustix::fs::{Mode, OFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use softib_device::memory::{self, Probe, ProcessMemory, Run};
use softib_device::protocol::{
    Attach, Attached, Command, CountCall, Explain, Handle, Message, Verb,
};
use softib_device::shared::{Allocator, Arena, Counter, KeyTable, ProcessBlock, Window};
use softib_transport::{Access, Segment};
use softib_wire::Guid;

use super::Connection;
use super::context::SoftContext;
use super::links::Peers;
use super::reach::Owner;
use crate::process::Incarnation;
use crate::spin::{SpinGuard, SpinLock};
use crate::{Error, Result, Uncancellable, explain};

#[derive(Default)]
#[repr(align(64))]
struct LaneLock(SpinLock<()>);

pub(super) struct Session {
    pub connection: Connection,
    pub process: Handle,
    pub incarnation: Incarnation,
    pub keys: KeyTable,
    pub arena: Arena,
    pub block: ProcessBlock,
    pub pages: Arc<Allocator>,
    pub peers: Peers,
    /// Where device memory and named memory lie.
    pub commons: OnceLock<Arc<Window>>,
    /// The daemon knows of one hold on each. This counts how often it is open in the process.
    pub contexts: Mutex<FxHashMap<Handle, (Weak<SoftContext>, u32)>>,
    /// The process's own, if it gets explanations.
    pub audited_memory: Option<Arc<ProcessMemory>>,
    doorbell: Counter,
    lane_locks: [LaneLock; 32],
    _probe: Option<ProbePage>,
}

impl Session {
    pub fn attach(folder: &Path, host: &str, packets_only: bool) -> Result<Arc<Self>> {
        let connection = Connection::open(folder)?;
        let open_memory = || {
            rustix::fs::open("/proc/thread-self/mem", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
                .map_err(Error::during("open /proc/thread-self/mem"))
        };
        let memory = open_memory()?;
        let page = ProbePage::new();
        let probe = page.as_ref().map(|page| page.probe).unwrap_or_default();
        let request = Message::request(&Attach { probe, packets_only, padding: [0; _] });
        let mut reply =
            connection.send(request.with_trailer(host.as_bytes()).with_descriptors([memory]))?;
        let Attached { block, process, .. } = reply.core(Attach::NAME)?;
        let [keys, arena, doorbell] = reply.take_descriptors()?;
        let (arena, mut audited_memory) = (Arena::open(arena), None);
        // A program that has closed its standard error goes without.
        if explain::is_on()
            && let Ok(sink) = std::io::stderr().as_fd().try_clone_to_owned()
        {
            connection.send(Message::request(&Explain {}).with_descriptors([sink]))?;
            audited_memory = Some(Arc::new(ProcessMemory::new(
                arena.data.clone(),
                open_memory()?,
                0,
                Probe::default(),
            )));
        }
        let keys = KeyTable::open(keys)?;
        Ok(Arc::new(Self {
            connection,
            process,
            incarnation: Incarnation::current(),
            keys,
            block: ProcessBlock::open(&arena.queues, block)?,
            pages: Allocator::new(arena.data.clone()),
            arena,
            peers: Peers::default(),
            commons: OnceLock::new(),
            contexts: Mutex::default(),
            audited_memory,
            doorbell: Counter::open(doorbell),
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

    /// Call first in a verb on `object`. It fails if a fault wants the verb to.
    #[inline(always)]
    pub fn admit(&self, verb: Verb, object: Handle) -> Result<()> {
        if self.keys.is_counted(verb) { self.count_call(verb, Guid(0), object) } else { Ok(()) }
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
        match self
            .incarnation
            .is_current()
            .then(|| self.connection.call(&CountCall { device, object, verb, padding: [0; _] }))
        {
            Some(Err(error)) if self.is_served() => Err(error),
            _ => Ok(()),
        }
    }

    #[cold]
    pub fn ring(&self, bell: u32) {
        if self.block.ring(bell) {
            self.doorbell.raise();
        }
    }

    /// Keeps this process's threads from publishing to their lane of `queue` at the same time.
    #[inline(always)]
    pub fn lock_lane(&self, queue: Handle) -> SpinGuard<'_, ()> {
        self.lane_locks[queue.0 as usize % self.lane_locks.len()].0.lock()
    }

    /// A descriptor that is readable when `counter` is above zero, or the daemon has ended.
    pub fn waitable(&self, counter: &Counter) -> Result<OwnedFd> {
        let create = || {
            let (poller, data) =
                (epoll::create(epoll::CreateFlags::CLOEXEC)?, epoll::EventData::new_u64(0));
            epoll::add(&poller, counter, data, epoll::EventFlags::IN)?;
            epoll::add(&poller, &self.connection, data, epoll::EventFlags::RDHUP)?;
            Ok(poller)
        };
        create().map_err(Error::during("create an event descriptor"))
    }

    /// The owner of this side's buffers.
    #[inline]
    pub fn as_owner(&self) -> Owner<'_> {
        Owner {
            session: self,
            process: self.process,
            queue_pair: Handle::NONE,
            data: &self.arena.data,
            is_local: true,
        }
    }

    /// Calls `visit` with the offset, address and length of each contiguous part of one of this
    /// process's own buffers. A hazard must name its key.
    #[inline(never)]
    pub fn visit_own(
        &self,
        domain: Handle,
        range: Segment,
        needs: Access,
        mut visit: impl FnMut(usize, *mut u8, usize) -> Option<()>,
    ) -> Option<()> {
        let (region, start) = self.as_owner().locate(domain, range, needs)?;
        let (mut done, length) = (0, range.length as usize);
        while done < length {
            let address = start.wrapping_add(done as u64);
            // Like pinned pages, the shared ones stay the region's whatever the program maps there.
            let Run { mapped, len } =
                memory::first_run(&self.arena.data, &[region.mapped], address, length - done)
                    .ok()?;
            visit(done, if mapped.is_null() { address as *mut u8 } else { mapped }, len)?;
            done += len;
        }
        Some(())
    }
}

/// The page behind a [`Probe`]. No other process has one at that address, not even a child.
struct ProbePage {
    probe: Probe,
    incarnation: Incarnation,
}

impl ProbePage {
    const LEN: usize = 16;

    fn new() -> Option<Self> {
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()).ok()?;
        let value = u64::from_ne_bytes(random);
        let wanted = (1 << 44 | value & ((1 << 44) - (1 << 16))) as *mut _;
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
