//! Reads constant matrices from where the file holds them, a panel at a time.

use std::ops::Range;

use corten_ir::{DType, Layout, Op, Result, Strided, Tensor, Term, Value};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Matrix;
use crate::axes::{Axes, chunks};
use crate::kernels::tile::Format;
use crate::lowering::Lowering;
use crate::ptr::{Ptr, Rows};
use crate::simd::{Simd, Vector};

/// How many weights must fit a narrow format before all are tried in it.
const SAMPLE: usize = 1024;
/// Fewer weights stay in cache, where widening them costs more than reading them.
const FEWEST_NARROW: usize = 16 << 10;

/// A constant seen as `[groups.., rows.., columns]`. Its file's pages are given back when this is dropped.
pub(in crate::kernels) struct Weights {
    /// Of `float32`, or of aligned `float16` if each column is one run.
    tensor: Tensor,
    layout: Strided,
    group_rank: usize,
    /// Whether each column's elements are adjacent, in any order, as in most files' convolutions.
    has_column_runs: bool,
}

/// The first `len` numbers of memory that is kept from panel to panel.
pub(in crate::kernels) fn room(spare: &mut Vec<f32>, len: usize) -> &mut [f32] {
    spare.resize(len.max(spare.len()), 0.0);
    &mut spare[..len]
}

impl Weights {
    pub fn of<S: Simd>(lowering: &Lowering<S>, root: Value, layout: &Layout, group_rank: usize) -> Result<Self> {
        let (layout, node) = (layout.evaluate(&[]), &lowering.graph[root]);
        let has_column_runs = Axes::of(&layout, group_rank..layout.shape.len() - 1).fills_a_run();
        let widens = matches!(&node.op, Op::Map(expr) if matches!(expr.terms(), [(_, DType::F16), (Term::Cast(0), _)]));
        let halves = (widens && has_column_runs).then(|| lowering.fold(node.inputs[0])).transpose()?;
        let halves = halves.filter(|halves| halves.bytes().as_ptr().cast::<f16>().is_aligned());
        Ok(Self { tensor: halves.map_or_else(|| lowering.fold(root), Ok)?, layout, group_rank, has_column_runs })
    }

    /// `[groups, rows, columns]`.
    pub fn shape(&self) -> [usize; 3] {
        let last = self.layout.shape.len() - 1;
        [0..self.group_rank, self.group_rank..last, last..last + 1].map(|axes| Axes::of(&self.layout, axes).count())
    }

    /// A 16-bit format that is likely to hold every weight.
    ///
    /// Many `float32` files hold weights that were trained in 16 bits. Storing those in 16 again loses nothing, and
    /// halves the traffic from memory.
    pub fn narrow_format(&self) -> Option<Format> {
        let sample = self.tensor.bytes().as_chunks().0.get(..SAMPLE).filter(|_| self.tensor.len() >= FEWEST_NARROW)?;
        if self.tensor.dtype() == DType::F16 {
            return Some(Format::F16);
        }
        let sample: Vec<f32> = sample.iter().map(|&bytes| f32::from_ne_bytes(bytes)).collect();
        [Format::BF16, Format::F16].into_iter().find(|format| format.store(&sample, &mut [0; 2 * SAMPLE]))
    }

    /// Fills `panel` with some `columns` of one group, no more than a panel's width.
    pub fn read<S: Simd>(&self, simd: S, group: usize, columns: Range<usize>, panel: &mut [f32], spare: &mut Vec<f32>) {
        let ([groups, depth, all], width) = (self.shape(), columns.len().next_multiple_of(S::LANES));
        assert!(group < groups && columns.end <= all && panel.len() == depth * width);
        let first = Ptr::of(self.tensor.bytes()).cast::<f32>().offset(self.layout.offset);
        let matrix = Matrix::of(first, &self.layout, self.group_rank, group);
        if !self.has_column_runs {
            // SAFETY: the graph checked the view against the tensor, which is of `float32`, and the panel has room.
            unsafe { matrix.pack(simd, 0..depth, columns, Ptr::of_mut(panel)) };
            return;
        }
        // Runs are transposed by whole vectors, and the rows are then put in order.
        let (is_half, is_shuffled) = (self.tensor.dtype() == DType::F16, !matrix.rows.is_in_order());
        let (shuffled, widened) = room(spare, (usize::from(is_shuffled) + usize::from(is_half)) * panel.len())
            .split_at_mut(usize::from(is_shuffled) * panel.len());
        let (mut start, mut across) = (matrix.start.offset(columns.start as isize * matrix.across), matrix.across);
        if is_half {
            let halves: &[f16] = bytemuck::cast_slice(self.tensor.bytes());
            let first = self.layout.offset + Axes::of(&self.layout, ..self.group_rank).offset(group);
            for (column, run) in columns.clone().zip(widened.chunks_mut(depth)) {
                halves[(first + column as isize * across) as usize..][..depth].convert_to_f32_slice(run);
            }
            (start, across) = (Ptr::of(widened), depth as isize);
        }
        let to = Rows::dense(Ptr::of_mut(if is_shuffled { shuffled } else { panel }), width);
        // SAFETY: the runs are those of the view or their widened copies, and either target is as long as the panel.
        unsafe { transpose_runs(simd, Rows { start, stride: across }, to, [columns.len(), depth]) };
        if is_shuffled {
            let mut positions = vec![0; depth];
            for (row, &at) in panel.chunks_mut(width).zip(matrix.rows.offsets(0..depth, &mut positions)) {
                row.copy_from_slice(&shuffled[at as usize * width..][..width]);
            }
        }
    }
}

impl Drop for Weights {
    fn drop(&mut self) {
        self.tensor.release();
    }
}

/// Transposes `count` runs of `len`, and pads the rows that they become to whole vectors.
///
/// # Safety
/// Both blocks lie inside their buffers, and the target is this thread's.
pub(in crate::kernels) unsafe fn transpose_runs<S: Simd>(simd: S, from: Rows, to: Rows, [count, len]: [usize; 2]) {
    simd.enter(
        #[inline(always)]
        // SAFETY: the caller's promise.
        move || unsafe {
            for runs in chunks(0..count, S::LANES) {
                // Memory is quickest front to back, so the next runs are asked for in that order.
                let later = from.at(runs.end, 0);
                for steps in chunks(0..len, S::LANES) {
                    let lines = chunks(steps.start * S::LANES..steps.end * S::LANES, 16);
                    lines.for_each(|line| later.add(line.start).prefetch());
                    let to = to.from(steps.start, runs.start);
                    if runs.len() < S::LANES {
                        for row in 0..steps.len() {
                            simd.splat(0.0).store(to.at(row, 0));
                        }
                    }
                    simd.transpose(from.from(runs.start, steps.start), to, runs.len(), steps.len());
                }
            }
        },
    );
}
