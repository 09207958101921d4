//! Keeps a forked child away from its parent's drivers. Their threads are missing there, so any call may hang.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use corten_ir::{Result, ensure};

#[derive(Clone, Copy)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(corten_host::generation())
    }

    fn is_current(self) -> bool {
        self.0 == corten_host::generation()
    }

    pub fn ensure_current(self) -> Result<()> {
        let is_own = self.is_current();
        ensure!(is_own, Backend, "a GPU cannot be used in a process forked from one that has used it: spawn instead");
        Ok(())
    }
}

/// Something of a driver's, which only the process that made it drops.
pub struct Local<T> {
    pub process: Process,
    value: ManuallyDrop<T>,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self { process: Process::current(), value: ManuallyDrop::new(value) }
    }
}

impl<T> Deref for Local<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Local<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// What starting a driver gave.
pub struct Started<T> {
    /// Set first, since a child may be forked while the driver starts.
    process: OnceLock<Process>,
    outcome: OnceLock<Result<T>>,
}

impl<T> Started<T> {
    pub const fn new() -> Self {
        Self { process: OnceLock::new(), outcome: OnceLock::new() }
    }

    pub fn get(&self, start: impl FnOnce() -> Result<T>) -> Result<&T> {
        if !matches!(self.outcome.get(), Some(Err(_))) {
            self.process.get_or_init(Process::current).ensure_current()?;
        }
        self.outcome.get_or_init(start).as_ref().map_err(Clone::clone)
    }
}
