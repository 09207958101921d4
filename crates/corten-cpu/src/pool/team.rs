//! The caller's side of the pool.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, Thread};

use super::tasks::{Job, Lane, Pace, Tasks, Work};
use super::{MOST_THREADS, Pool};
use crate::cores;

/// A step of fewer cycles than this is done sooner than another core could join in.
const WORTH_SHARING: usize = 6_000;
/// In a run of fewer cycles than this, looking for tasks to steal loses more than it evens out.
const WORTH_STEALING: usize = 100_000;
/// In a longer step, a thread asks after about so many cycles whether the call should stop.
const BETWEEN_CHECKS: usize = 10_000_000;

/// The threads that work on one run.
pub(crate) struct Team {
    pool: Option<(&'static Pool, MutexGuard<'static, Vec<Thread>>)>,
    size: usize,
    may_stop: bool,
    /// Two threads must not deal tasks at once.
    one_caller: PhantomData<*const ()>,
}

impl Team {
    /// Up to `threads` threads. While another run has the pool, the caller works alone: the cores are busy anyway.
    pub fn gather(threads: usize) -> Self {
        let pool = (threads > 1).then(Pool::get).and_then(|pool| Some((pool, pool.workers.try_lock()?)));
        let Some((pool, mut workers)) = pool else {
            return Self { pool: None, size: 1, may_stop: false, one_caller: PhantomData };
        };
        while workers.len() + 1 < threads.min(MOST_THREADS) {
            let worker = workers.len() + 1;
            pool.caller_core.store(cores::current(), Relaxed);
            let Ok(thread) = corten_host::spawn(format!("corten-{worker}"), move || pool.serve(worker)) else { break };
            workers.push(thread);
        }
        Self {
            size: threads.min(workers.len() + 1),
            pool: Some((pool, workers)),
            may_stop: false,
            one_caller: PhantomData,
        }
    }

    /// A team that leaves tasks undone once the call is [stopped](corten_host::stopped).
    pub fn for_run(threads: usize) -> Self {
        Self { may_stop: true, ..Self::gather(threads) }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Has `work` called on some of the team's threads, which between them draw each of `0..count` once.
    /// `cycles` is a rough cost of the whole.
    pub fn share(&self, count: usize, cycles: usize, work: &Work) {
        let threads = self.size.min(count).min(1 + cycles / WORTH_SHARING);
        let checks_every = match self.may_stop && cycles > BETWEEN_CHECKS {
            true => (count / (cycles / BETWEEN_CHECKS)).clamp(1, Lane::MOST_TASKS) as u32,
            false => Pace::NEVER,
        };
        let Some((pool, workers)) = self.pool.as_ref().filter(|_| threads > 1 && count <= Lane::MOST_TASKS) else {
            return work(&mut Tasks::new(&[], 0, 0..count, Pace { steals: false, checks_every }));
        };
        let (lanes, steals) = (&pool.lanes[..threads], cycles / threads >= WORTH_STEALING);
        let run = |worker: usize| (count * worker).div_ceil(threads)..(count * (worker + 1)).div_ceil(threads);
        // SAFETY: only the lifetime is erased, and this function neither returns nor unwinds while a lane is busy.
        let erased = unsafe { std::mem::transmute::<*const Work, *const Work<'static>>(work) };
        let job = Job { work: erased, threads, pace: Pace { steals, checks_every } };
        for (worker, lane) in lanes.iter().enumerate().skip(usize::from(!steals)) {
            // SAFETY: this team holds the pool, and the last job left every lane empty and not busy.
            unsafe { *lane.job.get() = Some(job) };
            lane.state.store(Lane::holding(run(worker)), Release);
        }
        for (asleep, thread) in pool.asleep[1..threads].iter().zip(workers.iter()) {
            if asleep.load(Relaxed) && asleep.swap(false, Relaxed) {
                pool.caller_core.store(cores::current(), Relaxed);
                thread.unpark();
            }
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut Tasks::new(lanes, 0, run(0), job.pace))));
        // Only this thread can learn that the call should stop, so it goes on asking while it waits.
        let pass_on = || {
            if self.may_stop && corten_host::check().is_err() {
                pool.is_stopped.store(true, Relaxed);
            }
        };
        lanes.iter().for_each(|lane| close(lane, pass_on));
        if pool.is_stopped.load(Relaxed) {
            pool.is_stopped.store(false, Relaxed);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!(pool.panicked.load(Relaxed) && pool.panicked.swap(false, Relaxed)), "a worker panicked");
    }
}

/// Waits for a lane's worker to leave, and withdraws any tasks that it might still join for.
fn close(lane: &Lane, meanwhile: impl Fn()) {
    for spins in 0u64.. {
        match lane.state.load(Acquire) {
            state if state & Lane::BUSY != 0 && spins < 2_000 => std::hint::spin_loop(),
            state if state & Lane::BUSY != 0 => {
                meanwhile();
                thread::yield_now();
            }
            state
                if Lane::left(state).is_empty() || lane.state.compare_exchange(state, 0, Acquire, Relaxed).is_ok() =>
            {
                return;
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicUsize};
    use std::time::Duration;

    use corten_host::Refusal;

    use super::*;

    #[test]
    fn every_task_runs_once_while_callers_compete() {
        thread::scope(|scope| {
            for threads in [2, 3, 5] {
                scope.spawn(move || {
                    for count in 0..200 {
                        let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                        Team::gather(threads).share(
                            count,
                            if count % 2 == 0 { usize::MAX } else { WORTH_STEALING },
                            &|tasks| {
                                assert!(tasks.worker < threads);
                                tasks.for_each(|task| _ = runs[task].fetch_add(1, Relaxed));
                            },
                        );
                        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
                    }
                });
            }
        });
    }

    /// A team that has the pool, for which other tests compete.
    fn pair() -> Team {
        std::iter::repeat_with(|| Team::for_run(2)).find(|team| team.size() == 2).unwrap()
    }

    /// Has a worker do `work`, and the caller wait for it.
    fn on_a_worker(work: impl Fn() + Sync) {
        let has_begun = AtomicBool::new(false);
        while !has_begun.load(Relaxed) {
            pair().share(2, usize::MAX, &|tasks| match tasks.worker {
                0 => thread::sleep(Duration::from_millis(1)),
                _ => {
                    has_begun.store(true, Relaxed);
                    work();
                }
            });
        }
    }

    #[test]
    fn a_workers_panic_reaches_the_caller_and_the_pool_goes_on() {
        assert!(catch_unwind(|| on_a_worker(|| panic!("a planted fault"))).is_err());
        on_a_worker(|| assert_eq!(corten_host::check(), Ok(())));
    }

    #[test]
    fn a_stop_reaches_a_worker_that_the_caller_is_waiting_for() {
        let cancel = corten_host::Cancel::new();
        let work = || {
            cancel.cancel();
            while corten_host::check().is_ok() {}
        };
        cancel.during(|| {
            on_a_worker(work);
            assert_eq!(corten_host::stopped(), Err(Refusal::Cancelled));
        });
    }
}
