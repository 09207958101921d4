//! The calling thread's memory limit and its reasons to stop. Without the feature `host`, there are neither.

#[cfg(feature = "host")]
pub(crate) use corten_host::{afford, allocating, check, freed, guards, stopped, tick};

#[cfg(not(feature = "host"))]
pub(crate) use self::unlimited::*;

#[cfg(feature = "host")]
impl From<corten_host::Refusal> for crate::Error {
    fn from(refusal: corten_host::Refusal) -> Self {
        use corten_host::Refusal;

        use crate::ErrorKind;

        let kind = match refusal {
            Refusal::Cancelled => ErrorKind::Cancelled,
            Refusal::TimedOut(_) => ErrorKind::TimedOut,
            Refusal::Busy => ErrorKind::Input,
            Refusal::OverLimit { .. } | Refusal::NoRoom { .. } => ErrorKind::Memory,
        };
        Self::new(kind, alloc::format!("{refusal}"))
    }
}

#[cfg(not(feature = "host"))]
mod unlimited {
    pub use self::{afford as allocating, check as stopped, check as tick};

    pub fn afford(_bytes: usize) -> crate::Result<()> {
        Ok(())
    }

    pub fn check() -> crate::Result<()> {
        Ok(())
    }

    pub fn freed(_bytes: usize) {}

    pub mod guards {
        pub use self::allow as forbid;

        pub fn allow(_start: *const u8, _len: usize) {}
    }
}

/// Calls `work` on each of `0..count`, unless the call is stopped first.
pub(crate) fn each(count: usize, mut work: impl FnMut(usize)) -> crate::Result<()> {
    const RUN: usize = 64;
    for start in (0..count).step_by(RUN) {
        (start..count.min(start + RUN)).for_each(&mut work);
        tick()?;
    }
    Ok(())
}
