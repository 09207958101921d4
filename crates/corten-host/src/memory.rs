//! Refuses memory before it is taken. A system that overcommits would grant it, and kill the process later.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::scoped::Scoped;
use crate::{Refusal, room};

/// A call may take this much without asking the system, which costs as much as writing a megabyte.
const UNASKED: usize = 32 << 20;

/// What the calls that are past `UNASKED` have taken between them. The system does not count it until it is written.
static PROMISED: AtomicUsize = AtomicUsize::new(0);
/// The most room that any of those calls found.
static SHARED_ROOM: AtomicUsize = AtomicUsize::new(0);

/// The calls of a forked child's other threads are gone.
#[cfg(unix)]
pub(crate) fn forget_promises() {
    PROMISED.store(0, Relaxed);
}

/// One model's limit, and the bytes that [`Claim`]s hold against it.
#[derive(Debug)]
pub struct Budget {
    limit: usize,
    held: AtomicUsize,
}

impl Budget {
    /// With or without a limit, a call takes no more than the system can spare.
    pub fn new(limit: Option<usize>) -> Arc<Self> {
        Arc::new(Self { limit: limit.unwrap_or(usize::MAX), held: AtomicUsize::new(0) })
    }

    /// Runs one call, whose allocations on this thread count against this budget.
    #[inline]
    pub fn during<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        let [passing, fresh, promised] = Default::default();
        Scoped::set(&LEDGER, Some(&Ledger { budget: self, passing, fresh, promised, room: Cell::new(None) }), work)
    }

    fn allow(&self, beside: usize) -> Result<(), Refusal> {
        let (needed, limit) = (self.held.load(Relaxed).saturating_add(beside), self.limit);
        if needed <= limit { Ok(()) } else { Err(Refusal::OverLimit { needed, limit }) }
    }
}

/// One call's account.
struct Ledger {
    budget: *const Arc<Budget>,
    /// The bytes of the tensors that the call has made and not freed. Its results stop counting when it ends.
    passing: Cell<usize>,
    /// Those, and what it has added to claims.
    fresh: Cell<usize>,
    /// Its part of `PROMISED`.
    promised: Cell<usize>,
    /// What `fresh` may reach, once the system has been asked.
    room: Cell<Option<usize>>,
}

thread_local!(static LEDGER: Scoped<Ledger> = const { Scoped::new() });

fn subtract(total: &AtomicUsize, bytes: usize) {
    _ = total.fetch_update(Relaxed, Relaxed, |total| Some(total.saturating_sub(bytes)));
}

impl Ledger {
    fn budget(&self) -> &Arc<Budget> {
        // SAFETY: `during` borrows the budget for as long as the ledger lasts.
        unsafe { &*self.budget }
    }

    fn take(&self, bytes: usize) -> Result<(), Refusal> {
        self.budget().allow(self.passing.get().saturating_add(bytes))?;
        let fresh = self.fresh.get().saturating_add(bytes);
        if fresh > UNASKED {
            self.promise(fresh)?;
        }
        self.fresh.set(fresh);
        Ok(())
    }

    #[cold]
    fn promise(&self, fresh: usize) -> Result<(), Refusal> {
        // An eighth is left for what is not counted, and for the rest of the machine.
        let ask = || room::available().map_or(isize::MAX as usize, |bytes| bytes - bytes / 8) + self.fresh.get();
        let room = self.room.get().unwrap_or_else(ask);
        self.room.set(Some(room));
        if fresh > room {
            return Err(Refusal::NoRoom { needed: fresh, room });
        }
        subtract(&PROMISED, self.promised.replace(fresh));
        let others = PROMISED.fetch_add(fresh, Relaxed);
        if others == 0 {
            SHARED_ROOM.store(room, Relaxed);
        }
        let room = SHARED_ROOM.fetch_max(room, Relaxed).max(room).saturating_sub(others);
        if fresh > room {
            subtract(&PROMISED, self.promised.take());
            return Err(Refusal::NoRoom { needed: fresh, room });
        }
        Ok(())
    }

    fn give_back(&self, bytes: usize) {
        self.fresh.set(self.fresh.get().saturating_sub(bytes));
        if self.promised.get() > self.fresh.get() {
            subtract(&PROMISED, self.promised.replace(self.fresh.get()) - self.fresh.get());
        }
    }
}

impl Drop for Ledger {
    #[inline]
    fn drop(&mut self) {
        self.give_back(usize::MAX);
    }
}

fn in_call(work: impl FnOnce(&Ledger) -> Result<(), Refusal>) -> Result<(), Refusal> {
    Scoped::get(&LEDGER, |ledger| ledger.map_or(Ok(()), work))
}

/// To be called before a tensor's bytes are allocated.
pub fn allocating(bytes: usize) -> Result<(), Refusal> {
    in_call(|ledger| ledger.take(bytes).map(|()| ledger.passing.set(ledger.passing.get() + bytes)))
}

/// To be called when they are freed.
pub fn freed(bytes: usize) {
    _ = in_call(|ledger| {
        ledger.passing.set(ledger.passing.get().saturating_sub(bytes));
        ledger.give_back(bytes);
        Ok(())
    });
}

/// Fails unless there is room for so many bytes. It is for a collection, which would abort if there were not.
pub fn afford(bytes: usize) -> Result<(), Refusal> {
    in_call(|ledger| ledger.take(bytes).map(|()| ledger.give_back(bytes)))
}

/// Memory that a model keeps from call to call. It counts until the claim is dropped.
#[derive(Debug)]
pub struct Claim {
    budget: Option<Arc<Budget>>,
    bytes: AtomicUsize,
}

impl Claim {
    /// For the model whose call this is.
    pub fn new(bytes: usize) -> Result<Self, Refusal> {
        let budget = Scoped::get(&LEDGER, |ledger| ledger.map(|ledger| ledger.budget().clone()));
        let claim = Self { budget, bytes: AtomicUsize::new(0) };
        claim.add(bytes).map(|()| claim)
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn add(&self, bytes: usize) -> Result<(), Refusal> {
        let Some(budget) = &self.budget else { return Ok(()) };
        // Two calls that claim at once must not both get the last of the budget.
        let more = |held: usize| held.checked_add(bytes).filter(|&needed| needed <= budget.limit);
        let over = |held: usize| Refusal::OverLimit { needed: held.saturating_add(bytes), limit: budget.limit };
        in_call(|ledger| ledger.take(bytes))?;
        budget.held.fetch_update(Relaxed, Relaxed, more).map_err(over)?;
        self.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(budget) = &self.budget {
            subtract(&budget.held, self.bytes());
            Scoped::get(&LEDGER, |ledger| ledger.map(|ledger| ledger.give_back(self.bytes())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_outlast_a_call_and_its_tensors_do_not() {
        let budget = Budget::new(Some(100));
        let claim = budget.during(|| {
            allocating(70).unwrap();
            assert_eq!(Claim::new(40).unwrap_err(), Refusal::OverLimit { needed: 110, limit: 100 });
            freed(20);
            Claim::new(40).unwrap()
        });
        assert_eq!(
            budget.during(|| [afford(60), afford(60), afford(61)].map(|outcome| outcome.is_ok())),
            [true, true, false]
        );
        drop(claim);
        assert_eq!((budget.during(|| allocating(100)), allocating(usize::MAX)), (Ok(()), Ok(())));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn two_calls_are_not_both_promised_most_of_the_memory() {
        let most = room::available().unwrap() / 8 * 5;
        let elsewhere = || std::thread::spawn(move || Budget::new(None).during(|| allocating(most))).join().unwrap();
        Budget::new(None).during(|| {
            allocating(most).unwrap();
            assert!(matches!(elsewhere(), Err(Refusal::NoRoom { .. })));
        });
        assert_eq!(elsewhere(), Ok(()));
    }
}
