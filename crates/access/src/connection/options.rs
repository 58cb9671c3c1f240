//! Addresses, and the options of connections.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use softib_provider::cm::{Family, PortSpace, SocketAddress};
use softib_wire::{Gid, Pkey};

use crate::Transport;
use crate::management::PathRecord;

/// Where a listener is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// As `rdma_cm` has it. The first 36 bytes of a request's private data go to the addresses.
    Socket(SocketAddr),
    /// As the InfiniBand connection manager has it.
    Service {
        /// Of a port. For a listener, `::` is every port.
        gid: Ipv6Addr,
        /// Any 64 bits.
        id: u64,
        /// The partition. Zero is any, or the default one.
        pkey: u16,
    },
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Socket(address)
    }
}

impl Address {
    /// The socket address, if it is one.
    pub fn socket(self) -> Option<SocketAddr> {
        match self {
            Self::Socket(address) => Some(address),
            Self::Service { .. } => None,
        }
    }

    pub(super) fn inner(self) -> SocketAddress {
        match self {
            Self::Socket(address) => address.into(),
            Self::Service { gid, id, pkey } => SocketAddress::ib(Gid(gid.octets()), id, Pkey(pkey)),
        }
    }

    pub(super) fn of(address: SocketAddress) -> Self {
        match address.family {
            Family::Ib => Self::Service {
                gid: address.host.0.into(),
                id: address.service,
                pkey: address.pkey.0,
            },
            _ => Self::Socket(address.to_socket()),
        }
    }

    pub(super) fn space(self, transport: Transport) -> PortSpace {
        match (self, transport) {
            (Self::Socket(_), Transport::Reliable) => PortSpace::Tcp,
            (Self::Socket(_), Transport::Datagram) => PortSpace::Udp,
            _ => PortSpace::Ib,
        }
    }
}

options! {
    /// How to listen.
    ListenOptions {
        /// With [`Transport::Datagram`] it takes lookups of a service's queue pair, and not connections.
        transport: Transport = Transport::Reliable,
        /// How many requests may wait.
        backlog: u32 = 1024,
        /// For a service id: only requests to this LID.
        lid: Option<u16> = None,
        /// For a service id: only requests whose private data has these bytes at this offset. Listeners
        /// can share an id if no request could be for two.
        compare: Option<(usize, Vec<u8>)> = None,
    }
}

options! {
    /// How to reach a listener.
    RouteOptions {
        /// With [`Transport::Datagram`] the request looks up a service's queue pair.
        transport: Transport = Transport::Reliable,
        /// This end's address, which picks the port.
        source: Option<Address> = None,
        /// A path and perhaps an alternate one, in place of asking the subnet administrator.
        paths: Vec<PathRecord> = Vec::new(),
        /// How long the subnet administrator may take.
        timeout: Duration = Duration::from_secs(5),
    }
}

options! {
    /// What a request or its reply says.
    ConnectOptions {
        /// At most 92 bytes in a request, and 196 in a reply; for a lookup, 216 and 136.
        data: Vec<u8> = Vec::new(),
        /// The reads and atomics that this end may have in progress. Without one, as many as both allow.
        initiator_depth: Option<u8> = None,
        /// The same for the peer.
        responder_depth: Option<u8> = None,
        /// How often either end sends a packet again, up to 7. Only a request has it.
        retry_count: u8 = 7,
        /// How often the peer sends a message again that finds no receive here. 7 is for ever.
        rnr_retry: u8 = 7,
        /// An answer in the handshake may take 4.096 µs times two to this power.
        timeout: u8 = 20,
        /// How often a message of the handshake is sent again, up to 15.
        resends: u8 = 15,
        /// Both ends make a request, with no listener, and one of them gets the other's.
        peer_to_peer: bool = false,
    }
}
