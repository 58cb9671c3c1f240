//! A refused call.

use std::borrow::Cow;
use std::fmt::Display;

pub use rustix::io::Errno;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The number that C programs see, and the reason that people read.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Error {
    pub errno: Errno,
    pub reason: Cow<'static, str>,
}

impl Error {
    pub fn new(errno: Errno, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { errno, reason: reason.into() }
    }

    pub fn invalid(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Errno::INVAL, reason)
    }

    pub fn closed(what: &str) -> Self {
        Self::new(Errno::BADF, format!("the {what} has been closed"))
    }

    pub fn unsupported(what: &str) -> Self {
        Self::new(Errno::OPNOTSUPP, format!("the adapter does not support {what}"))
    }

    /// For `map_err`: says what was being done when a system call failed.
    pub fn during(action: impl Display) -> impl FnOnce(Errno) -> Self {
        move |errno| Self::new(errno, format!("cannot {action}: {errno}"))
    }
}
