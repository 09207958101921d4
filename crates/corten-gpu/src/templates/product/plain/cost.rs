//! How long a tiling is likely to take. The constants are fitted to timings on an H100, through OpenCL.

use super::Tiling;
use crate::lang::nvidia::WARP;
use crate::target::Target;
use crate::templates::product::{Product, Sizes, overlapped};

/// What one operand costs a warp in each round.
struct Traffic {
    instructions: f64,
    /// Cycles of the unit that loads and stores.
    accesses: f64,
    /// Registers that hold what was read from shared memory.
    held: usize,
}

impl Tiling {
    fn traffic(&self, task: &Product, side: usize) -> Traffic {
        let Self { patch, grid, unroll, lanes, .. } = *self;
        let (runs_deep, reads_deep) = (task.runs_deep[side], self.reads_deep(task, side));
        let width = if reads_deep { lanes } else { lanes.min(patch[side]) };
        let reads = (unroll * patch[side] / width) as f64;
        if self.buffers == 0 {
            let lines = match runs_deep {
                true => grid[side].min(WARP) + if side == self.larger() { 4 } else { 0 },
                false => WARP / (grid[0] * grid[1]),
            };
            return Traffic { instructions: 17.0 * reads, accesses: 1.2 * reads * lines.max(width) as f64, held: 0 };
        }
        let run = if runs_deep { self.depth() } else { self.tile(side) };
        let vector = lanes.min(run);
        let moves = (self.depth() * self.tile(side)).div_ceil(vector * self.threads()) as f64;
        // Turning a deep tile stores its elements one by one, to ever fewer banks.
        let storing = if runs_deep && !reads_deep { 1.3 * (self.depth() / lanes / 2).clamp(1, 16) as f64 } else { 3.0 };
        let loading = 1.2 * (WARP / run).max(1) as f64;
        Traffic {
            instructions: 4.8 * reads + 17.0 * moves,
            accesses: 0.3 * reads + moves * vector as f64 * (storing + loading),
            held: patch[side] * if reads_deep { lanes } else { 2 },
        }
    }

    pub(in crate::templates::product) fn cycles(&self, task: &Product, sizes: Sizes, target: &Target) -> f64 {
        let ([a, b], tile) = ([0, 1].map(|side| self.traffic(task, side)), [0, 1].map(|side| self.tile(side)));
        let (sums, warps) = (self.patch[0] * self.patch[1], self.threads().div_ceil(WARP));
        let blocks =
            (sizes.batch * sizes.rows.div_ceil(tile[0]) * sizes.columns.div_ceil(tile[1])).div_ceil(target.units);
        let registers = (sums + self.fetched() + a.held + b.held + 35).min(255);
        let resident =
            (2048 / (warps * registers)).min((227 << 10) / (4 * self.shared_len(task) + 1024)).min(64 / warps);

        let rounds = sizes.depth.div_ceil(self.depth()) as f64;
        let finishing = 35.0 + if self.slices > 1 { 2.8 * sums.max(self.slices) as f64 } else { 0.7 * sums as f64 };
        let per_warp =
            rounds * ((self.unroll * sums + self.buffers) as f64 + a.instructions + b.instructions) + finishing;
        let (latency, alone) = (880.0 * rounds, 1.8 * per_warp);
        let waiting = if self.buffers == 0 { latency + alone } else { latency.hypot(alone) };
        let elements = self.depth() * (tile[0].min(sizes.rows) + tile[1].min(sizes.columns));
        overlapped(&[
            (blocks * warps).div_ceil(4) as f64 * per_warp,
            (blocks * warps) as f64 * rounds * (a.accesses + b.accesses),
            0.1 * (blocks * elements) as f64 * rounds,
            (blocks as f64 / resident.max(1) as f64).max(1.0) * waiting,
        ])
    }
}
