//! One epoll set with the descriptors that need attention whichever socket the program is using.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::OnceLock;

use rustix::event::epoll;
use softib_provider::{Error, ForkLocal, Result};

static SET: ForkLocal<OnceLock<OwnedFd>> = ForkLocal::new();

/// A descriptor that is readable while some socket needs service. There is none before the first
/// socket.
pub fn descriptor() -> Option<BorrowedFd<'static>> {
    SET.peek()?.get().map(OwnedFd::as_fd)
}

/// The numbers of some sockets that need service.
pub fn due() -> Vec<RawFd> {
    let Some(set) = descriptor() else { return Vec::new() };
    let mut room = [libc::epoll_event { events: 0, u64: 0 }; 64];
    let (set, start, len) = (set.as_raw_fd(), room.as_mut_ptr(), room.len());
    // The C library's call is a cancellation point, and rustix leaves the last argument unset, which
    // valgrind reports.
    // SAFETY: the kernel stores at most `len` events, and is given no signal mask.
    let count = unsafe { libc::syscall(libc::SYS_epoll_pwait, set, start, len, 0, 0usize, 0usize) };
    room[..count.max(0) as usize].iter().map(|event| event.u64 as RawFd).collect()
}

/// A descriptor that is in the set for as long as it lives.
pub struct Watched<T: AsFd>(T);

impl<T: AsFd> Watched<T> {
    /// `socket` is the number of the socket that reads `source`.
    pub fn new(source: T, socket: RawFd) -> Result<Self> {
        let watch = || {
            let set = match descriptor() {
                Some(set) => set,
                None => {
                    let new = epoll::create(epoll::CreateFlags::CLOEXEC)?;
                    SET.get().get_or_init(|| new).as_fd()
                }
            };
            let data = epoll::EventData::new_u64(socket as u64);
            epoll::add(set, &source, data, epoll::EventFlags::IN)
        };
        watch().map_err(Error::during("watch a descriptor"))?;
        Ok(Self(source))
    }

    pub fn get(&self) -> &T {
        &self.0
    }

    pub fn number(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }

    /// Takes the descriptor out of the set early, because it will stay readable for good.
    pub fn ignore(&self) {
        _ = descriptor().map(|set| epoll::delete(set, &self.0));
    }
}

impl<T: AsFd> Drop for Watched<T> {
    /// Closing is not enough, since a forked child keeps the file open.
    fn drop(&mut self) {
        self.ignore();
    }
}
