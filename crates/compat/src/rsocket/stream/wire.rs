//! What the two ends of a stream tell each other.
//!
//! Every message is an RDMA write with immediate data. Stream data goes into a range that the
//! receiver has granted. Grants and mappings go into the peer's *tables*: an array of ranges, and
//! after it an array of mappings.

use softib_transport::Sge;

/// The bytes of a range: its address, rkey and length.
pub const RANGE_LEN: usize = 16;
/// The bytes of a mapping: its offset and a range.
pub const MAPPING_LEN: usize = 8 + RANGE_LEN;

/// Table entries are in the byte order of the end that owns the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ByteOrder {
    #[default]
    Little,
    Big,
}

impl ByteOrder {
    pub const OWN: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    /// Converts a number's bytes to or from little-endian.
    fn convert<const N: usize>(self, bytes: &[u8]) -> [u8; N] {
        std::array::from_fn(|index| bytes[if self == Self::Big { N - 1 - index } else { index }])
    }

    pub fn encode_range(self, range: Sge) -> [u8; RANGE_LEN] {
        let mut bytes = [0; RANGE_LEN];
        bytes[..8].copy_from_slice(&self.convert::<8>(&range.address.to_le_bytes()));
        bytes[8..12].copy_from_slice(&self.convert::<4>(&range.key.to_le_bytes()));
        bytes[12..].copy_from_slice(&self.convert::<4>(&range.length.to_le_bytes()));
        bytes
    }

    pub fn decode_range(self, bytes: &[u8]) -> Sge {
        Sge {
            address: u64::from_le_bytes(self.convert(bytes)),
            key: u32::from_le_bytes(self.convert(&bytes[8..])),
            length: u32::from_le_bytes(self.convert(&bytes[12..])),
        }
    }

    pub fn encode_mapping(self, mapping: Mapping) -> [u8; MAPPING_LEN] {
        let mut bytes = [0; MAPPING_LEN];
        bytes[..8].copy_from_slice(&self.convert::<8>(&mapping.offset.to_le_bytes()));
        bytes[8..].copy_from_slice(&self.encode_range(mapping.range));
        bytes
    }

    pub fn decode_mapping(self, bytes: &[u8; MAPPING_LEN]) -> Mapping {
        let offset = u64::from_le_bytes(self.convert(bytes));
        Mapping { offset, range: self.decode_range(&bytes[8..]) }
    }
}

/// A buffer from `riomap`, and the offset by which `riowrite` names its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mapping {
    pub offset: u64,
    pub range: Sge,
}

/// The private data of a connection request and of its reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    pub order: ByteOrder,
    /// How many messages the other end may send at first.
    pub credits: u16,
    /// Where the tables are. The length counts the entries for ranges.
    pub tables: Sge,
    /// The entries for mappings, as [`crate::rsocket::settings::mapping_count`] has rounded them.
    pub mappings: u32,
    /// The first grant, which stands for entry 0.
    pub grant: Sge,
}

impl Hello {
    const LEN: usize = 8 + 2 * RANGE_LEN;
    const VERSION: u8 = 1;
    const IS_BIG_ENDIAN: u8 = 1;
    const HAS_MAPPINGS: u8 = 2;

    /// An `AF_IB` request leaves room for the IP header that other requests start with.
    pub const IB_PADDING: usize = softib_wire::mad::cm::ip_header::LEN;

    pub fn encode(&self) -> Vec<u8> {
        let order = if self.order == ByteOrder::Big { Self::IS_BIG_ENDIAN } else { 0 };
        let [high, low] = self.credits.to_be_bytes();
        let mappings = if self.mappings <= 128 { self.mappings } else { 128 + self.mappings / 256 };
        let head = [Self::VERSION, Self::HAS_MAPPINGS | order, high, low, 0, 0, 0, mappings as u8];
        let ranges = [self.tables, self.grant].map(|range| ByteOrder::Big.encode_range(range));
        [&head, ranges.as_flattened()].concat()
    }

    /// Returns `None` if the data is not from an rsocket.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.first_chunk::<{ Self::LEN }>()?;
        let [version, flags, high, low, _, _, _, mappings, ref ranges @ ..] = *bytes;
        let hello = Self {
            order: if flags & Self::IS_BIG_ENDIAN != 0 {
                ByteOrder::Big
            } else {
                ByteOrder::Little
            },
            credits: u16::from_be_bytes([high, low]),
            tables: ByteOrder::Big.decode_range(ranges),
            mappings: match u32::from(mappings) {
                _ if flags & Self::HAS_MAPPINGS == 0 => 0,
                count @ ..=128 => count,
                scaled => (scaled - 128) * 256,
            },
            grant: ByteOrder::Big.decode_range(&ranges[RANGE_LEN..]),
        };
        (version == Self::VERSION && hello.tables.length >= 2).then_some(hello)
    }

    /// Where the grant with this serial number goes. The one in the hello has the number 0.
    pub fn grant_entry(&self, serial: u64) -> Sge {
        self.entry(serial % u64::from(self.tables.length) * RANGE_LEN as u64)
    }

    pub fn mapping_entry(&self, index: u32) -> Sge {
        let ranges = u64::from(self.tables.length) * RANGE_LEN as u64;
        self.entry(ranges + u64::from(index) * MAPPING_LEN as u64)
    }

    fn entry(&self, offset: u64) -> Sge {
        Sge { address: self.tables.address.wrapping_add(offset), ..self.tables }
    }
}

/// The immediate data of a write: three bits for the kind, and 29 for a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// This many bytes of the stream have been written.
    Data(u32),
    /// The receiver may send until its count of messages reaches this. The write may carry a grant.
    Credits(u16),
    /// The mapping with this index has been written.
    Mapped(u32),
    /// The sender will neither send nor receive any more.
    Disconnect,
    /// The sender will send no more.
    Shutdown,
}

impl Message {
    const VALUE_BITS: u32 = 29;

    pub fn encode(self) -> u32 {
        let (kind, value) = match self {
            Self::Data(length) => (0, length),
            Self::Credits(limit) => (4, limit.into()),
            Self::Mapped(index) => (6, index),
            Self::Disconnect => (7, 0),
            Self::Shutdown => (7, 2),
        };
        kind << Self::VALUE_BITS | value
    }

    /// Returns `None` for a reserved value.
    pub fn decode(immediate: u32) -> Option<Self> {
        match (immediate >> Self::VALUE_BITS, immediate % (1 << Self::VALUE_BITS)) {
            (0, length) => Some(Self::Data(length)),
            (4, limit) => Some(Self::Credits(limit as u16)),
            (6, index) => Some(Self::Mapped(index & 0xffff)),
            (7, 0) => Some(Self::Disconnect),
            (7, 2) => Some(Self::Shutdown),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_has_rdma_core_s_layout() {
        let hello = Hello {
            order: ByteOrder::Big,
            credits: 384,
            tables: Sge { address: 0x1122, length: 2, key: 0x33 },
            mappings: 512,
            grant: Sge { address: 0x4455, length: 0x10000, key: 0x66 },
        };
        let mut bytes = [
            [1, 3, 1, 0x80, 0, 0, 0, 0x82],
            [0, 0, 0, 0, 0, 0, 0x11, 0x22],
            [0, 0, 0, 0x33, 0, 0, 0, 2],
            [0, 0, 0, 0, 0, 0, 0x44, 0x55],
            [0, 0, 0, 0x66, 0, 1, 0, 0],
        ]
        .concat();
        assert_eq!(hello.encode(), bytes);
        assert_eq!(Hello::decode(&bytes), Some(hello));
        assert_eq!(Hello::decode(&bytes[..39]), None);
        bytes[0] = 2;
        assert_eq!(Hello::decode(&bytes), None);
    }

    #[test]
    fn messages_have_rdma_core_s_values() {
        for (message, immediate) in [
            (Message::Data(5), 5),
            (Message::Credits(384), 0x8000_0180),
            (Message::Mapped(3), 0xc000_0003),
            (Message::Disconnect, 0xe000_0000),
            (Message::Shutdown, 0xe000_0002),
        ] {
            assert_eq!((message.encode(), Message::decode(immediate)), (immediate, Some(message)));
        }
        // rdma-core does not cut the sum of its count and its depth to 16 bits.
        assert_eq!(Message::decode(0x8001_0007), Some(Message::Credits(7)));
    }
}
