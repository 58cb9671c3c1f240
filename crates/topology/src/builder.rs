//! Makes nodes.

use crate::{Node, NodeKind, Port, VENDOR_ID};

impl Node {
    /// A node with no name and no GUID yet.
    pub(crate) fn blank(kind: NodeKind, port_count: u8) -> Self {
        Self {
            kind,
            guid: 0,
            system_guid: 0,
            description: String::new(),
            vendor_id: VENDOR_ID,
            device_id: 1,
            name: String::new(),
            host: String::new(),
            ports: vec![Port::default(); usize::from(port_count) + 1],
        }
    }

    /// Gives the node the GUIDs that are made up for the node at `index`.
    pub(crate) fn make_up_guids(&mut self, index: usize) {
        self.guid = u64::from(VENDOR_ID) << 40 | (index as u64 + 1) << 8;
        self.system_guid = self.guid;
        for (number, port) in (0..).zip(&mut self.ports) {
            port.guid = match (self.kind, number) {
                (NodeKind::Switch, _) => self.guid,
                (_, 0) => 0,
                _ => self.guid + number,
            };
        }
    }
}
