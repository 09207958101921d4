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

/// Has `exit` in a forked child flush the streams, and skip the handlers that are registered so far and all libraries'
/// destructors. The C library offers no way to skip only some.
pub fn skip_exit_handlers_in_children() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::{c_int, c_void};
        use std::ptr;

        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }

        extern "C" fn leave(status: c_int, parent: *mut c_void) {
            if !Process(parent.addr() as u32).is_current() {
                // SAFETY: null stands for all streams, and the process is ending anyway.
                unsafe {
                    libc::fflush(ptr::null_mut());
                    libc::_exit(status);
                }
            }
        }

        // SAFETY: zeros are valid facts, and the library that holds the handler is kept from being unloaded.
        unsafe {
            let mut facts: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(leave as *const c_void, &mut facts) != 0 {
                libc::dlopen(facts.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
            }
            on_exit(leave, ptr::without_provenance_mut(Process::current().0 as usize));
        }
    }
}
