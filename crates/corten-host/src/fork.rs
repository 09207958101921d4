//! Locks that a forked child can take.
//!
//! A child has only the thread that forked, so an ordinary lock that another held stays held for ever. Making `fork`
//! wait for the locks would stall the host behind a long call, and deadlock with a driver that forks.

use std::mem;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use once_cell::race::OnceBox;

use crate::{Refusal, stop};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A number that is greater in a forked child than it has been in its parent.
#[inline]
pub fn generation() -> u32 {
    static IS_COUNTING: AtomicBool = AtomicBool::new(false);
    if !IS_COUNTING.load(Acquire) {
        // Threads that come here together each add a handler, which does no harm. A `Once` could be forked half way.
        #[cfg(unix)]
        // SAFETY: the handler only writes atomics.
        unsafe {
            libc::pthread_atfork(None, None, Some(forked));
        }
        IS_COUNTING.store(true, Release);
    }
    FORKS.load(Relaxed)
}

#[cfg(unix)]
extern "C" fn forked() {
    FORKS.fetch_add(1, Relaxed);
    crate::memory::forget_promises();
}

/// A mutex for what can be made again, such as a cache. A child inherits the content if the lock was free at the fork,
/// and else starts from the default. A panic does not poison it.
pub struct Lock<T: Default> {
    generation: u32,
    mutex: Mutex<T>,
    /// The lock that a child uses in this one's place.
    heir: OnceBox<Self>,
    is_inherited: AtomicBool,
}

impl<T: Default> Default for Lock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

fn if_free<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

impl<T: Default> Lock<T> {
    pub fn new(content: T) -> Self {
        Self { generation: generation(), mutex: Mutex::new(content), heir: OnceBox::new(), is_inherited: false.into() }
    }

    pub fn into_inner(self) -> T {
        mem::take(&mut self.lock())
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        if self.is_own() {
            return self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        }
        self.bequeath(self.heir().lock())
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        if self.is_own() { if_free(&self.mutex) } else { self.heir().try_lock().map(|guard| self.bequeath(guard)) }
    }

    /// For a lock that may be held for long. The wait ends if this thread's work should stop.
    pub fn wait(&self) -> Result<MutexGuard<'_, T>, Refusal> {
        let mut pause = Duration::from_micros(20);
        while stop::is_watched() {
            if let Some(guard) = self.try_lock() {
                return Ok(guard);
            }
            stop::may_wait()?;
            std::thread::sleep(pause);
            pause = Duration::from_millis(1).min(pause * 2);
        }
        Ok(self.lock())
    }

    #[inline]
    fn is_own(&self) -> bool {
        self.generation == FORKS.load(Relaxed)
    }

    #[cold]
    fn heir(&self) -> &Self {
        self.heir.get_or_init(Box::default)
    }

    #[cold]
    fn bequeath<'a>(&self, mut heirs: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        if !self.is_inherited.swap(true, Relaxed)
            && let Some(mut own) = if_free(&self.mutex)
        {
            *heirs = mem::take(&mut own);
        }
        heirs
    }
}

impl<T: Default> Drop for Lock<T> {
    fn drop(&mut self) {
        // A thread that the fork left behind may have been half way through a change.
        if !self.is_own() && if_free(&self.mutex).is_none() {
            mem::forget(mem::take(&mut self.mutex));
        }
    }
}

/// A value that a child must not lose. It is kept twice, and a fork finds at least one of the copies free, provided
/// that the threads which use it take turns.
pub struct Slot<T>([Lock<Option<T>>; 2]);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T: Clone> Slot<T> {
    pub fn get(&self) -> Option<T> {
        self.0.iter().find_map(|copy| copy.lock().clone())
    }

    pub fn set(&self, value: T) {
        self.0.iter().for_each(|copy| *copy.lock() = Some(value.clone()));
    }
}

/// As `LazyLock`, but no thread waits for another: each that finds it empty makes the value, and one is kept.
pub struct Lazy<T>(OnceBox<T>, fn() -> T);

impl<T> Lazy<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self(OnceBox::new(), make)
    }
}

impl<T> Deref for Lazy<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get_or_init(|| Box::new(self.1()))
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use crate::Cancel;

    fn holds_in_a_child(claim: impl FnOnce() -> bool) -> bool {
        let mut status = -1;
        // SAFETY: the child only allocates, takes this module's locks and exits. The alarm ends it if it hangs.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(600);
                    libc::_exit(i32::from(!claim()))
                }
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        status == 0
    }

    #[test]
    fn a_child_inherits_what_was_free_and_starts_the_rest_afresh() {
        let ([free, held], slot) = (<[Lock<u8>; 2]>::default(), Slot::default());
        (*free.lock(), *held.lock()) = (1, 2);
        slot.set(3);
        let _guards = (held.lock(), slot.0[0].lock());
        let all = || (*free.lock(), *held.lock(), slot.get());
        assert!(holds_in_a_child(|| {
            let inherited = all() == (1, 0, Some(3));
            *held.lock() = 4;
            inherited && holds_in_a_child(|| all() == (1, 4, Some(3)))
        }));
    }

    #[test]
    fn a_wait_can_time_out() {
        let (lock, timeout) = (Lock::<()>::default(), Duration::from_millis(2));
        let _held = lock.lock();
        assert_eq!(Cancel::after(timeout).during(|| lock.wait().err()), Some(Refusal::TimedOut(timeout)));
    }
}
