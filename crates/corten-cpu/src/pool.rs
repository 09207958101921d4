//! The process's one thread pool.
//!
//! A step's tasks are dealt out in contiguous runs, so a thread tends to get the rows that it wrote in the step before.
//! Whoever finishes early steals from the far end of another's run. The caller works too, and never waits for a
//! worker that has not started, so a sleeping or descheduled one costs nothing.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

/// How long an idle worker spins before it sleeps: enough to bridge the gap between two calls in a loop.
const SPIN: Duration = Duration::from_micros(200);
/// A step of fewer cycles than this is done sooner than another core could join in.
const WORTH_SHARING: usize = 6_000;
const MOST_THREADS: usize = 1024;

/// The gate's fields: how many workers are inside, whether more may enter, the team's size and the job's number.
const INSIDE: u64 = (1 << 15) - 1;
const OPEN: u64 = 1 << 15;
const SIZE_SHIFT: u32 = 16;
const JOB_SHIFT: u32 = 32;

type Work<'a> = dyn Fn(&mut Tasks) + Sync + 'a;

/// One thread's share of a job, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Lane {
    /// The first task left in the low half, and the end in the high half.
    tasks: AtomicU64,
}

impl Lane {
    fn deal(&self, tasks: Range<usize>) {
        self.tasks.store(tasks.start as u64 | (tasks.end as u64) << 32, Relaxed);
    }

    fn take(&self, from_front: bool) -> Option<usize> {
        let shrink = |left: u64| {
            ((left as u32) < (left >> 32) as u32).then(|| if from_front { left + 1 } else { left - (1 << 32) })
        };
        let left = self.tasks.fetch_update(Relaxed, Relaxed, shrink).ok()?;
        Some(if from_front { left as u32 as usize } else { (left >> 32) as usize - 1 })
    }
}

#[repr(align(128))]
struct Door {
    gate: AtomicU64,
    work: UnsafeCell<Option<*const Work<'static>>>,
}

// SAFETY: `work` is written only by the holder of `Pool::workers` while the gate is shut and empty, and read only by
// workers inside the gate. What it points to is `Sync`.
unsafe impl Sync for Door {}

struct Pool {
    process: u32,
    door: Door,
    lanes: Box<[Lane]>,
    asleep: Box<[AtomicBool]>,
    panicked: AtomicBool,
    workers: Mutex<Vec<Thread>>,
}

impl Pool {
    /// A forked child has none of its parent's threads, so it makes a pool of its own.
    fn get() -> &'static Self {
        static CURRENT: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());
        let process = std::process::id();
        loop {
            let current = CURRENT.load(Acquire);
            // SAFETY: the pointer is null or a leaked box.
            if let Some(pool) = unsafe { current.as_ref() }.filter(|pool| pool.process == process) {
                return pool;
            }
            let fresh = Box::leak(Box::new(Self {
                process,
                door: Door { gate: AtomicU64::new(0), work: UnsafeCell::new(None) },
                lanes: (0..MOST_THREADS).map(|_| Lane::default()).collect(),
                asleep: (0..MOST_THREADS).map(|_| AtomicBool::new(false)).collect(),
                panicked: AtomicBool::new(false),
                workers: Mutex::default(),
            }));
            // If another thread got there first, the next turn finds its pool.
            let _ = CURRENT.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }

    fn serve(&self, worker: usize) -> ! {
        let mut served = 0;
        loop {
            let gate = self.enter(worker, served);
            served = gate >> JOB_SHIFT;
            // SAFETY: this worker is inside the gate, so the job's owner is waiting and its closure is alive.
            let work = unsafe { &*(*self.door.work.get()).expect("an open gate has work") };
            let mut tasks = Tasks::shared(&self.lanes[..team_size(gate)], worker);
            if catch_unwind(AssertUnwindSafe(|| work(&mut tasks))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.door.gate.fetch_sub(1, Release);
        }
    }

    /// Waits for a job that is not `served`, and joins it.
    fn enter(&self, worker: usize, served: u64) -> u64 {
        let invites = |gate: u64| gate & OPEN != 0 && gate >> JOB_SHIFT != served && worker < team_size(gate);
        let mut since = None;
        loop {
            for _ in 0..64 {
                if let Ok(gate) =
                    self.door.gate.fetch_update(Acquire, Relaxed, |gate| invites(gate).then_some(gate + 1))
                {
                    return gate;
                }
                std::hint::spin_loop();
            }
            if since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                self.asleep[worker].store(true, SeqCst);
                if !invites(self.door.gate.load(SeqCst)) {
                    thread::park();
                }
                self.asleep[worker].store(false, Relaxed);
                since = None;
            }
        }
    }
}

fn team_size(gate: u64) -> usize {
    usize::from((gate >> SIZE_SHIFT) as u16)
}

/// The threads that work on one run.
pub(crate) struct Team {
    pool: Option<(&'static Pool, MutexGuard<'static, Vec<Thread>>)>,
    size: usize,
}

impl Team {
    /// Up to `threads` threads. While another run has the pool, the caller works alone: the cores are busy anyway.
    pub fn gather(threads: usize) -> Self {
        let pool = (threads > 1).then(Pool::get).and_then(|pool| Some((pool, pool.workers.try_lock()?)));
        let Some((pool, mut workers)) = pool else { return Self { pool: None, size: 1 } };
        while workers.len() + 1 < threads.min(MOST_THREADS) {
            let worker = workers.len() + 1;
            let Ok(handle) = thread::Builder::new().name(format!("corten-{worker}")).spawn(move || pool.serve(worker))
            else {
                break;
            };
            workers.push(handle.thread().clone());
        }
        Self { size: threads.min(workers.len() + 1), pool: Some((pool, workers)) }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Has `work` called on some of the team's threads, which between them draw each of `0..count` once.
    /// `cycles` is a rough cost of the whole.
    pub fn share(&self, count: usize, cycles: usize, work: &Work) {
        let size = self.size.min(count).min(1 + cycles / WORTH_SHARING);
        let Some((pool, workers)) = self.pool.as_ref().filter(|_| size > 1 && u32::try_from(count).is_ok()) else {
            return work(&mut Tasks { worker: 0, alone: 0..count, lanes: &[], victim: 0 });
        };
        let (lanes, gate) = (&pool.lanes[..size], &pool.door.gate);
        for (worker, lane) in lanes.iter().enumerate() {
            lane.deal((count * worker).div_ceil(size)..(count * (worker + 1)).div_ceil(size));
        }
        // SAFETY: the gate is shut and empty, and this team holds the pool. The lifetime is erased, but this function
        // does not return or unwind until the gate is shut and empty again.
        unsafe { *pool.door.work.get() = Some(std::mem::transmute::<*const Work, *const Work<'static>>(work)) };
        let job = (gate.load(Relaxed) >> JOB_SHIFT) + 1;
        gate.store(job << JOB_SHIFT | (size as u64) << SIZE_SHIFT | OPEN, SeqCst);
        for (asleep, thread) in pool.asleep[1..size].iter().zip(workers.iter()) {
            if asleep.load(SeqCst) && asleep.swap(false, Relaxed) {
                thread.unpark();
            }
        }

        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut Tasks::shared(lanes, 0))));
        gate.fetch_and(!OPEN, Relaxed);
        for spins in 0u64.. {
            match gate.load(Acquire) & INSIDE {
                0 => break,
                _ if spins < 2_000 => std::hint::spin_loop(),
                _ => thread::yield_now(),
            }
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!(pool.panicked.load(Relaxed) && pool.panicked.swap(false, Relaxed)), "a worker panicked");
    }
}

/// The tasks that one thread draws.
pub(crate) struct Tasks<'a> {
    /// Below the team's size, and different for each thread.
    pub worker: usize,
    alone: Range<usize>,
    lanes: &'a [Lane],
    /// How many lanes, counting on from its own, this thread has emptied.
    victim: usize,
}

impl<'a> Tasks<'a> {
    fn shared(lanes: &'a [Lane], worker: usize) -> Self {
        Self { worker, alone: 0..0, lanes, victim: 0 }
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.victim < self.lanes.len() {
            let lane = &self.lanes[(self.worker + self.victim) % self.lanes.len()];
            if let Some(task) = lane.take(self.victim == 0) {
                return Some(task);
            }
            self.victim += 1;
        }
        self.alone.next()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn every_task_runs_once_while_callers_compete() {
        thread::scope(|scope| {
            for threads in [2, 3, 5] {
                scope.spawn(move || {
                    for count in 0..200 {
                        let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                        Team::gather(threads).share(count, usize::MAX, &|tasks| {
                            assert!(tasks.worker < threads);
                            tasks.for_each(|task| _ = runs[task].fetch_add(1, Relaxed));
                        });
                        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
                    }
                });
            }
        });
    }
}
