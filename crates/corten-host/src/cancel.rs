//! The caller's way to stop work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::{Refusal, watched};

/// Stops loads and runs when it is asked to, or when its time is up. Clones stop the same calls.
#[derive(Clone, Debug, Default)]
pub struct Cancel {
    is_asked: Arc<AtomicBool>,
    timeout: Option<(Instant, Duration)>,
}

impl Cancel {
    pub fn new() -> Self {
        Self::default()
    }

    /// One that also times out, so long from now.
    pub fn after(timeout: Duration) -> Self {
        Self { timeout: Some((Instant::now(), timeout)), ..Self::default() }
    }

    /// Stops the calls that are under way, and all later ones. Any thread may ask, and so may a signal's handler.
    pub fn cancel(&self) {
        self.is_asked.store(true, Relaxed);
    }

    /// Runs `work`, and stops whatever that has Corten do on this thread.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let timed_out = || self.timeout.filter(|(start, timeout)| start.elapsed() >= *timeout);
        let asked = || self.is_asked.load(Relaxed).then_some(Refusal::Cancelled);
        watched(&|| asked().or_else(|| timed_out().map(|(_, timeout)| Refusal::TimedOut(timeout))), work)
    }
}
