//! Runs a batch [one entry at a time](crate::batching).

use corten_host::Lock;
use corten_ir::Result;

use super::call::{Boundary, Call};
use crate::pool::Team;

impl Call<'_> {
    /// Threads take whole entries, except for a last few that would leave most of them idle, which they share.
    ///
    /// # Safety
    /// Nothing else uses the outputs.
    pub(super) unsafe fn run_batch(&self, team: &Team, boundary: &mut Boundary) -> Result<()> {
        let (entries, threads, own_bytes) = (self.entries, team.size(), self.binding.room(1));
        let apart = if entries % threads * 2 > threads { entries } else { entries - entries % threads };
        let bytes = self.binding.room(threads).max(own_bytes.saturating_mul(threads.min(apart)));
        self.program.shared.with_arena(bytes, |arena| {
            let (failure, lent) = (Lock::default(), Lock::new(Some(&mut *boundary)));
            team.share(apart, usize::MAX, &|tasks| {
                let (alone, own) = (Team::for_run(1), arena.add(tasks.worker * own_bytes));
                let unmarked: &mut Boundary = &mut |_| {};
                let boundary = (tasks.worker == 0).then(|| lent.lock().take()).flatten().unwrap_or(unmarked);
                // SAFETY: each entry is drawn once, and each thread has its own part of the arena.
                if let Err(error) = tasks.try_for_each(|entry| unsafe { self.run(entry, &alone, own, boundary) }) {
                    *failure.lock() = Some(error);
                }
            });
            drop(lent);
            corten_host::stopped()?;
            failure.into_inner().map_or(Ok(()), Err)?;
            // SAFETY: no other entry is running.
            (apart..entries).try_for_each(|entry| unsafe { self.run(entry, team, arena, boundary) })
        })
    }
}
