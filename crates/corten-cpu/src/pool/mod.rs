//! The process's one thread pool.
//!
//! A step's tasks are dealt out in contiguous runs, so a thread tends to get the rows that it wrote in the step before.
//! In a long step, whoever finishes early steals from the far end of another's run. The caller works too, and takes
//! over the run of a worker that has not started, so a sleeping or descheduled one costs nothing.
//!
//! Passing a cache line between cores can take a quarter of a microsecond, so each worker has a single line through
//! which it gets its tasks and reports back.

mod tasks;
mod team;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use corten_host::{Lock, Refusal};

use self::tasks::{Lane, Pace, Tasks};
pub(crate) use self::team::Team;
use crate::cores;
use crate::ptr::Ptr;

/// How long an idle worker spins before it sleeps: enough to bridge the gap between two calls in a loop.
const SPIN: Duration = Duration::from_micros(200);
const MOST_THREADS: usize = 1024;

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
            let fresh = Box::into_raw(Box::new(Self {
                generation,
                lanes: (0..MOST_THREADS).map(|_| Lane::default()).collect(),
                asleep: (0..MOST_THREADS).map(|_| AtomicBool::new(false)).collect(),
                caller_core: AtomicUsize::new(usize::MAX),
                panicked: AtomicBool::new(false),
                is_stopped: AtomicBool::new(false),
                workers: Lock::default(),
            }));
            // If another thread got there first, the next turn finds its pool.
            if CURRENT.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: the box was just made, and no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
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
