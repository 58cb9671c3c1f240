//! The subnet management agent of every node.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use softib_device::shared::PortEvent;
use softib_wire::mad::sm::{
    self, Block, node_info, port_info, smp, switch_info, trap, vendor_port_info,
};
use softib_wire::mad::{self, Mad, Refusal, header, method};
use softib_wire::{Lid, Pkey};

use super::attributes::{self, padded};
use super::port_settings;
use crate::net::subnet::{MULTICAST_CAPACITY, PortId, Subnet};

#[derive(Default)]
pub struct SubnetAgents {
    /// When a port gives up its protection, unless its manager shows the key before.
    leases: FxHashMap<PortId, Instant>,
}

fn require(condition: bool) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(Refusal::Value) }
}

impl SubnetAgents {
    /// Whether a request may be answered and, if so, whether the answer may show the M_Key.
    pub fn admit(
        &mut self,
        subnet: &mut Subnet,
        port: PortId,
        source: Lid,
        mad: &Mad,
        now: Instant,
    ) -> Option<bool> {
        use port_info::*;
        let key = subnet[port].get(MKEY);
        if key == 0 {
            return Some(true);
        }
        if self.leases.get(&port).is_some_and(|&end| end <= now) {
            self.leases.remove(&port);
            subnet.configure(port, |info| MKEY_PROTECTION.set(info, 0u8));
        }
        if smp::MKEY.get(mad) == key {
            self.leases.remove(&port);
            return Some(true);
        }
        let protection = subnet[port].get(MKEY_PROTECTION);
        if mad::method_of(mad) == method::GET && protection < 2 {
            return Some(protection == 0);
        }
        subnet.count_violation(port, MKEY_VIOLATIONS);
        if let seconds @ 1.. = subnet[port].get(MKEY_LEASE) {
            self.leases.entry(port).or_insert(now + Duration::from_secs(seconds));
        }
        let details: [&[u8]; 7] = [
            &[0; 2],
            &source.0.to_be_bytes(),
            &[0; 2],
            &[mad::method_of(mad), 0],
            header::ATTRIBUTE.bytes(mad),
            header::MODIFIER.bytes(mad),
            smp::MKEY.bytes(mad),
        ];
        subnet.trap(port, trap::BAD_MKEY, &details);
        None
    }
}

/// Turns a Get or a Set that came in by `entry` into its answer.
pub fn answer(subnet: &mut Subnet, entry: PortId, mad: &mut Mad, shows_key: bool) {
    let attribute = mad::attribute_of(mad);
    let data = padded(smp::DATA.bytes(mad));
    let mut request = Request { subnet, entry, modifier: header::MODIFIER.get(mad) as u32 };
    let written = match (header::CLASS_VERSION.get(mad), mad::method_of(mad)) {
        (1, method::SET) => request.write(attribute, &data),
        (1, _) => Ok(()),
        _ => Err(Refusal::Version),
    };
    // Even a Set that fails is answered with what is in force.
    let read = request.read(attribute).map(|mut block| {
        if attribute == port_info::ID && !shows_key {
            port_info::MKEY.set(&mut block, 0u8);
        }
        smp::DATA.fill(mad, &block);
    });
    mad::answer(mad, written.and(read));
}

struct Request<'a> {
    subnet: &'a mut Subnet,
    entry: PortId,
    modifier: u32,
}

impl Request<'_> {
    fn is_switch(&self) -> bool {
        self.subnet.switch(self.entry.node).is_some()
    }

    fn port(&self, number: u32) -> Result<PortId, Refusal> {
        let port = u8::try_from(number).map(|number| self.entry.node.port(number));
        port.ok().filter(|&port| self.subnet.has_port(port)).ok_or(Refusal::Value)
    }

    /// The port of a table: on a switch the one with this number, and otherwise the one asked.
    fn table_port(&self, number: u32) -> Result<PortId, Refusal> {
        if self.is_switch() { self.port(number) } else { Ok(self.entry) }
    }

    /// The top bits of the modifier only say which speeds the manager knows of.
    fn described_port(&self) -> Result<PortId, Refusal> {
        match self.modifier & 0xff {
            0 if !self.is_switch() => Ok(self.entry),
            number => self.port(number),
        }
    }

    fn pkey_block(&self) -> Result<(PortId, usize), Refusal> {
        let port = self.table_port(self.modifier >> 16)?;
        let block = usize::from(self.modifier as u16);
        require(block * attributes::PKEYS_IN_A_BLOCK < self.subnet[port].pkeys().len())
            .map(|()| (port, block))
    }

    fn lane_ports(&self) -> Result<(PortId, u8), Refusal> {
        let input = if self.is_switch() { self.port(self.modifier >> 8)?.number } else { 0 };
        Ok((self.table_port(self.modifier & 0xff)?, input))
    }

    fn arbitration_block(&self) -> Result<(PortId, u8), Refusal> {
        require(matches!(self.modifier >> 16, 1 | 3))?;
        Ok((self.table_port(self.modifier & 0xffff)?, (self.modifier >> 16) as u8))
    }

    fn lft_block(&self) -> Result<u16, Refusal> {
        require(self.modifier < u32::from(Lid::FIRST_MULTICAST.0 / 64))
            .map(|()| self.modifier as u16)
    }

    fn multicast_block(&self) -> Result<(u16, u8), Refusal> {
        let block = self.modifier as u16 & 0x1ff;
        let group = (self.modifier >> 28) as u8;
        require(block < MULTICAST_CAPACITY / 32).map(|()| (block, group))
    }

    fn read(&self, attribute: u16) -> Result<Block, Refusal> {
        let subnet = &*self.subnet;
        let entry = self.entry;
        let switch = || subnet.switch(entry.node).ok_or(Refusal::Attribute);
        Ok(match attribute {
            sm::NODE_DESCRIPTION => padded(subnet.plan(entry.node).description.as_bytes()),
            node_info::ID => attributes::node_info(subnet, entry),
            switch_info::ID => padded(&switch()?.info),
            sm::GUID_INFO => {
                require(self.modifier == 0)?;
                padded(&subnet[subnet.end_port(entry)].guid.0.to_be_bytes())
            }
            port_info::ID => attributes::port_info(subnet, self.described_port()?, entry.number),
            // It has only forward error correction to tell of, which no link here has.
            sm::EXTENDED_PORT_INFO => self.described_port().map(|_| attributes::padded(&[]))?,
            vendor_port_info::ID => {
                let port = &subnet[self.described_port()?];
                let is_active = port.rate().speed == softib_topology::Speed::Fdr10;
                let flags = [false, port.supports_fdr10(), port.fdr10_enabled, is_active];
                padded(flags.map(|flag| u32::from(flag).to_be_bytes()).as_flattened())
            }
            sm::PKEY_TABLE => {
                let (port, block) = self.pkey_block()?;
                attributes::pkey_table(subnet, port, block)
            }
            sm::SL_TO_VL_TABLE => {
                let (output, input) = self.lane_ports()?;
                padded(&subnet.lane_map(output, input).to_be_bytes())
            }
            sm::VL_ARBITRATION_TABLE => {
                let (port, block) = self.arbitration_block()?;
                attributes::arbitration_table(subnet, port, block)
            }
            sm::LFT => switch()?.lft_block(self.lft_block()?),
            sm::MULTICAST_TABLE => {
                let (block, group) = self.multicast_block()?;
                switch()?.multicast_block(block, group)
            }
            _ => return Err(Refusal::Attribute),
        })
    }

    fn write(&mut self, attribute: u16, data: &Block) -> Result<(), Refusal> {
        let node = self.entry.node;
        let before = self.read(attribute)?;
        match attribute {
            port_info::ID => {
                let port = self.described_port()?;
                port_settings::apply(self.subnet, port, data)?;
                if port_info::CLIENT_REREGISTER.get(data) == 1 {
                    self.subnet.announce(port, PortEvent::Reregister);
                }
            }
            vendor_port_info::ID => {
                let port = self.described_port()?;
                let port = &mut self.subnet[port];
                port.fdr10_enabled =
                    port.supports_fdr10() && vendor_port_info::ENABLED.get(data) & 1 == 1;
            }
            switch_info::ID => {
                use switch_info::*;
                require(LFT_TOP.get(data) < Lid::FIRST_MULTICAST.0.into())?;
                let info = &mut self.subnet.switch_mut(node).ok_or(Refusal::Attribute)?.info;
                [LFT_TOP, DEFAULT_PORTS, LIFE_TIME].iter().for_each(|field| field.copy(data, info));
                // Writing a one clears it.
                let changed = PORT_STATE_CHANGED.get(info) & !PORT_STATE_CHANGED.get(data);
                PORT_STATE_CHANGED.set(info, changed);
                self.subnet.news.routes_changed |= !LFT_TOP.is_equal(&before, data);
            }
            sm::PKEY_TABLE => {
                let pkeys = data.as_chunks().0.iter().map(|bytes| Pkey(u16::from_be_bytes(*bytes)));
                let (port, block) = self.pkey_block()?;
                let mut table = self.subnet[port].pkeys().to_vec();
                let entries = table.iter_mut().skip(block * attributes::PKEYS_IN_A_BLOCK);
                entries.zip(pkeys).for_each(|(entry, pkey)| *entry = pkey);
                self.subnet.set_pkeys(port, &table);
            }
            sm::SL_TO_VL_TABLE => {
                let (output, input) = self.lane_ports()?;
                self.subnet.set_lane_map(output, input, mad::Field::new(0, 64).get(data));
            }
            sm::VL_ARBITRATION_TABLE => {
                let key = self.arbitration_block()?;
                self.subnet.arbitration.insert(key, padded(&data[..16]));
            }
            sm::LFT => {
                let block = self.lft_block()?;
                self.subnet.switch_mut(node).ok_or(Refusal::Attribute)?.set_lft_block(block, data);
                self.subnet.news.routes_changed |= before != *data;
            }
            sm::MULTICAST_TABLE => {
                let (block, group) = self.multicast_block()?;
                self.subnet
                    .switch_mut(node)
                    .ok_or(Refusal::Attribute)?
                    .set_multicast_block(block, group, data);
            }
            // The only entry is the port's own GUID, which cannot be written.
            sm::GUID_INFO => {}
            _ => return Err(Refusal::Attribute),
        }
        Ok(())
    }
}
