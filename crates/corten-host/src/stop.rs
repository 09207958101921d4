//! Long work asks now and then whether it should stop.

use std::cell::Cell;

use crate::Refusal;
use crate::scoped::Scoped;

/// One [`tick`] in so many checks.
const TICKS: u8 = 64;

type Ask<'a> = dyn Fn() -> Option<Refusal> + 'a;

struct Watch {
    ask: *const Ask<'static>,
    /// Once there is one, it stands. So work that was cut short can never be taken for finished.
    verdict: Cell<Option<Refusal>>,
    ticks: Cell<u8>,
    outer: *const Watch,
}

thread_local! {
    static WATCH: Scoped<Watch> = const { Scoped::new() };
    static IS_ASIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, in which this thread's [`check`]s fail from the time that `ask` first gives a reason.
#[inline]
pub fn watched<T>(ask: &Ask, work: impl FnOnce() -> T) -> T {
    // SAFETY: only the lifetime is erased, and the watch is gone when this function returns.
    let ask = unsafe { std::mem::transmute::<*const Ask, *const Ask<'static>>(ask) };
    let outer = Scoped::get(&WATCH, |outer| outer.map_or(std::ptr::null(), std::ptr::from_ref));
    Scoped::set(&WATCH, Some(&Watch { ask, verdict: Cell::new(None), ticks: Cell::new(0), outer }), work)
}

impl Watch {
    fn verdict(&self) -> Option<Refusal> {
        // SAFETY: both are borrowed by calls of `watched` that have not returned.
        let (ask, outer) = unsafe { (&*self.ask, self.outer.as_ref()) };
        self.verdict.set(self.verdict.get().or_else(ask).or_else(|| outer?.verdict()));
        self.verdict.get()
    }
}

/// Fails if this thread's work should stop. It may read the clock.
#[inline]
pub fn check() -> Result<(), Refusal> {
    Scoped::get(&WATCH, |watch| watch?.verdict()).map_or(Ok(()), Err)
}

/// A [`check`] for loops whose rounds are too short to read the clock in each.
#[inline]
pub fn tick() -> Result<(), Refusal> {
    let is_due = |watch: &Watch| watch.ticks.replace((watch.ticks.get() + 1) % TICKS) == TICKS - 1;
    if Scoped::get(&WATCH, |watch| watch.is_some_and(is_due)) { check() } else { Ok(()) }
}

/// Fails if a [`check`] has. Whatever may have been cut short must pass this before it is used.
#[inline]
pub fn stopped() -> Result<(), Refusal> {
    Scoped::get(&WATCH, |watch| watch?.verdict.get()).map_or(Ok(()), Err)
}

/// For an `ask` that runs the host's own code, such as a signal's handler, which is no part of the watched work.
pub fn aside<T>(work: impl FnOnce() -> T) -> T {
    let (outer, result) = (IS_ASIDE.replace(true), Scoped::set(&WATCH, None, work));
    IS_ASIDE.set(outer);
    result
}

/// Fails in an [`aside`], which could be waiting for the very work that it has interrupted.
pub(crate) fn may_wait() -> Result<(), Refusal> {
    if IS_ASIDE.get() { Err(Refusal::Busy) } else { check() }
}

/// Whether anything could make this thread's work stop.
pub(crate) fn is_watched() -> bool {
    Scoped::get(&WATCH, |watch| watch.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_reaches_inner_work_and_stands() {
        let reason = Cell::new(None);
        watched(&|| reason.take(), || {
            watched(&|| None, || {
                reason.set(Some(Refusal::Cancelled));
                assert_eq!((stopped(), check(), stopped()), (Ok(()), Err(Refusal::Cancelled), Err(Refusal::Cancelled)));
            });
            assert!((0..TICKS).any(|_| tick().is_err()));
        });
        assert_eq!(check(), Ok(()));
    }
}
