//! The structures of `<infiniband/verbs.h>`. Enumerations are plain integers here, since a C
//! program may pass any value.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use softib_transport::Segment;

use super::completions::{Channel, CompletionQueue};
use super::devices::{Context, Device};
use super::memory::Domain;
use super::shared_receives::SharedReceiveQueue;
use crate::entry::{List, Object};
use crate::layout::{CCondition, CMutex};

/// An entry of a table of functions. Their types are stated where they are defined.
pub type Function = *const ();

/// The program's own pointer, which it may change at any time.
pub type UserContext = Cell<*mut c_void>;

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct RawGid(pub [u8; 16]);

c_structs! {
    "infiniband/verbs.h"

    struct ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [u8; 64],
        dev_name: [u8; 64],
        dev_path: [u8; 256],
        ibdev_path: [u8; 256],
    }

    #[derive(Default)]
    struct ibv_context_ops {
        query_device as "_compat_query_device": Function,
        query_port as "_compat_query_port": Function,
        _memory: [usize; 5],
        alloc_mw: Function,
        bind_mw: Function,
        dealloc_mw: Function,
        _create_cq: usize,
        poll_cq: Function,
        req_notify_cq: Function,
        _queues: [usize; 7],
        post_srq_recv: Function,
        _queue_pairs: [usize; 4],
        post_send: Function,
        post_recv: Function,
        _rest: [usize; 5],
    }

    struct ibv_context {
        device: Object<Device>,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: CMutex,
        abi_compat: usize,
    }

    struct verbs_context {
        query_port: Function,
        _newer: [usize; 24],
        create_cq_ex: Function,
        _private: usize,
        query_device_ex: Function,
        _flows: [usize; 5],
        create_qp_ex: Function,
        _xrc: [usize; 4],
        _placeholder: u64,
        sz: usize,
        context: ibv_context,
    }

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
        _absent_features: [u32; 5],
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

    struct ibv_device_attr_ex {
        orig_attr: ibv_device_attr,
        _paging_and_clock: [u64; 6],
        device_cap_flags_ex: u64,
        _offloads: [u32; 27],
        phys_port_cnt_ex: u32,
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

    #[derive(Clone, Copy)]
    struct ibv_gid_entry { gid: RawGid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }

    struct ibv_async_event { element: usize, event_type: u32 }

    struct ibv_pd { context: Object<Context>, handle: u32 }

    struct ibv_mr {
        context: Object<Context>,
        pd: Object<Domain>,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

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

    struct ibv_ah { context: Object<Context>, pd: Object<Domain>, handle: u32 }

    struct ibv_comp_channel { context: Object<Context>, fd: c_int, refcnt: std::sync::atomic::AtomicI32 }

    /// `struct ibv_cq` is the start of this.
    struct ibv_cq_ex {
        context: Object<Context>,
        channel: Object<Channel>,
        cq_context: UserContext,
        handle: u32,
        cqe: u32,
        mutex: CMutex,
        cond: CCondition,
        _acknowledged: [u32; 2],
        comp_mask: u32,
        status: Cell<u32>,
        wr_id: Cell<u64>,
        start_poll: Function,
        next_poll: Function,
        end_poll: Function,
        read_opcode: Function,
        read_vendor_err: Function,
        read_byte_len: Function,
        read_imm_data: Function,
        read_qp_num: Function,
        read_src_qp: Function,
        read_wc_flags: Function,
        read_slid: Function,
        read_sl: Function,
        read_dlid_path_bits: Function,
        _absent_fields: [usize; 5],
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: Object<Channel>,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: usize,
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

    struct ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }

    struct ibv_srq {
        context: Object<Context>,
        srq_context: UserContext,
        pd: Object<Domain>,
        handle: u32,
        mutex: CMutex,
        cond: CCondition,
        events_completed: u32,
    }

    #[derive(Clone, Copy, Default)]
    struct ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }

    #[derive(Clone, Copy)]
    struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: Object<CompletionQueue>,
        recv_cq: Object<CompletionQueue>,
        srq: Object<SharedReceiveQueue>,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
    }

    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: Object<CompletionQueue>,
        recv_cq: Object<CompletionQueue>,
        srq: Object<SharedReceiveQueue>,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: Object<Domain>,
        xrcd: usize,
        create_flags: u32,
        _ethernet: [u32; 11],
        send_ops_flags: u64,
    }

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

    struct ibv_qp {
        context: Object<Context>,
        qp_context: UserContext,
        pd: Object<Domain>,
        send_cq: Object<CompletionQueue>,
        recv_cq: Object<CompletionQueue>,
        srq: Object<SharedReceiveQueue>,
        handle: u32,
        qp_num: u32,
        state: std::sync::atomic::AtomicU32,
        qp_type: u32,
        mutex: CMutex,
        cond: CCondition,
        events_completed: u32,
    }

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: Cell<u64>,
        wr_flags: Cell<u32>,
        wr_atomic_cmp_swp: Function,
        wr_atomic_fetch_add: Function,
        wr_bind_mw: Function,
        wr_local_inv: Function,
        wr_rdma_read: Function,
        wr_rdma_write: Function,
        wr_rdma_write_imm: Function,
        wr_send: Function,
        wr_send_imm: Function,
        wr_send_inv: Function,
        wr_send_tso: Function,
        wr_set_ud_addr: Function,
        wr_set_xrc_srqn: Function,
        wr_set_inline_data: Function,
        wr_set_inline_data_list: Function,
        wr_set_sge: Function,
        wr_set_sge_list: Function,
        wr_start: Function,
        wr_complete: Function,
        wr_abort: Function,
        wr_atomic_write: Function,
    }

    struct ibv_data_buf { addr: List<u8>, length: usize }

    struct ibv_send_wr {
        wr_id: u64,
        next: Object<ibv_send_wr>,
        sg_list: List<Segment>,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: SendTarget,
        _xrc_and_windows: [u64; 7],
    }

    struct ibv_recv_wr { wr_id: u64, next: Object<ibv_recv_wr>, sg_list: List<Segment>, num_sge: c_int }
}

/// The union `wr`. The opcode and the queue pair's type say which member is set.
#[repr(C)]
pub union SendTarget {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
    pub ud: DatagramTarget,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct AtomicTarget {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct DatagramTarget {
    pub ah: Object<super::addresses::AddressHandle>,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

#[test]
fn shared_types_have_the_values_and_layouts_of_the_installed_header() {
    use std::mem::offset_of;

    use softib_transport::*;
    use softib_wire::Mtu;

    let in_union = |offset: usize| (offset_of!(ibv_send_wr, wr) + offset) as u64;
    let mut facts: Vec<_> = [
        ("sizeof(struct ibv_sge)", size_of::<Segment>() as u64),
        ("offsetof(struct ibv_sge, lkey)", offset_of!(Segment, key) as u64),
        ("sizeof(struct ibv_cq)", offset_of!(ibv_cq_ex, comp_mask) as u64),
        ("offsetof(struct ibv_send_wr, wr.rdma.rkey)", in_union(offset_of!(RdmaTarget, rkey))),
        ("offsetof(struct ibv_send_wr, wr.atomic.swap)", in_union(offset_of!(AtomicTarget, swap))),
        ("offsetof(struct ibv_send_wr, wr.atomic.rkey)", in_union(offset_of!(AtomicTarget, rkey))),
        (
            "offsetof(struct ibv_send_wr, wr.ud.remote_qkey)",
            in_union(offset_of!(DatagramTarget, remote_qkey)),
        ),
        ("IBV_MTU_4096", Mtu::B4096 as u64),
        ("IBV_QPS_SQE", State::SendQueueError as u64),
        ("IBV_WR_ATOMIC_FETCH_AND_ADD", SendOpcode::FetchAdd as u64),
        ("IBV_WC_RECV_RDMA_WITH_IMM", CompletionKind::ReceiveWrite as u64),
        ("IBV_WC_FETCH_ADD", CompletionKind::FetchAdd as u64),
        ("IBV_WC_GRH", CompletionFlags::GLOBAL.bits().into()),
        ("IBV_WC_WITH_IMM", CompletionFlags::IMMEDIATE.bits().into()),
        ("IBV_WC_LOC_QP_OP_ERR", Status::LocalOperation as u64),
        ("IBV_WC_BAD_RESP_ERR", Status::BadResponse as u64),
        ("IBV_WC_RNR_RETRY_EXC_ERR", Status::RnrRetryExceeded as u64),
    ]
    .map(|(expression, value)| (expression.to_owned(), value))
    .into();
    facts.extend(
        AttributeMask::all()
            .iter_names()
            .map(|(name, bit)| (format!("IBV_QP_{name}"), bit.bits().into())),
    );
    facts.extend(
        Access::all()
            .iter_names()
            .map(|(name, bit)| (format!("IBV_ACCESS_{name}"), bit.bits().into())),
    );
    facts.extend(
        SendFlags::all()
            .iter_names()
            .map(|(name, bit)| (format!("IBV_SEND_{name}"), bit.bits().into())),
    );
    crate::layout::assert_in_c("infiniband/verbs.h", facts);
}
