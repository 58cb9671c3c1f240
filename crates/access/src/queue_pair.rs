//! Reliable connections.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use softib_provider::{Capacity, Port, Posting, QueuePairSetup, QueueSize};
use softib_transport::{
    Access, Address, Atomic, AttributeMask as Mask, Attributes, RETRY_FOREVER, SendFlags,
    SendOpcode, SendWork, State,
};
use softib_wire::{Gid, Lid, Mtu, Psn, Qpn, Service};

use crate::{Buffer, CompletionQueue, Domain, Error, PostError, RemoteMemory, Result};

/// Messages up to this size are copied into the request, which saves the adapter fetching them.
const INLINE: u32 = 64;

const SENDS: usize = 0;
const RECEIVES: usize = 1;

/// How to make a queue pair. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueuePairOptions {
    /// The adapter's port, counted from 1. Default: 1.
    pub port: u8,
    /// The most requests other than receives that are posted and not yet polled. Default: 128.
    pub send_depth: u32,
    /// The most receives that are posted and not yet polled. Default: 128.
    pub receive_depth: u32,
}

impl Default for QueuePairOptions {
    fn default() -> Self {
        Self { port: 1, send_depth: 128, receive_depth: 128 }
    }
}

/// What the other end needs to know of a queue pair in order to connect to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Zero on RoCE.
    lid: Lid,
    gid: Gid,
    number: Qpn,
    first_psn: Psn,
    mtu: Mtu,
    read_depth: u8,
}

impl Endpoint {
    const FORMAT: u8 = 1;

    /// A form to send to the peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let head = [Self::FORMAT, self.mtu as u8, self.read_depth];
        let (number, psn) = (self.number.get().to_be_bytes(), self.first_psn.get().to_be_bytes());
        [&head[..], &self.lid.0.to_be_bytes(), &number[1..], &psn[1..], &self.gid.0].concat()
    }

    /// Reads what [`Endpoint::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let malformed =
            || Error::invalid(format!("these {} bytes are not an endpoint", bytes.len()));
        let &[Self::FORMAT, mtu, read_depth, l1, l0, n2, n1, n0, p2, p1, p0, ref gid @ ..] = bytes
        else {
            return Err(malformed());
        };
        Ok(Self {
            lid: Lid(u16::from_be_bytes([l1, l0])),
            gid: Gid(gid.try_into().map_err(|_| malformed())?),
            number: Qpn::new(u32::from_be_bytes([0, n2, n1, n0])),
            first_psn: Psn::new(u32::from_be_bytes([0, p2, p1, p0])),
            mtu: Mtu::from_code(mtu.into()).ok_or_else(malformed)?,
            read_depth,
        })
    }
}

/// A queue pair that is not connected yet.
#[derive(Debug)]
pub struct PreparedQueuePair {
    queue_pair: QueuePair,
    port: u8,
    gid_index: u8,
    endpoint: Endpoint,
}

impl Domain {
    /// Creates one end of a reliable connection, all of whose requests report to `completions`.
    #[doc(alias = "ib_create_qp", alias = "ibv_create_qp")]
    pub fn prepare_queue_pair(
        &self,
        completions: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<PreparedQueuePair> {
        let context = self.adapter().context();
        let describe = |port: Box<dyn Port>| Ok((port.info()?, port.gids()?));
        let (port, gids) = context.port(options.port).and_then(describe).map_err(Error::new)?;
        // On RoCE, the second is the main IP address.
        let gid_index = u8::from(context.info().is_ethernet);
        let size = |depth| QueueSize { depth, segments: 1 };
        let setup = QueuePairSetup {
            service: Service::Rc,
            send_completions: completions.inner().clone(),
            receive_completions: completions.inner().clone(),
            shared_receives: None,
            capacity: Capacity {
                send: size(options.send_depth),
                receive: size(options.receive_depth),
                inline: INLINE,
            },
            signal_all: true,
            token: 0,
        };
        let inner = self.inner().create_queue_pair(setup).map_err(Error::new)?;
        let queue_pair = QueuePair {
            number: inner.number(),
            inner,
            completions: completions.clone(),
            domain: self.clone(),
        };

        // Each region says what peers may do to it, so the queue pair holds nothing back.
        let placed = Attributes {
            state: State::Init,
            port: options.port,
            access: Access::all(),
            ..Attributes::default()
        };
        queue_pair.modify(&placed, Mask::PORT | Mask::PKEY_INDEX | Mask::ACCESS_FLAGS)?;
        let endpoint = Endpoint {
            lid: port.lid,
            gid: gids.get(usize::from(gid_index)).copied().unwrap_or_default(),
            number: queue_pair.number,
            first_psn: Psn::new(RandomState::new().hash_one(()) as u32),
            mtu: port.mtu,
            read_depth: context.limits().read_depth,
        };
        Ok(PreparedQueuePair { queue_pair, port: options.port, gid_index, endpoint })
    }
}

impl PreparedQueuePair {
    /// What to tell the peer.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Makes the queue pair ready. A request waits for ever for the peer to post a receive, and
    /// about two seconds for a peer that is gone or has not connected its own end.
    pub fn connect(self, peer: &Endpoint) -> Result<QueuePair> {
        let own = &self.endpoint;
        let connected = Attributes {
            state: State::ReadyToReceive,
            address: Address {
                lid: peer.lid,
                port: self.port,
                global: own.lid == Lid(0),
                gid: peer.gid,
                source_gid_index: self.gid_index,
                hop_limit: 64,
                ..Address::default()
            },
            destination: peer.number,
            mtu: own.mtu.min(peer.mtu),
            receive_psn: peer.first_psn,
            send_psn: own.first_psn,
            responder_depth: own.read_depth,
            initiator_depth: own.read_depth.min(peer.read_depth),
            // 40 µs between tries for a receive, and eight waits of 268 ms for an answer.
            min_rnr_timer: 4,
            rnr_retry: RETRY_FOREVER,
            timeout: 16,
            retry_count: 7,
            ..Attributes::default()
        };
        let receiving = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        self.queue_pair
            .modify(&connected, receiving | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER)?;
        let sending = Mask::SQ_PSN
            | Mask::TIMEOUT
            | Mask::RETRY_CNT
            | Mask::RNR_RETRY
            | Mask::MAX_QP_RD_ATOMIC;
        self.queue_pair.modify(&Attributes { state: State::ReadyToSend, ..connected }, sending)?;
        Ok(self.queue_pair)
    }
}

/// One end of a reliable connection.
///
/// Each request takes an `id` of the caller's choice and a buffer, and both come back in its
/// [`Completion`](crate::Completion). Dropping the queue pair cancels its requests and frees their buffers.
pub struct QueuePair {
    inner: Arc<dyn softib_provider::QueuePair>,
    number: Qpn,
    completions: CompletionQueue,
    domain: Domain,
}

impl QueuePair {
    fn modify(&self, attributes: &Attributes, mask: Mask) -> Result<()> {
        self.inner.modify(attributes, mask | Mask::STATE).map_err(Error::new)
    }

    /// Offers the whole capacity of `buffer` for the peer's next message.
    #[doc(alias = "ib_post_recv", alias = "ibv_post_recv")]
    pub fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), PostError> {
        let segment = buffer.segment(buffer.capacity());
        self.post(RECEIVES, id, buffer, |inner| inner.post_receive(0, &[segment]))
    }

    /// Sends `buffer` to the peer's next receive.
    #[doc(alias = "ib_post_send", alias = "ibv_post_send")]
    pub fn send(&mut self, id: u64, buffer: Buffer) -> Result<(), PostError> {
        self.post_send(id, buffer, SendWork { opcode: SendOpcode::Send, ..SendWork::default() })
    }

    /// Stores `buffer` at the start of `to`.
    pub fn write(&mut self, id: u64, buffer: Buffer, to: RemoteMemory) -> Result<(), PostError> {
        self.post_to(to, id, buffer, SendWork { opcode: SendOpcode::Write, ..SendWork::default() })
    }

    /// Stores `buffer` at the start of `to`, and then completes the peer's next receive with `immediate`.
    pub fn write_with_immediate(
        &mut self,
        id: u64,
        buffer: Buffer,
        to: RemoteMemory,
        immediate: u32,
    ) -> Result<(), PostError> {
        self.post_to(
            to,
            id,
            buffer,
            SendWork { opcode: SendOpcode::WriteWithImmediate, immediate, ..SendWork::default() },
        )
    }

    /// Fills `buffer` from the start of `from`.
    pub fn read(&mut self, id: u64, buffer: Buffer, from: RemoteMemory) -> Result<(), PostError> {
        self.post_to(from, id, buffer, SendWork { opcode: SendOpcode::Read, ..SendWork::default() })
    }

    /// Adds to the aligned `u64` at the start of `word`. `buffer`, of eight bytes, gets its old value.
    pub fn fetch_add(
        &mut self,
        id: u64,
        buffer: Buffer,
        word: RemoteMemory,
        addend: u64,
    ) -> Result<(), PostError> {
        self.post_to(
            word,
            id,
            buffer,
            SendWork { opcode: SendOpcode::FetchAdd, swap_or_add: addend, ..SendWork::default() },
        )
    }

    /// Stores `new` in the aligned `u64` at the start of `word`, if that holds `expected`.
    /// `buffer`, of eight bytes, gets its old value.
    pub fn compare_swap(
        &mut self,
        id: u64,
        buffer: Buffer,
        word: RemoteMemory,
        expected: u64,
        new: u64,
    ) -> Result<(), PostError> {
        let work = SendWork {
            opcode: SendOpcode::CompareSwap,
            compare: expected,
            swap_or_add: new,
            ..SendWork::default()
        };
        self.post_to(word, id, buffer, work)
    }

    fn post_to(
        &mut self,
        remote: RemoteMemory,
        id: u64,
        buffer: Buffer,
        work: SendWork,
    ) -> Result<(), PostError> {
        let (len, is_atomic) = (buffer.len() as u64, work.opcode.operation().is_atomic());
        let mistake = if len > remote.length {
            format!("the buffer has {len} bytes, and the remote memory only {}", remote.length)
        } else if is_atomic && len != Atomic::LEN.into() {
            format!("an atomic needs a buffer of 8 bytes, not {len}")
        } else if is_atomic && !remote.address.is_multiple_of(Atomic::LEN.into()) {
            format!("an atomic needs an address that is a multiple of 8, not {:#x}", remote.address)
        } else {
            return self.post_send(
                id,
                buffer,
                SendWork { remote_address: remote.address, remote_key: remote.key, ..work },
            );
        };
        Err(PostError { error: Error::invalid(mistake), buffer })
    }

    fn post_send(&mut self, id: u64, buffer: Buffer, mut work: SendWork) -> Result<(), PostError> {
        let segment = buffer.segment(buffer.len());
        work.flags
            .set(SendFlags::INLINE, segment.length <= INLINE && !work.opcode.operation().fetches());
        // SAFETY: the segment is the buffer's own bytes, which are kept until the request ends.
        self.post(SENDS, id, buffer, |inner| unsafe {
            inner.post_sends(&[Posting { work: &work, segments: &[segment] }])
        })
    }

    /// The buffer is stored first, since another thread may poll its completion at once.
    fn post(
        &mut self,
        list: usize,
        id: u64,
        buffer: Buffer,
        post: impl FnOnce(&dyn softib_provider::QueuePair) -> softib_provider::Result<()>,
    ) -> Result<(), PostError> {
        if !buffer.domain().is(&self.domain) {
            return Err(PostError {
                error: Error::invalid("the buffer is in another domain".into()),
                buffer,
            });
        }
        self.completions.in_flight().entry(self.number).or_default()[list].push_back((id, buffer));
        post(&*self.inner).map_err(|error| {
            let newest = self
                .completions
                .in_flight()
                .get_mut(&self.number)
                .and_then(|lists| lists[list].pop_back());
            PostError {
                error: Error::new(error),
                buffer: newest.expect("a refused request does not complete").1,
            }
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let _ = self.inner.destroy();
        // Each buffer deregisters itself before it is freed, whatever became of the queue pair.
        let buffers = self.completions.in_flight().remove(&self.number);
        drop(buffers);
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePair").field(&self.number.get()).finish()
    }
}
