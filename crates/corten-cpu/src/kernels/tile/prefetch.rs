//! Brings the next weights into cache while a product runs.

use super::{Panel, TILE_ROWS};
use crate::ptr::Ptr;
use crate::simd::Simd;

/// Memory to bring into cache during a product, `step` bytes at a time.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Prefetch {
    start: Ptr<u8>,
    step: usize,
    /// If not zero, each tile sets the step so that it advances this many bytes for each of its rows in each step.
    per_row: f32,
}

impl Prefetch {
    /// Advances by `bytes` in every `turns`, or by a cache line each turn if that is less.
    #[inline(always)]
    pub fn spread(start: Ptr<u8>, bytes: usize, turns: usize) -> Self {
        Self { start, step: bytes.div_ceil(turns.max(1)).min(64), per_row: 0.0 }
    }

    /// Spreads a panel like `next` over the tiles of `rows` rows by `current`.
    #[inline(always)]
    pub fn panel<S: Simd>(current: Panel, next: Panel, rows: usize) -> Self {
        // A lone tile reads its panel as fast as it can come, which is fastest as one stream a page ahead.
        if rows <= tile_rows::<S>(next.columns) {
            let bytes = current.row_bytes::<S>();
            return Self::spread(current.start.add(4096), bytes, turns(rows, bytes));
        }
        Self { start: next.start, step: 0, per_row: next.row_bytes::<S>() as f32 / rows as f32 }
    }

    /// For tiles of this many `rows` and `turns`. Memory is kept busiest by a pace that is even in time.
    #[inline(always)]
    pub(super) fn paced(self, rows: usize, turns: usize) -> Self {
        let step = (self.per_row * (rows as f32 / turns as f32) + 0.9) as usize;
        Self { step: if self.per_row > 0.0 { step.min(64) } else { self.step }, ..self }
    }

    #[inline(always)]
    pub fn advance(&mut self, turns: usize) {
        for _ in 0..turns {
            self.start.prefetch();
            self.start = self.start.add(self.step);
        }
    }

    /// Advances by this many `turns` with fewer `prefetches`.
    #[inline(always)]
    pub(super) fn leap(&mut self, turns: usize, prefetches: usize) {
        for _ in 0..prefetches {
            self.start.prefetch();
            self.start = self.start.add(turns / prefetches * self.step);
        }
    }

    #[inline(always)]
    pub fn nothing(near: Panel) -> Self {
        Self { start: near.start, step: 0, per_row: 0.0 }
    }
}

/// How often a tile prefetches in each step. A low one must keep up with the lines that it reads.
#[inline(always)]
pub(super) fn turns(rows: usize, row_bytes: usize) -> usize {
    if rows <= 4 { row_bytes.div_ceil(64) } else { 2 }
}

#[inline(always)]
fn tile_rows<S: Simd>(columns: usize) -> usize {
    if columns.div_ceil(S::LANES) == S::PANEL_VECTORS { TILE_ROWS } else { 8 }
}
