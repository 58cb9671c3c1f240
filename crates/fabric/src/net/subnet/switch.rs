//! A switch's settings and forwarding tables.

use rustc_hash::FxHashMap;
use softib_wire::Lid;
use softib_wire::mad::sm::{Block, switch_info};

use super::port::ENFORCEMENT_CAPACITY;

pub const NO_PORT: u8 = 0xff;
pub const MULTICAST_CAPACITY: u16 = 1024;

/// A bit for each port, in the groups of sixteen that management deals in.
type PortMask = [u16; 16];

pub struct Switch {
    pub info: [u8; switch_info::LEN],
    /// The port to leave by, for each LID. Entries past the end are [`NO_PORT`].
    pub lft: Vec<u8>,
    pub multicast: FxHashMap<Lid, PortMask>,
}

impl Switch {
    pub(super) fn new(has_enhanced_port_0: bool) -> Self {
        let mut info = [0; switch_info::LEN];
        switch_info::ENHANCED_PORT_0.set(&mut info, has_enhanced_port_0);
        switch_info::ENFORCEMENT_CAPACITY.set(&mut info, ENFORCEMENT_CAPACITY as u64);
        switch_info::ENFORCES_INBOUND.set(&mut info, true);
        switch_info::ENFORCES_OUTBOUND.set(&mut info, true);
        switch_info::LFT_CAPACITY.set(&mut info, Lid::FIRST_MULTICAST.0);
        switch_info::MULTICAST_CAPACITY.set(&mut info, MULTICAST_CAPACITY);
        Self { info, lft: Vec::new(), multicast: FxHashMap::default() }
    }

    pub fn top(&self) -> Lid {
        Lid(switch_info::LFT_TOP.get(&self.info) as u16)
    }

    pub fn exit(&self, lid: Lid) -> Option<u8> {
        self.lft
            .get(usize::from(lid.0))
            .copied()
            .filter(|&port| port != NO_PORT && lid <= self.top())
    }

    pub fn multicast_exits(&self, lid: Lid) -> impl Iterator<Item = u8> + use<> {
        let mask = self.multicast.get(&lid).copied().unwrap_or_default();
        (0..NO_PORT).filter(move |&port| mask[usize::from(port / 16)] >> (port % 16) & 1 == 1)
    }

    pub fn add_multicast_exit(&mut self, lid: Lid, port: u8) {
        self.multicast.entry(lid).or_default()[usize::from(port / 16)] |= 1 << (port % 16);
    }

    pub fn lft_block(&self, block: u16) -> Block {
        let first = usize::from(block) * size_of::<Block>();
        std::array::from_fn(|index| self.lft.get(first + index).copied().unwrap_or(NO_PORT))
    }

    pub fn set_lft_block(&mut self, block: u16, entries: &Block) {
        let first = usize::from(block) * entries.len();
        self.lft.resize(self.lft.len().max(first + entries.len()), NO_PORT);
        self.lft[first..][..entries.len()].copy_from_slice(entries);
    }

    fn multicast_lids(block: u16) -> impl Iterator<Item = Lid> {
        (0..32).map(move |index| Lid(Lid::FIRST_MULTICAST.0 + 32 * block + index))
    }

    /// `group` says which sixteen ports are meant.
    pub fn multicast_block(&self, block: u16, group: u8) -> Block {
        let mut masks = [0; size_of::<Block>()];
        for (lid, bytes) in Self::multicast_lids(block).zip(masks.as_chunks_mut().0) {
            *bytes =
                self.multicast.get(&lid).map_or(0, |mask| mask[usize::from(group)]).to_be_bytes();
        }
        masks
    }

    pub fn set_multicast_block(&mut self, block: u16, group: u8, masks: &Block) {
        for (lid, bytes) in Self::multicast_lids(block).zip(masks.as_chunks().0) {
            let mask = self.multicast.entry(lid).or_default();
            mask[usize::from(group)] = u16::from_be_bytes(*bytes);
            if *mask == PortMask::default() {
                self.multicast.remove(&lid);
            }
        }
    }
}
