//! One port. Its settings are kept as the attribute that a subnet manager reads and writes.

use softib_device::profile::Profile;
use softib_device::protocol::{PortInfo, PortState};
use softib_topology::NodeKind;
use softib_wire::mad::Field;
use softib_wire::mad::sm::port_info::*;
use softib_wire::mad::sm::{Block, capability};
use softib_wire::{Gid, Guid, Lid, LinkLayer, Mtu, Pkey};

use super::cables::{DISABLED, LINK_UP, POLLING, Rate};
use super::counters::Details;
use super::{Attachment, PortId};
use crate::status::Counters;

pub const PORT_MTU: Mtu = Mtu::B4096;

/// The entries in the P_Key table of each outer port of a switch.
pub(super) const ENFORCEMENT_CAPACITY: usize = 32;
const UNWRITTEN_PKEYS: [Pkey; ENFORCEMENT_CAPACITY] = {
    let mut table = [Pkey(0); ENFORCEMENT_CAPACITY];
    table[0] = Pkey::DEFAULT;
    table
};

const IP_BASED_GIDS: u32 = 1 << 26;
/// PortInfoExtended, links of two lanes, HDR, NDR, the second field of extended speeds, and XDR.
const CAPABILITIES_2_OFFERED: u64 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 10 | 1 << 11 | 1 << 12;

pub struct Port {
    pub guid: Guid,
    /// Since the fabric started. Readers get [`Port::shown_counters`].
    pub counters: Counters,
    pub(super) details: Option<Box<Details>>,
    pub(super) info: Block,
    /// Empty for a switch's outer port until a manager writes it, which leaves the default P_Key.
    pub(super) pkeys: Box<[Pkey]>,
    pub(super) peer: Option<PortId>,
    /// The best that its cable can do, and what the link was last trained to.
    pub(super) best: Rate,
    pub(super) rate: Rate,
    pub fdr10_enabled: bool,
    pub(super) attachment: Option<Box<Attachment>>,
}

impl Port {
    pub(super) fn new(
        node: &softib_topology::Node,
        number: u8,
        profile: &Profile,
        link_layer: LinkLayer,
    ) -> Self {
        let limits = profile.limits.on(link_layer);
        let plan = node.ports[usize::from(number)];
        let is_switch = node.kind == NodeKind::Switch;
        let is_end = is_switch == (number == 0);
        let mut info = [0; size_of::<Block>()];
        let mut set = |values: &[(Field, u64)]| {
            values.iter().for_each(|&(field, value)| field.set(&mut info, value));
        };
        set(&[
            (STATE, PortState::Down as u64),
            (PHYSICAL_STATE, POLLING),
            (DOWN_DEFAULT, POLLING),
            (MTU_CAPACITY, profile.limits.max_mtu as u64),
            (NEIGHBOUR_MTU, profile.limits.max_mtu as u64),
            (VL_CAPACITY, limits.max_vl_num.into()),
            (OPERATIONAL_VLS, limits.max_vl_num.into()),
            (ARBITRATION_HIGH_CAPACITY, 8),
            (ARBITRATION_LOW_CAPACITY, 8),
        ]);
        if is_end {
            use capability::*;
            let common = TRAPS
                | SL_MAPPING
                | SYSTEM_IMAGE_GUID
                | EXTENDED_SPEEDS
                | SECOND_MASK
                | CAPABILITY_NOTICE;
            let of_adapters =
                if is_switch { 0 } else { CONNECTIONS | VENDOR_CLASSES | CLIENT_REREGISTRATION };
            set(&[
                (GID_PREFIX, Gid::DEFAULT_PREFIX),
                (LID, plan.lid.unwrap_or(0).into()),
                (LMC, plan.lmc.into()),
                (CAPABILITIES, (common | of_adapters).into()),
                (CAPABILITIES_2, CAPABILITIES_2_OFFERED),
                (GUID_CAPACITY, 1),
                (RESPONSE_TIME, 16),
            ]);
        }
        if link_layer.has_ip_gids() {
            let capabilities = capability::CONNECTIONS | IP_BASED_GIDS;
            set(&[(LID, 0), (LMC, 0), (CAPABILITIES, capabilities.into())]);
        }
        if is_end && is_switch {
            set(&[(STATE, PortState::Active as u64), (PHYSICAL_STATE, LINK_UP)]);
        }
        let pkeys = (0..limits.pkey_tbl_len * u16::from(is_end))
            .map(|index| if index == 0 { Pkey::DEFAULT } else { Pkey(0) });
        let mut port = Self {
            guid: Guid(plan.guid),
            counters: Counters::default(),
            details: None,
            info,
            pkeys: pkeys.collect(),
            peer: None,
            best: Rate::default(),
            rate: Rate::default(),
            fdr10_enabled: false,
            attachment: None,
        };
        port.offer(Rate::default());
        port
    }

    pub fn info(&self) -> &Block {
        &self.info
    }

    #[inline]
    pub fn get(&self, field: Field) -> u64 {
        field.get(&self.info)
    }

    #[inline]
    pub fn state(&self) -> PortState {
        use PortState::*;
        [Down, Down, Init, Armed, Active].get(self.get(STATE) as usize).copied().unwrap_or(Down)
    }

    pub fn lid(&self) -> Lid {
        Lid(self.get(LID) as u16)
    }

    /// The low bits of a LID, which choose among the port's own.
    pub fn path_mask(&self) -> u16 {
        (1 << self.get(LMC)) - 1
    }

    pub fn owns(&self, lid: Lid) -> bool {
        let own = self.lid();
        lid.is_unicast() && own.is_unicast() && (lid.0 ^ own.0) & !self.path_mask() == 0
    }

    /// The main one.
    pub fn gid(&self) -> Gid {
        self.attachment().map_or(Gid::new(self.get(GID_PREFIX), self.guid), |it| it.gids.main_gid())
    }

    pub fn mtu(&self) -> Mtu {
        Mtu::from_code(self.get(NEIGHBOUR_MTU) as u32).unwrap_or(PORT_MTU)
    }

    pub fn pkeys(&self) -> &[Pkey] {
        if self.pkeys.is_empty() { &UNWRITTEN_PKEYS } else { &self.pkeys }
    }

    /// Whether a switch port lets a packet in. Its table is a copy of that of the port that sent it.
    pub(super) fn lets_in(&self, pkey: Pkey) -> bool {
        let covers = |entry: &Pkey| entry.admits(pkey.as_full()) && entry.0 >= pkey.0;
        self.get(ENFORCE_INBOUND) == 0 || self.pkeys().iter().any(covers)
    }

    pub(super) fn lets_out(&self, pkey: Pkey) -> bool {
        self.get(ENFORCE_OUTBOUND) == 0 || self.pkeys().iter().any(|entry| entry.admits(pkey))
    }

    /// The other end of its cable, whether or not the link is up.
    pub fn peer(&self) -> Option<PortId> {
        self.peer
    }

    /// The other end of its link, if that is up.
    pub fn neighbour(&self) -> Option<PortId> {
        self.peer.filter(|_| self.state() != PortState::Down)
    }

    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// What programs are told.
    pub fn summary(&self) -> PortInfo {
        PortInfo {
            guid: self.guid,
            prefix: self.get(GID_PREFIX),
            capabilities: self.get(CAPABILITIES) as u32,
            capabilities_2: self.get(CAPABILITIES_2) as u16,
            lid: self.lid(),
            sm_lid: Lid(self.get(SM_LID) as u16),
            pkey_violations: self.get(PKEY_VIOLATIONS) as u16,
            qkey_violations: self.get(QKEY_VIOLATIONS) as u16,
            speed: self.rate.verbs_speed(),
            gigabits: self.rate.half_gigabits() / 2,
            state: self.state(),
            // Ethernet has no polling, and Linux calls every port that is down disabled.
            physical_state: match self.attachment.is_some() && self.state() == PortState::Down {
                true => DISABLED as u8,
                false => self.get(PHYSICAL_STATE) as u8,
            },
            width: self.get(WIDTH_ACTIVE) as u8,
            virtual_lanes: self.get(VL_CAPACITY) as u8,
            mtu: self.mtu(),
            lmc: self.get(LMC) as u8,
            sm_service_level: self.get(SM_SL) as u8,
            subnet_timeout: self.get(SUBNET_TIMEOUT) as u8,
            padding: Default::default(),
        }
    }
}
