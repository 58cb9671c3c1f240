//! Encoding and decoding the fields of CM messages.

use softib_wire::mad::cm::{self, path, proposed_path};
use softib_wire::mad::{self, Field, Mad, class, header, method};
use softib_wire::{Gid, Lid, Mtu, Pkey, Psn, Qpn, Service};

use super::{Connection, Error, Path, Terms};
use crate::Address;

/// The ids that tie a message to its exchange, as its sender sees them.
#[derive(Clone, Copy)]
pub struct Thread {
    pub transaction: u64,
    pub local: u32,
    pub remote: u32,
}

impl Thread {
    /// The ids for an answer to `mad`.
    pub fn of(mad: &Mad) -> Self {
        let transaction = header::AGENT.get(mad) << 32 | header::TRANSACTION.get(mad);
        let is_first = [cm::request::ID, cm::lookup::ID].contains(&mad::attribute_of(mad));
        Self {
            transaction,
            local: if is_first { 0 } else { cm::ids::REMOTE.get(mad) as u32 },
            remote: cm::ids::LOCAL.get(mad) as u32,
        }
    }
}

pub fn check_room(field: Field, bytes: &[u8]) -> Result<(), Error> {
    let given = bytes.len();
    let room = field.range().len();
    if given > room { Err(Error::TooLong { given, room }) } else { Ok(()) }
}

pub fn message(
    attribute: u16,
    thread: Thread,
    values: &[(Field, u64)],
    parts: &[(Field, &[u8])],
) -> Result<Mad, Error> {
    let mut mad = mad::request(class::CONNECTION, cm::CLASS_VERSION, method::SEND, attribute, 0);
    header::AGENT.set(&mut mad, thread.transaction >> 32);
    header::TRANSACTION.set(&mut mad, thread.transaction);
    cm::ids::LOCAL.set(&mut mad, thread.local);
    cm::ids::REMOTE.set(&mut mad, thread.remote);
    values.iter().for_each(|&(field, value)| field.set(&mut mad, value));
    for &(field, bytes) in parts {
        check_room(field, bytes)?;
        field.fill(&mut mad, bytes);
    }
    Ok(mad)
}

/// As much of `field` as `len` says.
pub fn details(mad: &Mad, field: Field, len: Field) -> &[u8] {
    &field.bytes(mad)[..field.range().len().min(len.get(mad) as usize)]
}

/// Where a message has the rate, the traffic class and the hop limit of a path.
pub type PathOrder = [Field; 3];
pub const IN_REQUEST: PathOrder = [path::RATE, path::TRAFFIC_CLASS, path::HOP_LIMIT];
pub const IN_PROPOSAL: PathOrder =
    [proposed_path::RATE, proposed_path::TRAFFIC_CLASS, proposed_path::HOP_LIMIT];

pub fn encode_path(ours: &Path, [rate, traffic_class, hop_limit]: PathOrder) -> [u8; path::LEN] {
    let address = &ours.address;
    let mut bytes = [0; path::LEN];
    // A port with no LID is on Ethernet.
    let lid = |lid: Lid| u64::from(if lid == Lid(0) { Lid::PERMISSIVE } else { lid }.0);
    let values = [
        (path::LOCAL_LID, lid(ours.source_lid)),
        (path::REMOTE_LID, lid(address.lid)),
        (path::FLOW_LABEL, address.flow_label.into()),
        (rate, address.static_rate.into()),
        (traffic_class, address.traffic_class.into()),
        (hop_limit, address.hop_limit.into()),
        (path::SL, address.service_level.into()),
        (path::SUBNET_LOCAL, (!address.global).into()),
        (path::ACK_TIMEOUT, ours.ack_timeout().into()),
    ];
    values.into_iter().for_each(|(field, value)| field.set(&mut bytes, value));
    path::LOCAL_GID.fill(&mut bytes, &ours.source_gid.0);
    path::REMOTE_GID.fill(&mut bytes, &address.gid.0);
    bytes
}

/// Decodes a path as the receiver sees it. The port and the table indexes are yet to be filled in.
pub fn decode_path(
    bytes: &[u8],
    [rate, traffic_class, hop_limit]: PathOrder,
    pkey: Pkey,
    mtu: Mtu,
) -> Path {
    let lid = |field: Field| {
        Some(Lid(field.get(bytes) as u16)).filter(|&lid| lid != Lid::PERMISSIVE).unwrap_or_default()
    };
    let address = Address {
        lid: lid(path::LOCAL_LID),
        gid: Gid::from_slice(path::LOCAL_GID.bytes(bytes)),
        global: path::SUBNET_LOCAL.get(bytes) == 0,
        service_level: path::SL.get(bytes) as u8,
        static_rate: rate.get(bytes) as u8,
        flow_label: path::FLOW_LABEL.get(bytes) as u32,
        hop_limit: hop_limit.get(bytes) as u8,
        traffic_class: traffic_class.get(bytes) as u8,
        ..Address::default()
    };
    let source_gid = Gid::from_slice(path::REMOTE_GID.bytes(bytes));
    let life = (path::ACK_TIMEOUT.get(bytes) as u8).saturating_sub(1);
    Path {
        address,
        source_gid,
        source_lid: lid(path::REMOTE_LID),
        pkey,
        pkey_index: 0,
        mtu,
        life,
        namespace: 0,
    }
}

pub fn request(connection: &Connection, data: &[u8]) -> Result<Mad, Error> {
    use cm::request::*;
    let Connection { path, patience, .. } = connection;
    let (transport, extended) = match connection.ours.service {
        Service::Uc => (1, 0),
        Service::Xrc => (3, 1),
        _ => (0, 0),
    };
    // The active end of XRC only sends, and leaves the rest zero (`cm_format_req`).
    let ours = match connection.ours {
        ours @ Terms { service: Service::Xrc, .. } => {
            Terms { responder_depth: 0, retry_count: 0, rnr_retry: 0, srq: false, ..ours }
        }
        ours => ours,
    };
    let values = [
        (SERVICE, connection.service_id),
        (GUID, connection.way.adapter.0),
        (QPN, ours.qp.get().into()),
        (RESPONDER_DEPTH, ours.responder_depth.into()),
        (INITIATOR_DEPTH, ours.initiator_depth.into()),
        (REMOTE_TIMEOUT, patience.timeout.into()),
        (LOCAL_TIMEOUT, patience.timeout.into()),
        (RESENDS, patience.resends.into()),
        (TRANSPORT, transport),
        (EXTENDED_TRANSPORT, extended),
        (FLOW_CONTROL, ours.flow_control.into()),
        (PSN, ours.psn.get().into()),
        (RETRY_COUNT, ours.retry_count.into()),
        (RNR_RETRY, ours.rnr_retry.into()),
        (SRQ, ours.srq.into()),
        (PKEY, path.pkey.0.into()),
        (MTU, path.mtu as u64),
    ];
    let alternate = connection
        .alternate
        .map_or([0; path::LEN], |alternate| encode_path(&alternate, IN_REQUEST));
    message(
        ID,
        connection.thread(),
        &values,
        &[(PRIMARY, &encode_path(path, IN_REQUEST)), (ALTERNATE, &alternate), (DATA, data)],
    )
}

/// The terms in a REQ, or `None` if its transport service is not RC, UC or XRC.
pub fn terms_of_request(mad: &Mad) -> Option<Terms> {
    use cm::request::*;
    Some(Terms {
        qp: Qpn::new(QPN.get(mad) as u32),
        psn: Psn::new(PSN.get(mad) as u32),
        service: match (TRANSPORT.get(mad), EXTENDED_TRANSPORT.get(mad)) {
            (0, _) => Service::Rc,
            (1, _) => Service::Uc,
            (3, 1) => Service::Xrc,
            _ => return None,
        },
        responder_depth: RESPONDER_DEPTH.get(mad) as u8,
        initiator_depth: INITIATOR_DEPTH.get(mad) as u8,
        retry_count: RETRY_COUNT.get(mad) as u8,
        rnr_retry: RNR_RETRY.get(mad) as u8,
        flow_control: FLOW_CONTROL.get(mad) == 1,
        srq: SRQ.get(mad) == 1,
        ..Terms::default()
    })
}

pub fn reply(connection: &Connection, ours: &Terms, data: &[u8]) -> Result<Mad, Error> {
    use cm::reply::*;
    // The passive end of XRC only receives, and always into an SRQ (`cm_format_rep`).
    let (number, ours) = match ours.service {
        Service::Xrc => {
            (XRC_QPN, Terms { initiator_depth: 0, flow_control: false, srq: true, ..*ours })
        }
        _ => (QPN, *ours),
    };
    let values = [
        (number, ours.qp.get().into()),
        (PSN, ours.psn.get().into()),
        (RESPONDER_DEPTH, ours.responder_depth.into()),
        (INITIATOR_DEPTH, ours.initiator_depth.into()),
        (ACK_DELAY, Path::ACK_DELAY.into()),
        (FLOW_CONTROL, ours.flow_control.into()),
        (RNR_RETRY, ours.rnr_retry.into()),
        (SRQ, ours.srq.into()),
        (GUID, connection.way.adapter.0),
    ];
    message(ID, connection.thread(), &values, &[(DATA, data)])
}

pub fn terms_of_reply(mad: &Mad, service: Service) -> Terms {
    use cm::reply::*;
    let number = if service == Service::Xrc { XRC_QPN } else { QPN };
    Terms {
        qp: Qpn::new(number.get(mad) as u32),
        psn: Psn::new(PSN.get(mad) as u32),
        service,
        responder_depth: RESPONDER_DEPTH.get(mad) as u8,
        initiator_depth: INITIATOR_DEPTH.get(mad) as u8,
        rnr_retry: RNR_RETRY.get(mad) as u8,
        flow_control: FLOW_CONTROL.get(mad) == 1,
        srq: SRQ.get(mad) == 1,
        ..Terms::default()
    }
}

pub fn reject(
    thread: Thread,
    subject: u8,
    reason: u16,
    details: &[u8],
    data: &[u8],
) -> Result<Mad, Error> {
    use cm::reject::*;
    let values =
        [(SUBJECT, subject.into()), (REASON, reason.into()), (DETAILS_LEN, details.len() as u64)];
    message(ID, thread, &values, &[(DETAILS, details), (DATA, data)])
}

pub fn disconnect_reply(thread: Thread, data: &[u8]) -> Result<Mad, Error> {
    message(cm::disconnect_reply::ID, thread, &[], &[(cm::disconnect_reply::DATA, data)])
}
