//! The one error type of every crate.

use alloc::string::String;
use core::fmt;

pub type Result<T, E = Error> = core::result::Result<T, E>;

/// What went wrong, for callers that react differently to different causes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written.
    Io,
    /// The file is not a model, or the model contradicts itself.
    Model,
    /// The model is valid but uses something that Corten lacks.
    Unsupported,
    /// The caller's tensors or options are wrong.
    Input,
    /// A backend is missing or failed.
    Backend,
    /// An allocation was refused, by the system or by the model's limit.
    Memory,
    /// The caller stopped the call.
    Cancelled,
    /// The call's time was up.
    TimedOut,
    /// Lowering needs a tensor's contents, and no call has supplied them yet.
    NeedsData,
}

#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Prefixes the message with where it happened.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, alloc::format!("{place}: {}", self.message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl core::error::Error for Error {}

/// Makes an [`Error`] of the named kind from a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, $crate::__format!($($message)+))
    };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => $crate::bail!($($error)+),
        }
    };
}
