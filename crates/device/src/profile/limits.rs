//! A model's limits, under their names in `ibv_device_attr_ex` and `ibv_port_attr`.

use softib_wire::{LinkLayer, Mtu, Service};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::ceilings;
use crate::limits::*;

/// The limits of a feature that the model lacks are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Limits {
    pub max_mr_size: u64,
    /// Read it through [`Limits::page_sizes`].
    pub page_size_cap: u64,
    /// Zero if the adapter has no device memory.
    pub max_dm_size: u64,
    pub completion_timestamp_mask: u64,
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_sge: u32,
    pub max_sge_rd: u32,
    pub max_inline_data: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    /// Only reported. irdma leaves it zero.
    pub max_res_rd_atom: u32,
    pub max_mw: u32,
    pub max_mcast_grp: u32,
    pub max_mcast_qp_attach: u32,
    pub max_total_mcast_qp_attach: u32,
    /// Zero states no limit: `mthca_query_device` leaves it so, and has address handles.
    pub max_ah: u32,
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub max_msg_sz: u32,
    pub num_comp_vectors: u32,
    /// This and the next three are sets of `enum ibv_odp_transport_cap_bits`.
    pub rc_odp_caps: u32,
    pub uc_odp_caps: u32,
    pub ud_odp_caps: u32,
    pub xrc_odp_caps: u32,
    pub max_cq_count: u16,
    pub max_cq_period: u16,
    pub max_qp_rd_atom: u8,
    pub max_qp_init_rd_atom: u8,
    pub local_ca_ack_delay: u8,
    pub max_mtu: Mtu,
    pub infiniband: LinkLimits,
    pub ethernet: LinkLimits,
}

/// The limits that depend on the link layer, which the fabric chooses and the model does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LinkLimits {
    pub gid_tbl_len: u16,
    pub pkey_tbl_len: u16,
    /// Only reported. Some drivers state more than their ports' tables hold.
    pub max_pkeys: u16,
    /// The code of PortInfo's VLCap: 1 to 4 stand for 1, 2, 4 and 8 lanes, and 0 for none.
    pub max_vl_num: u8,
    _padding: u8,
}

impl LinkLimits {
    const SOFTIB: Self = Self {
        gid_tbl_len: 16,
        pkey_tbl_len: 32,
        max_pkeys: 32,
        max_vl_num: ceilings::VL_NUM,
        _padding: 0,
    };
}

impl Limits {
    pub(super) const SOFTIB: Self = Self {
        max_mr_size: MAX_MR_SIZE,
        page_size_cap: 0,
        max_dm_size: DEVICE_MEMORY,
        completion_timestamp_mask: u64::MAX,
        max_qp: MAX_QPS,
        max_qp_wr: MAX_DEPTH,
        max_sge: MAX_SGE,
        max_sge_rd: MAX_SGE,
        max_inline_data: MAX_INLINE,
        max_cq: MAX_CQS,
        max_cqe: MAX_CQE,
        max_mr: MAX_MRS,
        max_pd: MAX_PDS,
        max_res_rd_atom: MAX_READ_DEPTH as u32 * MAX_QPS,
        max_mw: MAX_MWS,
        max_mcast_grp: MAX_GROUPS,
        max_mcast_qp_attach: MAX_GROUP_MEMBERS,
        max_total_mcast_qp_attach: MAX_GROUPS * MAX_GROUP_MEMBERS,
        max_ah: MAX_AHS,
        max_srq: MAX_SRQS,
        max_srq_wr: MAX_DEPTH,
        max_srq_sge: MAX_SGE,
        max_msg_sz: MAX_MESSAGE,
        num_comp_vectors: ceilings::COMP_VECTORS,
        rc_odp_caps: 0b11_1111,
        uc_odp_caps: 0b10_0111,
        ud_odp_caps: 0b10_0011,
        xrc_odp_caps: 0b11_1111,
        max_cq_count: u16::MAX,
        max_cq_period: u16::MAX,
        max_qp_rd_atom: MAX_READ_DEPTH,
        max_qp_init_rd_atom: MAX_READ_DEPTH,
        // About a quarter of a second, as on ConnectX: the daemon may have to wait for a core.
        local_ca_ack_delay: 16,
        max_mtu: Mtu::B4096,
        infiniband: LinkLimits::SOFTIB,
        ethernet: LinkLimits::SOFTIB,
    };

    pub fn on(&self, link_layer: LinkLayer) -> &LinkLimits {
        if link_layer.has_ip_gids() { &self.ethernet } else { &self.infiniband }
    }

    pub fn odp_caps(&self, service: Service) -> u32 {
        match service {
            Service::Rc => self.rc_odp_caps,
            Service::Uc => self.uc_odp_caps,
            Service::Ud => self.ud_odp_caps,
            Service::Xrc => self.xrc_odp_caps,
        }
    }

    /// The `page_size_cap` to report. A model's zero stands for this machine's pages and larger.
    pub fn page_sizes(&self) -> u64 {
        match self.page_size_cap {
            0 => !(rustix::param::page_size() as u64 - 1),
            sizes => sizes,
        }
    }
}
