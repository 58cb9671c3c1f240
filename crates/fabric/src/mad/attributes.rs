//! What a node shows of itself, to SMPs and in the SA's records.

use softib_wire::mad::sm::{Block, node_info, port_info};

use crate::net::subnet::{PortId, Subnet};

/// `entry` is the port by which the question came in.
pub fn node_info(subnet: &Subnet, entry: PortId) -> Block {
    use node_info::*;
    let plan = subnet.plan(entry.node);
    let mut block = [0; size_of::<Block>()];
    let values = [
        (BASE_VERSION, 1),
        (CLASS_VERSION, 1),
        (KIND, subnet.node_type(entry.node).into()),
        (PORTS, plan.port_count().into()),
        (SYSTEM_GUID, plan.system_guid),
        (GUID, plan.guid),
        (PORT_GUID, subnet[subnet.end_port(entry)].guid.0),
        (PARTITIONS, subnet.link_limits(entry.node).pkey_tbl_len.into()),
        (DEVICE, plan.device_id.into()),
        (LOCAL_PORT, entry.number.into()),
        (VENDOR, plan.vendor_id.into()),
    ];
    values.into_iter().for_each(|(field, value)| field.set(&mut block, value));
    block
}

pub fn port_info(subnet: &Subnet, port: PortId, entry: u8) -> Block {
    let mut block = *subnet[port].info();
    port_info::LOCAL_PORT.set(&mut block, entry);
    block
}

pub const PKEYS_IN_A_BLOCK: usize = 32;

pub fn pkey_table(subnet: &Subnet, port: PortId, block: usize) -> Block {
    let pkeys = subnet[port].pkeys().iter().skip(block * PKEYS_IN_A_BLOCK);
    padded(&pkeys.flat_map(|pkey| pkey.0.to_be_bytes()).collect::<Vec<_>>())
}

/// Blocks 1 and 3 hold the entries of low and of high priority. Until a manager sets them, each
/// lane has the same weight at low priority.
pub fn arbitration_table(subnet: &Subnet, port: PortId, block: u8) -> Block {
    let weight = u8::from(block == 1);
    let default = || padded((0..8).map(|lane| [lane, weight]).collect::<Vec<_>>().as_flattened());
    subnet.arbitration.get(&(port, block)).copied().unwrap_or_else(default)
}

pub fn padded(bytes: &[u8]) -> Block {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}
