//! The one table of opcodes. Which headers follow each is derived from it.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// The transport service of a QP. The values are an opcode's top three bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Service {
    /// Reliable connection.
    Rc = 0,
    /// Unreliable connection.
    Uc = 1,
    /// Unreliable datagram.
    Ud = 3,
    /// Extended reliable connection, whose requests each name an SRQ.
    Xrc = 5,
}

impl Service {
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Rc, Self::Uc, Self::Ud, Self::Xrc].into_iter().find(|service| *service as u8 == code)
    }

    #[inline]
    pub const fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }

    #[inline]
    pub const fn offers(self, operation: Operation) -> bool {
        match self {
            Self::Rc | Self::Xrc => true,
            Self::Uc => matches!(operation, Operation::Send | Operation::Write | Operation::Local),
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
    AtomicWrite,
    /// Binding or invalidating a window, for which no packet is sent.
    Local,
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

    /// Whether the request gets a response of its own, which an ACK cannot replace.
    #[inline]
    pub const fn is_answered(self) -> bool {
        self.fetches() || matches!(self, Self::AtomicWrite)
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

/// The meaning of the word after the other headers: immediate data, or a key to invalidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Word {
    Absent,
    Immediate,
    KeyToInvalidate,
}

/// Indexed by an opcode's low five bits.
const TABLE: [Option<(Operation, Position, Word)>; 32] = {
    use Operation::*;
    use Position::*;
    use Word::*;
    let rows = [
        (0x00, Send, First, Absent),
        (0x01, Send, Middle, Absent),
        (0x02, Send, Last, Absent),
        (0x03, Send, Last, Immediate),
        (0x04, Send, Only, Absent),
        (0x05, Send, Only, Immediate),
        (0x06, Write, First, Absent),
        (0x07, Write, Middle, Absent),
        (0x08, Write, Last, Absent),
        (0x09, Write, Last, Immediate),
        (0x0a, Write, Only, Absent),
        (0x0b, Write, Only, Immediate),
        (0x0c, Read, Only, Absent),
        (0x0d, ReadResponse, First, Absent),
        (0x0e, ReadResponse, Middle, Absent),
        (0x0f, ReadResponse, Last, Absent),
        (0x10, ReadResponse, Only, Absent),
        (0x11, Acknowledge, Only, Absent),
        (0x12, AtomicAcknowledge, Only, Absent),
        (0x13, CompareSwap, Only, Absent),
        (0x14, FetchAdd, Only, Absent),
        (0x16, Send, Last, KeyToInvalidate),
        (0x17, Send, Only, KeyToInvalidate),
        (0x1d, AtomicWrite, Only, Absent),
    ];
    let mut table = [None; 32];
    let mut index = 0;
    while index < rows.len() {
        let (code, operation, position, word) = rows[index];
        table[code] = Some((operation, position, word));
        index += 1;
    }
    table
};

/// A combination of service, operation and position that exists on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode {
    service: Service,
    code: u8,
    operation: Operation,
    position: Position,
    word: Word,
}

impl Opcode {
    /// A UD send with no immediate data.
    pub const DATAGRAM: Self = Self {
        service: Service::Ud,
        code: 4,
        operation: Operation::Send,
        position: Position::Only,
        word: Word::Absent,
    };

    pub fn new(
        service: Service,
        operation: Operation,
        position: Position,
        immediate: bool,
    ) -> Option<Self> {
        Self::find(
            service,
            (operation, position, if immediate { Word::Immediate } else { Word::Absent }),
        )
    }

    /// The opcode for the final packet of a send with invalidate.
    pub fn invalidating(service: Service, position: Position) -> Option<Self> {
        Self::find(service, (Operation::Send, position, Word::KeyToInvalidate))
    }

    fn find(service: Service, wanted: (Operation, Position, Word)) -> Option<Self> {
        Self::from_byte(
            (service as u8) << 5 | TABLE.iter().position(|row| *row == Some(wanted))? as u8,
        )
    }

    pub fn from_byte(byte: u8) -> Option<Self> {
        let service = Service::from_code(byte >> 5)?;
        let code = byte & 0x1f;
        let (operation, position, word) = TABLE[usize::from(code)]?;
        let exists = service.offers(operation)
            && (service != Service::Ud || position == Position::Only)
            && (service.is_reliable() || word != Word::KeyToInvalidate);
        exists.then_some(Self { service, code, operation, position, word })
    }

    pub const fn to_byte(self) -> u8 {
        (self.service as u8) << 5 | self.code
    }

    pub const fn service(self) -> Service {
        self.service
    }

    pub const fn operation(self) -> Operation {
        self.operation
    }

    pub const fn position(self) -> Position {
        self.position
    }

    pub const fn has_immediate(self) -> bool {
        matches!(self.word, Word::Immediate)
    }

    pub const fn invalidates(self) -> bool {
        matches!(self.word, Word::KeyToInvalidate)
    }

    pub(crate) const fn has_word(self) -> bool {
        !matches!(self.word, Word::Absent)
    }

    /// Whether the XRC header follows.
    pub const fn has_xrceth(self) -> bool {
        matches!(self.service, Service::Xrc) && !self.operation.is_response()
    }

    pub const fn has_payload(self) -> bool {
        matches!(
            self.operation(),
            Operation::Send | Operation::Write | Operation::AtomicWrite | Operation::ReadResponse
        )
    }

    /// Whether the datagram header (DETH) follows.
    pub(crate) const fn has_source(self) -> bool {
        matches!(self.service, Service::Ud)
    }

    /// Whether the RDMA header (RETH) follows.
    pub(crate) const fn has_range(self) -> bool {
        matches!(self.operation(), Operation::Write | Operation::Read | Operation::AtomicWrite)
            && self.position().starts()
    }

    /// Whether the acknowledgement header (AETH) follows.
    pub const fn has_aeth(self) -> bool {
        self.operation().is_response() && !matches!(self.position(), Position::Middle)
    }

    /// The bytes of all transport headers together.
    pub const fn header_len(self) -> usize {
        12 + 8 * self.has_source() as usize
            + 16 * self.has_range() as usize
            + 28 * self.operation().is_atomic() as usize
            + 4 * self.has_aeth() as usize
            + 8 * matches!(self.operation(), Operation::AtomicAcknowledge) as usize
            + 4 * self.has_word() as usize
            + 4 * self.has_xrceth() as usize
    }
}
