//! The connection manager's messages. Each layout is a whole MAD, and "local" is its sender.

pub const CLASS_VERSION: u8 = 2;

/// Why a connection is rejected.
pub mod reason {
    pub const TIMEOUT: u16 = 4;
    pub const UNSUPPORTED: u16 = 5;
    pub const UNKNOWN_CONNECTION: u16 = 6;
    pub const NO_LISTENER: u16 = 8;
    pub const TRANSPORT: u16 = 9;
    pub const STALE: u16 = 10;
    pub const PRIMARY_GID: u16 = 12;
    pub const ALTERNATE_GID: u16 = 18;
    pub const MTU: u16 = 26;
    pub const CONSUMER: u16 = 28;
    pub const VENDOR_OPTION: u16 = 35;
}

/// The status codes of a [`lookup_reply`].
pub mod lookup_status {
    pub const FOUND: u8 = 0;
    pub const NO_LISTENER: u8 = 1;
    pub const REJECTED: u8 = 2;
}

/// The status codes of an [`alternate_reply`].
pub mod alternate_status {
    pub const LOADED: u8 = 0;
    pub const UNKNOWN_CONNECTION: u8 = 1;
    pub const UNSUPPORTED: u8 = 2;
    pub const REJECTED: u8 = 3;
    pub const GID: u8 = 8;
}

/// Which message a [`reject`] or a [`delay`] is about.
pub mod subject {
    pub const REQUEST: u8 = 0;
    pub const REPLY: u8 = 1;
    /// In a [`delay`](super::delay), this means a proposed alternate path.
    pub const OTHER: u8 = 2;
}

layouts! {
    /// The communication ids that start every message but requests and lookups.
    ids { HEADER: 192, LOCAL: 32, REMOTE: 32 }

    path {
        LOCAL_LID: 16, REMOTE_LID: 16, LOCAL_GID: 128, REMOTE_GID: 128, FLOW_LABEL: 20, RESERVED_1: 6,
        RATE: 6, TRAFFIC_CLASS: 8, HOP_LIMIT: 8, SL: 4, SUBNET_LOCAL: 1, RESERVED_2: 3, ACK_TIMEOUT: 5,
        RESERVED_3: 3,
    }
    /// In an [`alternate`], these three fields of a [`path`] are in another order.
    proposed_path { START: 312, TRAFFIC_CLASS: 8, HOP_LIMIT: 8, RESERVED: 2, RATE: 6 }

    /// REQ. `PSN` is the one that its sender expects first.
    request = 0x10 {
        HEADER: 192, LOCAL: 32, RESERVED_1: 32, SERVICE: 64, GUID: 64, RESERVED_2: 32, QKEY: 32, QPN: 24,
        RESPONDER_DEPTH: 8, RESERVED_3: 24, INITIATOR_DEPTH: 8, RESERVED_4: 24, REMOTE_TIMEOUT: 5,
        TRANSPORT: 2, FLOW_CONTROL: 1, PSN: 24, LOCAL_TIMEOUT: 5, RETRY_COUNT: 3, PKEY: 16, MTU: 4,
        RESERVED_5: 1, RNR_RETRY: 3, RESENDS: 4, SRQ: 1, EXTENDED_TRANSPORT: 3,
        PRIMARY: 352, ALTERNATE: 352, DATA: 736,
    }
    /// MRA.
    delay = 0x11 { IDS: 256, SUBJECT: 2, RESERVED_1: 6, TIMEOUT: 5, RESERVED_2: 3, DATA: 1776 }
    /// REJ.
    reject = 0x12 {
        IDS: 256, SUBJECT: 2, RESERVED_1: 6, DETAILS_LEN: 7, RESERVED_2: 1, REASON: 16, DETAILS: 576,
        DATA: 1184,
    }
    /// REP. An XRC target has its number in the field that was meant for an EE context.
    reply = 0x13 {
        IDS: 256, QKEY: 32, QPN: 24, RESERVED_0: 8, XRC_QPN: 24, RESERVED_1: 8, PSN: 24, RESERVED_2: 8, RESPONDER_DEPTH: 8,
        INITIATOR_DEPTH: 8, ACK_DELAY: 5, FAILOVER: 2, FLOW_CONTROL: 1, RNR_RETRY: 3, SRQ: 1,
        RESERVED_3: 4, GUID: 64, DATA: 1568,
    }
    /// RTU.
    ready = 0x14 { IDS: 256, DATA: 1792 }
    /// DREQ.
    disconnect = 0x15 { IDS: 256, REMOTE_QPN: 24, RESERVED: 8, DATA: 1760 }
    /// DREP.
    disconnect_reply = 0x16 { IDS: 256, DATA: 1792 }
    /// SIDR_REQ.
    lookup = 0x17 { HEADER: 192, REQUEST: 32, PKEY: 16, RESERVED: 16, SERVICE: 64, DATA: 1728 }
    /// SIDR_REP.
    lookup_reply = 0x18 {
        HEADER: 192, REQUEST: 32, STATUS: 8, DETAILS_LEN: 8, RESERVED_1: 16, QPN: 24, RESERVED_2: 8,
        SERVICE: 64, QKEY: 32, DETAILS: 576, DATA: 1088,
    }
    /// LAP.
    alternate = 0x19 {
        IDS: 256, RESERVED_1: 32, REMOTE_QPN: 24, REMOTE_TIMEOUT: 5, RESERVED_2: 35, PATH: 352, DATA: 1344,
    }
    /// APR.
    alternate_reply = 0x1a { IDS: 256, DETAILS_LEN: 8, STATUS: 8, RESERVED: 16, DETAILS: 576, DATA: 1184 }

    /// The start of the data of a request or a lookup that is addressed by IP. An IPv4 address
    /// takes the last four bytes of its field.
    ip_header { VERSION: 8, IP_VERSION: 4, RESERVED: 4, SOURCE_PORT: 16, SOURCE: 128, DESTINATION: 128 }
}

#[test]
fn every_message_fills_a_datagram() {
    let lengths = [
        request::LEN,
        delay::LEN,
        reject::LEN,
        reply::LEN,
        ready::LEN,
        disconnect::LEN,
        disconnect_reply::LEN,
        lookup::LEN,
        lookup_reply::LEN,
        alternate::LEN,
        alternate_reply::LEN,
    ];
    assert_eq!(lengths, [super::MAD_LEN; 11]);
}
