//! The attributes of devices and ports.

use std::ffi::c_int;
use std::mem::offset_of;

use softib_provider::profile::{Features, Profile};
use softib_provider::{Errno, Error, GidEntry, GidKind, PortState, Result};

use softib_wire::Pkey;

use super::abi::{
    RawGid, ibv_device_attr, ibv_device_attr_ex, ibv_gid_entry, ibv_port_attr, ibv_values_ex,
};
use super::devices::Context;
use crate::entry::{Code, Growing, Object, Out, Value, given};
use crate::layout::c_text;

const ATOMIC_WITHIN_ADAPTER: u32 = 1;
const GLOBAL_ROUTE_REQUIRED: u8 = 1;

fn device_attributes(context: &Context) -> ibv_device_attr {
    let info = context.inner.info();
    let Profile { identity, limits, features, .. } = context.profile();
    ibv_device_attr {
        fw_ver: c_text(identity.fw_ver.as_str()),
        node_guid: info.guid.0.to_be(),
        sys_image_guid: info.system_guid.0.to_be(),
        max_mr_size: limits.max_mr_size,
        page_size_cap: limits.page_sizes(),
        vendor_id: info.vendor,
        vendor_part_id: info.part,
        hw_ver: identity.hw_ver,
        max_qp: limits.max_qp,
        max_qp_wr: limits.max_qp_wr,
        device_cap_flags: features.device_cap_flags(info.link_layer),
        max_sge: limits.max_sge,
        max_sge_rd: limits.max_sge_rd,
        max_cq: limits.max_cq,
        max_cqe: limits.max_cqe,
        max_mr: limits.max_mr,
        max_pd: limits.max_pd,
        max_qp_rd_atom: limits.max_qp_rd_atom.into(),
        max_ee_rd_atom: 0,
        max_res_rd_atom: limits.max_res_rd_atom,
        max_qp_init_rd_atom: limits.max_qp_init_rd_atom.into(),
        max_ee_init_rd_atom: 0,
        atomic_cap: if features.contains(Features::ATOMICS) { ATOMIC_WITHIN_ADAPTER } else { 0 },
        _end_to_end: Default::default(),
        max_mw: limits.max_mw,
        _raw: Default::default(),
        max_mcast_grp: limits.max_mcast_grp,
        max_mcast_qp_attach: limits.max_mcast_qp_attach,
        max_total_mcast_qp_attach: limits.max_total_mcast_qp_attach,
        max_ah: limits.max_ah,
        _fast_regions: Default::default(),
        max_srq: limits.max_srq,
        max_srq_wr: limits.max_srq_wr,
        max_srq_sge: limits.max_srq_sge,
        max_pkeys: limits.on(info.link_layer).max_pkeys,
        local_ca_ack_delay: limits.local_ca_ack_delay,
        phys_port_cnt: info.ports,
    }
}

/// `struct ibv_port_attr` with the member that later releases append, for speeds that do not fit
/// into `active_speed`.
#[repr(C)]
pub struct PortAttributes {
    c: ibv_port_attr,
    active_speed_ex: u32,
}

fn port_attributes(context: &Context, number: u8) -> Result<PortAttributes> {
    const NDR: u16 = 128;
    let info = context.inner.info();
    let port = context.inner.port(number)?.info()?;
    let c = ibv_port_attr {
        state: port.state as u32,
        max_mtu: context.profile().limits.max_mtu as u32,
        active_mtu: port.mtu as u32,
        gid_tbl_len: info.gid_table_len.into(),
        port_cap_flags: port.capabilities,
        max_msg_sz: context.inner.limits().message_size,
        bad_pkey_cntr: port.pkey_violations.into(),
        qkey_viol_cntr: port.qkey_violations.into(),
        pkey_tbl_len: info.pkey_table_len,
        lid: port.lid.0,
        sm_lid: port.sm_lid.0,
        lmc: port.lmc,
        max_vl_num: port.virtual_lanes,
        sm_sl: port.sm_service_level,
        subnet_timeout: port.subnet_timeout,
        init_type_reply: 0,
        active_width: port.width,
        active_speed: port.speed.min(NDR) as u8,
        phys_state: port.physical_state,
        link_layer: info.link_layer as u8,
        flags: if info.link_layer.has_ip_gids() { GLOBAL_ROUTE_REQUIRED } else { 0 },
        port_cap_flags2: port.capabilities_2,
        _padding: 0,
    };
    Ok(PortAttributes { c, active_speed_ex: port.speed.into() })
}

fn entry_at<T: Copy>(table: &[T], index: u32) -> Result<T> {
    table
        .get(index as usize)
        .copied()
        .ok_or_else(|| Error::invalid(format!("the port's table has no entry {index}")))
}

/// libibverbs reads P_Keys from sysfs, where a port or an index that does not exist has no file.
fn as_missing_file(error: Error) -> Error {
    if error.errno == Errno::INVAL { Error { errno: Errno::NOENT, ..error } } else { error }
}

fn pkeys(context: &Context, port: u8) -> Result<Vec<Pkey>> {
    context.inner.port(port).and_then(|port| port.pkeys()).map_err(as_missing_file)
}

/// The port's whole GID table. Unused entries have a GID of zero.
fn gid_entries(context: &Context, number: u32) -> Result<Vec<ibv_gid_entry>> {
    let port = context.inner.port(number.try_into().unwrap_or(0))?;
    let mut entries = port.gid_entries()?;
    entries.resize(context.inner.info().gid_table_len.into(), GidEntry::default());
    let entry = |(GidEntry { gid, kind, interface }, gid_index)| ibv_gid_entry {
        gid: RawGid(gid.0),
        gid_index,
        port_num: number,
        gid_type: kind as u32,
        ndev_ifindex: interface,
    };
    Ok(entries.into_iter().zip(0..).map(entry).collect())
}

fn gid_entry(context: &Context, port: u32, index: u32) -> Result<ibv_gid_entry> {
    entry_at(&gid_entries(context, port)?, index)
}

fn is_in_use(entry: &ibv_gid_entry) -> bool {
    entry.gid.0 != [0; 16]
}

fn check_gid_query(flags: u32, entry_size: usize) -> Result<()> {
    match flags == 0 && entry_size >= size_of::<ibv_gid_entry>() {
        true => Ok(()),
        false => Err(Error::invalid("the flags or the size of an entry are not known")),
    }
}

entry! {
    control fn ibv_query_device(context: Object<Context>, into: Out<ibv_device_attr>) -> Code {
        given(into)?.write(device_attributes(context.get()?));
        Ok(Code(0))
    }

    control fn query_device_ex(context: Object<Context>, _input: usize, into: Growing<ibv_device_attr_ex>, size: usize) -> Code {
        let orig_attr = device_attributes(context.get()?);
        let Profile { limits, features, .. } = context.get()?.profile();
        let has = |feature| u64::from(features.contains(feature));
        let attributes = ibv_device_attr_ex {
            comp_mask: 0,
            general_caps: has(Features::ODP) | has(Features::IMPLICIT_ODP) << 1,
            transport_caps: [limits.rc_odp_caps, limits.uc_odp_caps, limits.ud_odp_caps],
            completion_timestamp_mask: limits.completion_timestamp_mask,
            // The clock's frequency in kHz: it counts nanoseconds.
            hca_core_clock: 1_000_000 * has(Features::DEVICE_CLOCK),
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            _offloads: Default::default(),
            cq_mod_caps: [limits.max_cq_count, limits.max_cq_period],
            max_dm_size: limits.max_dm_size,
            pci_atomic_caps: Default::default(),
            xrc_odp_caps: limits.xrc_odp_caps,
            phys_port_cnt_ex: orig_attr.phys_port_cnt.into(),
            orig_attr,
        };
        into.store(0, size, &attributes).map(|()| Code(0))
    }

    data fn query_rt_values(context: Object<Context>, values: Option<&mut ibv_values_ex>) -> Code {
        const CLOCK: u32 = 1;
        let values = given(values)?;
        if values.comp_mask & !CLOCK != 0 {
            return Err(Error::invalid(format!("the mask {:#x} is not known", values.comp_mask)));
        }
        // Real adapters put their whole count of cycles into `tv_nsec`.
        values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: context.get()?.inner.clock()? as _ };
        Ok(Code(0))
    }

    control fn query_port(context: Object<Context>, port: u8, into: Growing<PortAttributes>, size: usize) -> Code {
        into.store(0, size, &port_attributes(context.get()?, port)?).map(|()| Code(0))
    }

    /// Programs that call this symbol may have been built when the structure was shorter.
    control fn ibv_query_port(context: Object<Context>, port: u8, into: Growing<PortAttributes>) -> Code {
        Ok(query_port(context, port, into, offset_of!(ibv_port_attr, port_cap_flags2)))
    }

    /// In units of 100 Mb/s.
    control fn ibv_query_port_speed(context: Object<Context>, port: u32, into: Out<u64>) -> Code {
        let info = context.get()?.inner.port(port.try_into().unwrap_or(0))?.info()?;
        given(into)?.write(if info.state == PortState::Down { 0 } else { info.half_gigabits() * 5 });
        Ok(Code(0))
    }

    control fn ibv_query_gid(context: Object<Context>, port: u8, index: u32, into: Out<[u8; 16]>) -> Value {
        given(into)?.write(gid_entry(context.get()?, port.into(), index)?.gid.0);
        Ok(Value(0))
    }

    control fn ibv_query_gid_type(context: Object<Context>, port: u8, index: u32, into: Out<u32>) -> Value {
        // This call reports 0 for InfiniBand and RoCEv1, and 1 for RoCEv2.
        let entry = gid_entry(context.get()?, port.into(), index)?;
        given(into)?.write((entry.gid_type == GidKind::RoceV2 as u32).into());
        Ok(Value(0))
    }

    control fn _ibv_query_gid_ex(
        context: Object<Context>,
        port: u32,
        index: u32,
        into: Growing<ibv_gid_entry>,
        flags: u32,
        size: usize,
    ) -> Code {
        check_gid_query(flags, size)?;
        let entry = Some(gid_entry(context.get()?, port, index)?).filter(is_in_use);
        into.store(0, size, &entry.ok_or(Error::new(Errno::NODATA, "the entry is empty"))?).map(|()| Code(0))
    }

    control fn _ibv_query_gid_table(
        context: Object<Context>,
        into: Growing<ibv_gid_entry>,
        room: usize,
        flags: u32,
        size: usize,
    ) -> isize {
        check_gid_query(flags, size)?;
        let context = context.get()?;
        let mut count = 0;
        let info = context.inner.info();
        for port in 1..=info.ports {
            for entry in gid_entries(context, port.into())?.into_iter().filter(is_in_use) {
                if count == room {
                    return Err(Error::invalid("the table has more entries than there is room for"));
                }
                into.store(count, size, &entry)?;
                count += 1;
            }
        }
        Ok(count as isize)
    }

    control fn ibv_query_pkey(context: Object<Context>, port: u8, index: u32, into: Out<u16>) -> Value {
        given(into)?.write(entry_at(&pkeys(context.get()?, port)?, index).map_err(as_missing_file)?.0.to_be());
        Ok(Value(0))
    }

    control fn ibv_get_pkey_index(context: Object<Context>, port: u8, wanted: u16) -> Value {
        let index = pkeys(context.get()?, port)?.iter().position(|pkey| pkey.0.to_be() == wanted);
        Ok(Value(index.ok_or(Error::new(Errno::NOENT, "the port does not have that P_Key"))? as c_int))
    }
}
