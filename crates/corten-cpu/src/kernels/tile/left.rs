//! The left operand, read where it lies.

use crate::ptr::Ptr;

/// The left operand. Element `step` of tap `tap` in row `row` is at `rows[row] + taps[tap] + step * stride`.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Left<'a> {
    pub start: Ptr<f32>,
    pub rows: &'a [isize],
    pub taps: &'a [isize],
    pub depth: usize,
    pub stride: isize,
    pub padding: Padding<'a>,
    /// Whether the whole product has one row. It then rounds in a way of its own, which threads must not choose.
    pub is_lone: bool,
}

impl<'a> Left<'a> {
    /// Each row is one run of `depth` elements.
    #[inline(always)]
    pub fn of_runs(start: Ptr<f32>, rows: &'a [isize], depth: usize) -> Self {
        Self { start, rows, taps: &[0], depth, stride: 1, padding: Padding::default(), is_lone: false }
    }
}

/// The taps of each row that are read as zeros, a bit for each. Their steps are adjacent.
#[derive(Clone, Copy, Default)]
pub(in crate::kernels) struct Padding<'a> {
    /// Empty if there are none.
    pub masks: &'a [u64],
    pub first_tap: usize,
}

impl Padding<'_> {
    /// Without the first `rows` and `taps`.
    #[inline(always)]
    pub fn skip(self, rows: usize, taps: usize) -> Self {
        Self { masks: self.masks.get(rows..).unwrap_or_default(), first_tap: self.first_tap + taps }
    }

    #[inline(always)]
    pub fn covers(self, row: usize, tap: usize) -> bool {
        self.masks.get(row).is_some_and(|mask| mask >> (self.first_tap + tap) & 1 == 1)
    }
}
