//! The one table of opcodes. Which headers follow each is derived from it.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// The transport service of a queue pair. The values are an opcode's top three bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Service {
    /// Reliable connection.
    Rc = 0,
    /// Unreliable connection.
    Uc = 1,
    /// Unreliable datagram.
    Ud = 3,
}

impl Service {
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Rc, Self::Uc, Self::Ud].into_iter().find(|service| *service as u8 == code)
    }

    #[inline]
    pub const fn offers(self, operation: Operation) -> bool {
        match self {
            Self::Rc => true,
            Self::Uc => matches!(operation, Operation::Send | Operation::Write),
            Self::Ud => matches!(operation, Operation::Send),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
}

impl Operation {
    pub const fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::Acknowledge | Self::AtomicAcknowledge)
    }

    #[inline]
    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether data comes back in answer to this request.
    #[inline]
    pub const fn fetches(self) -> bool {
        self.is_atomic() || matches!(self, Self::Read)
    }
}

/// Where a packet falls in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl Position {
    /// The position of packet `index` among `count`.
    pub const fn of(index: u32, count: u32) -> Self {
        match (index == 0, index + 1 == count) {
            (true, true) => Self::Only,
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
        }
    }

    pub const fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub const fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// Operation, position and immediate data, indexed by an opcode's low five bits.
const TABLE: [(Operation, Position, bool); 21] = {
    use Operation::*;
    use Position::*;
    [
        (Send, First, false),
        (Send, Middle, false),
        (Send, Last, false),
        (Send, Last, true),
        (Send, Only, false),
        (Send, Only, true),
        (Write, First, false),
        (Write, Middle, false),
        (Write, Last, false),
        (Write, Last, true),
        (Write, Only, false),
        (Write, Only, true),
        (Read, Only, false),
        (ReadResponse, First, false),
        (ReadResponse, Middle, false),
        (ReadResponse, Last, false),
        (ReadResponse, Only, false),
        (Acknowledge, Only, false),
        (AtomicAcknowledge, Only, false),
        (CompareSwap, Only, false),
        (FetchAdd, Only, false),
    ]
};

/// A combination of service, operation and position that exists on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode {
    service: Service,
    row: u8,
}

impl Opcode {
    /// A UD send with no immediate data.
    pub const DATAGRAM: Self = Self { service: Service::Ud, row: 4 };

    pub fn new(
        service: Service,
        operation: Operation,
        position: Position,
        immediate: bool,
    ) -> Option<Self> {
        let row = TABLE.iter().position(|row| *row == (operation, position, immediate))?;
        Self::from_byte((service as u8) << 5 | row as u8)
    }

    pub fn from_byte(byte: u8) -> Option<Self> {
        let (service, row) = (Service::from_code(byte >> 5)?, byte & 0x1f);
        let &(operation, position, _) = TABLE.get(usize::from(row))?;
        let exists =
            service.offers(operation) && (service != Service::Ud || position == Position::Only);
        exists.then_some(Self { service, row })
    }

    pub const fn to_byte(self) -> u8 {
        (self.service as u8) << 5 | self.row
    }

    pub const fn service(self) -> Service {
        self.service
    }

    pub const fn operation(self) -> Operation {
        TABLE[self.row as usize].0
    }

    pub const fn position(self) -> Position {
        TABLE[self.row as usize].1
    }

    pub const fn has_immediate(self) -> bool {
        TABLE[self.row as usize].2
    }

    pub const fn has_payload(self) -> bool {
        matches!(self.operation(), Operation::Send | Operation::Write | Operation::ReadResponse)
    }

    /// Whether the datagram header (DETH) follows.
    pub(crate) const fn has_source(self) -> bool {
        matches!(self.service, Service::Ud)
    }

    /// Whether the RDMA header (RETH) follows.
    pub(crate) const fn has_range(self) -> bool {
        matches!(self.operation(), Operation::Write | Operation::Read) && self.position().starts()
    }

    /// Whether the acknowledgement header (AETH) follows.
    pub const fn has_syndrome(self) -> bool {
        self.operation().is_response() && !matches!(self.position(), Position::Middle)
    }

    /// The bytes of all transport headers together.
    pub const fn header_len(self) -> usize {
        12 + 8 * self.has_source() as usize
            + 16 * self.has_range() as usize
            + 28 * self.operation().is_atomic() as usize
            + 4 * self.has_syndrome() as usize
            + 8 * matches!(self.operation(), Operation::AtomicAcknowledge) as usize
            + 4 * self.has_immediate() as usize
    }
}
