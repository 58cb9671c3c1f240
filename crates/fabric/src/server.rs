//! The daemon's loop: connections, commands that must wait, and knowing when to end.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::{Timespec, epoll};
use rustix::net::SocketFlags;
use rustix::process::{Pid, PidfdFlags};
use softib_device::protocol::{
    self, Attach, Command, Handle, Hello, Hold, Message, Report, Shutdown,
};
use softib_device::shared::Liveness;
use softib_device::{Errno, Error, Result};

use crate::Options;
use crate::adapter::Adapters;

/// How long a fabric outlives its last program, so that the next of a series finds it still there.
const LINGER: Duration = Duration::from_secs(1);

/// A poster needs microseconds to leave, unless it is stopped: so waits begin short and grow.
const FIRST_RETRY: Duration = Duration::from_micros(50);
const LONGEST_RETRY: Duration = Duration::from_millis(20);

/// Each needs a blocked thread in an honest client.
const MAX_DEFERRED_COMMANDS: usize = 1024;

/// An epoll token is a client's number, then two bits for which of its descriptors is meant.
const LISTENER: u64 = 0;
const SOCKET: u64 = 1;
const DEATH: u64 = 2;
const DOORBELL: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Nobody has used the fabric for a while. [`Daemon::run`] may be called again.
    Idle,
    Shutdown,
}

struct Client {
    /// Gone once it has closed, which a client that holds the fabric across `exec` outlives.
    socket: Option<OwnedFd>,
    pid: u32,
    death: Option<OwnedFd>,
    greeted: bool,
    holds: bool,
    process: Option<Handle>,
    deferred: usize,
}

enum Job {
    Command { client: u64, request: Message },
    Bury(Handle),
    Detach(Handle),
}

/// It must stay on the thread that made it, whose death is what programs take for its own.
pub struct Daemon {
    // First, so that programs see the daemon dead by the time that their sockets close.
    _liveness: Liveness,
    adapters: Adapters,
    listener: OwnedFd,
    poller: OwnedFd,
    /// Given up to accept, and so turn away, a connection when descriptors have run out.
    spare: Option<OwnedFd>,
    clients: FxHashMap<u64, Client>,
    last_client: u64,
    deferred: Vec<Job>,
    retry: (Instant, Duration),
    persistent: bool,
    stopping: bool,
    buffer: Vec<u8>,
}

/// Zero if the peer is in a PID namespace that cannot be seen from here.
#[allow(unsafe_code, reason = "rustix takes a peer's process id never to be zero")]
fn peer_pid(socket: &OwnedFd) -> u32 {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (into, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, into `peer`.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len)
    };
    peer.pid as u32
}

fn watch(poller: &OwnedFd, source: impl AsFd, client: u64, what: u64) -> Result<()> {
    let flags = if what == DOORBELL {
        epoll::EventFlags::IN | epoll::EventFlags::ET
    } else {
        epoll::EventFlags::IN
    };
    epoll::add(poller, source, epoll::EventData::new_u64(client << 2 | what), flags)
        .map_err(Error::during("watch a descriptor"))
}

impl Daemon {
    /// `listener` comes from [`protocol::listen`].
    pub fn new(listener: OwnedFd, options: Options) -> Result<Self> {
        let adapters = Adapters::new(options)?;
        let poller =
            epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::during("create an epoll"))?;
        watch(&poller, &listener, 0, LISTENER)?;
        Ok(Self {
            _liveness: Liveness::announce(adapters.keys())?,
            adapters,
            spare: poller.try_clone().ok(),
            listener,
            poller,
            clients: FxHashMap::default(),
            last_client: 0,
            deferred: Vec::new(),
            retry: (Instant::now(), FIRST_RETRY),
            persistent: false,
            stopping: false,
            buffer: vec![0; protocol::MAX_MESSAGE_LEN],
        })
    }

    pub fn run(&mut self) -> Result<Ending> {
        let (mut events, mut last_used) = (Vec::with_capacity(256), Instant::now());
        while !self.stopping {
            let (now, used) = (Instant::now(), self.persistent || !self.clients.is_empty());
            if !used && now >= last_used + LINGER {
                return Ok(Ending::Idle);
            }
            let retry = (!self.deferred.is_empty()).then_some(self.retry.0);
            let deadlines =
                [self.adapters.deadline(now), retry, (!used).then_some(last_used + LINGER)];
            let wait =
                deadlines.into_iter().flatten().min().map(|at| at.saturating_duration_since(now));
            let timeout = wait.and_then(|wait| Timespec::try_from(wait).ok());
            match epoll::wait(
                &self.poller,
                rustix::buffer::spare_capacity(&mut events),
                timeout.as_ref(),
            ) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(Error::during("wait for events")(errno)),
            }
            for token in events.drain(..).map(|event| event.data.u64()) {
                self.handle(token >> 2, token & 3);
            }
            self.adapters.work();
            self.retry_deferred();
            if used {
                last_used = Instant::now();
            }
        }
        Ok(Ending::Shutdown)
    }

    /// Whether anyone has connected since [`Daemon::run`] found the fabric idle.
    pub fn has_visitors(&mut self) -> bool {
        self.accept();
        !self.clients.is_empty()
    }

    fn handle(&mut self, id: u64, what: u64) {
        let process = self.clients.get(&id).and_then(|client| client.process);
        match what {
            LISTENER => self.accept(),
            SOCKET => self.serve(id),
            DOORBELL => {
                process.into_iter().for_each(|process| self.adapters.answer_doorbell(process))
            }
            _ => {
                self.clients.entry(id).and_modify(|client| client.death = None);
                process.into_iter().for_each(|process| self.start(Job::Bury(process)));
                self.forget_if_gone(id);
            }
        }
    }

    fn accept(&mut self) {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = match rustix::net::accept_with(&self.listener, flags) {
            Ok(socket) => socket,
            Err(Errno::MFILE | Errno::NFILE) => {
                self.spare = None;
                drop(rustix::net::accept_with(&self.listener, flags));
                self.spare = self.poller.try_clone().ok();
                return;
            }
            Err(_) => return,
        };
        self.last_client += 1;
        let (id, pid) = (self.last_client, peer_pid(&socket));
        // A forked child keeps the socket open, so only this tells of the process's own death.
        let death = Pid::from_raw(pid as i32)
            .and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok())
            .filter(|death| watch(&self.poller, death, id, DEATH).is_ok());
        if watch(&self.poller, &socket, id, SOCKET).is_ok() {
            let socket = Some(socket);
            let client = Client {
                socket,
                pid,
                death,
                greeted: false,
                holds: false,
                process: None,
                deferred: 0,
            };
            self.clients.insert(id, client);
        }
    }

    fn serve(&mut self, id: u64) {
        let Some(socket) = self.clients.get(&id).and_then(|client| client.socket.as_ref()) else {
            return;
        };
        match protocol::receive(socket, &mut self.buffer) {
            Ok(request) => self.start(Job::Command { client: id, request }),
            Err(Errno::AGAIN) => {}
            Err(_) => self.disconnect(id),
        }
    }

    fn disconnect(&mut self, id: u64) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        client.socket = None;
        if let Some(process) = client.process.take() {
            // Others may hold the doorbell open, which would keep it in the epoll set.
            let _ = epoll::delete(&self.poller, self.adapters.doorbell(process));
            self.start(Job::Detach(process));
        }
        self.forget_if_gone(id);
    }

    fn forget_if_gone(&mut self, id: u64) {
        let is_gone =
            |client: &Client| client.socket.is_none() && !(client.holds && client.death.is_some());
        if self.clients.get(&id).is_some_and(is_gone) {
            self.clients.remove(&id);
        }
    }

    fn start(&mut self, mut job: Job) {
        if self.attempt(&mut job).is_ready() {
            return;
        }
        if let Job::Command { client: id, .. } = job
            && let Some(client) = self.clients.get_mut(&id)
        {
            client.deferred += 1;
            if client.deferred > MAX_DEFERRED_COMMANDS {
                return self.disconnect(id);
            }
        }
        self.deferred.push(job);
        self.retry = (Instant::now() + FIRST_RETRY, FIRST_RETRY);
    }

    fn retry_deferred(&mut self) {
        if self.deferred.is_empty() || Instant::now() < self.retry.0 {
            return;
        }
        let interval = LONGEST_RETRY.min(2 * self.retry.1);
        self.retry = (Instant::now() + interval, interval);
        self.adapters.clear_wanted();
        for mut job in std::mem::take(&mut self.deferred) {
            if self.attempt(&mut job).is_pending() {
                self.deferred.push(job);
            } else if let Job::Command { client, .. } = job {
                self.clients.entry(client).and_modify(|client| client.deferred -= 1);
            }
        }
    }

    fn attempt(&mut self, job: &mut Job) -> Poll<()> {
        let (id, request) = match job {
            Job::Bury(process) => return self.adapters.bury(*process),
            Job::Detach(process) => return self.adapters.detach(*process),
            Job::Command { client, request } => (*client, request),
        };
        let outcome =
            self.execute(id, request).unwrap_or_else(|error| Message::refusal(&error).into());
        let reply = Message { serial: request.serial, ..std::task::ready!(outcome) };
        // A full socket means that the client is not reading its replies.
        if let Some(socket) = self.clients.get(&id).and_then(|client| client.socket.as_ref())
            && protocol::send(socket, &reply).is_err()
        {
            self.disconnect(id);
        }
        Poll::Ready(())
    }

    fn execute(&mut self, id: u64, request: &mut Message) -> Result<Poll<Message>> {
        let client =
            self.clients.get_mut(&id).ok_or(Error::new(Errno::NOTCONN, "the client has gone"))?;
        let mut reply = Message::reply(&());
        match request.code {
            Hello::CODE => {
                let (theirs, ours) =
                    (request.core::<Hello>(Hello::NAME)?.version, Hello::this_version().version);
                if theirs != ours {
                    let reason =
                        format!("the fabric runs softib {ours}, and this program softib {theirs}");
                    return Err(Error::new(Errno::PROTO, reason));
                }
                client.greeted = true;
            }
            _ if !client.greeted => {
                return Err(Error::new(Errno::PROTO, "the first command must be Hello"));
            }
            Hold::CODE if request.core::<Hold>(Hold::NAME)?.until_shutdown => {
                self.persistent = true
            }
            Hold::CODE => client.holds = true,
            Shutdown::CODE => self.stopping = true,
            Report::CODE => reply = reply.with_descriptors([self.report()?]),
            Attach::CODE if client.process.is_none() => {
                let [memory] = request.take_descriptors()?;
                let (process, attached) =
                    self.adapters.attach(client.pid, request.core(Attach::NAME)?, memory)?;
                client.process = Some(process);
                watch(&self.poller, self.adapters.doorbell(process), id, DOORBELL)?;
                reply = attached;
            }
            _ => return self.adapters.execute(client.process.unwrap_or_default(), request),
        }
        Ok(Poll::Ready(reply))
    }

    /// A file, since the status of a large fabric would not fit into a message.
    fn report(&mut self) -> Result<OwnedFd> {
        let status = self.adapters.status(self.persistent);
        let write = || -> std::io::Result<OwnedFd> {
            let mut file = File::from(rustix::fs::memfd_create(
                "softib-status",
                rustix::fs::MemfdFlags::CLOEXEC,
            )?);
            file.write_all(&serde_json::to_vec(&status)?)?;
            file.rewind()?;
            Ok(file.into())
        };
        write().map_err(|error| Error::new(Errno::IO, format!("cannot write the status: {error}")))
    }
}
