//! A borrowed value that a thread can reach for as long as a closure runs.

use std::cell::Cell;
use std::ptr;
use std::thread::LocalKey;

/// For a `thread_local!`. It needs no destructor, so it also works while its thread ends.
pub(crate) struct Scoped<T>(Cell<*const T>);

impl<T> Scoped<T> {
    pub const fn new() -> Self {
        Self(Cell::new(ptr::null()))
    }

    /// Runs `work` with `value` in the place of whatever was there.
    #[inline]
    pub fn set<R>(key: &'static LocalKey<Self>, value: Option<&T>, work: impl FnOnce() -> R) -> R {
        struct Restore<'a, T>(&'a Cell<*const T>, *const T);

        impl<T> Drop for Restore<'_, T> {
            fn drop(&mut self) {
                self.0.set(self.1);
            }
        }

        key.with(|Self(place)| {
            let _restore = Restore(place, place.replace(value.map_or(ptr::null(), ptr::from_ref)));
            work()
        })
    }

    #[inline]
    pub fn get<R>(key: &'static LocalKey<Self>, read: impl FnOnce(Option<&T>) -> R) -> R {
        // SAFETY: the pointer is null, or was put there by a `set` further up this thread's stack, which borrows it.
        read(unsafe { key.with(|Self(place)| place.get()).as_ref() })
    }
}
