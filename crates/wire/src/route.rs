//! The addressing that precedes a packet's transport headers.

use crate::{Gid, ICRC_LEN, Lid};

/// What the local route header, and the global one if present, say of a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub source: Lid,
    pub destination: Lid,
    pub service_level: u8,
    pub global: Option<GlobalRoute>,
    /// Once it has arrived: the low bits of `destination`, which choose among the port's LIDs.
    pub path_bits: u8,
}

impl Route {
    const LOCAL_HEADER_LEN: usize = 8;

    /// The bytes that port counters see around a packet's transport layer: the route headers
    /// before it and the invariant CRC after.
    pub const fn overhead(&self) -> usize {
        Self::LOCAL_HEADER_LEN + GlobalRoute::LEN * self.global.is_some() as usize + ICRC_LEN
    }
}

/// The global route header, less its length field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GlobalRoute {
    pub source: Gid,
    pub destination: Gid,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
}

impl GlobalRoute {
    pub const LEN: usize = 40;
    const VERSION: u32 = 6;
    const NEXT_HEADER_IS_TRANSPORT: u8 = 0x1b;

    /// The header for a packet whose [encoded length](crate::Packet::encoded_len) is `packet_len`.
    pub fn encode(&self, packet_len: usize) -> [u8; Self::LEN] {
        let first =
            Self::VERSION << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&first.to_be_bytes());
        bytes[4..6].copy_from_slice(&((packet_len + ICRC_LEN) as u16).to_be_bytes());
        bytes[6..8].copy_from_slice(&[Self::NEXT_HEADER_IS_TRANSPORT, self.hop_limit]);
        bytes[8..24].copy_from_slice(&self.source.0);
        bytes[24..].copy_from_slice(&self.destination.0);
        bytes
    }

    pub fn parse(bytes: &[u8; Self::LEN]) -> Self {
        let first = u32::from_be_bytes(std::array::from_fn(|i| bytes[i]));
        Self {
            source: Gid(std::array::from_fn(|i| bytes[8 + i])),
            destination: Gid(std::array::from_fn(|i| bytes[24 + i])),
            traffic_class: (first >> 20) as u8,
            flow_label: first & 0xf_ffff,
            hop_limit: bytes[7],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_global_header_is_laid_out_like_ipv6() {
        let route = GlobalRoute {
            source: Gid([1; 16]),
            destination: Gid([2; 16]),
            traffic_class: 0xab,
            flow_label: 0xc_def0,
            hop_limit: 9,
        };
        let bytes = route.encode(0x100);
        assert_eq!(bytes[..9], [0x6a, 0xbc, 0xde, 0xf0, 0x01, 0x04, 0x1b, 9, 1]);
        assert_eq!(GlobalRoute::parse(&bytes), route);
    }
}
