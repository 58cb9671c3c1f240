//! From `<infiniband/verbs.h>`. Enumerations are plain integers here, since C may pass any value.

use softib_transport::{
    Access, Address, AttributeMask, Attributes, Completion, CompletionFlags, Migration, State,
};
use softib_wire::{Gid, Lid, Mtu, Psn, Qpn};

use crate::{Capacity, Error, EventKind, PortEvent, Result};

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct RawGid(pub [u8; 16]);

crate::c_structs! {
    "infiniband/verbs.h"

    struct ibv_device_attr {
        fw_ver: [u8; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_ee_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32,
        atomic_cap: u32,
        _end_to_end: [u32; 2],
        max_mw: u32,
        _raw: [u32; 2],
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        _fast_regions: [u32; 2],
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    struct ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: u32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
        _padding: u16,
    }

    struct ibv_async_event { element: usize, event_type: u32 }

    #[derive(Clone, Copy, Default)]
    struct ibv_global_route { dgid: RawGid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }

    #[derive(Clone, Copy, Default)]
    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    #[derive(Clone, Copy, Default)]
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    struct ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }

    #[derive(Clone, Copy, Default)]
    struct ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }

    #[derive(Default)]
    struct ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
}

impl From<&ibv_ah_attr> for Address {
    fn from(c: &ibv_ah_attr) -> Self {
        let grh = if c.is_global != 0 { c.grh } else { ibv_global_route::default() };
        Self {
            lid: Lid(c.dlid),
            port: c.port_num,
            service_level: c.sl,
            source_path_bits: c.src_path_bits,
            static_rate: c.static_rate,
            global: c.is_global != 0,
            source_gid_index: grh.sgid_index,
            gid: Gid(grh.dgid.0),
            flow_label: grh.flow_label,
            hop_limit: grh.hop_limit,
            traffic_class: grh.traffic_class,
            padding: Default::default(),
        }
    }
}

impl From<&Address> for ibv_ah_attr {
    fn from(address: &Address) -> Self {
        Self {
            grh: ibv_global_route {
                dgid: RawGid(address.gid.0),
                flow_label: address.flow_label,
                sgid_index: address.source_gid_index,
                hop_limit: address.hop_limit,
                traffic_class: address.traffic_class,
            },
            dlid: address.lid.0,
            sl: address.service_level,
            src_path_bits: address.source_path_bits,
            static_rate: address.static_rate,
            is_global: address.global.into(),
            port_num: address.port,
        }
    }
}

impl From<&Completion> for ibv_wc {
    #[inline]
    fn from(completion: &Completion) -> Self {
        Self {
            wr_id: completion.id,
            status: completion.status as u32,
            opcode: completion.kind as u32,
            vendor_err: 0,
            byte_len: completion.length,
            imm_data: if completion.flags.contains(CompletionFlags::INVALIDATED) {
                completion.immediate
            } else {
                completion.immediate.to_be()
            },
            qp_num: completion.qp.get(),
            src_qp: if completion.flags.contains(CompletionFlags::SHARED) {
                0
            } else {
                completion.source.get()
            },
            wc_flags: (completion.flags - CompletionFlags::SOLICITED - CompletionFlags::SHARED)
                .bits()
                .into(),
            pkey_index: completion.pkey_index.into(),
            slid: completion.source_lid.0,
            sl: completion.service_level,
            dlid_path_bits: completion.path_bits,
        }
    }
}

impl From<Capacity> for ibv_qp_cap {
    fn from(Capacity { send, receive, inline }: Capacity) -> Self {
        Self {
            max_send_wr: send.depth,
            max_recv_wr: receive.depth,
            max_send_sge: send.sges,
            max_recv_sge: receive.sges,
            max_inline_data: inline,
        }
    }
}

pub fn state(value: u32) -> Result<State> {
    use State::*;
    let states = [Reset, Init, ReadyToReceive, ReadyToSend, SendQueueDrain, SendQueueError, Error];
    let found = states.into_iter().find(|state| *state as u32 == value);
    found.ok_or_else(|| crate::Error::invalid(format!("there is no queue pair state {value}")))
}

/// The address of a QP's path. Unlike an AH's, its rate is checked (`mlx5r_ib_rate`).
fn path(c: &ibv_ah_attr) -> Result<Address> {
    const PORTS_OWN_RATE: u8 = 0;
    const RATES: std::ops::RangeInclusive<u8> = 2..=24;
    let address = Address::from(c);
    match address.static_rate {
        rate if rate == PORTS_OWN_RATE || RATES.contains(&rate) => Ok(address),
        rate => Err(Error::invalid(format!("static_rate {rate} is no value of enum ibv_rate"))),
    }
}

/// Fields that `mask` leaves out may hold anything, and are not read.
pub fn attributes(c: &ibv_qp_attr, mask: AttributeMask) -> Result<Attributes> {
    let mut new = Attributes::default();
    for field in mask {
        match field {
            AttributeMask::STATE => new.state = state(c.qp_state)?,
            AttributeMask::CUR_STATE => new.assumed_state = state(c.cur_qp_state)?,
            AttributeMask::EN_SQD_ASYNC_NOTIFY => {
                new.notify_when_drained = c.en_sqd_async_notify != 0
            }
            AttributeMask::ACCESS_FLAGS => {
                new.access = Access::from_bits_truncate(c.qp_access_flags)
            }
            AttributeMask::PKEY_INDEX => new.pkey_index = c.pkey_index,
            AttributeMask::PORT => new.port = c.port_num,
            AttributeMask::QKEY => new.qkey = c.qkey,
            AttributeMask::AV => new.address = path(&c.ah_attr)?,
            AttributeMask::PATH_MTU => {
                let unknown =
                    || Error::invalid(format!("{} is not the code of an MTU", c.path_mtu));
                new.mtu = Mtu::from_code(c.path_mtu).ok_or_else(unknown)?;
            }
            AttributeMask::TIMEOUT => new.timeout = c.timeout,
            AttributeMask::RETRY_CNT => new.retry_count = c.retry_cnt,
            AttributeMask::RNR_RETRY => new.rnr_retry = c.rnr_retry,
            AttributeMask::RQ_PSN => new.receive_psn = Psn::new(c.rq_psn),
            AttributeMask::SQ_PSN => new.send_psn = Psn::new(c.sq_psn),
            AttributeMask::MIN_RNR_TIMER => new.min_rnr_timer = c.min_rnr_timer,
            AttributeMask::MAX_QP_RD_ATOMIC => new.initiator_depth = c.max_rd_atomic,
            AttributeMask::MAX_DEST_RD_ATOMIC => new.responder_depth = c.max_dest_rd_atomic,
            AttributeMask::DEST_QPN => new.destination = Qpn::new(c.dest_qp_num),
            AttributeMask::ALT_PATH if c.alt_port_num != c.alt_ah_attr.port_num => {
                return Err(Error::invalid("the alternate path names two ports"));
            }
            AttributeMask::ALT_PATH => {
                (new.alternate, new.alternate_pkey_index) =
                    (path(&c.alt_ah_attr)?, c.alt_pkey_index);
                new.alternate_timeout = c.alt_timeout;
            }
            AttributeMask::PATH_MIG_STATE => {
                let known = [Migration::Migrated, Migration::Rearm, Migration::Armed]
                    .get(c.path_mig_state as usize);
                new.migration = *known.ok_or_else(|| {
                    Error::invalid(format!("there is no migration state {}", c.path_mig_state))
                })?;
            }
            _ if !AttributeMask::all().contains(field) => {
                return Err(Error::unsupported(&format!("the attributes {:#x}", field.bits())));
            }
            _ => {}
        }
    }
    Ok(new)
}

pub fn c_attributes(found: &Attributes, cap: ibv_qp_cap) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: found.state as u32,
        cur_qp_state: found.state as u32,
        path_mtu: found.mtu as u32,
        qkey: found.qkey,
        rq_psn: found.receive_psn.get(),
        sq_psn: found.send_psn.get(),
        dest_qp_num: found.destination.get(),
        qp_access_flags: found.access.bits(),
        cap,
        ah_attr: (&found.address).into(),
        pkey_index: found.pkey_index,
        path_mig_state: found.migration as u32,
        alt_ah_attr: (&found.alternate).into(),
        alt_pkey_index: found.alternate_pkey_index,
        alt_port_num: found.alternate.port,
        alt_timeout: found.alternate_timeout,
        sq_draining: found.draining.into(),
        max_rd_atomic: found.initiator_depth,
        max_dest_rd_atomic: found.responder_depth,
        min_rnr_timer: found.min_rnr_timer,
        port_num: found.port,
        timeout: found.timeout,
        retry_cnt: found.retry_count,
        rnr_retry: found.rnr_retry,
        ..ibv_qp_attr::default()
    }
}

#[derive(Clone, Copy)]
pub enum Subject {
    Device,
    CompletionQueue,
    QueuePair,
    SharedReceiveQueue,
}

/// Each event, its value in `enum ibv_event_type`, and what it names.
pub const EVENTS: [(EventKind, u32, Subject); 12] = [
    (EventKind::CompletionQueueError, 0, Subject::CompletionQueue),
    (EventKind::WorkQueueCatastrophe, 1, Subject::QueuePair),
    (EventKind::InvalidRequest, 2, Subject::QueuePair),
    (EventKind::AccessViolation, 3, Subject::QueuePair),
    (EventKind::CommunicationEstablished, 4, Subject::QueuePair),
    (EventKind::SendQueueDrained, 5, Subject::QueuePair),
    (EventKind::PathMigrated, 6, Subject::QueuePair),
    (EventKind::PathMigrationFailed, 7, Subject::QueuePair),
    (EventKind::InternalError, 8, Subject::Device),
    (EventKind::ReceiveQueueCatastrophe, 14, Subject::SharedReceiveQueue),
    (EventKind::ReceiveLimitReached, 15, Subject::SharedReceiveQueue),
    (EventKind::LastReceiveReached, 16, Subject::QueuePair),
];

pub const PORT_EVENTS: [(PortEvent, u32); 7] = [
    (PortEvent::Active, 9),
    (PortEvent::Down, 10),
    (PortEvent::Lid, 11),
    (PortEvent::Pkeys, 12),
    (PortEvent::Manager, 13),
    (PortEvent::Reregister, 17),
    (PortEvent::Gid, 18),
];
