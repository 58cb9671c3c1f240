//! Paths to other ports, and address vectors.

use std::net::Ipv6Addr;
use std::sync::Mutex;

use softib_provider::{Ah, lock};
use softib_transport::Address;
use softib_wire::{Gid, Lid};

use crate::error::Public;
use crate::tree::{Owned, Rank, Resource};
use crate::{Domain, Result};

options! {
    /// The path from a local port to another port, or to a multicast group.
    #[derive(Copy, PartialEq, Eq)]
    #[doc(alias = "ibv_ah_attr")]
    Path {
        /// The local port that packets leave by.
        port: u8 = 1,
        /// The destination LID. RoCE has no LIDs.
        #[doc(alias = "dlid")]
        lid: u16 = 0,
        /// The destination GID. With one, packets have a global route header (GRH), which RoCE and
        /// multicast require.
        #[doc(alias = "dgid")]
        gid: Option<Ipv6Addr> = None,
        /// The index of the GRH's source GID in the port's GID table.
        #[doc(alias = "sgid_index")]
        source_gid_index: u8 = 0,
        /// The low bits of the source LID, which select one of the port's LIDs.
        #[doc(alias = "src_path_bits")]
        source_path_bits: u8 = 0,
        /// The service level (SL), from 0 to 15.
        #[doc(alias = "SL")]
        service_level: u8 = 0,
        /// The static rate limit, encoded as in path records. Zero sets no limit.
        #[doc(alias = "static_rate")]
        rate: u8 = 0,
        /// The GRH's flow label.
        flow_label: u32 = 0,
        /// The GRH's hop limit.
        hop_limit: u8 = 64,
        /// The GRH's traffic class.
        traffic_class: u8 = 0,
    }
}

impl Path {
    pub(crate) fn address(&self) -> Address {
        Address {
            lid: Lid(self.lid),
            port: self.port,
            service_level: self.service_level,
            source_path_bits: self.source_path_bits,
            static_rate: self.rate,
            global: self.gid.is_some(),
            source_gid_index: self.source_gid_index,
            gid: self.gid.map(|gid| Gid(gid.octets())).unwrap_or_default(),
            flow_label: self.flow_label,
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            padding: Default::default(),
        }
    }

    pub(crate) fn of(address: &Address) -> Self {
        Self {
            port: address.port,
            lid: address.lid.0,
            gid: address.global.then(|| address.gid.0.into()),
            source_gid_index: address.source_gid_index,
            source_path_bits: address.source_path_bits,
            service_level: address.service_level,
            rate: address.static_rate,
            flow_label: address.flow_label,
            hop_limit: address.hop_limit,
            traffic_class: address.traffic_class,
        }
    }
}

/// The destination of a datagram: a remote queue pair (QP), or a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Destination {
    /// The path to the destination.
    pub path: Path,
    /// The destination's QP number.
    #[doc(alias = "remote_qpn")]
    pub queue_pair: u32,
    /// The Q_Key that the destination requires. A value with the top bit set stands for the sending
    /// QP's own Q_Key.
    #[doc(alias = "remote_qkey")]
    pub qkey: u32,
}

impl Destination {
    /// Creates a destination from values that a peer has sent.
    pub fn new(path: Path, queue_pair: u32, qkey: u32) -> Self {
        Self { path, queue_pair, qkey }
    }
}

struct Vector(Mutex<Option<Box<dyn Ah>>>);

impl Resource for Vector {
    const NAME: &str = "address vector";
    const RANK: Rank = Rank::Region;

    fn release(&self) -> Result<()> {
        *lock(&self.0) = None;
        Ok(())
    }
}

/// An address vector, which verbs call an address handle (AH): a destination that the adapter has
/// checked, for [`Request::to`](crate::Request::to).
#[doc(
    alias = "ib_destroy_av",
    alias = "ib_destroy_av_ctx",
    alias = "ibv_ah",
    alias = "AH",
    alias = "ibv_destroy_ah"
)]
pub struct AddressVector {
    owned: Owned<Vector>,
    domain: Domain,
    pub(crate) destination: Destination,
    pub(crate) address: Address,
}

impl Domain {
    /// Creates an address vector for the datagram queue pairs of this protection domain.
    #[doc(alias = "ib_create_av", alias = "ib_create_av_ctx", alias = "ibv_create_ah")]
    pub fn create_address_vector(&self, destination: Destination) -> Result<AddressVector> {
        let address = destination.path.address();
        let owned = self.owned.child(|open, _| {
            Ok(Vector(Mutex::new(Some(open.0.clone().create_ah(&address).public()?))))
        })?;
        Ok(AddressVector { owned, domain: self.clone(), destination, address })
    }
}

impl AddressVector {
    /// The destination that this address vector leads to.
    #[doc(alias = "ib_query_av")]
    pub fn destination(&self) -> Destination {
        self.destination
    }

    /// The protection domain that this address vector belongs to.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// Changes the destination. Requests that are already posted keep the old one. If the call
    /// fails, the address vector is unchanged.
    #[doc(alias = "ib_modify_av")]
    pub fn set_destination(&mut self, destination: Destination) -> Result<()> {
        self.domain.create_address_vector(destination).map(|new| *self = new)
    }
}

debug_as!(AddressVector(this => (this.owned.id, this.destination)));
