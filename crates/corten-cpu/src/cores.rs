//! Keeps a worker off the core of the thread that woke it.
//!
//! In a virtual machine, Linux can take an idle core for a busy one, and wake a thread beside its waker. The two may
//! then share a core for seconds, at less than half their speed.

#[cfg(target_os = "linux")]
pub(crate) fn current() -> usize {
    // SAFETY: the call has no arguments. Its -1 for failure becomes a core that no thread is on.
    unsafe { libc::sched_getcpu() as usize }
}

/// Moves the calling thread elsewhere if it is on `core`, and leaves it as free to move as it was.
#[cfg(target_os = "linux")]
pub(crate) fn leave(core: usize) {
    if current() != core || core >= libc::CPU_SETSIZE as usize {
        return;
    }
    let size = size_of::<libc::cpu_set_t>();
    // SAFETY: zeros are an empty set, both sets have this size and room for `core`, and only this thread is changed.
    unsafe {
        let mut allowed: libc::cpu_set_t = std::mem::zeroed();
        if libc::sched_getaffinity(0, size, &mut allowed) == 0 {
            let mut others = allowed;
            libc::CPU_CLR(core, &mut others);
            // With no other core, the first call is refused and nothing changes.
            if libc::sched_setaffinity(0, size, &others) == 0 {
                libc::sched_setaffinity(0, size, &allowed);
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn current() -> usize {
    usize::MAX
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn leave(_core: usize) {}
