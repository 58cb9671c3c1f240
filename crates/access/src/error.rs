//! Calls that were refused.

use softib_provider::Errno;

use crate::Buffer;

/// The result of a call that may be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. Its text names the cause and the value at fault.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(softib_provider::Error);

/// The sorts of [`Error`] that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A value is out of range, or does not go with another.
    InvalidInput,
    /// A queue is full, or the adapter has no more of something.
    Exhausted,
    /// The adapter cannot do this.
    Unsupported,
    /// The fabric or the adapter is not there, or not any longer.
    Unavailable,
    /// Anything else. A later release may give such an error a kind of its own.
    Other,
}

impl Error {
    /// What sort of error this is.
    pub fn kind(&self) -> ErrorKind {
        match self.0.errno {
            Errno::INVAL => ErrorKind::InvalidInput,
            Errno::NOMEM | Errno::MFILE => ErrorKind::Exhausted,
            Errno::OPNOTSUPP => ErrorKind::Unsupported,
            Errno::IO | Errno::NOENT | Errno::NODEV | Errno::CONNREFUSED => ErrorKind::Unavailable,
            _ => ErrorKind::Other,
        }
    }

    // Not a `From`, which would make the internal type part of this crate's interface.
    pub(crate) fn new(error: softib_provider::Error) -> Self {
        Self(error)
    }

    pub(crate) fn invalid(reason: String) -> Self {
        Self(softib_provider::Error::invalid(reason))
    }
}

/// A request that was not posted, and its buffer.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct PostError {
    /// Why it was not.
    pub error: Error,
    /// The buffer, as it was.
    pub buffer: Buffer,
}

impl From<PostError> for Error {
    fn from(refusal: PostError) -> Self {
        refusal.error
    }
}
