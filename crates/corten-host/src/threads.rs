//! Corten's own threads.

use std::io;
use std::thread::{Builder, Thread};

use crate::Floats;

/// Starts a thread that takes neither its creator's floating-point mode nor the signals that are meant for the host.
pub fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    let handle = Builder::new().name(name).spawn(|| {
        let _floats = Floats::standard();
        #[cfg(unix)]
        block_signals();
        work();
    })?;
    Ok(handle.thread().clone())
}

/// A host that later blocks a signal, to take it with `sigwait`, would otherwise be killed by it through this thread.
#[cfg(unix)]
fn block_signals() {
    use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGWINCH};
    // Faults must get through. So must `SIGPROF` and `SIGUSR2`, with which profilers and collectors reach each thread.
    // SAFETY: the set is made empty before it is used, and only this thread is changed.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in [SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGWINCH] {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}
