//! The sockets of the process, by descriptor.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use softib_provider::{ForkLocal, Result, lock};

use super::socket::{Kind, Socket, State, not_a_socket};

/// A forked child starts with none, since the queues are its parent's.
static SOCKETS: ForkLocal<Mutex<BTreeMap<RawFd, Arc<Socket>>>> = ForkLocal::new();

/// A bit for each descriptor that is a socket. A child inherits these, and needs no lock for them.
/// rdma-core has no socket with a higher number.
static NUMBERS: [AtomicU64; WORDS] = [const { AtomicU64::new(0) }; WORDS];
const WORDS: usize = (1 << 16) / 64;

/// Sets or clears a descriptor's bit, and returns its old value.
fn mark(number: RawFd, is_socket: bool) -> bool {
    let Some(word) = NUMBERS.get(number as usize / 64) else { return false };
    let bit = 1 << (number as usize % 64);
    let old = if is_socket { word.fetch_or(bit, Relaxed) } else { word.fetch_and(!bit, Relaxed) };
    old & bit != 0
}

pub fn insert(number: RawFd, state: State) -> RawFd {
    mark(number, true);
    // An entry is replaced if the program has closed its descriptor with `close`. Dropping it would
    // close the new socket's.
    std::mem::forget(lock(SOCKETS.get()).insert(number, Arc::new(Mutex::new(state))));
    number
}

pub fn find(number: RawFd) -> Option<Arc<Socket>> {
    lock(SOCKETS.peek()?).get(&number).cloned()
}

pub fn get(number: RawFd) -> Result<Arc<Socket>> {
    find(number).ok_or_else(not_a_socket)
}

/// All sockets, or none if another thread is using the table.
pub fn try_all() -> Vec<Arc<Socket>> {
    let sockets = SOCKETS.peek().and_then(|sockets| sockets.try_lock().ok());
    sockets.iter().flat_map(|sockets| sockets.values().cloned()).collect()
}

/// Destroys the socket that has this number, and so closes its descriptor.
pub fn close(number: RawFd, state: &mut State) -> Result<()> {
    if matches!(state.kind, Kind::Closed) {
        return Err(not_a_socket());
    }
    mark(number, false);
    lock(SOCKETS.get()).remove(&number);
    state.kind = Kind::Closed;
    state.wake_sleepers();
    Ok(())
}

/// Closes a forked child's descriptor for a socket of its parent, and leaves the socket alone.
pub fn close_inherited(number: RawFd) -> Result<()> {
    if !mark(number, false) {
        return Err(not_a_socket());
    }
    // SAFETY: the descriptor's owner is in the parent's table, which the child never uses or drops.
    unsafe { rustix::io::close(number) };
    Ok(())
}
