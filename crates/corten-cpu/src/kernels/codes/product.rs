//! A product with packed codes. A few rows read the codes as they are, since they wait for memory; more rows have
//! each piece of a panel expanded for the ordinary microkernel.

use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Result, Strided};

use super::weights::Weights;
use crate::axes::{Split, chunks};
use crate::kernels::epilogue::{Corner, Epilogue};
use crate::kernels::sink::Sink;
use crate::kernels::tile::{self, Left, Panel, Prefetch, TILE_ROWS};
use crate::kernels::{Frame, Kernel};
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// How many steps of a panel are expanded at once, and so the longest block.
pub(super) const PASS: usize = 256;
const FEW_ROWS: usize = 2;
const MOST_ROWS: usize = 264;
/// The most vectors across any panel.
const ACROSS: usize = 4;
/// How many words ahead of the one in use the codes are fetched.
const AHEAD: usize = 1024;

/// Operands: the result `[1, rows, columns]`, the left `[1, rows, depth]`, and the epilogue's.
pub(super) struct Product<S> {
    pub simd: S,
    pub weights: Arc<Weights>,
    pub epilogue: Epilogue,
}

impl<S: Simd> Product<S> {
    /// The zero points of one vector of a block's columns.
    #[inline(always)]
    unsafe fn zero_points(&self, block: Rows, vector: usize) -> S::V {
        match self.weights.common_zero_point {
            Some(zero_point) => self.simd.splat(zero_point),
            // SAFETY: the caller's promise that this is a block.
            None => unsafe { self.simd.load(block.at(1, vector * S::LANES)) },
        }
    }

    /// Copies a row of the left operand, filled up to whole blocks and followed by the sum of each block.
    unsafe fn stage(&self, from: Ptr<f32>, depth: usize, to: Ptr<f32>) {
        let (simd, Weights { blocks, block, .. }) = (self.simd, &*self.weights);
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise that the row may be read, and that the copy fits.
            || unsafe {
                for index in 0..*blocks {
                    let mut sum = simd.splat(0.0);
                    for lanes in chunks(index * block..(index + 1) * block, S::LANES) {
                        let present = lanes.len().min(depth.saturating_sub(lanes.start));
                        let x = simd.load_first(from.add(lanes.start.min(depth)), present);
                        x.store_first(to.add(lanes.start), lanes.len());
                        sum = sum + x;
                    }
                    to.add(blocks * block + index).write(sum.sum());
                }
            },
        );
    }

    /// One staged row times one panel: `scale * (Σ code * x - zero point * Σ x)`, summed over the blocks.
    #[inline(always)]
    unsafe fn dot<const BITS: usize>(&self, row: Ptr<f32>, panel: usize, sink: &Sink, columns: usize) {
        let (simd, weights) = (self.simd, &*self.weights);
        let mut totals = [simd.splat(0.0); ACROSS];
        // SAFETY: the caller's promise; only the panel's blocks and the staged row are read.
        unsafe {
            for index in 0..weights.blocks {
                let block = weights.block::<S>(panel, index);
                // Two sums for each vector, so that no addition waits for the one before.
                let mut sums = [[simd.splat(0.0); ACROSS]; 2];
                for word in 0..weights.block * BITS / 32 {
                    let (codes, x) =
                        (block.from(weights.header() + word, 0), row.add(index * weights.block + word * 32 / BITS));
                    for line in 0..S::PANEL.div_ceil(16) {
                        codes.at(0, AHEAD + 16 * line).prefetch();
                    }
                    for field in 0..32 / BITS {
                        let x = simd.splat(x.add(field).read());
                        for (vector, sum) in sums[field % 2].iter_mut().enumerate().take(S::PANEL_VECTORS) {
                            *sum =
                                simd.load_field::<BITS>(codes.at(0, vector * S::LANES).cast(), field).mul_add(x, *sum);
                        }
                    }
                }
                let minus_sum = simd.splat(-row.add(weights.blocks * weights.block + index).read());
                for (vector, total) in totals.iter_mut().enumerate().take(S::PANEL_VECTORS) {
                    block.at(0, AHEAD + vector * S::LANES).prefetch();
                    let centered =
                        self.zero_points(block, vector).mul_add(minus_sum, sums[0][vector] + sums[1][vector]);
                    *total = centered.mul_add(simd.load(block.at(0, vector * S::LANES)), *total);
                }
            }
            for (lanes, total) in chunks(0..columns, S::LANES).zip(totals) {
                sink.store(simd, [[total]], (0, lanes.start), (1, lanes.len()));
            }
        }
    }

    /// Writes some blocks of a panel as real numbers.
    #[inline(always)]
    unsafe fn expand<const BITS: usize>(&self, panel: usize, blocks: Range<usize>, columns: usize, to: Ptr<f32>) {
        let (simd, weights) = (self.simd, &*self.weights);
        let to = Rows::dense(to, columns.next_multiple_of(S::LANES));
        for index in blocks.clone() {
            let (block, to) = (weights.block::<S>(panel, index), to.from((index - blocks.start) * weights.block, 0));
            for vector in 0..columns.div_ceil(S::LANES) {
                // SAFETY: the caller's promise that the blocks fit.
                unsafe {
                    let (scale, zero_point) =
                        (simd.load(block.at(0, vector * S::LANES)), self.zero_points(block, vector));
                    for word in 0..weights.block * BITS / 32 {
                        let codes = block.at(weights.header() + word, vector * S::LANES);
                        codes.add(AHEAD).prefetch();
                        for field in 0..32 / BITS {
                            let real = (simd.load_field::<BITS>(codes.cast(), field) - zero_point) * scale;
                            real.store(to.at(word * 32 / BITS + field, vector * S::LANES));
                        }
                    }
                }
            }
        }
    }

    /// Computes one panel's columns of some rows. A few rows are already staged in `scratch`.
    unsafe fn block<const BITS: usize>(&self, frame: &Frame, rows: Range<usize>, panel: usize, scratch: Ptr<f32>) {
        let (simd, [_, all_rows, all_columns], [_, _, depth]) = (self.simd, frame.shape(0), frame.shape(1));
        let corner = Corner { group: 0, row: rows.start, column: panel * S::PANEL };
        let (whole, columns) = (self.epilogue.sink(frame, corner), S::PANEL.min(all_columns - corner.column));
        // SAFETY: the caller's promise; `scratch` made room for the staged rows or one pass.
        unsafe {
            if all_rows <= FEW_ROWS {
                for row in rows.clone() {
                    let (staged, sink) = (scratch.add(row * self.staged_len()), whole.below(row));
                    simd.enter(
                        #[inline(always)]
                        || self.dot::<BITS>(staged, panel, &sink, columns),
                    );
                }
            } else {
                let (input, block) = (frame.rows(1), self.weights.block);
                let offsets: [isize; MOST_ROWS] = std::array::from_fn(|row| row as isize * input.stride);
                for steps in chunks(0..depth, PASS / block * block) {
                    simd.enter(
                        #[inline(always)]
                        || self.expand::<BITS>(panel, steps.start / block..steps.end.div_ceil(block), columns, scratch),
                    );
                    let sink = whole.for_pass(steps.start == 0, steps.end == depth);
                    let (start, expanded) = (input.at(rows.start, steps.start), Panel::of(scratch, columns));
                    let left = Left::of_runs(start, &offsets[..rows.len()], steps.len());
                    tile::multiply(simd, &left, expanded, &sink, &mut Prefetch::nothing(expanded));
                }
            }
            self.epilogue.finish(simd, frame, corner, whole.result, rows.len(), columns);
        }
    }

    fn staged_len(&self) -> usize {
        self.weights.blocks * (self.weights.block + 1)
    }
}

impl<S: Simd> Kernel for Product<S> {
    fn describe(&self) -> String {
        self.epilogue.describe(format_args!("matmul {}-bit", self.weights.bits))
    }

    fn scratch(&self, _: &[Strided]) -> usize {
        (PASS * S::PANEL).max(FEW_ROWS * self.staged_len())
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let ([_, rows, columns], [_, _, depth]) = (frame.shape(0), frame.shape(1));
        let (bands, panels) = (Split::at_most(rows, TILE_ROWS, MOST_ROWS), columns.div_ceil(S::PANEL));
        frame.team.share(bands.parts * panels, (rows + 2) * columns.div_ceil(S::LANES) * depth, &|tasks| {
            let scratch = frame.scratch(tasks.worker);
            // SAFETY: the caller's promise; each task has its own block of the result.
            unsafe {
                if rows <= FEW_ROWS {
                    (0..rows).for_each(|row| {
                        self.stage(frame.rows(1).at(row, 0), depth, scratch.add(row * self.staged_len()))
                    });
                }
                for (rows, panel) in tasks.map(|task| (bands.part(task / panels), task % panels)) {
                    match self.weights.bits {
                        2 => self.block::<2>(frame, rows, panel, scratch),
                        4 => self.block::<4>(frame, rows, panel, scratch),
                        _ => self.block::<8>(frame, rows, panel, scratch),
                    }
                }
            }
        });
        Ok(())
    }
}
