//! Brings the next weights into cache while a product runs.

use super::{Panel, TILE_ROWS};
use crate::ptr::Ptr;
use crate::simd::Simd;

/// Memory to bring into cache during a product, `step` bytes at a time.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Prefetch {
    start: Ptr<u8>,
    step: usize,
}

impl Prefetch {
    /// Advances by `bytes` in every `turns`, or by a cache line each turn if that is less.
    #[inline(always)]
    pub fn spread(start: Ptr<u8>, bytes: usize, turns: usize) -> Self {
        Self { start, step: bytes.div_ceil(turns.max(1)).min(64) }
    }

    /// Spreads a panel like `next` over the tiles of `rows` rows by `current`.
    #[inline(always)]
    pub fn panel<S: Simd>(current: Panel, next: Panel, rows: usize) -> Self {
        match rows.div_ceil(tile_rows::<S>(next.columns)) {
            // A lone tile reads its panel as fast as it can come, which is fastest as one stream a page ahead.
            1 => Self::spread(current.start.add(4096), current.row_bytes::<S>(), turns(rows, current.row_bytes::<S>())),
            tiles => Self::spread(next.start, next.row_bytes::<S>(), turns(TILE_ROWS, 0) * tiles),
        }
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
        Self { start: near.start, step: 0 }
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
