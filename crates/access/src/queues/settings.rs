//! The states and attributes of a queue pair.

use softib_transport::{self as inner, AttributeMask as Mask};
use softib_wire::{Mtu, Psn, Qpn};

use crate::{Error, Path, RemoteAccess, Result};

/// Declares an enumeration with the variants of the transport's.
macro_rules! mirror {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $name {
            fn inner(self) -> inner::$name {
                match self { $(Self::$variant => inner::$name::$variant,)* }
            }

            fn of(value: inner::$name) -> Self {
                match value { $(inner::$name::$variant => Self::$variant,)* }
            }
        }
    };
}

mirror! {
    /// The state of a queue pair.
    State {
        /// It has no attributes and no requests.
        Reset,
        /// Receives can be posted.
        Init,
        /// It acts on what arrives.
        ReadyToReceive,
        /// It carries out its own requests too.
        ReadyToSend,
        /// It finishes the requests that it has begun, and begins no more.
        SendQueueDrain,
        /// A request of an unreliable queue pair has failed. It still receives.
        SendQueueError,
        /// Every request is flushed.
        Error,
    }
}

mirror! {
    /// How far a queue pair is from using its alternate path.
    Migration {
        /// It has none to move to.
        Migrated,
        /// One is loaded, and the peer has not yet shown that it has one too.
        Rearm,
        /// It moves there if its path fails.
        Armed,
    }
}

/// What a queue pair is like at one moment. [`Change`] says what each attribute means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are those of `Change`")]
pub struct Attributes {
    pub state: State,
    /// Requests are still in progress in [`State::SendQueueDrain`].
    pub is_draining: bool,
    pub port: u8,
    pub pkey_index: u16,
    pub qkey: u32,
    pub access: RemoteAccess,
    pub path: Path,
    pub alternate: Option<Path>,
    pub migration: Migration,
    pub mtu: u32,
    pub peer: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub initiator_depth: u8,
    pub responder_depth: u8,
}

impl Attributes {
    pub(super) fn of(found: &inner::Attributes) -> Self {
        let inner::Attributes {
            port,
            pkey_index,
            qkey,
            timeout,
            retry_count,
            rnr_retry,
            min_rnr_timer,
            initiator_depth,
            responder_depth,
            ..
        } = *found;
        Self {
            state: State::of(found.state),
            is_draining: found.draining,
            access: RemoteAccess(found.access & RemoteAccess::ALL.0),
            path: Path::of(&found.address),
            alternate: (found.alternate.port != 0).then(|| Path::of(&found.alternate)),
            migration: Migration::of(found.migration),
            mtu: found.mtu.bytes(),
            peer: found.destination.get(),
            send_psn: found.send_psn.get(),
            receive_psn: found.receive_psn.get(),
            port,
            pkey_index,
            qkey,
            timeout,
            retry_count,
            rnr_retry,
            min_rnr_timer,
            initiator_depth,
            responder_depth,
        }
    }
}

/// A transition of a queue pair, and the attributes that go with it. One that lacks an attribute
/// that it needs, or has one that it does not take, is refused by the attribute's name.
#[derive(Clone, Copy, Debug, Default)]
#[must_use = "it does nothing until it is given to `QueuePair::modify`"]
pub struct Change {
    attributes: inner::Attributes,
    mask: Mask,
    mtu: Option<u32>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*) $bit:ident { $($field:ident: $value:expr),* })*) => {$(
        $(#[$doc])*
        pub fn $name(self, $($argument: $type),*) -> Self {
            Self { attributes: inner::Attributes { $($field: $value,)* ..self.attributes }, mask: self.mask | Mask::$bit, ..self }
        }
    )*};
}

impl Change {
    /// To another state. The default stays in the one that the queue pair is in.
    pub fn to(state: State) -> Self {
        Self {
            attributes: inner::Attributes { state: state.inner(), ..Default::default() },
            mask: Mask::STATE,
            mtu: None,
        }
    }

    /// The most bytes of payload in a packet: 256, 512, 1024, 2048 or 4096.
    pub fn mtu(self, bytes: u32) -> Self {
        Self { mtu: Some(bytes), mask: self.mask | Mask::PATH_MTU, ..self }
    }

    setters! {
        /// The adapter's port, counted from 1.
        port(port: u8) PORT { port: port }
        /// Which of the port's partitions it is in.
        pkey_index(index: u16) PKEY_INDEX { pkey_index: index }
        /// What a datagram must carry in order to be received.
        qkey(qkey: u32) QKEY { qkey: qkey }
        /// What the peer may ask for, where a region allows it too.
        access(access: RemoteAccess) ACCESS_FLAGS { access: access.0 }
        /// The way to the peer.
        path(path: Path) AV { address: path.address() }
        /// Another way to the peer, with its own partition and timeout.
        alternate(path: Path, pkey_index: u16, timeout: u8) ALT_PATH { alternate: path.address(), alternate_pkey_index: pkey_index, alternate_timeout: timeout }
        /// [`Migration::Rearm`] arms the alternate path.
        migration(migration: Migration) PATH_MIG_STATE { migration: migration.inner() }
        /// The number of the peer's queue pair.
        peer(number: u32) DEST_QPN { destination: Qpn::new(number) }
        /// The sequence number of the next packet that it sends.
        send_psn(psn: u32) SQ_PSN { send_psn: Psn::new(psn) }
        /// The sequence number of the next packet that it expects.
        receive_psn(psn: u32) RQ_PSN { receive_psn: Psn::new(psn) }
        /// An answer may take 4.096 µs times two to this power. Zero waits for ever.
        timeout(exponent: u8) TIMEOUT { timeout: exponent }
        /// How often a packet is sent again, up to 7.
        retry_count(count: u8) RETRY_CNT { retry_count: count }
        /// How often a message that finds no receive is sent again. 7 is for ever.
        rnr_retry(count: u8) RNR_RETRY { rnr_retry: count }
        /// The code of how long the peer is to wait when it finds no receive.
        min_rnr_timer(code: u8) MIN_RNR_TIMER { min_rnr_timer: code }
        /// The reads and atomics that this end may have in progress.
        initiator_depth(depth: u8) MAX_QP_RD_ATOMIC { initiator_depth: depth }
        /// The reads and atomics that the peer may have in progress.
        responder_depth(depth: u8) MAX_DEST_RD_ATOMIC { responder_depth: depth }
        /// Asks for an event when the send queue has drained.
        notify_when_drained() EN_SQD_ASYNC_NOTIFY { notify_when_drained: true }
    }

    pub(super) fn parts(&self) -> Result<(inner::Attributes, Mask)> {
        let known = |bytes| {
            (1..=5)
                .filter_map(Mtu::from_code)
                .find(|mtu| mtu.bytes() == bytes)
                .ok_or_else(|| Error::invalid(format!("{bytes} is not an MTU")))
        };
        Ok((
            inner::Attributes {
                mtu: self.mtu.map(known).transpose()?.unwrap_or_default(),
                ..self.attributes
            },
            self.mask,
        ))
    }
}
