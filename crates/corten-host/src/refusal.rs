//! Why work may not go on.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Cancelled,
    /// After so long.
    TimedOut(Duration),
    /// The call would have to wait, and was made in the middle of another.
    Busy,
    /// The bytes that the model would hold in all, and the most that it may.
    OverLimit {
        needed: usize,
        limit: usize,
    },
    /// The bytes that would be newly taken, and those that the system can spare.
    NoRoom {
        needed: usize,
        room: usize,
    },
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cancelled => f.write_str("the call was cancelled"),
            Self::TimedOut(timeout) => write!(f, "the call timed out after {timeout:?}"),
            Self::Busy => f.write_str("the model is busy, and a signal's handler cannot wait for it"),
            Self::OverLimit { needed, limit } => {
                write!(f, "the model needs at least {needed} bytes, which is over its memory limit of {limit}")
            }
            Self::NoRoom { needed, room } => {
                write!(f, "the model needs at least {needed} more bytes of memory, and the system can spare {room}")
            }
        }
    }
}

impl std::error::Error for Refusal {}
