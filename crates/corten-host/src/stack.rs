//! The host's threads may have small stacks: 128 KiB with musl, and less in some servers.

/// How much stack some work may need.
#[derive(Clone, Copy)]
pub enum Depth {
    /// A planned call. With musl's default, it still runs in place. Debug builds have larger frames.
    Running = if cfg!(debug_assertions) { 256 << 10 } else { 96 << 10 },
    /// One more level of a recursion in planning.
    Level = 512 << 10,
    /// Parsing and planning.
    Planning = 1 << 20,
}

/// Only the pages that are used cost anything.
const SPARE_STACK: usize = 8 << 20;

/// Runs `work` on this thread: on its own stack if enough of that is left, and else on a new one.
#[inline]
pub fn with_stack<T>(depth: Depth, work: impl FnOnce() -> T) -> T {
    // Through `dyn`, the work's large frame can be inlined into neither this function's nor its caller's.
    let (mut work, mut result) = (Some(work), None);
    dispatch(depth as usize, &mut || result = work.take().map(|work| work()));
    result.expect("the work was called once")
}

#[inline(never)]
fn dispatch(needed: usize, work: &mut dyn FnMut()) {
    if left_on_main_stack() >= needed { work() } else { stacker::maybe_grow(needed, SPARE_STACK, work) }
}

/// For the main thread, glibc would parse `/proc/self/maps`, which takes longer than loading a small model.
#[cfg(target_os = "linux")]
fn left_on_main_stack() -> usize {
    static EXTENT: crate::Lazy<std::ops::Range<usize>> = crate::Lazy::new(|| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the first call writes the limit, and the second takes no pointer.
        let (_, top) = unsafe { (libc::getrlimit(libc::RLIMIT_STACK, &mut limit), libc::getauxval(libc::AT_EXECFN)) };
        // The program's name lies at the top of the main thread's stack.
        (top as usize).saturating_sub((limit.rlim_cur as usize).min(SPARE_STACK)) + libc::PATH_MAX as usize
            ..top as usize
    });
    let (extent, here) = (&*EXTENT, std::ptr::from_ref(&std::hint::black_box(0u8)).addr());
    if extent.contains(&here) { here - extent.start } else { 0 }
}

#[cfg(not(target_os = "linux"))]
fn left_on_main_stack() -> usize {
    0
}
