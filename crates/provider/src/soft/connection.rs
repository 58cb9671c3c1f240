//! The socket to the daemon, shared by a process's threads.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};

use softib_device::protocol::{self, Command, Hello, Message};
use softib_device::shared::{Mailbox, Progress};
use softib_device::{Closable, folder};

use super::errors::socket_failure;
use super::mail::Mail;
use crate::{Errno, Error, Result, lock};

/// A connection to the daemon. A reply may be deferred for as long as a peer is stopped. To keep
/// that from holding up other threads, the first thread that waits reads the replies for all.
pub struct Connection {
    socket: Closable,
    /// The socket's, by which it is told from a file of the program's that has taken its number.
    inode: u64,
    last_serial: AtomicU32,
    inbox: Mutex<Inbox>,
    delivered: Condvar,
    mail: OnceLock<Mail>,
    /// How many commands without a reply have been sent, and how many the daemon is known to have read.
    /// The mailbox must not overtake one.
    told: AtomicU32,
    heard: AtomicU32,
}

struct Inbox {
    replies: Vec<Message>,
    /// The receive buffer, which a thread takes while it reads.
    buffer: Option<Vec<u8>>,
    /// How many threads wait for the reading one. Notifying costs a system call even if none does.
    waiting: usize,
}

fn inode_of(socket: impl AsFd) -> u64 {
    rustix::fs::fstat(socket).map_or(0, |found| found.st_ino)
}

impl Connection {
    /// Fails with `ENOENT` or `ECONNREFUSED` if no fabric is running in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        let socket = folder::open_private(folder)
            .and_then(|folder| protocol::connect(folder).map_err(Error::during("reach the fabric")))
            .map_err(|error| match error.errno {
                errno @ (Errno::NOENT | Errno::CONNREFUSED) => Error::new(
                    errno,
                    format!("no fabric is running in {folder:?}; `softib up` starts one"),
                ),
                _ => error,
            })?;
        let buffer = Some(vec![0; protocol::MAX_MESSAGE_LEN]);
        let inbox = Inbox { replies: Vec::new(), buffer, waiting: 0 };
        let connection = Self {
            inode: inode_of(&socket),
            socket: socket.into(),
            last_serial: AtomicU32::new(0),
            inbox: Mutex::new(inbox),
            delivered: Condvar::new(),
            mail: OnceLock::new(),
            told: 0.into(),
            heard: 0.into(),
        };
        connection.call(&Hello::this_version())?;
        Ok(connection)
    }

    pub fn call<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.exchange(command).map(|(reply, _)| reply)
    }

    /// Also returns the whole reply, for its trailer and descriptors.
    pub fn exchange<C: Command>(&self, command: &C) -> Result<(C::Reply, Message)> {
        let reply = self.send(Message::request(command))?;
        Ok((reply.core(C::NAME)?, reply))
    }

    /// Whether the program has left the socket alone. One that closes every descriptor may go on to
    /// unmap its memory.
    pub(super) fn is_open(&self) -> bool {
        inode_of(&self.socket) == self.inode
    }

    /// Sends a command that has no reply. It neither allocates nor waits for another thread.
    pub(super) fn tell<C: Command>(
        &self,
        command: &C,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), Errno> {
        protocol::send_unanswered(&self.socket, command, descriptors)
            .map(|()| _ = self.told.fetch_add(1, SeqCst))
    }

    pub(super) fn close(&self) {
        self.socket.close();
    }

    pub(super) fn use_mailbox(&self, mailbox: Mailbox) {
        self.mail.get_or_init(|| Mail::new(mailbox));
    }

    pub fn send(&self, request: Message) -> Result<Message> {
        let serial = self.last_serial.fetch_add(1, Relaxed);
        let (request, told) = (Message { serial, ..request }, self.told.load(SeqCst));
        let mail = self.mail.get().filter(|_| told == self.heard.load(SeqCst));
        match mail.and_then(|mail| mail.exchange(&request)) {
            Some(Progress::Answered(reply)) => {
                return reply.ok_or_else(|| socket_failure(Errno::PROTO))?.accepted();
            }
            Some(_) => {}
            None => match protocol::send(&self.socket, &request) {
                // A daemon that turns a connection away leaves its reason as the first reply.
                Err(Errno::PIPE) if serial == 0 => {}
                sent => sent.map_err(socket_failure)?,
            },
        }
        let reply = self.receive(serial)?;
        self.heard.store(told, SeqCst);
        reply.accepted()
    }

    fn receive(&self, serial: u32) -> Result<Message> {
        let mut inbox = lock(&self.inbox);
        loop {
            if let Some(index) = inbox.replies.iter().position(|reply| reply.serial == serial) {
                return Ok(inbox.replies.swap_remove(index));
            }
            let Some(mut buffer) = inbox.buffer.take() else {
                inbox.waiting += 1;
                inbox = self.delivered.wait(inbox).unwrap_or_else(PoisonError::into_inner);
                inbox.waiting -= 1;
                continue;
            };
            drop(inbox);
            let received = protocol::receive(&self.socket, &mut buffer);
            inbox = lock(&self.inbox);
            inbox.buffer = Some(buffer);
            if inbox.waiting > 0 {
                self.delivered.notify_all();
            }
            inbox.replies.push(received.map_err(socket_failure)?);
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
