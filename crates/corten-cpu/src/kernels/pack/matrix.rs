//! Copies part of a matrix, however it lies, into a panel.

use std::ops::Range;

use corten_ir::Strided;

use crate::axes::{Axes, chunks};
use crate::kernels::tile::Panel;
use crate::ptr::{Ptr, Rows};
use crate::simd::{MOST_LANES, Simd, Vector};

/// A matrix whose rows may lie along several axes.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Matrix<'a> {
    pub start: Ptr<f32>,
    pub rows: Axes<'a>,
    pub across: isize,
}

impl<'a> Matrix<'a> {
    /// One matrix of an operand laid out as `[groups.., rows.., columns]`.
    pub fn of(first: Ptr<f32>, layout: &'a Strided, group_rank: usize, group: usize) -> Self {
        let last = layout.shape.len() - 1;
        let start = first.offset(Axes::of(layout, ..group_rank).offset(group));
        Self { start, rows: Axes::of(layout, group_rank..last), across: layout.strides[last] }
    }

    /// Writes a block, no wider than a panel, as a panel at `to`.
    ///
    /// # Safety
    /// The block lies inside the matrix, and the panel's memory is this thread's.
    pub unsafe fn pack<S: Simd>(self, simd: S, rows: Range<usize>, columns: Range<usize>, to: Ptr<f32>) -> Panel {
        let (start, width) = (self.start.offset(columns.start as isize * self.across), columns.len());
        let down = self.rows.strides.last().copied().unwrap_or(0);
        simd.enter(
            #[inline(always)]
            || {
                let mut table = [0; MOST_LANES];
                for batch in chunks(rows.clone(), S::LANES) {
                    let to = Rows::dense(to, width.next_multiple_of(S::LANES)).from(batch.start - rows.start, 0);
                    let offsets = self.rows.offsets(batch, &mut table);
                    let is_run = offsets.windows(2).all(|pair| pair[1] == pair[0] + 1);
                    for lanes in chunks(0..width, S::LANES) {
                        let (from, to) = (start.offset(lanes.start as isize * self.across), to.from(0, lanes.start));
                        // A panel gathers more streams than the processor foresees.
                        let (later, spacing) = if is_run {
                            (4 * S::LANES as isize, self.across)
                        } else {
                            (S::LANES as isize * down, down)
                        };
                        (0..S::LANES as isize)
                            .for_each(|line| from.offset(offsets[0] + later + line * spacing).prefetch());
                        // SAFETY: the caller's promise.
                        unsafe { pack_block(simd, from, offsets, (self.across, is_run), to, lanes.len()) };
                    }
                }
            },
        );
        Panel::of(to, width)
    }
}

/// Packs one vector of each row at `offsets`. If they `is_run`, the source is transposed.
#[inline(always)]
unsafe fn pack_block<S: Simd>(
    simd: S,
    from: Ptr<f32>,
    offsets: &[isize],
    (across, is_run): (isize, bool),
    to: Rows,
    lanes: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        for (row, &offset) in offsets.iter().enumerate() {
            let vector = match across {
                1 => simd.load_first(from.offset(offset), lanes),
                0 if lanes == S::LANES => simd.splat(from.offset(offset).read()),
                _ => simd.splat(0.0),
            };
            vector.store(to.at(row, 0));
        }
        if across == 1 || (across == 0 && lanes == S::LANES) {
            return;
        }
        if is_run {
            simd.transpose(Rows { start: from.offset(offsets[0]), stride: across }, to, lanes, offsets.len());
        } else {
            for lane in 0..lanes {
                for (row, &offset) in offsets.iter().enumerate() {
                    to.at(row, lane).write(from.offset(offset + lane as isize * across).read());
                }
            }
        }
    }
}
