//! How a job's tasks reach the threads.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

pub(super) type Work<'a> = dyn Fn(&mut Tasks) + Sync + 'a;

#[derive(Clone, Copy)]
pub(super) struct Job {
    pub work: *const Work<'static>,
    pub threads: usize,
    pub pace: Pace,
}

/// How a thread goes through its tasks.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub steals: bool,
    /// After how many it checks whether the call should stop.
    pub checks_every: u32,
}

impl Pace {
    pub const NEVER: u32 = u32::MAX;
}

/// One thread's share of a job.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Lane {
    /// The first task left in the low half, then the end, then [`Lane::BUSY`].
    pub state: AtomicU64,
    pub job: UnsafeCell<Option<Job>>,
}

// SAFETY: `job` is written only by the holder of `Pool::workers` while the lane is empty and not busy, and read only
// by the lane's worker while it is busy. What it points to is `Sync`.
unsafe impl Sync for Lane {}

impl Lane {
    /// The lane's worker has joined the job and not yet left it.
    pub const BUSY: u64 = 1 << 63;
    pub const MOST_TASKS: usize = (1 << 31) - 1;

    pub fn left(state: u64) -> Range<usize> {
        state as u32 as usize..(state >> 32) as usize & Self::MOST_TASKS
    }

    pub fn holding(tasks: Range<usize>) -> u64 {
        tasks.start as u64 | (tasks.end as u64) << 32
    }

    fn take(&self, from_front: bool) -> Option<usize> {
        let shrink =
            |state| (!Self::left(state).is_empty()).then(|| if from_front { state + 1 } else { state - (1 << 32) });
        let left = Self::left(self.state.fetch_update(Acquire, Acquire, shrink).ok()?);
        Some(if from_front { left.start } else { left.end - 1 })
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
    pub(super) fn new(lanes: &'a [Lane], worker: usize, dealt: Range<usize>, pace: Pace) -> Self {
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
