//! Completion queues, which also keep the buffers of the requests that report to them.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;
use softib_provider::lock;
use softib_transport::{CompletionFlags, CompletionKind, Status};
use softib_wire::Qpn;

use crate::{Adapter, Buffer, Error, Result};

/// Why a request that was posted did not succeed. Its queue pair is then in the Error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// The message does not fit the receive's buffer.
    #[error("the message does not fit its buffer")]
    Length,
    /// The request was dropped, because an earlier one failed or the adapter did.
    #[error("the request was flushed")]
    Flushed,
    /// The key does not grant this access to this range.
    #[error("the memory's key does not grant this access")]
    Access,
    /// The peer found the request invalid: too long for its receive, say, or a misaligned atomic.
    #[error("the peer refused the request as invalid")]
    Invalid,
    /// The peer did not answer.
    #[error("the peer did not answer")]
    RetryExceeded,
    /// The peer had no receive posted.
    #[error("the peer had no receive posted")]
    ReceiverNotReady,
    /// Any other failure, with its value in `enum ibv_wc_status`.
    #[error("the request failed with status {0}")]
    Other(u8),
}

fn outcome(status: Status) -> Result<(), RequestError> {
    Err(match status {
        Status::Success => return Ok(()),
        Status::LocalLength => RequestError::Length,
        Status::Flushed => RequestError::Flushed,
        Status::RemoteAccess | Status::LocalAccess => RequestError::Access,
        Status::RemoteInvalidRequest => RequestError::Invalid,
        Status::RetryExceeded => RequestError::RetryExceeded,
        Status::RnrRetryExceeded => RequestError::ReceiverNotReady,
        other => RequestError::Other(other as u8),
    })
}

/// A request that has ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What the request was posted with.
    pub id: u64,
    /// How it ended.
    pub outcome: Result<(), RequestError>,
    /// The request's buffer. That of a receive has the length of what was stored in it.
    pub buffer: Buffer,
    /// For a receive, the immediate data of the message.
    pub immediate: Option<u32>,
}

/// A queue pair's sends and its receives, oldest first, which is the order in which they end.
pub(crate) type InFlight = [VecDeque<(u64, Buffer)>; 2];

struct Owned {
    inner: Arc<dyn softib_provider::CompletionQueue>,
    in_flight: Mutex<FxHashMap<Qpn, InFlight>>,
    _adapter: Adapter,
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.inner.destroy();
    }
}

/// Where requests report that they have ended. Clones are the same queue.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Owned>);

impl Adapter {
    /// Creates a queue with room for at least `entries` completions. If more than that wait to be
    /// polled, every queue pair that reports to it fails.
    #[doc(alias = "ib_create_cq", alias = "ibv_create_cq")]
    pub fn create_completion_queue(&self, entries: u32) -> Result<CompletionQueue> {
        let inner =
            self.context().clone().create_completion_queue(entries, None, 0).map_err(Error::new)?;
        Ok(CompletionQueue(Arc::new(Owned {
            inner,
            in_flight: Mutex::default(),
            _adapter: self.clone(),
        })))
    }
}

impl CompletionQueue {
    /// Takes the oldest completion, if there is one. It never blocks.
    #[doc(alias = "ib_poll_cq", alias = "ibv_poll_cq")]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut found = None;
        // Polls take turns in here, so the oldest request is the one that has ended.
        let mut take = |ended: &softib_transport::Completion| {
            let is_receive = ended.kind.is_receive();
            let oldest = self
                .in_flight()
                .get_mut(&ended.queue_pair)
                .and_then(|lists| lists[usize::from(is_receive)].pop_front());
            found = oldest.map(|(id, mut buffer)| {
                if is_receive {
                    let is_filled =
                        ended.status == Status::Success && ended.kind == CompletionKind::Receive;
                    buffer.set_len(if is_filled {
                        buffer.capacity().min(ended.length as usize)
                    } else {
                        0
                    });
                }
                let immediate =
                    ended.flags.contains(CompletionFlags::IMMEDIATE).then_some(ended.immediate);
                Completion { id, outcome: outcome(ended.status), buffer, immediate }
            });
        };
        self.0.inner.poll(1, &mut take).map_err(Error::new)?;
        Ok(found)
    }

    pub(crate) fn inner(&self) -> &Arc<dyn softib_provider::CompletionQueue> {
        &self.0.inner
    }

    pub(crate) fn in_flight(&self) -> MutexGuard<'_, FxHashMap<Qpn, InFlight>> {
        lock(&self.0.in_flight)
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("capacity", &self.inner().capacity()).finish()
    }
}
