//! What norms and reductions share: a team of threads works along each row.

use corten_ir::Dim;

use crate::lang::{Val, index, repeat};

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub threads: usize,
    /// Threads that share a row.
    pub team: usize,
    /// Consecutive elements for each thread.
    pub lanes: usize,
}

/// Calls `visit` on each multiple of `step` below `end`: in straight code if there are at most `most`, else in a loop.
pub fn each_step(end: &Dim, step: usize, most: usize, visit: impl Fn(Val)) {
    match end.as_fixed().map(|end| end as usize).filter(|&end| end <= most * step) {
        Some(end) => (0..end).step_by(step).for_each(|start| visit(index(start))),
        None => repeat(0, end, step, visit),
    }
}
