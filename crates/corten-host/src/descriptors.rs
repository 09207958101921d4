//! A model may have more files than a process may keep open, and the host needs descriptors too.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static HELD: AtomicUsize = AtomicUsize::new(0);

/// Leave to keep one file open. Corten takes at most a quarter of the process's limit.
pub struct Descriptor(());

impl Descriptor {
    pub fn reserve() -> Option<Self> {
        let most = limit() / 4;
        HELD.fetch_update(Relaxed, Relaxed, |held| (held < most).then_some(held + 1)).ok().map(|_| Self(()))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

#[cfg(unix)]
fn limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call writes the limit and nothing else.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    limit.rlim_cur.try_into().unwrap_or(usize::MAX)
}

#[cfg(not(unix))]
fn limit() -> usize {
    usize::MAX
}
