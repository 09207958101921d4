//! The process's one thread pool.
//!
//! A step's tasks are dealt out in contiguous runs, so a thread tends to get the rows that it wrote in the step before.
//! In a long step, whoever finishes early steals from the far end of another's run. The caller works too, and takes
//! over the run of a worker that has not started, so a sleeping or descheduled one costs nothing.
//!
//! Passing a cache line between cores can take a quarter of a microsecond, so each worker has a single line through
//! which it gets its tasks and reports back.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use corten_host::{Lock, Refusal};

use crate::cores;
use crate::ptr::Ptr;

/// How long an idle worker spins before it sleeps: enough to bridge the gap between two calls in a loop.
const SPIN: Duration = Duration::from_micros(200);
/// A step of fewer cycles than this is done sooner than another core could join in.
const WORTH_SHARING: usize = 6_000;
/// In a run of fewer cycles than this, looking for tasks to steal loses more than it evens out.
const WORTH_STEALING: usize = 100_000;
/// In a longer step, a thread asks after about so many cycles whether the call should stop.
const BETWEEN_CHECKS: usize = 10_000_000;
const MOST_THREADS: usize = 1024;

type Work<'a> = dyn Fn(&mut Tasks) + Sync + 'a;

#[derive(Clone, Copy)]
struct Job {
    work: *const Work<'static>,
    threads: usize,
    pace: Pace,
}

/// How a thread goes through its tasks.
#[derive(Clone, Copy)]
struct Pace {
    steals: bool,
    /// After how many it checks whether the call should stop.
    checks_every: u32,
}

impl Pace {
    const NEVER: u32 = u32::MAX;
}

/// One thread's share of a job.
#[derive(Default)]
#[repr(align(128))]
struct Lane {
    /// The first task left in the low half, then the end, then [`Lane::BUSY`].
    state: AtomicU64,
    job: UnsafeCell<Option<Job>>,
}

// SAFETY: `job` is written only by the holder of `Pool::workers` while the lane is empty and not busy, and read only
// by the lane's worker while it is busy. What it points to is `Sync`.
unsafe impl Sync for Lane {}

impl Lane {
    /// The lane's worker has joined the job and not yet left it.
    const BUSY: u64 = 1 << 63;
    const MOST_TASKS: usize = (1 << 31) - 1;

    fn left(state: u64) -> Range<usize> {
        state as u32 as usize..(state >> 32) as usize & Self::MOST_TASKS
    }

    fn holding(tasks: Range<usize>) -> u64 {
        tasks.start as u64 | (tasks.end as u64) << 32
    }

    fn take(&self, from_front: bool) -> Option<usize> {
        let shrink =
            |state| (!Self::left(state).is_empty()).then(|| if from_front { state + 1 } else { state - (1 << 32) });
        let left = Self::left(self.state.fetch_update(Acquire, Acquire, shrink).ok()?);
        Some(if from_front { left.start } else { left.end - 1 })
    }
}

struct Pool {
    generation: u32,
    lanes: Box<[Lane]>,
    asleep: Box<[AtomicBool]>,
    /// Where the caller was when it last woke a worker.
    caller_core: AtomicUsize,
    panicked: AtomicBool,
    /// Tells the workers that the call of the job in hand has been stopped.
    is_stopped: AtomicBool,
    workers: Lock<Vec<Thread>>,
}

impl Pool {
    /// A forked child has none of its parent's threads, so it makes a pool of its own.
    fn get() -> &'static Self {
        static CURRENT: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());
        let generation = corten_host::generation();
        loop {
            let current = CURRENT.load(Acquire);
            // SAFETY: the pointer is null or a leaked box.
            if let Some(pool) = unsafe { current.as_ref() }.filter(|pool| pool.generation == generation) {
                return pool;
            }
            #[cfg(windows)]
            stay_loaded();
            let fresh = Box::leak(Box::new(Self {
                generation,
                lanes: (0..MOST_THREADS).map(|_| Lane::default()).collect(),
                asleep: (0..MOST_THREADS).map(|_| AtomicBool::new(false)).collect(),
                caller_core: AtomicUsize::new(usize::MAX),
                panicked: AtomicBool::new(false),
                is_stopped: AtomicBool::new(false),
                workers: Lock::default(),
            }));
            // If another thread got there first, the next turn finds its pool.
            let _ = CURRENT.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }

    fn serve(&self, worker: usize) -> ! {
        let lane = &self.lanes[worker];
        let is_stopped = || self.is_stopped.load(Relaxed).then_some(Refusal::Cancelled);
        cores::leave(self.caller_core.load(Relaxed));
        loop {
            let own = self.join(worker);
            // SAFETY: the lane is busy, so the job's owner is waiting and its closure is alive.
            let (job, work) = unsafe { (*lane.job.get()).map(|job| (job, &*job.work)).expect("tasks come with a job") };
            // The closure's captures lie around it on the caller's stack. Asked for together, they arrive together.
            let captures = Ptr::new(job.work.cast::<u8>().cast_mut(), 0);
            (-4..12).for_each(|line| captures.offset(64 * line).prefetch());
            let mut tasks = Tasks::new(&self.lanes[..job.threads], worker, own, job.pace);
            let run = || match job.pace.checks_every {
                Pace::NEVER => work(&mut tasks),
                _ => corten_host::watched(&is_stopped, || work(&mut tasks)),
            };
            if catch_unwind(AssertUnwindSafe(run)).is_err() {
                self.panicked.store(true, Relaxed);
            }
            // Tasks that `work` declined to draw go with the flag.
            lane.state.store(0, Release);
        }
    }

    /// Waits until the worker's lane has tasks, marks it busy, and returns the tasks that it then had.
    fn join(&self, worker: usize) -> Range<usize> {
        let (state, mut since) = (&self.lanes[worker].state, None);
        let claim = |state: u64| (!Lane::left(state).is_empty()).then_some(state | Lane::BUSY);
        loop {
            for _ in 0..64 {
                if let Ok(state) = state.fetch_update(Acquire, Relaxed, claim) {
                    return Lane::left(state);
                }
                std::hint::spin_loop();
            }
            if since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                // A caller that just misses this flag does that one step without the worker, and wakes it for the next.
                self.asleep[worker].store(true, Relaxed);
                thread::park();
                cores::leave(self.caller_core.load(Relaxed));
                since = None;
            }
        }
    }
}

/// Workers wait inside this library, so `FreeLibrary` must not unmap it. Elsewhere the linker or loader sees to that.
#[cfg(windows)]
fn stay_loaded() {
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetModuleHandleExW(flags: u32, address: *const u16, module: *mut *mut std::ffi::c_void) -> i32;
    }
    const PIN: u32 = 1;
    const FROM_ADDRESS: u32 = 4;
    // SAFETY: with these flags the address, which lies in this library, is not read; the handle has room.
    unsafe {
        GetModuleHandleExW(PIN | FROM_ADDRESS, (stay_loaded as fn() as *const ()).cast(), &mut std::ptr::null_mut())
    };
}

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

/// The tasks that one thread draws.
pub(crate) struct Tasks<'a> {
    /// Below the team's size, and different for each thread.
    pub worker: usize,
    /// The last task of the run that this thread was dealt.
    pub last_dealt: usize,
    /// Tasks that no other thread will take.
    private: Range<usize>,
    lanes: &'a [Lane],
    pace: Pace,
    until_check: u32,
    /// How many lanes, counting on from its own, this thread is done with.
    visited: usize,
}

impl<'a> Tasks<'a> {
    fn new(lanes: &'a [Lane], worker: usize, dealt: Range<usize>, pace: Pace) -> Self {
        let Pace { steals, checks_every } = pace;
        let (last_dealt, private) = (dealt.end.saturating_sub(1), if steals { 0..0 } else { dealt });
        Self {
            worker,
            last_dealt,
            private,
            lanes: if steals || worker == 0 { lanes } else { &[] },
            pace,
            until_check: checks_every,
            visited: usize::from(!steals),
        }
    }

    #[cold]
    fn should_stop(&mut self) -> bool {
        let should_stop = self.pace.checks_every != Pace::NEVER && corten_host::check().is_err();
        self.until_check = if should_stop { 0 } else { self.pace.checks_every };
        should_stop
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        if self.until_check == 0 && self.should_stop() {
            return None;
        }
        self.until_check -= 1;
        while self.private.is_empty() && self.visited < self.lanes.len() {
            let lane = &self.lanes[(self.worker + self.visited) % self.lanes.len()];
            if !self.pace.steals {
                let unclaimed = |state: u64| (state & Lane::BUSY == 0 && state != 0).then_some(0);
                self.private = lane.state.fetch_update(Acquire, Acquire, unclaimed).map_or(0..0, Lane::left);
            } else if let Some(task) = lane.take(self.visited == 0) {
                return Some(task);
            }
            self.visited += 1;
        }
        self.private.next()
    }
}

#[cfg(test)]
mod tests {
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
