//! Ports.

use std::sync::Arc;

use softib_wire::{Gid, Lid, Mtu, Pkey};

use super::context::{Opened, SystemContext};
use super::library::check;
use super::management::SystemMadPort;
use crate::abi::verbs::{RawGid, ibv_port_attr};
use crate::{Context, MadPort, Port, PortInfo, PortState, Result};

pub(super) struct SystemPort {
    pub context: Arc<SystemContext>,
    pub number: u8,
}

pub(super) fn query_port(device: &Opened, number: u8) -> Result<ibv_port_attr> {
    // SAFETY: the usual rules. Zeros are valid attributes.
    unsafe {
        let mut found: ibv_port_attr = std::mem::zeroed();
        check(
            &format!("query port {number}"),
            (device.verbs.ibv_query_port)(device.pointer, number, &mut found),
        )
        .map(|()| found)
    }
}

/// The nominal rate of a link, from the codes of its width and speed.
fn gigabits(width: u8, speed: u8) -> u16 {
    let lanes = [1, 4, 8, 12, 2].get(width.trailing_zeros() as usize).unwrap_or(&0);
    let halves =
        [5, 10, 20, 20, 28, 50, 100, 200].get(speed.trailing_zeros() as usize).unwrap_or(&0);
    lanes * halves / 2
}

impl SystemPort {
    fn gid(&self, index: u16) -> Result<Gid> {
        let Opened { verbs, pointer } = &self.context.device;
        let mut gid = RawGid::default();
        // SAFETY: the usual rules.
        check("read a GID", unsafe {
            (verbs.ibv_query_gid)(*pointer, self.number, index.into(), &mut gid)
        })?;
        Ok(Gid(gid.0))
    }
}

impl Port for SystemPort {
    fn info(&self) -> Result<PortInfo> {
        let found = query_port(&self.context.device, self.number)?;
        let gid = self.gid(0)?;
        let states = [PortState::Init, PortState::Armed, PortState::Active];
        Ok(PortInfo {
            guid: gid.guid(),
            prefix: (u128::from_be_bytes(gid.0) >> 64) as u64,
            capabilities: found.port_cap_flags,
            capabilities_2: found.port_cap_flags2,
            lid: Lid(found.lid),
            sm_lid: Lid(found.sm_lid),
            pkey_violations: found.bad_pkey_cntr as u16,
            qkey_violations: found.qkey_viol_cntr as u16,
            gigabits: gigabits(found.active_width, found.active_speed),
            speed: found.active_speed.into(),
            width: found.active_width,
            virtual_lanes: found.max_vl_num,
            state: states
                .into_iter()
                .find(|&state| state as u32 == found.state)
                .unwrap_or(PortState::Down),
            physical_state: found.phys_state,
            mtu: Mtu::from_code(found.active_mtu).unwrap_or_default(),
            lmc: found.lmc,
            sm_service_level: found.sm_sl,
            subnet_timeout: found.subnet_timeout,
            padding: Default::default(),
        })
    }

    fn gids(&self) -> Result<Vec<Gid>> {
        (0..self.context.info().gid_table_len).map(|index| self.gid(index)).collect()
    }

    fn pkeys(&self) -> Result<Vec<Pkey>> {
        let Opened { verbs, pointer } = self.context.device;
        let read = |index: u16| {
            let mut pkey = 0;
            // SAFETY: the usual rules.
            let code =
                unsafe { (verbs.ibv_query_pkey)(pointer, self.number, index.into(), &mut pkey) };
            check("read a P_Key", code).map(|()| Pkey(u16::from_be(pkey)))
        };
        (0..self.context.info().pkey_table_len).map(read).collect()
    }

    fn open_management(&self) -> Result<Arc<dyn MadPort>> {
        Ok(Arc::new(SystemMadPort::open(self.context.info(), self.number)?))
    }
}
