//! The records of the subnet administrator and of device management, as plain structures.

use std::net::Ipv6Addr;

use softib_wire::Gid;
use softib_wire::mad::gs::{controller_profile, service_entry};
use softib_wire::mad::sa::{member_record, node_record, path_record, port_record, service_record};
use softib_wire::mad::sm::{node_info, port_info};
use softib_wire::mad::{Field, notice};

use crate::Path;

mod sealed {
    pub trait Decode {
        /// Missing bytes read as zeros.
        fn decode(bytes: &[u8]) -> Self;
    }
}
pub(super) use sealed::Decode;

/// What a [`Query`](super::Query) finds: one of this module's records, or plain bytes.
pub trait Record: Decode + Send + 'static {}

impl Decode for Vec<u8> {
    fn decode(bytes: &[u8]) -> Self {
        bytes.into()
    }
}

impl Record for Vec<u8> {}

/// What a node is, or who has made a [`Notice`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ib_get_node_type_str", alias = "ib_get_producer_type_str")]
pub enum NodeKind {
    /// A channel adapter.
    Adapter,
    /// A switch.
    Switch,
    /// A router.
    Router,
    /// The manager of a class, such as the subnet manager. Only notices have this.
    Manager,
    /// Any other code. In a vendor's notice, it may be the vendor's OUI.
    Other(u32),
}

impl NodeKind {
    fn of(code: u32) -> Self {
        let named = [Self::Adapter, Self::Switch, Self::Router, Self::Manager];
        named.into_iter().find(|kind| kind.code() == code).unwrap_or(Self::Other(code))
    }

    fn code(self) -> u32 {
        match self {
            Self::Adapter => 1,
            Self::Switch => 2,
            Self::Router => 3,
            Self::Manager => 4,
            Self::Other(code) => code,
        }
    }
}

/// The value of a field.
pub(super) trait Value {
    fn read(field: Field, bytes: &[u8]) -> Self
    where
        Self: Sized;
    fn write(&self, field: Field, bytes: &mut [u8]);
}

macro_rules! values {
    ($($type:ty: |$field:ident, $bytes:ident| $read:expr, |$value:ident| $write:expr;)*) => {$(
        impl Value for $type {
            fn read($field: Field, $bytes: &[u8]) -> Self {
                $read
            }

            fn write(&self, $field: Field, $bytes: &mut [u8]) {
                let $value = self;
                $write
            }
        }
    )*};
}

values! {
    bool: |field, bytes| field.get(bytes) != 0, |value| field.set(bytes, *value);
    u8: |field, bytes| field.get(bytes) as u8, |value| field.set(bytes, *value);
    u16: |field, bytes| field.get(bytes) as u16, |value| field.set(bytes, *value);
    u32: |field, bytes| field.get(bytes) as u32, |value| field.set(bytes, *value);
    u64: |field, bytes| field.get(bytes), |value| field.set(bytes, *value);
    NodeKind: |field, bytes| NodeKind::of(field.get(bytes) as u32), |value| field.set(bytes, value.code());
    Ipv6Addr: |field, bytes| Gid::from_slice(field.bytes(bytes)).0.into(), |value| field.fill(bytes, &value.octets());
    Vec<u8>: |field, bytes| field.bytes(bytes).into(), |value| field.fill(bytes, value);
    String: |field, bytes| String::from_utf8_lossy(field.bytes(bytes).split(|&byte| byte == 0).next().unwrap_or_default()).into(), |value| field.fill(bytes, value.as_bytes());
}

/// Refuses text or bytes that are too long for their field.
pub(super) fn check_fits(what: &str, len: usize, field: Field) -> crate::Result<()> {
    crate::error::require!(
        len <= field.range().len(),
        "{what} has at most {} bytes, not {len}",
        field.range().len()
    );
    Ok(())
}

macro_rules! records {
    ($($(#[$meta:meta])* $name:ident($layout:ident) { $($(#[$doc:meta])* $field:ident: $type:ty = $wire:expr,)* })*) => {$(
        $(#[$meta])*
        ///
        /// The default is all zeros.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }

        impl Decode for $name {
            fn decode(bytes: &[u8]) -> Self {
                use $layout::*;
                let bytes: [u8; LEN] = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
                Self { $($field: Value::read($wire, &bytes),)* }
            }
        }

        impl Record for $name {}

        impl Default for $name {
            fn default() -> Self {
                Self::decode(&[])
            }
        }

        impl $name {
            /// As it goes on the wire, with zeros in the fields that it does not have.
            pub fn to_bytes(&self) -> [u8; $layout::LEN] {
                use $layout::*;
                let mut bytes = [0; LEN];
                $(self.$field.write($wire, &mut bytes);)*
                bytes
            }
        }
    )*};
}

records! {
    /// A path between two ports.
    #[doc(alias = "ib_get_query_path_rec")]
    PathRecord(path_record) {
        /// Where it starts.
        source_gid: Ipv6Addr = SOURCE_GID,
        /// Where it starts.
        source_lid: u16 = SOURCE_LID,
        /// Where it leads.
        destination_gid: Ipv6Addr = DESTINATION_GID,
        /// Where it leads.
        destination_lid: u16 = DESTINATION_LID,
        /// The partition.
        pkey: u16 = PKEY,
        /// From 0 to 15.
        service_level: u8 = SL,
        /// Its code: 1 is 256 bytes, and 5 is 4096.
        mtu: u8 = MTU,
        /// Its code.
        rate: u8 = RATE,
        /// A packet lives for 4.096 µs times two to this power.
        packet_life: u8 = LIFE,
        /// The way back has the same attributes.
        is_reversible: bool = REVERSIBLE,
        /// For a global route header.
        flow_label: u32 = FLOW_LABEL,
        /// Above 1, packets need a global route header.
        hop_limit: u8 = HOP_LIMIT,
        /// For a global route header.
        traffic_class: u8 = TRAFFIC_CLASS,
    }

    /// A node, as one of its ports shows it.
    #[doc(alias = "ib_get_query_node_rec")]
    NodeRecord(node_record) {
        /// Of the port.
        lid: u16 = LID,
        /// What it is.
        kind: NodeKind = node_info::KIND.within(INFO),
        /// How many it has.
        ports: u8 = node_info::PORTS.within(INFO),
        /// Of the node.
        guid: u64 = node_info::GUID.within(INFO),
        /// Of the system that the node is a part of.
        system_guid: u64 = node_info::SYSTEM_GUID.within(INFO),
        /// Of the port.
        port_guid: u64 = node_info::PORT_GUID.within(INFO),
        /// The number of the port.
        port: u8 = node_info::LOCAL_PORT.within(INFO),
        /// The vendor's OUI.
        vendor: u32 = node_info::VENDOR.within(INFO),
        /// What its operator has called it.
        description: String = DESCRIPTION,
    }

    /// A port.
    #[doc(alias = "ib_get_query_portinfo_rec")]
    PortRecord(port_record) {
        /// Its own, or that of its switch.
        lid: u16 = LID,
        /// Its number.
        port: u8 = PORT,
        /// 1 is down, 2 init, 3 armed and 4 active.
        state: u8 = port_info::STATE.within(INFO),
        /// The upper half of its GIDs.
        prefix: u64 = port_info::GID_PREFIX.within(INFO),
        /// It has two to this power of LIDs.
        lmc: u8 = port_info::LMC.within(INFO),
        /// The LID of its subnet manager.
        manager_lid: u16 = port_info::SM_LID.within(INFO),
        /// Its capability mask.
        capabilities: u32 = port_info::CAPABILITIES.within(INFO),
        /// Its code: 1 is 256 bytes, and 5 is 4096.
        mtu: u8 = port_info::NEIGHBOUR_MTU.within(INFO),
    }

    /// Something that a port offers.
    #[doc(alias = "ib_get_query_svc_rec")]
    ServiceRecord(service_record) {
        /// What a request to connect names it by.
        id: u64 = SERVICE,
        /// Of the port. For a registration, `::` is the one that makes it.
        gid: Ipv6Addr = GID,
        /// Only this partition's members see it. Zero is all.
        pkey: u16 = PKEY,
        /// The seconds that it has left. All ones, and for a registration zero too, is for ever.
        lease: u32 = LEASE,
        /// Up to 16 bytes that the administrator may require for the name.
        key: Vec<u8> = KEY,
        /// Up to 64 bytes.
        name: String = NAME,
        /// Up to 64 bytes of the service's own.
        data: Vec<u8> = DATA,
    }

    /// A port's membership of a multicast group.
    MemberRecord(member_record) {
        /// Of the group.
        gid: Ipv6Addr = GROUP,
        /// Of the group.
        lid: u16 = LID,
        /// Of the member.
        port_gid: Ipv6Addr = PORT,
        /// What its datagrams carry.
        qkey: u32 = QKEY,
        /// The partition.
        pkey: u16 = PKEY,
        /// From 0 to 15.
        service_level: u8 = SL,
        /// Its code: 1 is 256 bytes, and 5 is 4096.
        mtu: u8 = MTU,
        /// Its code.
        rate: u8 = RATE,
        /// For the global route header.
        flow_label: u32 = FLOW_LABEL,
        /// For the global route header.
        hop_limit: u8 = HOP_LIMIT,
        /// For the global route header.
        traffic_class: u8 = TRAFFIC_CLASS,
        /// Bit 0 is a full member, and bit 3 one that only sends.
        join_state: u8 = JOIN_STATE,
    }

    /// A report of something that has happened on the fabric.
    Notice(notice) {
        /// It is not a vendor's.
        is_generic: bool = GENERIC,
        /// 0 is fatal, 1 urgent, 2 security, 3 subnet management and 4 information.
        kind: u8 = KIND,
        /// Who has made it.
        producer: NodeKind = PRODUCER,
        /// 64 and 65 are a port that has come or gone, 66 and 67 a group.
        trap: u16 = TRAP,
        /// Of whoever saw it.
        issuer_lid: u16 = ISSUER_LID,
        /// Of whoever saw it.
        issuer_gid: Ipv6Addr = ISSUER_GID,
        /// For traps 64 to 67, the GID is in bytes 6 to 21.
        details: Vec<u8> = DETAILS,
    }

    /// What an I/O controller is.
    ControllerProfile(controller_profile) {
        /// Its own.
        guid: u64 = GUID,
        /// The vendor's OUI.
        vendor: u32 = VENDOR,
        /// The vendor's number for it.
        device: u32 = DEVICE,
        /// 0x0100 for storage.
        class: u16 = CLASS,
        /// 0x609e for SCSI.
        subclass: u16 = SUBCLASS,
        /// 0x0108 for SRP.
        protocol: u16 = PROTOCOL,
        /// Of the protocol.
        protocol_version: u16 = PROTOCOL_VERSION,
        /// The messages that it takes at a time.
        send_depth: u16 = SEND_DEPTH,
        /// The reads that it makes at a time.
        read_depth: u8 = READ_DEPTH,
        /// The longest message that it takes.
        send_size: u32 = SEND_SIZE,
        /// The longest read or write that it makes.
        transfer_size: u32 = TRANSFER_SIZE,
        /// A bit for each operation that it makes or takes.
        operations: u8 = OPERATIONS,
        /// Up to 64 bytes.
        name: String = NAME,
    }

    /// A service of an I/O controller.
    ServiceEntry(service_entry) {
        /// Up to 40 bytes.
        name: String = NAME,
        /// What a request to connect names it by.
        id: u64 = SERVICE,
    }
}

impl PathRecord {
    /// For an address vector or a queue pair on the port with this number.
    pub fn path(&self, port: u8) -> Path {
        let Self { service_level, rate, flow_label, hop_limit, traffic_class, .. } = *self;
        let gid = (hop_limit > 1).then_some(self.destination_gid);
        Path {
            port,
            lid: self.destination_lid,
            gid,
            service_level,
            rate,
            flow_label,
            hop_limit,
            traffic_class,
            ..Path::default()
        }
    }
}
